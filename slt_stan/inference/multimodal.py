"""Draws and estimates across modes: sequential Monte Carlo from the prior, then an ensemble of
chains at the last temperature."""

import math
from collections.abc import Sequence

import numpy as np

from slt_stan.core import Array, bennett
from slt_stan.core.bridge import Bridged
from slt_stan.core.weights import ImportanceWeights, resample
from slt_stan.doubts import Doubt
from slt_stan.inference import bridge, missed, peaks, verdict
from slt_stan.inference.effort import CHAIN_DRAWS, MOST_GROWTH, Budget, Candidate, Draws, Effort
from slt_stan.inference.ensemble import BATCH, Ensemble
from slt_stan.inference.exploration import Exploration, explore
from slt_stan.inference.smc import Annealing, anneal
from slt_stan.inference.target import Target, centre_and_scale, make_tempered_density, thin
from slt_stan.inference.verdict import Judged

_MOST_FOR_JUMPS = 15  # dimensions, beyond which a jump to a peak is seldom taken
_HEAVY = 3  # nats below the heaviest peak, or the whole mass, within which a peak counts
_EXACT_WITHIN = 1e-9  # nats: an MCSE below it is only rounding, as under a constant likelihood
_DRIFT = 0.05  # nats by which an estimate can fall over the first four batches of slow chains
_MOST_VALUES = 4_000_000  # coordinates of all the points of one rung
_NO_BRIDGE = verdict.Run(Bridged(0.0, math.inf, math.inf, 0.0, 0.0), 0, 1.0)


@np.errstate(all="ignore")
def sample(
    explored: Exploration, annealing: Annealing | None, effort: Effort, draws: int
) -> tuple[Draws, list[Doubt]]:
    """Return draws at the last temperature, with every mode's right weight, and their doubts."""
    target, ensemble, _ = _start_ensemble(explored, annealing, effort)
    ensemble.settle()
    x, modes = ensemble.draws(draws)
    target.require_representable(effort.stops[-1], np.concatenate(x))
    doubts = map(verdict.of_funnel, target.funnels(np.concatenate(x)))
    return (target.to_original(x), {"mode": modes}), list(doubts)


@np.errstate(all="ignore")
def explore_and_anneal(target: Target, effort: Effort) -> tuple[Exploration, Annealing]:
    """Return an exploration of the target at the last temperature, and an annealing down to it."""
    explored = explore(target, effort.stops[-1], effort)
    return explored, anneal_once(explored, effort)


def anneal_once(explored: Exploration, effort: Effort) -> Annealing:
    """Return the exploration's annealing, or a first one if it made none."""
    return explored.annealing or anneal(explored.target, explored.optima, effort, effort.rung_draws)


def by_populations(
    explored: Exploration, prior: Judged, error: float, effort: Effort
) -> tuple[list[Candidate], Annealing]:
    """Return the free energy by a bridge and by the sum over the rungs, and the last annealing.

    The bridge comes first, unless it failed or the sum is exact. It is far the sharper, but sees
    only the modes that the last points hold. The sum needs no proposal, and does not mind losing
    copies of a mode. `prior` is the log of the prior's constant.
    """
    annealing = anneal_once(explored, effort)
    funnels = explored.target.funnels(annealing.last.position)
    rungs = verdict.of_populations(annealing.inv_temps, annealing.totals, funnels)
    effort.budget.report(0, rungs)

    bridged = by_ensemble(explored, annealing, prior, error, effort)
    is_doubtful = len(bridged.judged.doubts) > len(prior.doubts) + len(funnels)
    annealing, rungs, is_relied_on = _sharpen_rungs(
        explored, annealing, rungs, bridged.judged, funnels, effort, doubts_bridge=is_doubtful
    )

    has_exact_prior_draws = not (explored.chains or explored.annealing)  # as a family has
    needs_check = is_relied_on or verdict.is_below(bridged.judged, rungs, effort.precision)
    if needs_check and not has_exact_prior_draws:
        drawn = bridge.estimate_roughly(explored.target.prior, annealing.first, effort.rng)
        judged, rungs = verdict.of_prior(prior, drawn, bridged.judged, rungs, effort.precision)
        bridged = bridged._replace(judged=judged)

    summed = Candidate(rungs.with_doubts(*prior.doubts), bridged.draws, "population", "rungs")
    if rungs.mcse < _EXACT_WITHIN or not np.isfinite(bridged.judged.mcse):
        return [summed], annealing
    return [bridged, summed], annealing


def _sharpen_rungs(
    explored: Exploration,
    annealing: Annealing,
    rungs: Judged,
    bridged: Judged,
    funnels: Sequence[str],
    effort: Effort,
    *,
    doubts_bridge: bool,
) -> tuple[Annealing, Judged, bool]:
    """Anneal again while the bridge is in doubt or the sum lies below it, until the sum is precise.

    Return the last annealing, the pooled sum, and whether that sum is now relied on.
    """
    size = effort.rung_draws
    # Runs are pooled by their sizes. One that is looked at only for being low does not count.
    pooled_size = size if doubts_bridge else 0
    while doubts_bridge or verdict.is_below(rungs, bridged, effort.precision):
        size = _size_next_annealing(explored, annealing, rungs.mcse, size, pooled_size, effort)
        is_precise = pooled_size > 0 and rungs.mcse <= effort.precision
        if is_precise or size < effort.rung_draws:
            break
        annealing = anneal(explored.target, explored.optima, effort, size)
        pooled_size += size
        latest = verdict.of_populations(annealing.inv_temps, annealing.totals, funnels)
        rungs = latest.pool(rungs, size / pooled_size)
        effort.budget.report(0, rungs)
    return annealing, rungs, pooled_size > 0


def _size_next_annealing(
    explored: Exploration,
    annealing: Annealing,
    mcse: float,
    last_size: int,
    pooled_size: int,
    effort: Effort,
) -> int:
    """Return the draws for each population and rung that bring the sum's `mcse` to the precision.

    They are fewer where the budget or the memory does not allow so many.
    """
    variance_ratio = min(mcse / effort.precision, 10) ** 2
    lacking = (pooled_size or last_size) * 1.2 * variance_ratio - pooled_size
    wanted = np.clip(lacking, last_size, MOST_GROWTH * last_size)
    within_budget = effort.budget.left / len(annealing.totals)
    within_memory = _MOST_VALUES / explored.optima.shape[1]
    return int(min(wanted, min(within_budget, within_memory) / effort.populations))


def by_ensemble(
    explored: Exploration, annealing: Annealing | None, lower: Judged, error: float, effort: Effort
) -> Candidate:
    """Return `lower` less the log constant, by a bridge from the ensemble's chains."""
    target, ensemble, modes = _start_ensemble(explored, annealing, effort)
    is_skipped = bool(annealing and modes > verdict.MOST_MODES)
    ensemble.patience = 4 if effort.precision < _DRIFT * 2 else 1
    if not annealing or lacks_a_mode(explored, annealing):
        ensemble.settle()
    if is_skipped:
        run = _NO_BRIDGE
    else:
        run = bridge.estimate_constant(ensemble, error, effort.budget, pilot=BATCH, fewest=BATCH)
    judged = verdict.of_bridge(run, explored.inv_temp, target.funnels(ensemble.ends), 0.0, modes)
    ensemble.budget = Budget(0)

    def draws() -> Draws:
        if is_skipped:
            ensemble.settle()
        x, mode = ensemble.draws(CHAIN_DRAWS)
        return target.to_original(x), {"mode": mode}

    return Candidate(lower.less(judged), draws, "population", "bridge", run.bridged.pareto_k)


def lacks_a_mode(explored: Exploration, annealing: Annealing) -> bool:
    """Tell whether the annealing's last points miss a mode that the exploration knows of."""
    density = make_tempered_density(explored.target, explored.inv_temp)
    return bool(missed.keep_unvisited(density, explored.others, annealing.last.position))


def _start_ensemble(
    explored: Exploration, annealing: Annealing | None, effort: Effort
) -> tuple[Target, Ensemble, int]:
    """Return the target with fitted labels, an ensemble on it, and the number of heavy modes.

    The chains start from the annealing's last points, or else from the pilot's draws.
    """
    if annealing and not lacks_a_mode(explored, annealing):
        x = annealing.last.position
    else:
        x = _resample_modes(explored, effort.rng)
    target = explored.target.fit_labels(x)
    x = target.relabel(x, effort.rng)
    density = make_tempered_density(target, explored.inv_temp)
    scale = centre_and_scale(np.concatenate(annealing.first) if annealing else x)[1]

    optima = target.relabel(explored.optima)
    if explored.chains:  # the annealing may have found what the search did not
        ends = peaks.optimise(density, thin(x, 16), centre_and_scale(x)[1])
        optima = np.vstack([optima, ends.optima])
    modes = peaks.find_distinct(density, optima, scale)
    fixed = [peaks.as_mixture(modes, 1, 0 * scale, scale)] if modes else []

    ensemble = Ensemble(
        target, explored.inv_temp, x, effort.populations, fixed, effort.rng, effort.budget
    )
    if modes and annealing and len(scale) > _MOST_FOR_JUMPS:
        free_energy = bennett.sum_ladder(annealing.inv_temps, annealing.totals).free_energy
        log_constant = (target.log_prior_constant() or 0) - free_energy
        ensemble.visit(fixed[0], log_constant - _HEAVY)
    heavy = [
        mode for mode in modes if mode.is_isolated and mode.log_mass > modes[0].log_mass - _HEAVY
    ]
    return target, ensemble, len(heavy)


def _resample_modes(explored: Exploration, rng: np.random.Generator) -> Array:
    """Return draws of the pilot and of the modes that it missed, by mass and in random order."""
    assert explored.chains
    modes = [missed.Mode(0.0, np.concatenate(explored.chains[1])), *explored.others]
    log_shares = np.array([mode.log_share for mode in modes])
    # A tenth more is spread evenly, so that the light modes have some.
    shares = ImportanceWeights(log_shares).normalised + 0.1 / len(modes)
    sizes = np.array([len(mode.draws) for mode in modes])
    rows = resample(np.repeat(shares / sizes, sizes), BATCH // 2, rng)
    draws: Array = np.vstack([mode.draws for mode in modes])[rng.permutation(rows)]
    return draws
