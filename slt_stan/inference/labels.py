"""Label switching: prefer one labelling of exchangeable components, and change nothing else.

K components make K! copies of every mode, more than a proposal can follow. So the prior is
multiplied by K! r(w), where r is the chance that w's own labels come up when each of K slots in
turn picks the component that looks most like it. Over the labellings of any point, those chances
add up to 1. The prior stays normalised, the free energy stays the same, and about one copy is left.
"""

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from slt_stan.core import Array
from slt_stan.inference import peaks
from slt_stan.inference.target import (
    Points,
    Sampler,
    Target,
    centre_and_scale,
    make_tempered_density,
    thin,
)

_STARTS = 32  # of the optimiser
_MOST_OPTIMA = 6  # that are handed on
_FITTING_DRAWS, _FITTING_ROUNDS = 2000, 4  # for the slots


class Exchangeable(Protocol):
    """A normalised prior and a likelihood, neither of which minds the components' order."""

    @property
    def is_mirrored(self) -> bool:
        """Return whether a component's sign does not matter either."""

    @property
    def guide(self) -> "Exchangeable | None":
        """Return a cheap approximation, as for `Target.guide`."""

    def near(self, optimum: Array, around: Array, rng: np.random.Generator) -> "Exchangeable":
        """Return the same model, with a `guide` if one suits this optimum and its surroundings."""

    def prior(self, positions: Array) -> tuple[Array, Array]:
        """Return the log prior and its gradient."""

    def likelihood(self, positions: Array) -> tuple[Array, Array]:
        """Return the log likelihood and its gradient."""

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        """Return draws of the prior, as (draw, dimension)."""

    def starts(self, count: int, rng: np.random.Generator) -> Array:
        """Return positions to optimise from."""

    def refresh(self, positions: Array, inv_temp: float, rng: np.random.Generator) -> Array:
        """Return the positions after any Markov moves of its own, as a `Target` does."""

    def parts(self, positions: Array) -> Array:
        """Return the components' values as (point, component, value), linear in the positions."""

    def relabel(self, positions: Array, order: Array, signs: Array | None = None) -> Array:
        """Return the positions with components reordered and signed, by (point, component)."""


@dataclass(frozen=True)
class Slots:
    """What the component under each label is expected to look like."""

    centre: Array  # (slot, value)
    spread: Array

    @classmethod
    def of(cls, parts: Array) -> "Slots":
        """Return the slots that describe these (point, component, value)."""
        centre, scale = centre_and_scale(parts)
        return cls(centre, np.maximum(scale, 1e-9))


class Labelled(Target):
    """An exchangeable model whose prior prefers the labelling that suits the slots.

    Without slots it has no preference. `plain` is the same model with a sampler of its own.
    A slot picks among candidates: the components, and then their negatives if it is mirrored.
    """

    def __init__(
        self,
        model: Exchangeable,
        dimension: int,
        slots: Slots | None = None,
        plain: Target | None = None,
    ) -> None:
        self.model = model
        self.dimension = dimension
        self._plain = plain
        self._count = model.parts(np.zeros((1, dimension))).shape[1]
        self._copies = 2 if model.is_mirrored else 1
        self._slots = slots if self._count * self._copies > 1 else None
        if self._slots:
            self._linear = model.parts(np.eye(dimension)).reshape(dimension, -1)
            # The sharpest slot picks first, and a spare component takes what is left.
            self._turns = np.argsort(np.log(self._slots.spread).sum(axis=1))
            turn = self._turns.argsort()
            self._is_taken = np.tile(turn < turn[:, None], self._copies)
            log_orders = math.lgamma(self._count + 1)
            self._log_labellings = log_orders + self._count * math.log(self._copies)

    def fit_labels(self, positions: Array) -> "Labelled":
        """Return the model with slots that suit these draws, whatever their labels."""
        if not self._count:
            return self
        some = thin(positions, _FITTING_DRAWS)
        result = self
        if not self._slots:
            result = self._with_slots_of(some[: max(len(some) // 40, 10)])
        for _ in range(_FITTING_ROUNDS):
            result = self._with_slots_of(result.relabel(some))
        return result

    def _with_slots_of(self, positions: Array) -> "Labelled":
        """Return the model with slots that describe these draws, as they are labelled now."""
        slots = Slots.of(self.model.parts(positions))
        return Labelled(self.model, self.dimension, slots, self._plain)

    def find_optima(self, inv_temp: float, rng: np.random.Generator) -> tuple[Target, Array]:
        starts = self.model.starts(_STARTS, rng)
        density = make_tempered_density(self, inv_temp)
        scale = np.ones(self.dimension)
        optima = starts
        for steps in (40, 160):
            ends, log_densities, _ = peaks.optimise(density, optima, scale, steps)
            # Ends of equal log density are taken for copies with other labels.
            _, unique_rows = np.unique(-log_densities.round(1), return_index=True)
            optima = ends[unique_rows[: 2 * _MOST_OPTIMA]]
        best = peaks.find_distinct(density, optima[:1], scale)
        around = peaks.as_mixture(best, 1, 0 * scale, scale).draw(200, rng) if best else starts
        centre = self.model.parts(optima[:1])[0]
        spread = Slots.of(self.model.parts(around)).spread
        model = self.model.near(optima[0], around, rng)
        labelled = Labelled(model, self.dimension, Slots(centre, spread))
        return labelled, labelled.relabel(optima[:_MOST_OPTIMA])

    def guide(self) -> Target:
        return Labelled(self.model.guide, self.dimension, self._slots) if self.model.guide else self

    def starts(self, rng: np.random.Generator) -> list[Array]:
        return [self.model.starts(_STARTS // 4, rng)]

    def sampler(self, inv_temp: float, starts: Array | None = None) -> Sampler | None:
        return self._plain.sampler(inv_temp, starts) if self._plain else None

    def relabel(self, positions: Array, rng: np.random.Generator | None = None) -> Array:
        if not self._slots or not len(positions):
            return positions
        logits = self._match(positions)[0]
        if rng:
            # With Gumbel noise, the largest logit is a draw from their softmax.
            logits += rng.gumbel(size=logits.shape)
        picks = np.empty((len(positions), self._count), int)
        rows = np.arange(len(positions))
        for slot in self._turns:
            pick = logits[:, slot].argmax(axis=1)
            picks[:, slot] = pick
            for copy in range(self._copies):
                logits[rows, :, pick % self._count + copy * self._count] = -np.inf
        signs = np.where(picks < self._count, 1, -1) if self.model.is_mirrored else None
        return self.model.relabel(positions, picks % self._count, signs)

    def refresh(self, positions: Array, inv_temp: float, rng: np.random.Generator) -> Array:
        # No other move reaches a rare labelling, which would drain and raise the free energy.
        return self.relabel(self.model.refresh(positions, inv_temp, rng), rng)

    def prior(self, positions: Array) -> tuple[Array, Array]:
        log_prior, gradient = self.model.prior(positions)
        if not self._slots or not len(positions):
            return log_prior, gradient
        log_chance, by_position = self._log_chance_of_labels(positions)
        log_prior = log_prior + log_chance + self._log_labellings
        is_sound = np.isfinite(log_prior)
        gradient = np.where(is_sound[:, None], gradient + by_position, 0)
        return np.where(is_sound, log_prior, -np.inf), gradient

    def points(self, positions: Array) -> Points:
        prior, prior_score = self.prior(positions)
        total, total_score = self.model.likelihood(positions)
        total = np.where(prior > -np.inf, total, -np.inf)
        return Points(positions, prior, total, prior_score, total_score)

    def joint(self, positions: Array) -> tuple[Array, Array]:
        points = self.points(positions)
        return points.density(1), points.score(1)

    def prior_draws(self, chains: int, draws: int, rng: np.random.Generator) -> Array:
        drawn = self.relabel(self.model.draw(chains * draws, rng), rng)
        return drawn.reshape(chains, draws, -1)

    def log_prior_constant(self) -> float:
        return 0.0

    def _log_chance_of_labels(self, positions: Array) -> tuple[Array, Array]:
        """Return log r(w), the log chance that the slots pick w's labels, and its gradient."""
        assert self._slots
        logits, candidates, by_distance = self._match(positions)
        logits[:, self._is_taken] = -np.inf
        logits -= logits.max(axis=2, keepdims=True)
        weights = np.exp(logits)
        whole = weights.sum(axis=2)
        slots = np.arange(self._count)
        log_chance = (logits[:, slots, slots] - np.log(whole)).sum(axis=1)

        by_logits = np.eye(*logits.shape[1:]) - weights / whole[..., None]
        pull = (by_logits * (2 * by_distance)).mT.reshape(-1, self._count)
        precision = self._slots.spread**-2
        by_candidates = candidates * (pull @ precision) - pull @ (self._slots.centre * precision)
        by_candidates = by_candidates.reshape(len(positions), self._copies, -1)
        by_parts = by_candidates[:, 0]
        if self.model.is_mirrored:
            by_parts = by_parts - by_candidates[:, 1]
        return log_chance, by_parts @ self._linear.T

    def _match(self, positions: Array) -> tuple[Array, Array, Array]:
        """Return the slots' logits, the candidates, and the logits' slopes in squared distance.

        Logits and slopes are (point, slot, candidate), and the candidates are in rows. The odds
        fall as a power of the distance, which keeps them gentle far from the posterior.
        """
        assert self._slots
        centre = self._slots.centre
        precision = self._slots.spread**-2
        size = centre.shape[1]
        candidates = positions @ self._linear
        if self.model.is_mirrored:
            candidates = np.hstack([candidates, -candidates])
        candidates = candidates.reshape(-1, size)
        squares = candidates**2 @ precision.T - candidates @ (2 * centre * precision).T
        squares = np.maximum(squares + np.vecdot(centre**2, precision), 0) + size
        squares = squares.reshape(len(positions), -1, self._count).mT
        power = 4 + size / 2
        return -power * np.log(squares), candidates, -power / squares
