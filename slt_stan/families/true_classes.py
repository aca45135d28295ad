"""The log likelihood of a true mixture of counts or answers, by the density that fits them.

A density also holds a prior. That plays no part in the likelihood, so any will do here.
"""

from collections.abc import Sequence

import numpy as np

from slt_stan.core import Array
from slt_stan.families.densities.categorical import Categorical
from slt_stan.families.densities.emissions import Emission, Joint, Poisson
from slt_stan.families.densities.layout import Raw
from slt_stan.families.densities.mixture import Mixture
from slt_stan.families.densities.rows import Rows
from slt_stan.families.terms import as_one_draw

_TINY = 1e-300  # stands for a true probability or rate of 0, so that its log is finite


def score_counts(y: Array, exposure: Array, weights: Array, rates: Array) -> Array:
    """Return each row's log likelihood, for y as (row, column) and rates as (class, column)."""
    ones = np.ones(rates.shape[1])
    emission = Poisson(len(weights), centre=ones, spread=ones)
    features, constants = emission.encode(y, exposure[:, None])
    return _score(emission, {"rate": _log(rates)}, weights, features, constants)


def score_answers(codes: Array, weights: Array, tables: Sequence[Array]) -> Array:
    """Return each row's log likelihood, for codes as (row, item) and tables as (class, answer)."""
    member = np.repeat(np.eye(len(tables)), [table.shape[1] for table in tables], axis=0)
    emission = Categorical(len(weights), member, concentration=1.0, covers=member.T[:0])
    raw = emission.of_logs(_log(np.hstack(tables)))
    return _score(emission, raw, weights, emission.features(codes), np.zeros(len(codes)))


def _score(
    emission: Emission, raw: Raw, weights: Array, features: Array, constants: Array
) -> Array:
    """Return the terms of a mixture at one value of its parameters, with a person in each row."""
    n = len(features)
    rows = Rows(
        features=features,
        places=np.empty((n, 0)),
        counts=np.ones(n),
        constants=constants,
        of_observation=np.arange(n),
        weights=np.ones(n),
    )
    density = Mixture(len(weights), Joint([emission]), rows, concentration=1.0)
    position = density.layout.join(as_one_draw(raw | {"weight": _log(weights)}))
    return np.concatenate([block[0] for block in density.log_liks(position)])


def _log(values: Array) -> Array:
    return np.asarray(np.log(np.maximum(values, _TINY)))
