"""A fit that fails its checks is mended, with no option set."""

import numpy as np
import pytest
from scipy import special, stats

import slt_stan as slt
from tests.generated import spellings
from tests.helpers import assert_agrees
from tests.oracles import exp_network
from tests.oracles.grid import midpoints

pytestmark = pytest.mark.usefixtures("interpreted")

LEVEL = """data { int N; vector[N] y; } parameters { real m; real<lower=0> s; }
model { m ~ normal(0, 10); s ~ lognormal(0, 1); y ~ normal(m, s); }"""
FUNNEL = """data { int J; vector[J] y; vector[J] se; }
parameters { real<lower=0> tau; vector[J] u; }
model { tau ~ normal(0, 5); u ~ normal(0, tau); y ~ normal(u, se); }"""
CLASSIC = """data { int N; vector[N] x, y; } parameters { ordered[2] a, b; }
model { a ~ uniform(-10, 10); b ~ uniform(-10, 10);
y ~ normal(a[1] * expm1(b[1] * x) + a[2] * expm1(b[2] * x), 1); }"""


def level_by_quadrature(y, inv_temp):
    """The log constant and the expected loss, with m in closed form."""
    s, n = np.exp(midpoints(-4, 8, 2400)), len(y)
    precision = inv_temp * n / s**2
    squares = n * y.var()
    log_z = (
        stats.norm.logpdf(np.log(s))
        - inv_temp * (n / 2 * np.log(2 * np.pi * s**2) + squares / (2 * s**2))
        + np.log(2 * np.pi / precision) / 2
        + stats.norm.logpdf(y.mean(), 0, np.sqrt(100 + 1 / precision))
    )
    variance = 1 / (precision + 0.01)
    miss = variance * 0.01 * y.mean()
    loss = n / 2 * np.log(2 * np.pi * s**2) + (squares + n * (miss**2 + variance)) / (2 * s**2)
    return special.logsumexp(log_z), special.softmax(log_z) @ loss


@pytest.mark.parametrize("level", [150, 171])
def test_the_mode_that_holds_the_mass_is_sampled(level):
    y = level + np.linspace(-1.7, 1.7, 30)
    fit = slt.sample(slt.StanModel(LEVEL, observed="y"), {"N": 30, "y": y}, seed=1)
    whole = level_by_quadrature(y, 1)[0]
    exact = sum(level_by_quadrature(np.delete(y, i), 1)[0] - whole for i in range(30))
    left_out = slt.loo(fit)
    assert_agrees(left_out, exact, mcse_below=0.5)
    assert left_out.warnings == ()
    assert left_out.notes[0].startswith("A first run")


def test_one_run_of_nuts_is_left_as_it_is():
    data = {"N": 30, "y": 150 + np.linspace(-1.7, 1.7, 30)}
    fit = slt.sample(slt.StanModel(LEVEL, observed="y"), data, seed=1, sampler="nuts")
    assert slt.waic(fit).notes == ()
    assert any("mode" in text or "disagree" in text for text in slt.waic(fit).warnings)


def test_a_funnel_is_entered():
    y, se = np.array([3.0, -1, 0.5, 2, -2, 1, 0, -0.5]), np.full(8, 4.0)
    fit = slt.sample(slt.StanModel(FUNNEL, observed="y"), {"J": 8, "y": y, "se": se}, seed=1)
    tau = midpoints(0, 30, 6000)
    evidence = stats.norm.logpdf(y, 0, np.hypot(tau[:, None], se)).sum(axis=1)
    shares = special.softmax(evidence + stats.norm.logpdf(tau, 0, 5))
    in_neck = (fit["posterior"]["tau"].values < 0.2).mean()
    assert in_neck == pytest.approx(shares[tau < 0.2].sum(), abs=0.025)  # 4 MCSE at 2,000 draws
    assert slt.loo(fit).warnings == ()


@pytest.mark.full
def test_the_classic_network_runs_as_it_was_published():
    data, true_log_lik = slt.truths.ExpNetworkTruth().simulate(100, seed=100)
    exact, error = exp_network.with_error(data["x"], data["y"], true_log_lik)
    fit = slt.sample(slt.StanModel(CLASSIC, observed="y"), {"N": 100, **data}, seed=1)
    errors = slt.training_errors(fit, true_log_lik)
    assert_agrees(errors.bayes, exact.bayes, error.bayes, mcse_below=0.003)
    assert_agrees(errors.gibbs, exact.gibbs, error.gibbs, mcse_below=0.003)
    assert errors.warnings == ()


def test_wbic_integrates_out_latent_parameters():
    rng = np.random.default_rng(3)
    pairs, tau = rng.normal(size=(15, 1)) + rng.normal(size=(15, 2)), midpoints(0, 12, 1200)
    head = "data { int J; array[J] vector[2] y; } parameters { real<lower=0> tau; "
    model = slt.StanModel(
        head + "vector[J] z; } model { tau ~ normal(0, 2); z ~ std_normal(); "
        "for (j in 1:J) y[j] ~ normal(tau * z[j], 1); }",
        observed="y",
    )
    data = {"J": 15, "y": pairs}
    total = np.array(
        [stats.multivariate_normal.logpdf(pairs, cov=np.eye(2) + t**2).sum() for t in tau]
    )
    exact = -special.softmax(total / np.log(15) + stats.norm.logpdf(tau, 0, 2)) @ total
    fit = slt.sample(model, data, inv_temp="wbic", seed=1, iter_sampling=1000)
    found = slt.wbic(fit)
    assert_agrees(found, exact, mcse_below=0.06)
    assert found.warnings == () and "the 15 groups" in found.notes[0]
    plain = slt.StanModel(
        head + "} model { tau ~ normal(0, 2); for (j in 1:J) y[j] ~ normal(0, tau); }", observed="y"
    )
    other = slt.sample(plain, data, inv_temp="wbic", seed=1, iter_sampling=1000)
    assert slt.compare({"effects": fit, "plain": other}).loc["effects", "wbic"] == found.value


def test_chains_start_from_the_prior_where_random_starts_underflow():
    model = slt.StanModel(
        """data { array[8] real y; } parameters { real m; }
        model { m ~ normal(250, 20); for (v in y) v ~ normal(m, 2) T[244, 258]; }""",
        observed="y",
    )
    y, m = np.linspace(249, 254, 8), midpoints(235, 270, 3500)
    total = stats.truncnorm.logpdf(y[:, None], (244 - m) / 2, (258 - m) / 2, m, 2).sum(axis=0)
    exact = -special.softmax(total / np.log(8) + stats.norm.logpdf(m, 250, 20)) @ total
    fit = slt.sample(model, {"y": y}, inv_temp="wbic", seed=1)
    assert_agrees(slt.wbic(fit), exact, mcse_below=0.05)


@pytest.mark.full
def test_the_ladder_takes_over_from_a_proposal_that_overlaps_poorly():
    model = slt.StanModel(
        """data { int N; vector[N] y; } parameters { vector[N] a, b; }
        model { a ~ std_normal(); b ~ std_normal(); y ~ normal(a + 2 * square(b), 0.6); }""",
        observed="y",
    )
    y, b = np.linspace(-0.5, 1.2, 50), midpoints(-8, 8, 4000)
    each = stats.norm.pdf(y[:, None], 2 * b**2, np.hypot(1, 0.6)) @ stats.norm.pdf(b) * 0.004
    found = slt.free_energy(model, {"N": 50, "y": y}, seed=1)
    assert_agrees(found, -np.log(each).sum(), mcse_below=0.06)
    assert found.method == "ladder" and found.warnings == ()


@pytest.mark.full
def test_rare_divergences_do_not_cut_off_a_tail():
    case = spellings.case(1000)  # four groups, under a flat prior on their spread
    fit = slt.sample(slt.StanModel(case.text, observed="y"), case.data, inv_temp="wbic", seed=1000)
    assert_agrees(slt.wbic(fit), case.model.wbic(), mcse_below=0.15)
    assert slt.wbic(fit).warnings == ()


@pytest.mark.full
def test_a_chain_that_diverges_only_after_changing_its_mode_raises_no_warning():
    """Its step was tuned where the noise is 660, and is far too long where that is 15."""
    y, beta = 1335 + 20 * np.linspace(-1.2, 1.2, 30), 1 / np.log(30)
    model = slt.StanModel(
        """data { vector[30] y; } parameters { real m; real<lower=0> s; }
        model { m ~ normal(500, 100); s ~ cauchy(0, 50); y ~ normal(m, s); }""",
        observed="y",
    )
    m, s = midpoints(0, 1500, 3000)[:, None], np.exp(midpoints(1, 9, 800))
    loss = 15 * np.log(2 * np.pi * s**2) + 15 * (y.var() + (y.mean() - m) ** 2) / s**2
    prior = stats.norm.logpdf(m, 500, 100) + stats.cauchy.logpdf(s, 0, 50) + np.log(s)
    exact = np.sum(special.softmax(prior - beta * loss) * loss)
    for seed in range(1, 4):
        found = slt.wbic(slt.sample(model, {"y": y}, inv_temp="wbic", seed=seed))
        assert_agrees(found, exact, mcse_below=2)
        assert found.warnings == ()
