"""The mass that is lost where a parameter lies closer to its bound than a double can tell.

Stan rounds such a value onto the bound, and rejects it if the density is infinite there. So the
chains meet a wall that the model does not have.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from slt_stan.core import Array
from slt_stan.engines.protocol import Bound
from slt_stan.inference.target import FREE, LogDensity, thinned

MOST_LOST = 0.01  # nats, a fifth of the default precision of a free energy
# In unconstrained coordinates: where 1 − exp(−x) rounds to 1, and from where exp(−x) underflows,
# or its square does. A wall anywhere else is the model's own.
_ROUNDING, _UNDERFLOW = (30.0, 40.0), 300.0
_CLEAR_OF_NOISE = 0.8  # the share of the way to a wall at which the density is still accurate
_MOST_DRAWS, _MOST_PROBES, _BISECTIONS = 2000, 200, 8


class Loss(NamedTuple):
    nats: float
    name: str  # of the parameter that loses most

    @property
    def cause(self) -> str:
        return (
            f"Part of the distribution of {self.name} lies closer to a bound than double precision "
            "can tell, so Stan rounds it onto the bound and rejects it."
        )

    @property
    def remedy(self) -> str:
        return (
            f"Declare the logit or the logarithm of {self.name} as the parameter and write its "
            "density on that scale, or integrate it out, as beta_binomial does."
        )


def measure(
    density: LogDensity,
    draws: Array,
    restore: Callable[[Array], Array],
    bound: Bound,
    kinds: Array | None,
) -> Loss | None:
    """Return the loss that these draws imply, if it is more than `MOST_LOST`.

    Near a bound the density is a power, and so linear in the coordinate. Each draw in the last half
    of the way to a wall thus tells how much mass lies beyond it.

    `restore` takes positions to the coordinates of the user's program, which `bound` and `kinds`
    describe.
    """
    if kinds is None or len(kinds) != draws.shape[1]:
        return None
    draws = thinned(draws[np.isfinite(draws).all(axis=1)], _MOST_DRAWS)
    if not len(draws) or (kinds == FREE).all():
        return None
    rows, axes = np.nonzero((np.abs(restore(draws)) > _ROUNDING[0] / 2) & (kinds != FREE))
    if not len(rows):
        return None
    chosen = thinned(np.arange(len(rows)), _MOST_PROBES)
    weight = len(rows) / len(chosen) / len(draws)
    starts, axes = draws[rows[chosen]], axes[chosen]
    each, values = np.arange(len(axes)), starts[np.arange(len(axes)), axes]

    def at(factors: Array) -> tuple[Array, Array]:
        """Return the log density and its outward slope, with each coordinate multiplied."""
        points = starts.copy()
        points[each, axes] = factors * values
        height, gradient = density(points)
        return height, np.sign(values) * gradient[each, axes]

    inside, outside = np.ones(len(axes)), np.full(len(axes), 2.0)
    is_walled = ~np.isfinite(at(outside)[0])
    if not is_walled.any():
        return None
    for _ in range(_BISECTIONS):
        middle = (inside + outside) / 2
        is_finite = np.isfinite(at(middle)[0])
        inside, outside = np.where(is_finite, middle, inside), np.where(is_finite, outside, middle)
    walls = inside * np.abs(values)
    at_walls = starts.copy()
    at_walls[each, axes] = inside * values
    places = np.abs(restore(at_walls)[each, axes])
    is_walled &= ((_ROUNDING[0] < places) & (places < _ROUNDING[1])) | (places > _UNDERFLOW)
    with np.errstate(all="ignore"):
        height, slope = at(_CLEAR_OF_NOISE * inside)
        fall = height + slope * (1 - _CLEAR_OF_NOISE) * walls - at(np.ones(len(axes)))[0]
        shares = np.where(is_walled & (slope < 0), np.exp(fall) / -slope / (walls / 2), 0)
    if not weight * np.nansum(shares) > MOST_LOST:
        return None
    moved = np.zeros((2, draws.shape[1]))
    moved[1, axes[np.nanargmax(shares)]] = 1
    name = next(key for key, own in bound.constrain(moved).items() if (own[0] != own[1]).any())
    return Loss(weight * float(np.nansum(shares)), name)
