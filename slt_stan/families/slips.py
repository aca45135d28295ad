"""Detect numbers in a table that are no measurements: missing-value codes, row numbers, totals."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from slt_stan.core import Array
from slt_stan.dataset import Dataset, Table
from slt_stan.doubts import Code, Doubt, Doubts
from slt_stan.families import redundancy

CODES_FOR_MISSING = (-9999, -999, -99, -9, -8, 9, 97, 98, 99, 999, 9999)
_FEWEST_ROWS = 20
# Chances that observations agree so with the others' statistics; a label makes that less likely.
_BY_CHANCE, _BY_CHANCE_IF_LABELLED = 1e-4, 0.03
_SAMPLE = 2000  # rows, which show what an observation looks like
_MOMENTS = (
    *("sum", "mean", "standard deviation", "standard deviation", "standard error", "variance"),
    "sum or mean",
)
_FEWEST_SUMMED, _LONGEST_FOOTER, _MANY_ROWS, _COLUMNS_JUDGED = 4, 10, 100_000, 8


class Summaries(NamedTuple):
    names: dict[int, str]  # row -> its statistic, or nothing if it only stands among summaries
    is_sure: bool  # whether each is both a statistic and labelled unlike the observations


def of_measurements(data: Dataset, *, has_factors: bool = False) -> Doubts:
    """Return the signs that `y` holds something other than measurements."""
    (y,), is_table = data.tables("y", allow_missing=True), "weights" in data
    found = data.remember("slips", lambda: _found(y, is_table))
    if not (data := complete_rows(data)):
        return found
    redundancy.require_no_matrix(data)
    if relation := redundancy.find_relation(data):
        found += (
            Doubt(
                Code.REDUNDANT_COLUMN,
                f"{relation}. The model counts it as further evidence, so leave it out.",
            ),
        )
    elif has_factors and (relation := redundancy.find_near_relation(data)):
        found += (
            Doubt(
                Code.REDUNDANT_COLUMN,
                f"{relation}. If it was computed from other columns, leave it out, since it would "
                "get a factor of its own.",
            ),
        )
    return found


def columns_named(table: Table, columns: Sequence[int]) -> str:
    others = f" (and {len(columns) - 1} more)" if len(columns) > 1 else ""
    return table.describe(columns[0]) + others


def complete_rows(data: Dataset) -> Dataset:
    """Relations between columns are sought among the rows with no gap. Empty if those are few."""

    def taken() -> Dataset:
        (y,) = data.tables("y", allow_missing=True)
        if (is_whole := ~np.isnan(y.values).any(axis=1)).all():
            return data
        rows = pd.DataFrame(y.values[is_whole], columns=y.columns)
        return Dataset({"y": rows} if len(rows) >= _FEWEST_ROWS else {}, is_stored=data.is_stored)

    return data.remember("complete rows", taken)


def _found(y: Table, is_table: bool) -> Doubts:
    """The rows of a frequency table are in order, and so look like row numbers and summaries."""
    found, names = [], {} if is_table else summaries(y.values).names
    for row, name in [item for item in names.items() if item[1]][:1]:
        found.append(
            Doubt(
                Code.SUMMARY_ROW,
                f"{y.name}, row {row} (counting from 0) is the {name} of other rows. If it is no "
                "observation, remove it and any other summaries.",
            )
        )
    if len(y.values) < _FEWEST_ROWS:
        return tuple(found)
    codes = {k: code for k, own in enumerate(y.values.T) if (code := _code(own[~np.isnan(own)]))}
    if codes:
        found.append(
            Doubt(
                Code.MISSING_VALUE_CODE,
                f"{columns_named(y, list(codes))} holds {next(iter(codes.values()))}, far from its "
                "other values. If that stands for a missing value, make it a gap or remove those "
                "rows.",
            )
        )
    counting = y.values[:_FEWEST_ROWS] == y.values[0] + np.arange(_FEWEST_ROWS)[:, None]
    if not is_table and (numbered := np.flatnonzero(counting.all(axis=0)).tolist()):
        found.append(
            Doubt(
                Code.REDUNDANT_COLUMN,
                f"{columns_named(y, numbered)} counts the rows. If it is an id, leave it out.",
            )
        )
    return tuple(found)


def _code(values: Array) -> int | None:
    """One that lies further from the other values than they do from each other."""
    extremes = [code for code in CODES_FOR_MISSING if code in (values.min(), values.max())]
    if extremes and len(others := values[~np.isin(values, CODES_FOR_MISSING)]):
        for code in extremes:
            # A count of 9 among small ones is common enough.
            if np.abs(others - code).min() > max(np.ptp(others), 7):
                return code
    return None


def summaries(values: Array, labelled: Sequence[Array] = ()) -> Summaries:
    """Rows that hold totals, means or the like of the rows above them, or of those below.

    labelled: masks of rows that another column sets apart from all the rest.
    """
    values, n = values[:, :_COLUMNS_JUDGED], len(values)
    if n <= _FEWEST_SUMMED or not values.size:
        return Summaries({}, False)
    best, found = 1.0, Summaries({}, False)
    for way in (slice(None), slice(None, None, -1)):
        rows, own = np.arange(n)[way], values[way]
        sizes = range(1, 1 + (_LONGEST_FOOTER if n < _MANY_ROWS else 2))
        guesses = [_subtotals(np.nan_to_num(own)), *(np.arange(n) >= n - size for size in sizes)]
        for k, mask in enumerate([*(mask[way] for mask in labelled), *guesses]):
            if mask.any() and (~mask).sum() >= max(_FEWEST_SUMMED, n / 3):
                chance, names = _judged(own, mask, is_labelled := k < len(labelled))
                chance /= _BY_CHANCE_IF_LABELLED if is_labelled else _BY_CHANCE
                is_sure = is_labelled and all(names.values())
                if chance < 1 and (is_sure, -chance) > (found.is_sure, -best):
                    named = sorted((int(rows[row]), name) for row, name in names.items())
                    best, found = chance, Summaries(dict(named), is_sure)
    return found


def _subtotals(values: Array) -> Array:
    """Rows that are each the sum of those since the last, and a grand total after them."""
    is_total, start, length = np.zeros(len(values), bool), 0, 64
    while start < len(values) - 2:
        block = values[start : start + length]
        sums, terms = block.cumsum(axis=0)[:-1], (block != 0).cumsum(axis=0)[:-1].max(axis=1)
        is_sum = np.isclose(block[1:], sums, rtol=2e-3, atol=0).all(axis=1)
        if len(hits := np.flatnonzero(is_sum & (terms > (0 if start else 1)))):
            start += hits[terms[hits].argmax()] + 2  # a short run may add up by chance
            is_total[start - 1], length = True, 64
        elif start + length >= len(values):
            break
        else:
            length *= 8
    is_total[-1] |= start == len(values) - 1
    return is_total


def _judged(values: Array, mask: Array, is_labelled: bool) -> tuple[float, dict[int, str]]:
    """The chance that observations in these rows would agree so well, and what they agree with."""
    places = np.flatnonzero(mask)
    some = values[:: 1 + len(mask) // _SAMPLE][~mask[:: 1 + len(mask) // _SAMPLE]]
    steps, log_chance, start = redundancy.find_decimal_steps(some), 0.0, 0
    names: dict[int, str] = {}
    slack = steps % 1 / 2  # the rows may have been rounded after their statistics were taken
    for run in np.split(places, 1 + np.flatnonzero(np.diff(places) > 1)):
        if not run[0] or len(run) > _LONGEST_FOOTER:
            return 1.0, {}
        rows, is_last = values[run], run[-1] + 1 == len(mask)
        blocks = [values[start : run[0]], *([values[~mask]] if start and is_last else [])]
        own = redundancy.find_decimal_steps(rows.reshape(1, -1)).reshape(rows.shape)
        room = np.minimum(own, steps) / 2 + 1e-9 * np.abs(rows)
        found = _matching(rows, [_moments(block, slack) for block in blocks], room)
        if not any(found):
            return 1.0, {}
        # Unless a label or the table's end marks the place, any row might have matched.
        tried, seen = 1 if is_labelled or is_last else len(blocks[0]), {""}
        for row, name, near in zip(rows, found, room, strict=True):
            kind = "spread" if name in _MOMENTS[2:-1] else name
            if kind in seen or len(blocks[0]) == len(blocks) == 1:
                log_chance += 0 if is_labelled or len(run) == 1 else np.log(10)
                continue
            seen.add(kind)
            width = 2 * (near + slack * (len(blocks[0]) ** 0.5 if name == "sum" else 0))
            chance = _chance(row, some, width, counts_ties=is_labelled)
            ways = 1 if name == "sum" else len(_MOMENTS)
            log_chance += np.log(np.clip(tried * ways * chance, 1e-300, 1))
        if not all(found):  # an observation may well be one of these, so they prove nothing
            others = _matching(rows, list(map(_order_statistics, blocks)), room)
            found = [name or other for name, other in zip(found, others, strict=True)]
        log_chance += is_labelled * found.count("") * np.log(10)
        names |= dict(zip(run.tolist(), found, strict=True))
        start = run[-1] + 1
    return float(np.exp(min(log_chance, 0))), names


class _Statistics(NamedTuple):
    names: Sequence[str]
    values: Array  # (statistic, column)
    slack: Array


def _moments(block: Array, slack: Array) -> _Statistics:
    count, total = np.maximum(np.isfinite(block).sum(axis=0), 1), np.nansum(block, axis=0)
    squares, root = np.nansum((block - total / count) ** 2, axis=0), len(block) ** 0.5
    variance = squares / np.maximum(count - 1, 1)
    spreads = np.sqrt([variance, squares / count, variance / count])
    gains = np.array([root, 1 / root, 1 / root, 1 / root, 0, 0])[:, None]
    return _Statistics(
        _MOMENTS, np.array([total, total / count, *spreads, variance]), gains * slack
    )


def _order_statistics(block: Array) -> _Statistics:
    count = np.isfinite(block).sum(axis=0)
    found = np.nanquantile(np.where(count > 0, block, 0), [0.5, 0, 1, 0.25, 0.75], axis=0)
    names = ("median", "minimum", "maximum", "quartile", "quartile", "range", "count")
    return _Statistics(names, np.array([*found, found[2] - found[1], count]), np.zeros(1))


def _matching(rows: Array, blocks: list[_Statistics], room: Array) -> list[str]:
    """The statistic that each row holds in all its columns, or nothing."""
    found = [""] * len(rows)
    for names, values, slack in blocks:
        fits = ~(np.abs(rows[:, None] - values) > room[:, None] + slack)
        if names == _MOMENTS:  # a row of totals may give the mean of a rate
            fits = np.concatenate([fits, fits[:, :1] | fits[:, 1:2]], axis=1)
        is_match = fits.all(axis=2) & np.isfinite(rows).any(axis=1, keepdims=True)
        for row, statistic in np.argwhere(is_match):
            found[row] = found[row] or names[statistic]
    return found


def _chance(row: Array, others: Array, width: Array, *, counts_ties: bool) -> float:
    """That an observation lies so near to this row. Values that others share are counted, and
    the rest are taken to have Cauchy's heavy tails."""
    is_near = np.abs(others - row) <= width / 2
    is_shared, is_known = is_near.any(axis=0), np.isfinite(row) & np.isfinite(others).any(axis=0)
    share = (is_near[:, is_shared].all(axis=1).sum() + 1) / (len(others) + 1)
    if not (is_new := is_known & ~is_shared).any():
        return float(share) if counts_ties else 1.0
    low, middle, high = np.nanquantile(others[:, is_new], [0.05, 0.5, 0.95], axis=0)
    scale = np.maximum((high - low) / 2, width[is_new]) + 1e-300
    each = width[is_new] / (np.pi * np.hypot(scale, row[is_new] - middle))
    each *= scale / np.hypot(scale, row[is_new] - middle)
    # Columns may rise and fall together, so all but the most telling count for half.
    return float(share * np.sqrt(each.min() * each.prod()))
