"""Numbers in a table that are no measurements: codes for a gap, and row numbers."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from slt_stan.core import Array
from slt_stan.dataset import Dataset, Table
from slt_stan.models import redundancy

CODES_FOR_MISSING = (-9999, -999, -99, -9, -8, 9, 97, 98, 99, 999, 9999)
_FEWEST_ROWS = 20


def of_measurements(data: Dataset) -> dict[str, Any]:
    """The warnings about `y`, as keywords of a `Problem`."""
    redundancy.require_no_matrix(data)
    found = data.remember("slips", lambda: _found(*data.tables("y")))
    if relation := redundancy.relation(data):
        found += (f"{relation}. The model counts it as further evidence, so leave it out.",)
    return {"warnings": found, "evidence_warnings": found}


def columns_named(table: Table, columns: Sequence[int]) -> str:
    others = f" (and {len(columns) - 1} more)" if len(columns) > 1 else ""
    return table.describe(columns[0]) + others


def _found(y: Table) -> tuple[str, ...]:
    if len(y.values) < _FEWEST_ROWS:
        return ()
    found = []
    codes = {k: code for k, own in enumerate(y.values.T) if (code := _code(own))}
    if codes:
        found.append(
            f"{columns_named(y, list(codes))} holds {next(iter(codes.values()))}, far from its "
            "other values. If that stands for a missing value, fill it in or remove those rows."
        )
    counting = y.values[:_FEWEST_ROWS] == y.values[0] + np.arange(_FEWEST_ROWS)[:, None]
    if numbered := np.flatnonzero(counting.all(axis=0)).tolist():
        found.append(f"{columns_named(y, numbered)} counts the rows. If it is an id, leave it out.")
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
