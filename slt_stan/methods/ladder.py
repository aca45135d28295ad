"""method="ladder": the model's own sampler at many temperatures, until the sum is precise."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np

from slt_stan import progress
from slt_stan.core import Array, bennett
from slt_stan.core.control_variates import MAX_DIMENSION
from slt_stan.draws.diagnostics import CAUTIOUS_DELTAS
from slt_stan.engines.options import Options
from slt_stan.engines.schemes import Restart
from slt_stan.free_energies.rungs import Rung, add_up, judge_sum, rungs_of
from slt_stan.inference import multimodal, verdict
from slt_stan.inference.effort import CHAIN_DRAWS, Effort
from slt_stan.methods.coverage import Coverage
from slt_stan.methods.protocol import Outcome
from slt_stan.methods.task import Task
from slt_stan.methods.workspace import Workspace
from slt_stan.posterior import chains, prior_checks
from slt_stan.posterior.chains import Draws, Request
from slt_stan.posterior.tempered import TemperedProgram
from slt_stan.results import StanError, UnsampledPrior

_KEPT_STATS = ("diverging", "reached_max_treedepth")
PILOT_DRAWS = 500
_MAX_GROWTH = 30  # of the draws in one round: a first estimate of the error is itself rough


def count_gradient_values(program: TemperedProgram) -> int:
    """Return the most numbers that a ladder holds for each draw's position and gradient."""
    return 4 * MAX_DIMENSION if _has_gradients(program) else 0


def _has_gradients(program: TemperedProgram) -> bool:
    return 0 < (program.smooth_dimension or 0) <= MAX_DIMENSION


class RungsByPopulations:
    """One run of sequential Monte Carlo, for a free energy that needed no rungs."""

    name = "population"

    def why_not(self, work: Workspace, earlier: Sequence[Rung]) -> str:
        return ""

    def run(self, work: Workspace, earlier: Sequence[Rung]) -> Outcome[Rung]:
        effort = dataclasses.replace(work.effort, chain_draws=CHAIN_DRAWS)
        try:
            return Outcome(rungs_of(multimodal.annealed(work.target, effort)[1]))
        except UnsampledPrior:
            return Outcome([], "the prior cannot be sampled")


class RungsByLadder:
    """The first run of a ladder, for a free energy that needed no rungs."""

    name = "ladder"

    def why_not(self, work: Workspace, earlier: Sequence[Rung]) -> str:
        return ""

    def run(self, work: Workspace, earlier: Sequence[Rung]) -> Outcome[Rung]:
        ladder = LadderSampler(work.task, dataclasses.replace(work.effort, precision=math.inf))
        ladder.run()
        return Outcome(ladder.rungs)


class LadderSampler:
    """Places rungs from the prior to the posterior, and adds draws where the sum needs them."""

    def __init__(self, task: Task, effort: Effort) -> None:
        self._task, self._engine, self._program = task, task.engine, task.program.trimmed
        self._effort, self._seed, self._precision = effort, task.settings.seed, effort.precision
        # The budget is only read, so that a method which takes over has all of it.
        self._max_draws, self._max_rungs = effort.budget.left, effort.max_rungs
        self._first = self._onward = task.options
        if "iter_warmup" not in task.settings.chain_options:
            shorter = self._program.scheme.warmup(same_temperature=False)
            self._onward = dataclasses.replace(self._first, **shorter)
        self._rungs: list[Rung] = []
        self._restarts: dict[float, Sequence[Restart]] = {}
        self._retries: dict[float, Iterator[float]] = {}
        self._streams = self._spent = 0
        self._coverage = Coverage()
        self._highest_delta = self._first.adapt_delta

    @property
    def rungs(self) -> tuple[Rung, ...]:
        """Those that have been drawn, from the lowest temperature up."""
        return tuple(self._rungs)

    def run(self) -> verdict.Judged:
        """Sample until the sum is precise or the budget ends, and return the free energy."""
        self._ascend()
        while True:
            summed = add_up(self._rungs)
            progress.show_estimate(summed.free_energy, summed.mcse)
            if self._coverage.loss or not (
                self._redraw_divergent() or self._fill_gaps(summed) or self._sharpen(summed)
            ):
                break
        judged = judge_sum(self._rungs, summed, self._highest_delta, by_populations=False)
        return judged.doubted(*self._coverage.unchecked)

    def misses_mass(self) -> bool:
        """Each rung starts where the last one ended, so it never finds a mode that comes late. Nor
        do its chains reach mass that is rounded onto a bound."""
        return bool(self._coverage.unvisited or self._coverage.loss)

    def _ascend(self) -> None:
        """Place each rung as far from the last as their overlap allows."""
        self._draw_prior()
        while (last := self._rungs[-1]).inv_temp < 1:
            beta = bennett.next_inv_temp(last.total, last.inv_temp, self._effort.stops)
            if len(self._rungs) + 1 >= self._max_rungs or self._spent >= self._max_draws:
                beta = 1.0
            is_checked = beta == 1 and self._program.scheme.has_density
            (draws,) = self._draw([(beta, self._onward, last.inv_temp)], keep=is_checked)
            if is_checked:
                self._task.posterior.check_draws(draws.variables, draws.total, self._seed)
                self._coverage = self._task.examine(draws)

    def _draw_prior(self) -> None:
        program = self._program
        start = self._task.settings.fraction
        is_unsure = (
            not start and program.is_cut_at_zero and (program.prior_is_guess or not program.prior)
        )
        keep = program.scheme.has_density
        (prior,) = self._draw([(start, self._first, None)], keep=keep, with_positions=is_unsure)
        self._task.posterior.check_reach(prior.variables, start)
        prior_checks.require_likelihood(prior.total)
        if not is_unsure:
            return
        positions = np.concatenate(prior.stats["position"])
        if not program.prior:
            prior_checks.require_no_wall(self._engine, program, positions)
        elif not prior_checks.guess_holds(self._engine, program, positions, prior.total.ravel()):
            self._program, self._rungs = dataclasses.replace(program, prior=None), []
            self._draw_prior()

    def _redraw_divergent(self) -> bool:
        """Tempering can open a funnel that the posterior lacks, as between a mean and its scale."""
        jobs = []
        for rung in self._rungs if self._spent < self._max_draws else ():
            if np.mean(rung.stats.get("diverging", False)) > verdict.RETUNED_DIVERGENCES:
                higher = (delta for delta in CAUTIOUS_DELTAS if delta > self._first.adapt_delta)
                if delta := next(self._retries.setdefault(rung.inv_temp, higher), None):
                    self._highest_delta = max(delta, self._highest_delta)
                    options = dataclasses.replace(self._onward, adapt_delta=delta)
                    jobs.append((rung.inv_temp, options, rung.inv_temp))
        redrawn = {beta for beta, _, _ in jobs}
        self._rungs = [rung for rung in self._rungs if rung.inv_temp not in redrawn]
        return bool(jobs and self._draw(jobs))

    def _fill_gaps(self, summed: bennett.LadderSum) -> bool:
        """A rung can hold a mode that the one before it never saw."""
        room = self._max_rungs - len(self._rungs) if self._spent < self._max_draws else 0
        jobs = []
        for gap in np.flatnonzero(summed.overlaps < verdict.MIN_OVERLAP)[:room]:
            low, high = self._rungs[gap].inv_temp, self._rungs[gap + 1].inv_temp
            # No rung can mend a gap at the prior that comes from a likelihood of zero.
            if high > 1.01 * low and np.isfinite(self._rungs[gap].total).all():
                jobs.append((math.sqrt(low * high) or high / 2, self._onward, high))
        return bool(jobs and self._draw(jobs))

    def _sharpen(self, summed: bennett.LadderSum) -> bool:
        """Spend more draws where they cut the error most: in proportion to each rung's own sd."""
        if summed.mcse <= self._precision:
            return False
        have = np.array([rung.total.size for rung in self._rungs])
        spread = np.minimum(summed.rung_errors, 1e6) * np.sqrt(have)
        wanted = 1.1 * spread * spread.sum() / self._precision**2
        extra = np.clip(wanted - have, 0, _MAX_GROWTH * have)
        extra *= min(1, max(0, self._max_draws - self._spent) / max(extra.sum(), 1))
        jobs = []
        for rung, count in zip(
            self._rungs, (extra // self._first.chains).astype(int).tolist(), strict=True
        ):
            if count >= 8:
                warmup = self._program.scheme.warmup(same_temperature=True)
                options = dataclasses.replace(
                    self._first, iter_sampling=count * self._first.thin, **warmup
                )
                jobs.append((rung.inv_temp, options, rung.inv_temp))
        return bool(jobs and self._draw(jobs))

    def _draw(
        self,
        jobs: Sequence[tuple[float, Options, float | None]],
        keep: bool = False,
        with_positions: bool = False,
    ) -> list[Draws]:
        """Each job is an inverse temperature, its options, and the rung to start from."""
        requests, has_gradients = [], _has_gradients(self._program)
        kept = _KEPT_STATS + ("position", "score") * has_gradients
        for beta, options, neighbour in jobs:
            restarts = None if neighbour is None else self._restarts[neighbour]
            requests.append(
                Request(beta, options, self._streams + 1, restarts, has_gradients or with_positions)
            )
            self._streams += options.chains
        results = chains.draw(
            self._engine, self._program, requests, self._seed, keep_variables=keep
        )
        rungs = {rung.inv_temp: rung for rung in self._rungs}
        for request, draws in zip(requests, results, strict=True):
            beta, total, stats = (
                request.inv_temp,
                _defined(draws.total, request.inv_temp),
                draws.stats,
            )
            stats = {name: stats[name] for name in kept if name in stats}
            if old := rungs.get(beta):
                total = np.hstack([old.total, total])
                stats = {
                    name: np.hstack([old.stats[name], values]) for name, values in stats.items()
                }
            rungs[beta], self._restarts[beta] = Rung(beta, total, stats), draws.restarts
            self._spent += draws.total.size
            self._effort.budget.report(draws.total.size, None)
        self._rungs = [rungs[beta] for beta in sorted(rungs)]
        return results


def _defined(total: Array, inv_temp: float) -> Array:
    """Stan treats a likelihood that it cannot evaluate as zero, and only the prior visits those."""
    if inv_temp > 0 and not np.isfinite(total).all():
        raise StanError(
            f"The log likelihood is not finite at inverse temperature {inv_temp:.3g}: the chains "
            "went so far that it overflows. Narrow the priors or, with fraction=, raise that."
        )
    return np.where(np.isfinite(total), total, -np.inf)
