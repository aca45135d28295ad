"""The Pareto shape k of a right tail, and importance weights that are smoothed by it.

ArviZ fits the generalised Pareto distribution, which is continuous. A tail of a few distinct
values, or one that ends in a plateau, has no such shape. It is bounded, so it is left as it is, and
judged by how many draws stay effective.
"""

import math

import numpy as np
from arviz_stats.base import array_stats

from slt_stan.core import Array

_SHORTEST_TAIL = 5  # draws, which ArviZ's fit needs
_DISTINCT_SHARE = 0.2  # of a tail's values. Metropolis chains repeat theirs, but less than this.
# Importance weights have a variance up to the first k, and a usable mean up to the second (Vehtari
# and others 2024, JMLR 25(72)).
MILD_K, MAX_K = 0.5, 0.7
# The 10 largest draws of a tail with k = 0.7 lie within a factor of 1.5 once in 1,600 samples.
_PLATEAU_DRAWS, _PLATEAU_RATIO = 10, 1.5
# Of S weights, the largest is about S^k times their mean. Under S^0.3 it belies a k above 0.5.
_EVEN_POWER = 0.3


def tail_shape(values: Array) -> float:
    """Return k for these values. Above 0.5 they have no variance, and above 1 no mean."""
    ordered = np.sort(values, axis=None)
    if not np.isfinite(ordered[-1]):
        return math.inf
    ordered = np.maximum(ordered, ordered[np.isfinite(ordered)][0])
    if ordered[0] == ordered[-1]:
        return 0.0
    scaled = ordered / np.abs(ordered).max()
    excess = _tail_excess(scaled)
    if _can_be_fitted(excess):
        with np.errstate(all="ignore"):
            shape = float(array_stats.pareto_khat(scaled[None], r_eff=1.0, tail="right"))
        if _is_credible(shape, excess):
            return shape
    return _equivalent_shape(scaled - scaled[0])


def smooth(log_weights: Array) -> tuple[Array, float]:
    """Return Pareto-smoothed log weights, up to a constant, and their k."""
    if not np.isfinite(log_weights.max()):
        return log_weights, math.inf
    weights = np.exp(log_weights - log_weights.max())
    excess = _tail_excess(np.sort(weights))
    if _can_be_fitted(excess):
        with np.errstate(all="ignore"):
            # ArviZ takes the log likelihood, and changes its sign itself.
            smoothed, shape = array_stats.psislw(-log_weights)
        is_even = weights.mean() * len(weights) ** _EVEN_POWER > 1
        if _is_credible(float(shape), excess) and not (is_even and shape > MILD_K):
            return smoothed, float(shape)
    return log_weights, _equivalent_shape(weights)


def estimate_shortfall(largest: Array, k: Array) -> Array:
    """Return the share by which the mean of smoothed weights is expected to be too low.

    `largest` is the largest weight's share of their sum. It stands for all of the tail beyond the
    other draws, but is that tail's median, and not its mean. The draws that seem mildest lack the
    most, so in regressions and models of counts the shortfall is about twice that difference.
    """
    k = np.clip(k, 0, MAX_K)
    return np.asarray(2 * largest * (1 / ((1 - k) * 2**k) - 1))


def _tail_excess(ordered: Array) -> Array:
    """Return how far each value of the tail lies above the largest value outside it."""
    size = int(min(len(ordered) / 5, 3 * math.sqrt(len(ordered))))
    return np.asarray(ordered[len(ordered) - size :] - ordered[-size - 1])


def _can_be_fitted(excess: Array) -> bool:
    """Tell whether the tail is long and varied enough for a generalised Pareto fit.

    The fit of Zhang and Stephens (2009) divides by the first quartile.
    """
    if len(excess) < _SHORTEST_TAIL or excess[int(len(excess) / 4 + 0.5) - 1] <= 0:
        return False
    return len(np.unique(excess)) > max(1, _DISTINCT_SHARE * len(excess))


def _is_credible(shape: float, excess: Array) -> bool:
    """Tell whether the fitted shape can be believed.

    A cluster of draws above all others can be fitted as a heavy tail, though it is a bound.
    """
    largest = excess[-_PLATEAU_DRAWS:]
    is_plateau = len(excess) > _PLATEAU_DRAWS and largest[-1] < _PLATEAU_RATIO * largest[0]
    return math.isfinite(shape) and not (is_plateau and shape > MILD_K)


def _equivalent_shape(weights: Array) -> float:
    """Return the k at which as few draws would be effective as are under these weights.

    Of S draws, about S / 10^(k / (1 − k)) are (Vehtari and others 2024).
    """
    digits = math.log10(len(weights) * (weights**2).sum() / weights.sum() ** 2)
    return digits / (1 + digits)
