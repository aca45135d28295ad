"""A fit's draws, moved to where the posterior without one unit lies, and weighted there.

A unit's likelihood depends on few directions, so an affine map along those leaves nearly even
weights. That takes a few evaluations of the density for each draw, and no sampling.
"""

import math
from typing import NamedTuple

import numpy as np

from slt_stan.core import Array, LogDensity, affine
from slt_stan.core.weights import ImportanceWeights, count_effective
from slt_stan.inference import verdict
from slt_stan.inference.metric import Metric

_FITTING_DRAWS = 100
_GOOD_SHARE = 0.95  # of effective draws, at which the map is improved no further
# Below this share the map does not suit the posterior, as on a curved ridge, and the ratio is low.
_LEAST_SHARE = 0.3
_DRAWS_PER_DIMENSION = 4  # below which the posterior's correlations are ignored
_WIDENING = 1.35  # of the stretch, since the density's tails are mostly heavier than the fit's
_ONE_STAYS_IN = 3  # draws
_PRECISION = 0.15  # nats, for one unit


class Moved(NamedTuple):
    """The log ratio of a density's constant to the fit's."""

    log_ratio: float
    influence: Array  # of each of the fit's draws


class MovableDraws:
    """The draws of a fit, in coordinates in which they are about standard normal."""

    def __init__(self, density: LogDensity, draws: Array, used: int) -> None:
        """`used` is how many of the (draw, dimension) each ratio takes."""
        self._density = density
        self._log_densities, scores = density(draws)
        is_dense = len(draws) >= _DRAWS_PER_DIMENSION * draws.shape[1]
        self._metric = Metric.fit(draws, scores, is_dense=is_dense)
        self._centre = draws.mean(axis=0)
        self._white = self._metric.whiten(draws - self._centre)
        self._scores = self._metric.to_force(scores)
        self._stride = math.ceil(len(draws) / used)

    def move_to(self, density: LogDensity, rng: np.random.Generator) -> Moved | None:
        """Return the log ratio for this density, or None if the moved draws do not suit it."""

        def whitened(z: Array) -> tuple[Array, Array]:
            values, scores = density(self._to_positions(z))
            return values, self._metric.to_force(scores)

        some = rng.permutation(len(self._white))[:_FITTING_DRAWS]
        z = self._white[some]
        to = affine.fit(whitened, z, self._log_densities[some], self._scores[some], _GOOD_SHARE)
        # A boundary moves with the draws, and no weight would show the mass that it then shuts out.
        if not np.isfinite(self._density(self._to_positions(to.undo(z)))[0]).all():
            return None

        for widening, stride in (_WIDENING, self._stride), (1, 1), (_WIDENING**2, 1):
            rows = slice(rng.integers(stride), None, stride)
            moved = self._weigh(density, to._replace(stretch=widening * to.stretch), rows)
            if moved:
                return moved
        return None

    def _weigh(self, density: LogDensity, to: affine.Map, rows: slice) -> Moved | None:
        """Return the ratio from these draws under the map, or None if their weights are uneven.

        Some draws stay, and all are weighed against the mixture of the two kinds (Owen and Zhou
        2000, JASA 95). A map shifts draws out of a funnel's neck, and none would show its mass.
        """
        z, own = self._white[rows], self._log_densities[rows]
        stays = np.arange(len(z)) % _ONE_STAYS_IN == 0
        points = np.where(stays[:, None], z, to.apply(z))
        other = self._density(self._to_positions(np.where(stays[:, None], to.undo(z), points)))[0]
        if_stayed = np.where(stays, own, other)
        if_moved = np.where(stays, other, own) - to.log_jacobian
        mixture = np.logaddexp(np.log(stays.mean()) + if_stayed, np.log1p(-stays.mean()) + if_moved)
        weights = ImportanceWeights(density(self._to_positions(points))[0] - mixture)

        # This is known to average zero, and takes out the noise that the mixture adds.
        control = np.exp(if_moved - mixture) - 1
        if not np.isfinite(weights.relative + control).all():
            return None
        slope = np.linalg.lstsq((control - control.mean())[:, None], weights.relative)[0]
        steadied = weights.relative - slope * control
        relative = steadied / steadied.mean()
        is_even = count_effective(relative) > _LEAST_SHARE * len(z) and steadied.mean() > 0
        if not (is_even and verdict.are_sound_weights(relative[None], _PRECISION)):
            return None
        influence = np.zeros(len(self._white))
        influence[rows] = (relative - 1) * len(influence) / len(z)
        return Moved(weights.log_mean + math.log(steadied.mean()), influence)

    def _to_positions(self, z: Array) -> Array:
        """Return the positions that have these whitened coordinates."""
        return np.asarray(self._centre + self._metric.to_velocity(z))
