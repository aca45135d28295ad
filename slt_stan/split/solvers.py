"""Write a program whose solvers work to tighter tolerances than the user gave them."""

import dataclasses
import re

from slt_stan.language.syntax import Expr, Program, binary, number

_TIGHTER, _MORE_STEPS = 1000, 100  # factors
# Calls that state tolerances, and the place of the first. A second follows it, and then the steps.
_FIRST_TOLERANCE = {r"ode_\w+_tol": 4, r"dae_tol": 5, r"integrate_ode\w*": 7}


def tighten(program: Program) -> Program:
    """Return the program with tighter tolerances for each differential equation that states any."""
    functions = tuple(
        dataclasses.replace(each, body=tuple(stmt.transform(_tighten_call) for stmt in each.body))
        if each.body
        else each
        for each in program.functions
    )
    blocks = {
        title: tuple(stmt.transform(_tighten_call) for stmt in body)
        for title, body in program.blocks.items()
    }
    return Program(functions, blocks)


def _tighten_call(expr: Expr) -> Expr:
    for pattern, first in _FIRST_TOLERANCE.items():
        if expr.kind == "call" and re.fullmatch(pattern, expr.text) and len(expr.args) > first + 2:
            relative, absolute, steps = expr.args[first : first + 3]
            factor = Expr("literal", f"{_TIGHTER}.0")
            controls = (
                binary(relative, "/", factor),
                binary(absolute, "/", factor),
                binary(steps, "*", number(_MORE_STEPS)),
            )
            return Expr("call", expr.text, (*expr.args[:first], *controls, *expr.args[first + 3 :]))
    return expr
