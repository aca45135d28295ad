"""Today's form of the old expressions whose meaning depends on types.

They are `fabs` and `if_else`, which made reals of integers, and a real that is used as a condition.
"""

import dataclasses
from collections.abc import Callable

from slt_stan.language import syntax
from slt_stan.language.syntax import Body, Expr, Program, Stmt
from slt_stan.language.types import INT, REAL, Scope, Types
from slt_stan.results import InputError


def update_expressions(program: Program, complaint: Callable[[str], str]) -> list[Program]:
    """Return the program's readings in today's Stan, of which the first that Stan accepts holds.

    `if_else` of two integers was a real, as its manual said, but the last compilers to have it also
    let it stand for an integer.
    """
    return [_Updater(program, complaint, makes_real).update() for makes_real in (True, False)]


class _Updater:
    """One reading of a program. `makes_real` says whether `if_else` always gives a real."""

    def __init__(self, program: Program, complaint: Callable[[str], str], makes_real: bool) -> None:
        self._program = program
        self._types = Types(program, complaint)
        self._makes_real = makes_real

    def update(self) -> Program:
        """Return the program with every function and block updated."""
        functions = []
        for function in self._program.functions:
            scope = {name: spec for spec, name in function.parameters}
            body = function.body and self._update_body(function.body, scope)
            functions.append(dataclasses.replace(function, body=body))
        blocks = {
            title: self._update_body(body, self._types.globals)
            for title, body in self._program.blocks.items()
        }
        return Program(tuple(functions), blocks)

    def _update_body(self, body: Body, scope: Scope) -> Body:
        """Return the statements updated, given the variables that the first of them can see."""
        updated = []
        for stmt in body:
            updated.append(self._update_statement(stmt, scope))
            if stmt.type:
                scope = {**scope, stmt.text: stmt.type}
        return tuple(updated)

    def _update_statement(self, stmt: Stmt, scope: Scope) -> Stmt:
        """Return the statement updated, with those inside it."""
        head = dataclasses.replace(stmt, body=(), otherwise=())
        head = head.transform(lambda node: self._update_node(node, scope, stmt))
        if stmt.kind in ("if", "while"):
            head = dataclasses.replace(head, exprs=(self._make_condition(head.exprs[0], scope),))
        inner = self._types.inside(head, scope)
        return dataclasses.replace(
            head,
            body=self._update_body(stmt.body, inner),
            otherwise=self._update_body(stmt.otherwise, inner),
        )

    def _update_node(self, node: Expr, scope: Scope, stmt: Stmt) -> Expr:
        """Return today's form of a node of `stmt` whose arguments are updated already."""
        if node.kind in ("prefix", "binary") and node.text in ("!", "&&", "||"):
            conditions = tuple(
                self._make_condition(arg, scope, is_operand=True) for arg in node.args
            )
            return dataclasses.replace(node, args=conditions)
        if node.kind != "call" or self._program.definitions(node.text):
            return node
        if node.text == "fabs" and len(node.args) == 1:
            return self._write_magnitude(node.args[0], scope)
        if node.text == "if_else" and len(node.args) == 3:
            return self._write_choice(node, scope, stmt)
        return node

    def _make_condition(self, expr: Expr, scope: Scope, *, is_operand: bool = False) -> Expr:
        """Return `expr != 0` if it may be a real, and else `expr`."""
        if self._types.of(expr, scope) not in (REAL, None):
            return expr
        comparison = syntax.binary(expr, "!=", syntax.number(0))
        return syntax.bracket(comparison) if is_operand else comparison

    def _write_magnitude(self, value: Expr, scope: Scope) -> Expr:
        """Return `fabs(value)`, which is real even where `abs(value)` is an integer."""
        kind = self._types.of(value, scope)
        if kind == INT:
            return syntax.call("abs", _make_real(value))
        if kind and kind.base != "int":
            return syntax.call("abs", value)
        return syntax.call("hypot", value, Expr("literal", "0.0"))

    def _write_choice(self, call: Expr, scope: Scope, stmt: Stmt) -> Expr:
        """Return `if_else(a, b, c)` as `(a ? b : c)`."""
        condition, then, otherwise = call.args
        nodes = (*then.walk(), *otherwise.walk())
        if any(node.kind == "call" and node.text.endswith("_lp") for node in nodes):
            raise InputError(
                f"{stmt.origin}: Stan no longer has if_else, which ran both of its branches. "
                "`a ? b : c` runs only one, and here a branch adds to the target. Assign each "
                "branch to a variable first."
            )
        kinds = {self._types.of(branch, scope) for branch in (then, otherwise)}
        if self._makes_real and kinds <= {INT, None}:
            then = _make_real(then)
        parts = (syntax.bracket(condition), then, otherwise)
        return syntax.bracket(Expr("ternary", "", parts))


def _make_real(value: Expr) -> Expr:
    """Return a scalar as a real."""
    return syntax.binary(Expr("literal", "1.0"), "*", value)
