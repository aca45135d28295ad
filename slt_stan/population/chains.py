"""Many chains at one temperature. Each half moves by what was learnt from the other."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from slt_stan.core import Array
from slt_stan.population import balance, modes, proposals
from slt_stan.population.labels import Labelled
from slt_stan.population.mixture import Mixture, log_sum, resample
from slt_stan.population.moves import Kernel, Mover
from slt_stan.population.target import Points, tempered

T = TypeVar("T")

_CHAINS, SWEEPS = 256, 16  # of all the populations together; and in one batch
_SHAPING_POINTS = 3000  # of each half, and 20 more for each dimension
_PROPOSED_FOR_EACH = 3  # of the chains' draws
_THIN = 4  # sweeps for each draw of a fit, which makes one worth about one of NUTS
_REACH = 5.0  # long paths fill the thin ridges of spare components, which jumps miss
_MOST_SETTLING = 5  # rounds


class Round(NamedTuple):
    """Log density − log proposal, at the chains' draws and at fresh ones."""

    own: Array  # (population, draw)
    proposed: Array
    totals: Array


class Chains:
    def __init__(
        self,
        target: Labelled,
        inv_temp: float,
        points: Points,
        populations: int,
        at_peaks: Mixture | None,
        rng: np.random.Generator,
        spend: Callable[[int], object],
    ) -> None:
        """They go on from `points`, which are those of the populations in turn."""
        self._target, self._inv_temp, self._populations = target, inv_temp, populations
        self._density, self._mover = tempered(target, inv_temp), Mover(target, rng, _REACH)
        self._at_peaks, self._rng, self.spend = at_peaks, rng, spend
        self.count = populations * 2 * math.ceil(_CHAINS / populations / 2)
        self._ends = points.take(np.arange(1, self.count + 1) * len(points.total) // self.count - 1)
        self._recent = [points.take(half) for half in _halves(len(points.total))]
        self._kernels: list[Kernel] = []

    def visit_peaks(self, least_log_mass: float) -> None:
        """Send a quarter of the chains to heavy ones that have few. `settle` sorts them out."""
        if not self._at_peaks:
            return
        centres = self._at_peaks.mean
        log_mass = self._density(centres)[0] + self._at_peaks.log_volume
        is_heavy = log_mass + centres.shape[1] / 2 * math.log(2 * math.pi) > least_log_mass
        near = self._at_peaks.squares(self._ends.position) < 2 * centres.shape[1]
        if len(centres := centres[is_heavy & (near.mean(axis=1) < 0.25)]):
            rows = np.arange(0, self.count, 4)
            starts = Points.at(self._target, centres[np.arange(len(rows)) % len(centres)])
            self._ends = self._ends.replaced(rows, starts)
            self.move(1)
            self._advance(2, lambda points: None)

    def settle(self, run: Callable[[int], T]) -> T | None:
        """`run` until the modes have their shares. Returns its result, if once was enough."""
        for attempt in range(_MOST_SETTLING):
            found = run(1 + (attempt > 0))
            if not self.rebalance():
                return None if attempt else found
        return None

    def move(self, batches: int) -> None:
        self._learn(trials=1)  # jumps need not fit as well as a bridge's proposal
        self._advance(batches, lambda points: None)

    def bridged(self, batches: int) -> Round:
        own, proposed, totals = list[Array](), list[Array](), list[Array]()

        def weigh(points: Points) -> None:
            ratios = points.density(self._inv_temp).copy()
            for kernel, half in zip(self._kernels, _halves(len(ratios)), strict=True):
                ratios[half] -= kernel.jumps.log_density(points.position[half])
                count = _PROPOSED_FOR_EACH * len(half)
                proposed.append(proposals.log_ratios(self._density, kernel.jumps, count, self._rng))
                self.spend(count)
            own.append(ratios)
            totals.append(points.total)

        self._learn()
        self._advance(batches, weigh)
        return Round(
            self._by_population(own), np.concatenate(proposed), self._by_population(totals)
        )

    def rebalance(self) -> bool:
        """Move chains from modes that hold too many to those with too few. Whether any were."""
        both = Mixture.blend([(1, kernel.regions) for kernel in self._kernels])
        both = both.weighted(both.weight + 0.5 / len(both))
        points = Points.joined(self._recent)
        drawn = both.draw(len(points.total), self._rng)
        ours, theirs = both.each(points.position), both.each(drawn)
        weights = balance.weights(
            points.density(self._inv_temp) - log_sum(ours),
            ours.argmax(axis=0),
            self._density(drawn)[0] - log_sum(theirs),
            theirs.argmax(axis=0),
        )
        self.spend(len(drawn))
        if np.abs(weights - 1).mean() < 0.2 and (weights < 0.02).mean() < 0.5 / self.count:
            return False
        # In random order, so that every population is alike again.
        rows = self._rng.permutation(resample(weights, self.count, self._rng))
        self._ends = points.take(rows)
        self._advance(2, lambda points: None)
        return True

    def draws(self, count: int) -> tuple[Array, Array]:
        """The positions, as (population, draw, dimension), and the mode of each."""
        positions, heights = list[Array](), list[Array]()

        def keep(points: Points) -> None:
            kept = points.take(slice(_THIN - 1, None, _THIN))
            positions.append(kept.position)
            heights.append(kept.density(self._inv_temp))

        with np.errstate(all="ignore"):
            self._advance(
                math.ceil(_THIN * count * self._populations / (self.count * SWEEPS)), keep
            )
            x, height = (self._by_population(values)[:, :count] for values in (positions, heights))
            regions = self._kernels[0].regions
            mode = modes.labels(self._density, regions, np.concatenate(x), height.ravel())
        return x, mode.reshape(height.shape)

    def _learn(self, trials: int = 3) -> None:
        fixed = [self._at_peaks] if self._at_peaks else []
        self._kernels = []
        for points in self._recent[::-1]:
            x, score = points.position, points.score(self._inv_temp)
            regions, _ = proposals.refined(
                self._density, x, len(x) / 2, self._rng, fixed, trials=trials
            )
            jumps = proposals.with_tails(self._density, regions, x)
            self._kernels.append(Kernel.of(jumps, regions, x, score, np.full(len(x), 0.5)))

    def _advance(self, batches: int, each: Callable[[Points], object]) -> None:
        """`each` sees every batch, chain by chain. Some of them are kept to learn from."""
        wanted = _SHAPING_POINTS + 20 * self._ends.position.shape[1]
        stride = min(max(1, batches * SWEEPS * self.count // (2 * wanted)), batches * SWEEPS)
        kept: tuple[list[Points], list[Points]] = [], []
        for batch in range(batches):
            # No other move reaches a rare labelling, which would drain and raise the free energy.
            self._ends = self._target.points(
                self._target.relabelled(self._ends.position, self._rng)
            )
            points = self._mover.run(self._ends, self._inv_temp, self._kernels, SWEEPS)
            sweep = np.arange(len(points.total)) % SWEEPS + 1
            self._ends = points.take(sweep == SWEEPS)
            is_kept = (batch * SWEEPS + sweep) % stride == 0
            for parts, half in zip(kept, _halves(len(sweep)), strict=True):
                parts.append(points.take(half[is_kept[half]]))
            self.spend(len(sweep))
            each(points)
        self._recent = [Points.joined(parts) for parts in kept]

    def _by_population(self, batches: list[Array]) -> Array:
        rest = batches[0].shape[1:]
        by_chain = np.hstack([values.reshape(self.count, -1, *rest) for values in batches])
        return by_chain.reshape(self._populations, -1, *rest)


def _halves(count: int) -> list[Array]:
    return np.array_split(np.arange(count), 2)
