"""Sample a ladder from the prior to the posterior, until the free energy is precise enough."""

import dataclasses
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from slt_stan import arguments, progress, resources
from slt_stan.core import Array, bennett
from slt_stan.core.control_variates import MAX_DIMENSION
from slt_stan.core.totals import wbic_inv_temp
from slt_stan.dataset import Data
from slt_stan.engines.cmdstan import compiler
from slt_stan.engines.options import Options
from slt_stan.evidence.ladder import (
    MIN_OVERLAP,
    TOLERATED_DIVERGENCES,
    FreeEnergy,
    Ladder,
    Rung,
    add_up,
)
from slt_stan.fitting import chains, fits, sampling
from slt_stan.fitting.chains import Draws, Request, Restart
from slt_stan.models.protocol import Model
from slt_stan.results import InputError, StanError

LADDER_OPTIONS = ("precision", "max_draws", "max_rungs")
_KEPT_STATS = ("diverging", "reached_max_treedepth", "position", "score")
_PILOT_DRAWS = 500
_MAX_GROWTH = 30  # of the draws in one round: a first estimate of the error is itself rough
_CAUTIOUS_DELTAS = (0.95, 0.99, 0.999)  # tried in turn on a rung that diverges
_RUNAWAY = 1e14  # where a chain with no prior to hold it ends up during warm-up


def free_energy(
    model: Model,
    data: Data,
    *,
    seed: int | None = None,
    precision: float = 0.05,
    max_draws: int | None = None,
    max_rungs: int = 500,
    sampler: str = "auto",
    show_progress: bool = True,
    **options: Any,
) -> FreeEnergy:
    """F = −log p(data) in nats, as a ratio to the prior, which therefore need not be normalised.

    precision: the MCSE to reach.
    max_draws: the budget over all rungs: by default 1 million for NUTS, and 10 million for the
        built-in samplers. If it ends first, the result says so.
    max_rungs: the most inverse temperatures to use.
    options: as for `sample`. iter_sampling is the length of each rung's first run.
    """
    with progress.shown(show_progress):
        return Climb(model, data, seed, precision, max_draws, max_rungs, sampler, options).run()


class Climb:
    """Building one checks everything that can be checked before a compile."""

    def __init__(
        self,
        model: Model,
        data: Data,
        seed: int | None,
        precision: float = 0.05,
        max_draws: int | None = None,
        max_rungs: int = 500,
        sampler: str = "auto",
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self._model, self._problem = model, sampling.bind(model, data)
        if self._problem.why_no_evidence:
            raise InputError(self._problem.why_no_evidence)
        program = self._problem.program_for(sampler)
        self.program = dataclasses.replace(program, data={**program.data, **program.without_extras})
        self._has_gradients = 0 < (program.smooth_dimension or 0) <= MAX_DIMENSION
        self._seed = arguments.seed_or_random(seed)
        self._precision = arguments.positive("precision", precision)
        self._max_rungs = arguments.whole("max_rungs", max_rungs, 2, 10_000)
        budget = 10_000_000 if program.whole_chain else 1_000_000
        self._max_draws = (
            budget if max_draws is None else arguments.whole("max_draws", max_draws, 1)
        )
        resources.require_memory(
            (4 + 4 * MAX_DIMENSION * self._has_gradients) * self._max_draws,
            f"max_draws={self._max_draws}",
            "Lower it.",
        )
        given = {name: value for name, value in (options or {}).items() if value is not None}
        self._first = chains.options_for(program, {"iter_sampling": _PILOT_DRAWS, **given})
        # A neighbour's state, step size and metric are nearly right, so a short warm-up will do.
        short: dict[str, Any] = {
            "iter_warmup": 250,
            "adapt_init_phase": 25,
            "adapt_metric_window": 175,
        }
        self._onward = (
            self._first
            if program.whole_chain or "iter_warmup" in given
            else dataclasses.replace(self._first, **short)
        )
        self._rungs: list[Rung] = []
        self._restarts: dict[float, Sequence[Restart]] = {}
        self._retries: dict[float, Iterator[float]] = {}
        self._streams = self._spent = 0
        self._warnings = list(self._problem.evidence_warnings)

    def run(self) -> FreeEnergy:
        compiler.executable(self.program.source)
        with progress.bar("Free energy", unit="draws") as self._advance:
            self._ascend()
            summed = add_up(self._rungs)
            while self._redraw_divergent() or self._fill_gaps(summed) or self._sharpen(summed):
                summed = add_up(self._rungs)
        if summed.mcse > self._precision:
            self._warnings.append(
                f"The budget of {self._max_draws} draws ended with an MCSE of {summed.mcse:.2g}, "
                f"short of the {self._precision:g} asked for. Raise max_draws, or ask for less."
            )
        attrs = fits.common_attributes() | fits.describe(self._model, self._problem, self._seed)
        attrs["warnings"] = json.dumps(self._warnings)
        attrs["fit_warnings"] = json.dumps(self._problem.warnings)
        return Ladder(self._rungs, attrs, summed).free_energy()

    def _ascend(self) -> None:
        """Place each rung as far from the last as their overlap allows."""
        n, watched = self._problem.n or 0, self._problem.parameter_names
        (prior,) = self._draw([(0.0, self._first, None)], keep=bool(watched))
        for name in watched:
            if (
                name in prior.variables
                and np.median(np.abs(prior.variables[name]), axis=1).max() > _RUNAWAY
            ):
                raise InputError(
                    f"Sampled from its prior alone, {name} runs beyond {_RUNAWAY:g}. That prior "
                    "is improper, or too diffuse to sample. Give it a proper prior on a "
                    "realistic scale."
                )
        if not np.isfinite(prior.total).any(axis=1).all():
            raise InputError(
                "The likelihood is zero at nearly every draw from the prior, so the ladder cannot "
                "start. Raise iter_sampling, or move the prior to where the data are possible."
            )
        stops = [wbic_inv_temp(n), 1.0] if n >= 3 else [1.0]
        while (last := self._rungs[-1]).inv_temp < 1:
            stop = next(beta for beta in stops if beta > last.inv_temp)
            step = bennett.next_step(last.total, stop - last.inv_temp)
            # Stretch a step a little rather than leave a sliver before the stop.
            beta = stop if 1.3 * step >= stop - last.inv_temp else last.inv_temp + step
            if len(self._rungs) + 1 >= self._max_rungs or self._spent >= self._max_draws:
                beta = 1.0
            verify = self._problem.verify if beta == 1 else None
            (draws,) = self._draw([(beta, self._onward, last.inv_temp)], keep=verify is not None)
            if verify:
                verify(draws.variables, draws.total, self._seed)

    def _redraw_divergent(self) -> bool:
        """Tempering can open a funnel that the posterior lacks, as between a mean and its scale."""
        jobs = []
        for rung in self._rungs if self._spent < self._max_draws else ():
            if np.mean(rung.stats.get("diverging", False)) > TOLERATED_DIVERGENCES:
                higher = (delta for delta in _CAUTIOUS_DELTAS if delta > self._first.adapt_delta)
                if delta := next(self._retries.setdefault(rung.inv_temp, higher), None):
                    options = dataclasses.replace(self._onward, adapt_delta=delta)
                    jobs.append((rung.inv_temp, options, rung.inv_temp))
        redrawn = {beta for beta, _, _ in jobs}
        self._rungs = [rung for rung in self._rungs if rung.inv_temp not in redrawn]
        return bool(jobs and self._draw(jobs))

    def _fill_gaps(self, summed: bennett.LadderSum) -> bool:
        """A rung can hold a mode that the one before it never saw."""
        room = self._max_rungs - len(self._rungs) if self._spent < self._max_draws else 0
        jobs = []
        for gap in np.flatnonzero(summed.overlaps < MIN_OVERLAP)[:room]:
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
                # NUTS goes on as it was; the built-in samplers relearn their proposals.
                warmup = self._first.iter_warmup if self.program.whole_chain else 0
                options = dataclasses.replace(
                    self._first, iter_warmup=warmup, iter_sampling=count * self._first.thin
                )
                jobs.append((rung.inv_temp, options, rung.inv_temp))
        return bool(jobs and self._draw(jobs))

    def _draw(
        self, jobs: Sequence[tuple[float, Options, float | None]], keep: bool = False
    ) -> list[Draws]:
        """Each job is an inverse temperature, its options, and the rung to start from."""
        requests = []
        for beta, options, neighbour in jobs:
            restarts = None if neighbour is None else self._restarts[neighbour]
            requests.append(
                Request(beta, options, self._streams + 1, restarts, self._has_gradients)
            )
            self._streams += options.chains
        results = chains.draw(self.program, requests, self._seed, keep_variables=keep)
        rungs = {rung.inv_temp: rung for rung in self._rungs}
        for request, draws in zip(requests, results, strict=True):
            beta, total, stats = (
                request.inv_temp,
                _defined(draws.total, request.inv_temp),
                draws.stats,
            )
            stats = {name: stats[name] for name in _KEPT_STATS if name in stats}
            if old := rungs.get(beta):
                total = np.hstack([old.total, total])
                stats = {
                    name: np.hstack([old.stats[name], values]) for name, values in stats.items()
                }
            rungs[beta], self._restarts[beta] = Rung(beta, total, stats), draws.restarts
            self._spent += draws.total.size
            self._advance(draws.total.size)
        self._rungs = [rungs[beta] for beta in sorted(rungs)]
        return results


def _defined(total: Array, inv_temp: float) -> Array:
    """Stan treats a likelihood that it cannot evaluate as zero, and only the prior visits those."""
    if inv_temp > 0 and not np.isfinite(total).all():
        raise StanError(f"The log likelihood is not finite at inverse temperature {inv_temp:.3g}.")
    return np.where(np.isfinite(total), total, -np.inf)
