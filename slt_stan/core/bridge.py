"""A normalising constant, from draws of the density and of a normalised proposal.

Meng and Wong's optimal bridge (1996, Statistica Sinica 6, 831-860). With many more of the
proposal's draws it is importance sampling, except where the proposal is too thin: there the
density's own draws take over, so that no weight is unbounded.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from slt_stan.core import Array, bennett, mcse

_HITS = 100  # the proposal's draws, for each unit of mass, from which a region counts as covered
_MANY_CHAINS = 8  # the means of fewer give too rough an error, and their effective size must serve
LARGE_TERM_SHARE = 0.02  # of a sum. While no term is above it, their tail does not matter.


class Bridged(NamedTuple):
    """A log normalising constant, with its errors and the signs of how well the bridge held."""

    log_constant: float
    chain_error: float  # the two parts of the MCSE, from each kind of draw
    proposal_error: float
    covered: float  # the share of the density's mass that the proposal's draws reach
    pareto_k: float  # of the terms, where the largest of them matters

    @property
    def mcse(self) -> float:
        return math.hypot(self.chain_error, self.proposal_error)


def bridge(chain_ratios: Array, proposal_ratios: Array) -> Bridged:
    """Return the log constant, from log density − log proposal at the two kinds of draw.

    `chain_ratios` is at the density's draws, as (chain, draw). `proposal_ratios` is flat.
    """
    if not np.isfinite(proposal_ratios).any():
        return Bridged(float(np.median(chain_ratios)), math.inf, math.inf, 0.0, math.inf)
    ranks = np.searchsorted(np.sort(chain_ratios, axis=None), chain_ratios).astype(float)
    effective_size = min(mcse.effective_size(ranks), chain_ratios.size)
    log_constant = bennett.solve(proposal_ratios, chain_ratios, effective_size)

    offset = math.log(effective_size / proposal_ratios.size) - log_constant
    proposal_terms, chain_terms = bennett.mistake_chances(proposal_ratios, chain_ratios, offset)
    if not chain_terms.any():
        return Bridged(log_constant, math.inf, math.inf, 0.0, math.inf)
    shapes = [
        mcse.pareto_k(terms)
        for terms in (chain_terms, proposal_terms)
        if terms.max() > LARGE_TERM_SHARE * terms.sum()
    ]
    scatter = mcse.between_chains(chain_terms) if len(chain_terms) >= _MANY_CHAINS else 0.0
    chain_error = max(mcse.standard_error(chain_terms), scatter) / float(chain_terms.mean())
    proposal_error = proposal_terms.std() / proposal_terms.mean() / math.sqrt(proposal_terms.size)
    covered = expit(log_constant - chain_ratios + math.log(proposal_ratios.size / _HITS)).mean()
    return Bridged(
        log_constant, chain_error, float(proposal_error), float(covered), max(shapes, default=0.0)
    )
