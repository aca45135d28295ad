"""A fit's density as a target along which the likelihood of one observation or group fades."""

import abc
import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from slt_stan.core import Array, LogDensity
from slt_stan.inference.target import Points, Sampler, Target, make_tempered_density


@dataclass(frozen=True)
class Unit:
    """One observation or group, with the means to sample at any power of its likelihood."""

    log_lik: LogDensity  # with all its constants
    # Positions from which to seek the modes of the posterior without it.
    find_starts: Callable[[np.random.Generator], list[Array]]
    # From its power, and a start for each chain, to Stan's chains.
    make_chains: Callable[[float, Array], Sampler] | None = None
    # An untempered fit's density without it, where that costs less than a difference.
    without: LogDensity | None = None


class Source(abc.ABC):
    """A fit's model as a target, with its draws, from which any unit can be taken."""

    target: Target
    draws: Array  # (draw, dimension)
    has_labels = False  # whether the target deals with exchangeable components

    @abc.abstractmethod
    def take(self, is_left_out: Array) -> Unit:
        """Return the unit that has these terms."""

    @abc.abstractmethod
    def compute_terms(self, positions: Array) -> Iterator[Array]:
        """Yield the model's own pointwise terms there, in blocks of (position, observation)."""


@dataclass(frozen=True)
class Fading(Target):
    """Its prior is the fit's density, in which the unit has the power `inv_temp`.

    Its likelihood is the factor that takes that power to `power`.
    """

    model: Target
    draws: Array  # of the fit, as (draw, dimension)
    inv_temp: float
    unit: Unit
    power: float

    def prior(self, positions: Array) -> tuple[Array, Array]:
        return make_tempered_density(self.model, self.inv_temp)(positions)

    def points(self, positions: Array) -> Points:
        prior, prior_score = self.prior(positions)
        log_lik, score = self.unit.log_lik(positions)
        change = self.power - self.inv_temp
        is_possible = np.isfinite(prior + log_lik + score.sum(axis=1))
        total = np.where(is_possible, change * log_lik, -np.inf)
        total_score = np.where(is_possible[:, None], change * score, 0)
        return Points(positions, prior, total, prior_score, total_score)

    def joint(self, positions: Array) -> tuple[Array, Array]:
        if self.unit.without and self.power == 0:
            return self.unit.without(positions)
        points = self.points(positions)
        return points.density(1), points.score(1)

    def prior_draws(self, chains: int, draws: int, rng: np.random.Generator) -> Array:
        rows = np.resize(rng.permutation(len(self.draws)), (chains, draws))
        return np.asarray(self.draws[rows])

    def sampler(self, inv_temp: float, starts: Array | None = None) -> Sampler | None:
        if not self.unit.make_chains or starts is None:
            return None
        power = self.inv_temp + inv_temp * (self.power - self.inv_temp)
        return self.unit.make_chains(power, starts)

    def rough_dimension(self) -> int:
        return self.model.rough_dimension()

    def starts(self, rng: np.random.Generator) -> list[Array]:
        return [self.relabel(starts) for starts in self.unit.find_starts(rng)]

    def fit_labels(self, positions: Array) -> Self:
        return dataclasses.replace(self, model=self.model.fit_labels(positions))

    def relabel(self, positions: Array, rng: np.random.Generator | None = None) -> Array:
        return self.model.relabel(positions, rng)
