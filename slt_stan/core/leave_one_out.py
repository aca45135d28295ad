"""Cross-validation by Pareto-smoothed importance sampling (Vehtari, Gelman and Gabry 2017)."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from slt_stan.core import Array, Measured, pareto
from slt_stan.core.mcse import standard_error

_MILD_RANGE = 1.0  # of log weights, within which there is no tail to smooth
_PIECE_VALUES = 1_000_000


class LeftOut(NamedTuple):
    total: Measured
    losses: Array  # for each observation
    pareto_k: Array


def losses(blocks: Iterable[Array], shape: tuple[int, ...], inv_temp: float) -> LeftOut:
    """Each block is (chain × draw, some observations)."""
    influence, found, shapes = np.zeros(np.prod(shape)), [], []
    for block in blocks:
        for terms in np.array_split(block.T, min(1 + block.size // _PIECE_VALUES, block.shape[1])):
            log_weights, k = -inv_temp * terms, np.zeros(len(terms))
            is_impossible = np.isneginf(terms).any(axis=1)  # such a draw takes all the weight
            log_weights[is_impossible], k[is_impossible] = 0, np.inf
            for row in np.flatnonzero(~(np.ptp(log_weights, axis=1) <= _MILD_RANGE)):
                log_weights[row], k[row] = pareto.smooth(log_weights[row])
            log_weights -= logsumexp(log_weights, axis=1, keepdims=True)
            predictive = logsumexp(log_weights + terms, axis=1, keepdims=True)
            influence += (np.exp(log_weights + terms - predictive) - np.exp(log_weights)).sum(
                axis=0
            )
            found.append(np.where(is_impossible, np.inf, -predictive[:, 0]))
            shapes.append(k)
    each = np.concatenate(found)
    error = standard_error(influence.reshape(shape) * influence.size)
    error = error if np.isfinite(each).all() else np.inf
    return LeftOut(Measured(float(each.sum()), error), each, np.concatenate(shapes))
