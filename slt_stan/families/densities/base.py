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

CACHED_VALUES = 50_000  # the points are taken in blocks whose work fits in the processor's cache
_WORK_A_PARAMETER = 8  # in units of that for one row in one component
FEWEST_POINTS = 16  # that share one pass over the rows, however many those are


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
        """Return positions near local maxima, each from another random beginning."""

    @abc.abstractmethod
    def _prior(self, raw: Raw) -> tuple[Array, Raw]:
        """Return the log prior density, as (point,), and its gradient by name."""

    @abc.abstractmethod
    def _likelihood(self, raw: Raw) -> tuple[Array, Raw]:
        """Return the total log likelihood, as (point,), and its gradient by name."""

    @abc.abstractmethod
    def _draw(self, count: int, rng: np.random.Generator) -> Raw:
        """Return `count` draws from the prior, by name."""

    def on_cores(self, count: int) -> Self:
        """Return the same density, with its work shared among so many threads."""
        other = copy.copy(self)
        other._cores = count
        return other

    def prior(self, positions: Array) -> tuple[Array, Array]:
        """Return the log prior density, as (point,), and its gradient, as (point, coordinate)."""
        with np.errstate(all="ignore"):
            return self._join_finite(*self._prior(self.layout.split(positions)))

    def likelihood(self, positions: Array) -> tuple[Array, Array]:
        """Return the log likelihood, as (point,), and its gradient, as (point, coordinate)."""

        def evaluate(points: slice) -> tuple[Array, Array]:
            return self._join_finite(*self._likelihood(self.layout.split(positions[points])))

        # The shares do not depend on the cores, so that any number of those rounds alike.
        values_each = max(4 * positions.shape[1], self.shareable_values)
        shares = blocks(len(positions), values_each, max(BLOCK_VALUES, FEWEST_POINTS * values_each))
        if not shares:
            return np.empty(0), positions
        values, gradients = zip(*self._on_cores(evaluate, shares), strict=True)
        return np.concatenate(values), np.vstack(gradients)

    def work(self, points: int) -> int:
        """Return the cost of one call of `likelihood`, in units of about ten nanoseconds."""
        return points * (self.shareable_values + _WORK_A_PARAMETER * self.layout.dimension)

    def near(self, mode: Array, around: Array, rng: np.random.Generator) -> "NumpyDensity":
        """Return the same density, with a `guide` if one suits a mode and the points around it."""
        return self

    def coordinates(self, inv_temp: float) -> list[Coordinates]:
        """Return the coordinates in which Hamiltonian chains should move, if it `has_chains`."""
        return []

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        """Return `count` positions from the prior."""
        with np.errstate(all="ignore"):
            return self.layout.join(self._draw(count, rng))

    def refresh(self, positions: Array, inv_temp: float, rng: np.random.Generator) -> Array:
        """Return the positions after any Markov moves that are special to the model."""
        return positions

    def parts(self, positions: Array) -> Array:
        """Return what each component has to itself, as (point, component, value)."""
        return self.layout.parts(positions)

    def relabel(self, positions: Array, order: Array, signs: Array | None = None) -> Array:
        """Return the positions with their components in another order, as `Layout` does."""
        return self.layout.relabel(positions, order, signs)

    def in_order(self, positions: Array) -> Array:
        """Return the positions with the labels in their natural order, where there is one."""
        return positions

    def _on_cores(self, work: Callable[..., T], *arguments: Sequence[Any]) -> list[T]:
        """Return `work` mapped over the arguments, in threads if there are cores to share it."""
        quiet_work = np.errstate(all="ignore")(work)
        if len(arguments[0]) < 2 or self._cores < 2:
            return list(map(quiet_work, *arguments))
        with ThreadPoolExecutor(self._cores) as pool:
            return list(pool.map(quiet_work, *arguments))

    def _join_finite(self, value: Array, by_name: Raw) -> tuple[Array, Array]:
        """Return the value and the joined gradient, with −∞ and 0 where either is not finite."""
        gradient = self.layout.join(by_name)
        is_lost = ~np.isfinite(value + gradient.sum(axis=1))
        value[is_lost] = -np.inf
        gradient[is_lost] = 0
        return value, gradient


def blocks(count: int, values_each: int, most: int = CACHED_VALUES) -> list[slice]:
    """Return slices that take `count` things in blocks of at most `most` values, or one by one."""
    step = max(1, most // max(values_each, 1))
    return [slice(first, first + step) for first in range(0, count, step)]
