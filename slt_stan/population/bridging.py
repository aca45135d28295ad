"""A density's normalising constant from Markov chains of it, and a search for what they missed."""

import math

import numpy as np

from slt_stan.core import Array, mcse
from slt_stan.core.bridge import Bridged, bridge
from slt_stan.population import learning, modes, peaks, proposals
from slt_stan.population.mixture import Mixture
from slt_stan.population.target import LogDensity

_MOST_FOR_A_MIXTURE = 25  # dimensions
_MOST_DRAWS = 20_000  # of the chains, for each use
MAX_R_HAT = 1.05


def constant(
    density: LogDensity, positions: Array, error: float, most_draws: int, rng: np.random.Generator
) -> tuple[Bridged, int]:
    """`positions` is (chain, draw, dimension). Also returns the number of fresh draws.

    The first half of each chain shapes the proposal, and the second is bridged to it.
    """
    stride = -(-positions[..., 0].size // (2 * _MOST_DRAWS))
    fitted, held = np.array_split(positions[:, ::stride], 2, axis=1)
    with np.errstate(all="ignore"):
        proposal, density = _fitted(density, np.concatenate(fitted), rng)
        x = np.concatenate(held)
        own = (density(x)[0] - proposal.log_density(x)).reshape(held.shape[:2])
        proposed = np.empty(0)
        while True:
            more = proposals.log_ratios(density, proposal, max(len(proposed), 2 * len(x)), rng)
            found = bridge(own, proposed := np.r_[proposed, more])
            if found.mcse <= error or 2 * len(proposed) > min(most_draws, 32 * len(x)):
                return found, len(proposed)


def _fitted(density: LogDensity, x: Array, rng: np.random.Generator) -> tuple[Mixture, LogDensity]:
    if x.shape[1] <= _MOST_FOR_A_MIXTURE:
        x = x[:: -(-len(x) // 3000)]
        return proposals.refined(density, x, len(x) / 2, rng)[0], density
    proposal = learning.by_scores(x, density(x)[1])

    def warped(positions: Array) -> tuple[Array, Array]:
        """Warp-III: averaged with its mirror image, a density keeps its constant, not its skew."""
        value, gradient = density(positions)
        return np.logaddexp(value, density(2 * proposal.mean - positions)[0]) - math.log(
            2
        ), gradient

    trial = x[:: -(-len(x) // 300)]
    plain, even = (np.var(f(trial)[0] - proposal.log_density(trial)) for f in (density, warped))
    return proposal, warped if plain > 0.3 and even < 0.8 * plain else density


def largest_r_hat(positions: Array) -> float:
    """Over the coordinates whose chains lie furthest apart."""
    halves = np.concatenate(np.split(positions[:, : positions.shape[1] // 2 * 2], 2, axis=1))
    apart = halves.mean(axis=1).std(axis=0) / (positions.std(axis=(0, 1)) + 1e-300)
    return max(mcse.r_hat(positions[..., k]) for k in np.argsort(-apart)[:3])


def missed_mass(
    density: LogDensity, positions: Array, log_constant: float, rng: np.random.Generator
) -> float:
    """The log of the heaviest peak's mass, relative to the draws', among those beyond a valley.

    The climbs start far and wide, and at the draws' mirror image.
    """
    x = np.concatenate(positions)
    centre, spread = x.mean(axis=0), x.std(axis=0) + 1e-300
    scale, count = np.maximum(spread, np.maximum(np.abs(centre), 1)), 24 if x.shape[1] < 100 else 6
    starts = np.vstack(
        [
            -centre,
            rng.uniform(-2, 2, (count, len(centre))),
            centre + scale * rng.normal(size=(count // 2, len(centre))),
        ]
    )
    with np.errstate(all="ignore"):
        ends, heights = peaks.climb(density, starts, scale)
        if not len(ends):
            return -math.inf
        x = x[:: -(-len(x) // 500)]
        nearest = x[[(((x - end) / spread) ** 2).sum(axis=1).argmin() for end in ends]]
        apart = np.flatnonzero(~modes.are_joined(density, ends, nearest))
        found = [peaks.measured(density, ends[k], heights[k], scale) for k in apart[:4]]
    return max((peak.log_mass - log_constant for peak in found if peak), default=-math.inf)
