"""How free energies and Bayes factors move with the priors."""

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
from slt_stan.results import InputError
from slt_stan.selection import comparability
from slt_stan.selection import priors as matching
from slt_stan.selection.reweighting import Moved, Reweighter

_UNMOVED = Moved(Measured(0.0, 0.0), False, ())


class Sensitivity(Reported, pd.DataFrame):  # type: ignore[misc]
    """A DataFrame that prints its conclusion above, and its warnings in full below."""

    def report(self) -> Report:
        """Return the conclusion, the numbers, and each warning once."""
        numbers = pd.DataFrame(self).drop(columns=["warnings", "free_energy_mcse", "is_scale"])
        return Report([Section([self.conclusion()], numbers, shows_index=False)], self.notes())

    def conclusion(self) -> str:
        return str(self.attrs.get("conclusion", ""))

    def notes(self) -> tuple[str, ...]:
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
    named = dict(results) if isinstance(results, Mapping) else {"model": results}
    found = {k: r.free_energy() if isinstance(r, Ladder) else r for k, r in named.items()}
    if not found or not all(isinstance(result, FreeEnergy) for result in found.values()):
        raise InputError(
            "results must be what slt.free_energy returned, or several by name. select gives "
            'them beside its table, with criterion="free_energy" and return_fits=True.'
        )
    comparability.require_same_observations({k: r.attrs for k, r in found.items()}, needs_n=False)
    factors = [arguments.positive("Each scale", scale) for scale in np.ravel(scales).tolist()]
    values = {key: np.ravel(given).tolist() for key, given in (data or {}).items()}
    moves: dict[tuple[Hashable, float, bool], dict[Hashable, Moved]] = {}
    with progress.shown(show_progress), resources.one_thread(), np.errstate(all="ignore"):
        workers = {name: Reweighter(result) for name, result in found.items()}
        programs = {name: worker.program for name, worker in workers.items()}
        if priors is None:
            changes, left = matching.every(programs) if factors else ({}, [])
        else:
            changes, left = matching.chosen(programs, priors), []
        takers = {key: [k for k, worker in workers.items() if worker.takes(key)] for key in values}
        if unknown := sorted(key for key in values if not takers[key]):
            raise InputError(f"{unknown[0]!r} is not in the data of any of these models.")
        count = len(factors) * sum(map(len, changes.values()))
        count += sum(len(values[key]) * len(takers[key]) for key in values)
        if not count:
            raise InputError(
                "No prior here has a width to scale. Name a hyperparameter with data=."
            )
        with progress.bar("Changing priors", count) as advance:
            for label, change in changes.items():
                moves |= {(label, scale, True): {} for scale in factors}
                for name, densities in change.items():
                    for scale, moved in workers[name].widened(densities, factors):
                        moves[label, scale, True][name] = moved
                        advance(1)
            for key, value in [(k, v) for k, own in values.items() for v in own]:
                moves[key, value, False] = {
                    k: workers[k].with_value(key, value) for k in takers[key]
                }
                advance(len(takers[key]))
    return _table(found, moves, left)


def _table(
    results: Mapping[Hashable, FreeEnergy],
    moves: Mapping[tuple[Hashable, float, bool], Mapping[Hashable, Moved]],
    left: Sequence[str],
) -> Sensitivity:
    best, rows = min(results, key=lambda name: results[name].value), []
    for (prior, value, is_scale), moved in moves.items():
        of_best = moved.get(best, _UNMOVED).shift
        for name, result in results.items():
            shift, was_refitted, warnings = moved.get(name, _UNMOVED)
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
            rows.append(
                row
                | {"refitted": was_refitted, "warnings": "\n".join([*result.warnings, *warnings])}
            )
    table = Sensitivity(rows)
    table.attrs |= {
        "best": best,
        "not_varied": list(left),
        "free_energies": {k: r.value for k, r in results.items()},
    }
    effect = table["shift"]
    if len(results) > 1:
        before = results[best].value - table["model"].map(table.attrs["free_energies"].get)
        effect = table["log_bayes_factor"] - before
    largest = table.loc[effect.abs().idxmax()]
    table.attrs["most_influential"] = largest["prior"]
    what = "log Bayes factor" if len(results) > 1 else "free energy"
    conclusion = (
        f"`{largest['prior']}` matters most: it moves the {what} by up to "
        f"{effect.abs().max():.2f} nats."
    )
    if len(results) > 1:
        flips = list(map(str, table["prior"][table["log_bayes_factor"] > 0].unique()))
        conclusion += (
            f" {best} loses its lead under a change of `{'`, `'.join(flips)}`."
            if len(flips)
            else f" {best} stays the best under every change that was tried."
        )
    if left:
        conclusion += f" Not varied: {'; '.join(left)}."
    table.attrs["conclusion"] = conclusion
    return table
