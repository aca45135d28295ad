"""Draws as R and pandas hold them: a table with a row for each, or an array for each variable."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from slt_stan.core import Array
from slt_stan.results import InputError

CHAIN_COLUMNS = (".chain", "chain", "chain__")
_ELEMENT = re.compile(r"([A-Za-z]\w*)(?:\[([\d, ]+)\]|((?:\.\d+)+)\.?)?")
_MOST_CHAINS = 100  # so that a first axis this short cannot be the draws


def of_frame(frame: pd.DataFrame) -> dict[str, Array]:
    """Return each variable as (chain, draw, ...), from columns named as `b[1,2]` or `b.1.2`."""
    if "chain" in frame.index.names:
        frame = frame.reset_index()
    chain = next((frame[c] for c in frame if str(c).lower() in CHAIN_COLUMNS), None)
    codes = np.zeros(len(frame), int) if chain is None else pd.factorize(chain)[0]
    if not len(frame) or codes.min() < 0 or np.ptp(np.bincount(codes)):
        raise InputError("The table of draws must have as many rows for each chain, and some.")
    rows = np.argsort(codes, kind="stable").reshape(codes.max() + 1, -1)
    elements: dict[str, dict[tuple[int, ...], Array]] = {}
    for label, column in frame.select_dtypes(["number", "bool"]).items():
        match = _ELEMENT.fullmatch(str(label).strip())
        if match:
            index = tuple(map(int, re.findall(r"\d+", match[2] or match[3] or "")))
            elements.setdefault(match[1], {})[index] = column.to_numpy(float)[rows]
    if not elements:
        raise InputError("The table of draws has no numeric column that is named like a parameter.")
    return {name: _assemble(name, parts) for name, parts in elements.items()}


def _assemble(name: str, parts: Mapping[tuple[int, ...], Array]) -> Array:
    """Return one variable from the (chain, draw) of each element. Raise if any is missing."""
    indices = sorted(parts)
    shape = tuple(len(set(axis)) for axis in zip(*indices, strict=False))
    first, last = indices[0], indices[-1]
    is_whole = len(indices) == math.prod(shape) and len(set(map(len, indices))) == 1
    if not is_whole or set(first) - {0, 1} or tuple(np.subtract(last, first) + 1) != shape:
        raise InputError(f"The table of draws lacks some elements of {name}. Keep all its columns.")
    stacked = np.stack([parts[index] for index in indices], axis=-1)
    return stacked.reshape(*stacked.shape[:2], *shape)


def of_mapping(given: Mapping[Any, Any]) -> dict[str, Array]:
    """Return each variable as (chain, draw, ...), from arrays that may lack the chain axis."""
    try:
        arrays = {str(name): np.asarray(values, float) for name, values in given.items()}
    except (TypeError, ValueError):
        raise InputError("Each variable of the draws must be an array of numbers.") from None
    are_flat = all(values.ndim == 1 for values in arrays.values())
    if are_flat and len(set(map(len, arrays.values()))) == 1:
        return of_frame(pd.DataFrame(arrays))
    if not all(values.ndim > 1 and len(values) <= _MOST_CHAINS for values in arrays.values()):
        arrays = {name: values[None] for name, values in arrays.items()}
    shapes = {values.shape[:2] for values in arrays.values()}
    if len(shapes) != 1 or len(min(shapes)) < 2:
        raise InputError(
            "Each variable of the draws must start with the same axes: (draw) or (chain, draw)."
        )
    return arrays
