"""Generated programs: every spelling of a model must give its exact answers."""

import numpy as np
import pytest
from scipy import integrate, stats

import slt_stan as slt
from tests.generated import judging, models, spellings
from tests.helpers import assert_agrees

pytestmark = pytest.mark.usefixtures("interpreted")


@pytest.mark.parametrize(("seed", "way"), list(enumerate(2 * spellings.LIKELIHOODS)))
def test_every_spelling_has_the_exact_densities(seed, way, tmp_path):
    case = spellings.case(seed, 20, way)
    judging.require_exact_densities(case, judging.opened(case, tmp_path))


@pytest.mark.parametrize(
    "seed", [100, 101, *(pytest.param(k, marks=pytest.mark.full) for k in range(102, 112))]
)
def test_the_free_energy_is_exact(seed, tmp_path):
    case = spellings.case(seed, 12)
    estimate = slt.free_energy(judging.opened(case, tmp_path), case.data, seed=seed)
    assert_agrees(estimate, case.model.free_energy(), 0.001, mcse_below=0.06)


def test_the_mixed_models_answer_is_that_of_its_whole_covariance():
    model = models.mixed(np.random.default_rng(3), 6)
    (centre, width), noise, spread = (
        p.prior.frozen() if p.bounds else p.prior.args for p in model.parameters[:3]
    )
    y, same = model.data["y"], model.data["g"][:, None] == model.data["g"]
    logs = np.linspace(-11, 9, 101)

    def height(sigma, tau):
        covariance = width**2 + tau**2 * same + sigma**2 * np.eye(len(y))
        quadratic = (y - centre) @ np.linalg.solve(covariance, y - centre)
        log_lik = -(np.linalg.slogdet(2 * np.pi * covariance)[1] + quadratic) / 2
        return np.exp(log_lik) * noise.pdf(sigma) * spread.pdf(tau) * sigma * tau

    table = [[height(sigma, tau) for tau in np.exp(logs)] for sigma in np.exp(logs[35:])]
    evidence = integrate.trapezoid(integrate.trapezoid(table, logs), logs[35:])
    assert model.free_energy() == pytest.approx(-np.log(evidence), abs=0.002)


def test_the_counts_answer_is_its_integral():
    model = models.counts(np.random.default_rng(1), 2)
    (shape, rate), data = model.parameters[0].prior.args, model.data
    rates = np.geomspace(1e-12, 2000, 200_000)
    evidence = 0
    for own in (data["g"] == 1, data["g"] == 2):
        terms = stats.poisson.logpmf(data["y"][own], rates[:, None] * data["e"][own])
        heights = np.exp(terms.sum(axis=1)) * stats.gamma.pdf(rates, shape, scale=1 / rate)
        evidence += np.log(integrate.trapezoid(heights, rates))
    assert model.free_energy() == pytest.approx(-evidence, abs=1e-4)


@pytest.mark.full
def test_a_heavier_mode_that_fits_as_well_is_no_copy(tmp_path):
    """The intercept's prior is far from the data, so the effects make up for it."""
    case = spellings.case(1279)
    fit = slt.sample(judging.opened(case, tmp_path), case.data, seed=1279, iter_sampling=300)
    assert fit["posterior"]["tau"].median() > case.model.data["y"].mean() / 2


def test_a_mode_at_a_far_larger_scale_is_integrated_too(tmp_path):
    case = spellings.case(2059)
    found = slt.free_energy(judging.opened(case, tmp_path), case.data, seed=2059)
    assert_agrees(found, case.model.free_energy(), mcse_below=0.05)


@pytest.mark.full
def test_effects_with_few_rows_are_not_taken_for_scales_by_the_search(tmp_path):
    case = spellings.case(2059)
    fit = slt.sample(judging.opened(case, tmp_path), case.data, seed=1, iter_sampling=300)
    assert fit["posterior"]["tau"].median() > case.model.data["y"].mean() / 2


@pytest.mark.full
def test_a_mode_is_found_though_the_optimiser_runs_on_into_a_funnel(tmp_path):
    case = spellings.case(1304)
    fit = slt.sample(judging.opened(case, tmp_path), case.data, inv_temp="wbic", seed=1304)
    assert_agrees(slt.wbic(fit), case.model.wbic(), mcse_below=0.5)
