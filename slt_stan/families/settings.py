"""Checks of the families' settings."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from slt_stan import arguments
from slt_stan.core import Array
from slt_stan.dataset import Table, numeric, require_finite
from slt_stan.results import InputError

PerColumn = float | Sequence[float]


def checked_array(name: str, value: Any, ndim: int) -> Array:
    """Return a setting as an array, once it is known to be finite and to have `ndim` axes."""
    array = numeric(name, value)
    if array.ndim != ndim:
        raise InputError(f"{name} must have {ndim} dimension(s); its shape is {array.shape}.")
    require_finite(name, value, array)
    return array


def checked_per_column(name: str, value: Any, *, positive: bool = True) -> PerColumn:
    """Return a checked setting that is one number, or a tuple of one for each column."""
    if np.ndim(value) == 1 and len(value):
        return tuple(_checked_number(name, entry, positive) for entry in value)
    return _checked_number(name, value, positive)


def checked_prior(name: str, prior: Any, parts: str) -> tuple[PerColumn, PerColumn] | None:
    """Return a checked pair whose `parts` are such as "mean, sd". Only a mean may be 0 or less."""
    if prior is None:
        return None
    if not isinstance(prior, tuple | list) or len(prior) != 2:
        raise InputError(f"{name} must be a pair ({parts}); got {prior!r}.")
    first, second = parts.split(", ")
    if first == "shape":
        start: PerColumn = arguments.positive(f"The shape of {name}", prior[0])
    else:
        start = checked_per_column(f"The {first} of {name}", prior[0], positive=first != "mean")
    return start, checked_per_column(f"The {second} of {name}", prior[1])


def per_column(name: str, value: PerColumn | Array, table: Table) -> Array:
    """Return a setting with one entry for each of the table's columns."""
    values = np.asarray(value, dtype=float)
    if values.ndim and len(values) != table.width:
        raise InputError(
            f"{name} has {len(values)} entries, but {table.name} has {table.width} columns."
        )
    return np.broadcast_to(values, table.width)


def store(model: object, **checked: Any) -> None:
    """Replace the fields of a frozen dataclass by their checked forms."""
    for name, value in checked.items():
        object.__setattr__(model, name, value)


def _checked_number(name: str, value: Any, positive: bool) -> float:
    if positive:
        return arguments.positive(name, value)
    if not isinstance(value, int | float | np.number) or not np.isfinite(value):
        raise InputError(f"{name} must be a finite number; got {value!r}.")
    return float(value)
