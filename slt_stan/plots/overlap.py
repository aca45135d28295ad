"""Many columns in one scatter plot: along the two directions that best part the components."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes

from slt_stan.clustering import Clusters
from slt_stan.core import Array
from slt_stan.plots import components, observations, text
from slt_stan.plots.common import shorten
from slt_stan.plots.fitted import Fitted
from slt_stan.results import InputError

_FLAT = 1e-10  # of the largest variance; a direction with less has none
_OF_SPREADS = 1e-3  # the weight of unequal spreads, which thus only fill in where means cannot
_ROOM = 40  # characters of an axis's label, within which it names two columns


def overlap(
    result: Clusters, *, columns: Sequence[Any] | None = None, ax: Axes | None = None
) -> Axes:
    """How far the components overlap, in two or more columns of numbers.

    The axes are the discriminant directions, in sds within a component. Each is labelled by the
    columns that follow it most closely. An ellipse holds about 90% of a component, and open markers
    are observations that are less than 90% sure of theirs.

    columns: those of the data to use; by default all that are numbers.
    """
    if not isinstance(result, Clusters):
        raise InputError("Expected what slt.clusters returns.")
    fitted = Fitted(result)
    shown = [c for c in components.choose_columns(result, columns) if not fitted.get_answers(c)]
    if len(shown) < 2:
        raise InputError("This figure needs two columns of numbers. Use slt.plots.clusters.")
    y = np.column_stack([fitted.get_normal_values(column) for column in shown])
    is_whole = ~np.isnan(y).any(axis=1)
    people = (fitted.result.membership.to_numpy().T * fitted.weights)[:, is_whole]
    if is_whole.sum() <= len(shown) + len(people):
        raise InputError("Too few rows have all these columns. Name fewer in columns=.")
    y = (y - y[is_whole].mean(axis=0)) / (y[is_whole].std(axis=0) + 1e-300)
    xy = y @ _find_directions(y[is_whole], people)

    ax = ax or pyplot.subplots(figsize=(6.6, 4.4), layout="constrained")[1]
    styles = components.make_styles(result)
    observations.draw_points(fitted, xy, fitted.weights, styles, ax)
    for centre, spread, style in zip(
        *_summarise(xy[is_whole], people), styles.values(), strict=True
    ):
        sd = np.sqrt(np.diag(spread)) + 1e-300
        ring = observations.trace_ellipse(centre, sd, spread[0, 1] / sd.prod())
        ax.plot(*ring.T, color=style["color"], linewidth=1.2)
    first, second = (_name(y[is_whole], along, fitted, shown) for along in xy[is_whole].T)
    note = observations.note_missing(~is_whole, fitted)
    text.label(ax, x=f"first direction{first}{note}", y=f"second direction{second}")
    ax.legend(frameon=False, title="component", loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def _summarise(y: Array, people: Array) -> tuple[Array, Array]:
    """Return each component's mean and covariance, given its people as (component, row)."""
    shares = people / (people.sum(axis=1, keepdims=True) + 1e-300)
    means = shares @ y
    spreads = [(y - mean).T * share @ (y - mean) for mean, share in zip(means, shares, strict=True)]
    return means, np.array(spreads)


def _find_directions(y: Array, people: Array) -> Array:
    """Return Fisher's first two directions, as (column, 2).

    The means of two components differ in only one. The next is that in which their spreads do
    (Scrucca 2010, Statistics and Computing 20), and with one component they are the principal axes.
    """
    if len(people) == 1:
        values, vectors = np.linalg.eigh(_summarise(y, people)[1][0])
        return np.asarray((vectors / np.sqrt(np.maximum(values, _FLAT)))[:, :-3:-1])
    shares = people.sum(axis=1) / people.sum()
    means, spreads = _summarise(y, people)
    values, vectors = np.linalg.eigh(np.tensordot(shares, spreads, 1))
    whitening = vectors / np.sqrt(np.maximum(values, _FLAT * values.max()))
    offsets = (means - shares @ means) @ whitening
    excess = whitening.T @ spreads @ whitening - np.eye(len(values))
    differences = offsets.T * shares @ offsets + _OF_SPREADS * np.tensordot(
        shares, excess @ excess, 1
    )
    directions = whitening @ np.linalg.eigh(differences)[1][:, :-3:-1]
    return np.asarray(directions * np.copysign(1, (y.T @ y @ directions).sum(axis=0)))


def _name(y: Array, along: Array, fitted: Fitted, columns: list[Any]) -> str:
    """Return a line that names the columns that correlate most with a direction."""
    correlations = y.T @ along
    words = [
        f"{'high' if correlations[k] > 0 else 'low'} {shorten(fitted.get_label(columns[k]))}"
        for k in np.argsort(-np.abs(correlations))[:2]
    ]
    both = ", ".join(words)
    return f": {both if len(both) <= _ROOM else words[0]}"
