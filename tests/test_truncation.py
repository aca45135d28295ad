"""Every form of `T[,]` gives the free energy and the terms that SciPy gives."""

import numpy as np
import pytest
from scipy import special, stats

import slt_stan as slt
from tests.generated import truncations
from tests.helpers import assert_agrees
from tests.oracles.grid import Grid

pytestmark = pytest.mark.usefixtures("interpreted")


def test_a_zero_truncated_count_in_a_loop():
    model = slt.StanModel(
        """data { int N; array[N] int y; } parameters { real<lower=0> r; }
        model { r ~ gamma(2, 1); for (i in 1:N) y[i] ~ poisson(r) T[1, ]; }""",
        observed="y",
    )
    y, rates = np.array([1, 2, 1, 3, 1]), np.arange(0.0005, 20, 0.001)[:, None]
    terms = stats.poisson.logpmf(y, rates) - stats.poisson.logsf(0, rates)
    exact = -special.logsumexp(terms.sum(axis=1), b=0.001 * stats.gamma.pdf(rates[:, 0], 2))
    found = slt.free_energy(model, {"N": 5, "y": y}, seed=1)
    assert_agrees(found, exact, mcse_below=0.02)
    assert found.warnings == ()
    fit = slt.sample(model, {"N": 5, "y": y}, inv_temp="wbic", seed=1, iter_sampling=1000)
    grid = Grid(stats.gamma.logpdf(rates, 2), terms.sum(axis=1))
    assert_agrees(slt.wbic(fit), grid.wbic(5), mcse_below=0.05)


@pytest.mark.parametrize(
    "seed", [*range(7), *(pytest.param(k, marks=pytest.mark.full) for k in range(7, 28))]
)
def test_generated_truncations(seed):
    case = truncations.case(seed, truncations.WAYS[seed % len(truncations.WAYS)])
    found = slt.free_energy(slt.StanModel(case.text, observed="y"), case.data, seed=seed)
    assert_agrees(found, case.free_energy(), 0.0005, mcse_below=0.03)
    fit = found.fit.isel(chain=0)
    terms = case.terms(fit["posterior"]["r"].values)
    np.testing.assert_allclose(fit["log_likelihood"]["y"], terms, atol=1e-6)
