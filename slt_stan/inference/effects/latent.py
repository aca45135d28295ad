"""A posterior with its normal latent states integrated out, where their noise may vanish.

If the states can match the data exactly, the noise may be near zero. Its funnel lies in the
likelihood, so no change of the prior's form opens it, and NUTS cuts it off with hardly a sign.
The marginal density of the other parameters has no funnel.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from slt_stan.core import Array
from slt_stan.inference import learning
from slt_stan.inference.effects import independence, series
from slt_stan.inference.effects.estimate import MOST_OUTER, Integrated, prepare_modes
from slt_stan.inference.effects.marginal import SeveralModes, Unsuited
from slt_stan.inference.effects.series import Band, Series
from slt_stan.inference.effort import Effort
from slt_stan.inference.mixture import Mixture
from slt_stan.inference.target import FREE, POSITIVE, Fractional, Target, thin

_FEWEST_STATES = 8
_MOST_DENSE = 150  # states that may all be linked, as in a non-centred series
_PILOT_DRAWS = 80  # of each chain
_CHECKED_DRAWS, _MOST_MISFIT = 16, 3  # of the pilot; nats
_FIRST_DRAWS = 2000  # of the profiles, to which the first proposal is fitted


class Funnel(NamedTuple):
    """A density whose latent states may form a funnel with their noise."""

    target: Target  # with its likelihood tempered already
    band: Band
    draws: Array  # which lack the funnel's neck

    def integrate(self, effort: Effort) -> Integrated:
        """Return the modes of the marginal density, or raise `Unsuited`."""
        along = functools.partial(Series, self.target.joint, self.band)
        some = thin(self.draws, _CHECKED_DRAWS)
        if not (along(some[0]).measure_misfit(some) < _MOST_MISFIT).all():
            raise Unsuited("they are too far from normal, given the other parameters")
        return prepare_modes(self.target, self.band.layout, along, effort, self.draws)


def find_funnel(
    target: Target, inv_temp: float, rng: np.random.Generator, draws: Array | None = None
) -> Funnel | None:
    """Return the funnel, if these draws show a sign of one. Without any, it runs a pilot."""
    band = _find_states(target, rng)
    if not band or band.layout.shared > MOST_OUTER:
        return None
    if draws is None:
        sampler = target.sampler(inv_temp)
        assert sampler
        draws = np.concatenate(sampler.draw(_PILOT_DRAWS))
    # Elsewhere each parameter adds about a half to this variance, or less.
    is_wide = (inv_temp * target.points(draws).total).var() > draws.shape[1]
    return Funnel(Fractional(target, inv_temp), band, draws) if is_wide else None


def _find_states(target: Target, rng: np.random.Generator) -> Band | None:
    """Return the band of the longest parameters, if they have one."""
    kinds = target.constraints()
    if kinds is None or not target.has_quick_gradients():
        return None
    longest = max((max(matrix.shape) for matrix in target.matrices(FREE, POSITIVE)), default=0)
    lags = (*series.LAGS, _MOST_DENSE) if len(kinds) <= _MOST_DENSE + MOST_OUTER else series.LAGS
    return series.find_band(target, len(kinds), max(longest // 2, _FEWEST_STATES), lags, rng)


def make_sampler(funnel: Funnel, effort: Effort) -> Callable[[tuple[int, int]], Array]:
    """Return a function that draws independence Metropolis chains of a (chain, draw) shape.

    Raises `Unsuited` if a check fails.
    """
    # It has a stream of its own, so that a failed attempt changes no later draw.
    rng = effort.rng.spawn(1)[0]
    (marginal, profiles, *_), *others = funnel.integrate(dataclasses.replace(effort, rng=rng)).modes
    if others:
        raise SeveralModes
    assert isinstance(marginal, Series)
    first = learning.learn(profiles.draw(_FIRST_DRAWS, rng), np.ones(_FIRST_DRAWS))
    if arms := profiles.arms:  # whose far ends have too few draws to be learnt
        first = Mixture.blend([(1, first), (1, arms.with_weights(np.sqrt(arms.weight)))])
    proposal, _ = independence.cover(
        lambda drawn: marginal.estimate(drawn, rng).log_density, first, rng
    )

    def draw(shape: tuple[int, int]) -> Array:
        x = independence.sample(marginal.draw, proposal, shape, rng)
        effort.budget.spend(x[..., 0].size)
        return x

    return draw
