"""What the figures of components read from a result, column by column."""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from slt_stan.clustering import Clusters, aligning
from slt_stan.core import Array
from slt_stan.families.composed import ClassesPosterior
from slt_stan.families.items.columns import NORMAL
from slt_stan.families.items.measurements import Measurements, on_normal_scale
from slt_stan.families.items.transforms import Power
from slt_stan.posterior.observations import Arrays

Styles = dict[int, dict[str, Any]]  # of each component


class Normals(NamedTuple):
    """One column's mean and sd in each component, after its `power` if it has one."""

    mean: Array
    sd: Array
    power: Power | None

    def forward(self, y: Array) -> Array:
        """Return values on that scale. Those beyond a power's origin lie infinitely far out."""
        power = self.power
        if not power:
            return y
        with np.errstate(all="ignore"):
            is_beyond = power.side * (y - power.origin) <= 0
            return np.where(is_beyond, -power.side * np.inf, power.forward(y)[0])

    def backward(self, z: Array) -> Array:
        """Return values in the data's units."""
        return self.power.backward(z) if self.power else z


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

    def get_normal(self, column: Any) -> Normals:
        """Return a measurement's density in each component, on the scale on which it is normal."""
        measured, variables = self._measurements
        place = list(map(str, measured.y.columns)).index(str(column))
        mean = variables["mean"]
        sd = np.broadcast_to(measured.known_sd or variables["noise_sd"], mean.shape)
        return Normals(mean[:, place], sd[:, place], measured.transforms.powers.get(place))

    def get_normal_values(self, column: Any) -> Array:
        """Return a measurement's values on that scale, or the roots of a count's rates."""
        values: Array = self.result.observed[column].to_numpy(float)
        if self.is_count(column):
            return np.asarray(np.sqrt(values / self.get_given("exposure", 1)))
        return self.get_normal(column).forward(values)

    @functools.cached_property
    def _measurements(self) -> tuple[Measurements, Arrays]:
        """The normal items, and the posterior means of the variables on their scale."""
        draws = self.result._draws
        posterior = draws.fit.posterior()
        assert isinstance(posterior, ClassesPosterior)
        measured = posterior.items[NORMAL]
        assert isinstance(measured, Measurements)
        variables = aligning.variables(posterior, draws.positions)
        means = {name: each.values.mean(axis=(0, 1)) for name, each in variables.items()}
        return measured, on_normal_scale(means)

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
