"""A fit that fails its checks is mended, with no option set."""

import numpy as np
import pytest
from scipy import special, stats

import slt_stan as slt
from tests.helpers import assert_agrees
from tests.oracles import exp_network
from tests.oracles.grid import midpoints

pytestmark = pytest.mark.usefixtures("interpreted")

LEVEL = """data { int N; vector[N] y; } parameters { real m; real<lower=0> s; }
model { m ~ normal(0, 10); s ~ lognormal(0, 1); y ~ normal(m, s); }"""
FUNNEL = """data { int J; vector[J] y; vector[J] se; }
parameters { real<lower=0> tau; vector[J] u; }
model { tau ~ normal(0, 5); u ~ normal(0, tau); y ~ normal(u, se); }"""
CLASSIC = """data { int N; vector[N] x, y; } parameters { ordered[2] a, b; }
model { a ~ uniform(-10, 10); b ~ uniform(-10, 10);
y ~ normal(a[1] * expm1(b[1] * x) + a[2] * expm1(b[2] * x), 1); }"""


def level_by_quadrature(y, inv_temp):
    """The log constant and the expected loss, with m in closed form."""
    s, n = np.exp(midpoints(-4, 8, 2400)), len(y)
    precision = inv_temp * n / s**2
    squares = n * y.var()
    log_z = (
        stats.norm.logpdf(np.log(s))
        - inv_temp * (n / 2 * np.log(2 * np.pi * s**2) + squares / (2 * s**2))
        + np.log(2 * np.pi / precision) / 2
        + stats.norm.logpdf(y.mean(), 0, np.sqrt(100 + 1 / precision))
    )
    variance = 1 / (precision + 0.01)
    miss = variance * 0.01 * y.mean()
    loss = n / 2 * np.log(2 * np.pi * s**2) + (squares + n * (miss**2 + variance)) / (2 * s**2)
    return special.logsumexp(log_z), special.softmax(log_z) @ loss


@pytest.mark.parametrize("level", [150, 171])
def test_the_mode_that_holds_the_mass_is_sampled(level):
    y = level + np.linspace(-1.7, 1.7, 30)
    fit = slt.sample(slt.StanModel(LEVEL, observed="y"), {"N": 30, "y": y}, seed=1)
    whole = level_by_quadrature(y, 1)[0]
    exact = sum(level_by_quadrature(np.delete(y, i), 1)[0] - whole for i in range(30))
    left_out = slt.loo(fit)
    assert_agrees(left_out, exact, mcse_below=0.5)
    assert left_out.warnings == ()
    assert left_out.notes[0].startswith("A first run")


def test_one_run_of_nuts_is_left_as_it_is():
    data = {"N": 30, "y": 150 + np.linspace(-1.7, 1.7, 30)}
    fit = slt.sample(slt.StanModel(LEVEL, observed="y"), data, seed=1, sampler="nuts")
    assert slt.waic(fit).notes == ()
    assert any("mode" in text or "disagree" in text for text in slt.waic(fit).warnings)


def test_a_funnel_is_entered():
    y, se = np.array([3.0, -1, 0.5, 2, -2, 1, 0, -0.5]), np.full(8, 4.0)
    fit = slt.sample(slt.StanModel(FUNNEL, observed="y"), {"J": 8, "y": y, "se": se}, seed=1)
    tau = midpoints(0, 30, 6000)
    evidence = stats.norm.logpdf(y, 0, np.hypot(tau[:, None], se)).sum(axis=1)
    shares = special.softmax(evidence + stats.norm.logpdf(tau, 0, 5))
    in_neck = (fit["posterior"]["tau"].values < 0.2).mean()
    assert in_neck == pytest.approx(shares[tau < 0.2].sum(), abs=0.025)  # 4 MCSE at 2,000 draws
    assert slt.waic(fit).warnings == ()


@pytest.mark.full
def test_the_classic_network_runs_as_it_was_published():
    data, true_log_lik = slt.truths.ExpNetworkTruth().simulate(100, seed=100)
    exact, error = exp_network.with_error(data["x"], data["y"], true_log_lik)
    fit = slt.sample(slt.StanModel(CLASSIC, observed="y"), {"N": 100, **data}, seed=1)
    errors = slt.training_errors(fit, true_log_lik)
    assert_agrees(errors.bayes, exact.bayes, error.bayes, mcse_below=0.003)
    assert_agrees(errors.gibbs, exact.gibbs, error.gibbs, mcse_below=0.003)
    assert errors.warnings == ()
