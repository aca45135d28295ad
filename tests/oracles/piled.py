"""Hierarchies whose shape `a` is small, so that the effects pile up at their bounds.

The effects integrate out in closed form, and `a` by the trapezoid rule.
"""

from typing import NamedTuple

import numpy as np
from scipy import special, stats

_LOGS, _STEP = np.linspace(-16, 12, 2801, retstep=True)
_A = np.exp(_LOGS)[:, None]
_PROGRAM = """functions {{
  real symmetric_lpdf(vector u, real a) {{
    return (a - 1) * sum(log(u) + log1m(u)) - rows(u) * lbeta(a, a);
  }}
}}
data {{ int N; int J; array[N] int g; array[N] int y; }}
parameters {{ real<lower=0> a; {effects} }}
model {{ a ~ lognormal({centre}, 1); {statements} }}"""
_UNIT = "vector<lower=0, upper=1>[J] u;"
BETA_FORMS = {
    "beta": "u ~ beta(a, a);",
    "proportion": "u ~ beta_proportion(0.5, 2 * a);",
    "loop": "for (j in 1:J) target += beta_lpdf(u[j] | a, a);",
    "by hand": "u ~ symmetric(a);",
}


class Exact(NamedTuple):
    program: str
    data: dict
    free_energy: float
    mean_log_shape: float


def _solve(effects, statements, centre, y, terms):
    logs = stats.norm.logpdf(_LOGS, centre) + terms.sum(axis=1)
    members = np.repeat(np.arange(len(y)), y.shape[1]) + 1
    return Exact(
        _PROGRAM.format(effects=effects, statements=statements, centre=centre),
        {"N": y.size, "J": len(y), "g": members, "y": y.ravel()},
        -special.logsumexp(logs, b=_STEP),
        special.softmax(logs) @ _LOGS,
    )


def unanimous(groups, size, kinds=2):
    return np.repeat(np.arange(groups)[:, None] % kinds, size, axis=1)


def beta(y, form="beta", centre=0):
    terms = special.betaln(_A + y.sum(axis=1), _A + (1 - y).sum(axis=1)) - special.betaln(_A, _A)
    return _solve(_UNIT, f"{BETA_FORMS[form]} y ~ bernoulli(u[g]);", centre, y, terms)


def gamma(counts, centre=0):
    terms = stats.nbinom.logpmf(counts, _A, _A / (_A + 1))
    statements = "u ~ gamma(a, a); y ~ poisson(u[g]);"
    return _solve("vector<lower=0>[J] u;", statements, centre, np.array(counts)[:, None], terms)


def dirichlet(y, centre=0):
    """`y` is 0, 1 or 2."""
    counts = (y[..., None] == np.arange(3)).sum(axis=1)
    terms = (special.gammaln(_A[..., None] + counts) - special.gammaln(_A[..., None])).sum(axis=2)
    terms += special.gammaln(3 * _A) - special.gammaln(3 * _A + y.shape[1])
    statements = (
        "for (j in 1:J) u[j] ~ dirichlet(rep_vector(a, 3)); "
        "for (n in 1:N) y[n] ~ categorical(u[g[n]]);"
    )
    return _solve("array[J] simplex[3] u;", statements, centre, y + 1, terms)
