"""The observations by their components, with what was fitted to them."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from scipy import stats

from slt_stan.core import Array
from slt_stan.plots import text
from slt_stan.plots.common import shorten
from slt_stan.plots.fitted import Fitted, Styles

_SURE = 0.9  # an observation with a lower membership gets an open marker
_RADIUS = math.sqrt(stats.chi2.ppf(0.9, 2))  # in sds, of the ellipse that holds 90%
_BINS = 40  # of a histogram
_MOST_WHOLE_BINS = 80  # whole numbers get a bin each, up to this range
_EXPOSURES = 50  # quantiles of the exposure, over which a count's fitted curve is averaged
_MOST_BREAKS = 100  # that are marked, beyond which the marks would hide the series


def draw_series(fitted: Fitted, column: Any, styles: Styles, ax: Axes) -> None:
    """Draw one sequence after another, with the line broken between them."""
    sequence = fitted.get_given("sequence", 0)
    order = np.argsort(sequence, kind="stable")
    step = order.argsort().astype(float)
    y = fitted.result.observed[column].to_numpy(float)
    breaks = 1 + np.flatnonzero(np.diff(sequence[order]))
    line = (np.insert(values[order], breaks, np.nan) for values in (step, y))
    ax.plot(*line, color="0.8", linewidth=0.6, zorder=0)
    if len(breaks) <= _MOST_BREAKS:
        for place in breaks:
            ax.axvline(place - 0.5, color="0.4", linewidth=0.7, linestyle=":")
    draw_points(fitted, np.column_stack([step, y]), np.ones(len(y)), styles, ax)
    answers = fitted.get_answers(column)
    if answers:
        text.name_ticks(ax.yaxis, range(len(answers)), map(shorten, answers))
    ax.margins(x=0.01)
    ax.set_xlabel(f"step, through {len(breaks) + 1} sequences in turn" if len(breaks) else "row")
    text.label(ax, y=fitted.get_label(column))


def draw_scatter(fitted: Fitted, columns: list[Any], styles: Styles, ax: Axes) -> None:
    """Draw two columns against each other, with a cross and an ellipse for each component.

    Counts are shown as rates, and have no ellipse.
    """
    xy = fitted.result.observed[columns].to_numpy(float)
    exposure = fitted.get_given("exposure", 1)
    are_counts = np.array([fitted.is_count(column) for column in columns])
    draw_points(fitted, xy / np.where(are_counts, exposure[:, None], 1), fitted.weights, styles, ax)
    centres = np.column_stack([fitted.get_level(column)["mean"] for column in columns])
    for k, style in enumerate(styles.values()):
        ax.plot(*centres[k], "P", color=style["color"], markersize=9, markeredgecolor="white")
        if not are_counts.any():
            normals = [fitted.get_normal(column) for column in columns]
            means, sds = np.array([(each.mean[k], each.sd[k]) for each in normals]).T
            ring = trace_ellipse(means, sds, fitted.get_correlation(*columns)[k])
            ring = np.column_stack([n.backward(z) for n, z in zip(normals, ring.T, strict=True)])
            ax.plot(*ring.T, color=style["color"], linewidth=1.2)
    per = " / exposure" if (exposure != 1).any() else ""
    names = [fitted.get_label(name) + (per if fitted.is_count(name) else "") for name in columns]
    text.label(ax, x=names[0] + note_missing(np.isnan(xy).any(axis=1), fitted), y=names[1])


def trace_ellipse(centre: Array, sd: Array, correlation: float) -> Array:
    """Return points on the ellipse that holds 90% of a normal density, as (point, 2)."""
    angle = np.linspace(0, 2 * np.pi, 120)[:, None] + [0, np.arccos(np.clip(correlation, -1, 1))]
    return np.asarray(centre + _RADIUS * sd * np.cos(angle))


def draw_histogram(fitted: Fitted, column: Any, styles: Styles, ax: Axes) -> None:
    """Draw one column's histogram, stacked by membership, with the fitted curves."""
    y = fitted.result.observed[column].to_numpy(float)
    is_kept = ~np.isnan(y)
    note = note_missing(np.isnan(y), fitted)
    y, weights = y[is_kept], fitted.weights[is_kept]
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
    x, chances = _compute_chances(fitted, column, edges, is_kept)
    curves = weights.sum() * fitted.result.shares.to_numpy()[:, None] * chances
    for curve, style in zip(curves, styles.values(), strict=True):
        ax.plot(x, curve, color=style["color"], linewidth=1.5)
    ax.plot(x, curves.sum(axis=0), "k--", linewidth=1, label="fitted, in all")
    text.label(ax, x=fitted.get_label(column) + note)
    ax.set_ylabel("observations, shared by membership")


def _compute_chances(
    fitted: Fitted, column: Any, edges: Array, is_kept: Array
) -> tuple[Array, Array]:
    """Return places on the axis, and each component's chance of a bin about each."""
    width = edges[1] - edges[0]
    if not fitted.is_count(column):
        x = np.linspace(edges[0] - width, edges[-1] + width, 400)
        bin_edges = x + width * np.array([-0.5, 0.5])[:, None, None]
        normal = fitted.get_normal(column)
        below = stats.norm.cdf(normal.forward(bin_edges), normal.mean[:, None], normal.sd[:, None])
        return x, np.diff(below, axis=0)[0]
    level = fitted.get_level(column)["mean"].to_numpy()[:, None]
    exposures = np.quantile(
        fitted.get_given("exposure", 1)[is_kept],
        (np.arange(_EXPOSURES) + 0.5) / _EXPOSURES,
        weights=fitted.weights[is_kept],
        method="inverted_cdf",
    )
    below = stats.poisson.cdf(edges, level * exposures[:, None, None]).mean(axis=0)
    return edges[:-1] + width / 2, np.diff(below)


def draw_points(fitted: Fitted, xy: Array, weights: Array, styles: Styles, ax: Axes) -> None:
    """Draw the observations. A marker's area grows with the people that its row stands for."""
    labels = fitted.result.labels.to_numpy()
    is_sure = fitted.result.membership.max(axis=1).to_numpy() >= _SURE
    area = 14 * weights / max(1, weights.max() / 25)
    for k, style in styles.items():
        ax.plot([], [], linestyle="none", markersize=4, **style)
        for rows, face in ((is_sure, style["color"]), (~is_sure, "white")):
            is_drawn = rows & (labels == k)
            look = {"marker": style["marker"], "edgecolors": style["color"], "linewidths": 0.8}
            ax.scatter(
                xy[is_drawn, 0], xy[is_drawn, 1], area[is_drawn], facecolors=face, alpha=0.8, **look
            )
    if not is_sure.all():
        ax.scatter([], [], 16, "white", edgecolors="grey", label=f"under {_SURE:.0%} sure")


def note_missing(is_missing: Array, fitted: Fitted) -> str:
    """Return a note of how many people a missing value keeps off the figure, if any."""
    count = fitted.weights @ is_missing
    return f" ({count:.0f} with a gap not shown)" if count else ""
