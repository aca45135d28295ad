"""The base class of the families' NumPy densities."""

import abc
import copy
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, TypeVar

import numpy as np

from slt_stan.core import BLOCK_VALUES, Array
from slt_stan.families.densities.layout import Layout, Raw
from slt_stan.inference.hamiltonian import Coordinates

T = TypeVar("T")

_CACHED_VALUES = 50_000  # the points are taken in blocks whose work fits in the processor's cache


class NumpyDensity(abc.ABC):
    """The prior and likelihood of a Stan program, at its own unconstrained positions.

    Both have all their constants. It meets `inference.labels.Exchangeable`.
    """

    layout: Layout
    is_mirrored = False
    has_chains = False  # whether Hamiltonian chains are tried before populations
    shareable_values = 0  # the work for one point, if threads can share it
    guide: "NumpyDensity | None" = None  # a cheap approximation, which steers Hamiltonian paths
    _cores = 1

    @abc.abstractmethod
    def starts(self, count: int, rng: np.random.Generator) -> Array:
        """Positions near local maxima, each from another random beginning."""

    @abc.abstractmethod
    def _prior(self, raw: Raw) -> tuple[Array, Raw]: ...

    @abc.abstractmethod
    def _likelihood(self, raw: Raw) -> tuple[Array, Raw]: ...

    @abc.abstractmethod
    def _draw(self, count: int, rng: np.random.Generator) -> Raw: ...

    def on_cores(self, count: int) -> Self:
        other = copy.copy(self)
        other._cores = count
        return other

    def prior(self, positions: Array) -> tuple[Array, Array]:
        with np.errstate(all="ignore"):
            return self._finite(*self._prior(self.layout.split(positions)))

    def likelihood(self, positions: Array) -> tuple[Array, Array]:
        def of_rows(rows: slice) -> tuple[Array, Array]:
            return self._finite(*self._likelihood(self.layout.split(positions[rows])))

        # The shares do not depend on the cores, so that any number of those rounds alike.
        each = max(4 * positions.shape[1], self.shareable_values)
        if not (shares := blocks(len(positions), each, BLOCK_VALUES)):
            return np.empty(0), positions
        parts = self._on_cores(of_rows, shares)
        return np.concatenate([value for value, _ in parts]), np.vstack([g for _, g in parts])

    def work(self, points: int) -> int:
        """Return the cost of one call of `likelihood`, in units of about ten nanoseconds."""
        return points * self.shareable_values

    def near(self, top: Array, around: Array, rng: np.random.Generator) -> "NumpyDensity":
        """With the same values, and a `guide` if one suits this peak and the points around it."""
        return self

    def coordinates(self, inv_temp: float) -> list[Coordinates]:
        """Those in which Hamiltonian chains should move, if it `has_chains`."""
        return []

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        with np.errstate(all="ignore"):
            return self.layout.join(self._draw(count, rng))

    def refreshed(self, positions: Array, inv_temp: float, rng: np.random.Generator) -> Array:
        return positions

    def parts(self, positions: Array) -> Array:
        return self.layout.parts(positions)

    def relabelled(self, positions: Array, order: Array, signs: Array | None = None) -> Array:
        return self.layout.relabelled(positions, order, signs)

    def in_order(self, positions: Array) -> Array:
        """With the labels in their natural order, where there is one."""
        return positions

    def _on_cores(self, work: Callable[..., T], *arguments: Sequence[Any]) -> list[T]:
        quietly = np.errstate(all="ignore")(work)
        if len(arguments[0]) < 2 or self._cores < 2:
            return list(map(quietly, *arguments))
        with ThreadPoolExecutor(self._cores) as pool:
            return list(pool.map(quietly, *arguments))

    def _finite(self, value: Array, by_name: Raw) -> tuple[Array, Array]:
        gradient = self.layout.join(by_name)
        is_lost = ~np.isfinite(value + gradient.sum(axis=1))
        value[is_lost], gradient[is_lost] = -np.inf, 0
        return value, gradient


def blocks(count: int, values_each: int, most: int = _CACHED_VALUES) -> list[slice]:
    step = max(1, most // max(values_each, 1))
    return [slice(first, first + step) for first in range(0, count, step)]
