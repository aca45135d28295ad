"""Many chains of a model's own Gibbs sampler, which also jump to draws of the bridge's proposal.

A sweep costs about one density and needs no tuning, and it fills and empties spare components.
It seldom leaves a mode, so the chains start all over, and the jumps share them out by mass.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from slt_stan.core import Array, mcse
from slt_stan.core.weights import log_sum, resample
from slt_stan.inference import balance, bridge, learning, peaks, splitting, verdict
from slt_stan.inference.effort import CHAIN_DRAWS, Budget, Candidate, Draws, Effort, mode_statistics
from slt_stan.inference.labels import Exchangeable, Labelled
from slt_stan.inference.sticks import Simplex, Sticks
from slt_stan.inference.target import Target, thinned

_CHAINS = 64
_BATCH = 16 * _CHAINS  # draws
_BURN_IN = 32  # sweeps; as many again shape the first proposal
_MOST_SWEEPS = 4  # for each jump
_SHAPING_POINTS = 3000  # and 4 more for each dimension
_DEPTH = 4  # nats, for the root of each dimension
_MOST_BATCHES = 64  # at the default precision, beyond which populations do better
_LARGEST_DIMENSION = 2500  # the proposal has a whole covariance matrix
_FIT_DRAWS = 4000


@runtime_checkable
class HasGibbsSweep(Exchangeable, Protocol):
    def sweep(self, positions: Array, rng: np.random.Generator) -> Array:
        """A Markov step from each, which leaves the posterior as it is."""

    def log_lik(self, positions: Array) -> Array:
        """Without its gradient."""

    def simplexes(self) -> Sequence[Simplex]: ...

    def exact_free_energy(self) -> float | None: ...


def why_not(target: Target) -> str:
    """Return why this target cannot be sampled by Gibbs sweeps, or nothing if it can."""
    if not (isinstance(target, Labelled) and isinstance(target.model, HasGibbsSweep)):
        return "the model has no Gibbs sampler"
    return "there are too many parameters" if target.dimension > _LARGEST_DIMENSION else ""


def estimate(target: Target, effort: Effort, shape: tuple[int, int] | None = None) -> Candidate:
    """Return the free energy of a target that has a Gibbs sampler. Its draws have this `shape`."""
    assert isinstance(target, Labelled) and isinstance(target.model, HasGibbsSweep)
    model = target.model
    shape = shape or (effort.populations, -(-_FIT_DRAWS // effort.populations))
    if (exact := model.exact_free_energy()) is not None:
        rng, count = effort.rng, math.prod(shape)
        probes = model.sweep(model.draw(2, rng), rng)

        def independent() -> Draws:
            x = model.sweep(model.draw(count, rng), rng)
            return x.reshape(*shape, -1), mode_statistics(np.ones(shape, int))

        return Candidate(verdict.Judged(exact, 0.0), independent, "gibbs", "exact", 0.0, probes)
    chains = Chains(model, effort)
    fewest = _BATCH * effort.chain_draws // CHAIN_DRAWS
    run = bridge.constant(chains, effort.precision, effort.budget, _BATCH, fewest)
    judged = verdict.Judged(0.0, 0.0).less(verdict.of_bridge(run, 1.0, []))
    chains.budget = Budget(0)
    draws = functools.partial(chains.draws, *shape)
    return Candidate(judged, draws, "gibbs", "bridge", run.bridged.pareto_k, chains.ends[:2])


def is_sound(found: Candidate, effort: Effort) -> bool:
    return not found.judged.doubts and found.judged.mcse <= effort.precision


class _State(NamedTuple):
    position: Array
    height: Array
    ratio: Array  # the log density less the log proposal
    region: Array  # the proposal's likeliest component


class Chains:
    """A `bridge.Bridgeable`."""

    def __init__(self, model: HasGibbsSweep, effort: Effort) -> None:
        self._model, self._rng, self.budget = model, effort.rng, effort.budget
        # Those from the prior find where components are empty, which no climb does.
        x = np.vstack(
            [model.starts(_CHAINS * 3 // 4, effort.rng), model.draw(_CHAINS // 4, effort.rng)]
        )
        path = [x := model.sweep(x, effort.rng) for _ in range(2 * _BURN_IN)]
        heights = model.prior(x)[0] + model.log_lik(x)
        best = np.argsort(-heights)[: np.isfinite(heights).sum()]
        first = np.stack(path[_BURN_IN:], axis=1)[np.resize(best, _CHAINS)]
        self._target = Labelled(model, x.shape[1]).fitted(np.concatenate(first))
        self._recent, self.ends, self._heights = [first], first[:, -1], list[Array]()
        self._sweeps = 1
        most = _MOST_BATCHES * _BATCH * max(1, (Effort.precision / effort.precision) ** 2)
        self.room = min(most, bridge.MOST_VALUES / x.shape[1])
        self.refit()
        self.own(_BATCH)
        self.adjust()
        self._target = self._target.fitted(np.concatenate(self._recent[-1]))

    def refit(self) -> None:
        """Earlier batches keep the light modes in it, and the latest says what each weighs."""
        x = np.concatenate(np.hstack(self._recent))
        x = self._target.relabelled(thinned(x, _SHAPING_POINTS + 4 * x.shape[1]), self._rng)
        height, score = self._target.joint(x)
        # Where chains began far below any that is left, their steep gradients would spoil the fit.
        ends = self._target.joint(self._target.relabelled(self.ends))[0]
        is_kept = height > ends.min() - _DEPTH * math.sqrt(x.shape[1])
        self._sticks = Sticks(self._model.simplexes(), x[is_kept])
        y = self._sticks.forward(x[is_kept])[0]
        score = self._sticks.score(y, score[is_kept])
        is_finite = np.isfinite(score.sum(axis=1) + y.sum(axis=1))
        whole = splitting.fitted(y[is_finite], score[is_finite])
        latest = self._target.relabelled(thinned(np.concatenate(self._recent[-1]), 1000), self._rng)
        y = self._sticks.forward(latest)[0]
        self._proposal = learning.reweighted(whole, y, np.ones(len(y)))

    def own(self, count: int) -> Array:
        states, x, jumps = [], self.ends, 0.0
        for _ in range(max(-(-count // _CHAINS), 4)):
            for _ in range(self._sweeps):
                x = self._model.sweep(x, self._rng)
            x = self._target.relabelled(x, self._rng)
            both = self._judged(np.vstack([x, self._drawn(_CHAINS)]))
            gain = both.ratio[_CHAINS:] - both.ratio[:_CHAINS]
            is_taken = gain > -self._rng.exponential(size=_CHAINS)
            rows = np.arange(_CHAINS) + _CHAINS * is_taken
            states.append(_State(*(values[rows] for values in both)))
            x, jumps = states[-1].position, jumps + is_taken.mean()
            self.budget.spend(_CHAINS)
        # Chains that seldom jump must sweep away from the points that shaped their proposal.
        self._sweeps = min(math.ceil(0.15 * (len(states) / (jumps + 1e-9)) ** 2), _MOST_SWEEPS)
        self.ends, self.room = x, self.room - _CHAINS * len(states)
        self._latest = _State(*(np.stack(v, axis=1) for v in zip(*states, strict=True)))
        self._recent = [*self._recent[-2:], self._latest.position]
        self._heights.append(self._latest.height)
        return self._latest.ratio

    def proposed(self, count: int) -> Array:
        return self._offers(count)[0]

    def adjust(self) -> bool:
        """Move chains from regions that hold too many to those with too few. Whether any were."""
        x, _, ratio, region = map(np.concatenate, self._latest)
        if np.ptp(region) == 0:
            return False
        weights = balance.weights(ratio, region, *self._offers(len(ratio)))
        if not balance.needs_resampling(weights, _CHAINS):
            return False
        self.ends = x[self._rng.permutation(resample(weights, _CHAINS, self._rng))]
        self.own(_BATCH)
        return True

    def r_hat(self, count: int) -> float:
        """Of the density's height, between groups of chains."""
        return mcse.r_hat(np.hstack(self._heights)[:, -count // _CHAINS :].reshape(8, -1))

    def draws(self, chains: int, count: int) -> Draws:
        """The run's latest, and more. Each of these chains is several of ours, end to end."""
        states = [self._latest]
        if (lacking := chains * count - self._latest.ratio.size) > 0:
            self._sweeps = 1  # these are bridged to nothing
            self.own(lacking)
            states.append(self._latest)
        steps = -(-chains * count // _CHAINS)
        x, height, _, region = (
            np.concatenate(np.hstack(v)[:, -steps:])[: chains * count]
            for v in zip(*states, strict=True)
        )
        mode = peaks.mode_numbers(self._target.joint, x, height, region)
        return x.reshape(chains, count, -1), mode_statistics(mode.reshape(chains, count))

    def _drawn(self, count: int) -> Array:
        return self._sticks.backward(self._proposal.draw(count, self._rng))

    def _offers(self, count: int) -> tuple[Array, Array]:
        sizes = (min(count - first, _BATCH) for first in range(0, count, _BATCH))
        parts = [self._judged(self._drawn(size))[2:] for size in sizes]
        ratio, region = map(np.concatenate, zip(*parts, strict=True))
        return ratio, region

    def _judged(self, x: Array) -> _State:
        is_inside = np.isfinite(x.sum(axis=1))
        height, inside = np.full(len(x), -np.inf), x[is_inside]
        height[is_inside] = self._target.prior(inside)[0] + self._model.log_lik(inside)
        y, log_slope = self._sticks.forward(x)
        each = self._proposal.each(y)
        ratio = height - log_slope - log_sum(each)
        return _State(x, height, np.where(np.isfinite(ratio), ratio, -np.inf), each.argmax(axis=0))
