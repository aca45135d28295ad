"""A density of a slice given an earlier slice, as in `x[2:N] ~ normal(x[1:N-1], s)`, by element."""

from collections.abc import Callable

from slt_stan.language.syntax import EMPTY, Expr, binary, call, index, number, span
from slt_stan.language.types import Type

_ELEMENTWISE = ("+", "-", ".*", "./")
_SCALING = ("*", "/")  # elementwise too, if one side is a scalar


class _NotElementwise(Exception):
    """An element of the expression cannot be written by itself."""


def unfold(
    args: tuple[Expr, ...], counter: Expr, type_of: Callable[[Expr], Type | None]
) -> tuple[Expr, tuple[Expr, ...]] | None:
    """Return the counter's range and the density's arguments at the counter, or None.

    The counter is the index of the variate, which is the first argument.
    """

    def rank_of(expr: Expr) -> int:
        kind = type_of(expr)
        if kind is None:
            raise _NotElementwise
        return kind.rank

    def take_element(expr: Expr, first: int) -> Expr:
        if not rank_of(expr):
            return expr
        is_scaled = expr.text in _SCALING and not all(map(rank_of, expr.args))
        is_elementwise = expr.kind == "binary" and (expr.text in _ELEMENTWISE or is_scaled)
        if is_elementwise or expr.kind in ("group", "prefix"):
            operator = expr.text.removeprefix(".")
            return Expr(expr.kind, operator, tuple(take_element(arg, first) for arg in expr.args))
        if rank_of(expr) > 1:
            raise _NotElementwise
        whole, start = _read_slice(expr)
        shift = start - first
        place = binary(counter, "-" if shift < 0 else "+", number(abs(shift))) if shift else counter
        return index(whole, place)

    try:
        variate = args[0]
        first = _read_slice(variate)[1]
        last = binary(call("num_elements", variate), "+", number(first - 1))
        return span(number(first), last), tuple(take_element(arg, first) for arg in args)
    except _NotElementwise:
        return None


def _read_slice(expr: Expr) -> tuple[Expr, int]:
    """Return the variable that this is a slice of, and the index at which the slice starts."""
    if expr.kind == "name":
        return expr, 1
    if expr.kind == "call" and expr.text == "head":
        return _read_slice(expr.args[0])
    if expr.kind == "index" and len(expr.args) == 2 and expr.args[1].kind == "range":
        low = expr.args[1].args[0]
        if expr.args[0].kind == "name" and (low == EMPTY or low.text.isdigit()):
            return expr.args[0], int(low.text or 1)
    raise _NotElementwise
