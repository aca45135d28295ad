"""The reference density of a program, against which every form of it that runs is checked.

It is the interpreter's, with the optimiser off. That can still be wrong, so it counts only where a
plain walk of the program gives the same values, and finite differences give the same gradient.
"""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from slt_stan.core import Array
from slt_stan.engines import choice
from slt_stan.engines.audit import Comparison, Places
from slt_stan.engines.optimiser import Optimiser
from slt_stan.engines.protocol import Density, Refused
from slt_stan.engines.source import Source
from slt_stan.language.printer import text_of
from slt_stan.language.syntax import SOLVERS
from slt_stan.results import InputError, StanError
from slt_stan.split.walkable import write_walkable

_STEPS = np.array([1e-4, 1e-5])  # of the finite differences, which count only where both agree
_STEPS_AGREE, _SLOPE_ROOM = 1e-3, 1e-2  # as shares of a typical slope
_ROUNDING = 100 * np.finfo(float).eps  # of a log density that is a long sum


class Misread(Refused):
    """The interpreter gives this program a wrong density, even with its optimiser off."""


def find_density(
    source: Source, data: Mapping[str, Any], places: Places, *, checks_gradient: bool = True
) -> Density:
    """Return the density at the places. Raises Refused where the interpreter cannot give it."""
    positions = places.positions
    if positions is None:
        raise Refused("the parameters have no unconstrained form")
    walked = _walk(source, data, positions)
    direction = np.random.default_rng(0).normal(size=positions.shape)
    direction /= np.linalg.norm(direction, axis=1, keepdims=True)
    steps = [0, *_STEPS, *-_STEPS] if checks_gradient else [0]
    with_neighbours = np.vstack([positions + step * direction for step in steps])
    failures, rejected_everywhere = list[Refused](), None
    # Loops that are kept and loops that are unrolled each go wrong in ways of their own.
    for optimiser in (Optimiser.off(choice.interpreted_size(source, data)), Optimiser("minimal")):
        unoptimised = Source(source.name, source.text, optimiser)
        try:
            values, gradients = choice.verbatim_density(unoptimised, data, with_neighbours)
        except Refused as refusal:
            failures.append(refusal)
            continue
        values = values.reshape(len(steps), -1)
        density = Density(values[0], gradients[: len(positions)])
        if walked is not None and not _agrees_with_walk(source, density, walked):
            failures.insert(0, Misread("its density differs from a plain walk of the program"))
        elif checks_gradient and _has_wrong_slope(density, direction, *np.split(values[1:], 2)):
            failures.insert(0, Misread("its gradient differs from finite differences"))
        elif np.isfinite(density.value).any():
            return density
        else:
            rejected_everywhere = density
    if rejected_everywhere is None:
        raise failures[0]
    return rejected_everywhere


def try_density(source: Source, data: Mapping[str, Any], places: Places) -> Density | None:
    """Return the density at the places, or None where the interpreter cannot give it.

    The places may be draws. Those can lie so near a bound that rounding makes the density a
    staircase, so finite differences are left to the random points at which a route is chosen.
    """
    try:
        return find_density(source, data, places, checks_gradient=False)
    except Refused:
        return None


def find_or_compile(source: Source, data: Mapping[str, Any], places: Places) -> Density:
    """Return the density at the places, from CmdStan where the interpreter cannot give it."""
    return try_density(source, data, places) or find_compiled(source, data, places)


def find_compiled(source: Source, data: Mapping[str, Any], places: Places) -> Density:
    """Return the density at the places from CmdStan, which needs no second opinion."""
    return places.density(choice.choose("cmdstan", source, data).engine.bind(source, data, 0, 1))


def _walk(source: Source, data: Mapping[str, Any], positions: Array) -> Array | None:
    """Return the log density by a plain walk, or None if that cannot be made."""
    interpreter = choice.frugal_interpreter()
    try:
        walkable, total = _write_walk(source)
        values = interpreter.bind(walkable, data, 0, 1).outputs(positions)[total]
        log_jacobian = interpreter.bind(source.up_to("parameters"), data, 0, 1).density(positions)
    except (InputError, StanError):
        return None
    return np.asarray(values + log_jacobian.value) if np.isfinite(values).any() else None


@functools.lru_cache(maxsize=64)
def _write_walk(source: Source) -> tuple[Source, str]:
    program, total = write_walkable(source.parsed(), choice.complaint)
    text = text_of(program)
    if said := choice.complaint(text):
        raise Refused(said)
    return Source(source.name, text, Optimiser("looped")), total


def _agrees_with_walk(source: Source, density: Density, walked: Array) -> bool:
    """Return whether the two are equal, up to the constants that `~` drops."""
    kept = np.ones(len(walked), bool)
    if SOLVERS.search(source.text):  # with no gradients it takes other steps, and may fail
        kept = np.isfinite(walked)
    compare = Comparison.of(source, density).at(kept)
    return compare.equal(density.value[kept], walked[kept], up_to_constant=True)


def _has_wrong_slope(density: Density, direction: Array, ahead: Array, behind: Array) -> bool:
    """Return whether central differences agree with each other, and mostly not with the gradient.

    `ahead` and `behind` hold the log density at each step along the direction, as (step, place).
    """
    with np.errstate(all="ignore"):
        coarse, fine = (ahead - behind) / (2 * _STEPS[:, None])
        slope = np.vecdot(density.gradient, direction)
        # A random direction sees this much of each element of the gradient.
        scale = np.abs(fine) + np.sqrt((density.gradient**2).mean(axis=1))
        rounding = _ROUNDING * np.abs(density.value) / _STEPS[-1]
        is_smooth = np.abs(coarse - fine) < _STEPS_AGREE * scale
        is_off = np.abs(fine - slope) > _SLOPE_ROOM * scale + rounding
    # Stan's own gradients of some tails are approximations, which can be far off at a few places.
    return bool((is_smooth & is_off).sum() > is_smooth.sum() / 2)
