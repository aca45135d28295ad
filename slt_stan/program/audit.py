"""The one audit of every rewrite: its probes, and the reference density there.

A rewrite states which log density must equal which, by a `Comparison`, and words its own error.

The reference is the interpreter's density of the untouched program, with the optimiser off. That
can still be wrong, so it counts only where a plain walk of the program gives the same values, and
finite differences give the same gradient.
"""

import functools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from slt_stan.core import Array
from slt_stan.engines import choice
from slt_stan.engines.comparison import Comparison, Difference
from slt_stan.engines.optimiser import Optimiser
from slt_stan.engines.protocol import Bound, Density, Engine, Miscompiled, Refused
from slt_stan.engines.source import Source
from slt_stan.language.printer import text_of
from slt_stan.language.syntax import SOLVERS
from slt_stan.results import InputError, RunError
from slt_stan.split import solvers
from slt_stan.split.walkable import restore_constants, write_walkable

DROPS_CONSTANTS = re.compile(r"~|_lup[dm]f")
_ADDS_TO_TARGET = re.compile(r"\b(target|jacobian)\s*\+=")
_STEPS = np.array([1e-4, 1e-5])  # of the finite differences, which count only where both agree
_STEPS_AGREE, _SLOPE_TOLERANCE = 1e-3, 1e-2  # as shares of a typical slope
_SOLVER_MARGIN = 4  # on the largest error at the probes: each side has one, and so has a constant
_ROUNDING = 100 * np.finfo(float).eps  # of a log density that is a long sum


class Probes(NamedTuple):
    """A few values of the parameters. Not every program's can be had in both forms."""

    positions: Array | None  # unconstrained, (probe, dimension)
    points: dict[str, Array] | None = None  # as they are declared

    def evaluate(self, bound: Bound) -> Density:
        """Return the program's log density and its gradient at each probe."""
        if self.positions is not None:
            return bound.density(self.positions)
        assert self.points is not None
        return bound.density_of_points(self.points)


def draw_positions(count: int, dimension: int, radius: float = 1) -> Array:
    """Return uniform positions around the origin, (count, dimension), the same at every call."""
    return np.random.default_rng(0).uniform(-radius, radius, (count, dimension))


def pick_draws(draws: int, count: int = 3) -> Array:
    """Return the indices of at most `count` evenly spaced draws, the first and last among them."""
    return np.unique(np.linspace(0, draws - 1, count).astype(int))


def bind(engine: str, source: Source, data: Mapping[str, Any]) -> Bound:
    """Return the program with its data, as it runs when `engine` is asked for."""
    return choice.choose(engine, source, data).engine.bind(source, data, 0, 1)


class Misread(Refused):
    """The interpreter gives this program a wrong density, even with its optimiser off."""


def interpret_reference(
    source: Source, data: Mapping[str, Any], probes: Probes, *, is_thorough: bool = True
) -> Density:
    """Return the reference density at the probes. Raise Refused if the interpreter cannot.

    Its gradient and its constants are checked only if `is_thorough`.
    """
    positions = probes.positions
    if positions is None:
        raise Refused("the parameters have no unconstrained form")
    walked = _walk(source, data, positions)
    solver_error = measure_solver_error(source, data, positions)
    direction = np.random.default_rng(0).normal(size=positions.shape)
    direction /= np.linalg.norm(direction, axis=1, keepdims=True)
    steps = [0, *_STEPS, *-_STEPS] if is_thorough else [0]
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
        if walked is not None and _differs_from_walk(source, density, walked, solver_error):
            failures.insert(0, Misread("its density differs from a plain walk of the program"))
        elif is_thorough and _has_wrong_constant(unoptimised, data, positions, density, walked):
            failures.insert(0, Misread("its density differs from a plain walk by a constant"))
        elif is_thorough and _has_wrong_slope(density, direction, *np.split(values[1:], 2)):
            failures.insert(0, Misread("its gradient differs from finite differences"))
        elif np.isfinite(density.value).any():
            return density
        else:
            rejected_everywhere = density
    if rejected_everywhere is None:
        raise failures[0]
    return rejected_everywhere


def try_reference(source: Source, data: Mapping[str, Any], probes: Probes) -> Density | None:
    """Return the reference density at the probes, or None if the interpreter cannot give it.

    The probes may be draws. Those can lie so near a bound that rounding makes the density a
    staircase, so finite differences are left to the random probes at which a route is chosen.
    """
    try:
        return interpret_reference(source, data, probes, is_thorough=False)
    except Refused:
        return None


def find_reference(
    source: Source, data: Mapping[str, Any], probes: Probes, *, fallback: str
) -> Density:
    """Return the reference density or, failing that, the density on the engine `fallback`."""
    return try_reference(source, data, probes) or probes.evaluate(bind(fallback, source, data))


def measure_solver_error(source: Source, data: Mapping[str, Any], positions: Array | None) -> float:
    """Return the nats by which the user's tolerances let two solutions' log densities differ.

    A solver takes other steps when it also finds gradients, so its error is then another.
    """
    if positions is None or not SOLVERS.search(source.text):
        return 0.0
    tight = solvers.tighten(source.parse())
    if tight == source.parse():
        return 0.0
    rough, fine = (_walk(each, data, positions) for each in (source, source.rewritten(tight)))
    if rough is None or fine is None:
        return 0.0
    is_solved = np.isfinite(rough) & np.isfinite(fine)
    return _SOLVER_MARGIN * float(np.abs(rough[is_solved] - fine[is_solved]).max(initial=0))


def _walk(source: Source, data: Mapping[str, Any], positions: Array) -> Array | None:
    """Return the log density by a plain walk, or None if that cannot be made."""
    interpreter = choice.frugal_interpreter()
    try:
        walkable, total = _write_walk(source)
        values = interpreter.bind(walkable, data, 0, 1).outputs(positions)[total]
        log_jacobian = interpreter.bind(source.up_to("parameters"), data, 0, 1).density(positions)
    except (InputError, RunError):
        return None
    return np.asarray(values + log_jacobian.value) if np.isfinite(values).any() else None


@functools.lru_cache(maxsize=64)
def _write_walk(source: Source) -> tuple[Source, str]:
    """Return the program that adds up the log density in a variable, and that variable's name."""
    program, total = write_walkable(source.parse(), choice.complaint)
    text = text_of(program)
    complaint = choice.complaint(text)
    if complaint:
        raise Refused(complaint)
    return Source(source.name, text, Optimiser("looped")), total


def _differs_from_walk(
    source: Source, density: Density, walked: Array, solver_error: float
) -> Difference:
    """Return how the two disagree, beyond the constants that `~` drops."""
    comparison = Comparison.of(density, source=source).allow(solver_error)
    if SOLVERS.search(source.text):  # with no gradients it takes other steps, and may fail
        comparison = comparison.only(np.isfinite(walked))
    return comparison.differ(density, walked, up_to_constant=True)


def _has_wrong_constant(
    source: Source,
    data: Mapping[str, Any],
    positions: Array,
    density: Density,
    walked: Array | None,
) -> bool:
    """Return whether the program differs from the walk, once it too keeps every constant.

    Only what `target +=` adds can be wrong so: Stan leaves open which constants `~` keeps.
    """
    if walked is None or not _ADDS_TO_TARGET.search(source.text) or SOLVERS.search(source.text):
        return False
    if DROPS_CONSTANTS.search(source.text):
        source = source.rewritten(restore_constants(source.parse(), choice.complaint))
        try:
            density = choice.verbatim_density(source, data, positions)
        except Refused:
            return False
    return bool(Comparison.of(density).differ(density, walked))


def _has_wrong_slope(density: Density, direction: Array, ahead: Array, behind: Array) -> bool:
    """Return whether central differences agree with each other, and mostly not with the gradient.

    `ahead` and `behind` hold the log density at each step along the direction, as (step, probe).
    """
    with np.errstate(all="ignore"):
        coarse, fine = (ahead - behind) / (2 * _STEPS[:, None])
        slope = np.vecdot(density.gradient, direction)
        # A random direction sees this much of each element of the gradient.
        scale = np.abs(fine) + np.sqrt((density.gradient**2).mean(axis=1))
        rounding = _ROUNDING * np.abs(density.value) / _STEPS[-1]
        is_smooth = np.abs(coarse - fine) < _STEPS_AGREE * scale
        is_off = np.abs(fine - slope) > _SLOPE_TOLERANCE * scale + rounding
    # Stan's own gradients of some tails are approximations, which can be far off at a few probes.
    return bool((is_smooth & is_off).sum() > is_smooth.sum() / 2)


def retreat(engine: Engine, source: Source, fault: str) -> RunError:
    """Return the error that starts a job again with less optimisation, or ends it on CmdStan."""
    if choice.is_compiled(engine):
        return blame_rewrite(source.name, fault)
    source.optimiser.lower(blame_interpreter(fault))
    return Miscompiled(source.optimiser.why_lowered)


def blame_interpreter(fault: str) -> str:
    """Return the reason that the user is given for a slower route."""
    return f"{fault}; that fault is ours or the interpreter's, and not your program's"


def blame_rewrite(name: str, fault: str) -> RunError:
    """Return the error for a fault that no other route avoids."""
    return RunError(
        f"slt_stan cannot run {name} faithfully: {fault}. The fault is ours and not your "
        "program's, so please report it with the program. Writing the same model another way will "
        "probably avoid it."
    )
