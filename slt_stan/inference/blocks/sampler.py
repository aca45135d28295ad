"""Sweeps that draw each normal block exactly, and move along the symmetries in between.

The other coordinates, such as a noise level, take Hamiltonian steps given the blocks, or
with a block of latent scores integrated out.
"""

import math
from typing import NamedTuple

import numpy as np

from slt_stan.core import Array
from slt_stan.inference import leapfrog, peaks
from slt_stan.inference.blocks import gaussian, symmetries
from slt_stan.inference.metric import Metric
from slt_stan.inference.target import Target, make_tempered_density

_ACCEPTANCE = 0.75  # that the step sizes are adapted to
_FIRST_ORBIT_STEP, _LONGEST_ORBIT_STEP = 0.1, 1.0
_FIRST_REST_STEP, _LONGEST_REST_STEP = 0.6, 1.2  # in conditional standard deviations
_LEAPFROGS, _COLLAPSED_LEAPFROGS = 3, 12
_OPTIMISER_STEPS, _MARGINAL_STEPS = 12, 100
_DIFFERENCE = 1e-5
# Between a log density and what the structure predicts: in nats, and as a share of their sizes.
_MISMATCH, _ROUNDING = 1e-2, 1e-6


class Misjudged(Exception):
    """Sweeps do not suit this density after all. The message says why."""


class Stuck(Misjudged):
    """The chains are slow, or disagree."""


class Structure(NamedTuple):
    """What the gradients show of a density."""

    blocks: list[Array]  # each normal given the rest, as (independent group, coordinate)
    symmetries: symmetries.Symmetries
    rest: Array  # the coordinates that are in no block
    is_collapsed: bool = False  # whether all else takes steps with the first block integrated out

    @property
    def dimension(self) -> int:
        """The number of all the coordinates."""
        return len(self.rest) + sum(block.size for block in self.blocks)

    @property
    def stepped(self) -> Array:
        """The coordinates that take Hamiltonian steps."""
        others = self.blocks[1:] if self.is_collapsed else []
        return np.concatenate([self.rest, *map(np.ravel, others)])

    def collapse(self) -> "Structure | None":
        """Return it with its block of latent scores integrated out, or None if it has none.

        That is a block of many small groups. Given those, a noise level can hardly move.
        """
        blocks = sorted(self.blocks, key=len, reverse=True)
        groups, width = blocks[0].shape
        if groups <= width:
            return None
        return self._replace(blocks=blocks, is_collapsed=True)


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
    """Chains at one inverse temperature."""

    def __init__(
        self,
        target: Target,
        structure: Structure,
        inv_temp: float,
        starts: Array,
        rng: np.random.Generator,
    ) -> None:
        self.target, self.structure, self.inv_temp, self._rng = target, structure, inv_temp, rng
        self.state = target.points(starts)
        self.log_volume = np.zeros(len(starts))  # of the blocks' distributions in the last sweep
        self._orbit_step, self._rest_step = _FIRST_ORBIT_STEP, _FIRST_REST_STEP
        self._metric = Metric(np.zeros(starts.shape[1]))
        self._density = self._rest_density = make_tempered_density(target, inv_temp)
        if structure.is_collapsed:
            self._rest_density = gaussian.integrate_out(self._density, structure.blocks[0])

    @property
    def draws_per_sweep(self) -> int:
        """The number of draws that one sweep gives in each chain."""
        return 2 * len(self.structure.blocks)

    def descend(self, sweeps: int) -> None:
        """Bring the chains from afar: draw the blocks, and optimise the rest."""
        scale = np.isin(np.arange(self.structure.dimension), self.structure.rest).astype(float)
        for _ in range(sweeps):
            self._draw_blocks(checks=False)
            if scale.any():
                starts = self.state.position
                ends = peaks.optimise(self._density, starts, scale, _OPTIMISER_STEPS, 0.1)
                self.state = self.target.points(np.resize(ends.position, starts.shape))

    def optimise_marginal(self) -> None:
        """Bring collapsed chains to the marginal's modes, which may be far from the joint ones."""
        self._fit_metric()
        starts, scale = self.state.position, self._metric.root
        ends = peaks.optimise(self._rest_density, starts, scale, _MARGINAL_STEPS, 0.01)
        # Each coordinate may be so much wider in one mode as to repay a nat or two.
        lowest = ends.log_density.max() - peaks.NEGLIGIBLE - 2 * len(self.structure.stepped)
        kept = ends.position[ends.log_density > lowest]
        self.state = self.target.points(np.resize(kept, starts.shape))
        self._draw_blocks(checks=False)

    def require_thin_ridges(self, thinness: float) -> None:
        """Raise `Misjudged` unless the ridges are so many times as long as they are wide.

        That is about how much harder the likelihood pulls than the prior, on the stiffest factor.
        Collapsed sweeps follow plain ones that have passed.
        """
        if self.structure.is_collapsed:
            return
        ratios = [
            np.linalg.norm(self.state.total_score[:, side])
            / np.linalg.norm(self.state.prior_score[:, side])
            for side in self.structure.symmetries.sides
        ]
        if not self.inv_temp * max(ratios) > thinness:
            raise Misjudged("its ridges are wide enough for NUTS")

    def run(self, sweeps: int, *, adapts: bool = False) -> Array:
        """Return the draws of so many sweeps, as (chain, draw, dimension)."""
        drawn, has_rest = [], len(self.structure.stepped) > 0
        if adapts and has_rest:
            self._fit_metric()
        for sweep in range(sweeps):
            gain = 1.5 / math.sqrt(1 + sweep) if adapts else 0.0
            rate = self._move_along_orbits()
            self._orbit_step = _adapt(self._orbit_step, rate, gain, _LONGEST_ORBIT_STEP)
            if has_rest:
                rate = self._move_rest()
                self._rest_step = _adapt(self._rest_step, rate, gain, _LONGEST_REST_STEP)
            drawn += self._draw_blocks(checks=not adapts)
        return np.stack(drawn, axis=1)

    def _draw_blocks(self, *, checks: bool) -> list[Array]:
        """Draw each block twice in turn, and return the positions after every draw."""
        drawn, beta = [], self.inv_temp
        self.log_volume = np.zeros(len(self.state.total))
        for block in self.structure.blocks:
            state = self.state
            normal = gaussian.condition(
                self._density, block, state.position, state.density(beta), state.score(beta)
            )
            pair, expected = normal.draw_pair(self._rng)
            for values in pair:
                drawn.append(state.position.copy())
                drawn[-1][:, block] = values
            self.state = self.target.points(drawn[-1])
            self.log_volume += normal.log_volume
            if checks:
                _require_equal(self.state.density(beta), expected, "a block is not normal")
        return drawn

    def _move_along_orbits(self) -> float:
        """Move the chains where the likelihood stays as it is, and return the acceptance rate."""
        before, beta = self.state, self.inv_temp
        start = leapfrog.State(before.position, before.prior, before.prior_score)
        x, rate = self.structure.symmetries.move(
            self.target.prior, start, self._orbit_step, self._rng
        )
        self.state = self.target.points(x)
        _require_equal(beta * self.state.total, beta * before.total, "a symmetry fails")
        return rate

    def _move_rest(self) -> float:
        """Take a Hamiltonian path, and return the acceptance rate.

        A block that is integrated out keeps its stale values, so it must be the next to be drawn.
        """
        start = leapfrog.State.at(self._rest_density, self.state.position)
        steps = self._rest_step * self._rng.uniform(0.5, 1.2, (len(start.position), 1))
        paths = leapfrog.Paths(start, self._metric, steps, self._rng)
        length = _COLLAPSED_LEAPFROGS if self.structure.is_collapsed else _LEAPFROGS
        paths.follow(self._rest_density, length)
        end, errors = paths.finish(self._rest_density)
        is_taken = leapfrog.accept(-errors, self._rng)
        self.state = self.target.points(np.where(is_taken[:, None], end.position, start.position))
        return leapfrog.expect_acceptance(errors)

    def _fit_metric(self) -> None:
        """Give each coordinate that takes steps its conditional width where the chains are."""
        stepped, x = self.structure.stepped, self.state.position
        scores = self._rest_density(x)[1]
        widths = np.zeros(x.shape[1])
        for coordinate in stepped:
            moved = x.copy()
            moved[:, coordinate] += _DIFFERENCE
            falls = (scores - self._rest_density(moved)[1])[:, coordinate]
            widths[coordinate] = (np.abs(falls).mean() / _DIFFERENCE) ** -0.5
        self._metric = Metric(np.nan_to_num(widths, posinf=1))


def _adapt(step: float, rate: float, gain: float, longest: float) -> float:
    return min(step * math.exp(gain * (rate - _ACCEPTANCE)), longest)


def _require_equal(found: Array, expected: Array, fault: str) -> None:
    if not (np.abs(found - expected) <= _MISMATCH + _ROUNDING * np.abs(expected)).all():
        raise Misjudged(fault)
