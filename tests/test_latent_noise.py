"""Latent states whose noise may be near zero, against grids over their exact marginals."""

import numpy as np
import pytest
from scipy import special, stats

import slt_stan as slt
from slt_stan.core import mcse
from slt_stan.dataset import Dataset
from slt_stan.doubts import Code, has_code
from slt_stan.draws.fits import Fit
from slt_stan.router import route_fit
from slt_stan.settings import Settings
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


def assert_has_exact_noise(fit, masses):
    shares = special.softmax(masses).sum(axis=1, keepdims=True)
    drawn = np.log(fit["posterior"]["s"].values)
    for values, exact in ((drawn, LOG_NOISE), (1.0 * (drawn < -3), LOG_NOISE < -3)):
        found = slt.Estimate(values.mean(), mcse.standard_error(values))
        assert_agrees(found, np.sum(shares * exact), mcse_below=0.05)


@pytest.mark.parametrize("form", LEVELS)
def test_a_fit_has_the_tail_of_a_noise_that_may_vanish(form):
    data = walk(45, 0.3)
    fit = slt.sample(level(form), data, seed=1)
    assert fit.attrs["sampler"] == "whitened"
    assert_has_exact_noise(fit, log_masses(data["y"]))


@pytest.mark.parametrize(("form", "n"), [("centred", 200), ("non-centred", 45), ("positive", 60)])
def test_the_free_energy_and_its_fit_have_that_tail(form, n):
    data = walk(n, 0.3)
    result = slt.free_energy(level(form), data, seed=1, precision=0.01)
    assert result.attrs["method"] == "effects" and not result.warnings
    assert_agrees(result, -special.logsumexp(log_masses(data["y"])), mcse_below=0.012)
    if form == "centred":
        assert_has_exact_noise(result.fit, log_masses(data["y"]))


# Each value has a normal part of a known width, and a noise of another shape.
SHAPED = {
    "student_t(4, ": stats.t(4),
    "double_exponential(": stats.laplace(),
    "logistic(": stats.logistic(),
}
OFFSETS = np.random.default_rng(8).normal(0, 1.05, 36)


def shaped(density, prior="normal(0, 1)"):
    return slt.StanModel(
        "data { int N; vector[N] y; } parameters { real<lower=0> s; vector[N] z; } "
        f"model {{ s ~ {prior}; z ~ std_normal(); y ~ {density}z, s); }}",
        observed="y",
    )


def log_shaped_masses(noise):
    """By quadrature over the noise's quantiles, for each LOG_NOISE."""
    errors = np.exp(LOG_NOISE) * noise.ppf(midpoints(0, 1, 2000))
    total = sum(np.log(stats.norm.pdf(y - errors).mean(axis=1, keepdims=True)) for y in OFFSETS)
    return total + stats.halfnorm.logpdf(np.exp(LOG_NOISE)) + LOG_NOISE + np.log(0.05)


@pytest.mark.parametrize("density", SHAPED)
def test_a_noise_that_is_not_normal_has_its_tail_too(density):
    model, data, masses = (
        shaped(density),
        {"N": 36, "y": OFFSETS},
        log_shaped_masses(SHAPED[density]),
    )
    fit = slt.sample(model, data, seed=1)
    assert not has_code(Fit(fit).warnings, Code.VANISHING_NOISE)
    assert_has_exact_noise(fit, masses)
    result = slt.free_energy(model, data, seed=1)
    assert not result.warnings
    assert_agrees(result, -special.logsumexp(masses), mcse_below=0.06)


def test_a_fit_of_the_totals_alone_is_mended_too():
    posterior = level("centred").bind(Dataset(walk(45, 0.3)))
    fit = route_fit(posterior, Settings(seed=1, totals_only=True)).run()
    assert fit.attrs["sampler"] == "whitened" and "posterior" not in fit.children


def test_nuts_that_was_asked_for_warns_of_the_tail_that_it_lacks():
    fit = slt.sample(level("centred"), walk(45, 0.3), seed=1, sampler="nuts")
    assert any("the noise that s governs" in text for text in Fit(fit).warnings)


def test_a_prior_that_keeps_the_noise_from_zero_gives_no_warning():
    model = shaped("normal(", prior="lognormal(-1, 0.26)")
    fit = slt.sample(model, {"N": 36, "y": OFFSETS}, seed=1, sampler="nuts")
    assert np.log(fit["posterior"]["s"]).std() > 0.22
    assert not has_code(Fit(fit).warnings, Code.VANISHING_NOISE)


def test_a_regression_with_few_spare_rows_gives_no_warning():
    model = slt.StanModel(
        """data { matrix[30, 24] X; vector[30] y; } parameters { real<lower=0> s; vector[24] b; }
        model { s ~ normal(0, 2); b ~ normal(0, 3); y ~ normal(X * b, s); }""",
        observed="y",
    )
    rng = np.random.default_rng(0)
    data = {"X": rng.normal(size=(30, 24)), "y": rng.normal(size=30)}
    fit = slt.sample(model, data, seed=1, sampler="nuts")
    assert np.log(fit["posterior"]["s"]).std() > 0.22
    assert not has_code(Fit(fit).warnings, Code.VANISHING_NOISE)


def test_states_with_a_known_noise_are_left_to_nuts():
    model = slt.StanModel(
        """data { int N; vector[N] y; } parameters { real<lower=0> t; vector[N] z; }
        model { t ~ normal(0, 2); z ~ std_normal(); y ~ normal(t * z, 3); }""",
        observed="y",
    )
    assert slt.sample(model, walk(20, 3), seed=1).attrs["sampler"] == "nuts"
