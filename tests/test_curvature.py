"""The short way to a free energy, from the mode and its curvature, and what must not take it."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, special, stats

import slt_stan as slt
from slt_stan.inference import curvature, outskirts
from tests.helpers import assert_agrees
from tests.oracles.grid import midpoints

pytestmark = pytest.mark.usefixtures("interpreted")

REGRESSION = """data { int N, K; matrix[N, K] X; vector[N] y; } parameters { vector[K] b; }
model { b ~ normal(0, 100); y ~ normal(X * b, 2); }"""


def by_curvature(result):
    return json.loads(result.attrs["route"])["curvature"] == "ran"


def collinear(n=200):
    """Predictors that are nearly copies of each other, in units that differ a millionfold."""
    rng = np.random.default_rng(1)
    x = (rng.normal(size=(n, 1)) + 0.01 * rng.normal(size=(n, 6))) * np.logspace(-2, 4, 6)
    return {"N": n, "K": 6, "X": x, "y": rng.normal(x[:, 2], 2)}


def log_evidence(x, y, widths, noise):
    """Of a regression with normal priors of these widths."""
    scaled = x * widths / noise
    precision = np.eye(x.shape[1]) + scaled.T @ scaled
    pull = scaled.T @ y / noise
    gain = pull @ np.linalg.solve(precision, pull) - np.linalg.slogdet(precision)[1]
    return stats.norm.logpdf(y, 0, noise).sum() + gain / 2


def test_a_collinear_regression_needs_no_warm_up_and_has_its_fit_on_demand():
    data = collinear()
    found = slt.free_energy(slt.StanModel(REGRESSION, observed="y"), data, seed=1)
    assert by_curvature(found) and found.warnings == ()
    assert_agrees(found, -log_evidence(data["X"], data["y"], 100, 2), mcse_below=0.02)
    draws = found.fit["posterior"]["b"].values
    covariance = np.linalg.inv(data["X"].T @ data["X"] / 4 + np.eye(6) / 100**2)
    assert draws.shape == (4, 1000, 6)
    assert draws.std(axis=(0, 1)) == pytest.approx(np.sqrt(np.diag(covariance)), rel=0.1)


def test_a_collinear_fit_has_short_paths_and_the_exact_wbic():
    data = collinear()
    fit = slt.sample(slt.StanModel(REGRESSION, observed="y"), data, inv_temp="wbic", seed=1)
    assert by_curvature(fit) and fit["sample_stats"]["n_steps"].mean() < 10
    x, y, beta = data["X"] / 2, data["y"] / 2, 1 / np.log(200)
    covariance = np.linalg.inv(beta * x.T @ x + np.eye(6) / 100**2)
    fitted = data["X"] @ covariance @ x.T @ y * beta
    exact = -stats.norm.logpdf(data["y"], fitted, 2).sum() + np.sum(x @ covariance * x) / 2
    assert_agrees(slt.wbic(fit), exact, mcse_below=0.2)


def test_many_slopes_with_unknown_noise_lie_far_from_their_mode_and_are_found():
    rng = np.random.default_rng(4)
    x = rng.normal(size=(200, 60)) + rng.normal(size=(200, 1))
    y = rng.normal(x @ rng.normal(size=60))
    model = slt.StanModel(
        """data { matrix[200, 60] X; vector[200] y; } parameters { vector[60] b; real<lower=0> s; }
        model { b ~ normal(0, 3); s ~ lognormal(0, 1); y ~ normal(X * b, s); }""",
        observed="y",
    )
    noises = midpoints(0.5, 2, 150)
    each = [log_evidence(x, y, 3, s) + stats.lognorm.logpdf(s, 1) for s in noises]
    found = slt.free_energy(model, {"X": x, "y": y}, seed=1)
    assert by_curvature(found)
    assert_agrees(found, -special.logsumexp(each, b=0.01), mcse_below=0.05)


def test_a_warm_up_that_was_asked_for_is_run():
    data = {**collinear(20), "X": np.random.default_rng(0).normal(size=(20, 6))}
    found = slt.free_energy(slt.StanModel(REGRESSION, observed="y"), data, seed=1, iter_warmup=200)
    assert not by_curvature(found)
    assert not by_curvature(
        slt.sample(slt.StanModel(REGRESSION, observed="y"), data, iter_warmup=200)
    )
    assert_agrees(found, -log_evidence(data["X"], data["y"], 100, 2), mcse_below=0.05)


def test_both_constants_of_a_fraction_start_from_their_modes():
    data = collinear()
    flat = slt.StanModel(REGRESSION.replace("b ~ normal(0, 100);", ""), observed="y")
    found = slt.free_energy(flat, data, fraction=0.1, seed=1)
    fitted = data["X"] @ np.linalg.lstsq(data["X"], data["y"])[0]
    exact = -0.9 * stats.norm.logpdf(data["y"], fitted, 2).sum() - 3 * np.log(0.1)
    assert by_curvature(found)
    assert_agrees(found, exact, mcse_below=0.03)


@pytest.mark.parametrize("effect", [0.0, 0.2])
def test_a_block_of_effects_under_a_spike_and_a_slab_has_both(effect):
    rng = np.random.default_rng(2)
    x = rng.normal(size=(100, 8))
    y = rng.normal(x @ np.r_[1, -2, 1, effect * np.array([1, -1, 0.5, 1, -0.7])])
    model = slt.StanModel(
        """data { matrix[100, 8] X; vector[100] y; } parameters { vector[3] b; vector[5] g; }
        model { b ~ normal(0, 2); y ~ normal(X * append_row(b, g), 1);
        target += log_mix(0.5, normal_lpdf(g | 0, 0.01), normal_lpdf(g | 0, 0.5)); }""",
        observed="y",
    )
    each = [log_evidence(x, y, np.repeat([2, width], [3, 5]), 1) for width in (0.01, 0.5)]
    found = slt.free_energy(model, {"X": x, "y": y}, seed=1)
    assert_agrees(found, -special.logsumexp(each, b=0.5), error=0.003, mcse_below=0.05)
    assert found.warnings == ()


def normal_and_slab(dimension, spread, width, share):
    """A standard normal, with so much of its mass `width` times as wide in `spread` coordinates."""
    widths = np.ones((2, dimension))
    widths[1, :spread] = width

    def density(x):
        parts = stats.norm.logpdf(x[:, None], 0, widths).sum(axis=2) + np.log([1 - share, share])
        return special.logsumexp(parts, axis=1), -x * (special.softmax(parts, axis=1) @ widths**-2)

    return density


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(1, 12), st.integers(0, 8), st.floats(1.5, 3))
def test_a_slab_under_any_of_the_coordinates_is_noticed(spread, others, log_width):
    size, rng = spread + others, np.random.default_rng(0)
    origin = np.zeros(size)
    with_slab = normal_and_slab(size, spread, 10**log_width, 0.1)
    assert outskirts.measure_share(with_slab, origin, origin, np.eye(size), rng) > 0.02
    without = normal_and_slab(size, spread, 1, 0.1)
    assert outskirts.measure_share(without, origin, origin, np.eye(size), rng) < 1e-4


def test_a_plateau_that_the_other_parameters_must_adjust_to_is_noticed():
    """The first has a Cauchy tail with 2% of the mass, and the second follows its arctangent."""

    def density(x):
        tail, gap = 1 + (x[:, 0] / 3) ** 2, x[:, 1] - 12 * np.arctan(x[:, 0] / 3)
        core, slab = np.exp(-(x[:, 0] ** 2) / 2), 0.01 / tail
        slope = -x[:, 0] * (core + 2 / 9 * slab / tail) / (core + slab) + 4 * gap / tail
        return np.log(core + slab) - gap**2 / 2, np.column_stack([slope, -gap])

    origin, root = np.zeros(2), np.array([[1.0, 0], [4, 1]])
    assert outskirts.measure_share(density, origin, origin, root, np.random.default_rng(0)) > 0.01


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(1, 20), st.integers(0, 1000))
def test_a_normal_density_is_found_in_any_units(size, seed):
    rng = np.random.default_rng(seed)
    root = 10 ** rng.uniform(-4, 4, (size, 1)) * (np.eye(size) + rng.normal(size=(size, 1)))
    centre, whitening = root @ rng.normal(0, 30, size), np.linalg.inv(root)

    def density(x):
        z = (x - centre) @ whitening.T
        return -np.vecdot(z, z) / 2, -z @ whitening

    found = curvature.approximate(density, size, rng)
    assert np.linalg.norm(whitening @ (found.proposal.mean[0] - centre)) < 0.6
    assert np.linalg.svd(whitening @ found.metric.root)[1] == pytest.approx(1, abs=0.05)


def test_an_equation_with_loose_tolerances_stays_on_the_interpreter():
    model = slt.StanModel(
        """functions { vector grow(real t, vector z, real r) { return r * z .* (1 - z); } }
        data { array[12] real at; vector[12] y; } parameters { real<lower=0> r; }
        model { r ~ lognormal(0, 0.5);
        y ~ normal(log(to_vector(ode_rk45_tol(grow, [0.001]', 0, at, 1e-3, 1e-3, 500, r)[:, 1])),
          0.3); }""",
        observed="y",
    )
    at = np.arange(1.0, 13)

    def log_path(rate):
        return special.log_expit(special.logit(0.001) + rate * at)

    y = np.random.default_rng(3).normal(log_path(0.8), 0.3)

    def joint(rate):
        return stats.lognorm.pdf(rate, 0.5) * stats.norm.pdf(y, log_path(rate), 0.3).prod()

    found = slt.free_energy(model, {"at": at, "y": y}, seed=1)
    exact = -np.log(integrate.trapezoid([joint(r) for r in midpoints(0.5, 1.1, 600)], dx=0.001))
    assert_agrees(found, exact, error=0.05, mcse_below=0.02)  # the error is the solver's own
