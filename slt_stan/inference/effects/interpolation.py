"""A costly, smooth function of a few parameters, at thousands of their draws."""

from collections.abc import Callable

import numpy as np
from scipy.interpolate import RBFInterpolator

from slt_stan.core import Array

_MOST_DIMENSIONS = 8  # beyond them, a few hundred points cover nothing
_FIRST_POINTS, _GROWTH = 16, 1.5
_MOST_POINTS = 600
# In nats, at points that lie farthest from all those known, and so worse than at a typical draw:
# the root mean square error of a column, and of the sum of the columns.
_COLUMN_ERROR, _SUM_ERROR = 0.005, 0.05


def interpolate(evaluate: Callable[[Array], Array], points: Array, most: int) -> Array | None:
    """Return (point, column) from at most `most` evaluations, or None if they do not suffice.

    `evaluate` takes row numbers of `points`. Each round evaluates the points that lie farthest from
    the earlier ones, and the rounds end once those were predicted well.
    """
    points = points[:, np.ptp(points, axis=0) > 0]
    size = points.shape[1]
    if not size:
        values = evaluate(np.linspace(0, len(points) - 1, _FIRST_POINTS, dtype=int))
        is_constant = values.std(axis=0).max() < _COLUMN_ERROR
        return np.tile(values.mean(axis=0), (len(points), 1)) if is_constant else None
    if size > _MOST_DIMENSIONS:
        return None
    points = (points - points.mean(axis=0)) / points.std(axis=0)
    order = _order_farthest_first(points, min(most, _MOST_POINTS))
    count = max(_FIRST_POINTS, (size + 1) * (size + 2))  # twice the terms of a quadratic
    if count >= len(order):
        return None
    values = evaluate(order[:count])

    def predict(rows: Array | slice) -> Array:
        known = points[order[: len(values)]]
        return np.asarray(RBFInterpolator(known, values, kernel="quintic")(points[rows]))

    while len(values) < len(order):
        rows = order[len(values) : int(_GROWTH * len(values))]
        new = evaluate(rows)
        try:
            misses = predict(rows) - new
        except np.linalg.LinAlgError:  # the points lie on a surface
            return None
        values = np.vstack([values, new])
        column_error = np.sqrt((misses**2).mean(axis=0)).max()
        if column_error < _COLUMN_ERROR and np.sqrt((misses.sum(axis=1) ** 2).mean()) < _SUM_ERROR:
            return predict(slice(None))
    return None


def _order_farthest_first(points: Array, count: int) -> Array:
    """Return row numbers of distinct points, each the farthest from those before it."""
    order, distances = [0], np.full(len(points), np.inf)
    while len(order) < count:
        distances = np.minimum(distances, ((points - points[order[-1]]) ** 2).sum(axis=1))
        if not distances.any():
            break
        order.append(int(distances.argmax()))
    return np.array(order)
