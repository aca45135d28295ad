"""Markov moves for many chains at once: jumps to fresh draws of a mixture, and Hamiltonian steps.

Each half of the chains has a kernel of its own, learnt from the other half. One learnt from the
very points that it moves would favour where they happen to be.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from slt_stan.core import Array
from slt_stan.core.weights import log_sum
from slt_stan.inference import leapfrog
from slt_stan.inference.mixture import Mixture
from slt_stan.inference.target import Points

_MOST_LEAPFROGS = 12
# Shares of jumps that are taken. The more that are, the less often gradients are worth their cost.
_RARE_JUMPS, _FREQUENT_JUMPS = 0.2, 0.4
_SHORT_STEP_SHARE = 0.15  # of paths, which let a chain out of a neck that the others cannot leave
_ACCEPTANCE = 0.7  # of paths, that the step size is adapted to


@dataclass(frozen=True)
class Kernel:
    """What some chains move by: a mixture to jump to, and regions for their Hamiltonian steps."""

    jumps: Mixture
    regions: Mixture  # each component has a metric
    metric: Array  # (component, dimension, dimension): a root of the inverse metric

    @classmethod
    def of(
        cls, jumps: Mixture, regions: Mixture, x: Array, score: Array, counts: Array
    ) -> "Kernel":
        """Return a kernel whose metrics suit these points, their scores and their weights.

        A region that spans several modes is narrowed to what its gradients say of each.
        """
        owner = regions.log_terms(x).argmax(axis=0)
        metric = regions.root.copy()
        for k, root in enumerate(regions.root):
            weight = counts[owner == k]
            if weight.sum() > 2 * x.shape[1]:
                force = score[owner == k] @ root
                size = np.linalg.norm(force, axis=1, keepdims=True) + 1e-100
                force *= np.minimum(1, 3 * np.median(size) / size)
                values, vectors = np.linalg.eigh((force.T * weight) @ force / weight.sum())
                metric[k] = root @ vectors * np.maximum(values, 1) ** -0.35
        return cls(jumps, regions, metric)


class Mover:
    """Runs chains with given kernels, and keeps its step size from one temperature to the next."""

    def __init__(
        self,
        evaluate: Callable[[Array], Points],
        guide: Callable[[Array], Points],
        rng: np.random.Generator,
        reach: float = 1.5,
    ) -> None:
        """Accept moves by `evaluate`, and steer paths by `guide`, which is as `Target.guide`.

        `reach` is the length of a Hamiltonian path, in local standard deviations.
        """
        self._evaluate = evaluate
        self._guide = guide
        self._rng = rng
        self._step = 0.6
        self._reach = reach
        self.jump_rate = 0.0  # the share that were taken, in the latest run

    def run(
        self, starts: Points, inv_temp: float, kernels: Sequence[Kernel], sweeps: int
    ) -> Points:
        """Return every state after the start, chain by chain. The kernels share them in order."""
        parts = np.array_split(np.arange(len(starts.total)), len(kernels))
        state = starts
        states = []
        for sweep in range(sweeps):
            state, jump_rate = self._jump(state, inv_temp, kernels, parts)
            if sweep % _space_paths(jump_rate) == 0:
                state = self._step_hamiltonian(state, inv_temp, kernels, parts)
            states.append(state)
            self.jump_rate += (jump_rate - self.jump_rate) / (sweep + 1)
        fields = zip(*states, strict=True)
        return Points(*(np.stack(field, 1).reshape(-1, *field[0].shape[1:]) for field in fields))

    def _jump(
        self, state: Points, inv_temp: float, kernels: Sequence[Kernel], parts: list[Array]
    ) -> tuple[Points, float]:
        """Return the state after each chain has tried a jump, and the share that took theirs."""
        pairs = [(kernel.jumps, rows) for kernel, rows in zip(kernels, parts, strict=True)]
        drawn = [jumps.draw(len(rows), self._rng) for jumps, rows in pairs]
        proposed = self._evaluate(np.vstack(drawn))

        def log_ratio(points: Points) -> Array:
            log_proposal = [jumps.log_density(points.position[rows]) for jumps, rows in pairs]
            return np.asarray(points.density(inv_temp) - np.concatenate(log_proposal))

        is_taken = leapfrog.accept(log_ratio(proposed) - log_ratio(state), self._rng)
        return state.replace_rows(is_taken, proposed.take(is_taken)), float(is_taken.mean())

    def _step_hamiltonian(
        self, state: Points, inv_temp: float, kernels: Sequence[Kernel], parts: list[Array]
    ) -> Points:
        """Return the state after each chain has tried a Hamiltonian path.

        Each chain draws a region for its metric, and the chance of that draw enters its acceptance.
        """
        count, rng = len(state.total), self._rng
        before = _weigh_regions(state.position, kernels, parts)
        regions = [(table + rng.gumbel(size=table.shape)).argmax(axis=0) for table in before]
        metric = _join_metrics(kernels, regions)

        step = self._step * np.exp(rng.uniform(-0.5, 0.3, (count, 1)))
        step *= np.where(rng.uniform(size=(count, 1)) < _SHORT_STEP_SHARE, 0.2, 1)
        end, errors = self._follow_paths(state, inv_temp, metric, step)
        rate = leapfrog.expect_acceptance(errors)
        self._step = float(np.clip(self._step * math.exp(1.5 * (rate - _ACCEPTANCE)), 1e-4, 1.5))

        after = _weigh_regions(end.position, kernels, parts)
        log_odds = _pick_regions(after, regions) - _pick_regions(before, regions)
        is_taken = leapfrog.accept(log_odds - errors, rng)
        return state.replace_rows(is_taken, end.take(is_taken))

    def _follow_paths(
        self, state: Points, inv_temp: float, metric: leapfrog.Whitening, step: Array
    ) -> tuple[Points, Array]:
        """Return the ends of a path from each state, and their energy errors."""

        def guide(positions: Array) -> tuple[Array, Array]:
            points = self._guide(positions)
            return points.density(inv_temp), points.score(inv_temp)

        start = leapfrog.State(state.position, state.density(inv_temp), state.score(inv_temp))
        paths = leapfrog.Paths(start, metric, step, self._rng)
        paths.follow(guide, min(math.ceil(self._reach / self._step), _MOST_LEAPFROGS))
        end = state
        if paths.is_alive.any():
            end = state.replace_rows(paths.is_alive, self._evaluate(paths.position[paths.is_alive]))
        return end, paths.measure_error(end.density(inv_temp), end.score(inv_temp))


def _space_paths(jump_rate: float) -> int:
    """Return the number of sweeps from one Hamiltonian path to the next."""
    if jump_rate < _RARE_JUMPS:
        return 1
    return 2 if jump_rate < _FREQUENT_JUMPS else 8


def _weigh_regions(position: Array, kernels: Sequence[Kernel], parts: list[Array]) -> list[Array]:
    """Return each kernel's log chances of its regions at its own chains, as (region, chain)."""
    tables = []
    for kernel, rows in zip(kernels, parts, strict=True):
        log_terms = kernel.regions.log_terms(position[rows])
        tables.append(log_terms - log_sum(log_terms))
    return tables


def _pick_regions(tables: list[Array], regions: list[Array]) -> Array:
    """Return each chain's entry in the tables, for the region that it has drawn."""
    pairs = zip(tables, regions, strict=True)
    return np.concatenate([table[drawn, np.arange(len(drawn))] for table, drawn in pairs])


def _join_metrics(kernels: Sequence[Kernel], regions: list[Array]) -> "_RegionalMetric":
    """Return the metric of all chains, from the regions that each kernel's chains have drawn."""
    roots = np.concatenate([kernel.metric for kernel in kernels])
    offsets = np.cumsum([0] + [len(kernel.regions) for kernel in kernels[:-1]])
    owner = np.concatenate([drawn + offset for drawn, offset in zip(regions, offsets, strict=True)])
    return _RegionalMetric(roots, owner)


class _RegionalMetric:
    """A metric for each chain: that of the region which it has drawn."""

    def __init__(self, roots: Array, regions: Array) -> None:
        self._groups = [(roots[k], np.flatnonzero(regions == k)) for k in np.unique(regions)]

    def to_force(self, scores: Array) -> Array:
        forces = np.empty_like(scores)
        for root, rows in self._groups:
            forces[rows] = scores[rows] @ root
        return forces

    def to_velocity(self, momenta: Array) -> Array:
        velocities = np.empty_like(momenta)
        for root, rows in self._groups:
            velocities[rows] = momenta[rows] @ root.T
        return velocities
