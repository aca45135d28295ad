"""The affine map that takes draws of one density towards another, fitted to their gradients.

Both are in coordinates in which the first is about a standard normal. The map stretches only the
directions in which the gradients differ, since fitting the rest would add nothing but noise.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import special

from slt_stan.core import Array, LogDensity

DRAWS_PER_DIRECTION = 4  # to fit a stretch
_EXPLAINED = 0.95  # of the variance of the gradients' difference, by the stretched directions
_MOST_STEPS = 20  # of Newton's method
_STEP_SHARES = (1, 0.5, 0.2)  # of a Newton step, tried in turn
_WIDEST_RANGE = 1e3  # of the log weights in their mean, so that a weight of zero leaves it finite
_MOST_STRETCH, _LONGEST_STEP = 4.0, 4.0  # in one step, in standard deviations
_LEAST_GAIN = 0.02  # in the mean log weight, for a step to be taken


class Map(NamedTuple):
    """A stretch within the span of some orthonormal directions, and then a shift."""

    directions: Array  # (dimension, direction)
    stretch: Array  # (direction, direction)
    shift: Array

    def apply(self, z: Array) -> Array:
        """Return where these rows go."""
        return np.asarray(self.shift + self.transform(z, self.stretch))

    def undo(self, z: Array) -> Array:
        """Return where these rows came from."""
        return self.transform(z - self.shift, np.linalg.inv(self.stretch))

    def transform(self, rows: Array, matrix: Array) -> Array:
        """Return the rows, with their parts along the directions multiplied by the matrix."""
        change = matrix - np.eye(len(matrix))
        return np.asarray(rows + rows @ self.directions @ change.T @ self.directions.T)

    @property
    def log_jacobian(self) -> float:
        """The log of the factor by which it changes volumes."""
        return float(np.linalg.slogdet(self.stretch)[1])


class _Trial(NamedTuple):
    """A map, with what the second density gives at the draws that it moves."""

    map: Map
    log_weights: Array
    excess: Array  # of its score over the first density's, in the coordinates before the map

    @property
    def bound(self) -> float:
        """The mean log weight, which is below the log ratio by the two densities' divergence."""
        return float(np.maximum(self.log_weights, self.log_weights.max() - _WIDEST_RANGE).mean())

    @property
    def effective_share(self) -> float:
        """The share of the draws that stay effective under the weights."""
        weights = special.softmax(self.log_weights)
        return float(np.nan_to_num(1 / (len(weights) * weights @ weights)))


def fit(
    second: LogDensity, z: Array, log_densities: Array, scores: Array, good_share: float
) -> Map:
    """Return the map with the most effective draws along a path of Newton steps.

    `log_densities` and `scores` are the first density's, at its draws `z`. The path ends once
    `good_share` of the draws are effective.
    """

    def try_map(to: Map) -> _Trial:
        values, slopes = second(to.apply(z))
        log_weights = values - log_densities + to.log_jacobian
        is_possible = np.isfinite(log_weights + slopes.sum(axis=1))
        excess = np.where(is_possible[:, None], to.transform(slopes, to.stretch.T) - scores, 0)
        return _Trial(to, np.where(is_possible, log_weights, -np.inf), excess)

    dimension = z.shape[1]
    unmoved = try_map(Map(np.empty((dimension, 0)), np.eye(0), np.zeros(dimension)))
    if not dimension:
        return unmoved.map
    directions = _find_directions(unmoved.excess)
    first = Map(directions, np.eye(directions.shape[1]), unmoved.map.shift)
    path = [unmoved._replace(map=first)]
    while len(path) < _MOST_STEPS and path[-1].effective_share < good_share:
        last = path[-1]
        trials = map(try_map, _propose_maps(last, z))
        better = next((trial for trial in trials if trial.bound > last.bound + _LEAST_GAIN), None)
        if better is None:
            break
        path.append(better)
    return max(path, key=lambda trial: trial.effective_share).map


def _find_directions(excess: Array) -> Array:
    """Return the principal directions of these rows, as columns."""
    _, spreads, axes = np.linalg.svd(excess - excess.mean(axis=0), full_matrices=False)
    variances = np.cumsum(spreads**2)
    count = 1 + np.searchsorted(variances, _EXPLAINED * variances[-1])
    return np.asarray(axes[: min(count, len(excess) // DRAWS_PER_DIRECTION)].T)


def _propose_maps(last: _Trial, z: Array) -> Iterator[Map]:
    """Yield the map after a Newton step on the mean score and curvature, and after shorter ones.

    The first density's score and curvature, which are known to average 0 and 1, were subtracted,
    and most of the noise went with them.
    """
    directions, stretch, shift = last.map
    pull = last.excess.mean(axis=0)
    along, pulled = (z - z.mean(axis=0)) @ directions, (last.excess - pull) @ directions
    slopes = np.linalg.lstsq(along, pulled)[0]
    curvatures, axes = np.linalg.eigh(np.eye(len(slopes)) - (slopes + slopes.T) / 2)
    curvatures = np.maximum(np.abs(curvatures), _MOST_STRETCH**-2)
    step = last.map.transform(pull, (axes / curvatures) @ axes.T)
    step *= min(1, _LONGEST_STEP / (np.abs(step).max() + 1e-300))
    change = np.clip(curvatures**-0.5, 1 / _MOST_STRETCH, _MOST_STRETCH)
    for share in _STEP_SHARES:
        yield Map(
            directions,
            stretch @ (axes * change**share) @ axes.T,
            shift + share * last.map.transform(step, stretch),
        )
