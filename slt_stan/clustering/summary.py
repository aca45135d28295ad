"""The table of each component's parameters."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import xarray as xr

from slt_stan.clustering import aligning
from slt_stan.core import Array, mcse
from slt_stan.doubts import Code, Doubt
from slt_stan.families.items.categories import JOINT
from slt_stan.families.items.kind import moments
from slt_stan.families.items.measurements import TRANSFORMED
from slt_stan.families.items.transforms import find_step
from slt_stan.posterior.base import Posterior

COMPONENT, MAXIMUM = "component", "max_likelihood"
INTERVAL = {"5%": 0.05, "95%": 0.95}
_UNLISTED = ("variance_scale", JOINT, *TRANSFORMED.values())  # the table is in the data's own terms
_FEWEST_MEMBERS = 10  # seen in every column, for a component's spread to be judged
_TOO_WIDE = 1.5  # a fitted sd is doubted if its 5% quantile is over this many times the members' sd


def summarise_parameters(
    posterior: Posterior, positions: Array, maximum: Array | None
) -> pd.DataFrame:
    """Return a row for each component's parameters, with their values at any `maximum`."""
    rows = {key: describe(entry) for key, entry in _iter_entries(posterior, positions)}
    if maximum is not None:
        for key, entry in _iter_entries(posterior, maximum[None, None]):
            rows[key][MAXIMUM] = entry.item()
    index = pd.MultiIndex.from_tuples(rows, names=[COMPONENT, "parameter", "of"])
    table = pd.DataFrame(list(rows.values()), index)
    return table.sort_index(level=COMPONENT, sort_remaining=False, kind="stable")


def error_of(draws: Array) -> float:
    """Return the MCSE of the mean of `draws`, which are (chain, draw)."""
    return max(mcse.standard_error(draws), mcse.between_chains(draws))


def describe(draws: Array) -> dict[str, float]:
    """Return the mean, its MCSE, the sd and the interval of `draws`, which are (chain, draw)."""
    interval = dict(zip(INTERVAL, np.quantile(draws, list(INTERVAL.values())), strict=True))
    return {"mean": draws.mean(), "mcse": error_of(draws), "sd": draws.std(), **interval}


def _iter_entries(
    posterior: Posterior, positions: Array
) -> Iterator[tuple[tuple[int, str, str], Array]]:
    """Yield each parameter's (component, name, label), and its values as (chain, draw)."""
    numbers = range(1, aligning.get_density(posterior).components + 1)
    coords = {**posterior.observations.coords, "next_component": [f"to {k}" for k in numbers]}
    for name, (dims, values) in aligning.variables(posterior, positions).items():
        if name in _UNLISTED:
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
            yield (numbers[k], name, ", ".join(labels)), each.values[:, :, k, *place]


def find_spread_doubts(
    summary: pd.DataFrame, membership: pd.DataFrame, observed: pd.DataFrame, remedy: str
) -> list[Doubt]:
    """Return one doubt if the prior holds a component far wider than its members, and else none.

    `membership` counts people.
    """
    if "noise_sd" not in summary.index.unique("parameter"):
        return []
    lowest_sd = summary.xs("noise_sd", level="parameter")["5%"]
    y = observed.rename(columns=str)[lowest_sd[1].index].to_numpy()
    steps = np.array([find_step(column) for column in y.T])  # members within one may be tied
    for number, shares in membership.items():
        if (shares.to_numpy() @ ~np.isnan(y)).min() >= _FEWEST_MEMBERS:
            members_sd = moments(y, shares.to_numpy())[1]
            are_separate = lowest_sd.groupby(level="of").nunique().min() == membership.shape[1]
            is_too_wide = lowest_sd[number].to_numpy() > _TOO_WIDE * members_sd
            if are_separate and (is_too_wide & (members_sd > steps)).any():
                return [
                    Doubt(
                        Code.UNSUITED_PRIOR,
                        f"The prior holds component {number} far wider than its members are, so "
                        f"its sd and the memberships are blurred. {remedy}",
                    )
                ]
    return []
