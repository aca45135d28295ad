"""Rank models: from finished fits, or from the data."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal, overload

import numpy as np
import pandas as pd

from slt_stan import arguments, estimators, progress, theory
from slt_stan.dataset import Data, Dataset
from slt_stan.engines import choice
from slt_stan.evidence.ladder import FreeEnergy, Ladder
from slt_stan.fitting import fits, sampling
from slt_stan.models.protocol import Model, NestedModel
from slt_stan.results import Estimate, InputError
from slt_stan.selection.jobs import Job, Routes
from slt_stan.selection.ranking import Ranking, rank

CRITERIA = ("wbic", "waic", "free_energy", "sbic")

Row = dict[str, Estimate | float]


def compare(results: Mapping[Any, Any], *, criterion: str = "wbic") -> pd.DataFrame:
    """Rank fits, free energies or ladders of the same observations, given by name; best first.

    criterion: "wbic" or "waic" for fits; "free_energy" or "wbic" for free energies and ladders.
    """
    arguments.one_of("criterion", criterion, CRITERIA[:3])
    _require_named(results, "results")
    sources = {name: _opened(result) for name, result in results.items()}
    attrs = {
        name: s.attrs if isinstance(s, Ladder) else s.tree.attrs for name, s in sources.items()
    }
    _require_same_observations(attrs, needs_n=criterion != "free_energy")
    if (
        criterion == "waic"
        and len({s.inv_temp for s in sources.values() if isinstance(s, fits.Fit)}) > 1
    ):
        raise InputError(
            "These fits are at different inverse temperatures, so their WAICs differ in kind."
        )
    return rank(
        {name: _row(name, source, criterion) for name, source in sources.items()}, criterion
    )


@overload
def select(
    models: Mapping[Any, Model],
    data: Data,
    *,
    criterion: str | Sequence[str] = ...,
    seed: int | None = ...,
    return_fits: Literal[False] = ...,
    **options: Any,
) -> pd.DataFrame: ...


@overload
def select(
    models: Mapping[Any, Model],
    data: Data,
    *,
    criterion: str | Sequence[str] = ...,
    seed: int | None = ...,
    return_fits: Literal[True],
    **options: Any,
) -> tuple[pd.DataFrame, dict[Any, Any]]: ...


def select(
    models: Mapping[Any, Model],
    data: Data,
    *,
    criterion: str | Sequence[str] = "wbic",
    seed: int | None = None,
    return_fits: bool = False,
    **options: Any,
) -> pd.DataFrame | tuple[pd.DataFrame, dict[Any, Any]]:
    """Fit the models, given by name, to the same data, and rank them; best first.

    criterion: "wbic", "waic", "free_energy" or "sbic". Several stand side by side, ranked by the
        first.
    return_fits: also return what was sampled for the first criterion that samples, by name.
    options: `engine` and the others of `sample`, or of `free_energy`.
    """
    _require_named(models, "models")
    criteria = list(dict.fromkeys([criterion] if isinstance(criterion, str) else criterion))
    for name in criteria or [""]:
        arguments.one_of("criterion", name, CRITERIA)
    dataset, seed = Dataset.of(data), arguments.seed_or_random(seed)
    with progress.shown(options.pop("show_progress", True)):
        problems = {name: sampling.bind(model, dataset) for name, model in models.items()}
        described = {
            name: fits.describe(models[name], problem, seed) for name, problem in problems.items()
        }
        _require_same_observations(described, needs_n=criteria != ["free_energy"])
        # Independent streams, so that the errors of two models' estimates add in squares.
        seeds = dict(
            zip(
                models,
                np.random.SeedSequence(seed).generate_state(len(models)).tolist(),
                strict=True,
            )
        )
        given = dict(options)
        inv_temp = given.pop("inv_temp", None)
        routes = Routes.of(given, has_evidence="free_energy" in criteria)
        jobs = {
            (name, which): _job(model, dataset, which, seeds[name], routes, inv_temp, return_fits)
            for which in criteria
            if which != "sbic"
            for name, model in models.items()
        }
        if not jobs and (options or return_fits):
            raise InputError(
                "sBIC samples nothing, so it takes no sampler options and has no fits to return."
            )
        cells = _sbic_cells(models, dataset, seed) if "sbic" in criteria else {}
        choice.prepare(job.choice for job in jobs.values())
        kept: dict[Hashable, Any] = {}
        with progress.bar("Fitting", len(jobs)) as advance:
            for (name, which), job in jobs.items():
                result = job.run()
                cells[name, which] = _row(name, _opened(result), which)
                if return_fits:
                    kept.setdefault(name, result)
                advance(1)
    rows = {
        name: {k: v for which in criteria for k, v in cells[name, which].items()} for name in models
    }
    table = rank(rows, criteria[0])
    table.attrs["seed"] = seed
    add_theory(table, models, dataset)
    return (table, kept) if return_fits else table


def _job(
    model: Model,
    data: Dataset,
    criterion: str,
    seed: int,
    routes: Routes,
    inv_temp: float | str | None,
    keep: bool,
) -> Job:
    if criterion == "free_energy":
        if inv_temp is not None:
            raise InputError("The free energy spans all temperatures. Leave out inv_temp.")
        return routes.evidence(model, data, seed)
    if criterion == "wbic" and inv_temp not in (None, "wbic"):
        raise InputError("WBIC sets its own inverse temperature, 1/log n. Leave out inv_temp.")
    inv_temp = "wbic" if criterion == "wbic" else 1.0 if inv_temp is None else inv_temp
    plan = routes.fit(model, data, seed, inv_temp, totals_suffice=criterion == "wbic" and not keep)
    if criterion == "waic" and plan.problem.log_lik is None:
        raise InputError(plan.problem.why_no_log_lik)
    return plan


def _opened(result: object) -> fits.Fit | Ladder:
    if isinstance(result, FreeEnergy):
        return result.ladder
    return result if isinstance(result, Ladder) else fits.Fit(result)


def _row(name: Hashable, source: fits.Fit | Ladder, criterion: str) -> Row:
    if isinstance(source, Ladder):
        if criterion == "waic":
            raise InputError(
                f"{name!r} is a free energy, which has no WAIC. Use a fit from slt.sample."
            )
        if criterion == "wbic":
            return {"wbic": source.wbic(), "rlct": source.rlct()}
        return {"free_energy": source.free_energy()}
    if criterion == "free_energy":
        raise InputError(
            f"{name!r} is a fit at one temperature. Get its free energy from "
            "slt.free_energy(model, data)."
        )
    if criterion == "waic":
        return {"waic": estimators.waic(source.tree)}
    wbic, rlct = estimators.wbic_of(source), estimators.rlct_of(source)
    if len(rlct.warnings) > len(source.warnings):  # the weights failed, as they do for a large λ
        rlct = estimators.rlct_of(source, "variance")
    return {"wbic": wbic, "rlct": rlct}


def _family(models: Mapping[Any, Model]) -> dict[Any, NestedModel] | None:
    """The models, if they are different sizes of one family and otherwise alike."""
    nested = {name: model for name, model in models.items() if isinstance(model, NestedModel)}
    if len({model.size for model in nested.values()}) < len(models):
        return None
    first = next(iter(nested.values()))
    return (
        nested
        if all(type(m) is type(first) and m.resized(first.size) == first for m in nested.values())
        else None
    )


def _sbic_cells(
    models: Mapping[Any, Model], data: Dataset, seed: int
) -> dict[tuple[Hashable, str], Row]:
    family = _family(models)
    if family is None:
        raise InputError(
            "sBIC needs different sizes of one nested family, such as ReducedRank, NormalMixture "
            "or FactorModel, with their other settings alike. For other models use "
            "slt.theory.sbic."
        )
    names = sorted(family, key=lambda name: family[name].size)
    nested = [family[name] for name in names]
    n = nested[0].bind(data).n or 0
    with progress.bar("Maximising", len(nested)) as advance:
        maxima: list[float] = []
        for model in nested:
            # A larger model contains the smaller ones, whatever its optimiser found.
            maxima.append(max([model.maximum_log_lik(data, seed), *maxima]))
            advance(1)
    sbic = theory.sbic(maxima, lambda i, j: nested[i].learning_coefficient(data, nested[j].size), n)
    return {
        (name, "sbic"): {
            "sbic": float(value),
            "bic": model.n_parameters(data) / 2 * float(np.log(n)) - best,
            "max_log_lik": best,
        }
        for name, model, value, best in zip(names, nested, sbic, maxima, strict=True)
    }


def add_theory(
    table: Ranking, models: Mapping[Any, Model], data: Dataset, true_size: int | None = None
) -> None:
    """Put the theoretical λ beside the estimate. By default the best model is taken as true."""
    if (family := _family(models)) is None:
        return
    table.attrs["sizes"] = {name: model.size for name, model in family.items()}
    if "rlct" in table:
        true_size = family[table.index[0]].size if true_size is None else true_size
        known = [family[name].learning_coefficient(data, true_size) for name in table.index]
        after = table.columns.get_loc("rlct_mcse") + 1
        table.insert(after, "rlct_theory", [float(value) for value in known])
        table.insert(after + 1, "assumed_true_size", true_size)
        table.attrs["rlct_is_bound"] = not all(value.exact for value in known)
        table.attrs["half_parameters"] = {
            name: model.n_parameters(data) / 2 for name, model in family.items()
        }


def _require_named(things: object, what: str) -> None:
    if not isinstance(things, Mapping) or not things:
        raise InputError(f"{what} must be a mapping from names to {what}, with at least one entry.")


def _require_same_observations(attrs: Mapping[Any, Mapping[Any, Any]], *, needs_n: bool) -> None:
    for key, fault in (
        (
            "observed_hash",
            "describe different observed values. Their likelihoods are comparable only on the "
            "same ones",
        ),
        ("n", "have different n. Their criteria are comparable only with the same n"),
    ):
        known = {name: found[key] for name, found in attrs.items() if key in found}
        first = next(iter(known), None)
        for name, value in known.items():
            if value != known[first] and (needs_n or key != "n"):
                detail = f" (it is {known[first]} and {value})" if key == "n" else ""
                raise InputError(f"{first!r} and {name!r} {fault}{detail}.")
