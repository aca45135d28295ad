"""What every family must satisfy, and that the contributors' example is a whole one."""

import numpy as np
import pytest
from scipy import stats

import slt_stan as slt
from slt_stan.catalogue import FAMILY_NAMES
from tests.example_family import PoissonRegression, PoissonRegressionTruth
from tests.oracles.grid import Grid, midpoints
from tests.released.calls_0_3 import FAMILIES

EXAMPLE = PoissonRegression(), PoissonRegressionTruth([0.7])


@pytest.mark.parametrize("name", [*sorted(FAMILY_NAMES), "example"])
def test_a_familys_terms_add_up_to_its_programs_log_likelihood(name):
    model, truth = EXAMPLE if name == "example" else FAMILIES[name]
    data = truth.simulate(30, seed=1).data
    fit = slt.sample(model, data, seed=1, chains=1, iter_warmup=100, iter_sampling=20)
    (terms,) = fit["log_likelihood"].data_vars.values()
    total = fit["sample_stats"]["total_log_lik"].values
    assert terms.values.sum(axis=2) == pytest.approx(total, abs=1e-5)


def test_the_example_has_the_free_energy_and_wbic_of_quadrature(interpreted):
    model, truth = EXAMPLE
    data = truth.simulate(40, seed=1).data
    slopes = midpoints(-6, 6, 4000)
    total = stats.poisson.logpmf(data["y"], np.exp(np.outer(slopes, data["x"]))).sum(axis=1)
    exact = Grid(stats.norm.logpdf(slopes), total)
    free_energy = slt.free_energy(model, data, seed=1)
    assert abs(free_energy.value - exact.free_energy()) < 4 * free_energy.mcse
    wbic = slt.wbic(slt.sample(model, data, inv_temp="wbic", seed=1))
    assert abs(wbic.value - exact.wbic(40)) < 4 * wbic.mcse
