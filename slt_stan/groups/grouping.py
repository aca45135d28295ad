"""Observations that are left out together."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from slt_stan import resources
from slt_stan.catalogue import FAMILY_NAMES
from slt_stan.core import Array
from slt_stan.draws.fits import GROUPED, SAMPLE_DIMS, Fit
from slt_stan.posterior.base import Posterior
from slt_stan.posterior.observations import Arrays
from slt_stan.program.counting import EACH_ONCE
from slt_stan.results import InputError


class Groups(NamedTuple):
    """A division of the observations into labelled groups."""

    members: Array  # each observation's group, counted from 0
    labels: pd.Index


def of_fit(fit: Fit, groups: Any) -> Groups:
    """Return the groups of a fit's observations, from the user's `groups=`."""
    if GROUPED in fit.tree.attrs:
        raise InputError("This fit's observations are groups already, so leave out groups=.")
    by_row = read_groups(groups, fit.tree.children.get("constant_data", {}))
    if fit.tree.attrs.get("used", EACH_ONCE) == EACH_ONCE:
        return by_row
    return by_observation(by_row, fit.posterior(), fit.variables())


def read_groups(groups: Any, data: Mapping[Any, Any]) -> Groups:
    """Return the groups from a label for each row, or the name of a data variable of labels."""
    name = groups if isinstance(groups, str) else getattr(groups, "name", None)
    if isinstance(groups, str):
        if groups not in data:
            raise InputError(f"groups={groups!r} is not in the data, which have {list(data)}.")
        groups = data[groups].values
    if np.ndim(groups) != 1:
        raise InputError(
            "groups must hold one label for each observation, or name a data variable."
        )
    members, labels = pd.factorize(pd.Series(groups))
    if (members < 0).any():
        raise InputError(f"groups has no label in row {(members < 0).argmax()} (counting from 0).")
    return Groups(members, pd.Index(labels, name=name or "group"))


def by_observation(groups: Groups, posterior: Posterior, variables: Arrays) -> Groups:
    """Return the groups of the observations, where the likelihood skips or repeats some rows."""
    members, kept = pd.factorize(posterior.label_terms(groups.members, variables))
    return Groups(members, groups.labels[kept])


def sum_by_group(blocks: Iterable[Array], members: Array, draws: int) -> Array:
    """Return each group's sum of terms as (draw, group), from blocks of (draw, observation)."""
    count = int(members.max()) + 1
    resources.require_memory(2 * draws * count, f"{count} groups", "Use fewer draws.")
    totals = np.zeros((count, draws))
    seen = 0
    for block in blocks:
        width = block.shape[1]
        in_block = members[seen : seen + width]
        seen += width
        if len(in_block) == width:
            present, rows = np.unique(in_block, return_inverse=True)
            membership = sparse.csr_array((np.ones(width), (rows, np.arange(width))))
            totals[present] += membership @ block.T
    if seen != len(members):
        raise InputError(f"groups has {len(members)} labels for {seen} observations.")
    return totals.T


def require_no_own_parameters(fit: Fit, count: int) -> None:
    """Raise if a fit whose program cannot be examined has a variable for each of `count` groups.

    The built-in families have none, and `from_log_lik` has only the terms that it was given.
    """
    model = fit.tree.attrs.get("model")
    if model is None or model in FAMILY_NAMES:
        return
    if "posterior" not in fit.tree.children:
        raise InputError(
            "groups= needs the fit's posterior, to integrate out any effects of the groups. Use "
            "the whole fit. If the groups have no effects, wrap its terms with slt.from_log_lik."
        )
    for name, values in fit.tree["posterior"].data_vars.items():
        if count in values.shape[len(SAMPLE_DIMS) :]:
            raise InputError(
                f"Each group seems to have a parameter of its own ({name}), and a loss given that "
                "can be many nats too low. It is integrated out only for the whole fit of a Stan "
                "program of your own, with no tuple, complex or unit vector as a parameter. If it "
                "is no effect of the groups, wrap the fit's terms with slt.from_log_lik."
            )
