"""A few weighted rows that stand for many, in a regression near a known fit."""

import heapq

import numpy as np

from slt_stan.core import Array

_RESOLVED = 1e-3  # of the largest singular value; weaker directions would need wild residuals


def cells(x: Array, count: int) -> list[Array]:
    """The numbers of the rows in each, from halving the cell with the most scatter in turn."""
    heap = [(-np.inf, 0, np.arange(len(x)))]
    while len(heap) < count and heap[0][0] < 0:
        rows = heapq.heappop(heap)[2]
        column = x[rows, x[rows].var(axis=0).argmax()]
        is_low = column < (column.mean() + (column.min() + column.max()) / 2) / 2
        for half in filter(len, (rows[is_low], rows[~is_low])):
            scatter = len(half) * x[half].var(axis=0).sum() * is_low.any()
            heapq.heappush(heap, (-scatter, int(half[0]), half))
    return [rows for _, _, rows in heap]


def residuals(groups: list[Array], chosen: Array, own: Array, functions: Array) -> Array:
    """For the `chosen` row of each cell, weighted by the cell's size: residuals near the cells'
    means that have the same products with these functions as all the rows' `own` have.

    Both have the rows along their last axis.
    """
    root = np.sqrt([len(rows) for rows in groups])
    sums = np.array([own[:, rows].sum(axis=1) for rows in groups])
    size = np.linalg.norm(functions, axis=1, keepdims=True) + 1e-300
    missing = (functions @ own.T - functions[:, chosen] @ sums) / size
    mended = np.linalg.lstsq(functions[:, chosen] * root / size, missing, rcond=_RESOLVED)[0]
    return np.asarray((sums.T / root + mended.T) / root)
