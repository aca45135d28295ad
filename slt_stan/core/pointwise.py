"""Estimators that need each observation's log likelihood at each draw (Watanabe 2009, ch. 6).

The draws × n matrix may not fit in memory, so it comes in blocks of observations, and `summarize`
reduces it to a few numbers for each observation and for each draw.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp

from slt_stan.core import Array, Measured
from slt_stan.core.mcse import standard_error

# Above this variance of β log p(Xᵢ|w), an observation's WAIC is checked against leaving it out.
_SWAYING_VARIANCE = 0.2
_CACHED_VALUES = 250_000  # the passes below run fastest on pieces that stay in the CPU's cache


@dataclass(frozen=True)
class Summary:
    """What the estimators need of the draws × n matrix of log likelihoods."""

    log_predictive: Array  # log E[p(Xᵢ|w)], for each observation
    mean_log_lik: Array  # E[log p(Xᵢ|w)], for each observation
    total: Array  # Σᵢ log p(Xᵢ|w), for each (chain, draw)
    density_ratios: Array  # Σᵢ p(Xᵢ|w) / E[p(Xᵢ|w)]: the influence on Σ log_predictive
    squares: Array  # Σᵢ (log p(Xᵢ|w) − its mean)²: its mean is the functional variance
    variance: Array  # Var[log p(Xᵢ|w)], for each observation
    shortfall: Array  # of each observation's WAIC from its leave-one-out loss, if it may be large


def summarize(blocks: Iterable[Array], shape: tuple[int, ...], inv_temp: float = 1.0) -> Summary:
    """Return the summary of the log likelihoods.

    Each block is (chain × draw, some observations); `shape` is (chain, draw).
    """
    draws = math.prod(shape)
    total, ratios, squares = np.zeros((3, draws))
    log_predictive, means, variances, shortfalls = [], [], [], []
    width = max(1, _CACHED_VALUES // draws)
    with np.errstate(over="ignore", invalid="ignore"):  # test data can have infinite loss
        for block in blocks:
            for first in range(0, block.shape[1], width):
                piece = np.array(block[:, first : first + width].T, dtype=float, order="C")
                total += piece.sum(axis=0)
                mean, peak = piece.mean(axis=1), piece.max(axis=1)
                deviation = piece - mean[:, None]
                squares += np.einsum("is,is->s", deviation, deviation)
                variance = np.einsum("is,is->i", deviation, deviation) / (draws - 1)
                swaying = inv_temp**2 * variance > _SWAYING_VARIANCE
                left_out = _leave_out(piece[swaying], inv_temp)
                piece -= peak[:, None]
                density = np.exp(piece, out=piece)
                predictive = density.mean(axis=1)
                ratios += np.einsum("is,i->s", density, 1 / predictive)
                log_predictive.append(np.where(np.isinf(peak), peak, peak + np.log(predictive)))
                means.append(mean)
                variances.append(variance)
                shortfall = np.zeros(len(piece))
                shortfall[swaying] = left_out + (log_predictive[-1] - inv_temp * variance)[swaying]
                shortfalls.append(shortfall)
    return Summary(
        np.concatenate(log_predictive),
        np.concatenate(means),
        total.reshape(shape),
        ratios.reshape(shape),
        squares.reshape(shape) * draws / (draws - 1),
        np.concatenate(variances),
        np.concatenate(shortfalls),
    )


def _leave_out(terms: Array, inv_temp: float) -> Array:
    """Return each row's loss when its observation is left out, by plain importance sampling."""
    if not len(terms):
        return np.empty(0)
    return np.asarray(
        logsumexp(-inv_temp * terms, axis=1) - logsumexp((1 - inv_temp) * terms, axis=1)
    )


def functional_variance(summary: Summary) -> Measured:
    """Return V = Σᵢ Var[log p(Xᵢ|w)]."""
    return Measured(float(summary.squares.mean()), standard_error(summary.squares))


def waic(summary: Summary, inv_temp: float) -> Measured:
    """Return WAIC = −Σᵢ log E[p(Xᵢ|w)] + βV."""
    penalty = inv_temp * summary.squares
    value = penalty.mean() - summary.log_predictive.sum()
    return Measured(float(value), standard_error(penalty - summary.density_ratios))


def corrected_wbic(summary: Summary, inv_temp: float) -> Measured:
    """Return WBIC + ν, with the singular fluctuation ν = βV/2."""
    terms = inv_temp * summary.squares / 2 - summary.total
    return Measured(float(terms.mean()), standard_error(terms))


def bayes_error(summary: Summary, true_log_lik: Array) -> Measured:
    """Return the mean over observations of log q(Xᵢ) − log E[p(Xᵢ|w)]."""
    value = (true_log_lik - summary.log_predictive).mean()
    return Measured(float(value), standard_error(summary.density_ratios) / len(true_log_lik))


def gibbs_error(total: Array, true_log_lik: Array) -> Measured:
    """Return the mean over observations of log q(Xᵢ) − E[log p(Xᵢ|w)]."""
    n = len(true_log_lik)
    return Measured(float((true_log_lik.sum() - total.mean()) / n), standard_error(total) / n)
