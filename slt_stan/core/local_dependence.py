"""Whether two items are related beyond what their classes explain.

This is the score test for a direct link between them (Oberski, van Kollenburg and Vermunt 2013).
The part of the score that a change of the fitted parameters could absorb is regressed out, as in
Neyman's C(α) test, so any good estimate of them will do. Its expectations are taken over people
simulated from the fitted model, which needs no formula for any kind of item.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc

from slt_stan.core import Array

_NO_VARIANCE = 1e-12  # a variance, or a share of the largest, that is taken as zero


class Statistic(NamedTuple):
    """Something whose mean in each class was fitted, such as the flags of an item's answers."""

    values: Array  # (row, any); 0 where missing
    exposure: Array  # (row): what that mean is multiplied by; 0 where missing


class People(NamedTuple):
    """Real or simulated rows, with their class probabilities and the people that each counts."""

    membership: Array  # (row, class)
    counts: Array
    items: Sequence[Statistic]
    others: Sequence[Statistic]  # such as squares and covariates; they are not paired


class Test(NamedTuple):
    """The score test of one pair of items."""

    statistic: float
    df: int
    p_value: float


def pair_tests(real: People, simulated: People) -> Iterator[tuple[tuple[int, int], Test]]:
    """Yield each pair of items with its test. The simulated people count once each."""
    means = [
        simulated.membership.T @ values / (simulated.membership.T @ exposure + 1e-300)[:, None]
        for values, exposure in (*simulated.items, *simulated.others)
    ]
    real_residuals = _residuals(real, means)
    simulated_residuals = _residuals(simulated, means)
    scores = _scores(simulated.membership, simulated_residuals)
    root = _whitening(scores.T @ scores)
    basis = scores @ root
    misfit = real.counts @ _scores(real.membership, real_residuals) @ root
    n = real.counts.sum()
    spare = len(basis) - basis.shape[1]  # the regression's residual degrees of freedom
    for j, k in itertools.combinations(range(len(real.items)), 2):
        products = _products(simulated.membership, simulated_residuals[j], simulated_residuals[k])
        slopes = basis.T @ products
        real_products = _products(real.membership, real_residuals[j], real_residuals[k])
        total = real.counts @ real_products - misfit @ slopes
        yield (j, k), _test(total, products - basis @ slopes, n, spare)


def holm(p_values: Array) -> Array:
    """Return the p-values, adjusted by Holm's method for how many tests were made."""
    order = np.argsort(p_values)[: np.isfinite(p_values).sum()]
    adjusted = np.full(len(p_values), np.nan)
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return np.asarray(np.minimum(adjusted, 1))


def _residuals(people: People, means: Sequence[Array]) -> list[Array]:
    """Return each statistic less its mean in each class, as (row, class, any)."""
    return [
        values[:, None] - exposure[:, None, None] * mean
        for (values, exposure), mean in zip((*people.items, *people.others), means, strict=True)
    ]


def _scores(membership: Array, residuals: Sequence[Array]) -> Array:
    """Return columns that span the scores of all the model's parameters, and a constant."""
    parts = ((membership[..., None] * each).reshape(len(each), -1) for each in residuals)
    return np.column_stack([membership, *parts])


def _products(membership: Array, first: Array, second: Array) -> Array:
    """Return the products of two items' residuals, averaged over the classes, as (row, any)."""
    return np.asarray(((membership[..., None] * first).mT @ second).reshape(len(first), -1))


def _whitening(gram: Array, floor: float = 0.0) -> Array:
    """Return the matrix that whitens `gram`, without the directions in which nothing varies."""
    variances, axes = np.linalg.eigh(gram)
    is_kept = variances > max(floor, _NO_VARIANCE * variances[-1])
    return np.asarray(axes[:, is_kept] / np.sqrt(variances[is_kept]))


def _test(total: Array, draws: Array, n: float, spare: int) -> Test:
    """Return the test of `total`, a sum over n people, given single people's terms as `draws`."""
    root = _whitening(draws.T @ draws / spare, floor=_NO_VARIANCE)
    df = root.shape[1]
    if not df:  # the model fits any table of these two
        return Test(np.nan, 0, np.nan)
    statistic = ((total @ root) ** 2).sum() / (n * (1 + n / len(draws)))
    # Rare answers give it a longer tail than χ² has, so its variance is matched too.
    fourth = (((draws @ root) ** 2).sum(axis=1) ** 2).mean()
    scale = max(1, 1 + (fourth - df * (df + 2)) / (2 * df * min(n, len(draws))))
    return Test(float(statistic), df, float(chdtrc(df / scale, statistic / scale)))
