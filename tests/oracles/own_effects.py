"""WAIC and LOO by group, by the trapezoid rule, for effects that are far from normal.

Each model has one shared parameter, a positive `t` with a lognormal prior.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import special, stats

_PROGRAM = """data {{ int N; int J; array[N] int g; array[N] {kind} y; }}
parameters {{ real<lower=0> t; {effects} }}
model {{ t ~ lognormal({centre}, 0.5); {statements} }}"""
_PLACES = np.linspace(-13, 13, 5201)
Z = 0.5 * np.sinh(_PLACES)
_LOG_STEPS = np.log(np.gradient(Z))


@dataclass(frozen=True)
class Case:
    effects: str
    statements: str
    centre: float  # of log t
    y: np.ndarray  # (group, observation)
    log_marginal: Callable  # (t, one group's observations) -> its log likelihood
    nodes: int = 65  # of the rule over log t

    @property
    def program(self):
        kind = "int" if self.y.dtype.kind == "i" else "real"
        return _PROGRAM.format(kind=kind, **vars(self))

    @property
    def data(self):
        groups, size = self.y.shape
        members = np.repeat(np.arange(groups), size) + 1
        return {"N": self.y.size, "J": groups, "g": members, "y": self.y.ravel()}

    def criteria(self, inv_temp=1.0):
        """Return WAIC, LOO and the posterior mean of minus the log likelihood."""
        logs = self.centre + np.linspace(-4, 4, self.nodes)
        rows, counts = np.unique(self.y, axis=0, return_counts=True)
        terms = np.array([[self.log_marginal(np.exp(s), row) for row in rows] for s in logs])
        log_prior = stats.norm.logpdf(logs, self.centre, 0.5)
        weights = special.softmax(log_prior + inv_temp * terms @ counts)
        variance = weights @ (terms - weights @ terms) ** 2
        waic = variance - np.log(weights @ np.exp(terms))
        log_weights = special.log_softmax(log_prior + inv_temp * terms @ counts)
        loo = special.logsumexp(log_weights[:, None] - terms, axis=0)
        return waic @ counts, loo @ counts, -weights @ terms @ counts


def over_z(log_prior, log_lik):
    def log_marginal(t, y):
        return special.logsumexp(log_prior(t) + log_lik(t, y[:, None]).sum(axis=0) + _LOG_STEPS)

    return log_marginal


def _logit(t, y):
    return special.log_expit((2 * y - 1) * t * Z)


def _normal(t, y):
    return stats.norm.logpdf(y, Z, 0.5)


def _two_normals(first, second):
    return lambda t: (
        np.logaddexp(*(stats.norm.logpdf(Z, *f(t)) for f in (first, second))) - np.log(2)
    )


def _beta_binomial(t, y):
    return special.betaln(t + y.sum(), t + (1 - y).sum()) - special.betaln(t, t)


def _two_cauchy_effects(t, y):
    """Their sum is a Cauchy effect."""
    return over_z(lambda t: stats.cauchy.logpdf(Z, 0, t + 1), _normal)(t, y)


_RNG = np.random.default_rng(1)
PAIRS = np.repeat(np.arange(40)[:, None] % 2, 2, axis=1)
_SPREAD = _RNG.standard_t(2, (12, 1)) + _RNG.normal(0, 0.5, (12, 2))
_SPLIT = np.resize([-3.0, 3.0], (12, 1)) + _RNG.normal(0, 0.6, (12, 2))
_FREE = "vector[J] z;"
_MIXED = "for (j in 1:J) target += log_mix(0.5, normal_lpdf(z[j] | {}), normal_lpdf(z[j] | {}));"

CASES = {
    "steep": Case(
        _FREE,
        "z ~ std_normal(); y ~ bernoulli_logit(t * z[g]);",
        2,
        PAIRS,
        over_z(lambda t: stats.norm.logpdf(Z), _logit),
    ),
    "step": Case(
        _FREE,
        "z ~ std_normal(); for (n in 1:N) y[n] ~ bernoulli(z[g[n]] > 0.5 ? 0.95 : t / (1 + t));",
        -1,
        PAIRS[:4],
        lambda t, y: special.logsumexp(
            stats.bernoulli.logpmf(y[:, None], [0.95, t / (1 + t)]).sum(axis=0),
            b=stats.norm.cdf([-0.5, 0.5]),
        ),
    ),
    "saturated": Case(
        _FREE,
        "z ~ std_normal(); y ~ bernoulli(inv_logit(t * z[g]));",
        5,
        PAIRS[:12],
        over_z(lambda t: stats.norm.logpdf(Z), _logit),
    ),
    "bounded": Case(
        "vector<lower=-1, upper=1>[J] z;",
        "y ~ normal(t * z[g], 0.1);",
        1,
        _SPLIT[:, :1],
        lambda t, y: np.log(np.ptp(stats.norm.cdf([-t, t], abs(y[0]), 0.1)) / (2 * t) + 1e-300),
        nodes=801,
    ),
    "cauchy": Case(
        _FREE,
        "z ~ cauchy(0, t); y ~ normal(z[g], 0.5);",
        0,
        _SPREAD,
        over_z(lambda t: stats.cauchy.logpdf(Z, 0, t), _normal),
    ),
    "cauchy logit": Case(
        _FREE,
        "z ~ cauchy(0, 1); y ~ bernoulli_logit(t * z[g]);",
        0,
        np.r_[PAIRS[:12], [[0, 1]] * 4],
        over_z(lambda t: stats.cauchy.logpdf(Z), _logit),
    ),
    "cauchy scale": Case(
        _FREE,
        "z ~ cauchy(0, t); y ~ normal(0, exp(z[g]));",
        -1,
        _SPREAD,
        over_z(
            lambda t: stats.cauchy.logpdf(Z, 0, t),
            lambda t, y: stats.norm.logpdf(y, 0, np.exp(Z.clip(-100, 100))),
        ),
    ),
    "laplace": Case(
        _FREE,
        "z ~ double_exponential(0, t); y ~ normal(z[g], 0.5);",
        0,
        _SPREAD,
        over_z(lambda t: stats.laplace.logpdf(Z, 0, t), _normal),
    ),
    "two modes": Case(
        _FREE,
        "z ~ normal(0.3, t); y ~ normal(square(z[g]), 0.5);",
        0,
        np.abs(_SPREAD) / 2,
        over_z(
            lambda t: stats.norm.logpdf(Z, 0.3, t), lambda t, y: stats.norm.logpdf(y, Z**2, 0.5)
        ),
    ),
    "mixture": Case(
        _FREE,
        _MIXED.format("-3, t", "3, t") + "y ~ normal(z[g], 0.5);",
        -0.5,
        _SPLIT,
        over_z(_two_normals(lambda t: (-3, t), lambda t: (3, t)), _normal),
    ),
    "unused mode": Case(
        _FREE,
        _MIXED.format("0, t", "12, t") + "y ~ normal(z[g], 0.5);",
        -0.5,
        _SPLIT - np.resize([-3.0, 3.0], (12, 1)),
        over_z(_two_normals(lambda t: (0, t), lambda t: (12, t)), _normal),
    ),
    "two sharp modes": Case(
        _FREE,
        "z ~ normal(0, t); y ~ normal(square(z[g]), 0.2);",
        0.5,
        np.linspace(2, 9, 8)[:, None],
        over_z(lambda t: stats.norm.logpdf(Z, 0, t), lambda t, y: stats.norm.logpdf(y, Z**2, 0.2)),
    ),
    "spike": Case(
        _FREE,
        _MIXED.format("0, 0.1", "0, t") + "y ~ normal(z[g], 0.5);",
        0.5,
        _SPREAD,
        over_z(_two_normals(lambda t: (0, 0.1), lambda t: (0, t)), _normal),
    ),
    "beta": Case(
        "vector<lower=0, upper=1>[J] z;",
        "z ~ beta(t, t); y ~ bernoulli(z[g]);",
        -1,
        PAIRS[:12],
        _beta_binomial,
    ),
    "gamma": Case(
        "vector<lower=0>[J] z;",
        "z ~ gamma(t, t); y ~ poisson(z[g]);",
        -1.5,
        np.array([[0], [0], [0], [5], [0], [1], [0], [0], [9], [0]]),
        lambda t, y: stats.nbinom.logpmf(y[0], t, t / (t + 1)),
    ),
    "two effects": Case(
        "vector[J] z; vector[J] w;",
        "z ~ cauchy(0, t); w ~ cauchy(0, 1); y ~ normal(z[g] + w[g], 0.5);",
        0,
        _SPREAD[:6],
        _two_cauchy_effects,
    ),
}
