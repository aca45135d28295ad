"""Weigh a mode that differs from the draws' own in one coordinate, as an outlier's effect makes.

Along that axis through a draw, the density is the coordinate's exact conditional. Its mass beyond
the valley over its mass before it, averaged over the draws, is the ratio of the two modes' masses.
That holds in a hierarchy too, where a peak says little about the mass around it.
"""

import math
from collections.abc import Iterator

import numpy as np
from scipy.special import expit

from slt_stan.core import Array
from slt_stan.core.weights import ImportanceWeights, log_sum
from slt_stan.inference import peaks
from slt_stan.inference.target import LogDensity, thinned

_DRAWS, _FEWEST_EFFECTIVE = 96, 12
_BISECTIONS = 16
_MOST_AXES, _MOST_OF_A_TOP = 8, 3
_APART = 4  # standard deviations of the draws, from which a coordinate has left them
_STEPS = np.linspace(-4, 4, 33)  # the nodes lie at the sinh of these, in conditional sd


def weighed(
    density: LogDensity, x: Array, tops: Array, count: int, rng: np.random.Generator
) -> Iterator[tuple[float, Array, float, Array]]:
    """Modes along the axes in which these tops, highest first, lie far from the draws `x`.

    For each: the log of its mass over that of the draws, `count` draws of it, the log's MCSE,
    and the rows of `x` that those draws were moved from.
    """
    low, centre, high = np.quantile(x, [0.16, 0.5, 0.84], axis=0)
    spread = (high - low) / 2 + 1e-300
    gaps: dict[tuple[int, bool], float] = {}
    for distance in (tops - centre) / spread:
        for axis in np.argsort(-np.abs(distance))[:_MOST_OF_A_TOP].tolist():
            if abs(distance[axis]) > _APART:
                gaps.setdefault((axis, distance[axis] > 0), distance[axis] * spread[axis])
    for (axis, _), gap in list(gaps.items())[:_MOST_AXES]:
        around = centre[axis] + spread[axis] * np.linspace(-_APART, _APART, 9)
        beyond = np.sort(centre[axis] + gap * np.geomspace(1 / 4, 8, 21))
        if found := _weighed(density, x, axis, around, beyond, count, rng):
            yield found


def _weighed(
    density: LogDensity,
    x: Array,
    axis: int,
    around: Array,
    beyond: Array,
    count: int,
    rng: np.random.Generator,
) -> tuple[float, Array, float, Array] | None:
    if len(_summits(density, thinned(x, 4), axis, beyond)[0]) < 3:
        return None
    far, has_far = _summits(density, some := thinned(x, _DRAWS), axis, beyond)
    near, has_near = _summits(density, some[has_far], axis, around)
    far = far[has_near]
    if len(far) < _FEWEST_EFFECTIVE or peaks.are_joined(density, near, far).mean() > 0.1:
        return None
    places, other = _masses(density, far, near, axis)
    other -= log_sum(_masses(density, near, far, axis)[1].T)[:, None]
    ratios = log_sum(other.T)
    effective = ImportanceWeights(ratios).effective_size
    if not effective > _FEWEST_EFFECTIVE:
        return None  # other coordinates must move too
    cells = rng.permutation(ImportanceWeights(other).resample(count, rng))
    drawn = far[cells // len(_STEPS)]
    drawn[:, axis] = places.ravel()[cells]
    log_share = float(log_sum(ratios)) - math.log(len(some))
    # The draws may cross now and then. It is missed if they give it under half of its due.
    is_there = np.abs(x[:, axis] - np.median(far[:, axis])) < np.abs(
        x[:, axis] - np.median(near[:, axis])
    )
    if is_there.mean() > expit(log_share) / 2:
        return None
    origins = some[has_far][has_near][cells // len(_STEPS)]
    return log_share, drawn, math.sqrt(max(1 / effective - 1 / len(some), 0)), origins


def _summits(density: LogDensity, x: Array, axis: int, grid: Array) -> tuple[Array, Array]:
    """The rows of `x` that have a maximum within the grid, moved to the highest; and which do."""
    height, slope = _along(density, x, axis, np.tile(grid, (len(x), 1)))
    is_bracket = (slope[:, :-1] > 0) & (slope[:, 1:] <= 0)
    cell = np.where(is_bracket, np.maximum(height[:, :-1], height[:, 1:]), -np.inf).argmax(axis=1)
    has_one = np.asarray(is_bracket.any(axis=1))
    x, low, high = x[has_one], grid[cell[has_one]], grid[cell[has_one] + 1]
    for _ in range(_BISECTIONS if len(x) else 0):
        x[:, axis] = (low + high) / 2
        rises = density(x)[1][:, axis] > 0
        low, high = np.where(rises, x[:, axis], low), np.where(rises, high, x[:, axis])
    return x, has_one


def _masses(density: LogDensity, tops: Array, others: Array, axis: int) -> tuple[Array, Array]:
    """Nodes around each top, and the log mass at each. They end halfway to the other top."""
    own, gap = tops[:, [axis]], (others - tops)[:, [axis]]
    slope = _along(density, tops, axis, own + 1e-5 * gap * [-1, 1])[1]
    sd = np.fmax(-np.diff(slope) / (2e-5 * gap), gap**-2) ** -0.5
    heights = _along(density, tops, axis, places := own + sd * np.sinh(_STEPS))[0]
    is_own = np.isfinite(heights) & ((places - own) / gap < 0.5)
    return places, np.where(is_own, heights + np.log(sd * np.cosh(_STEPS)), -np.inf)


def _along(density: LogDensity, x: Array, axis: int, places: Array) -> tuple[Array, Array]:
    points = np.repeat(x, places.shape[1], axis=0)
    points[:, axis] = places.ravel()
    height, gradient = density(points)
    return height.reshape(places.shape), gradient[:, axis].reshape(places.shape)
