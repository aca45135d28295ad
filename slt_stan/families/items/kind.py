"""What a kind of item offers to the families with classes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from slt_stan.core import Array
from slt_stan.dataset import Dataset
from slt_stan.families.densities.emissions import Emission
from slt_stan.posterior.observations import Arrays, Variable


class Encoded(NamedTuple):
    """Rows of values, as the twin and the Stan program take them."""

    emission: Emission
    features: Array
    places: Array  # where each row lies, so that starts can be spread over them
    constants: Array | float  # the part of each row's log density that no parameter changes
    stan_data: Mapping[str, Any]
    log_jacobian: Array | float = 0.0  # the part of that which the Stan program leaves out


class Kind(Protocol):
    """The columns of one kind, with their priors."""

    @property
    def observed(self) -> Array:
        """As a fit stores them, with NaN in the gaps."""

    @property
    def coords(self) -> Mapping[str, Sequence[Any]]: ...

    def values(self, new_data: Dataset | None) -> Array:
        """All that it needs of each row: of the fitted data, or of new data."""

    def read_stored(self, stored: Array, exposure: Array) -> Array:
        """Return `values` for unchecked rows of `observed`, with a gap for any unfit cell."""

    def encoded(self, values: Array) -> Encoded: ...

    def variables(self, output: Arrays) -> dict[str, Variable]:
        """From the program's parameters, which start with (chain, draw)."""

    def parameters(self, fitted: Arrays) -> dict[str, Array]:
        """The inverse, with the draws on one axis."""

    def emitted(self, fitted: Arrays, labels: Array, rows: Array, rng: np.random.Generator) -> Any:
        """A table of new values for these rows of the data, in these classes, with their gaps."""


def moments(values: Array, weights: Array) -> tuple[Array, Array]:
    """Each column's mean and sd, over the people who have a value in it."""
    shares = weights[:, None] * ~np.isnan(values)
    shares = shares / shares.sum(axis=0)
    mean = np.nansum(shares * values, axis=0)
    return mean, np.sqrt(np.nansum(shares * (values - mean) ** 2, axis=0))
