"""Draws by sweeps: from chains that start in several ways, and agree where they end."""

import math

import numpy as np

from slt_stan.core import Array, mcse
from slt_stan.inference import peaks, verdict
from slt_stan.inference.blocks.sampler import Misjudged, Structure, Sweeps
from slt_stan.inference.effort import Budget
from slt_stan.inference.target import Target

_INIT_RADIUS = 2  # Stan's default
# A factor on the blocks' random starts, and one on the first β. Small blocks find a mode in which
# noise explains the data, and a weakened prior finds the one at the data's own values.
_WAYS_TO_START = ((1.0, 1.0), (0.01, 1.0), (1.0, 1000.0), (30.0, 1.0))
_DESCENT, _SETTLING, _TUNING = 6, 10, 10  # sweeps
_MEMORY = 30  # sweeps that sound chains may need to forget a state, and so to agree
_BATCH = 20  # sweeps between reports of progress


def warm_up(
    target: Target, structure: Structure, inv_temp: float, chains: int, rng: np.random.Generator
) -> Sweeps:
    """Return so many tuned chains. Any that ended where there is no mass give way to the others."""
    sizes, powers = np.resize(_WAYS_TO_START, (max(chains, len(_WAYS_TO_START)), 2)).T
    starts = rng.uniform(-_INIT_RADIUS, _INIT_RADIUS, (len(sizes), structure.dimension))
    for block in structure.blocks:
        starts[:, block] *= sizes[:, None, None]
    sweeps = Sweeps(target, structure, starts, rng)
    sweeps.descend(powers * inv_temp, _DESCENT)
    sweeps.descend(np.full(len(sizes), inv_temp), 2)
    sweeps.run(inv_temp, _SETTLING, adapts=True)
    log_density = sweeps.state.density(inv_temp)
    best = log_density.argmax()
    # The blocks' volumes overstate how much wider one mode can be than another.
    margin = np.abs(sweeps.log_volume - sweeps.log_volume[best]) + 4 * math.sqrt(
        structure.dimension
    )
    kept = np.flatnonzero(log_density > log_density[best] - margin - peaks.NEGLIGIBLE)
    starts = sweeps.state.position[np.resize(kept, max(chains, len(kept)))]
    target.verify(starts)
    sweeps = Sweeps(target, structure, starts, rng)
    tune(sweeps, inv_temp)
    return sweeps


def tune(sweeps: Sweeps, inv_temp: float, count: int = _TUNING) -> None:
    """Adapt the step sizes of chains that are near where they belong, in two rounds of sweeps."""
    for _ in range(2):  # the second round's metric is measured where the first has led
        sweeps.run(inv_temp, count, adapts=True)


def draw(sweeps: Sweeps, inv_temp: float, count: int, budget: Budget) -> Array:
    """Return `count` draws of each chain, as (chain, draw, dimension)."""
    left, parts = math.ceil(count / sweeps.draws_per_sweep), []
    while left:
        parts.append(sweeps.run(inv_temp, min(left, _BATCH)))
        budget.spend(parts[-1][..., 0].size)
        left -= min(left, _BATCH)
    return np.hstack(parts)[:, :count]


def measure_thinness(sweeps: Sweeps, structure: Structure) -> float:
    """Return roughly a ridge's length over its width, which is the steps that NUTS would take."""
    moved = np.concatenate([side.ravel() for side in structure.symmetries.sides])
    across, along = sweeps.state.total_score[:, moved], sweeps.state.prior_score[:, moved]
    return float(np.linalg.norm(across) / np.linalg.norm(along))


def require_mixed(target: Target, structure: Structure, x: Array, stride: int) -> None:
    """Raise unless the chains agree on all that the symmetries and relabelling leave to tell."""
    some = x[:, ::stride]
    points = target.points(np.concatenate(some))
    watched = [points.total, points.prior, *points.position[:, structure.rest].T]
    limit = max(verdict.PILOT_R_HAT, 1 + _MEMORY / some.shape[1])
    if max(mcse.r_hat(each.reshape(some.shape[:2])) for each in watched) > limit:
        raise Misjudged("its chains disagree")
