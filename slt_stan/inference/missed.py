"""Weigh the modes that a search found, and that the draws in hand never visit."""

import math
from typing import NamedTuple

import numpy as np

from slt_stan.core import Array
from slt_stan.core.weights import ImportanceWeights
from slt_stan.doubts import Doubt
from slt_stan.inference import axis_modes, bridge, peaks, verdict
from slt_stan.inference.search import Found, search
from slt_stan.inference.target import LogDensity, Sampler, Target, tempered, thinned
from slt_stan.results import StanError, UnsampledPrior

_DRAWS = 400  # for each mode
_NORMAL_ENOUGH = 0.25  # the share of a peak's own approximation that must stay effective
_MOST_SCOUTS = 3  # chains that are sent to modes with no such approximation
_FAILING = 0.4  # the share of such a chain's transitions that diverge
_WIDEST_AXIS = 1500.0  # nats: the log of the range of floating point, which no mode can exceed
_HESSIAN_ROWS = 600  # in all, though two peaks are always measured


class Mode(NamedTuple):
    log_share: float  # its mass over that of the draws
    draws: Array
    mcse: float = math.inf  # of the log share, where that is more than a rough figure
    origins: Array | None = None  # the chains' draws that these were moved from, if they were


def measured_gain(modes: list[Mode]) -> verdict.Judged | None:
    """What the modes whose shares have an MCSE add to the log constant, if there are any."""
    if not (own := [mode for mode in modes if mode.mcse < math.inf]):
        return None
    gain = float(np.logaddexp(0, log_share(own)))
    return verdict.Judged(gain, sum(math.exp(m.log_share - gain) * m.mcse for m in own))


def log_share(modes: list[Mode]) -> float:
    """The log of these modes' mass over that of the draws."""
    return float(np.logaddexp.reduce([-np.inf, *(mode.log_share for mode in modes)]))


def modes(
    target: Target, inv_temp: float, positions: Array, found: Found, rng: np.random.Generator
) -> list[Mode]:
    """The modes that `positions`, as (chain, draw, dimension), never visit. Heaviest first."""
    density, x = tempered(target, inv_temp), thinned(np.concatenate(positions), 1000)
    ends = found.ends
    # A climb into the neck of a funnel never ends, and is the highest of all.
    rows = np.r_[np.flatnonzero(ends.is_peak), np.flatnonzero(~ends.is_peak)]
    is_apart = _are_apart(density, ends.position[rows], x, found.own.position)
    # A spike on a slab has no valley around it, but its draws would lie at other heights.
    low, high = np.quantile(density(thinned(x, 400))[0], [0.01, 0.99])
    high_ends = ends.position[ends.height > low - peaks.NEGLIGIBLE]
    weighed = [Mode(*each) for each in axis_modes.weighed(density, x, high_ends, _DRAWS, rng)]
    typical = ends.height[rows] - x.shape[1] / 2
    is_wanted = is_apart | (ends.is_peak[rows] & ((typical < low) | (typical > high)))
    is_wanted &= ends.height[rows] > low - _WIDEST_AXIS * x.shape[1]
    if not is_wanted.any():
        return sorted(weighed, key=lambda mode: -mode.log_share)
    home, size = bridge.roughly(density, positions, rng).log_constant, x.shape[1]
    seen, scouts = list[Array](), _MOST_SCOUTS
    hessians, unfinished = max(2, min(_HESSIAN_ROWS // size, 2 * peaks.MAX_PEAKS)), _MOST_SCOUTS
    for row, has_valley in zip(rows[is_wanted], is_apart[is_wanted], strict=True):
        top, height, is_peak = (values[row] for values in ends)
        if not (hessians if is_peak else unfinished) or _is_near(density, top, seen):
            continue
        hessians, unfinished = hessians - is_peak, unfinished - (not is_peak)
        seen.append(top)
        scale, heaviest = found.prior_scale + np.abs(top) + 1, home + max(log_share(weighed), 0)
        # Laplace's approximation, and then its importance weights, err more in more dimensions.
        peak = peaks.measured(density, top, height, scale)
        if not peak or peak.log_mass < heaviest - min(8 + size, peaks.NEGLIGIBLE + size / 10):
            continue
        normal = peaks.as_mixture([peak], 1, top, scale)
        ratios = density(drawn := normal.draw(_DRAWS, rng))[0] - normal.log_density(drawn)
        weights = ImportanceWeights(ratios)
        mass = weights.log_mean
        is_normal = weights.effective_size > _NORMAL_ENOUGH * _DRAWS
        is_light = is_peak and max(mass, peak.log_mass) < heaviest - 3 - size / 2
        if (
            sampler := has_valley
            and scouts
            and not (is_normal or is_light)
            and target.sampler(inv_temp, top[None])
        ):
            scouts -= 1
            mass, drawn = _scouted(target, density, sampler, rng)
        elif np.isfinite(mass) and is_peak and (is_normal or has_valley):
            drawn = drawn[weights.resample(_DRAWS, rng)]
        else:
            continue
        if not np.isfinite(mass):
            continue
        is_spike = is_normal and not low < np.median(density(thinned(drawn, 8))[0]) < high
        if is_spike or _stays_apart(density, drawn, [*positions, *(m.draws for m in weighed)]):
            weighed.append(Mode(mass - home, drawn))
    return sorted(weighed, key=lambda mode: -mode.log_share)


@np.errstate(all="ignore")
def warnings(
    target: Target, inv_temp: float, positions: Array, rng: np.random.Generator
) -> list[Doubt]:
    """Of modes that would change what is estimated from these draws, as a mere copy would not."""
    if not (others := search_modes(target, inv_temp, positions, rng)):
        return []
    own = target.points(thinned(np.concatenate(positions), 200)).total

    def is_unlike(mode: Mode) -> bool:
        totals = target.points(mode.draws).total
        if mode.origins is None:
            return bool(abs(totals.mean() - own.mean()) > 0.3 + 0.4 * own.std())
        # In pairs, the scatter of all the other parameters cancels.
        gaps = totals - target.points(mode.origins).total
        return bool(abs(gaps.mean()) > 0.3 + 0.4 * gaps.std())

    return verdict.of_unvisited(log_share([*filter(is_unlike, others)]))


@np.errstate(all="ignore")
def has_mass_elsewhere(target: Target, positions: Array, rng: np.random.Generator) -> bool:
    """Whether the posterior has a mode that counts, apart from these (chain, draw, dimension)."""
    return log_share(search_modes(target, 1.0, positions, rng)) > math.log(verdict.LIGHT_SHARE)


def search_modes(
    target: Target, inv_temp: float, positions: Array, rng: np.random.Generator
) -> list[Mode]:
    """Return the modes that a narrow search finds, and that these draws never visit."""
    found = search(target, inv_temp, positions, rng, widely=False)
    return modes(target, inv_temp, positions, found, rng)


def unvisited(density: LogDensity, known: list[Mode], x: Array) -> list[Mode]:
    """Those of the modes that count, and that these draws lack."""
    heavy = (mode for mode in known if mode.log_share > math.log(verdict.LIGHT_SHARE))
    return [mode for mode in heavy if _stays_apart(density, mode.draws, [x])]


def _scouted(
    target: Target, density: LogDensity, sampler: Sampler, rng: np.random.Generator
) -> tuple[float, Array]:
    """The log mass where one chain goes, and its draws. Deep in a funnel, rounding can make a
    density far too high, and there the chain fails."""
    try:
        drawn = target.relabelled(sampler.draw(_DRAWS)[0], rng)
    except (StanError, UnsampledPrior) as error:
        # Its subclasses are faults of the machine or the engine, and say nothing about the mode.
        if type(error) not in (StanError, UnsampledPrior):
            raise
        return -math.inf, np.empty(0)
    found = bridge.roughly(density, drawn[None], rng)
    is_sound = np.isfinite(found.mcse) and sampler.stats["diverging"].mean() < _FAILING
    return found.log_constant if is_sound else -math.inf, drawn


def _are_apart(density: LogDensity, tops: Array, x: Array, reached: Array) -> Array:
    """From the ends that climbs from the draws reach, and from the draws themselves."""
    spread = x.std(axis=0) + 1e-300
    homes = _nearest(tops, reached if len(reached) else x, spread)
    rows = np.flatnonzero(is_apart := ~peaks.are_joined(density, tops, homes))
    # In many dimensions a draw lies so far below any peak that a valley between them may not
    # show. So some draws must also have come most of the way.
    ways = (tops - homes)[rows] / spread
    along = (x / spread @ ways.T - np.vecdot(homes[rows] / spread, ways)) / np.vecdot(ways, ways)
    rows = rows[(np.abs(along - 1) < 0.3).any(axis=0)]
    is_apart[rows] = ~peaks.are_joined(density, tops[rows], _nearest(tops[rows], x, spread))
    return is_apart


def _stays_apart(density: LogDensity, drawn: Array, groups: list[Array]) -> bool:
    """A mode's draws may have rolled into that of a chain, or into one that is weighed already."""
    x, some, centre = np.vstack(groups), thinned(drawn, 8), drawn.mean(axis=0)[None]
    spread, centres = x.std(axis=0) + 1e-300, np.array([group.mean(axis=0) for group in groups])
    is_joined = (
        peaks.are_joined(density, some, _nearest(some, thinned(x, 1000), spread)).mean() > 0.4
    )
    return not (
        is_joined and peaks.are_joined(density, centre, _nearest(centre, centres, spread))[0]
    )


def _nearest(points: Array, others: Array, spread: Array) -> Array:
    rows = [(((others - point) / spread) ** 2).sum(axis=1).argmin() for point in points]
    return others.take(np.array(rows, int), axis=0)


def _is_near(density: LogDensity, top: Array, seen: list[Array]) -> bool:
    if not seen:
        return False
    nearest = min(seen, key=lambda other: float(np.linalg.norm(other - top)))
    is_level = np.ptp(density(np.array([top, nearest]))[0]) < 1
    return bool(is_level and peaks.are_joined(density, top[None], nearest[None])[0])
