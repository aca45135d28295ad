"""The table that `compare` and `select` return."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import softmax

from slt_stan.doubts import Code, Doubt
from slt_stan.estimators import Loss
from slt_stan.report import Report, Reported, Section
from slt_stan.results import NATS, Estimate
from slt_stan.selection import publishing, size_prior
from slt_stan.selection.publishing import LABELS

CLOSE_CALL = 3  # standard errors
CLOSE_IN_DATA = 2  # standard errors over the observations

Row = dict[str, Estimate | float]
DoubtsByModel = Mapping[Hashable, Sequence[Doubt]]


class Ranking(Reported, pd.DataFrame):  # type: ignore[misc]
    """A DataFrame that prints its scale above, and its warnings in full below."""

    def report(self) -> Report:
        """Return the caption, the numbers, and each warning once."""
        numbers = self._numbers().rename_axis(index=None, columns=self.index.name)
        return Report([Section(self._caption(), numbers)], self.notes())

    def to_markdown(self, *args: Any, **options: Any) -> Any:
        """Return a table that is rounded to its errors. With any argument it is pandas' own."""
        if args or options:
            return super().to_markdown(*args, **options)
        return publishing.for_publication(self).as_markdown()

    def to_latex(self, *args: Any, **options: Any) -> Any:
        """Return a table that is rounded to its errors. With any argument it is pandas' own."""
        if args or options:
            return super().to_latex(*args, **options)
        return publishing.for_publication(self).as_latex()

    def _numbers(self) -> pd.DataFrame:
        return self.drop(columns=["warnings", "too_close", "assumed_true_size"], errors="ignore")

    def _caption(self) -> list[str]:
        lines = [f"{LABELS.get(self.attrs.get('criterion'), 'Criterion')} in {NATS}."]
        if "fraction" in self.attrs:
            lines = [f"Fractional free energy (b = {self.attrs['fraction']:g}) in {NATS}."]
        if "improper" in self.attrs:
            lines = [
                f"The models share an improper prior on {', '.join(self.attrs['improper'])}, so "
                "they have Bayes factors but no free energies.",
                "That holds only if it means the same in each.",
            ]
        if "size_probability" in self and len(self) > 1:
            lines.append(advice(self))
        elif "log_bayes_factor" in self and len(self) > 1:
            lines.append(publishing.bayes_factor(self))
        if "assumed_true_size" in self and len(self):
            size, is_bound = self["assumed_true_size"].iloc[0], self.attrs.get("rlct_is_bound")
            bound = ", and is an upper bound for larger sizes" if is_bound else ""
            lines.append(f"rlct_theory assumes that size {size} is true{bound}.")
        return lines

    def notes(self) -> tuple[str, ...]:
        """Return each warning once, after the names of the models that have it."""
        holders: dict[str, list[str]] = {}
        for name, cell in self.get("warnings", {}).items():
            for text in cell.splitlines():
                holders.setdefault(text, []).append(str(name))
        return tuple(
            f"[{'all' if len(names) == len(self) > 2 else ', '.join(names)}] {text}"
            for text, names in holders.items()
        )


def size_probabilities(table: pd.DataFrame) -> "pd.Series | None":
    """The posterior over sizes, in a table of `select`, `compare` or `choose_size`."""
    if "size_prior" not in table.attrs:
        return None
    return table.get("size_probability" if "delta" in table else "probability")


def advised(table: pd.DataFrame) -> Hashable:
    """The most probable size, or else the best model."""
    probability = size_probabilities(table)
    name: Hashable = table["delta"].idxmin() if probability is None else probability.idxmax()
    return name


def advice(table: pd.DataFrame) -> str:
    probability, best = size_probabilities(table), advised(table)
    assert probability is not None
    return (
        f"Size {table.attrs['sizes'][best]} is the most probable ({probability[best]:.2f}), under "
        f"a {table.attrs['size_prior']} prior over the sizes tried."
    )


def rank(
    rows: Mapping[Hashable, Mapping[str, Estimate | float]],
    criterion: str,
    *doubts: DoubtsByModel,
) -> Ranking:
    """Each row maps column names to estimates or plain numbers. The best row comes first."""
    records = []
    for name, row in rows.items():
        record: dict[str, Any] = {}
        warnings: list[Doubt] = []
        for column, entry in row.items():
            record[column] = float(entry)
            if isinstance(entry, Estimate):
                record[f"{column}_mcse"] = entry.mcse
                warnings += entry.warnings
        warnings += [doubt for by_model in doubts for doubt in by_model.get(name, ())]
        records.append(record | {"warnings": list(dict.fromkeys(warnings))})
    names = pd.Index(list(rows), name="model", tupleize_cols=False)
    table = pd.DataFrame(records, index=names).sort_values(criterion, kind="stable")
    value = table[criterion].to_numpy()
    has_error = f"{criterion}_mcse" in table
    error = table[f"{criterion}_mcse"].to_numpy() if has_error else np.zeros(len(table))
    derived = {"delta": value - value[0]}
    if has_error:
        derived["delta_mcse"] = np.r_[0, np.hypot(error[1:], error[0])]
    losses = [
        entry.terms for name in table.index if isinstance(entry := rows[name][criterion], Loss)
    ]
    if losses:
        count = len(losses[0])
        spread = [np.std(t - losses[0], ddof=1) if len(t) == count > 1 else np.nan for t in losses]
        derived["delta_se"] = math.sqrt(count) * np.array(spread)
    if criterion == "free_energy":
        derived |= {
            "log_bayes_factor": value[0] - value,
            "log_bayes_factor_mcse": derived["delta_mcse"],
        }
        derived["probability"], derived["probability_mcse"] = size_prior.probabilities(value, error)
    if criterion in ("sbic", "wsbic"):
        derived["probability"] = softmax(-value)
    for offset, (column, values) in enumerate(derived.items()):
        table.insert(1 + has_error + offset, column, values)
    close = (derived["delta"] <= CLOSE_CALL * derived.get("delta_mcse", 0)) & has_error
    in_data = (derived["delta"] <= CLOSE_IN_DATA * derived.get("delta_se", -1)) & bool(losses)
    close |= in_data
    close &= close.sum() > 1
    tied = ", ".join(map(str, table.index[close]))
    remedy = {"free_energy": "Lower precision", "wsbic": "Use the free energy"}
    note = Doubt(
        Code.CLOSE_CALL,
        f"Too close to call: {tied} are within {CLOSE_CALL} standard errors of the best, so "
        f"another seed could change the order. {remedy.get(criterion, 'Raise iter_sampling')} to "
        "separate them.",
    )
    if in_data.sum() > 1:
        note = Doubt(
            Code.CLOSE_CALL,
            f"Too close to call: {tied} are within {CLOSE_IN_DATA} standard errors (delta_se) of "
            "the best, so other data could change the order. More draws would not help.",
        )
    texts = table.pop("warnings")
    table["too_close"] = close
    table["warnings"] = [
        "\n".join(own + [note] * int(flag)) for own, flag in zip(texts, close, strict=True)
    ]
    ranking = Ranking(table)
    ranking.attrs["criterion"] = criterion
    return ranking
