"""`slt-stan choose-size`: the most probable size, and what a paper reports of its components."""

from argparse import Namespace
from typing import TYPE_CHECKING, Any

import slt_stan as slt
from slt_stan.cli import sizes
from slt_stan.cli.common import EVIDENCE_FLAGS, SAMPLER_FLAGS, given, print_json, unsaid, warn
from slt_stan.report import Section, format_number

if TYPE_CHECKING:
    import pandas as pd

_MOST_PAIRS = 10  # that are printed
_TITLES = {
    "classification": "Each label's mean probability of each component.",
    "outcome": "Outcomes in each component, allowing for uncertain membership.",
    "local_dependence": "The pairs of items that are most related within the components.",
    "odds_ratios": "Odds ratios against component 1, for one unit of each term.",
    "bayes_factors": "Log Bayes factors for each covariate, given the others.",
}


def choose_size(args: Namespace) -> int:
    destination, ids = getattr(args, "clusters", None), getattr(args, "id", [])
    new_file, new_destination = getattr(args, "predict", None) or (None, None)
    outcomes = getattr(args, "outcome", [])
    sizes.require_writable(args, new_file, new_destination)
    # Outcomes are read as they are written, like ids, so that they decide no row's fate.
    data, kept = sizes.read(Namespace(**vars(args) | {"id": [*ids, *outcomes]}))
    values = kept[outcomes].apply(lambda cells: _outcome(args, cells)) if outcomes else None
    if new_file:
        new, new_ids = sizes.read(Namespace(**vars(args) | {"file": new_file, "weights": None}))
    options = given(args, *args.settings, "seed", "sampler", *SAMPLER_FLAGS, *EVIDENCE_FLAGS)
    choice = slt.choose_size(getattr(slt, args.listed.name), data, args.sizes, **options)
    seed, found = choice.table.attrs["seed"], choice.clusters
    if not args.json:
        print(f"{args.file.name}: {sizes.described(data)}, seed {seed}.")
        print(choice.without_warnings())
    warn(choice.warnings)
    warnings, reports, loadings = list(choice.warnings), {}, None
    if "loadings" in args and choice.size:
        loadings = sizes.loadings_of(args, choice.results[choice.size])
        if args.json:
            reports = {"loadings": loadings.summary, "uniqueness": loadings.uniqueness}
            reports |= {"explained": loadings.explained, "correlation": loadings.correlation}
        else:
            print(f"\n{loadings.without_warnings()}")
        more = unsaid(loadings.warnings, choice.table)
        warn(more)
        warnings += more
    elif getattr(args, "loadings", None):
        warn([sizes.NO_LOADINGS])
    if args.plot:
        sizes.draw(args.plot, choice.table, found or loadings)
    if found:
        if destination:
            sizes.write_memberships(destination, found.membership, kept[ids])
        if new_destination:
            sizes.write_memberships(new_destination, found.predict(new), new_ids)
        reports["classification"] = found.classification
        if outcomes:
            reports["outcome"] = found.outcome(values)
        if getattr(args, "local_dependence", False):
            reports["local_dependence"] = found.local_dependence()
    if "covariates" in data and choice.size > 1:
        effects = slt.covariate_effects(choice, **given(args, *SAMPLER_FLAGS, *EVIDENCE_FLAGS))
        reports |= {"odds_ratios": effects.odds_ratios, "bayes_factors": effects.bayes_factors}
        more = unsaid(effects.warnings, choice.table)
        warn(more)
        warnings += more
    if args.json:
        tables = {"table": choice.table.drop(columns="warnings")}
        tables |= ({"summary": found.summary} if found else {}) | reports
        records = {name: table.reset_index().to_dict("records") for name, table in tables.items()}
        print_json({"size": choice.size, "seed": seed, **records, "warnings": warnings})
    else:
        _print(reports)
    return 0


def _outcome(args: Namespace, cells: "pd.Series") -> Any:
    from slt_stan.cli.cells import Numbers, numbers_or_words, without

    numbers = Numbers(args.file, ";", args.decimal)  # as strict about 1.234 as with semicolons
    values = numbers_or_words(
        args.file, without(args.missing, cells.to_frame()).iloc[:, 0], numbers
    )
    numbers.require_no_doubt()
    return values


def _print(reports: dict[str, "pd.DataFrame"]) -> None:
    for name, table in reports.items():
        shown = table.head(_MOST_PAIRS) if name == "local_dependence" else table
        layout = "{:.3f}".format if name == "classification" else format_number
        print(f"\n{Section([_TITLES[name]], shown, layout).as_text()}")
