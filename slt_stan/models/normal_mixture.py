"""Mixtures of normal distributions."""

import dataclasses
import functools
import warnings
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from scipy.optimize import minimize
from scipy.special import logsumexp

from slt_stan import arguments, theory
from slt_stan.core import Array
from slt_stan.dataset import Dataset, Table
from slt_stan.engines.source import packaged
from slt_stan.models import protocol
from slt_stan.models.protocol import OBSERVATION, Arrays, PerColumn, Problem, Program, Variable
from slt_stan.results import InputError

MAX_COMPONENTS = 100
_STARTS = 20
_VARIANCE_FLOOR = 1e-8  # on standardised data; a fit that reaches it has collapsed onto a point


@dataclass(frozen=True)
class NormalMixture:
    """A mixture of `components` normal distributions with diagonal covariances.

    The data are `y`, (n) or (n, D).

    variance: "separate" for each component, or "shared" by all.
    noise_sd: makes the variance known; one number, or one for each column.
    concentration: of the symmetric Dirichlet prior on the weights.
    mean_prior: (mean, sd) of a normal prior on each component's mean.
    noise_prior: (shape, scale) of an inverse-gamma prior on each unknown variance.
    """

    components: int
    _: KW_ONLY
    variance: str = "separate"
    noise_sd: PerColumn | None = None
    concentration: float = 1.0
    mean_prior: tuple[PerColumn, PerColumn] | None = None
    noise_prior: tuple[float, PerColumn] | None = None

    def __post_init__(self) -> None:
        arguments.one_of("variance", self.variance, ("separate", "shared", "known"))
        protocol.store(
            self,
            components=arguments.whole("components", self.components, 1, MAX_COMPONENTS),
            concentration=arguments.positive("concentration", self.concentration),
            mean_prior=protocol.checked_prior("mean_prior", self.mean_prior, "mean, sd"),
            noise_prior=protocol.checked_prior("noise_prior", self.noise_prior, "shape, scale"),
        )
        if self.noise_sd is not None:
            if self.noise_prior:
                raise InputError(
                    "Give noise_sd or noise_prior, not both: known noise has no prior."
                )
            sd = protocol.checked_per_column("noise_sd", self.noise_sd)
            protocol.store(self, noise_sd=sd, variance="known")
        elif self.variance == "known":
            raise InputError('variance="known" needs noise_sd.')

    @property
    def size(self) -> int:
        return self.components

    def resized(self, size: int) -> "NormalMixture":
        return dataclasses.replace(self, components=size)

    def settings(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def bind(self, data: Dataset) -> Problem:
        y, centre, unit, standard = self._standardised(data)
        n, width = standard.shape
        mean, spread = self.mean_prior or (centre, 2 * unit)
        shape, scale = self.noise_prior or (1.0, 0.05 * unit**2)
        n_variances = {"known": 0, "shared": 1, "separate": self.components}[self.variance]
        stan_data = {
            "n": n,
            "D": width,
            "K": self.components,
            "y": standard,
            "concentration": self.concentration,
            "mean_centre": (protocol.per_column("mean_prior", mean, y) - centre) / unit,
            "mean_spread": protocol.per_column("mean_prior", spread, y) / unit,
            "n_variances": n_variances,
            "known_variance": (protocol.per_column("noise_sd", self.noise_sd or 1.0, y) / unit)
            ** 2,
            "is_ordered": 0,
            "variance_shape": shape,
            "variance_scale": protocol.per_column("noise_prior", scale, y) / unit**2,
        }

        def apart(rng: np.random.Generator) -> dict[str, Any]:
            """Each chain puts its components on other observations, to find other modes."""
            return {
                "weight": np.full(self.components, 1 / self.components),
                "location": _spread_rows(standard, self.components, rng),
                "noise_variance": np.full((n_variances, width), 1 / self.components**2),
            }

        def posterior(output: Arrays) -> dict[str, Variable]:
            dims = ("component", "column")
            variables = {
                "weight": Variable(dims[:1], output["weight"]),
                "mean": Variable(dims, centre + unit * output["centre"]),
            }
            if self.variance == "separate":
                variables["noise_sd"] = Variable(dims, unit * np.sqrt(output["noise_variance"]))
            elif self.variance == "shared":
                variables["noise_sd"] = Variable(
                    dims[1:], unit * np.sqrt(output["noise_variance"][:, :, 0])
                )
            return variables

        def in_order(values: Arrays) -> dict[str, Array]:
            """Each array starts with the draws."""
            order = np.argsort(values["location"][:, :, 0], axis=1)
            rows = np.arange(len(order))[:, None]
            location, variance = values["location"][rows, order], values["noise_variance"]
            return {
                "weight": values["weight"][rows, order],
                "first_location": location[:, :, 0],
                "location": location[:, :, 1:],
                "noise_variance": variance[rows, order] if n_variances > 1 else variance,
            }

        def parameters(fitted: Arrays) -> dict[str, Array]:
            count = len(fitted["weight"])
            sd = fitted["noise_sd"] if n_variances else np.empty((count, 0, width))
            variance = ((sd / unit) ** 2).reshape(count, n_variances, width)
            location = (fitted["mean"] - centre) / unit
            return in_order(
                {"weight": fitted["weight"], "location": location, "noise_variance": variance}
            )

        def apart_in_order(rng: np.random.Generator) -> dict[str, Any]:
            start = in_order({name: value[None] for name, value in apart(rng).items()})
            start["first_location"] += 1e-6 * np.arange(self.components)  # ties are not ordered
            return {name: value[0] for name, value in start.items()}

        program = Program(
            source := packaged("normal_mixture.stan"),
            stan_data,
            defaults={"iter_sampling": 2500, "adapt_delta": 0.95},
            inits=apart,
            smooth_dimension=self.n_parameters(data),
            log_jacobian=-n * float(np.log(unit).sum()),
            prior=protocol.prior_of(source),
        )
        return Problem(
            n=n,
            observed={"y": Variable((OBSERVATION, "column"), y.values)},
            covariates={},
            coords={"column": y.columns},
            program=program,
            ordered_program=dataclasses.replace(
                program, data=stan_data | {"is_ordered": 1}, inits=apart_in_order
            ),
            parameters=parameters,
            likelihood_program=lambda: Program(
                packaged("normal_mixture_likelihood.stan"),
                {name: stan_data[name] for name in ("n", "D", "K", "n_variances")}
                | {"y": y.values, "known_sd": np.sqrt(stan_data["known_variance"]) * unit},
                smooth_dimension=program.smooth_dimension,
            ),
            posterior=posterior,
            log_lik=functools.partial(self._log_lik, y),
            values_per_draw=self.components * (1 + 2 * width),
        )

    def learning_coefficient(self, data: Dataset, true_size: int) -> theory.LearningCoefficient:
        width = data.tables("y")[0].width
        return theory.mixture(
            self.components,
            true_size,
            own=width * (2 if self.variance == "separate" else 1),
            shared=width * (self.variance == "shared"),
            concentration=self.concentration,
        )

    def n_parameters(self, data: Dataset) -> int:
        return int(2 * self.learning_coefficient(data, self.components).value)

    def maximum_log_lik(self, data: Dataset, seed: int) -> float:
        """The best local maximum at which no component has collapsed onto a point.

        With separate variances the likelihood itself is unbounded.
        """
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.mixture import GaussianMixture

        y, _, unit, standard = self._standardised(data)
        known = self.noise_sd and (protocol.per_column("noise_sd", self.noise_sd, y) / unit) ** 2
        found = []
        for start in np.random.default_rng(seed).integers(
            2**31, size=_STARTS if self.size > 1 else 1
        ):
            mixture = GaussianMixture(
                self.components,
                covariance_type="diag" if self.variance == "separate" else "tied",
                reg_covar=_VARIANCE_FLOOR,
                init_params="k-means++" if start % 2 else "kmeans",
                max_iter=30,
                random_state=start,
            )
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", ConvergenceWarning)  # _climb finishes the job
                mixture.fit(standard)
            spread = mixture.covariances_
            variance = spread if self.variance == "separate" else np.diag(spread)[np.newaxis]
            found.append(_climb(standard, mixture.weights_, mixture.means_, variance, known))
        if not np.isfinite(max(found)):
            raise InputError(
                f"With {self.components} components, every maximum-likelihood fit collapses onto "
                "tied or lone values, so BIC and sBIC do not exist. Use fewer components, "
                'variance="shared", or WBIC or the free energy.'
            )
        return max(found) - len(standard) * float(np.log(unit).sum())

    def _standardised(self, data: Dataset) -> tuple[Table, Array, Array, Array]:
        (y,) = data.tables("y")
        y.require_variation()
        distinct = data.remember("distinct rows", lambda: len(np.unique(y.values, axis=0)))
        if distinct < self.components:
            raise InputError(
                f"y has only {distinct} distinct values, too few for {self.components} components."
            )
        centre, unit = y.values.mean(axis=0), y.values.std(axis=0)
        return y, centre, unit, (y.values - centre) / unit

    def _log_lik(
        self, y: Table, posterior: Arrays, seed: int, new_data: Dataset | None
    ) -> Iterator[Array]:
        (values,) = protocol.values_of(new_data, y)
        mean = posterior["mean"]
        sd = np.asarray(self.noise_sd) if self.noise_sd else posterior["noise_sd"]
        sd = np.broadcast_to(sd[:, np.newaxis] if self.variance == "shared" else sd, mean.shape)
        log_weight = np.log(np.maximum(posterior["weight"], 1e-300))

        def log_lik_of(rows: slice) -> Array:
            def joint(k: int) -> Array:
                columns = (
                    protocol.normal_log_density(values[rows, j, None] - mean[:, k, j], sd[:, k, j])
                    for j in range(y.width)
                )
                return sum(columns, log_weight[:, k])

            return functools.reduce(np.logaddexp, map(joint, range(self.components))).T

        return protocol.in_blocks(len(values), posterior, log_lik_of)


def _spread_rows(y: Array, count: int, rng: np.random.Generator) -> Array:
    """Random rows, each the likelier the further it is from those before (k-means++)."""
    chosen = [y[rng.integers(len(y))]]
    nearest = np.full(len(y), np.inf)
    while len(chosen) < count:
        nearest = np.minimum(nearest, ((y - chosen[-1]) ** 2).sum(axis=1))
        chosen.append(y[rng.choice(len(y), p=nearest / nearest.sum())])
    return np.array(chosen)


def _climb(y: Array, weight: Array, mean: Array, variance: Array, known: Any) -> float:
    """The local maximum near a fit, or -inf if it collapses.

    EM crawls near a singularity, and scikit-learn has neither known nor shared diagonal variances.
    """
    splits = [weight.size, weight.size + mean.size]

    def loss(point: Array) -> tuple[float, Array]:
        logits, centres, log_variance = np.split(point, splits)
        log_weight = logits - logsumexp(logits)
        spread = np.exp(log_variance).reshape(variance.shape) if known is None else known
        residual = y[:, np.newaxis] - centres.reshape(mean.shape)
        joint = log_weight + protocol.normal_log_density(residual, np.sqrt(spread)).sum(axis=2)
        each = np.logaddexp.reduce(joint, axis=1)
        share = np.exp(joint - each[:, np.newaxis])[..., np.newaxis]
        by_variance = 0.5 * (share * (residual**2 / spread - 1)).sum(axis=0) * (known is None)
        gradient = [
            share.sum(axis=(0, 2)) - len(y) * np.exp(log_weight),
            (share * residual / spread).sum(axis=0),
            by_variance if len(variance) > 1 else by_variance.sum(axis=0),
        ]
        return -each.mean(), -np.concatenate(gradient, axis=None) / len(y)

    floor = np.log(_VARIANCE_FLOOR)
    start = np.concatenate([np.log(weight), mean, np.log(variance)], axis=None)
    bounds = [(None, None)] * splits[1] + [(floor, 10.0)] * variance.size
    best = minimize(loss, start, jac=True, bounds=bounds, options={"ftol": 1e-12, "gtol": 1e-7})
    if known is None:
        weights = np.exp(best.x[: splits[0]] - logsumexp(best.x[: splits[0]]))
        # A component that holds fewer than two observations is on its way to a point.
        too_few = len(variance) > 1 and len(y) * weights.min() < 1.9
        if too_few or best.x[splits[1] :].min() < floor + 1:
            return -np.inf
    return -float(best.fun) * len(y)


class NormalMixtureTruth:
    """`means` is (components) or (components, D); `sds` is one number or has that shape."""

    def __init__(self, weights: Any, means: Any, sds: Any = 1.0) -> None:
        self.weights = protocol.checked_array("weights", weights, 1)
        if (self.weights <= 0).any() or not np.isclose(self.weights.sum(), 1):
            raise InputError(f"weights must be positive and add up to 1; got {self.weights}.")
        means = protocol.checked_array("means", means, 2 if np.ndim(means) > 1 else 1)
        sds = protocol.checked_array("sds", sds, np.ndim(sds))
        if (
            len(means) != len(self.weights)
            or sds.shape not in ((), means.shape)
            or (sds <= 0).any()
        ):
            raise InputError(
                "means needs a row for each weight, and sds must be positive and match it."
            )
        self.means = means.reshape(len(means), -1)
        self.sds = np.broadcast_to(sds, means.shape).reshape(self.means.shape)

    def simulate(self, n: int, seed: protocol.Seed = None) -> protocol.Simulation:
        rng = protocol.generator_for(n, self.means.size, seed)
        label = rng.choice(len(self.weights), n, p=self.weights / self.weights.sum())
        y = rng.normal(self.means[label], self.sds[label])
        each = protocol.normal_log_density(y[:, np.newaxis] - self.means, self.sds).sum(axis=2)
        return protocol.Simulation({"y": y}, logsumexp(each + np.log(self.weights), axis=1))
