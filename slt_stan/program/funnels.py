"""Find a centred hierarchy whose neck no sampler can enter, and give it other coordinates."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from slt_stan.core import Array
from slt_stan.engines import choice
from slt_stan.engines.protocol import Bound
from slt_stan.inference.target import LogDensity, thinned
from slt_stan.posterior.tempered import TemperedProgram
from slt_stan.program import extreme_shapes, rewrites
from slt_stan.split import centring

_DRAWS = 2000
# An element's posterior sd over its prior's: from which chains move slowly however many elements
# there are, and from which a centred hierarchy is measurably wrong, by 0.02 nats or more.
_LOOSE, _HARMFUL = 0.6, 0.72
_DEEP = 9  # nats by which the data must disfavour a scale of zero, for the neck to hold nothing
_NECK = -0.3  # a correlation: in a funnel, the prior pulls hardest where the elements lie closest
_MEDIAN_OF_NORMAL = 0.674  # of its absolute value


def opened(
    program: TemperedProgram, bound: Bound, prior: LogDensity, positions: Array
) -> TemperedProgram:
    """With each hierarchy non-centred that these draws hold only loosely."""
    for hold in list(_holds(program, bound, prior, positions)):
        if hold.looseness > _LOOSE or hold.depth < _DEEP:
            changed = _not_centred(
                hold.parameter, extreme_shapes.cap_shapes(program, hold.parameter)
            )
            program = (
                changed and rewrites.check_non_centred(program, changed, positions)
            ) or program
    return program


def harmful(
    program: TemperedProgram, bound: Bound, prior: LogDensity, positions: Array
) -> list[str]:
    holds = _holds(program, bound, prior, positions)
    return [hold.parameter for hold in holds if hold.looseness > _HARMFUL and hold.has_neck]


class _Hold(NamedTuple):
    parameter: str
    looseness: float
    depth: float
    has_neck: bool


def _holds(
    program: TemperedProgram, bound: Bound, prior: LogDensity, positions: Array
) -> Iterator[_Hold]:
    """Judged by the prior's gradient, whose size is 1 over its width in any family."""
    if not program.prior or not (names := centring.hierarchies(program.prior.parsed())):
        return
    positions = thinned(positions, _DRAWS)
    pulls, size = prior(positions)[1], positions.shape[1]
    nudged = bound.constrain(np.vstack([np.zeros(size), np.eye(size)]))
    for name in filter(nudged.__contains__, names):
        axes = (nudged[name][1:] != nudged[name][0]).reshape(size, -1).any(axis=1)
        # Under a `multiplier=` that is a parameter, it is non-centred already.
        spec = program.prior.parsed().declared("parameters")[name].type
        is_scaled = spec and "multiplier" in dict(spec.constraints)
        if axes.sum() < 2 or (is_scaled and axes.sum() > nudged[name][0].size):
            continue
        own, pull = positions[:, axes], np.abs(pulls[:, axes])
        # Apart from what moves them all, as an intercept does.
        own = own - own.mean(axis=1, keepdims=True)
        looseness = np.median(own.std(axis=0)) * np.median(pull) / _MEDIAN_OF_NORMAL
        with np.errstate(all="ignore"):
            correlation = np.corrcoef(np.log(np.linalg.norm([own, pull], axis=2)))[0, 1]
            ratio = looseness**-2  # of the elements' own estimates' variance to their errors'
            depth = (axes.sum() - 1) / 2 * (ratio - 1 - np.log(ratio))
        yield _Hold(name, looseness, depth, correlation < _NECK)


def _not_centred(parameter: str, program: TemperedProgram) -> TemperedProgram | None:
    assert program.prior
    sources = program.prior, program.source
    found = centring.not_centred(
        parameter, sources[0].parsed(), sources[1].parsed(), choice.complaint
    )
    if not found:
        return None
    prior, whole = (source.rewritten(new) for source, new in zip(sources, found, strict=True))
    if choice.complaint(prior.text) or choice.complaint(whole.text):
        return None
    return dataclasses.replace(program, source=whole, prior=prior)
