"""Figures. Each takes a result, draws on the axes given or on new ones, and returns the axes.

Series differ by marker and line as well as by colour, so that they also work in grey.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import pyplot, ticker
from matplotlib.axes import Axes

from slt_stan import arguments
from slt_stan.evidence.ladder import FreeEnergy, Ladder
from slt_stan.results import InputError
from slt_stan.selection.ranking import LABELS
from slt_stan.studies.summary import summarize

__all__ = ["criterion", "errors", "ladder", "rlct"]

_STYLES: list[dict[str, Any]] = [
    {"color": "#14487f", "marker": "o", "linestyle": "-"},
    {"color": "#d9822b", "marker": "s", "linestyle": "--", "markerfacecolor": "white"},
    {"color": "#3d8b5a", "marker": "^", "linestyle": "-."},
    {"color": "#777777", "marker": "x", "linestyle": ":"},
]
_LINEAR_WITHIN = 20  # nats


def criterion(table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Each criterion in a table from `select` or `compare`, against model size, with ±2 MCSE.

    Each is measured from its own best value. The axis is linear up to 20 nats and logarithmic
    beyond, so hopeless models do not flatten the close ones.
    """
    present = [name for name in getattr(table, "columns", ()) if name in LABELS]
    if not present:
        raise InputError("Expected a table from slt.select or slt.compare.")
    (ax,) = _axes(None if ax is None else [ax], 1)
    ordered, places = _by_size(table, ax)
    excess = ordered[present] - ordered[present].min()
    for name, style in zip(present, itertools.cycle(_STYLES)):
        error = 2 * ordered[f"{name}_mcse"] if f"{name}_mcse" in ordered else None
        label = LABELS[name] + (" ± 2 MCSE" if error is not None else "")
        ax.errorbar(places, excess[name], error, capsize=3, markersize=5, label=label, **style)
    high = excess.max().max()
    if high > 3 * _LINEAR_WITHIN:
        ax.set_yscale("symlog", linthresh=_LINEAR_WITHIN, linscale=2)
        decades = 10.0 ** np.arange(2, math.log10(high) + 1)
        ax.set_yticks([*range(0, _LINEAR_WITHIN + 1, 5), *decades])
        ax.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,.0f}"))
        ax.set_ylim(-2, 2 * high)
        ax.axhline(_LINEAR_WITHIN, color="0.85", linewidth=0.8, zorder=0)
        ax.annotate(
            "log scale above",
            (1, _LINEAR_WITHIN),
            xycoords=("axes fraction", "data"),
            ha="right",
            va="bottom",
            color="0.45",
            fontsize=8,
        )
    ax.set_ylabel("nats above the best model")
    ax.legend(frameon=False)
    return ax


def rlct(table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Estimated λ against model size, beside the theory and half the number of parameters."""
    if "rlct" not in getattr(table, "columns", ()):
        raise InputError('Expected a table from slt.select or slt.compare with criterion="wbic".')
    (ax,) = _axes(None if ax is None else [ax], 1)
    ordered, places = _by_size(table, ax)
    estimate = _markers(_STYLES[0], markersize=4, zorder=3)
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
        ax.plot(places, ordered["rlct_theory"], markersize=8, label=label, **_STYLES[1])
    if half := table.attrs.get("half_parameters"):
        ax.plot(
            places,
            [half[name] for name in ordered.index],
            label="half the parameters (BIC)",
            **_STYLES[3],
        )
    ax.set_ylabel("learning coefficient λ")
    ax.legend(frameon=False)
    return ax


def errors(
    table: pd.DataFrame, *, kind: str = "mean", axes: Sequence[Axes] | None = None
) -> list[Axes]:
    """A study's quantities against n, one panel each, with a red line at zero.

    kind: "mean" for means with one standard error, or "each" for every data set.
    """
    arguments.one_of("kind", kind, ("mean", "each"))
    summary = summarize(table)
    quantities = list(summary["quantity"].unique())
    panels = _axes(axes, len(quantities))
    # At "wbic" the temperature changes with n, and is still one series.
    varies = summary.groupby(["model", "n", "quantity"]).size().max() > 1
    for ax, quantity in zip(panels, quantities, strict=True):
        source = summary if kind == "mean" else table
        series = source[source["quantity"] == quantity].groupby(
            ["model", "inv_temp"] if varies else ["model"], sort=False
        )
        for (key, rows), style in zip(series, itertools.cycle(_STYLES)):
            label = f"{key[0]}, β = {key[1]:.3g}" if varies else str(key[0])
            if kind == "mean":
                rows = rows.sort_values("n")
                ax.errorbar(
                    rows["n"],
                    rows["mean"],
                    rows["se"],
                    capsize=3,
                    markersize=4,
                    label=label,
                    **style,
                )
            else:
                ax.plot(
                    rows["n"],
                    rows["value"],
                    label=label,
                    markersize=4,
                    alpha=0.5,
                    **_markers(style),
                )
        ax.axhline(0, color="red", linewidth=1)
        ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
        is_error = quantity.startswith(("bayes_", "gibbs_"))
        name = quantity.replace("_", " ").capitalize() + " error" if is_error else quantity
        ax.set_xlabel("number of observations n")
        ax.set_ylabel(name + " (nats per observation)" * is_error)
        ax.set_title("mean ± standard error" if kind == "mean" else "each data set", fontsize=10)
        if series.ngroups > 1:
            ax.legend(frameon=False)
    return panels


def ladder(result: FreeEnergy | Ladder, *, axes: Sequence[Axes] | None = None) -> list[Axes]:
    """E^β[nLₙ] against β, with WBIC and the optimal β; and against 1/β, where λ is its slope."""
    rungs = result.ladder if isinstance(result, FreeEnergy) else result
    if not isinstance(rungs, Ladder):
        raise InputError("Expected a result of slt.free_energy, or its ladder.")
    left, right = panels = _axes(axes, 2)
    line, free_energy = rungs.line(), rungs.free_energy().value
    curve = rungs.curve().iloc[1:]
    # Hotter rungs can lie billions of nats higher, and would hide where the curve meets F.
    near = curve[
        curve["inv_temp"] >= min(line.lowest_inv_temp / 4, curve["inv_temp"].iloc[-3:].min())
    ]
    dots: dict[str, Any] = _STYLES[0] | {"markersize": 4, "capsize": 2}
    left.errorbar(
        near["inv_temp"], near["expected_loss"], 2 * near["mcse"], label="rungs ± 2 MCSE", **dots
    )
    left.axhline(
        free_energy,
        color="0.4",
        linestyle="--",
        linewidth=1,
        label=f"free energy {free_energy:.2f}",
    )
    if (rungs.n or 0) >= 3:
        beta, wbic = 1 / math.log(rungs.n or 0), rungs.wbic().value
        left.axvline(beta, color="0.7", linestyle=":", linewidth=1)
        left.plot(
            beta,
            wbic,
            label=f"WBIC {wbic:.2f}, at β = 1/log n",
            markersize=8,
            zorder=3,
            **_markers(_STYLES[1]),
        )
    if near["expected_loss"].min() < free_energy < curve["expected_loss"].max():
        optimal = rungs.optimal_inv_temp().value
        left.plot(
            optimal,
            free_energy,
            "*",
            color="black",
            markersize=11,
            zorder=4,
            label=f"optimal β = {optimal:.3f}",
        )
    left.set_xscale("log")
    left.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    left.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    left.xaxis.set_minor_formatter(ticker.NullFormatter())
    left.set_xlabel("inverse temperature β")

    right.errorbar(
        1 / near["inv_temp"],
        near["expected_loss"],
        2 * near["mcse"],
        label="rungs ± 2 MCSE",
        **_markers(dots),
    )
    fitted, beyond = (
        np.array([1, 1 / line.lowest_inv_temp]),
        np.array([1, 1 / near["inv_temp"].min()]),
    )
    label = f"slope λ = {line.slope.value:.2f} ± {line.slope.mcse:.2f}" + (
        "" if line.straight else " (not straight)"
    )
    right.plot(
        fitted,
        line.intercept + line.slope.value * fitted,
        color="#d9822b",
        linewidth=2,
        label=label,
    )
    right.plot(
        beyond,
        line.intercept + line.slope.value * beyond,
        color="0.5",
        linestyle=":",
        label="the same line, extended",
    )
    right.set_xlabel("temperature 1/β")
    for ax in panels:
        ax.set_ylabel(r"$E^\beta[nL_n]$ (nats)")
        ax.legend(frameon=False, fontsize=9)
    return panels


def _markers(style: dict[str, Any], **more: Any) -> dict[str, Any]:
    return {**style, "linestyle": "none", **more}


def _axes(given: Sequence[Axes] | None, count: int) -> list[Axes]:
    if given is None:
        _, made = pyplot.subplots(
            1, count, figsize=(5 * count, 3.8), layout="constrained", squeeze=False
        )
        return list(made[0])
    axes = list(np.ravel(np.array(given, dtype=object)))
    if len(axes) != count:
        raise InputError(f"This figure needs {count} axes; got {len(axes)}.")
    return axes


def _by_size(table: pd.DataFrame, ax: Axes) -> tuple[pd.DataFrame, list[float]]:
    """The rows in order of size, and where to draw them. Models with no size go by name."""
    sizes = table.attrs.get("sizes")
    if sizes is None and pd.api.types.is_numeric_dtype(table.index):
        sizes = {name: name for name in table.index}
    names = sorted(table.index, key=sizes.get if sizes else str)
    places = [sizes[name] if sizes else place for place, name in enumerate(names)]
    ax.set_xticks(places, [str(sizes[name] if sizes else name) for name in names], parse_math=False)
    ax.set_xlabel("model size" if sizes else "model")
    return table.loc[names], places
