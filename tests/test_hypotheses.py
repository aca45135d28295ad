"""Models under hypotheses, inclusion Bayes factors and shared improper priors, by closed forms."""

import itertools
import json

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import integrate, special, stats

import slt_stan as slt
from slt_stan.cli import main
from slt_stan.selection import weighing
from slt_stan.split import conditioning
from tests.helpers import assert_agrees

pytestmark = pytest.mark.usefixtures("interpreted")

RNG = np.random.default_rng(4)
X = RNG.normal(size=(40, 4)) + 0.5 * RNG.normal(size=(40, 1))
Y = X @ [1.0, 0.3, 0, 0] + RNG.normal(size=40)
DATA = {"N": 40, "K": 4, "X": X, "y": Y}
SIGMAS = np.exp(np.linspace(-2, 2, 801))
CORRELATED = 0.6 + 0.4 * np.eye(4)


def regression(prior="b ~ normal(0, 1);", noise="sigma"):
    scale = ("real<lower=0> sigma;", "sigma ~ lognormal(0, 1);") if noise == "sigma" else ("", "")
    return slt.StanModel(
        f"""data {{ int N; int K; matrix[N, K] X; vector[N] y; }}
        parameters {{ vector[K] b; {scale[0]} }}
        model {{ {prior} {scale[1]} y ~ normal(X * b, {noise}); }}""",
        observed="y",
    )


def exact(covariance, mean=np.zeros(4), sigmas=SIGMAS):  # noqa: B008
    values, vectors = np.linalg.eigh(X @ covariance @ X.T)
    heights = stats.norm.logpdf(
        vectors.T @ (Y - X @ mean), 0, np.sqrt(values.clip(0) + sigmas[:, None] ** 2)
    )
    if len(sigmas) == 1:
        return -heights.sum()
    return -special.logsumexp(heights.sum(axis=1) + stats.norm.logpdf(np.log(sigmas))) - np.log(
        0.005
    )


@pytest.mark.parametrize(
    ("prior", "text", "covariance", "mean"),
    [
        ("b ~ normal(0, 1);", "b[2] == 0", np.diag([1, 0, 1, 1]), np.zeros(4)),
        (
            "for (k in 1:K) target += normal_lpdf(b[k] | 0, 1);",
            "b[3:] == 0, b[1] = 1.5",
            np.diag([0, 1, 0, 0]),
            np.array([1.5, 0, 0, 0]),
        ),
        ("b ~ normal(0, 1);", "b == 0", np.zeros((4, 4)), np.zeros(4)),
        (
            "b ~ multi_normal(zeros_vector(K), add_diag(rep_matrix(0.6, K, K), 0.4));",
            "b[1] == 1",
            CORRELATED - np.outer(CORRELATED[0], CORRELATED[0]),
            CORRELATED[0],
        ),
    ],
)
def test_a_held_element_leaves_the_conditional_prior(prior, text, covariance, mean):
    found = slt.free_energy(regression(prior).given(text), DATA, seed=1)
    assert_agrees(found, exact(covariance, mean), mcse_below=0.05)
    assert found.warnings == ()


@pytest.mark.parametrize(
    ("text", "holds"),
    [
        ("b[4] < b[3] < b[2]", lambda b: (b[:, 3] < b[:, 2]) & (b[:, 2] < b[:, 1])),
        ("-0.1 < b[3] <= 0.1", lambda b: np.abs(b[:, 2]) < 0.1),
        (
            "0.2 > b[2] > b[3] && b[1] > 0",
            lambda b: (b[:, 1] < 0.2) & (b[:, 1] > b[:, 2]) & (b[:, 0] > 0),
        ),
        ("b > -0.1", lambda b: (b > -0.1).all(axis=1)),
    ],
)
def test_an_orders_bayes_factor_is_its_posterior_mass_over_its_prior_mass(text, holds):
    rng, spread = np.random.default_rng(0), np.linalg.inv(X.T @ X + np.eye(4))
    after = holds(rng.multivariate_normal(spread @ X.T @ Y, spread, 1_000_000)).mean()
    before = holds(rng.normal(size=(1_000_000, 4))).mean()
    found = slt.free_energy(regression(noise=1).given(text), DATA, seed=1)
    assert_agrees(
        found, exact(np.eye(4), sigmas=np.ones(1)) - np.log(after / before), 0.01, mcse_below=0.05
    )
    assert holds(np.concatenate(found.fit["posterior"]["b"].values)).all()


@pytest.mark.parametrize(
    ("declared", "statement"),
    [
        ("vector[N] u;", "u ~ normal(m, tau);"),
        ("vector<offset=m, multiplier=tau>[N] u;", "for (i in 1:N) u[i] ~ normal(m, 2 * tau);"),
    ],
)
def test_a_scale_of_zero_takes_the_spread_from_a_centred_hierarchy(declared, statement):
    model = slt.StanModel(
        f"""data {{ int N; vector[N] y; }} parameters {{ real m; real<lower=0> tau; {declared} }}
        model {{ m ~ normal(0, 1); tau ~ gamma(2, 1); {statement} y ~ normal(u, 1); }}""",
        observed="y",
    )
    found = slt.free_energy(model.given("tau == 0"), DATA, seed=1)
    assert_agrees(found, -stats.multivariate_normal.logpdf(Y, cov=1 + np.eye(40)), mcse_below=0.05)
    assert (found.fit["posterior"]["tau"] == 0).all()


MIXTURE = """data { int N; vector[N] y; } parameters { real<lower=0, upper=1> w; real b; real c; }
    model { target += log_mix(w, normal_lpdf(b | 0, 0.1), normal_lpdf(b | 0, 1));
    c ~ normal(3 * w, 0.1); y ~ normal(b + c, 9); }"""


def test_a_held_value_tells_of_the_weight_of_its_mixture():
    w = np.arange(0.005, 1, 0.01)
    heights = [
        stats.multivariate_normal.logpdf(Y, np.full(40, 3 * v), 0.01 + 81 * np.eye(40)) for v in w
    ]
    tilted = (10 * w + 1 - w) / (10 * w + 1 - w).sum()
    found = slt.free_energy(slt.StanModel(MIXTURE, observed="y").given("b == 0"), DATA, seed=1)
    assert_agrees(found, -special.logsumexp(heights, b=tilted), mcse_below=0.05)


def test_a_fault_in_imposing_a_hypothesis_is_caught(monkeypatch):
    monkeypatch.setattr(conditioning._Writer, "_is_factor", lambda *_: True)
    with pytest.raises(slt.StanError, match="fault is ours"):
        slt.StanModel(MIXTURE, observed="y").given("b == 0").explain(DATA)


def test_inclusion_down_to_a_model_with_no_parameter():
    model = slt.StanModel(
        "data { vector[40] y; } parameters { real b; } "
        "model { b ~ normal(0, 1); y ~ normal(b, 1); }",
        observed="y",
    )
    row = slt.inclusion(model, DATA, ["b"], seed=1).terms.iloc[0]
    expected = stats.multivariate_normal.logpdf(Y, cov=1 + np.eye(40)) - stats.norm.logpdf(Y).sum()
    assert_agrees(slt.Estimate(row["log_bayes_factor"], row["log_bayes_factor_mcse"]), expected)


@pytest.mark.full
def test_inclusion_of_a_scale_that_is_near_zero():
    model = slt.StanModel(
        """data { array[48] int g; vector[48] y; } parameters { real<lower=0> tau; vector[8] z; }
        model { tau ~ normal(0, 1); z ~ std_normal(); y ~ normal(tau * z[g], 1); }""",
        observed="y",
    )
    g, y = np.arange(48) % 8, np.random.default_rng(4).normal(size=48)
    taus = np.arange(0.005, 5, 0.01)
    heights = [
        stats.multivariate_normal.logpdf(y, cov=np.eye(48) + tau**2 * (g[:, None] == g))
        for tau in taus
    ]
    expected = special.logsumexp(heights, b=0.01 * stats.halfnorm.pdf(taus))
    row = slt.inclusion(model, {"g": g + 1, "y": y}, ["tau"], seed=1).terms.iloc[0]
    assert_agrees(
        slt.Estimate(row["log_bayes_factor"], row["log_bayes_factor_mcse"]),
        expected - stats.norm.logpdf(y).sum(),
        mcse_below=0.015,
    )


@pytest.mark.full
def test_flat_priors_on_some_elements_cancel_too():
    row = slt.inclusion(regression("b[2] ~ normal(0, 1);", 1), DATA, ["b[2]"], seed=1).terms.iloc[0]
    with_it, without = (exact(np.diag([1e6, k, 1e6, 1e6]), sigmas=np.ones(1)) for k in (1, 0))
    assert_agrees(
        slt.Estimate(row["log_bayes_factor"], row["log_bayes_factor_mcse"]), without - with_it
    )


def test_it_is_a_model_like_any_other(tmp_path):
    model = regression().given("b[3] == 0").given("b[1] > b[2]")
    assert "conditional on b[3] == 0 and b[1] > b[2]" in model.explain()
    fit = slt.sample(model, DATA, inv_temp="wbic", seed=1, iter_sampling=200)
    fit.to_netcdf(tmp_path / "fit.nc")
    with xr.open_datatree(tmp_path / "fit.nc") as opened:
        assert slt.waic(opened).value == pytest.approx(slt.waic(fit).value)
    assert (fit["posterior"]["b"][..., 2] == 0).all()


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("b[2] == 0; target += 1", "Cannot read"),
        ("b[2]", "Write it as"),
        ("c == 0", "no parameter. Name one .*: b, sigma"),
        ("b[0] == 0", "counting from 1"),
        ("b[1, 1] == 0", "takes 1 ind"),
        ("b[5] == 0", r"no b\[5\].*\(4,\)"),
        ("b[1] == b[2]", "only at a number"),
        ("b[1] < b[2] < b[1]", "contradict"),
        ("b == 0, b[1] > 0", "overlap"),
        ("b[1:2] < b[3]", "several elements"),
        ("sigma == -1", "cannot be -1"),
        ("sigma < -1", "No value of sigma"),
        ("sigma == 0", "scale of zero"),
    ],
)
def test_a_bad_hypothesis_is_refused(text, complaint, no_compile):
    with pytest.raises(slt.InputError, match=complaint):
        slt.free_energy(regression().given(text), DATA)


def test_inclusion_against_every_subsets_integral(monkeypatch):
    terms, lent = {"age": "b[1]", "dose": "b[2]", "site": "b[3:4]"}, []
    as_source = weighing._ActiveDensity.as_source
    monkeypatch.setattr(
        weighing._ActiveDensity, "as_source", lambda *a: lent.append(1) or as_source(*a)
    )
    found = slt.inclusion(regression(), DATA, terms, seed=1)
    subsets = np.array(list(itertools.product([0, 1], repeat=3)), bool)
    values = np.array([exact(np.diag(own[[0, 1, 2, 2]])) for own in subsets])
    for own, value in zip(subsets, values, strict=True):
        row = found.models.loc[" + ".join(np.array(list(terms))[own]) or "none"]
        assert_agrees(
            slt.Estimate(row["free_energy"], row["free_energy_mcse"]), value, 0.002, mcse_below=0.06
        )
    for term, is_in in zip(terms, subsets.T, strict=True):
        row, odds = (
            found.terms.loc[term],
            special.logsumexp(-values[is_in]) - special.logsumexp(-values[~is_in]),
        )
        assert_agrees(
            slt.Estimate(row["log_bayes_factor"], row["log_bayes_factor_mcse"]),
            odds,
            0.002,
            mcse_below=0.06,
        )
    assert len(lent) <= 2  # fits
    b = found.draws["posterior"]["b"].values
    assert (b[..., 1] != 0).mean() == pytest.approx(found.terms["probability"]["dose"], abs=0.002)
    assert set(found.draws["posterior"].data_vars) == {"b", "sigma"}
    assert [tick.get_text() for tick in slt.plots.inclusion(found).get_yticklabels()] == list(terms)


def test_a_stated_list_of_models_has_its_own_prior_odds():
    listed = [["b[2]", "b[3]"], ["b[2]"], []]
    found = slt.inclusion(regression(), DATA, ["b[2]", "b[3]"], models=listed, seed=1)
    values = -np.array([exact(np.diag(own)) for own in ([1, 1, 1, 1], [1, 1, 0, 1], [1, 0, 0, 1])])
    row = found.terms.loc["b[2]"]
    expected = np.logaddexp(*values[:2]) - values[2] - np.log(2)
    assert_agrees(
        slt.Estimate(row["log_bayes_factor"], row["log_bayes_factor_mcse"]), expected, 0.002
    )


@pytest.mark.full
def test_workers_give_the_same_numbers():
    one, two = (
        slt.inclusion(regression(), DATA, ["b[2]", "b[3]"], seed=1, workers=k) for k in (1, 2)
    )
    pd.testing.assert_frame_equal(one.terms, two.terms)


def t_test(effect, jeffreys="-log(sigma)"):
    return slt.StanModel(
        f"""data {{ int N; vector[N] y; }} parameters {{ real mu; real<lower=0> sigma; }}
        model {{ target += {jeffreys}; {effect} }}""",
        observed="y",
    )


STANDARDISED = "mu ~ cauchy(0, 0.707); y ~ normal(mu * sigma, sigma);"
SAMPLE = {"N": 12, "y": 30 * Y[:12] + 25}


def jzs(width=0.707):
    t, n = stats.ttest_1samp(SAMPLE["y"], 0).statistic, 12

    def ratio(g):
        gain = ((1 + t**2 / (n - 1) / (1 + n * g)) / (1 + t**2 / (n - 1))) ** (-n / 2)
        return gain / np.sqrt(1 + n * g) * stats.invgamma.pdf(g, 0.5, scale=width**2 / 2)

    return np.log(integrate.quad(ratio, 0, np.inf)[0])


@pytest.mark.parametrize(
    "effect", [STANDARDISED, "mu ~ cauchy(0, 0.707 * sigma); y ~ normal(mu, sigma);"]
)
def test_the_default_t_test(effect):
    models = {
        "effect": t_test(effect),
        "null": t_test(STANDARDISED, "0.5 * log(1 / square(sigma))").given("mu == 0"),
    }
    table, results = slt.select(models, SAMPLE, criterion="free_energy", seed=1, return_fits=True)
    factor = table["log_bayes_factor"]["effect"] - table["log_bayes_factor"]["null"]
    assert_agrees(
        slt.Estimate(factor, table["log_bayes_factor_mcse"].max()), jzs(), 0.003, mcse_below=0.06
    )
    assert "free_energy" not in table
    assert "free_energy" not in slt.compare(results)
    assert "no free energies" in repr(table)
    assert "no free energy" in results["null"].warnings[-1]
    slt.plots.criterion(table)
    with pytest.raises(slt.InputError, match="improper"):
        slt.free_energy(models["effect"], SAMPLE)


def test_inclusion_under_a_shared_improper_prior():
    row = slt.inclusion(t_test(STANDARDISED), SAMPLE, ["mu"], seed=1).terms.iloc[0]
    assert_agrees(slt.Estimate(row["log_bayes_factor"], row["log_bayes_factor_mcse"]), jzs(), 0.003)


def test_an_improper_prior_that_is_not_shared_is_refused(no_compile):
    flat = t_test("y ~ normal(mu, sigma);")
    with pytest.raises(slt.InputError, match="not the same one on mu"):
        slt.select({"a": flat, "b": flat.given("mu == 0")}, SAMPLE, criterion="free_energy")
    with pytest.raises(slt.InputError, match="not the same one on mu"):
        slt.inclusion(flat, SAMPLE, ["mu"])


def test_the_commands(tmp_path, capsys):
    (tmp_path / "m.stan").write_text(regression().settings()["source"])
    (tmp_path / "d.json").write_text(json.dumps(DATA, default=np.ndarray.tolist))
    words = [
        str(tmp_path / "m.stan"),
        "--data",
        str(tmp_path / "d.json"),
        "--observed",
        "y",
        "--seed",
        "1",
        "--json",
    ]
    expected = pytest.approx(exact(np.diag([1, 1, 0, 0])) - exact(np.eye(4)), abs=0.15)
    assert (
        main(["inclusion", *words, "--terms", "site=b[3]+b[4]", "--plot", str(tmp_path / "p.png")])
        == 0
    )
    (term,) = json.loads(capsys.readouterr().out)["terms"]
    assert (term["term"], term["log_bayes_factor"]) == ("site", expected)
    assert main(["compare", *words, "--given", "b[3:4] == 0"]) == 0
    best, whole = json.loads(capsys.readouterr().out)
    assert (best["model"], whole["log_bayes_factor"]) == ("b[3:4] == 0", expected)
