"""Whether two log densities agree: in their support, their values and their gradients."""

from typing import Literal, NamedTuple

import numpy as np

from slt_stan.core import Array
from slt_stan.engines.protocol import Density
from slt_stan.engines.source import Source
from slt_stan.language.syntax import SOLVERS

# The tolerance for rounding is a floor, plus a share of the largest value or slope. Draws are read
# back with 15 digits, and a steep density amplifies that.
LEAST_TOLERANCE, VALUE_SHARE, _GRADIENT_SHARE = 1e-5, 1e-8, 1e-6
# A solver takes other steps when it also finds gradients, and agrees only to its own tolerance.
_SOLVER_FACTOR = 1e4

# The first respect in which two log densities disagree. It is empty if they agree.
Difference = Literal["support", "value", "gradient", ""]


class Comparison(NamedTuple):
    """How far two log densities may differ, and where. Each field is by probe, or one for all."""

    value_tolerance: Array | float
    gradient_tolerance: Array | float = 0.0
    is_compared: Array | bool = True

    @classmethod
    def of(cls, *densities: Density, source: Source | None = None) -> "Comparison":
        """Return a comparison that allows for rounding in terms as large as these densities.

        Pass their program as `source` if a solver in it may take other steps on the two sides.
        """
        factor = _SOLVER_FACTOR if source and SOLVERS.search(source.text) else 1
        values, gradients = (
            np.nan_to_num(np.abs(part), nan=0, posinf=0) for part in zip(*densities, strict=True)
        )
        return cls(
            LEAST_TOLERANCE + factor * VALUE_SHARE * values.max(axis=0),
            LEAST_TOLERANCE + factor * _GRADIENT_SHARE * gradients.max(axis=(0, 2), initial=0),
        )

    def allow(self, error: Array | float) -> "Comparison":
        """Return the same comparison, in which the values may differ by so much more."""
        return self._replace(value_tolerance=self.value_tolerance + error)

    def only(self, is_compared: Array) -> "Comparison":
        """Return the same comparison at these probes alone."""
        return self._replace(is_compared=is_compared)

    @np.errstate(invalid="ignore")
    def differ(
        self, left: Density | Array, right: Density | Array, *, up_to_constant: bool = False
    ) -> Difference:
        """Return how the two log densities disagree, or "" if they agree.

        Their gradients are compared if both have them. `up_to_constant` allows for the terms
        that `~` drops.
        """
        first, second = (x.value if isinstance(x, Density) else x for x in (left, right))
        is_finite = np.isfinite(first)
        if ((is_finite != np.isfinite(second)) & self.is_compared).any():
            return "support"
        kept = is_finite & self.is_compared
        gaps = first[kept] - second[kept]
        tolerance = np.broadcast_to(self.value_tolerance, kept.shape)[kept]
        if up_to_constant and len(gaps):
            gaps = gaps - gaps[tolerance.argmin()]  # the constant, where it is least rounded
        if not (np.abs(gaps) <= tolerance).all():
            return "value"
        if isinstance(left, Density) and isinstance(right, Density):
            # A gradient may be undefined at a kink.
            is_defined = np.isfinite(left.gradient) & np.isfinite(right.gradient)
            worst = np.abs(left.gradient - right.gradient).max(axis=1, where=is_defined, initial=0)
            if ((worst > self.gradient_tolerance) & self.is_compared).any():
                return "gradient"
        return ""
