"""Carry populations of points from the prior down to a temperature.

Waste-free sequential Monte Carlo (Dau and Chopin 2022, JRSS B 84, 114-148): at each rung a few
starts are resampled, and every state of their chains is kept. Populations never exchange points, so
their scatter gives the error. A population's points stand together, chain by chain.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from slt_stan.core import Array, bennett
from slt_stan.population import learning, peaks, proposals
from slt_stan.population.mixture import Mixture, effective_size, normalised, resample
from slt_stan.population.moves import Kernel, Mover
from slt_stan.population.prior import Direct, Prior
from slt_stan.population.target import Points, Target, tempered
from slt_stan.results import UnsampledPrior

_WIDE_DRAWS = 16_000  # of the prior, which find thin basins
_LEARNT_POINTS = 3000
_MOST_SETTLING = 4  # runs thrown away at one rung, while the chains still drift
_SWEEPS = 8
_RUGGED = 6  # peaks of different heights


@dataclass(frozen=True)
class Descent:
    inv_temps: list[float]
    totals: list[Array]  # of each rung, as (population, draw)
    last: Points


class Sampler:
    def __init__(
        self,
        target: Target,
        populations: int,
        seed: int,
        spend: Callable[[int], object],
        prior: Direct | None = None,
    ) -> None:
        """`spend` is told of every batch of draws. Whoever gives the `prior` also sets `peaks`."""
        self.target, self.populations, self.spend = target, populations, spend
        self.rng = np.random.default_rng([seed, 7])
        self.prior = prior or Prior(target, populations, self.rng)
        self.peaks: list[peaks.Peak] = []
        self._mover = Mover(target, self.rng)
        self._learnt: list[Mixture | None] = [None, None]
        self._warm: list[Mixture] = []
        self._has_searched = prior is not None
        self._fewest_from_prior = 0 if prior else _WIDE_DRAWS // populations

    def descend(
        self, stops: Sequence[float], size: int, must_end: Callable[[int], bool]
    ) -> Descent:
        """`size` draws for each population and rung, with a rung at every stop.

        `must_end` is given the number of rungs so far; if it says so, the next is the last.
        """
        points = self._prior_draws(max(size, self._fewest_from_prior))
        if not self._has_searched:
            self._search(points)
        self._learnt = [None, None]
        inv_temps, totals = [0.0], [self.by_population(points.total)]
        while (last := inv_temps[-1]) < stops[-1]:
            stop = next(beta for beta in stops if beta > last)
            step = bennett.next_step(points.total, stop - last)
            beta = stop if 1.3 * step >= stop - last else last + step
            beta = stops[-1] if must_end(len(inv_temps)) else beta
            points = self._advance(points, beta - last, beta, size)
            inv_temps.append(beta)
            totals.append(self.by_population(points.total))
            if beta < stops[-1] / 3:
                self._warm = list(filter(None, self._learnt[1:]))
        return Descent(inv_temps, totals, points)

    def proposal(self, points: Points, inv_temp: float) -> tuple[Mixture, bool]:
        """One for the density that `points` are of. Also whether that showed a new, heavy peak."""
        x = points.position[:: -(-len(points.total) // _LEARNT_POINTS)]
        density, before = tempered(self.target, inv_temp), self.peaks
        # The wider parts keep the weights bounded, and reach what the populations have lost.
        fixed = [*self._at_peaks(inv_temp), *self._warm]
        proposal, misfits = proposals.refined(
            density, x, len(x) / 3, self.rng, fixed, self._learnt[1]
        )
        starts = np.vstack([misfits, x[:: -(-len(x) // 8)]])
        self.peaks = peaks.find(self.target.joint, starts, self.prior.scale, before)
        old = {id(peak) for peak in before}
        masses = normalised(np.array([peak.log_mass for peak in self.peaks] or [0.0]))
        new = sum(m for m, peak in zip(masses, self.peaks, strict=False) if id(peak) not in old)
        is_new = new > 0.02 and peaks.copies(self.peaks) <= 6
        return proposals.with_tails(density, proposal, x), is_new

    def renewed(self, points: Points, inv_temp: float, jumps: Mixture, size: int) -> Points:
        """`size` further draws for each population, at the same temperature."""
        weights = np.full(len(points.total), 1 / len(points.total))
        kernels = [
            Kernel(jumps, kernel.regions, kernel.metric)
            for kernel in self._kernels(points, weights, inv_temp, rounds=0)
        ]
        return self._run(points, np.zeros(len(weights)), inv_temp, kernels, size)

    def by_population(self, values: Array) -> Array:
        return values.reshape(self.populations, -1, *values.shape[1:])

    def _prior_draws(self, count: int) -> Points:
        for factor in (1, 10):
            points = self.prior.draws(count * factor)
            self.spend(len(points.total))
            if np.isfinite(self.by_population(points.total)).sum(axis=1).min() >= 5:
                break
        if not np.isfinite(self.by_population(points.total)).any(axis=1).all():
            raise UnsampledPrior(
                "The likelihood is zero at nearly every draw from the prior, so there is nowhere "
                "to start. Raise iter_sampling, or move the prior to where the data are possible."
            )
        return points

    def _search(self, prior: Points) -> None:
        centre, scale, joint = self.prior.centre, self.prior.scale, self.target.joint
        _, distinct = np.unique(prior.total, return_index=True)
        starts = [
            prior.position[distinct[-16:]],
            prior.position[:: -(-len(prior.total) // 8)],
            peaks.spread_starts(centre, scale, self.rng),
        ]
        self.peaks = peaks.find(joint, np.vstack(starts), scale, [])
        if len({round(peak.height, 2) for peak in self.peaks}) >= _RUGGED:
            self.peaks = peaks.find(joint, self._best_of_many(), scale, self.peaks)
        searched = 0
        for _ in range(3):
            if len(self.peaks) in (searched, peaks.MAX_PEAKS):
                break
            # A change of sign is the commonest way from one mode to another.
            mirrored = [2 * centre - peak.position for peak in self.peaks[:4]]
            some = prior.take(distinct[np.isfinite(prior.total[distinct])])
            odd = peaks.unexplained(
                self.peaks, some.position, some.density(1), some.score(1), scale
            )
            searched = len(self.peaks)
            starts = [np.array(mirrored), odd, *self._near_the_peaks()]
            self.peaks = peaks.find(joint, np.vstack(starts), scale, self.peaks)
        self._has_searched = True

    def _near_the_peaks(self) -> list[Array]:
        """A spike can hide beside a wide peak: at the likelihood's own maximum, or close by."""
        scale, heaviest = self.prior.scale, self.peaks[:4]

        def likelihood(positions: Array) -> tuple[Array, Array]:
            points = Points.at(self.target, positions)
            return points.total, points.total_score

        maxima, _ = peaks.climb(likelihood, np.array([p.position for p in heaviest]), scale, 30)
        around = peaks.as_mixture(heaviest, 1, self.prior.centre, scale)
        closer = (Mixture(around.weight, around.mean, around.root / k) for k in (3, 10, 30))
        x = np.vstack([part.draw(500, self.rng) for part in closer])
        return [maxima, peaks.unexplained(self.peaks, x, *self.target.joint(x), scale)[::3]]

    def _best_of_many(self) -> Array:
        """Where there are many peaks, the highest may have a very thin basin."""
        assert isinstance(self.prior, Prior)
        best = []
        for _ in range(6):
            drawn = self.prior.proposal.draw(_WIDE_DRAWS, self.rng)
            best.append(drawn[np.argsort(self.target.joint(drawn)[0])[-12:]])
            self.spend(_WIDE_DRAWS)
        return np.vstack(best)

    def _advance(self, points: Points, step: float, inv_temp: float, size: int) -> Points:
        log_weights = step * points.total
        for _ in range(_MOST_SETTLING):
            kernels = self._kernels(points, normalised(log_weights), inv_temp)
            points = self._run(points, log_weights, inv_temp, kernels, size)
            # Chains drift where a mode has gained mass that the weights could not foresee.
            chains = points.total.reshape(-1, _sweeps(size))
            change = chains[:, -2:].mean(axis=1) - chains[:, 0]
            if abs(change.mean()) <= 3.5 * change.std() / math.sqrt(len(change)):
                break
            log_weights = np.where(
                np.arange(chains.size) % chains.shape[1] == chains.shape[1] - 1, 0, -np.inf
            )
        return points

    def _run(
        self, points: Points, log_weights: Array, inv_temp: float, kernels: list[Kernel], size: int
    ) -> Points:
        sweeps, grouped = _sweeps(size), self.by_population(log_weights)
        rows = [
            k * len(own) + resample(normalised(own), 2 * -(-size // (2 * sweeps)), self.rng)
            for k, own in enumerate(grouped)
        ]
        moved = self._mover.run(points.take(np.concatenate(rows)), inv_temp, kernels, sweeps)
        self.spend(len(moved.total))
        return moved

    def _kernels(
        self, points: Points, weights: Array, inv_temp: float, rounds: int = 1
    ) -> list[Kernel]:
        kernels = []
        for half, other in enumerate(np.array_split(np.arange(len(weights)), 2)[::-1]):
            own = weights[other] + 1e-300
            rows, copies = np.unique(
                resample(own, _LEARNT_POINTS // 2, self.rng), return_counts=True
            )
            counts = copies / copies.sum() * effective_size(copies) / 2
            some, start = points.take(other[rows]), self._learnt[half]
            learnt = learning.learn(some.position, counts, start, rounds if start else 3)
            self._learnt[half] = whole = learnt
            if at_peaks := self._at_peaks(inv_temp):
                whole = Mixture.blend([(1, learnt), (1, at_peaks[0])])
            whole = learning.reweighted(whole, some.position, counts)
            jumps = Mixture.blend([(1, whole), *((0.15, part) for part in at_peaks)])
            kernels.append(Kernel.of(jumps, whole, some.position, some.score(inv_temp), counts))
        return kernels

    def _at_peaks(self, inv_temp: float) -> list[Mixture]:
        if not self.peaks:
            return []
        return [peaks.as_mixture(self.peaks, inv_temp, self.prior.centre, self.prior.scale)]


def _sweeps(size: int) -> int:
    """A larger population has both more chains and longer ones."""
    return max(4, round(_SWEEPS * (size / 256) ** 0.4))
