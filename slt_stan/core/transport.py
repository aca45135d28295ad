"""One density's integral over another's, from draws of the second, which may have more dimensions.

The draws are split into the dimensions b that the first density lacks, and the residuals z of the
rest. With any density g and any map T, Z₁/Z₂ = E₂[q₁(T z) |T| g(b) / q₂]. That generalises the
Savage–Dickey ratio. T is affine, and is fitted to the first density's gradients.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy import linalg, special, stats

from slt_stan.core import Array, LogDensity

_FITTING_DRAWS = 400  # to which the map is fitted, unless there are many dimensions
_DRAWS_PER_DIMENSION = 4  # to which it is fitted if there are
_MOST_STEPS = 20  # of Newton's method
_STEP_SHARES = (1, 0.5, 0.2)  # of a Newton step, tried in turn
_WIDEST_RANGE = 1e3  # of the log weights in their mean, so that a weight of zero leaves it finite
_NARROWING = 0.8  # of g's variance, so that its tails are lighter than the draws'
_MOST_STRETCH, _LONGEST_STEP = 4.0, 4.0  # in one step, in standard deviations
_LEAST_GAIN = 0.02  # in the mean log weight, for a step to be taken
_GOOD_SHARE = 0.5  # of effective draws, at which no more steps are tried


class Transported(NamedTuple):
    """The draws, moved to the smaller density's space, with their importance weights."""

    positions: Array  # (chain, draw, dimension)
    log_weights: Array  # (chain, draw); their exponentials average Z₁/Z₂


class _Map(NamedTuple):
    """The affine map T z = shift + stretch @ z."""

    shift: Array
    stretch: Array


class _Trial(NamedTuple):
    """A map, with what the smaller density gives at the draws that it moves."""

    map: _Map
    positions: Array
    log_weights: Array
    scores: Array  # in the coordinates before the map

    @property
    def bound(self) -> float:
        """The mean log weight, which is below the log ratio by the two densities' divergence."""
        return float(np.maximum(self.log_weights, self.log_weights.max() - _WIDEST_RANGE).mean())

    @property
    def effective_share(self) -> float:
        """The share of the draws that stay effective under the weights."""
        weights = special.softmax(self.log_weights)
        return float(np.nan_to_num(1 / (len(weights) * weights @ weights)))


def measure_unreached(draws: Array, kept: Array) -> float:
    """Return the mass of g beyond the outermost draws.

    `transport` would miss it with no sign in its weights. A scale near zero has much, as the
    posterior of its log ends abruptly.
    """
    lacking = np.delete(np.concatenate(draws), kept, axis=1)
    scores = stats.zscore(lacking) / np.sqrt(_NARROWING)
    return float(stats.norm.cdf([scores.min(axis=0), -scores.max(axis=0)]).sum())


def transport(
    smaller: LogDensity, draws: Array, log_densities: Array, scores: Array, kept: Array
) -> Transported:
    """Return the second half of each chain, moved to the smaller density and weighted.

    `log_densities` and `scores` are the larger density's at its (chain, draw, dimension) `draws`.
    `kept` lists the smaller one's dimensions. The first half of each chain only fits the map.
    """
    half = draws.shape[1] // 2
    lacking = np.setdiff1d(np.arange(draws.shape[2]), kept)
    order = np.r_[lacking, kept]
    count = len(lacking)
    fitting, used = (np.concatenate(part)[:, order] for part in np.split(draws, [half], axis=1))
    centre = fitting.mean(axis=0)
    root = np.linalg.cholesky(np.atleast_2d(np.cov(fitting.T)))

    def prepare(x: Array, log_larger: Array) -> tuple[Callable[[_Map], _Trial], Array]:
        """Return a function that tries a map on the draws `x`, and their residuals z."""
        white = linalg.solve_triangular(root, (x - centre).T, lower=True).T
        z = white[:, count:]
        log_g = stats.norm.logpdf(white[:, :count], 0, np.sqrt(_NARROWING)).sum(axis=1)
        rest = log_g - log_larger - np.log(np.diag(root)).sum()

        def try_map(to: _Map) -> _Trial:
            """Return the draws as this map moves and weights them."""
            positions = to.shift + z @ to.stretch.T
            values, slopes = smaller(positions)
            log_weights = values + rest + np.linalg.slogdet(to.stretch)[1]
            return _Trial(to, positions, log_weights, slopes @ to.stretch)

        return try_map, z

    wanted = max(_FITTING_DRAWS, _DRAWS_PER_DIMENSION * len(kept))
    some = slice(None, None, max(1, len(fitting) // wanted))
    first = _Map(centre[count:], root[count:, count:])
    larger_scores = np.concatenate(scores[:, :half])[some][:, kept] @ first.stretch
    try_on_fitting, z = prepare(fitting[some], log_densities[:, :half].ravel()[some])
    best = _fit_map(try_on_fitting, z, larger_scores, first)

    try_on_used, _ = prepare(used, log_densities[:, half:].ravel())
    moved = try_on_used(best)
    shape = log_densities[:, half:].shape
    return Transported(moved.positions.reshape(*shape, len(kept)), moved.log_weights.reshape(shape))


def _fit_map(
    try_map: Callable[[_Map], _Trial], z: Array, larger_scores: Array, first: _Map
) -> _Map:
    """Return the map with the most effective draws along a path of Newton steps from `first`."""
    path = [try_map(first)]
    while z.size and len(path) < _MOST_STEPS and path[-1].effective_share < _GOOD_SHARE:
        last = path[-1]
        trials = map(try_map, _propose_maps(last, z, larger_scores))
        better = next((trial for trial in trials if trial.bound > last.bound + _LEAST_GAIN), None)
        if better is None:
            break
        path.append(better)
    return max(path, key=lambda trial: trial.effective_share).map


def _propose_maps(last: _Trial, z: Array, larger_scores: Array) -> Iterator[_Map]:
    """Yield the map after a Newton step on the mean score and curvature, and after shorter ones.

    The larger density's score and curvature, which are known to average 0 and 1, are subtracted,
    and most of the noise goes with them.
    """
    excess = np.where(np.isfinite(last.log_weights)[:, None], last.scores - larger_scores, 0)
    slopes = np.linalg.lstsq(z - z.mean(axis=0), excess - excess.mean(axis=0))[0]
    curvatures, axes = np.linalg.eigh(np.eye(z.shape[1]) - (slopes + slopes.T) / 2)
    curvatures = np.maximum(np.abs(curvatures), _MOST_STRETCH**-2)
    step = axes @ (excess.mean(axis=0) @ axes / curvatures)
    step *= min(1, _LONGEST_STEP / (np.abs(step).max() + 1e-300))
    change = np.clip(curvatures**-0.5, 1 / _MOST_STRETCH, _MOST_STRETCH)
    shift, stretch = last.map
    for share in _STEP_SHARES:
        yield _Map(shift + share * stretch @ step, stretch @ (axes * change**share) @ axes.T)
