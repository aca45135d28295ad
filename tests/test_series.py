"""Latent series, whose every state depends on earlier ones, against their exact marginals."""

import numpy as np
import pytest
from scipy import special, stats

import slt_stan as slt
from slt_stan.dataset import Dataset
from slt_stan.engines.options import Options
from slt_stan.posterior.target import StanTarget
from slt_stan.program import funnels
from tests.helpers import assert_agrees
from tests.oracles.grid import midpoints

pytestmark = pytest.mark.usefixtures("interpreted")

WALKS = [
    "mu[2:N] ~ normal(mu[1:N-1], s);",
    "mu[2:] ~ normal(head(mu, N - 1), s);",
    "for (t in 2:N) mu[t] ~ normal(mu[t - 1], s);",
]


def level(statement):
    return slt.StanModel(
        "data { int N; vector[N] y; } parameters { vector[N] mu; real<lower=0> s; } "
        f"model {{ s ~ normal(0, 1); mu[1] ~ normal(0, 10); {statement} y ~ normal(mu, 1); }}",
        observed="y",
    )


def walk(n):
    rng = np.random.default_rng(2)
    return {"N": n, "y": rng.normal(np.cumsum(0.3 * rng.normal(size=n)))}


def by_kalman_filter(y):
    log_s = midpoints(-10, 2, 1200)
    mean, variance, total = 0.0, 100.0, stats.halfnorm.logpdf(np.exp(log_s)) + log_s
    for value in y:
        total = total + stats.norm.logpdf(value, mean, np.sqrt(variance + 1))
        mean = mean + variance / (variance + 1) * (value - mean)
        variance = variance / (variance + 1) + np.exp(2 * log_s)
    return -special.logsumexp(total) - np.log(0.01)


def target_of(statement, n=30):
    posterior = level(statement).bind(Dataset(walk(n)))
    return posterior.make_stan_target(posterior.program.choose("auto").engine, Options(), 1)


@pytest.mark.parametrize("statement", WALKS)
def test_a_local_level_is_right_however_it_is_spelt(statement):
    data = walk(100)
    found = slt.free_energy(level(statement), data, seed=1)
    assert_agrees(found, by_kalman_filter(data["y"]), mcse_below=0.05)
    assert found.warnings == ()


@pytest.mark.parametrize(
    "statement",
    [
        WALKS[0],
        "tail(mu, N - 1) ~ normal(head(mu, N - 1), s);",
        "segment(mu, 2, N - 1) ~ normal(segment(mu, 1, N - 1), s);",
        "mu[2] ~ normal(mu[1], s); for (t in 3:N) mu[t] ~ normal(2 * mu[t - 1] - mu[t - 2], s);",
        "mu[2:12] ~ normal(0, 1); mu[13:N] ~ normal(0.9 * mu[1:N-12], s);",
    ],
)
def test_the_constant_of_a_series_is_read(statement):
    dropped = 31 / 2 * np.log(2 * np.pi) + np.log(10) - np.log(2)
    assert target_of(statement).log_prior_constant() == pytest.approx(dropped, abs=1e-6)


@pytest.mark.parametrize(
    "statement",
    [
        "mu[2:N] ~ normal(0.5 * mean(mu), s);",
        "mu[N] ~ normal(0, 1); mu[2:N-1] ~ normal(0.4 * (mu[1:N-2] + mu[3:N]), s);",
        "mu[2] ~ normal(0.5 * mu[N], s); mu[3:N] ~ normal(mu[2:N-1], s);",
        "for (t in 2:N) mu[t] ~ normal(0.5 * mu[t == 17 ? 18 : t - 1], s);",
    ],
)
def test_states_that_also_look_ahead_are_not_taken_for_normalised(statement):
    assert target_of(statement).log_prior_constant() is None


@pytest.mark.parametrize("statement", [*WALKS, "mu[2:N] ~ normal(1 + 0.5 * (mu[:N-1] - 1), s);"])
def test_a_series_is_non_centred_however_it_is_spelt(statement):
    target = target_of(statement)
    loose = np.random.default_rng(0).normal(size=(200, 31))
    loose[:, -1] = -1 + 0.1 * loose[:, -1]
    program = funnels.non_centre(target._program, target.whole, target.prior, loose)
    assert "mu" in program.source.parse().find_declarations("transformed parameters")


def test_a_long_series_takes_no_more_gradients_than_a_short_one(monkeypatch):
    counts, joint = {}, StanTarget.joint

    def counted(target, positions):
        size = positions.shape[1]
        counts[size] = counts.get(size, 0) + len(positions)
        return joint(target, positions)

    monkeypatch.setattr(StanTarget, "joint", counted)
    for data in walk(100), walk(2000):
        found = slt.free_energy(level(WALKS[0]), data, seed=1)
        assert_agrees(found, by_kalman_filter(data["y"]), mcse_below=0.05)
    assert counts[2001] < counts[101]


def test_counts_around_a_series_are_those_of_a_filter_on_a_grid():
    rng = np.random.default_rng(5)
    y = rng.poisson(np.exp(2 + np.cumsum(0.1 * rng.normal(size=120))))
    model = slt.StanModel(
        """data { array[120] int y; } parameters { vector[120] mu; real<lower=0> s; }
        model { s ~ lognormal(-2, 0.5); mu[1] ~ normal(2, 1); mu[2:] ~ normal(mu[:119], s);
        y ~ poisson_log(mu); }""",
        observed="y",
    )
    states, log_s, totals = midpoints(-2, 6, 400), midpoints(-3.6, -0.8, 28), []
    for s in np.exp(log_s):
        moves = 0.02 * stats.norm.pdf(states[:, None], states, s)
        mass, total = 0.02 * stats.norm.pdf(states, 2, 1), 0.0
        for chances in stats.poisson.pmf(y[:, None], np.exp(states)):
            total += np.log(mass @ chances)
            mass = moves @ (mass * chances) / (mass @ chances)
        totals.append(total)
    exact = -special.logsumexp(totals + stats.norm.logpdf(log_s, -2, 0.5)) - np.log(0.1)
    found = slt.free_energy(model, {"y": y}, seed=1)
    assert found.method == "effects"
    assert_agrees(found, exact, mcse_below=0.05)
