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
from slt_stan.families.densities import normal_sweep, priors
from slt_stan.families.densities.emissions import TRACE, Backward
from slt_stan.families.densities.layout import Field, Raw
from slt_stan.inference.precisions import Precisions

SMALLEST_VARIANCE = 1e-11  # below it, the features' sums lose their digits
_NOBODY = 1e-100  # added to a count that is divided by


@dataclass(frozen=True)
class Normal:
    """A normal emission. Its settings are the Stan programs' data, which say what the prior is.

    The parameters are `location`, the means; `noise_variance`, each column's variance given the
    later columns; `tilt`, the entries below the diagonal of `root`, before its rows are scaled; and
    `scale_place`, where a learned scale lies between `least_scale` and `variance_scale`, on the log
    scale. With a learned scale, `noise_variance` is the excess over the floor `least_scale`.
    In the shapes below, "variance" is an axis of length `n_variances`.
    """

    components: int
    n_variances: int  # 0 if they are known, 1 if shared, and otherwise one for each component
    is_full: bool  # whether the columns are correlated within a component
    is_learned: bool  # whether the scale of the variances' prior is a parameter
    mean_centre: Array
    mean_spread: Array
    known_variance: Array
    variance_shape: float
    variance_scale: Array
    least_scale: Array

    @property
    def fields(self) -> Sequence[Field]:
        width = self.width
        labelled_axes = 1 if self.n_variances == self.components else 0
        return [
            Field("location", (self.components, width), "real", 1),
            Field("noise_variance", (self.n_variances, width), "positive", labelled_axes),
            Field("tilt", (self.n_variances, len(self.tilt_indices[0])), "real", labelled_axes),
            Field("scale_place", (width if self.is_learned else 0,), "share"),
        ]

    @property
    def n_features(self) -> int:
        last = len(self.tilt_indices[0]) if self.has_tilts else self.width
        return 1 + 2 * self.width + last

    def features(self, y: Array) -> Array:
        """Return the features, as (row, feature), of y as (row, column) with NaN where missing."""
        rows, columns = self.tilt_indices
        is_seen = ~np.isnan(y)
        y = np.nan_to_num(y)
        last = y[:, rows] * y[:, columns] if self.has_tilts else is_seen
        return np.column_stack([np.ones(len(y)), y, y**2, last])

    def count_values(self, sums: Array) -> Array:
        """Return how many values each component has in each column.

        They are (point, component, column), with one column for all if the covariances are full.
        """
        return sums[..., :1] if self.has_tilts else sums[..., -self.width :]

    def precisions(self, axes: dict[str, Array]) -> Precisions:
        """Return where its variances and tilts lie, given the `axes` of a layout."""
        variances = axes["noise_variance"]
        of_tilts = variances[:, self.tilt_indices[0]]
        floors = np.broadcast_to(self.is_learned * self.least_scale, variances.shape)
        tilt_floors = floors[:, self.tilt_indices[0]]
        parts = variances, axes["tilt"], of_tilts, tilt_floors
        return Precisions(*(part.ravel() for part in parts))

    def prior(self, raw: Raw) -> tuple[Array, Raw]:
        value, by_location = priors.normal(raw["location"], self.mean_centre, self.mean_spread)
        place = raw["scale_place"]
        rows, _ = self.tilt_indices
        log_ratio = self.compute_log_scale(place) - raw["noise_variance"]
        ratio = np.exp(log_ratio)
        value += priors.sum_by_point(self.shapes * log_ratio - ratio - gammaln(self.shapes))
        by_ratio = self.shapes - ratio
        gradient = {"location": by_location}
        if self.has_tilts:
            sd = (2 * ratio[..., rows]) ** -0.5
            of_tilt, gradient["tilt"] = priors.normal(raw["tilt"], 0, sd)
            value += of_tilt
            by_ratio += 0.5 * (1 + gradient["tilt"] * raw["tilt"]) @ np.eye(self.width)[rows]
        gradient["noise_variance"] = -by_ratio
        if self.is_learned:
            share = expit(place)
            value -= priors.sum_by_point(np.logaddexp(0, place) + np.logaddexp(0, -place))
            by_share = by_ratio.sum(axis=1) * self.log_range
            gradient["scale_place"] = by_share * share * (1 - share) + 1 - 2 * share
        return value, gradient

    def draw(self, count: int, rng: np.random.Generator) -> Raw:
        location, variance, tilt, place = ((count, *field.shape) for field in self.fields)
        places = rng.logistic(size=place)
        log_ratio = priors.log_gamma_draws(self.shapes, variance, rng)
        sd = (2 * np.exp(log_ratio[..., self.tilt_indices[0]])) ** -0.5
        return {
            "location": rng.normal(self.mean_centre, self.mean_spread, location),
            "noise_variance": self.compute_log_scale(places) - log_ratio,
            "tilt": sd * rng.standard_normal(tilt),
            "scale_place": places,
        }

    def slopes(self, raw: Raw) -> tuple[Array, Backward]:
        slopes, backward = self._tilted_slopes(raw) if self.has_tilts else self._plain_slopes(raw)
        if not self.is_learned:
            return slopes, backward

        def backward_through_floor(sums: Array) -> Raw:
            gradient = backward(sums)
            gradient["noise_variance"] *= np.exp(raw["noise_variance"] - self.log_variance(raw))
            return gradient

        return slopes, backward_through_floor

    def fit_roughly(self, sums: Array) -> Raw:
        count = self.count_values(sums) + 1e-9
        mean = sums[..., 1 : 1 + self.width] / count
        if not self.n_variances:
            return {"location": mean}
        scatter = self.pool(self.compute_scatter(sums, mean))
        count = self.pool(count)
        variance = np.diagonal(scatter, axis1=2, axis2=3) / count
        usual = np.maximum(np.median(variance, axis=1, keepdims=True), self.least_scale)
        ridge = 0.01 * usual[..., None] + SMALLEST_VARIANCE * count[..., None]
        raw = self.of_covariance((scatter + ridge * np.eye(self.width)) / (count[..., None] + 0.01))
        if self.is_learned:
            # Large tilts are probable only under a small scale.
            logs = raw["noise_variance"] - np.log(normal_sweep.compute_stretch(self, raw))
            log_scale = logs.mean(axis=1) - np.log(self.least_scale)
            share = np.clip(log_scale / self.log_range, 0.02, 0.98)
            raw["scale_place"] = np.log(share / (1 - share))
        return raw | {"location": mean}

    def maximise(self, raw: Raw, sums: Array) -> Raw:
        mean = sums[..., 1 : 1 + self.width] / (self.count_values(sums) + _NOBODY)
        if not self.n_variances:
            return {"location": mean}
        count = self.pool(self.count_values(sums))[..., None] + _NOBODY
        covariance = self.pool(self.compute_scatter(sums, mean)) / count
        return self.fit_variances(covariance) | {
            "location": mean,
            "scale_place": raw["scale_place"],
        }

    def fit_variances(self, covariance: Array) -> Raw:
        """Return the variances and tilts that fit a covariance best, given their floor."""
        size = np.diagonal(covariance, axis1=-2, axis2=-1)
        ridge = SMALLEST_VARIANCE * np.maximum(size, 1)  # so that a flat one has a root
        raw = self.of_covariance(covariance + ridge[..., None] * np.eye(self.width))
        if not self.is_learned:
            return raw
        variance = np.exp(raw["noise_variance"])
        excess = np.maximum(variance - self.least_scale, TRACE * self.least_scale)
        raw["noise_variance"] = np.log(excess)
        if "tilt" in raw:  # each column keeps its regression on the later ones
            stretch = np.sqrt((excess + self.least_scale) / variance)
            rows, columns = self.tilt_indices
            raw["tilt"] = raw["tilt"] * stretch[..., rows] / stretch[..., columns]
        return raw

    def gibbs_step(self, raw: Raw, sums: Array, rng: np.random.Generator) -> Raw:
        return normal_sweep.step(self, raw, sums, rng)

    def fill_tilts(self, raw: Raw) -> Array:
        """Return I + tilts, as (point, variance, column, column)."""
        matrices = np.zeros((*raw["tilt"].shape[:-1], 1, 1)) + np.eye(self.width)
        matrices[..., *self.tilt_indices] = raw["tilt"]
        return matrices

    def log_variance(self, raw: Raw) -> Array:
        """Return the log variances with their floor, as (point, variance, column).

        Known variances are (column,).
        """
        if self.is_learned:
            return np.asarray(np.logaddexp(raw["noise_variance"], np.log(self.least_scale)))
        return raw["noise_variance"] if self.n_variances else np.log(self.known_variance)

    def root(self, raw: Raw) -> Array:
        """Return the lower triangular root of the precision, as (point, variance, column, column).

        Times its transpose, it is the inverse of the covariance.
        """
        tilts = self.fill_tilts(raw) if self.has_tilts else np.eye(self.width)
        return np.asarray(tilts * np.exp(-0.5 * self.log_variance(raw))[..., None])

    def of_covariance(self, covariance: Array) -> Raw:
        """Return the variances and tilts of a covariance, ignoring any floor. It inverts `root`."""
        if not self.has_tilts:
            return {"noise_variance": np.log(np.diagonal(covariance, axis1=-2, axis2=-1))}
        upper = np.linalg.cholesky(covariance[..., ::-1, ::-1])[..., ::-1, ::-1]
        root = np.linalg.inv(upper).mT
        diagonal = np.diagonal(root, axis1=-2, axis2=-1)
        tilt = (root / diagonal[..., None])[..., *self.tilt_indices]
        return {"noise_variance": -2 * np.log(diagonal), "tilt": tilt}

    def _plain_slopes(self, raw: Raw) -> tuple[Array, Backward]:
        """Return `slopes` for diagonal covariances."""
        mean = raw["location"]
        log_variance = np.broadcast_to(self.log_variance(raw), mean.shape)
        precision = np.exp(-log_variance)
        level = -0.5 * (math.log(2 * math.pi) + log_variance + mean**2 * precision)

        def backward(sums: Array) -> Raw:
            first, second, count = np.split(sums[..., 1:], 3, axis=2)
            scatter = second - mean * (2 * first - count * mean)
            return {
                "location": precision * (first - count * mean),
                "noise_variance": self.pool(0.5 * (precision * scatter - count)),
            }

        parts = [np.zeros_like(level[..., :1]), mean * precision, -0.5 * precision, level]
        return np.concatenate(parts, axis=2), backward

    def _tilted_slopes(self, raw: Raw) -> tuple[Array, Backward]:
        """Return `slopes` for full covariances."""
        mean = raw["location"]
        log_variance = self.log_variance(raw)
        rows, columns = self.tilt_indices
        root = self.root(raw)
        precision = np.broadcast_to(root @ root.mT, (*mean.shape, self.width))
        pull = (precision @ mean[..., None])[..., 0]
        level = -0.5 * (math.log(2 * math.pi) + log_variance + mean * pull).sum(axis=2)

        def backward(sums: Array) -> Raw:
            miss = sums[..., 1 : 1 + self.width] - sums[..., :1] * mean
            by_root = -self.pool(self.compute_scatter(sums, mean)) @ root
            return {
                "location": (precision @ miss[..., None])[..., 0],
                "noise_variance": -0.5 * (self.pool(sums[..., :1]) + np.vecdot(by_root, root)),
                "tilt": by_root[..., rows, columns] * np.exp(-0.5 * log_variance[..., rows]),
            }

        of_squares = -0.5 * np.diagonal(precision, axis1=2, axis2=3)
        parts = [level[..., None], pull, of_squares, -precision[..., rows, columns]]
        return np.concatenate(parts, axis=2), backward

    def compute_scatter(self, sums: Array, mean: Array) -> Array:
        """Return the sums of products about `mean`, as (point, component, column, column).

        Without covariances, only the diagonal means anything.
        """
        width = self.width
        rows, columns = self.tilt_indices
        second = sums[..., 1 + width : 1 + 2 * width, None] * np.eye(width)
        products = sums[..., 1 + 2 * width :][..., : len(rows)]
        second[..., rows, columns] = second[..., columns, rows] = products
        miss = sums[..., 1 : 1 + width] - 0.5 * self.count_values(sums) * mean
        cross = miss[..., None] * mean[:, :, None]
        return np.asarray(second - cross - cross.mT)

    def pool(self, values: Array) -> Array:
        """Return values of (point, component, ...), summed over any that share a variance."""
        is_separate = self.n_variances == self.components
        return values if is_separate else values.sum(axis=1, keepdims=True)

    def compute_log_scale(self, place: Array) -> Array:
        """Return the log scale of the variances' prior, as (column,) or (point, 1, column)."""
        if not self.is_learned:
            return np.log(self.variance_scale)
        return np.asarray(np.log(self.least_scale) + self.log_range * expit(place)[:, None])

    @property
    def log_range(self) -> Array:
        """The log of the ratio of each column's largest learned scale to its least."""
        return np.log(self.variance_scale / self.least_scale)

    @property
    def width(self) -> int:
        """The number of columns."""
        return len(self.mean_centre)

    @functools.cached_property
    def tilt_indices(self) -> tuple[Array, Array]:
        """The row and the column of each tilt in `root`."""
        rows, columns = np.tril_indices(self.width if self.is_full else 0, -1)
        return rows, columns

    @property
    def has_tilts(self) -> bool:
        """Whether there are any tilts, which takes full covariances of two columns or more."""
        return len(self.tilt_indices[0]) > 0

    @functools.cached_property
    def shapes(self) -> Array:
        """Each variance's shape, by Bartlett's decomposition of the inverse Wishart."""
        return self.variance_shape + self.is_full * np.arange(self.width)[::-1] / 2
