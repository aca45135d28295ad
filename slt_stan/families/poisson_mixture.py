"""Mixtures of Poisson distributions."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from slt_stan import arguments, theory
from slt_stan.dataset import Dataset
from slt_stan.families import true_classes
from slt_stan.families.base import checked_shares, draw_labels
from slt_stan.families.composed import COVARIATE_SD, Composed
from slt_stan.families.items.columns import POISSON
from slt_stan.families.settings import PerColumn, checked_array
from slt_stan.families.simulation import Seed, Simulation, generator_for
from slt_stan.results import InputError


@dataclass(frozen=True)
class PoissonMixture(Composed):
    """A mixture of `components` Poisson distributions.

    The data are the counts `y`, (n) or (n, D), and optionally `exposure` (n), by which each rate is
    multiplied. Within a component the columns are independent. A missing count is integrated out.
    `weights` (n) count people, and `covariates` predict their components.

    concentration: of the symmetric Dirichlet prior on the weights.
    rate_prior: (median, sd of the log) of a log-normal prior on each component's rate.
    covariate_sd: of the normal prior on a log odds ratio, for one sd of a covariate.
    """

    components: int
    _: KW_ONLY
    concentration: float = 1.0
    rate_prior: tuple[PerColumn, PerColumn] | None = None
    covariate_sd: float = COVARIATE_SD

    usual_kind = POISSON

    def __post_init__(self) -> None:
        self._check_settings()

    def learning_coefficient(self, data: Dataset, true_size: int) -> theory.LearningCoefficient:
        if not self._is_plain(data):
            return super().learning_coefficient(data, true_size)
        return theory.poisson_mixture(
            self.components,
            true_size,
            columns=self._count_item_parameters(data)[0],
            concentration=self.concentration,
        )


class PoissonMixtureTruth:
    """A Poisson mixture to simulate from, whose components have these `weights`.

    rates: (components) or (components, D).
    exposure_spread: if given, the exposures are log-normal, with median 1 and this sd of the log.
    """

    def __init__(self, weights: Any, rates: Any, *, exposure_spread: float | None = None) -> None:
        self.weights = checked_shares("weights", weights)
        rates = checked_array("rates", rates, 2 if np.ndim(rates) > 1 else 1)
        if len(rates) != len(self.weights) or (rates < 0).any():
            raise InputError("rates needs a row for each weight, and none may be negative.")
        self.rates = rates.reshape(len(rates), -1)
        if exposure_spread:
            exposure_spread = arguments.positive("exposure_spread", exposure_spread)
        self.exposure_spread = exposure_spread

    @property
    def size(self) -> int:
        """The number of distinct components that have any weight."""
        return len(np.unique(self.rates[self.weights > 0], axis=0))

    def simulate(self, n: int, seed: Seed = None) -> Simulation:
        """Return n observations, with the true log density of each."""
        rng = generator_for(n, self.rates.size, seed)
        exposure = rng.lognormal(0, self.exposure_spread or 0, n)
        labels = draw_labels(self.weights, n, rng)
        y = rng.poisson(exposure[:, None] * self.rates[labels])
        data = {"y": y, "exposure": exposure} if self.exposure_spread else {"y": y}
        return Simulation(data, true_classes.score_counts(y, exposure, self.weights, self.rates))
