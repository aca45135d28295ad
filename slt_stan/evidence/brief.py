"""What a free energy was asked to be, checked before anything compiles or samples."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from slt_stan.engines import choice
from slt_stan.engines.options import Options
from slt_stan.engines.protocol import Engine
from slt_stan.fitting import fits
from slt_stan.models.protocol import Model, Problem, Program


@dataclass(frozen=True)
class Brief:
    model: Model
    problem: Problem
    program: Program
    options: Options
    given: Mapping[str, Any]  # the options that the user chose
    seed: int
    precision: float
    max_draws: int
    max_rungs: int

    @property
    def trimmed(self) -> Program:
        """The program without the user's generated quantities."""
        data = {**self.program.data, **self.program.without_extras}
        return dataclasses.replace(self.program, data=data)

    def attributes(self, engine: Engine, warnings: Sequence[str]) -> dict[str, Any]:
        return {
            **fits.common_attributes(),
            **fits.describe(self.model, self.problem, self.seed),
            **choice.versions(engine),
            "warnings": json.dumps([*self.problem.evidence_warnings, *warnings]),
            "fit_warnings": json.dumps(self.problem.warnings),
        }

    def shortfall(self, mcse: float) -> list[str]:
        if mcse <= self.precision:
            return []
        return [
            f"The budget of {self.max_draws} draws ended with an MCSE of {mcse:.2g}, short of the "
            f"{self.precision:g} asked for. Raise max_draws, or ask for less."
        ]
