"""Detect columns that others fix, such as totals, and matrices given in place of data."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from slt_stan.core import Array
from slt_stan.dataset import Dataset, Table
from slt_stan.results import InputError

_MOST_COLUMNS = 200  # that are searched, since each takes a regression on all before it
_BLOCK_ROWS = 20_000  # so that memory stays bounded
_SPARE_ROWS = 5  # beyond the number of columns; with fewer, a relation may hold by chance
# Shares of a column's variance that the others leave unexplained.
_EXACT, _NEARLY = 1e-12, 0.01
_GAP = 10  # the factor by which a derived column is better explained than any real one
_SLIPS, _SLIPS_IF_NEARLY = 0.05, 0.25  # shares of the rows that may break a relation
_ROWS_SEARCHED = 2000  # for the last decimal place, and for a relation that some rows break
_MORE_ROWS, _MORE_COLUMNS = 4, 8  # beside a matrix, such as its means and sds
_FEWEST_MEASURING_ROWS = 4 * _SPARE_ROWS  # spare ones, to tell how close a relation is
_MOST_MATRIX_ROWS = 10 * _MOST_COLUMNS  # a longer table is taken to hold observations
_SMALLEST_MATRIX = 3  # columns; fewer are symmetric too easily
_LARGEST_BY_CHANCE = 5  # columns of a block of round numbers that may be symmetric by chance
_ROUNDING = 1e-9  # numbers that differ by less count as equal
_ASYMMETRY = 1e-3  # relative, which a printed matrix may have from its rounding
_LEAST_PART = 0.05  # of the largest standardised slope, for a column to be named in a relation
_CONSTANT_SUM = 3 * _NEARLY  # of the columns' variances, for the rows' sums to count as the same
_MOST_NAMED = 10  # columns in a message
_CONCENTRATION_STEPS = 4


class _Regression(NamedTuple):
    """The regression of a column on earlier ones."""

    column: int
    others: Array
    slopes: Array  # in the data's units
    parts: Array  # those of the others that matter
    unexplained: float
    is_measured: bool  # whether there are rows enough to tell how close it is
    is_exact: bool

    def describe(self, y: Table, how: str = "fixed") -> str:
        """Return the clause that says by which others the column is fixed."""
        names = ", ".join(repr(y.columns[k]) for k in self.parts[:_MOST_NAMED])
        kind = "a total or a mean" if len(self.parts) > 1 else "a reversed or rescaled copy"
        more = "…" if len(self.parts) > _MOST_NAMED else ""
        return f"{y.describe(self.column)} is {how} by {names}{more}, as {kind} is"


def find_relation(data: Dataset) -> str:
    """Return which column of y the others fix, up to rounding and a few slips; or nothing."""
    return data.remember("relation", lambda: _search_relations(data))


def find_near_relation(data: Dataset) -> str:
    """Return which column the others all but fix, unless factors would explain it; or nothing."""
    y = data.tables("y")[0]
    fits = sorted(
        (fit for fit in _fit_columns(data) if fit.is_measured), key=lambda fit: fit.unexplained
    )
    for count, (fit, following) in enumerate(itertools.pairwise(fits), 1):
        # Beyond Ledermann's bound, fewer factors than columns explain so many relations.
        if fit.unexplained > _NEARLY or count * (count + 1) >= 2 * y.width:
            break
        if following.unexplained > max(_GAP * fit.unexplained, _GAP * _NEARLY / 2):
            share = f"{1 - max(fits[0].unexplained, 1e-4):.2%}"
            return fits[0].describe(y, f"{share} explained")
    return ""


def require_no_matrix(data: Dataset) -> None:
    """Raise if y is a matrix of correlations, covariances or distances, or holds one."""
    y = data.tables("y")[0].values
    if data.is_stored or y.shape[1] < _SMALLEST_MATRIX or len(y) > _MOST_MATRIX_ROWS:
        return
    # Some of a correlation matrix's columns, with any further rows, still show its diagonal.
    is_one = np.abs(y - 1) < _ROUNDING
    diagonal = is_one.argmax(axis=0)
    block = y[diagonal]
    is_correlation = (
        (is_one.sum(axis=0) == 1).all()
        and len(set(diagonal)) == y.shape[1]
        and np.abs(block).max() < 1 + _ROUNDING
        and 2 * np.count_nonzero(block) > block.size
        and _is_matrix(block)
    )
    if is_correlation or (len(y) == y.shape[1] and _is_matrix(y)) or _holds_matrix(y):
        raise InputError(
            "y is a matrix of correlations, covariances or distances between its columns, and "
            "the model needs the observations themselves. Give one row for each person or case."
        )


def _is_matrix(square: Array) -> bool:
    """Tell whether a square table is symmetric, or has one half left out."""
    return (
        not np.triu(square, 1).any()
        or not np.tril(square, -1).any()
        or np.allclose(square, square.T, rtol=_ASYMMETRY, atol=0)
    )


def _holds_matrix(y: Array) -> bool:
    """Tell whether y holds a symmetric matrix beside a few further rows or columns."""
    n, width = y.shape
    smallest = max(_SMALLEST_MATRIX, n - _MORE_ROWS, width - _MORE_COLUMNS)
    for size in range(smallest, min(n, width) + 1):
        for row, column in np.ndindex(n - size + 1, width - size + 1):
            if _is_plainly_matrix(y[row : row + size, column : column + size]):
                return True
    return False


def _is_plainly_matrix(block: Array) -> bool:
    """Tell whether a square block is symmetric or triangular, and not so by chance."""
    size = len(block)
    lower, upper = (half[np.tril_indices(size, -1)] for half in (block, block.T))
    pairs = lower if lower.any() else upper
    if lower.any() and upper.any() and np.abs(lower - upper).max() > _ASYMMETRY * np.ptp(pairs):
        return False
    decimals = 0 if size > _SMALLEST_MATRIX else 1
    is_fine = size > _LARGEST_BY_CHANCE or (pairs != pairs.round(decimals)).any()
    is_varied = len(set(pairs) - {0}) >= size - 1
    is_mostly_filled = 2 * np.count_nonzero(pairs) > len(pairs)
    return bool(is_fine and is_varied and is_mostly_filled)


def _fit_columns(data: Dataset) -> list[_Regression]:
    """Return the regression of each column of y on those before it, which is made only once."""
    return data.remember("regressions", lambda: list(_regress_in_turn(data.tables("y")[0].values)))


def _search_relations(data: Dataset) -> str:
    """Return an exact relation, or else a constant sum, or else one that a few rows break."""
    y, fits = data.tables("y")[0], _fit_columns(data)
    for fit in fits:
        if fit.is_exact:
            return fit.describe(y)
    if not fits or len(y.values) <= _FEWEST_MEASURING_ROWS:
        return ""
    some = y.values[:: 1 + len(y.values) // _ROWS_SEARCHED]
    step = find_decimal_steps(some)
    # Centring a row of answers leaves the same rounding error in all of them, which adds up.
    sums = some.sum(axis=1)
    is_within_rounding = np.ptp(sums) <= step.sum() + _ROUNDING
    if is_within_rounding and sums.var() < _CONSTANT_SUM * some.var(axis=0).sum():
        return (
            f"{y.describe(y.width - 1)} is fixed by the others, since all rows have the same sum, "
            "as shares or answers centred on each person do"
        )
    near = {fit.column for fit in fits if fit.unexplained < _NEARLY}
    return _search_broken_relations(y, some, step, near)


def _search_broken_relations(y: Table, some: Array, step: Array, near: set[int]) -> str:
    """Return a relation that holds in all but a few of `some` rows of y; or nothing.

    `step` is each column's last decimal place. The `near` columns are nearly fixed as it is, so
    more rows may break their relations.
    """
    for share in (_SLIPS, _SLIPS_IF_NEARLY) if near else (_SLIPS,):
        for fit in _regress_in_turn(_find_core(some, 1 - share)):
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


def _find_core(values: Array, share: float) -> Array:
    """Return this share of the rows, those that lie closest together.

    It takes Rousseeuw and Van Driessen's concentration steps. A row that breaks a relation of the
    others is far from them by Mahalanobis' distance.
    """
    z = (values - values.mean(axis=0)) / (values.std(axis=0) + 1e-300)
    kept = np.arange(len(z))
    for _ in range(_CONCENTRATION_STEPS):
        centred = z - z[kept].mean(axis=0)
        scatter = centred[kept].T @ centred[kept] / len(kept) + 1e-9 * np.eye(z.shape[1])
        distances = (centred @ np.linalg.inv(scatter) * centred).sum(axis=1)
        kept = np.argsort(distances)[: int(share * len(z))]
    return values[kept]


def _regress_in_turn(values: Array) -> Iterator[_Regression]:
    """Yield the regression of each column that varies on those before it."""
    varying, n = np.flatnonzero(np.ptp(values, axis=0)), len(values)
    if not 1 < len(varying) <= _MOST_COLUMNS or n < 2 + _SPARE_ROWS:
        return
    centre, unit = values.mean(axis=0), np.ptp(values, axis=0)[varying]
    blocks = np.array_split(values, 1 + n // _BLOCK_ROWS)
    scaled_blocks = ((block - centre)[:, varying] / unit for block in blocks)
    scatter = sum(z.T @ z for z in scaled_blocks)
    sd = np.sqrt(np.diag(scatter))
    correlation = scatter / np.outer(sd, sd)
    sd = sd * unit
    # Rounding to a step h adds the variance h²/12. Whole numbers, such as answers, count as exact.
    rounding = (find_decimal_steps(values)[varying] % 1 / sd) ** 2 * n / 12
    for last in range(1, len(varying)):
        others = np.arange(last)
        if n <= last + _SPARE_ROWS:  # only a copy of one column can be told
            others = np.abs(correlation[last, :last]).argmax(keepdims=True)
        among = correlation[np.ix_(others, others)] + _EXACT / 100 * np.eye(len(others))
        slopes = np.linalg.solve(among, correlation[others, last])
        unexplained = (1 - slopes @ correlation[others, last]) * n / (n - len(others) - 1)
        allowed = 2 * (rounding[last] + slopes**2 @ rounding[others])
        is_measured = n > len(others) + _FEWEST_MEASURING_ROWS
        yield _Regression(
            column=varying[last],
            others=varying[others],
            slopes=slopes * sd[last] / sd[others],
            parts=varying[others[np.abs(slopes) > _LEAST_PART * np.abs(slopes).max()]],
            unexplained=unexplained,
            is_measured=is_measured,
            is_exact=unexplained < _EXACT + allowed * (is_measured and allowed < _NEARLY),
        )


def find_decimal_steps(values: Array) -> Array:
    """Return the last decimal place of each column, or 0 if it has more than six."""
    scales = 10.0 ** np.arange(7)[:, None, None]
    some = values[:: 1 + len(values) // _ROWS_SEARCHED]
    is_finer = (np.abs(some - np.rint(some * scales) / scales) >= _ROUNDING).any(axis=1)
    return np.where(is_finer.all(axis=0), 0, 10.0 ** -is_finer.argmin(axis=0))
