"""Many chains at one temperature, which cross between modes.

Each half moves by what was learnt from the other, and is bridged to that half's proposal.
"""

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from slt_stan.core import Array, mcse
from slt_stan.core.weights import log_sum, resample
from slt_stan.inference import balance, peaks, proposals
from slt_stan.inference.effort import Budget
from slt_stan.inference.mixture import Mixture
from slt_stan.inference.moves import Kernel, Mover
from slt_stan.inference.target import LogDensity, Points, Target, tempered

_CHAINS, _SWEEPS = 256, 16  # of all the populations together; and in one batch
BATCH = _CHAINS * _SWEEPS
_SHAPING_POINTS = 3000  # of each half, and 20 more for each dimension
_REACH = 5.0  # long paths fill the thin ridges of spare components, which jumps miss
_MOST_SETTLING = 5  # rounds
_JUMPS = 5  # that a chain should take before the run, and again in it, to forget the annealing


class Ensemble:
    """A `bridge.Bridgeable`."""

    room = math.inf

    def __init__(
        self,
        target: Target,
        inv_temp: float,
        x: Array,
        populations: int,
        fixed: Sequence[Mixture],
        rng: np.random.Generator,
        budget: Budget,
    ) -> None:
        """They go on from `x`, the populations' points in turn. Each proposal has `fixed` parts."""
        self._density = tempered(target, inv_temp)
        self._refreshed = functools.partial(target.refreshed, inv_temp=inv_temp, rng=rng)
        self._populations, self._fixed, self._rng, self.budget = populations, fixed, rng, budget
        self._points = functools.partial(_points, self._density)
        guide = functools.partial(_points, tempered(target.guide(), inv_temp))
        self._mover, points = Mover(self._points, guide, rng, _REACH), self._points(x)
        self._count = populations * 2 * math.ceil(_CHAINS / populations / 2)
        self._ends = points.take(np.arange(1, self._count + 1) * len(x) // self._count - 1)
        self._recent = [points.take(half) for half in _halves(len(x))]
        self._kernels, self._heights = list[Kernel](), list[Array]()
        self.patience = 1  # the most batches that are spent on those jumps

    @property
    def ends(self) -> Array:
        return self._ends.position

    def visit(self, at_peaks: Mixture, least_log_mass: float) -> None:
        """Send a quarter of the chains to heavy peaks that have few. `adjust` sorts them out."""
        centres = at_peaks.mean
        log_mass = self._density(centres)[0] + at_peaks.log_volume
        is_heavy = log_mass + centres.shape[1] / 2 * math.log(2 * math.pi) > least_log_mass
        near = at_peaks.squares(self._ends.position) < 2 * centres.shape[1]
        if len(centres := centres[is_heavy & (near.mean(axis=1) < 0.25)]):
            rows = np.arange(0, self._count, 4)
            starts = self._points(centres[np.arange(len(rows)) % len(centres)])
            self._ends = self._ends.replaced(rows, starts)
            self.refit(refines=False)
            self._move(3)

    def settle(self) -> None:
        """Until the modes have their shares. Jumps need not fit as well as a bridge's proposal."""
        for _ in range(_MOST_SETTLING):
            self.refit(refines=False)
            self._move(1)
            if not self.adjust():
                break

    def refit(self, *, refines: bool = True) -> None:
        self._kernels = []
        for points in self._recent[::-1]:
            x, score = points.position, points.total_score
            regions = proposals.fitted(self._density, x, self._rng, self._fixed, refines=refines)
            jumps = proposals.with_tails(self._density, regions, x)
            self._kernels.append(Kernel.of(jumps, regions, x, score, np.full(len(x), 0.5)))

    def own(self, count: int) -> Array:
        own, batches = [], max(1, round(count / (self._count * _SWEEPS)))
        if self._heights:  # the first pilot has shown how often jumps are taken
            fewest = min(round(_JUMPS / _SWEEPS / max(self._mover.jump_rate, 0.01)), self.patience)
            if len(self._heights) == 1 and fewest > batches:
                self._move(fewest - 1)
                self.refit()
            batches = max(batches, fewest)
        for points in self._batches(batches):
            self._heights.append(points.total)
            own.append(points.total.copy())
            for kernel, half in zip(self._kernels, _halves(len(points.total)), strict=True):
                own[-1][half] -= kernel.jumps.log_density(points.position[half])
        return self._by_population(own)

    def proposed(self, count: int) -> Array:
        each = (kernel.jumps for kernel in self._kernels)
        return np.hstack(
            [proposals.log_ratios(self._density, q, count // 2, self._rng) for q in each]
        )

    def r_hat(self, count: int) -> float:
        """Of the density's height, between the populations."""
        return mcse.r_hat(self._by_population(self._heights[-count // (self._count * _SWEEPS) :]))

    def adjust(self) -> bool:
        """Move chains from modes that hold too many to those with too few. Whether any were."""
        both = Mixture.blend([(1, kernel.regions) for kernel in self._kernels])
        both = both.weighted(both.weight + 0.5 / len(both))
        points = Points.joined(self._recent)
        drawn = both.draw(len(points.total), self._rng)
        ours, theirs = both.each(points.position), both.each(drawn)
        weights = balance.weights(
            points.total - log_sum(ours),
            ours.argmax(axis=0),
            self._density(drawn)[0] - log_sum(theirs),
            theirs.argmax(axis=0),
        )
        self.budget.spend(len(drawn))
        if not balance.needs_resampling(weights, self._count):
            return False
        # In random order, so that every population is alike again.
        self._ends = points.take(self._rng.permutation(resample(weights, self._count, self._rng)))
        self._move(2)
        return True

    def draws(self, count: int) -> tuple[Array, Array]:
        """The positions, as (population, draw, dimension), and their modes, the heaviest first."""
        thin = 2 if self._mover.jump_rate > 0.6 else 4  # so that one is worth about one of NUTS
        batches = math.ceil(thin * count * self._populations / (self._count * _SWEEPS))
        with np.errstate(all="ignore"):
            kept = [points.take(slice(thin - 1, None, thin)) for points in self._batches(batches)]
            x = self._by_population([points.position for points in kept])[:, :count]
            heights = self._by_population([points.total for points in kept])[:, :count].ravel()
            region = self._kernels[0].regions.each(np.concatenate(x)).argmax(axis=0)
            mode = peaks.mode_numbers(self._density, np.concatenate(x), heights, region)
        return x, mode.reshape(x.shape[:2])

    def _move(self, batches: int) -> None:
        for _ in self._batches(batches):
            pass

    def _batches(self, batches: int) -> Iterator[Points]:
        """Each holds its states chain by chain. Some of them are kept to learn from."""
        wanted = _SHAPING_POINTS + 20 * self._ends.position.shape[1]
        stride = min(max(1, batches * _SWEEPS * self._count // (2 * wanted)), batches * _SWEEPS)
        kept: tuple[list[Points], list[Points]] = [], []
        for batch in range(batches):
            self._ends = self._points(self._refreshed(self._ends.position))
            points = self._mover.run(self._ends, 1, self._kernels, _SWEEPS)
            sweep = np.arange(len(points.total)) % _SWEEPS + 1
            self._ends = points.take(sweep == _SWEEPS)
            is_kept = (batch * _SWEEPS + sweep) % stride == 0
            for parts, half in zip(kept, _halves(len(sweep)), strict=True):
                parts.append(points.take(half[is_kept[half]]))
            self.budget.spend(len(sweep))
            yield points
        self._recent = [Points.joined(parts) for parts in kept]

    def _by_population(self, batches: list[Array]) -> Array:
        rest = batches[0].shape[1:]
        by_chain = np.hstack([values.reshape(self._count, -1, *rest) for values in batches])
        return by_chain.reshape(self._populations, -1, *rest)


def _points(density: LogDensity, x: Array) -> Points:
    """At one temperature the prior is not needed apart, which saves evaluating it."""
    height, score = density(x)
    return Points(x, np.zeros(len(x)), height, np.zeros_like(x), score)


def _halves(count: int) -> list[Array]:
    return np.array_split(np.arange(count), 2)
