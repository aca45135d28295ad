"""What a family with sizes offers, beyond being a model."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

import numpy as np

from slt_stan.dataset import Data, Dataset
from slt_stan.doubts import Doubt
from slt_stan.posterior.base import Model
from slt_stan.theory import LearningCoefficient

CLEAR_LEAD = 10  # nats of BIC, from which another model plainly fits better than a winner


@runtime_checkable
class NestedModel(Model, Protocol):
    """One size of a nested family, which gives it a theoretical λ and an sBIC."""

    @property
    def size(self) -> int: ...

    def resized(self, size: int) -> "NestedModel": ...

    def learning_coefficient(self, data: Dataset, true_size: int) -> LearningCoefficient: ...

    def n_parameters(self, data: Dataset) -> int:
        """The dimension of the model, which is what BIC charges for."""

    def maximum_log_lik(self, data: Dataset, seed: int) -> float: ...


@runtime_checkable
class Family(NestedModel, Protocol):
    """A nested family that also has WsBIC, and whose rankings are checked for misleading priors."""

    def replica(self, data: Dataset, seed: int, rng: np.random.Generator) -> Data:
        """Data like these, simulated from the fit that `maximum_log_lik` finds with `seed`."""

    def is_saturated(self, data: Dataset) -> bool:
        """Whether no larger size could fit these data better."""

    def conflict(self, data: Dataset, larger: Sequence[int], seed: int) -> list[Doubt]:
        """Given that this size won: why its prior or its form may have misled, and the remedy."""
