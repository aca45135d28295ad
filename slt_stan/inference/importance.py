"""Importance resampling: one density's draws and constant, from weighted draws of another."""

import math
from typing import NamedTuple

import numpy as np

from slt_stan.core import Array, Measured, mcse
from slt_stan.core.weights import ImportanceWeights
from slt_stan.inference import verdict


class Resampled(NamedTuple):
    """A density's constant and draws, as found from the draws of another."""

    log_ratio: Measured  # of its constant to that of the draws' own density
    influence: Array  # of each draw on that: its weight over the mean weight
    positions: Array  # (chain, draw, dimension), unweighted


def resample(
    positions: Array, log_weights: Array, precision: float, rng: np.random.Generator
) -> Resampled | None:
    """Return these (chain, draw, dimension) resampled, or None if the weights cannot be trusted.

    The weights do not show a mode that no draw visits.
    """
    weights = ImportanceWeights(log_weights)
    if not math.isfinite(weights.log_mean):
        return None
    influence = weights.relative
    if not verdict.are_sound_weights(influence, precision):
        return None
    rows = rng.permutation(weights.resample(influence.size, rng))
    drawn = np.concatenate(positions)[rows].reshape(positions.shape)
    return Resampled(Measured(weights.log_mean, mcse.standard_error(influence)), influence, drawn)
