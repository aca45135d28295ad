"""The table of each component's parameters."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import xarray as xr

from slt_stan.clustering import aligning
from slt_stan.core import Array, mcse
from slt_stan.doubts import Code, Doubt
from slt_stan.families.items.kind import moments
from slt_stan.posterior.base import Posterior

COMPONENT, MAXIMUM = "component", "max_likelihood"
INTERVAL = {"5%": 0.05, "95%": 0.95}


def of_parameters(posterior: Posterior, positions: Array, maximum: Array | None) -> pd.DataFrame:
    rows = {key: described(entry) for key, entry in _entries(posterior, positions)}
    for key, entry in () if maximum is None else _entries(posterior, maximum[None, None]):
        rows[key][MAXIMUM] = entry.item()
    index = pd.MultiIndex.from_tuples(rows, names=[COMPONENT, "parameter", "of"])
    table = pd.DataFrame(list(rows.values()), index)
    return table.sort_index(level=COMPONENT, sort_remaining=False, kind="stable")


def error_of(draws: Array) -> float:
    """The MCSE of the mean of (chain, draw)."""
    return max(mcse.standard_error(draws), mcse.between_chains(draws))


def described(draws: Array) -> dict[str, float]:
    """Of (chain, draw)."""
    interval = dict(zip(INTERVAL, np.quantile(draws, list(INTERVAL.values())), strict=True))
    return {"mean": draws.mean(), "mcse": error_of(draws), "sd": draws.std(), **interval}


def _entries(
    posterior: Posterior, positions: Array
) -> Iterator[tuple[tuple[int, str, str], Array]]:
    """Each parameter's (component, name, label), and its (chain, draw)."""
    numbers = range(1, aligning.twin_of(posterior).components + 1)
    coords = {**posterior.observations.coords, "next_component": [f"to {k}" for k in numbers]}
    for name, (dims, values) in aligning.variables(posterior, positions).items():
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
            yield (numbers[k], name, ", ".join(labels)), each.values[:, :, k, *place]


def of_spread(
    summary: pd.DataFrame, membership: pd.DataFrame, observed: pd.DataFrame
) -> list[Doubt]:
    """`membership` counts people."""
    if "noise_sd" not in summary.index.unique("parameter"):
        return []
    fitted = summary.xs("noise_sd", level="parameter")["5%"]
    y = observed.rename(columns=str)[fitted[1].index].to_numpy()
    for number, shares in membership.items():
        if (shares.to_numpy() @ ~np.isnan(y)).min() >= 10:
            own = moments(y, shares.to_numpy())[1]
            is_own = fitted.groupby(level="of").nunique().min() == membership.shape[1]
            if is_own and ((fitted[number].to_numpy() > 1.5 * own) & (own > 0)).any():
                return [
                    Doubt(
                        Code.UNSUITED_PRIOR,
                        f"The prior holds component {number} far wider than its members are, so "
                        "its sd and the memberships are blurred. If those members are not tied "
                        'values, pass noise_prior="learned".',
                    )
                ]
    return []
