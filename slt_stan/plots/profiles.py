"""Each component's profile: its chance of every answer, and its level in every other column."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from slt_stan.families.items.kind import moments
from slt_stan.plots import text
from slt_stan.plots.common import shortened, size_of_labels
from slt_stan.plots.fitted import Fitted, Styles
from slt_stan.results import InputError

_BETWEEN = 3  # lines, for the axis between two panels


class _Line(NamedTuple):
    label: str
    table: pd.DataFrame | None  # with a row for each component; a heading has none
    begins: bool = True  # an item


def draw(fitted: Fitted, columns: list[Any], styles: Styles, ax: Axes) -> None:
    """With both kinds of column, the levels get a second panel, in the lower part of `ax`."""
    answers, levels = _answers(fitted, columns), _levels(fitted, columns)
    lower = _split(ax, len(answers), len(levels)) if answers and levels else ax
    if answers:
        _panel(answers, styles, ax)
        ax.set(xlim=(0, 1), xlabel="probability, with 90% interval")
    if levels:
        _panel(levels, styles, lower)
        lower.axvline(0, color="0.5", linewidth=0.6, zorder=0)
        lower.set_xlabel("mean, in sds from everyone's, with 90% interval")


def count_lines(fitted: Fitted, columns: list[Any]) -> int:
    answers, levels = len(_answers(fitted, columns)), len(_levels(fitted, columns))
    return answers + levels + _BETWEEN * bool(answers and levels)


def _answers(fitted: Fitted, columns: list[Any]) -> list[_Line]:
    """Of two answers, only the second is shown."""
    lines = []
    for item in columns:
        own = [(a, fitted.table("probability", f"{item}: {a}")) for a in fitted.answers(item)]
        if len(own) == 2:
            lines.append(_Line(f"{shortened(item)}: {own[1][0][:25]}", own[1][1]))
        elif own:
            lines += [
                _Line(shortened(item), None),
                *(_Line(a[:45], rows, False) for a, rows in own),
            ]
    return lines


def _levels(fitted: Fitted, columns: list[Any]) -> list[_Line]:
    """Each on its own column's scale, whose mean and sd its label gives."""
    lines = []
    for column in (name for name in columns if not fitted.answers(name)):
        y = fitted.result.observed[[column]].to_numpy(float)
        if fitted.is_count(column):
            y = y / fitted.given("exposure", 1)[:, None]
        (mean,), (sd,) = moments(y, fitted.weights)
        label = f"{shortened(fitted.label(column))} ({mean:.4g}, sd {sd:.3g})"
        lines.append(_Line(label, (fitted.level(column) - mean) / (sd or 1)))
    return lines


def _panel(lines: list[_Line], styles: Styles, ax: Axes) -> None:
    places = np.array([place for place, line in enumerate(lines) if line.table is not None])
    values = np.array([rows[["5%", "mean", "95%"]] for _, rows, _ in lines if rows is not None])
    has_headings = len(places) < len(lines)
    offsets = np.linspace(-1, 1, len(styles)) * min(0.08 * (len(styles) - 1), 0.3)
    for offset, style, (low, mean, high) in zip(
        offsets, styles.values(), values.transpose(1, 2, 0), strict=True
    ):
        ax.hlines(places + offset, low, high, color=style["color"], linewidth=1)
        ax.plot(mean, places + offset, linestyle="none", markersize=4, clip_on=False, **style)
        if not has_headings:
            ax.plot(mean, places + offset, color=style["color"], linewidth=0.8, alpha=0.35)
    labels = [line.label for line in lines]
    text.name_ticks(ax.yaxis, range(len(lines)), labels, fontsize=size_of_labels(len(lines)))
    for place, label in enumerate(ax.get_yticklabels()):
        if lines[place].begins and has_headings:
            label.set_fontweight("bold")
            ax.axhline(place - 0.5, color="0.85", linewidth=0.8)
    ax.tick_params(axis="y", length=0)
    ax.set_ylim(len(lines) - 0.4, -0.6)


def _split(ax: Axes, above: int, below: int) -> Axes:
    if (place := ax.get_subplotspec()) is None:
        raise InputError(
            "Answers and numbers need two panels. Give axes from pyplot.subplots, or only one kind "
            "in columns=."
        )
    grid = place.subgridspec(2, 1, height_ratios=[above + 0.2, below + 0.2])
    ax.set_subplotspec(grid[0])
    return ax.figure.add_subplot(grid[1])
