"""The mass far outside a normal approximation, measured along rays from its centre.

A slab under a spike, or a plateau, has too low a density for a short chain or a proposal's draws to
reach, however much mass it holds.
"""

import math
from collections.abc import Callable

import numpy as np
from scipy import special

from slt_stan.core import Array, LogDensity
from slt_stan.inference.metric import inverse_root

_EDGE = 5  # standard deviations beyond the typical draw, at which the outskirts begin
_DOUBLINGS = 24  # of the radius
_RANDOM_RAYS, _NEWTON_STEPS = 8, 3
# Nats below the centre at which a ray ends: for one long axis, and for a slab in each dimension.
_DEEPEST, _DEEPEST_SLAB = 25, 7
_LEVEL = 3  # nats. A ray that falls by less as its radius doubles has reached a slab.

Relative = Callable[[Array], Array]  # from offsets to the log density, less that at the centre


def measure_share(
    density: LogDensity, mode: Array, mean: Array, root: Array, rng: np.random.Generator
) -> float:
    """Return roughly the mass out there, over the approximation's own. `root` is of its covariance.

    One parameter may spread far by itself, or with the others following it on a line or a curve,
    or several together. Most rays start at the mode, since from the mean they may run uphill.
    """
    covariance, whitening = root @ root.T, np.linalg.inv(root)
    precision = whitening.T @ whitening
    relative = _make_relative(density, mode)

    def profiled(offsets: Array) -> Array:
        return relative(_adjust_others(density, mode, offsets, covariance))

    widths = np.sqrt(np.diag(covariance))
    alone, has_slab = _follow_axes(relative, np.diag(np.diag(precision) ** -0.5))
    followed, _ = _follow_axes(relative, covariance / widths[:, None])
    curved, _ = _follow_axes(profiled, np.diag(widths))
    shares = [alone, followed, curved, _sum_shells(_make_relative(density, mean), root, rng)]
    if has_slab.any():
        of_slab = np.zeros((len(root), has_slab.sum()))
        of_slab[has_slab] = inverse_root(precision[has_slab][:, has_slab])
        shares.append(_sum_shells(relative, of_slab, rng))
    return max(shares)


def _make_relative(density: LogDensity, centre: Array) -> Relative:
    at_centre = density(centre[None])[0][0]
    return lambda offsets: density(centre + offsets)[0] - at_centre


def _adjust_others(density: LogDensity, mode: Array, offsets: Array, covariance: Array) -> Array:
    """Return offsets, each along one axis, after a few of Newton's steps in the other axes."""
    held = np.abs(offsets).argmax(axis=1)
    for _ in range(_NEWTON_STEPS):
        steps = density(mode + offsets)[1] @ covariance
        excess = steps[np.arange(len(held)), held] / covariance[held, held]
        offsets = offsets + steps - excess[:, None] * covariance[held]
    return offsets


def _follow_axes(relative: Relative, axes: Array) -> tuple[float, Array]:
    """Return the share on the lines along these axes, and on which the density levels off.

    Each axis is one standard deviation long.
    """
    rays, mass = np.vstack([axes, -axes]), 0.0
    last, is_level = np.full(len(rays), np.inf), np.zeros(len(rays), bool)
    for radius in (1 + _EDGE) * 2.0 ** np.arange(_DOUBLINGS):
        rows = np.flatnonzero(last > -_DEEPEST - _DEEPEST_SLAB * len(axes))
        if not len(rows):
            break
        log_densities = relative(radius * rays[rows])
        mass += np.exp(log_densities).sum() * radius * math.log(2)
        is_level[rows] |= log_densities > last[rows] - _LEVEL
        last[rows] = log_densities
    return mass / math.sqrt(2 * math.pi), is_level[: len(axes)] | is_level[len(axes) :]


def _sum_shells(relative: Relative, root: Array, rng: np.random.Generator) -> float:
    """Return the share in the span of the root's columns, from a few random rays in it."""
    dimension = root.shape[1]
    rays = rng.standard_normal((_RANDOM_RAYS, dimension))
    rays = rays / np.linalg.norm(rays, axis=1, keepdims=True) @ root.T
    # Each ray has other radii, since in many dimensions the mass lies in a thin shell.
    powers = np.arange(_DOUBLINGS)[:, None] + np.arange(_RANDOM_RAYS) / _RANDOM_RAYS
    radii = (math.sqrt(dimension) + _EDGE) * 2**powers
    log_densities = relative(np.concatenate(radii[..., None] * rays))
    log_sum = special.logsumexp(log_densities + dimension * np.log(radii.ravel()))
    of_normal = (dimension / 2 - 1) * math.log(2) + math.lgamma(dimension / 2)
    return float(np.exp(log_sum - of_normal) * math.log(2) / _RANDOM_RAYS)
