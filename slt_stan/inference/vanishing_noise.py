"""The sign, in draws of NUTS, of a noise level that may be near zero.

If latent states can match the data exactly, nothing keeps their noise from zero. Its funnel lies in
the likelihood, so no change of the prior's form opens it, and NUTS cuts it off with hardly a sign.
"""

import numpy as np

from slt_stan.core import Array
from slt_stan.doubts import Doubt
from slt_stan.inference import verdict
from slt_stan.inference.target import Points, Target, thin

FEWEST_STATES = 8
_EXAMINED_DRAWS = 800
_LEAST_CORRELATION = 0.8  # of the log likelihood with the logarithm of the noise
_LOOSE = 0.22  # the sd of that logarithm, from which about a hundredth of the mass is near zero
_LOW_SHARE = 0.2  # of the draws, those with the least noise
_GENTLE_SLOPE = 2.5  # nats for each unit of the logarithm; a tail that reaches zero has about 1


def evaluate_if_wide(target: Target, x: Array) -> Points | None:
    """Return some of these posterior draws as points, or None unless they may be of a funnel.

    Elsewhere each parameter adds about a half to the log likelihood's variance, or less.
    """
    points = target.points(thin(x, _EXAMINED_DRAWS))
    return points if points.total.var() > x.shape[1] else None


@np.errstate(all="ignore")
def doubt(target: Target, inv_temp: float, x: Array) -> list[Doubt]:
    """Return a doubt if these draws of NUTS have a noise level that nothing keeps from zero."""
    dimension = x.shape[1]
    # A tempered likelihood no longer makes up for the narrowness of the neck.
    if inv_temp != 1 or dimension <= FEWEST_STATES:
        return []
    points = evaluate_if_wide(target, x)
    if not points:
        return []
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
