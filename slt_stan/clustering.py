"""Which component each observation came from, and what each component is like."""

import html
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.optimize import linear_sum_assignment

from slt_stan import resources
from slt_stan.core import Array, mcse
from slt_stan.fitting import row_labels
from slt_stan.fitting.fits import Fit
from slt_stan.models.batch.latent import Latent
from slt_stan.models.batch.twin import BLOCK_VALUES, blocks
from slt_stan.models.protocol import Problem
from slt_stan.results import InputError, format_warning, warnings_html

COMPONENT = "component"
_MOST_DRAWS, _MOST_PASSES = 2000, 6
_INTERVAL = {"5%": 0.05, "95%": 0.95}


@dataclass(frozen=True, repr=False, eq=False)
class Clusters:
    """Components are numbered from 1, the largest first. Rows keep the data's order and labels.

    membership: the posterior probability that each observation came from each component.
    summary: each component's parameters: posterior mean, its MCSE, sd, and a 90% interval.
    """

    membership: pd.DataFrame
    summary: pd.DataFrame
    warnings: tuple[str, ...]
    observed: pd.DataFrame = field(kw_only=True)
    model: str = field(kw_only=True)

    @property
    def labels(self) -> pd.Series:
        """Each observation's likeliest component."""
        return self.membership.idxmax(axis=1).rename(COMPONENT)

    def __repr__(self) -> str:
        return "\n".join([self.without_warnings(), *map(format_warning, self.warnings)])

    def without_warnings(self) -> str:
        return f"{self._caption()}\n{self._means().to_string(float_format=_short)}"

    def _repr_html_(self) -> str:
        table = self._means().to_html(float_format=_short)
        return f"<p>{html.escape(self._caption())}</p>{table}{warnings_html(self.warnings)}"

    def _caption(self) -> str:
        sure = (self.membership.max(axis=1) >= 0.9).sum()
        return (
            f"Posterior means at size {self.membership.shape[1]}. {sure} of {len(self.membership)} "
            "observations are at least 90% sure of their component."
        )

    def _means(self) -> pd.DataFrame:
        means = self.summary["mean"]
        order = means.index.droplevel(COMPONENT).unique()
        return means.unstack(COMPONENT).loc[order].rename_axis([None, None])


def _short(value: float) -> str:
    return f"{value:.2f}" if 0.995 <= abs(value) < 1e9 else f"{value:#.2g}"


def clusters(fit: Any) -> Clusters:
    """The components of a mixture, latent class or hidden Markov model, with their labels aligned.

    fit: a posterior from `sample`, or a result of `free_energy`.
    """
    view = Fit(getattr(fit, "fit", fit))
    if view.inv_temp != 1:
        raise InputError(
            f"This fit is at inverse temperature {view.inv_temp:.3g}, where the components are "
            "blurred. Use slt.sample(model, data), or the result of slt.free_energy."
        )
    problem = view.problem()
    if not isinstance(twin := problem.twin, Latent) or not problem.parameters:
        raise InputError(
            "clusters takes a fit of NormalMixture, PoissonMixture, LatentClass or HiddenMarkov; "
            f"this is of a {view.tree.attrs['model']}."
        )
    stride = -(-view.total.size // _MOST_DRAWS)
    some = Fit(view.tree.isel(draw=slice(None, None, stride), missing_dims="ignore"))
    positions = twin.layout.unconstrained(problem.parameters(some.variables()))
    with resources.one_thread():
        order, membership = _aligned(twin, positions, int(some.total.argmax()))
    aligned = twin.layout.constrained(twin.relabelled(positions, order))
    draws = {name: v.reshape(*some.total.shape, *v.shape[1:]) for name, v in aligned.items()}
    numbers = pd.RangeIndex(1, twin.components + 1, name=COMPONENT)
    (observed,) = view.tree["observed_data"].to_dataset().data_vars.values()
    rows = row_labels.of_fit(view.tree)
    table = pd.DataFrame(membership.T[twin.rows.of_observation], rows, numbers)
    summary = _summary(problem, draws, numbers)
    return Clusters(
        table,
        summary,
        (*view.warnings, *_of_spread(summary, table, observed.values)),
        observed=observed.to_pandas().set_axis(table.index),
        model=view.tree.attrs["model"],
    )


def _aligned(twin: Latent, positions: Array, best: int) -> tuple[Array, Array]:
    """Stephens' relabelling (2000, JRSS B 62, 795-809): each draw takes the order that brings its
    memberships nearest to their mean. Returns the orders, and that mean as (component, row)."""
    mean = twin.memberships(positions[best : best + 1])[0]
    order = np.zeros((len(positions), twin.components), int)
    for _ in range(_MOST_PASSES):
        before, wanted, total = order.copy(), np.log(mean + 1e-6) * twin.rows.counts, 0 * mean
        for some in blocks(len(positions), mean.size, 4 * BLOCK_VALUES):
            shares = twin.memberships(positions[some])
            order[some] = [linear_sum_assignment(-gain)[1] for gain in wanted @ shares.mT]
            total += np.take_along_axis(shares, order[some, :, None], axis=1).sum(axis=0)
        mean = total / len(positions)
        if (order != before).any(axis=1).mean() < 0.005:
            break
    by_size = np.argsort(-mean @ twin.rows.counts)
    return order[:, by_size], mean[by_size]


def _summary(problem: Problem, draws: dict[str, Array], numbers: pd.Index) -> pd.DataFrame:
    rows = {}
    coords = {**problem.coords, "next_component": [f"to {k}" for k in numbers]}
    for name, (dims, values) in problem.posterior(draws).items():
        if name == "variance_scale":
            continue
        each = xr.DataArray(values, dims=("chain", "draw", *dims))
        if COMPONENT not in dims:  # shared by all
            each = each.expand_dims({COMPONENT: len(numbers)}, axis=2)
        for k, *place in np.ndindex(each.shape[2:]):
            if len(place) == 2 and place[0] >= place[1]:
                continue
            labels = (
                str(coords[str(dim)][at]) for dim, at in zip(each.dims[3:], place, strict=True)
            )
            entry = each.values[:, :, k, *place]
            error = max(mcse.standard_error(entry), mcse.between_chains(entry))
            interval = np.quantile(entry, list(_INTERVAL.values()))
            rows[numbers[k], name, ", ".join(labels)] = entry.mean(), error, entry.std(), *interval
    index = pd.MultiIndex.from_tuples(rows, names=[COMPONENT, "parameter", "of"])
    table = pd.DataFrame(list(rows.values()), index, ["mean", "mcse", "sd", *_INTERVAL])
    return table.sort_index(level=COMPONENT, sort_remaining=False, kind="stable")


def _of_spread(summary: pd.DataFrame, membership: pd.DataFrame, y: Array) -> list[str]:
    if "noise_sd" not in summary.index.unique("parameter"):
        return []
    fitted = summary.xs("noise_sd", level="parameter")["5%"]
    for number, shares in membership.items():
        if shares.sum() >= 10:
            mean = np.average(y, axis=0, weights=shares)
            own = np.sqrt(np.average((y - mean) ** 2, axis=0, weights=shares))
            is_own = fitted.groupby(level="of").nunique().min() == membership.shape[1]
            if is_own and ((fitted[number].to_numpy() > 1.5 * own) & (own > 0)).any():
                return [
                    f"The prior holds component {number} far wider than its members are, so its sd "
                    "and the memberships are blurred. If those members are not tied values, pass "
                    'noise_prior="learned".'
                ]
    return []
