"""A mixture of Student t densities, which is what every proposal here is."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from slt_stan.core import Array


@dataclass(frozen=True)
class Mixture:
    weight: Array  # (component)
    mean: Array  # (component, dimension)
    root: Array  # (component, dimension, dimension): the scale matrix is root @ root.T

    @classmethod
    def blend(cls, parts: Sequence[tuple[float, "Mixture"]]) -> "Mixture":
        weight = np.concatenate([share * part.weight for share, part in parts])
        mean = np.concatenate([part.mean for _, part in parts])
        return cls(weight / weight.sum(), mean, np.concatenate([part.root for _, part in parts]))

    def __len__(self) -> int:
        return len(self.weight)

    @property
    def freedom(self) -> float:
        """Heavy tails waste more draws the more dimensions there are."""
        return float(5 + 2 * self.mean.shape[1])

    def weighted(self, weight: Array) -> "Mixture":
        return Mixture(weight / weight.sum(), self.mean, self.root)

    def take(self, chosen: Array) -> "Mixture":
        return Mixture(self.weight[chosen], self.mean[chosen], self.root[chosen])

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        component = rng.choice(len(self), count, p=self.weight)
        stretch = np.sqrt(self.freedom / rng.chisquare(self.freedom, (count, 1)))
        draws: Array = stretch * rng.standard_normal((count, self.mean.shape[1]))
        for k in range(len(self)):
            rows = component == k
            draws[rows] = self.mean[k] + draws[rows] @ self.root[k].T
        return draws

    def squares(self, positions: Array) -> Array:
        """(component, position): the squared distance, in the component's own units."""
        result = np.empty((len(self), len(positions)))
        step = max(1, 200_000 // positions.size)  # components at a time, to bound the memory
        for first in range(0, len(self), step):
            some = slice(first, first + step)
            z = (positions - self.mean[some, None]) @ self._whitening[some]
            result[some] = np.einsum("knd,knd->kn", z, z)
        return result

    def each(self, positions: Array) -> Array:
        """(component, position): the log of the weight times the density."""
        nu, d = self.freedom, self.mean.shape[1]
        constant = math.lgamma((nu + d) / 2) - math.lgamma(nu / 2) - d / 2 * math.log(nu * math.pi)
        height = np.log(self.weight) - self.log_volume + constant
        result: Array = height[:, None] - (nu + d) / 2 * np.log1p(self.squares(positions) / nu)
        return result

    def log_density(self, positions: Array) -> Array:
        return log_sum(self.each(positions))

    def shares(self, positions: Array) -> Array:
        each = self.each(positions)
        shares: Array = np.exp(each - log_sum(each))
        return shares

    @functools.cached_property
    def log_volume(self) -> Array:
        volume: Array = np.linalg.slogdet(self.root)[1]
        return volume

    @functools.cached_property
    def _whitening(self) -> Array:
        return np.ascontiguousarray(np.linalg.inv(self.root).mT)


def log_sum(each: Array) -> Array:
    """Over the first axis. SciPy's takes longer to start than this does to finish."""
    peak = np.nan_to_num(each.max(axis=0))
    result: Array = peak + np.log(np.exp(each - peak).sum(axis=0))
    return result


def normalised(log_weights: Array) -> Array:
    weights: Array = np.exp(log_weights - log_sum(log_weights))
    return weights


def effective_size(weights: Array) -> float:
    return float(weights.sum() ** 2 / (weights**2).sum())


def resample(weights: Array, count: int, rng: np.random.Generator) -> Array:
    """Systematically, so that the copies of a row stay together."""
    edges = np.cumsum(weights)
    marks = (np.arange(count) + rng.uniform()) / count * edges[-1]
    return np.asarray(np.searchsorted(edges, marks, "right"))
