"""Draws that a file has rounded: by how much, and the constraints that this breaks."""

import math

import numpy as np

from slt_stan.core import Array
from slt_stan.language.syntax import TypeSpec

_MOST_DIGITS = 10  # beyond them, rounding does no harm
_SAMPLE = 500  # values, from which the digits are told
_MAX_UNITS = 1e11  # of the last digit in a value, beyond which being whole is no sign of rounding
# A constraint is restored only by a change within this share of the largest value, or of the floor.
_MAX_CHANGE, _SCALE_FLOOR = 2e-3, 0.05


def restore_constraint(values: Array, spec: TypeSpec) -> Array:
    """Return rounded values with the constraint of their type made exact again.

    Stan wants a simplex to add up to 1, and the like, to eight digits.
    """
    base, fixed = spec.base, values
    if "simplex" in base or "stochastic" in base:
        fixed = values / values.sum(-2 if base.startswith("column") else -1, keepdims=True)
    elif base in ("cholesky_factor_corr", "unit_vector"):
        fixed = values / np.linalg.norm(values, axis=-1, keepdims=True)
    elif base in ("cov_matrix", "corr_matrix"):
        fixed = (values + values.mT) / 2
        if base == "corr_matrix":
            fixed = np.where(np.eye(values.shape[-1], dtype=bool), 1.0, fixed)
    elif base.startswith("sum_to_zero"):
        for axis in (-1, -2) if base.endswith("matrix") else (-1,):
            fixed = fixed - fixed.mean(axis, keepdims=True)
    # A larger change would hide that these are another parameter's values.
    tolerance = _MAX_CHANGE * np.nanmax(np.abs(values), initial=_SCALE_FLOOR)
    return np.where(np.abs(fixed - values) <= tolerance, fixed, values)


def jitter(values: Array, rng: np.random.Generator) -> Array:
    """Return other values that would have been rounded to these.

    Equal values stay equal, and 0 and 1 stay as they are, so that a matrix keeps its form.
    """
    distinct, places = np.unique(values.astype(float), return_inverse=True)
    is_free = np.isfinite(distinct) & (distinct != 0) & (distinct != 1)
    free = distinct[is_free]
    if len(free):
        distinct[is_free] += _infer_spacing(free) * rng.uniform(-0.5, 0.5, len(free))
    return np.asarray(distinct[places].reshape(values.shape))


def _infer_spacing(values: Array) -> Array:
    """Return the step of each value's rounding: to significant digits, decimals or 32 bits."""
    single = np.abs(values).astype(np.float32)
    is_single = (single == np.abs(values)).all()
    spacing = np.spacing(single).astype(float) * is_single
    some = slice(None, None, math.ceil(len(values) / _SAMPLE))
    for unit in (10 ** np.floor(np.log10(np.abs(values))), np.ones(len(values))):
        for digits in range(1, _MOST_DIGITS):
            counts = values[some] / unit[some] * 10.0**digits
            if np.allclose(counts.round(), counts, 1e-14, 0) and np.abs(counts).max() < _MAX_UNITS:
                spacing = np.maximum(spacing, unit / 10.0**digits)
                break
    return np.asarray(spacing)
