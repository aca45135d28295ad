"""Before any estimate: a pilot run, a search for peaks, and whether the pilot's chains serve."""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from slt_stan.core import Array
from slt_stan.inference import bridge, missed, peaks, verdict
from slt_stan.inference.effort import CHEAP_DIMENSION, Effort
from slt_stan.inference.search import Found, search
from slt_stan.inference.smc import Annealing, anneal
from slt_stan.inference.target import Sampler, Target, tempered, thinned
from slt_stan.results import InputError, NoStart, UnsampledPrior

_MOST_PILOTS = 4
_LIGHT = math.log(verdict.LIGHT_SHARE)


@dataclass(frozen=True)
class Exploration:
    target: Target
    inv_temp: float
    tops: Array  # the ends of the climbs that converged
    has_modes: bool = True  # several with mass, or it may have
    chains: tuple[Sampler, Array] | None = None  # with their latest draws
    others: list[missed.Mode] = field(default_factory=list)  # that the chains miss
    annealing: Annealing | None = None  # one that missed nothing

    def diverged_in_pilot(self) -> float:
        """Return the share of its chains' latest transitions that diverged, or 0 with no chains."""
        return self.diverged(self.chains[1], self.chains[0].stats) if self.chains else 0.0

    def diverged(self, positions: Array, stats: Mapping[str, Array]) -> float:
        """The share of these draws of its chains that did, unless they meet a wall."""
        share = float(np.mean(stats.get("diverging", 0)))
        return share and share * (
            not bridge.has_walls(tempered(self.target, self.inv_temp), positions)
        )


def explore(
    target: Target, inv_temp: float, effort: Effort, *, widely: bool = True, may_anneal: bool = True
) -> Exploration:
    """Return a pilot of the target at this temperature, with the modes that it misses.

    `widely` also searches from all over the prior. A target with no sampler is explored by
    annealing, and so, if it `may_anneal`, is one whose chains stall or cannot start.
    """
    sampler = target.sampler(inv_temp)
    if not sampler:
        own = target.own_peaks(inv_temp, effort.rng)
        return (
            Exploration(own[0], inv_temp, own[1])
            if own
            else _by_annealing(target, inv_temp, effort)
        )
    if may_anneal and 0 < target.rough_dimension() <= CHEAP_DIMENSION:
        with contextlib.suppress(UnsampledPrior):
            return _by_annealing(target, inv_temp, effort)
    try:
        return _by_pilot(target, inv_temp, sampler, effort, widely)
    except NoStart:
        # Chains start at random, which fails where the likelihood is zero on most of the prior.
        if may_anneal:
            with contextlib.suppress(InputError):
                return _by_annealing(target, inv_temp, effort)
        raise


def _by_pilot(
    target: Target, inv_temp: float, sampler: Sampler, effort: Effort, widely: bool
) -> Exploration:
    """Until the chains are where the mass is, in coordinates that suit them."""
    found = None
    for pilots_left in reversed(range(_MOST_PILOTS)):
        x, starts = sampler.draw(max(effort.chain_draws // 5, 20)), None
        effort.budget.spend(x[..., 0].size)
        if opened := pilots_left and target.opened(np.concatenate(x)):
            target, found = opened, None
        else:
            known, found, starts = of_draws(
                target, inv_temp, (sampler, x), effort.rng, widely, found
            )
            if starts is None or not pilots_left:
                break
            starts = starts[effort.rng.integers(len(starts), size=len(x))]
        sampler = target.sampler(inv_temp, starts) or sampler
    return known


def of_draws(
    target: Target,
    inv_temp: float,
    chains: tuple[Sampler, Array],
    rng: np.random.Generator,
    widely: bool = True,
    earlier: Found | None = None,
) -> tuple[Exploration, Found, Array | None]:
    """What these draws show, the search's result, and starts for new chains if these are in the
    wrong place."""
    target = target.fitted(np.concatenate(x := chains[1]))
    x = kept = target.relabelled(np.concatenate(x), rng).reshape(x.shape)
    density, is_mixed = tempered(target, inv_temp), bridge.largest_r_hat(x) <= verdict.PILOT_R_HAT
    if not is_mixed:  # some chains may be stuck where there is no mass
        mass, *errors = np.array([bridge.roughly(density, c[None], rng)[:3] for c in x]).T
        mass[np.isinf(error := np.hypot(*errors))] = -np.inf  # one that never moved
        kept = x[mass + 3 * np.minimum(error, 3) >= np.nanmax(mass) + _LIGHT]
    widely, also = widely and not earlier, [x[:, -1]] * (len(kept) < len(x))
    found = search(target, inv_temp, kept, rng, widely=widely, earlier=earlier, also=also)
    others = missed.modes(target, inv_temp, kept, found, rng)
    has_modes = missed.log_share(others) > _LIGHT
    if not (is_mixed or has_modes):
        has_modes = bool(peaks.modes_of(density, found.own.tops).any())
    starts = np.concatenate(kept) if len(kept) < len(x) and not has_modes else None
    if others and np.logaddexp(0, missed.log_share(others[1:])) < others[0].log_share + _LIGHT:
        starts = others[0].draws
    return (
        Exploration(target, inv_temp, found.ends.tops, has_modes, (chains[0], x), others),
        found,
        starts,
    )


def _by_annealing(target: Target, inv_temp: float, effort: Effort) -> Exploration:
    annealing = anneal(target, np.empty(0), effort, effort.rung_draws)
    target.verify(thinned(x := annealing.last.position, 8))
    if opened := target.opened(x):
        return _by_annealing(opened, inv_temp, effort)
    x = x.reshape(effort.populations, -1, x.shape[1])
    found = search(target, inv_temp, x, effort.rng, widely=True)
    is_whole = missed.log_share(missed.modes(target, inv_temp, x, found, effort.rng)) < _LIGHT
    return Exploration(target, inv_temp, found.ends.tops, annealing=annealing if is_whole else None)
