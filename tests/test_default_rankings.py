"""What a ranking is by when no criterion is named, and priors over its models."""

import math

import numpy as np
import pytest
from scipy import stats
from scipy.special import softmax

import slt_stan as slt
from tests.helpers import assert_agrees
from tests.oracles import class_sizes

MEANS = """
data { int N; vector[N] y; vector[N] x; }
parameters { real a; real b; }
model { a ~ normal(0, 30); b ~ normal(0, 1); y ~ normal(a + b * x, 1); }
"""
RNG = np.random.default_rng(1)
X = RNG.normal(size=40)
Y = 0.3 * X + RNG.normal(size=40)
DATA = {"N": 40, "x": X, "y": Y + 0.45 - Y.mean()}


def compute_free_energy(terms):
    covariance = np.eye(40) + 900 * ("a" in terms) + np.outer(X, X) * ("b" in terms)
    return -stats.multivariate_normal(cov=covariance).logpdf(DATA["y"])


def test_select_ranks_by_the_free_energy_and_a_prior_over_models_can_turn_it(program):
    models = {"effect": program(MEANS), "null": program(MEANS).given("a == 0")}
    table, results = slt.select(models, DATA, seed=1, return_fits=True)
    exact = compute_free_energy("ab") - compute_free_energy("b")
    assert list(table.index) == ["null", "effect"]
    assert_agrees(slt.Estimate(*table.loc["effect", ["delta", "delta_mcse"]]), exact)

    for prior in ({"null": 1, "effect": 99}, [0.99, 0.01]):
        turned = slt.compare(results, prior_probabilities=prior)
        assert list(turned.index) == ["effect", "null"]
        row = turned.loc["null"]
        assert row["log_bayes_factor"] == pytest.approx(table.loc["effect", "delta"])
        estimate = slt.Estimate(row["probability"], row["probability_mcse"])
        assert_agrees(estimate, 1 / (1 + 99 * math.exp(-exact)))
        assert not turned["too_close"].any()
    for prior, message in (
        ([1], "each of the 2 models"),
        ({"null": 1}, "none for 'effect'"),
        ({"null": 1, "effect": 1, "other": 1}, "not among"),
        ([1, 0], "positive"),
    ):
        with pytest.raises(slt.InputError, match=message):
            slt.compare(results, prior_probabilities=prior)

    fits = {name: result.fit for name, result in results.items()}
    assert slt.compare(fits).loc["null", "loo"] == slt.loo(fits["null"]).value
    with pytest.raises(slt.InputError, match="by the free energy"):
        slt.compare(fits, prior_probabilities=[1, 1])


def test_select_ranks_by_loo_only_where_there_is_no_bayes_factor_and_none_was_asked_for(program):
    flat = program(MEANS.replace("a ~ normal(0, 30);", ""))
    models = {"effect": flat, "null": flat.given("a == 0")}
    table = slt.select(models, DATA, seed=1, iter_sampling=300)
    assert table.attrs["criterion"] == "loo"
    assert "no Bayes factor" in table.loc["effect", "warnings"]
    for asked in ({"criterion": "free_energy"}, {"precision": 0.1}):
        with pytest.raises(slt.InputError, match="improper"):
            slt.select(models, DATA, **asked)
    shared = slt.select({"effect": flat, "null": flat.given("b == 0")}, DATA, seed=1)
    assert "log_bayes_factor" in shared


def test_inclusion_takes_a_prior_over_its_models_and_formats_its_terms(program):
    subsets, prior = [[], ["b"], ["a", "b"], ["a"]], np.array([0.1, 0.2, 0.3, 0.4])
    result = slt.inclusion(
        program(MEANS), DATA, ["a", "b"], models=subsets, prior_probabilities=prior, seed=1
    )
    exact = softmax(np.log(prior) - [compute_free_energy(terms) for terms in subsets])
    row, of_a = result.terms.loc["a"], exact[2:].sum()
    assert row["prior_probability"] == pytest.approx(0.7)
    estimate = slt.Estimate(row["log_bayes_factor"], row["log_bayes_factor_mcse"])
    assert_agrees(estimate, math.log(of_a / (1 - of_a) * 3 / 7))
    assert (result.draws["posterior"]["a"] != 0).mean() == pytest.approx(of_a, abs=0.03)
    assert result.models["probability"].is_monotonic_decreasing
    assert (
        r"Term & Log Bayes factor & Probability & Prior probability \\" in result.terms.to_latex()
    )

    sparse = slt.inclusion(
        program(MEANS), DATA, ["b"], prior_probabilities=lambda terms: 0.25 ** len(terms), seed=1
    )
    assert sparse.terms.loc["b", "prior_probability"] == pytest.approx(0.2)
    with pytest.raises(slt.InputError, match="order of models="):
        slt.inclusion(program(MEANS), DATA, ["b"], prior_probabilities=[1, 2])


def test_select_and_choose_size_give_the_exact_posterior_over_sizes_and_one_bic():
    y = np.array([[1, 1, 1, 0]] * 3 + [[0, 0, 0, 1]] * 3 + [[1, 0, 1, 1], [0, 1, 0, 0]])
    models = {k: slt.LatentClass(k, concentration=2, answer_concentration=0.7) for k in (1, 2, 3)}
    table = slt.select(models, {"y": y}, criterion=["free_energy", "sbic"], seed=1, precision=0.1)
    energies = [class_sizes.free_energy(y, k, 2, 0.7) + math.lgamma(k + 1) for k in table.index]
    assert energies == sorted(energies)
    miss = abs(table["probability"] - softmax(-np.array(energies)))
    assert (miss < 4 * table["probability_mcse"]).all()
    chosen = slt.choose_size(slt.LatentClass, {"y": y}, [1], seed=1).table
    exact = 32 * math.log(2) + 2 * math.log(8)
    assert [table.loc[1, "bic"], chosen.loc[1, "bic"]] == pytest.approx([exact, exact])


SLOPE = (
    "data {{ int N; int M; vector[N] y; vector[N] x; vector[N] z; }} "
    "transformed data {{ matrix[N, 1] X = to_matrix({0} - mean({0})); }} "
    "parameters {{ vector[1] b; array[M] vector[2] u; }} "
    "model {{ u[1] ~ std_normal(); {1} }}"
)
SLOPE_DATA = dict(zip("xyz", np.random.default_rng(0).normal(size=(3, 20)), strict=True), N=20, M=1)


@pytest.mark.parametrize(
    "likelihood", ["y ~ normal(X * b + u[1, 1], 1);", "y ~ normal_id_glm(X, u[1, 1], b, 1);"]
)
def test_a_flat_slope_cancels_only_if_it_is_of_the_same_predictor(likelihood):
    of_x, of_z = (slt.StanModel(SLOPE.format(k, likelihood), observed="y") for k in "xz")
    with pytest.raises(slt.InputError, match="multiplies other data"):
        slt.select({"x": of_x, "z": of_z}, SLOPE_DATA, criterion="free_energy")
    table = slt.select({"free": of_x, "held": of_x.given("u[1, 2] == 0")}, SLOPE_DATA, seed=1)
    assert table.attrs["improper"] == ["b"]  # and not u, which has no second row
    assert table["delta"].max() < 4 * table["delta_mcse"].max()  # u[1, 2] reaches no observation


@pytest.mark.parametrize(
    ("other", "is_doubted"),
    [
        ("for (i in 1:N) y[i] ~ student_t(4, x[i] * b, 1);", False),
        ("y ~ normal(b * x / 100, 1);", True),
        ("y ~ normal(b, 1);", True),
        ("for (i in 1:N) y[i] ~ normal(x[i] > 0 ? b * x[i] : b * x[i] + 1, 1);", False),
        ("for (i in 1:N) y[i] ~ normal(i > 5 ? b * x[i] : 0, 1);", True),
        (
            "for (i in 1:N) if (x[i] > 0) y[i] ~ normal(b * x[i], 1); else y[i] ~ normal(0, 1);",
            True,
        ),
    ],
)
def test_a_flat_parameter_that_is_used_in_other_terms_is_doubted(other, is_doubted):
    text = "data {{ int N; vector[N] y; vector[N] x; }} parameters {{ real b; }} model {{ {} }}"
    bodies = {"plain": "y ~ normal(b * x, 1);", "other": other}
    models = {k: slt.StanModel(text.format(body), observed="y") for k, body in bodies.items()}
    table = slt.select(models, SLOPE_DATA, seed=1)
    assert any("same meaning" in warning for warning in table.notes()) == is_doubted


def test_a_lone_parameter_under_a_very_wide_uniform_prior_needs_no_compile():
    model = slt.StanModel(
        "data { int N; vector[N] y; } parameters { real<lower=-1e6, upper=1e6> b; } "
        "model { y ~ normal(b, 1); }",
        observed="y",
    )
    y = SLOPE_DATA["y"]
    exact = np.log(2e6) + (19 * np.log(2 * np.pi) + np.log(20) + 20 * y.var()) / 2
    found = slt.free_energy(model, SLOPE_DATA, seed=1, engine="stanli")
    assert found.value == pytest.approx(exact, abs=4 * found.mcse)
