"""What a family with sizes offers, beyond being a model."""

from typing import Protocol, runtime_checkable

import numpy as np

from slt_stan.dataset import Data, Dataset
from slt_stan.posterior.base import Model
from slt_stan.theory import LearningCoefficient


@runtime_checkable
class NestedModel(Model, Protocol):
    """One size of a nested family, which gives it a theoretical λ and an sBIC."""

    @property
    def size(self) -> int:
        """The number of components, factors or units, or the rank."""

    def resized(self, size: int) -> "NestedModel":
        """Return the same family with another size."""

    def learning_coefficient(self, data: Dataset, true_size: int) -> LearningCoefficient:
        """Return λ and its multiplicity, or a bound, if the truth has the size `true_size`."""

    def n_parameters(self, data: Dataset) -> int:
        """Return the dimension of the model, which is what BIC charges for."""

    def maximum_log_lik(self, data: Dataset, seed: int) -> float:
        """Return the highest log likelihood that a search with this seed finds."""


@runtime_checkable
class Family(NestedModel, Protocol):
    """A nested family that also has WsBIC, and knows its largest useful size."""

    def replica(self, data: Dataset, seed: int, rng: np.random.Generator) -> Data:
        """Return data like these, simulated from the fit that `maximum_log_lik` finds."""

    def is_saturated(self, data: Dataset) -> bool:
        """Tell whether no larger size could fit these data better."""
