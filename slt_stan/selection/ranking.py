"""The table that `compare` and `select` return."""

import html
import math
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import softmax

from slt_stan.estimators import Loss
from slt_stan.results import NATS, Estimate, format_warning, warnings_html
from slt_stan.selection import publishing
from slt_stan.selection.publishing import LABELS

CLOSE_CALL = 3  # standard errors
CLOSE_IN_DATA = 2  # standard errors over the observations
NEARLY_AS_GOOD = 2  # nats of free energy; docs/benchmarks.md has what follows from it

Row = dict[str, Estimate | float]


class Ranking(pd.DataFrame):  # type: ignore[misc]
    """A DataFrame that prints its scale above, and its warnings in full below."""

    def __repr__(self) -> str:
        return "\n".join([self.without_warnings(), *map(format_warning, self.notes())])

    def without_warnings(self) -> str:
        numbers = self._numbers().rename_axis(index=None, columns=self.index.name)
        return f"{self._caption()}\n{numbers.to_string(float_format=short)}"

    def _repr_html_(self) -> str:
        table = self._numbers().to_html(float_format=short)
        return f"<p>{html.escape(self._caption())}</p>{table}{warnings_html(self.notes())}"

    def to_markdown(self, *args: Any, **options: Any) -> Any:
        """Rounded to its errors. With any argument it is pandas' own."""
        return (
            super().to_markdown(*args, **options) if args or options else publishing.markdown(self)
        )

    def to_latex(self, *args: Any, **options: Any) -> Any:
        """Rounded to its errors. With any argument it is pandas' own."""
        return super().to_latex(*args, **options) if args or options else publishing.latex(self)

    def _numbers(self) -> pd.DataFrame:
        return self.drop(columns=["warnings", "too_close", "assumed_true_size"], errors="ignore")

    def _caption(self) -> str:
        caption = f"{LABELS.get(self.attrs.get('criterion'), 'Criterion')} in {NATS}."
        if fraction := self.attrs.get("fraction"):
            caption = f"Fractional free energy (b = {fraction:g}) in {NATS}."
        if names := self.attrs.get("improper"):
            caption = (
                f"The models share an improper prior on {', '.join(names)}, so they have Bayes "
                "factors but no free energies.\nThat holds only if it means the same in each."
            )
        if "delta" in self and len(self) and (enough := advised(self)) != self["delta"].idxmin():
            size = self.attrs["sizes"][enough]
            caption += f"\nTake size {size}, the smallest within {NEARLY_AS_GOOD} nats of the best."
        elif "log_bayes_factor" in self and len(self) > 1:
            caption += f"\n{publishing.bayes_factor(self)}"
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
        return tuple(
            f"[{'all' if len(names) == len(self) > 2 else ', '.join(names)}] {text}"
            for text, names in holders.items()
        )


def advised(table: pd.DataFrame) -> Hashable:
    """The best model or, among sizes by free energy, the smallest that is nearly as good."""
    sizes, near = table.attrs.get("sizes", {}), table.index[table["delta"] < NEARLY_AS_GOOD]
    is_by_size = table.attrs.get("criterion") == "free_energy" and set(table.index) <= sizes.keys()
    name: Hashable = (
        min(near, key=sizes.get) if is_by_size and len(near) else table["delta"].idxmin()
    )
    return name


def rank(
    rows: Mapping[Hashable, Mapping[str, Estimate | float]],
    criterion: str,
    *doubts: Mapping[Hashable, str],
) -> Ranking:
    """Each row maps column names to estimates or plain numbers. The best row comes first."""
    records = []
    for name, row in rows.items():
        record: dict[str, Any] = {}
        warnings: list[str] = []
        for column, entry in row.items():
            record[column] = float(entry)
            if isinstance(entry, Estimate):
                record[f"{column}_mcse"] = entry.mcse
                warnings += entry.warnings
        warnings += [doubt[name] for doubt in doubts if name in doubt]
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
    if criterion in ("free_energy", "sbic", "wsbic"):
        derived["probability"] = probability = softmax(-value)
    if criterion == "free_energy":
        sensitivity = np.diag(probability) - np.outer(probability, probability)
        derived["probability_mcse"] = np.linalg.norm(sensitivity * error, axis=1)
    for offset, (column, values) in enumerate(derived.items()):
        table.insert(1 + has_error + offset, column, values)
    close = (derived["delta"] <= CLOSE_CALL * derived.get("delta_mcse", 0)) & has_error
    in_data = (derived["delta"] <= CLOSE_IN_DATA * derived.get("delta_se", -1)) & bool(losses)
    close |= in_data
    close &= close.sum() > 1
    tied = ", ".join(map(str, table.index[close]))
    remedy = {"free_energy": "Lower precision", "wsbic": "Use the free energy"}
    note = (
        f"Too close to call: {tied} are within {CLOSE_CALL} standard errors of the best, so "
        f"another seed could change the order. {remedy.get(criterion, 'Raise iter_sampling')} to "
        "separate them."
    )
    if in_data.sum() > 1:
        note = (
            f"Too close to call: {tied} are within {CLOSE_IN_DATA} standard errors (delta_se) of "
            "the best, so other data could change the order. More draws would not help."
        )
    texts = table.pop("warnings")
    table["too_close"] = close
    table["warnings"] = [
        "\n".join(own + [note] * int(flag)) for own, flag in zip(texts, close, strict=True)
    ]
    ranking = Ranking(table)
    ranking.attrs["criterion"] = criterion
    return ranking


def short(value: float) -> str:
    return f"{value:.2f}" if value == 0 or 0.095 <= abs(value) < math.inf else f"{value:.2g}"
