"""The `free_energy` call."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from slt_stan import arguments, progress, resources
from slt_stan.dataset import Data
from slt_stan.engines.choice import Choice
from slt_stan.engines.protocol import Engine
from slt_stan.evidence import climb
from slt_stan.evidence.brief import Brief
from slt_stan.evidence.ladder import FreeEnergy
from slt_stan.fitting import chains, sampling
from slt_stan.models.protocol import Model
from slt_stan.results import InputError

EVIDENCE_OPTIONS = ("precision", "max_draws", "max_rungs")


def free_energy(
    model: Model,
    data: Data,
    *,
    seed: int | None = None,
    precision: float = 0.05,
    max_draws: int | None = None,
    max_rungs: int = 500,
    sampler: str = "auto",
    engine: str = "auto",
    show_progress: bool = True,
    **options: Any,
) -> FreeEnergy:
    """F = −log p(data) in nats, as a ratio to the prior, which therefore need not be normalised.

    precision: the MCSE to reach.
    max_draws: the budget over all rungs: by default 1 million for NUTS, and 10 million for the
        built-in samplers. If it ends first, the result says so.
    max_rungs: the most inverse temperatures to use.
    sampler, engine, options: as for `sample`. iter_sampling is the length of each rung's first run.
    """
    own: dict[str, Any] = {"precision": precision, "max_draws": max_draws, "max_rungs": max_rungs}
    with progress.shown(show_progress):
        return plan(model, data, seed, options, sampler=sampler, engine=engine, **own).run()


def plan(
    model: Model,
    data: Data,
    seed: int | None,
    options: Mapping[str, Any],
    *,
    sampler: str = "auto",
    engine: str = "auto",
    precision: float = 0.05,
    max_draws: int | None = None,
    max_rungs: int = 500,
) -> "Plan":
    """Check everything that can be checked before a compile."""
    problem = sampling.bind(model, data)
    if problem.why_no_evidence:
        raise InputError(problem.why_no_evidence)
    program = problem.program_for(sampler, engine)
    given = {name: value for name, value in options.items() if value is not None}
    budget = program.scheme.ladder_budget if max_draws is None else max_draws
    brief = Brief(
        model,
        problem,
        program,
        chains.options_for(program, {"iter_sampling": climb.PILOT_DRAWS, **given}),
        given,
        arguments.seed_or_random(seed),
        arguments.positive("precision", precision),
        arguments.whole("max_draws", budget, 1),
        arguments.whole("max_rungs", max_rungs, 2, 10_000),
    )
    resources.require_memory(climb.peak_values(brief), f"max_draws={budget}", "Lower it.")
    return Plan(brief, program.choose(engine, brief.options))


@dataclass(frozen=True)
class Plan:
    brief: Brief
    choice: Choice

    def run(self) -> FreeEnergy:
        return self.choice.run(self._run_on)

    def _run_on(self, engine: Engine) -> FreeEnergy:
        problem = self.brief.problem.on(self.choice.request_after(engine))
        engine.prepare([self.brief.program.source])
        return climb.Climb(dataclasses.replace(self.brief, problem=problem), engine).run()
