"""Carry populations of points from the prior down to a temperature.

Waste-free sequential Monte Carlo (Dau and Chopin 2022, JRSS B 84, 114-148): at each rung a few
starts are resampled, and every state of their chains is kept. Populations never exchange points, so
their scatter gives the error. A population's points stand together, chain by chain.
"""

import math
from typing import NamedTuple

import numpy as np

from slt_stan.core import Array, bennett
from slt_stan.core.weights import ImportanceWeights, count_effective, resample
from slt_stan.inference import learning, peaks
from slt_stan.inference.effort import Effort
from slt_stan.inference.mixture import Mixture
from slt_stan.inference.moves import Kernel, Mover
from slt_stan.inference.target import Points, Target, centre_and_scale, tempered
from slt_stan.results import UnsampledPrior

NO_START = (
    "The likelihood is zero at nearly every draw from the prior, so there is nowhere to start. "
    "Raise iter_sampling, or move the prior to where the data are possible."
)
_LEARNT_POINTS = 1500  # of each half
_MOST_SETTLING = 4  # runs thrown away at one rung, while the chains still drift
_SWEEPS = 8


class Annealing(NamedTuple):
    inv_temps: list[float]
    totals: list[Array]  # of each rung, as (population, draw)
    first: Array  # the draws of the prior, as (population, draw, dimension)
    last: Points


def anneal(target: Target, tops: Array, effort: Effort, size: int) -> Annealing:
    """From the prior to the last temperature, with `size` draws for each population and rung.
    Points may jump to `tops`, which are peaks at that temperature."""
    populations, stops, budget = effort.populations, effort.stops, effort.budget
    for factor in (1, 8, 64):
        first = target.prior_draws(populations, size * factor, effort.rng)
        points = target.points(np.concatenate(first))
        budget.spend(len(points.total))
        totals = [points.total.reshape(populations, -1)]
        if (possible := np.isfinite(totals[0]).sum(axis=1).min()) >= 8:
            break
    if not possible:
        raise UnsampledPrior(NO_START)
    prior, inv_temps = centre_and_scale(points.position), [0.0]
    found = peaks.distinct(tempered(target, stops[-1]), tops, prior[1]) if len(tops) else []
    stepper = _Stepper(target, effort, size)
    while (last := inv_temps[-1]) < stops[-1]:
        beta = bennett.next_inv_temp(points.total, last, stops)
        beta = stops[-1] if len(inv_temps) + 1 >= effort.max_rungs or budget.left < 0 else beta
        at_peaks = [peaks.as_mixture(found, beta / stops[-1], *prior)] if found else []
        points = stepper.advance(points, beta - last, beta, at_peaks)
        inv_temps.append(beta)
        totals.append(points.total.reshape(populations, -1))
    return Annealing(inv_temps, totals, first, points)


class _Stepper:
    """Moves the points to the next temperature, and keeps its mixtures and step size for later."""

    def __init__(self, target: Target, effort: Effort, size: int) -> None:
        self._count, self._size, self._rng, self._budget = (
            effort.populations,
            size,
            effort.rng,
            effort.budget,
        )
        self._mover = Mover(target.points, target.guide().points, effort.rng)
        self._learnt: list[Mixture | None] = [None, None]

    def advance(
        self, points: Points, step: float, inv_temp: float, at_peaks: list[Mixture]
    ) -> Points:
        log_weights, size = step * points.total, self._size
        # A larger population has both more chains and longer ones.
        sweeps = max(4, round(_SWEEPS * (size / 256) ** 0.4))
        for _ in range(_MOST_SETTLING):
            kernels = self._kernels(
                points, ImportanceWeights(log_weights).normalised, inv_temp, at_peaks
            )
            rows = [
                k * len(own)
                + ImportanceWeights(own).resample(2 * -(-size // (2 * sweeps)), self._rng)
                for k, own in enumerate(log_weights.reshape(self._count, -1))
            ]
            points = self._mover.run(points.take(np.concatenate(rows)), inv_temp, kernels, sweeps)
            self._budget.spend(len(points.total))
            # Chains drift where a mode has gained mass that the weights could not foresee.
            chains = points.total.reshape(-1, sweeps)
            change = chains[:, -2:].mean(axis=1) - chains[:, 0]
            if abs(change.mean()) <= 3.5 * change.std() / math.sqrt(len(change)):
                break
            log_weights = np.where(np.arange(chains.size) % sweeps == sweeps - 1, 0, -np.inf)
        return points

    def _kernels(
        self, points: Points, weights: Array, inv_temp: float, at_peaks: list[Mixture]
    ) -> list[Kernel]:
        kernels = []
        for half, other in enumerate(np.array_split(np.arange(len(weights)), 2)[::-1]):
            chosen = resample(weights[other] + 1e-300, _LEARNT_POINTS, self._rng)
            rows, copies = np.unique(chosen, return_counts=True)
            counts = copies / copies.sum() * count_effective(copies) / 2
            some, start = points.take(other[rows]), self._learnt[half]
            learnt = learning.learn(some.position, counts, start, 1 if start else 3)
            self._learnt[half] = learnt
            whole = Mixture.blend([(1, part) for part in (learnt, *at_peaks)])
            whole = learning.reweighted(whole, some.position, counts)
            jumps = Mixture.blend([(1, whole), *((0.15, part) for part in at_peaks)])
            kernels.append(Kernel.of(jumps, whole, some.position, some.score(inv_temp), counts))
        return kernels
