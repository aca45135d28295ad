"""A few weighted rows that stand for many, in a regression near a known fit."""

import heapq

import numpy as np

from slt_stan.core import Array

_RESOLVED = 1e-3  # of the largest singular value; weaker directions would need wild residuals


def cells(x: Array, count: int) -> list[Array]:
    """Return the numbers of the rows in each of at most `count` cells of x, which is (row, input).

    The cell with the most scatter is halved in turn.
    """
    heap = [(-np.inf, 0, np.arange(len(x)))]
    while len(heap) < count and heap[0][0] < 0:
        rows = heapq.heappop(heap)[2]
        column = x[rows, x[rows].var(axis=0).argmax()]
        is_low = column < (column.mean() + (column.min() + column.max()) / 2) / 2
        for half in filter(len, (rows[is_low], rows[~is_low])):
            scatter = len(half) * x[half].var(axis=0).sum() * is_low.any()
            heapq.heappush(heap, (-scatter, int(half[0]), half))
    return [rows for _, _, rows in heap]


def residuals(groups: list[Array], chosen: Array, all_residuals: Array, functions: Array) -> Array:
    """Return residuals for the `chosen` row of each cell, as (output, cell).

    They lie near the cells' means. Weighted by the cells' sizes, they have the same products with
    `functions`, which is (function, row), as `all_residuals` have, which is (output, row).
    """
    root = np.sqrt([len(rows) for rows in groups])
    sums = np.array([all_residuals[:, rows].sum(axis=1) for rows in groups])
    size = np.linalg.norm(functions, axis=1, keepdims=True) + 1e-300
    shortfall = (functions @ all_residuals.T - functions[:, chosen] @ sums) / size
    correction = np.linalg.lstsq(functions[:, chosen] * root / size, shortfall, rcond=_RESOLVED)[0]
    return np.asarray((sums.T / root + correction.T) / root)
