"""The chance that the variables of a factor model all lie in given intervals.

Expectation propagation replaces each interval by a normal site that has the same effect on the
factors' mean and variance (Cunningham, Hennig and Lacoste-Julien 2011, arXiv 1111.6832).
"""

import math

import numpy as np
from scipy.special import log_ndtr

from slt_stan.core import BLOCK_VALUES, Array
from slt_stan.families.densities.base import blocks

_MOST_ROUNDS = 60
_DAMPING = 0.7  # the share of each step that is taken, since all the sites move at once
_TOLERANCE = 1e-6  # nats for each row, on average


def compute_log_chances(low: Array, high: Array, loadings: Array, noise: Array) -> Array:
    """Return each row's log chance. The bounds are (row, variable), and `noise` holds variances."""
    parts = blocks(len(low), loadings.size + len(loadings), BLOCK_VALUES)
    return np.concatenate([_propagate(low[some], high[some], loadings, noise) for some in parts])


def _propagate(low: Array, high: Array, loadings: Array, noise: Array) -> Array:
    """Return the log chances of a block of rows. A site is exp(pull u − precision u² / 2)."""
    precision, pull = np.zeros_like(low), np.zeros_like(low)
    log_chances = np.zeros(len(low))
    for _ in range(_MOST_ROUNDS):
        inner = np.eye(loadings.shape[1]) + (loadings.T * precision[:, None]) @ loadings
        spread = loadings @ np.linalg.inv(inner)
        variance = np.vecdot(spread, loadings)
        mean = np.vecdot(spread, (pull @ loadings)[:, None])
        of_sites = (np.vecdot(pull, mean) - np.linalg.slogdet(inner)[1]) / 2

        # Each variable's common part, without its own site.
        kept = 1 - precision * variance
        mean, variance = (mean - pull * variance) / kept, variance / kept
        exact, slope, bend = _match_interval(low, high, mean, variance + noise)
        by_site = kept * (2 * pull * mean + pull**2 * variance - precision * mean**2) + np.log(kept)
        before, log_chances = log_chances, of_sites + (exact - by_site / 2).sum(axis=1)
        if np.abs(log_chances - before).mean() < _TOLERANCE:
            break
        precision += _DAMPING * (bend / (1 - bend * variance) - precision)
        pull += _DAMPING * ((slope + bend * mean) / (1 - bend * variance) - pull)
    return log_chances


def _match_interval(
    low: Array, high: Array, mean: Array, variance: Array
) -> tuple[Array, Array, Array]:
    """Return a normal's log chance of an interval, and its slope and its bend by the mean."""
    sd = np.sqrt(variance)
    a, b = (low - mean) / sd, (high - mean) / sd
    # The lower tail keeps its digits.
    near, far = log_ndtr(np.minimum(b, -a)), log_ndtr(np.minimum(a, -b))
    log_chance = near + np.log(-np.expm1(far - near))
    at_a, at_b = (np.exp(-(z**2) / 2 - log_chance) / math.sqrt(2 * math.pi) for z in (a, b))
    slope = (at_a - at_b) / sd
    return log_chance, slope, slope**2 + (b * at_b - a * at_a) / variance
