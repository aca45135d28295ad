"""Weigh the modes that a search found, and that the draws in hand never visit."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from slt_stan.core import Array, LogDensity
from slt_stan.core.weights import ImportanceWeights
from slt_stan.inference import axis_modes, bridge, peaks, verdict
from slt_stan.inference.search import SearchResult, search
from slt_stan.inference.target import Sampler, Target, make_tempered_density, thin
from slt_stan.results import RunError, UnsampledPrior

_DRAWS = 400  # for each mode
_AXIS_DRAWS = 96  # through which a mode along an axis is first weighed
_NORMAL_ENOUGH = 0.25  # the share of a peak's own approximation that must stay effective
_MOST_SCOUTS = 3  # chains that are sent to modes with no such approximation
_FAILING = 0.4  # the share of such a chain's transitions that diverge
_WIDEST_AXIS = 1500.0  # nats: the log of the range of floating point, which no mode can exceed
_HESSIAN_ROWS = 600  # in all, though two peaks are always measured
_SAME_LEVEL = 1  # nats: two ends that differ by more are not the same optimum
_MOST_OF_THE_WAY = 0.3  # the share of the way to an optimum by which a draw may miss it
_MOST_STRAYS = 0.05  # the share of the draws, below which a mode counts as hardly visited
_MOST_JOINED = 0.4  # the share of a mode's draws that may be joined to known ones, if it is new


class Mode(NamedTuple):
    """A mode that the chains missed, with its weight and some draws of it."""

    log_share: float  # its mass over that of the draws
    draws: Array
    mcse: float = math.inf  # of the log share, where that is more than a rough figure
    origins: Array | None = None  # the chains' draws that these were moved from, if they were


def measure_gain(modes: list[Mode]) -> verdict.Judged | None:
    """Return what the modes whose shares have an MCSE add to the log constant, if there are any."""
    precise = [mode for mode in modes if mode.mcse < math.inf]
    if not precise:
        return None
    gain = float(np.logaddexp(0, log_share(precise)))
    mcse = sum(math.exp(mode.log_share - gain) * mode.mcse for mode in precise)
    return verdict.Judged(gain, mcse)


def weigh_again(
    density: LogDensity, modes: list[Mode], x: Array, rng: np.random.Generator
) -> list[Mode]:
    """Return those of the modes that lie along an axis, weighed through all of the draws `x`."""
    centres = [np.median(mode.draws, axis=0) for mode in modes if mode.mcse < math.inf]
    optima = np.reshape(centres, (-1, x.shape[1]))
    return [Mode(*each) for each in axis_modes.weigh(density, x, optima, len(x), rng)]


def log_share(modes: list[Mode]) -> float:
    """Return the log of these modes' mass over that of the draws."""
    return float(np.logaddexp.reduce([-np.inf, *(mode.log_share for mode in modes)]))


def find_modes(
    target: Target,
    inv_temp: float,
    positions: Array,
    searched: SearchResult,
    rng: np.random.Generator,
) -> list[Mode]:
    """Return the modes that `positions`, (chain, draw, dimension), hardly visit, heaviest first."""
    density = make_tempered_density(target, inv_temp)
    positions = _without_strays(density, positions, searched, rng)
    x = thin(np.concatenate(positions), 1000)
    dimension = x.shape[1]
    ends = searched.ends
    # Optima go first: a run into the neck of a funnel never converges, and is the highest of all.
    rows = np.r_[np.flatnonzero(ends.is_optimum), np.flatnonzero(~ends.is_optimum)]
    is_apart = _are_apart(density, ends.position[rows], x, searched.from_draws.position)
    low, high = np.quantile(density(thin(x, 400))[0], [0.01, 0.99])

    high_ends = ends.position[ends.log_density > low - peaks.NEGLIGIBLE]
    others = [Mode(*each) for each in axis_modes.weigh(density, x, high_ends, _AXIS_DRAWS, rng)]

    # A spike on a slab has no valley around it, but its draws would have other log densities.
    typical = ends.log_density[rows] - dimension / 2
    may_be_spike = ends.is_optimum[rows] & ((typical < low) | (typical > high))
    may_have_mass = ends.log_density[rows] > low - _WIDEST_AXIS * dimension
    is_wanted = (is_apart | may_be_spike) & may_have_mass
    if is_wanted.any():
        weigher = _Weigher(target, inv_temp, positions, (low, high), others, rng)
        for row, has_valley in zip(rows[is_wanted], is_apart[is_wanted], strict=True):
            end, log_density, is_optimum = (values[row] for values in ends)
            if weigher.admit(end, is_optimum):
                scale = searched.prior_scale + np.abs(end) + 1
                weigher.weigh(end, log_density, scale, is_optimum=is_optimum, has_valley=has_valley)
        # A run that ends in the neck of a funnel hides the mode that it passed on its way.
        if (is_apart & ~ends.is_optimum[rows]).any():
            passed = searched.escapes[density(searched.escapes)[0] > low]
            weigher.scout_from(passed[_are_apart(density, passed, x, searched.from_draws.position)])
        others = weigher.others
    return sorted(others, key=lambda mode: -mode.log_share)


class _Weigher:
    """Weighs the optimiser's ends in turn, within a budget, and adds the new modes to `others`."""

    def __init__(
        self,
        target: Target,
        inv_temp: float,
        positions: Array,
        usual_range: tuple[float, float],
        others: list[Mode],
        rng: np.random.Generator,
    ) -> None:
        self.others = list(others)
        self._target = target
        self._inv_temp = inv_temp
        self._density = make_tempered_density(target, inv_temp)
        self._positions = positions
        self._usual_range = usual_range  # of the log density at those positions
        self._rng = rng
        self._visited_log_mass = bridge.estimate_roughly(self._density, positions, rng).log_constant
        self._seen: list[Array] = []
        self._optima_left = max(2, min(_HESSIAN_ROWS // positions.shape[2], 2 * peaks.MAX_PEAKS))
        self._unconverged_left = _MOST_SCOUTS
        self._scouts_left = _MOST_SCOUTS

    def admit(self, end: Array, is_optimum: bool) -> bool:
        """Return whether this end is new and within the budget, and if so charge for it."""
        left = self._optima_left if is_optimum else self._unconverged_left
        if not left or _is_near(self._density, end, self._seen):
            return False
        if is_optimum:
            self._optima_left -= 1
        else:
            self._unconverged_left -= 1
        self._seen.append(end)
        return True

    def weigh(
        self, end: Array, log_density: float, scale: Array, *, is_optimum: bool, has_valley: bool
    ) -> None:
        """Add the mode around this end to `others`, if it has mass and is new."""
        heaviest = self._visited_log_mass + max(log_share(self.others), 0)
        # Laplace's approximation, and then its importance weights, err more in more dimensions.
        dimension = len(end)
        negligible_log_mass = heaviest - min(8 + dimension, peaks.NEGLIGIBLE + dimension / 10)
        light_log_mass = heaviest - 3 - dimension / 2
        peak = peaks.measure(self._density, end, log_density, scale)
        if not peak or peak.log_mass < negligible_log_mass:
            return

        normal = peaks.as_mixture([peak], 1, end, scale)
        drawn = normal.draw(_DRAWS, self._rng)
        weights = ImportanceWeights(self._density(drawn)[0] - normal.log_density(drawn))
        log_mass = weights.log_mean
        is_normal = weights.effective_size > _NORMAL_ENOUGH * _DRAWS
        is_light = is_optimum and max(log_mass, peak.log_mass) < light_log_mass

        scout = None
        if has_valley and self._scouts_left and not (is_normal or is_light):
            scout = self._target.sampler(self._inv_temp, end[None])
        if scout:
            self._scouts_left -= 1
            scouted = _run_scout(self._target, self._density, scout, self._rng)
            # A chain soon leaves a light mode that has only a shallow valley around it.
            if self._add(*scouted, is_normal) or not np.isfinite(scouted[0]):
                return
        if np.isfinite(log_mass) and is_optimum and (is_normal or has_valley):
            self._add(log_mass, drawn[weights.resample(_DRAWS, self._rng)], is_normal)

    def scout_from(self, starts: Array) -> None:
        """Add the modes that chains reach from these starts, unless one is known near them."""
        for start in starts:
            known = [*self._positions, *(mode.draws for mode in self.others)]
            if self._scouts_left and _stays_apart(self._density, start[None], known):
                self._scouts_left -= 1
                if scout := self._target.sampler(self._inv_temp, start[None]):
                    self._add(*_run_scout(self._target, self._density, scout, self._rng), False)

    def _add(self, log_mass: float, drawn: Array, is_normal: bool) -> bool:
        """Add the mode of these draws to `others` if it has mass and is new, and tell if so.

        It replaces far lighter ones that are joined to it, such as its slice along one axis.
        """
        if not np.isfinite(log_mass):
            return False
        mode = Mode(log_mass - self._visited_log_mass, drawn)
        kept = [
            other
            for other in self.others
            if other.log_share > mode.log_share - _SAME_LEVEL
            or _stays_apart(self._density, drawn, [other.draws])
        ]
        is_added = self._is_new(drawn, is_normal, kept)
        if is_added:
            self.others = [*kept, mode]
        return is_added

    def _is_new(self, drawn: Array, is_normal: bool, others: list[Mode]) -> bool:
        """Return whether these draws are of a spike, or lie apart from the chains and `others`."""
        low, high = self._usual_range
        is_spike = is_normal and not low < np.median(self._density(thin(drawn, 8))[0]) < high
        # A spike may lie among the chains' draws, but it must not be weighed twice.
        known = [*([] if is_spike else self._positions), *(mode.draws for mode in others)]
        return not known or _stays_apart(self._density, drawn, known)


@np.errstate(all="ignore")
def has_mass_elsewhere(target: Target, positions: Array, rng: np.random.Generator) -> bool:
    """Return whether these (chain, draw, dimension) miss a posterior mode that counts."""
    return log_share(search_modes(target, 1.0, positions, rng)) > verdict.LOG_LIGHT_SHARE


def search_modes(
    target: Target,
    inv_temp: float,
    positions: Array,
    rng: np.random.Generator,
    starts: Sequence[Array] = (),
) -> list[Mode]:
    """Return the modes that these draws miss, by a narrow search with some further `starts`."""
    searched = search(target, inv_temp, positions, rng, widely=False, also=starts)
    return find_modes(target, inv_temp, positions, searched, rng)


def keep_unvisited(density: LogDensity, known: list[Mode], x: Array) -> list[Mode]:
    """Return those of the known modes that count, and that these draws lack."""
    heavy = (mode for mode in known if mode.log_share > verdict.LOG_LIGHT_SHARE)
    return [mode for mode in heavy if _stays_apart(density, mode.draws, [x])]


def _run_scout(
    target: Target, density: LogDensity, sampler: Sampler, rng: np.random.Generator
) -> tuple[float, Array]:
    """Return the log mass where one chain goes, and its draws. The mass is zero if it fails.

    Deep in a funnel, rounding can make a density far too high, and there the chain fails.
    """
    try:
        drawn = target.relabel(sampler.draw(_DRAWS)[0], rng)
    except (RunError, UnsampledPrior) as error:
        # Its subclasses are faults of the start or the engine, and say nothing about the mode.
        if type(error) not in (RunError, UnsampledPrior):
            raise
        return -math.inf, np.empty(0)
    estimate = bridge.estimate_roughly(density, drawn[None], rng)
    is_sound = np.isfinite(estimate.mcse) and sampler.stats["diverging"].mean() < _FAILING
    log_mass = estimate.log_constant if is_sound else -math.inf
    return log_mass, drawn


def _without_strays(
    density: LogDensity, positions: Array, searched: SearchResult, rng: np.random.Generator
) -> Array:
    """Return the positions, with others in place of a few that lie at an optimum beyond a valley.

    Chains that stray into a mode now and then may give it far less than its due.
    """
    x, optima, homes = np.concatenate(positions), searched.ends.optima, searched.from_draws.optima
    if len(optima) < 2 or not len(homes):
        return positions
    spread = x.std(axis=0) + 1e-300
    home = _nearest(np.median(x, axis=0)[None], homes, spread)
    far = optima[~peaks.are_joined(density, optima, _nearest(optima, home, spread))]
    is_stray = (_nearest(x, np.vstack([home, far]), spread) != home).any(axis=1)
    if not 0 < is_stray.mean() < _MOST_STRAYS:
        return positions
    x[is_stray] = rng.choice(x[~is_stray], is_stray.sum())
    return x.reshape(positions.shape)


def _are_apart(density: LogDensity, ends: Array, x: Array, reached: Array) -> Array:
    """Return whether a valley parts each end from the draws `x`.

    `reached` holds the ends that the optimiser reaches from those draws.
    """
    spread = x.std(axis=0) + 1e-300
    homes = _nearest(ends, reached if len(reached) else x, spread)
    is_apart = ~peaks.are_joined(density, ends, homes)
    rows = np.flatnonzero(is_apart)
    # In many dimensions a draw lies so far below any optimum that a valley between them may not
    # show. So some draws must also have come most of the way.
    ways = (ends - homes)[rows] / spread
    along = (x / spread @ ways.T - np.vecdot(homes[rows] / spread, ways)) / np.vecdot(ways, ways)
    rows = rows[(np.abs(along - 1) < _MOST_OF_THE_WAY).any(axis=0)]
    is_apart[rows] = ~peaks.are_joined(density, ends[rows], _nearest(ends[rows], x, spread))
    return is_apart


def _stays_apart(density: LogDensity, drawn: Array, groups: list[Array]) -> bool:
    """Return whether a valley parts a mode's draws from these groups of draws.

    They may have rolled into the mode of a chain, or into one that is weighed already.
    """
    x = np.vstack(groups)
    spread = x.std(axis=0) + 1e-300
    some = thin(drawn, 8)
    is_joined = peaks.are_joined(density, some, _nearest(some, thin(x, 1000), spread))
    if not is_joined.mean() > _MOST_JOINED:
        return True
    centre = drawn.mean(axis=0)[None]
    centres = np.array([group.mean(axis=0) for group in groups])
    return not peaks.are_joined(density, centre, _nearest(centre, centres, spread))[0]


def _nearest(points: Array, others: Array, spread: Array) -> Array:
    """Return the nearest row of `others` to each point, in units of `spread`."""
    rows = [(((others - point) / spread) ** 2).sum(axis=1).argmin() for point in points]
    return others.take(np.array(rows, int), axis=0)


def _is_near(density: LogDensity, end: Array, seen: list[Array]) -> bool:
    """Return whether the nearest end that was seen is level with this one, and joined to it."""
    if not seen:
        return False
    nearest = min(seen, key=lambda other: float(np.linalg.norm(other - end)))
    is_level = np.ptp(density(np.array([end, nearest]))[0]) < _SAME_LEVEL
    return bool(is_level and peaks.are_joined(density, end[None], nearest[None])[0])
