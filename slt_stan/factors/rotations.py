"""Rotations of many matrices of loadings at once, each (variable, factor)."""

import itertools

import numpy as np
from scipy.optimize import linear_sum_assignment

from slt_stan.core import Array

_MOST_SWEEPS = 200  # of varimax, each over all pairs of factors
_LEAST_ANGLE = 1e-5  # in radians: a matrix is done once a sweep turns no pair by more
_STARTS = 30  # random rotations from which the best varimax is sought
_PROMAX_POWER = 4  # as in R's `promax`


def varimax(loadings: Array) -> Array:
    """Return each matrix rotated by Kaiser's varimax (1958, Psychometrika 23, 187-200).

    The rows are normalised as he does. Each pair of factors is turned by its best angle, until
    none turns.
    """
    size = np.linalg.norm(loadings, axis=2, keepdims=True) + 1e-300
    x = (loadings / size).transpose(2, 0, 1).copy()  # (factor, matrix, variable)
    active = np.arange(len(loadings))
    for _ in range(_MOST_SWEEPS):
        turning = x[:, active]
        largest = np.zeros(len(active))
        for j, k in itertools.combinations(range(len(x)), 2):
            plane = turning[j] + 1j * turning[k]
            squares = plane**2
            angle = np.angle((squares**2).mean(axis=1) - squares.mean(axis=1) ** 2) / 4
            plane *= np.exp(-1j * angle)[:, None]
            turning[j], turning[k] = plane.real, plane.imag
            largest = np.maximum(largest, np.abs(angle))
        x[:, active] = turning
        active = active[largest > _LEAST_ANGLE]
        if not len(active):
            break
    return np.asarray(x.transpose(1, 2, 0) * size)


def best_varimax(loadings: Array) -> Array:
    """Return one matrix's best varimax of many starts, as the criterion can have several maxima."""
    factors = loadings.shape[1]
    turns = np.random.default_rng(0).normal(size=(_STARTS, factors, factors))
    rotated = varimax(loadings @ np.linalg.qr(turns).Q)
    shares = rotated**2 / ((rotated**2).sum(axis=2, keepdims=True) + 1e-300)
    return np.asarray(rotated[shares.var(axis=1).sum(axis=1).argmax()])


def promax(orthogonal: Array) -> tuple[Array, Array]:
    """Return the pattern matrices and the factors' correlations, from varimax solutions.

    This is Hendrickson and White's promax (1964), as R's `promax` has it.
    """
    target = orthogonal * np.abs(orthogonal) ** (_PROMAX_POWER - 1)
    turn = np.linalg.solve(orthogonal.mT @ orthogonal, orthogonal.mT @ target)
    turn /= np.linalg.norm(turn, axis=1, keepdims=True)
    covariance = np.linalg.inv(turn.mT @ turn)
    sd = np.sqrt(np.diagonal(covariance, axis1=1, axis2=2))[:, None]
    return orthogonal @ turn * sd, covariance / sd / sd.mT


def procrustes(loadings: Array, target: Array) -> Array:
    """Return each matrix rotated to lie nearest to `target`."""
    left, _, right = np.linalg.svd(loadings.mT @ target)
    return np.asarray(loadings @ left @ right)


def labelled_like(loadings: Array, target: Array) -> Array:
    """Return each matrix with its factors ordered and signed to lie nearest to `target`."""
    order = np.array(
        [linear_sum_assignment(-np.abs(overlap))[1] for overlap in target.T @ loadings]
    )
    ordered = np.take_along_axis(loadings, order[:, None], axis=2)
    return np.asarray(ordered * np.copysign(1, (ordered * target).sum(axis=1, keepdims=True)))
