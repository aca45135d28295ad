"""What the figures of components read from a result, column by column."""

import dataclasses
import json
from typing import Any

import numpy as np
import pandas as pd

from slt_stan.clustering import Clusters
from slt_stan.core import Array

Styles = dict[int, dict[str, Any]]  # of each component


class Fitted:
    """A result of `clusters` without its rows of weight 0, read column by column.

    Its values are those of the result's table, so that a figure agrees with it.
    """

    def __init__(self, result: Clusters) -> None:
        self._tree = result._draws.fit.tree
        self._is_shown = result.weights.to_numpy() > 0
        self.result = dataclasses.replace(
            result,
            membership=result.membership[self._is_shown],
            observed=result.observed[self._is_shown],
            weights=result.weights[self._is_shown],
        )
        self.weights = self.result.weights.to_numpy()
        self._rows = dict(iter(result.summary.groupby(level=["parameter", "of"], sort=False)))

    def get_table(self, parameter: str, *of: Any) -> pd.DataFrame | None:
        """Return a row for each component, or None if the model has no such parameter."""
        return self._rows.get((parameter, ", ".join(map(str, of))))

    def get_level(self, column: Any) -> pd.DataFrame:
        """Return each component's row for the mean of a measurement, or the rate of a count."""
        rows = self.get_table("rate" if self.is_count(column) else "mean", column)
        assert rows is not None
        return rows

    def is_count(self, column: Any) -> bool:
        """Tell whether the column is a count, which has a rate."""
        return self.get_table("rate", column) is not None

    def get_sd(self, column: Any) -> Array:
        """Return a measurement's sd in each component, whether fitted or known."""
        rows = self.get_table("noise_sd", column)
        if rows is not None:
            return np.asarray(rows["mean"])
        known = json.loads(self._tree.attrs["model_settings"])["noise_sd"]
        measured = [of for parameter, of in self._rows if parameter == "mean"]
        sd = np.broadcast_to(known, len(measured))[measured.index(str(column))]
        return np.full(len(self.result.shares), sd)

    def get_correlation(self, first: Any, second: Any) -> Array:
        """Return the correlation of two columns in each component, or zeros if none is fitted."""
        for pair in ((first, second), (second, first)):
            rows = self.get_table("correlation", *pair)
            if rows is not None:
                return np.asarray(rows["mean"])
        return np.zeros(len(self.result.shares))

    def get_answers(self, column: Any) -> list[str]:
        """Return a categorical item's answers in the order of their codes, and otherwise none."""
        longer = [
            f"{name}: " for name in self.result.observed if f"{name}".startswith(f"{column}: ")
        ]
        return [
            of.removeprefix(f"{column}: ")
            for parameter, of in self._rows
            if parameter == "probability"
            and of.startswith(f"{column}: ")
            and not of.startswith(tuple(longer))
        ]

    def get_given(self, name: str, otherwise: float) -> Array:
        """Return a further value of each row, such as its exposure, or `otherwise` for each."""
        constants: Any = self._tree.children.get("constant_data", {})
        if name in constants:
            values: Array = np.asarray(constants[name])[self._is_shown]
            return values
        return np.full(len(self.weights), otherwise)

    def get_label(self, column: Any) -> str:
        """Return the column's name for an axis."""
        if isinstance(column, str):
            return column
        return "y" if list(self.result.observed) == [0] else f"y, column {column}"
