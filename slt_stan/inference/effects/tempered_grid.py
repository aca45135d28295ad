"""Draws from prior × (marginal likelihood)^β, where each group's one effect is far from normal.

The effects are integrated on a grid, at the proposals of independence Metropolis chains.
"""

from collections.abc import Callable

import numpy as np

from slt_stan.core import Array
from slt_stan.inference import learning
from slt_stan.inference.effects import independence
from slt_stan.inference.effects.layout import Layout
from slt_stan.inference.effects.marginal import Unsuited
from slt_stan.inference.effort import Budget
from slt_stan.inference.mixture import Mixture

_PILOTS, _PILOT_DRAWS = 3, 300
_WIDE_SHARE, _WIDENING = 0.15, 2.0  # of a wider copy of the proposal, which bounds the weights
_BATCH = 200  # proposals
_MAX_FAILED = 0.01  # of the proposals, which are then in the far tails, and are rejected


# Positions -> those with new effects, the shared parameters' log prior, and the groups' terms.
DrawEffects = Callable[[Array], tuple[Array, Array, Array]]


def sample(
    draw: DrawEffects,
    layout: Layout,
    inv_temp: float,
    posterior: Array,
    shape: tuple[int, int],
    rng: np.random.Generator,
    budget: Budget,
) -> tuple[Array, Array]:
    """Return positions and the groups' marginal log likelihoods, each from (chain, draw) on.

    `posterior` has ordinary draws. They shape the first proposal, and centre each grid.
    """
    known = posterior[:, layout.outer]
    spread = known.std(axis=0)
    groups = draw(posterior[:1])[2].shape[1]

    def propose(count: int, learnt: Mixture) -> tuple[Array, Array, Array]:
        """Return positions, their terms, and their log importance ratios."""
        wide = Mixture(learnt.weight, learnt.mean, _WIDENING * learnt.root)
        proposal = Mixture.blend([(1 - _WIDE_SHARE, learnt), (_WIDE_SHARE, wide)])
        shared = proposal.draw(count, rng)
        nearest = [(((known - point) / spread) ** 2).sum(axis=1).argmin() for point in shared]
        positions = posterior[nearest]
        positions[:, layout.outer] = shared
        log_priors, terms = _draw_in_batches(draw, positions, groups, budget)
        log_ratios = log_priors + inv_temp * terms.sum(axis=1) - proposal.log_density(shared)
        return positions, terms, log_ratios

    learnt = learning.learn(known, np.full(len(known), _PILOT_DRAWS / len(known)))
    learnt = Mixture(learnt.weight, learnt.mean, learnt.root / np.sqrt(inv_temp))
    for _ in range(_PILOTS):
        positions, _, log_ratios = propose(_PILOT_DRAWS, learnt)
        learnt = independence.learn_proposal(positions[:, layout.outer], log_ratios, learnt)
    positions, terms, log_ratios = propose(shape[0] * (independence.WARMUP + shape[1]), learnt)
    states = independence.run_chains(log_ratios, shape[0], rng)
    return positions[states], terms[states]


def _draw_in_batches(
    draw: DrawEffects, positions: Array, groups: int, budget: Budget
) -> tuple[Array, Array]:
    """Draw the effects of `positions` in place, and return their log priors and groups' terms.

    A position at which the grid fails gets a log prior of −inf, unless too many do.
    """
    count = len(positions)
    terms, log_priors = np.zeros((count, groups)), np.full(count, -np.inf)
    pending = np.array_split(np.arange(count), 1 + count // _BATCH)
    failures = 0
    while pending:
        rows = pending.pop()
        try:
            positions[rows], log_priors[rows], terms[rows] = draw(positions[rows])
            budget.spend(len(rows))
        except Unsuited:  # find the proposals at fault, by halving
            pending += np.array_split(rows, 2) if len(rows) > 1 else []
            failures += len(rows) == 1
            if failures > _MAX_FAILED * count:
                raise
    return log_priors, terms
