"""Detect columns that others determine, such as totals or reversed copies, and matrices given in
place of data."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from slt_stan.core import Array
from slt_stan.dataset import Dataset, Table
from slt_stan.results import InputError

_MOST_COLUMNS, _BLOCK_ROWS = 200, 20_000
_SPARE_ROWS = 5  # beyond the number of columns; with fewer, a relation may hold by chance
# Shares of a column's variance that the others leave unexplained.
_EXACT, _NEARLY = 1e-12, 0.01
_GAP = 10  # the factor by which a derived column is better explained than any real one
_SLIPS, _SLIPS_IF_NEARLY = 0.05, 0.25  # shares of the rows that may break a relation
_ROWS_SEARCHED = 2000  # for the last decimal place, and for a relation that some rows break
_MORE_ROWS, _MORE_COLUMNS = 4, 8  # beside a matrix, such as its means and sds


class _Regression(NamedTuple):
    """Of a column on earlier ones."""

    column: int
    others: Array
    slopes: Array  # in the columns' own units
    parts: Array  # those of the others that matter
    unexplained: float
    is_measured: bool  # whether there are rows enough to tell how close it is
    is_exact: bool

    def describe(self, y: Table, how: str = "fixed") -> str:
        names = ", ".join(repr(y.columns[k]) for k in self.parts[:10])
        kind = "a total or a mean" if len(self.parts) > 1 else "a reversed or rescaled copy"
        more = "…" * (len(self.parts) > 10)
        return f"{y.describe(self.column)} is {how} by {names}{more}, as {kind} is"


def relation(data: Dataset) -> str:
    """Which column of y is fixed by which others, up to rounding and a few slips; or nothing."""
    return data.remember("relation", lambda: _relation(data))


def near_relation(data: Dataset) -> str:
    """A column that others all but fix, where precise measurements of factors would not do so."""
    y = data.tables("y")[0]
    fits = sorted((fit for fit in _fits(data) if fit.is_measured), key=lambda fit: fit.unexplained)
    for count, (fit, following) in enumerate(itertools.pairwise(fits), 1):
        # Beyond Ledermann's bound, fewer factors than columns explain so many relations.
        if fit.unexplained > _NEARLY or count * (count + 1) >= 2 * y.width:
            break
        if following.unexplained > max(_GAP * fit.unexplained, _GAP * _NEARLY / 2):
            share = f"{1 - max(fits[0].unexplained, 1e-4):.2%}"
            return fits[0].describe(y, f"{share} explained")
    return ""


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
    if is_correlation or (len(y) == y.shape[1] and _is_matrix(y)) or _holds_matrix(y):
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


def _holds_matrix(y: Array) -> bool:
    """Beside further rows or columns. Few or whole numbers may be symmetric by chance."""
    n, width = y.shape
    for size in range(max(3, n - _MORE_ROWS, width - _MORE_COLUMNS), min(n, width) + 1):
        for row, column in np.ndindex(n - size + 1, width - size + 1):
            block = y[row : row + size, column : column + size]
            lower, upper = (half[np.tril_indices(size, -1)] for half in (block, block.T))
            pairs = lower if lower.any() else upper
            if lower.any() and upper.any() and np.abs(lower - upper).max() > 1e-3 * np.ptp(pairs):
                continue
            is_fine = size > 5 or (pairs != pairs.round(0 if size > 3 else 1)).any()
            if is_fine and len(set(pairs) - {0}) >= size - 1 and pairs.astype(bool).mean() > 0.5:
                return True
    return False


def _fits(data: Dataset) -> list[_Regression]:
    return data.remember("regressions", lambda: list(_regressions(data.tables("y")[0].values)))


def _relation(data: Dataset) -> str:
    y, fits = data.tables("y")[0], _fits(data)
    for fit in fits:
        if fit.is_exact:
            return fit.describe(y)
    if not fits or len(y.values) <= 4 * _SPARE_ROWS:
        return ""
    some = y.values[:: 1 + len(y.values) // _ROWS_SEARCHED]
    # Centring a row of answers leaves the same rounding error in all of them, which adds up.
    sums, step = some.sum(axis=1), steps(some)
    if np.ptp(sums) <= step.sum() + 1e-9 and sums.var() < 3 * _NEARLY * some.var(axis=0).sum():
        return (
            f"{y.describe(y.width - 1)} is fixed by the others, since all rows have the same sum, "
            "as shares or answers centred on each person do"
        )
    near = {fit.column for fit in fits if fit.unexplained < _NEARLY}
    for share in (_SLIPS, _SLIPS_IF_NEARLY)[: 1 + bool(near)]:
        for fit in _regressions(_core(some, 1 - share)):
            if not (fit.is_exact and fit.is_measured):
                continue
            residuals = some[:, fit.column] - some[:, fit.others] @ fit.slopes
            room = np.append(np.abs(fit.slopes), 1) @ (step % 1)[[*fit.others, fit.column]]
            room += 1e-5 * some[:, fit.column].std()
            slips = (np.abs(residuals - np.median(residuals)) > room).sum()
            # Rare events agree in most rows, so only those away from the commonest value count.
            telling = len(some) - np.unique(some[:, fit.column], return_counts=True)[1].max()
            allowed = telling * (_SLIPS_IF_NEARLY if fit.column in near else _SLIPS)
            if slips <= allowed:
                return fit.describe(y, f"fixed in {1 - max(slips, 1) / len(some):.1%} of the rows")
    return ""


def _core(values: Array, share: float) -> Array:
    """The rows that lie closest together, by Rousseeuw and Van Driessen's concentration steps.
    A row that breaks a relation of the others is far from them by Mahalanobis' distance."""
    z = (values - values.mean(axis=0)) / (values.std(axis=0) + 1e-300)
    kept = np.arange(len(z))
    for _ in range(4):
        centred = z - z[kept].mean(axis=0)
        scatter = centred[kept].T @ centred[kept] / len(kept) + 1e-9 * np.eye(z.shape[1])
        distances = (centred @ np.linalg.inv(scatter) * centred).sum(axis=1)
        kept = np.argsort(distances)[: int(share * len(z))]
    return values[kept]


def _regressions(values: Array) -> Iterator[_Regression]:
    varying, n = np.flatnonzero(np.ptp(values, axis=0)), len(values)
    if not 1 < len(varying) <= _MOST_COLUMNS or n < 2 + _SPARE_ROWS:
        return
    centre, unit = values.mean(axis=0), np.ptp(values, axis=0)[varying]
    blocks = np.array_split(values, 1 + n // _BLOCK_ROWS)
    scatter = sum(z.T @ z for block in blocks for z in [(block - centre)[:, varying] / unit])
    sd = np.sqrt(np.diag(scatter))
    correlation, sd = scatter / np.outer(sd, sd), sd * unit
    # Rounding to a step h adds the variance h²/12. Whole numbers, such as answers, count as exact.
    rounding = (steps(values)[varying] % 1 / sd) ** 2 * n / 12
    for last in range(1, len(varying)):
        others = np.arange(last)
        if n <= last + _SPARE_ROWS:  # only a copy of one column can be told
            others = np.abs(correlation[last, :last]).argmax(keepdims=True)
        among = correlation[np.ix_(others, others)] + _EXACT / 100 * np.eye(len(others))
        slopes = np.linalg.solve(among, correlation[others, last])
        unexplained = (1 - slopes @ correlation[others, last]) * n / (n - len(others) - 1)
        allowed = 2 * (rounding[last] + slopes**2 @ rounding[others])
        is_measured = n > len(others) + 4 * _SPARE_ROWS
        yield _Regression(
            varying[last],
            varying[others],
            slopes * sd[last] / sd[others],
            varying[others[np.abs(slopes) > 0.05 * np.abs(slopes).max()]],
            unexplained,
            is_measured,
            unexplained < _EXACT + allowed * (is_measured and allowed < _NEARLY),
        )


def steps(values: Array) -> Array:
    """The last decimal place of each column; 0 if it has more than six."""
    scales = 10.0 ** np.arange(7)[:, None, None]
    some = values[:: 1 + len(values) // _ROWS_SEARCHED]
    is_finer = (np.abs(some - np.rint(some * scales) / scales) >= 1e-9).any(axis=1)
    return np.where(is_finer.all(axis=0), 0, 10.0 ** -is_finer.argmin(axis=0))
