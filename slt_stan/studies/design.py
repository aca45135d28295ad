"""What a study is, and how one of its jobs is done. Every number follows from the job's key."""

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from slt_stan.doubts import Doubts
from slt_stan.fitting.fits import Fit
from slt_stan.models.protocol import Model
from slt_stan.models.simulation import Simulation
from slt_stan.results import Estimate, InputError, MachineError
from slt_stan.selection import jobs
from slt_stan.studies.quantities import FREE_ENERGY, LLC, OWN_JOBS, Quantity, has_own_job

_TRAINING, _TEST, _FIT, PROBE = range(4)


class Job(NamedTuple):
    model: str
    n: int
    replicate: int
    inv_temp: float | str  # a number, "wbic", or one of OWN_JOBS


class Row(NamedTuple):
    inv_temp: float
    quantity: str
    value: float = math.nan
    mcse: float = math.nan
    warnings: str = ""
    error: str = ""


@dataclass(frozen=True)
class Design:
    models: Mapping[str, Model]
    truth: Any
    inv_temps: tuple[float | str, ...]
    quantities: Mapping[str, Quantity]
    test_size: int
    seed: int
    options: Mapping[str, Any]

    def simulate(self, n: int, replicate: int, purpose: int = _TRAINING) -> Simulation:
        """Competing models and temperatures get the same data set."""
        rng = np.random.default_rng([self.seed, purpose, n, replicate])
        simulate = getattr(self.truth, "simulate", self.truth)
        result = simulate(self.test_size if purpose == _TEST else n, rng)
        if isinstance(result, Mapping):
            return Simulation(result, None)  # type: ignore[arg-type]
        if not (isinstance(result, tuple) and len(result) == 2):
            raise InputError("A truth must return (data, true_log_lik), or the data alone.")
        return Simulation(*result)

    def wanted_at(self, inv_temp: float | str) -> list[Quantity]:
        return [
            quantity
            for name, quantity in self.quantities.items()
            if (name == inv_temp if has_own_job(name, quantity) else inv_temp not in OWN_JOBS)
            and (inv_temp == "wbic" or not quantity.only_at_wbic)
        ]

    def prepare(self, job: Job, simulated: Simulation) -> jobs.Job:
        words = [zlib.crc32(str(part).encode()) for part in (job.model, job.inv_temp)]
        seed = int(
            np.random.SeedSequence([self.seed, _FIT, job.n, job.replicate, *words]).generate_state(
                1
            )[0]
        )
        model, routes = self.models[job.model], self.routes()
        if job.inv_temp == FREE_ENERGY:
            return routes.evidence(model, simulated.data, seed)
        if job.inv_temp == LLC:
            return routes.local(model, simulated.data, seed, job.model)
        wanted = self.wanted_at(job.inv_temp)
        return routes.fit(
            model,
            simulated.data,
            seed,
            job.inv_temp,
            totals_suffice=all(quantity.totals_suffice for quantity in wanted),
            # Built-in estimators read the terms in blocks; a user's function may want them stored.
            pointwise=False if all(quantity.is_builtin for quantity in wanted) else None,
        )

    def routes(self) -> jobs.Routes:
        has_evidence, has_local = (bool(self.wanted_at(kind)) for kind in OWN_JOBS)
        return jobs.Routes.of(self.options, has_evidence=has_evidence, has_local=has_local)

    def perform(self, job: Job) -> list[Row]:
        """A fault of the model or the data becomes a row. One of the machine stops the study."""
        wanted = self.wanted_at(job.inv_temp)
        nominal = dict.fromkeys(["wbic", LLC], 1 / math.log(max(job.n, 2))) | {FREE_ENERGY: 1.0}
        beta = nominal[job.inv_temp] if isinstance(job.inv_temp, str) else job.inv_temp
        try:
            simulated = self.simulate(job.n, job.replicate)
            prepared = self.prepare(job, simulated)
            fit: Any = prepared.run()
            beta = getattr(prepared, "inv_temp", beta)
        except Exception as error:
            return [row for quantity in wanted for row in _failed(quantity, beta, error)]
        rows = []
        for quantity in wanted:
            try:
                about = (
                    self.simulate(job.n, job.replicate, _TEST)
                    if quantity.on_test_data
                    else simulated
                )
                inherited = () if quantity.is_builtin else Fit(fit).warnings
                rows += _measured(quantity, beta, quantity.measure(fit, about), inherited)
            except Exception as error:
                rows += _failed(quantity, beta, error)
        return rows


def _measured(quantity: Quantity, beta: float, result: Any, of_fit: Doubts) -> list[Row]:
    rows = []
    for name, value in (
        result if isinstance(result, Mapping) else {quantity.columns[0]: result}
    ).items():
        found = value if isinstance(value, Estimate) else Estimate(float(value), math.nan)
        warnings = "\n".join(dict.fromkeys([*of_fit, *found.warnings]))
        rows.append(Row(beta, str(name), float(found), found.mcse, warnings))
    return rows


def _failed(quantity: Quantity, beta: float, error: Exception) -> list[Row]:
    if isinstance(error, MachineError | OSError | MemoryError):
        raise error
    return [Row(beta, name, error=f"{type(error).__name__}: {error}") for name in quantity.columns]
