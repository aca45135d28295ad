"""The maximum-likelihood factor model: its profile in the noise, within EM for missing values."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import OptimizeResult, minimize

from slt_stan.core import Array
from slt_stan.families import restarts
from slt_stan.families.densities.factor_likelihood import TotalLikelihood, compute_covariance
from slt_stan.families.densities.patterns import Patterns
from slt_stan.results import InputError

_STARTS = 12  # in a batch
_MOST_STEPS = 2000  # of EM
_LEAST_GAIN = 1e-6  # nats. EM has converged once a step gains less
_LEAST_NOISE = 1e-7  # variance, which keeps the profile finite where a factor fits a column exactly
_COLLINEAR = 1e-10  # of the largest singular value; a smaller one is taken for rounding


class Maximum(NamedTuple):
    """The best fit to standardised columns."""

    log_lik: float
    mean: Array
    covariance: Array
    noise: Array  # the variances, with any blur
    is_settled: bool = True  # whether EM converged, and several starts agreed


def estimate_moments(patterns: Patterns) -> Array:
    """Return standardised columns' second moments, as if missing values were unrelated noise."""
    width = patterns.seen.shape[1]
    return patterns.expect(np.zeros(width), np.eye(width))[1]


def maximise(patterns: Patterns, factors: int, has_mean: bool, blur: Array, seed: int) -> Maximum:
    """Return the maximum-likelihood fit to standardised columns, whose noise is at least `blur`."""
    width, n = patterns.seen.shape[1], patterns.counts.sum()
    rng = np.random.default_rng(seed)
    total = TotalLikelihood(patterns)

    def evaluate(mean: Array, ratios: Array, noise: Array) -> Maximum:
        """Return the fit that has these ratios of loadings to noise sds, and noise variances."""
        (log_lik,) = total.evaluate(mean[None], ratios[None], 0.5 * np.log(noise)[None]).log_lik
        return Maximum(float(log_lik), mean, compute_covariance(ratios, np.sqrt(noise)), noise)

    fit = evaluate(np.zeros(width), np.zeros((width, 0)), 1 + blur)
    if not factors:
        return fit
    shift, moments = patterns.expect(fit.mean, fit.covariance)
    _require_maximum(patterns.rescale(shift * has_mean), factors + has_mean)
    noise = 1 / np.diag(np.linalg.inv(moments))
    is_wide = True  # the search is, at first and whenever EM has converged
    for _ in range(_MOST_STEPS):
        shift *= has_mean
        moments = moments - np.outer(shift, shift)
        if is_wide:
            noise, is_met_again = _search_noise(moments, factors, noise, blur, n, rng)
        else:
            noise = _fit_noise(moments, factors, noise, blur).x
        previous = fit
        fit = evaluate(previous.mean + shift, _fit_ratios(noise, moments, factors), noise)
        has_converged = fit.log_lik - previous.log_lik < _LEAST_GAIN
        if patterns.seen.all() or (has_converged and is_wide):
            return fit._replace(is_settled=is_met_again)
        is_wide = has_converged
        shift, moments = patterns.expect(fit.mean, fit.covariance)
    return fit._replace(is_settled=False)


def _require_maximum(centred: Patterns, coefficients: int) -> None:
    """Raise if a column could be fitted exactly: by the others, or by so many coefficients."""
    is_collinear = np.linalg.matrix_rank(centred.rows, rtol=_COLLINEAR) < centred.rows.shape[1]
    if is_collinear or centred.answered.min() <= coefficients:
        raise InputError(
            "The columns of y are collinear, or have too few values, so the likelihood may have "
            "no maximum. Drop any redundant columns; with few rows, use the free energy."
        )


def _search_noise(
    moments: Array, factors: int, latest: Array, blur: Array, n: float, rng: np.random.Generator
) -> tuple[Array, bool]:
    """Return the noise variances that fit these moments best, and whether several starts agreed."""
    unexplained = 1 / np.diag(np.linalg.inv(moments))
    starts = [latest]

    def run_batch() -> list[OptimizeResult]:
        starts.extend(unexplained * rng.uniform(0.05, 1, (_STARTS, len(moments))))
        ends = [_fit_noise(moments, factors, start, blur) for start in starts]
        starts.clear()
        return ends

    best, is_met_again = restarts.find_best(run_batch, lambda end: -n * end.fun / 2)
    return best.x, is_met_again


def _fit_noise(moments: Array, factors: int, start: Array, blur: Array) -> OptimizeResult:
    """Return where L-BFGS ends on the profile, from these noise variances."""
    least = np.maximum(blur, _LEAST_NOISE)
    return minimize(
        _profile_loss,
        np.maximum(start, least),
        args=(moments, factors),
        jac=True,
        bounds=np.column_stack([least, 2 * np.diag(moments)]),
        options={"ftol": 1e-14, "gtol": 1e-8},
    )


def _fit_ratios(noise: Array, moments: Array, factors: int) -> Array:
    """Return the best loadings over the noise sds, as (column, factor), given the variances."""
    _, fitted, vectors = _decompose(noise, moments, factors)
    return np.asarray(vectors[:, -factors:] * np.sqrt(fitted[-factors:] - 1))


def _decompose(noise: Array, moments: Array, factors: int) -> tuple[Array, Array, Array]:
    """Return the data's eigenvalues, the best fit's, and their vectors, in units of the noise."""
    values, vectors = np.linalg.eigh(moments / np.sqrt(np.outer(noise, noise)))
    fitted = np.ones_like(values)
    fitted[-factors:] = np.maximum(values[-factors:], 1)
    return values, fitted, vectors


def _profile_loss(noise: Array, moments: Array, factors: int) -> tuple[float, Array]:
    """Return log det Σ + tr(Σ⁻¹S) at the best loadings for this noise, and its gradient.

    This closed form only steers the search, for speed: the eigenvalues that give the best loadings
    give it too. The log likelihood that is reported is that of `TotalLikelihood`.
    """
    values, fitted, vectors = _decompose(noise, moments, factors)
    loss = np.log(noise).sum() + (np.log(fitted) + values / fitted).sum()
    return float(loss), (vectors**2 @ ((fitted - values) / fitted**2)) / noise
