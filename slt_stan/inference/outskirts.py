"""The mass far outside a normal approximation, measured along rays from its centre.

A slab under a spike, or a plateau, has too low a density for a short chain or a proposal's draws to
reach, however much mass it holds.
"""

import math
from collections.abc import Callable

import numpy as np
from scipy import special

from slt_stan.core import Array, LogDensity

_EDGE = 5  # standard deviations beyond the typical draw, at which the outskirts begin
_GROWTH, _STEPS = 2.0, 24  # of the radius
_RANDOM_RAYS = 8
_DEEPEST = 25  # nats below the centre, at which no axis is long enough to hold any mass


def measure_share(
    density: LogDensity, centre: Array, root: Array, rng: np.random.Generator
) -> float:
    """Return roughly the mass out there, over the approximation's own. `root` is of its covariance.

    One parameter may spread far by itself, or with the others following it, or all may together.
    """
    covariance, whitening = root @ root.T, np.linalg.inv(root)
    alone = np.diag(1 / np.linalg.norm(whitening, axis=0))
    followed = covariance / np.sqrt(np.diag(covariance))[:, None]
    peak = density(centre[None])[0][0]

    def relative(offsets: Array) -> Array:
        return np.asarray(density(centre + offsets)[0] - peak)

    shares = [_along_axes(relative, axes) for axes in (alone, followed)]
    return max(*shares, _all_around(relative, root, rng))


def _along_axes(relative: Callable[[Array], Array], axes: Array) -> float:
    """Return the share on the lines along these axes, which are one standard deviation long."""
    rays, mass = np.vstack([axes, -axes]), 0.0
    for radius in (1 + _EDGE) * _GROWTH ** np.arange(_STEPS):
        log_densities = relative(radius * rays)
        mass += np.exp(log_densities).sum() * radius * math.log(_GROWTH)
        rays = rays[log_densities > -_DEEPEST]
        if not len(rays):
            break
    return mass / math.sqrt(2 * math.pi)


def _all_around(relative: Callable[[Array], Array], root: Array, rng: np.random.Generator) -> float:
    """Return the share in whole shells, each judged by its density in a few random directions."""
    dimension = len(root)
    rays = rng.standard_normal((_RANDOM_RAYS, dimension))
    rays = rays / np.linalg.norm(rays, axis=1, keepdims=True) @ root.T
    # Each ray has other radii, since in many dimensions the mass lies in a thin shell.
    powers = np.arange(_STEPS)[:, None] + np.arange(_RANDOM_RAYS) / _RANDOM_RAYS
    radii = (math.sqrt(dimension) + _EDGE) * _GROWTH**powers
    log_densities = relative((radii[..., None] * rays).reshape(-1, dimension))
    log_sum = special.logsumexp(log_densities + dimension * np.log(radii.ravel()))
    of_normal = (dimension / 2 - 1) * math.log(2) + math.lgamma(dimension / 2)
    return float(np.exp(log_sum - of_normal) * math.log(_GROWTH) / _RANDOM_RAYS)
