"""What is sampled: a prior and a likelihood, on the unconstrained scale."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from slt_stan.core import Array
from slt_stan.core import LogDensity as LogDensity

FREE, POSITIVE, CONSTRAINED = range(3)  # the second has one bound, as a scale does


class Sampler(Protocol):
    """A target's own Markov chains, at one temperature."""

    @property
    def stats(self) -> Mapping[str, Array]:
        """Of the latest draws, under ArviZ's names."""

    def draw(self, count: int) -> Array:
        """The next positions, as (chain, draw, dimension)."""

    def tune(self, has_walls: bool) -> bool:
        """Adapt to the latest draws, and return whether the steps were made smaller. They are not
        where the density `has_walls`, at which steps of any size diverge."""


class Points(NamedTuple):
    """Positions, with all that is needed to judge them at any temperature."""

    position: Array
    prior: Array
    total: Array
    prior_score: Array
    total_score: Array

    @classmethod
    def joined(cls, parts: Sequence["Points"]) -> "Points":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def density(self, inv_temp: float) -> Array:
        return self.prior + inv_temp * self.total if inv_temp else self.prior

    def score(self, inv_temp: float) -> Array:
        return self.prior_score + inv_temp * self.total_score if inv_temp else self.prior_score

    def take(self, rows: Any) -> "Points":
        return Points(*(values[rows] for values in self))

    def replaced(self, rows: Array, others: "Points") -> "Points":
        result = Points(*(values.copy() for values in self))
        for values, new in zip(result, others, strict=True):
            values[rows] = new
        return result


class Target(abc.ABC):
    """A user's program and a built-in family differ only in the target that they supply."""

    @abc.abstractmethod
    def prior(self, positions: Array) -> tuple[Array, Array]:
        """The log prior and its gradient. It need not be normalised."""

    @abc.abstractmethod
    def joint(self, positions: Array) -> tuple[Array, Array]:
        """The prior plus the whole log likelihood."""

    @abc.abstractmethod
    def prior_draws(self, chains: int, draws: int, rng: np.random.Generator) -> Array:
        """As (chain, draw, dimension)."""

    def log_prior_constant(self) -> float | None:
        """The log of the prior's integral, if known exactly. With no `sampler` it must be."""
        return None

    def starts(self, rng: np.random.Generator) -> list[Array]:
        """Positions to climb from."""
        return []

    def own_peaks(self, inv_temp: float, rng: np.random.Generator) -> "tuple[Target, Array] | None":
        """If it can find its peaks with no search: itself, with labels that suit them, and the
        peaks."""
        return None

    def sampler(self, inv_temp: float, starts: Array | None = None) -> Sampler | None:
        """Its own Markov chains, if any: one from each of the `starts`, if they are given."""
        return None

    def guide(self) -> "Target":
        """A cheap approximation, for the inner steps of Hamiltonian paths. Their ends are judged
        by the target itself, so a poor one only gets them rejected."""
        return self

    def rough_dimension(self) -> int:
        """Its dimension if its density may have jumps, at which its own chains stall; else 0."""
        return 0

    def constraints(self) -> Array | None:
        """For each coordinate: FREE, POSITIVE or CONSTRAINED. None if it can be no mixed model."""
        return None

    def has_quick_gradients(self) -> bool:
        """Whether Newton's method suits it: it is smooth, and a small batch costs little."""
        return False

    def verify(self, positions: Array) -> None:  # noqa: B027
        """Raise if these first draws of the posterior show its density to be wrong."""

    def require_representable(self, inv_temp: float, positions: Array) -> None:  # noqa: B027
        """Raise if these draws lack mass that floating point cannot represent."""

    def opened(self, positions: Array) -> "Target | None":
        """The same model in other coordinates, if these draws show a funnel or a pile-up."""
        return None

    def funnels(self, positions: Array) -> list[str]:
        """The parameters in whose funnels these draws must have lost some mass."""
        return []

    def restored(self, positions: Array) -> Array:
        """In the coordinates from before any was `opened`."""
        return positions

    def fitted(self, positions: Array) -> "Target":
        """With a preference for the labelling of these draws, if it has a symmetry."""
        return self

    def relabelled(self, positions: Array, rng: np.random.Generator | None = None) -> Array:
        """With labels drawn by that preference or, with no `rng`, the likeliest."""
        return positions

    def refreshed(self, positions: Array, inv_temp: float, rng: np.random.Generator) -> Array:
        """After any Markov moves of its own, which reach what the general ones do not."""
        return positions

    def points(self, positions: Array) -> Points:
        (prior, prior_score), (joint, joint_score) = self.prior(positions), self.joint(positions)
        is_possible = np.isfinite(joint) & np.isfinite(prior)
        total = np.where(is_possible, joint - prior, -np.inf)
        total_score = np.where(is_possible[:, None], joint_score - prior_score, 0)
        return Points(positions, prior, total, prior_score, total_score)


def tempered(target: Target, inv_temp: float) -> LogDensity:
    def density(positions: Array) -> tuple[Array, Array]:
        points = target.points(positions)
        return points.density(inv_temp), points.score(inv_temp)

    ends: dict[float, LogDensity] = {0: target.prior, 1: target.joint}
    return ends.get(inv_temp, density)


def thinned(x: Array, most: int) -> Array:
    return x[:: -(-len(x) // most) or 1]


def centre_and_scale(x: Array) -> tuple[Array, Array]:
    low, centre, high = np.quantile(x, [0.16, 0.5, 0.84], axis=0)
    return centre, np.maximum((high - low) / 2, 1e-12 * (1 + np.abs(centre)))
