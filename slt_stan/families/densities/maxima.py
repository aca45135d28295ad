"""The best fits of a twin: by the posterior, and by the likelihood alone.

A likelihood of this kind has many local maxima. A search takes the best of some fresh starts, and
then tries changes to it, such as moving one component, until they bring nothing. Independent
searches are made until several have ended at the same best value, or the budget is spent.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from slt_stan import resources
from slt_stan.core import Array
from slt_stan.families.densities import ascent, collapse, regrouping
from slt_stan.families.densities.base import NumpyDensity
from slt_stan.families.densities.latent import Latent
from slt_stan.families.densities.network import Network
from slt_stan.families.restarts import FEWEST_WITNESSES, SAME
from slt_stan.inference import peaks
from slt_stan.inference.target import LogDensity

_SEARCHES = 4  # that are made at a time, until so many have ended at the best value
_MOST_SEARCHES = 12
_PATIENCE = 2  # rounds of changes that bring nothing, after which a search ends
_STARTS = 12  # that a search tries in a round
_CHANGES_A_COMPONENT = 6  # that it tries in a round
_MOST_CYCLES, _LEVEL = 30, 1e-3  # of EM, and a cycle's gain in nats; then `polish` takes over
_ROUGH_STEPS = 60  # of L-BFGS on a network, before `polish` takes over
_MOST_POLISHED = 4  # of a search's climbs in a round, if the higher ones prove to be artefacts
# A search may cost as much as so many calls with so many points, which keeps it below the cost of
# the free energy; or, with small data, about a second.
_MOST_CALLS, _POINTS_A_CALL, _AMPLE_WORK = 250, 30, 100_000_000
_POSTERIOR_STARTS, _POSTERIOR_STEPS = 40, 150


class Maximum(NamedTuple):
    log_lik: float
    position: Array
    is_settled: bool = True  # whether it converged, and independent searches agreed on it


class _End(NamedTuple):
    """Of a climb."""

    is_genuine: bool
    log_lik: float
    position: Array
    has_converged: bool = False

    @property
    def rank(self) -> tuple[bool, float]:
        """A genuine maximum comes before any spurious one."""
        return self.is_genuine, self.log_lik

    def beats(self, other: "_End") -> bool:
        return self.rank > (other.is_genuine, other.log_lik + SAME)


_NOTHING = _End(False, -math.inf, np.empty(0))


class _Budget:
    """The work that is left. It is counted and not timed, so that a seed gives one result."""

    def __init__(self, twin: NumpyDensity) -> None:
        self._twin = twin
        self._left = max(_AMPLE_WORK, _MOST_CALLS * twin.work(_POINTS_A_CALL))

    @property
    def is_spent(self) -> bool:
        return self._left <= 0

    def spend(self, calls: int, points: int) -> None:
        self._left -= calls * self._twin.work(points)


class _Landscape(Protocol):
    @property
    def twin(self) -> NumpyDensity: ...

    def propose(self, best: _End, rng: np.random.Generator) -> Array:
        """Return starts near a search's best end, or fresh ones if it has none."""

    def climb(self, starts: Sequence[Array], bests: Sequence[_End]) -> list[list[_End]]:
        """Return rough ends for each search's starts. Those below its best may be left out."""

    def judge(self, position: Array, log_lik: float) -> _End:
        """Return the end at a position, which is `_NOTHING` if the fit has collapsed."""


def of_posterior(twin: NumpyDensity, seed: int) -> Maximum:
    """Return the posterior's peak, roughly, with the log likelihood there."""
    with resources.one_thread(), np.errstate(all="ignore"):
        starts = twin.starts(_POSTERIOR_STARTS, np.random.default_rng(seed))
        best = _climb(_with_prior(twin, 1.0), starts, _POSTERIOR_STEPS).position[:1]
    return Maximum(float(twin.likelihood(best)[0][0]), best[0])


def of_likelihood(twin: Latent | Network, seed: int) -> Maximum | None:
    """Return the best local maximum that is no collapse onto a point, or None if there is none."""
    budget = _Budget(twin)
    landscape = _Classes(twin, budget) if isinstance(twin, Latent) else _Units(twin, budget)
    searcher = _Searcher(landscape, budget, np.random.default_rng(seed))
    ends: list[_End] = []
    with resources.one_thread(), np.errstate(all="ignore"):
        while len(ends) < _MOST_SEARCHES and _count_witnesses(ends) < _SEARCHES:
            ends += searcher.search([_NOTHING] * _SEARCHES)
            ends.sort(key=lambda end: end.rank, reverse=True)
            if _count_witnesses(ends) < _SEARCHES and ends[0] is not _NOTHING:
                # Where searches disagree, their best deserves a longer look than one of them gave.
                ends[0] = max(searcher.search([ends[0]] * _SEARCHES), key=lambda end: end.rank)
            if budget.is_spent:
                break
    best = ends[0]
    if best is _NOTHING:
        return None
    is_settled = best.has_converged and _count_witnesses(ends) >= FEWEST_WITNESSES
    return Maximum(best.log_lik, best.position, is_settled)


def _count_witnesses(ends: Sequence[_End]) -> int:
    """Return how many of these ends, the best of which is first, are as good as the best."""
    return sum(end is not _NOTHING and not ends[0].beats(end) for end in ends)


@dataclass(frozen=True)
class _Searcher:
    landscape: _Landscape
    budget: _Budget
    rng: np.random.Generator
    polished: list[tuple[float, _End]] = field(default_factory=list)  # by the rough end's height

    def search(self, origins: Sequence[_End]) -> list[_End]:
        """Return the end of a search from each origin. They go in step, to share NumPy's calls."""
        bests, idle_rounds = list(origins), np.zeros(len(origins), int)
        while (idle_rounds < _PATIENCE).any() and not self.budget.is_spent:
            going = np.flatnonzero(idle_rounds < _PATIENCE)
            starts = [self.landscape.propose(bests[k], self.rng) for k in going]
            climbs = self.landscape.climb(starts, [bests[k] for k in going])
            for k, rough_ends in zip(going, climbs, strict=True):
                better = self._find_better(rough_ends, bests[k])
                idle_rounds[k] = idle_rounds[k] + 1 if better is bests[k] else 0
                bests[k] = better
        return bests

    def _find_better(self, rough_ends: list[_End], best: _End) -> _End:
        """Return the highest end once it is polished, or `best` if none beats that."""
        for rough in sorted(rough_ends, key=lambda end: end.rank, reverse=True)[:_MOST_POLISHED]:
            if rough.beats(best):
                end = self._polish(rough)
                best = end if end.beats(best) else best
        return best

    def _polish(self, rough: _End) -> _End:
        """Return the top of a climb. One that ends level with an earlier one has the same top."""
        for height, end in self.polished:
            if abs(height - rough.log_lik) < _LEVEL:
                return end
        top = ascent.polish(self._likelihood, rough.position)
        end = self.landscape.judge(top.position, top.height)
        if end is not _NOTHING:
            end = end._replace(has_converged=top.last_gain < SAME)
        self.polished.append((rough.log_lik, end))
        return end

    def _likelihood(self, positions: Array) -> tuple[Array, Array]:
        self.budget.spend(1, len(positions))
        return self.landscape.twin.likelihood(positions)


@dataclass(frozen=True)
class _Classes:
    """The likelihood of a mixture or a hidden Markov model, which is climbed by EM."""

    twin: Latent
    budget: _Budget

    def propose(self, best: _End, rng: np.random.Generator) -> Array:
        twin, rows, size = self.twin, self.twin.rows, self.twin.components
        if size == 1:
            return twin.fit_to(np.ones((1, len(rows.counts))))[None]
        if best is _NOTHING:
            groups = (regrouping.draw_fresh(rows, size, rng) for _ in range(_STARTS))
        else:
            membership, count = (
                twin.memberships(best.position[None])[0],
                _CHANGES_A_COMPONENT * size,
            )
            groups = (regrouping.draw_change(rows, membership, rng) for _ in range(count))
        return np.array([twin.fit_to(each) for each in groups])

    def climb(self, starts: Sequence[Array], bests: Sequence[_End]) -> list[list[_End]]:
        ends: list[list[_End]] = [[] for _ in starts]
        to_beat = np.array([best.log_lik + SAME if best.is_genuine else -np.inf for best in bests])
        search = np.repeat(np.arange(len(starts)), [len(own) for own in starts])
        state = ascent.EmState.at(self._em_step, np.vstack(starts))
        pace = np.zeros(len(search))
        for cycles_left in reversed(range(_MOST_CYCLES)):
            before, state = state.log_lik, ascent.accelerate(self._em_step, state)
            gain = state.log_lik - before
            pace = np.maximum(gain, pace / 2)  # since one cycle's gain is erratic
            has_ended = (gain < _LEVEL) | (cycles_left == 0)
            for row in np.flatnonzero(has_ended):
                own, log_lik = search[row], float(state.log_lik[row])
                if log_lik > to_beat[own]:
                    ends[own].append(self.judge(state.position[row], log_lik))
                    to_beat[own] = log_lik + SAME if ends[own][-1].is_genuine else to_beat[own]
            # A climb is given up if, at its pace, the remaining cycles would not bring it ahead.
            going = ~has_ended & (state.log_lik + cycles_left * pace > to_beat[search])
            if not going.any():
                break
            state, search, pace = state.take(going), search[going], pace[going]
        return ends

    def judge(self, position: Array, log_lik: float) -> _End:
        if not math.isfinite(log_lik) or collapse.has_collapsed(self.twin, position):
            return _NOTHING
        return _End(not collapse.is_spurious(self.twin, position), log_lik, position)

    def _em_step(self, positions: Array) -> tuple[Array, Array]:
        self.budget.spend(1, len(positions))
        return self.twin.em_step(positions)


@dataclass(frozen=True)
class _Units:
    """The likelihood of a network, which is climbed by its gradient."""

    twin: Network
    budget: _Budget

    def propose(self, best: _End, rng: np.random.Generator) -> Array:
        if best is not _NOTHING:
            return self.twin.replace_unit(best.position, _STARTS, rng)
        # A trace of the prior keeps the early steps from the edges, where a climb would stall.
        density = _with_prior(self.twin, 0.01)
        return _climb(density, self.twin.starts(_STARTS, rng), _ROUGH_STEPS).position

    def climb(self, starts: Sequence[Array], bests: Sequence[_End]) -> list[list[_End]]:
        self.budget.spend(_ROUGH_STEPS, sum(map(len, starts)))
        climbs = (_climb(self.twin.likelihood, own, _ROUGH_STEPS) for own in starts)
        return [list(map(self.judge, ends.position, ends.height.tolist())) for ends in climbs]

    def judge(self, position: Array, log_lik: float) -> _End:
        if not math.isfinite(log_lik) or self.twin.has_collapsed(position):
            return _NOTHING
        return _End(not self.twin.is_spurious(position), log_lik, position)


def _climb(density: LogDensity, starts: Array, steps: int) -> peaks.Ends:
    """Return the ends of climbs by L-BFGS, highest first."""
    return peaks.climb(density, starts, np.ones(starts.shape[1]), steps)


def _with_prior(twin: NumpyDensity, share: float) -> LogDensity:
    def density(positions: Array) -> tuple[Array, Array]:
        (total, slope), (prior, pull) = twin.likelihood(positions), twin.prior(positions)
        return total + share * prior, slope + share * pull

    return density
