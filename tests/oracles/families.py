"""Small cases of the built-in families, whose free energies are sums over every allocation of the
observations, with each component integrated out in closed form or on a grid."""

import itertools
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special, stats

import slt_stan as slt
from tests.oracles.grid import midpoints


class Case(NamedTuple):
    model: Any
    data: dict
    free_energy: float


def _subsets(n):
    return (np.arange(2**n)[:, None] >> np.arange(n)) & 1


def _allocations(k, n):
    """Each observation's component, and each component's members as the number of a subset."""
    labels = np.array(list(itertools.product(range(k), repeat=n)))
    return labels, 2 ** np.arange(n) @ (labels[..., None] == np.arange(k))


def _dirichlet(counts, alpha=1.0):
    """The log probability of one sequence with these counts."""
    size = counts.shape[-1] * alpha
    each = (special.gammaln(alpha + counts) - special.gammaln(alpha)).sum(axis=-1)
    return each + special.gammaln(size) - special.gammaln(size + counts.sum(axis=-1))


def _log_mixture(of_subset, k, n, alpha=1.0):
    """`of_subset` is (subset, ...): the log marginal likelihood of one component's members."""
    _, members = _allocations(k, n)
    prior = _dirichlet(_subsets(n).sum(axis=1)[members], alpha)
    return special.logsumexp(of_subset[members].sum(axis=1).T + prior, axis=-1)


def poisson(k=3):
    y = np.array([0, 1, 1, 4, 9, 12, 30, 2])
    exposure = np.array([1, 2, 0.5, 1, 1.5, 1, 3, 1])
    log_rate = midpoints(-8, 10, 3000)
    each = _subsets(8) @ stats.poisson.logpmf(y[:, None], exposure[:, None] * np.exp(log_rate))
    of_subset = special.logsumexp(each + stats.norm.logpdf(log_rate, 1, 1.5), axis=1, b=0.006)
    model = slt.PoissonMixture(k, rate_prior=(np.e, 1.5), concentration=0.7)
    return Case(model, {"y": y, "exposure": exposure}, -_log_mixture(of_subset, k, 8, 0.7))


def classes(k=3):
    y = pd.DataFrame(
        {
            "smokes": ["no", "no", "yes", None, "yes", "yes", "no", "yes", "yes"],
            "mood": [1, 1, 3, 3, np.nan, 2, 1, 3, 3],
            "diet": pd.Categorical(list("aabbbbabb"), categories=list("bac")),
        }
    )
    flags = (pd.get_dummies(item).to_numpy() for _, item in y.items())
    of_subset = sum(_dirichlet(_subsets(9) @ flag, 0.5) for flag in flags)
    model = slt.LatentClass(k, concentration=1, answer_concentration=0.5)
    return Case(model, {"y": y}, -_log_mixture(of_subset, k, 9))


def swiss_francs():
    """Lin, Sturmfels and Xu 2009, JMLR 10, 1611-1631."""
    cells = np.array(list(itertools.product(range(4), repeat=2)))
    y = np.repeat(cells, (2 + 2 * np.eye(4, dtype=int)).ravel(), axis=0)
    return Case(slt.LatentClass(2, concentration=1, answer_concentration=1), {"y": y}, 117.487481)


def tilted(k=2):
    """Given its mean, a component's inverse Wishart covariance integrates out."""
    y = np.array([[-2, -1.5], [-1, -1], [-1.5, -0.5], [1, 2], [2, 0.5], [1.5, 1.5]])
    u, v = (axis.ravel() for axis in np.meshgrid(*[midpoints(-7, 7, 100)] * 2))
    first, second, member = y[:, :1] - u, y[:, 1:] - v, _subsets(6)
    uu, uv, vv = (member @ product for product in (first**2, first * second, second**2))
    n, prior = member.sum(axis=1, keepdims=True), stats.norm.logpdf([u, v], 0, 1.5).sum(axis=0)
    each = 1.5 * np.log(0.6 * 1.4) - (3 + n) / 2 * np.log((0.6 + uu) * (1.4 + vv) - uv**2)
    each += special.multigammaln((3 + n) / 2, 2) - special.multigammaln(1.5, 2) - n * np.log(np.pi)
    of_subset = special.logsumexp(each + prior, axis=1, b=0.14**2)
    model = slt.NormalMixture(
        k, covariance="full", mean_prior=(0, 1.5), noise_prior=(1, [0.3, 0.7])
    )
    return Case(model, {"y": y}, -_log_mixture(of_subset, k, 6))


def states(k=2):
    """Two sequences, whose rows are interleaved."""
    y = np.array([-1.5, -1, -2, 1.5, 2.5, 2, -0.5, 1])
    sequence = np.array([0, 0, 0, 0, 0, 1, 1, 1])
    least, (nodes, weights) = 0.5**2 / (2 * np.pi), np.polynomial.legendre.leggauss(12)
    scales, weights = least * (y.var() / least) ** ((nodes + 1) / 2), weights / 2
    mean, excess = midpoints(-10, 10, 300), np.exp(midpoints(-7, 13, 80))[:, None]
    each = stats.norm.logpdf(y[:, None, None], mean, np.sqrt(least + excess))
    given_excess = np.exp(np.tensordot(_subsets(8), each, 1)) @ stats.norm.pdf(mean, 0, 2) / 15
    of_subset = np.log(given_excess @ (scales / excess * np.exp(-scales / excess)) / 4)
    labels, members = _allocations(k, 8)
    is_in, steps = np.eye(k)[labels], np.flatnonzero(np.diff(sequence) == 0)
    moves = is_in[:, steps].mT @ is_in[:, steps + 1]
    prior = _dirichlet(is_in[:, [0, 5]].sum(axis=1)) + _dirichlet(moves).sum(axis=1)
    exact = -special.logsumexp(of_subset[members].sum(axis=1) + prior[:, None], b=weights)
    rows = [0, 5, 1, 2, 6, 3, 7, 4]
    data = {"y": y[rows], "sequence": np.array(["left", "right"])[sequence[rows]]}
    return Case(slt.HiddenMarkov(k, mean_prior=(0, 2)), data, exact)


def linear_log_evidence(columns, y, noise_sd):
    """Of y, given (grid, observation, column) whose coefficients are N(0, 1)."""
    inner = columns.mT @ columns / noise_sd**2 + np.eye(columns.shape[2])
    cross = y @ columns / noise_sd**2
    explained = np.vecdot(cross, np.linalg.solve(inner, cross[..., None])[..., 0])
    return stats.norm.logpdf(y, 0, noise_sd).sum() + (explained - np.linalg.slogdet(inner)[1]) / 2


def network(bias=False):
    """Two units of one input, or one unit of one input with a bias. The noise is unknown."""
    rng = np.random.default_rng(1)
    x = rng.normal(size=25)
    y = np.tanh(1.5 * x) + 0.3 * bias + rng.normal(0, 0.5, 25)
    b, c = (axis.reshape(-1, 1) for axis in np.meshgrid(*[midpoints(-5, 5, 100)] * 2))
    hidden = [np.tanh(b * x + c), 1 + 0 * b * x] if bias else [np.tanh(b * x), np.tanh(c * x)]
    log_sd, prior = midpoints(-1.8, 0.8, 26), stats.norm.logpdf([b, c]).sum(axis=0).ravel()
    each = [
        linear_log_evidence(np.stack(hidden, axis=2), y, np.exp(v))
        + prior
        + stats.norm.logpdf(v, np.log(y.std() / 2), 2)
        for v in log_sd
    ]
    model = slt.TanhNetwork(2 - bias, bias=bias, prior_sd=1)
    return Case(model, {"x": x, "y": y}, -special.logsumexp(each, b=0.1**3))


CASES = {
    "3 Poisson components, with exposures": poisson,
    "3 classes, with missing answers": classes,
    "2 classes, Swiss francs": swiss_francs,
    "2 full covariances": tilted,
    "2 hidden states, learned scale": states,
    "2 tanh units": network,
    "1 tanh unit with a bias": lambda: network(True),
}
