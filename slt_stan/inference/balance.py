"""Tell when chains are shared out wrongly among modes that they cannot cross between.

In many dimensions a mode can gain its mass so late in the annealing that no population follows, and
jumps are seldom taken. Each region's mass can still be had from a bridge of its own.
"""

import math

import numpy as np
from scipy.special import expit

from slt_stan.core import Array, bennett

_FEWEST_DRAWS = 16
_LARGEST_ERROR, _ALLOWANCE = 3.0, 1.0  # nats


def weights(own: Array, own_region: Array, proposed: Array, proposed_region: Array) -> Array:
    """Resampling weights, with mean 1, for the chains' draws. They differ only as far as the
    regions' estimated masses force them to.

    `own` and `proposed` hold log density − log proposal, as for `core.bridge`.
    """
    regions, owner, held = np.unique(own_region, return_inverse=True, return_counts=True)
    low, high = np.full(len(regions), -np.inf), np.full(len(regions), np.inf)
    for k, region in enumerate(regions):
        theirs = proposed[(proposed_region == region) & np.isfinite(proposed)]
        if min(held[k], len(theirs)) >= _FEWEST_DRAWS:
            mass_for_each, error = _log_mass(own[owner == k], theirs)
            low[k], high[k] = mass_for_each - 2 * error, mass_for_each + 2 * error
    found = np.exp(np.minimum(high + _ALLOWANCE - low.max(), 0))[owner]
    return np.asarray(found / found.mean())


def needs_resampling(weights: Array, chains: int) -> bool:
    """Whether these `weights` are far from even, or a chain is where there is next to no mass."""
    return not (np.abs(weights - 1).mean() < 0.2 and (weights < 0.02).mean() < 0.5 / chains)


def _log_mass(ours: Array, theirs: Array) -> tuple[float, float]:
    """The log of a region's mass over its number of draws, up to a constant; and its error."""
    log_mass = bennett.solve(theirs, ours) - math.log(len(ours) / len(theirs))
    shared = min((expit(log_mass - ours) * expit(ours - log_mass)).sum(), len(theirs))
    return log_mass, float(min(3 / np.sqrt(shared + 1e-9), _LARGEST_ERROR))
