"""Draws that a file has rounded: by how much, and the constraints that this breaks."""

import numpy as np

from slt_stan.core import Array
from slt_stan.language.syntax import TypeSpec

_MOST_DIGITS = 10  # beyond them, rounding does no harm
_SAMPLE = 500  # values, from which the digits are told


def restored(values: Array, spec: TypeSpec) -> Array:
    """Stan wants a simplex to add up to 1, and the like, to eight digits."""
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
    room = 2e-3 * np.nanmax(np.abs(values), initial=0.05)
    return np.where(np.abs(fixed - values) <= room, fixed, values)


def jittered(values: Array, rng: np.random.Generator) -> Array:
    """Other values that would have been rounded to these. Equal values stay equal, and 0 and 1
    stay as they are, so that a matrix keeps its form."""
    distinct, places = np.unique(values.astype(float), return_inverse=True)
    is_free = np.isfinite(distinct) & (distinct != 0) & (distinct != 1)
    free = distinct[is_free]
    if len(free):
        distinct[is_free] += _steps(free) * rng.uniform(-0.5, 0.5, len(free))
    return np.asarray(distinct[places].reshape(values.shape))


def _steps(values: Array) -> Array:
    """Between neighbouring values: of so many significant digits, decimals, or 32 bits."""
    single = np.abs(values).astype(np.float32)
    found = np.spacing(single).astype(float) * (single == np.abs(values)).all()
    some = slice(None, None, -(-len(values) // _SAMPLE))
    for unit in (10 ** np.floor(np.log10(np.abs(values))), np.ones(len(values))):
        for digits in range(1, _MOST_DIGITS):
            counts = values[some] / unit[some] * 10.0**digits
            if np.allclose(counts.round(), counts, 1e-14, 0) and np.abs(counts).max() < 1e11:
                found = np.maximum(found, unit / 10.0**digits)
                break
    return np.asarray(found)
