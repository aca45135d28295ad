"""A mixed model's normalising constant, by importance sampling of its outer coordinates.

Each step checks what it relies on, and raises `Unsuited` if that fails. Another path then runs.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from slt_stan.core import Array
from slt_stan.core.weights import ImportanceWeights
from slt_stan.inference import verdict
from slt_stan.inference.effects import layout as layouts
from slt_stan.inference.effects import marginal as marginals
from slt_stan.inference.effects import outer, rivals
from slt_stan.inference.effects.layout import Layout
from slt_stan.inference.effects.marginal import Marginal, SeveralModes, Unsuited
from slt_stan.inference.effort import Draws, Effort
from slt_stan.inference.target import FREE, Target, thinned
from slt_stan.inference.verdict import Judged

MOST_OUTER = 30
# The run has at least this many outer draws, and more where they are cheap.
_FEWEST, _MOST_UNASKED, _CHEAP_WORK = 160, 1600, 1_500_000
_MOST_DRAWS = 100_000
# In gradients for each outer draw. NUTS costs about this much, and one more for each parameter.
_COST_OF_NUTS = 300
_DOUBLING_OUTER = 6  # so many outer coordinates take about twice the draws that none would


class Integrated(NamedTuple):
    log_constant: Callable[[float], Judged]  # to a given error
    positions: Array  # roughly of the posterior


def prepared(target: Target, effort: Effort, draws: Array | None, *, insists: bool) -> Integrated:
    """Return the estimator, once its checks have passed. Any `draws` show where to start."""
    layout = _layout(target, effort, insists)
    start = layout.restored(np.zeros(layout.size)) if draws is None else np.median(draws, axis=0)
    surface_at = functools.partial(Marginal, target.joint, layout)
    marginal = surface_at(start)
    proposal = outer.proposal(marginal, start[layout.outer])
    work = marginal.cost * (layout.size + 40)
    fewest = int(np.clip(_CHEAP_WORK // work, _FEWEST, _MOST_UNASKED))

    pilot = proposal.draw(fewest // 8, effort.rng)
    ratios = marginal.weighed(pilot, effort.rng).log_density - proposal.log_density(pilot)
    if not np.isfinite(ratios).any():
        raise Unsuited(marginals.NO_MODE)
    rows = ImportanceWeights(ratios).resample(len(pilot) // 3, effort.rng)
    pilot = effort.rng.permutation(pilot[rows])
    # The run's MCSE is seldom under 0.3 / √draws, and quadrature must err by far less.
    x = marginal.settle(pilot, min(effort.precision / 10, 0.07 / math.sqrt(fewest)), effort.rng)
    if not layout.separates(target.joint, thinned(x, 24), effort.rng):
        raise Unsuited("its groups are not independent, given the other parameters")
    if rivals.has_another_mode(target, surface_at, marginal, proposal, x, effort.rng):
        raise SeveralModes("its posterior has several modes")
    some = thinned(x, 32)
    target.verify(some[np.argsort(-target.joint(some)[0])[: len(some) // 2]])
    return Integrated(lambda error: _run(marginal, proposal, error, fewest, effort), x)


def posterior(target: Target, x: Array, chains: int, draws: int) -> Draws:
    """By the target's own chains, since no draw above has all of the effects."""
    opened = target.opened(x)
    sampler = (opened or target).sampler(1.0, None if opened else x[np.arange(chains) % len(x)])
    assert sampler
    for _ in range(3):
        sampler.draw(max(draws // 5, 20))
        if not sampler.tune(False):
            break
    drawn = sampler.draw(draws)
    return (opened or target).restored(drawn), {
        **sampler.stats,
        "mode": np.ones(drawn.shape[:2], int),
    }


def _layout(target: Target, effort: Effort, insists: bool) -> Layout:
    kinds = target.constraints()
    if kinds is None or not (insists or target.has_quick_gradients()):
        raise Unsuited("that needs a Stan program of your own")
    if (labels := layouts.blocks(target.joint, len(kinds), effort.rng)) is None:
        raise Unsuited(
            "its parameters do not fall into independent groups of at most "
            f"{layouts.LARGEST_BLOCK}, given at most {layouts.MOST_SHARED} shared ones"
        )
    shared = np.flatnonzero(labels < 0)
    is_outer = layouts.is_outer(target.joint, target.prior, labels, effort.rng)
    is_outer[shared] |= kinds[shared] != FREE
    is_outer[shared[0]] |= not is_outer.any()
    if is_outer.sum() > MOST_OUTER:
        raise Unsuited(f"it has over {MOST_OUTER} scales, correlations and the like")
    layout = Layout.of(labels, is_outer)
    cost = marginals.cost(layout) * (1 + len(layout.outer) / _DOUBLING_OUTER)
    if not insists and cost > _COST_OF_NUTS + len(kinds):
        raise Unsuited("NUTS is cheaper")
    return layout


def _run(
    marginal: Marginal, proposal: outer.Profiles, error: float, fewest: int, effort: Effort
) -> Judged:
    ratios, is_rough, count = np.empty(0), np.empty(0, bool), fewest
    while count > len(ratios) // 20:
        drawn = proposal.draw(count, effort.rng)
        weighed = marginal.weighed(drawn, effort.rng)
        ratios = np.r_[ratios, weighed.log_density - proposal.log_density(drawn)]
        is_rough = np.r_[is_rough, weighed.is_rough]
        effort.budget.spend(count)
        weights = ImportanceWeights(ratios).relative
        is_heavy = verdict.have_heavy_tail(weights)
        if verdict.are_failing(weights, is_rough) or (is_heavy and len(ratios) >= 8 * fewest):
            raise Unsuited("the importance weights of its scales are too uneven")
        mcse = float(weights.std(ddof=1)) / math.sqrt(len(weights))
        growth = np.clip(1.1 * (mcse / error) ** 2 - 1, 0.25, 1) if mcse > error else 0
        wanted = max(growth, is_heavy / 2) * len(ratios)
        count = int(min(wanted, effort.budget.left, _MOST_DRAWS - len(ratios)))
    return Judged(ImportanceWeights(ratios).log_mean, mcse)
