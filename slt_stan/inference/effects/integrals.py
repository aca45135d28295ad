"""Each block's integral, by the spherical-radial rule of Genz and Monahan.

A block's own term of the density is never seen, but its gradient is, and for all blocks at once.
Along a line through the mode that gives the term itself, at the nodes of a Gauss rule. A block of
one coordinate has one line. A larger one has a random orthogonal frame of them, which makes its
integral unbiased and independent of the others', and so their product unbiased too.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from scipy.special import roots_genlaguerre, roots_legendre

from slt_stan.core import Array
from slt_stan.core.weights import log_sum
from slt_stan.inference.effects.laplace import inverse_root
from slt_stan.inference.effects.layout import Layout
from slt_stan.inference.target import LogDensity

_FAR = np.geomspace(1, 1e5, 68)  # standard deviations at which to look for a second mode
_STENCIL = 8  # slopes through which a polynomial is laid
_METROPOLIS_STEPS, _FREEDOM = 5, 6


class Rule(NamedTuple):
    order: int  # the nodes on a line
    stretch: float = 0.0  # spreads the outer nodes, for heavy tails


FIRST_RULE = Rule(4)
# Each series is tried in turn, until its rules agree.
RULES = (
    [Rule(order) for order in (2, 4, 6, 8, 12, 16, 24, 32, 48, 64)],
    [Rule(order, 0.4) for order in (16, 24, 32, 48, 64, 96)],
)


class Integrals(NamedTuple):
    height: Array  # the log density at the centre
    log_volumes: Array  # (position, block): the log of its integral, over its value at the centre
    nodes: Array  # (position, node, block, coordinate), as offsets from the centre
    log_weights: Array  # (position, node, block)

    @property
    def log_marginal(self) -> Array:
        """With every block integrated out. NaN where the density has a hole."""
        return np.asarray(self.height + self.log_volumes.sum(axis=1))

    def sigma_points(self, frames: Array) -> tuple[Array, Array]:
        """Offsets with each block's first three moments, and weights that all blocks share.

        A gradient in the other coordinates is seen only as a sum over the blocks, so the nodes'
        own weights cannot average it.
        """
        weights = np.nan_to_num(np.exp(self.log_weights - self.log_volumes[:, None])).swapaxes(1, 2)
        mean = weights[:, :, None] @ (nodes := self.nodes.swapaxes(1, 2))
        around, width = nodes - mean, nodes.shape[3]
        whitening = inverse_root((around.mT * weights[:, :, None]) @ around)
        x, z = around @ whitening, math.sqrt(width + 2) * np.moveaxis(frames, 0, 2)
        z = np.concatenate([0 * z[:, :, :1], z, -z], axis=2)
        # Cornish and Fisher's first correction.
        skew = ((z @ x.mT) ** 2 - np.vecdot(x, x)[:, :, None]) * weights[:, :, None] @ around / 6
        plain = (z @ x.mT * weights[:, :, None]) @ around
        shares = np.r_[2, np.full(2 * width, 0.5)] / (width + 2)
        return (mean + plain + skew).swapaxes(1, 2), shares


def integrate(
    density: LogDensity,
    layout: Layout,
    centre: Array,
    root: Array,
    rule: Rule,
    frames: Array,
) -> Integrals:
    """Any `centre` and `root` give the same answer. Near the mode, a short `rule` is enough."""
    order, width = rule.order, layout.width
    radii, log_weights, to_means = _nodes(rule, width)
    lines = _lines(root, frames)
    nodes = (radii[:, None, None] * lines[:, :, None]).reshape(
        len(centre), -1, *layout.blocks.shape
    )
    value, slope = _at(density, layout, centre, np.hstack([0 * nodes[:, :1], nodes]))
    by_line = slope[:, 1:].reshape(len(centre), width, order, -1, width)
    along = np.einsum("slrgi,slgi->slrg", by_line, lines)
    along = np.insert(along, order // 2, np.einsum("sgi,slgi->slg", slope[:, 0], lines), axis=2)
    # A polynomial overshoots beside a cliff, such as a Poisson term has.
    ends = along[:, :, 1:], along[:, :, :-1]
    low, high = np.minimum(*ends), np.maximum(*ends)
    means = np.clip(to_means @ along, low - np.abs(low) / 4, high + np.abs(high) / 4)
    left, right = np.split(means * np.diff(np.insert(radii, order // 2, 0))[:, None], 2, axis=2)
    heights = np.concatenate(
        [-left[:, :, ::-1].cumsum(axis=2)[:, :, ::-1], right.cumsum(axis=2)], 2
    )
    each = (heights + log_weights[:, None]).reshape(nodes.shape[:3]) + log_volume(root)[:, None]
    height = np.where(np.isfinite(value).all(axis=1), value[:, 0], np.nan)
    return Integrals(height, log_sum(each.swapaxes(0, 1)), nodes, each)


def log_volume(root: Array) -> Array:
    """The log integral of a normal density with this root, over its peak."""
    return np.asarray(np.linalg.slogdet(root)[1] + root.shape[-1] / 2 * math.log(2 * math.pi))


def rises(density: LogDensity, layout: Layout, start: Array, steps: Array, order: int) -> Array:
    """(position, block): how much each block's own term gains by its step."""
    nodes, weights = roots_legendre(order)
    value, slope = _at(density, layout, start, (nodes[:, None, None] + 1) / 2 * steps[:, None])
    gain = np.einsum("n,sngi,sgi->sg", weights / 2, slope, steps)
    return np.where(np.isfinite(value).all(axis=1, keepdims=True), gain, np.nan)


def drawn(
    density: LogDensity,
    layout: Layout,
    centre: Array,
    root: Array,
    rule: Rule,
    rng: np.random.Generator,
) -> Array:
    """The blocks drawn given all else: a node by its weight, then independence Metropolis."""
    found = integrate(density, layout, centre, root, rule, random_frames(root, rng))
    width = root.shape[3]
    chosen = (found.log_weights + rng.gumbel(size=found.log_weights.shape)).argmax(axis=1)
    offsets = np.take_along_axis(found.nodes, chosen[:, None, :, None], axis=1)[:, 0]
    y, squares = centre.copy(), (np.linalg.solve(root, offsets[..., None]) ** 2).sum(axis=(2, 3))
    layout.by_block(y)[:] += offsets
    for _ in range(_METROPOLIS_STEPS):
        z = rng.standard_normal(offsets.shape)
        z *= np.sqrt(_FREEDOM / rng.chisquare(_FREEDOM, (*squares.shape, 1)))
        steps = layout.by_block(centre - y) + np.einsum("sgik,sgk->sgi", root, z)
        odds = (_FREEDOM + np.vecdot(z, z)) / (_FREEDOM + squares)
        gain = rises(density, layout, y, steps, 2 + rule.order // 4) + (
            _FREEDOM + width
        ) / 2 * np.log(odds)
        is_taken = rng.exponential(size=gain.shape) > -gain
        layout.by_block(y)[is_taken] += steps[is_taken]
        squares[is_taken] = np.vecdot(z, z)[is_taken]
    return y


def has_other_modes(
    density: LogDensity, layout: Layout, centre: Array, root: Array, rng: np.random.Generator
) -> bool:
    """Whether any block's term rises again, anywhere along its lines."""
    for line in _lines(root, random_frames(root, rng)).swapaxes(0, 1):
        for row in range(len(centre)):
            nodes = np.r_[_FAR, -_FAR][:, None, None] * line[[row], None]
            if (np.vecdot(_at(density, layout, centre[[row]], nodes)[1], nodes) > 0.1).any():
                return True
    return False


def _at(density: LogDensity, layout: Layout, centre: Array, offsets: Array) -> tuple[Array, Array]:
    points = np.repeat(centre[:, None], offsets.shape[1], axis=1)
    layout.by_block(points)[:] += offsets
    value, gradient = density(points)
    return value, layout.by_block(gradient)


def random_frames(root: Array, rng: np.random.Generator) -> Array:
    """(line, position, block, coordinate). Gram–Schmidt by hand is quick on many tiny frames."""
    frames = rng.standard_normal((root.shape[3], *root.shape[:3]))
    for k, line in enumerate(frames):
        line /= np.sqrt(np.einsum("sgi,sgi->sg", line, line))[..., None]
        frames[k + 1 :] -= np.einsum("lsgi,sgi->lsg", frames[k + 1 :], line)[..., None] * line
    return frames


def _lines(root: Array, frames: Array) -> Array:
    return np.asarray(np.einsum("sgik,lsgk->slgi", root, frames))


@functools.cache
def _nodes(rule: Rule, width: int) -> tuple[Array, Array, Array]:
    """Radii and log weights for |r|^(width−1) exp(−r²/2). Then the matrix that turns slopes at
    the radii and at 0 into the mean slope between each two of those."""
    order, stretch = rule
    squares, weights = roots_genlaguerre(order // 2, width / 2 - 1)
    radii = np.r_[-np.sqrt(2 * squares)[::-1], np.sqrt(2 * squares)]
    weights = np.r_[weights[::-1], weights] / (2 * width * weights.sum())
    knots, size = np.insert(radii, order // 2, 0), min(_STENCIL, order + 1)
    to_means = np.zeros((order, order + 1))
    for k, first in enumerate(np.clip(np.arange(order) + 1 - size // 2, 0, order + 1 - size)):
        places = (knots[first : first + size] - knots[k]) / (knots[k + 1] - knots[k])
        powers = np.vander(places, increasing=True).T
        to_means[k, first : first + size] = np.linalg.solve(powers, 1 / np.arange(1, size + 1))
    far, rate = np.sinh(stretch * knots) / stretch if stretch else knots, np.cosh(stretch * knots)
    to_means *= np.outer(np.diff(knots) / np.diff(far), rate)
    far, rate = np.delete([far, rate], order // 2, axis=1)
    return far, np.log(weights * rate * (far / radii) ** (width - 1)) + radii**2 / 2, to_means
