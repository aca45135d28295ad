"""Draws of a tempered posterior whose modes have their right weights."""

from collections.abc import Callable

import numpy as np

from slt_stan.core import Array
from slt_stan.population import modes
from slt_stan.population.mixture import Mixture
from slt_stan.population.target import Points, Target, tempered
from slt_stan.population.tempering import Sampler

POPULATIONS, RUNG_DRAWS = 8, 256


def sample(
    target: Target,
    inv_temp: float,
    populations: int,
    draws: int,
    seed: int,
    spend: Callable[[int], object],
) -> tuple[Array, Array]:
    with np.errstate(all="ignore"):
        sampler = Sampler(target, populations, seed, spend)
        for _ in range(3):
            points = sampler.descend(
                [inv_temp], max(RUNG_DRAWS, draws // 8), lambda rungs: False
            ).last
            proposal, has_new_peak = sampler.proposal(points, inv_temp)
            if not has_new_peak:
                break
        return continued(sampler, points, inv_temp, proposal, draws)


def continued(
    sampler: Sampler, points: Points, inv_temp: float, proposal: Mixture, draws: int
) -> tuple[Array, Array]:
    """The positions, as (population, draw, dimension), and the mode of each."""
    with np.errstate(all="ignore"):
        for size in (max(RUNG_DRAWS, draws // 4), draws):  # the first lets the new jumps settle
            points = sampler.renewed(points, inv_temp, proposal, size)
        labels = modes.labels(
            tempered(sampler.target, inv_temp), proposal, points.position, points.density(inv_temp)
        )
    return sampler.by_population(points.position)[:, :draws], sampler.by_population(labels)[
        :, :draws
    ]
