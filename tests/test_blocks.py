"""Products of normal factors in plain Stan: their structure, and the sweeps that use it."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import slt_stan as slt
from slt_stan import router
from slt_stan.dataset import Dataset
from slt_stan.inference.blocks import gaussian
from slt_stan.settings import Settings
from tests.helpers import ROOT, assert_agrees, totals
from tests.oracles import reduced_rank
from tests.oracles.grid import midpoints

pytestmark = pytest.mark.usefixtures("interpreted")

PLAIN = (ROOT / "notebooks" / "reduced_rank.stan").read_text()


def low_rank(rank, inputs=3, outputs=2, n=100):
    data, _ = slt.truths.ReducedRankTruth.random(inputs, outputs, 1, seed=1).simulate(n, 2)
    return {"n": n, "M": inputs, "N": outputs, "H": rank, "X": data["x"], "Y": data["y"]}


def structure_of(text, data):
    posterior = slt.StanModel(text, observed="Y").bind(Dataset(data))
    return router.route_fit(posterior, Settings(seed=1)).task.find_structure()


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_every_generator_and_block_of_a_product_is_found(rank):
    found = structure_of(PLAIN, low_rank(rank, inputs=4, outputs=5))
    assert len(found.symmetries.generators[0]) == rank**2
    assert [block.shape for block in found.blocks] == [(1, 4 * rank), (5, rank)]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("X * (B * A)'", "tanh(X * A') * B'"),
        ("to_vector(A) ~ normal(0, 10);", "to_vector(A) ~ cauchy(0, 10);"),
        ("to_vector(A) ~ normal(0, 10);", ""),
        ("X * (B * A)'", "X * A' + B[1, 1]"),
    ],
)
def test_other_programs_have_no_such_structure(old, new):
    assert old in PLAIN
    assert structure_of(PLAIN.replace(old, new), low_rank(2)) is None


@pytest.mark.parametrize("rank", [1, 2])
def test_wbic_and_the_coefficient_are_those_of_an_independent_sampler(rank):
    data, beta = low_rank(rank), 1 / np.log(100)
    fit = slt.sample(slt.StanModel(PLAIN, observed="Y", n=100), data, inv_temp="wbic", seed=1)
    reference = reduced_rank.gibbs_totals(
        data["X"], data["Y"], rank, beta, noise_sd=0.1, prior_sd=10
    )
    loss, coefficient = reduced_rank.loss_and_rlct(reference, beta)
    assert fit.attrs["sampler"] == "blocks" and slt.wbic(fit).warnings == ()
    assert_agrees(slt.wbic(fit), *loss, mcse_below=0.25)
    assert_agrees(slt.rlct(fit, "variance"), *coefficient, mcse_below=0.3)


def test_the_sizes_of_the_factors_follow_the_prior_along_the_ridge():
    """With three inputs and one output, moves along the symmetry change volumes."""
    data = low_rank(1, outputs=1)
    fit = slt.sample(slt.StanModel(PLAIN, observed="Y"), data, seed=1, iter_sampling=6000)
    slope = np.linalg.norm(np.linalg.lstsq(data["X"], data["Y"])[0])
    log_b = midpoints(-12, 6, 2000)
    log_density = -2 * log_b - (np.exp(2 * log_b) + slope**2 * np.exp(-2 * log_b)) / 200
    drawn = np.log(np.abs(fit["posterior"]["B"].values[..., 0, 0]))
    found = slt.Estimate(drawn.mean(), slt.core.mcse.standard_error(drawn))
    assert_agrees(found, special.softmax(log_density) @ log_b, 0.01, mcse_below=0.06)


def test_an_unknown_noise_level_is_sampled_between_the_blocks():
    text = PLAIN.replace("matrix[N, H] B;", "matrix[N, H] B; vector<lower=0>[N] v;").replace(
        "to_vector(Y) ~ normal(to_vector(X * (B * A)'), 0.1);",
        "v ~ inv_gamma(2, 0.02); for (j in 1:N) Y[:, j] ~ normal(X * (B[j] * A)', sqrt(v[j]));",
    )
    data = low_rank(2)
    fit = slt.sample(slt.StanModel(text, observed="Y"), data, seed=1)
    reference = reduced_rank.gibbs_totals(
        data["X"], data["Y"], 2, 1.0, prior_sd=10, noise_prior=(2, 0.02)
    )
    found = slt.Estimate(*slt.core.totals.expected_loss(totals(fit)))
    assert fit.attrs["sampler"] == "blocks"
    assert_agrees(found, *reduced_rank.loss_and_rlct(reference, 1.0)[0], mcse_below=0.1)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(1, 6), st.integers(1, 3), st.integers(0, 1000))
def test_a_block_is_integrated_out_exactly_from_wherever_it_stands(groups, width, seed):
    """Each y is the sum of its group's scores, plus noise whose log is the last coordinate."""
    rng = np.random.default_rng(seed)
    y, block = rng.normal(size=groups), np.arange(groups * width).reshape(groups, width)

    def density(x):
        z, log_noise = x[:, block], x[:, -1:]
        pulls = (y - z.sum(axis=2)) * np.exp(-2 * log_noise)
        squares = pulls * (y - z.sum(axis=2))
        values = -(squares / 2 + log_noise + (z**2).sum(axis=2) / 2).sum(axis=1)
        of_scores = (pulls[..., None] - z).reshape(len(x), -1)
        return values, np.column_stack([of_scores, (squares - 1).sum(axis=1)])

    x = np.column_stack([rng.normal(0, 100, (5, block.size)), rng.uniform(-4, 2, 5)])
    values, scores = gaussian.integrate_out(density, block)(x)
    variance = width + np.exp(2 * x[:, -1])
    exact = -(y @ y / variance + groups * np.log(variance)) / 2
    assert np.ptp(values - exact) < 1e-6
    slope = (y @ y / variance - groups) * (1 - width / variance)
    assert scores[:, -1] == pytest.approx(slope, abs=1e-5)


@pytest.mark.full
def test_latent_scores_that_hold_their_noise_still_are_integrated_out():
    """One column is nearly the factor itself, so its noise and the scores form a funnel."""
    rng = np.random.default_rng(5)
    y = rng.normal(rng.normal(size=(60, 1)) * [3, 1], [0.1, 0.2])
    model = slt.StanModel(
        """data { matrix[60, 2] y; } parameters { vector[60] z; vector[2] l; real<lower=0> s; }
        model { z ~ std_normal(); l ~ normal(0, 3); s ~ lognormal(-2, 1.5);
        y[:, 1] ~ normal(z * l[1], s); y[:, 2] ~ normal(z * l[2], 0.2); }""",
        observed="y",
    )
    first, ratio = midpoints(1.5, 5.5, 80)[:, None, None], midpoints(0.27, 0.4, 80)[:, None]
    s = np.exp(midpoints(-10, 1, 200))
    gram, pulls = y.T @ y, (first / s**2, first * ratio / 0.2**2)
    precision = 1 + first * (pulls[0] + ratio * pulls[1])
    pulled = sum(gram[j, k] * pulls[j] * pulls[k] for j in range(2) for k in range(2))
    log_joint = (
        stats.norm.logpdf(first * np.hypot(1, ratio), 0, 3)
        + np.log(first)
        + stats.norm.logpdf(np.log(s), -2, 1.5)
        - 30 * np.log(s**2 * precision)
        - (gram[0, 0] / s**2 - pulled / precision) / 2
    )
    fit = slt.sample(model, {"y": y}, seed=1)
    drawn = np.log(fit["posterior"]["s"].values)
    found = slt.Estimate(drawn.mean(), slt.core.mcse.standard_error(drawn))
    assert fit.attrs["sampler"] == "blocks"
    assert_agrees(found, np.sum(special.softmax(log_joint) * np.log(s)), mcse_below=0.1)


def test_a_mode_that_the_sweeps_would_miss_sends_the_fit_elsewhere():
    """Noise explains the second group about as well as the product does."""
    rng = np.random.default_rng(4)
    y = np.array([[0.1], [3.8]]) + 0.02 * rng.normal(size=(2, 6))
    model = slt.StanModel(
        """data { array[2] vector[6] y; } parameters { real a; vector[2] b; vector<lower=0>[2] s; }
        model { a ~ normal(2, 0.05); b ~ normal(0, 0.25); s ~ lognormal(-1, 2);
        for (j in 1:2) y[j] ~ normal(a * b[j], s[j]); }""",
        observed="y",
    )
    a, s = midpoints(1.7, 2.4, 60)[:, None], np.exp(midpoints(-7, 5, 400))
    log_joint = (
        stats.norm.logpdf(a, 2, 0.05)
        + stats.norm.logpdf(np.log(s), -1, 2)
        - 5 * np.log(s)
        - 3 * y[1].var() / s**2
        + stats.norm.logpdf(y[1].mean(), 0, np.hypot(0.25 * a, s / 6**0.5))
        + stats.norm.logpdf(y[0].mean(), 0, 0.25 * a)
    )
    share = special.softmax(log_joint)[:, s > 0.3].sum()
    fit = slt.sample(model, {"y": y}, seed=1)
    assert 0.1 < share < 0.9
    assert (fit["posterior"]["s"].values[..., 1] > 0.3).mean() == pytest.approx(share, abs=0.06)


def test_the_free_energy_of_a_thin_ridge_is_that_of_quadrature():
    data = low_rank(1, inputs=1, outputs=1, n=400)
    found = slt.free_energy(slt.StanModel(PLAIN, observed="Y"), data, seed=1, precision=0.15)
    exact = reduced_rank.rank_one_grid(data["X"][:, 0], data["Y"][:, 0], 0.1, 10).free_energy()
    assert json.loads(found.attrs["route"])["blocks"] == "ran" and found.warnings == ()
    assert_agrees(found, exact, mcse_below=0.15)


def test_the_local_coefficient_at_a_maximum_has_its_factors_in_balance():
    model = slt.StanModel(PLAIN, observed="Y", n=100)
    found = slt.llc(model, low_rank(1), at="maximum", gamma=1, seed=1, iter_sampling=500)
    assert found.fit.attrs["sampler"] == "blocks"
    assert np.linalg.norm(found.at["A"]) == pytest.approx(np.linalg.norm(found.at["B"]), rel=0.2)
    assert_agrees(found, (3 + 2 - 1) / 2, error=0.02, mcse_below=0.06)
