"""What each command does: call the Python interface, and print."""

import json
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import slt_stan as slt
from slt_stan.results import Estimate, InputError, format_warning

if TYPE_CHECKING:
    import pandas as pd

_SAMPLER_FLAGS = (
    "engine",
    "chains",
    "iter_warmup",
    "iter_sampling",
    "adapt_delta",
    "max_treedepth",
)
_LADDER_FLAGS = ("precision", "max_draws")
_SHORT_CHAINS = {"chains": 2, "iter_warmup": 500, "iter_sampling": 1500}
_MOST_DEFAULT_SIZES = 10


def doctor(args: Namespace) -> int:
    from slt_stan.cli.doctor import examine

    findings = examine()
    if args.json:
        _print_json([finding._asdict() for finding in findings])
    else:
        for subject, found, fix in findings:
            print(
                f"{'FIX' if fix else 'ok':4}{subject + ':':10}{found}"
                + (f"\n{'':14}{fix}" if fix else "")
            )
    return int(any(finding.fix for finding in findings))


def reproduce(args: Namespace) -> int:
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)
    options = {"seed": 1, **_given(args, "seed", *_SAMPLER_FLAGS)}
    (_reproduce_wbic if args.experiment == "wbic" else _reproduce_training_error)(args, options)
    return 0


def _reproduce_wbic(args: Namespace, options: dict[str, Any]) -> None:
    table = slt.experiments.rank_selection(**options)
    title = "Choosing the rank by WBIC: 6 inputs, 6 outputs, n = 500, true rank 3."
    _print_ranking(args, table, title, "rank")
    if not args.json:
        print(
            "The classic code omits the constant nN/2 log 2π = "
            f"{slt.experiments.OMITTED_CONSTANT:.2f}, so its WBIC is lower by that much."
        )
    if args.out:
        table.sort_index().to_csv(args.out / "wbic.csv", index_label="rank")
        _save(
            args.out / "wbic.png",
            lambda axes: (
                slt.plots.criterion(table, ax=axes[0]),
                slt.plots.rlct(table, ax=axes[1]),
            ),
        )


def _reproduce_training_error(args: Namespace, options: dict[str, Any]) -> None:
    import pandas as pd

    if args.larger < 0:
        raise InputError(f"--larger must be 0 or more; got {args.larger}.")
    runs = {"classic": slt.experiments.training_errors(replicates=args.replicates, **options)}
    if args.larger:
        runs["larger"] = slt.experiments.training_errors(
            replicates=args.larger, **_SHORT_CHAINS | options
        )
    everything = pd.concat(runs, names=["run"]).reset_index("run")
    pooled = slt.summarize(everything, ["run"]).assign(n="all")
    summary = pd.concat([slt.summarize(everything, ["run", "n"]), pooled], ignore_index=True)
    if args.json:
        _print_json(summary.to_dict("records"))
    else:
        _print_training_errors(summary, {"classic": args.replicates, "larger": args.larger})
    for run, failed, warned in pooled.groupby("run")[["failed", "warned"]].max().itertuples():
        if failed or warned:
            _warn(
                [
                    f"In the {run} run, {failed} fit(s) failed and {warned} carry a warning; "
                    "--out writes the details."
                ]
            )
    if args.out:
        everything.to_csv(args.out / "training_error.csv", index=False)
        summary.to_csv(args.out / "training_error_summary.csv", index=False)
        means = everything.assign(model=everything["run"] + " run")
        _save(
            args.out / "training_error_means.png", lambda axes: slt.plots.errors(means, axes=axes)
        )
        _save(
            args.out / "training_error_each.png",
            lambda axes: slt.plots.errors(runs["classic"], kind="each", axes=axes),
        )


def _print_training_errors(summary: "pd.DataFrame", replicates: dict[str, int]) -> None:
    cells = summary.assign(
        text=[
            f"{mean:+.4f} ± {se:.4f}"
            for mean, se in zip(summary["mean"], summary["se"], strict=True)
        ],
        column=[
            f"{name[0].upper()}t, {replicates[run]} sets"
            for run, name in zip(summary["run"], summary["quantity"], strict=True)
        ],
    )
    print("Bayes (Bt) and Gibbs (Gt) training errors of two exponential units fitted to noise.")
    print("Nats per observation: the mean ± its standard error over the data sets at each n.")
    table = cells.pivot_table("text", "n", "column", aggfunc="last", sort=False)
    print(table.rename_axis(columns="n", index=None).to_string())
    for row in summary[summary["n"] == "all"].itertuples():
        verdict = (
            "has no clear sign"
            if not abs(row.mean) > 3 * row.se
            else "is negative"
            if row.mean < 0
            else "is positive"
        )
        print(
            f"Over {row.count} data sets, mean {row.quantity[0].upper()}t {verdict} "
            f"({row.mean / row.se:+.1f} standard errors)."
        )


def select(args: Namespace) -> int:
    from slt_stan.cli.table_file import read_columns

    inputs = getattr(args, "x", [])
    frame = read_columns(args.file, [*inputs, *args.y], args.decimal, args.encoding)
    data = {"y": frame[args.y]} | ({"x": frame[inputs]} if inputs else {})
    command, settings = args.listed.command, _given(args, *args.settings)
    default_sizes = command.sizes(len(inputs), len(args.y))
    sizes = args.sizes or default_sizes[: _MOST_DEFAULT_SIZES + 1]
    criteria = [name.replace("-", "_") for name in args.criterion]
    options = _given(args, "seed", *_SAMPLER_FLAGS, *_LADDER_FLAGS)
    models = {size: getattr(slt, args.listed.name)(size, **settings) for size in sizes}
    table = slt.select(models, data, criterion=criteria, **options)
    _print_ranking(
        args,
        table,
        f"{args.file.name}: {len(frame)} observations, seed {table.attrs['seed']}.",
        command.unit,
    )
    if (
        table.index[0] == sizes[-1]
        and not args.sizes
        and (command.is_open_ended or len(default_sizes) > len(sizes))
    ):
        _warn(["The largest size tried is the best. Try larger ones with --sizes."])
    return 0


def fit(args: Namespace) -> int:
    from slt_stan.arguments import seed_or_random
    from slt_stan.dataset import Dataset

    overrides = _given(args, "n", "likelihood", "prior", "log_lik", "inv_temp", "include_paths")
    model = slt.StanModel(args.program, observed=args.observed, **overrides)
    if args.show:
        text = model.tempered_source if args.show == "source" else model.explain(args.data)
        print(json.dumps({args.show: text}) if args.json else text.rstrip())
        return 0
    if _given(args, *_LADDER_FLAGS) and not args.free_energy:
        raise InputError("--precision and --max-draws need --free-energy.")
    data, seed = Dataset(args.data), seed_or_random(args.seed)
    n, options = model.bind(data).n, _given(args, *_SAMPLER_FLAGS)
    estimates: dict[str, Estimate] = {}
    if args.free_energy:  # first, since it may refuse the model
        estimates["free_energy"] = slt.free_energy(
            model, data, seed=seed, **options, **_given(args, *_LADDER_FLAGS)
        )
    if not args.free_energy or (n or 0) >= 3:  # the free energy needs no n
        draws = slt.sample(model, data, inv_temp="wbic", seed=seed, **options)
        estimates = {"wbic": slt.wbic(draws), "rlct": slt.rlct(draws), **estimates}
    checks = model.check(data, seed=seed, **_given(args, "engine")) if args.check else []
    warnings = list(
        dict.fromkeys(text for estimate in estimates.values() for text in estimate.warnings)
    )
    if args.json:
        numbers: dict[str, Any] = dict.fromkeys(["wbic", "wbic_mcse", "rlct", "rlct_mcse"])
        for name, estimate in estimates.items():
            numbers |= {name: estimate.value, f"{name}_mcse": estimate.mcse}
        split = {"likelihood": model.likelihood, "prior": model.prior, "checks": checks}
        _print_json({"n": n, **numbers, "seed": seed, **split, "warnings": warnings})
    else:
        print(model.explain(data).partition("\nWarning:")[0], *checks, f"Seed {seed}.", sep="\n")
        print(*(repr(estimate).partition("\n")[0] for estimate in estimates.values()), sep="\n")
    _warn(warnings)
    return 0


def _print_ranking(args: Namespace, table: "pd.DataFrame", title: str, unit: str) -> None:
    if args.json:
        rows = table.rename_axis("size").reset_index().to_dict("records")
        _print_json([row | {"warnings": row["warnings"].splitlines()} for row in rows])
    else:
        table.index.name = unit
        print(title, table.without_warnings(), sep="\n")
    _warn(table.notes())


def _save(path: Path, draw: Callable[[Any], object]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    draw(figure.subplots(1, 2))
    figure.savefig(path, dpi=130)


def _given(args: Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def _warn(warnings: Iterable[str]) -> None:
    for text in warnings:
        print(format_warning(text), file=sys.stderr)


def _print_json(content: Any) -> None:
    # JSON has no NaN or infinity; they become null.
    print(json.dumps(json.loads(json.dumps(content), parse_constant=lambda _: None), indent=2))
