"""The constant that normalises a program's prior, where it can be read from the program."""

import functools
from collections.abc import Callable

import numpy as np

from slt_stan.core import Array
from slt_stan.engines import choice
from slt_stan.engines.source import Source
from slt_stan.language.printer import text_of
from slt_stan.models.protocol import Program
from slt_stan.results import InputError, StanError
from slt_stan.split import normalised

_PROBES = 64


def read(program: Program, prior: Callable[[Array], tuple[Array, Array]]) -> float | None:
    """The program with all constants must differ from the prior by one, near and far."""
    if not program.prior or not (source := _normalised(program.prior)):
        return None
    data, rng = program.data_at(0.0), np.random.default_rng(0)
    try:
        bound = choice.choose("stanli", source, data).engine.bind(source, data, 0, 1)
        probes = rng.normal(size=(_PROBES, bound.dimension()))
        far = np.arange(_PROBES // 2)
        probes[far, rng.integers(probes.shape[1], size=len(far))] *= 10 ** rng.uniform(
            0, 4, len(far)
        )
        exact = bound.density(probes).value
    except (InputError, StanError):
        return None
    usable = np.isfinite(exact) & (np.abs(exact) < 1e9)
    gaps = prior(probes[usable])[0] - exact[usable] if usable.sum() >= 8 else np.array([np.nan])
    closest = gaps[np.abs(exact[usable]).argmin()] if len(gaps) > 1 else np.nan
    holds = np.isfinite(closest) and np.allclose(gaps, closest, rtol=0, atol=1e-5)
    return float(closest) if holds else None


@functools.lru_cache(maxsize=64)
def _normalised(prior: Source) -> Source | None:
    program = normalised.written(prior.parsed(), choice.complaint)
    return Source(prior.name, text_of(program)) if program else None
