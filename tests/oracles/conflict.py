"""Plain models with a far mode or a heavy tail, and their free energies by quadrature."""

import numpy as np
from scipy import special, stats

from tests.oracles.grid import midpoints
from tests.oracles.modes import Case


def regression(slopes=0, n=30, level=150, prior_sd=10):
    """Given the noise, y is normal. The case's `grid` is E[nLₙ] at a temperature, for no slopes."""
    rng = np.random.default_rng(slopes)
    x = rng.normal(size=(n, slopes))
    y = level + np.linspace(-1.7, 1.7, n) + x @ rng.normal(size=slopes)
    values, vectors = np.linalg.eigh(prior_sd**2 + x @ x.T)
    s = np.exp(midpoints(-8, 20, 5600))

    def log_z(beta):
        terms = stats.norm.logpdf(y @ vectors, 0, np.sqrt(values.clip(0) + s[:, None] ** 2 / beta))
        rest = n / 2 * ((1 - beta) * np.log(2 * np.pi * s**2) - np.log(beta))
        prior = stats.halfcauchy.logpdf(s, 0, 5) + np.log(s)
        return special.logsumexp(terms.sum(axis=1) + rest + prior, b=28 / 5600)

    def loss(beta):
        return (log_z(beta - 1e-5) - log_z(beta + 1e-5)) / 2e-5

    data = {"N": n, "K": slopes, "x": x, "y": y, "prior_sd": prior_sd}
    return Case("hard/conflict", data, -log_z(1), loss)


def clumps(locations=1, regular=45, spread=0.3):
    """Each location has five values near 10, where chains stop, and six near 20."""
    rng, m = np.random.default_rng(locations), midpoints(-100, 100, 40_000)
    first = rng.normal(size=regular) * np.sqrt(2)
    second = (
        np.r_[[10] * 5, [20] * 6]
        + rng.normal(size=(locations, 11)) * np.r_[[0.3] * 5, [spread] * 6]
    )
    terms = stats.cauchy.logpdf(second[..., None], m, 0.5).sum(axis=1) + stats.norm.logpdf(m, 0, 20)
    log_z = special.logsumexp(terms, axis=1, b=200 / 40_000).sum()
    log_z += stats.norm.logpdf(first, 0, np.sqrt(2)).sum()
    return Case(
        "hard/clumps", {"M": locations, "K": regular, "y": np.r_[first, second.ravel()]}, -log_z
    )


def crossed(table=None, freedom=3, centre=23, centred=0):
    """A balanced table's likelihood depends on its sums of squares alone."""
    if table is None:
        rng = np.random.default_rng(1)
        table = (
            23 + rng.normal(0, 0.8, (24, 1)) + rng.normal(0, 2, 6) + rng.normal(0, 0.55, (24, 6))
        )
    (rows, columns), mean = table.shape, table.mean()
    by_row, by_column = table.mean(axis=1)[:, None] - mean, table.mean(axis=0) - mean
    scales = np.exp(midpoints(-7, 7, 210))
    noise = (table - mean - by_row - by_column).std() * np.exp(midpoints(-0.5, 0.7, 40))
    u, v, s = np.ix_(scales, scales, noise)
    total = sum(np.log(2 * scale) + stats.t.logpdf(scale, 3, 0, 2.5) for scale in (u, v, s))
    for variance, count, squares in (
        (s**2, (rows - 1) * (columns - 1), ((table - mean - by_row - by_column) ** 2).sum()),
        (s**2 + columns * u**2, rows - 1, columns * (by_row**2).sum()),
        (s**2 + rows * v**2, columns - 1, rows * (by_column**2).sum()),
    ):
        total = total - count / 2 * np.log(2 * np.pi * variance) - squares / (2 * variance)
    # The intercept's t prior is a mixture of normals, over their precision.
    log_sd, shares = midpoints(-4, 8, 600), midpoints(-14, 4, 3600)
    mixed = stats.norm.logpdf(
        mean, centre, np.sqrt(np.exp(2 * log_sd)[:, None] + 2.5**2 / np.exp(shares))
    )
    mixed += stats.gamma.logpdf(np.exp(shares), freedom / 2, scale=2 / freedom) + shares
    of_mean = np.log(s**2 / table.size + u**2 / rows + v**2 / columns) / 2
    total = total + np.interp(of_mean, log_sd, special.logsumexp(mixed, axis=1, b=18 / 3600))
    row, column = np.indices(table.shape).reshape(2, -1) + 1
    data = {"R": rows, "C": columns, "row": row, "column": column, "y": table.ravel()}
    data |= {"freedom": freedom, "centre": centre, "centred": centred}
    cell = (14 / 210) ** 2 * 1.2 / 40 / np.sqrt(table.size)
    return Case("hard/crossed", data, -special.logsumexp(total, b=cell))


def penicillin(frame, centred=0):
    table = frame.pivot(index="plate", columns="sample", values="diameter")
    return crossed(table.to_numpy(float), centred=centred)
