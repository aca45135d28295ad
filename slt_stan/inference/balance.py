"""Tell when chains are shared out wrongly among modes that they cannot cross between.

In many dimensions a mode can gain its mass so late in the annealing that no population follows, and
jumps are seldom taken. Each region's mass can still be had from a bridge of its own.
"""

import math

import numpy as np
from scipy.special import expit, logsumexp

from slt_stan.core import Array, bennett

_FEWEST_DRAWS = 16  # of each kind in a region, below which its mass is left unknown
_LARGEST_ERROR = 3.0  # nats, that a region's log mass is taken to be off by
_LARGEST_SHORTFALL = 20.0  # nats, of importance sampling in a region that may take all the chains
_ALLOWANCE = 1.0  # nats by which regions may differ, beyond their errors, and keep their chains
_EVEN_WITHIN = 0.2  # the weights' mean distance from 1, below which resampling gains little
_NEGLIGIBLE_WEIGHT = 0.02  # a draw with less is where there is next to no mass


def compute_weights(
    chain_ratios: Array, chain_region: Array, proposal_ratios: Array, proposal_region: Array
) -> Array:
    """Return resampling weights, with mean 1, for the chains' draws.

    They differ only as far as the regions' estimated masses force them to. A ratio is the log
    density less the log proposal, as in `core.bridge`.
    """
    regions, owner, sizes = np.unique(chain_region, return_inverse=True, return_counts=True)
    low = np.full(len(regions), -np.inf)
    high = np.full(len(regions), np.inf)
    for k, region in enumerate(regions):
        in_region = proposal_ratios[(proposal_region == region) & np.isfinite(proposal_ratios)]
        if min(sizes[k], len(in_region)) >= _FEWEST_DRAWS:
            log_mass, error = _estimate_log_mass(chain_ratios[owner == k], in_region)
            # With no overlap a bridge can be wildly high, and importance sampling only low.
            by_importance = logsumexp(in_region) - math.log(sizes[k])
            low[k] = min(log_mass - 2 * error, by_importance + _LARGEST_SHORTFALL)
            high[k] = log_mass + 2 * error
    unscaled = np.exp(np.minimum(high + _ALLOWANCE - low.max(), 0))[owner]
    return np.asarray(unscaled / unscaled.mean())


def needs_resampling(weights: Array, chains: int) -> bool:
    """Tell whether the weights are far from even, or a chain is where there is next to no mass."""
    is_even = np.abs(weights - 1).mean() < _EVEN_WITHIN
    half_a_chain = 0.5 / chains
    none_is_stranded = (weights < _NEGLIGIBLE_WEIGHT).mean() < half_a_chain
    return not (is_even and none_is_stranded)


def _estimate_log_mass(chain_ratios: Array, proposal_ratios: Array) -> tuple[float, float]:
    """Return the log of a region's mass for each of its draws, up to a constant, and its error."""
    log_odds = math.log(len(chain_ratios) / len(proposal_ratios))
    log_mass = bennett.solve(proposal_ratios, chain_ratios) - log_odds
    overlap = (expit(log_mass - chain_ratios) * expit(chain_ratios - log_mass)).sum()
    shared_draws = min(overlap, len(proposal_ratios))
    return log_mass, float(min(3 / np.sqrt(shared_draws + 1e-9), _LARGEST_ERROR))
