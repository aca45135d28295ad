"""Independence Metropolis chains of the few outer coordinates, and the learning of a proposal."""

import itertools
from collections.abc import Callable

import numpy as np

from slt_stan.core import Array
from slt_stan.core.weights import ImportanceWeights
from slt_stan.inference import learning
from slt_stan.inference.effects.marginal import NO_MODE, Estimate, Unsuited
from slt_stan.inference.mixture import Mixture

WARMUP = 20  # steps of each chain
_MOST_ROUNDS, _ROUND_DRAWS = 8, 60  # of learning; the draws are for each coordinate
_FLATTENING = 0.35  # the power of the marginal density that the rounds aim at
_SHARES = (0.6, 0.3, 0.1)  # of the final draws: from the learnt, flattened and first proposals


def cover(
    log_marginal: Callable[[Array], Array], first: Mixture, rng: np.random.Generator
) -> tuple[Mixture, Mixture]:
    """Return a proposal that covers this density, and the part of it that is like the density.

    Each round draws from a flattened form of it, whose outskirts lead to tails and modes that are
    yet unknown. The rounds end once all their draws are worth as many as one round has.
    """
    count = _ROUND_DRAWS * (1 + first.mean.shape[1])
    proposals, drawn, values = [first], [], []
    for _ in range(_MOST_ROUNDS):
        drawn.append(proposals[-1].draw(count, rng))
        values.append(log_marginal(drawn[-1]))
        every, value = np.vstack(drawn), np.concatenate(values)
        log_pooled = Mixture.blend([(1, each) for each in proposals]).log_density(every)
        flattened = learn_proposal(every, _FLATTENING * value - log_pooled, None)
        if ImportanceWeights(value - log_pooled).effective_size > count:
            break
        proposals.append(flattened)
    learnt = learn_proposal(every, value - log_pooled, None)
    return Mixture.blend(list(zip(_SHARES, [learnt, flattened, first], strict=True))), learnt


def learn_proposal(drawn: Array, log_ratios: Array, start: Mixture | None) -> Mixture:
    """Return a mixture that is fitted to these draws, under truncated importance weights."""
    if not np.isfinite(log_ratios).any():
        raise Unsuited(NO_MODE)
    return learning.learn(drawn, ImportanceWeights(log_ratios).truncate(), start)


def sample(
    draw: Callable[[Array, np.random.Generator], tuple[Array, Estimate]],
    proposal: Mixture,
    shape: tuple[int, int],
    rng: np.random.Generator,
) -> Array:
    """Return chains of whole positions, in this (chain, draw) `shape`.

    `draw` completes outer positions with their effects, and estimates their marginal density.
    """
    outer = proposal.draw(shape[0] * (WARMUP + shape[1]), rng)
    positions, marginal = draw(outer, rng)
    log_ratios = marginal.log_density - proposal.log_density(outer)
    return np.asarray(positions[run_chains(log_ratios, shape[0], rng)])


def run_chains(log_ratios: Array, chains: int, rng: np.random.Generator) -> Array:
    """Return (chain, draw): the proposal at which each chain stands, after its warm-up."""
    states = np.arange(len(log_ratios)).reshape(-1, chains)
    for previous, current in itertools.pairwise(states):
        fall = log_ratios[previous] - log_ratios[current]
        is_refused = ~(fall < rng.exponential(size=chains))
        current[is_refused] = previous[is_refused]
    return states[WARMUP:].T
