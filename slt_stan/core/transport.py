"""One density's integral over another's, from draws of the second, which may have more dimensions.

The draws are split into the dimensions b that the first density lacks, and the residuals z of the
rest. With any density g and any map T, Z₁/Z₂ = E₂[q₁(T z) |T| g(b) / q₂]. That generalises the
Savage–Dickey ratio. T is affine, and is fitted to the first density's gradients.
"""

from typing import NamedTuple

import numpy as np
from scipy import linalg, stats

from slt_stan.core import Array, LogDensity, affine

_FITTING_DRAWS = 400  # to which the map is fitted, unless there are many dimensions
_NARROWING = 0.8  # of g's variance, so that its tails are lighter than the draws'
_GOOD_SHARE = 0.5  # of effective draws, at which no more steps are tried


class Transported(NamedTuple):
    """The draws, moved to the smaller density's space, with their importance weights."""

    positions: Array  # (chain, draw, dimension)
    log_weights: Array  # (chain, draw); their exponentials average Z₁/Z₂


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
    own_root = root[count:, count:]

    def whiten(x: Array, log_larger: Array) -> tuple[Array, Array]:
        """Return the draws' residuals z, and the log density that their weights divide by."""
        white = linalg.solve_triangular(root, (x - centre).T, lower=True).T
        log_g = stats.norm.logpdf(white[:, :count], 0, np.sqrt(_NARROWING)).sum(axis=1)
        return white[:, count:], log_larger - log_g + np.log(np.diag(root)[:count]).sum()

    def to_positions(z: Array) -> Array:
        return np.asarray(centre[count:] + z @ own_root.T)

    def whitened(z: Array) -> tuple[Array, Array]:
        values, slopes = smaller(to_positions(z))
        return values, slopes @ own_root

    wanted = max(_FITTING_DRAWS, affine.DRAWS_PER_DIRECTION * len(kept))
    some = slice(None, None, max(1, len(fitting) // wanted))
    larger_scores = np.concatenate(scores[:, :half])[some][:, kept] @ own_root
    z, log_larger = whiten(fitting[some], log_densities[:, :half].ravel()[some])
    best = affine.fit(whitened, z, log_larger, larger_scores, _GOOD_SHARE)

    z, log_larger = whiten(used, log_densities[:, half:].ravel())
    positions = to_positions(best.apply(z))
    log_weights = smaller(positions)[0] - log_larger + best.log_jacobian
    shape = log_densities[:, half:].shape
    return Transported(positions.reshape(*shape, len(kept)), log_weights.reshape(shape))
