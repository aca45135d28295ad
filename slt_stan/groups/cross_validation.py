"""Each unit's leave-one-out loss: by reweighting, and by a refit where the weights fail."""

import math
import sys
from dataclasses import dataclass

import numpy as np

from slt_stan.core import Array, leave_one_out
from slt_stan.doubts import Code, Doubt
from slt_stan.groups import mending
from slt_stan.groups.units import Units
from slt_stan.results import MachineError, SltError

_OVER_BUDGET = (
    f"Refitting them takes more than the budget of {mending.BUDGET:,} draws. Pass refit=True to "
    "lift it, or use a likelihood with heavier tails."
)


@dataclass(frozen=True)
class Validated:
    """The losses, with how each was had and what is to be said of them."""

    losses: Array
    mcse: float  # of their sum
    log_predictive: Array  # of each unit, under the whole posterior
    pareto_k: Array
    max_pareto_k: float
    is_refitted: Array
    doubts: list[Doubt]
    notes: list[str]


def validate(units: Units, inv_temp: float, refit: bool | None) -> Validated:
    """Return the losses. `refit` is as `loo` takes it."""
    psis = leave_one_out.losses(units.blocks(), units.shape, inv_temp)
    limit = leave_one_out.max_pareto_k(math.prod(units.shape))
    has_failed = ~(psis.pareto_k <= limit)
    # Weights that only seem to hold are no better, where a unit keeps a parameter of its own.
    can_afford_all = len(has_failed) * mending.LEAST_DRAWS <= mending.BUDGET
    needs_all = units.are_tied and (can_afford_all if refit is None else refit)
    if not needs_all:
        units.refuse_tied_groups()
    is_wanted = (has_failed | needs_all) & (refit is not False)

    losses, is_refitted = psis.losses.copy(), np.zeros(len(has_failed), bool)
    error, doubts, remedy = psis.total.mcse, [], units.remedy
    if is_wanted.any():
        sets = _find_equal_units(units, is_wanted, psis.pareto_k)
        results, remedy = _refit(units, [equal[0] for equal in sets], refit)
        errors = []
        for equal, mended in zip(sets, results, strict=False):
            if mended:
                losses[equal], is_refitted[equal] = mended.loss.value, True
                errors.append(len(equal) * mended.loss.mcse)
                doubts += [d.about(f"Without {units.name_unit(equal[0])}") for d in mended.doubts]
        if errors:
            others = leave_one_out.losses(units.blocks(is_refitted), units.shape, inv_temp)
            error = math.hypot(others.total.mcse, *errors)

    if not is_refitted.all():
        units.refuse_tied_groups(remedy if is_wanted.any() else "")
        doubts += units.doubts
    left = np.flatnonzero(has_failed & ~is_refitted)
    if len(left):
        text = (
            f"{len(left)} of {len(losses)} {units.kind} sway the posterior too much to be left out "
            f"by reweighting (Pareto k up to {np.nanmax(psis.pareto_k[left]):.2f}; the first is "
            f"{units.name_unit(left[0])}). {remedy}"
        )
        doubts.append(Doubt(Code.INFLUENTIAL_OBSERVATIONS, text))
    notes = []
    if is_refitted.any():
        why = "their effects cannot be integrated out" if needs_all else "reweighting failed"
        notes.append(
            f"{is_refitted.sum()} of {len(losses)} {units.kind} were left out by refitting, since "
            f"{why}."
        )
    return Validated(
        losses, error, psis.log_predictive, psis.pareto_k, limit, is_refitted, doubts, notes
    )


def _find_equal_units(units: Units, is_wanted: Array, pareto_k: Array) -> list[list[int]]:
    """Return the wanted units in sets with the same terms, which one refit serves. Worst first."""
    sets: dict[int, list[int]] = {}
    first = 0
    for block in units.blocks():
        for column in np.flatnonzero(is_wanted[first : first + block.shape[1]]).tolist():
            sets.setdefault(hash(tuple(block[:, column].tolist())), []).append(first + column)
        first += block.shape[1]
    return sorted(sets.values(), key=lambda equal: -pareto_k[equal[0]])


def _refit(
    units: Units, numbers: list[int], refit: bool | None
) -> tuple[list[mending.Mended | None], str]:
    """Return the refits of as many of these units as there are, and the advice for the others."""
    if not refit and not units.can_be_refitted:
        return [], units.remedy
    if not refit and len(numbers) * mending.LEAST_DRAWS > mending.BUDGET:
        return [], _OVER_BUDGET
    try:
        results = units.refit(numbers, sys.maxsize if refit else mending.BUDGET)
    except SltError as why:
        if refit or isinstance(why, MachineError):
            raise
        return [], f"They could not be refitted. {why}"
    if len(results) < len(numbers):
        return results, _OVER_BUDGET
    return results, (
        "Refitting failed too, as it does if the posterior without one is improper. Narrow the "
        "priors, or use a likelihood with heavier tails."
    )
