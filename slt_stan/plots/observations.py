"""The observations by their components, with what was fitted to them."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from scipy import stats

from slt_stan.core import Array
from slt_stan.plots import text
from slt_stan.plots.common import shortened
from slt_stan.plots.fitted import Fitted, Styles

_SURE = 0.9
_RADIUS = math.sqrt(stats.chi2.ppf(0.9, 2))  # in sds, of the ellipse that holds 90%
_MOST_WHOLE_BINS, _BINS, _EXPOSURES = 80, 40, 50
_MOST_BREAKS = 100  # that are marked, beyond which the marks would hide the series


def series(fitted: Fitted, column: Any, styles: Styles, ax: Axes) -> None:
    """One sequence after another, with the line broken between them."""
    sequence = fitted.given("sequence", 0)
    order = np.argsort(sequence, kind="stable")
    step, y = order.argsort().astype(float), fitted.result.observed[column].to_numpy(float)
    breaks = 1 + np.flatnonzero(np.diff(sequence[order]))
    line = (np.insert(values[order], breaks, np.nan) for values in (step, y))
    ax.plot(*line, color="0.8", linewidth=0.6, zorder=0)
    for place in breaks if len(breaks) <= _MOST_BREAKS else ():
        ax.axvline(place - 0.5, color="0.4", linewidth=0.7, linestyle=":")
    _points(fitted, np.column_stack([step, y]), np.ones(len(y)), styles, ax)
    if answers := fitted.answers(column):
        text.name_ticks(ax.yaxis, range(len(answers)), map(shortened, answers))
    ax.margins(x=0.01)
    ax.set_xlabel(f"step, through {len(breaks) + 1} sequences in turn" if len(breaks) else "row")
    text.label(ax, y=fitted.label(column))


def scatter(fitted: Fitted, columns: list[Any], styles: Styles, ax: Axes) -> None:
    """Counts are shown as rates, and have a cross at each component's rates and no ellipse."""
    xy, exposure = fitted.result.observed[columns].to_numpy(float), fitted.given("exposure", 1)
    are_counts = np.array([fitted.is_count(column) for column in columns])
    _points(fitted, xy / np.where(are_counts, exposure[:, None], 1), fitted.weights, styles, ax)
    centres = np.column_stack([fitted.level(column)["mean"] for column in columns])
    for k, style in enumerate(styles.values()):
        ax.plot(*centres[k], "P", color=style["color"], markersize=9, markeredgecolor="white")
        if not are_counts.any():
            angle, shift = (
                np.linspace(0, 2 * np.pi, 120),
                np.arccos(fitted.correlation(*columns)[k]),
            )
            radii = _RADIUS * np.array([fitted.sd(column)[k] for column in columns])
            ring = centres[k] + radii * np.cos(angle[:, None] + [0, shift])
            ax.plot(*ring.T, color=style["color"], linewidth=1.2)
    per = " / exposure" * bool((exposure != 1).any())
    names = [fitted.label(c) + per * fitted.is_count(c) for c in columns]
    text.label(ax, x=names[0] + _left_out(np.isnan(xy).any(axis=1), fitted), y=names[1])


def histogram(fitted: Fitted, column: Any, styles: Styles, ax: Axes) -> None:
    y = fitted.result.observed[column].to_numpy(float)
    is_kept = ~np.isnan(y)
    note, y, weights = _left_out(np.isnan(y), fitted), y[is_kept], fitted.weights[is_kept]
    edges = np.histogram_bin_edges(y, _BINS)
    if (y == np.round(y)).all() and np.ptp(y) >= 1:  # bins of equally many whole numbers
        width = 1 if np.ptp(y) <= _MOST_WHOLE_BINS else math.ceil(np.ptp(y) / _BINS)
        edges = np.arange(y.min() - 0.5, y.max() + width, width)
    ax.hist(
        [y] * len(styles),
        edges.tolist(),
        weights=[fitted.result.membership[k].to_numpy()[is_kept] * weights for k in styles],
        stacked=True,
        color=[style["color"] for style in styles.values()],
        label=[style["label"] for style in styles.values()],
        alpha=0.45,
        edgecolor="white",
        linewidth=0.3,
    )
    x, chances = _chances(fitted, column, edges, is_kept)
    curves = weights.sum() * fitted.result.shares.to_numpy()[:, None] * chances
    for curve, style in zip(curves, styles.values(), strict=True):
        ax.plot(x, curve, color=style["color"], linewidth=1.5)
    ax.plot(x, curves.sum(axis=0), "k--", linewidth=1, label="fitted, in all")
    text.label(ax, x=fitted.label(column) + note)
    ax.set_ylabel("observations, shared by membership")


def _chances(fitted: Fitted, column: Any, edges: Array, is_kept: Array) -> tuple[Array, Array]:
    """Places, and each component's chance of a bin about each."""
    level, width = fitted.level(column)["mean"].to_numpy()[:, None], edges[1] - edges[0]
    if not fitted.is_count(column):
        x = np.linspace(edges[0] - width, edges[-1] + width, 400)
        bin_edges = x + width * np.array([-0.5, 0.5])[:, None, None]
        return x, np.diff(stats.norm.cdf(bin_edges, level, fitted.sd(column)[:, None]), axis=0)[0]
    exposures = np.quantile(
        fitted.given("exposure", 1)[is_kept],
        (np.arange(_EXPOSURES) + 0.5) / _EXPOSURES,
        weights=fitted.weights[is_kept],
        method="inverted_cdf",
    )
    below = stats.poisson.cdf(edges, level * exposures[:, None, None]).mean(axis=0)
    return edges[:-1] + width / 2, np.diff(below)


def _points(fitted: Fitted, xy: Array, weights: Array, styles: Styles, ax: Axes) -> None:
    """A marker's area grows with the people that its row stands for."""
    labels = fitted.result.labels.to_numpy()
    is_sure = fitted.result.membership.max(axis=1).to_numpy() >= _SURE
    area = 14 * weights / max(1, weights.max() / 25)
    for k, style in styles.items():
        ax.plot([], [], linestyle="none", markersize=4, **style)
        for rows, face in ((is_sure, style["color"]), (~is_sure, "white")):
            own = rows & (labels == k)
            look = {"marker": style["marker"], "edgecolors": style["color"], "linewidths": 0.8}
            ax.scatter(xy[own, 0], xy[own, 1], area[own], facecolors=face, alpha=0.8, **look)
    if not is_sure.all():
        ax.scatter([], [], 16, "white", edgecolors="grey", label=f"under {_SURE:.0%} sure")


def _left_out(is_gap: Array, fitted: Fitted) -> str:
    count = fitted.weights @ is_gap
    return f" ({count:.0f} with a gap not shown)" if count else ""
