"""Rank models: from finished fits, or from the data."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, Literal, overload

import numpy as np
import pandas as pd

from slt_stan import arguments, estimators, progress, router
from slt_stan.catalogue import FAMILY_NAMES
from slt_stan.dataset import Data, Dataset
from slt_stan.draws import fits
from slt_stan.engines import choice
from slt_stan.families.protocol import NestedModel
from slt_stan.free_energies.ladder import Ladder
from slt_stan.free_energies.result import FreeEnergy
from slt_stan.posterior.base import Model, Posterior, bind
from slt_stan.results import Estimate, InputError, SltError
from slt_stan.selection import comparability, improper, nested
from slt_stan.selection.ranking import DoubtsByModel, Ranking, Row, rank
from slt_stan.selection.wsbic import wsbic
from slt_stan.settings import Settings

PREDICTIVE: dict[str, Callable[..., Estimate]] = {"waic": estimators.waic, "loo": estimators.loo}
OF_MAXIMA = ("sbic", "wsbic")
OF_RESULTS = ("wbic", *PREDICTIVE, "free_energy")
CRITERIA = (*OF_RESULTS, *OF_MAXIMA)


def compare(
    results: Mapping[Any, Any],
    *,
    criterion: str | None = None,
    groups: Any = None,
    refit: bool = False,
) -> pd.DataFrame:
    """Rank fits, free energies or ladders of the same observations, given by name; best first.

    criterion: for fits "wbic" (the default), "waic" or "loo"; for free energies and ladders
        "free_energy" or "wbic". The default is the first, with WBIC beside it if their other
        temperatures have been sampled.
    groups: for "waic" and "loo", as they take it.
    refit: for "loo", as it takes it.
    """
    _require_named(results, "results")
    sources = {name: _opened(result) for name, result in results.items()}
    ladders = {name: s for name, s in sources.items() if isinstance(s, Ladder)}
    default = "free_energy" if len(ladders) == len(sources) else "wbic"
    chosen = arguments.one_of("criterion", default if criterion is None else criterion, OF_RESULTS)
    if groups is not None and chosen == "wbic":
        raise InputError(
            'For WBIC, groups= belongs to the fit: slt.sample(..., inv_temp="wbic", groups=...). '
            'Compare such fits without it, or name the criterion "loo" or "waic".'
        )
    _require_use_of(groups, refit, [chosen])
    attrs = {name: _attributes(source) for name, source in sources.items()}
    comparability.require_same_observations(attrs, needs_n=chosen != "free_energy")
    if chosen == "free_energy":
        comparability.require_same_fraction(attrs)
        comparability.require_same_improper(attrs)
    views = {name: s for name, s in sources.items() if isinstance(s, fits.Fit)}
    if chosen in PREDICTIVE and len({view.inv_temp for view in views.values()}) > 1:
        raise InputError(
            "These fits are at different inverse temperatures, so their predictions differ in kind."
        )
    rows = {name: _row(name, source, chosen, groups, refit) for name, source in sources.items()}
    if (
        criterion is None
        and chosen == "free_energy"
        and all(each.has_rungs for each in ladders.values())
    ):
        with contextlib.suppress(InputError):  # WBIC needs n, and a rung at 1/log n
            beside = {name: _wbic_beside(ladder) for name, ladder in ladders.items()}
            rows = {name: row | beside[name] for name, row in rows.items()}
    bias = comparability.of_wbic(views) if chosen == "wbic" and not ladders else {}
    if not (subjects := _subjects(sources)):
        return _ranked(rows, chosen, attrs, bias)
    models, first = {name: model for name, (model, _) in subjects.items()}, next(iter(subjects))
    data, seed = subjects[first][1], int(attrs[first]["seed"])
    table = _ranked(rows, chosen, attrs, bias, nested.doubts(models, data, rows, chosen, seed))
    nested.add_sizes(table, models)
    return table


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

    data: one data set, or one for each model under its name. The observed values must be the same.
    criterion: "wbic", "waic", "loo", "free_energy", "sbic" or "wsbic". Several stand side by side,
        ranked by the first.
    return_fits: also return what was sampled for the first criterion that samples, by name.
    options: `engine` and the others of `sample`, or of `free_energy`; `refit` of `loo`; and
        `groups`, which makes groups the observations of "loo", "waic" and "wbic".
    """
    _require_named(models, "models")
    criteria = list(dict.fromkeys([criterion] if isinstance(criterion, str) else criterion))
    for name in criteria or [""]:
        arguments.one_of("criterion", name, CRITERIA)
    datasets, groups = _for_each(models, data), options.pop("groups", None)
    dataset, refit = next(iter(datasets.values())), options.pop("refit", False)
    is_shared = all(each is dataset for each in datasets.values())
    _require_use_of(groups, refit, criteria)
    of_maxima = [which for which in criteria if which in OF_MAXIMA]
    if of_maxima and not is_shared:
        raise InputError("sBIC is for nested models of one data set. Give just one.")
    show_progress = options.pop("show_progress", True)
    if criteria == of_maxima and (return_fits or (options and criteria == ["sbic"])):
        raise InputError(
            "sBIC samples nothing, so it takes no sampler options. Neither it nor WsBIC has fits "
            "to return."
        )
    inv_temp = options.pop("inv_temp", None)
    settings = Settings.of(options, seed, for_free_energy="free_energy" in criteria)
    seed = settings.seed
    with progress.shown(show_progress):
        posteriors = _bind_all(models, datasets)
        described = {name: fits.describe(each, seed) for name, each in posteriors.items()}
        comparability.require_same_observations(described, needs_n=criteria != ["free_energy"])
        window = improper.Window()
        if "free_energy" in criteria and not settings.fraction:
            window = improper.window(posteriors, settings)
        if window.names:
            posteriors = _bind_all(window.bounded(models), datasets)
        # A user's own priors may be wide, and the check of WBIC's bias needs their parameters.
        checks_bias = criteria[0] == "wbic" and "free_energy" not in criteria and len(models) > 1
        checks_bias &= not any(posterior.is_vetted for posterior in posteriors.values())
        keep = return_fits or checks_bias
        # Independent streams, so that the errors of two models' estimates add in squares.
        seeds = np.random.SeedSequence(seed).generate_state(len(models)).tolist()
        routes = {}
        for which in (which for which in criteria if which not in OF_MAXIMA):
            for (name, posterior), own_seed in zip(posteriors.items(), seeds, strict=True):
                with _about(name, models):
                    own = settings.replace(seed=own_seed)
                    routes[name, which] = _route(posterior, own, which, inv_temp, groups, keep)
        cells: dict[tuple[Hashable, str], Row] = {}
        doubts: list[DoubtsByModel] = []
        if of_maxima:
            maxima = nested.Maxima(models, dataset, seed)
            for which in of_maxima:
                by_model, of_criterion = (
                    maxima.sbic() if which == "sbic" else wsbic(maxima, settings)
                )
                cells |= {(name, which): row for name, row in by_model.items()}
                doubts.append(of_criterion)
            if not routes:
                doubts.append({name: each.doubts for name, each in posteriors.items()})
        choice.prepare(route.choice for route in routes.values())
        kept: dict[Hashable, Any] = {}
        with progress.bar("Fitting", len(routes)) as advance:
            for (name, which), route in routes.items():
                with _about(name, models):
                    result = route.run()
                cells[name, which] = _row(name, _opened(result), which, groups, refit)
                if keep:
                    kept.setdefault(name, window.marked(result))
                advance(1)
    rows = {
        name: {k: v for which in criteria for k, v in cells[name, which].items()} for name in models
    }
    if criteria[0] == "free_energy" and settings.fraction:
        fraction = {"fraction": settings.fraction}
        described = {name: attrs | fraction for name, attrs in described.items()}
    bias = (
        comparability.of_wbic({k: fits.Fit(fit) for k, fit in kept.items()}) if checks_bias else {}
    )
    if is_shared:
        doubts.append(nested.doubts(models, dataset, rows, criteria[0], seed))
    table = _ranked(rows, criteria[0], described, bias, *doubts)
    improper.without_free_energies(table, window.names)
    table.attrs["seed"] = seed
    if is_shared:
        nested.add_theory(table, models, dataset)
    return (table, kept) if return_fits else table


@contextlib.contextmanager
def _about(name: Hashable, models: Mapping[Any, Model]) -> Iterator[None]:
    """Say which of several programs an error concerns. Sizes of one family share their faults."""
    try:
        yield
    except SltError as error:
        if len(models) > 1 and not isinstance(models[name], NestedModel):
            error.args = (f"[{name}] {error}",)
        raise


def _bind_all(models: Mapping[Any, Model], datasets: Mapping[Any, Dataset]) -> dict[Any, Posterior]:
    posteriors = {}
    for name, model in models.items():
        with _about(name, models):
            posteriors[name] = bind(model, datasets[name])
    return posteriors


def _route(
    posterior: Posterior,
    settings: Settings,
    criterion: str,
    inv_temp: float | str | None,
    groups: Any,
    is_kept: bool,
) -> router.Route[Any]:
    """Return the route to the fit or the free energy that one criterion needs of one model."""
    if criterion == "free_energy":
        if inv_temp is not None:
            raise InputError("The free energy spans all temperatures. Leave out inv_temp.")
        return router.route_free_energy(posterior, settings)
    if criterion in PREDICTIVE:
        posterior.require_terms()
        return router.route_fit(
            posterior, settings.replace(inv_temp=1.0 if inv_temp is None else inv_temp)
        )
    if inv_temp not in (None, "wbic"):
        raise InputError("WBIC sets its own inverse temperature, 1/log n. Leave out inv_temp.")
    totals_only = not (is_kept or settings.pointwise)
    return router.route_fit(
        posterior, settings.replace(inv_temp="wbic", groups=groups, totals_only=totals_only)
    )


def _opened(result: object) -> fits.Fit | Ladder:
    if isinstance(result, FreeEnergy):
        return result.ladder
    if isinstance(result, Estimate):
        raise InputError(
            f"compare takes the fits themselves, not their {result.name}. Name the criterion, as "
            'in slt.compare(fits, criterion="loo", groups=...).'
        )
    return result if isinstance(result, Ladder) else fits.Fit(result)


def _attributes(source: fits.Fit | Ladder) -> Mapping[Any, Any]:
    return source.attrs if isinstance(source, Ladder) else source.tree.attrs


def _for_each(models: Mapping[Any, Model], data: Any) -> dict[Any, Dataset]:
    if isinstance(data, list | tuple):
        raise InputError(
            f"Give each model's data under its name, as in {{{next(iter(models))!r}: data, ...}}."
        )
    kinds = Mapping | pd.DataFrame | str | os.PathLike
    named = [
        name for name in models if isinstance(data, Mapping) and isinstance(data.get(name), kinds)
    ]
    # A built-in model's x and y may be frames too, and a model might be called x or y.
    if not named or (
        len(named) < len(data) and all(isinstance(data[k], pd.DataFrame) for k in named)
    ):
        return dict.fromkeys(models, Dataset.of(data))
    if missing := [name for name in models if name not in named]:
        raise InputError(f"data holds a data set for {named[0]!r}, but none for {missing[0]!r}.")
    return {name: Dataset.of(data[name]) for name in models}


def _ranked(
    rows: Mapping[Hashable, Row],
    criterion: str,
    attrs: comparability.Attributes,
    *doubts: DoubtsByModel,
) -> Ranking:
    of_priors = comparability.of_priors(attrs) if criterion == "free_energy" else {}
    table = rank(rows, criterion, comparability.of_observations(attrs), of_priors, *doubts)
    improper.without_free_energies(
        table, json.loads(next(iter(attrs.values())).get("improper", "{}"))
    )
    if criterion == "free_energy" and (fraction := next(iter(attrs.values())).get("fraction")):
        table.attrs["fraction"] = float(fraction)
    return table


def _wbic_beside(ladder: Ladder) -> Row:
    """Return WBIC and λ without their warnings, since the ranking does not rest on them."""
    estimates = {"wbic": ladder.wbic(), "rlct": ladder.rlct()}
    return {name: dataclasses.replace(each, warnings=()) for name, each in estimates.items()}


def _row(
    name: Hashable,
    source: fits.Fit | Ladder,
    criterion: str,
    groups: Any = None,
    refit: bool = False,
) -> Row:
    if criterion in PREDICTIVE:
        tree = source.free_energy().fit if isinstance(source, Ladder) else source.tree
        more = {"refit": refit} if criterion == "loo" else {}
        return {criterion: PREDICTIVE[criterion](tree, groups=groups, **more)}
    if isinstance(source, Ladder):
        if criterion == "wbic":
            return {"wbic": source.wbic(), "rlct": source.rlct()}
        return {"free_energy": source.free_energy()}
    if criterion == "free_energy":
        raise InputError(
            f"{name!r} is a fit at one temperature. Get its free energy from "
            "slt.free_energy(model, data)."
        )
    return {"wbic": estimators.wbic_of(source), "rlct": estimators.steadiest_rlct(source)}


def _subjects(sources: Mapping[Any, fits.Fit | Ladder]) -> dict[Any, tuple[Model, Dataset]]:
    """The model and data behind each, if all are of one built-in family and still know theirs."""
    kinds = {_attributes(source).get("model") for source in sources.values()}
    if len(kinds) > 1 or not kinds <= FAMILY_NAMES:
        return {}
    try:
        known = {
            name: (source.free_energy() if isinstance(source, Ladder) else source).model_and_data()
            for name, source in sources.items()
        }
    except InputError:
        return {}
    inputs = {
        fits.observed_hash([np.asarray(data["x"], float)] if "x" in data else [])
        for _, data in known.values()
    }
    return known if len(inputs) == 1 else {}


def _require_named(things: object, what: str) -> None:
    if not isinstance(things, Mapping) or not things:
        raise InputError(f"{what} must be a mapping from names to {what}, with at least one entry.")


def _require_use_of(groups: Any, refit: bool, criteria: Sequence[str]) -> None:
    if groups is not None and not {"wbic", *PREDICTIVE} & set(criteria):
        raise InputError('groups= is for the criteria "waic", "loo" and "wbic".')
    if arguments.flag("refit", refit) and "loo" not in criteria:
        raise InputError('refit= is for the criterion "loo".')
