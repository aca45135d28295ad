"""How many observations a user's program has, and how many pointwise terms."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from slt_stan import arguments
from slt_stan.dataset import Dataset
from slt_stan.models.user.data import shape_of
from slt_stan.models.user.runner import Runner
from slt_stan.results import InputError

PASS_N = "Pass n= (on the command line, --n)."

GivenN = int | str | Callable[[Mapping[str, Any]], int] | None


def term_counts(runner: Runner) -> list[int]:
    """The number of pointwise terms in each group of observed variables."""
    layout = runner.tempered.layout
    computed = runner.tempered.original.declared("transformed parameters", "generated quantities")
    shapes = {}
    for name, _ in layout.groups:
        is_own_log_lik = name in computed
        values = runner.values
        shape = (
            shape_of(runner.tempered.original, computed[name], values)
            if is_own_log_lik
            else np.shape(values[name])
        )
        if shape is None:
            raise InputError(
                f"Declare the size of {name} with data variables, as in vector[N] {name}."
            )
        shapes[name] = shape
    return layout.sizes(shapes)


def observations(given: GivenN, data: Dataset, runner: Runner) -> tuple[int | None, str]:
    """n and why, or None and why not."""
    if callable(given):
        plain = {
            name: value.item() if np.ndim(value) == 0 and hasattr(value, "item") else value
            for name, value in runner.values.items()
        }
        n = arguments.whole("The result of n", given({**data, **plain}), 1)
        return n, "given by the function n."
    if isinstance(given, str):
        value = runner.values.get(given, data.get(given))
        if np.ndim(value) or not isinstance(np.asarray(value).item(), int | float) or value % 1:
            raise InputError(f"n={given!r} must name a whole number in the data.")
        return arguments.whole(given, int(value), 1), f"the data variable {given}."
    if given is not None:
        return given, "as given."
    layout = runner.tempered.layout
    if layout.why_no_n:
        return None, f"n cannot be inferred. {layout.why_no_n} {PASS_N}"
    parts = (
        f"{'rows' if depth < np.ndim(runner.values.get(name, 0)) else 'values'} of {name}"
        for name, depth in layout.groups
    )
    return sum(term_counts(runner)), f"the number of {' plus the '.join(parts)}."


def merged_rows(runner: Runner, observed: str, n: int | None) -> int | None:
    """n, if it counts rows that each hold several terms."""
    counts, (rows, *_) = term_counts(runner), np.shape(runner.values[observed]) or (1,)
    divide = n == rows != sum(counts) and all(count and count % rows == 0 for count in counts)
    return n if divide else None
