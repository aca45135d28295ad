"""Find a centred hierarchy whose neck no sampler can enter, and give it other coordinates."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from slt_stan.core import Array
from slt_stan.engines import choice
from slt_stan.engines.protocol import Bound
from slt_stan.inference.target import LogDensity, thin
from slt_stan.posterior.tempered import TemperedProgram
from slt_stan.program import extreme_shapes, rewrites
from slt_stan.split import centring

_MOST_DRAWS = 2000
# An element's posterior sd over its prior's: from which chains move slowly however many elements
# there are, and from which a centred hierarchy is measurably wrong, by 0.02 nats or more.
_LOOSE, _HARMFUL = 0.6, 0.72
_DEEP = 9  # nats by which the data must disfavour a scale of zero, for the neck to hold nothing
_NECK = -0.3  # a correlation: in a funnel, the prior pulls hardest where the elements lie closest
_LEAST_ELEMENTS = 2  # a single one has no spread to measure
_MEDIAN_OF_NORMAL = 0.674  # of its absolute value


def non_centre(
    program: TemperedProgram, bound: Bound, prior: LogDensity, positions: Array
) -> TemperedProgram:
    """Return the program with each hierarchy non-centred that these draws hold only loosely."""
    for hierarchy in list(_measure_hierarchies(program, bound, prior, positions)):
        if hierarchy.looseness > _LOOSE or hierarchy.depth < _DEEP:
            capped = extreme_shapes.cap_shapes(program, hierarchy.parameter)
            changed = _write_non_centred(hierarchy.parameter, capped)
            if changed:
                program = rewrites.check_non_centred(program, changed, positions) or program
    return program


def find_harmful(
    program: TemperedProgram, bound: Bound, prior: LogDensity, positions: Array
) -> list[str]:
    """Return the parameters in whose funnels these draws must have lost some mass."""
    hierarchies = _measure_hierarchies(program, bound, prior, positions)
    return [each.parameter for each in hierarchies if each.looseness > _HARMFUL and each.has_neck]


class _Hierarchy(NamedTuple):
    """How firmly the data hold the elements of a centred parameter."""

    parameter: str
    looseness: float  # an element's posterior sd over its prior's
    depth: float  # nats by which the data disfavour a scale of zero
    has_neck: bool


def _measure_hierarchies(
    program: TemperedProgram, bound: Bound, prior: LogDensity, positions: Array
) -> Iterator[_Hierarchy]:
    """Yield each centred hierarchy, as these posterior draws show it."""
    names = centring.hierarchies(program.prior.parse()) if program.prior else ()
    if not (program.prior and names):
        return
    positions = thin(positions, _MOST_DRAWS)
    gradients, dimension = prior(positions)[1], positions.shape[1]
    nudged = bound.constrain(np.vstack([np.zeros(dimension), np.eye(dimension)]))
    for name in names:
        if name not in nudged:
            continue
        # These are the coordinates that move the parameter.
        axes = (nudged[name][1:] != nudged[name][0]).reshape(dimension, -1).any(axis=1)
        # Under a `multiplier=` that is a parameter, it is non-centred already.
        spec = program.prior.parse().find_declarations("parameters")[name].type
        is_scaled = spec and "multiplier" in dict(spec.constraints)
        if axes.sum() < _LEAST_ELEMENTS or (is_scaled and axes.sum() > nudged[name][0].size):
            continue
        yield _measure_hierarchy(name, positions[:, axes], gradients[:, axes])


def _measure_hierarchy(name: str, elements: Array, gradients: Array) -> _Hierarchy:
    """Return one hierarchy from its draws and the prior's gradients there, both (draw, element).

    The size of that gradient is 1 over the prior's width, in any family.
    """
    pulls = np.abs(gradients)
    # What moves all the elements, as an intercept does, is no part of their spread.
    deviations = elements - elements.mean(axis=1, keepdims=True)
    looseness = np.median(deviations.std(axis=0)) * np.median(pulls) / _MEDIAN_OF_NORMAL
    with np.errstate(all="ignore"):
        correlation = np.corrcoef(np.log(np.linalg.norm([deviations, pulls], axis=2)))[0, 1]
        ratio = looseness**-2  # of the variance of the elements' estimates to that of their errors
        depth = (elements.shape[1] - 1) / 2 * (ratio - 1 - np.log(ratio))
    return _Hierarchy(name, looseness, depth, correlation < _NECK)


def _write_non_centred(parameter: str, program: TemperedProgram) -> TemperedProgram | None:
    """Return the program with this parameter non-centred, unchecked, or None if it cannot be."""
    assert program.prior
    written = centring.not_centred(
        parameter, program.prior.parse(), program.source.parse(), choice.complaint
    )
    if not written:
        return None
    prior, whole = program.prior.rewritten(written[0]), program.source.rewritten(written[1])
    if choice.complaint(prior.text) or choice.complaint(whole.text):
        return None
    return dataclasses.replace(program, source=whole, prior=prior)
