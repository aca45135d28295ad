"""The figure of a factor model."""

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes

from slt_stan.factors.result import Loadings
from slt_stan.plots import text
from slt_stan.plots.common import LINE, STYLES, choose_font_size, choose_height, shorten
from slt_stan.results import InputError

_SALIENT = 0.3  # the customary least loading that is interpreted
_STRIP = 2.2  # each factor's width, in loadings


def loadings(result: Loadings, *, ax: Axes | None = None) -> Axes:
    """What `slt.loadings` found: a column of bars for each factor, with 90% intervals.

    Variables are grouped by the factor on which they load most. Bars under 0.3 are pale.
    """
    if not isinstance(result, Loadings):
        raise InputError("Expected what slt.loadings returns.")
    ax = ax or pyplot.subplots(figsize=choose_figure_size(result), layout="constrained")[1]
    shape = result.matrix.shape
    mean, low, high = (result.summary[k].to_numpy().reshape(shape) for k in ("mean", "5%", "95%"))
    main = np.abs(mean).argmax(axis=1)
    rows = np.lexsort([-np.abs(mean).max(axis=1), main])
    places = np.arange(len(mean))
    strip = _STRIP * max(1, np.abs([low, high]).max())  # an oblique loading can exceed 1
    centres = strip * np.arange(shape[1])
    for k, centre in enumerate(centres):
        colours = [STYLES[int(value < 0)]["color"] for value in mean[rows, k]]
        bars = ax.barh(places, mean[rows, k], 0.7, centre, color=colours)
        for bar in bars:
            bar.set_alpha(0.8 if abs(bar.get_width()) >= _SALIENT else 0.3)
        ax.hlines(places, centre + low[rows, k], centre + high[rows, k], "black", linewidth=1)
        ax.axvline(centre, color="0.5", linewidth=0.6)
        ax.axvline(centre + strip / 2, color="0.85", linewidth=0.8)
    for edge in np.flatnonzero(np.diff(main[rows])):
        ax.axhline(edge + 0.5, color="0.85", linewidth=0.8, zorder=0)
    names = [shorten(name) for name in result.matrix.index[rows]]
    text.name_ticks(ax.yaxis, places, names, fontsize=choose_font_size(len(names)))
    ax.tick_params(axis="y", length=0)
    ticks = (centres[:, None] + [-0.6, 0, 0.6]).ravel()
    ax.set_xticks(ticks, ["−0.6", "0", "0.6"] * shape[1], fontsize=8)
    titles = [f"factor {k}\n{share:.0%}" for k, share in result.explained["mean"].items()]
    above = ax.secondary_xaxis("top")
    above.set_xticks(centres, titles, fontsize=9)
    above.tick_params(length=0)
    rotated = f" ({result.rotation})" if shape[1] > 1 else ""
    ax.set_xlabel(f"standardised loading{rotated}, with 90% interval")
    ax.set(xlim=(-strip / 2, centres[-1] + strip / 2), ylim=(len(names) - 0.4, -0.6))
    return ax


def choose_figure_size(result: Loadings) -> tuple[float, float]:
    """Return the width and height in inches that suit the figure of these loadings."""
    variables, factors = result.matrix.shape
    longest = max(len(shorten(name)) for name in result.matrix.index)
    return min(max(5, 0.6 + longest * LINE / 3 + 1.3 * factors), 30), choose_height(variables + 2)
