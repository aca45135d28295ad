"""Whether draws are a density's: a Markov chain that keeps the density must leave them as they are.

Each draw takes a few steps of Hamiltonian Monte Carlo, and a jump. The moves are reversible, so for
a true draw the change in any statistic is symmetric about zero. Unlike an identity for the score,
that also holds at a wall and in a funnel's neck. It says nothing of modes that no draw visits.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from slt_stan.core import Array, mcse
from slt_stan.inference.target import LogDensity

_FALSE_ALARMS = 1e-6  # the chance, in theory, that true draws are refused
_LEAPFROGS = 3
# Few draws take more rounds of moves, which averages out the moves' own noise.
_MOST_ROUNDS, _MOVED_DRAWS = 6, 6000
_TUNING_DRAWS, _TUNING_ROUNDS, _ACCEPTANCE = 48, 12, 0.7
_DRAWS_PER_DIMENSION = 5  # from which a whole covariance matrix is estimated

_CENTRE = "are off centre, or weigh their modes wrongly"
_WIDTH = "are too wide or too narrow, as at another temperature"
_SHAPE = "have the wrong shape or correlations"
_LEVEL = "lie where the density is too high or too low"

_Draws = tuple[Array, Array]  # positions and log densities; both start with (chain, draw)


@dataclass(frozen=True)
class _Metric:
    """A position is centre + sd × (root @ z). Without a `root`, it is the identity."""

    centre: Array
    sd: Array
    root: Array | None

    @classmethod
    def of_draws(cls, x: Array) -> "_Metric":
        centre = x.mean(axis=0)
        sd = np.maximum(x.std(axis=0), 1e-12 * (1 + np.abs(centre)))
        if len(x) < _DRAWS_PER_DIMENSION * x.shape[1]:
            return cls(centre, sd, None)
        return cls(centre, sd, _matrix_power((x - centre) / sd, 1 / 2))

    def matched_to(self, scores: Array) -> "_Metric":
        """For a normal density this gives its own covariance, whatever that of the draws is."""
        scores = self.gradient(scores - scores.mean(axis=0))
        if self.root is None:
            return _Metric(self.centre, self.sd / np.sqrt(scores.std(axis=0) + 1e-8), None)
        return _Metric(self.centre, self.sd, self.root @ _matrix_power(scores, -1 / 4))

    def gradient(self, scores: Array) -> Array:
        return np.asarray(scores * self.sd if self.root is None else scores * self.sd @ self.root)

    def velocity(self, momenta: Array) -> Array:
        return np.asarray(self.sd * (momenta if self.root is None else momenta @ self.root.T))

    def whitened(self, x: Array) -> Array:
        z: Array = (x - self.centre) / self.sd
        return z if self.root is None else np.linalg.solve(self.root, z.T).T


def _matrix_power(centred: Array, power: float) -> Array:
    """Of the rows' covariance."""
    _, singular, axes = np.linalg.svd(centred / np.sqrt(len(centred)), full_matrices=False)
    return np.asarray(axes.T * np.maximum(singular, 1e-8) ** (2 * power) @ axes)


def fault(
    density: LogDensity,
    positions: Array,
    rng: np.random.Generator,
    *,
    is_relabelled: bool = False,
    false_alarms: float = _FALSE_ALARMS,
) -> str:
    """How (chain, draw, dimension) differ from the density, as in "the draws …"; or nothing.

    is_relabelled: whether their components may have been sorted, which only the density ignores.
    """
    rounds = int(np.clip(_MOVED_DRAWS // positions[..., 0].size, 1, _MOST_ROUNDS))
    with np.errstate(all="ignore"):
        halves = [
            [_statistics(fitted, *draws) for draws in path]
            for fitted, path in _moved_halves(density, positions, rng, rounds, jumps=True)
        ]
        drifts = {}
        for name in (_LEVEL,) if is_relabelled else halves[0][0]:
            path = np.concatenate([[found[name] for found in half] for half in halves], axis=2)
            # Each half is compared with a normal fitted to the other, so both tell much the same.
            drifts[name] = _drift(path[0], path[1:], 0.5 if name == _SHAPE else 1.0, false_alarms)
    # A wrong centre or width also shows in the other two, and is the plainer thing to say.
    found = [name for name in drifts if drifts[name] > 1]
    return min(found, key=lambda name: (name in (_SHAPE, _LEVEL), -drifts[name]), default="")


def refreshed(density: LogDensity, positions: Array, rng: np.random.Generator) -> Array:
    """The draws after a few steps each, which undoes a small disturbance such as rounding."""
    with np.errstate(all="ignore"):
        halves = _moved_halves(density, positions, rng, 1, jumps=False)
        return np.concatenate([path[-1][0] for _, path in halves], axis=1)


def _moved_halves(
    density: LogDensity, positions: Array, rng: np.random.Generator, rounds: int, *, jumps: bool
) -> Iterator[tuple[_Metric, list[_Draws]]]:
    """Each half of the chains, at first and after each round, with a normal fitted to the other.

    A half is moved and judged by what the other shows, so that no draw chooses its own test.
    """
    halves = np.array_split(positions, 2, axis=1)
    states: list[tuple[Array, ...]] = [(x := np.concatenate(half), *density(x)) for half in halves]
    for half, state, other in zip(halves, states, states[::-1], strict=True):
        fitted = _Metric.of_draws(other[0])
        metric = fitted.matched_to(other[2])
        some = rng.integers(len(other[0]), size=_TUNING_DRAWS)
        step, path = _step_size(density, metric, tuple(v[some] for v in other), rng), [state]
        for _ in range(rounds):
            # This order reads the same backwards, so any number of rounds is reversible too.
            end, _ = _transition(density, metric, step, path[-1], rng)
            end = _jump(density, other[0], end, rng) if jumps else end
            path.append(_transition(density, metric, step, end, rng)[0])
        yield fitted, [(s[0].reshape(half.shape), s[1].reshape(half.shape[:2])) for s in path]


def _step_size(
    density: LogDensity, metric: _Metric, state: tuple[Array, ...], rng: np.random.Generator
) -> float:
    step = 0.9 * min(1.0, 2 / float(state[0].shape[1]) ** 0.25)
    for _ in range(_TUNING_ROUNDS):
        if _transition(density, metric, step, state, rng)[1] > _ACCEPTANCE:
            break
        step /= 2
    return float(step)


def _transition(
    density: LogDensity,
    metric: _Metric,
    step: float,
    state: tuple[Array, ...],
    rng: np.random.Generator,
) -> tuple[tuple[Array, ...], float]:
    """Of (positions, log densities, scores). Also returns the share that was accepted."""
    x, value, score = state
    steps = step * rng.uniform(0.3, 1, (len(x), 1))
    momenta = np.asarray(rng.normal(size=x.shape))
    energy = 0.5 * (momenta**2).sum(axis=1) - value
    for _ in range(_LEAPFROGS):
        momenta = momenta + steps / 2 * metric.gradient(score)
        x = np.clip(np.nan_to_num(x + steps * metric.velocity(momenta)), -1e100, 1e100)
        value, score = density(x)
        momenta = momenta + steps / 2 * metric.gradient(score)
    return _metropolis(
        state, (x, value, score), energy - 0.5 * (momenta**2).sum(axis=1) + value, rng
    )


def _jump(
    density: LogDensity, others: Array, state: tuple[Array, ...], rng: np.random.Generator
) -> tuple[Array, ...]:
    """By the difference of two other draws, which can lead from one mode to another."""
    first, second = others[rng.integers(len(others), size=(2, len(state[0])))]
    value, score = density(x := state[0] + first - second)
    return _metropolis(state, (x, value, score), value - state[1], rng)[0]


def _metropolis(
    state: tuple[Array, ...],
    proposal: tuple[Array, ...],
    log_ratio: Array,
    rng: np.random.Generator,
) -> tuple[tuple[Array, ...], float]:
    accepted = np.log(rng.uniform(size=len(log_ratio))) < log_ratio
    ends = zip(proposal, state, strict=True)
    return tuple(np.where(accepted, new.T, old.T).T for new, old in ends), float(accepted.mean())


def _statistics(fitted: _Metric, x: Array, log_density: Array) -> dict[str, Array]:
    """For each fault, those that would show it, as (chain, draw, statistic)."""
    z, level = (x - fitted.centre) / fitted.sd, log_density[..., None]
    white = fitted.whitened(np.concatenate(x)).reshape(x.shape)
    distances = np.stack([(z**2).sum(axis=2), (white**2).sum(axis=2)], axis=2)
    return {
        _CENTRE: z,
        _WIDTH: np.concatenate([z**2, distances[..., :1]], axis=2),
        # Draws of a normal approximation q move to where p/q is larger, however the two differ.
        _SHAPE: level + distances / 2,
        _LEVEL: level,
    }


def _drift(start: Array, ends: Array, share: float, false_alarms: float) -> float:
    """The largest mean change over what chance allows, at this share of the effective size."""
    change = ends - start
    bounded = np.tanh(change / (3 * np.abs(change).mean(axis=(0, 1, 2)) + 1e-300)).mean(axis=0)
    effect = np.abs(bounded.mean(axis=(0, 1))) / (bounded.std(axis=(0, 1)) + 1e-300)
    chance = false_alarms / (8 * len(effect))  # four faults, in either direction
    ratios = []
    for k in np.argsort(-effect)[:3]:
        size = share * min(mcse.effective_size(values[..., k]) for values in (start, bounded))
        ratios.append(effect[k] * np.sqrt(size) / -stdtrit(max(size - 1, 1), chance))
    return float(max(ratios))
