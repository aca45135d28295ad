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
    """Each starts with (point, component, group). A row is (1, y), with zeros in its gaps."""

    form: Array  # its log density is row @ form @ row
    fill: Array  # fill @ row has the conditional means in the gaps
    noise: Array  # a root of their conditional covariance


@dataclass(frozen=True)
class WithGaps:
    normal: Normal
    is_gap: Array  # (group, column)

    @property
    def fields(self) -> Sequence[Field]:
        return self.normal.fields

    @property
    def n_features(self) -> int:
        return 1 + len(self.is_gap) * self.normal.n_features

    def features(self, y: Array, group: Array) -> Array:
        found = np.zeros((len(y), len(self.is_gap), self.normal.n_features))
        found[np.arange(len(y)), group] = self.normal.features(y)
        return np.column_stack([np.ones(len(y)), found.reshape(len(y), -1)])

    def prior(self, raw: Raw) -> tuple[Array, Raw]:
        return self.normal.prior(raw)

    def draw(self, count: int, rng: np.random.Generator) -> Raw:
        return self.normal.draw(count, rng)

    def slopes(self, raw: Raw) -> tuple[Array, Backward]:
        """The gradient is that of the complete data, in expectation (Fisher's identity)."""
        (form, fill, noise), (rows, columns) = self._marginal(raw), self._places

        def backward(sums: Array) -> Raw:
            return self.normal.slopes(raw)[1](self._complete(sums, fill, noise))

        slopes = form[..., rows, columns] * np.where(rows == columns, 1, 2)
        return np.insert(slopes.reshape(*slopes.shape[:2], -1), 0, 0, axis=2), backward

    def m_step(self, sums: Array) -> Raw:
        """Roughly: a gap is filled as if the columns were independent."""
        moments, is_gap = self._moments(sums), np.c_[np.zeros(len(self.is_gap)), self.is_gap]
        count = moments[..., 0, :1]
        seen = (count * (1 - is_gap)).sum(axis=2, keepdims=True) + 1e-9
        mean = moments[..., 0, :].sum(axis=2, keepdims=True) / seen
        variance = np.diagonal(moments, 0, 3, 4).sum(axis=2, keepdims=True) / seen - mean**2
        identity = np.eye(is_gap.shape[1])
        fill = identity + (is_gap * mean)[..., None] * identity[0]
        whole = fill @ moments @ fill.mT + (count * is_gap * variance)[..., None] * identity
        return self.normal.m_step(whole.sum(axis=2)[..., *self._places])

    def maximise(self, raw: Raw, sums: Array) -> Raw:
        _, fill, noise = self._marginal(raw)
        return self.normal.maximise(raw, self._complete(sums, fill, noise))

    def gibbs_step(self, raw: Raw, sums: Array, rng: np.random.Generator) -> Raw:
        """The gaps are drawn too. Only their sums matter, so a group's members are rotated into a
        few rows that hold its moments, and rows of zeros, whose noise has a Wishart sum."""
        _, fill, noise = self._marginal(raw)
        moments = self._moments(sums)
        values, vectors = np.linalg.eigh(moments)
        few = (vectors * np.sqrt(np.maximum(values, 0))[..., None, :])[..., ::-1]
        size, count = few.shape[-1], moments[..., :1, :1].round()
        place = np.arange(size)
        few = (fill @ few + noise @ rng.standard_normal(few.shape)) * (place < count)
        freedom = np.maximum(count - size - place, 0)
        rest = np.tril(rng.standard_normal(few.shape), -1) * (freedom > 0)
        rest = noise @ (rest + np.sqrt(2 * rng.standard_gamma(freedom / 2)) * np.eye(size))
        whole = (few @ few.mT + rest @ rest.mT).sum(axis=2)
        return self.normal.gibbs_step(raw, whole[..., *self._places], rng)

    def held(self, sums: Array) -> Array:
        return np.asarray(self._moments(sums)[..., 0, 0] @ ~self.is_gap)

    def _complete(self, sums: Array, fill: Array, noise: Array) -> Array:
        """Return the sums that the rows are expected to have with their gaps filled."""
        moments = self._moments(sums)
        whole = fill @ moments @ fill.mT + moments[..., :1, :1] * (noise @ noise.mT)
        return np.asarray(whole.sum(axis=2)[..., *self._places])

    def _marginal(self, raw: Raw) -> _Marginal:
        """One gap after another is integrated out of the complete density."""
        rows, columns = self._places
        slopes = self.normal.slopes(raw)[0] / np.where(rows == columns, 1, 2)
        form = self._matrices(np.repeat(slopes[:, :, None], len(self.is_gap), axis=2))
        fill, noise = np.zeros_like(form) + np.eye(form.shape[-1]), np.zeros_like(form)
        for j, lacking in enumerate(self.is_gap.T, 1):
            own, filled = form[:, :, lacking], fill[:, :, lacking]
            precision = -2 * own[..., j, j : j + 1]
            regression = own[..., j : j + 1, :] / own[..., j : j + 1, j : j + 1]
            noise[..., j][:, :, lacking] = filled[..., j] / np.sqrt(precision)
            fill[:, :, lacking] = filled - filled[..., j : j + 1] * regression
            own -= own[..., j : j + 1] * regression
            own[..., 0, :1] += 0.5 * np.log(2 * math.pi / precision)
            form[:, :, lacking] = own
        return _Marginal(form, fill, noise)

    def _moments(self, sums: Array) -> Array:
        return self._matrices(sums[..., 1:].reshape(*sums.shape[:2], len(self.is_gap), -1))

    def _matrices(self, features: Array) -> Array:
        """The features of `Normal` as a symmetric matrix."""
        size, (rows, columns) = 1 + self.is_gap.shape[1], self._places
        order = np.zeros((size, size), int)
        order[rows, columns] = order[columns, rows] = np.arange(len(rows))
        return np.asarray(features[..., order])

    @property
    def _places(self) -> tuple[Array, Array]:
        """Of each feature in that matrix."""
        every = 1 + np.arange(self.is_gap.shape[1])
        rows, columns = np.tril_indices(len(every), -1)
        return np.r_[0, every, every, rows + 1], np.r_[0, 0 * every, every, columns + 1]
