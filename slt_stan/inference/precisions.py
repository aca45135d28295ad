"""Coordinates in which variances and correlations are nearly normal, however few rows fix them.

A precision is nearly gamma, so its cube root is nearly normal (Wilson and Hilferty 1931). The
entries of a Wishart matrix's triangular root are normal (Bartlett 1933), and each is a tilt over an
sd.
"""

from typing import NamedTuple

import numpy as np

from slt_stan.core import Array


class Precisions(NamedTuple):
    """The change from positions x to positions y that have those coordinates, as for `Sticks`."""

    variances: Array  # the axes of the log variances, less any floor
    tilts: Array  # the axes of the tilts
    of_tilts: Array  # the axis of each tilt's variance
    floors: Array  # of each tilt's variance

    @classmethod
    def none(cls) -> "Precisions":
        """Return the change for a model that has no variances, which does nothing."""
        nowhere = np.empty(0, int)
        return cls(nowhere, nowhere, nowhere, np.empty(0))

    def forward(self, x: Array) -> tuple[Array, Array]:
        """Return y, and the log of the Jacobian's determinant at each point."""
        variance = np.exp(x[:, self.of_tilts]) + self.floors
        y = x.copy()
        y[:, self.variances] = 3 * np.exp(-x[:, self.variances] / 3)
        y[:, self.tilts] /= np.sqrt(variance)
        return y, -x[:, self.variances].sum(axis=1) / 3 - np.log(variance).sum(axis=1) / 2

    def backward(self, y: Array) -> Array:
        """Return x, which is NaN where y lies beyond the edge."""
        x = y.copy()
        x[:, self.variances] = -3 * np.log(y[:, self.variances] / 3)
        x[:, self.tilts] *= np.sqrt(np.exp(x[:, self.of_tilts]) + self.floors)
        return x

    def score(self, x: Array, score: Array) -> Array:
        """Return the gradient of the log density of y, given x and its `score`."""
        excess = np.exp(x[:, self.of_tilts])
        variance = excess + self.floors
        by_y = score.copy()
        through_tilts = (score[:, self.tilts] * x[:, self.tilts] + 1) * excess / (2 * variance)
        by_y[:, self.variances] += (
            through_tilts @ (self.of_tilts[:, None] == self.variances) + 1 / 3
        )
        by_y[:, self.variances] *= -np.exp(x[:, self.variances] / 3)
        by_y[:, self.tilts] *= np.sqrt(variance)
        return by_y
