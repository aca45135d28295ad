"""Modes of very different widths, in the posterior and in a prior whose constant is estimated."""

import itertools

import numpy as np
import pytest
from scipy import special, stats

import slt_stan as slt
from tests.helpers import assert_agrees
from tests.oracles.grid import midpoints

pytestmark = pytest.mark.usefixtures("interpreted")


def assert_is_right(source, data, log_masses, seed=1):
    result = slt.free_energy(slt.StanModel(source, observed="y"), data, seed=seed)
    assert not result.warnings
    assert_agrees(result, -special.logsumexp(log_masses), 0.005, mcse_below=0.05)


@pytest.mark.full
def test_spikes_of_several_coefficients_combine():
    y, slab = np.array([0.45, -0.47, 1.4]), 0.05
    log_masses = [
        np.sum(
            stats.norm.logpdf(y, 0, np.hypot(sd, 0.14)) + np.log(np.where(sd > 1, slab, 1 - slab))
        )
        for sd in map(np.array, itertools.product([0.002, 2], repeat=3))
    ]
    source = """data { vector[3] y; } parameters { vector[3] b; } model { y ~ normal(b, 0.14);
        for (k in 1:3)
          target += log_mix(0.05, normal_lpdf(b[k] | 0, 2), normal_lpdf(b[k] | 0, 0.002)); }"""
    assert_is_right(source, {"y": y}, log_masses)


def test_a_mode_that_differs_in_a_location_and_a_scale_counts_in_full():
    """Along the location's axis alone, it seems to have no mass."""
    y = np.array([-3.937, -4.017, -3.977, -4.069, 5.1, 3.3, 5.6, 3.6, 4.3, 4.0, 2.9, 4.7])
    mu, log_s = midpoints(-7, 8, 3000)[:, None], midpoints(-5, 2, 140)
    log_masses = stats.norm.logpdf(mu, 0, 10) + stats.norm.logpdf(log_s, -1.5, 1.5)
    for value in y:
        own, clutter = stats.norm.logpdf(value, mu, np.exp(log_s)), stats.norm.logpdf(value, 0, 10)
        log_masses = log_masses + np.logaddexp(own, clutter) - np.log(2)
    source = """data { vector[12] y; } parameters { real mu; real<lower=0> s; }
        model { mu ~ normal(0, 10); s ~ lognormal(-1.5, 1.5); for (i in 1:12)
          target += log_mix(0.5, normal_lpdf(y[i] | mu, s), normal_lpdf(y[i] | 0, 10)); }"""
    assert_is_right(source, {"y": y}, log_masses + np.log(0.005 * 0.05))


def test_a_spike_of_the_prior_is_found_from_the_posterior():
    y = np.array([0.4, -0.3])
    log_masses = [
        np.log(0.4) + stats.norm.logpdf(y, [2.1, -1.3], np.hypot(1, 0.012)).sum(),
        np.log(0.6) + stats.norm.logpdf(y, 0, np.hypot(1, 2)).sum(),
    ]
    source = """data { vector[2] y; } parameters { vector[2] m; } model { y ~ normal(m, 1);
        target += log_mix(0.4, normal_lpdf(m | [2.1, -1.3]', 0.012), normal_lpdf(m | 0, 2)); }"""
    assert_is_right(source, {"y": y}, log_masses)


@pytest.mark.full
def test_a_hierarchy_has_both_roots_of_its_link():
    """One root is twelve times as narrow as the other, and both have a funnel."""
    y, se = np.array([1.12, 0.83, 1.05, 0.91, 1.21, 0.96]), 0.23
    x, log_t = midpoints(-16, 4, 10000)[:, None], midpoints(-10, 3, 130)
    log_masses = stats.norm.logpdf(x, 0, 5) + stats.norm.logpdf(log_t, -2, 1.5)
    for value in y:
        spread = np.hypot(se, np.exp(log_t))
        log_masses = log_masses + stats.norm.logpdf(value, 12 + x - np.exp(x), spread)
    source = """data { vector[6] y; } parameters { real x; real<lower=0> t; vector[6] b; }
        model { x ~ normal(0, 5); t ~ lognormal(-2, 1.5);
        b ~ normal(12 + x - exp(x), t); y ~ normal(b, 0.23); }"""
    assert_is_right(source, {"y": y}, log_masses + np.log(0.002 * 0.1))
