"""Where a density's latent states lie, and their integral where they are nearly normal."""

import functools

import numpy as np

from slt_stan.core import Array
from slt_stan.inference.effects import series
from slt_stan.inference.effects.estimate import MOST_OUTER, Integrated, prepare_modes
from slt_stan.inference.effects.layout import Layout
from slt_stan.inference.effects.marginal import Unsuited
from slt_stan.inference.effects.series import Band, Series
from slt_stan.inference.effort import Effort
from slt_stan.inference.target import CONSTRAINED, FREE, POSITIVE, Target, thin
from slt_stan.inference.vanishing_noise import FEWEST_STATES

_MOST_DENSE = 150  # states that may all be linked, as in a non-centred series
_FEW_OUTER = 6  # coordinates, beyond which a dense band is cheaper than a poor proposal
_CHECKED_DRAWS, _MOST_MISFIT = 16, 3  # of the pilot; nats


def integrate(target: Target, draws: Array, effort: Effort) -> Integrated:
    """Return the modes of the marginal density, or raise `Unsuited`."""
    band = find_states(target, np.median(draws, axis=0), effort.rng)
    along = functools.partial(Series, target.joint, band)
    some = thin(draws, _CHECKED_DRAWS)
    if not (along(some[0]).measure_misfit(some) < _MOST_MISFIT).all():
        raise Unsuited("they are too far from normal, given the other parameters")
    return prepare_modes(target, band.layout, along, effort, draws)


def find_states(target: Target, centre: Array, rng: np.random.Generator) -> Band:
    """Return the band of the longest parameters at the posterior's centre, or raise `Unsuited`."""
    matrices = target.matrices(FREE, POSITIVE, CONSTRAINED)
    longest = max((max(each.shape) for each in matrices), default=0)
    long = [each for each in matrices if max(each.shape) >= max(longest // 2, FEWEST_STATES)]
    lags = (*series.LAGS, _MOST_DENSE) if len(centre) <= _MOST_DENSE + MOST_OUTER else series.LAGS
    band = series.find_band(target, long, centre, lags, rng)
    if not band:
        raise Unsuited("there are none, or too many that are all linked")
    is_dense = band.lag == band.layout.width - 1
    if is_dense or (band.layout.shared > _FEW_OUTER and len(centre) <= _MOST_DENSE):
        band = _add_linear_coordinates(target, band, centre)
    if band.layout.shared > MOST_OUTER:
        raise Unsuited(f"there are over {MOST_OUTER} other parameters")
    return band


def _add_linear_coordinates(target: Target, band: Band, centre: Array) -> Band:
    """Return a dense band, with the other coordinates in which the density stays quadratic.

    The first level of a non-centred series is one. Left outside, it would keep the funnel.
    """
    outer, (states,) = band.layout.outer, band.layout.blocks
    for axis in band.layout.outer:
        if len(outer) > 1 and series.is_quadratic(target.joint, centre, np.r_[axis, states]):
            outer, states = outer[outer != axis], np.r_[axis, states]
    return band._replace(layout=Layout(outer, states[:0], states[None]), lag=len(states) - 1)
