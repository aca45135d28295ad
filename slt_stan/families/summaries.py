"""Rows that hold the totals, means or the like of other rows, to the digits that they show."""

import itertools

import numpy as np

from slt_stan.core import Array
from slt_stan.families.redundancy import find_decimal_steps

COLUMNS = 8  # the first so many are judged
_LONGEST_FOOTER, _LONGEST_GROUP = 10, 1000  # rows
_FEWEST_ADDED = 5  # values other than 0. One of fewer may equal the others' sum by chance.
_QUANTILES = {
    "median": 0.5,
    "minimum": 0,
    "maximum": 1,
    "lower quartile": 0.25,
    "upper quartile": 0.75,
}


def check(values: Array, is_marked: Array) -> dict[int, str]:
    """Return the statistic that each marked row holds, or "" for a row that holds none.

    A run of marked rows sums up the rows since the run before, those up to the next, or all. One
    of its rows must be a sum, or a mean that is not whole, since observations can be the rest.
    """
    values = values[:, :COLUMNS]
    found: dict[int, str] = {}
    if not is_marked.any() or not values.size:
        return {}
    parts = np.split(np.arange(len(values)), 1 + np.flatnonzero(np.diff(is_marked)))
    overall = _compute_statistics(values[~is_marked])
    for k, run in enumerate(parts):
        if is_marked[run[0]]:
            beside = [parts[j] for j in (k - 1, k + 1) if 0 <= j < len(parts)]
            statistics = [each for rows in beside for each in _compute_statistics(values[rows])]
            statistics += overall
            names = [_name(row, statistics) for row in values[run[:_LONGEST_FOOTER]]]
            is_fractional = np.nansum(values[run] % 1) > 0
            is_shown = "sum" in names or ("mean" in names and is_fractional)
            found |= dict.fromkeys(run.tolist(), "")
            if is_shown:
                found |= dict(zip(run.tolist(), names, strict=False))
            if not is_shown and len(found) > _LONGEST_GROUP:
                break
    return found


def find_unlabelled(values: Array) -> dict[int, str]:
    """Return the rows at either end that sum up the others, and could not be observations."""
    values = values[:, :COLUMNS]
    if len(values) <= _FEWEST_ADDED or not values.size:
        return {}
    rows = np.arange(len(values))
    for order in (rows, rows[::-1]):
        found = _find_footer(values[order]) or _find_subtotals(np.nan_to_num(values[order]))
        if found:
            return {int(order[row]): name for row, name in found.items()}
    return {}


def _find_footer(values: Array) -> dict[int, str]:
    """Return the last rows if each is a statistic, and some value is beyond or between the rest."""
    for length in range(1, min(_LONGEST_FOOTER, len(values) - _FEWEST_ADDED) + 1):
        body, footer = values[:-length], values[-length:]
        moments = _compute_statistics(body, with_order=False)
        names = [_name(row, moments) for row in footer]
        has_sum = "sum" in names and _can_show_sum(body)
        has_mean = "mean" in names and np.nansum(footer[names.index("mean")] % 1) > 0
        if not (has_sum or has_mean):
            continue
        is_beyond = (footer < np.fmin.reduce(body)) | (footer > np.fmax.reduce(body))
        is_finer = find_decimal_steps(footer) < find_decimal_steps(body)
        found = check(values, np.arange(len(values)) >= len(body))
        is_spread = np.isin(names, ["", "mean"], invert=True)[:, None]
        is_told_apart = (is_beyond & is_spread).any() or is_finer.any()
        if all(found.values()) and names.count("sum") < 2 and is_told_apart:
            return found
    return {}


def _find_subtotals(values: Array) -> dict[int, str]:
    """Return the rows that divide the whole table into groups, each of which ends in its sum."""
    for last in (len(values) - 1, len(values) - 2):  # a grand total may follow
        found, end, is_shown = {}, last, False
        while end > 0:
            group = values[max(end - _LONGEST_GROUP, 0) : end][::-1]
            is_sum = np.isclose(group.cumsum(axis=0), values[end], 1e-9).all(axis=1)
            terms = (group != 0).cumsum(axis=0).max(axis=1)
            hits = np.flatnonzero(is_sum & (terms > 1))
            if not len(hits):
                break
            found[end] = "sum"
            is_shown = is_shown or _can_show_sum(group[: hits[-1] + 1])
            end -= hits[-1] + 2
        if end == -1 and is_shown and len(found) > 1:
            return found
    return {}


def _can_show_sum(block: Array) -> bool:
    """Tell whether these rows' sum is unlike any row: it has many terms, which do not cancel."""
    terms = (np.nan_to_num(block) != 0).sum(axis=0).max()
    return bool(terms >= _FEWEST_ADDED and (block.shape[1] > 1 or not (block < 0).any()))


_Statistic = tuple[str, Array, Array | float]  # its name, its values, and their rounding error


def _compute_statistics(block: Array, *, with_order: bool = True) -> list[_Statistic]:
    """Return the statistics of each column of two or more rows."""
    if len(block) < 2:
        return []
    count = np.isfinite(block).sum(axis=0)
    n, total = np.maximum(count, 1), np.nansum(block, axis=0)
    squares = np.nansum((block - total / n) ** 2, axis=0)
    variance = squares / np.maximum(n - 1, 1)
    # The rows may have been rounded after their statistics were taken.
    error = find_decimal_steps(block) % 1 / 2 / np.sqrt(n)
    found: list[_Statistic] = [
        ("sum", total, error * n),
        ("mean", total / n, error),
        ("standard deviation", np.sqrt(variance), error),
        ("standard deviation", np.sqrt(squares / n), error),
        ("standard error", np.sqrt(variance / n), 0),
        ("variance", variance, 0),
    ]
    if with_order:
        quantiles = np.nanquantile(np.where(count > 0, block, 0), [*_QUANTILES.values()], axis=0)
        found += [(name, values, 0) for name, values in zip(_QUANTILES, quantiles, strict=True)]
        found += [("range", quantiles[2] - quantiles[1], 0), ("count", count, 0)]
    return found


def _name(row: Array, statistics: list[_Statistic]) -> str:
    """Return the first statistic that a row holds in all its filled columns, or nothing."""
    if not np.nan_to_num(row).any():
        return ""
    room = find_decimal_steps(row[None]) / 2 + 1e-9 * np.abs(row)
    fits = [(name, ~(np.abs(row - values) > room + error)) for name, values, error in statistics]
    for name, by_column in fits:
        if by_column.all():
            return name
    # A row of totals may give the mean of a rate.
    for (name, as_sum), (_, as_mean) in itertools.pairwise(fits):
        if name == "sum" and (as_sum | as_mean).all():
            return name
    return ""
