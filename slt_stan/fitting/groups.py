"""Observations that are left out together."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from slt_stan import resources
from slt_stan.core import Array
from slt_stan.fitting.fits import SAMPLE_DIMS, Fit
from slt_stan.models.user.counting import EACH_ONCE
from slt_stan.results import InputError

_OWN_VARIANCE = 0.1  # of a group's log likelihood; a parameter of its own makes it up to 1/2


def codes(fit: Fit, groups: Any) -> Array:
    """From a label for each observation, or the name of the data variable that holds them."""
    if isinstance(groups, str):
        data: Any = fit.tree.children.get("constant_data", {})
        if groups not in data:
            raise InputError(
                f"groups={groups!r} is not in the fit's data, which have {list(data)}."
            )
        groups = data[groups].values
    if np.ndim(groups) != 1:
        raise InputError(
            "groups must hold one label for each observation, or name a data variable."
        )
    found: Array = pd.factorize(pd.Series(groups))[0]
    if (found < 0).any():
        raise InputError(f"groups has no label in row {(found < 0).argmax()} (counting from 0).")
    if fit.tree.attrs.get("used", EACH_ONCE) != EACH_ONCE:
        relabel = fit.problem().by_observation
        found = pd.factorize(relabel(found, fit.variables()))[0] if relabel else found
    return found


def summed(blocks: Iterable[Array], members: Array, draws: int) -> Array:
    """(draws, group)."""
    count = int(members.max()) + 1
    resources.require_memory(2 * draws * count, f"{count} groups", "Use fewer draws.")
    totals, seen = np.zeros((count, draws)), 0
    for block in blocks:
        own, seen = members[seen : seen + block.shape[1]], seen + block.shape[1]
        if len(own) == block.shape[1]:
            present, rows = np.unique(own, return_inverse=True)
            totals[present] += (
                sparse.csr_array((np.ones(len(own)), (rows, np.arange(len(own))))) @ block.T
            )
    if seen != len(members):
        raise InputError(f"groups has {len(members)} labels for {seen} observations.")
    return totals.T


def of_own_parameters(fit: Fit, totals: Array, inv_temp: float) -> list[str]:
    variables = fit.tree["posterior"].data_vars.items()
    own = [str(name) for name, v in variables if totals.shape[1] in v.shape[len(SAMPLE_DIMS) :]]
    if not own or np.median(totals.var(axis=0)) * inv_temp**2 < _OWN_VARIANCE:
        return []
    return [
        f"Each group seems to have a parameter of its own ({', '.join(own[:3])}), fitted to the "
        "very data that are left out, so this can be many nats too low. Integrate that parameter "
        "out of the likelihood, or refit without each group."
    ]
