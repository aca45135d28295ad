"""Normal components, on standardised columns.

The features are 1, y and its squares. With full covariances the products of y follow, and otherwise
a flag for each value that is not missing.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, gammaln

from slt_stan.core import Array
from slt_stan.families.densities import priors
from slt_stan.families.densities.emissions import TRACE, Backward
from slt_stan.families.densities.layout import Field, Raw

SMALLEST_VARIANCE = 1e-11  # below it, the features' sums lose their digits
_NOBODY = 1e-100  # added to a count that is divided by


@dataclass(frozen=True)
class Normal:
    """Its settings are the data of the Stan programs, which say what the prior is."""

    components: int
    n_variances: int
    is_full: bool
    is_learned: bool
    mean_centre: Array
    mean_spread: Array
    known_variance: Array
    variance_shape: float
    variance_scale: Array
    least_scale: Array

    @property
    def fields(self) -> Sequence[Field]:
        width, is_own = self._width, int(self.n_variances == self.components)
        return [
            Field("location", (self.components, width), "real", 1),
            Field("noise_variance", (self.n_variances, width), "positive", is_own),
            Field("tilt", (self.n_variances, len(self._below[0])), "real", is_own),
            Field("scale_place", (width * self.is_learned,), "share"),
        ]

    @property
    def n_features(self) -> int:
        return 1 + 2 * self._width + (len(self._below[0]) or self._width)

    def features(self, y: Array) -> Array:
        (rows, columns), is_seen, y = self._below, ~np.isnan(y), np.nan_to_num(y)
        last = y[:, rows] * y[:, columns] if len(rows) else is_seen
        return np.column_stack([np.ones(len(y)), y, y**2, last])

    def held(self, sums: Array) -> Array:
        """How many values each component has in each column."""
        return sums[..., :1] if len(self._below[0]) else sums[..., -self._width :]

    def prior(self, raw: Raw) -> tuple[Array, Raw]:
        value, by_location = priors.normal(raw["location"], self.mean_centre, self.mean_spread)
        place, (rows, _) = raw["scale_place"], self._below
        log_ratio = self._log_scale(place) - raw["noise_variance"]
        ratio = np.exp(log_ratio)
        value += priors.summed(self._shapes * log_ratio - ratio - gammaln(self._shapes))
        by_ratio, gradient = self._shapes - ratio, {"location": by_location}
        if len(rows):
            sd = (2 * ratio[..., rows]) ** -0.5
            of_tilt, gradient["tilt"] = priors.normal(raw["tilt"], 0, sd)
            value += of_tilt
            by_ratio += 0.5 * (1 + gradient["tilt"] * raw["tilt"]) @ np.eye(self._width)[rows]
        gradient["noise_variance"] = -by_ratio
        if self.is_learned:
            share = expit(place)
            value -= priors.summed(np.logaddexp(0, place) + np.logaddexp(0, -place))
            by_share = by_ratio.sum(axis=1) * self._log_range
            gradient["scale_place"] = by_share * share * (1 - share) + 1 - 2 * share
        return value, gradient

    def draw(self, count: int, rng: np.random.Generator) -> Raw:
        location, variance, tilt, place = ((count, *field.shape) for field in self.fields)
        places, log_ratio = (
            rng.logistic(size=place),
            priors.log_gamma_draws(self._shapes, variance, rng),
        )
        sd = (2 * np.exp(log_ratio[..., self._below[0]])) ** -0.5
        return {
            "location": rng.normal(self.mean_centre, self.mean_spread, location),
            "noise_variance": self._log_scale(places) - log_ratio,
            "tilt": sd * rng.standard_normal(tilt),
            "scale_place": places,
        }

    def slopes(self, raw: Raw) -> tuple[Array, Backward]:
        slopes, backward = (self._tilted_slopes if len(self._below[0]) else self._plain_slopes)(raw)
        if not self.is_learned:
            return slopes, backward

        def through_the_floor(sums: Array) -> Raw:
            gradient = backward(sums)
            gradient["noise_variance"] *= np.exp(raw["noise_variance"] - self.log_variance(raw))
            return gradient

        return slopes, through_the_floor

    def m_step(self, sums: Array) -> Raw:
        count = self.held(sums) + 1e-9
        mean = sums[..., 1 : 1 + self._width] / count
        if not self.n_variances:
            return {"location": mean}
        scatter, count = self._pooled(self._scatter(sums, mean)), self._pooled(count)
        own = np.diagonal(scatter, axis1=2, axis2=3) / count
        usual = np.maximum(np.median(own, axis=1, keepdims=True), self.least_scale)
        ridge = (0.01 * usual[..., None] + SMALLEST_VARIANCE * count[..., None]) * np.eye(
            self._width
        )
        raw = self.of_covariance((scatter + ridge) / (count[..., None] + 0.01))
        if self.is_learned:
            log_scale = raw["noise_variance"].mean(axis=1) - np.log(self.least_scale)
            share = np.clip(log_scale / self._log_range, 0.02, 0.98)
            raw["scale_place"] = np.log(share / (1 - share))
        return raw | {"location": mean}

    def maximise(self, raw: Raw, sums: Array) -> Raw:
        mean = sums[..., 1 : 1 + self._width] / (self.held(sums) + _NOBODY)
        if not self.n_variances:
            return {"location": mean}
        count = self._pooled(self.held(sums))[..., None] + _NOBODY
        covariance = self._pooled(self._scatter(sums, mean)) / count
        return self.nearest(covariance) | {"location": mean, "scale_place": raw["scale_place"]}

    def nearest(self, covariance: Array) -> Raw:
        """Return the variances and tilts that fit a covariance best, given their floor."""
        size = np.diagonal(covariance, axis1=-2, axis2=-1)
        ridge = SMALLEST_VARIANCE * np.maximum(size, 1)  # so that a flat one has a root
        raw = self.of_covariance(covariance + ridge[..., None] * np.eye(self._width))
        if not self.is_learned:
            return raw
        variance = np.exp(raw["noise_variance"])
        excess = np.maximum(variance - self.least_scale, TRACE * self.least_scale)
        raw["noise_variance"] = np.log(excess)
        if "tilt" in raw:  # each column keeps its regression on the later ones
            stretch = np.sqrt((excess + self.least_scale) / variance)
            rows, columns = self._below
            raw["tilt"] = raw["tilt"] * stretch[..., rows] / stretch[..., columns]
        return raw

    def gibbs_step(self, raw: Raw, sums: Array, rng: np.random.Generator) -> Raw:
        raw = {field.name: raw[field.name] for field in self.fields}
        raw["location"] = self._new_location(raw, sums, rng)
        if not self.n_variances:
            return raw
        count, mean = self._pooled(self.held(sums)), raw["location"]
        if len(self._below[0]):
            raw |= self._new_covariance(raw, count, self._pooled(self._scatter(sums, mean)), rng)
        else:
            first, second, held = np.split(sums[..., 1:], 3, axis=2)
            scatter = self._pooled(second - mean * (2 * first - held * mean))
            raw["noise_variance"] = self._new_variance(raw, np.s_[:], count, scatter, rng)
        if self.is_learned:
            pull = (np.exp(-raw["noise_variance"]) * self._stretch(raw)).sum(axis=1)
            shape = self.n_variances * (self._shapes + self._tilts / 2)

            def log_density(place: Array) -> Array:
                log_scale = np.log(self.least_scale) + self._log_range * expit(place)
                uniform = -np.logaddexp(0, place) - np.logaddexp(0, -place)
                return np.asarray(shape * log_scale - pull * np.exp(log_scale) + uniform)

            sd = np.minimum(5 / self._log_range / np.sqrt(shape), 1)
            raw["scale_place"] = priors.grid_gibbs_step(log_density, raw["scale_place"], sd, rng)
        return raw

    def _new_location(self, raw: Raw, sums: Array, rng: np.random.Generator) -> Array:
        count, first = self.held(sums), sums[..., 1 : 1 + self._width]
        of_prior, noise = self.mean_spread**-2.0, rng.standard_normal(first.shape)
        if not len(self._below[0]):
            each = np.exp(-self.log_variance(raw))
            precision = of_prior + count * each
            pull = of_prior * self.mean_centre + each * first
            return np.asarray((pull + noise * np.sqrt(precision)) / precision)
        root = self.root(raw)
        pull = of_prior * self.mean_centre + noise / self.mean_spread
        pull += _times(
            root, _times(root.mT, first) + np.sqrt(count) * rng.standard_normal(first.shape)
        )
        precision = np.diag(of_prior) + count[..., None] * (root @ root.mT)
        return np.asarray(np.linalg.solve(precision, pull[..., None])[..., 0])

    def _new_variance(
        self,
        raw: Raw,
        own: slice,
        count: Array,
        scatter: Array,
        rng: np.random.Generator,
        cross: Array | float = 0.0,
    ) -> Array:
        """Of these columns. `cross` is the part of the scatter that goes with one over the sd."""
        shape = (self._shapes + self._tilts / 2)[own]
        scale = (np.exp(self._log_scale(raw["scale_place"])) * self._stretch(raw))[..., own]
        least = self.is_learned * self.least_scale[own]

        def log_density(u: Array) -> Array:
            variance = (excess := np.exp(u)) + least
            misfit = count * np.log(variance) + (scatter + cross * np.sqrt(variance)) / variance
            return np.asarray(-shape * u - scale / excess - 0.5 * misfit)

        return priors.grid_gibbs_step(
            log_density, raw["noise_variance"][..., own], (shape + count / 2) ** -0.5, rng
        )

    def _new_covariance(
        self, raw: Raw, count: Array, scatter: Array, rng: np.random.Generator
    ) -> Raw:
        """Column by column: its variance, and then its tilts, which are jointly normal."""
        raw = raw | {name: raw[name].copy() for name in ("noise_variance", "tilt")}
        (_, columns), scale = self._below, np.exp(self._log_scale(raw["scale_place"]))
        for j in range(self._width):
            own, later, root = np.s_[j : j + 1], np.s_[j + 1 :], self.root(raw)
            sd = np.exp(0.5 * self.log_variance(raw))
            terms = scatter[..., j, :] * _times(root, root[..., j, :]) * sd[..., own]
            cross = 2 * (terms.sum(axis=2, keepdims=True) - terms[..., own])
            raw["noise_variance"][..., own] = self._new_variance(
                raw, own, count, terms[..., own] * sd[..., own], rng, cross
            )
            sd = np.exp(0.5 * self.log_variance(raw))
            precision = scatter / (sd[..., None] * sd[..., None, :])
            precision += (2 * scale * np.exp(-raw["noise_variance"]))[..., None] * np.eye(
                self._width
            )
            values, vectors = np.linalg.eigh(precision[..., later, later])
            pull = np.sqrt(values) * rng.standard_normal(values.shape) - _times(
                vectors.mT, precision[..., later, j]
            )
            raw["tilt"][..., columns == j] = _times(vectors, pull / values)
        return raw

    def _stretch(self, raw: Raw) -> Array | float:
        """What the tilts' prior makes of each variance's scale."""
        rows, _ = self._below
        return 1 + raw["tilt"] ** 2 @ np.eye(self._width)[rows] if len(rows) else 1.0

    @property
    def _tilts(self) -> Array:
        """In each row."""
        return self.is_full * np.arange(self._width)

    def log_variance(self, raw: Raw) -> Array:
        if self.is_learned:
            return np.asarray(np.logaddexp(raw["noise_variance"], np.log(self.least_scale)))
        return raw["noise_variance"] if self.n_variances else np.log(self.known_variance)

    def root(self, raw: Raw) -> Array:
        """Lower triangular. Times its transpose, it is the inverse of the covariance."""
        log_variance, (rows, columns) = self.log_variance(raw), self._below
        root = np.zeros((*log_variance.shape, self._width)) + np.eye(self._width)
        if len(rows):
            root[..., rows, columns] = raw["tilt"]
        return np.asarray(root * np.exp(-0.5 * log_variance)[..., None])

    def of_covariance(self, covariance: Array) -> Raw:
        """The inverse of `root`, but for the floor under a learned variance."""
        if not len(self._below[0]):
            return {"noise_variance": np.log(np.diagonal(covariance, axis1=-2, axis2=-1))}
        upper = np.linalg.cholesky(covariance[..., ::-1, ::-1])[..., ::-1, ::-1]
        root = np.linalg.inv(upper).mT
        diagonal = np.diagonal(root, axis1=-2, axis2=-1)
        tilt = (root / diagonal[..., None])[..., *self._below]
        return {"noise_variance": -2 * np.log(diagonal), "tilt": tilt}

    def _plain_slopes(self, raw: Raw) -> tuple[Array, Backward]:
        mean = raw["location"]
        log_variance = np.broadcast_to(self.log_variance(raw), mean.shape)
        precision = np.exp(-log_variance)
        level = -0.5 * (math.log(2 * math.pi) + log_variance + mean**2 * precision)

        def backward(sums: Array) -> Raw:
            first, second, count = np.split(sums[..., 1:], 3, axis=2)
            scatter = second - mean * (2 * first - count * mean)
            return {
                "location": precision * (first - count * mean),
                "noise_variance": self._pooled(0.5 * (precision * scatter - count)),
            }

        parts = [np.zeros_like(level[..., :1]), mean * precision, -0.5 * precision, level]
        return np.concatenate(parts, axis=2), backward

    def _tilted_slopes(self, raw: Raw) -> tuple[Array, Backward]:
        mean, log_variance, (rows, columns) = raw["location"], self.log_variance(raw), self._below
        root = self.root(raw)
        precision = np.broadcast_to(root @ root.mT, (*mean.shape, self._width))
        pull = (precision @ mean[..., None])[..., 0]
        level = -0.5 * (math.log(2 * math.pi) + log_variance + mean * pull).sum(axis=2)

        def backward(sums: Array) -> Raw:
            miss = sums[..., 1 : 1 + self._width] - sums[..., :1] * mean
            by_root = -self._pooled(self._scatter(sums, mean)) @ root
            return {
                "location": (precision @ miss[..., None])[..., 0],
                "noise_variance": -0.5 * (self._pooled(sums[..., :1]) + np.vecdot(by_root, root)),
                "tilt": by_root[..., rows, columns] * np.exp(-0.5 * log_variance[..., rows]),
            }

        own = -0.5 * np.diagonal(precision, axis1=2, axis2=3)
        parts = [level[..., None], pull, own, -precision[..., rows, columns]]
        return np.concatenate(parts, axis=2), backward

    def _scatter(self, sums: Array, mean: Array) -> Array:
        """About `mean`. Without covariances, only its diagonal means anything."""
        width, (rows, columns) = self._width, self._below
        second = sums[..., 1 + width : 1 + 2 * width, None] * np.eye(width)
        products = sums[..., 1 + 2 * width :][..., : len(rows)]
        second[..., rows, columns] = second[..., columns, rows] = products
        miss = sums[..., 1 : 1 + width] - 0.5 * self.held(sums) * mean
        cross = miss[..., None] * mean[:, :, None]
        return np.asarray(second - cross - cross.mT)

    def _pooled(self, values: Array) -> Array:
        is_own = self.n_variances == self.components
        return values if is_own else values.sum(axis=1, keepdims=True)

    def _log_scale(self, place: Array) -> Array:
        if not self.is_learned:
            return np.log(self.variance_scale)
        return np.asarray(np.log(self.least_scale) + self._log_range * expit(place)[:, None])

    @property
    def _log_range(self) -> Array:
        return np.log(self.variance_scale / self.least_scale)

    @property
    def _width(self) -> int:
        return len(self.mean_centre)

    @functools.cached_property
    def _below(self) -> tuple[Array, Array]:
        rows, columns = np.tril_indices(self._width * self.is_full, -1)
        return rows, columns

    @functools.cached_property
    def _shapes(self) -> Array:
        """Bartlett's decomposition of the inverse Wishart distribution."""
        return self.variance_shape + self.is_full * np.arange(self._width)[::-1] / 2


def _times(matrices: Array, vectors: Array) -> Array:
    return np.asarray(np.vecdot(matrices, vectors[..., None, :]))
