"""Check the further rewrites of a tempered program against the user's own, with no optimiser."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from slt_stan.core import Array
from slt_stan.engines import audit, choice
from slt_stan.engines.audit import Comparison, Places
from slt_stan.engines.protocol import Bound, Density
from slt_stan.engines.source import Source
from slt_stan.posterior.tempered import TemperedProgram
from slt_stan.program import reference
from slt_stan.results import StanError

_POINTS = 3
_STEP = 0.1  # a change of variables is linear in each element, so any step gives its slope
_MOST_FOR_DETERMINANT = 1500  # elements


def non_centred(
    program: TemperedProgram, changed: TemperedProgram, positions: Array
) -> TemperedProgram | None:
    """`changed`, if it is the same model in other coordinates at a few of these draws."""
    positions, data = _few(positions), program.data_at(1.0)
    declared = program.source.parsed().declared("parameters")

    def agrees(new: TemperedProgram) -> bool:
        assert program.prior and new.prior

        def original(at: Array) -> Array:
            values = _bind(new.prior or new.source, data).outputs(at)
            return _bind(program.source, data).unconstrain(
                {name: values[name] for name in declared if name in values}
            )

        moved = (np.abs(original(positions) - positions) > 1e-8).any(axis=0)
        starts, log_volumes = np.where(moved, 0.0, positions), np.full(len(positions), np.nan)
        for k in range(len(starts)) if moved.sum() <= _MOST_FOR_DETERMINANT else ():
            steps = np.zeros((1 + moved.sum(), len(moved)))
            steps[1:, moved] = _STEP * np.eye(moved.sum())
            ends = original(starts[k] + steps)[:, moved]
            jacobian = (ends[1:] - ends[0]).T / _STEP
            if np.isfinite(log_volume := np.linalg.slogdet(jacobian)[1]):
                log_volumes[k] = log_volume
                starts[k, moved] = np.linalg.solve(jacobian, positions[k, moved] - ends[0])
        places = original(starts)
        whole, prior = _reference(program, places), _plain(program.prior, data, places)
        ours, our_prior = (_bind(s, data).density(starts).value for s in (new.source, new.prior))
        compare, gained = Comparison.of(program.source, whole), our_prior - prior.value
        is_known = np.isfinite(log_volumes + prior.value)
        return (
            bool(np.isfinite(whole.value).any())
            and compare.equal(ours - gained, whole.value, up_to_constant=True)
            and np.allclose(gained[is_known], log_volumes[is_known], rtol=0, atol=1e-3)
        )

    return _on_agreeing_route(changed, agrees)


def widened(
    program: TemperedProgram,
    changed: TemperedProgram,
    width: str,
    positions: Array,
    *,
    is_moved: bool,
) -> TemperedProgram:
    """`changed` must be the user's at a `width` of 1, and at another differ in the prior alone.

    If its declared bounds move with the width, so do the points, and the latter is not checked.
    """
    positions = _few(positions)
    original = _reference(program, positions)

    def agrees(new: TemperedProgram) -> bool:
        assert new.prior and program.prior
        own, unit = (new.data_at(1.0) | {width: value} for value in (2.0, 1.0))
        whole, prior, whole_before, prior_before = (
            _bind(source, data).density(positions)
            for data in (own, unit)
            for source in (new.source, new.prior)
        )
        compare = Comparison.of(program.source, original, whole)
        is_same = (
            compare.same(whole_before, original)
            and compare.same(prior_before, _plain(program.prior, unit, positions))
            and compare.same(whole, _plain(new.source, own, positions))
        )
        shifts = whole.value - whole_before.value, prior.value - prior_before.value
        return is_same and (is_moved or compare.equal(*shifts, up_to_constant=True))

    if not (found := _on_agreeing_route(changed, agrees)):
        raise audit.our_fault(program.source.name, "with a prior widened, it is another model")
    return found


def is_log_likelihood(program: TemperedProgram, points: Mapping[str, Array], total: Array) -> bool:
    """Whether `total` is what the user's density has beyond its prior, at these parameters."""
    if not (program.original and program.prior) or program.prior_is_guess:
        return True  # a built-in family's is compared with NumPy in the tests
    data = program.data_at(1.0)
    places = Places(_bind(program.source, data).unconstrain(points))
    whole, prior = (
        reference.try_density(s, data, places) for s in (program.original, program.prior)
    )
    if not (whole and prior):
        return True
    kept = np.isfinite(whole.value)
    compare = Comparison.of(program.source, whole, prior).at(kept)
    return compare.equal(whole.value[kept] - prior.value[kept], total[kept], up_to_constant=True)


def _on_agreeing_route(
    changed: TemperedProgram, agrees: Callable[[TemperedProgram], bool]
) -> TemperedProgram | None:
    """With less optimisation, if that is what it takes. The first program keeps its own."""
    optimiser = dataclasses.replace(changed.source.optimiser)
    source, prior = (
        each and dataclasses.replace(each, optimiser=optimiser)
        for each in (changed.source, changed.prior)
    )
    assert source
    changed = dataclasses.replace(changed, source=source, prior=prior, original=None)
    is_interpreted = choice.is_interpreted(source, changed.data_at(1.0))
    while True:
        try:
            with np.errstate(all="ignore"):
                if agrees(changed):
                    return changed
        except (StanError, np.linalg.LinAlgError):
            pass
        if optimiser.level == "looped" or not is_interpreted:
            return None
        optimiser.lower("")


def _few(positions: Array) -> Array:
    return positions.take(np.linspace(0, len(positions) - 1, _POINTS).astype(int), axis=0)


def _reference(program: TemperedProgram, positions: Array) -> Density:
    return _plain(program.original or program.source, program.data_at(1.0), positions)


def _plain(source: Source, data: Mapping[str, Any], positions: Array) -> Density:
    found = reference.try_density(source, data, Places(positions))
    return found or _bind(source, data).density(positions)


def _bind(source: Source, data: Mapping[str, Any]) -> Bound:
    return choice.choose("auto", source, data).engine.bind(source, data, 0, 1)
