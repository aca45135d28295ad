"""Figures of a fit's components: which one suits the data, and its size."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes

from slt_stan.clustering import Clusters
from slt_stan.plots import observations, profiles
from slt_stan.plots.common import choose_height
from slt_stan.plots.fitted import Fitted, Styles
from slt_stan.results import InputError

_COLOURS = ("#14487f", "#d9822b", "#3d8b5a", "#b0413e", "#7a5195", "#777777", "#56b4e9")
_MARKERS = "os^Dv"
_ROWS_AN_INCH = 30  # of a series
_WIDEST = 16  # inches, of the figure of a series


def clusters(
    result: Clusters, *, columns: Sequence[Any] | None = None, ax: Axes | None = None
) -> Axes:
    """What `slt.clusters` found. The legend gives each component's share.

    One column of numbers gives a histogram with the fitted curves, and two a scatter plot with
    ellipses that hold 90% of each component. More columns, or any answers, give each component's
    profile, and `overlap` shows the points. Hidden states give the series of the first column. Open
    markers are observations that are less than 90% sure of their component.

    columns: those of the data to show; by default all.
    """
    if not isinstance(result, Clusters):
        raise InputError("Expected what slt.clusters returns.")
    fitted = Fitted(result)
    shown = choose_columns(result, columns)
    ax = ax or pyplot.subplots(figsize=choose_figure_size(result, shown), layout="constrained")[1]
    styles = make_styles(result)
    if result.model == "HiddenMarkov":
        observations.draw_series(fitted, shown[0], styles, ax)
    elif _has_profiles(fitted, shown):
        profiles.draw(fitted, shown, styles, ax)
    elif len(shown) == 2:
        observations.draw_scatter(fitted, shown, styles, ax)
    else:
        observations.draw_histogram(fitted, shown[0], styles, ax)
    ax.legend(frameon=False, title="component", loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def choose_figure_size(
    result: Clusters, columns: Sequence[Any] | None = None
) -> tuple[float, float]:
    """Return the width and height in inches that suit the figure of these clusters."""
    fitted = Fitted(result)
    shown = choose_columns(result, columns)
    if result.model == "HiddenMarkov":
        return float(np.clip(2 + len(fitted.weights) / _ROWS_AN_INCH, 7, _WIDEST)), 3.4
    if _has_profiles(fitted, shown):
        return 7, choose_height(profiles.count_lines(fitted, shown))
    return 6, 3.8


def choose_columns(result: Clusters, columns: Sequence[Any] | None) -> list[Any]:
    """Return the columns to show, or raise if they are not the data's."""
    known = list(result.observed.columns)
    shown = known if columns is None else np.array(columns, object).ravel().tolist()
    if not shown or any(name not in known or shown.count(name) > 1 for name in shown):
        raise InputError(f"columns must be some of {known}, each named once.")
    return shown


def make_styles(result: Clusters) -> Styles:
    """Return each component's colour and marker, and a label that gives its share."""
    cycles = itertools.cycle(_COLOURS), itertools.cycle(_MARKERS)
    styles: Styles = {}
    for (k, share), colour, marker in zip(result.shares.items(), *cycles, strict=False):
        percent = 100 * float(f"{share:.2g}")  # the two significant digits that the table prints
        styles[k] = {"color": colour, "marker": marker, "label": f"{k} ({percent:g}%)"}
    return styles


def _has_profiles(fitted: Fitted, shown: list[Any]) -> bool:
    """Tell whether these columns are drawn as profiles: over two, or any with answers."""
    return len(shown) > 2 or any(map(fitted.get_answers, shown))
