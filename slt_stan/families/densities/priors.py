"""Log densities on the unconstrained scale, with all constants, and their gradients."""

import math
from collections.abc import Callable

import numpy as np

from slt_stan.core import Array

_GRID = 8  # the number of places among which `grid_gibbs_step` chooses
_SMALL_SHAPE = 0.5  # below it, a gamma draw may underflow, so it is made on the log scale


def sum_by_point(values: Array) -> Array:
    """Return the sum over every axis but the first, which counts the points."""
    return np.asarray(values.reshape(len(values), math.prod(values.shape[1:])).sum(axis=1))


def normal(values: Array, mean: Array | float, sd: Array | float) -> tuple[Array, Array]:
    """Return the log density of independent normal values, as (point,), and its gradient."""
    z = (values - mean) / sd
    return sum_by_point(-0.5 * z * z - np.log(math.sqrt(2 * math.pi) * sd)), -z / sd


def log_shares(logits: Array) -> Array:
    """Return the log of the softmax along the last axis."""
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))


def by_logits(by_log_share: Array, log_share: Array) -> Array:
    """Return the gradient by the logits, given that by their `log_shares`."""
    return np.asarray(by_log_share - np.exp(log_share) * by_log_share.sum(axis=-1, keepdims=True))


def dirichlet(logits: Array, concentration: float) -> tuple[Array, Array]:
    """Return the symmetric Dirichlet log density, as (point,), and its gradient.

    The simplexes lie along the last axis, and the density includes the Jacobian of their transform.
    """
    size = logits.shape[-1]
    log_share = log_shares(logits)
    constant = math.lgamma(size * concentration) - size * math.lgamma(concentration)
    each = concentration * log_share + (constant + 0.5 * math.log(size)) / size
    return sum_by_point(each), concentration * (1 - size * np.exp(log_share))


def log_gamma_draws(shape: Array | float, size: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Return the logs of gamma draws, which themselves would underflow for a small shape."""
    if np.min(shape, initial=1) >= _SMALL_SHAPE:
        return np.asarray(np.log(rng.standard_gamma(shape, size)))
    return np.asarray(np.log(rng.gamma(shape + 1, size=size)) - rng.exponential(size=size) / shape)


def grid_gibbs_step(
    log_density: Callable[[Array], Array], x: Array, sd: Array | float, rng: np.random.Generator
) -> Array:
    """Return a Markov step from each of many independent numbers, with densities about `sd` wide.

    Each takes a random place on a short grid, and is drawn again from that grid.
    """
    places = np.arange(_GRID).reshape(-1, *[1] * x.ndim) - rng.integers(_GRID, size=x.shape)
    spacing = sd * np.exp2(rng.uniform(-0.5, 1.5, x.shape))
    grid = x + places * spacing
    log_densities = np.fmax(log_density(grid), -np.inf)  # which has no NaN
    cumulative = np.exp(log_densities - log_densities.max(axis=0)).cumsum(axis=0)
    chosen = (cumulative < rng.uniform(size=x.shape) * cumulative[-1]).sum(axis=0)
    return np.asarray(x + (places[0] + chosen) * spacing)
