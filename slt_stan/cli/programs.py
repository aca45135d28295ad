"""The commands that take users' own Stan programs."""

import itertools
import json
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import slt_stan as slt
from slt_stan.arguments import seed_or_random
from slt_stan.cli.common import (
    EVIDENCE_FLAGS,
    SAMPLER_FLAGS,
    given,
    json_rows,
    print_json,
    print_ranking,
    warn,
)
from slt_stan.results import Estimate, InputError

_OVERRIDES = ("n", "likelihood", "prior", "log_lik", "inv_temp", "include_paths")


def _model(args: Namespace) -> "slt.StanModel":
    model = slt.StanModel(args.program, observed=args.observed, **given(args, *_OVERRIDES))
    return model.given(*args.given)


def _save_plot(draw: Callable[..., Any], result: Any, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 4), layout="constrained")
    draw(result, ax=figure.subplots())
    figure.savefig(path.expanduser(), dpi=150)


def fit(args: Namespace) -> int:
    from slt_stan.dataset import Dataset

    model = _model(args)
    if args.show:
        text = model.tempered_source if args.show == "source" else model.explain(args.data)
        print(json.dumps({args.show: text}) if args.json else text.rstrip())
        return 0
    wants_priors = args.prior_sensitivity or args.priors
    wants_evidence = args.free_energy or args.draws or wants_priors or args.fraction
    if given(args, *EVIDENCE_FLAGS) and not wants_evidence:
        raise InputError("--method, --precision and --max-draws need --free-energy.")
    data, seed = Dataset(args.data), seed_or_random(args.seed)
    n, options = model.bind(data).observations.n, given(args, "sampler", *SAMPLER_FLAGS)
    estimates: dict[str, Estimate] = {}
    extras: dict[str, Any] = {}
    if wants_evidence:  # first, since it may refuse the model
        found = slt.free_energy(
            model, data, seed=seed, fit=args.draws, **options, **given(args, *EVIDENCE_FLAGS)
        )
        estimates["free_energy"], extras = (
            found,
            {"method": found.method, **given(args, "fraction")},
        )
    if not args.draws and (not wants_evidence or (n or 0) >= 3):  # the free energy needs no n
        draws = slt.sample(model, data, inv_temp="wbic", seed=seed, pointwise=False, **options)
        estimates = {"wbic": slt.wbic(draws), "rlct": slt.rlct(draws), **estimates}
    checks = model.check(data, seed=seed, **given(args, "engine")) if args.check else []
    table = slt.prior_sensitivity(found, priors=args.priors) if wants_priors else None
    warnings = list(dict.fromkeys(text for each in estimates.values() for text in each.warnings))
    if args.json:
        numbers: dict[str, Any] = dict.fromkeys(["wbic", "wbic_mcse", "rlct", "rlct_mcse"])
        for name, estimate in estimates.items():
            numbers |= {name: estimate.value, f"{name}_mcse": estimate.mcse}
        if table is not None:
            extras["prior_sensitivity"] = table.to_dict("records")
        split = {"likelihood": model.likelihood, "prior": model.prior, "checks": checks}
        print_json({"n": n, **numbers, **extras, "seed": seed, **split, "warnings": warnings})
    else:
        print(model.report(data).as_text(with_warnings=False), *checks, f"Seed {seed}.", sep="\n")
        print(*(estimate.without_warnings() for estimate in estimates.values()), sep="\n")
        if table is not None:
            print(table.without_warnings())
    warn(dict.fromkeys([*warnings, *(() if table is None else table.notes())]))
    return 0


def llc(args: Namespace) -> int:
    model = _model(args)
    where = {key: _points(files) for key, files in given(args, "at", "start").items()}
    table = slt.llc(
        model,
        args.data,
        gamma=args.gamma,
        inv_temp="wbic" if args.beta is None else args.beta,
        **where,
        **given(args, "only", "seed", *SAMPLER_FLAGS),
    )
    if args.json:
        print_json(json_rows(table.assign(seed=table.attrs["seed"])))
    else:
        print(f"Seed {table.attrs['seed']}.", table.without_warnings(), sep="\n")
    warn(table.notes())
    if args.plot:
        _save_plot(slt.plots.llc, table, args.plot)
    return 0


def inclusion(args: Namespace) -> int:
    named = (text.rpartition("=") for text in args.terms)
    terms = {name or parts: parts.split("+") for name, _, parts in named}
    if len(terms) < len(args.terms):
        raise InputError("--terms has a name twice.")
    options = given(args, "seed", "workers", "sampler", *SAMPLER_FLAGS, *EVIDENCE_FLAGS)
    found = slt.inclusion(_model(args), args.data, terms, **options)
    table, seed = found.models, found.models.attrs["seed"]
    if args.json:
        models = json_rows(table.reset_index())
        print_json(
            {"terms": found.terms.reset_index().to_dict("records"), "models": models, "seed": seed}
        )
    else:
        print(f"Seed {seed}.", found.without_warnings(), sep="\n")
    warn(table.notes())
    if args.plot:
        _save_plot(slt.plots.inclusion, found, args.plot)
    return 0


def _points(files: list[str]) -> Any:
    """Several files of values are a path, and several of draws are one fit."""
    if len(files) == 1:
        return files[0]
    return dict(zip(files, files, strict=True)) if files[0].lower().endswith(".json") else files


def compare(args: Namespace) -> int:
    if len(args.data) not in (1, len(args.programs)):
        raise InputError(
            f"Give one data file, or one for each of the {len(args.programs)} programs."
        )
    files = args.data * (len(args.programs) // len(args.data))
    labellings = (
        [path.stem for path in args.programs],
        [str(path) for path in args.programs],
        [f"{path.stem} on {file}" for path, file in zip(args.programs, files, strict=True)],
    )
    names = next((names for names in labellings if len(set(names)) == len(names)), None)
    if names is None:
        raise InputError("A program is given twice with the same data.")
    models = {
        name: slt.StanModel(path, observed=args.observed, **given(args, "n", "include_paths"))
        for name, path in zip(names, args.programs, strict=True)
    }
    data = dict(zip(names, files, strict=True))
    for name, text in itertools.product(names, args.given):
        label = f"{name} given {text}" if len(names) > 1 else text
        models[label], data[label] = models[name].given(text), data[name]
    criteria = [name.replace("-", "_") for name in args.criterion]
    options = given(args, "seed", "sampler", *SAMPLER_FLAGS, *EVIDENCE_FLAGS)
    table = slt.select(models, data, criterion=criteria, **options)
    if args.table and not args.json:
        print(table.to_markdown() if args.table == "markdown" else table.to_latex().rstrip())
        warn(table.notes())
    else:
        print_ranking(args, table, f"Seed {table.attrs['seed']}.", "model")
    return 0
