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


@pytest.fixture(scope="module")
def crowded():
    """A regression with almost as many slopes as rows, with its exact LOO."""
    rng = np.random.default_rng(1)
    x, y = rng.normal(size=(45, 30)), rng.normal(0, 2, 45)
    precision = np.linalg.inv(np.eye(45) + x @ x.T)
    own = precision.diagonal()
    model = slt.StanModel(
        """data { matrix[45, 30] x; vector[45] y; } parameters { vector[30] b; }
        model { b ~ std_normal(); y ~ normal(x * b, 1); }""",
        observed="y",
    )
    exact = -stats.norm.logpdf(precision @ y / own, 0, own**-0.5)
    return slt.sample(model, {"x": x, "y": y}, seed=1), exact


def test_weights_that_pass_their_check_leave_no_sum_of_small_shortfalls(crowded):
    fit, exact = crowded
    found = slt.loo(fit)
    assert_agrees(found, exact.sum(), mcse_below=0.1)
    assert found.warnings == ()
    assert found.refitted[found.pareto_k < found.max_pareto_k].sum() > 10


def test_a_shortfall_that_cannot_be_mended_is_within_the_error(crowded):
    fit, exact = crowded
    passes = slt.loo(fit, refit=False).pareto_k < 0.7
    found = slt.loo(slt.from_log_lik(fit["log_likelihood"]["y"].values[..., passes], inv_temp=1))
    assert_agrees(found, exact[passes].sum(), mcse_below=1)


@pytest.mark.parametrize(
    ("prior", "density"),
    [
        ("student_t(3, 0, 1)", stats.t(3).pdf),
        pytest.param("uniform(-1, 4)", stats.uniform(-1, 5).pdf, marks=pytest.mark.full),
        pytest.param("cauchy(0, 1)", stats.cauchy.pdf, marks=pytest.mark.full),
    ],
)
def test_a_group_whose_effect_falls_back_on_a_prior_that_is_far_from_normal(prior, density):
    y = np.array([[0.1, -0.5], [2.5, 1.9], [-0.9, -0.6], [3.8, 3.0], [0.9, 1.2], [1.5, -0.2]])
    u, step = np.linspace(-12, 12, 24_001, retstep=True)
    each = stats.norm.pdf(y[..., None], u, [[0.3], [3]])
    both, alone = ((part * density(u)).sum(axis=-1) * step for part in (each.prod(axis=1), each))
    model = slt.StanModel(
        f"""data {{ vector[12] y; }} parameters {{ vector[6] u; }}
        model {{ u ~ {prior}; for (i in 1:12) y[i] ~ normal(u[(i + 1) %/% 2], i % 2 ? 0.3 : 3); }}
        """,
        observed="y",
    )
    found = slt.loo(slt.sample(model, {"y": y.ravel()}, seed=1))
    assert_agrees(found, np.log(alone / both[:, None]).sum(), mcse_below=0.2)


def loo_on_a_grid(terms, log_prior):
    """From (node, observation) and each node's log prior."""
    whole = special.logsumexp(log_prior + terms.sum(axis=1))
    without = (np.delete(terms, k, axis=1).sum(axis=1) for k in range(terms.shape[1]))
    return sum(special.logsumexp(log_prior + each) - whole for each in without)


@pytest.mark.parametrize(
    ("bound", "likelihood", "terms", "refits"),
    [
        ("lower=max(y)", "y ~ uniform(0, t)", lambda y, t: stats.uniform.logpdf(y, 0, t), 1),
        *(
            pytest.param(*case, marks=pytest.mark.full)
            for case in [
                (
                    "lower=max(y)",
                    "y ~ normal(t, 2)",  # half-normal errors, which only the bound shows
                    lambda y, t: np.where(t < y, -np.inf, stats.norm.logpdf(y, t, 2)),
                    1,
                ),
                ("lower=0", "y ~ uniform(0, t)", lambda y, t: stats.uniform.logpdf(y, 0, t), 1),
                (
                    "lower=0, upper=min(y)",
                    "target += exponential_lpdf(y - t | 1)",
                    stats.expon.logpdf,
                    1,
                ),
                (
                    "lower=0, upper=10 * max(y)",
                    "y ~ normal(t, 2)",
                    lambda y, t: stats.norm.logpdf(y, t, 2),
                    0,
                ),
            ]
        ),
    ],
)
def test_an_observation_that_sets_an_edge_is_refitted(bound, likelihood, terms, refits):
    y, t = np.array([0.3, 1.2, 0.8, 1.9, 3.4]), np.linspace(1e-4, 60, 300_000)
    model = slt.StanModel(
        f"""data {{ vector[5] y; }} parameters {{ real<{bound}> t; }}
        model {{ t ~ exponential(0.2); {likelihood}; }}""",
        observed="y",
    )
    fit = slt.sample(model, {"y": y}, seed=1)
    assert_agrees(slt.loo(fit), loo_on_a_grid(terms(y, t[:, None]), -0.2 * t), mcse_below=0.05)
    assert sum("rules out" in warning for warning in slt.loo(fit, refit=False).warnings) == refits


@pytest.mark.full
def test_every_observation_on_the_edge_of_a_band_is_refitted():
    """Few random starts are possible, so the remedy for the divergences starts from the draws."""
    rng = np.random.default_rng(1)
    x = rng.normal(size=15)
    y = 1 + x + rng.uniform(-1, 1, 15)
    model = slt.StanModel(
        """data { vector[15] x, y; } parameters { real a, b; }
        model { a ~ normal(1, 1); b ~ normal(1, 1); y ~ uniform(a + b * x - 1, a + b * x + 1); }""",
        observed="y",
    )
    a, b = (each.reshape(-1, 1) for each in np.meshgrid(*2 * [np.linspace(0, 2, 700)]))
    terms, log_prior = stats.uniform.logpdf(y, a + b * x - 1, 2), -((a - 1) ** 2 + (b - 1) ** 2) / 2
    found = slt.loo(slt.sample(model, {"x": x, "y": y}, seed=1))
    assert_agrees(found, loo_on_a_grid(terms, log_prior[:, 0]), mcse_below=0.05)
