"""Mixtures of Poisson distributions."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from scipy import special, stats

from slt_stan import arguments, theory
from slt_stan.core import Array
from slt_stan.dataset import Data, Dataset, Table, place
from slt_stan.models import data_keys, protocol, slips, twinned
from slt_stan.models.batch import latent
from slt_stan.models.batch.emissions import Poisson
from slt_stan.models.protocol import OBSERVATION, Arrays, PerColumn, Problem, Variable
from slt_stan.results import InputError

MAX_COUNT = 1e9  # beyond it, a log density loses its digits


@dataclass(frozen=True)
class PoissonMixture(twinned.Twinned):
    """A mixture of `components` Poisson distributions.

    The data are the counts `y`, (n) or (n, D), and optionally `exposure` (n), by which each rate is
    multiplied. Within a component the columns are independent.

    concentration: of the symmetric Dirichlet prior on the weights.
    rate_prior: (median, sd of the log) of a log-normal prior on each component's rate.
    """

    components: int
    _: KW_ONLY
    concentration: float = 1.0
    rate_prior: tuple[PerColumn, PerColumn] | None = None

    def __post_init__(self) -> None:
        protocol.store(
            self,
            components=arguments.whole("components", self.components, 1, twinned.MAX_COMPONENTS),
            concentration=arguments.positive("concentration", self.concentration),
            rate_prior=protocol.checked_prior("rate_prior", self.rate_prior, "median, spread"),
        )

    @data_keys.reads("y", "exposure")
    def bind(self, data: Dataset) -> Problem:
        y, exposure = _counts(data)
        twinned.require_size(self.n_parameters(data), "Use fewer columns or components.")
        rows = data.remember(PoissonMixture, lambda: _rows(y.values, exposure))
        centre, spread = _default_prior(y, exposure)
        if self.rate_prior:
            centre = np.log(protocol.per_column("rate_prior", self.rate_prior[0], y))
            spread = protocol.per_column("rate_prior", self.rate_prior[1], y)
        emission = Poisson(self.components, centre, spread)
        twin = latent.Mixture(self.components, emission, rows, self.concentration)
        stan_data = {
            "R": len(rows.counts),
            "D": y.width,
            "K": self.components,
            "y": rows.features[:, 2:],
            "exposure": rows.features[:, 1],
            "repeats": rows.counts,
            "concentration": self.concentration,
            "rate_centre": centre,
            "rate_spread": spread,
        }

        def new_rows(new_data: Dataset) -> latent.Rows:
            if "exposure" in data and "exposure" not in new_data:
                raise InputError("The model was fitted with an exposure, so the new data need one.")
            counts, new_exposure = _counts(new_data)
            return _rows(counts.ordered_like(y), new_exposure)

        def parameters(fitted: Arrays) -> dict[str, Array]:
            return {name: fitted[name] for name in ("weight", "rate")}

        return Problem(
            n=len(exposure),
            observed={"y": Variable((OBSERVATION, "column"), y.values)},
            covariates={"exposure": Variable((OBSERVATION,), exposure)}
            if "exposure" in data
            else {},
            coords={"column": y.columns},
            program=twinned.program("poisson_mixture.stan", stan_data, twin),
            twin=twin,
            prefers_populations=True,
            parameters=parameters,
            posterior=lambda output: {
                "weight": Variable(("component",), output["weight"]),
                "rate": Variable(("component", "column"), output["rate"]),
            },
            log_lik=twinned.pointwise(twin, parameters, new_rows),
            values_per_draw=self.components * (1 + y.width),
            is_discrete=True,
            **slips.of_measurements(data),
        )

    def learning_coefficient(self, data: Dataset, true_size: int) -> theory.LearningCoefficient:
        return theory.poisson_mixture(
            self.components,
            true_size,
            columns=data.tables("y")[0].width,
            concentration=self.concentration,
        )

    def n_parameters(self, data: Dataset) -> int:
        return self.components * (1 + data.tables("y")[0].width) - 1

    def _simulated(self, fitted: Arrays, data: Dataset, rng: np.random.Generator) -> Data:
        _, exposure = _counts(data)
        labels = twinned.drawn_labels(fitted["weight"], len(exposure), rng)
        return {"y": rng.poisson(fitted["rate"][labels] * exposure[:, None]), "exposure": exposure}


def _counts(data: Dataset) -> tuple[Table, Array]:
    y, *given = data.tables("y", *["exposure"] * ("exposure" in data))
    is_count = (y.values == np.round(y.values)) & (y.values >= 0) & (y.values <= MAX_COUNT)
    if not is_count.all():
        index = tuple(np.argwhere(~is_count)[0].tolist())
        raise InputError(
            f"{place('y', data['y'], index[: np.ndim(data['y'])])} is {y.values[index]:g}, and a "
            f"count must be a whole number from 0 to {MAX_COUNT:.0e}. For rates, give the counts "
            "as y and what they were divided by as exposure."
        )
    if not given:
        return y, np.ones(len(y.values))
    if given[0].width > 1:
        raise InputError("exposure must have one value for each observation.")
    if (exposure := given[0].values[:, 0]).min() <= 0:
        where = place(
            "exposure", data["exposure"], (int(exposure.argmin()), 0)[: np.ndim(data["exposure"])]
        )
        raise InputError(
            f"{where} is {exposure.min():g}, and an exposure must be positive. Give it as it is, "
            "not as its log, and remove observations that have none."
        )
    return y, exposure


def _rows(y: Array, exposure: Array) -> latent.Rows:
    values, counts, of_observation = latent.distinct(np.column_stack([exposure, y]))
    exposure, y = values[:, :1], values[:, 1:]
    constants = (y * np.log(exposure) - special.gammaln(y + 1)).sum(axis=1)
    features = np.column_stack([np.ones(len(y)), values])
    return latent.Rows(features, np.sqrt(y / exposure), counts, constants, of_observation)


def _default_prior(y: Table, exposure: Array) -> tuple[Array, Array]:
    """On the log scale, so that rates of 0.5 and of 5,000 can stand side by side."""
    logs = np.log((y.values + 0.5) / exposure[:, None])
    # Where most counts are zero, the half that was added to them says nothing of the rate.
    overall = np.log((y.values.sum(axis=0) + 0.5) / exposure.sum())
    return np.minimum(logs.mean(axis=0), overall), np.maximum(2 * logs.std(axis=0), 1.0)


class PoissonMixtureTruth:
    """`rates` is (components) or (components, D).

    exposure_spread: if given, the exposures are log-normal, with median 1 and this sd of the log.
    """

    def __init__(self, weights: Any, rates: Any, *, exposure_spread: float | None = None) -> None:
        self.weights = twinned.checked_shares("weights", weights)
        rates = protocol.checked_array("rates", rates, 2 if np.ndim(rates) > 1 else 1)
        if len(rates) != len(self.weights) or (rates < 0).any():
            raise InputError("rates needs a row for each weight, and none may be negative.")
        self.rates = rates.reshape(len(rates), -1)
        self.exposure_spread = exposure_spread and arguments.positive(
            "exposure_spread", exposure_spread
        )

    @property
    def size(self) -> int:
        return len(np.unique(self.rates[self.weights > 0], axis=0))

    def simulate(self, n: int, seed: protocol.Seed = None) -> protocol.Simulation:
        rng = protocol.generator_for(n, self.rates.size, seed)
        exposure = rng.lognormal(0, self.exposure_spread or 0, n)
        means = exposure[:, None, None] * self.rates
        y = rng.poisson(means[np.arange(n), twinned.drawn_labels(self.weights, n, rng)])
        each = stats.poisson.logpmf(y[:, None], means).sum(axis=2)
        data = {"y": y, "exposure": exposure} if self.exposure_spread else {"y": y}
        return protocol.Simulation(data, special.logsumexp(each, axis=1, b=self.weights))
