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
from slt_stan.inference.target import Points, Target, centre_and_scale, make_tempered_density
from slt_stan.results import UnsampledPrior

NO_START = (
    "The likelihood is zero at nearly every draw from the prior, so there is nowhere to start. "
    "Raise iter_sampling, or move the prior to where the data are possible."
)
_LEARNT_POINTS = 1500  # of each half
_MOST_SETTLING = 4  # runs thrown away at one rung, while the chains still drift
_SWEEPS = 8
_FEWEST_POSSIBLE = 8  # draws of the prior with a likelihood above zero, for a population to start
_DRIFT = 3.5  # standard errors of the chains' mean change, beyond which it is not chance


class Annealing(NamedTuple):
    """The rungs from the prior to the last temperature, with the points at both ends."""

    inv_temps: list[float]
    totals: list[Array]  # of each rung, as (population, draw)
    first: Array  # the draws of the prior, as (population, draw, dimension)
    last: Points


def anneal(target: Target, optima: Array, effort: Effort, size: int) -> Annealing:
    """Return the rungs from the prior to the last temperature, with `size` draws a population.

    Points may jump to `optima`, which are modes at the last temperature.
    """
    populations, stops = effort.populations, effort.stops
    first, points = _draw_prior(target, effort, size)
    inv_temps = [0.0]
    totals = [points.total.reshape(populations, -1)]
    centre, scale = centre_and_scale(points.position)
    modes = (
        peaks.find_distinct(make_tempered_density(target, stops[-1]), optima, scale)
        if len(optima)
        else []
    )
    stepper = _Stepper(target, effort, size)
    while inv_temps[-1] < stops[-1]:
        last = inv_temps[-1]
        beta = bennett.next_inv_temp(points.total, last, stops)
        if len(inv_temps) + 1 >= effort.max_rungs or effort.budget.left < 0:
            beta = stops[-1]
        at_peaks = [peaks.as_mixture(modes, beta / stops[-1], centre, scale)] if modes else []
        points = stepper.advance(points, beta - last, beta, at_peaks)
        inv_temps.append(beta)
        totals.append(points.total.reshape(populations, -1))
    return Annealing(inv_temps, totals, first, points)


def _draw_prior(target: Target, effort: Effort, size: int) -> tuple[Array, Points]:
    """Return draws of the prior, as (population, draw, dimension) and as points.

    There are more than `size` a population where the likelihood is zero at nearly all of them.
    """
    for factor in (1, 8, 64):
        draws = target.prior_draws(effort.populations, size * factor, effort.rng)
        points = target.points(np.concatenate(draws))
        effort.budget.spend(len(points.total))
        possible = np.isfinite(points.total.reshape(effort.populations, -1)).sum(axis=1).min()
        if possible >= _FEWEST_POSSIBLE:
            break
    if not possible:
        raise UnsampledPrior(NO_START)
    return draws, points


class _Stepper:
    """Moves the points to the next temperature, and keeps its mixtures and step size for later."""

    def __init__(self, target: Target, effort: Effort, size: int) -> None:
        self._populations = effort.populations
        self._size = size
        self._rng = effort.rng
        self._budget = effort.budget
        self._mover = Mover(target.points, target.guide().points, effort.rng)
        self._learnt: list[Mixture | None] = [None, None]

    def advance(
        self, points: Points, step: float, inv_temp: float, at_peaks: list[Mixture]
    ) -> Points:
        """Return points at `inv_temp`, from these at `inv_temp − step`."""
        log_weights = step * points.total
        # A larger population has both more chains and longer ones.
        sweeps = max(4, round(_SWEEPS * (self._size / 256) ** 0.4))
        chains = 2 * math.ceil(self._size / (2 * sweeps))  # of each population
        for _ in range(_MOST_SETTLING):
            weights = ImportanceWeights(log_weights).normalised
            kernels = self._learn_kernels(points, weights, inv_temp, at_peaks)
            starts = points.take(self._resample_starts(log_weights, chains))
            points = self._mover.run(starts, inv_temp, kernels, sweeps)
            self._budget.spend(len(points.total))
            if _has_settled(points.total.reshape(-1, sweeps)):
                break
            is_end = np.arange(len(points.total)) % sweeps == sweeps - 1
            log_weights = np.where(is_end, 0, -np.inf)
        return points

    def _resample_starts(self, log_weights: Array, chains: int) -> Array:
        """Return the rows from which each population starts so many chains, among its own."""
        rows = [
            k * len(population) + ImportanceWeights(population).resample(chains, self._rng)
            for k, population in enumerate(log_weights.reshape(self._populations, -1))
        ]
        return np.concatenate(rows)

    def _learn_kernels(
        self, points: Points, weights: Array, inv_temp: float, at_peaks: list[Mixture]
    ) -> list[Kernel]:
        """Return a kernel for each half of the chains, learnt from the other half's points."""
        kernels = []
        for half, other in enumerate(np.array_split(np.arange(len(weights)), 2)[::-1]):
            chosen = resample(weights[other] + 1e-300, _LEARNT_POINTS, self._rng)
            rows, copies = np.unique(chosen, return_counts=True)
            counts = copies / copies.sum() * count_effective(copies) / 2
            some = points.take(other[rows])
            start = self._learnt[half]
            learnt = learning.learn(some.position, counts, start, 1 if start else 3)
            self._learnt[half] = learnt
            whole = Mixture.blend([(1, part) for part in (learnt, *at_peaks)])
            whole = learning.reweight(whole, some.position, counts)
            jumps = Mixture.blend([(1, whole), *((0.15, part) for part in at_peaks)])
            kernels.append(Kernel.of(jumps, whole, some.position, some.score(inv_temp), counts))
        return kernels


def _has_settled(totals: Array) -> bool:
    """Tell whether the log likelihoods, as (chain, sweep), end about where they began.

    Chains drift where a mode has gained mass that the weights could not foresee.
    """
    change = totals[:, -2:].mean(axis=1) - totals[:, 0]
    return bool(abs(change.mean()) <= _DRIFT * change.std() / math.sqrt(len(change)))
