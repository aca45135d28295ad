"""One metric and one step size for all the chains at a point.

Stan tunes each chain to where it happens to be. Near a singularity the density has arms that grow
thinner outwards, and a chain so tuned never enters them, often without a divergence to show it.
Here the step suits the stiffest place that any chain has reached.
"""

import numpy as np

from slt_stan.core import Array
from slt_stan.inference.target import LogDensity

_PROBES, _POWER_STEPS = 16, 8
_DENSE_GAIN = 3  # fewer steps by this factor pay for a dense metric's arithmetic
_MOST_DENSE = 500


def metric_root(position: Array, score: Array) -> Array:
    """R, with RRᵀ the inverse metric: a vector if it is diagonal.

    The geometric mean of the draws' covariance and the inverse of their gradients' is exact for a
    normal density, even from draws that have not mixed (Seyboldt, Carlson and Carpenter's nutpie).
    """
    scale = np.sqrt(position.std(axis=0) / score.std(axis=0))
    scale = np.where(np.isfinite(scale) & (scale > 0), scale, 1.0)
    count, size = position.shape
    if not 1 < size <= min(_MOST_DENSE, count // 3):
        return scale
    spread, stiffness = np.cov((position / scale).T), np.cov((score * scale).T)
    mean = _power(half := _power(stiffness, 0.5), -1) @ _power(half @ spread @ half, 0.5)
    root = _power(mean @ _power(half, -1), 0.5)
    inverse = _power(root, -1)
    dense = _largest(inverse @ spread @ inverse) * _largest(root @ stiffness @ root)
    is_better = _DENSE_GAIN**2 * dense < _largest(spread) * _largest(stiffness)
    return scale[:, None] * root if is_better else scale


def step_size(density: LogDensity, position: Array, score: Array, root: Array) -> float:
    """Half the longest step that is stable at every draw, or less if acceptance needs it."""

    def times(rows: Array, matrix: Array) -> Array:
        return rows * matrix if matrix.ndim == 1 else rows @ matrix

    force = times(score, root)
    stiffest = np.argsort(-np.vecdot(force, force))[:_PROBES]
    outermost = np.argsort(
        -(((position - position.mean(axis=0)) / position.std(axis=0)) ** 2).max(1)
    )
    rows = np.r_[stiffest, outermost[:_PROBES]]
    # The sum of squared curvatures, from independent pairs of gradients, sets the energy's error.
    pairs = np.vecdot(force, np.roll(force, len(force) // 2, axis=0))
    curvature = np.sqrt(np.mean(pairs**2))
    way, nudge = force[rows], 1e-4 / np.sqrt(curvature)
    for _ in range(_POWER_STEPS):
        way = way / np.linalg.norm(way, axis=1, keepdims=True)
        value, moved = density(position[rows] + nudge * times(way, root.T))
        way = np.where(
            np.isfinite(value)[:, None], times(moved - score[rows], root) / nudge, np.nan
        )
    return float(np.fmax.reduce([curvature, *np.linalg.norm(way, axis=1)]) ** -0.5)


def _power(matrix: Array, exponent: float) -> Array:
    values, vectors = np.linalg.eigh((matrix + matrix.T) / 2)
    return np.asarray(vectors * np.maximum(values, 1e-15 * values[-1]) ** exponent @ vectors.T)


def _largest(matrix: Array) -> float:
    return float(np.linalg.eigvalsh(matrix)[-1])
