"""Unconstrain parameters that have only bounds, in NumPy. stanli takes a hundred times as long."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from slt_stan.core import Array
from slt_stan.engines.protocol import Points
from slt_stan.language.evaluate import evaluate
from slt_stan.language.syntax import Program


def unconstrain(program: Program, data: Mapping[str, Any], points: Points) -> Array | None:
    """Return the position of each point, or NaN for one that breaks its bounds.

    Return None if a parameter has any other constraint, or a bound that is no plain number.
    """
    parts = []
    for name, values in points.items():
        spec = program.find_declarations("parameters")[name].type
        if spec is None or spec.base not in ("real", "vector", "row_vector", "matrix", "ordered"):
            return None
        bounds = {key: evaluate(bound, data) for key, bound in spec.constraints}
        if any(b is None or np.ndim(b) or not np.isfinite(b) for b in bounds.values()):
            return None
        with np.errstate(divide="ignore", invalid="ignore"):
            free = (values - bounds.get("offset", 0)) / bounds.get("multiplier", 1)
            if spec.base == "ordered":
                free[..., 1:] = np.log(np.diff(values))
            elif "lower" in bounds and "upper" in bounds:
                free = np.log(values - bounds["lower"]) - np.log(bounds["upper"] - values)
            elif "lower" in bounds:
                free = np.log(values - bounds["lower"])
            elif "upper" in bounds:
                free = np.log(bounds["upper"] - values)
        parts.append((free.mT if spec.base == "matrix" else free).reshape(len(values), -1))
    positions = np.hstack(parts)
    positions[np.isnan(positions).any(axis=1)] = np.nan
    return positions
