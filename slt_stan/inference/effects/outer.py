"""A proposal for the few outer coordinates, from few evaluations of their density.

It is a product of the density's own profiles along its principal axes, which follows a scale's
long tail towards zero. A wide Student t is mixed in, so that no weight is unbounded.
"""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy.interpolate import PchipInterpolator
from scipy.optimize import minimize
from scipy.stats import multivariate_t

from slt_stan.core import Array
from slt_stan.core.weights import log_sum
from slt_stan.inference.effects.laplace import inverse_root
from slt_stan.inference.effects.marginal import NO_MODE, Unsuited

_RADII = (1.2, 2.6, 4.5, 7.5, 12, 20, 35, 60)  # in standard deviations
_DEPTH, _FLOOR = 7, 16  # nats: to which a profile is measured, and to which it is continued
_HIGHER = 3  # nats above the mode, at which a profile shows it to be the wrong one
_NO_CLEAR_MODE = "its scales have no clear mode"
_CELLS = 400
# A profile is narrower than the marginal density: a scale near zero frees its correlations.
_POWERS, _SHARES = (1.0, 0.5), (0.6, 0.35, 0.05)  # the last share is the t's
_WIDE_FREEDOM, _WIDE_SCALE = 3, 1.3
_MOST_CLIMBS, _MOST_POLISHES, _FIRST_SPREAD = 60, 8, 0.1


class Surface(Protocol):
    def heights(self, outer: Array) -> Array: ...

    def slopes(self, outer: Array) -> tuple[Array, Array]: ...


@dataclass(frozen=True)
class Profiles:
    mode: Array
    root: Array
    height: float  # at the mode
    edges: Array  # (axis, cell + 1), in standard deviations
    falls: Array  # (axis, cell), from that height

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        parts = []
        for below in self._below:
            shares = rng.random((len(self.mode), count))
            parts.append(np.array(list(map(np.interp, shares, below, self.edges))).T)
        stretch = _WIDE_SCALE * np.sqrt(_WIDE_FREEDOM / rng.chisquare(_WIDE_FREEDOM, (count, 1)))
        parts.append(stretch * rng.standard_normal(parts[0].shape))
        z = np.array(parts)[rng.choice(len(parts), count, p=_SHARES), np.arange(count)]
        return np.asarray(self.mode + z @ self.root.T)

    def log_density(self, positions: Array) -> Array:
        z = np.linalg.solve(self.root, (positions - self.mode).T)
        heights = np.pad(np.diff(self._below) / np.diff(self.edges), [(0, 0), (0, 0), (1, 1)])
        cells = np.array(list(map(np.searchsorted, self.edges, z)))
        with np.errstate(divide="ignore"):
            products = np.log(np.take_along_axis(heights, cells[None], axis=2)).sum(axis=1)
        wide = multivariate_t(shape=_WIDE_SCALE**2 * np.eye(len(z)), df=_WIDE_FREEDOM).logpdf(z.T)
        mixed = log_sum(np.log(_SHARES)[:, None] + np.vstack([products, wide]))
        return np.asarray(mixed - np.linalg.slogdet(self.root)[1])

    @property
    def _below(self) -> Array:
        """(power, axis, edge): the mass below."""
        mass = np.exp(-np.multiply.outer(_POWERS, self.falls)) * np.diff(self.edges)
        below = np.pad(mass.cumsum(axis=2), [(0, 0), (0, 0), (1, 0)])
        return np.asarray(below / below[:, :, -1:])


def proposal(surface: Surface, start: Array) -> Profiles:
    mode, root, top = _polished(surface, climbed(surface, start)[0])
    rays = np.vstack([root.T, -root.T])
    falls, rows = np.full((len(rays), len(_RADII)), np.nan), np.arange(len(rays))
    for k, radius in enumerate(_RADII):
        falls[rows, k] = np.minimum(top - surface.heights(mode + radius * rays[rows]), 4 * _FLOOR)
        if not len(rows := rows[falls[rows, k] < _DEPTH]):
            break
    else:
        raise Unsuited("the posterior of a scale has no end")
    if np.nanmin(falls) < -_HIGHER:
        raise Unsuited(_NO_CLEAR_MODE)
    tables = map(_tabulated, *np.split(falls, 2))
    return Profiles(mode, root, top, *map(np.array, zip(*tables, strict=True)))


def _tabulated(right: Array, left: Array) -> tuple[Array, Array]:
    """Edges of cells and the fall in each, from the falls to either side."""
    sides = []
    for falls in (left, right):
        known = np.c_[np.r_[0, _RADII], np.r_[0, falls]][: 1 + np.isfinite(falls).sum()]
        run, drop = known[-1] - known[-2]
        more = max(_FLOOR - known[-1, 1], 1)
        sides.append(np.vstack([known[1:], known[-1] + [more * run / drop, more]]))
    places, falls = np.vstack([sides[0][::-1] * [-1, 1], [0, 0], sides[1]]).T
    edges = np.sinh(np.linspace(math.asinh(places[0]), math.asinh(places[-1]), _CELLS + 1))
    return edges, PchipInterpolator(places, falls)(edges[1:] / 2 + edges[:-1] / 2)


class _Near(Exception):
    """The climb has come near enough."""


def climbed(
    surface: Surface, start: Array, is_done: Callable[[Array, float], bool] = lambda *_: False
) -> tuple[Array, float]:
    """A place near a mode, and its height."""
    tops, best = [-np.inf], start

    def loss(outer: Array) -> tuple[float, Array]:
        nonlocal best
        (height,), (gradient,) = surface.slopes(outer[None])
        if not np.isfinite(height + gradient.sum()):
            return 1e3 + abs(tops[-1]) - tops[-1], np.zeros(len(outer))
        best = outer.copy() if height > tops[-1] else best
        tops.append(max(tops[-1], height))
        is_level = len(tops) > 5 and tops[-1] - min(tops[-5], height) < 0.2
        if is_level or (height == tops[-1] and is_done(best, height)):
            raise _Near
        return -height, -gradient

    with contextlib.suppress(_Near):
        limits = {"maxfun": _MOST_CLIMBS, "maxls": 8, "gtol": 1e-3, "ftol": 1e-12}
        minimize(loss, start, jac=True, method="L-BFGS-B", options=limits)
    return best, float(tops[-1])


def _polished(surface: Surface, mode: Array) -> tuple[Array, Array, float]:
    """Newton's steps, with differences over about a standard deviation to smooth any noise."""
    root = _FIRST_SPREAD * np.eye(len(mode))
    (height,), (gradient,) = surface.slopes(mode[None])
    if not np.isfinite(height):
        raise Unsuited(NO_MODE)
    for _ in range(_MOST_POLISHES):
        heights, gradients = surface.slopes(mode + np.vstack([root.T, -root.T]))
        if not np.isfinite(heights).all():
            root = root / 4
            continue
        ahead, behind = np.split(gradients, 2)
        values, vectors = np.linalg.eigh(inverse_root((behind - ahead) @ root / 2))
        root = root @ (vectors * np.minimum(values, 30)) @ vectors.T
        step = root.T @ gradient
        for share in (1, 0.3, 0.05):
            trial = mode + share * root @ step
            (value,), (slope,) = surface.slopes(trial[None])
            if value > height - 0.5:
                mode, height, gradient = trial, value, slope
                break
        is_near = np.linalg.norm(step) < 2 and np.linalg.norm(root.T @ gradient) < 0.7
        if is_near and values.min() > 0.3 and values.max() < 10:
            # Axes as near to the coordinates as can be, since it is those that are skewed.
            scale = np.linalg.norm(root, axis=1, keepdims=True)
            left, sizes, _ = np.linalg.svd(root / scale)
            return mode, scale * (left * sizes) @ left.T, float(height)
    raise Unsuited(_NO_CLEAR_MODE)
