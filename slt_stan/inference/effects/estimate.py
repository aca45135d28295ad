"""A mixed model's normalising constant, by importance sampling of its outer coordinates.

Each step checks what it relies on, and raises `Unsuited` if that fails. Another path then runs.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from slt_stan.core import Array
from slt_stan.core.weights import ImportanceWeights, log_sum
from slt_stan.inference import verdict
from slt_stan.inference.effects import layout as layouts
from slt_stan.inference.effects import marginal as marginals
from slt_stan.inference.effects import outer, rivals, series, surfaces
from slt_stan.inference.effects.layout import Layout
from slt_stan.inference.effects.marginal import Estimate, Marginal, SeveralModes, Unsuited
from slt_stan.inference.effects.scan import Scan
from slt_stan.inference.effects.series import Series
from slt_stan.inference.effort import Effort
from slt_stan.inference.mixture import Mixture
from slt_stan.inference.target import FREE, Target, thin
from slt_stan.inference.verdict import Judged

M = TypeVar("M", Marginal, Series)

MOST_OUTER = 30  # coordinates, since importance sampling suits only a few dimensions
# The run has at least this many outer draws, and more where they are cheap.
_MIN_DRAWS, _MAX_UNASKED_DRAWS = 160, 1600
_CHEAP_WORK = 1_500_000  # gradients × coordinates, which may be spent whatever the precision
_GRADIENT_OVERHEAD = 40  # the fixed work of one gradient, in coordinates
_MAX_DRAWS = 100_000
_NUTS_BASE_COST = 300  # gradients for each outer draw that NUTS would replace
_DOUBLING_OUTER = 6  # so many outer coordinates take about twice the draws that none would
_SEPARATION_DRAWS, _VERIFIED_DRAWS = 24, 32
_NEGLIGIBLE_ROUND = 20  # a round that adds only one draw in so many is not worth running
_HEAVY_TAIL_PATIENCE = 8  # times the first round's draws, after which a heavy tail is no chance
_MOST_MODES = 3  # of the outer coordinates. More are a sign of still others.


class _Mode(NamedTuple):
    """One mode of the outer coordinates, with what it takes to integrate around it."""

    marginal: Marginal | Series
    proposal: outer.Profiles
    positions: Array  # roughly of the posterior there
    min_draws: int


class Integrated(NamedTuple):
    """An estimator of the constant that has passed its checks."""

    modes: list[_Mode]

    @property
    def positions(self) -> Array:
        """Draws that are roughly of the highest mode."""
        return max(self.modes, key=lambda mode: mode.proposal.mode_log_density).positions

    def estimate_constant(self, error: float, effort: Effort) -> Judged:
        """Return the log constant with about this MCSE."""
        proposals = [mode.proposal for mode in self.modes]
        parts = [
            sample_outer(
                _Region(mode.marginal, proposals, k), mode.proposal, error, mode.min_draws, effort
            )
            for k, mode in enumerate(self.modes)
        ]
        values = np.array([part.value for part in parts])
        shares = ImportanceWeights(values).normalised
        mcse = float(np.linalg.norm(shares * [part.mcse for part in parts]))
        return Judged(float(log_sum(values)), mcse)


class _Region(NamedTuple):
    """A marginal density, cut to where one of several proposals is the highest."""

    marginal: Marginal | Series
    proposals: list[outer.Profiles]
    number: int

    def estimate(self, drawn: Array, rng: np.random.Generator) -> Estimate:
        owners = np.argmax([each.log_density(drawn) for each in self.proposals], axis=0)
        log_density, is_rough = self.marginal.estimate(drawn, rng)
        is_own = owners == self.number
        return Estimate(np.where(is_own, log_density, -np.inf), is_rough & is_own)


def prepare(target: Target, effort: Effort, draws: Array | None, *, insists: bool) -> Integrated:
    """Return the estimator, once its checks have passed. Any `draws` show where to start."""
    kinds = target.constraints()
    if kinds is None or not (insists or target.has_quick_gradients()):
        raise Unsuited("that needs a Stan program of your own")
    band = series.find(target, len(kinds), effort.rng.spawn(1)[0])
    if band and band.layout.shared <= MOST_OUTER:
        with contextlib.suppress(Unsuited):
            along = functools.partial(Series, target.joint, band)
            return prepare_modes(target, band.layout, along, effort, draws)
    layout = _find_layout(target, kinds, effort)
    if not insists and _cost_of_integrating(layout) > _cost_of_nuts(layout):
        raise Unsuited("NUTS is cheaper")
    by_blocks = functools.partial(Marginal, target.joint, layout)
    return prepare_modes(target, layout, by_blocks, effort, draws)


def prepare_modes(
    target: Target,
    layout: Layout,
    surface_at: Callable[[Array], M],
    effort: Effort,
    draws: Array | None,
) -> Integrated:
    """Return the estimator over all the modes that count. `surface_at` takes a start."""
    start = layout.restore(np.zeros(layout.size)) if draws is None else np.median(draws, axis=0)
    modes, known = [], []
    for _ in range(_MOST_MODES):
        marginal = surface_at(start)
        modes.append(_prepare_mode(target, marginal, start, effort))
        known.append((marginal, modes[-1].proposal))
        rival = rivals.find_rival(target, surface_at, known, modes[-1].positions, effort.rng)
        if rival is None:
            break
        start = rival
    else:
        raise SeveralModes
    integrated = Integrated(modes)
    some = thin(integrated.positions, _VERIFIED_DRAWS)
    likeliest_first = np.argsort(-target.joint(some)[0])
    target.verify(some[likeliest_first[: len(some) // 2]])
    return integrated


def _prepare_mode(
    target: Target, marginal: Marginal | Series, start: Array, effort: Effort
) -> _Mode:
    """Return the mode that is reached from `start`, once the integrals hold there."""
    layout = marginal.layout
    place = start[layout.outer]
    # Beside a series, the outer coordinates include locations, which may have any units.
    spread = surfaces.measure_spread(marginal, place) if isinstance(marginal, Series) else None
    proposal = outer.fit_proposal(marginal, place, spread)
    work = marginal.cost * (layout.size + _GRADIENT_OVERHEAD)
    min_draws = int(np.clip(_CHEAP_WORK // work, _MIN_DRAWS, _MAX_UNASKED_DRAWS))

    pilot = _draw_pilot(marginal, proposal, min_draws // 8, effort.rng)
    # The run's MCSE is seldom under 0.3 / √draws, and quadrature must err by far less.
    tolerance = min(effort.precision / 10, 0.07 / math.sqrt(min_draws))
    positions = marginal.settle(pilot, tolerance, effort.rng)
    if not layout.separates(target.joint, thin(positions, _SEPARATION_DRAWS), effort.rng):
        raise Unsuited("its groups are not independent, given the other parameters")
    return _Mode(marginal, proposal, positions, min_draws)


def _cost_of_integrating(layout: Layout) -> float:
    """Return the gradients of one outer draw, scaled up by how many such draws are needed.

    Each draw finds the effects' mode and integrates around it, so wide blocks and dense
    coordinates are dear. Each outer coordinate makes the weights less even, which takes more draws.
    """
    return marginals.count_gradients(layout) * (1 + len(layout.outer) / _DOUBLING_OUTER)


def _cost_of_nuts(layout: Layout) -> int:
    """Return a rough count of the gradients that NUTS would take in the place of one outer draw.

    It samples every effect too, so its cost grows with the number of parameters. Both costs count
    gradients and not seconds, so that the choice of method is the same on every machine.
    """
    return _NUTS_BASE_COST + layout.dimension


def _find_layout(target: Target, kinds: Array, effort: Effort) -> Layout:
    """Return the target's outer coordinates, dense coordinates and blocks, or raise `Unsuited`."""
    labels = layouts.find_blocks(target.joint, len(kinds), effort.rng)
    if labels is None:
        raise Unsuited(
            "its parameters do not fall into independent groups of at most "
            f"{layouts.LARGEST_BLOCK}, given at most {layouts.MOST_SHARED} shared ones"
        )
    shared = np.flatnonzero(labels < 0)
    is_outer = layouts.find_outer(target.joint, target.prior, labels, effort.rng)
    is_outer[shared] |= kinds[shared] != FREE
    is_outer[shared[0]] |= not is_outer.any()  # the proposal needs at least one coordinate
    if is_outer.sum() > MOST_OUTER:
        raise Unsuited(f"it has over {MOST_OUTER} scales, correlations and the like")
    return Layout.from_labels(labels, is_outer)


def _draw_pilot(
    marginal: Marginal | Series, proposal: outer.Profiles, count: int, rng: np.random.Generator
) -> Array:
    """Return a third of `count` proposal draws, resampled so that they follow the posterior."""
    drawn = proposal.draw(count, rng)
    log_ratios = marginal.estimate(drawn, rng).log_density - proposal.log_density(drawn)
    if not np.isfinite(log_ratios).any():
        raise Unsuited(marginals.NO_MODE)
    rows = ImportanceWeights(log_ratios).resample(len(drawn) // 3, rng)
    return rng.permutation(drawn[rows])


def sample_outer(
    marginal: _Region | Scan,
    proposal: outer.Profiles | Mixture,
    error: float,
    min_draws: int,
    effort: Effort,
) -> Judged:
    """Return the log constant, by rounds of importance sampling until its MCSE is `error`."""
    log_ratios, is_rough = np.empty(0), np.empty(0, bool)
    count = min_draws
    while count > len(log_ratios) // _NEGLIGIBLE_ROUND:
        drawn = proposal.draw(count, effort.rng)
        estimate = marginal.estimate(drawn, effort.rng)
        log_ratios = np.r_[log_ratios, estimate.log_density - proposal.log_density(drawn)]
        is_rough = np.r_[is_rough, estimate.is_rough]
        effort.budget.spend(count)

        weights = ImportanceWeights(log_ratios).relative
        is_heavy = verdict.have_heavy_tail(weights)
        stays_heavy = is_heavy and len(log_ratios) >= _HEAVY_TAIL_PATIENCE * min_draws
        if verdict.are_failing(weights, is_rough) or stays_heavy:
            raise Unsuited("the importance weights of its scales are too uneven")
        mcse = float(weights.std(ddof=1)) / math.sqrt(len(weights))
        # The MCSE falls as 1 / √draws. A round at most doubles them, since it is itself noisy.
        growth = np.clip(1.1 * (mcse / error) ** 2 - 1, 0.25, 1) if mcse > error else 0
        wanted = max(growth, is_heavy / 2) * len(log_ratios)
        count = int(min(wanted, effort.budget.left, _MAX_DRAWS - len(log_ratios)))
    return Judged(ImportanceWeights(log_ratios).log_mean, mcse)
