"""Coordinates in which probabilities are nearly normal, even those that lie close to zero.

Break a simplex as a stick, its smallest share first. Under a Dirichlet density the pieces
e = −log(1 − the fraction broken off) are independent and nearly gamma, so their cube roots are
nearly normal (Wilson and Hilferty 1931). Log odds are skewed, and in hundreds that adds up.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from slt_stan.core import Array

_LARGEST_LOG_ODDS = 700  # exp overflows a little above this


class Simplex(NamedTuple):
    """Where one simplex lies in a position, and the concentration of its Dirichlet prior."""

    axes: Array  # its coordinates, which are one fewer than its shares
    logits: Array  # (coordinate, share): the logits are linear in them
    concentration: float


class Sticks:
    """The change from positions x to positions y, whose simplexes are in those coordinates.

    Other coordinates stay as they are. The order of the shares is taken from the draws `x`.
    """

    def __init__(self, simplexes: Sequence[Simplex], x: Array) -> None:
        self._axes = np.concatenate([np.empty(0, int), *(each.axes for each in simplexes)])
        size = len(self._axes)
        self._to_odds = np.zeros((size, size))  # gives log odds against the largest share
        self._later = np.zeros((size, size))  # sums over the shares that are broken off later
        self._power = np.empty(size)
        first = 0
        for axes, logits, concentration in simplexes:
            block = slice(first, first + len(axes))
            first = block.stop
            ordered = logits[:, np.argsort(x[:, axes].mean(axis=0) @ logits)]
            self._to_odds[block, block] = ordered[:, :-1] - ordered[:, -1:]
            self._later[block, block] = np.tri(len(axes), k=-1)
            # So that the density still falls to zero at the edge, however sparse the prior.
            self._power[block] = min(concentration, 1) / 3
        self._from_odds = np.linalg.inv(self._to_odds)
        self._log_volume = np.linalg.slogdet(self._to_odds)[1] + np.log(self._power).sum()

    def forward(self, x: Array) -> tuple[Array, Array]:
        """Return y, and the log of the Jacobian's determinant at each point."""
        log_odds = x[:, self._axes] @ self._to_odds
        odds = np.exp(np.clip(log_odds, -_LARGEST_LOG_ODDS, _LARGEST_LOG_ODDS))
        pieces = np.log1p(odds / (1 + odds @ self._later))
        log_pieces = np.log(pieces)
        y = x.copy()
        y[:, self._axes] = np.exp(self._power * log_pieces)
        log_slopes = np.log(-np.expm1(-pieces)).sum(axis=1) + log_pieces @ (self._power - 1)
        return y, log_slopes + self._log_volume

    def backward(self, y: Array) -> Array:
        """Return x, which is NaN where y lies beyond the edge."""
        pieces = np.exp(np.log(y[:, self._axes]) / self._power)
        log_odds = np.log(np.expm1(pieces)) + pieces @ self._later
        x = y.copy()
        x[:, self._axes] = log_odds @ self._from_odds
        return x

    def score(self, y: Array, score: Array) -> Array:
        """Return the gradient of the log density of y, given the `score` of x."""
        roots = y[:, self._axes]
        pieces = roots ** (1 / self._power)
        by_odds = score[:, self._axes] @ self._from_odds.T
        by_pieces = by_odds + by_odds @ self._later.T + (by_odds - 1) / np.expm1(pieces)
        by_y = score.copy()
        by_y[:, self._axes] = (by_pieces * pieces + 1 - self._power) / (self._power * roots)
        return by_y
