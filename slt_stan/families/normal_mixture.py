"""Mixtures of normal distributions."""

import dataclasses
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from scipy import special

from slt_stan import theory
from slt_stan.dataset import Dataset
from slt_stan.engines.source import load_packaged
from slt_stan.families import covariates, zero_weights
from slt_stan.families.base import draw_labels
from slt_stan.families.composed import COVARIATE_SD, ClassesPosterior, Composed
from slt_stan.families.items import measurements, transforms
from slt_stan.families.items.columns import NORMAL
from slt_stan.families.items.measurements import LEARNED, NoisePrior
from slt_stan.families.settings import PerColumn, checked_array, per_column, store
from slt_stan.families.simulation import Seed, Simulation, generator_for
from slt_stan.posterior.tempered import TemperedProgram
from slt_stan.results import InputError


@dataclass(frozen=True)
class NormalMixture(Composed):
    """A mixture of `components` normal distributions.

    The data are `y`, (n) or (n, D). A missing value is integrated out. `weights` (n) count people,
    and `covariates` predict their components.

    covariance: "full" lets the columns be correlated within a component, and "diagonal" does not.
        The default is "full", unless `noise_sd` is given.
    variance: "separate" for each component, or "shared" by all.
    noise_sd: makes the variance known; one number, or one for each column.
    concentration: of the symmetric Dirichlet prior on the weights.
    mean_prior: (mean, sd) of a normal prior on each component's mean.
    noise_prior: (shape, scale) of an inverse-gamma prior on each unknown variance. The default,
        "learned", takes that scale from the components themselves, and "fixed" from all the data.
    covariate_sd: of the normal prior on a log odds ratio, for one sd of a covariate.
    transform: columns that are normal only after a power, as in {"income": 0, "area": 0.5}, where 0
        is the log. A pair (power, origin) takes the distance from that origin.
    """

    components: int
    _: KW_ONLY
    covariance: str | None = None
    variance: str = "separate"
    noise_sd: PerColumn | None = None
    concentration: float = 1.0
    mean_prior: tuple[PerColumn, PerColumn] | None = None
    noise_prior: NoisePrior = None
    covariate_sd: float = COVARIATE_SD
    transform: transforms.Setting = None

    usual_kind = NORMAL
    collapse_remedy = 'Use fewer components, variance="shared", or WBIC or the free energy.'

    def __post_init__(self) -> None:
        is_known = self.noise_sd is not None
        if self.covariance is None:
            store(self, covariance="diagonal" if is_known else "full")
        if self.noise_prior is None and not is_known:
            store(self, noise_prior=LEARNED)
        self._check_settings()

    def _bind(self, data: Dataset) -> ClassesPosterior:
        posterior = super()._bind(data)
        is_learned = posterior.program.data["is_learned"]
        is_full = self.covariance == "full"
        prefers_numpy = bool(is_learned or is_full or not self._is_simple(posterior))
        return dataclasses.replace(posterior, prefers_numpy=prefers_numpy)

    def make_likelihood_program(self, posterior: ClassesPosterior) -> TemperedProgram | None:
        if not self._is_simple(posterior):
            return None
        (y,) = zero_weights.drop(posterior.data).tables("y", allow_missing=True)
        known_sd = per_column("noise_sd", self.noise_sd or y.values.std(axis=0), y)
        sizes = {name: posterior.program.data[name] for name in ("D", "K", "n_variances")}
        return TemperedProgram(
            load_packaged("normal_mixture_likelihood.stan"),
            sizes | {"n": len(y.values), "y": y.values, "known_sd": known_sd},
            smooth_dimension=self.n_parameters(posterior.data),
        )

    def _is_simple(self, posterior: ClassesPosterior) -> bool:
        """Tell whether it has no correlations, transforms, weights, covariates or gaps."""
        people = zero_weights.drop(posterior.data)
        has_missing = np.isnan(people.tables("y", allow_missing=True)[0].values).any()
        has_more = (self._weights(people) != 1).any() or covariates.KEY in people or has_missing
        return not (posterior.program.data["is_full"] or self.transform or has_more)

    def learning_coefficient(
        self, data: Dataset, true_size: int, *, sharp: bool = False
    ) -> theory.LearningCoefficient:
        return self._bound_coefficient(data, true_size, sharp)


class NormalMixtureTruth:
    """A normal mixture to simulate from, whose components have these `weights`.

    means: (components) or (components, D).
    sds: one number, or an array shaped like the means.
    correlations: a (D, D) matrix, or one for each component. By default there are none.
    """

    def __init__(
        self, weights: Any, means: Any, sds: Any = 1.0, *, correlations: Any = None
    ) -> None:
        self.weights = checked_array("weights", weights, 1)
        if (self.weights <= 0).any() or not np.isclose(self.weights.sum(), 1):
            raise InputError(f"weights must be positive and add up to 1; got {self.weights}.")
        self.means, self.sds = measurements.checked_emissions(len(self.weights), means, sds)
        shape = (*self.means.shape, self.means.shape[1])
        given = np.eye(shape[2]) if correlations is None else correlations
        given = checked_array("correlations", given, 3 if np.ndim(given) > 2 else 2)
        if not (
            given.shape in (shape, shape[1:])
            and np.allclose(given, given.mT)
            and np.allclose(np.diagonal(given, axis1=-2, axis2=-1), 1)
            and np.linalg.eigvalsh(given).min() > 0
        ):
            raise InputError(
                f"correlations must have the shape {shape[1:]} or {shape}, and be symmetric and "
                "positive definite, with ones on the diagonal."
            )
        self.correlations = np.broadcast_to(given, shape)

    @property
    def size(self) -> int:
        """The number of distinct components."""
        correlations = self.correlations.reshape(len(self.sds), -1)
        return len(np.unique(np.hstack([self.means, self.sds, correlations]), axis=0))

    def simulate(self, n: int, seed: Seed = None) -> Simulation:
        """Return n observations, with the true log density of each."""
        rng = generator_for(n, self.means.size, seed)
        fitted = {"mean": self.means, "noise_sd": self.sds, "correlation": self.correlations}
        y = measurements.draw_measurements(fitted, draw_labels(self.weights, n, rng), None, rng)
        each = measurements.compute_true_log_densities(y, self.means, self.sds, self.correlations)
        return Simulation({"y": y}, special.logsumexp(each, axis=1, b=self.weights))
