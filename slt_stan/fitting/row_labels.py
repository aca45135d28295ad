"""The labels of the data's rows, as coordinates that a netCDF file can hold, and back."""

import contextlib
import json
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from slt_stan.models.protocol import OBSERVATION

_LEVEL, _NAME, _KIND = "row_label_", "index_name", "index_kind"


def as_coords(labels: pd.Index) -> dict[str, Any]:
    """ArviZ selects by the dimension's own coordinate, so labels that repeat, have several levels
    or had to be encoded stand beside it, and it counts the rows."""
    if labels.name is None and labels.nlevels == 1 and labels.equals(pd.RangeIndex(len(labels))):
        return {}
    levels = [_encoded(labels.get_level_values(k)) for k in range(labels.nlevels)]
    if len(levels) == 1 and labels.is_unique and not levels[0].attrs[_KIND]:
        return {OBSERVATION: levels[0]}
    return {f"{_LEVEL}{k}": level for k, level in enumerate(levels)}


def of_fit(tree: xr.DataTree) -> pd.Index | None:
    """None if the data had no labels of their own."""
    for group in tree.children.values():
        if levels := [_decoded(coord) for coord in group.coords.values() if _KIND in coord.attrs]:
            return pd.MultiIndex.from_arrays(levels) if len(levels) > 1 else levels[0]
    return None


def _encoded(level: pd.Index) -> xr.Variable:
    if isinstance(level, pd.CategoricalIndex):
        level = pd.Index(level.tolist(), name=level.name)
    kind, values = "", level.to_numpy()
    if isinstance(level, pd.DatetimeIndex) and level.tz:
        kind, values = f"zone {level.tz}", level.tz_convert(None).to_numpy()
    elif isinstance(level, pd.PeriodIndex):
        kind, values = f"period {level.freqstr}", level.asi8
    elif level.inferred_type == "date":
        kind, values = "date", pd.DatetimeIndex(level).to_numpy()
    elif level.inferred_type == "string" and not level.hasnans:
        values = values.astype(object)
    elif values.dtype.kind not in "iufmM":
        kind = "json"
        values = np.array([json.dumps(label, default=str) for label in level.tolist()], object)
    return xr.Variable(
        OBSERVATION, values, {_NAME: json.dumps(level.name, default=str), _KIND: kind}
    )


def _decoded(coord: xr.DataArray) -> pd.Index:
    (kind, _, detail), level = coord.attrs[_KIND].partition(" "), pd.Index(coord.values)
    if kind == "zone":
        level = level.tz_localize("UTC")
        # Instants are equal in any zone, so one that has no name to look up does no harm.
        with contextlib.suppress(LookupError, ValueError):
            level = level.tz_convert(detail)
    elif kind == "period":
        level = pd.PeriodIndex.from_ordinals(coord.values, freq=detail)
    elif kind == "date":
        level = pd.Index(level.date)
    elif kind == "json":
        level = pd.Index([_parsed(text) for text in level], tupleize_cols=False)
    return level.rename(_parsed(coord.attrs[_NAME]))


def _parsed(text: str) -> Any:
    value = json.loads(text)
    return tuple(value) if isinstance(value, list) else value
