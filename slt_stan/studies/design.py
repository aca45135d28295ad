"""What a study is, and how one of its jobs is done. Every number follows from the job's key."""

import functools
import hashlib
import inspect
import json
import math
import pickle
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import ThreadpoolController

from slt_stan import progress
from slt_stan.evidence.climb import LADDER_OPTIONS, Climb
from slt_stan.fitting import sampling
from slt_stan.models.protocol import Model, Simulation
from slt_stan.results import Estimate, InputError, MachineError
from slt_stan.studies.quantities import FREE_ENERGY, Quantity

_TRAINING, _TEST, _FIT, _PROBE = range(4)
_NO_EFFECT_ON_NUMBERS = ("parallel_chains", "refresh", "show_console", "timeout")


class Job(NamedTuple):
    model: str
    n: int
    replicate: int
    inv_temp: float | str  # a number, "wbic" or "free_energy"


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
            if (name == FREE_ENERGY) == (inv_temp == FREE_ENERGY)
            and (inv_temp == "wbic" or not quantity.only_at_wbic)
        ]

    def prepare(self, job: Job, simulated: Simulation) -> sampling.Plan | Climb:
        words = [zlib.crc32(str(part).encode()) for part in (job.model, job.inv_temp)]
        seed = int(
            np.random.SeedSequence([self.seed, _FIT, job.n, job.replicate, *words]).generate_state(
                1
            )[0]
        )
        model, options = self.models[job.model], dict(self.options)
        sampler = options.pop("sampler", "auto")
        ladder = {
            name: options.pop(name)
            for name in LADDER_OPTIONS
            if name in options and FREE_ENERGY in self.quantities
        }
        if job.inv_temp == FREE_ENERGY:
            return Climb(model, simulated.data, seed, sampler=sampler, options=options, **ladder)
        wanted = self.wanted_at(job.inv_temp)
        # Built-in estimators read the terms in blocks; a user's function may expect them stored.
        pointwise = options.pop("pointwise", False if all(q.is_builtin for q in wanted) else None)
        cheap = all(quantity.totals_suffice for quantity in wanted) and not pointwise
        return sampling.plan(
            model,
            simulated.data,
            job.inv_temp,
            seed,
            sampler,
            pointwise,
            options,
            totals_only=cheap,
        )

    def perform(self, job: Job) -> list[Row]:
        """A fault of the model or the data becomes a row. One of the machine stops the study."""
        wanted = self.wanted_at(job.inv_temp)
        nominal = {"wbic": 1 / math.log(max(job.n, 2)), FREE_ENERGY: 1.0}
        beta = nominal[job.inv_temp] if isinstance(job.inv_temp, str) else job.inv_temp
        try:
            simulated = self.simulate(job.n, job.replicate)
            prepared = self.prepare(job, simulated)
            fit: Any = prepared.run()
            beta = prepared.inv_temp if isinstance(prepared, sampling.Plan) else beta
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
                rows += _measured(quantity, beta, quantity.measure(fit, about))
            except Exception as error:
                rows += _failed(quantity, beta, error)
        return rows

    def identity(self, n: int) -> dict[str, Any]:
        """What must not change when a study is resumed. `n` is a size to try the truth at."""
        described = {
            "models": {
                name: [type(model).__name__, model.settings()]
                for name, model in self.models.items()
            },
            "truth": self._truth_fingerprint(n),
            "inv_temps": sorted(map(str, self.inv_temps)),
            "quantities": {
                name: q.is_builtin or _code_fingerprint(q.measure)
                for name, q in self.quantities.items()
            },
            "test_size": self.test_size,
            "seed": self.seed,
            "options": {
                key: value
                for key, value in self.options.items()
                if key not in _NO_EFFECT_ON_NUMBERS
            },
        }
        identity: dict[str, Any] = json.loads(
            json.dumps(described, default=lambda value: np.asarray(value).tolist())
        )
        return identity

    def _truth_fingerprint(self, n: int) -> str:
        """Of what it simulates, to six digits, since machines may differ in the last ones."""
        data, true_log_lik = self.simulate(n, 0, _PROBE)
        digest = hashlib.sha256()
        for name, values in [*sorted(dict(data).items()), ("", true_log_lik)]:
            cells = np.ravel(np.asarray(values, dtype=object))[:1000]
            digest.update(
                " ".join(
                    [name, *(f"{x:.6g}" if isinstance(x, float) else str(x) for x in cells)]
                ).encode()
            )
        return digest.hexdigest()


def perform_remotely(payload: bytes, job: Job) -> list[Row]:
    with progress.shown(False):
        return perform(_unpacked(payload), job)


def perform(design: Design, job: Job) -> list[Row]:
    # One BLAS thread avoids oversubscription, and makes sums round alike on every executor.
    with _thread_pools().limit(limits=1):
        return design.perform(job)


_thread_pools = functools.cache(ThreadpoolController)


@functools.lru_cache(maxsize=4)
def _unpacked(payload: bytes) -> Design:
    design: Design = pickle.loads(payload)
    return design


def _measured(quantity: Quantity, beta: float, result: Any) -> list[Row]:
    rows = []
    for name, value in (
        result if isinstance(result, Mapping) else {quantity.columns[0]: result}
    ).items():
        if isinstance(value, Estimate):
            rows.append(Row(beta, str(name), float(value), value.mcse, "\n".join(value.warnings)))
        else:
            rows.append(Row(beta, str(name), float(value)))
    return rows


def _failed(quantity: Quantity, beta: float, error: Exception) -> list[Row]:
    if isinstance(error, MachineError | OSError | MemoryError):
        raise error
    return [Row(beta, name, error=f"{type(error).__name__}: {error}") for name in quantity.columns]


def _code_fingerprint(function: Any) -> str:
    """Of a function's source, where Python has it, and of the plain values that it captures."""
    if isinstance(function, functools.partial):
        return _code_fingerprint(function.func) + repr((function.args, function.keywords))
    if not inspect.isfunction(function):
        return type(function).__qualname__
    try:
        # A lambda's source is its whole line, which may also hold the sizes and replicates.
        code = inspect.getsource(function) if function.__name__ != "<lambda>" else ""
    except OSError:
        code = ""
    compiled = function.__code__
    constants = [
        repr(value) for value in compiled.co_consts if isinstance(value, int | float | str)
    ]
    outer = inspect.getclosurevars(function)
    captured = {
        **outer.globals,
        **outer.nonlocals,
        **{str(k): value for k, value in enumerate(function.__defaults__ or ())},
    }
    plain = [
        (key, value) for key, value in captured.items() if isinstance(value, int | float | str)
    ]
    parts = ["".join(code.split()) or [compiled.co_names, constants], sorted(map(repr, plain))]
    return hashlib.sha256(repr(parts).encode()).hexdigest()
