"""The labels of the data's rows, as coordinates that a netCDF file can hold, and back."""

import contextlib
import datetime
import decimal
import json
import uuid
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from slt_stan.posterior.observations import OBSERVATION

_LEVEL, _NAME, _KIND = "row_label_", "index_name", "index_kind"
_DTYPE = "index_dtype"
# Labels that JSON lacks are kept as {tag: text}. A subclass stands before its base.
_TAGGED: dict[str, tuple[type, Callable[[str], Any]]] = {
    "instant": (datetime.datetime, pd.Timestamp),
    "date": (datetime.date, datetime.date.fromisoformat),
    "time": (datetime.time, datetime.time.fromisoformat),
    "duration": (datetime.timedelta, pd.Timedelta),
    "decimal": (decimal.Decimal, decimal.Decimal),
    "uuid": (uuid.UUID, uuid.UUID),
}


def as_coords(labels: pd.Index) -> dict[str, Any]:
    """Return the coordinates that store these labels, or none if they only count the rows.

    ArviZ selects by the dimension's own coordinate, so labels that repeat, have several levels or
    had to be encoded stand beside it, and it counts the rows.
    """
    if labels.name is None and labels.nlevels == 1 and labels.equals(pd.RangeIndex(len(labels))):
        return {}
    levels = [_encode(labels.get_level_values(k)) for k in range(labels.nlevels)]
    if len(levels) == 1 and labels.is_unique and not levels[0].attrs[_KIND]:
        return {OBSERVATION: levels[0]}
    return {f"{_LEVEL}{k}": level for k, level in enumerate(levels)}


def of_fit(tree: xr.DataTree) -> pd.Index | None:
    """Return the labels of a fit's rows, or None if the data had none of their own."""
    for group in tree.children.values():
        levels = [_decode(coord) for coord in group.coords.values() if _KIND in coord.attrs]
        if levels:
            return pd.MultiIndex.from_arrays(levels) if len(levels) > 1 else levels[0]
    return None


def _encode(level: pd.Index) -> xr.Variable:
    """Return one level of labels in a type that netCDF holds, with attributes to decode it by."""
    is_nullable = isinstance(level.array, pd.arrays.IntegerArray | pd.arrays.FloatingArray)
    dtype = str(level.dtype) if is_nullable else ""
    if isinstance(level, pd.CategoricalIndex):
        # Only as plain objects do intervals and the like compare equal to their category.
        dtype = "" if isinstance(level.categories.dtype, np.dtype | pd.StringDtype) else "object"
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
        values = np.array([json.dumps(label, default=_tag) for label in level.tolist()], object)
    attrs = {_NAME: json.dumps(level.name, default=str), _KIND: kind}
    if dtype:
        attrs[_DTYPE] = dtype
    return xr.Variable(OBSERVATION, values, attrs)


def _tag(label: Any) -> Any:
    """Return a form that JSON can hold, for a label of a type that it lacks."""
    if isinstance(label, pd.Interval):
        zone = str(getattr(label.left, "tz", None) or "")
        return {"interval": [label.left, label.right, label.closed, zone]}
    if isinstance(label, np.number | np.bool_):
        return label.item()
    if isinstance(label, bytes):
        return {"bytes": label.hex()}
    for tag, (kind, _) in _TAGGED.items():
        if isinstance(label, kind):
            return {tag: str(label)}
    return str(label)


def _untag(content: dict[str, Any]) -> Any:
    """Return the label that `_tag` wrote as this JSON object."""
    ((tag, value),) = content.items()
    if tag == "interval":
        left, right, closed, zone = value
        if zone:
            left, right = _convert_zone(left, zone), _convert_zone(right, zone)
        return pd.Interval(left, right, closed)
    return bytes.fromhex(value) if tag == "bytes" else _TAGGED[tag][1](value)


def _decode(coord: xr.DataArray) -> pd.Index:
    """Return the level of labels that `_encode` stored as this coordinate."""
    kind, _, detail = coord.attrs[_KIND].partition(" ")
    level = pd.Index(coord.values)
    if kind == "zone":
        level = _convert_zone(level.tz_localize("UTC"), detail)
    elif kind == "period":
        level = pd.PeriodIndex.from_ordinals(coord.values, freq=detail)
    elif kind == "date":
        level = pd.Index(level.date)
    elif kind == "json":
        level = pd.Index([_parse(text) for text in level], tupleize_cols=False)
    if _DTYPE in coord.attrs:
        level = level.astype(coord.attrs[_DTYPE])
    return level.rename(_parse(coord.attrs[_NAME]))


def _convert_zone(instants: Any, zone: str) -> Any:
    """Return the instants in the named time zone, or in UTC if that is unknown."""
    # Instants are equal in any zone, so one that has no name to look up does no harm.
    with contextlib.suppress(LookupError, ValueError):
        return instants.tz_convert(zone)
    return instants.tz_convert("UTC")


def _parse(text: str) -> Any:
    """Return the label that this JSON text holds, with a list as a tuple."""
    value = json.loads(text, object_hook=_untag)
    return tuple(value) if isinstance(value, list) else value
