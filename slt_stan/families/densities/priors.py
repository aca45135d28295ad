"""Log densities on the unconstrained scale, with all constants, and their gradients."""

import math
from collections.abc import Callable

import numpy as np

from slt_stan.core import Array

_GRID = 8


def summed(values: Array) -> Array:
    """Over all but the points."""
    return np.asarray(values.reshape(len(values), math.prod(values.shape[1:])).sum(axis=1))


def normal(values: Array, mean: Array | float, sd: Array | float) -> tuple[Array, Array]:
    z = (values - mean) / sd
    return summed(-0.5 * z * z - np.log(math.sqrt(2 * math.pi) * sd)), -z / sd


def log_shares(logits: Array) -> Array:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))


def by_logits(by_log_share: Array, log_share: Array) -> Array:
    """A gradient, carried back through `log_shares`."""
    return np.asarray(by_log_share - np.exp(log_share) * by_log_share.sum(axis=-1, keepdims=True))


def dirichlet(logits: Array, concentration: float) -> tuple[Array, Array]:
    size, log_share = logits.shape[-1], log_shares(logits)
    constant = math.lgamma(size * concentration) - size * math.lgamma(concentration)
    each = concentration * log_share + (constant + 0.5 * math.log(size)) / size
    return summed(each), concentration * (1 - size * np.exp(log_share))


def log_gamma_draws(shape: Array | float, size: tuple[int, ...], rng: np.random.Generator) -> Array:
    """The draws themselves would underflow for a small shape."""
    if np.min(shape, initial=1) >= 0.5:
        return np.asarray(np.log(rng.standard_gamma(shape, size)))
    return np.asarray(np.log(rng.gamma(shape + 1, size=size)) - rng.exponential(size=size) / shape)


def grid_gibbs_step(
    log_density: Callable[[Array], Array], x: Array, sd: Array | float, rng: np.random.Generator
) -> Array:
    """A Markov step for each of many independent numbers, whose densities are about `sd` wide.

    Each takes a random place on a short grid, and is drawn again from that grid.
    """
    places = np.arange(_GRID).reshape(-1, *[1] * x.ndim) - rng.integers(_GRID, size=x.shape)
    grid = x + places * (sd * 4 ** rng.uniform(-0.25, 0.75, x.shape))
    heights = np.nan_to_num(log_density(grid), nan=-np.inf, neginf=-np.inf)
    below = np.exp(heights - heights.max(axis=0)).cumsum(axis=0)
    chosen = (below < rng.uniform(size=x.shape) * below[-1]).sum(axis=0)
    return np.asarray(np.take_along_axis(grid, chosen[None], axis=0)[0])
