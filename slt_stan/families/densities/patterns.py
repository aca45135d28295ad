"""Sufficient statistics of normal rows: a mean and a scatter for each pattern of missing values."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from slt_stan.core import Array
from slt_stan.core.moments import scatter_root


@dataclass(frozen=True)
class Patterns:
    """A few rows that stand for all the people with each pattern of missing values.

    A pattern's `rows` less `lift` times any mean have the same sums of squares and products as its
    people's values less that mean. There is at most one more of them than of columns.
    """

    seen: Array  # (pattern, column): 1 where it has a value, and otherwise 0
    counts: Array  # of people
    edges: Array  # where each pattern's rows begin, and where the last end
    rows: Array  # (row, column), with 0 for missing values
    lift: Array  # the root of the count in each pattern's first row, and 0 in its others

    @classmethod
    def of(cls, values: Array, weights: Array) -> "Patterns":
        """Return the statistics of `values`, which are (row, column) with NaN where missing."""
        seen, counts, blocks = [], [], []
        for is_seen, members in by_pattern(values, weights > 0):
            deviations = np.nan_to_num(values[members], copy=False)
            people = weights[members]
            mean = people @ deviations / people.sum()
            deviations -= mean
            deviations *= np.sqrt(people)[:, None]
            most_rows = len(deviations) if len(deviations) > 1 else 0  # one row has no scatter
            root = scatter_root([deviations], 0 * mean)[:most_rows]
            seen.append(is_seen)
            counts.append(people.sum())
            blocks.append(np.vstack([mean * math.sqrt(people.sum()), root]))
        edges = np.cumsum([0, *map(len, blocks)])
        lift = np.zeros(edges[-1])
        lift[edges[:-1]] = np.sqrt(counts)
        return cls(np.array(seen, float), np.array(counts), edges, np.vstack(blocks), lift)

    @classmethod
    def of_moments(cls, mean: Array, covariance: Array, n: float) -> "Patterns":
        """Return the statistics of n whole rows that have this mean and this covariance."""
        values, vectors = np.linalg.eigh(covariance)
        rows = n**0.5 * np.vstack([mean, (vectors * np.sqrt(np.maximum(values, 0))).T])
        lift = n**0.5 * np.eye(len(rows))[0]
        return cls(np.ones((1, len(mean))), np.array([n]), np.r_[0, len(rows)], rows, lift)

    @property
    def of_row(self) -> Array:
        """The pattern of each row."""
        return np.repeat(np.arange(len(self.counts)), np.diff(self.edges))

    @property
    def answered(self) -> Array:
        """The number of people who have a value in each column."""
        return np.asarray(self.counts @ self.seen)

    def mean(self) -> Array:
        """Return each column's mean, over the people who have a value in it."""
        return np.asarray(self.lift @ self.rows / self.answered)

    def rescale(self, centre: Array | float = 0.0, unit: Array | float = 1.0) -> "Patterns":
        """Return the statistics of (value − centre) / unit."""
        shift = self.lift[:, None] * self.seen[self.of_row] * centre
        return dataclasses.replace(self, rows=(self.rows - shift) / unit)

    def reorder(self, columns: Array) -> "Patterns":
        """Return the statistics with the columns in this order."""
        return dataclasses.replace(self, seen=self.seen[:, columns], rows=self.rows[:, columns])

    def expect(self, mean: Array, covariance: Array) -> tuple[Array, Array]:
        """Return the E step of EM under this normal distribution.

        That is the expected mean and second moments of whole rows, both about `mean`.
        """
        precision = np.linalg.inv(covariance)
        rows = self.rescale(mean).rows
        n = self.counts.sum()
        second = np.zeros_like(covariance)
        for k, seen in enumerate(self.seen):
            missing = np.flatnonzero(seen == 0)
            if len(missing):
                pattern_rows = rows[self.edges[k] : self.edges[k + 1]]
                block = np.ix_(missing, missing)
                spread = np.linalg.inv(precision[block])
                pattern_rows[:, missing] = -pattern_rows @ precision[:, missing] @ spread
                second[block] += self.counts[k] * spread
        return self.lift @ rows / n, (second + rows.T @ rows) / n

    def fill(self, mean: Array, covariance: Array) -> "Patterns":
        """Return the statistics of whole rows, with the moments that this normal expects."""
        shift, second = self.expect(mean, covariance)
        return Patterns.of_moments(mean + shift, second - np.outer(shift, shift), self.counts.sum())

    def as_stan_data(self) -> dict[str, Any]:
        """Return the statistics under the names that the Stan program gives them."""
        return {
            "P": self.seen.shape[1],
            "G": len(self.counts),
            "M": len(self.rows),
            "seen": self.seen,
            "people": self.counts,
            "edges": self.edges,
            "values": self.rows.T,
            "lift": self.lift,
        }


def by_pattern(values: Array, is_wanted: Array) -> Iterator[tuple[Array, Array]]:
    """Yield which columns each pattern has values in, and the numbers of its wanted rows."""
    rows = np.flatnonzero(is_wanted)
    keys = np.packbits(np.isnan(values), axis=1)[rows]
    order = np.lexsort(keys.T)
    starts = 1 + np.flatnonzero(np.diff(keys[order], axis=0).any(axis=1))
    for members in np.split(rows[order], starts):
        yield ~np.isnan(values[members[0]]), members
