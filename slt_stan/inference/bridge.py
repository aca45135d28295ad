"""A density's normalising constant, from chains of it: a pilot that sizes the run, then the run.

The pilot shapes the proposal and is thrown away. Every draw of the run counts, whatever it shows.
"""

import math
from collections.abc import Mapping
from typing import Protocol

import numpy as np

from slt_stan.core import Array, mcse
from slt_stan.core.bridge import Bridged, bridge
from slt_stan.inference import learning, proposals, skewed, verdict
from slt_stan.inference.effort import Budget
from slt_stan.inference.target import LogDensity, Sampler, Target, tempered, thinned
from slt_stan.inference.verdict import Run

_MOST_FOR_A_MIXTURE = 25  # dimensions
MOST_VALUES = 30_000_000  # coordinates of all the draws that are kept
_MOST_PILOTS = 4
_PROPOSED_FOR_EACH = 3  # of the chains' draws, which cost far more
_SAFETY = 1.3  # on the draws that a pilot calls for, since its own error is rough
# Only a long run shows a tail that the proposal lacks. So it is cut below its usual length only
# where it still has this many times the draws that the pilot calls for.
_MARGIN = 12


class Bridgeable(Protocol):
    """Chains with a proposal. A ratio is the log density less the log proposal."""

    @property
    def room(self) -> float:
        """For further draws."""

    def refit(self) -> None:
        """Fit the proposal to the draws so far."""

    def own(self, count: int) -> Array:
        """Ratios at about so many further draws, as (chain, draw)."""

    def proposed(self, count: int) -> Array:
        """Ratios at draws of the proposal."""

    def adjust(self) -> bool:
        """Mend what the latest draws show to be amiss. Whether that calls for another pilot."""

    def r_hat(self, count: int) -> float:
        """Of so many latest draws."""


def constant(
    source: Bridgeable,
    error: float,
    budget: Budget,
    pilot: int,
    fewest: int,
    *,
    may_shorten: bool = False,
) -> Run:
    """Bridge until the MCSE is below `error`, or the budget ends. Every sampler uses this loop.

    `pilot` and `fewest` are the draws of all chains in the first pilot, and in a usual run.
    """

    def proposed(count: float) -> Array:
        budget.spend(count := max(min(int(count), budget.left), 1000))
        return source.proposed(count)

    def affordable(count: float) -> int:
        return int(min(count, budget.left / (1 + _PROPOSED_FOR_EACH), source.room))

    needed = math.inf
    for _ in range(_MOST_PILOTS if pilot else 0):
        source.refit()
        own = source.own(pilot)
        trial = bridge(own, proposed(own.size))
        # The run has more of the proposal's draws, which about halves the variance.
        needed = _SAFETY * own.size * (trial.mcse / error) ** 2 / 2
        needed = needed if source.r_hat(own.size) < verdict.HOPELESS_R_HAT else fewest
        # A proposal gains from more draws, which is worth having where the run would be long.
        is_short = needed > 2 * own.size + fewest
        pilot *= 2 if is_short else 1
        if not (source.adjust() or is_short) or affordable(4 * pilot) < 4 * pilot:
            break
    if pilot and verdict.is_poor(trial) and needed > 4 * affordable(math.inf):
        needed, error = 0, math.inf  # it would end with a warning all the same
    if needed > fewest / 2:
        source.refit()
    shortest = int(np.clip(_MARGIN * needed, fewest / 4, fewest)) if may_shorten else fewest
    own = source.own(max(shortest, affordable(min(needed, 4 * max(pilot, fewest)))))
    theirs = proposed(_PROPOSED_FOR_EACH * own.size)
    while True:
        found, r_hat = bridge(own, theirs), source.r_hat(own.size)
        # Slow chains come to agree in a few times the draws. Those in other modes never do.
        is_slow = r_hat > verdict.MAX_R_HAT and own.size < 3 * fewest
        growth = np.clip(_SAFETY * (found.mcse / error) ** 2 - 1, 1 if is_slow else 0.5, 2)
        more = affordable(growth * own.size) if r_hat < verdict.HOPELESS_R_HAT else 0
        if (found.mcse > error or is_slow) and more > own.size / 8:
            # Rounds with different proposals pool, as long as each has both kinds of draw alike.
            source.refit()
            own = np.hstack([own, latest := source.own(more)])
            theirs = np.r_[theirs, proposed(_PROPOSED_FOR_EACH * latest.size)]
        elif found.mcse > error and not pilot and len(theirs) < min(16 * own.size, budget.left):
            theirs = np.r_[theirs, proposed(len(theirs))]
        else:
            break
    return Run(found, own.size, r_hat)


class Chains:
    """A `Bridgeable` on a target's own sampler, which has made the draws `first` already."""

    def __init__(
        self,
        target: Target,
        inv_temp: float,
        sampler: Sampler,
        first: Array,
        room: int,
        rng: np.random.Generator,
        budget: Budget,
    ) -> None:
        self._target, self._sampler, self._rng, self._budget = target, sampler, rng, budget
        self._density, self._positions = tempered(target, inv_temp), first
        self.room = min(room, MOST_VALUES / first.shape[2])
        self._stats: list[Mapping[str, Array]] = []
        self.adjust()

    def refit(self) -> None:
        self._proposal = _fitted(self._density, self._positions, self._rng, refines=True)

    def own(self, count: int) -> Array:
        drawn = self._sampler.draw(-(-count // len(self._positions)))
        x = self._target.relabelled(np.concatenate(drawn), self._rng)
        self._positions = np.hstack([self._positions, x.reshape(drawn.shape)])
        self._stats.append(self._sampler.stats)
        self._budget.spend(len(x))
        self.room -= len(x)
        ratios: Array = self._density(x)[0] - self._proposal.log_density(x)
        return ratios.reshape(drawn.shape[:2])

    def proposed(self, count: int) -> Array:
        return proposals.log_ratios(self._density, self._proposal, count, self._rng)

    def adjust(self) -> bool:
        return self._sampler.tune(has_walls(self._density, self._positions))

    def leave_budget(self) -> None:
        """Later draws are no part of the estimate."""
        self._budget = Budget(0)

    def r_hat(self, count: int) -> float:
        return largest_r_hat(self.latest(count)[0])

    def latest(self, count: int) -> tuple[Array, dict[str, Array]]:
        """So many positions, with the sampler's statistics."""
        each = count // len(self._positions)
        stats = {k: np.hstack([s[k] for s in self._stats])[:, -each:] for k in self._stats[0]}
        return self._positions[:, -each:], stats


def roughly(density: LogDensity, positions: Array, rng: np.random.Generator) -> Bridged:
    """A quick bridge with no further draws of the chains, whose first half shapes the proposal."""
    shaping, held = np.array_split(positions[:, :: -(-positions[..., 0].size // 4000)], 2, axis=1)
    with np.errstate(all="ignore"):
        proposal = _fitted(density, shaping, rng, refines=False)
        x = np.concatenate(held)
        own = (density(x)[0] - proposal.log_density(x)).reshape(held.shape[:2])
        return bridge(own, proposals.log_ratios(density, proposal, max(2 * len(x), 500), rng))


def _fitted(
    density: LogDensity, positions: Array, rng: np.random.Generator, *, refines: bool
) -> proposals.Proposal:
    x = np.concatenate(positions)
    if x.shape[1] > _MOST_FOR_A_MIXTURE:
        x = thinned(x, 4000 + 4 * x.shape[1])
        height, score = density(x)
        # Powers can also bend a thin, straight ridge.
        both: list[proposals.Proposal] = [learning.by_windows(x, score), skewed.fitted(x, score)]
        return min(both, key=lambda proposal: np.var(height - proposal.log_density(x)))
    x = thinned(x, 3000)
    return proposals.with_tails(density, proposals.fitted(density, x, rng, refines=refines), x)


def has_walls(density: LogDensity, positions: Array) -> bool:
    x = thinned(np.concatenate(positions), 400)
    return walled_share(density, x) > verdict.WALLED_SHARE


def walled_share(density: LogDensity, x: Array) -> float:
    """Of points half as far again from the centre as these draws, at which the density is zero."""
    return float(np.isinf(density(1.5 * x - 0.5 * x.mean(axis=0))[0]).mean())


def largest_r_hat(positions: Array) -> float:
    """Of (chain, draw, dimension), over the three coordinates whose chains lie furthest apart."""
    halves = np.concatenate(np.split(positions[:, : positions.shape[1] // 2 * 2], 2, axis=1))
    apart = halves.mean(axis=1).std(axis=0) / (positions.std(axis=(0, 1)) + 1e-300)
    return max(mcse.r_hat(positions[..., k]) for k in np.argsort(-apart)[:3])
