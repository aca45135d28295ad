"""The likelihood of factor analysis, y ~ N(mean, L Lᵀ + diag(noise_sd²)).

Throughout, `ratios` are the loadings L over their variables' noise sds, as (point, column, factor).
In units of the noise the covariance is then I + AAᵀ, which Woodbury's identity inverts at a cost of
columns × factors for each point, not columns².
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from slt_stan.core import Array
from slt_stan.families.densities.base import blocks
from slt_stan.families.densities.patterns import Patterns

_KEPT_PATTERNS = 16  # whose matrices serve again, from one block of rows to the next
_BLOCK_VALUES = 100_000  # the most (point, row, column) values in a block of points


def compute_covariance(ratios: Array, noise_sd: Array) -> Array:
    """Return the covariance of y at one point, given `ratios` as (column, factor)."""
    loadings = ratios * noise_sd[:, None]
    return np.asarray(loadings @ loadings.T + np.diag(noise_sd**2))


def compute_sd_ratio(ratios: Array) -> Array:
    """Return each variable's total sd over its noise sd, as (..., column)."""
    return np.asarray(np.sqrt(1 + (ratios**2).sum(axis=-1)))


def make_log_lik(mean: Array, ratios: Array, noise_sd: Array) -> Callable[[Array, Array], Array]:
    """Return the log likelihood of each row, as a function. This is the model's own statement.

    `mean` and `noise_sd` are (point, column). The function takes rows that all have values in the
    same columns, as (row, column), and a flag for each of those columns. It returns (row, point).
    """
    centre = mean.mean(axis=0)  # about which the squares are expanded

    @functools.lru_cache(maxsize=_KEPT_PATTERNS)
    def factorise(key: bytes) -> tuple[Array, Array]:
        """Return a pattern's log normaliser, and the directions that its factors explain.

        Those are (factor, column, point), scaled so that a squared projection is in nats.
        """
        is_seen = np.frombuffer(key, bool)
        a, sd = ratios[:, is_seen], noise_sd[:, is_seen]
        root = np.linalg.cholesky(np.eye(a.shape[2]) + a.mT @ a)
        explained = np.linalg.inv(root) @ (a / sd[..., None]).mT
        log_normaliser = np.log(np.diagonal(root, axis1=1, axis2=2)).sum(axis=1)
        log_normaliser += np.log(math.sqrt(2 * math.pi) * sd).sum(axis=1)
        return log_normaliser, math.sqrt(0.5) * explained.transpose(1, 2, 0)

    def log_lik(rows: Array, is_seen: Array) -> Array:
        log_normaliser, explained = factorise(is_seen.tobytes())
        y = (rows if is_seen.all() else rows[:, is_seen]) - centre[is_seen]
        level = (mean - centre)[:, is_seen]
        precision = noise_sd[:, is_seen] ** -2
        total = y @ (level * precision).T
        total -= y**2 @ (0.5 * precision.T)
        total -= log_normaliser + 0.5 * (level**2 * precision).sum(axis=1)
        for direction in explained:
            along = y @ direction
            along -= (level.T * direction).sum(axis=0)
            total += np.square(along, out=along)
        return np.asarray(total)

    return log_lik


class Total(NamedTuple):
    """The log likelihood of all the rows, as (point,), and its gradient."""

    log_lik: Array
    by_mean: Array
    by_ratios: Array
    by_log_noise: Array  # with the ratios held fixed


class TotalLikelihood:
    """The sum of `make_log_lik` over the rows, from their sufficient statistics.

    This second form is needed for speed: the samplers and EM call it at every step, and its cost
    does not grow with n.
    """

    def __init__(self, patterns: Patterns) -> None:
        self._patterns = patterns
        self._pattern_of_row = patterns.of_row
        self._seen = patterns.seen[self._pattern_of_row]
        self._lift = patterns.lift[:, None] * self._seen
        self._answered = patterns.answered

    def evaluate(self, mean: Array, ratios: Array, log_noise: Array) -> Total:
        """Return the total and its gradient. `mean` and the log noise sd are (point, column)."""
        inverse_noise = np.exp(-log_noise)
        parts = [
            self._evaluate_block(mean[some], ratios[some], inverse_noise[some])
            for some in blocks(len(ratios), self._seen.size, _BLOCK_VALUES)
        ]
        log_lik, by_mean, by_ratios, by_log_noise = map(np.concatenate, zip(*parts, strict=True))
        log_lik -= (log_noise + 0.5 * math.log(2 * math.pi)) @ self._answered
        return Total(log_lik, by_mean, by_ratios, by_log_noise - self._answered)

    def _evaluate_block(self, mean: Array, a: Array, inverse_noise: Array) -> Total:
        """Return the total but for the noise's normaliser, by regressing each row on the ratios."""
        patterns = self._patterns
        rows = patterns.rows - self._lift * mean[:, None]
        rows *= inverse_noise[:, None]
        regress = self._regress_one_pattern if len(patterns.counts) == 1 else self._regress_patterns
        scores, log_det, pull = regress(rows, a)
        residuals = rows - scores @ a.mT
        residuals *= self._seen
        flat_residuals, flat_scores = residuals.reshape(len(a), -1), scores.reshape(len(a), -1)
        squares = np.vecdot(flat_residuals, flat_residuals) + np.vecdot(flat_scores, flat_scores)
        return Total(
            log_lik=-0.5 * (squares + log_det),
            by_mean=patterns.lift @ residuals * inverse_noise,
            by_ratios=residuals.mT @ scores - pull,
            by_log_noise=np.einsum("cip,cip->cp", residuals, rows),
        )

    def _regress_one_pattern(self, rows: Array, a: Array) -> tuple[Array, Array, Array]:
        """Return the rows' factor scores, everyone's log det(I + AᵀA), and half its gradient.

        They are (point, row, factor), (point,) and (point, column, factor).
        """
        people = self._patterns.counts
        inner = np.eye(a.shape[2]) + a.mT @ a
        slopes = a @ np.linalg.inv(inner)
        return rows @ slopes, np.linalg.slogdet(inner)[1] * people, slopes * people

    def _regress_patterns(self, rows: Array, a: Array) -> tuple[Array, Array, Array]:
        """Return what `_regress_one_pattern` does, where each pattern has its own rows of A."""
        count, width, factors = a.shape
        seen, people = self._patterns.seen, self._patterns.counts
        # With the points and patterns last, each step works on all the small matrices at once.
        by_factor = np.ascontiguousarray(a.transpose(2, 0, 1))
        inner = (by_factor[:, None] * by_factor).reshape(-1, width) @ seen.T
        spread = inner.reshape(factors, factors, count, len(people))
        spread[range(factors), range(factors)] += 1
        log_det = _invert(spread) @ people
        summed = spread.reshape(-1, len(people)) @ (seen * people[:, None])
        pull = np.einsum("klcp,lcp->cpk", summed.reshape(factors, *by_factor.shape), by_factor)
        by_pattern = np.ascontiguousarray(spread.transpose(2, 3, 0, 1))
        by_row = by_pattern.take(self._pattern_of_row, axis=1)
        return np.einsum("cikl,cil->cik", by_row, rows @ a), log_det, pull


def _invert(matrices: Array) -> Array:
    """Invert positive definite matrices in place, and return their log determinants.

    They lie along the first two axes. The method is Gauss and Jordan's.
    """
    log_det = np.zeros(matrices.shape[2:])
    for k in range(len(matrices)):
        column = matrices[:, k].copy()
        log_det += np.log(column[k])
        matrices[:, k], matrices[k, k] = 0, 1
        matrices[k] /= column[k]
        column[k] = 0
        matrices -= column[:, None] * matrices[k]
    return log_det
