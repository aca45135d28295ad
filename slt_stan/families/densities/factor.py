"""Factor analysis, on standardised columns."""

import copy
import math
from typing import NamedTuple

import numpy as np
import scipy.linalg
from scipy.special import gammaln

from slt_stan.core import Array
from slt_stan.families.densities.base import NumpyDensity, blocks
from slt_stan.families.densities.layout import Field, Layout, Raw
from slt_stan.families.densities.patterns import Patterns
from slt_stan.inference.effort import CHEAP_DIMENSION
from slt_stan.inference.hamiltonian import Coordinates

_LARGEST_RATIO = 1e6  # of a total sd to its noise; beyond it the likelihood loses its digits
_BLOCK_VALUES = 100_000
_ORDERS = 3  # of the variables, in which chains move by turns
_REUSED = 0.3  # the weight of a variable that another order has as a pivot
_SMALL_LOADING = 0.3  # beyond which chains move on about the log scale


class Prior(NamedTuple):
    """Under the names of factor_model.stan."""

    has_mean: int
    mean_centre: Array
    mean_spread: Array
    sd_median: Array
    sd_spread: float
    loading_sd: float

    def reordered(self, columns: Array) -> "Prior":
        own = ("mean_centre", "mean_spread", "sd_median")
        return self._replace(**{name: getattr(self, name)[columns] for name in own})


class Factors(NumpyDensity):
    def __init__(self, data: Patterns, prior: Prior, ratios: Array, log_jacobian: float) -> None:
        """`ratios` is a rough fit of the loadings over the noise sds."""
        width, factors = ratios.shape
        self._data, self._hyper, self._log_jacobian = data, prior, log_jacobian
        self._ratios = triangular(ratios)
        self._columns, self._rows = np.triu_indices(factors, 1, width)
        self._pattern, self._seen = data.of_row, data.seen[data.of_row]
        self._lift, self._answered = data.lift[:, None] * self._seen, data.answered
        self._freedom = np.arange(factors, 0, -1)  # of each pivot's chi distribution
        normals = np.r_[
            np.tile(prior.mean_spread, prior.has_mean),
            np.full(width, prior.sd_spread),
            np.full(len(self._rows), prior.loading_sd),
        ]
        self._log_constant = (
            width / (2 * prior.loading_sd**2)
            - np.log(math.sqrt(2 * math.pi) * normals).sum()
            - (gammaln(self._freedom / 2) + (self._freedom / 2 - 1) * math.log(2)).sum()
            - self._freedom.sum() * math.log(prior.loading_sd)
        )
        self._diagonal = np.eye(width, factors)
        self._order = np.triu(np.ones((factors, factors)), 1)  # [j, k]: whether j is before k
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
        """`pivot` and `below`."""
        later = 1 + (ratios**2).sum(axis=2, keepdims=True) - (ratios**2).cumsum(axis=2)
        free = ratios / np.sqrt(later)
        return {
            "pivot": np.diagonal(free, axis1=1, axis2=2),
            "below": free[:, self._rows, self._columns],
        }

    def ratios(self, pivot: Array, below: Array) -> Array:
        free = self._triangle(pivot, below)
        return np.asarray(free * np.exp(0.5 * np.log1p(free**2) @ self._order.T))

    def starts(self, count: int, rng: np.random.Generator) -> Array:
        found = self.of_ratios(self._ratios * rng.lognormal(0, 0.5, (count, *self._ratios.shape)))
        found["below"] += rng.normal(0, 0.1, found["below"].shape)
        total_sd = rng.lognormal(0, 0.2, (count, len(self._ratios)))
        return self.layout.unconstrained(
            found | {"pivot": found["pivot"] + 0.01, "total_sd": total_sd}
        )

    def near(self, top: Array, around: Array, rng: np.random.Generator) -> NumpyDensity:
        """With gaps, it is guided by the whole rows that this peak expects."""
        if self._data.seen.all():
            return self
        found, guided = self.layout.constrained(top[None]), copy.copy(self)
        (ratios,), (sd,) = self.ratios(found["pivot"], found["below"]), found["total_sd"]
        covariance = ratios @ ratios.T + np.eye(len(sd))
        noise = sd / np.sqrt(np.diag(covariance))
        mean = found["location"][0] if self._hyper.has_mean else 0 * sd
        data = self._data.filled(mean, covariance * np.outer(noise, noise))
        guided.guide = Factors(data, self._hyper, self._ratios, self._log_jacobian)
        return guided

    def coordinates(self, inv_temp: float) -> list[Coordinates]:
        """The triangular form cuts the posterior in two where a pivot nears zero, and bends the
        ridge on which a spare factor takes over a pivot's noise. With other pivots it does not."""
        width, factors = self._ratios.shape
        systems, weight = [], np.ones(width)
        for _ in range(_ORDERS):
            order = scipy.linalg.qr(self._ratios.T * weight, pivoting=True)[2]
            weight[order[:factors]] *= _REUSED
            systems.append(self._in_order_of(order, inv_temp))
        return systems

    def _in_order_of(self, order: Array, inv_temp: float) -> Coordinates:
        """`below` is also compressed by asinh, which shortens those ridges."""
        data, prior = self._data.reordered(order), self._hyper.reordered(order)
        other = Factors(data, prior, self._ratios[order], self._log_jacobian)
        first = self.layout.dimension - len(self._rows)

        def expanded(z: Array) -> Array:
            return np.hstack([z[:, :first], _SMALL_LOADING * np.sinh(z[:, first:])])

        def density(z: Array) -> tuple[Array, Array]:
            raw, slope = self.layout.split(expanded(z)), np.cosh(z[:, first:])
            height, score = self._finite(*other._density(raw, inv_temp, with_prior=True))
            score[:, first:] = score[:, first:] * _SMALL_LOADING * slope + np.tanh(z[:, first:])
            return height + np.log(slope).sum(axis=1), score

        def forward(positions: Array) -> Array:
            x = self._reordered(positions, order)
            return np.hstack([x[:, :first], np.arcsinh(x[:, first:] / _SMALL_LOADING)])

        return Coordinates(
            density, forward, lambda z: self._reordered(expanded(z), order.argsort())
        )

    def _reordered(self, positions: Array, order: Array) -> Array:
        raw = self.layout.split(positions)
        ratios = self.ratios(np.exp(raw["pivot"]), raw["below"])[:, order]
        found = self.of_ratios(triangular(ratios))
        found |= {name: raw[name][:, order] for name in ("location", "total_sd") if raw[name].size}
        return self.layout.join(found | {"pivot": np.log(found["pivot"])})

    def _prior(self, raw: Raw) -> tuple[Array, Raw]:
        return self._density(raw, 0.0, with_prior=True)

    def _likelihood(self, raw: Raw) -> tuple[Array, Raw]:
        return self._density(raw, 1.0, with_prior=False)

    def _density(self, raw: Raw, inv_temp: float, *, with_prior: bool) -> tuple[Array, Raw]:
        """The two parts share their first steps, and their last."""
        free = self._triangle(np.exp(raw["pivot"]), raw["below"])
        logs = np.log1p(free * free)
        parts = [self._prior_part(raw, free, logs)] if with_prior else []
        parts += [self._likelihood_part(raw, free, logs, inv_temp)] if inv_temp else []
        value, by_location, by_sd, by_free = (
            sum(terms[1:], terms[0]) for terms in zip(*parts, strict=True)
        )
        return value, {
            "location": by_location,
            "total_sd": by_sd,
            "pivot": (by_free * free).diagonal(0, 1, 2) + with_prior * self._freedom,
            "below": by_free[:, self._rows, self._columns],
        }

    def _prior_part(self, raw: Raw, free: Array, logs: Array) -> tuple[Array, ...]:
        """With its slopes in the location, in the log of the total sd, and in `free`."""
        prior, earlier = self._hyper, np.arange(free.shape[2])
        by_sd = (np.log(prior.sd_median) - raw["total_sd"]) / prior.sd_spread
        by_location = 0 * by_sd
        if prior.has_mean:
            by_location = (prior.mean_centre - raw["location"]) / prior.mean_spread
        whole = np.exp(logs @ np.ones(len(earlier))) / prior.loading_sd**2
        value = 0.5 * (logs @ earlier - whole - by_sd**2 - by_location**2).sum(axis=1)
        return (
            value + raw["pivot"] @ self._freedom + self._log_constant,
            by_location / prior.mean_spread,
            by_sd / prior.sd_spread,
            (earlier - whole[..., None]) * free / (1 + free * free),
        )

    def _draw(self, count: int, rng: np.random.Generator) -> Raw:
        prior, width = self._hyper, len(self._ratios)
        pivot = np.sqrt(rng.chisquare(self._freedom, (count, len(self._freedom))))
        below = rng.standard_normal((count, len(self._rows)))
        found = self.of_ratios(prior.loading_sd * self._triangle(pivot, below))
        return found | {
            "pivot": np.log(found["pivot"]),
            "location": rng.normal(prior.mean_centre, prior.mean_spread, (count, width)),
            "total_sd": rng.normal(np.log(prior.sd_median), prior.sd_spread, (count, width)),
        }

    def _likelihood_part(
        self, raw: Raw, free: Array, logs: Array, inv_temp: float
    ) -> tuple[Array, ...]:
        whole = logs @ np.ones(logs.shape[2])
        if (is_wild := ~(whole.max(axis=1) < 2 * math.log(_LARGEST_RATIO))).any():
            free, logs = np.where(is_wild[:, None, None], 0, [free, logs])
        stretch, log_noise = np.exp(0.5 * logs @ self._order.T), raw["total_sd"] - 0.5 * whole
        a, precision = free * stretch, np.exp(-log_noise)
        location = raw["location"] if self._hyper.has_mean else np.zeros_like(precision)
        parts = [
            self._of_rows(a[some], location[some], precision[some])
            for some in blocks(len(a), self._seen.size, _BLOCK_VALUES)
        ]
        total, by_a, by_location, squares = map(np.concatenate, zip(*parts, strict=True))
        total += self._log_jacobian - (log_noise + 0.5 * math.log(2 * math.pi)) @ self._answered
        by_sd = squares - self._answered
        through = (by_a * a) @ self._order - by_sd[..., None]
        by_free = by_a * stretch + through * free / (1 + free * free)
        total[is_wild] = -np.inf
        return tuple(inv_temp * term for term in (total, by_location, by_sd, by_free))

    def _of_rows(self, a: Array, location: Array, precision: Array) -> tuple[Array, ...]:
        """In units of the noise the covariance is I + AAᵀ, which Woodbury's identity inverts by a
        regression of each row on A. Returns the log likelihood but for the noise's constant, and
        its slopes in A, in the location and in the log noise."""
        (count, width, factors), data = a.shape, self._data
        rows = data.rows - self._lift * location[:, None]
        rows *= precision[:, None]
        if len(data.counts) == 1:
            inner = np.eye(factors) + a.mT @ a
            spread, log_det = np.linalg.inv(inner), np.linalg.slogdet(inner)[1] * data.counts
            scores, pull = rows @ (slopes := a @ spread), slopes * data.counts
        else:
            # With the points and patterns last, each step works on all the small matrices at once.
            by_factor = np.ascontiguousarray(a.transpose(2, 0, 1))
            inner = (by_factor[:, None] * by_factor).reshape(-1, width) @ data.seen.T
            spread = inner.reshape(factors, factors, count, len(data.counts))
            spread[range(factors), range(factors)] += 1
            log_det = _invert(spread) @ data.counts
            summed = spread.reshape(-1, len(data.counts)) @ (data.seen * data.counts[:, None])
            pull = np.einsum("klcp,lcp->cpk", summed.reshape(factors, *by_factor.shape), by_factor)
            each = np.ascontiguousarray(spread.transpose(2, 3, 0, 1)).take(self._pattern, axis=1)
            scores = np.einsum("cikl,cil->cik", each, rows @ a)
        residuals = rows - scores @ a.mT
        residuals *= self._seen
        flat, weights = residuals.reshape(count, -1), scores.reshape(count, -1)
        return (
            -0.5 * (np.vecdot(flat, flat) + np.vecdot(weights, weights) + log_det),
            residuals.mT @ scores - pull,
            data.lift @ residuals * precision,
            np.einsum("cip,cip->cp", residuals, rows),
        )

    def _triangle(self, pivot: Array, below: Array) -> Array:
        matrix = self._diagonal * pivot[:, None]
        matrix[:, self._rows, self._columns] = below
        return np.asarray(matrix)


def triangular(loadings: Array) -> Array:
    """The rotation of each matrix that is lower triangular, with a positive diagonal."""
    lower = np.asarray(np.linalg.qr(loadings.mT, mode="r")).mT
    return np.asarray(lower * np.copysign(1, np.diagonal(lower, 0, -2, -1))[..., None, :])


def _invert(matrices: Array) -> Array:
    """In place, by Gauss and Jordan. They are positive definite, and lie along the first two axes.
    Returns their log determinants."""
    log_det = np.zeros(matrices.shape[2:])
    for k in range(len(matrices)):
        column = matrices[:, k].copy()
        log_det += np.log(column[k])
        matrices[:, k], matrices[k, k] = 0, 1
        matrices[k] /= column[k]
        column[k] = 0
        matrices -= column[:, None] * matrices[k]
    return log_det
