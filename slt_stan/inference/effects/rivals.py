"""Look for a second mode of a mixed model's posterior.

The joint density misleads here: it has necks that hold no mass, and peaks that are no modes of the
scales. So it only supplies starts, and the marginal density is what is climbed.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Protocol, Self, TypeVar

import numpy as np

from slt_stan.core import Array
from slt_stan.inference import peaks
from slt_stan.inference.effects import outer
from slt_stan.inference.effects.layout import Layout
from slt_stan.inference.effort import CHEAP_DIMENSION
from slt_stan.inference.search import WIDEST_SEARCH, search
from slt_stan.inference.target import FREE, POSITIVE, LogDensity, Target, centre_and_scale

_MOST_PEAKS = 3
_FAR = 4.0  # in the logarithm of every scale at once
_DIP = 1.0  # nats, from which a valley counts


class _Marginal(outer.Surface, Protocol):
    layout: Layout

    def has_mode_of(self, other: Self) -> bool: ...

    def has_peaks(self, positions: Array) -> bool: ...


M = TypeVar("M", bound=_Marginal)


def has_another_mode(
    target: Target,
    surface_at: Callable[[Array], M],
    marginal: M,
    proposal: outer.Profiles,
    x: Array,
    rng: np.random.Generator,
) -> bool:
    """`x` is draws of the mode that the proposal covers. `surface_at` takes a start."""
    layout, kinds = marginal.layout, np.asarray(target.constraints())
    lowest = proposal.height - 4 - len(proposal.mode)  # of a mode that counts

    def is_home(other: M, place: Array, height: float) -> bool:
        is_near = height > lowest or np.abs(place - proposal.mode).max() < _FAR / 2
        if not is_near or height > proposal.height + 2 * _DIP:
            return False
        way = place + np.array([[0.25], [0.5], [0.75]]) * (proposal.mode - place)
        is_joined = marginal.heights(way).min() > min(height, proposal.height) - _DIP
        return bool(is_joined) and marginal.has_mode_of(other)

    # A change of sign is the commonest way from one mode to another.
    mirrored = np.where(kinds == POSITIVE, x[0], -x[0])
    place = np.where(kinds[layout.outer] == POSITIVE, proposal.mode, -proposal.mode)
    if (kinds[layout.outer] != POSITIVE).any():
        other = surface_at(mirrored)
        (height,), _ = other.slopes(place[None])
        if height > lowest and not is_home(other, place, height):
            return True
    tops = _joint_peaks(target, layout, x, rng)
    if len(tops):
        high = tops[target.joint(tops)[0] > np.quantile(target.joint(x)[0], 0.1)]
        if len(high) and not marginal.has_peaks(high):
            return True
    for start in [*tops[:_MOST_PEAKS], *_starts(target, layout, x, rng)]:
        other = surface_at(start)
        place, height = outer.climbed(other, start[layout.outer], functools.partial(is_home, other))
        if height > lowest and not is_home(other, place, height):
            return True
    return False


def _joint_peaks(target: Target, layout: Layout, x: Array, rng: np.random.Generator) -> Array:
    """By the search that a small model would get on any other path. Those in the neck of a funnel
    are left out: it lies far below the draws' scales, where rounding makes false peaks."""
    if x.shape[1] > WIDEST_SEARCH:
        return x[:0]
    tops = search(target, 1.0, x[None], rng, widely=True).ends.tops
    is_scale = np.asarray(target.constraints())[layout.outer] == POSITIVE
    is_neck = (tops[:, layout.outer] < x[:, layout.outer].min(axis=0) - _FAR)[:, is_scale]
    return np.asarray(tops[~is_neck.any(axis=1)][: peaks.MAX_PEAKS])


def _starts(target: Target, layout: Layout, x: Array, rng: np.random.Generator) -> Iterator[Array]:
    kinds = np.asarray(target.constraints())
    centre, scale = centre_and_scale(x)
    is_outer, is_dense = (
        np.isin(np.arange(len(centre)), part) for part in (layout.outer, layout.dense)
    )
    yield from target.starts(rng)[:_MOST_PEAKS]
    # A prior that is too narrow makes two modes: one at the data's own values, and one where a
    # wide scale explains them.
    is_scale = is_outer & (kinds == POSITIVE)
    is_scale = is_scale if is_scale.any() else is_outer
    for start in centre + _FAR * np.array([[-1], [1]]) * is_scale:
        held = np.where(is_outer & (is_scale | (kinds != FREE)), 0, scale)
        yield from peaks.climb(target.joint, start[None], held, 50, level=0.01).position
    # With the blocks and the hierarchy held, what is left is an ordinary regression.
    if (is_free := is_dense | (is_outer & (kinds != POSITIVE))).any():
        part = _Part(target, x[0], np.flatnonzero(is_free))
        is_small = len(centre) <= CHEAP_DIMENSION
        own, ends, *_ = search(part, 1.0, x[None, :, is_free], rng, widely=is_small)
        homes = np.repeat(own.position[:1], len(ends.tops), axis=0)
        yield from part.whole(
            ends.tops[~peaks.are_joined(part.joint, ends.tops, homes)][:_MOST_PEAKS]
        )


class _Part(Target):
    """Some coordinates of a target, with the others held."""

    def __init__(self, target: Target, held: Array, axes: Array) -> None:
        self._target, self._held, self._axes = target, held, axes

    def whole(self, positions: Array) -> Array:
        x = np.tile(self._held, (len(positions), 1))
        x[:, self._axes] = positions
        return x

    def prior(self, positions: Array) -> tuple[Array, Array]:
        return self._of(self._target.prior, positions)

    def joint(self, positions: Array) -> tuple[Array, Array]:
        return self._of(self._target.joint, positions)

    def prior_draws(self, chains: int, draws: int, rng: np.random.Generator) -> Array:
        return self._target.prior_draws(chains, draws, rng)[..., self._axes]

    def _of(self, density: LogDensity, positions: Array) -> tuple[Array, Array]:
        parts = np.array_split(positions, 1 + len(positions) * len(self._held) // 1_000_000)
        values, gradients = zip(*(density(self.whole(part)) for part in parts), strict=True)
        return np.concatenate(values), np.vstack([each[:, self._axes] for each in gradients])
