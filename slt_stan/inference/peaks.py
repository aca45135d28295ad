"""Climb to the peaks of a density from many starts at once, and measure them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.sparse.csgraph import connected_components

from slt_stan.core import Array
from slt_stan.inference.mixture import Mixture
from slt_stan.inference.target import LogDensity

MAX_PEAKS = 24
NEGLIGIBLE = 20  # nats of mass below the heaviest, by Laplace's approximation
_STEPS, _MEMORY = 120, 8
_DIP = 2  # nats below the lower of two points, which a path between them must fall to part them
_ALONG = np.linspace(0, 1, 11)[:, None]


class Ends(NamedTuple):
    """Of climbs, highest first."""

    position: Array
    height: Array
    is_peak: Array  # whether the climb converged

    @classmethod
    def joined(cls, parts: Sequence["Ends"]) -> "Ends":
        position, height, is_peak = map(np.concatenate, zip(*parts, strict=True))
        order = np.argsort(-height, kind="stable")[: np.isfinite(height).sum()]
        return cls(position[order], height[order], is_peak[order])

    @property
    def tops(self) -> Array:
        return self.position[self.is_peak]

    def without_repeats(self, scale: Array) -> "Ends":
        kept: list[int] = []
        for row in np.argsort(~self.is_peak, kind="stable").tolist():
            is_level = np.abs(self.height[kept] - self.height[row]) < 0.01
            offsets = (self.position[kept][is_level] - self.position[row]) / scale
            kept += [row] * bool((np.abs(offsets).max(axis=1) > 0.3).all())
        return Ends(*(values[sorted(kept)] for values in self))


@dataclass(frozen=True)
class Peak:
    position: Array
    height: float
    precision: Array  # minus the Hessian, in units of the scale that it was measured with
    log_mass: float  # by Laplace's approximation
    flattest: float  # the least curvature: near 0 on a ridge, and below it at a saddle

    @property
    def is_isolated(self) -> bool:
        return self.flattest > 0.1


def climb(
    density: LogDensity, starts: Array, scale: Array, steps: int = _STEPS, level: float = 1e-6
) -> Ends:
    """L-BFGS, until a step would gain under `level`. An axis whose scale is 0 is held still."""
    x = starts.copy()
    value, slope = density(x)
    slope = slope * scale
    s_history, y_history = np.zeros((2, len(x), _MEMORY, x.shape[1]))
    # A short first step stays in a thin basin.
    gamma = 1e-3 / (np.linalg.norm(slope, axis=1) + 1e-100)
    stride, travelled = np.ones(len(x)), np.zeros(len(x))
    has_curvature, is_done = np.zeros((2, len(x)), bool)
    active = np.flatnonzero(np.isfinite(value) & np.isfinite(gamma))
    for _ in range(steps):
        direction = _direction(slope[active], s_history[active], y_history[active], gamma[active])
        gain = (direction * slope[active]).sum(axis=1)
        is_flat = np.abs(slope[active]).max(axis=1, initial=0) < 1e-8
        is_done[active] = is_flat | (has_curvature[active] & (np.abs(gain) < level))
        going = ~is_done[active] & (stride[active] > 1e-8) & np.isfinite(gain)
        active, direction, gain = active[going], direction[going], gain[going]
        if not len(active):
            break
        longest = (3 + 2 * travelled[active]) / np.abs(direction).max(axis=1)
        stride[active] = np.minimum(stride[active], longest)
        s = stride[active, None] * direction
        new_value, new_slope = density(x[active] + s * scale)
        rose = new_value >= value[active] + 1e-4 * stride[active] * gain
        stride[active] = np.where(rose, 1, stride[active] / 5)
        rows, s, new_slope = active[rose], s[rose], new_slope[rose] * scale
        y = slope[rows] - new_slope
        x[rows] += s * scale
        travelled[rows] += np.abs(s).max(axis=1, initial=0)
        value[rows], slope[rows] = new_value[rose], new_slope
        sy, yy = (s * y).sum(axis=1), (y**2).sum(axis=1)
        is_concave = sy > 1e-10 * np.sqrt(yy * (s**2).sum(axis=1))
        gamma[rows] = np.where(is_concave, sy / (yy + 1e-300), 4 * gamma[rows])
        s_history[rows[~is_concave]], has_curvature[rows] = 0, is_concave
        rows, root = rows[is_concave], np.sqrt(sy[is_concave])[:, None]
        for history, latest in ((s_history, s), (y_history, y)):
            history[rows] = np.hstack([history[rows, 1:], (latest[is_concave] / root)[:, None]])
    return Ends.joined([Ends(x, value, is_done)])


def _direction(slope: Array, s: Array, y: Array, gamma: Array) -> Array:
    """The two-loop recursion. Each pair is scaled so that s · y = 1; an empty one is zero."""
    direction, alphas = slope.copy(), []
    for k in reversed(range(_MEMORY)):
        alphas.append(np.vecdot(s[:, k], direction))
        direction -= alphas[-1][:, None] * y[:, k]
    direction *= gamma[:, None]
    for k in range(_MEMORY):
        direction += (alphas.pop() - np.vecdot(y[:, k], direction))[:, None] * s[:, k]
    return direction


def distinct(density: LogDensity, tops: Array, scale: Array, most: int = MAX_PEAKS) -> list[Peak]:
    """The peaks at these ends of climbs, heaviest first. None is taken to be wider than `scale`."""
    found: list[Peak] = []
    for position, height in zip(tops, density(tops)[0], strict=True):
        offsets = ((peak, (position - peak.position) / scale) for peak in found)
        is_new = all(z @ peak.precision @ z > 1 or height > peak.height + 1 for peak, z in offsets)
        if is_new and len(found) < 2 * most and np.isfinite(height):
            found += filter(None, [measured(density, position, height, scale)])
    found = sorted((p for p in found if p.flattest > -0.25), key=lambda peak: -peak.log_mass)
    return [p for p in found[:most] if p.log_mass > found[0].log_mass - NEGLIGIBLE]


def measured(density: LogDensity, position: Array, height: float, scale: Array) -> Peak | None:
    step = 1e-6 * np.minimum(scale, 1 + np.abs(position))
    up, down = np.split(density(position + np.vstack([np.diag(step), -np.diag(step)]))[1], 2)
    hessian = (down - up) / (2 * step[:, None]) * np.outer(scale, scale)
    if not np.isfinite(hessian).all():
        return None
    values, vectors = np.linalg.eigh(hessian / 2 + hessian.T / 2)
    floored = np.maximum(np.abs(values), max(0.25, 1e-14 * values[-1]))
    log_mass = height + (0.5 * np.log(2 * np.pi / floored) + np.log(scale)).sum()
    return Peak(position, height, (vectors * floored) @ vectors.T, log_mass, values[0])


def are_joined(density: LogDensity, firsts: Array, seconds: Array) -> Array:
    """Whether the straight path from each first point to its second has no deep valley."""
    if not len(firsts):
        return np.zeros(0, bool)
    paths = firsts[:, None] + _ALONG * (seconds - firsts)[:, None]
    heights = density(np.concatenate(paths))[0].reshape(len(paths), -1)
    return np.asarray(heights.min(axis=1) > heights[:, [0, -1]].min(axis=1) - _DIP)


def modes_of(density: LogDensity, tops: Array) -> Array:
    """A number for each point. Those of one mode are joined, if only through each other."""
    links = np.zeros((len(tops), len(tops)), bool)
    firsts, seconds = np.triu_indices(len(tops), 1)
    links[firsts, seconds] = are_joined(density, tops[firsts], tops[seconds])
    return np.asarray(connected_components(links, directed=False)[1])


def mode_numbers(density: LogDensity, x: Array, height: Array, region: Array) -> Array:
    """Each draw's mode, from 1 for the heaviest. A region goes with its highest draw."""
    regions, owner = np.unique(region, return_inverse=True)
    tops = [np.where(region == k, height, -np.inf).argmax() for k in regions]
    mode = modes_of(density, x[tops])[owner]
    rank = np.argsort(np.argsort(-np.bincount(mode), kind="stable"))
    return np.asarray(1 + rank[mode])


def unexplained(known: list[Peak], x: Array, height: Array, score: Array, scale: Array) -> Array:
    """The points that the known peaks account for least: by their height, and by their slope."""
    expected, aim = np.full(len(x), -np.inf), np.full(len(x), -1.0)
    slope = score * scale
    for peak in known:
        offset = (peak.position - x) / scale
        pull = offset @ peak.precision
        expected = np.maximum(expected, peak.height - 0.5 * np.vecdot(pull, offset))
        aim = np.fmax(
            aim, np.vecdot(pull, slope) / np.sqrt(np.vecdot(pull, pull) * np.vecdot(slope, slope))
        )
    rows = np.r_[np.argsort(expected - height)[:6], np.argsort(aim)[:10]]
    return np.asarray(x[rows])


def as_mixture(peaks: list[Peak], inv_temp: float, centre: Array, scale: Array) -> Mixture:
    """Their normal approximations at a temperature, for a prior of this centre and scale."""
    inv_temp, identity = min(inv_temp, 1), np.eye(len(scale))
    pull = inv_temp * np.array([peak.precision for peak in peaks])
    offset = np.array([(peak.position - centre) / scale for peak in peaks])
    values, vectors = np.linalg.eigh(pull + (1 - inv_temp) * identity)
    root = vectors / np.sqrt(np.maximum(values, 0.25))[:, None]
    mean = offset - (1 - inv_temp) * (root @ (root.mT @ offset[..., None]))[..., 0]
    return Mixture(
        np.full(len(peaks), 1 / len(peaks)), centre + scale * mean, scale[:, None] * root
    )


def spread_starts(centre: Array, scale: Array, rng: np.random.Generator) -> Array:
    """Along the diagonal and some axes. In many dimensions, random points are never near those."""
    axes = np.eye(len(centre))[rng.permutation(len(centre))[:6]]
    diagonal = np.outer([0.1, 0.3, 0.6, 1, 2], np.ones(len(centre)))
    offsets = np.vstack([axes, 2.5 * axes[:3], diagonal])
    starts: Array = centre + scale * np.vstack([offsets, -offsets])
    return starts
