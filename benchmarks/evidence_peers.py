"""Other people's routes to the evidence, each with the settings that its docs advise.

A problem has a prior on the unit cube and a vectorised NumPy likelihood for the nested samplers,
and a compiled PyMC model. Each runner returns the free energy, and the error that it reports.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

LOG_ROOT = 0.5 * np.log(2 * np.pi)


class Problem(NamedTuple):
    dimension: int
    transform: Callable  # from the unit cube; the last axis holds the coordinates
    log_lik: Callable
    pymc: Callable  # fills in the model that is open
    walk: str = "auto"  # dynesty's way to propose


def _normal(x, mean, sd):
    return -0.5 * ((x - mean) / sd) ** 2 - np.log(sd) - LOG_ROOT


def _simplex(u):
    """Uniform, by breaking a stick."""
    size = u.shape[-1]
    left = np.cumprod((1 - u) ** (1 / np.arange(size, 0, -1)), axis=-1)
    return -np.diff(left, prepend=1, append=0)


def sine(data):
    x, y = data["x"], data["y"]

    def pymc(pm):
        pm.Normal(
            "y", pm.Normal("amp", 0, 2) * pm.math.sin(pm.Uniform("freq", 0, 10) * x), 1, observed=y
        )

    return Problem(
        2,
        lambda u: np.stack([2 * special.ndtri(u[..., 0]), 10 * u[..., 1]], axis=-1),
        lambda w: _normal(y, w[..., :1] * np.sin(w[..., 1:] * x), 1).sum(axis=-1),
        pymc,
    )


def two_modes(data):
    y, share, narrow, wide = (data[key] for key in ("y", "share", "narrow", "wide"))

    def log_lik(w, add=np.logaddexp):
        return add(
            np.log(share) + _normal(y, w, narrow).sum(axis=-1),
            np.log1p(-share) + _normal(y, -w, wide).sum(axis=-1),
        )

    def pymc(pm):
        pm.Potential(
            "y", log_lik(pm.Normal("theta", 0, data["prior_sd"], shape=len(y)), pm.math.logaddexp)
        )

    return Problem(len(y), lambda u: data["prior_sd"] * special.ndtri(u), log_lik, pymc)


def swiss_francs(data):
    def log_lik(u):
        a, b, c, d = np.moveaxis(_simplex(u[..., 1:].reshape(*u.shape[:-1], 4, 3)), -2, 0)
        w = u[..., :1, None]
        cells = w * a[..., None] * b[..., None, :] + (1 - w) * c[..., None] * d[..., None, :]
        return (data["y"] * np.log(cells)).sum(axis=(-1, -2))

    def pymc(pm):
        w, p = pm.Uniform("w"), pm.Dirichlet("p", np.ones((4, 4)))
        cells = w * p[0][:, None] * p[1] + (1 - w) * p[2][:, None] * p[3]
        pm.Potential("y", (data["y"] * pm.math.log(cells)).sum())

    return Problem(13, lambda u: u, log_lik, pymc)


def galaxies(data):
    """Three components with separate variances. The nested samplers get the means in order."""
    y = data["y"]

    def transform(u):
        means = 20 + 10 * special.ndtri(np.cumsum(_simplex(u[..., 2:5]), axis=-1)[..., :3])
        return np.concatenate([u[..., :2], means, 20 / special.gammainccinv(3, u[..., 5:])], -1)

    def log_lik(w):
        each = _normal(y, w[..., 2:5, None], np.sqrt(w[..., 5:, None]))
        return np.logaddexp.reduce(each + np.log(_simplex(w[..., :2]))[..., None], axis=-2).sum(-1)

    def pymc(pm):
        sd = pm.math.sqrt(pm.InverseGamma("v", 3, 20, shape=3))
        pm.NormalMixture(
            "y",
            pm.Dirichlet("w", np.ones(3)),
            pm.Normal("m", 20, 10, shape=3),
            sigma=sd,
            observed=y,
        )

    return Problem(8, transform, log_lik, pymc, "rwalk")  # its default stalls, and advises this


def pima(data):
    x, y = np.column_stack([np.ones(data["N"]), data["x"]]), np.asarray(data["y"])

    def pymc(pm):
        w = pm.Normal("w", 0, data["prior_sd"], shape=x.shape[1])
        pm.Bernoulli("y", logit_p=pm.math.dot(x, w), observed=y)

    return Problem(
        x.shape[1],
        lambda u: data["prior_sd"] * special.ndtri(u),
        lambda w: -np.logaddexp(0, (1 - 2 * y) * (w @ x.T)).sum(axis=-1),
        pymc,
    )


def dynesty(problem, seed):
    from dynesty import NestedSampler

    sampler = NestedSampler(
        problem.log_lik,
        problem.transform,
        problem.dimension,
        sample=problem.walk,
        rstate=np.random.default_rng(seed),
    )
    sampler.run_nested(print_progress=False)
    return -sampler.results.logz[-1], sampler.results.logzerr[-1]


def nautilus(problem, seed):
    from nautilus import Sampler

    sampler = Sampler(
        problem.transform, problem.log_lik, n_dim=problem.dimension, vectorized=True, seed=seed
    )
    sampler.run(discard_exploration=True)
    return -sampler.log_z, sampler.n_eff**-0.5


def smc(problem, seed):
    """Two chains in turn. It reports no error, so their difference stands for one."""
    import pymc

    with pymc.Model():
        problem.pymc(pymc)
        trace = pymc.sample_smc(
            chains=2, cores=1, random_seed=seed, progressbar=False, compute_convergence_checks=False
        )
    chains = trace.sample_stats["log_marginal_likelihood"].values
    rows = (np.hstack(list(np.ravel(chain))).astype(float) for chain in chains)
    finals = [row[np.isfinite(row)][-1] for row in rows]
    return np.log(2) - special.logsumexp(finals), np.ptp(finals) / 2
