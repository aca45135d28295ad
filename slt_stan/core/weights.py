"""Importance weights, and resampling by them."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from slt_stan.core import Array


@dataclass(frozen=True)
class ImportanceWeights:
    """The weights of some draws: the density that is wanted, over the one they were drawn from."""

    log_ratios: Array  # of any shape, with −inf where the wanted density is zero

    @property
    def log_mean(self) -> float:
        """The estimate of the log ratio of the two densities' normalising constants."""
        return self._log_total - math.log(self.log_ratios.size)

    @functools.cached_property
    def normalised(self) -> Array:
        """The weights with a sum of 1."""
        return np.asarray(np.exp(self.log_ratios - self._log_total))

    @property
    def relative(self) -> Array:
        """The weights with a mean of 1."""
        return self.normalised * self.log_ratios.size

    @property
    def effective_size(self) -> float:
        """The number of unweighted draws that these are worth."""
        return count_effective(self.normalised)

    def truncate(self) -> Array:
        """Return weights of which none dominates, with their effective size as their sum.

        Each is cut at √count times the mean (Ionides 2008, J. Comput. Graph. Stat. 17, 295-311).
        """
        weights = np.minimum(self.normalised, self.log_ratios.size**-0.5)
        return np.asarray(weights * count_effective(weights) / weights.sum())

    def temper(self) -> "ImportanceWeights":
        """Return these weights, or a root of them, with half of the possible draws effective.

        A root gives the weights of a density that lies part of the way to the wanted one.
        """
        weights, possible = self, np.isfinite(self.log_ratios).sum()
        while weights.effective_size < possible / 2:
            weights = ImportanceWeights(weights.log_ratios / 2)
        return weights

    def resample(self, count: int, rng: np.random.Generator) -> Array:
        """Return the flat indices of `count` draws that need no weights, in rising order."""
        return resample(self.normalised.ravel(), count, rng)

    @functools.cached_property
    def _log_total(self) -> float:
        return float(log_sum(self.log_ratios.ravel()))


def count_effective(weights: Array) -> float:
    """Return Kish's effective size of draws with these weights."""
    return float(weights.sum() ** 2 / (weights**2).sum())


def resample(weights: Array, count: int, rng: np.random.Generator) -> Array:
    """Return `count` indices by systematic resampling, so the copies of a row stay together."""
    edges = np.cumsum(weights)
    marks = (np.arange(count) + rng.uniform()) / count * edges[-1]
    return np.asarray(np.searchsorted(edges, marks, "right"))


def log_sum(logs: Array) -> Array:
    """Return log Σ exp over the first axis. SciPy's takes longer to start than this to finish."""
    largest = logs.max(axis=0)
    largest = np.where(np.isfinite(largest), largest, 0)
    return np.asarray(largest + np.log(np.exp(logs - largest).sum(axis=0)))
