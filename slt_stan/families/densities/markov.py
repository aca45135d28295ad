"""Components that follow each other as a Markov chain."""

import itertools
from collections.abc import Iterator

import numpy as np

from slt_stan.core import Array
from slt_stan.families.densities.emissions import Joint
from slt_stan.families.densities.latent import Latent
from slt_stan.families.densities.layout import Field, Raw
from slt_stan.families.densities.recursions import Recursions
from slt_stan.families.densities.rows import Rows

_SIDE_BY_SIDE = 400  # sequences; more at once would outgrow the cache
_WORK_A_VALUE, _WORK_A_STEP = 4, 1300  # as measured; a step costs that however few the points


class Markov(Latent):
    """A hidden Markov model, whose rows are the observations, one sequence after another."""

    def __init__(
        self, states: int, emission: Joint, rows: Rows, concentration: float, firsts: Array
    ) -> None:
        """Take the sequences in groups. `firsts` are the rows at which sequences begin."""
        simplex_fields = [
            Field("initial", (states,), "simplex", 1),
            Field("transition", (states, states), "simplex", 2),
        ]
        super().__init__(simplex_fields, emission, rows, concentration)
        self.firsts = firsts
        starts = np.array_split(firsts, -(-len(firsts) // _SIDE_BY_SIDE))
        edges = itertools.pairwise([*(each[0] for each in starts), len(rows.counts)])
        self._groups = [
            Recursions(rows.features[first:end], each - first)
            for each, (first, end) in zip(starts, edges, strict=True)
        ]

    def memberships(self, positions: Array) -> Array:
        raw = self.layout.split(positions)
        slopes = self.emission.slopes(raw)[0]
        return np.dstack([group.find_memberships(raw, slopes) for group in self._groups])

    def work(self, points: int) -> int:
        values = points * self.components * len(self.rows.counts)
        return _WORK_A_VALUE * values + _WORK_A_STEP * sum(group.calls for group in self._groups)

    def log_liks(self, positions: Array) -> Iterator[Array]:
        raw = self.layout.split(positions)
        slopes = self.emission.slopes(raw)[0]
        by_group = []
        for group in self._groups:
            parts = group.split_blocks(len(slopes), self.components)
            by_group.append(
                np.vstack([group.score(_take(raw, some), slopes[some]) for some in parts])
            )
        return iter([np.hstack(by_group) + np.add.reduceat(self.rows.constants, self.firsts)])

    def _iter_blocks(self, count: int) -> Iterator[tuple[Recursions, slice]]:
        """Yield each group of sequences with each block of `count` points."""
        for group in self._groups:
            for some in group.split_blocks(count, self.components):
                yield group, some

    def _e_step(self, raw: Raw, slopes: Array) -> tuple[Array, Array, Raw]:
        total, sums, counts = np.zeros(len(slopes)), np.zeros_like(slopes), _make_counts(raw)
        for group, some in self._iter_blocks(len(slopes)):
            parts = group.expect(_take(raw, some), slopes[some])
            for whole, part in zip((total, sums, *counts.values()), parts, strict=True):
                whole[some] += part
        return total, sums, counts

    def _count_choices(self, people: Array) -> Raw:
        follows = np.delete(np.arange(people.shape[1]), self.firsts)
        return {
            "initial": people[:, self.firsts].sum(axis=1),
            "transition": people[:, follows - 1] @ people[:, follows].T,
        }

    def _sum_log_lik(self, raw: Raw, slopes: Array) -> Array:
        total = np.zeros(len(slopes))
        for group, some in self._iter_blocks(len(slopes)):
            total[some] += group.score(_take(raw, some), slopes[some]).sum(axis=1)
        return total

    def _allocate(self, raw: Raw, slopes: Array, rng: np.random.Generator) -> tuple[Array, Raw]:
        sums, counts = np.zeros_like(slopes), _make_counts(raw)
        for group, some in self._iter_blocks(len(slopes)):
            parts = group.allocate(_take(raw, some), slopes[some], rng)
            for whole, part in zip((sums, *counts.values()), parts, strict=True):
                whole[some] += part
        return sums, counts


def _make_counts(raw: Raw) -> Raw:
    """Return counts of zero for the first states, and then for the transitions."""
    return {name: np.zeros_like(raw[name]) for name in ("initial", "transition")}


def _take(raw: Raw, some: slice) -> Raw:
    """Return views of the parameters at some of the points."""
    return {name: values[some] for name, values in raw.items()}
