"""The values of simple expressions of the data, such as sizes, bounds and the ends of loops."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from slt_stan.language.syntax import EMPTY, Expr, Stmt


def _divide(left: Any, right: Any) -> Any:
    """Return the quotient as Stan has it: that of two integers is rounded towards zero."""
    are_whole = all(np.asarray(side).dtype.kind in "ib" for side in (left, right))
    return int(left / right) if are_whole else left / right


_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _divide,
    "%/%": _divide,
    "%": np.fmod,
    "^": math.pow,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "&&": lambda left, right: bool(left and right),
    "||": lambda left, right: bool(left or right),
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "size": len,
    "rows": len,
    "cols": lambda values: np.shape(values)[1],
    "num_elements": np.size,
    "sum": np.sum,
    "log": math.log,
    "pow": math.pow,
    "sqrt": math.sqrt,
    **{
        name: lambda x, power=power: math.pow(x, power)
        for name, power in {"square": 2, "inv": -1, "inv_square": -2, "inv_sqrt": -0.5}.items()
    },
    "max": lambda *values: np.max(values),
    "min": lambda *values: np.min(values),
}


def evaluate(expr: Expr, values: Mapping[str, Any], declared: Mapping[str, Stmt] = {}) -> Any:
    """Return the expression's value, or None where that takes more than this module knows.

    `declared` tells matrices from arrays.
    """
    if expr.kind == "literal":
        return _read_literal(expr.text)
    if expr.kind == "name":
        return values.get(expr.text)
    args = [evaluate(arg, values, declared) for arg in expr.args]
    if expr == EMPTY or any(arg is None for arg in args):
        return None
    try:
        match expr.kind:
            case "group":
                return args[0]
            case "prefix":
                if expr.text == "!":
                    return not args[0]
                return -args[0] if expr.text == "-" else args[0]
            case "ternary":
                return args[1] if args[0] else args[2]
            case "binary" if not any(map(np.ndim, args)):
                return _OPERATORS[expr.text](*(np.asarray(arg).item() for arg in args))
            case "index" if not any(map(np.ndim, args[1:])) and min(args[1:]) > 0:
                return np.asarray(args[0])[tuple(int(k) - 1 for k in args[1:])]
            case "call":
                spec = declared[expr.args[0].text].type if expr.args[0].text in declared else None
                if spec and not spec.array_sizes and expr.text == "size":
                    return np.size(args[0])
                if spec and spec.base == "row_vector" and expr.text == "rows":
                    return 1
                return _FUNCTIONS[expr.text](*args)
    except (LookupError, TypeError, ValueError, ArithmeticError):
        pass
    return None


def _read_literal(text: str) -> int | float | None:
    """Return the number, or None for a string or an imaginary number."""
    if text.isdigit():
        return int(text)
    return None if text[-1] in 'i"' else float(text)
