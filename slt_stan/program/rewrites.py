"""What a non-centred program and one with a widened prior must satisfy."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from slt_stan.core import Array
from slt_stan.engines import choice
from slt_stan.engines.comparison import Comparison, Difference
from slt_stan.engines.protocol import Density
from slt_stan.engines.source import Source
from slt_stan.posterior.tempered import TemperedProgram
from slt_stan.program import audit
from slt_stan.program.audit import Probes
from slt_stan.results import RunError

_STEP = 0.1  # a change of variables is linear in each element, so any step gives its slope
_LEAST_MOVE = 1e-8  # a coordinate that changes by less has only been rounded
_MOST_FOR_DETERMINANT = 1500  # elements, since its cost grows as their cube
_VOLUME_TOLERANCE = 1e-3  # nats, since the Jacobian is found by differences


def check_non_centred(
    program: TemperedProgram, changed: TemperedProgram, positions: Array
) -> TemperedProgram | None:
    """Return `changed` if it is the same model in other coordinates at a few of these draws.

    Its prior must gain the log Jacobian of the change, and its whole density the same.
    """
    positions, data = positions[audit.pick_draws(len(positions))], program.data_at(1.0)
    declared = program.source.parse().find_declarations("parameters")

    def differ(new: TemperedProgram) -> Difference:
        assert program.prior and new.prior

        def to_centred(new_positions: Array) -> Array:
            values = audit.bind("auto", new.prior or new.source, data).outputs(new_positions)
            parameters = {name: values[name] for name in declared if name in values}
            return audit.bind("auto", program.source, data).unconstrain(parameters)

        new_positions, log_volumes = _invert(to_centred, positions)
        centred = to_centred(new_positions)
        whole = _find_reference(program.original or program.source, data, centred)
        prior = _find_reference(program.prior, data, centred)
        new_whole = audit.bind("auto", new.source, data).density(new_positions)
        new_prior = audit.bind("auto", new.prior, data).density(new_positions)
        if not np.isfinite(whole.value).any():
            return "support"
        gained = new_prior.value - prior.value
        densities = Comparison.of(whole, source=program.source)
        volumes = Comparison(_VOLUME_TOLERANCE).only(np.isfinite(log_volumes + prior.value))
        difference = densities.differ(new_whole.value - gained, whole, up_to_constant=True)
        return difference or volumes.differ(gained, log_volumes)

    return _find_agreeing_route(changed, differ)


def _invert(change: Callable[[Array], Array], positions: Array) -> tuple[Array, Array]:
    """Return what `change` maps to these positions, and its log Jacobian there or NaN."""
    is_moved = (np.abs(change(positions) - positions) > _LEAST_MOVE).any(axis=0)
    sources, log_volumes = np.where(is_moved, 0.0, positions), np.full(len(positions), np.nan)
    if is_moved.sum() > _MOST_FOR_DETERMINANT:
        return sources, log_volumes
    steps = np.zeros((1 + is_moved.sum(), len(is_moved)))
    steps[1:, is_moved] = _STEP * np.eye(is_moved.sum())
    for k, position in enumerate(positions):
        ends = change(sources[k] + steps)[:, is_moved]
        jacobian = (ends[1:] - ends[0]).T / _STEP
        log_volume = np.linalg.slogdet(jacobian)[1]
        if np.isfinite(log_volume):
            log_volumes[k] = log_volume
            sources[k, is_moved] = np.linalg.solve(jacobian, position[is_moved] - ends[0])
    return sources, log_volumes


def check_widened(
    program: TemperedProgram,
    changed: TemperedProgram,
    width: str,
    positions: Array,
    *,
    is_moved: bool,
) -> TemperedProgram:
    """Return `changed`, or raise unless the data variable `width` changes its prior alone.

    At a width of 1 it must be the user's program. If its declared bounds move with the width, so
    do the points, and the likelihood at another width is not checked.
    """
    positions = positions[audit.pick_draws(len(positions))]
    original = _find_reference(program.original or program.source, program.data_at(1.0), positions)

    def differ(new: TemperedProgram) -> Difference:
        assert new.prior and program.prior
        wide, unit = (new.data_at(1.0) | {width: value} for value in (2.0, 1.0))
        wide_whole, wide_prior, whole, prior = (
            audit.bind("auto", source, data).density(positions)
            for data in (wide, unit)
            for source in (new.source, new.prior)
        )
        comparison = Comparison.of(original, wide_whole, source=program.source)
        compare = functools.partial(comparison.differ, up_to_constant=True)
        shifts = wide_whole.value - whole.value, wide_prior.value - prior.value
        return (
            compare(whole, original)
            or compare(prior, _find_reference(program.prior, unit, positions))
            or compare(wide_whole, _find_reference(new.source, wide, positions))
            or ("" if is_moved else compare(*shifts))
        )

    agreeing = _find_agreeing_route(changed, differ)
    if not agreeing:
        raise audit.blame_rewrite(program.source.name, "with a prior widened, it is another model")
    return agreeing


def _find_agreeing_route(
    changed: TemperedProgram, differ: Callable[[TemperedProgram], Difference]
) -> TemperedProgram | None:
    """Return `changed` with the most optimisation at which it does not differ, if there is any.

    It gets a copy of the optimiser, so the program that it was written from keeps its level.
    """
    assert changed.prior
    optimiser = dataclasses.replace(changed.source.optimiser)
    source = dataclasses.replace(changed.source, optimiser=optimiser)
    prior = dataclasses.replace(changed.prior, optimiser=optimiser)
    changed = dataclasses.replace(changed, source=source, prior=prior, original=None)
    is_interpreted = choice.is_interpreted(source, changed.data_at(1.0))
    while True:
        with contextlib.suppress(RunError, np.linalg.LinAlgError), np.errstate(all="ignore"):
            if not differ(changed):
                return changed
        if optimiser.level == "looped" or not is_interpreted:
            return None
        optimiser.lower("")


def _find_reference(source: Source, data: Mapping[str, Any], positions: Array) -> Density:
    """Return the reference or, as that is not worth a compile, the density as the program runs."""
    return audit.find_reference(source, data, Probes(positions), fallback="auto")
