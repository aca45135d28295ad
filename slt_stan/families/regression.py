"""The sufficient statistics of a multivariate regression, and its best fit of a given rank.

The likelihood is written here in terms of those statistics for speed: the search for the noise
takes many steps, and their cost does not grow with n.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from slt_stan.core import Array
from slt_stan.core.moments import scatter_root
from slt_stan.dataset import Table
from slt_stan.families import restarts
from slt_stan.results import InputError

_MOST_STEPS = 2000  # of the alternation between the coefficients and the noise
_LEAST_CHANGE = 1e-7  # relative, in a noise sd; a step that changes each by less has converged
_COLLINEAR = 1e-10  # of the largest singular value; a smaller one is taken for rounding
_EXACT_FIT = 1e-20  # a share of an output's variance; a smaller residual is taken for rounding


@dataclass(frozen=True)
class Summary:
    """All that the likelihood needs; the Stan programs define d, projected and leftover."""

    n: int
    x_centre: Array
    y_centre: Array
    x_unit: Array
    y_unit: Array
    rotation: Array  # from the standardised inputs to the program's
    inverse_rotation: Array
    d: Array
    projected: Array
    leftover: Array
    input_rank: int
    variance: Array
    residual_variance: Array  # of least squares at full rank


def summarize(x: Table, y: Table, centre: bool, standardise: bool, whiten: bool) -> Summary:
    """Return the statistics in the coordinates that the prior is set in.

    The inputs are always rotated to be orthogonal. The flags say whether the columns are centred,
    whether they are standardised, and whether the rotated inputs are given unit variance.
    """
    y.require_variation()
    n, inputs = x.values.shape
    centres = np.concatenate([table.values.mean(axis=0) for table in (x, y)]) * centre
    if centre:  # rounding in the mean must not turn a constant input into a varying one
        centres[:inputs] = np.where(x.constant_columns(), x.values[0], centres[:inputs])
    root = scatter_root([x.values, y.values], centres)
    spread = np.linalg.norm(root, axis=0) / np.sqrt(n)
    spread[spread == 0] = 1
    unit = spread if standardise else np.ones_like(spread)
    input_rank = int(np.linalg.matrix_rank(root[:, :inputs] / spread[:inputs], rtol=_COLLINEAR))
    root = root / unit
    left, d, rotation = np.linalg.svd(root[:inputs, :inputs])
    projected = root[:inputs, inputs:].T @ left
    leftover = (root[inputs:, inputs:] ** 2).sum(axis=0)
    leftover += (projected[:, input_rank:] ** 2).sum(axis=1)
    d[input_rank:] = projected[:, input_rank:] = 0
    stretch = np.ones(inputs)
    if whiten:
        stretch[:input_rank] = np.sqrt(n) / d[:input_rank]
    variance = (spread / unit)[inputs:] ** 2
    freedom = n - input_rank - centre
    residual = np.maximum(leftover / freedom, 1e-12 * variance) if freedom > 0 else variance
    return Summary(
        n=n,
        x_centre=centres[:inputs],
        y_centre=centres[inputs:],
        x_unit=unit[:inputs],
        y_unit=unit[inputs:],
        rotation=stretch[:, None] * rotation,
        inverse_rotation=rotation.T / stretch,
        d=d * stretch,
        projected=projected,
        leftover=leftover,
        input_rank=input_rank,
        variance=variance,
        residual_variance=residual,
    )


class Maximum(NamedTuple):
    """The best fit of a given rank, in the data's units."""

    log_lik: float
    coef: Array
    noise_sd: Array
    is_settled: bool = True  # whether it converged, and several starts agreed


def maximise(summary: Summary, rank: int, known_sd: Any, seed: int) -> Maximum:
    """Return the maximum-likelihood fit. `known_sd` is None, or an array in the summary's units."""
    n = summary.n

    def missed_at(sd: Array) -> Array:
        """Return what the best fit at this noise misses. It is a truncated SVD (Izenman 1975)."""
        left, values, right = np.linalg.svd(summary.projected / sd[:, None], full_matrices=False)
        return np.asarray(sd[:, None] * (left[:, rank:] * values[rank:]) @ right[rank:])

    def squares_at(sd: Array) -> Array:
        """Return each output's sum of squared residuals, for the best fit at this noise."""
        return np.asarray(summary.leftover + (missed_at(sd) ** 2).sum(axis=1))

    def fit_at(sd: Array) -> Maximum:
        constant = n * np.log(np.sqrt(2 * np.pi) * sd * summary.y_unit).sum()
        slopes = (summary.projected - missed_at(sd)) / np.where(summary.d, summary.d, np.inf)
        coef = summary.y_unit[:, None] * slopes @ summary.rotation / summary.x_unit
        log_lik = float(-constant - 0.5 * (squares_at(sd) / sd**2).sum())
        return Maximum(log_lik, coef, sd * summary.y_unit)

    if known_sd is not None:
        return fit_at(known_sd)
    if rank and (summary.leftover < _EXACT_FIT * n * summary.variance).any():
        raise InputError(
            "The inputs fit an output exactly, so the likelihood has no maximum and BIC and "
            "sBIC do not exist. Give noise_sd, or use WBIC or the free energy."
        )
    rng, outputs = np.random.default_rng(seed), len(summary.y_unit)

    def alternate() -> Maximum:
        """Return the fit from a random noise, by fitting the coefficients and the noise in turn."""
        sd = np.sqrt(summary.variance * np.exp(rng.uniform(-6, 0, outputs)))
        for _ in range(_MOST_STEPS):
            previous, sd = sd, np.sqrt(squares_at(sd) / n)
            if np.abs(sd / previous - 1).max() < _LEAST_CHANGE:
                return fit_at(sd)
        return fit_at(sd)._replace(is_settled=False)

    best, is_met_again = restarts.find_best(
        lambda: [alternate() for _ in range(10 + 2 * outputs)], lambda fit: fit.log_lik
    )
    return best._replace(is_settled=best.is_settled and is_met_again)
