"""Mixed models in which a group's effect has several modes, against sums on a grid."""

import json

import numpy as np
import pytest
from scipy import special, stats

import slt_stan as slt
from slt_stan.inference.effects.table import Table
from tests.helpers import assert_agrees

_FAR_PAIRS = """data { int J; array[J] vector[2] y; }
parameters { real<lower=0> tau; vector[J] z; }
model {
  tau ~ exponential(6); z ~ student_t(3, 0, 1);
  for (j in 1:J) y[j] ~ cauchy(tau * z[j], 0.8);
}"""
_MIXED_EFFECTS = """data { int J; vector[J] y; }
parameters { real m; vector[J] u; }
model {
  m ~ normal(0, 3);
  for (j in 1:J) target += log_mix(0.5, normal_lpdf(u[j] | m, %g), normal_lpdf(u[j] | -m, 0.7));
  y ~ normal(u, 2);
}"""


@pytest.mark.full
@pytest.mark.parametrize("seed", [1, 2])
def test_far_groups_whose_scale_must_grow_to_explain_them(seed):
    y = np.r_[[[16.5, 17.4], [-10.7, -9.9]], np.random.default_rng(1).normal(0, 1.5, (18, 2))]
    u = np.sinh(np.linspace(-9, 9, 9001)) / 100
    logs, step = np.linspace(-6, 2, 161, retstep=True)
    likelihoods = stats.cauchy.pdf(y[..., None], u, 0.8).prod(axis=1) * np.gradient(u)
    priors = stats.t.pdf(u[:, None], 3, 0, np.exp(logs))
    each = likelihoods @ priors
    log_masses = np.log(each).sum(axis=0) + stats.expon.logpdf(np.exp(logs), 0, 1 / 6) + logs
    is_effect = (likelihoods[0] * (u > 8)) @ priors / each[0] @ special.softmax(log_masses)

    model = slt.StanModel(_FAR_PAIRS, observed="y")
    found = slt.free_energy(model, {"J": 20, "y": y}, seed=seed, iter_sampling=500)
    assert_agrees(found, -special.logsumexp(log_masses, b=step), mcse_below=0.05)
    assert found.method == "effects" and not found.warnings
    draws = found.fit["posterior"]
    share = float((draws["tau"] * draws["z"][..., 0] > 8).mean())
    assert 0.1 < is_effect < 0.9 and share == pytest.approx(is_effect, abs=0.06)


@pytest.mark.full
@pytest.mark.parametrize("width", [0.7, 0.05])
def test_a_mirror_image_of_the_shared_parameters_is_not_lost(width):
    y = np.r_[np.linspace(-7, -2, 4), np.linspace(2, 7, 4)]
    m, step = np.linspace(-12, 12, 2401, retstep=True)
    parts = [
        stats.norm.pdf(y[:, None], c, np.hypot(2, sd)) / 2 for c, sd in [(m, width), (-m, 0.7)]
    ]
    exact = -special.logsumexp(np.log(sum(parts)).sum(axis=0) + stats.norm.logpdf(m, 0, 3), b=step)
    model = slt.StanModel(_MIXED_EFFECTS % width, observed="y")
    found = slt.free_energy(model, {"J": 8, "y": y}, seed=1)
    assert json.loads(found.attrs["route"])["scan"].startswith("ran")
    assert_agrees(found, exact, mcse_below=0.06)


def test_a_narrow_mode_that_hides_between_the_first_nodes():
    y = np.r_[500, -620, 380, np.random.default_rng(2).normal(0, 20, 9)]
    u = np.sinh(np.linspace(-11, 11, 8001)) / 10
    logs, step = np.linspace(-4, 7, 111, retstep=True)
    noise = sum(w * stats.norm.pdf(y[:, None], u, sd) for w, sd in [(0.02, 400), (0.98, 20)])
    each = noise * np.gradient(u) @ stats.t.pdf(u[:, None], 1.5, 0, np.exp(logs))
    log_masses = np.log(each).sum(axis=0) + stats.norm.logpdf(logs, 2, 1)
    model = slt.StanModel(
        """data { vector[12] y; } parameters { real<lower=0> tau; vector[12] z; }
        model {
          tau ~ lognormal(2, 1); z ~ student_t(1.5, 0, 1);
          for (j in 1:12) target += log_mix(
            0.02, normal_lpdf(y[j] | tau * z[j], 400), normal_lpdf(y[j] | tau * z[j], 20));
        }""",
        observed="y",
    )
    found = slt.free_energy(model, {"y": y}, seed=1)
    assert_agrees(found, -special.logsumexp(log_masses, b=step), mcse_below=0.05)
    assert found.method == "effects" and not found.warnings


@pytest.mark.full
def test_bounded_effects_with_a_prior_whose_constant_cannot_be_read():
    hits = np.array([2, 3, 17, 18, 16, 1, 10, 19])
    p = (np.arange(4000) + 0.5) / 4000
    logs, step = np.linspace(-1, 4, 201, retstep=True)
    flipped = (
        stats.binom.pmf(hits[:, None], 20, p) + stats.binom.pmf(hits[:, None], 20, 1 - p)
    ) / 2
    priors = 0.7 * stats.beta.pdf(p[:, None], 2, 1 + np.exp(logs)) + 0.3
    log_masses = np.log(flipped @ priors / 4000).sum(axis=0) + stats.norm.logpdf(logs, 1.5, 0.5)
    model = slt.StanModel(
        """data { array[8] int y; } parameters { real<lower=0> b; vector<lower=0, upper=1>[8] p; }
        model {
          b ~ lognormal(1.5, 0.5);
          for (j in 1:8) {
            target += log_mix(0.7, beta_lpdf(p[j] | 2, 1 + b), 0);
            target += log_mix(
              0.5, binomial_lpmf(y[j] | 20, p[j]), binomial_lpmf(y[j] | 20, 1 - p[j]));
          }
        }""",
        observed="y",
    )
    found = slt.free_energy(model, {"y": hits}, seed=1)
    assert_agrees(found, -special.logsumexp(log_masses, b=step), mcse_below=0.05)
    assert found.method == "effects" and not found.warnings


@pytest.mark.full
def test_a_far_mode_of_a_sharp_effect_is_reached_though_a_vague_one_overflows_first():
    """A counter that jams registers few events at a high rate too."""
    y, times = np.array([90_000, 3, 2500, 40, 800, 12]), np.array([400, 0.01, 4, 0.1, 1, 0.02])
    u, width = np.linspace(2, 13, 44_001, retstep=True)
    m, step = np.linspace(4, 12, 161, retstep=True)
    likelihoods = stats.poisson.pmf(y[:, None], times[:, None] * np.exp(u - np.exp(u) / 3000))
    each = width * likelihoods @ stats.norm.pdf(u[:, None], m, 1.5)
    exact = -special.logsumexp(np.log(each).sum(axis=0) + stats.norm.logpdf(m, 8, 0.7), b=step)
    model = slt.StanModel(
        """data { array[6] int y; vector[6] t; } parameters { real m; vector<lower=0>[6] r; }
        model { m ~ normal(8, 0.7); r ~ lognormal(m, 1.5); y ~ poisson(t .* r .* exp(-r / 3000)); }
        """,
        observed="y",
    )
    found = slt.free_energy(model, {"y": y, "t": times}, seed=1)
    assert_agrees(found, exact, mcse_below=0.05)
    assert json.loads(found.attrs["route"])["scan"].startswith("ran") and not found.warnings
    assert "not scanned" not in found.attrs["route"]


@pytest.mark.parametrize(("far", "expected"), [(0.0, False), (1e-12, True), (1e-30, False)])
def test_a_table_shows_a_second_mode_unless_that_is_far_too_low(far, expected):
    places = np.linspace(-10, 40, 400)
    heights = np.log(stats.norm.pdf(places) + far * stats.norm.pdf(places, 30) + 1e-300)
    assert Table(places[None, None], heights[None, None]).has_valley() == expected
