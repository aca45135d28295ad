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
    """Its values are those of the result's table, so that a figure agrees with it.

    Rows of weight 0 are left out.
    """

    def __init__(self, result: Clusters) -> None:
        self._tree, self._is_shown = result._draws.fit.tree, result.weights.to_numpy() > 0
        self.result = dataclasses.replace(
            result,
            membership=result.membership[self._is_shown],
            observed=result.observed[self._is_shown],
            weights=result.weights[self._is_shown],
        )
        self.weights = self.result.weights.to_numpy()
        self._rows = dict(iter(result.summary.groupby(level=["parameter", "of"], sort=False)))

    def table(self, parameter: str, *of: Any) -> pd.DataFrame | None:
        """A row for each component, if the model has that parameter."""
        return self._rows.get((parameter, ", ".join(map(str, of))))

    def level(self, column: Any) -> pd.DataFrame:
        """The mean of a measurement, or the rate of a count."""
        found = self.table("rate" if self.is_count(column) else "mean", column)
        assert found is not None
        return found

    def is_count(self, column: Any) -> bool:
        return self.table("rate", column) is not None

    def sd(self, column: Any) -> Array:
        """Of a measurement, in each component."""
        if (found := self.table("noise_sd", column)) is not None:
            return np.asarray(found["mean"])
        known = json.loads(self._tree.attrs["model_settings"])["noise_sd"]
        measured = [of for parameter, of in self._rows if parameter == "mean"]
        own = np.broadcast_to(known, len(measured))[measured.index(str(column))]
        return np.full(len(self.result.shares), own)

    def correlation(self, first: Any, second: Any) -> Array:
        for pair in ((first, second), (second, first)):
            if (found := self.table("correlation", *pair)) is not None:
                return np.asarray(found["mean"])
        return np.zeros(len(self.result.shares))

    def answers(self, column: Any) -> list[str]:
        """A categorical item's, in the order of their codes; otherwise none."""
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

    def given(self, name: str, otherwise: float) -> Array:
        """A further value of each row, such as its exposure."""
        constants: Any = self._tree.children.get("constant_data", {})
        return (
            np.asarray(constants[name])[self._is_shown]
            if name in constants
            else np.full(len(self.weights), otherwise)
        )

    def label(self, column: Any) -> str:
        if isinstance(column, str):
            return column
        return "y" if list(self.result.observed) == [0] else f"y, column {column}"
