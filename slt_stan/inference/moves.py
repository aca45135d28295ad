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


@dataclass(frozen=True)
class Kernel:
    jumps: Mixture
    regions: Mixture  # each component has a metric
    metric: Array  # (component, dimension, dimension): a root of the inverse metric

    @classmethod
    def of(
        cls, jumps: Mixture, regions: Mixture, x: Array, score: Array, counts: Array
    ) -> "Kernel":
        """A region that spans several modes is narrowed to what its gradients say of each."""
        owner, metric = regions.each(x).argmax(axis=0), regions.root.copy()
        for k, root in enumerate(regions.root):
            if (weight := counts[owner == k]).sum() > 2 * x.shape[1]:
                force = score[owner == k] @ root
                size = np.linalg.norm(force, axis=1, keepdims=True) + 1e-100
                force *= np.minimum(1, 3 * np.median(size) / size)
                values, vectors = np.linalg.eigh((force.T * weight) @ force / weight.sum())
                metric[k] = root @ vectors * np.maximum(values, 1) ** -0.35
        return cls(jumps, regions, metric)


class Mover:
    """It keeps its step size from one temperature to the next."""

    def __init__(
        self,
        evaluate: Callable[[Array], Points],
        guide: Callable[[Array], Points],
        rng: np.random.Generator,
        reach: float = 1.5,
    ) -> None:
        """`guide` is as `Target.guide`. `reach` is the length of a Hamiltonian path, in the local
        standard deviation."""
        self._evaluate, self._guide = evaluate, guide
        self._rng, self._step, self._reach = rng, 0.6, reach
        self.jump_rate = 0.0  # the share that were taken, in the latest run

    def run(
        self, starts: Points, inv_temp: float, kernels: Sequence[Kernel], sweeps: int
    ) -> Points:
        """Every state after the start, chain by chain. The kernels share the chains in order."""
        parts = np.array_split(np.arange(len(starts.total)), len(kernels))
        state, states = starts, []
        for sweep in range(sweeps):
            state, accepted = self._jump(state, inv_temp, kernels, parts)
            # The more jumps are accepted, the less often gradients are worth their cost.
            if sweep % (1 if accepted < 0.2 else 2 if accepted < 0.4 else 8) == 0:
                state = self._hamiltonian(state, inv_temp, kernels, parts)
            states.append(state)
            self.jump_rate += (accepted - self.jump_rate) / (sweep + 1)
        return Points(
            *(np.stack(v, 1).reshape(-1, *v[0].shape[1:]) for v in zip(*states, strict=True))
        )

    def _jump(
        self, state: Points, inv_temp: float, kernels: Sequence[Kernel], parts: list[Array]
    ) -> tuple[Points, float]:
        pairs = [(kernel.jumps, rows) for kernel, rows in zip(kernels, parts, strict=True)]
        offer = self._evaluate(np.vstack([q.draw(len(r), self._rng) for q, r in pairs]))

        def surplus(points: Points) -> Array:
            proposal = np.concatenate([q.log_density(points.position[r]) for q, r in pairs])
            return np.asarray(points.density(inv_temp) - proposal)

        taken = leapfrog.accept(surplus(offer) - surplus(state), self._rng)
        return state.replaced(taken, offer.take(taken)), float(taken.mean())

    def _hamiltonian(
        self, state: Points, inv_temp: float, kernels: Sequence[Kernel], parts: list[Array]
    ) -> Points:
        """Each chain draws a region, and the chance of that draw enters its acceptance."""
        count, rng = len(state.total), self._rng

        def chances(position: Array) -> list[Array]:
            each = (k.regions.each(position[r]) for k, r in zip(kernels, parts, strict=True))
            return [values - log_sum(values) for values in each]

        def of_region(tables: list[Array]) -> Array:
            return np.concatenate(
                [t[k, np.arange(len(k))] for t, k in zip(tables, regions, strict=True)]
            )

        before = chances(state.position)
        regions = [(table + rng.gumbel(size=table.shape)).argmax(axis=0) for table in before]
        owner = np.concatenate(
            [k + sum(len(o.regions) for o in kernels[:h]) for h, k in enumerate(regions)]
        )
        roots = np.concatenate([kernel.metric for kernel in kernels])
        # Some short steps let a chain out of a neck that the usual ones cannot leave.
        step = self._step * np.exp(rng.uniform(-0.5, 0.3, (count, 1)))
        step *= np.where(rng.uniform(size=(count, 1)) < 0.15, 0.2, 1)
        end, errors = self._follow_paths(state, inv_temp, _RegionalMetric(roots, owner), step)
        rate = leapfrog.expect_acceptance(errors)
        self._step = float(np.clip(self._step * math.exp(1.5 * (rate - 0.7)), 1e-4, 1.5))
        taken = leapfrog.accept(of_region(chances(end.position)) - of_region(before) - errors, rng)
        return state.replaced(taken, end.take(taken))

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
            end = state.replaced(paths.is_alive, self._evaluate(paths.position[paths.is_alive]))
        return end, paths.measure_error(end.density(inv_temp), end.score(inv_temp))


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
