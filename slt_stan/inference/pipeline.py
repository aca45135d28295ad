"""The one path to the free energy, F = log Z(β₀) − log Z(1), where β₀ is 0 or a fraction.

A mixed model first tries to integrate its effects out (`effects`), and a model with a Gibbs sampler
tries that (`gibbs`). Either stops there if the verdict has no doubt. Otherwise, for each of the two
constants that is not known:

1. A pilot of the target's own chains, in other coordinates if it shows a funnel (`exploration`).
2. A search for the modes that they miss (`search`, `missed`). They move to one that holds all.
3. With one mode, a bridge from those chains (`bridge`). With several, or with no chains,
   populations anneal from the prior, and an ensemble crosses between the modes (`multimodal`).
4. One verdict on every estimate, and on which to show (`verdict`).
"""

import dataclasses
import functools
import math

import numpy as np

from slt_stan.core import Array
from slt_stan.inference import bridge, gibbs, missed, multimodal, tails, verdict
from slt_stan.inference.effects import estimate as effects
from slt_stan.inference.effects.marginal import Unsuited
from slt_stan.inference.exploration import Exploration, explore, of_draws
from slt_stan.inference.job import CHEAP_DIMENSION, LARGEST_DIMENSION, MOST_GROWTH, Candidate, Job
from slt_stan.inference.smc import Annealing
from slt_stan.inference.target import Sampler, Target, tempered, thinned
from slt_stan.inference.verdict import Judged
from slt_stan.results import InputError, UnsampledPrior


@np.errstate(all="ignore")
def free_energy(
    target: Target, job: Job, fraction: float = 0.0, given: tuple[Sampler, Array] | None = None
) -> tuple[Candidate, Annealing | None]:
    """The estimate to show, and the rungs of any annealing.

    `given` is posterior draws to use: a store of them, and some more to shape the proposal.
    """
    try:
        if job.method in ("auto", "effects") and not fraction:
            return _by_effects(target, job, np.concatenate(given[1]) if given else None), None
    except (Unsuited, np.linalg.LinAlgError) as why:
        if job.method == "effects":
            raise InputError(
                f'The effects of this model cannot be integrated out: {why}. Use method="auto".'
            ) from None
    job = dataclasses.replace(job, method="bridge") if fraction or given else job
    by_gibbs = gibbs.estimate(target, job) if job.method == "auto" else None
    if by_gibbs and (gibbs.is_sound(by_gibbs, job) or _is_large(by_gibbs) or job.budget.left <= 0):
        return by_gibbs, None
    known = of_draws(target, 1.0, given, job.rng)[0] if given else explore(target, 1.0, job)
    _require_representable(known)
    error = _error_allowed(job)
    if fraction and known.chains:
        tails.require_proper(known.target, np.concatenate(known.chains[1]), fraction)
        lower = _constant(known.target, fraction, error, job, widely=len(known.tops) > 1)
    else:
        lower = prior_constant(known.target, error, job)
    error = _error_allowed(job, lower)
    if given:
        return _by_chains(known, lower, error, job, may_draw=False), None
    estimates, annealing = _estimates(known, lower, error, job)
    estimates += [by_gibbs] if by_gibbs else []
    best, shown = verdict.settled([each.judged for each in estimates], job.precision)
    return estimates[best]._replace(judged=shown), annealing


@np.errstate(all="ignore")
def prior_constant(target: Target, error: float, job: Job) -> Judged:
    exact = target.log_prior_constant()
    return _constant(target, 0.0, error, job, widely=False) if exact is None else Judged(exact, 0.0)


def _error_allowed(job: Job, lower: Judged | None = None) -> float:
    """For one constant: half of the variance, and any that the `lower` one has left unused."""
    half = job.precision / math.sqrt(2)
    return math.sqrt(max(job.precision**2 - lower.mcse**2, half**2)) if lower else half


def _constant(target: Target, inv_temp: float, error: float, job: Job, *, widely: bool) -> Judged:
    """The log constant at one temperature. Its draws serve nothing else, so they can be few."""
    job, nothing = dataclasses.replace(job, method="bridge"), Judged(0.0, 0.0)
    known = explore(target, inv_temp, job, widely)
    _require_representable(known)
    job = dataclasses.replace(job, chain_draws=max(job.chain_draws // 3, 20))
    (found,), _ = _estimates(known, nothing, error, job)
    return nothing.less(found.judged)


def _require_representable(known: Exploration) -> None:
    if known.chains:
        known.target.require_representable(known.inv_temp, np.concatenate(known.chains[1]))


def _estimates(
    known: Exploration, lower: Judged, error: float, job: Job
) -> tuple[list[Candidate], Annealing | None]:
    """Estimates of `lower` less the log constant, in order of preference."""
    found, dimension = [], known.tops.shape[1]
    may_cross = dimension <= LARGEST_DIMENSION or job.method == "population"
    if known.chains and not (may_cross and (known.has_modes or _is_flat(known))):
        found.append(_by_chains(known, lower, error, job))
        # Populations lose a heavy tail with no sign of it, so they settle no other doubt.
        is_doubtful = verdict.of_modes(found[0].judged) and job.budget.left > 0
        if job.method != "population" and not (is_doubtful and dimension <= CHEAP_DIMENSION):
            return found, None
    if known.chains:
        lower = lower.doubted(
            *verdict.of_crossing(known.diverged(known.chains[1], known.chains[0].stats))
        )
    if job.method != "bridge":
        try:
            return _by_populations(known, found, lower, error, job)
        except UnsampledPrior:
            if job.method == "population" or not known.chains:
                raise
    return found or [multimodal.by_ensemble(known, None, lower, error, job)], None


def _by_populations(
    known: Exploration, bridged: list[Candidate], lower: Judged, error: float, job: Job
) -> tuple[list[Candidate], Annealing]:
    """With further estimates, where tempering seems to have lost mass that the chains know of."""
    found, annealing = multimodal.by_populations(known, lower, error, job)
    known.target.require_representable(known.inv_temp, annealing.last.position)
    if not known.chains:
        return found, annealing
    density, (sampler, x) = tempered(known.target, known.inv_temp), known.chains
    rough = bridge.roughly(density, x, job.rng)
    own = bridged[0].judged if bridged else lower.less(Judged(rough.log_constant, rough.mcse))
    if verdict.may_be_below(own, found[0].judged):
        found.insert(0, multimodal.by_ensemble(known, None, lower, error, job))
    is_lost = missed.measured_gain(known.others) and multimodal.lacks_a_mode(known, annealing)
    if is_lost and not bridged:
        # Such a mode may be too thin for the ensemble. Its share adds to chains that keep out.
        home = _by_chains(dataclasses.replace(known, others=[]), lower, error, job).judged
        left_out = missed.unvisited(density, known.others, np.concatenate(sampler.draw(20)))
        if not home.doubts and (gain := missed.measured_gain(left_out)):
            found.append(found[0]._replace(judged=home.less(gain)))
    return bridged + found, annealing


def _is_large(found: Candidate) -> bool:
    """Whether it has too many dimensions for populations to take over."""
    return found.probes is not None and found.probes.shape[1] > LARGEST_DIMENSION


def _by_effects(target: Target, job: Job, draws: Array | None) -> Candidate:
    """It has a stream of its own, so that a failed attempt changes no other estimate."""
    job = dataclasses.replace(job, rng=job.rng.spawn(1)[0])
    log_constant, x = effects.prepared(target, job, draws)
    opened = target.opened(x) if target.log_prior_constant() is None else None
    lower = prior_constant(opened or target, _error_allowed(job), job)
    upper = log_constant(_error_allowed(job, lower))
    posterior = functools.partial(effects.posterior, target, x, job.chains, job.chain_draws)
    return Candidate(lower.less(upper), posterior, "nuts", "effects")


def _is_flat(known: Exploration) -> bool:
    """Whether the likelihood is constant, as under a point null. The rungs are then exact."""
    assert known.chains
    x = thinned(np.concatenate(known.chains[1]), 20)
    return bool(known.inv_temp == 1 and np.ptp(known.target.points(x).total) < 1e-9)


def _by_chains(
    known: Exploration, lower: Judged, error: float, job: Job, may_draw: bool = True
) -> Candidate:
    assert known.chains
    target, fewest = known.target, len(known.chains[1]) * job.chain_draws
    room, pilot = (MOST_GROWTH * fewest, max(fewest // 6, 80)) if may_draw else (fewest, 0)
    chains = bridge.Chains(target, known.inv_temp, *known.chains, room, job.rng, job.budget)
    run = bridge.constant(chains, error, job.budget, pilot, fewest, may_shorten=True)
    x, stats = chains.latest(run.draws)
    target.require_representable(known.inv_temp, np.concatenate(x))
    diverged = known.diverged(x, stats)
    judged = verdict.of_bridge(run, known.inv_temp, target.funnels(np.concatenate(x)), diverged)
    judged = lower.less(verdict.with_missed(judged, missed.log_share(known.others)))
    chains.leave_budget()

    def draws() -> tuple[Array, dict[str, Array]]:
        """The run's, and more of the same chains if it was short."""
        if may_draw and run.draws < fewest:
            chains.own(fewest - run.draws)
        x, stats = chains.latest(max(run.draws, fewest))
        stats |= {} if known.has_modes else {"mode": np.ones(x.shape[:2], int)}
        return target.restored(x), stats

    return Candidate(judged, draws, "nuts", "bridge", run.bridged.pareto_k)
