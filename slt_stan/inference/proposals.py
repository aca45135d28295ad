"""Fit a proposal to a density, and weigh its draws."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from slt_stan.core import Array
from slt_stan.core.weights import ImportanceWeights
from slt_stan.inference import learning
from slt_stan.inference.mixture import Mixture
from slt_stan.inference.target import LogDensity, thinned

_TRIAL_DRAWS = 3000
_BLOCK_DRAWS = 2000
_GOOD_FIT = 0.8  # the share of a proposal's draws that stay effective
_TAILS, _TAIL_WEIGHT = 8, 0.01  # the most parts that are added for tails, and each one's weight


class Proposal(Protocol):
    def draw(self, count: int, rng: np.random.Generator) -> Array: ...

    def log_density(self, positions: Array) -> Array: ...


def fitted(
    density: LogDensity,
    x: Array,
    rng: np.random.Generator,
    fixed: Sequence[Mixture] = (),
    *,
    refines: bool,
) -> Mixture:
    """From draws `x` of the density, each worth half an independent one. If it `refines`, also
    from its own weighted draws. `fixed` parts keep their shapes."""

    def with_fixed(learnt: Mixture, points: Array, counts: Array) -> Mixture:
        whole = Mixture.blend([(1, part) for part in (learnt, *fixed)])
        return learning.reweighted(whole, points, counts)

    learnt = learning.learn(x, counts := np.full(len(x), 0.5))
    proposal = with_fixed(learnt, x, counts)
    if not refines:
        return proposal
    drawn = proposal.draw(min(2 * len(x), _TRIAL_DRAWS), rng)
    ratios = density(drawn)[0] - proposal.log_density(drawn)
    if not np.isfinite(ratios).any():
        return proposal
    weights = ImportanceWeights(ratios)
    if weights.effective_size > _GOOD_FIT * len(ratios):
        return proposal
    points, counts = np.vstack([x, drawn]), np.r_[counts, weights.truncate()]
    return with_fixed(learning.learn(points, counts, learnt, rounds=2), points, counts)


def with_tails(density: LogDensity, proposal: Mixture, x: Array) -> Mixture:
    """With a part on each axis along which the density, whose draws `x` are, outlasts it.

    A parameter that the data allow at its bound has such a tail: too thin for the draws to show,
    yet heavy enough to shift the constant by more than its error.
    """
    dimension = x.shape[1]
    parts, axes = np.ix_(np.argsort(-proposal.weight)[:_TAILS], np.arange(dimension))
    steps = (np.linalg.norm(proposal.root, axis=2)[parts, axes, None] * np.eye(dimension)).reshape(
        -1, dimension
    )
    parts, steps = np.tile(np.repeat(parts, dimension), 2), np.vstack([steps, -steps])
    probes = np.vstack([proposal.mean[parts] + 6 * steps, thinned(x, 50)])
    height = density(probes)[0]
    ratios, typical = np.split(height - proposal.log_density(probes), [len(parts)])
    missed = np.flatnonzero(ratios > np.median(typical))
    if not len(missed := missed[np.argsort(-height[missed])[:_TAILS]]):
        return proposal
    wide = np.concatenate([proposal.root[parts[missed]], 3 * steps[missed, :, None]], axis=2)
    root = np.linalg.qr(wide.mT).R.mT
    tails = Mixture(np.full(len(missed), 1 / len(missed)), probes[missed], root)
    return Mixture.blend([(1, proposal), (_TAIL_WEIGHT * len(missed), tails)])


def log_ratios(
    density: LogDensity, proposal: Proposal, count: int, rng: np.random.Generator
) -> Array:
    """Of the density to the proposal, at fresh draws, of which only these numbers are kept."""
    blocks = -(-count // _BLOCK_DRAWS)
    drawn = (proposal.draw(-(-count // blocks), rng) for _ in range(blocks))
    return np.concatenate([density(x)[0] - proposal.log_density(x) for x in drawn])
