"""A mixed model's normalising constant, by importance sampling of its outer coordinates.

Each step checks what it relies on, and raises `Unsuited` if that fails. Another path then runs.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from slt_stan.core import Array
from slt_stan.inference import verdict
from slt_stan.inference.effects import layout as layouts
from slt_stan.inference.effects import marginal as marginals
from slt_stan.inference.effects import outer, rivals
from slt_stan.inference.effects.layout import Layout
from slt_stan.inference.effects.marginal import Marginal, SeveralModes, Unsuited
from slt_stan.inference.job import Draws, Job
from slt_stan.inference.mixture import log_mean, normalised, resample
from slt_stan.inference.target import FREE, Target, thinned
from slt_stan.inference.verdict import Judged

MOST_OUTER = 30
# The run has at least this many outer draws, and more where they are cheap.
_FEWEST, _MOST_UNASKED, _CHEAP_WORK = 160, 1600, 1_500_000
_MOST_DRAWS = 100_000


class Integrated(NamedTuple):
    log_constant: Callable[[float], Judged]  # to a given error
    positions: Array  # roughly of the posterior


def prepared(target: Target, job: Job, draws: Array | None) -> Integrated:
    """`draws` of the posterior, if there are any, show where to start."""
    layout = _layout(target, job)
    start = layout.restored(np.zeros(layout.size)) if draws is None else np.median(draws, axis=0)
    surface_at = functools.partial(Marginal, target.joint, layout)
    marginal = surface_at(start)
    proposal = outer.proposal(marginal, start[layout.outer])
    work = marginal.cost * (layout.size + 40)
    fewest = int(np.clip(_CHEAP_WORK // work, _FEWEST, _MOST_UNASKED))

    pilot = proposal.draw(fewest // 8, job.rng)
    ratios = marginal.weighed(pilot, job.rng).log_density - proposal.log_density(pilot)
    if not np.isfinite(ratios).any():
        raise Unsuited(marginals.NO_MODE)
    pilot = job.rng.permutation(pilot[resample(normalised(ratios), len(pilot) // 3, job.rng)])
    # The run's MCSE is seldom under 0.3 / √draws, and quadrature must err by far less.
    x = marginal.settle(pilot, min(job.precision / 10, 0.07 / math.sqrt(fewest)), job.rng)
    if not layout.separates(target.joint, thinned(x, 24), job.rng):
        raise Unsuited("its groups are not independent, given the other parameters")
    if rivals.has_another_mode(target, surface_at, marginal, proposal, x, job.rng):
        raise SeveralModes("its posterior has several modes")
    some = thinned(x, 32)
    target.verify(some[np.argsort(-target.joint(some)[0])[: len(some) // 2]])
    return Integrated(lambda error: _run(marginal, proposal, error, fewest, job), x)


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


def _layout(target: Target, job: Job) -> Layout:
    if (kinds := target.constraints()) is None or not (
        job.method == "effects" or target.has_quick_gradients()
    ):
        raise Unsuited("that needs a Stan program of your own")
    if (labels := layouts.blocks(target.joint, len(kinds), job.rng)) is None:
        raise Unsuited(
            "its parameters do not fall into independent groups of at most "
            f"{layouts.LARGEST_BLOCK}, given at most {layouts.MOST_SHARED} shared ones"
        )
    shared = np.flatnonzero(labels < 0)
    is_outer = layouts.is_outer(target.joint, target.prior, labels, job.rng)
    is_outer[shared] |= kinds[shared] != FREE
    is_outer[shared[0]] |= not is_outer.any()
    if is_outer.sum() > MOST_OUTER:
        raise Unsuited(f"it has over {MOST_OUTER} scales, correlations and the like")
    layout = Layout.of(labels, is_outer)
    # Each outer coordinate takes more draws, and each parameter makes NUTS take more.
    if job.method != "effects" and marginals.cost(layout) * (1 + len(layout.outer) / 6) > 300 + len(
        kinds
    ):
        raise Unsuited("NUTS is cheaper")
    return layout


def _run(
    marginal: Marginal, proposal: outer.Profiles, error: float, fewest: int, job: Job
) -> Judged:
    ratios, is_rough, count = np.empty(0), np.empty(0, bool), fewest
    while count > len(ratios) // 20:
        drawn = proposal.draw(count, job.rng)
        weighed = marginal.weighed(drawn, job.rng)
        ratios = np.r_[ratios, weighed.log_density - proposal.log_density(drawn)]
        is_rough = np.r_[is_rough, weighed.is_rough]
        job.budget.spend(count)
        weights = len(ratios) * normalised(ratios)
        is_heavy = verdict.have_heavy_tail(weights)
        if verdict.are_failing(weights, is_rough) or (is_heavy and len(ratios) >= 8 * fewest):
            raise Unsuited("the importance weights of its scales are too uneven")
        mcse = float(weights.std(ddof=1)) / math.sqrt(len(weights))
        growth = np.clip(1.1 * (mcse / error) ** 2 - 1, 0.25, 1) if mcse > error else 0
        wanted = max(growth, is_heavy / 2) * len(ratios)
        count = int(min(wanted, job.budget.left, _MOST_DRAWS - len(ratios)))
    return Judged(log_mean(ratios), mcse)
