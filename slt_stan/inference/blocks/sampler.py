"""Sweeps that draw each normal block exactly, and move along the symmetries in between.

The other coordinates, such as a noise level, take Hamiltonian steps given the blocks.
"""

import math
from typing import NamedTuple

import numpy as np

from slt_stan.core import Array
from slt_stan.inference import leapfrog, peaks
from slt_stan.inference.blocks import gaussian, symmetries
from slt_stan.inference.metric import Metric
from slt_stan.inference.target import LogDensity, Target, make_tempered_density

_ACCEPTANCE = 0.75  # that the step sizes are adapted to
_FIRST_ORBIT_STEP, _LONGEST_ORBIT_STEP = 0.1, 1.0
_FIRST_REST_STEP, _LONGEST_REST_STEP = 0.6, 1.2  # in conditional standard deviations
_LEAPFROGS, _OPTIMISER_STEPS = 3, 12
_DIFFERENCE = 1e-5
# Between a log density and what the structure predicts: in nats, and as a share of their sizes.
_MISMATCH, _ROUNDING = 1e-2, 1e-6


class Misjudged(Exception):
    """Sweeps do not suit this density after all. The message says why."""


class Structure(NamedTuple):
    """What the gradients show of a density."""

    blocks: list[Array]  # each normal given the rest, as (independent group, coordinate)
    symmetries: symmetries.Symmetries
    rest: Array  # the coordinates that are in no block

    @property
    def dimension(self) -> int:
        """The number of all the coordinates."""
        return len(self.rest) + sum(block.size for block in self.blocks)


@np.errstate(all="ignore")
def find_structure(target: Target, dimension: int, rng: np.random.Generator) -> Structure | None:
    """Return the structure, or None unless the likelihood has a symmetry among normal factors."""
    if not target.has_quick_gradients():
        return None
    point = rng.uniform(-1, 1, dimension)
    factors = gaussian.find_factors(target, point, rng)
    found = symmetries.find(target, point, factors, rng) if factors else None
    if not found:
        return None
    blocks = [gaussian.split_into_groups(target.joint, point, each, rng) for each in factors]
    if max(block.shape[1] for block in blocks) > gaussian.WIDEST:
        return None
    rest = np.setdiff1d(np.arange(dimension), np.concatenate([each.ravel() for each in blocks]))
    return Structure(blocks, found, rest)


class Sweeps:
    """Chains at one inverse temperature, which may be changed between sweeps."""

    def __init__(
        self, target: Target, structure: Structure, starts: Array, rng: np.random.Generator
    ) -> None:
        self.target, self.structure, self._rng = target, structure, rng
        self.state = target.points(starts)
        self.log_volume = np.zeros(len(starts))  # of the blocks' distributions in the last sweep
        self._orbit_step, self._rest_step = _FIRST_ORBIT_STEP, _FIRST_REST_STEP
        self._metric = Metric(np.zeros(starts.shape[1]))

    @property
    def draws_per_sweep(self) -> int:
        """Of each chain."""
        return 2 * len(self.structure.blocks)

    def descend(self, inv_temp: float, sweeps: int) -> None:
        """Bring the chains from afar: draw the blocks, and optimise the rest."""
        density, shape = self._density(inv_temp), self.state.position.shape
        scale = np.isin(np.arange(shape[1]), self.structure.rest).astype(float)
        for _ in range(sweeps):
            self._draw_blocks(inv_temp, checks=False)
            if scale.any():
                ends = peaks.optimise(density, self.state.position, scale, _OPTIMISER_STEPS, 0.1)
                self.state = self.target.points(np.resize(ends.position, shape))

    def require_thin_ridges(self, inv_temp: float, thinness: float) -> None:
        """Raise `Misjudged` unless the ridges are so many times as long as they are wide.

        That is about how much harder the likelihood pulls than the prior, on the stiffest factor.
        """
        ratios = [
            np.linalg.norm(self.state.total_score[:, side])
            / np.linalg.norm(self.state.prior_score[:, side])
            for side in self.structure.symmetries.sides
        ]
        if not inv_temp * max(ratios) > thinness:
            raise Misjudged("its ridges are wide enough for NUTS")

    def run(self, inv_temp: float, sweeps: int, *, adapts: bool = False) -> Array:
        """Return the draws of so many sweeps, as (chain, draw, dimension)."""
        drawn = []
        if adapts:
            self._fit_metric(inv_temp)
        for sweep in range(sweeps):
            gain = 1.5 / math.sqrt(1 + sweep) if adapts else 0.0
            rate = self._move_along_orbits(inv_temp)
            self._orbit_step = _adapt(self._orbit_step, rate, gain, _LONGEST_ORBIT_STEP)
            if len(self.structure.rest):
                rate = self._move_rest(inv_temp)
                self._rest_step = _adapt(self._rest_step, rate, gain, _LONGEST_REST_STEP)
            drawn += self._draw_blocks(inv_temp, checks=not adapts)
        return np.stack(drawn, axis=1)

    def _draw_blocks(self, inv_temp: float, *, checks: bool) -> list[Array]:
        """Draw each block twice in turn, and return the positions after every draw."""
        drawn = []
        self.log_volume = np.zeros(len(self.state.total))
        for block in self.structure.blocks:
            state = self.state
            normal = gaussian.condition(
                self._density(inv_temp),
                block,
                state.position,
                state.density(inv_temp),
                state.score(inv_temp),
            )
            pair, expected = normal.draw_pair(self._rng)
            for values in pair:
                drawn.append(state.position.copy())
                drawn[-1][:, block] = values
            self.state = self.target.points(drawn[-1])
            self.log_volume += normal.log_volume
            if checks:
                _require_equal(self.state.density(inv_temp), expected, "a block is not normal")
        return drawn

    def _move_along_orbits(self, inv_temp: float) -> float:
        """Move the chains where the likelihood stays as it is, and return the acceptance rate."""
        before = self.state
        start = leapfrog.State(before.position, before.prior, before.prior_score)
        x, rate = self.structure.symmetries.move(
            self.target.prior, start, self._orbit_step, self._rng
        )
        self.state = self.target.points(x)
        _require_equal(inv_temp * self.state.total, inv_temp * before.total, "a symmetry fails")
        return rate

    def _move_rest(self, inv_temp: float) -> float:
        """Move the coordinates that are in no block, and return the acceptance rate."""
        state, density = self.state, self._density(inv_temp)
        steps = self._rest_step * self._rng.uniform(0.5, 1.2, (len(state.total), 1))
        start = leapfrog.State(state.position, state.density(inv_temp), state.score(inv_temp))
        paths = leapfrog.Paths(start, self._metric, steps, self._rng)
        paths.follow(density, _LEAPFROGS)
        end = self.target.points(paths.position)
        errors = paths.measure_error(end.density(inv_temp), end.score(inv_temp))
        is_taken = leapfrog.accept(-errors, self._rng)
        self.state = state.replace_rows(is_taken, end.take(is_taken))
        return leapfrog.expect_acceptance(errors)

    def _fit_metric(self, inv_temp: float) -> None:
        """Give each of the rest its conditional width where the chains are, and the blocks none."""
        rest, x = self.structure.rest, self.state.position
        if not len(rest):
            return
        moved = x[:, None] + _DIFFERENCE * (rest[:, None] == np.arange(x.shape[1]))
        scores = self._density(inv_temp)(np.concatenate(moved))[1].reshape(moved.shape)
        falls = self.state.score(inv_temp)[:, rest] - scores[:, np.arange(len(rest)), rest]
        widths = np.zeros(x.shape[1])
        widths[rest] = (np.abs(falls).mean(axis=0) / _DIFFERENCE) ** -0.5
        self._metric = Metric(np.nan_to_num(widths, posinf=1))

    def _density(self, inv_temp: float) -> LogDensity:
        return make_tempered_density(self.target, inv_temp)


def _adapt(step: float, rate: float, gain: float, longest: float) -> float:
    return min(step * math.exp(gain * (rate - _ACCEPTANCE)), longest)


def _require_equal(found: Array, expected: Array, fault: str) -> None:
    if not (np.abs(found - expected) <= _MISMATCH + _ROUNDING * np.abs(expected)).all():
        raise Misjudged(fault)
