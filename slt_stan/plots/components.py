"""Figures of a fit's components: which one suits the data, and its size."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes

from slt_stan.clustering import Clusters
from slt_stan.plots import observations, profiles
from slt_stan.plots.common import height_for
from slt_stan.plots.fitted import Fitted
from slt_stan.results import InputError

_COLOURS = ("#14487f", "#d9822b", "#3d8b5a", "#b0413e", "#7a5195", "#777777", "#56b4e9")
_MARKERS = "os^Dv"
_ROWS_AN_INCH, _WIDEST = 30, 16  # of a series


def clusters(
    result: Clusters, *, columns: Sequence[Any] | None = None, ax: Axes | None = None
) -> Axes:
    """What `slt.clusters` found. The legend gives each component's share.

    One column of numbers gives a histogram with the fitted curves, and two a scatter plot with
    ellipses that hold 90% of each component. More columns, or any answers, give each component's
    profile. Hidden states give the series of the first column. Open markers are observations that
    are less than 90% sure of their component.

    columns: those of the data to show; by default all.
    """
    if not isinstance(result, Clusters):
        raise InputError("Expected what slt.clusters returns.")
    fitted, shown = Fitted(result), _shown(result, columns)
    ax = ax or pyplot.subplots(figsize=size_of(result, shown), layout="constrained")[1]
    cycles = itertools.cycle(_COLOURS), itertools.cycle(_MARKERS)
    styles = {
        # The two significant digits that the table prints.
        k: {"color": colour, "marker": marker, "label": f"{k} ({100 * float(f'{share:.2g}'):g}%)"}
        for (k, share), colour, marker in zip(result.shares.items(), *cycles, strict=False)
    }
    if result.model == "HiddenMarkov":
        observations.series(fitted, shown[0], styles, ax)
    elif _has_profiles(fitted, shown):
        profiles.draw(fitted, shown, styles, ax)
    elif len(shown) == 2:
        observations.scatter(fitted, shown, styles, ax)
    else:
        observations.histogram(fitted, shown[0], styles, ax)
    ax.legend(frameon=False, title="component", loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def size_of(result: Clusters, columns: Sequence[Any] | None = None) -> tuple[float, float]:
    """In inches."""
    fitted, shown = Fitted(result), _shown(result, columns)
    if result.model == "HiddenMarkov":
        return float(np.clip(2 + len(fitted.weights) / _ROWS_AN_INCH, 7, _WIDEST)), 3.4
    if _has_profiles(fitted, shown):
        return 7, height_for(profiles.count_lines(fitted, shown))
    return 6, 3.8


def _shown(result: Clusters, columns: Sequence[Any] | None) -> list[Any]:
    known = list(result.observed.columns)
    shown = known if columns is None else np.array(columns, object).ravel().tolist()
    if not shown or any(name not in known or shown.count(name) > 1 for name in shown):
        raise InputError(f"columns must be some of {known}, each named once.")
    return shown


def _has_profiles(fitted: Fitted, shown: list[Any]) -> bool:
    return len(shown) > 2 or any(map(fitted.answers, shown))
