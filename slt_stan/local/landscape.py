"""The shape of the loss around a point: its nearest minimum, and where draws roll down to."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import optimize

from slt_stan.core import Array
from slt_stan.inference import peaks
from slt_stan.inference.target import LogDensity

_MOST_STEPS = 1000
_CLIMBS, _CLIMB_STEPS, _WAYPOINTS = 16, 200, 15
_BARRIER = 0.3  # of the tempered loss, in nats


class Survey(NamedTuple):
    downhill: Array  # the positions of the minima that no barrier parts from the point
    share_beyond: float  # of the draws, which roll down to other minima


def curvature(density: LogDensity, position: Array) -> Array:
    """Minus the Hessian."""
    step = 1e-6 * np.maximum(np.abs(position), 1e-2)
    up, down = np.split(density(position + np.vstack([np.diag(step), -np.diag(step)]))[1], 2)
    slopes = np.nan_to_num((down - up) / (2 * step[:, None]), posinf=0, neginf=0)
    return np.asarray((slopes + slopes.T) / 2)


def nearest_maximum(log_lik: LogDensity, start: Array) -> Array | None:
    """A saddle has no gradient either, so one is left by its steepest way up."""
    end = _newton(log_lik, start)
    if end is None:
        return None
    values, vectors = np.linalg.eigh(curvature(log_lik, end))
    if values[0] >= -1e-3 * np.abs(values).max():
        return end
    beside = end + np.outer([0, 1e-3, -1e-3], vectors[:, 0]) * (1 + np.linalg.norm(end))
    heights = log_lik(beside)[0]
    return _newton(log_lik, beside[heights.argmax()]) if heights.argmax() else end


def _newton(log_lik: LogDensity, start: Array) -> Array | None:
    """In a trust region, which begins small so as to stay in the basin."""
    losses = [np.inf]

    def loss(position: Array) -> tuple[float, Array]:
        value, gradient = log_lik(position[None])
        return -value[0], -gradient[0]

    def stop_when_level(intermediate_result: optimize.OptimizeResult) -> None:
        if intermediate_result.fun < losses[-1]:
            losses.append(intermediate_result.fun)
        if len(losses) > 10 and losses[-6] - losses[-1] < 1e-6:
            raise StopIteration

    size = 1 + np.linalg.norm(start)
    found = optimize.minimize(
        loss,
        start,
        jac=True,
        hess=lambda position: curvature(log_lik, position),
        method="trust-exact",
        callback=stop_when_level,
        options={
            "initial_trust_radius": 1e-3 * size,
            "max_trust_radius": 1e6 * size,
            "gtol": 1e-7,
            "maxiter": _MOST_STEPS,
        },
    )
    return None if found.nit >= _MOST_STEPS else np.asarray(found.x)


def survey(
    height: LogDensity, point: Array, draws: Array, between: Callable[[Array, Array], Array]
) -> Survey:
    """`height` is the localised density, with no Jacobian. `between` gives the positions at
    shares of the straight way from the point to a position."""
    starts = draws[np.linspace(0, len(draws) - 1, _CLIMBS).astype(int)]
    ends = peaks.climb(height, starts, draws.std(axis=0) + 1e-300, _CLIMB_STEPS).tops
    if not len(ends):
        return Survey(point[None], 0.0)
    shares, own = np.linspace(0, 1, _WAYPOINTS + 2)[1:-1], height(point[None])[0][0]

    def is_parted(end: Array) -> bool:
        level = min(own, height(end[None])[0][0])
        return bool(height(between(end, shares))[0].min() < level - _BARRIER)

    is_beyond = np.array([is_parted(end) for end in ends])
    # A climb can stall in a thin, curved valley, which no straight way follows.
    suspects = ends[is_beyond][:: max(1, is_beyond.sum() - 1)]
    is_sure = any(
        (end := nearest_maximum(height, stalled)) is not None and is_parted(end)
        for stalled in suspects
    )
    return Survey(np.vstack([point, ends[~is_beyond]]), is_sure * is_beyond.sum() / _CLIMBS)
