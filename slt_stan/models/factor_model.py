"""Factor analysis, with the factors integrated out."""

import functools
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import scipy.linalg
from scipy.optimize import minimize

from slt_stan import arguments, theory
from slt_stan.core import Array
from slt_stan.core.moments import scatter_root
from slt_stan.dataset import Data, Dataset, Table
from slt_stan.engines.source import packaged
from slt_stan.models import data_keys, protocol, redundancy, slips, twinned
from slt_stan.models.batch.factor import Factors
from slt_stan.models.protocol import OBSERVATION, Arrays, PerColumn, Problem, Program, Variable
from slt_stan.results import InputError

MAX_VARIABLES = 200
_STARTS = 12
_MOST_FOR_POPULATIONS = 120  # parameters


@dataclass(frozen=True)
class FactorModel(twinned.Sized):
    """y ~ N(mean, L Lᵀ + diag(noise_sd²)), where the loadings L have `factors` columns.

    The data are `y` (n, p).

    mean: whether to fit a mean; without one, it is zero.
    mean_prior: (mean, sd) of a normal prior on each variable's mean.
    sd_prior: (median, sd of the log) of a log-normal prior on each variable's total sd.
    loading_sd: of a normal prior on each loading, as a multiple of its variable's noise sd.
    """

    factors: int
    _: KW_ONLY
    mean: bool = True
    mean_prior: tuple[PerColumn, PerColumn] | None = None
    sd_prior: tuple[PerColumn, float] | None = None
    loading_sd: float = 2.0

    def __post_init__(self) -> None:
        protocol.store(
            self,
            factors=arguments.whole("factors", self.factors, 0, MAX_VARIABLES),
            mean=arguments.flag("mean", self.mean),
            mean_prior=protocol.checked_prior("mean_prior", self.mean_prior, "mean, sd"),
            sd_prior=protocol.checked_prior("sd_prior", self.sd_prior, "median, spread"),
            loading_sd=arguments.positive("loading_sd", self.loading_sd),
        )
        if self.sd_prior:
            arguments.positive("The spread of sd_prior", self.sd_prior[1])
        if self.mean_prior and not self.mean:
            raise InputError("mean_prior needs mean=True.")

    @data_keys.reads("y")
    def bind(self, data: Dataset) -> Problem:
        y, centre, unit, root = self._standardised(data)
        n, width = y.values.shape
        redundancy.require_no_matrix(data)
        if not data.is_stored and (relation := redundancy.relation(data)):
            raise InputError(f"{relation}, and would get a factor of its own. Leave it out.")
        level, spread = self.mean_prior or (centre, unit)
        median, log_spread = self.sd_prior or (unit, 1.0)
        order, ratios = _triangular_start(root.T @ root / n, self.factors)
        stan_data = {
            "n": n,
            "P": width,
            "K": self.factors,
            "y_mean": np.zeros(width),  # the scatter is taken about the model's own centre
            "scatter_root": root.T[order],
            "has_mean": int(self.mean),
            "mean_centre": ((protocol.per_column("mean_prior", level, y) - centre) / unit)[order],
            "mean_spread": (protocol.per_column("mean_prior", spread, y) / unit)[order],
            "sd_median": (protocol.per_column("sd_prior", median, y) / unit)[order],
            "sd_spread": log_spread,
            "loading_sd": self.loading_sd,
        }

        jacobian = -n * float(np.log(unit).sum())
        twin = Factors(stan_data, ratios, jacobian)

        def posterior(output: Arrays) -> dict[str, Variable]:
            back, shape = np.argsort(order), output["total_sd"].shape
            ratios = np.zeros((*shape, 0))
            if self.factors:
                parts = (np.concatenate(output[name]) for name in ("pivot", "below"))
                ratios = twin.ratios(*parts).reshape(*shape, -1)[:, :, back]
            noise = output["total_sd"][..., back] * unit / np.sqrt(1 + (ratios**2).sum(axis=3))
            variables = {"noise_sd": Variable(("column",), noise)}
            if self.mean:
                variables["mean"] = Variable(
                    ("column",), centre + output["location"][..., back] * unit
                )
            if self.factors:
                variables["loadings"] = Variable(("column", "factor"), ratios * noise[..., None])
            return variables

        def parameters(fitted: Arrays) -> dict[str, Array]:
            noise = fitted["noise_sd"]
            ratios = fitted.get("loadings", np.empty((*noise.shape, 0))) / noise[..., None]
            total_sd = noise / unit * np.sqrt(1 + (ratios**2).sum(axis=2))
            return {
                "location": ((fitted["mean"] - centre) / unit)[:, order]
                if self.mean
                else noise[:, :0],
                "total_sd": total_sd[:, order],
                **twin.of_ratios(ratios[:, order]),
            }

        return Problem(
            n=n,
            observed={"y": Variable((OBSERVATION, "column"), y.values)},
            covariates={},
            coords={"column": y.columns},
            program=twinned.program("factor_model.stan", stan_data, twin, jacobian),
            twin=twin if twin.layout.dimension <= _MOST_FOR_POPULATIONS else None,
            prefers_populations=self.factors > 1,  # NUTS diverges where spare factors' ridges meet
            posterior=posterior,
            parameters=parameters,
            likelihood_program=lambda: Program(
                packaged("factor_model_likelihood.stan"),
                {name: stan_data[name] for name in ("n", "P", "K", "has_mean")}
                | {"centre": centre, "scatter_root": (root * unit).T},
                smooth_dimension=width * (2 + self.factors),
            ),
            log_lik=functools.partial(_log_lik, y),
            values_per_draw=width * (2 * self.factors + 4),
            **slips.of_measurements(data, has_factors=True),
        )

    def learning_coefficient(self, data: Dataset, true_size: int) -> theory.LearningCoefficient:
        width = data.tables("y")[0].width
        return theory.factor_analysis(width, self.factors, true_size, mean=self.mean)

    def n_parameters(self, data: Dataset) -> int:
        return int(2 * self.learning_coefficient(data, self.factors).value)

    def maximum_log_lik(self, data: Dataset, seed: int) -> float:
        y, _, unit, _ = self._standardised(data)
        loss, _ = self._maximum(data, seed)
        constant = 0.5 * y.width * np.log(2 * np.pi) + np.log(unit).sum()
        return float(-len(y.values) * (0.5 * loss + constant))

    def replica(self, data: Dataset, seed: int, rng: np.random.Generator) -> Data:
        y, centre, unit, root = self._standardised(data)
        sd = np.sqrt(self._maximum(data, seed)[1])
        values, vectors = np.linalg.eigh(root.T @ root / len(y.values) / np.outer(sd, sd))
        values[: y.width - self.factors] = 1
        white = rng.standard_normal(y.values.shape) * np.sqrt(np.maximum(values, 1))
        return {"y": centre + white @ vectors.T * sd * unit}

    def is_saturated(self, data: Dataset) -> bool:
        """At Ledermann's bound, it has as many parameters as a whole covariance matrix."""
        width = data.tables("y")[0].width
        return (width - self.factors) ** 2 <= width + self.factors

    def _maximum(self, data: Dataset, seed: int) -> tuple[float, Array]:
        """The least `_profile_loss`, and the standardised noise variances that give it."""
        y, _, _, root = self._standardised(data)
        if not self.factors:
            return y.width, np.ones(y.width)
        if np.linalg.matrix_rank(root, rtol=1e-10) < y.width:
            raise InputError(
                "The columns of y are collinear, or outnumber its rows, so the likelihood may have "
                "no maximum. Drop any redundant columns; with few rows, use the free energy."
            )

        def search() -> tuple[float, Array]:
            correlation = root.T @ root / len(y.values)
            unexplained = 1 / np.diag(np.linalg.inv(correlation))
            starts = unexplained * np.random.default_rng(seed).uniform(0.05, 1, (_STARTS, y.width))
            found = (
                minimize(
                    _profile_loss,
                    np.maximum(start, 1e-6),
                    args=(correlation, self.factors),
                    jac=True,
                    bounds=[(1e-7, 2)] * y.width,
                    options={"ftol": 1e-14, "gtol": 1e-8},
                )
                for start in (unexplained, *starts)
            )
            best = min(found, key=lambda fit: fit.fun)
            return float(best.fun), best.x

        return data.remember((self, seed), search)

    def _standardised(self, data: Dataset) -> tuple[Table, Array, Array, Array]:
        (y,) = data.tables("y")
        if y.width > MAX_VARIABLES:
            raise InputError(f"y has {y.width} columns; FactorModel takes at most {MAX_VARIABLES}.")
        if self.factors >= y.width:
            raise InputError(
                f"{self.factors} factors are too many for the {y.width} column(s) of y: "
                f"{y.width - 1} already fit any covariance."
            )

        def summarize() -> tuple[Table, Array, Array, Array]:
            y.require_variation()
            centre = y.values.mean(axis=0) * self.mean
            root = scatter_root([y.values], centre)
            unit = np.linalg.norm(root, axis=0) / np.sqrt(len(y.values))
            return y, centre, unit, root / unit

        return data.remember((FactorModel, self.mean), summarize)


def _triangular_start(correlation: Array, factors: int) -> tuple[Array, Array]:
    """An order of the variables that puts strong pivots first, and rough loadings in that order.

    The prior is the same in any order. A pivot near zero would split the posterior into modes.
    """
    if not factors:
        return np.arange(len(correlation)), np.zeros((len(correlation), 0))
    noise = np.clip(1 / np.diag(np.linalg.inv(correlation + 1e-3 * np.eye(len(correlation)))), 0, 1)
    values, vectors = np.linalg.eigh(correlation / np.sqrt(np.outer(noise, noise)))
    ratios = vectors[:, -factors:] * np.sqrt(np.maximum(values[-factors:] - 1, 0.01))
    _, upper, order = scipy.linalg.qr(ratios.T, pivoting=True)
    return order, upper.T * np.where(np.diag(upper) < 0, -1, 1)


def _profile_loss(noise: Array, correlation: Array, factors: int) -> tuple[float, Array]:
    """log det Σ + tr(Σ⁻¹S) at the best loadings for these noise variances, and its gradient."""
    values, vectors = np.linalg.eigh(correlation / np.sqrt(np.outer(noise, noise)))
    fitted = np.ones_like(values)
    fitted[-factors:] = np.maximum(values[-factors:], 1)
    loss = np.log(noise).sum() + (np.log(fitted) + values / fitted).sum()
    return float(loss), (vectors**2 @ ((fitted - values) / fitted**2)) / noise


def _log_lik(y: Table, posterior: Arrays, seed: int, new_data: Dataset | None) -> Iterator[Array]:
    (values,) = protocol.values_of(new_data, y)
    sd = posterior["noise_sd"]
    mean = posterior.get("mean", np.zeros_like(sd))
    ratios = posterior.get("loadings", np.zeros((*sd.shape, 0))) / sd[..., np.newaxis]
    # Woodbury's identity keeps the cost at p × factors for each draw, not p².
    root = np.linalg.cholesky(np.eye(ratios.shape[2]) + ratios.mT @ ratios)
    explained = np.linalg.solve(root, ratios.mT) / sd[:, np.newaxis]
    constant = -np.log(np.diagonal(root, axis1=1, axis2=2)).sum(axis=1)

    def log_lik_of(rows: slice) -> Array:
        result = np.tile(constant, (len(values[rows]), 1))
        for j in range(y.width):
            result += protocol.normal_log_density(values[rows, j, None] - mean[:, j], sd[:, j])
        for direction in explained.transpose(1, 2, 0):
            result += 0.5 * (values[rows] @ direction - (mean.T * direction).sum(axis=0)) ** 2
        return result.T

    return protocol.in_blocks(len(values), posterior, log_lik_of)


class FactorModelTruth:
    """y ~ N(0, L Lᵀ + noise_sd² I), with `loadings` L of shape (variables, factors)."""

    def __init__(self, loadings: Any, *, noise_sd: float = 1.0) -> None:
        self.loadings = protocol.checked_array("loadings", loadings, 2)
        self.noise_sd = arguments.positive("noise_sd", noise_sd)

    @property
    def size(self) -> int:
        return int(np.linalg.matrix_rank(self.loadings)) if self.loadings.size else 0

    def simulate(self, n: int, seed: protocol.Seed = None) -> protocol.Simulation:
        width = len(self.loadings)
        white = protocol.generator_for(n, width, seed).normal(size=(n, width))
        root = np.linalg.cholesky(
            self.loadings @ self.loadings.T + self.noise_sd**2 * np.eye(width)
        )
        density = protocol.normal_log_density(white, 1).sum(axis=1) - np.log(np.diag(root)).sum()
        return protocol.Simulation({"y": white @ root.T}, density)
