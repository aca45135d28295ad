"""Figures of a ranking."""

import itertools
import math
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes

from slt_stan.plots import text
from slt_stan.plots.common import STYLES, drop_line, prepare_panel
from slt_stan.plots.studies import draw_mean_rlct
from slt_stan.results import InputError
from slt_stan.selection.publishing import LABELS
from slt_stan.selection.ranking import find_advised, size_probabilities

_LINEAR_WITHIN = 20  # nats from the best model; beyond, the axis may be logarithmic
_COMPRESSED_BEYOND = 3 * _LINEAR_WITHIN  # it is, if any model lies further off than this
_FAR_EXPONENT = 10  # of a Bayes factor; an axis that reaches it labels it in place of 5


def criterion(table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Each criterion in a table from `select` or `compare`, against model size, with ±2 MCSE.

    The posterior probability of each size stands above it, if the table has that. Each criterion
    is measured from its own best value. The axis is linear up to 20 nats and logarithmic
    beyond, so hopeless models do not flatten the close ones.
    """
    if "improper" in getattr(table, "attrs", {}):  # only their differences are drawn
        table = table.assign(free_energy=table["delta"], free_energy_mcse=table["delta_mcse"])
    present = [name for name in getattr(table, "columns", ()) if name in LABELS]
    if not present:
        raise InputError("Expected a table from slt.select or slt.compare.")
    present.sort(key=lambda name: name != table.attrs.get("criterion"))
    ax = prepare_panel(ax)
    ordered, places = _arrange_by_size(table, ax)
    excess = ordered[present] - ordered[present].min()
    for name, style in zip(present, itertools.cycle(STYLES)):
        error = 2 * ordered[f"{name}_mcse"] if f"{name}_mcse" in ordered else None
        label = LABELS[name] + (" ± 2 MCSE" if error is not None else "")
        style = style if _find_sizes(table) else drop_line(style)  # names have no order
        ax.errorbar(places, excess[name], error, capsize=3, markersize=5, label=label, **style)
    if "delta_se" in ordered:
        label = "± 2 delta_se"
        band: dict[str, Any] = {"fmt": "none", "color": "0.8", "linewidth": 6, "zorder": 0}
        ax.errorbar(places, ordered["delta"], 2 * ordered["delta_se"], label=label, **band)
    if table.attrs.get("criterion") == "free_energy" and "sizes" in table.attrs:
        taken = ordered.index.get_loc(find_advised(table))
        label = "the most probable size"
        ring = drop_line(STYLES[1], marker="o", markersize=12, markerfacecolor="none")
        ax.plot(places[taken], excess["free_energy"].iloc[taken], label=label, **ring)
    probability = size_probabilities(table)
    if probability is not None:
        above = ax.secondary_xaxis("top")
        above.set_xticks(places, [f"{p:.2f}" for p in probability[ordered.index]], fontsize=9)
        above.set_xlabel(f"probability, under a {table.attrs['prior']} prior", fontsize=9)
    _scale_excess_axis(ax, excess.max().max())
    ax.legend(frameon=False)
    return ax


def _scale_excess_axis(ax: Axes, high: float) -> None:
    """Scale and label the y axis, for models up to `high` nats above the best."""
    if high > _COMPRESSED_BEYOND:
        ax.set_yscale("symlog", linthresh=_LINEAR_WITHIN, linscale=2)
        decades = 10.0 ** np.arange(2, math.log10(high) + 1)
        ax.set_yticks([*range(0, _LINEAR_WITHIN + 1, 5), *decades])
        ax.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,.0f}"))
        ax.set_ylim(-2, 2 * high)
        ax.axhline(_LINEAR_WITHIN, color="0.85", linewidth=0.8, zorder=0)
    scale = f"\n(log scale above {_LINEAR_WITHIN})" if ax.get_yscale() == "symlog" else ""
    ax.set_ylabel(f"nats above the best model{scale}")


def inclusion(result: Any, *, ax: Axes | None = None) -> Axes:
    """Each term's Bayes factor from `slt.inclusion`, with ±2 MCSE. Beyond 100 either way, the axis
    is compressed, so that a decisive term does not flatten the others."""
    terms = getattr(result, "terms", None)
    if not isinstance(terms, pd.DataFrame):
        raise InputError("Expected what slt.inclusion returned.")
    ax = prepare_panel(ax)
    terms = terms.dropna(subset="log_bayes_factor")
    logs, errors = (terms[k] / math.log(10) for k in ("log_bayes_factor", "log_bayes_factor_mcse"))
    places = np.arange(len(terms))
    ax.hlines(places, 0, logs, color="0.8", zorder=0)
    ax.errorbar(logs, places, xerr=2 * errors, capsize=3, **drop_line(STYLES[0]))
    ax.axvline(0, color="0.4", linewidth=1)
    ax.set_xscale("symlog", linthresh=2, linscale=2)
    low, high = min(1.3 * logs.min(), -1.3), max(1.3 * logs.max(), 1.3)
    shown = sorted([0, *_choose_exponents(high), *(-k for k in _choose_exponents(-low))])
    ax.set_xticks(shown, [f"{10.0**k:g}" if abs(k) <= 2 else f"$10^{{{k}}}$" for k in shown])
    text.name_ticks(ax.yaxis, places, terms.index)
    ax.set(xlim=(low, high), ylim=(len(terms) - 0.5, -0.5), xlabel="Bayes factor for inclusion")
    if logs.abs().max() > 2:
        ax.set_xlabel("Bayes factor for inclusion (compressed where shaded)")
        for start, end in ((2, max(high, 2)), (min(low, -2), -2)):
            ax.axvspan(start, end, color="0.94", zorder=-1)
    ax.minorticks_off()
    return ax


def _choose_exponents(largest: float) -> list[int]:
    """Return the exponents of 10 to label on one side. The labels of 10⁵ and 10¹⁰ would touch."""
    middle = max((k for k in (3, 5, _FAR_EXPONENT) if k <= largest), default=3)
    return [k for k in (1, 2, middle, 100, 1000) if k <= largest]


def rlct(table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Estimated λ against model size, beside the theory and half the dimension.

    table: a ranking by WBIC, or a study of "rlct". A study is drawn for each n, against the one
        setting in which its models differ.
    """
    if "replicate" in getattr(table, "columns", ()):
        return draw_mean_rlct(table, ax)
    if "rlct" not in getattr(table, "columns", ()):
        raise InputError('Expected a ranking with criterion="wbic", or a table from slt.study.')
    ax = prepare_panel(ax)
    ordered, places = _arrange_by_size(table, ax)
    estimate = drop_line(STYLES[0], markersize=4, zorder=3)
    ax.errorbar(
        places,
        ordered["rlct"],
        2 * ordered["rlct_mcse"],
        capsize=3,
        label="estimate ± 2 MCSE",
        **estimate,
    )
    if "rlct_theory" in table:
        kind = "upper bound" if table.attrs.get("rlct_is_bound") else "theory"
        label = f"{kind}, if size {table['assumed_true_size'].iloc[0]} is true"
        ax.plot(places, ordered["rlct_theory"], markersize=8, label=label, **STYLES[1])
    half = table.attrs.get("half_parameters")
    if half:
        ax.plot(
            places,
            [half[name] for name in ordered.index],
            label="half the dimension (BIC)",
            **STYLES[3],
        )
    ax.set_ylabel("learning coefficient λ")
    ax.legend(frameon=False)
    return ax


def _find_sizes(table: pd.DataFrame) -> dict[Any, Any]:
    """Return each model's size, or nothing if the models have only names."""
    is_numbered = pd.api.types.is_numeric_dtype(table.index)
    return dict(table.attrs.get("sizes") or {name: name for name in table.index if is_numbered})


def _arrange_by_size(table: pd.DataFrame, ax: Axes) -> tuple[pd.DataFrame, list[float]]:
    """Label the x axis, and return the rows in order of size and where to draw them.

    Models with no size keep their order.
    """
    sizes = _find_sizes(table)
    names = sorted(table.index, key=sizes.__getitem__) if sizes else list(table.index)
    places = [sizes[name] if sizes else place for place, name in enumerate(names)]
    text.name_ticks(ax.xaxis, places, places if sizes else names)
    ax.set_xlabel("model size" if sizes else "model")
    return table.loc[names], places
