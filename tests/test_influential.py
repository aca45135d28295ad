"""LOO is right for points that sway the posterior, with no option set."""

import numpy as np
import pytest
from scipy import special, stats

import slt_stan as slt
from tests.helpers import assert_agrees

pytestmark = pytest.mark.usefixtures("interpreted")

COUNTS = np.r_[np.random.default_rng(1).poisson(10, 28), 120, 200]
DATA = {"N": 30, "y": COUNTS}
POISSON = """data {{ int N; array[N] int y; }} parameters {{ real<lower=0> r; }}
model {{ r ~ gamma(1, 0.1); {} }}"""


def poisson_free_energy(y):
    shape, rate = 1 + y.sum(), 0.1 + len(y)
    return (
        special.gammaln(y + 1).sum() + shape * np.log(rate) - special.gammaln(shape) - np.log(0.1)
    )


def exact_terms(groups):
    whole = poisson_free_energy(COUNTS)
    return np.array([whole - poisson_free_energy(COUNTS[groups != k]) for k in np.unique(groups)])


@pytest.fixture(scope="module")
def fit():
    return slt.sample(slt.StanModel(POISSON.format("y ~ poisson(r);"), observed="y"), DATA, seed=1)


@pytest.mark.parametrize("size", [1, 3])
def test_failed_terms_are_mended(fit, size):
    groups = np.arange(30) // size
    exact = exact_terms(groups)
    found = slt.loo(fit, groups=groups if size > 1 else None)
    assert_agrees(found, exact.sum(), mcse_below=0.5)
    assert found.warnings == ()
    assert found.refitted[-1]
    assert found.se == pytest.approx(np.sqrt(len(exact)) * exact.std(ddof=1), rel=0.01)
    assert "p_loo" in str(found)


def test_without_refits_the_failure_is_reported(fit):
    found = slt.loo(fit, refit=False)
    assert not found.refitted.any()
    assert "sway the posterior" in found.warnings[0]
    assert found.pareto_k[-1] > 1


def test_a_count_times_one_term_is_shared_among_the_observations():
    text = POISSON.format("target += poisson_lpmf(y | r) - N * poisson_lccdf(0 | r);")
    y = np.array([1, 2, 1, 3, 1, 2, 1, 1, 4, 2])
    rates = np.linspace(0.001, 12, 12_000)[:, None]
    terms = stats.poisson.logpmf(y, rates) - np.log(-np.expm1(-rates))
    joint = terms.sum(axis=1, keepdims=True) - 0.1 * rates
    exact = (special.logsumexp(joint - terms, axis=0) - special.logsumexp(joint)).sum()
    found = slt.loo(slt.sample(slt.StanModel(text, observed="y"), {"N": 10, "y": y}, seed=1))
    assert_agrees(found, exact, mcse_below=0.05)


def test_a_family_is_refitted_too():
    fit = slt.sample(slt.PoissonMixture(1, rate_prior=(10, 1)), {"y": COUNTS}, seed=1)
    logs = np.linspace(1, 4, 6000)[:, None]
    terms = stats.poisson.logpmf(COUNTS, np.exp(logs))
    joint = terms.sum(axis=1, keepdims=True) + stats.norm.logpdf(logs, np.log(10))
    exact = (special.logsumexp(joint - terms, axis=0) - special.logsumexp(joint)).sum()
    found = slt.loo(fit)
    assert_agrees(found, exact, mcse_below=0.5)
    assert found.warnings == ()
