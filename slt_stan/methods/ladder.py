"""method="ladder": the model's own sampler at many temperatures, until the sum is precise."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from slt_stan import progress
from slt_stan.core import Array, bennett
from slt_stan.core.control_variates import MAX_DIMENSION
from slt_stan.free_energies.rungs import Rung, add_up, judge_sum, rungs_of
from slt_stan.inference import multimodal, verdict
from slt_stan.inference.blocks.sampler import Structure
from slt_stan.inference.effort import CHAIN_DRAWS, Effort
from slt_stan.methods.coverage import Coverage
from slt_stan.methods.protocol import Outcome
from slt_stan.methods.task import Task
from slt_stan.methods.workspace import Workspace
from slt_stan.posterior import prior_checks
from slt_stan.posterior.block_driver import BlockDriver
from slt_stan.posterior.chains import Chains, Run
from slt_stan.posterior.driver import Draws, Driver, Request, Streams
from slt_stan.posterior.tempered import TemperedProgram
from slt_stan.results import RunError, UnsampledPrior

_KEPT_STATS = ("diverging", "reached_max_treedepth")
PILOT_DRAWS = 500
_FEWEST_FURTHER_DRAWS = 8  # of each chain, that are worth starting it for
_NARROWEST_GAP = 1.01  # the ratio of two inverse temperatures, under which none is put between
_LARGEST_ERROR = 1e6  # that a rung is taken to have, so that the shares of the draws stay finite
_SPARE_DRAWS = 1.1  # times those that should just reach the precision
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
            return Outcome(rungs_of(multimodal.explore_and_anneal(work.target, effort)[1]))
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

    def __init__(self, task: Task, effort: Effort, structure: Structure | None = None) -> None:
        """With a `structure`, its sweeps take the place of the program's own chains."""
        self._structure = structure
        self._task, self._engine, self._program = task, task.engine, task.program.trimmed
        self._effort, self._seed, self._precision = effort, task.settings.seed, effort.precision
        # The budget is only read, so that a method which takes over has all of it.
        self._max_draws, self._max_rungs = effort.budget.left, effort.max_rungs
        self._first = self._onward = task.options
        if "iter_warmup" not in task.settings.chain_options:
            shorter = self._program.scheme.onward_warmup
            self._onward = dataclasses.replace(self._first, **shorter)
        self._rungs: dict[float, Rung] = {}  # by inverse temperature
        self._chains: dict[float, Chains] = {}
        self._streams, self._spent = Streams(), 0
        self._coverage = Coverage()

    @property
    def rungs(self) -> tuple[Rung, ...]:
        """Those that have been drawn, from the prior up."""
        return tuple(self._rungs[inv_temp] for inv_temp in sorted(self._rungs))

    def run(self) -> verdict.Judged:
        """Sample until the sum is precise or the budget ends, and return the free energy."""
        self._ascend()
        while True:
            summed = add_up(self.rungs)
            progress.show_estimate(summed.free_energy, summed.mcse)
            if self._coverage.loss or not (
                self._redraw_divergent() or self._fill_gaps(summed) or self._sharpen(summed)
            ):
                break
        adapt_delta = max(chains.equivalent_delta for chains in self._chains.values())
        judged = judge_sum(self.rungs, summed, adapt_delta, by_populations=False)
        return judged.with_doubts(*self._coverage.unchecked, *self._coverage.funnels)

    def misses_mass(self) -> bool:
        """Each rung starts where the last one ended, so it never finds a mode that comes late. Nor
        do its chains reach mass that is rounded onto a bound."""
        return bool(self._coverage.unvisited or self._coverage.loss)

    @property
    def _draws_left(self) -> int:
        return max(0, self._max_draws - self._spent)

    def _ascend(self) -> None:
        """Place each rung as far from the last as their overlap allows."""
        self._draw_prior()
        while max(self._rungs) < 1:
            last = self.rungs[-1]
            inv_temp = bennett.next_inv_temp(last.total, last.inv_temp, self._effort.stops)
            if len(self._rungs) + 1 >= self._max_rungs or not self._draws_left:
                inv_temp = 1.0
            is_checked = inv_temp == 1 and self._program.scheme.has_density
            (draws,) = self._draw([self._branch(inv_temp, last.inv_temp, keep=is_checked)])
            if is_checked:
                self._task.posterior.check_draws(draws.variables, draws.total, self._seed)
                if not self._structure:  # the search takes a curved ridge for many modes
                    self._coverage = self._task.examine(draws, "nuts")

    def _draw_prior(self) -> None:
        """Draw the first rung, and check that it covers the prior."""
        program, start = self._program, self._task.settings.fraction
        is_unsure = (
            not start and program.is_cut_at_zero and (program.prior_is_guess or not program.prior)
        )
        request = Request(
            start,
            self._first,
            self._streams,
            keep_variables=program.scheme.has_density,
            keep_gradients=_has_gradients(program) or is_unsure,
        )
        driver = Driver(self._engine, program, self._seed)
        run: Run = driver.run
        if self._structure:
            target = self._task.make_stan_target()
            run = BlockDriver(driver, target, self._structure, self._effort.rng).run
        (prior,) = self._draw([Chains(run, request)])
        self._task.posterior.check_reach(prior.variables, start)
        prior_checks.require_likelihood(prior.total)
        if not is_unsure:
            return
        positions = np.concatenate(prior.stats["position"])
        if not program.prior:
            prior_checks.require_no_boundary(self._engine, program, positions)
        elif not prior_checks.guess_holds(self._engine, program, positions, prior.total.ravel()):
            self._program, self._rungs = dataclasses.replace(program, prior=None), {}
            self._draw_prior()

    def _redraw_divergent(self) -> bool:
        """Replace the rungs that diverge, with smaller steps. Return whether there were any.

        Tempering can open a funnel that the posterior lacks, as between a mean and its scale.
        """
        redrawn = []
        for rung in self.rungs if self._draws_left else ():
            chains = self._chains[rung.inv_temp]
            is_rough = np.mean(rung.stats.get("diverging", False)) > verdict.RETUNED_DIVERGENCES
            if is_rough and chains.halve_steps():
                del self._rungs[rung.inv_temp]
                chains.set_length(self._first.draws)
                redrawn.append(chains)
        return bool(self._draw(redrawn))

    def _fill_gaps(self, summed: bennett.LadderSum) -> bool:
        """Put a rung between any two that overlap poorly. Return whether there were any.

        A rung can hold a mode that the one before it never saw.
        """
        rungs, added = self.rungs, []
        room = self._max_rungs - len(rungs) if self._draws_left else 0
        for gap in np.flatnonzero(summed.overlaps < verdict.MIN_OVERLAP)[:room]:
            low, high = rungs[gap].inv_temp, rungs[gap + 1].inv_temp
            # No rung can mend a gap at the prior that comes from a likelihood of zero.
            if high > _NARROWEST_GAP * low and np.isfinite(rungs[gap].total).all():
                added.append(self._branch(math.sqrt(low * high) or high / 2, high))
        return bool(self._draw(added))

    def _sharpen(self, summed: bennett.LadderSum) -> bool:
        """Add draws to each rung in proportion to its own sd. Return whether any were added."""
        if summed.mcse <= self._precision:
            return False
        have = np.array([rung.total.size for rung in self.rungs])
        spread = np.minimum(summed.rung_errors, _LARGEST_ERROR) * np.sqrt(have)
        wanted = _SPARE_DRAWS * spread * spread.sum() / self._precision**2
        extra = np.clip(wanted - have, 0, _MAX_GROWTH * have)
        extra *= min(1, self._draws_left / max(extra.sum(), 1))
        lengthened = []
        for rung, count in zip(self.rungs, extra // self._first.chains, strict=True):
            if count >= _FEWEST_FURTHER_DRAWS:
                chains = self._chains[rung.inv_temp]
                chains.set_length(int(count))
                lengthened.append(chains)
        return bool(self._draw(lengthened))

    def _branch(self, inv_temp: float, neighbour: float, keep: bool = False) -> Chains:
        """Return the chains of a new rung, which start where those of a neighbour are."""
        gradients = _has_gradients(self._program)
        return self._chains[neighbour].branch(
            inv_temp, self._onward, keep_variables=keep, keep_gradients=gradients
        )

    def _draw(self, several: Sequence[Chains]) -> list[Draws]:
        """Run these chains, add their draws to their rungs, and return those draws."""
        kept = _KEPT_STATS + ("position", "score") * _has_gradients(self._program)
        results = Chains.run_together(several) if several else []
        for chains, draws in zip(several, results, strict=True):
            inv_temp = chains.request.inv_temp
            stats = {name: draws.stats[name] for name in kept if name in draws.stats}
            rung = Rung(inv_temp, _require_defined(draws.total, inv_temp), stats)
            earlier = self._rungs.get(inv_temp)
            self._rungs[inv_temp] = earlier.extend(rung) if earlier else rung
            # Only a rung's first run is examined, and the later ones are far longer.
            chains.request = dataclasses.replace(chains.request, keep_variables=False)
            self._chains[inv_temp] = chains
            self._spent += draws.total.size
            self._effort.budget.report(draws.total.size, None)
        return results


def _require_defined(total: Array, inv_temp: float) -> Array:
    """Return the totals, with −inf where Stan failed to evaluate them, as only the prior may."""
    if inv_temp > 0 and not np.isfinite(total).all():
        raise RunError(
            f"The log likelihood is not finite at inverse temperature {inv_temp:.3g}: the chains "
            "went so far that it overflows. Narrow the priors or, with fraction=, raise that."
        )
    return np.where(np.isfinite(total), total, -np.inf)
