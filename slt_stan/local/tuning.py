"""One metric and one step size for all the chains at a point.

Stan tunes each chain to where it happens to be. Near a singularity the density has arms that grow
thinner outwards, and a chain so tuned never enters them, often without a divergence to show it.
Here the step suits the stiffest place that any chain has reached.
"""

import numpy as np

from slt_stan.core import Array
from slt_stan.inference.metric import Metric
from slt_stan.inference.target import LogDensity

_PROBES, _POWER_STEPS = 16, 8
_DENSE_GAIN = 3  # fewer steps by this factor pay for a dense metric's arithmetic
_MOST_DENSE = 500  # dimensions
_DRAWS_PER_DIMENSION = 3  # from which a dense metric is estimated


def choose_metric(position: Array, score: Array) -> Metric:
    """Return a diagonal metric for these draws, or a dense one if that saves enough steps."""
    count, size = position.shape
    if not np.ptp(position, axis=0).all():  # chains that have not moved say nothing of the scales
        return Metric(np.ones(size))
    diagonal = Metric.fit(position, score, is_dense=False)
    if not 1 < size <= min(_MOST_DENSE, count // _DRAWS_PER_DIMENSION):
        return diagonal
    dense = Metric.fit(position, score)
    steps = [_count_steps(metric, position, score) for metric in (dense, diagonal)]
    return dense if _DENSE_GAIN * steps[0] < steps[1] else diagonal


def advise_step(density: LogDensity, position: Array, score: Array, metric: Metric) -> float:
    """Return half the longest step that is stable at every draw, or less if acceptance needs it."""
    force = metric.to_force(score)
    stiffest = np.argsort(-np.vecdot(force, force))[:_PROBES]
    standardised = (position - position.mean(axis=0)) / position.std(axis=0)
    outermost = np.argsort(-(standardised**2).max(axis=1))[:_PROBES]
    rows = np.r_[stiffest, outermost]
    # The sum of squared curvatures, from independent pairs of gradients, sets the energy's error.
    pairs = np.vecdot(force, np.roll(force, len(force) // 2, axis=0))
    curvature = np.sqrt(np.mean(pairs**2))
    # The power method, by finite differences, finds the largest curvature at each of those rows.
    direction, nudge = force[rows], 1e-4 / np.sqrt(curvature)
    for _ in range(_POWER_STEPS):
        direction = direction / np.linalg.norm(direction, axis=1, keepdims=True)
        log_density, moved = density(position[rows] + nudge * metric.to_velocity(direction))
        change = metric.to_force(moved - score[rows]) / nudge
        direction = np.where(np.isfinite(log_density)[:, None], change, np.nan)
    return float(np.fmax.reduce([curvature, *np.linalg.norm(direction, axis=1)]) ** -0.5)


def _count_steps(metric: Metric, position: Array, score: Array) -> float:
    """Return how many steps of the stiffest direction's width cross the widest direction."""
    spread, stiffness = np.cov(metric.whiten(position).T), np.cov(metric.to_force(score).T)
    return float(np.sqrt(np.linalg.eigvalsh(spread)[-1] * np.linalg.eigvalsh(stiffness)[-1]))
