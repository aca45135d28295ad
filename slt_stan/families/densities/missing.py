"""Normal components with full covariances, where some measurements are missing.

Rows that lack the same ones form a group, with a normal density of its own. The features are 1,
and those of `Normal` once for each group, and zero but for the row's own group.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from slt_stan.core import Array
from slt_stan.families.densities.emissions import Backward
from slt_stan.families.densities.layout import Field, Raw
from slt_stan.families.densities.normal import Normal


class _Marginal(NamedTuple):
    """The density of each group's observed values, and the law of its missing ones given them.

    Each array is (point, component, group, 1 + column, 1 + column). A row is (1, y), with zeros for
    its missing values.
    """

    form: Array  # its log density is row @ form @ row
    fill: Array  # fill @ row has the conditional means of the missing values
    noise: Array  # a root of their conditional covariance


@dataclass(frozen=True)
class WithGaps:
    """A `Normal` emission whose missing values are integrated out."""

    normal: Normal
    is_missing: Array  # (group, column)

    @property
    def fields(self) -> Sequence[Field]:
        return self.normal.fields

    @property
    def n_features(self) -> int:
        return 1 + len(self.is_missing) * self.normal.n_features

    def features(self, y: Array, group: Array) -> Array:
        """Return the features, as (row, feature), given y as (row, column) and each row's group."""
        by_group = np.zeros((len(y), len(self.is_missing), self.normal.n_features))
        by_group[np.arange(len(y)), group] = self.normal.features(y)
        return np.column_stack([np.ones(len(y)), by_group.reshape(len(y), -1)])

    def prior(self, raw: Raw) -> tuple[Array, Raw]:
        return self.normal.prior(raw)

    def draw(self, count: int, rng: np.random.Generator) -> Raw:
        return self.normal.draw(count, rng)

    def slopes(self, raw: Raw) -> tuple[Array, Backward]:
        """Return the slopes, and the complete data's expected gradient (Fisher's identity)."""
        form, fill, noise = self._marginalise(raw)
        rows, columns = self._places

        def backward(sums: Array) -> Raw:
            _, complete_backward = self.normal.slopes(raw)
            return complete_backward(self._complete(sums, fill, noise))

        slopes = form[..., rows, columns] * np.where(rows == columns, 1, 2)
        return np.insert(slopes.reshape(*slopes.shape[:2], -1), 0, 0, axis=2), backward

    def fit_roughly(self, sums: Array) -> Raw:
        """Return a rough fit, with missing values filled as if the columns were independent."""
        moments = self._unpack_moments(sums)
        is_missing = np.c_[np.zeros(len(self.is_missing)), self.is_missing]
        count = moments[..., 0, :1]
        seen = (count * (1 - is_missing)).sum(axis=2, keepdims=True) + 1e-9
        mean = moments[..., 0, :].sum(axis=2, keepdims=True) / seen
        variance = np.diagonal(moments, 0, 3, 4).sum(axis=2, keepdims=True) / seen - mean**2
        identity = np.eye(is_missing.shape[1])
        fill = identity + (is_missing * mean)[..., None] * identity[0]
        completed = fill @ moments @ fill.mT + (count * is_missing * variance)[..., None] * identity
        return self.normal.fit_roughly(completed.sum(axis=2)[..., *self._places])

    def maximise(self, raw: Raw, sums: Array) -> Raw:
        _, fill, noise = self._marginalise(raw)
        return self.normal.maximise(raw, self._complete(sums, fill, noise))

    def gibbs_step(self, raw: Raw, sums: Array, rng: np.random.Generator) -> Raw:
        """Return a Markov step of the posterior, in which the missing values are drawn too.

        Only their sums matter, so a group's members are rotated into a few rows that hold its
        moments, and rows of zeros, whose noise has a Wishart sum.
        """
        _, fill, noise = self._marginalise(raw)
        moments = self._unpack_moments(sums)
        values, vectors = np.linalg.eigh(moments)
        few = (vectors * np.sqrt(np.maximum(values, 0))[..., None, :])[..., ::-1]
        size = few.shape[-1]
        count = moments[..., :1, :1].round()
        place = np.arange(size)
        few = (fill @ few + noise @ rng.standard_normal(few.shape)) * (place < count)
        freedom = np.maximum(count - size - place, 0)
        rest = np.tril(rng.standard_normal(few.shape), -1) * (freedom > 0)
        rest = noise @ (rest + np.sqrt(2 * rng.standard_gamma(freedom / 2)) * np.eye(size))
        completed = (few @ few.mT + rest @ rest.mT).sum(axis=2)
        return self.normal.gibbs_step(raw, completed[..., *self._places], rng)

    def count_values(self, sums: Array) -> Array:
        """Return how many values each component has in each column: (point, component, column)."""
        return np.asarray(self._unpack_moments(sums)[..., 0, 0] @ ~self.is_missing)

    def _complete(self, sums: Array, fill: Array, noise: Array) -> Array:
        """Return the sums that the rows are expected to have with their missing values filled."""
        moments = self._unpack_moments(sums)
        completed = fill @ moments @ fill.mT + moments[..., :1, :1] * (noise @ noise.mT)
        return np.asarray(completed.sum(axis=2)[..., *self._places])

    def _marginalise(self, raw: Raw) -> _Marginal:
        """Return what is left once each missing value in turn is integrated out of the density."""
        rows, columns = self._places
        slopes = self.normal.slopes(raw)[0] / np.where(rows == columns, 1, 2)
        form = self._to_matrices(np.repeat(slopes[:, :, None], len(self.is_missing), axis=2))
        fill = np.zeros_like(form) + np.eye(form.shape[-1])
        noise = np.zeros_like(form)
        for j, lacking in enumerate(self.is_missing.T, 1):
            group_form, group_fill = form[:, :, lacking], fill[:, :, lacking]
            precision = -2 * group_form[..., j, j : j + 1]
            regression = group_form[..., j : j + 1, :] / group_form[..., j : j + 1, j : j + 1]
            noise[..., j][:, :, lacking] = group_fill[..., j] / np.sqrt(precision)
            fill[:, :, lacking] = group_fill - group_fill[..., j : j + 1] * regression
            group_form -= group_form[..., j : j + 1] * regression
            group_form[..., 0, :1] += 0.5 * np.log(2 * math.pi / precision)
            form[:, :, lacking] = group_form
        return _Marginal(form, fill, noise)

    def _unpack_moments(self, sums: Array) -> Array:
        """Return the sums as (point, component, group, 1 + column, 1 + column)."""
        return self._to_matrices(sums[..., 1:].reshape(*sums.shape[:2], len(self.is_missing), -1))

    def _to_matrices(self, features: Array) -> Array:
        """Return the features of `Normal`, which are on the last axis, as symmetric matrices."""
        size = 1 + self.is_missing.shape[1]
        rows, columns = self._places
        order = np.zeros((size, size), int)
        order[rows, columns] = order[columns, rows] = np.arange(len(rows))
        return np.asarray(features[..., order])

    @property
    def _places(self) -> tuple[Array, Array]:
        """The row and the column of each feature in such a matrix."""
        every = 1 + np.arange(self.is_missing.shape[1])
        rows, columns = np.tril_indices(len(every), -1)
        return np.r_[0, every, every, rows + 1], np.r_[0, 0 * every, every, columns + 1]
