"""A one-layer network of exponential units."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from slt_stan import arguments
from slt_stan.core import Array
from slt_stan.dataset import Dataset, Table
from slt_stan.engines.schemes import InProgram
from slt_stan.engines.source import packaged
from slt_stan.models import data_keys
from slt_stan.models.problem import OBSERVATION, Arrays, Problem, Program, Variable
from slt_stan.models.settings import checked_array, store
from slt_stan.models.simulation import Seed, Simulation, generator_for
from slt_stan.models.terms import in_blocks, normal_log_density, prior_of, values_of
from slt_stan.results import InputError

MAX_UNITS = 50
MAX_EXPONENT = 300  # the square of exp(bound · x) must stay a finite double


@dataclass(frozen=True)
class ExpNetwork:
    """y ~ N(Σₖ aₖ (exp(bₖ x) − 1), noise_sd²), with a and b uniform on (−bound, bound).

    The data are `x` (n) and `y` (n). b is always increasing; with `ordered`, so is a.
    """

    units: int = 2
    _: KW_ONLY
    ordered: bool = True
    bound: float = 10
    noise_sd: float = 1

    def __post_init__(self) -> None:
        store(
            self,
            units=arguments.whole("units", self.units, 1, MAX_UNITS),
            ordered=arguments.flag("ordered", self.ordered),
            bound=arguments.positive("bound", self.bound),
            noise_sd=arguments.positive("noise_sd", self.noise_sd),
        )

    def settings(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @data_keys.reads("y", "x")
    def bind(self, data: Dataset) -> Problem:
        tables = data.tables("x", "y")
        for table in tables:
            if table.width != 1:
                raise InputError(f"ExpNetwork takes one column as {table.name}; got {table.width}.")
        tables[1].require_variation()
        x, y = (table.values[:, 0] for table in tables)
        if self.bound * np.abs(x).max() > MAX_EXPONENT:
            raise InputError(
                f"x reaches {np.abs(x).max():g}, so exp(b x) overflows for b near "
                f"bound={self.bound:g}. Rescale x or lower bound until their product is below "
                f"{MAX_EXPONENT}."
            )
        stan_data = {
            "n": len(x),
            "H": self.units,
            "x": x,
            "y": y,
            "bound": self.bound,
            "noise_sd": self.noise_sd,
            "a_is_ordered": int(self.ordered),
        }
        return Problem(
            n=len(x),
            observed={"y": Variable((OBSERVATION,), y)},
            covariates={"x": Variable((OBSERVATION,), x)},
            coords={},
            program=Program(
                packaged("exp_network_metropolis.stan"),
                stan_data,
                defaults={"iter_warmup": 1000, "iter_sampling": 8000},
                scheme=InProgram(),
            ),
            plain_program=Program(
                packaged("exp_network.stan"),
                stan_data,
                defaults={"inits": 0.1},
                compiled=True,
                prior=prior_of(packaged("exp_network.stan")),
            ),
            posterior=lambda output: {name: Variable(("unit",), output[name]) for name in "ab"},
            parameters=self._parameters,
            likelihood_program=lambda: Program(
                packaged("exp_network_likelihood.stan"),
                stan_data,
                compiled=True,
                smooth_dimension=2 * self.units,
            ),
            log_lik=functools.partial(self._log_lik, tables),
            values_per_draw=2 * self.units,
        )

    def _parameters(self, fitted: Arrays) -> dict[str, Array]:
        def gaps(values: Array) -> Array:
            return np.diff((values / self.bound + 1) / 2, prepend=0, append=1)

        a = fitted["a"]
        if self.ordered:
            return {"a_gaps": gaps(a), "b_gaps": gaps(fitted["b"])}
        return {"a_gaps": np.ones((len(a), 1)), "a_free": a, "b_gaps": gaps(fitted["b"])}

    def _log_lik(
        self, tables: list[Table], posterior: Arrays, seed: int, new_data: Dataset | None
    ) -> Iterator[Array]:
        x, y = values_of(new_data, *tables)

        def log_lik_of(rows: slice) -> Array:
            with np.errstate(over="ignore", invalid="ignore"):  # new x can be far out
                mean = _network(posterior["a"].T, posterior["b"].T, x[rows])
                density = normal_log_density(y[rows] - mean, self.noise_sd)
            return np.where(np.isnan(density), -np.inf, density).T

        return in_blocks(len(x), posterior, log_lik_of)


def _network(a: Array, b: Array, x: Array) -> Array:
    return sum((a_k * np.expm1(b_k * x) for a_k, b_k in zip(a, b, strict=True)), np.zeros_like(x))


class ExpNetworkTruth:
    """y = Σₖ aₖ (exp(bₖ x) − 1) + noise, with x ~ N(0, 1). With no units, y is noise alone."""

    def __init__(
        self, a: Sequence[float] = (), b: Sequence[float] = (), *, noise_sd: float = 1
    ) -> None:
        self.a, self.b = checked_array("a", a, 1), checked_array("b", b, 1)
        if len(self.a) != len(self.b):
            raise InputError(f"a has {len(self.a)} units but b has {len(self.b)}.")
        self.noise_sd = arguments.positive("noise_sd", noise_sd)

    def simulate(self, n: int, seed: Seed = None) -> Simulation:
        rng = generator_for(n, 2, seed)
        x, noise = rng.normal(size=n), rng.normal(0, self.noise_sd, n)
        data = {"x": x, "y": _network(self.a, self.b, x) + noise}
        return Simulation(data, normal_log_density(noise, self.noise_sd))
