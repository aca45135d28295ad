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
    """One thing to measure, and what it needs of a fit."""

    columns: tuple[str, ...]  # the names of its rows in the study's table
    measure: Measurement
    only_at_wbic: bool = False
    totals_suffice: bool = False  # it needs no pointwise log likelihood
    on_test_data: bool = False
    is_builtin: bool = True


def _name_errors(kind: str, errors: Errors) -> dict[str, Any]:
    """Return the Bayes and Gibbs errors under their names in the table."""
    return {f"bayes_{kind}": errors.bayes, f"gibbs_{kind}": errors.gibbs}


def _name_llc_forms(llc: Any) -> dict[str, Any]:
    """Return the local learning coefficient and its slope form, under their names in the table."""
    return {LLC: llc, "llc_slope": llc.slope}


def _make_builtin(name: str) -> Quantity:
    """Return the built-in quantity of this name. Raise if there is none."""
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
        return Quantity((LLC, "llc_slope"), lambda llc, _: _name_llc_forms(llc))
    if name in of_fit:
        totals_suffice = name in ("wbic", "rlct", "rlct_variance")
        return Quantity(
            (name,),
            lambda fit, _: of_fit[name](fit),
            only_at_wbic=name.endswith("wbic"),
            totals_suffice=totals_suffice,
        )
    kind = name.removesuffix("_errors")

    def measure(fit: xr.DataTree, simulated: Simulation) -> dict[str, Any]:
        if kind == "training":
            return _name_errors(kind, estimators.training_errors(fit, simulated.true_log_lik))
        return _name_errors(kind, estimators.generalization_errors(fit, *simulated))

    return Quantity((f"bayes_{kind}", f"gibbs_{kind}"), measure, on_test_data=kind != "training")


def has_own_job(name: str, quantity: Quantity) -> bool:
    """Tell whether a quantity samples for itself, and is not measured on a fit."""
    return quantity.is_builtin and name in OWN_JOBS


def resolve(wanted: Wanted) -> dict[str, Quantity]:
    """Return the quantities by name, from built-in names and functions of (fit, simulation)."""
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
            resolved[name] = _make_builtin(name)
        else:
            raise InputError(
                f"The quantity {name!r} must be a function, or a built-in one under its own name."
            )
    return resolved
