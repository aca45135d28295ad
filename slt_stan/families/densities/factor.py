"""The density of factor_model.stan, on standardised columns.

`ratios` are the loadings over their variables' noise sds, in lower triangular form. The parameters
`pivot` and `below` are the diagonal and the lower entries of `free`, which holds each ratio over
the root of 1 plus the squares of the later ones in its row.
"""

import copy
import math
from typing import NamedTuple

import numpy as np
import scipy.linalg
from scipy.special import gammaln

from slt_stan.core import Array
from slt_stan.families.densities.base import NumpyDensity
from slt_stan.families.densities.factor_likelihood import (
    Total,
    TotalLikelihood,
    compute_covariance,
    compute_sd_ratio,
)
from slt_stan.families.densities.layout import Field, Layout, Raw
from slt_stan.families.densities.patterns import Patterns
from slt_stan.inference.effort import CHEAP_DIMENSION
from slt_stan.inference.hamiltonian import Coordinates

_LARGEST_RATIO = 1e6  # of a total sd to its noise; beyond it the likelihood loses its digits
_ORDERS = 3  # of the variables, in which chains move by turns
_REUSED = 0.3  # the weight of a variable that another order has as a pivot
_SMALL_LOADING = 0.3  # beyond which chains move on about the log scale


class Prior(NamedTuple):
    """The model's settings, under the names that factor_model.stan gives them."""

    has_mean: int
    mean_centre: Array
    mean_spread: Array
    sd_median: Array
    sd_spread: float
    loading_sd: float
    blur: Array  # a known variance, which is added to each variable's noise

    def reorder(self, columns: Array) -> "Prior":
        """Return the prior with the columns in this order."""
        by_column = ("mean_centre", "mean_spread", "sd_median", "blur")
        return self._replace(**{name: getattr(self, name)[columns] for name in by_column})


class _Part(NamedTuple):
    """The log prior or the tempered log likelihood, as (point,), and its gradient."""

    log_density: Array
    by_location: Array
    by_log_sd: Array
    by_free: Array


class Factors(NumpyDensity):
    """The prior of the triangular parameters, and `TotalLikelihood` in terms of them."""

    def __init__(self, data: Patterns, prior: Prior, ratios: Array, log_jacobian: float) -> None:
        """Lay out the parameters. `ratios` is a rough fit, as (column, factor)."""
        width, factors = ratios.shape
        self._data = data
        self._total = TotalLikelihood(data)
        self._hyper = prior
        self._log_jacobian = log_jacobian
        self._ratios = rotate_to_triangle(ratios)
        self._columns, self._rows = np.triu_indices(factors, 1, width)  # of each entry of `below`
        self._freedom = np.arange(factors, 0, -1)  # of each pivot's chi distribution
        self._log_constant = self._compute_log_constant()
        self._diagonal = np.eye(width, factors)
        self._is_before = np.triu(np.ones((factors, factors)), 1)  # [j, k]: whether j is before k
        self.layout = Layout(
            [
                Field("location", (width * prior.has_mean,)),
                Field("total_sd", (width,), "positive"),
                Field("pivot", (factors,), "positive"),
                Field("below", (len(self._rows),)),
            ]
        )
        self.has_chains = self.layout.dimension > CHEAP_DIMENSION

    def of_ratios(self, ratios: Array) -> dict[str, Array]:
        """Return `pivot` and `below`, given triangular ratios as (point, column, factor)."""
        later = 1 + (ratios**2).sum(axis=2, keepdims=True) - (ratios**2).cumsum(axis=2)
        free = ratios / np.sqrt(later)
        return {
            "pivot": np.diagonal(free, axis1=1, axis2=2),
            "below": free[:, self._rows, self._columns],
        }

    def to_ratios(self, pivot: Array, below: Array) -> Array:
        """Return the ratios, as (point, column, factor). It inverts `of_ratios`."""
        free = self._fill_triangle(pivot, below)
        return np.asarray(free * self._compute_stretch(np.log1p(free**2)))

    def starts(self, count: int, rng: np.random.Generator) -> Array:
        values = self.of_ratios(self._ratios * rng.lognormal(0, 0.5, (count, *self._ratios.shape)))
        values["pivot"] = values["pivot"] + 0.01
        values["below"] += rng.normal(0, 0.1, values["below"].shape)
        values["total_sd"] = rng.lognormal(0, 0.2, (count, len(self._ratios)))
        return self.layout.unconstrain(values)

    def near(self, mode: Array, around: Array, rng: np.random.Generator) -> NumpyDensity:
        """Return the density, guided past missing values by the whole rows that a mode expects."""
        if self._data.seen.all():
            return self
        values = self.layout.constrain(mode[None])
        (ratios,) = self.to_ratios(values["pivot"], values["below"])
        noise_sd = values["total_sd"][0] / compute_sd_ratio(ratios)
        mean = values["location"][0] if self._hyper.has_mean else np.zeros_like(noise_sd)
        data = self._data.fill(mean, compute_covariance(ratios, noise_sd))
        guided = copy.copy(self)
        guided.guide = Factors(data, self._hyper, self._ratios, self._log_jacobian)
        return guided

    def coordinates(self, inv_temp: float) -> list[Coordinates]:
        """Return coordinates for several orders of the variables, each with other pivots.

        The triangular form cuts the posterior in two where a pivot nears zero, and bends the
        ridge on which a spare factor takes over a pivot's noise. With other pivots it does not.
        """
        width, factors = self._ratios.shape
        systems, weight = [], np.ones(width)
        for _ in range(_ORDERS):
            order = scipy.linalg.qr(self._ratios.T * weight, pivoting=True)[2]
            weight[order[:factors]] *= _REUSED
            systems.append(self._make_coordinates(order, inv_temp))
        return systems

    def _make_coordinates(self, order: Array, inv_temp: float) -> Coordinates:
        """Return the coordinates of one order, with `below` under asinh to shorten the ridges."""
        data, prior = self._data.reorder(order), self._hyper.reorder(order)
        other = Factors(data, prior, self._ratios[order], self._log_jacobian)
        first = self.layout.dimension - len(self._rows)  # of the coordinates of `below`

        def expand(z: Array) -> Array:
            return np.hstack([z[:, :first], _SMALL_LOADING * np.sinh(z[:, first:])])

        def density(z: Array) -> tuple[Array, Array]:
            raw = self.layout.split(expand(z))
            slope = np.cosh(z[:, first:])
            log_density, score = self._join_finite(*other._density(raw, inv_temp, with_prior=True))
            score[:, first:] = score[:, first:] * _SMALL_LOADING * slope + np.tanh(z[:, first:])
            return log_density + np.log(slope).sum(axis=1), score

        def forward(positions: Array) -> Array:
            x = self._reorder(positions, order)
            return np.hstack([x[:, :first], np.arcsinh(x[:, first:] / _SMALL_LOADING)])

        def backward(z: Array) -> Array:
            return self._reorder(expand(z), order.argsort())

        return Coordinates(density, forward, backward)

    def _reorder(self, positions: Array, order: Array) -> Array:
        """Return the positions of the same distributions, with the columns in this order."""
        raw = self.layout.split(positions)
        ratios = self.to_ratios(np.exp(raw["pivot"]), raw["below"])[:, order]
        moved = self.of_ratios(rotate_to_triangle(ratios))
        moved |= {name: raw[name][:, order] for name in ("location", "total_sd") if raw[name].size}
        return self.layout.join(moved | {"pivot": np.log(moved["pivot"])})

    def _prior(self, raw: Raw) -> tuple[Array, Raw]:
        return self._density(raw, 0.0, with_prior=True)

    def _likelihood(self, raw: Raw) -> tuple[Array, Raw]:
        return self._density(raw, 1.0, with_prior=False)

    def _density(self, raw: Raw, inv_temp: float, *, with_prior: bool) -> tuple[Array, Raw]:
        """Return the tempered log likelihood plus any log prior, and the gradient.

        The two parts share their first steps, and their last.
        """
        free = self._fill_triangle(np.exp(raw["pivot"]), raw["below"])
        logs = np.log1p(free * free)
        parts = []
        if with_prior:
            parts.append(self._prior_part(raw, free, logs))
        if inv_temp:
            parts.append(self._likelihood_part(raw, free, logs, inv_temp))
        total = _Part(*(sum(terms[1:], terms[0]) for terms in zip(*parts, strict=True)))
        return total.log_density, {
            "location": total.by_location,
            "total_sd": total.by_log_sd,
            "pivot": (total.by_free * free).diagonal(0, 1, 2) + with_prior * self._freedom,
            "below": total.by_free[:, self._rows, self._columns],
        }

    def _prior_part(self, raw: Raw, free: Array, logs: Array) -> _Part:
        """Return the log prior. `logs` is log(1 + free²)."""
        prior, earlier = self._hyper, np.arange(free.shape[2])
        sd_score = (np.log(prior.sd_median) - raw["total_sd"]) / prior.sd_spread
        location_score = 0 * sd_score
        if prior.has_mean:
            location_score = (prior.mean_centre - raw["location"]) / prior.mean_spread
        squares = np.exp(logs @ np.ones(len(earlier))) / prior.loading_sd**2
        value = 0.5 * (logs @ earlier - squares - sd_score**2 - location_score**2).sum(axis=1)
        return _Part(
            value + raw["pivot"] @ self._freedom + self._log_constant,
            location_score / prior.mean_spread,
            sd_score / prior.sd_spread,
            (earlier - squares[..., None]) * free / (1 + free * free),
        )

    def _compute_log_constant(self) -> float:
        """Return the part of the log prior that no parameter changes."""
        prior, width = self._hyper, len(self._ratios)
        normal_sds = np.r_[
            np.tile(prior.mean_spread, prior.has_mean),
            np.full(width, prior.sd_spread),
            np.full(len(self._rows), prior.loading_sd),
        ]
        return float(
            width / (2 * prior.loading_sd**2)
            - np.log(math.sqrt(2 * math.pi) * normal_sds).sum()
            - (gammaln(self._freedom / 2) + (self._freedom / 2 - 1) * math.log(2)).sum()
            - self._freedom.sum() * math.log(prior.loading_sd)
        )

    def _draw(self, count: int, rng: np.random.Generator) -> Raw:
        prior, width = self._hyper, len(self._ratios)
        pivot = np.sqrt(rng.chisquare(self._freedom, (count, len(self._freedom))))
        below = rng.standard_normal((count, len(self._rows)))
        values = self.of_ratios(prior.loading_sd * self._fill_triangle(pivot, below))
        return values | {
            "pivot": np.log(values["pivot"]),
            "location": rng.normal(prior.mean_centre, prior.mean_spread, (count, width)),
            "total_sd": rng.normal(np.log(prior.sd_median), prior.sd_spread, (count, width)),
        }

    def _likelihood_part(self, raw: Raw, free: Array, logs: Array, inv_temp: float) -> _Part:
        """Return the tempered log likelihood. `logs` is log(1 + free²)."""
        log_sd_ratio = 0.5 * (logs @ np.ones(logs.shape[2]))
        is_wild = ~(log_sd_ratio.max(axis=1) < math.log(_LARGEST_RATIO))
        if is_wild.any():
            free, logs = np.where(is_wild[:, None, None], 0, [free, logs])
        stretch = self._compute_stretch(logs)
        ratios = free * stretch
        log_noise = raw["total_sd"] - log_sd_ratio
        mean = raw["location"] if self._hyper.has_mean else np.zeros_like(log_noise)
        log_lik, by_mean, by_ratios, by_log_noise = self._evaluate(mean, ratios, log_noise)
        log_lik += self._log_jacobian
        log_lik[is_wild] = -np.inf
        # An entry of `free` also stretches the earlier ratios of its row, and shrinks the noise.
        indirect = (by_ratios * ratios) @ self._is_before - by_log_noise[..., None]
        by_free = by_ratios * stretch + indirect * free / (1 + free * free)
        return _Part(*(inv_temp * term for term in (log_lik, by_mean, by_log_noise, by_free)))

    def _evaluate(self, mean: Array, ratios: Array, log_noise: Array) -> Total:
        """Return the total log likelihood and its gradient, once any blur has joined the noise."""
        if not self._hyper.blur.any():
            return self._total.evaluate(mean, ratios, log_noise)
        share = 1 / (1 + self._hyper.blur * np.exp(-2 * log_noise))  # of the noise, in that sum
        shrinkage = np.sqrt(share)[..., None]
        total = self._total.evaluate(mean, ratios * shrinkage, log_noise - np.log(share) / 2)
        by_ratios = total.by_ratios * shrinkage
        by_log_noise = share * total.by_log_noise + (1 - share) * np.vecdot(by_ratios, ratios)
        return total._replace(by_ratios=by_ratios, by_log_noise=by_log_noise)

    def _compute_stretch(self, logs: Array) -> Array:
        """Return the ratios over `free`, given log(1 + free²)."""
        return np.asarray(np.exp(0.5 * logs @ self._is_before.T))

    def _fill_triangle(self, pivot: Array, below: Array) -> Array:
        """Return the lower triangular matrices with these entries, as (point, column, factor)."""
        matrix = self._diagonal * pivot[:, None]
        matrix[:, self._rows, self._columns] = below
        return np.asarray(matrix)


def rotate_to_triangle(loadings: Array) -> Array:
    """Return the rotation of each matrix that is lower triangular, with a positive diagonal."""
    lower = np.asarray(np.linalg.qr(loadings.mT, mode="r")).mT
    return np.asarray(lower * np.copysign(1, np.diagonal(lower, 0, -2, -1))[..., None, :])
