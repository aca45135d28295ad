"""Columns that others fix, as a total or a reversed copy is, and matrices given as data."""

import numpy as np

from slt_stan.core import Array
from slt_stan.dataset import Dataset, Table
from slt_stan.results import InputError

_MOST_COLUMNS, _BLOCK_ROWS = 200, 20_000
_SPARE_ROWS = 5  # beyond the number of columns; with fewer, a relation may hold by chance
# Shares of a column's variance that the others leave unexplained.
_EXACT, _MOST_FROM_ROUNDING = 1e-12, 0.01


def relation(data: Dataset) -> str:
    """Which column of y is fixed by which others, up to its rounding; or nothing."""
    return data.remember("relation", lambda: _relation(*data.tables("y")))


def require_no_matrix(data: Dataset) -> None:
    y = data.tables("y")[0].values
    if data.is_stored or y.shape[1] < 3 or len(y) > 10 * _MOST_COLUMNS:
        return
    # Some of a correlation matrix's columns, with any further rows, still show its diagonal.
    is_one = np.abs(y - 1) < 1e-9
    block = y[diagonal := is_one.argmax(axis=0)]
    is_correlation = (
        (is_one.sum(axis=0) == 1).all()
        and len(set(diagonal)) == y.shape[1]
        and np.abs(block).max() < 1 + 1e-9
        and 2 * np.count_nonzero(block) > block.size
        and _is_matrix(block)
    )
    if is_correlation or (len(y) == y.shape[1] and _is_matrix(y)):
        raise InputError(
            "y is a matrix of correlations, covariances or distances between its columns, and "
            "the model needs the observations themselves. Give one row for each person or case."
        )


def _is_matrix(square: Array) -> bool:
    """Symmetric, or with one half left out."""
    return (
        not np.triu(square, 1).any()
        or not np.tril(square, -1).any()
        or np.allclose(square, square.T, rtol=1e-3, atol=0)
    )


def _relation(y: Table) -> str:
    varying, n = np.flatnonzero(~y.constant_columns()), len(y.values)
    if not 1 < len(varying) <= _MOST_COLUMNS or n < 2 + _SPARE_ROWS:
        return ""
    centre, unit = y.values.mean(axis=0), np.ptp(y.values, axis=0)[varying]
    blocks = np.array_split(y.values, 1 + n // _BLOCK_ROWS)
    scatter = sum(z.T @ z for block in blocks for z in [(block - centre)[:, varying] / unit])
    sd = np.sqrt(np.diag(scatter))
    correlation = scatter / np.outer(sd, sd)
    # Rounding to a step h adds the variance h²/12.
    rounding = (_steps(y.values[:_BLOCK_ROWS, varying]) / (sd * unit)) ** 2 * n / 12
    for last in range(1, len(varying)):
        others = np.arange(last)
        if n <= last + _SPARE_ROWS:  # only a copy of one column can be told
            others = np.abs(correlation[last, :last]).argmax(keepdims=True)
        among = correlation[np.ix_(others, others)] + _EXACT / 100 * np.eye(len(others))
        slopes = np.linalg.solve(among, correlation[others, last])
        unexplained = (1 - slopes @ correlation[others, last]) * n / (n - len(others) - 1)
        allowed = 2 * (rounding[last] + slopes**2 @ rounding[others])
        is_measured = n > len(others) + 4 * _SPARE_ROWS and allowed < _MOST_FROM_ROUNDING
        if unexplained < _EXACT + allowed * is_measured:
            parts = varying[others[np.abs(slopes) > 0.05 * np.abs(slopes).max()]]
            names = ", ".join(repr(y.columns[k]) for k in parts[:10]) + "…" * (len(parts) > 10)
            kind = "a total or a mean is" if len(parts) > 1 else "a reversed or rescaled copy is"
            return f"{y.describe(varying[last])} is fixed by {names}, as {kind}"
    return ""


def _steps(values: Array) -> Array:
    """The last decimal place of each column. Whole numbers, such as answers, count as exact."""
    steps = np.zeros(values.shape[1])
    for decimals in range(6, -1, -1):
        is_rounded = (np.abs(values - values.round(decimals)) < 1e-9).all(axis=0)
        steps[is_rounded] = 10.0**-decimals if decimals else 0
    return steps
