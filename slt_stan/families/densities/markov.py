"""Components that follow each other as a Markov chain: the forward and backward recursions.

A step in time is a call of NumPy, so each serves many points and every sequence. The rows are
packed for that: all the first steps, then all the second, with the longest sequence first.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from slt_stan.core import Array
from slt_stan.families.densities import priors
from slt_stan.families.densities.base import blocks
from slt_stan.families.densities.emissions import Joint
from slt_stan.families.densities.latent import Latent, Rows
from slt_stan.families.densities.layout import Field, Raw

_BLOCK_VALUES = 4_000_000  # the most (row, state, point) values in a block of points
_FEWEST_STEPS = 50  # a block is sized as if the longest sequence had at least so many
_VALUES_A_STEP = 2000  # beyond which a larger block saves no time, and outgrows the cache
_WORK_A_VALUE, _WORK_A_STEP = 4, 1300  # as measured; a step costs that however few the points


class _Filtered(NamedTuple):
    """The result of the forward recursion, with the rows packed by time."""

    steps: Array  # (row, point): each step's log density, given those before
    forward: Array  # (row, state, point): the states' probabilities, given the steps so far
    moves: Array  # (from, to, point)
    density: Array  # (row, state, point), relative to the largest
    scale: Array  # (row, 1, point): each step's density given those before, likewise


class Markov(Latent):
    """A hidden Markov model, whose rows are the observations, one sequence after another."""

    def __init__(
        self, states: int, emission: Joint, rows: Rows, concentration: float, firsts: Array
    ) -> None:
        """Pack the rows by time. `firsts` are the rows at which sequences begin."""
        simplex_fields = [
            Field("initial", (states,), "simplex", 1),
            Field("transition", (states, states), "simplex", 2),
        ]
        super().__init__(simplex_fields, emission, rows, concentration)
        self.firsts = firsts
        lengths = np.diff(firsts, append=len(rows.counts))
        time = np.arange(len(rows.counts)) - np.repeat(firsts, lengths)
        packed = np.lexsort((-np.repeat(lengths, lengths), time))
        self._unpacked = packed.argsort()
        self._features = rows.features[packed]
        self._before = self._unpacked[packed[len(firsts) :] - 1]  # of each row but the first ones
        self._lasts = self._unpacked[firsts + lengths - 1]
        edges = np.cumsum([0, *np.bincount(time)]).tolist()
        self._times = list(itertools.starmap(slice, itertools.pairwise(edges)))
        self._rank = np.arange(len(time)) - np.array(edges)[time[packed]]  # of its sequence
        # For each time but the first: the rows before it whose sequences go on, and its own rows.
        self._pairs = [
            (slice(before.start, before.start + now.stop - now.start), now)
            for before, now in itertools.pairwise(self._times)
        ]

    def memberships(self, positions: Array) -> Array:
        raw = self.layout.split(positions)
        _, shares, _ = self._smooth(raw, self.emission.slopes(raw)[0])
        return np.asarray(shares[self._unpacked].T)

    def work(self, points: int) -> int:
        values = points * self.components * len(self._features)
        return _WORK_A_VALUE * values + _WORK_A_STEP * len(self._times)

    def log_liks(self, positions: Array) -> Iterator[Array]:
        parts = []
        for some in self._split_blocks(len(positions)):
            raw = self.layout.split(positions[some])
            steps = self._filter(raw, self.emission.slopes(raw)[0]).steps[self._unpacked]
            parts.append(np.add.reduceat(steps.T + self.rows.constants, self.firsts, axis=1))
        return iter([np.vstack(parts)])

    def _e_step(self, raw: Raw, slopes: Array) -> tuple[Array, Array, Raw]:
        total, sums = np.empty(len(slopes)), np.empty_like(slopes)
        counts = {name: np.empty_like(raw[name]) for name in ("initial", "transition")}
        for some in self._split_blocks(len(slopes)):
            total[some], shares, counts["transition"][some] = self._smooth(
                _take_points(raw, some), slopes[some]
            )
            counts["initial"][some] = shares[self._times[0]].sum(axis=0).T
            sums[some] = np.tensordot(self._features.T, shares, 1).T
        return total, sums, counts

    def _count_choices(self, people: Array) -> Raw:
        follows = np.delete(np.arange(people.shape[1]), self.firsts)
        return {
            "initial": people[:, self.firsts].sum(axis=1),
            "transition": people[:, follows - 1] @ people[:, follows].T,
        }

    def _sum_log_lik(self, raw: Raw, slopes: Array) -> Array:
        total = np.empty(len(slopes))
        for some in self._split_blocks(len(slopes)):
            total[some] = self._filter(_take_points(raw, some), slopes[some]).steps.sum(axis=0)
        return total

    def _allocate(self, raw: Raw, slopes: Array, rng: np.random.Generator) -> tuple[Array, Raw]:
        sums = np.empty_like(slopes)
        states = np.arange(self.components)[:, None]
        counts = {name: np.empty_like(raw[name]) for name in ("initial", "transition")}
        for some in self._split_blocks(len(slopes)):
            path = self._draw_path(_take_points(raw, some), slopes[some], rng)
            is_in = 1.0 * (path[:, None] == states)
            sums[some] = np.tensordot(self._features.T, is_in, 1).T
            counts["initial"][some] = is_in[self._times[0]].sum(axis=0).T
            counts["transition"][some] = self._sum_pairs(is_in, is_in).transpose(2, 0, 1)
        return sums, counts

    def _split_blocks(self, count: int) -> list[slice]:
        """Return slices that take `count` points a block at a time."""
        most = min(_BLOCK_VALUES, _VALUES_A_STEP * max(len(self._times), _FEWEST_STEPS))
        return blocks(count, self.components * len(self._features), most)

    def _sum_pairs(self, earlier: Array, later: Array) -> Array:
        """Return the sum over transitions of `earlier` times `later`, as (from, to, point).

        Both are (row, state, point). `earlier` is read before each transition, and `later` after
        it.
        """
        return np.asarray(
            np.einsum("tin,tjn->ijn", earlier[self._before], later[len(self.firsts) :])
        )

    def _draw_path(self, raw: Raw, slopes: Array, rng: np.random.Generator) -> Array:
        """Return a draw of the states, as (row, point), made from the last step back."""
        _, forward, moves, _, _ = self._filter(raw, slopes)
        length, size, count = forward.shape
        # Each step's state is drawn at once for every state that could follow it.
        marks = rng.random((length, 1, count)) * np.einsum("tin,ijn->tjn", forward, moves)
        given_next = np.zeros(forward.shape, np.int8)
        below = np.zeros_like(forward)
        for state in range(size - 1):
            below += forward[:, state, None] * moves[state]
            given_next += below < marks
        below = forward[self._lasts, :-1].cumsum(axis=1)
        given_next[self._lasts] = (below < rng.random((len(below), 1, count))).sum(1, keepdims=True)
        # Within one time, (sequence, state, point) is flattened, so that a step is one look-up.
        origin = self._rank[:, None] * (size * count) + np.arange(count)
        places = given_next * np.intp(count) + origin[:, None]
        path = np.empty_like(origin)
        following = origin[self._times[0]].copy()
        for now in reversed(self._times):
            current = following[: now.stop - now.start]
            path[now] = current[:] = places[now].take(current)
        return np.asarray((path - origin) // count)

    def _filter(self, raw: Raw, slopes: Array) -> _Filtered:
        """Return the result of the forward recursion, which is rescaled at every step."""
        first = self._times[0]
        initial = np.exp(priors.log_shares(raw["initial"])).T
        moves = np.exp(priors.log_shares(raw["transition"])).transpose(1, 2, 0).copy()
        density = np.tensordot(self._features, slopes.T, 1)
        largest = density.max(axis=1, keepdims=True)
        density -= largest
        np.exp(density, out=density)
        forward, scale = np.empty_like(density), np.empty_like(largest)
        forward[first] = initial
        for before, now in [(None, first), *self._pairs]:
            joint = forward[now]
            if before is not None:
                np.einsum("sin,ijn->sjn", forward[before], moves, out=joint)
            joint *= density[now]
            joint /= np.add.reduce(joint, axis=1, keepdims=True, out=scale[now])
        return _Filtered((np.log(scale) + largest)[:, 0], forward, moves, density, scale)

    def _smooth(self, raw: Raw, slopes: Array) -> tuple[Array, Array, Array]:
        """Return the log likelihood, the states' probabilities and the expected transitions.

        They are (point,), (row, state, point) and (point, from, to).
        """
        steps, forward, moves, density, scale = self._filter(raw, slopes)
        density /= scale
        backward = np.ones_like(density)
        for before, now in reversed(self._pairs):
            ahead = density[now]
            ahead *= backward[now]
            np.einsum("ijn,sjn->sin", moves, ahead, out=backward[before])
        pairs = self._sum_pairs(forward, density) * moves
        forward *= backward
        return steps.sum(axis=0), forward, pairs.transpose(2, 0, 1)


def _take_points(raw: Raw, some: slice) -> Raw:
    """Return views of the parameters at some of the points."""
    return {name: values[some] for name, values in raw.items()}
