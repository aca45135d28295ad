"""Every form of `T[,]` gives the free energy and the terms that SciPy gives."""

import numpy as np
import pytest
from scipy import special, stats

import slt_stan as slt
from tests.generated import truncations
from tests.helpers import NeedsCompile, assert_agrees, refusing_to_compile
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
    ("declaration", "mean", "seed"),
    [
        *(("real<lower=0> r", "r", seed) for seed in (1, 3, 4)),
        # A tuple takes CmdStan and the ladder, and its chains cannot hand on their state.
        pytest.param("tuple(real<lower=0>,) r", "r.1", 1, marks=pytest.mark.full),
    ],
)
def test_chains_are_rescued_from_the_noise_in_a_truncated_normals_tail(declaration, mean, seed):
    model = slt.StanModel(
        f"""data {{ int N; array[N] real y; }} parameters {{ {declaration}; }}
        model {{ {mean} ~ gamma(2, 1); for (v in y) v ~ normal({mean}, 1.5) T[, 4]; }}""",
        observed="y",
    )
    y, means = truncations.case(1101).data["y"], np.arange(0.0005, 20, 0.001)[:, None]
    total = (stats.norm.logpdf(y, means, 1.5) - stats.norm.logcdf(4, means, 1.5)).sum(axis=1)
    exact = -special.logsumexp(total, b=0.001 * stats.gamma.pdf(means[:, 0], 2))
    assert_agrees(slt.free_energy(model, {"N": 8, "y": y}, seed=seed), exact, mcse_below=0.02)
    fit = slt.sample(model, {"N": 8, "y": y}, inv_temp="wbic", seed=seed, iter_sampling=1000)
    assert_agrees(slt.wbic(fit), Grid(stats.gamma.logpdf(means, 2), total).wbic(8), mcse_below=0.1)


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


POSITIVE_EFFECTS = """data {{ vector[2] y; }} parameters {{ real m; vector<lower=0>[2] b; }}
    model {{ m ~ normal(0, 1); {} y ~ normal(b, 1); }}"""
VECTORISED = "b ~ normal(m, 1) T[0, ];"


@pytest.mark.parametrize(
    "prior",
    [
        "for (k in 1:2) b[k] ~ normal(m, 1) T[0, ];",
        pytest.param(VECTORISED, marks=pytest.mark.full),
    ],
)
def test_a_truncated_hierarchy(prior):
    y, m = np.array([0.3, 1.4]), np.arange(-8, 8, 0.01)[:, None]
    each = stats.norm.logpdf(y, m, np.sqrt(2)) + stats.norm.logcdf((y + m) / np.sqrt(2))
    exact = Grid(stats.norm.logpdf(m), (each - stats.norm.logcdf(m)).sum(axis=1)).free_energy()
    model = slt.StanModel(POSITIVE_EFFECTS.format(prior), observed="y")
    assert_agrees(slt.free_energy(model, {"y": y}, seed=1), exact, mcse_below=0.03)


def test_a_vectorised_truncation_that_the_interpreter_misreads_is_left_to_cmdstan():
    model = slt.StanModel(POSITIVE_EFFECTS.format(VECTORISED), observed="y")
    with refusing_to_compile(), pytest.raises(NeedsCompile):
        slt.sample(model, {"y": [0.3, 1.4]}, seed=1)


@pytest.mark.parametrize("seed", [2, pytest.param(3, marks=pytest.mark.full)])
def test_a_thin_ridge_that_smaller_steps_hide(seed):
    model = slt.StanModel(
        """data { vector[6] y; } parameters { real m; real<lower=0> b; }
        model { m ~ normal(0, 1); b ~ normal(m, 0.02) T[0, ]; y ~ normal(b, 1); }""",
        observed="y",
    )
    y, m = np.array([-1, -0.5, 0, 0.2, -0.8, -0.3]), np.arange(-8, 8, 0.002)[:, None]
    b = stats.truncnorm.ppf((np.arange(20) + 0.5) / 20, -m / 0.02, np.inf, m, 0.02)
    each = special.logsumexp(stats.norm.logpdf(y, b[..., None]).sum(axis=2), axis=1, b=1 / 20)
    exact = Grid(stats.norm.logpdf(m), each).free_energy()
    assert_agrees(slt.free_energy(model, {"y": y}, seed=seed), exact, 0.002, mcse_below=0.05)
