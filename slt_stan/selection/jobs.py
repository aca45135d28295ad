"""The one place where a call's options are shared out among the fits and free energies it needs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from slt_stan import arguments
from slt_stan.dataset import Data
from slt_stan.engines import choice
from slt_stan.engines.options import Options
from slt_stan.evidence import planning
from slt_stan.fitting import sampling
from slt_stan.models.problem import SAMPLERS
from slt_stan.models.protocol import Model

Job = sampling.Plan | planning.Plan


@dataclass(frozen=True)
class Routes:
    shared: Mapping[str, Any]  # the sampler and the engine
    of_evidence: Mapping[str, Any]
    of_chains: Mapping[str, Any]
    pointwise: bool | None

    @classmethod
    def of(cls, options: Mapping[str, Any], *, has_evidence: bool) -> "Routes":
        """An option that nothing would take is refused here."""
        rest = dict(options)
        shared = {
            "sampler": arguments.one_of("sampler", rest.pop("sampler", "auto"), SAMPLERS),
            "engine": choice.checked(rest.pop("engine", "auto")),
        }
        names = planning.EVIDENCE_OPTIONS if has_evidence else ()
        of_evidence = {name: rest.pop(name) for name in names if name in rest}
        pointwise = rest.pop("pointwise", None)
        Options.checked(rest)
        return cls(shared, of_evidence, rest, pointwise)

    def evidence(self, model: Model, data: Data, seed: int) -> planning.Plan:
        return planning.plan(model, data, seed, self.of_chains, **self.shared, **self.of_evidence)

    def fit(
        self,
        model: Model,
        data: Data,
        seed: int,
        inv_temp: float | str,
        *,
        totals_suffice: bool,
        pointwise: bool | None = None,
    ) -> sampling.Plan:
        """`pointwise` holds unless the user chose."""
        pointwise = pointwise if self.pointwise is None else self.pointwise
        return sampling.plan(
            model,
            data,
            inv_temp,
            seed,
            pointwise,
            self.of_chains,
            totals_only=totals_suffice and not pointwise,
            **self.shared,
        )
