"""Watanabe's singular learning theory for Stan: WBIC, the RLCT, the free energy and more."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from slt_stan import experiments, plots, theory, truths
    from slt_stan.estimators import (
        functional_variance,
        generalization_errors,
        rlct,
        singular_fluctuation,
        training_errors,
        waic,
        wbic,
    )
    from slt_stan.evidence.climb import free_energy
    from slt_stan.evidence.ladder import open_ladder
    from slt_stan.fitting.fits import from_log_lik
    from slt_stan.fitting.sampling import sample
    from slt_stan.models.exp_network import ExpNetwork
    from slt_stan.models.factor_model import FactorModel
    from slt_stan.models.normal_mixture import NormalMixture
    from slt_stan.models.reduced_rank import ReducedRank
    from slt_stan.models.stan_model import StanModel
    from slt_stan.results import Estimate, InputError, StanError
    from slt_stan.selection.choosing import compare, select
    from slt_stan.studies.run import study
    from slt_stan.studies.summary import summarize

__all__ = [
    "Estimate",
    "ExpNetwork",
    "FactorModel",
    "InputError",
    "NormalMixture",
    "ReducedRank",
    "StanError",
    "StanModel",
    "compare",
    "experiments",
    "free_energy",
    "from_log_lik",
    "functional_variance",
    "generalization_errors",
    "open_ladder",
    "plots",
    "rlct",
    "sample",
    "select",
    "singular_fluctuation",
    "study",
    "summarize",
    "theory",
    "training_errors",
    "truths",
    "waic",
    "wbic",
]

# Names load on first use, so that `slt-stan --help` does not wait for pandas and ArviZ.
_HOMES = {
    "estimators": (
        "functional_variance",
        "generalization_errors",
        "rlct",
        "singular_fluctuation",
        "training_errors",
        "waic",
        "wbic",
    ),
    "evidence.climb": ("free_energy",),
    "evidence.ladder": ("open_ladder",),
    "fitting.fits": ("from_log_lik",),
    "models.exp_network": ("ExpNetwork",),
    "models.factor_model": ("FactorModel",),
    "models.normal_mixture": ("NormalMixture",),
    "models.reduced_rank": ("ReducedRank",),
    "models.stan_model": ("StanModel",),
    "results": ("Estimate", "InputError", "StanError"),
    "fitting.sampling": ("sample",),
    "selection.choosing": ("compare", "select"),
    "studies.run": ("study",),
    "studies.summary": ("summarize",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version("slt-stan")
        if name not in __all__:
            raise AttributeError(f"module 'slt_stan' has no attribute {name!r}")
        for home, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"slt_stan.{home}"), name)
        return importlib.import_module(f"slt_stan.{name}")


def __dir__() -> list[str]:
    return __all__
