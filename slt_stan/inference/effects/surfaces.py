"""A smooth log density of the few outer coordinates, and the way to its mode."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from scipy.optimize import minimize

from slt_stan.core import Array
from slt_stan.inference.effects.marginal import NO_MODE, Unsuited
from slt_stan.inference.metric import inverse_root

NO_CLEAR_MODE = "its scales have no clear mode"
_TRIED_SPREADS, _LEAST_BEND = np.geomspace(1e-6, 1e9, 16), 0.01  # the second is in nats

_MAX_EVALUATIONS = 60  # of L-BFGS, which need only come near the mode
# It stops once so many evaluations gain under so many nats, since Newton's steps do the rest.
_STALL_EVALUATIONS, _STALL_GAIN = 5, 0.2
_FAILURE_LOSS = 1e3  # nats, which send the line search back from where the density fails

_MAX_NEWTON_STEPS = 8
FIRST_SPREAD = 0.1  # a first guess at each standard deviation
_MAX_WIDENING = 30  # of an axis in one step, since a flat direction would have no end
_NOISE = 0.5  # nats that a step may lose, since the density is only approximate
# In standard deviations: the last step, and the distance left, at which the mode is near enough.
_NEAR_STEP, _NEAR_MODE = 2, 0.7
# An axis that is rescaled beyond these factors had its curvature measured over the wrong width.
_MIN_RESCALING, _MAX_RESCALING = 0.3, 10


class Surface(Protocol):
    """A smooth log density of the outer coordinates, which are (position, coordinate)."""

    def log_density(self, outer: Array) -> Array: ...

    def log_density_and_gradient(self, outer: Array) -> tuple[Array, Array]: ...


class Slice(NamedTuple):
    """A surface on the plane through `origin` that the columns of `axes` span."""

    whole: Surface
    origin: Array
    axes: Array

    def log_density(self, outer: Array) -> Array:
        return self.whole.log_density(self.origin + outer @ self.axes.T)

    def log_density_and_gradient(self, outer: Array) -> tuple[Array, Array]:
        values, gradients = self.whole.log_density_and_gradient(self.origin + outer @ self.axes.T)
        return values, gradients @ self.axes


def measure_spread(surface: Surface, start: Array) -> Array:
    """Return each coordinate's standard deviation given the others, whatever its units."""
    spread, axes = np.ones(len(start)), np.arange(len(start))
    (centre,) = surface.log_density(start[None])
    for step in _TRIED_SPREADS:
        moves = step * np.eye(len(start))[axes]
        sides = surface.log_density(start + np.vstack([moves, -moves])).reshape(2, -1)
        bends = np.abs(sides.sum(axis=0) - 2 * centre)
        spread[axes] = step / np.sqrt(np.clip(np.nan_to_num(bends, nan=np.inf), _LEAST_BEND, 100))
        axes = axes[bends < _LEAST_BEND]
        if not len(axes):
            break
    return spread


class _Near(Exception):
    """The optimiser has come near enough."""


def optimise(
    surface: Surface, start: Array, is_done: Callable[[Array, float], bool] = lambda *_: False
) -> tuple[Array, float]:
    """Return a position near a mode, and its log density.

    It stops early if `is_done` accepts the best position so far and its log density.
    """
    records = [-np.inf]  # the highest log density so far, after each evaluation
    best = start

    def loss(outer: Array) -> tuple[float, Array]:
        nonlocal best
        (value,), (gradient,) = surface.log_density_and_gradient(outer[None])
        if not np.isfinite(value + gradient.sum()):
            return _FAILURE_LOSS + abs(records[-1]) - records[-1], np.zeros(len(outer))
        if value > records[-1]:
            best = outer.copy()
        records.append(max(records[-1], value))
        has_stalled = (
            len(records) > _STALL_EVALUATIONS
            and records[-1] - min(records[-_STALL_EVALUATIONS], value) < _STALL_GAIN
        )
        if has_stalled or (value == records[-1] and is_done(best, value)):
            raise _Near
        return -value, -gradient

    with contextlib.suppress(_Near):
        limits = {"maxfun": _MAX_EVALUATIONS, "maxls": 8, "gtol": 1e-3, "ftol": 1e-12}
        minimize(loss, start, jac=True, method="L-BFGS-B", options=limits)
    return best, float(records[-1])


def refine_mode(surface: Surface, mode: Array) -> tuple[Array, Array, float]:
    """Return the mode, a root of the covariance there, and its log density.

    It takes Newton's steps, with differences over about a standard deviation to smooth any noise.
    """
    root = FIRST_SPREAD * np.eye(len(mode))
    (value,), (gradient,) = surface.log_density_and_gradient(mode[None])
    if not np.isfinite(value):
        raise Unsuited(NO_MODE)
    for _ in range(_MAX_NEWTON_STEPS):
        values, gradients = surface.log_density_and_gradient(mode + np.vstack([root.T, -root.T]))
        if not np.isfinite(values).all():
            root = root / 4
            continue
        ahead, behind = np.split(gradients, 2)
        rescaling, vectors = np.linalg.eigh(inverse_root((behind - ahead) @ root / 2))
        root = root @ (vectors * np.minimum(rescaling, _MAX_WIDENING)) @ vectors.T
        step = root.T @ gradient
        for share in (1, 0.3, 0.05):
            trial = mode + share * root @ step
            (trial_value,), (trial_gradient,) = surface.log_density_and_gradient(trial[None])
            if trial_value > value - _NOISE:
                mode, value, gradient = trial, trial_value, trial_gradient
                break
        distance = np.linalg.norm(root.T @ gradient)
        is_near = np.linalg.norm(step) < _NEAR_STEP and distance < _NEAR_MODE
        if is_near and rescaling.min() > _MIN_RESCALING and rescaling.max() < _MAX_RESCALING:
            return mode, root, float(value)
    raise Unsuited(NO_CLEAR_MODE)
