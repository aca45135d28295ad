"""Cross-validation by Pareto-smoothed importance sampling (Vehtari, Gelman and Gabry 2017)."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from slt_stan.core import Array, Measured, pareto
from slt_stan.core.mcse import standard_error
from slt_stan.core.weights import log_sum

_MILD_RANGE = 1.0  # of log weights, within which there is no tail to smooth
_PIECE_VALUES = 1_000_000  # worked on at once, so that memory stays bounded


class LeftOut(NamedTuple):
    """The leave-one-out losses, with their sum and the Pareto k of each."""

    total: Measured
    losses: Array  # for each observation
    pareto_k: Array
    log_predictive: Array  # log E[p(Xᵢ|w)], with nothing left out
    variances: Array  # of each observation's log weights
    shortfalls: Array  # by which each loss is expected to be too low


def max_pareto_k(draws: int) -> float:
    """Return the largest k that so many draws can be trusted at (Vehtari and others 2024)."""
    return min(1 - 1 / math.log10(max(draws, 2)), pareto.MAX_K)


def losses(blocks: Iterable[Array], shape: tuple[int, ...], inv_temp: float) -> LeftOut:
    """Return each observation's loss when it is left out.

    Each block of log likelihoods is (chain × draw, some observations); `shape` is (chain, draw).
    """
    influence = np.zeros(np.prod(shape))
    results = []
    for block in blocks:
        pieces = min(1 + block.size // _PIECE_VALUES, block.shape[1])
        for terms in np.array_split(block.T, pieces):
            is_impossible = np.isneginf(terms).any(axis=1)  # such a draw takes all the weight
            log_weights, k = _weigh_draws(terms, np.asarray(is_impossible), inv_temp)
            predictive = log_sum((log_weights + terms).T)[:, None]
            influences = np.exp(log_weights + terms - predictive) - np.exp(log_weights)
            influence += influences.sum(axis=0)
            loss = np.where(is_impossible, np.inf, -predictive[:, 0])
            in_sample = log_sum(terms.T) - math.log(influence.size)
            shortfall = pareto.estimate_shortfall(np.exp(log_weights.max(axis=1)), k)
            results.append([loss, k, in_sample, log_weights.var(axis=1), shortfall])
    each, *diagnostics = np.hstack(results)
    error = standard_error(influence.reshape(shape) * influence.size)
    error = error if np.isfinite(each).all() else np.inf
    return LeftOut(Measured(float(each.sum()), error), each, *diagnostics)


def _weigh_draws(terms: Array, is_impossible: Array, inv_temp: float) -> tuple[Array, Array]:
    """Return the smoothed, normalised log weights, as (observation, draw), and each row's k."""
    log_weights = -inv_temp * terms
    k = np.zeros(len(terms))
    log_weights[is_impossible] = 0
    k[is_impossible] = np.inf
    is_mild = np.ptp(log_weights, axis=1) <= _MILD_RANGE
    for row in np.flatnonzero(~is_mild):
        log_weights[row], k[row] = pareto.smooth(log_weights[row])
    log_weights -= log_sum(log_weights.T)[:, None]
    return log_weights, k
