"""Poisson items."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from slt_stan.core import Array
from slt_stan.dataset import Dataset, Table, place
from slt_stan.families.densities.emissions import Poisson
from slt_stan.families.items.kind import Encoded, moments
from slt_stan.families.settings import per_column
from slt_stan.posterior.observations import Arrays, Variable
from slt_stan.results import InputError

MAX_COUNT = 1e9  # beyond it, a log density loses its digits


@dataclass(frozen=True)
class Counts:
    """The columns of counts, as a `Kind`. A row of its values is the exposure, then the counts."""

    y: Table
    exposure: Array | None
    emission: Poisson
    dim: str

    @classmethod
    def of(cls, model: Any, data: Dataset, weights: Array, dim: str) -> "Counts":
        """Return the data's counts, with the model's prior or else one that suits them."""
        y, exposure = _read(data)
        y.require_values(in_rows=False)
        if model.rate_prior:
            centre = np.log(per_column("rate_prior", model.rate_prior[0], y))
            spread = per_column("rate_prior", model.rate_prior[1], y)
        else:
            centre, spread = _default_prior(y.values, exposure, weights)
        emission = Poisson(model.size, centre, spread)
        return cls(y, exposure if "exposure" in data else None, emission, dim)

    @property
    def observed(self) -> Array:
        return self.y.values

    @property
    def coords(self) -> dict[str, Sequence[Any]]:
        return {self.dim: self.y.columns}

    def values(self, new_data: Dataset | None) -> Array:
        if new_data is None:
            given = np.ones(len(self.observed)) if self.exposure is None else self.exposure
            return np.column_stack([given, self.observed])
        if self.exposure is not None and "exposure" not in new_data:
            raise InputError("The model was fitted with an exposure, so the new data need one.")
        y, exposure = _read(new_data)
        return np.column_stack([exposure, y.ordered_like(self.y)])

    def read_stored(self, stored: Array, exposure: Array) -> Array:
        is_exposed = exposure > 0
        y = np.where(_is_no_count(stored) | ~is_exposed[:, None], np.nan, stored)
        return np.column_stack([np.where(is_exposed, exposure, 1), y])

    def encode(self, values: Array) -> Encoded:
        is_seen = ~np.isnan(values[:, 1:])
        y = np.nan_to_num(values[:, 1:])
        exposure = values[:, :1] * is_seen
        emission = self.emission
        features, constants = emission.encode(values[:, 1:], values[:, :1])
        places = np.sqrt(np.where(is_seen, y / values[:, :1], np.exp(emission.centre)))
        stan_data = {
            "C": self.y.width,
            "counts": y.T,
            "exposure": exposure.T,
            "rate_centre": emission.centre,
            "rate_spread": emission.spread,
        }
        return Encoded(emission, features, places / (places.std() or 1), constants, stan_data)

    def variables(self, output: Arrays) -> dict[str, Variable]:
        return {"rate": Variable(("component", self.dim), output["rate"])}

    def parameters(self, fitted: Arrays) -> dict[str, Array]:
        return {"rate": fitted["rate"]}

    def emit(self, fitted: Arrays, labels: Array, rows: Array, rng: np.random.Generator) -> Array:
        values = self.values(None)[rows]
        drawn = rng.poisson(fitted["rate"][labels] * values[:, :1])
        return np.where(np.isnan(values[:, 1:]), np.nan, drawn)


def _is_no_count(y: Array) -> Array:
    """Tell whether each value is fractional, negative or too large. A missing one is not."""
    return np.asarray((y % 1 > 0) | (y < 0) | (y > MAX_COUNT))


def _read(data: Dataset) -> tuple[Table, Array]:
    """Return the checked counts, and each row's exposure, which is 1 if none is given."""
    names = ["y", "exposure"] if "exposure" in data else ["y"]
    y, *given = data.tables(*names, allow_missing=True)
    is_bad = _is_no_count(y.values)
    if is_bad.any():
        index = tuple(np.argwhere(is_bad)[0].tolist())
        raise InputError(
            f"{place('y', data['y'], index[: np.ndim(data['y'])])} is {y.values[index]:g}, and a "
            f"count must be a whole number from 0 to {MAX_COUNT:.0e}. For rates, give the counts "
            "as y and what they were divided by as exposure."
        )
    if not given:
        return y, np.ones(len(y.values))
    if given[0].width > 1:
        raise InputError("exposure must have one value for each observation.")
    exposure = given[0].values[:, 0]
    if exposure.min() <= 0:
        index = (int(exposure.argmin()), 0)
        where = place("exposure", data["exposure"], index[: np.ndim(data["exposure"])])
        raise InputError(
            f"{where} is {exposure.min():g}, and an exposure must be positive. Give it as it is, "
            "not as its log, and remove observations that have none."
        )
    return y, exposure


def _default_prior(y: Array, exposure: Array, weights: Array) -> tuple[Array, Array]:
    """Return the centre and the spread of a normal prior on each column's log rate.

    It is on the log scale, so that rates of 0.5 and of 5,000 can stand side by side.
    """
    mean, sd = moments(np.log((y + 0.5) / exposure[:, None]), weights)
    # Where most counts are zero, the half that was added to them says nothing of the rate.
    overall = np.log((weights @ np.nan_to_num(y) + 0.5) / (weights * exposure @ ~np.isnan(y)))
    return np.minimum(mean, overall), np.maximum(2 * sd, 1.0)
