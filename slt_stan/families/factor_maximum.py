"""The maximum-likelihood factor model: by its profile in the noise, within EM over the gaps."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import OptimizeResult, minimize

from slt_stan.core import Array
from slt_stan.families import restarts
from slt_stan.families.densities.patterns import Patterns
from slt_stan.results import InputError

_STARTS = 12
_MOST_STEPS, _LEAST_GAIN = 2000, 1e-6  # of EM; the second is in nats


class Maximum(NamedTuple):
    log_lik: float
    mean: Array
    covariance: Array
    is_settled: bool = True  # whether EM converged, and several starts agreed


def rough_moments(patterns: Patterns) -> Array:
    """Of standardised columns, as if a gap were unrelated to the other values."""
    width = patterns.seen.shape[1]
    return patterns.expected(np.zeros(width), np.eye(width))[1]


def found(patterns: Patterns, factors: int, has_mean: bool, seed: int) -> Maximum:
    """For standardised columns."""
    width, rng = patterns.seen.shape[1], np.random.default_rng(seed)
    mean, covariance = np.zeros(width), np.eye(width)
    shift, moments, log_lik = patterns.expected(mean, covariance)
    if not factors:
        return Maximum(log_lik, mean, covariance)
    is_collinear = (
        np.linalg.matrix_rank(patterns.rescaled(shift * has_mean).rows, rtol=1e-10) < width
    )
    if is_collinear or patterns.answered.min() <= factors + has_mean:
        raise InputError(
            "The columns of y are collinear, or have too few values, so the likelihood may have "
            "no maximum. Drop any redundant columns; with few rows, use the free energy."
        )
    noise = 1 / np.diag(np.linalg.inv(moments))
    is_wide = True  # the search is, at first and whenever EM has converged
    for _ in range(_MOST_STEPS):
        shift *= has_mean
        mean, moments = mean + shift, moments - np.outer(shift, shift)
        if is_wide:
            noise, is_met_again = _search_noise(moments, factors, noise, patterns.counts.sum(), rng)
        else:
            noise = _fit_noise(moments, factors, noise).x
        _, fitted, vectors = _spectrum(noise, moments, factors)
        covariance = (vectors * fitted) @ vectors.T * np.sqrt(np.outer(noise, noise))
        shift, moments, higher = patterns.expected(mean, covariance)
        has_converged, log_lik = higher - log_lik < _LEAST_GAIN, higher
        if patterns.seen.all() or (has_converged and is_wide):
            return Maximum(log_lik, mean, covariance, is_met_again)
        is_wide = has_converged
    return Maximum(log_lik, mean, covariance, is_settled=False)


def _search_noise(
    moments: Array, factors: int, latest: Array, n: float, rng: np.random.Generator
) -> tuple[Array, bool]:
    """Return the noise variances that fit these moments best, and whether several starts agreed."""
    unexplained = 1 / np.diag(np.linalg.inv(moments))
    starts = [latest]

    def run_batch() -> list[OptimizeResult]:
        starts.extend(unexplained * rng.uniform(0.05, 1, (_STARTS, len(moments))))
        ends = [_fit_noise(moments, factors, start) for start in starts]
        starts.clear()
        return ends

    best, is_met_again = restarts.find_best(run_batch, lambda end: -n * end.fun / 2)
    return best.x, is_met_again


def _fit_noise(moments: Array, factors: int, start: Array) -> OptimizeResult:
    return minimize(
        _profile_loss,
        np.maximum(start, 1e-7),
        args=(moments, factors),
        jac=True,
        bounds=[(1e-7, 2 * variance) for variance in np.diag(moments)],
        options={"ftol": 1e-14, "gtol": 1e-8},
    )


def _spectrum(noise: Array, moments: Array, factors: int) -> tuple[Array, Array, Array]:
    """In units of the noise: the data's eigenvalues, those of the best fit, and their vectors."""
    values, vectors = np.linalg.eigh(moments / np.sqrt(np.outer(noise, noise)))
    fitted = np.ones_like(values)
    fitted[-factors:] = np.maximum(values[-factors:], 1)
    return values, fitted, vectors


def _profile_loss(noise: Array, moments: Array, factors: int) -> tuple[float, Array]:
    """log det Σ + tr(Σ⁻¹S) at the best loadings for these noise variances, and its gradient."""
    values, fitted, vectors = _spectrum(noise, moments, factors)
    loss = np.log(noise).sum() + (np.log(fitted) + values / fitted).sum()
    return float(loss), (vectors**2 @ ((fitted - values) / fitted**2)) / noise
