"""A program with a normal density in the place of each other symmetric one."""

import dataclasses

from slt_stan.language.printer import text_of
from slt_stan.language.syntax import DENSITY_SUFFIXES, Body, Expr, Program, Stmt, binary

# The sd of a normal that is about as wide, for each unit of the family's scale.
_WIDTHS = {"student_t": "1.2", "cauchy": "1.5", "double_exponential": "1.2", "logistic": "1.75"}


def write_normal_twin(program: Program) -> str:
    """Return the text of that twin, or nothing if the program has no such density."""

    def rewrite(body: Body) -> Body:
        return tuple(_change_tildes(stmt.transform(_change_call)) for stmt in body)

    blocks = {title: rewrite(body) for title, body in program.blocks.items()}
    text = text_of(program.transform_functions(rewrite).with_blocks(blocks))
    return "" if text == text_of(program) else text


def _change_tildes(stmt: Stmt) -> Stmt:
    if stmt.kind == "tilde" and stmt.text in _WIDTHS:
        return dataclasses.replace(stmt, text="normal", exprs=_to_normal(stmt.text, stmt.exprs))
    body, otherwise = (tuple(map(_change_tildes, each)) for each in (stmt.body, stmt.otherwise))
    return dataclasses.replace(stmt, body=body, otherwise=otherwise)


def _change_call(expr: Expr) -> Expr:
    family, _, suffix = expr.text.rpartition("_")
    if expr.kind == "call" and family in _WIDTHS and expr.text.endswith(DENSITY_SUFFIXES):
        return Expr("call", f"normal_{suffix}", _to_normal(family, expr.args))
    return expr


def _to_normal(family: str, args: tuple[Expr, ...]) -> tuple[Expr, ...]:
    variate, *_, centre, scale = args
    return variate, centre, binary(Expr("literal", _WIDTHS[family]), "*", scale)
