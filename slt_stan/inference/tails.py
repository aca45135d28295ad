"""The least fraction of the likelihood that makes a flat prior proper."""

import numpy as np

from slt_stan.core import Array
from slt_stan.inference.target import LogDensity, Target, centre_and_scale, tempered
from slt_stan.results import InputError

_NEAR, _FAR = 10.0, 15.0  # along the log of a scale
_MOST_SCALES, _LARGEST_DIMENSION = 4, 500


def require_proper(target: Target, x: Array, fraction: float) -> None:
    if fraction < 1.001 * (least := _least_fraction(target, x, fraction)):
        raise InputError(
            f"A fraction {fraction:g} of the likelihood is too little to make these priors proper: "
            f"that takes more than {least:.3g}. Raise fraction, best to twice that, or give every "
            "parameter a prior."
        )


def _least_fraction(target: Target, x: Array, fraction: float) -> float:
    """As a scale grows the density falls as a power of it, and every flat coefficient widens with
    it. The mass is finite only if the fall is the faster. `x` holds draws of the posterior."""
    (centre, scale), density = centre_and_scale(x), tempered(target, fraction)
    if len(centre) > _LARGEST_DIMENSION:
        return 0.0
    axes, least = np.eye(len(centre)), 0.0
    first, second, third = (density(centre + t * axes)[0] for t in (_NEAR, _FAR, 2 * _FAR - _NEAR))
    scales = np.flatnonzero(np.abs(first - 2 * second + third) < 0.01)
    scales = scales[np.argsort((first - second)[scales])[:_MOST_SCALES]]
    for direction in [*axes[scales], *[axes[scales].sum(axis=0)] * (len(scales) > 1)]:
        ends = centre + np.outer([_NEAR, _FAR], direction)
        near, far = (_log_widths(density, end, scale) for end in ends)
        points = target.points(ends)
        gain = np.nansum((far - near)[direction == 0]) + np.diff(points.prior)[0]
        if (fall := -np.diff(points.total)[0]) > 0.1:
            least = max(least, float(gain / fall))
    return least


def _log_widths(density: LogDensity, position: Array, step: Array) -> Array:
    """Along each axis, from the curvature. NaN where the density is not that wide."""
    (height,), (slope,) = density(position[None])
    widths = ((slope - np.diag(density(position + np.diag(step))[1])) / step) ** -0.5
    moves = np.diag(np.nan_to_num(widths, posinf=0))
    falls = height - (density(position + moves)[0] + density(position - moves)[0]) / 2
    return np.where((falls < 2) & np.isfinite(widths), np.log(widths), np.nan)
