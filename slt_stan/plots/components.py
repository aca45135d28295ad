"""Figures of a fit's components."""

import itertools
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes

from slt_stan.clustering import Clusters
from slt_stan.results import InputError

_COLOURS = ("#14487f", "#d9822b", "#3d8b5a", "#b0413e", "#7a5195", "#777777", "#56b4e9")
_MARKERS = "os^Dv"
_LINE, _MOST_HEIGHT = 0.19, 40  # inches


def clusters(
    result: Clusters, *, columns: Sequence[Any] | None = None, ax: Axes | None = None
) -> Axes:
    """What `slt.clusters` found: each class's answers, a series, a histogram or a scatter plot.

    columns: the one or two columns of the data to show; by default the first. Open markers are
        observations that are less than 90% sure of their component.
    """
    if not isinstance(result, Clusters):
        raise InputError("Expected what slt.clusters returns.")
    known = list(result.observed.columns)
    shown = known[:2] if columns is None else np.array(columns, object).ravel().tolist()
    if not 0 < len(shown) <= 2 or any(name not in known for name in shown):
        raise InputError(f"columns must be one or two of {known}.")
    ax = ax or pyplot.subplots(figsize=size_of(result), layout="constrained")[1]
    cycles = itertools.cycle(_COLOURS), itertools.cycle(_MARKERS)
    styles = {
        k: {"color": colour, "marker": marker, "label": f"{k} ({share:.0%})"}
        for (k, share), colour, marker in zip(
            result.membership.mean().items(), *cycles, strict=False
        )
    }
    y = result.observed[shown].to_numpy()
    names = [name if isinstance(name, str) else f"y, column {name}" for name in shown]
    if result.model == "LatentClass":
        _profiles(result, styles, ax)
    elif result.model == "HiddenMarkov":
        ax.plot(y[:, 0], color="0.8", linewidth=0.6, zorder=0)
        _points(
            result, np.column_stack([np.arange(len(y)), y[:, 0]]), ["row", names[0]], styles, ax
        )
    elif len(shown) == 2:
        _points(result, y, names, styles, ax)
    else:
        _histogram(result, y[:, 0], styles, ax)
        ax.set_xlabel(names[0] if len(known) > 1 or known != [0] else "y", parse_math=False)
    ax.legend(frameon=False, title="component", loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def size_of(result: Clusters) -> tuple[float, float]:
    """In inches. A class's answers need a line each."""
    if result.model != "LatentClass":
        return 5, 3.8
    return 7, float(np.clip(0.9 + _LINE * len(_lines(result)), 3.8, _MOST_HEIGHT))


def _points(result: Clusters, xy: Any, names: list[str], styles: dict[Any, Any], ax: Axes) -> None:
    labels, is_sure = result.labels.to_numpy(), result.membership.max(axis=1).to_numpy() >= 0.9
    for k, style in styles.items():
        ax.plot(*xy[(labels == k) & is_sure].T, linestyle="none", markersize=4, **style)
        hollow = style | {"label": None, "markerfacecolor": "white"}
        ax.plot(*xy[(labels == k) & ~is_sure].T, linestyle="none", markersize=4, **hollow)
    ax.set_xlabel(names[0], parse_math=False)
    ax.set_ylabel(names[1], parse_math=False)


def _histogram(result: Clusters, y: Any, styles: dict[Any, Any], ax: Axes) -> None:
    is_small_count = (y == np.round(y)).all() and np.ptp(y) <= 80
    bins = np.arange(y.min() - 0.5, y.max() + 1).tolist() if is_small_count else 40
    ax.hist(
        [y] * len(styles),
        bins,
        weights=[result.membership[k] for k in styles],
        stacked=True,
        color=[style["color"] for style in styles.values()],
        label=[style["label"] for style in styles.values()],
        edgecolor="white",
        linewidth=0.3,
    )
    ax.set_ylabel("observations, shared by membership")


def _lines(result: Clusters) -> list[tuple[str, str | None, bool]]:
    """Each has a label, its answer if any, and whether it begins an item. Of two answers, only
    the second is shown."""
    answers = list(result.summary.xs("probability", level="parameter").loc[1].index)
    lines: list[tuple[str, str | None, bool]] = []
    for item in result.observed.columns:
        title, start = textwrap.shorten(str(item), 45, placeholder="…"), len(f"{item}: ")
        own = [answer for answer in answers if answer.startswith(f"{item}: ")]
        if len(own) == 2:
            lines.append((f"{title}: {own[1][start:][:25]}", own[1], True))
        else:
            lines += [
                (title, None, True),
                *((answer[start:][:45], answer, False) for answer in own),
            ]
    return lines


def _profiles(result: Clusters, styles: dict[Any, Any], ax: Axes) -> None:
    table = result.summary.xs("probability", level="parameter")
    labels, answers, begins = zip(*_lines(result), strict=True)
    for offset, (k, style) in zip(np.linspace(-0.2, 0.2, len(styles)), styles.items(), strict=True):
        rows, places = table.loc[k].reindex(list(answers)), np.arange(len(labels)) + offset
        ax.hlines(places, rows["5%"], rows["95%"], color=style["color"], linewidth=1)
        ax.plot(rows["mean"], places, linestyle="none", markersize=4, **style)
    size = min(9, 55 * _MOST_HEIGHT / len(labels))
    ax.set_yticks(range(len(labels)), labels, fontsize=size, parse_math=False)
    for place, label in enumerate(ax.get_yticklabels()):
        if begins[place] and not all(begins):
            label.set_fontweight("bold")
            ax.axhline(place - 0.5, color="0.85", linewidth=0.8)
    ax.tick_params(axis="y", length=0)
    ax.set(xlim=(0, 1), ylim=(len(labels) - 0.4, -0.6), xlabel="probability, with 90% interval")
