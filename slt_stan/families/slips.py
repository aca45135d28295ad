"""Detect numbers in a table that are no measurements: missing-value codes, row numbers, totals."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from slt_stan.dataset import Dataset, Table
from slt_stan.doubts import Code, Doubt, Doubts
from slt_stan.families import missing_codes, redundancy, summaries

_FEWEST_ROWS = 20


def of_measurements(data: Dataset, *, has_factors: bool = False) -> Doubts:
    """Return the signs that `y` holds something other than measurements."""
    (y,), is_table = data.tables("y", allow_missing=True), "weights" in data
    found = data.remember("slips", lambda: _found(y, is_table))
    if not missing_codes.are_settled(data["y"]):
        found += data.remember("codes", lambda: _doubt_codes(y))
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
    found, names = [], {} if is_table else summaries.find_unlabelled(y.values)
    for row, name in list(names.items())[:1]:
        found.append(
            Doubt(
                Code.SUMMARY_ROW,
                f"{y.name}, row {row} (counting from 0) is the {name} of other rows. If it is no "
                "observation, remove it and any other summaries.",
            )
        )
    if len(y.values) < _FEWEST_ROWS:
        return tuple(found)
    counting = y.values[:_FEWEST_ROWS] == y.values[0] + np.arange(_FEWEST_ROWS)[:, None]
    if not is_table and (numbered := np.flatnonzero(counting.all(axis=0)).tolist()):
        found.append(
            Doubt(
                Code.REDUNDANT_COLUMN,
                f"{columns_named(y, numbered)} counts the rows. If it is an id, leave it out.",
            )
        )
    return tuple(found)


def _doubt_codes(y: Table) -> Doubts:
    """Return a doubt if numbers seem to mark missing values."""
    codes = list(map(missing_codes.among_numbers, y.values.T))
    columns = [k for k, own in enumerate(codes) if own]
    if not columns:
        return ()
    return (
        Doubt(
            Code.MISSING_VALUE_CODE,
            f"{columns_named(y, columns)} holds {', '.join(map(str, codes[columns[0]]))}, far from "
            "its other values. If that stands for a missing value, make it a gap or remove those "
            "rows.",
        ),
    )
