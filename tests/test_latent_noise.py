"""Latent states whose noise may be near zero, against grids over their exact marginals."""

import numpy as np
import pytest
from scipy import special, stats

import slt_stan as slt
from slt_stan.core import mcse
from tests.helpers import assert_agrees
from tests.oracles.grid import midpoints

pytestmark = pytest.mark.usefixtures("interpreted")

LOG_NOISE, LOG_STEP = midpoints(-12, 1.5, 270)[:, None], midpoints(-1.5, 1.2, 135)
LEVELS = {
    "centred": "vector[N] mu; } model { mu[1] ~ normal(0, t); mu[2:N] ~ normal(mu[1:N-1], t); "
    "y ~ normal(mu, s);",
    "non-centred": "vector[N] z; } model { z ~ std_normal(); y ~ normal(t * cumulative_sum(z), s);",
    "positive": "vector<lower=0>[N] mu; } model { mu[1] ~ lognormal(0, t); "
    "mu[2:N] ~ lognormal(log(mu[1:N-1]), t); y ~ normal(log(mu), s);",
}


def level(form):
    return slt.StanModel(
        "data { int N; vector[N] y; } parameters { real<lower=0> s; real<lower=0> t; "
        f"{LEVELS[form]} s ~ normal(0, 1); t ~ normal(0, 2); }}",
        observed="y",
    )


def walk(n, noise):
    rng = np.random.default_rng(3)
    return {"N": n, "y": rng.normal(np.cumsum(rng.normal(size=n)), noise)}


def log_masses(y):
    """By the Kalman filter, as (noise, step)."""
    s, t = np.exp(LOG_NOISE), np.exp(LOG_STEP)
    total = stats.halfnorm.logpdf(s) + stats.halfnorm.logpdf(t, 0, 2) + LOG_NOISE + LOG_STEP
    mean, variance = 0.0, t**2
    for value in y:
        total = total + stats.norm.logpdf(value, mean, np.sqrt(variance + s**2))
        gain = variance / (variance + s**2)
        mean, variance = mean + gain * (value - mean), gain * s**2 + t**2
    return total + np.log(0.05 * 0.02)


def assert_has_exact_noise(fit, y):
    shares = special.softmax(log_masses(y)).sum(axis=1, keepdims=True)
    drawn = np.log(fit["posterior"]["s"].values)
    for values, exact in ((drawn, LOG_NOISE), (1.0 * (drawn < -3), LOG_NOISE < -3)):
        found = slt.Estimate(values.mean(), mcse.standard_error(values))
        assert_agrees(found, np.sum(shares * exact), mcse_below=0.05)


@pytest.mark.parametrize("form", LEVELS)
def test_a_fit_has_the_tail_of_a_noise_that_may_vanish(form):
    data = walk(45, 0.3)
    fit = slt.sample(level(form), data, seed=1)
    assert fit.attrs["sampler"] == "latent"
    assert_has_exact_noise(fit, data["y"])


@pytest.mark.parametrize(("form", "n"), [("centred", 200), ("non-centred", 45), ("positive", 60)])
def test_the_free_energy_and_its_fit_have_that_tail(form, n):
    data = walk(n, 0.3)
    result = slt.free_energy(level(form), data, seed=1, precision=0.01)
    assert result.attrs["method"] == "effects" and not result.warnings
    assert_agrees(result, -special.logsumexp(log_masses(data["y"])), mcse_below=0.012)
    if form == "centred":
        assert_has_exact_noise(result.fit, data["y"])


def test_states_with_a_known_noise_are_left_to_nuts():
    model = slt.StanModel(
        """data { int N; vector[N] y; } parameters { real<lower=0> t; vector[N] z; }
        model { t ~ normal(0, 2); z ~ std_normal(); y ~ normal(t * z, 3); }""",
        observed="y",
    )
    assert slt.sample(model, walk(20, 3), seed=1).attrs["sampler"] == "nuts"
