"""The arguments of one free energy, checked before anything compiles or samples."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import xarray as xr

from slt_stan import formats
from slt_stan.core import Array, Measured
from slt_stan.core.totals import wbic_inv_temp
from slt_stan.doubts import Doubt
from slt_stan.engines import choice
from slt_stan.engines.options import Options
from slt_stan.engines.protocol import Engine
from slt_stan.evidence.lazy import Lazy
from slt_stan.fitting import fits, importing, sampling
from slt_stan.models.problem import Problem, Program
from slt_stan.models.protocol import Model


@dataclass(frozen=True)
class Inputs:
    model: Model
    problem: Problem
    program: Program
    options: Options
    given: Mapping[str, Any]  # the options that the user chose
    seed: int
    precision: float
    max_draws: int
    max_rungs: int
    fraction: float = 0.0
    engine: str = "auto"  # what to ask for in further work

    @property
    def stops(self) -> list[float]:
        """The temperatures that must have a rung: WBIC's, and 1."""
        n = self.problem.n or 0
        return [wbic_inv_temp(n), 1.0] if n >= 3 else [1.0]

    def lazy_fit(self, inv_temp: float) -> Lazy[xr.DataTree]:
        """A fit by the model's usual sampler, which is drawn when it is first asked for."""
        given = {**self.given, "iter_sampling": None}

        def fit() -> xr.DataTree:
            plan = sampling.plan_for(
                self.model,
                self.problem,
                self.program,
                inv_temp,
                self.seed,
                None,
                given,
                self.engine,
            )
            by_twin = bool(self.problem.twin_with_chains) and sampling.suits_populations(
                given, self.engine
            )
            return dataclasses.replace(plan, by_population=by_twin, tries_own_sampler=by_twin).run()

        return Lazy(fit)

    def fit_at(
        self, engine: Engine, positions: Array, stats: Mapping[str, Array], sampler: str
    ) -> xr.DataTree:
        plan = importing.posterior_plan(
            self.model, self.problem, self.seed, self.engine, *positions.shape[:2]
        )
        return plan.fit_at(engine, positions, stats, sampler)

    def attributes(
        self, engine: Engine, method: str, warnings: Sequence[Doubt], found: Measured | None = None
    ) -> dict[str, Any]:
        """`found` is the estimate, unless that is the sum over the rungs."""
        return {
            "method": method,
            **({"free_energy": found.value, "free_energy_mcse": found.mcse} if found else {}),
            **({"fraction": self.fraction} if self.fraction else {}),
            **fits.common_attributes(),
            **fits.describe(self.model, self.problem, self.seed),
            **choice.versions(engine),
            **formats.encode_doubts("warnings", [*self.problem.evidence_warnings, *warnings]),
            **formats.encode_doubts("fit_warnings", self.problem.warnings),
        }
