"""What a study can measure on each fit."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import xarray as xr

from slt_stan import arguments, estimators
from slt_stan.families.simulation import Simulation
from slt_stan.results import Errors, InputError

Measurement = Callable[[xr.DataTree, Simulation], Any]
Wanted = str | Measurement | Sequence[str | Measurement] | Mapping[str, str | Measurement]

FREE_ENERGY, LLC = "free_energy", "llc"
OWN_JOBS = (FREE_ENERGY, LLC)  # each samples for itself, and takes the place of a temperature


@dataclass(frozen=True)
class Quantity:
    columns: tuple[str, ...]
    measure: Measurement
    only_at_wbic: bool = False
    totals_suffice: bool = False
    on_test_data: bool = False
    is_builtin: bool = True


def _errors(kind: str, errors: Errors) -> dict[str, Any]:
    return {f"bayes_{kind}": errors.bayes, f"gibbs_{kind}": errors.gibbs}


def _both_forms(found: Any) -> dict[str, Any]:
    return {LLC: found, "llc_slope": found.slope}


def _builtin(name: str) -> Quantity:
    of_fit: dict[str, Callable[[xr.DataTree], Any]] = {
        "wbic": estimators.wbic,
        "corrected_wbic": lambda fit: estimators.wbic(fit, corrected=True),
        "rlct": estimators.rlct,
        "rlct_variance": lambda fit: estimators.rlct(fit, "variance"),
        "waic": estimators.waic,
        "loo": estimators.loo,
        "functional_variance": estimators.functional_variance,
        "singular_fluctuation": estimators.singular_fluctuation,
        FREE_ENERGY: lambda estimate: estimate,
    }
    others = (LLC, "training_errors", "generalization_errors")
    if arguments.one_of("Each quantity", name, (*of_fit, *others)) == LLC:
        return Quantity((LLC, "llc_slope"), lambda found, _: _both_forms(found))
    if name in of_fit:
        cheap = name in ("wbic", "rlct", "rlct_variance")
        return Quantity((name,), lambda fit, _: of_fit[name](fit), name.endswith("wbic"), cheap)
    kind = name.removesuffix("_errors")

    def measure(fit: xr.DataTree, simulated: Simulation) -> dict[str, Any]:
        if kind == "training":
            return _errors(kind, estimators.training_errors(fit, simulated.true_log_lik))
        return _errors(kind, estimators.generalization_errors(fit, *simulated))

    return Quantity((f"bayes_{kind}", f"gibbs_{kind}"), measure, on_test_data=kind != "training")


def has_own_job(name: str, quantity: Quantity) -> bool:
    return quantity.is_builtin and name in OWN_JOBS


def resolve(wanted: Wanted) -> dict[str, Quantity]:
    """Built-in names, and users' functions of (fit, simulation)."""
    if isinstance(wanted, Mapping):
        named = list(wanted.items())
    else:
        items = [wanted] if isinstance(wanted, str) or callable(wanted) else list(wanted)
        named = [
            (item if isinstance(item, str) else getattr(item, "__name__", "<lambda>"), item)
            for item in items
        ]
    if not named or len(dict(named)) < len(named) or "<lambda>" in dict(named):
        raise InputError(
            "Give each quantity once, under a name, as in "
            'quantities={"spread": lambda fit, simulation: ...}.'
        )
    resolved = {}
    for name, item in named:
        if callable(item) and name != FREE_ENERGY:
            resolved[name] = Quantity((name,), item, is_builtin=False)
        elif item == name:
            resolved[name] = _builtin(name)
        else:
            raise InputError(
                f"The quantity {name!r} must be a function, or a built-in one under its own name."
            )
    return resolved
