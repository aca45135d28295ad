"""Cross-validation by Pareto-smoothed importance sampling (Vehtari, Gelman and Gabry 2017)."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from slt_stan.core import Array, Measured, pareto
from slt_stan.core.mcse import standard_error
from slt_stan.core.weights import log_sum

_MAX_PARETO_K = 0.7  # beyond which no practical number of draws gives a usable mean
_MILD_RANGE = 1.0  # of log weights, within which there is no tail to smooth
_PIECE_VALUES = 1_000_000  # worked on at once, so that memory stays bounded


class LeftOut(NamedTuple):
    """The leave-one-out losses, with their sum and the Pareto k of each."""

    total: Measured
    losses: Array  # for each observation
    pareto_k: Array
    log_predictive: Array  # log E[p(Xᵢ|w)], with nothing left out


def max_pareto_k(draws: int) -> float:
    """Return the largest k that so many draws can be trusted at (Vehtari and others 2024)."""
    return min(1 - 1 / math.log10(max(draws, 2)), _MAX_PARETO_K)


def losses(blocks: Iterable[Array], shape: tuple[int, ...], inv_temp: float) -> LeftOut:
    """Return each observation's loss when it is left out.

    Each block of log likelihoods is (chain × draw, some observations); `shape` is (chain, draw).
    """
    influence = np.zeros(np.prod(shape))
    piece_losses, piece_ks, piece_predictives = [], [], []
    for block in blocks:
        pieces = min(1 + block.size // _PIECE_VALUES, block.shape[1])
        for terms in np.array_split(block.T, pieces):
            is_impossible = np.isneginf(terms).any(axis=1)  # such a draw takes all the weight
            log_weights, k = _weigh_draws(terms, np.asarray(is_impossible), inv_temp)
            predictive = log_sum((log_weights + terms).T)[:, None]
            influences = np.exp(log_weights + terms - predictive) - np.exp(log_weights)
            influence += influences.sum(axis=0)
            piece_losses.append(np.where(is_impossible, np.inf, -predictive[:, 0]))
            piece_ks.append(k)
            piece_predictives.append(log_sum(terms.T) - math.log(influence.size))
    each = np.concatenate(piece_losses)
    error = standard_error(influence.reshape(shape) * influence.size)
    error = error if np.isfinite(each).all() else np.inf
    total = Measured(float(each.sum()), error)
    return LeftOut(total, each, np.concatenate(piece_ks), np.concatenate(piece_predictives))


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
