"""A built-in family, bound to its data. Each family adds its own maps and pointwise terms."""

import abc
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from slt_stan import resources
from slt_stan.core import Array
from slt_stan.dataset import Dataset
from slt_stan.engines.protocol import Engine
from slt_stan.families import data_keys, zero_weights
from slt_stan.families.densities.base import NumpyDensity
from slt_stan.inference import hamiltonian
from slt_stan.inference.effort import LARGEST_DIMENSION
from slt_stan.inference.gibbs_chains import HasGibbsSweep
from slt_stan.inference.labels import Labelled
from slt_stan.inference.target import Target, thin
from slt_stan.posterior.base import Posterior
from slt_stan.posterior.observations import Arrays
from slt_stan.posterior.target import StanTarget
from slt_stan.posterior.tempered import TemperedProgram
from slt_stan.results import InputError, RunError

if TYPE_CHECKING:
    from slt_stan.families.base import BuiltIn

_COMPARED_POSITIONS = 4
_MOST_APART = 0.01  # nats between Stan's log likelihood and NumPy's, a fifth of the usual precision


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FamilyPosterior(Posterior):
    """The Stan program defines the model. Any `density` is the same in NumPy, and far faster."""

    model: "BuiltIn"
    density: NumpyDensity | None = None
    is_density_usable: bool = True  # unless it is too large, or the program has another prior
    prefers_numpy: bool = False  # whether a fit takes Gibbs sampling or SMC before NUTS
    row_weights: Array | None = None  # how many people each row stands for, if each has a term

    @property
    def _fast_density(self) -> NumpyDensity | None:
        """The NumPy density, if it may stand in for the Stan program."""
        return self.density if self.is_density_usable else None

    def compute_output(
        self, engine: Engine, positions: Array, inv_temp: float, seed: int, cores: int
    ) -> dict[str, Array]:
        if not self._fast_density:
            return super().compute_output(engine, positions, inv_temp, seed, cores)
        self.check_fastest_target(engine, positions)
        with resources.one_thread():
            total = self._fast_density.on_cores(cores).likelihood(positions)[0]
        output = self._fast_density.layout.constrain(positions)
        return output | {self.program.total_name: total - self.program.log_jacobian}

    def sort_components(self, positions: Array) -> Array:
        return self._fast_density.in_order(positions) if self._fast_density else positions

    def compute_terms(
        self, variables: Arrays, seed: int, new_data: Dataset | None = None
    ) -> Iterator[Array]:
        if new_data is not None and "y" in new_data:
            data_keys.require_no_change(self.model, new_data)
            if "weights" in self.model.data_keys:
                new_data = zero_weights.drop(new_data)
        return self._compute_terms(variables, new_data)

    @abc.abstractmethod
    def _compute_terms(self, variables: Arrays, new_data: Dataset | None) -> Iterator[Array]:
        """Yield what `compute_terms` does, once any new data have passed the common checks."""

    def draw_observed(self, point: Arrays, rng: np.random.Generator) -> Array:
        """Return a new y as a fit stores it, with a row for each person, at one draw of a fit."""
        raise InputError(f"{type(self.model).__name__} cannot be simulated from.")

    def label_terms(self, row_labels: Array, variables: Arrays) -> Array:
        weights = self.row_weights
        if weights is None or len(row_labels) != len(weights):
            return row_labels
        return np.repeat(row_labels, weights.astype(int))

    @property
    def samplers(self) -> tuple[str, ...]:
        if not self._fast_density:
            return ("stan",)
        if self._fast_density.has_chains:
            return ("hmc", "population", "stan") if self._is_small else ("hmc", "stan")
        if not self._is_small:
            return ("stan",)
        has_sweep = isinstance(self._fast_density, HasGibbsSweep)
        in_numpy = ("gibbs", "population") if has_sweep else ("population",)
        return (*in_numpy, "stan") if self.prefers_numpy else ("stan", *in_numpy)

    @property
    def _is_small(self) -> bool:
        """Whether populations suit it. Their covariance matrices soon cost more than NUTS."""
        density = self._fast_density
        return density is not None and density.layout.dimension <= LARGEST_DIMENSION

    @property
    def has_symmetry(self) -> bool:
        return self._fast_density is not None

    def make_fastest_target(
        self, stan: StanTarget, sampler: str, rng: np.random.Generator
    ) -> Target:
        if not self._fast_density:
            return stan
        if sampler == "hmc":
            dimension = self._fast_density.layout.dimension
            return hamiltonian.HamiltonianTarget(self._fast_density, dimension, rng)
        density = self._fast_density.on_cores(stan.options.parallel)
        plain = stan if sampler == "stan" else None
        return Labelled(density, density.layout.dimension, plain=plain)

    def with_prior(self, program: TemperedProgram) -> Self:
        return dataclasses.replace(super().with_prior(program), is_density_usable=False)

    def check_fastest_target(self, engine: Engine, positions: Array) -> None:
        if not self._fast_density:
            return
        some, program = thin(positions, _COMPARED_POSITIONS), self.program
        output = super().compute_output(engine, some, 1.0, seed=0, cores=1)
        by_stan = output[program.total_name] + program.log_jacobian
        by_numpy = self._fast_density.likelihood(some)[0]
        if not np.allclose(by_stan, by_numpy, rtol=1e-6, atol=_MOST_APART):
            raise RunError(
                f"{program.source.name} gives the log likelihood {by_stan[0]:.8g} where NumPy "
                f"gives {by_numpy[0]:.8g}, so rounding has swamped it. Remove values that are "
                "wildly out of scale, or widen the priors on the variances."
            )
