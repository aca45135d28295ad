"""The free energy of a model that has a Gibbs sampler, from many chains of that.

They are bridged to a proposal if one can follow them. None can follow spare components. But those
are often empty, and how often gives the free energy from that of the size below.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np

from slt_stan.core import Array
from slt_stan.inference import bridge, emptying, laplace, verdict
from slt_stan.inference.effort import CHAIN_DRAWS, Budget, Candidate, Draws, Effort, mode_statistics
from slt_stan.inference.gibbs_chains import BATCH, GibbsChains, HasGibbsSweep, draw_sweeps
from slt_stan.inference.labels import Labelled
from slt_stan.inference.target import Target
from slt_stan.inference.verdict import Judged

Smaller = Callable[[Effort], Judged]  # gives the free energy with one component less

_LARGEST_DIMENSION = 2500  # the proposal has a whole covariance matrix
_FIT_DRAWS = 4000  # of a fit, unless another shape is asked for
_SLOW_RUN = 2  # times the usual draws, for chains that seldom jump
_WORTH_MORE = 0.05  # of the mass. A poor bridge that covers as much may be mended by more draws.
_CLEARLY_NEEDED = 3  # nats that a component gains by Laplace's approximation
_MOST_APART = 1  # nat, between two estimates that confirm each other


def why_not(target: Target) -> str:
    """Return why this target cannot be sampled by Gibbs sweeps, or nothing if it can."""
    if not (isinstance(target, Labelled) and isinstance(target.model, HasGibbsSweep)):
        return "the model has no Gibbs sampler"
    return "there are too many parameters" if target.dimension > _LARGEST_DIMENSION else ""


def estimate(
    target: Target,
    effort: Effort,
    shape: tuple[int, int] | None = None,
    smaller: Smaller | None = None,
    *,
    checks_bridge: bool = False,
) -> Candidate:
    """Return the free energy of a target that has a Gibbs sampler. Its draws have this `shape`.

    With `checks_bridge`, the smaller size is also used to find mass that a bridge has lost.
    """
    assert isinstance(target, Labelled) and isinstance(target.model, HasGibbsSweep)
    model = target.model
    shape = shape or (effort.populations, math.ceil(_FIT_DRAWS / effort.populations))
    exact = model.exact_free_energy()
    if exact is not None:
        return _of_exact(model, exact, shape, effort.rng)
    chains = GibbsChains(model, effort)
    unfollowed = chains.unfollowed if checks_bridge else None
    emptied = None
    smaller = _remember(smaller) if smaller else None
    if smaller and chains.is_lost:
        emptied = _empty(model, chains, unfollowed, smaller, effort)
    is_moving = emptied is not None and emptying.STUCK not in emptied.doubts
    if emptied:
        sweeps = functools.partial(_sweep_on, model, chains.ends, shape, effort.rng)
        by_emptying = Candidate(emptied, sweeps, "gibbs", "emptying", 0.0, chains.ends[:2])
        # Stuck chains are freed by better proposals, where those can be afforded.
        if (is_moving and emptied.mcse <= effort.precision) or not chains.needs_settling:
            return by_emptying
    run = _bridge(chains, effort)
    judged = Judged(0.0, 0.0).less(verdict.of_bridge(run, 1.0, []))
    if emptied and is_moving and (judged.doubts or judged.mcse > emptied.mcse):
        return by_emptying
    if emptied and judged.doubts:
        judged = _corroborate(judged, emptied)
    if smaller and unfollowed is not None and emptying.is_promising(model, unfollowed):
        judged = emptying.restore(model, chains.latest, judged, smaller(effort))
    chains.budget = Budget(0)
    draws = functools.partial(chains.draws, *shape)
    return Candidate(judged, draws, "gibbs", "bridge", run.bridged.pareto_k, chains.ends[:2])


def _remember(smaller: Smaller) -> Smaller:
    """Return a function that repeats its first answer. `smaller` would go on to the next size."""
    found: list[Judged] = []

    def recall(effort: Effort) -> Judged:
        if not found:
            found.append(smaller(effort))
        return found[0]

    return recall


def _corroborate(bridged: Judged, emptied: Judged) -> Judged:
    """Return a poor bridge's estimate, cleared of its doubts if the empty components agree.

    The two fail in unrelated ways: one by its proposal, and the other by where its chains began.
    """
    distance = abs(bridged.value - emptied.value)
    if distance > min(2 * math.hypot(bridged.mcse, emptied.mcse), _MOST_APART):
        return bridged
    error = max(bridged.mcse, emptied.mcse, distance)
    return Judged((bridged.value + emptied.value) / 2, error)


def is_sound(candidate: Candidate, effort: Effort) -> bool:
    """Tell whether an estimate has no doubts, and is as precise as was asked."""
    return not candidate.judged.doubts and candidate.judged.mcse <= effort.precision


def _bridge(chains: GibbsChains, effort: Effort) -> verdict.Run:
    """Return a bridge from the chains to their proposal."""
    error, budget = effort.precision, effort.budget
    fewest = BATCH * effort.chain_draws // CHAIN_DRAWS * (_SLOW_RUN if chains.needs_settling else 1)
    if chains.needs_pilot:
        run = bridge.estimate_constant(chains, error, budget, BATCH, fewest)
    else:
        run = bridge.run_as_it_is(chains, error, budget, fewest)
    if verdict.is_poor(run.bridged) and run.bridged.covered > _WORTH_MORE and chains.room > fewest:
        # It was precise enough before it had draws enough to be trusted, so it was one more pilot.
        chains.refit()
        return bridge.run_as_it_is(chains, error, budget, max(2 * fewest, run.draws))
    return run


def _of_exact(
    model: HasGibbsSweep, exact: float, shape: tuple[int, int], rng: np.random.Generator
) -> Candidate:
    """Return a closed form as an estimate. One sweep from anywhere gives an exact draw."""

    def draw() -> Draws:
        x = model.sweep(model.draw(math.prod(shape), rng), rng)
        return x.reshape(*shape, -1), mode_statistics(np.ones(shape, int))

    probes = model.sweep(model.draw(2, rng), rng)
    return Candidate(Judged(exact, 0.0), draw, "gibbs", "exact", 0.0, probes)


def _empty(
    model: HasGibbsSweep,
    chains: GibbsChains,
    unfollowed: Array | None,
    smaller: Smaller,
    effort: Effort,
) -> Judged | None:
    """Return the smaller size's free energy plus a spare component's cost, if there is one.

    It goes on from the `unfollowed` draws if the chains with an empty component have been moved.
    """
    draws = chains.latest
    if unfollowed is not None and not emptying.is_promising(model, draws):
        draws = unfollowed
    if not emptying.is_promising(model, draws):
        return None
    for_each_part = dataclasses.replace(effort, precision=effort.precision / math.sqrt(2))
    below = smaller(for_each_part)
    # Chains can also be stuck with an empty component where the data need it filled.
    _, rough = laplace.approximate(model, model.starts(laplace.STARTS, effort.rng))
    if rough < below.value - _CLEARLY_NEEDED:
        return None
    found, chains.ends = emptying.run(model, draws[:, -1], for_each_part)
    if not found.is_common:
        return None
    cost = found.judged
    error = math.hypot(below.mcse, cost.mcse)
    return Judged(below.value + cost.value, error, cost.doubts or below.doubts)


def _sweep_on(
    model: HasGibbsSweep, ends: Array, shape: tuple[int, int], rng: np.random.Generator
) -> Draws:
    """Return draws of plain sweeps. Each chain of this `shape` is several of those, end to end."""
    count = math.prod(shape)
    x = np.concatenate(draw_sweeps(model, ends, math.ceil(count / len(ends)), rng))
    return x[:count].reshape(*shape, -1), mode_statistics(np.ones(shape, int))
