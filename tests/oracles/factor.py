"""The factor model's free energy, by importance sampling over its whole matrix of loadings."""

import numpy as np
from scipy import stats
from scipy.special import logsumexp

PRIORS = {"mean_prior": (0, 2), "sd_prior": (1, 0.5), "loading_sd": 1.5}
_BLOCK, _REPEATS = 2**13, 8


def log_lik(y, mean, covariance):
    """For each point. The rows of a pattern of gaps are normal on the columns that they have."""
    total = np.zeros(len(mean))
    for seen in np.unique(~np.isnan(y), axis=0):
        own = y[(~np.isnan(y) == seen).all(axis=1)][:, seen]
        block, miss = covariance[:, seen][:, :, seen], own.mean(axis=0) - mean[:, seen]
        squares = np.atleast_2d(np.cov(own.T, bias=True)) + miss[:, :, None] * miss[:, None]
        trace = np.einsum("cii->c", np.linalg.solve(block, squares))
        total -= len(own) / 2 * (np.linalg.slogdet(2 * np.pi * block)[1] + trace)
    return total


def free_energy(y, factors, blocks=1, loading_scale=0.6):
    """Under `PRIORS`, with its standard error, from scrambled Sobol points. The loadings are
    proposed from a Cauchy density, which reaches every ridge."""
    width, n = y.shape[1], (~np.isnan(y)).sum(axis=0)
    sd = np.nanstd(y, axis=0)
    centre = np.r_[np.nanmean(y, axis=0), np.log(sd), np.zeros(width * factors)]
    scale = np.r_[sd / n**0.5, (2 * n) ** -0.5, np.full(width * factors, loading_scale)]
    is_loading = np.arange(len(centre)) >= 2 * width
    prior_sd = np.repeat([2, 0.5, 1.5], [width, width, width * factors])

    def log_mean_weight(u):
        z = np.where(is_loading, np.tan(np.pi * (u - 0.5)), 1.15 * stats.norm.ppf(u))
        proposal = np.where(is_loading, stats.cauchy.logpdf(z), stats.norm.logpdf(z, 0, 1.15))
        x = np.clip(centre + scale * z, -1e3, 1e3)
        ratio = x[:, is_loading].reshape(len(x), width, factors)
        noise = np.exp(x[:, width : 2 * width]) / np.sqrt(1 + (ratio**2).sum(axis=2))
        covariance = (ratio @ ratio.mT + np.eye(width)) * noise[:, :, None] * noise[:, None]
        weight = (stats.norm.logpdf(x, 0, prior_sd) - proposal + np.log(scale)).sum(axis=1)
        return logsumexp(weight + log_lik(y, x[:, :width], covariance), b=1 / len(x))

    found = np.array(
        [
            logsumexp([log_mean_weight(points.random(_BLOCK)) for _ in range(blocks)], b=1 / blocks)
            for points in (stats.qmc.Sobol(len(centre), seed=k) for k in range(_REPEATS))
        ]
    )
    return -logsumexp(found, b=1 / _REPEATS), stats.sem(found)


def simulated(loadings, n, seed, gaps=0.0):
    """Each value but those of the first column is missing with the chance `gaps`."""
    rng, loadings = np.random.default_rng(seed), np.array(loadings, float)
    y = rng.normal(size=(n, loadings.shape[1])) @ loadings.T + rng.normal(size=(n, len(loadings)))
    y[:, 1:][rng.uniform(size=y[:, 1:].shape) < gaps] = np.nan
    return y
