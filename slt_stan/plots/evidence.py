"""Figures of a free energy."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib import ticker
from matplotlib.axes import Axes

from slt_stan.draws.fits import MODE, Fit
from slt_stan.free_energies.ladder import Ladder
from slt_stan.free_energies.result import FreeEnergy
from slt_stan.plots import text
from slt_stan.plots.common import STYLES, markers, panels_of
from slt_stan.results import InputError

_MOST_MODES, _MOST_POINTS = 12, 3000


def ladder(result: FreeEnergy | Ladder, *, axes: Sequence[Axes] | None = None) -> list[Axes]:
    """E^β[nLₙ] against β, with WBIC and the optimal β; and against 1/β, where λ is its slope."""
    rungs = result.ladder if isinstance(result, FreeEnergy) else result
    if not isinstance(rungs, Ladder):
        raise InputError("Expected a result of slt.free_energy, or its ladder.")
    left, right = panels = panels_of(axes, 2)
    line, free_energy = rungs.line(), rungs.free_energy().value
    curve = rungs.curve().iloc[1:]
    # Hotter rungs can lie billions of nats higher, and would hide where the curve meets F.
    near = curve[
        curve["inv_temp"] >= min(line.lowest_inv_temp / 4, curve["inv_temp"].iloc[-3:].min())
    ]
    dots: dict[str, Any] = STYLES[0] | {"markersize": 4, "capsize": 2}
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
    if (rungs.n or 0) >= 3 and rungs.rungs[0].inv_temp <= 1 / math.log(rungs.n or 0):
        beta, wbic = 1 / math.log(rungs.n or 0), rungs.wbic().value
        left.axvline(beta, color="0.7", linestyle=":", linewidth=1)
        left.plot(
            beta,
            wbic,
            label=f"WBIC {wbic:.2f}, at β = 1/log n",
            markersize=8,
            zorder=3,
            **markers(STYLES[1]),
        )
    crosses = near["expected_loss"].min() < free_energy < curve["expected_loss"].max()
    if crosses and "fraction" not in rungs.attrs:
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
        **markers(dots),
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
    if beyond[1] > fitted[1]:
        extended = line.intercept + line.slope.value * beyond
        right.plot(beyond, extended, color="0.5", linestyle=":", label="the same line, extended")
    right.set_xlabel("temperature 1/β")
    for ax in panels:
        ax.set_ylabel(r"$E^\beta[nL_n]$ (nats)")
        ax.legend(frameon=False, fontsize=9, ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1))
    return panels


def modes(result: FreeEnergy | xr.DataTree, *, axes: Sequence[Axes] | None = None) -> list[Axes]:
    """Each mode's share of the posterior, and the draws in the two values that part them most."""
    fit = Fit(result.fit if isinstance(result, FreeEnergy) else result)
    table, labels = (
        fit.modes().head(_MOST_MODES),
        fit.tree["sample_stats"].to_dataset()[MODE].values.ravel(),
    )
    left, right = panels = panels_of(axes, 2)
    bars = left.bar(
        table.index, table["mass"], yerr=2 * table["mass_mcse"], capsize=3, color="0.75"
    )
    left.bar_label(bars, [f"{mass:.2g}" for mass in table["mass"]], padding=2, fontsize=9)
    left.set(xticks=table.index, xlabel="mode", ylabel="posterior mass ± 2 MCSE", ylim=(0, 1.1))
    columns = {
        name + (str([k + 1 for k in index]) if index else ""): values[(slice(None), *index)]
        for name, values in fit.variables().items()
        for index in itertools.islice(np.ndindex(values.shape[1:]), 200)
    }
    frame = pd.DataFrame(columns).loc[:, lambda all_of: all_of.std() > 0]
    within = (frame - frame.groupby(labels).transform("mean")).std() / frame.std()
    frame["log likelihood"] = fit.total.ravel()
    order: list[str] = within.round(2).sort_values(kind="stable").index.tolist()
    first, second = [*order, "log likelihood"][:2]
    shown = np.arange(len(labels)) % -(-len(labels) // _MOST_POINTS) == 0
    for mode, bar, style in zip(table.index, bars, itertools.cycle(STYLES), strict=False):
        rows = frame[shown & (labels == mode)]
        right.plot(
            rows[first],
            rows[second],
            markersize=3,
            alpha=0.5,
            label=f"mode {mode}",
            **markers(style),
        )
        bar.set_color(style["color"])
    text.label(right, x=first, y=second)
    right.legend(frameon=False, fontsize=9)
    return panels


def sensitivity(table: pd.DataFrame, *, axes: Sequence[Axes] | None = None) -> list[Axes]:
    """How the free energy or Bayes factor moves, from a table of `prior_sensitivity`.

    One panel shows all the scaled priors, and each hyperparameter from `data=` has its own.
    """
    if "most_influential" not in getattr(table, "attrs", {}):
        raise InputError("Expected a table from slt.prior_sensitivity.")
    best, before = table.attrs["best"], table.attrs["free_energies"]
    column = "log_bayes_factor" if len(before) > 1 else "free_energy"
    rows = table[table["model"] != best] if len(before) > 1 else table
    groups = rows.groupby(rows["prior"].where(~rows["is_scale"], ""), sort=False)
    panels = panels_of(axes, groups.ngroups)
    for ax, (key, group) in zip(panels, groups, strict=True):
        lines = group.groupby(["prior", "model"], sort=False)
        for number, ((prior, model), line) in enumerate(lines):
            unchanged = before[best] - before[model] if len(before) > 1 else before[model]
            points = line[["change", column, f"{column}_mcse"]].to_numpy().tolist()
            x, y, error = np.array(sorted(points + ([] if key else [[1, unchanged, 0]]))).T
            style: dict[str, Any] = STYLES[number % len(STYLES)] | (
                {"color": f"C{number}"} if number >= len(STYLES) else {}
            )
            label = text.entry(f"{prior} ({model})" if len(before) > 2 else prior)
            ax.errorbar(x, y, 2 * error, capsize=3, markersize=4, label=label, **style)
            ax.axhline(unchanged, color="0.8", linewidth=1, zorder=0)
        if (group["change"] > 0).all():
            ax.set_xscale("log")
            ticks = sorted({*group["change"], *([] if key else [1])})
            if len(ticks) > 9:  # a curve
                ticks = [2.0**k for k in range(-30, 30) if ticks[0] <= 2.0**k <= ticks[-1]]
            ax.set_xticks(ticks, [f"{tick:.3g}" for tick in ticks])
            ax.minorticks_off()
        rival = f"of {rows['model'].iloc[0]} " if len(before) == 2 else ""
        text.label(
            ax,
            x=key or "the prior's width, as a multiple of its own",
            y=f"log Bayes factor {rival}over {best}" if len(before) > 1 else "free energy (nats)",
        )
        text.legend(ax, fontsize=8)
    return panels
