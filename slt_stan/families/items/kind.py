"""What a kind of item offers to the families with classes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from slt_stan.core import Array
from slt_stan.dataset import Dataset
from slt_stan.families.densities.emissions import Emission
from slt_stan.posterior.observations import Arrays, Variable


class Encoded(NamedTuple):
    """Rows of values, as the NumPy density and the Stan program take them."""

    emission: Emission
    features: Array  # (row, feature)
    places: Array  # where each row lies, so that starts can be spread over them
    constants: Array | float  # the part of each row's log density that no parameter changes
    stan_data: Mapping[str, Any]
    log_jacobian: Array | float = 0.0  # the part of that which the Stan program leaves out


class Kind(Protocol):
    """The columns of one kind, with their priors."""

    @property
    def observed(self) -> Array:
        """The columns as a fit stores them, (row, column), with NaN for missing values."""

    @property
    def coords(self) -> Mapping[str, Sequence[Any]]:
        """The labels along the dimensions of its variables."""

    def values(self, new_data: Dataset | None) -> Array:
        """Return all that it needs of each row: of the new data, or else of the fitted data."""

    def read_stored(self, stored: Array, exposure: Array) -> Array:
        """Return `values` for unchecked rows of `observed`, with any unfit cell missing."""

    def encode(self, values: Array) -> Encoded:
        """Return rows of `values` as the NumPy density and the Stan program take them."""

    def variables(self, output: Arrays) -> dict[str, Variable]:
        """Return a fit's variables, given the program's parameters as (chain, draw, ...)."""

    def parameters(self, fitted: Arrays) -> dict[str, Array]:
        """Return the program's parameters, given a fit's variables as (draw, ...)."""

    def emit(self, fitted: Arrays, labels: Array, rows: Array, rng: np.random.Generator) -> Any:
        """Return a table of new values for these rows of the data, in the classes `labels`.

        `fitted` is one draw of the variables. What is missing in the data is missing in the table.
        """


def moments(values: Array, weights: Array) -> tuple[Array, Array]:
    """Return each column's mean and sd, over the people who have a value in it."""
    shares = weights[:, None] * ~np.isnan(values)
    shares = shares / shares.sum(axis=0)
    mean = np.nansum(shares * values, axis=0)
    return mean, np.sqrt(np.nansum(shares * (values - mean) ** 2, axis=0))
