"""The table that `compare` and `select` return."""

import html
import math
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import softmax

from slt_stan.results import NATS, Estimate, format_warning, warnings_html

CLOSE_CALL = 3  # standard errors
LABELS = {
    "wbic": "WBIC",
    "waic": "WAIC",
    "free_energy": "Free energy",
    "sbic": "sBIC",
    "bic": "BIC",
}


class Ranking(pd.DataFrame):  # type: ignore[misc]
    """A DataFrame that prints its scale above, and its warnings in full below."""

    def __repr__(self) -> str:
        return "\n".join([self.without_warnings(), *map(format_warning, self.notes())])

    def without_warnings(self) -> str:
        numbers = self._numbers().rename_axis(index=None, columns=self.index.name)
        return f"{self._caption()}\n{numbers.to_string(float_format=_short)}"

    def _repr_html_(self) -> str:
        table = self._numbers().to_html(float_format=_short)
        return f"<p>{html.escape(self._caption())}</p>{table}{warnings_html(self.notes())}"

    def _numbers(self) -> pd.DataFrame:
        return self.drop(columns=["warnings", "too_close", "assumed_true_size"], errors="ignore")

    def _caption(self) -> str:
        caption = f"{LABELS.get(self.attrs.get('criterion'), 'Criterion')} in {NATS}."
        if "assumed_true_size" in self and len(self):
            caption += (
                f"\nrlct_theory assumes that size {self['assumed_true_size'].iloc[0]} is true"
            )
            bounds = self.attrs.get("rlct_is_bound")
            caption += ", and is an upper bound for larger sizes." if bounds else "."
        return caption

    def notes(self) -> tuple[str, ...]:
        holders: dict[str, list[str]] = {}
        for name, cell in self.get("warnings", {}).items():
            for text in cell.splitlines():
                holders.setdefault(text, []).append(str(name))
        return tuple(f"[{', '.join(names)}] {text}" for text, names in holders.items())


def rank(rows: Mapping[Hashable, Mapping[str, Estimate | float]], criterion: str) -> Ranking:
    """Each row maps column names to estimates or plain numbers. The best row comes first."""
    records = []
    for row in rows.values():
        record: dict[str, Any] = {}
        warnings: list[str] = []
        for column, entry in row.items():
            record[column] = float(entry)
            if isinstance(entry, Estimate):
                record[f"{column}_mcse"] = entry.mcse
                warnings += entry.warnings
        records.append(record | {"warnings": list(dict.fromkeys(warnings))})
    names = pd.Index(list(rows), name="model", tupleize_cols=False)
    table = pd.DataFrame(records, index=names).sort_values(criterion, kind="stable")
    value = table[criterion].to_numpy()
    has_error = f"{criterion}_mcse" in table
    error = table[f"{criterion}_mcse"].to_numpy() if has_error else np.zeros(len(table))
    derived = {"delta": value - value[0]}
    if has_error:
        derived["delta_mcse"] = np.r_[0, np.hypot(error[1:], error[0])]
    if criterion == "free_energy":
        derived |= {
            "log_bayes_factor": value[0] - value,
            "log_bayes_factor_mcse": derived["delta_mcse"],
        }
    if criterion in ("free_energy", "sbic"):
        derived["probability"] = probability = softmax(-value)
    if criterion == "free_energy":
        sensitivity = np.diag(probability) - np.outer(probability, probability)
        derived["probability_mcse"] = np.linalg.norm(sensitivity * error, axis=1)
    for offset, (column, values) in enumerate(derived.items()):
        table.insert(1 + has_error + offset, column, values)
    close = (derived["delta"] <= CLOSE_CALL * derived.get("delta_mcse", 0)) & has_error
    close &= close.sum() > 1
    tied = ", ".join(map(str, table.index[close]))
    note = (
        f"Too close to call: {tied} are within {CLOSE_CALL} standard errors of the best, so "
        "another seed could change the order. "
        f"{'Lower precision' if criterion == 'free_energy' else 'Raise iter_sampling'} to "
        "separate them."
    )
    texts = table.pop("warnings")
    table["too_close"] = close
    table["warnings"] = [
        "\n".join(own + [note] * int(flag)) for own, flag in zip(texts, close, strict=True)
    ]
    ranking = Ranking(table)
    ranking.attrs["criterion"] = criterion
    return ranking


def _short(value: float) -> str:
    return f"{value:.2f}" if value == 0 or 0.095 <= abs(value) < math.inf else f"{value:.2g}"
