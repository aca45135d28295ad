"""The density of the outer coordinates, with every effect integrated out.

The blocks are integrated by quadrature. The dense coordinates are drawn around their mode and
weighed by the exact density, so that no error of Laplace's approximation is left.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from slt_stan.core import Array
from slt_stan.core.weights import log_sum
from slt_stan.inference.effects import integrals, laplace
from slt_stan.inference.effects.integrals import FIRST_RULE, Rule
from slt_stan.inference.effects.laplace import Laplace
from slt_stan.inference.effects.layout import Layout
from slt_stan.inference.target import LogDensity

_STEP = 1e-4  # of a finite difference
_ROUGH_DRAWS = 200
NO_MODE = "its effects have no mode, given the other parameters"


class Unsuited(Exception):
    """The effects cannot be integrated out of this density. The message says why."""


class SeveralModes(Unsuited):
    """The posterior has a second mode, which a proposal around the first would miss."""


class ImproperEffect(Unsuited):
    """An effect has no proper prior to be integrated over."""


class Weighed(NamedTuple):
    log_density: Array  # unbiased on the scale of the density itself
    is_rough: Array  # where a block's integral failed, and Laplace's value stands in


class Marginal:
    def __init__(self, density: LogDensity, layout: Layout, start: Array) -> None:
        """`start` is a position from which to look for the effects' mode."""
        self.layout, self.density, self.rule = layout, layout.density(density), FIRST_RULE
        self._anchor = Laplace.guess(layout, layout.arranged(start[None]))
        self._top = -math.inf  # the height there
        self._drift = np.zeros((len(layout.outer), layout.size))  # of the mode, with the outer
        # From the joint mode of the dense coordinates to their mean, whitened.
        self._shift = np.zeros(len(layout.dense))
        rng = np.random.default_rng(0)  # the same frames everywhere make `heights` smooth
        self._frames = [integrals.random_frames(self._anchor.block_root, rng) for _ in range(2)]

    @property
    def cost(self) -> int:
        """In gradients, of one outer position."""
        return cost(self.layout, self.rule)

    def has_mode_of(self, other: "Marginal") -> bool:
        """Whether the two find the same effects, at the highest point that `other` has seen."""
        found = self._fitted(other._anchor.mode[:, : len(self.layout.outer)])
        gap, dense = (
            (found.mode - other._anchor.mode)[0],
            slice(len(self.layout.outer), self.layout.shared),
        )
        own = np.linalg.solve(found.block_root[0], self.layout.by_block(gap)[..., None])
        return bool(
            (np.abs(np.r_[own.ravel(), np.linalg.solve(found.dense_root[0], gap[dense])]) < 3).all()
        )

    def has_peaks(self, positions: Array) -> bool:
        """Whether these peaks of the joint density are the modes that it finds at their scales."""
        y = self.layout.arranged(positions)
        own = self._fitted(y[:, : len(self.layout.outer)]).mode
        return not (np.abs(self.density(y)[0] - self.density(own)[0]) > 1).any()

    def heights(self, outer: Array) -> Array:
        """A smooth approximation, with Laplace's method for the dense coordinates."""
        return np.concatenate([self._height(found)[0] for found in self._batches(outer)])

    def slopes(self, outer: Array) -> tuple[Array, Array]:
        """`heights`, with their gradients by Fisher's identity."""
        heights, gradients = [], []
        for found in self._batches(outer):
            height, gradient, step = self._slope(found)
            heights.append(height)
            gradients.append(gradient)
        if len(outer) == 1 and height[0] > self._top - 0.5:
            self._top, self._shift = height[0], self._shift + step[0]
            self._anchor_at(found)
        return np.concatenate(heights), np.concatenate(gradients)

    def weighed(self, outer: Array, rng: np.random.Generator) -> Weighed:
        values, are_rough = [], []
        for found in self._batches(outer):
            centres, log_proposal = self._around(found, rng)
            roots = np.repeat(found.block_root, centres.shape[1], axis=0)
            flat = np.concatenate(centres)
            frames = integrals.random_frames(roots, rng)
            exact = integrals.integrate(self.density, self.layout, flat, roots, self.rule, frames)
            ratios = exact.log_marginal
            if (is_rough := ~np.isfinite(ratios)).any():
                volumes = integrals.log_volume(roots[is_rough]).sum(axis=1)
                ratios[is_rough] = self.density(flat[is_rough])[0] + volumes
            ratios = np.nan_to_num(
                ratios.reshape(log_proposal.shape) - log_proposal, nan=-np.inf, neginf=-np.inf
            )
            values.append(log_sum(ratios.T) - math.log(centres.shape[1]))
            are_rough.append(is_rough.reshape(ratios.shape).any(axis=1))
        return Weighed(np.concatenate(values), np.concatenate(are_rough))

    def positions(self, outer: Array, rng: np.random.Generator) -> Array:
        """With the blocks drawn exactly. There must be no dense coordinates."""
        parts = (
            integrals.drawn(self.density, self.layout, found.mode, found.block_root, self.rule, rng)
            for found in self._batches(outer)
        )
        return np.vstack([self.layout.restored(y) for y in parts])

    def settle(self, outer: Array, tolerance: float, rng: np.random.Generator) -> Array:
        """Lengthen the quadrature rule until it is within `tolerance` nats at these draws.

        Returns positions whose effects are drawn from the normal approximation.
        """
        centres, roots, drawn = [], [], []
        for found in self._batches(outer):
            found = found.take(np.isfinite(found.mode).all(axis=1))
            centres.append(self._around(found, rng)[0][:, 0])
            roots.append(found.block_root)
            shape = len(found.mode), -(-_ROUGH_DRAWS // len(outer))
            z = rng.standard_normal((*shape, self.layout.size))
            y = found.mode[:, None] + found.offsets(z[..., : len(self._shift)] + self._shift)
            own = np.einsum("sgik,sngk->sngi", found.block_root, self.layout.by_block(z))
            self.layout.by_block(y)[:] += own
            drawn.append(self.layout.restored(y.reshape(-1, self.layout.size)))
        centre, root = np.concatenate(centres), np.concatenate(roots)
        self.rule = settled_rule(self.density, self.layout, centre, root, tolerance, rng)
        return rng.permutation(np.vstack(drawn))

    def _anchor_at(self, found: Laplace) -> None:
        """The search for each later mode starts from this one."""
        count = len(self.layout.outer)
        gradient = self.density(found.mode + np.eye(count + 1, self.layout.size, k=-1) * _STEP)[1]
        each = found.take(np.zeros(count, int))
        self._anchor, self._drift = found, each.newton_step(gradient[1:] - gradient[0]) / _STEP

    def _batches(self, outer: Array) -> Iterator[Laplace]:
        for rows in self.layout.batches(len(outer), self.cost):
            yield self._fitted(outer[rows])

    def _fitted(self, outer: Array) -> Laplace:
        start, count = self._anchor.take(np.zeros(len(outer), int)), outer.shape[1]
        moves = outer - start.mode[:, :count]
        start.mode[:] += moves / np.abs(moves).max(axis=1, keepdims=True, initial=1) @ self._drift
        start.mode[:, :count] = outer
        return laplace.fitted(self.density, self.layout, start)

    def _height(self, found: Laplace) -> tuple[Array, Array, Array]:
        """Also its centre, and the mean gradient there over the blocks."""
        centre = found.mode + found.offsets(self._shift[None, None])[:, 0]
        root, (frames, others) = found.block_root, self._frames
        exact = integrals.integrate(self.density, self.layout, centre, root, self.rule, frames)
        offsets, shares = exact.sigma_points(others)
        points = np.repeat(centre[:, None], len(shares), axis=1)
        self.layout.by_block(points)[:] += offsets
        gradient = shares @ self.density(points)[1]
        self.layout.by_block(gradient)[:] = 0
        gain = (found.whitened(gradient)[0] ** 2).sum(axis=1) / 2
        height = exact.log_marginal + gain + integrals.log_volume(found.dense_root)
        return np.where(np.isfinite(height), height, -np.inf), shares @ points, gradient

    def _slope(self, found: Laplace) -> tuple[Array, Array, Array]:
        height, centre, gradient = self._height(found)
        dense, count = len(self.layout.dense), len(self.layout.outer)
        if not dense:
            return height, gradient[:, :count], gradient[:, :0]
        # Second differences give what the spread of the dense coordinates adds to the mean.
        axes = found.offsets(np.vstack([np.zeros(dense), np.eye(dense), -np.eye(dense)])[None])
        around = self.density(centre[:, None] + axes)[1]
        gradient += (around[:, 1:] - around[:, :1]).sum(axis=1) / 2
        # The mean gradient of the effects must be zero, which corrects for their skew.
        shifted = self.density(centre + found.newton_step(gradient))[1]
        gradient[:, :count] += (shifted - around[:, 0])[:, :count]
        return height, gradient[:, :count], found.whitened(gradient)[0]

    def _around(self, found: Laplace, rng: np.random.Generator) -> tuple[Array, Array]:
        """Mirrored pairs of draws of the dense coordinates from a t, with their log densities."""
        if not (dense := len(self.layout.dense)):
            return found.mode[:, None].copy(), np.zeros((len(found.mode), 1))
        shape, freedom = (len(found.mode), _pairs(self.layout, self.rule)), 6 + 3 * dense
        z = rng.standard_normal((*shape, dense))
        z *= np.sqrt(freedom / rng.chisquare(freedom, (*shape, 1)))
        z = np.hstack([z, -z])
        constant = math.lgamma((freedom + dense) / 2) - math.lgamma(freedom / 2)
        log_density = constant - dense / 2 * math.log(freedom / 2)
        log_density -= (freedom + dense) / 2 * np.log1p(np.vecdot(z, z) / freedom)
        centres = found.mode[:, None] + found.offsets(z + self._shift)
        return centres, log_density - integrals.log_volume(found.dense_root)[:, None]


def cost(layout: Layout, rule: Rule = FIRST_RULE) -> int:
    draws = 2 * _pairs(layout, rule) if len(layout.dense) else 1
    return _newton_cost(layout) + draws * (1 + layout.width * rule.order)


def _newton_cost(layout: Layout) -> int:
    return 5 + layout.width + len(layout.dense)


def _pairs(layout: Layout, rule: Rule) -> int:
    return max(1, _newton_cost(layout) // (3 * layout.width * rule.order))


def settled_rule(
    density: LogDensity,
    layout: Layout,
    centre: Array,
    root: Array,
    tolerance: float,
    rng: np.random.Generator,
) -> Rule:
    """The shortest by which the log marginal is, on average over these draws, within `tolerance`
    nats of what the next two give."""
    if not len(centre):
        raise Unsuited(NO_MODE)
    if integrals.has_other_modes(density, layout, centre[:4], root[:4], rng):
        raise Unsuited("a group's effects have several modes, given the other parameters")
    frames = integrals.random_frames(root, rng)
    for series in integrals.RULES:
        found = list[Array]()
        for rule in series:
            parts = (
                integrals.integrate(
                    density, layout, centre[rows], root[rows], rule, frames[:, rows]
                )
                for rows in layout.batches(len(centre), rule.order * layout.width)
            )
            found.append(np.concatenate([part.log_marginal for part in parts]))
            if len(found) > 2:
                gaps = np.abs(np.array(found[-2:]) - found[-3]).max(axis=0)
                if np.isfinite(gaps).mean() > 0.7 and np.nanmean(gaps) < tolerance:
                    return series[len(found) - 3]
    raise Unsuited("a group's effects are too far from normal, given the other parameters")
