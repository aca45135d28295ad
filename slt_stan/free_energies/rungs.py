"""A rung of a ladder: the draws of the total log likelihood at one inverse temperature."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from slt_stan.core import Array, bennett
from slt_stan.doubts import Doubt
from slt_stan.inference import verdict
from slt_stan.inference.smc import Annealing

_JUDGED_DRAWS = 4000  # of each chain: enough for a verdict, at a bounded cost


@dataclass(frozen=True)
class Rung:
    """The totals at one inverse temperature, as (chain, draw), with the sampler's statistics."""

    inv_temp: float
    total: Array
    stats: Mapping[str, Array]  # each starts with (chain, draw)

    def extend(self, later: "Rung") -> "Rung":
        """Return this rung with the later draws of the same chains."""
        stats = {name: np.hstack([self.stats[name], later.stats[name]]) for name in later.stats}
        return Rung(self.inv_temp, np.hstack([self.total, later.total]), stats)

    @property
    def gradients(self) -> tuple[Array, Array] | None:
        """The positions and their scores, but not after a divergence, which may mark a boundary."""
        is_usable = "score" in self.stats and not self.stats["diverging"].any()
        return (self.stats["position"], self.stats["score"]) if is_usable else None

    @property
    def ranks(self) -> Array:
        """The totals' ranks. Near the prior, the totals span many decades and include −inf."""
        some = self.total[:, :: math.ceil(self.total.shape[1] / _JUDGED_DRAWS)]
        return np.searchsorted(np.sort(some, axis=None), some).astype(float)


def rungs_of(annealing: Annealing) -> tuple[Rung, ...]:
    """Return the rungs of a run of sequential Monte Carlo, with its populations as the chains."""
    pairs = zip(annealing.inv_temps, annealing.totals, strict=True)
    return tuple(Rung(inv_temp, total, {}) for inv_temp, total in pairs)


def add_up(rungs: Sequence[Rung]) -> bennett.LadderSum:
    """Return the free energy between the first rung and the last, by Bennett's method."""
    return bennett.sum_ladder(
        [rung.inv_temp for rung in rungs],
        [rung.total for rung in rungs],
        [rung.gradients for rung in rungs],
    )


def find_doubts(
    rungs: Sequence[Rung], *, lowest: float, adapt_delta: float, by_populations: bool
) -> list[Doubt]:
    """Return one doubt if the chains of any rung from `lowest` up are unsound, and else none."""
    doubts = {
        rung.inv_temp: verdict.of_rung(rung.ranks, rung.stats, adapt_delta, by_populations)
        for rung in rungs
        if rung.inv_temp >= lowest
    }
    return verdict.of_ladder({beta: each for beta, each in doubts.items() if each}, len(rungs))


def judge_sum(
    rungs: Sequence[Rung], summed: bennett.LadderSum, adapt_delta: float, *, by_populations: bool
) -> verdict.Judged:
    """Return the sum over the rungs as a free energy, with the doubts of their chains and gaps."""
    of_chains = find_doubts(rungs, lowest=0, adapt_delta=adapt_delta, by_populations=by_populations)
    of_gaps = verdict.of_overlaps([rung.inv_temp for rung in rungs], summed.overlaps)
    return verdict.Judged(summed.free_energy, summed.mcse, (*of_chains, *of_gaps))
