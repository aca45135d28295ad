"""The forward and backward recursions of a hidden Markov model, for some of its sequences.

A step in time is a call of NumPy, so each serves many points and every piece of a `Packing`.
"""

from typing import NamedTuple

import numpy as np

from slt_stan.core import Array
from slt_stan.families.densities import priors
from slt_stan.families.densities.base import FEWEST_POINTS, blocks
from slt_stan.families.densities.layout import Raw
from slt_stan.families.densities.packing import Packing

_BLOCK_VALUES = 4_000_000  # the most (row, state, point) values in a block of points
_FEWEST_STEPS = 50  # a block is sized as if the longest sequence had at least so many
_VALUES_A_STEP = 2000  # beyond which a larger block saves no time, and outgrows the cache


class _Filtered(NamedTuple):
    """The result of the forward recursion, with the rows packed by time."""

    steps: Array  # (row, point): each step's log density, given those before
    forward: Array  # (row, state, point): the states' probabilities, given the steps so far
    moves: Array  # (from, to, point)
    density: Array  # (row, state, point), relative to the largest
    scale: Array  # (row, 1, point): each step's density given those before, likewise
    # (piece, from, to, point), up to a factor: the density of a piece and the state after it, given
    # its first state. It is empty unless a sequence is cut.
    transfers: Array


class Recursions:
    """Throughout, `raw` and `slopes` are those of a block of points, as for `Latent`."""

    def __init__(self, features: Array, firsts: Array) -> None:
        """`firsts` are the rows at which sequences begin."""
        self._firsts = firsts
        self._packing = Packing(len(features), firsts)
        self._features = features[self._packing.order]
        self.calls = len(self._packing.times)  # of NumPy, in proportion

    def score(self, raw: Raw, slopes: Array) -> Array:
        """Return each sequence's log likelihood less its constants, as (point, sequence)."""
        steps = self._filter(raw, slopes).steps[self._packing.places]
        return np.asarray(np.add.reduceat(steps, self._firsts).T)

    def find_memberships(self, raw: Raw, slopes: Array) -> Array:
        """Return each row's probability of each state, as (point, state, row)."""
        return np.asarray(self._smooth(raw, slopes)[1][self._packing.places].T)

    def expect(self, raw: Raw, slopes: Array) -> tuple[Array, Array, Array, Array]:
        """Return the log likelihood, and the expected sums, first states and transitions."""
        total, shares, transitions = self._smooth(raw, slopes)
        return total, *self._add_up(shares), transitions

    def allocate(
        self, raw: Raw, slopes: Array, rng: np.random.Generator
    ) -> tuple[Array, Array, Array]:
        """Return the sums, first states and transitions under one draw of all the states."""
        path = self._draw_path(raw, slopes, rng)
        is_in = 1.0 * (path[:, None] == np.arange(slopes.shape[1])[:, None])
        return *self._add_up(is_in), self._sum_pairs(is_in, is_in).transpose(2, 0, 1)

    def _add_up(self, shares: Array) -> tuple[Array, Array]:
        """Return the sums and the first states, given the rows' shares as (row, state, point)."""
        sums = np.tensordot(self._features.T, shares, 1).T
        return sums, shares[self._packing.firsts].sum(axis=0).T

    def split_blocks(self, count: int, states: int) -> list[slice]:
        """Return slices that take `count` points a block at a time."""
        values_each = states * len(self._features)
        ample = _VALUES_A_STEP * max(len(self._packing.times), _FEWEST_STEPS)
        most = min(_BLOCK_VALUES, max(ample, FEWEST_POINTS * values_each))
        return blocks(count, values_each, most)

    def _sum_pairs(self, earlier: Array, later: Array) -> Array:
        """Return the sum over transitions of `earlier` times `later`, as (from, to, point).

        Both are (row, state, point). `earlier` is read before each transition, and `later` after
        it.
        """
        packing = self._packing
        return np.asarray(np.einsum("tin,tjn->ijn", earlier[packing.earlier], later[packing.later]))

    def _draw_path(self, raw: Raw, slopes: Array, rng: np.random.Generator) -> Array:
        """Return a draw of the states, as (row, point), made from the last step back."""
        packing = self._packing
        filtered = self._filter(raw, slopes)
        forward, moves = filtered.forward, filtered.moves
        length, size, count = forward.shape
        # Each step's state is drawn at once for every state that could follow it.
        marks = rng.random((length, 1, count)) * np.einsum("tin,ijn->tjn", forward, moves)
        given_next = np.zeros(forward.shape, np.int8)
        below = np.zeros_like(forward)
        for state in range(size - 1):
            below += forward[:, state, None] * moves[state]
            given_next += below < marks
        below = forward[packing.lasts, :-1].cumsum(axis=1)
        marks = rng.random((len(below), 1, count))
        given_next[packing.lasts] = (below < marks).sum(axis=1, keepdims=True)
        # Within one time, (piece, state, point) is flattened, so that a step is one look-up.
        origin = packing.piece[:, None] * (size * count) + np.arange(count)
        places = given_next * np.intp(count) + origin[:, None]
        following = origin[packing.times[0]].copy()
        if packing.links:
            every = following[:, None] + count * np.arange(size)[:, None]
            entries = self._trace_back(places, every)[packing.times[0]]
            for before, now in reversed(packing.links):
                following[before] += entries.take(following[now]) - origin[now]
        return np.asarray((self._trace_back(places, following) - origin) // count)

    def _trace_back(self, places: Array, following: Array) -> Array:
        """Return the place of each row's state, given those that follow the pieces."""
        path = np.empty((len(places), *following.shape[1:]), np.intp)
        following = following.copy()
        for now in reversed(self._packing.times):
            current = following[: now.stop - now.start]
            path[now] = current[:] = places[now].take(current)
        return path

    def _filter(self, raw: Raw, slopes: Array) -> _Filtered:
        """Return the result of the forward recursion, which is rescaled at every step."""
        packing = self._packing
        moves = np.exp(priors.log_shares(raw["transition"])).transpose(1, 2, 0).copy()
        density = np.tensordot(self._features, slopes.T, 1)
        largest = density.max(axis=1, keepdims=True)
        density -= largest
        np.exp(density, out=density)
        forward, scale = np.empty_like(density), np.empty_like(largest)
        forward[packing.firsts] = np.exp(priors.log_shares(raw["initial"])).T
        transfers = self._cross_pieces(density, moves) if packing.links else np.empty(0)
        for before, now in packing.links:
            ahead = np.einsum("sin,sijn->sjn", forward[before], transfers[before])
            forward[now] = ahead / ahead.sum(axis=1, keepdims=True)
        for previous, time in [(None, packing.times[0]), *packing.steps]:
            joint = forward[time]
            if previous is not None:
                np.einsum("sin,ijn->sjn", forward[previous], moves, out=joint)
            joint *= density[time]
            joint /= np.add.reduce(joint, axis=1, keepdims=True, out=scale[time])
        steps = (np.log(scale) + largest)[:, 0]
        return _Filtered(steps, forward, moves, density, scale, transfers)

    def _cross_pieces(self, density: Array, moves: Array) -> Array:
        """Return the `transfers` of `_Filtered`, by a forward recursion from each first state."""
        size, _, count = moves.shape
        times = self._packing.times
        # With the pieces last, each point's step is one product of matrices.
        transfers = np.zeros((count, size, size, times[0].stop)) + np.eye(size)[..., None]
        to_next = np.ascontiguousarray(moves.T)
        for now in times:
            going = transfers[..., : now.stop - now.start]
            joint = going * np.ascontiguousarray(density[now].T)[:, :, None]
            moved = (to_next @ joint.reshape(count, size, -1)).reshape(joint.shape)
            np.divide(moved, moved.sum(axis=(1, 2), keepdims=True), out=going)
        return transfers.T

    def _smooth(self, raw: Raw, slopes: Array) -> tuple[Array, Array, Array]:
        """Return the log likelihood, the states' probabilities and the expected transitions.

        They are (point,), (row, state, point) and (point, from, to).
        """
        packing = self._packing
        steps, forward, moves, density, scale, transfers = self._filter(raw, slopes)
        density /= scale
        backward = np.ones_like(density)
        beyond = backward[packing.times[0]].copy()  # of the rows after a piece, given their first
        for before, now in reversed(packing.links):
            rest = np.einsum("sijn,sjn->sin", transfers[now], beyond[now])
            beyond[before] = rest / rest.sum(axis=1, keepdims=True)
            ends = packing.ends[before]
            at_ends = np.einsum("ijn,sjn->sin", moves, beyond[before])
            backward[ends] = at_ends / (forward[ends] * at_ends).sum(axis=1, keepdims=True)
        for previous, time in [*reversed(packing.steps), (None, packing.times[0])]:
            ahead = density[time]
            ahead *= backward[time]
            if previous is not None:
                np.einsum("ijn,sjn->sin", moves, ahead, out=backward[previous])
        pairs = self._sum_pairs(forward, density) * moves
        forward *= backward
        return steps.sum(axis=0), forward, pairs.transpose(2, 0, 1)
