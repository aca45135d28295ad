"""The observations of a model with classes, with equal ones taken together."""

import functools
from dataclasses import dataclass

import numpy as np
import pandas as pd

from slt_stan.core import Array


@dataclass(frozen=True)
class Rows:
    """The distinct observations."""

    features: Array  # (row, feature)
    places: Array  # (row, any): where each lies, so that starts can be spread over them
    counts: Array  # (row,): how many people each stands for
    constants: Array  # the part of each log density that no parameter changes
    of_observation: Array  # each observation's row; that of one with weight 0 may be any
    weights: Array  # how many people each observation stands for

    @functools.cached_property
    def axes(self) -> Array:
        """The places along their principal axes, each with the same spread, as (row, axis)."""
        scores, spreads, _ = np.linalg.svd(self.places - self.places.mean(0), full_matrices=False)
        return np.asarray(scores[:, spreads >= 1e-6 * spreads[0]])


def distinct(values: Array, weights: Array) -> tuple[Array, Array, Array]:
    """Return the distinct rows, the weight of each, and which of them each observation is."""
    groups = pd.DataFrame(values).groupby(list(range(values.shape[1])), sort=False, dropna=False)
    of_observation = groups.ngroup().to_numpy()
    rows = np.empty((groups.ngroups, values.shape[1]), values.dtype)
    rows[of_observation] = values
    return rows, np.bincount(of_observation, weights), of_observation
