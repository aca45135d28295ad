"""The `free_energy` call, and its choice of method."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from slt_stan import arguments, progress, resources
from slt_stan.dataset import Data, Dataset
from slt_stan.engines.choice import Choice
from slt_stan.engines.protocol import Engine, Refused
from slt_stan.evidence import ladder_sampler, running
from slt_stan.evidence.inputs import Inputs
from slt_stan.evidence.ladder import FreeEnergy, Rung
from slt_stan.evidence.lazy import Lazy
from slt_stan.fitting import chains, sampling, target
from slt_stan.inference.job import CHEAP_DIMENSION
from slt_stan.models.problem import Problem
from slt_stan.models.protocol import Family, Model
from slt_stan.results import InputError, UnsampledPrior

METHODS = ("auto", "population", "bridge", "effects", "ladder")
EVIDENCE_OPTIONS = ("method", "fraction", "precision", "max_draws", "max_rungs")


def free_energy(
    model: Model,
    data: Data,
    *,
    seed: int | None = None,
    method: str = "auto",
    fit: Any = None,
    fraction: float | None = None,
    precision: float = 0.05,
    max_draws: int | None = None,
    max_rungs: int = 500,
    sampler: str = "auto",
    engine: str = "auto",
    show_progress: bool = True,
    **options: Any,
) -> FreeEnergy:
    """F = −log p(data) in nats, as a ratio to the prior, which therefore need not be normalised.

    The result is an Estimate with `.method`, `.fit` (the posterior), `.modes` and `.ladder`.

    method: "bridge" works from NUTS at the posterior; "population" also tempers from the prior,
        which crosses between modes; "ladder" runs the model's own sampler at many temperatures.
        "effects" integrates out a mixed model's effects. "auto" does that where it can, and
        otherwise bridges, unless its search finds several modes.
    fit: posterior draws to use, in any form that `from_draws` takes.
    fraction: b, for O'Hagan's fractional free energy −log Z(1)/Z(b), which allows flat priors.
    precision: the MCSE to reach.
    max_draws: the budget: by default 1 million, and 10 million for the Gibbs and Metropolis
        samplers. If it ends first, the result says so.
    max_rungs: the most inverse temperatures to use.
    sampler, engine, options: as for `sample`. iter_sampling is the length of each first run.
    """
    own: dict[str, Any] = {"precision": precision, "max_draws": max_draws, "max_rungs": max_rungs}
    own |= {"method": method, "fit": fit, "fraction": fraction}
    with progress.shown(show_progress):
        return plan(model, data, seed, options, sampler=sampler, engine=engine, **own).run()


def plan(
    model: Model, data: Data, seed: int | None, options: Mapping[str, Any], **choices: Any
) -> "Plan":
    sampling.require_model(model)
    dataset = Dataset.of(data)
    made = plan_for(model, model.bind(dataset), seed, options, **choices)
    return dataclasses.replace(made, data=dataset if isinstance(model, Family) else None)


def plan_for(
    model: Model,
    problem: Problem,
    seed: int | None,
    options: Mapping[str, Any],
    *,
    sampler: str = "auto",
    engine: str = "auto",
    method: str = "auto",
    fit: Any = None,
    fraction: float | None = None,
    precision: float = 0.05,
    max_draws: int | None = None,
    max_rungs: int = 500,
) -> "Plan":
    """Check everything that can be checked before a compile."""
    if fraction is not None and arguments.positive("fraction", fraction) >= 1:
        raise InputError(f"fraction must be below 1; got {fraction}.")
    if why := problem.why_no_fraction if fraction else problem.why_no_evidence:
        raise InputError(why)
    usual = problem.program_for(sampler, engine)
    method = _method(arguments.one_of("method", method, METHODS), fit, fraction, sampler)
    if method == "auto" and fit is None and target.why_unfit(usual):
        method = "ladder"
    elif method != "ladder":
        target.require_fit(
            problem.density_program, "fit=" if fit is not None else f'method="{method}"'
        )
    program = usual if method == "ladder" else problem.density_program
    given = {name: value for name, value in options.items() if value is not None}
    budget = program.scheme.ladder_budget if max_draws is None else max_draws
    inputs = Inputs(
        model,
        problem,
        program,
        chains.options_for(program, {"iter_sampling": ladder_sampler.PILOT_DRAWS, **given}),
        given,
        arguments.seed_or_random(seed),
        arguments.positive("precision", precision),
        arguments.whole("max_draws", budget, 1),
        arguments.whole("max_rungs", max_rungs, 2, 10_000),
        float(fraction or 0),
        engine,
    )
    held = ladder_sampler.peak_values(inputs) if method == "ladder" else 4 * inputs.max_draws
    resources.require_memory(held, f"max_draws={budget}", "Lower it.")
    draws = inputs.options.chains * inputs.options.draws
    held = draws * program.scheme.peak_values(problem.values_per_draw, False)
    resources.require_memory(held, f"A first run of {draws} draws", "Lower iter_sampling.")
    return Plan(inputs, program.choose(engine, inputs.options), method, fit)


def _method(method: str, fit: Any, fraction: float | None, sampler: str) -> str:
    """What the other arguments imply."""
    if sampler == "population":
        if method not in ("auto", "population"):
            raise InputError(
                f'sampler="population" means method="population", not "{method}". Leave one out.'
            )
        method = "population"
    if fit is not None and method in ("population", "ladder"):
        raise InputError(f'fit= means method="bridge", not "{method}". Leave one out.')
    if fraction and method in ("population", "effects"):
        raise InputError(f'fraction= needs method="bridge" or "ladder", not "{method}".')
    return method


@dataclass(frozen=True)
class Plan:
    inputs: Inputs
    choice: Choice
    method: str
    draws: Any = None
    data: Dataset | None = None

    @np.errstate(all="ignore")
    def run(self) -> FreeEnergy:
        result = self.choice.run(self._run_on)
        if self.data:
            result.ladder.subject = self.inputs.model, self.data
        return result

    @np.errstate(all="ignore")
    def rough_rungs(self, method: str) -> tuple[Rung, ...]:
        """Those of a first run, by populations if they are asked for and can start."""
        if method == "population":
            with contextlib.suppress(UnsampledPrior):
                return self.choice.run(lambda engine: running.rungs(self._on(engine), engine))
        inputs = dataclasses.replace(self.inputs, precision=1e9)
        return self.choice.run(
            lambda engine: ladder_sampler.LadderSampler(self._on(engine, inputs), engine).run()
        ).ladder.rungs

    def _on(self, engine: Engine, inputs: Inputs | None = None) -> Inputs:
        request, inputs = self.choice.request_after(engine), inputs or self.inputs
        engine.prepare([inputs.program.source])
        return dataclasses.replace(inputs, problem=inputs.problem.on(request), engine=request)

    def _run_on(self, engine: Engine) -> FreeEnergy:
        inputs, method = self._on(engine), self.method
        program = inputs.program.trimmed
        if method == "ladder":
            if inputs.fraction and inputs.problem.verify and not target.why_unfit(program):
                running.require_proper(inputs, engine)
            result = (ladder := ladder_sampler.LadderSampler(inputs, engine)).run()
            if not ladder.misses_mass():
                return result
            progress.say("The ladder's chains miss part of the mass, so another method takes over.")
            method = "auto"
        try:
            size = engine.bind(program.source, program.data_at(1.0), inputs.seed, 1).dimension()
        except Refused:
            if engine.name != "cmdstan" or method != "auto" or self.draws is not None:
                raise
            # It has no interpreter to borrow positions from.
            return ladder_sampler.LadderSampler(inputs, engine).run()
        # A compiled program starts a process for each batch of points, and populations need many.
        is_cheap = size <= CHEAP_DIMENSION and engine.name != "cmdstan"
        by_twin = inputs.problem.has_small_twin and method == "auto"
        by = "population" if (is_cheap or by_twin) and not inputs.fraction else "ladder"
        rungs = Lazy[Sequence[Rung]](
            functools.partial(Plan(inputs, self.choice, by).rough_rungs, by)
        )
        result = running.run(inputs, engine, method, self.draws, rungs)
        result.ladder.attrs["rungs_by"] = by
        return result
