"""The best fits of a twin: by the posterior, and by the likelihood alone."""

from typing import NamedTuple

import numpy as np

from slt_stan import resources
from slt_stan.core import Array
from slt_stan.inference import peaks
from slt_stan.inference.target import LogDensity
from slt_stan.models.batch.twin import Twin

_STARTS, _POLISHED = 40, 8


class Maximum(NamedTuple):
    log_lik: float
    position: Array


def of_posterior(twin: Twin, seed: int) -> Maximum:
    with resources.one_thread(), np.errstate(all="ignore"):
        starts = twin.starts(_STARTS, np.random.default_rng(seed))
        best = _climbed(twin, starts, 1.0, 150)[:1]
    return Maximum(float(twin.likelihood(best)[0][0]), best[0])


def of_likelihood(twin: Twin, seed: int) -> Maximum | None:
    """The best local maximum that is no collapse onto a point. None if there is none."""
    with resources.one_thread(), np.errstate(all="ignore"):
        ends = twin.starts(_STARTS, np.random.default_rng(seed))
        # A trace of the prior keeps the early steps from the edges, where a climb would stall.
        ends = _climbed(twin, ends, 0.01, 100)
        ends = ends[~twin.has_collapsed(ends)]
        _, unlike = np.unique(-twin.likelihood(ends)[0].round(2), return_index=True)
        for first in range(0, len(unlike), _POLISHED):
            some = _climbed(twin, ends[unlike[first : first + _POLISHED]], 0.0, 300)
            if len(some := some[~twin.has_collapsed(some)]):
                return Maximum(float(twin.likelihood(some[:1])[0][0]), some[0])
    return None


def _climbed(twin: Twin, starts: Array, share: float, steps: int) -> Array:
    """Highest first."""
    scale = np.ones(twin.layout.dimension)
    return peaks.climb(_with_prior(twin, share), starts, scale, steps).position


def _with_prior(twin: Twin, share: float) -> LogDensity:
    def density(positions: Array) -> tuple[Array, Array]:
        (total, slope), (prior, pull) = twin.likelihood(positions), twin.prior(positions)
        return total + share * prior, slope + share * pull

    return density if share else twin.likelihood
