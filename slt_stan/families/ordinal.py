"""Ordinal items of a factor model: each is a normal variable, of which only an interval is seen.

The exact likelihood has an integral for each person, and is too dear to sample. A normal factor
model stands in for it. That one is given the polychoric correlations, with as much more noise in
each variable as its intervals hide, and it is made to equal the ordinal likelihood at its maximum.
"""

import itertools
import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import integrate, stats
from scipy.special import gammaln, ndtr, ndtri

from slt_stan.core import Array
from slt_stan.dataset import Table
from slt_stan.families.densities import intervals
from slt_stan.families.densities.patterns import Patterns
from slt_stan.families.densities.rows import distinct
from slt_stan.families.items.kind import moments
from slt_stan.results import InputError

MAX_POINTS = 11  # of a scale, which then runs from 0 to 10
NOTE = (
    "The likelihood of ordinal items is approximated by a normal one. The MCSE does not include "
    "the error of that."
)
NO_TERMS = (
    "Ordinal items are fitted from their polychoric correlations, so no person has a term: WAIC, "
    "LOO, ν and the Bayes and Gibbs errors cannot be had. Use the free energy, or ordinal=False."
)

_FEWEST_FOR_A_POINT = 3  # people, on average; with fewer, a measurement has as few values
_LEAST_OVERLAP = 0.5  # of the people that two items would share, if each were missed by chance
_MOST_SELECTED = 4  # standard errors; gaps that fall by chance give under 1 on average
_FAR = 10.0  # sds, at which the first and the last interval end
_NARROW = 1e-3  # sds: the width of the interval that stands for a measurement
_ANGLES = np.linspace(-1.56, 1.56, 521)  # the arcsines of the correlations that are tried
_LEAST_CHANCE = 1e-12  # of a cell, below which its integral has no digits
_LEAST_UNIQUENESS = 0.005  # as in R's factanal


def find_items(y: Table, weights: Array) -> Array:
    """Return a flag for each column that has so few different values as to be ordinal."""
    counts = np.array([len(np.unique(column[~np.isnan(column)])) for column in y.values.T])
    return np.asarray(counts <= min(MAX_POINTS, weights.sum() / _FEWEST_FOR_A_POINT))


def why_not(y: Table, weights: Array) -> str:
    """Return why these columns cannot be taken as ordinal, or nothing if they can."""
    if not find_items(y, weights).any():
        return (
            f"No column of y has at most {MAX_POINTS} different values that several people share."
        )
    is_seen = ~np.isnan(y.values)
    together = (is_seen.T * weights) @ is_seen / weights.sum()
    is_rare = together < _LEAST_OVERLAP * np.outer(np.diag(together), np.diag(together))
    is_unfit = is_rare | (_measure_selection(y.values, weights) > _MOST_SELECTED)
    if not is_unfit.any():
        return ""
    first, second = (y.columns[k] for k in np.argwhere(is_unfit)[0])
    return (
        f"The people who have both {first!r} and {second!r} are too few, or too unlike the others, "
        "for a polychoric correlation. So the items can only be taken as numbers."
    )


def _measure_selection(y: Array, weights: Array) -> Array:
    """Return how far a column's mean or spread moves among the people who have another.

    It is (column, other), in standard errors. Correlations that are taken pair by pair would be
    biased by such gaps, as where an answer decides which questions follow.
    """
    is_seen = ~np.isnan(y)
    together = np.maximum((is_seen.T * weights) @ is_seen, 1)
    shifts = []
    for _ in ("mean", "spread"):
        mean, sd = moments(y, weights)
        z = (y - mean) / np.maximum(sd, 1e-6 * np.abs(mean) + 1e-300)
        shifts.append(np.abs((np.nan_to_num(z).T * weights) @ is_seen) / np.sqrt(together))
        y = np.abs(z)
    return np.asarray(np.maximum(*shifts))


@dataclass(frozen=True)
class Scale:
    """One column: its different values, and the standard normal interval that each stands for."""

    values: Array
    counts: Array  # of people
    low: Array
    high: Array
    codes: Array  # each row's place among the values, or −1
    is_ordinal: bool
    log_jacobian: float  # from the chances of a measurement's intervals to its densities

    @classmethod
    def of(cls, column: Array, weights: Array, is_ordinal: bool) -> Self:
        """Return an ordinal item with its thresholds at its shares, or else a measurement."""
        is_seen = ~np.isnan(column)
        codes = np.full(len(column), -1)
        values, codes[is_seen] = np.unique(column[is_seen], return_inverse=True)
        counts = np.bincount(codes[is_seen], weights[is_seen])
        if is_ordinal:
            edges = np.r_[-_FAR, ndtri(counts.cumsum()[:-1] / counts.sum()), _FAR]
            return cls(values, counts, edges[:-1], edges[1:], codes, True, 0.0)
        (mean,), (sd,) = moments(values[:, None], counts)
        z, log_jacobian = (values - mean) / sd, -counts.sum() * math.log(_NARROW * sd)
        return cls(values, counts, z - _NARROW / 2, z + _NARROW / 2, codes, False, log_jacobian)

    @property
    def scores(self) -> Array:
        """The mean of the normal variable within each interval."""
        if not self.is_ordinal:
            return np.asarray((self.low + self.high) / 2)
        shares = self.counts / self.counts.sum()
        return np.asarray((stats.norm.pdf(self.low) - stats.norm.pdf(self.high)) / shares)

    @property
    def reliability(self) -> float:
        """The share of the normal variable's variance that its intervals show."""
        return float(np.average(self.scores**2, weights=self.counts))

    def read(self, z: Array) -> Array:
        """Return an item's answers for these values of its normal variable, or else just those."""
        return self.values[np.searchsorted(self.high[:-1], z)] if self.is_ordinal else z


@dataclass(frozen=True)
class Ordinal:
    """The columns as intervals, with the statistics of the normal model that stands in for them."""

    scales: list[Scale]
    weights: Array
    patterns: Patterns
    blur: Array  # the variance that the stand-in adds to each normal variable

    @classmethod
    def of(cls, y: Table, weights: Array) -> Self:
        """Return the data's intervals. Raise if they have no ordinal item, or too many gaps."""
        reason = why_not(y, weights)
        if reason:
            raise InputError(f"{reason} Leave out ordinal=True.")
        flags = find_items(y, weights)
        answered = weights @ ~np.isnan(y.values)
        n = answered.mean()
        scales = [Scale.of(c, weights, flag) for c, flag in zip(y.values.T, flags, strict=True)]
        # A correlation is then as well known in the stand-in as in the data, if it is weak.
        blur = np.maximum(n / (answered * [scale.reliability for scale in scales]) - 1, 0)
        covariance = np.diag(1 + blur)
        for (j, first), (k, second) in itertools.combinations(enumerate(scales), 2):
            covariance[j, k] = covariance[k, j] = _correlate(first, second, weights)
        # Correlations that are found pair by pair need not belong to any one matrix.
        values, vectors = np.linalg.eigh(covariance)
        covariance = (vectors * np.maximum(values, _LEAST_UNIQUENESS)) @ vectors.T
        return cls(scales, weights, Patterns.of_moments(0 * blur, covariance, n), blur)

    @property
    def extra_parameters(self) -> int:
        """How many more thresholds there are than the means and sds that they replace."""
        return sum(len(scale.values) - 3 for scale in self.scales if scale.is_ordinal)

    def standardise(self, covariance: Array, noise: Array) -> tuple[Array, Array]:
        """Return the normal variables' loadings and uniquenesses, from a fit of the stand-in."""
        values, vectors = np.linalg.eigh(covariance - np.diag(noise))
        is_factor = values > 1e-9
        loadings = vectors[:, is_factor] * np.sqrt(values[is_factor])
        common = (loadings**2).sum(axis=1)
        unique = np.maximum(noise - self.blur, _LEAST_UNIQUENESS)
        return loadings / np.sqrt(common + unique)[:, None], unique / (common + unique)

    def compute_log_lik(self, loadings: Array, uniqueness: Array) -> float:
        """Return the ordinal log likelihood, with the thresholds at the items' shares."""
        codes = np.column_stack([scale.codes for scale in self.scales])
        rows, counts, _ = distinct(codes, self.weights)
        pairs = list(zip(self.scales, rows.T, strict=True))
        low = np.column_stack([np.r_[scale.low, -_FAR][each] for scale, each in pairs])
        high = np.column_stack([np.r_[scale.high, _FAR][each] for scale, each in pairs])
        log_chances = intervals.compute_log_chances(low, high, loadings, uniqueness)
        return float(counts @ log_chances + sum(scale.log_jacobian for scale in self.scales))

    def compute_log_occam(self) -> float:
        """Return the log of the thresholds' Occam factor, over that of the stand-in's parameters.

        The shares of an item's answers have a uniform prior. The stand-in has a mean and a log sd
        in their place, with standard normal priors.
        """
        total = 0.0
        for scale, blur in zip(self.scales, self.blur, strict=True):
            if scale.is_ordinal:
                counts, n = scale.counts, scale.counts.sum()
                total += gammaln(counts + 1).sum() + gammaln(len(counts)) - gammaln(n + len(counts))
                total -= counts @ np.log(counts / n)
                total -= math.log((1 + blur) ** 1.5 / (math.sqrt(2) * self.patterns.counts[0]))
        return float(total)

    def draw(self, loadings: Array, uniqueness: Array, n: int, rng: np.random.Generator) -> Array:
        """Return n new people, as (person, column), with any measurements standardised."""
        z = rng.standard_normal((n, loadings.shape[1])) @ loadings.T
        z += np.sqrt(uniqueness) * rng.standard_normal(z.shape)
        return np.column_stack([s.read(each) for s, each in zip(self.scales, z.T, strict=True)])


def _correlate(first: Scale, second: Scale, weights: Array) -> float:
    """Return the correlation of two columns' normal variables, from the people who have both."""
    is_pair = (first.codes >= 0) & (second.codes >= 0)
    rows, columns, people = first.codes[is_pair], second.codes[is_pair], weights[is_pair]
    if not (first.is_ordinal and second.is_ordinal):
        # The polyserial correlation (Olsson, Drasgow and Dorans 1982), or Pearson's.
        product = np.average(first.scores[rows] * second.scores[columns], weights=people)
        return float(product / (first.reliability * second.reliability))
    shape = len(first.values), len(second.values)
    table = np.bincount(rows * shape[1] + columns, people, math.prod(shape)).reshape(shape)
    return _find_polychoric(table, np.r_[-_FAR, first.high], np.r_[-_FAR, second.high])


def _find_polychoric(table: Array, first: Array, second: Array) -> float:
    """Return the polychoric correlation of a table, given its edges (Olsson 1979).

    The bivariate normal distribution function grows with the correlation as its density does
    (Plackett 1954), so one running integral gives it at every angle.
    """
    h, k = first[:, None, None], second[:, None]
    slopes = np.exp((2 * h * k * np.sin(_ANGLES) - h**2 - k**2) / (2 * np.cos(_ANGLES) ** 2))
    below = integrate.cumulative_simpson(slopes / (2 * math.pi), x=_ANGLES, initial=0)
    below += ndtr(h) * ndtr(k) - below[..., len(_ANGLES) // 2, None]
    chances = np.maximum(np.diff(np.diff(below, axis=0), axis=1), _LEAST_CHANCE)
    # A uniform prior keeps the correlation off ±1, where an empty cell would put it.
    log_posterior = np.tensordot(table, np.log(chances), 2) + np.log(np.cos(_ANGLES))
    best = int(np.clip(log_posterior.argmax(), 1, len(_ANGLES) - 2))
    before, at, after = log_posterior[best - 1 : best + 2]
    shift = np.clip((after - before) / (2 * (2 * at - before - after)), -1, 1)  # of a parabola
    return math.sin(_ANGLES[best] + shift * (_ANGLES[1] - _ANGLES[0]))
