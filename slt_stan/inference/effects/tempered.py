"""Draws from prior × (marginal likelihood)^β, with every group's effects integrated out.

What is left has few dimensions, so the chains are independence Metropolis ones.
"""

import functools
from typing import NamedTuple

import numpy as np

from slt_stan.core import Array
from slt_stan.core.weights import ImportanceWeights
from slt_stan.inference.effects import independence, outer, rivals
from slt_stan.inference.effects.layout import Layout
from slt_stan.inference.effects.marginal import Marginal, SeveralModes
from slt_stan.inference.effort import Budget
from slt_stan.inference.mixture import Mixture
from slt_stan.inference.target import Target

_TOLERANCE = 0.01  # nats
_PILOTS, _PILOT_DRAWS = 2, 500
_LEARNT_SHARE = 0.75  # of the proposal draws. The rest are the profiles', which bound the weights.
_TYPICAL_DRAWS = 30  # at which the quadrature rule is chosen


class Tempered:
    """log prior + β log marginal likelihood, as a blend of two integrals over the effects."""

    def __init__(self, target: Target, layout: Layout, inv_temp: float, start: Array) -> None:
        self.layout, self._inv_temp = layout, inv_temp
        self.joint = Marginal(target.joint, layout, start)
        self.prior = Marginal(target.prior, layout, start)

    def log_density(self, outer: Array) -> Array:
        return self.blend(self.joint.log_density(outer), self.prior.log_density(outer))

    def log_density_and_gradient(self, outer: Array) -> tuple[Array, Array]:
        joint, joint_gradient = self.joint.log_density_and_gradient(outer)
        prior, prior_gradient = self.prior.log_density_and_gradient(outer)
        return self.blend(joint, prior), self.blend(joint_gradient, prior_gradient)

    def has_mode_of(self, other: "Tempered") -> bool:
        return self.joint.has_mode_of(other.joint)

    def finds_modes(self, positions: Array) -> bool:
        return self.joint.finds_modes(positions)

    def blend(self, joint: Array, prior: Array) -> Array:
        """Return β joint + (1 − β) prior, or −inf where that is not finite."""
        blended = self._inv_temp * joint + (1 - self._inv_temp) * prior
        return np.where(np.isfinite(blended), blended, -np.inf)


class Chains(NamedTuple):
    """Metropolis chains, which often stay where they are, as their distinct states."""

    positions: Array  # each state once, with its effects drawn given the data of their group
    totals: Array  # the marginal log likelihood of each, up to a constant
    states: Array  # (chain, draw), as rows of the above


def sample(
    target: Target,
    layout: Layout,
    inv_temp: float,
    start: Array,
    shape: tuple[int, int],
    rng: np.random.Generator,
    budget: Budget,
) -> Chains:
    """Return chains of this (chain, draw) `shape`, or raise `Unsuited` if a check fails."""
    surface_at = functools.partial(Tempered, target, layout, inv_temp)
    surface = surface_at(start)
    profiles = outer.fit_proposal(surface, start[layout.outer])
    typical = profiles.draw(2 * _TYPICAL_DRAWS, rng)
    log_ratios = surface.log_density(typical) - profiles.log_density(typical)
    rows = ImportanceWeights(log_ratios).resample(_TYPICAL_DRAWS, rng)
    typical = rng.permutation(typical[rows])
    positions = surface.joint.settle(typical, _TOLERANCE, rng)
    surface.prior.settle(typical, _TOLERANCE, rng)
    if rivals.find_rival(target, surface_at, [(surface, profiles)], positions, rng) is not None:
        raise SeveralModes

    def propose(count: int, learnt: Mixture | None) -> tuple[Array, Array, Array]:
        """Return outer draws, their marginal log likelihoods, and their log importance ratios."""
        drawn = profiles.draw(count, rng)
        log_proposal = profiles.log_density(drawn)
        if learnt:
            others = rng.permutation(learnt.draw(count, rng))
            drawn = np.where(rng.random((count, 1)) < _LEARNT_SHARE, others, drawn)
            log_proposal = np.logaddexp(
                np.log1p(-_LEARNT_SHARE) + profiles.log_density(drawn),
                np.log(_LEARNT_SHARE) + learnt.log_density(drawn),
            )
        joint = surface.joint.estimate(drawn, rng).log_density
        prior = surface.prior.estimate(drawn, rng).log_density
        budget.spend(count)
        return drawn, joint - prior, surface.blend(joint, prior) - log_proposal

    learnt = None
    for _ in range(_PILOTS):
        drawn, _, log_ratios = propose(_PILOT_DRAWS, learnt)
        learnt = independence.learn_proposal(drawn, log_ratios, learnt)
    drawn, totals, log_ratios = propose(shape[0] * (independence.WARMUP + shape[1]), learnt)
    kept, states = np.unique(
        independence.run_chains(log_ratios, shape[0], rng), return_inverse=True
    )
    return Chains(surface.joint.draw_effects(drawn[kept], rng), totals[kept], states.reshape(shape))
