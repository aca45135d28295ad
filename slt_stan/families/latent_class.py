"""Latent classes behind categorical or mixed items."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from slt_stan import arguments, theory
from slt_stan.dataset import Dataset
from slt_stan.families import true_classes
from slt_stan.families.base import checked_shares, draw_labels
from slt_stan.families.composed import COVARIATE_SD, Composed
from slt_stan.families.items import joins, transforms
from slt_stan.families.items.categories import as_categories, draw_answers
from slt_stan.families.items.columns import CATEGORICAL, Kinds
from slt_stan.families.items.measurements import NoisePrior
from slt_stan.families.settings import PerColumn, checked_array
from slt_stan.families.simulation import Seed, Simulation, generator_for
from slt_stan.results import InputError

# With more, the parameters can overstate the dimension, as for three classes of four binary items.
_MOST_SATURATED_ITEMS = 3


@dataclass(frozen=True)
class LatentClass(Composed):
    """Each person belongs to one of `classes`, within which the items are independent.

    The data are `y` (n, items): whole numbers, text or pandas categories. A missing answer is taken
    to be missing at random, and is integrated out. `weights` (n) count the people in each row,
    and `covariates` predict their classes.

    concentration: of the symmetric Dirichlet prior on the classes' weights.
    answer_concentration: of that on the probabilities of an item's answers, in each class.
    kinds: columns that are not categorical, as in {"age": "normal", "visits": "poisson"}.
    covariate_sd: of the normal prior on a log odds ratio, for one sd of a covariate.
    joined: groups of items that may be related within a class, as in [("q1", "q2")].
    variance, noise_sd, mean_prior, noise_prior, transform: of the normal items, as for
        `NormalMixture`.
    rate_prior: of the Poisson items, as for `PoissonMixture`.
    """

    classes: int
    _: KW_ONLY
    # These two favour classes that are not tiny, and that answer decisively.
    concentration: float = 2.0
    answer_concentration: float = 0.7
    kinds: Kinds = None
    covariate_sd: float = COVARIATE_SD
    variance: str = "separate"
    noise_sd: PerColumn | None = None
    mean_prior: tuple[PerColumn, PerColumn] | None = None
    noise_prior: NoisePrior = None
    rate_prior: tuple[PerColumn, PerColumn] | None = None
    joined: joins.Setting = None
    transform: transforms.Setting = None

    usual_kind = CATEGORICAL
    collapse_remedy = 'Use fewer classes, variance="shared", or WBIC or the free energy.'

    def __post_init__(self) -> None:
        self._check_settings()

    def learning_coefficient(self, data: Dataset, true_size: int) -> theory.LearningCoefficient:
        if not self._is_plain(data):
            return super().learning_coefficient(data, true_size)
        return theory.latent_class(
            self._count_answers(data),
            self.classes,
            true_size,
            concentration=self.concentration,
        )

    def is_saturated(self, data: Dataset) -> bool:
        if not self._is_plain(data):
            return False
        sizes = self._count_answers(data)
        return (
            self.n_parameters(data) >= math.prod(sizes) - 1 and len(sizes) <= _MOST_SATURATED_ITEMS
        )


class LatentClassTruth:
    """A latent class model to simulate from, whose classes have these `weights`.

    probabilities: (classes, items), of answering 1 and not 0. For items with more answers, a list
        that holds a (classes, answers) table for each item.
    missing: the chance that an answer is missing. Everyone answers the first item.
    """

    def __init__(self, weights: Any, probabilities: Any, *, missing: float = 0.0) -> None:
        self.weights = checked_shares("weights", weights)
        if not isinstance(probabilities, list | tuple | np.ndarray) or not len(probabilities):
            raise InputError("probabilities must be a table, or a list of one for each item.")
        if np.ndim(probabilities[0]) < 2:
            yes = checked_array("probabilities", probabilities, 2)
            probabilities = np.stack([1 - yes.T, yes.T], axis=2)
        self.tables = [checked_shares("probabilities", table, 2) for table in probabilities]
        if any(len(table) != len(self.weights) for table in self.tables):
            raise InputError("probabilities needs a row for each weight.")
        if not 0 <= arguments.finite("missing", missing) < 1:
            raise InputError(f"missing must be at least 0 and below 1; got {missing}.")
        self.missing = float(missing)

    @property
    def size(self) -> int:
        """The number of distinct classes that have any weight."""
        return len(np.unique(np.hstack(self.tables)[self.weights > 0], axis=0))

    def simulate(self, n: int, seed: Seed = None) -> Simulation:
        """Return n observations, with the true log density of each."""
        rng = generator_for(n, len(self.tables) + len(self.weights), seed)
        codes = draw_answers(draw_labels(self.weights, n, rng), self.tables, rng)
        codes[:, 1:][rng.uniform(size=codes[:, 1:].shape) < self.missing] = -1
        y = as_categories(codes, [table.shape[1] for table in self.tables])
        return Simulation({"y": y}, true_classes.score_answers(codes, self.weights, self.tables))
