"""What `llc` returns: one coefficient, or a table of them."""

import itertools
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from slt_stan.core import Array
from slt_stan.report import Report, Reported, Section
from slt_stan.results import Estimate

_LEVEL = 0.1  # the share by which the values on a plateau may differ
_WIDE = 10  # the least ratio of its ends


@dataclass(frozen=True, repr=False)
class LocalCoefficient(Estimate):
    """The local learning coefficient at one point and one γ, as an `Estimate`.

    slope: a second estimate, β² Var[nLₙ], which needs no loss at the point but is noisier.
    drift: how the coefficient changes with the localiser's strength, dλ / d log γ.
    gamma: that strength.
    at: the point, as the parameters' values by name.
    fit: the draws around it.
    """

    slope: Estimate = field(kw_only=True)
    drift: Estimate = field(kw_only=True)
    gamma: float = field(kw_only=True)
    at: dict[str, Array] = field(kw_only=True, compare=False)
    fit: xr.DataTree = field(kw_only=True, compare=False)


class LocalTable(Reported, pd.DataFrame):  # type: ignore[misc]
    """A DataFrame that prints where its plateaus are above, and its warnings in full below."""

    def report(self) -> Report:
        """Return the plateaus, the numbers, and each warning once."""
        section = Section(self._conclusions(), self._numbers(), "{:.4g}".format, shows_index=False)
        return Report([section], self.notes())

    def notes(self) -> tuple[str, ...]:
        places: dict[str, list[str]] = {}
        for row in self.itertuples():
            place = f"point {row.point}, " * (self["point"].nunique() > 1) + f"gamma {row.gamma:g}"
            for text in row.warnings.splitlines():
                places.setdefault(text, []).append(place)
        return tuple(f"At {'; '.join(where)}: {text}" for text, where in places.items())

    def _conclusions(self) -> list[str]:
        if self["gamma"].nunique() < 2:
            return []
        lines = []
        for point, rows in self.groupby("point", sort=False):
            level = rows[rows["on_plateau"]]
            found = (
                f"Plateau from gamma {level['gamma'].min():g} to {level['gamma'].max():g}, "
                f"where λ is {level['llc'].min():.3g} to {level['llc'].max():.3g}."
                if len(level)
                else f"No plateau: λ is level over no {_WIDE}-fold range of these gammas."
            )
            lines.append(f"Point {point}. " * (self["point"].nunique() > 1) + found)
        return lines

    def _numbers(self) -> pd.DataFrame:
        single = {"point": ["point"], "gamma": ["on_plateau"]}
        dull = [name for key, names in single.items() if self[key].nunique() < 2 for name in names]
        return pd.DataFrame(self).drop(columns=["warnings", *dull])


def row(point: Hashable, found: LocalCoefficient, loss: float) -> dict[str, Any]:
    return {
        "point": point,
        "gamma": found.gamma,
        "loss": loss,
        "llc": found.value,
        "llc_mcse": found.mcse,
        "slope": found.slope.value,
        "slope_mcse": found.slope.mcse,
        "on_plateau": False,
        "warnings": "\n".join(found.warnings),
    }


def table(rows: Iterable[dict[str, Any]]) -> LocalTable:
    made = LocalTable(rows)
    for _, of_point in made.groupby("point", sort=False):
        made.loc[_plateau(of_point.sort_values("gamma")), "on_plateau"] = True
    return made


def _plateau(rows: pd.DataFrame) -> list[Hashable]:
    """The widest run of rows that have no warning and agree."""
    best: list[Hashable] = []
    widest = _WIDE * (1 - 1e-9)
    value, error, gamma = (rows[name].to_numpy() for name in ("llc", "llc_mcse", "gamma"))
    is_sound = (rows["warnings"] == "").to_numpy()
    for first, last in itertools.combinations(range(len(rows)), 2):
        run, width = slice(first, last + 1), gamma[last] / gamma[first]
        gap = np.max((value - 2 * error)[run]) - np.min((value + 2 * error)[run])
        if width > widest and is_sound[run].all() and gap <= _LEVEL * value[run].max():
            best, widest = list(rows.index[run]), width
    return best
