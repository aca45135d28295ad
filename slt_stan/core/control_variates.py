"""Cut the variance of a posterior mean with the gradients that NUTS computes anyway.

By Stein's identity, div φ + φ·∇log π has mean zero under a smooth density π, for any tame vector
field φ (Mira, Solgi and Imparato 2013, Stat. Comput. 23, 653-662). Subtracting the best mix of such
terms leaves the mean as it is and removes most of the noise when π is anywhere near normal.
"""

import math

import numpy as np

from slt_stan.core import Array

MAX_DIMENSION = 12  # of a density that they are used on; each rate takes d(d + 1) terms
_DRAWS_PER_TERM = 10  # the fewest in each half
_FITTED_DRAWS = 10_000  # the most that the mix is fitted to
_BLOCK_DRAWS = 10_000  # corrected at once, so that memory stays bounded
# The fields are linear, and also damped by exp(−rate · |z|²/d), which follows functions of the
# log likelihood that level off in the tails.
DAMPING_RATES = (0.0, 0.3, 1.0)


def apply_controls(
    values: Array, position: Array, score: Array, rates: tuple[float, ...] = DAMPING_RATES
) -> Array:
    """Return values with the same expectation and, usually, far less variance.

    `values` is (chain, draw, any); `position` and `score` = ∇log π are (chain, draw, dimension).
    Each half of the draws is corrected by a fit to the other, so that no fit can flatter the error.
    With few draws, only the first of the damping `rates` are used.
    """
    dimension = position.shape[2]
    draws_per_rate = 2 * _DRAWS_PER_TERM * dimension * (dimension + 1)
    rates = rates[: values[..., 0].size // draws_per_rate]
    if not rates or not (np.isfinite(position).all() and np.isfinite(score).all()):
        return values
    middle = values.shape[1] // 2
    halves = [
        tuple(array[:, part].reshape(-1, array.shape[2]) for array in (values, position, score))
        for part in (slice(middle), slice(middle, None))
    ]
    try:
        with np.errstate(all="ignore"):
            corrected = [_correct_half(halves[k], halves[1 - k], rates) for k in (0, 1)]
    except np.linalg.LinAlgError:  # a chain that never moved
        return values
    return np.hstack([half.reshape(len(values), -1, values.shape[2]) for half in corrected])


def _correct_half(
    half: tuple[Array, ...], other: tuple[Array, ...], rates: tuple[float, ...]
) -> Array:
    """Return the values of `half`, less the mix of Stein terms that best fits the `other`."""
    values, position, score = (part[:: math.ceil(len(part) / _FITTED_DRAWS)] for part in other)
    centre, spread = position.mean(axis=0), position.std(axis=0)
    root = spread[:, None] * np.linalg.cholesky(np.atleast_2d(np.corrcoef(position.T)))
    whitening = np.linalg.inv(root).T

    def terms(position: Array, score: Array) -> Array:
        """Return the Stein terms in the whitened coordinates."""
        return _stein_terms((position - centre) @ whitening, score @ root, rates)

    fitted = terms(position, score)
    fitted -= fitted.mean(axis=0)
    gram = fitted.T @ fitted
    # Some terms nearly coincide; for a normal π, exactly.
    weights = np.linalg.solve(gram + 1e-5 * np.diag(np.diag(gram)), fitted.T @ values)
    values, position, score = half
    blocks = (slice(k, k + _BLOCK_DRAWS) for k in range(0, len(values), _BLOCK_DRAWS))
    return np.concatenate([values[k] - terms(position[k], score[k]) @ weights for k in blocks])


def _stein_terms(z: Array, score: Array, rates: tuple[float, ...]) -> Array:
    """Return div φ + φ·score for the fields h·eᵢ and h·zⱼ·eᵢ, with h = exp(−rate · |z|²/d)."""
    count, dimension = z.shape
    linear = np.column_stack([np.ones(count), z])
    divergence = np.eye(dimension, dimension + 1, 1)
    terms = []
    for rate in rates:
        damping = np.exp(-rate / dimension * (z**2).sum(axis=1))
        drift = score - 2 * rate / dimension * z
        each = drift[:, :, None] * linear[:, None, :] + divergence
        terms.append(damping[:, None] * each.reshape(count, -1))
    return np.hstack(terms)
