"""How free energies and Bayes factors move with the priors."""

import dataclasses
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from slt_stan import arguments, progress, resources
from slt_stan.core import Measured
from slt_stan.free_energies.ladder import Ladder
from slt_stan.free_energies.result import FreeEnergy
from slt_stan.report import Report, Reported, Section
from slt_stan.results import Estimate, InputError
from slt_stan.selection import common_measure, comparability, criteria
from slt_stan.selection import matching_priors as matching
from slt_stan.selection.reweighting import Move, Reweighter

# By the prior's label, its scale or value, and whether that is a scale; and then by model.
Moves = dict[tuple[Hashable, float, bool], dict[Hashable, Move]]

_UNMOVED = Move(Measured(0.0, 0.0), False, ())


class Sensitivity(Reported, pd.DataFrame):  # type: ignore[misc]
    """A DataFrame that prints its conclusion above, and its warnings in full below."""

    def report(self) -> Report:
        """Return the conclusion, the numbers, and each warning once."""
        numbers = pd.DataFrame(self).drop(columns=["warnings", "free_energy_mcse", "is_scale"])
        return Report([Section([self.conclusion()], numbers, shows_index=False)], self.notes())

    def conclusion(self) -> str:
        """Return the sentences that say which prior matters most, and which were not varied."""
        return str(self.attrs.get("conclusion", ""))

    def notes(self) -> tuple[str, ...]:
        """Return each warning once."""
        return tuple(dict.fromkeys(line for cell in self["warnings"] for line in cell.splitlines()))


def prior_sensitivity(
    results: Any,
    *,
    scales: Sequence[float] = (0.25, 0.5, 2, 4),
    data: Mapping[str, Sequence[float]] | None = None,
    priors: Sequence[Any] | Mapping[Any, Any] | None = None,
    show_progress: bool = True,
) -> pd.DataFrame:
    """How free energies, and the Bayes factors between them, move when one prior changes.

    results: a free energy, or several by name. A prior that they share changes in all at once.
    scales: each prior is made this many times as wide. Many of them give a curve.
    data: other values for hyperparameters that are passed as data, as in {"prior_sd": [1, 10]}.
    priors: only those of these parameters, such as "b[2]". A mapping gives them names of your own.
    """
    free_energies = _check_results(results)
    factors = [arguments.positive("Each scale", scale) for scale in np.ravel(scales).tolist()]
    values = {key: np.ravel(given).tolist() for key, given in (data or {}).items()}
    supplied = _supply_what_lacks(free_energies)
    with progress.shown(show_progress), resources.one_thread(), np.errstate(all="ignore"):
        reweighters = {name: Reweighter(result) for name, result in free_energies.items()}
        programs = {name: each.program for name, each in reweighters.items()}
        if priors is None:
            changes, not_varied = matching.find_changes(programs) if factors else ({}, [])
        else:
            changes, not_varied = matching.find_named_changes(programs, priors), []
        moves = _measure_moves(reweighters, changes, factors, values)
    return _make_table(supplied, moves, not_varied)


def _check_results(results: Any) -> dict[Any, FreeEnergy]:
    """Return the free energies by name. Raise unless they are of the same observations."""
    named = dict(results) if isinstance(results, Mapping) else {"model": results}
    named = {k: r.free_energy() if isinstance(r, Ladder) else r for k, r in named.items()}
    if not named or not all(isinstance(result, FreeEnergy) for result in named.values()):
        raise InputError(
            "results must be what slt.free_energy returned, or several by name. select gives "
            'them beside its table, with criterion="free_energy" and return_fits=True.'
        )
    comparability.require_same_observations({k: r.attrs for k, r in named.items()}, needs_n=False)
    return named


def _supply_what_lacks(results: Mapping[Any, FreeEnergy]) -> dict[Hashable, Estimate]:
    """Return the free energies on the footing of a ranking. Raise if they have none."""
    attrs = {name: result.attrs for name, result in results.items()}
    ladders = {name: result.ladder for name, result in results.items()}
    footing = common_measure.find_footing(attrs, criteria.bind_unmeasured(ladders))
    supplied = {}
    for name, result in results.items():
        share = 1 - float(result.attrs.get("fraction", 0))
        each = common_measure.supply(result, footing.lacks[name], share)
        doubts = (*each.warnings, *footing.doubts.get(name, ()))
        supplied[name] = dataclasses.replace(each, warnings=doubts)
    return supplied


def _measure_moves(
    reweighters: Mapping[Hashable, Reweighter],
    changes: Mapping[Hashable, matching.Change],
    scales: Sequence[float],
    values: Mapping[str, Sequence[float]],
) -> Moves:
    """Return the moves under each scale of each prior, and each value of each hyperparameter."""
    takers = {key: [k for k, each in reweighters.items() if each.takes(key)] for key in values}
    unknown = sorted(key for key in values if not takers[key])
    if unknown:
        raise InputError(f"{unknown[0]!r} is not in the data of any of these models.")
    count = len(scales) * sum(map(len, changes.values()))
    count += sum(len(values[key]) * len(takers[key]) for key in values)
    if not count:
        raise InputError("No prior here has a width to scale. Name a hyperparameter with data=.")
    moves: Moves = {}
    with progress.bar("Changing priors", count) as advance:
        for label, change in changes.items():
            moves |= {(label, scale, True): {} for scale in scales}
            for name, densities in change.items():
                for scale, move in reweighters[name].widen(densities, scales):
                    moves[label, scale, True][name] = move
                    advance(1)
        for key, names in takers.items():
            for value in values[key]:
                moves[key, value, False] = {k: reweighters[k].set_value(key, value) for k in names}
                advance(len(names))
    return moves


def _make_table(
    results: Mapping[Hashable, Estimate], moves: Moves, not_varied: Sequence[str]
) -> Sensitivity:
    """Return the table of the moves, with its conclusion."""
    best = min(results, key=lambda name: results[name].value)
    table = Sensitivity(_list_rows(results, moves, best))
    table.attrs |= {
        "best": best,
        "not_varied": list(not_varied),
        "free_energies": {k: r.value for k, r in results.items()},
    }
    _add_conclusion(table)
    return table


def _list_rows(
    results: Mapping[Hashable, Estimate], moves: Moves, best: Hashable
) -> list[dict[str, Any]]:
    """Return a row for each change and model. Bayes factors are against the model `best`."""
    rows = []
    for (prior, value, is_scale), by_model in moves.items():
        of_best = by_model.get(best, _UNMOVED).shift
        for name, result in results.items():
            shift, was_refitted, warnings = by_model.get(name, _UNMOVED)
            row = {
                "prior": prior,
                "change": value,
                "is_scale": is_scale,
                "model": name,
                "free_energy": result.value + shift.value,
                "free_energy_mcse": math.hypot(result.mcse, shift.mcse),
                "shift": shift.value,
                "shift_mcse": shift.mcse,
            }
            if len(results) > 1:
                # Grouped so that the best model's own is exactly zero, and not a lead over itself.
                lead = results[best].value - result.value
                row["log_bayes_factor"] = lead + (of_best.value - shift.value)
                errors = result.mcse, shift.mcse, results[best].mcse, of_best.mcse
                row["log_bayes_factor_mcse"] = 0.0 if name == best else math.hypot(*errors)
            row["refitted"] = was_refitted
            row["warnings"] = "\n".join([*result.warnings, *warnings])
            rows.append(row)
    return rows


def _add_conclusion(table: Sensitivity) -> None:
    """Note in the table which prior matters most, and whether the best model keeps its lead."""
    best, free_energies = table.attrs["best"], table.attrs["free_energies"]
    has_rivals = len(free_energies) > 1
    effect = table["shift"]
    if has_rivals:
        before = free_energies[best] - table["model"].map(free_energies.get)
        effect = table["log_bayes_factor"] - before
    largest = table.loc[effect.abs().idxmax()]
    table.attrs["most_influential"] = largest["prior"]
    what = "log Bayes factor" if has_rivals else "free energy"
    conclusion = (
        f"`{largest['prior']}` matters most: it moves the {what} by up to "
        f"{effect.abs().max():.2f} nats."
    )
    if has_rivals:
        flips = list(map(str, table["prior"][table["log_bayes_factor"] > 0].unique()))
        if flips:
            conclusion += f" {best} loses its lead under a change of `{'`, `'.join(flips)}`."
        else:
            conclusion += f" {best} stays the best under every change that was tried."
    if table.attrs["not_varied"]:
        conclusion += f" Not varied: {'; '.join(table.attrs['not_varied'])}."
    table.attrs["conclusion"] = conclusion
