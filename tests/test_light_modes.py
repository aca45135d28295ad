"""Modes with little mass and a far lower log likelihood, which move WBIC by many MCSE."""

import numpy as np
import pytest
from scipy import special, stats

import slt_stan as slt
from tests.generated import judging, spellings
from tests.helpers import assert_agrees


def wbic_on_a_grid(total, log_prior, n):
    return -(special.softmax(log_prior + total / np.log(n)) * total).sum()


def test_a_wide_scale_that_explains_the_data_counts(tmp_path):
    """It has 0.3% of the mass, and a log likelihood that is 90 nats lower."""
    case = spellings.case(1097)
    fit = slt.sample(judging.opened(case, tmp_path), case.data, inv_temp="wbic", seed=1)
    assert_agrees(slt.wbic(fit), case.model.wbic(), mcse_below=0.1)
    assert (fit["posterior"]["sigma"] > 15).mean() == pytest.approx(0.003, rel=0.3)


@pytest.mark.full
def test_a_mode_behind_a_shallow_valley_counts(tmp_path):
    """The chains stray into it, and a chain that is sent there soon leaves."""
    case = spellings.case(1438)
    model = judging.opened(case, tmp_path)
    fit = slt.sample(model, case.data, inv_temp="wbic", seed=1438, iter_sampling=10_000)
    assert_agrees(slt.wbic(fit), case.model.wbic(), mcse_below=0.3)


@pytest.mark.full
def test_a_mode_that_is_found_in_two_ways_counts_once():
    y, log_rate = np.tile([3, 4, 4, 5, 6], 8), np.linspace(0, 2.5, 5001)
    model = slt.StanModel(
        """data { array[40] int y; } parameters { real r; }
        model {
          target += log_mix(0.996, normal_lpdf(r | 0.7, 0.05), normal_lpdf(r | 1.6, 0.05));
          y ~ poisson_log(r);
        }""",
        observed="y",
    )
    log_prior = np.log(stats.norm.pdf(log_rate[:, None], [0.7, 1.6], 0.05) @ [0.996, 0.004])
    total = stats.poisson.logpmf(y[:, None], np.exp(log_rate)).sum(axis=0)
    share = special.softmax(log_prior + total / np.log(40))[log_rate < 1.15].sum()
    fit = slt.sample(model, {"y": y}, inv_temp="wbic", seed=1)
    assert (fit["posterior"]["r"] < 1.15).mean() == pytest.approx(share, rel=0.2)
    assert_agrees(slt.wbic(fit), wbic_on_a_grid(total, log_prior, 40), mcse_below=0.1)
