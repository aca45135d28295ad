"""Latent states whose noise may vanish: the sign of it in draws, and where those states lie.

If the states can match the data exactly, the noise may be near zero. Its funnel lies in the
likelihood, so no change of the prior's form opens it, and NUTS cuts it off with hardly a sign.
The marginal density of the other parameters has no funnel.
"""

import functools

import numpy as np

from slt_stan.core import Array
from slt_stan.doubts import Doubt
from slt_stan.inference import verdict
from slt_stan.inference.effects import series
from slt_stan.inference.effects.estimate import MOST_OUTER, Integrated, prepare_modes
from slt_stan.inference.effects.layout import Layout
from slt_stan.inference.effects.marginal import Unsuited
from slt_stan.inference.effects.series import Band, Series
from slt_stan.inference.effort import Effort
from slt_stan.inference.target import CONSTRAINED, FREE, POSITIVE, Target, thin

_FEWEST_STATES = 8
_MOST_DENSE = 150  # states that may all be linked, as in a non-centred series
_FEW_OUTER = 6  # coordinates, beyond which a dense band is cheaper than a poor proposal
_CHECKED_DRAWS, _MOST_MISFIT = 16, 3  # of the pilot; nats

_EXAMINED_DRAWS = 800
_LEAST_CORRELATION = 0.8  # of the log likelihood with the logarithm of the noise
_LOOSE = 0.22  # the sd of that logarithm, from which about a hundredth of the mass is near zero
_LOW_SHARE = 0.2  # of the draws, those with the least noise
_GENTLE_SLOPE = 2.5  # nats for each unit of the logarithm; a tail that reaches zero has about 1


def are_wide(target: Target, x: Array) -> bool:
    """Tell whether the log likelihood of these posterior draws varies as it does in a funnel.

    Elsewhere each parameter adds about a half to its variance, or less.
    """
    return bool(target.points(thin(x, _EXAMINED_DRAWS)).total.var() > x.shape[1])


@np.errstate(all="ignore")
def doubt_noise(target: Target, inv_temp: float, x: Array) -> list[Doubt]:
    """Return a doubt if these draws of NUTS have a noise level that nothing keeps from zero."""
    dimension = x.shape[1]
    # A tempered likelihood no longer makes up for the narrowness of the neck.
    if inv_temp != 1 or dimension <= _FEWEST_STATES or not are_wide(target, x):
        return []
    points = target.points(thin(x, _EXAMINED_DRAWS))
    x, total = points.position, points.total
    correlations = np.nan_to_num((total - total.mean()) @ x / x.std(axis=0) / total.std() / len(x))
    axis = int(np.abs(correlations).argmax())
    # This counts the observations that the states match, or half of them along a variance.
    matched = abs(correlations[axis]) * total.std() / x[:, axis].std()
    is_loose = matched < dimension and total.std() > _LOOSE * min(2 * matched, dimension)
    if abs(correlations[axis]) < _LEAST_CORRELATION or not is_loose:
        return []
    # The mean gradient at a level of the noise is the slope of its marginal density there.
    sign = -np.sign(correlations[axis])
    lowest = np.argsort(sign * x[:, axis])[: int(_LOW_SHARE * len(x))]
    slopes = sign * points.score(1)[lowest, axis]
    is_open = slopes.mean() - 2 * slopes.std() / np.sqrt(len(slopes)) < _GENTLE_SLOPE
    return [verdict.of_vanishing_noise(target.name_axis(axis))] if is_open else []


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
    long = [each for each in matrices if max(each.shape) >= max(longest // 2, _FEWEST_STATES)]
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
