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
_MANY_CHAINS = 8


class Bridged(NamedTuple):
    log_constant: float
    own_error: float  # the two parts of the MCSE, from each kind of draw
    proposal_error: float
    covered: float  # the share of the density's mass that the proposal's draws reach
    pareto_k: float  # of the terms, where the largest of them matters

    @property
    def mcse(self) -> float:
        return math.hypot(self.own_error, self.proposal_error)


def bridge(own: Array, proposed: Array) -> Bridged:
    """Each holds log density − log proposal: `own` as (chain, draw), and `proposed` flat."""
    if not np.isfinite(proposed).any():
        return Bridged(float(np.median(own)), math.inf, math.inf, 0.0, math.inf)
    ranks = np.searchsorted(np.sort(own, axis=None), own).astype(float)
    worth = min(mcse.effective_size(ranks), own.size)
    log_constant = bennett.solve(proposed, own, worth)
    offset = math.log(worth / proposed.size) - log_constant
    theirs, ours = bennett.mistake_chances(proposed, own, offset)
    if not ours.any():
        return Bridged(log_constant, math.inf, math.inf, 0.0, math.inf)
    shapes = [mcse.pareto_k(v) for v in (ours, theirs) if v.max() > 0.02 * v.sum()]
    # The means of a few chains give too rough an error, and their effective size allows for them.
    scatter = mcse.between_chains(ours) if len(ours) >= _MANY_CHAINS else 0.0
    return Bridged(
        log_constant,
        max(mcse.standard_error(ours), scatter) / float(ours.mean()),
        float(theirs.std() / theirs.mean() / math.sqrt(theirs.size)),
        float(expit(log_constant - own + math.log(proposed.size / _HITS)).mean()),
        max(shapes, default=0.0),
    )
