"""Draws and estimates across modes: sequential Monte Carlo from the prior, then an ensemble of
chains at the last temperature."""

import math

import numpy as np

from slt_stan.core import bennett
from slt_stan.core.bridge import Bridged
from slt_stan.core.weights import ImportanceWeights, resample
from slt_stan.doubts import Doubt
from slt_stan.inference import bridge, missed, peaks, verdict
from slt_stan.inference.effort import CHAIN_DRAWS, MOST_GROWTH, Budget, Candidate, Draws, Effort
from slt_stan.inference.ensemble import BATCH, Ensemble
from slt_stan.inference.exploration import Exploration, explore
from slt_stan.inference.smc import Annealing, anneal
from slt_stan.inference.target import Target, centre_and_scale, tempered, thinned
from slt_stan.inference.verdict import Judged

_MOST_FOR_JUMPS = 15  # dimensions, beyond which a jump to a peak is seldom taken
_HEAVY = 3  # nats below the heaviest peak
_DRIFT = 0.05  # nats by which an estimate can fall over the first four batches of slow chains
_MOST_VALUES = 4_000_000  # coordinates of all the points of one rung
_NO_BRIDGE = verdict.Run(Bridged(0.0, math.inf, math.inf, 0.0, 0.0), 0, 1.0)


@np.errstate(all="ignore")
def sample(target: Target, effort: Effort, draws: int) -> tuple[Draws, list[Doubt]]:
    """Draws at the last temperature, with every mode's right weight, and their doubts."""
    target, ensemble, _ = _ensemble(*annealed(target, effort), effort)
    ensemble.settle()
    x, modes = ensemble.draws(draws)
    target.require_representable(effort.stops[-1], np.concatenate(x))
    doubts = map(verdict.of_funnel, target.funnels(np.concatenate(x)))
    return (target.restored(x), {"mode": modes}), list(doubts)


@np.errstate(all="ignore")
def annealed(target: Target, effort: Effort) -> tuple[Exploration, Annealing]:
    known = explore(target, effort.stops[-1], effort)
    return known, known.annealing or anneal(known.target, known.tops, effort, effort.rung_draws)


def by_populations(
    known: Exploration, prior: Judged, error: float, effort: Effort
) -> tuple[list[Candidate], Annealing]:
    """The bridge is far the sharper, but sees only the modes that the last points hold. The sum
    over the rungs needs no proposal, and does not mind losing copies of a mode."""
    annealing = known.annealing or anneal(known.target, known.tops, effort, effort.rung_draws)
    funnels, size = known.target.funnels(annealing.last.position), effort.rung_draws
    rungs = verdict.of_populations(annealing.inv_temps, annealing.totals, funnels)
    effort.budget.report(0, rungs)
    found = by_ensemble(known, annealing, prior, error, effort)
    is_doubtful = len(found.judged.doubts) > len(prior.doubts) + len(funnels)
    # Runs are pooled by their sizes. One that is looked at only for being low does not count.
    pooled = size * is_doubtful
    while is_doubtful or verdict.is_below(rungs, found.judged, effort.precision):
        wanted = (pooled or size) * 1.2 * min(rungs.mcse / effort.precision, 10) ** 2 - pooled
        most = min(effort.budget.left / len(annealing.totals), _MOST_VALUES / known.tops.shape[1])
        size = int(min(np.clip(wanted, size, MOST_GROWTH * size), most / effort.populations))
        if (pooled and rungs.mcse <= effort.precision) or size < effort.rung_draws:
            break
        annealing, pooled = anneal(known.target, known.tops, effort, size), pooled + size
        latest = verdict.of_populations(annealing.inv_temps, annealing.totals, funnels)
        effort.budget.report(0, rungs := latest.pooled(rungs, size / pooled))
    is_exact = not (known.chains or known.annealing)  # as a family's draws of its prior are
    if not is_exact and (pooled or verdict.is_below(found.judged, rungs, effort.precision)):
        drawn = bridge.roughly(known.target.prior, annealing.first, effort.rng)
        bridged, rungs = verdict.of_prior(prior, drawn, found.judged, rungs, effort.precision)
        found = found._replace(judged=bridged)
    summed = Candidate(rungs.doubted(*prior.doubts), found.draws, "population", "rungs")
    is_alone = rungs.mcse < 1e-9 or not np.isfinite(found.judged.mcse)
    return [summed] if is_alone else [found, summed], annealing


def by_ensemble(
    known: Exploration, annealing: Annealing | None, lower: Judged, error: float, effort: Effort
) -> Candidate:
    """`lower` less the log constant, by a bridge from the ensemble's chains."""
    target, ensemble, modes = _ensemble(known, annealing, effort)
    is_skipped = bool(annealing and modes > verdict.MOST_MODES)
    ensemble.patience = 4 if effort.precision < _DRIFT * 2 else 1
    if not annealing or lacks_a_mode(known, annealing):
        ensemble.settle()
    run = (
        _NO_BRIDGE if is_skipped else bridge.constant(ensemble, error, effort.budget, BATCH, BATCH)
    )
    judged = verdict.of_bridge(run, known.inv_temp, target.funnels(ensemble.ends), 0.0, modes)
    ensemble.budget = Budget(0)

    def draws() -> Draws:
        if is_skipped:
            ensemble.settle()
        x, mode = ensemble.draws(CHAIN_DRAWS)
        return target.restored(x), {"mode": mode}

    return Candidate(lower.less(judged), draws, "population", "bridge", run.bridged.pareto_k)


def lacks_a_mode(known: Exploration, annealing: Annealing) -> bool:
    density = tempered(known.target, known.inv_temp)
    return bool(missed.unvisited(density, known.others, annealing.last.position))


def _ensemble(
    known: Exploration, annealing: Annealing | None, effort: Effort
) -> tuple[Target, Ensemble, int]:
    """Started from the annealing's last points, or else from the pilot's draws. Also the target
    with fitted labels, and the number of heavy peaks."""
    if annealing and not lacks_a_mode(known, annealing):
        x = annealing.last.position
    else:
        assert known.chains
        modes = [missed.Mode(0.0, np.concatenate(known.chains[1])), *known.others]
        log_shares = np.array([mode.log_share for mode in modes])
        shares = ImportanceWeights(log_shares).normalised + 0.1 / len(modes)
        sizes = np.array([len(mode.draws) for mode in modes])
        rows = resample(np.repeat(shares / sizes, sizes), BATCH // 2, effort.rng)
        x = np.vstack([mode.draws for mode in modes])[effort.rng.permutation(rows)]
    target = known.target.fitted(x)
    x, density = target.relabelled(x, effort.rng), tempered(target, known.inv_temp)
    scale = centre_and_scale(np.concatenate(annealing.first) if annealing else x)[1]
    tops = target.relabelled(known.tops)
    if known.chains:  # the annealing may have found what the search did not
        tops = np.vstack([tops, peaks.climb(density, thinned(x, 16), centre_and_scale(x)[1]).tops])
    found = peaks.distinct(density, tops, scale)
    fixed = [peaks.as_mixture(found, 1, 0 * scale, scale)] if found else []
    ensemble = Ensemble(
        target, known.inv_temp, x, effort.populations, fixed, effort.rng, effort.budget
    )
    if found and annealing and len(scale) > _MOST_FOR_JUMPS:
        summed = bennett.sum_ladder(annealing.inv_temps, annealing.totals).free_energy
        ensemble.visit(fixed[0], (target.log_prior_constant() or 0) - summed - 3)
    heavy = (p for p in found if p.is_isolated and p.log_mass > found[0].log_mass - _HEAVY)
    return target, ensemble, len(list(heavy))
