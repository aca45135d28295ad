"""What a spare component costs, from how often Gibbs sweeps leave one empty. It needs no proposal.

That is right only if the chains come and go. One that keeps a component empty, or keeps it filled,
shows where it began. So the part of the estimate that stays with its chain is measured.
"""

import math
from typing import NamedTuple

import numpy as np

from slt_stan.core import Array, mcse
from slt_stan.doubts import Code, Doubt
from slt_stan.inference.effort import Effort
from slt_stan.inference.gibbs_chains import HasGibbsSweep, draw_sweeps
from slt_stan.inference.verdict import Judged

_STRIDE = 4  # sweeps for each draw that is weighed
_ROUND = 16  # draws of each chain
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 16  # of which the first half are discarded
# Chains that in effect make up the estimate: for it to be sound, and for its error to end the run.
_FEWEST_CHAINS, _AMPLE_CHAINS = 6, 24
_MOST_LASTING = 0.5  # the sd of what stays with each chain, over the mean
# What stays is as well known as if so many chains had begun in the right shares.
_TRUSTED_CHAINS = 8
_LARGEST_LOG = 700  # of a float

STUCK = Doubt(
    Code.CHAINS_DISAGREE,
    "The chains seldom empty or fill a spare component, so this free energy may be off by more "
    "than its MCSE. There are too many parameters for so few rows; use fewer columns.",
)


class Emptiness(NamedTuple):
    """What the chains' terms say of the free energy, over that of one component less."""

    cost: float
    mcse: float
    chains: float  # that in effect make up the estimate
    lasting: float  # at least: the sd of what stays with each chain, over the mean

    @classmethod
    def of(cls, terms: Array) -> "Emptiness":
        """Return the summary of terms from `weigh_emptiness`, as (chain, draw)."""
        terms = np.nan_to_num(terms)
        if not terms.any():
            return cls(-math.inf, math.inf, 0.0, math.inf)
        relative = terms / terms.mean()
        early, late = (half.mean(axis=1) for half in np.array_split(relative, 2, axis=1))
        products = (early - early.mean()) * (late - late.mean())
        of_starts = math.sqrt(max(products.mean(), 0) / _TRUSTED_CHAINS)
        error = math.hypot(mcse.between_chains(relative), of_starts)
        # Rare, large terms can meet in one chain by chance.
        lasting = math.sqrt(max(products.mean() - products.std() / math.sqrt(len(terms)), 0))
        chains = len(terms) / np.mean(relative.mean(axis=1) ** 2)
        return cls(math.log(terms.mean()), error, float(chains), lasting)

    @property
    def is_common(self) -> bool:
        """Whether enough chains have been seen with an empty component."""
        return self.chains >= _FEWEST_CHAINS

    @property
    def is_sound(self) -> bool:
        """Whether they also come and go."""
        return self.is_common and self.lasting < _MOST_LASTING

    @property
    def judged(self) -> Judged:
        """The estimate, with any doubt."""
        return Judged(self.cost, self.mcse, () if self.is_sound else (STUCK,))


def is_promising(model: HasGibbsSweep, draws: Array) -> bool:
    """Tell whether several chains empty a component in these (chain, draw, dimension)."""
    terms = model.weigh_emptiness(np.concatenate(draws))
    if terms is None:
        return False
    return Emptiness.of(terms.reshape(draws.shape[:2])).chains >= _FEWEST_CHAINS / 2


def restore(model: HasGibbsSweep, draws: Array, bridged: Judged, below: Judged) -> Judged:
    """Return a bridge's estimate, with any mass of an empty component that its draws have lost.

    Chains leave a mode that the proposal cannot follow. But the mass of this one is known from
    `below`, the free energy of one component less.
    """
    terms = model.weigh_emptiness(np.concatenate(draws))
    assert terms is not None
    # The number of empty components: in each draw, and on average as the two estimates imply.
    seen = np.nan_to_num(terms).reshape(draws.shape[:2]) * math.exp(-model.cost_of_one_empty)
    implied = math.exp(min(bridged.value - below.value - model.cost_of_one_empty, _LARGEST_LOG))
    error = math.hypot(bridged.mcse, below.mcse)
    lost = implied - seen.mean()  # as a share of the mass that was bridged
    if lost <= 2 * math.hypot(seen.mean() * error, mcse.between_chains(seen)):
        return bridged
    share = lost / (1 + lost)
    error = math.hypot((1 - share) * bridged.mcse, share * error)
    return Judged(bridged.value - math.log1p(lost), error, bridged.doubts)


def run(model: HasGibbsSweep, x: Array, effort: Effort) -> tuple[Emptiness, Array]:
    """Sweep on from these positions until the error is small enough. Return the ends too."""
    terms = []
    for rounds in range(1, _MOST_ROUNDS + 1):
        for _ in range(_ROUND):
            x = draw_sweeps(model, x, _STRIDE, effort.rng)[:, -1]
            terms.append(model.weigh_emptiness(x))
        effort.budget.spend(_ROUND * len(x))
        found = Emptiness.of(np.array(terms[len(terms) // 2 :]).T)
        is_precise = found.mcse <= effort.precision and found.chains >= _AMPLE_CHAINS
        # The error falls with the root of the rounds, at best.
        is_futile = found.mcse * math.sqrt(rounds / _MOST_ROUNDS) > effort.precision
        is_done = is_precise or is_futile or found.lasting > _MOST_LASTING
        if (rounds >= _FEWEST_ROUNDS and is_done) or effort.budget.left <= 0:
            break
    return found, x
