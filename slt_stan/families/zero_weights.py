"""Rows of weight 0, which stand for nobody.

A family checks and fits its data without them. They come back only where a result has a row for
each of the user's rows.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import pandas as pd

from slt_stan.core import Array
from slt_stan.dataset import Dataset, as_frame, require_same_rows
from slt_stan.families import answers
from slt_stan.families.terms import digest
from slt_stan.posterior.observations import OBSERVATION, Variable
from slt_stan.results import InputError

if TYPE_CHECKING:
    from slt_stan.families.posterior import FamilyPosterior

Bound = TypeVar("Bound", bound="FamilyPosterior")

_BY_ROW = ("y", "weights", "exposure", "covariates", "sequence")
_LARGEST = 1e100  # that a Table holds


def find(data: Dataset) -> Array:
    """Return a flag for each row whose weight is 0. Without weights, there are no flags."""
    # What is wrong with a y that is no table is left for the family to say.
    n = len(as_frame(data.get("y"))) if "weights" in data else 0
    return data.weights(n) == 0 if n else np.zeros(0, bool)


def drop(data: Dataset) -> Dataset:
    """Return the data without those rows. The others keep their labels or their numbers."""

    def select() -> Dataset:
        is_zero = find(data)
        if not is_zero.any():
            return data
        kept = {**_take(data, ~is_zero), answers.EVERY_ROW: answers.frame_of(data)}
        people = Dataset({**data, **kept}, is_stored=data.is_stored)
        people.is_frame = data.is_frame
        return people

    return data.remember("without zero weights", select)


def cells(data: Dataset, key: str) -> pd.DataFrame:
    """Return what those rows hold under a key, unchecked."""
    return as_frame(data[key])[find(data)]


def as_numbers(table: pd.DataFrame) -> Array:
    """Return unchecked cells as numbers, with NaN for each that is no finite number."""
    columns = [pd.to_numeric(column.astype(object), errors="coerce") for _, column in table.items()]
    values = np.column_stack([column.to_numpy(float, na_value=np.nan) for column in columns])
    return np.where(np.abs(values) <= _LARGEST, values, np.nan)


def as_codes(column: pd.Series, levels: Sequence[Any]) -> Array:
    """Return each cell's place among the levels as text, or NaN if it has none."""
    places = {str(level): place for place, level in enumerate(levels)}
    texts = column.astype(object).map(lambda cell: str(cell).strip(), na_action="ignore")
    return np.asarray(texts.map(places), float)


def restore(posterior: Bound, data: Dataset, stored: Mapping[str, Array]) -> Bound:
    """Return the posterior of `drop(data)` with a place for every row of `data`.

    stored: the dropped rows of y and of any further variables, as a fit stores them.
    """
    is_zero, observations = find(data), posterior.observations
    weights = data.weights(len(is_zero))

    def fill(name: str, variable: Variable) -> Variable:
        values = np.empty((len(is_zero), *variable.values.shape[1:]), variable.values.dtype)
        values[~is_zero] = variable.values
        values[is_zero] = stored[name].reshape(values[is_zero].shape)
        return Variable(variable.dims, values)

    constants = {k: fill(k, v) for k, v in observations.covariates.items() if k != "weights"}
    if "sequence" in stored and "sequence" not in constants:  # the people have only one
        one_sequence = Variable((OBSERVATION,), np.zeros((~is_zero).sum(), int))
        constants["sequence"] = fill("sequence", one_sequence)
    constants["weights"] = Variable((OBSERVATION,), weights)
    observed = {"y": fill("y", observations.observed["y"])}
    return dataclasses.replace(
        posterior,
        observations=dataclasses.replace(
            observations, observed=observed, covariates=constants, used=digest(weights)
        ),
        row_weights=None if posterior.row_weights is None else weights,
    )


def _take(data: Dataset, is_kept: Array) -> dict[str, pd.DataFrame | pd.Series]:
    """Return these rows of each variable, under labels by which an error can name them."""
    keys = [key for key in _BY_ROW if key in data]
    index = answers.frame_of(data).index
    taken = {}
    for key in keys:
        table = as_frame(data[key])
        if len(table) != len(is_kept):
            raise InputError(
                f"y has {len(is_kept)} rows but {key} has {len(table)}. Each row must be one "
                "observation in both."
            )
        require_same_rows("y", data["y"], key, data[key])
        table = table.set_axis(index)[is_kept]
        if isinstance(data[key], pd.Series):
            table = table.iloc[:, 0].rename(data[key].name)
        taken[key] = table
    return taken
