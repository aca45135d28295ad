"""Draws from prior × (marginal likelihood)^β, with every group's effects integrated out.

What is left has few dimensions, so the chains are independence Metropolis ones.
"""

import functools
import itertools
from typing import NamedTuple

import numpy as np

from slt_stan.core import Array
from slt_stan.core.weights import ImportanceWeights
from slt_stan.inference import learning
from slt_stan.inference.effects import outer, rivals
from slt_stan.inference.effects.layout import Layout
from slt_stan.inference.effects.marginal import NO_MODE, Marginal, SeveralModes, Unsuited
from slt_stan.inference.effort import Budget
from slt_stan.inference.mixture import Mixture
from slt_stan.inference.target import Target

_TOLERANCE = 0.01  # nats
_PILOTS, _PILOT_DRAWS = 2, 500
_LEARNT_SHARE = 0.75
WARMUP = 20


class Tempered:
    """log prior + β log marginal likelihood, as a blend of two integrals over the effects."""

    def __init__(self, target: Target, layout: Layout, inv_temp: float, start: Array) -> None:
        self.layout, self._inv_temp = layout, inv_temp
        self.joint, self.prior = (Marginal(f, layout, start) for f in (target.joint, target.prior))

    def heights(self, outer: Array) -> Array:
        return self.blend(self.joint.heights(outer), self.prior.heights(outer))

    def slopes(self, outer: Array) -> tuple[Array, Array]:
        (high, steep), (low, gentle) = self.joint.slopes(outer), self.prior.slopes(outer)
        return self.blend(high, low), self.blend(steep, gentle)

    def has_mode_of(self, other: "Tempered") -> bool:
        return self.joint.has_mode_of(other.joint)

    def has_peaks(self, positions: Array) -> bool:
        return self.joint.has_peaks(positions)

    def blend(self, joint: Array, prior: Array) -> Array:
        blended = self._inv_temp * joint + (1 - self._inv_temp) * prior
        return np.where(np.isfinite(blended), blended, -np.inf)


class Chains(NamedTuple):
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
    surface_at = functools.partial(Tempered, target, layout, inv_temp)
    surface = surface_at(start)
    profiles = outer.proposal(surface, start[layout.outer])
    typical = profiles.draw(60, rng)
    ratios = surface.heights(typical) - profiles.log_density(typical)
    typical = rng.permutation(typical[ImportanceWeights(ratios).resample(30, rng)])
    x = surface.joint.settle(typical, _TOLERANCE, rng)
    surface.prior.settle(typical, _TOLERANCE, rng)
    if rivals.has_another_mode(target, surface_at, surface, profiles, x, rng):
        raise SeveralModes("its posterior has several modes")

    def proposed(count: int, learnt: Mixture | None) -> tuple[Array, Array, Array]:
        drawn = profiles.draw(count, rng)
        log_proposal = profiles.log_density(drawn)
        if learnt:
            others = rng.permutation(learnt.draw(count, rng))
            drawn = np.where(rng.random((count, 1)) < _LEARNT_SHARE, others, drawn)
            log_proposal = np.logaddexp(
                np.log1p(-_LEARNT_SHARE) + profiles.log_density(drawn),
                np.log(_LEARNT_SHARE) + learnt.log_density(drawn),
            )
        joint, prior = (
            part.weighed(drawn, rng).log_density for part in (surface.joint, surface.prior)
        )
        budget.spend(count)
        return drawn, joint - prior, surface.blend(joint, prior) - log_proposal

    learnt = None
    for _ in range(_PILOTS):
        drawn, _, ratios = proposed(_PILOT_DRAWS, learnt)
        learnt = learn_proposal(drawn, ratios, learnt)
    drawn, totals, ratios = proposed(shape[0] * (WARMUP + shape[1]), learnt)
    kept, states = np.unique(run_chains(ratios, shape[0], rng), return_inverse=True)
    return Chains(surface.joint.positions(drawn[kept], rng), totals[kept], states.reshape(shape))


def learn_proposal(drawn: Array, log_ratios: Array, start: Mixture | None) -> Mixture:
    """Return a mixture that is fitted to these draws, under truncated importance weights."""
    if not np.isfinite(log_ratios).any():
        raise Unsuited(NO_MODE)
    return learning.learn(drawn, ImportanceWeights(log_ratios).truncate(), start)


def run_chains(log_ratios: Array, chains: int, rng: np.random.Generator) -> Array:
    """Return (chain, draw): the proposal at which each chain stands, after its warm-up."""
    states = np.arange(len(log_ratios)).reshape(-1, chains)
    for previous, current in itertools.pairwise(states):
        is_refused = ~(log_ratios[previous] - log_ratios[current] < rng.exponential(size=chains))
        current[is_refused] = previous[is_refused]
    return states[WARMUP:].T
