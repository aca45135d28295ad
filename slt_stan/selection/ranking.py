"""The table that `compare` and `select` return."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import softmax

from slt_stan.core import Array
from slt_stan.doubts import Code, Doubt
from slt_stan.estimators import Loss
from slt_stan.report import Report, Reported, Section
from slt_stan.results import NATS, Estimate
from slt_stan.selection import publishing, size_prior
from slt_stan.selection.model_prior import ModelPrior, get_log_masses
from slt_stan.selection.publishing import LABELS

CLOSE_CALL = 3  # standard errors
CLOSE_IN_DATA = 2  # standard errors over the observations

Row = dict[str, Estimate | float]
DoubtsByModel = Mapping[Hashable, Sequence[Doubt]]


class Ranking(Reported, publishing.Publishable):
    """A DataFrame that prints its scale above, and its warnings in full below."""

    def report(self) -> Report:
        """Return the caption, the numbers, and each warning once."""
        numbers = self._select_numbers().rename_axis(index=None, columns=self.index.name)
        return Report([Section(self._write_caption(), numbers)], self.notes(), self.remedies())

    def _select_numbers(self) -> pd.DataFrame:
        """Return the columns that are printed."""
        return self.drop(columns=["warnings", "too_close", "assumed_true_size"], errors="ignore")

    def _write_caption(self) -> list[str]:
        """Return the lines above the table: its scale, and what it shows."""
        lines = [f"{LABELS.get(self.attrs.get('criterion'), 'Criterion')} in {NATS}."]
        if "fraction" in self.attrs:
            lines = [f"Fractional free energy (b = {self.attrs['fraction']:g}) in {NATS}."]
        if "improper" in self.attrs:
            lines = [
                f"The models share an improper prior on {', '.join(self.attrs['improper'])}, so "
                "they have Bayes factors but no free energies.",
                "That holds only if it means the same in each.",
            ]
        if size_probabilities(self) is not None and len(self) > 1:
            lines.append(write_advice(self))
        elif "log_bayes_factor" in self and len(self) > 1:
            lines.append(publishing.describe_bayes_factor(self))
            if "prior" in self.attrs:
                lines.append("The order and the probabilities follow the given prior over models.")
        if "assumed_true_size" in self and len(self):
            size = self["assumed_true_size"].iloc[0]
            is_bound = self.attrs.get("rlct_is_bound")
            bound = ", and is an upper bound for larger sizes" if is_bound else ""
            lines.append(f"rlct_theory assumes that size {size} is true{bound}.")
        return lines

    def notes(self) -> tuple[str, ...]:
        """Return each warning once, after the names of the models that have it."""
        cells = self.get("warnings", {}).items()
        return self._name_holders({str(name): cell.splitlines() for name, cell in cells})

    def remedies(self) -> tuple[str, ...]:
        """Return each note on what was done for the user, after the names of its models."""
        notes = self.attrs.get("notes", {})
        return self._name_holders({name: notes.get(name, ()) for name in map(str, self.index)})

    def _name_holders(self, texts: Mapping[str, Sequence[str]]) -> tuple[str, ...]:
        holders: dict[str, list[str]] = {}
        for name, own in texts.items():
            for text in own:
                holders.setdefault(text, []).append(name)
        return tuple(
            f"[{'all' if len(names) == len(self) > 2 else ', '.join(names)}] {text}"
            for text, names in holders.items()
        )


def size_probabilities(table: pd.DataFrame) -> "pd.Series | None":
    """Return any posterior over sizes in a table of `select`, `compare` or `choose_size`."""
    return table.get("probability") if {"prior", "sizes"} <= table.attrs.keys() else None


def find_advised(table: pd.DataFrame) -> Hashable:
    """Return the name of the most probable size, or else of the best model."""
    probability = size_probabilities(table)
    name: Hashable = table["delta"].idxmin() if probability is None else probability.idxmax()
    return name


def write_advice(table: pd.DataFrame) -> str:
    """Return a sentence that names the most probable size, and the prior over sizes."""
    probability, best = size_probabilities(table), find_advised(table)
    assert probability is not None
    return (
        f"Size {table.attrs['sizes'][best]} is the most probable ({probability[best]:.2f}), under "
        f"a {table.attrs['prior']} prior over the sizes tried."
    )


def sort_names(
    rows: Mapping[Hashable, Mapping[str, Estimate | float]],
    criterion: str,
    prior: ModelPrior | None,
) -> list[Hashable]:
    """Return the models' names, best first. Under a prior, the best is the most probable."""
    values = np.array([float(row[criterion]) for row in rows.values()])
    names = list(rows)
    return [names[k] for k in np.argsort(values - get_log_masses(prior, names), kind="stable")]


def rank(
    rows: Mapping[Hashable, Mapping[str, Estimate | float]],
    criterion: str,
    *doubts: DoubtsByModel,
    prior: ModelPrior | None = None,
) -> Ranking:
    """Return the table, best first. Each row maps column names to estimates or plain numbers.

    prior: over the models, for a ranking by the free energy.
    """
    names = sort_names(rows, criterion, prior)
    records = [make_record(name, rows[name], doubts) for name in names]
    table = pd.DataFrame(records, index=pd.Index(names, name="model", tupleize_cols=False))
    log_prior = get_log_masses(prior, names)
    entries = [rows[name][criterion] for name in table.index]
    losses = [entry.terms for entry in entries if isinstance(entry, Loss)]
    differences = _compare_with_best(table, criterion, losses, log_prior)
    first_place = 2 if f"{criterion}_mcse" in table else 1
    for place, (column, values) in enumerate(differences.items(), first_place):
        table.insert(place, column, values)

    is_close, note = _find_close_calls(table.index, differences, criterion, log_prior)
    warnings = table.pop("warnings")
    table["too_close"] = is_close
    table["warnings"] = [
        "\n".join([*texts, note] if is_tied else texts)
        for texts, is_tied in zip(warnings, is_close, strict=True)
    ]
    ranking = Ranking(table)
    ranking.attrs["criterion"] = criterion
    ranking.attrs["notes"] = {str(name): _list_notes(row) for name, row in rows.items()}
    if prior:
        ranking.attrs["prior"] = prior.name
    return ranking


def _list_notes(row: Mapping[str, Estimate | float]) -> list[str]:
    """Return each note of the row's estimates once."""
    estimates = [entry for entry in row.values() if isinstance(entry, Estimate)]
    return list(dict.fromkeys(note for each in estimates for note in each.notes))


def make_record(
    name: Hashable, row: Mapping[str, Estimate | float], doubts: Sequence[DoubtsByModel]
) -> dict[str, Any]:
    """Return one model's numbers, each estimate's MCSE, and the list of its warnings."""
    record: dict[str, Any] = {}
    warnings: list[Doubt] = []
    for column, entry in row.items():
        record[column] = float(entry)
        if isinstance(entry, Estimate):
            record[f"{column}_mcse"] = entry.mcse
            warnings += entry.warnings
    warnings += [doubt for by_model in doubts for doubt in by_model.get(name, ())]
    return record | {"warnings": list(dict.fromkeys(warnings))}


def _compare_with_best(
    table: pd.DataFrame, criterion: str, losses: Sequence[Array], log_prior: Array
) -> dict[str, Array]:
    """Return the columns that compare each row of a sorted table with the first.

    losses: each row's pointwise terms, if the criterion has them.
    """
    value = table[criterion].to_numpy()
    has_error = f"{criterion}_mcse" in table
    error = table[f"{criterion}_mcse"].to_numpy() if has_error else np.zeros(len(table))
    columns = {"delta": value - value[0]}
    if has_error:
        columns["delta_mcse"] = np.r_[0, np.hypot(error[1:], error[0])]
    if losses:
        count = len(losses[0])
        spread = [np.std(t - losses[0], ddof=1) if len(t) == count > 1 else np.nan for t in losses]
        columns["delta_se"] = math.sqrt(count) * np.array(spread)
    if criterion == "free_energy":
        columns["log_bayes_factor"] = value[0] - value
        columns["log_bayes_factor_mcse"] = columns["delta_mcse"]
        probability, mcse = size_prior.compute_probabilities(value - log_prior, error)
        columns |= {"probability": probability, "probability_mcse": mcse}
    if criterion in ("sbic", "wsbic"):
        columns["probability"] = softmax(-value)
    return columns


def _find_close_calls(
    names: pd.Index, differences: Mapping[str, Array], criterion: str, log_prior: Array
) -> tuple[Array, Doubt]:
    """Return which rows are too close to the best to call, and the warning for them."""
    delta = differences["delta"] - (log_prior - log_prior[0])
    in_draws = in_data = np.zeros(len(delta), bool)
    if "delta_mcse" in differences:
        in_draws = delta <= CLOSE_CALL * differences["delta_mcse"]
    if "delta_se" in differences:
        in_data = delta <= CLOSE_IN_DATA * differences["delta_se"]
    is_close = in_draws | in_data
    is_close &= is_close.sum() > 1  # the best is always close to itself
    tied = ", ".join(map(str, names[is_close]))
    if in_data.sum() > 1:
        return is_close, Doubt(
            Code.CLOSE_CALL,
            f"Too close to call: {tied} are within {CLOSE_IN_DATA} standard errors (delta_se) of "
            "the best, so other data could change the order. More draws would not help.",
        )
    remedy = {"free_energy": "Lower precision", "wsbic": "Use the free energy"}
    return is_close, Doubt(
        Code.CLOSE_CALL,
        f"Too close to call: {tied} are within {CLOSE_CALL} standard errors of the best, so "
        f"another seed could change the order. {remedy.get(criterion, 'Raise iter_sampling')} to "
        "separate them.",
    )
