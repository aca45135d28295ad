"""Each term belongs to the row that moves it, and n counts the rows that are used."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import slt_stan as slt
from slt_stan.dataset import Dataset

pytestmark = pytest.mark.usefixtures("interpreted")

SORTED = "array[N] int o = sort_indices_asc(condition);"


def source(model, derived="", functions="", generated=""):
    return f"""functions {{ {functions} }}
    data {{ int N; vector[N] y; array[N] int k; array[N] int condition; array[N] int gone; }}
    transformed data {{ {derived} }} parameters {{ real m; }}
    model {{ m ~ normal(0, 1); {model} }} generated quantities {{ {generated} }}"""


def data_of(n):
    rng = np.random.default_rng(n)
    gone = rng.permutation(np.arange(n) < 0.4 * n)
    rows = {"y": rng.normal(size=n), "k": rng.integers(2, size=n), "gone": gone}
    return {"N": n, "condition": rng.integers(4, size=n), **rows}


def terms_at(model, data, m=0.3):
    posterior = model.bind(Dataset(data))
    return np.hstack(list(posterior.compute_terms({"m": np.array([m, m + 0.1])}, 0, None)))[0]


def standardised(d):
    return stats.norm.logpdf((d["y"] - d["y"].mean()) / d["y"].std(ddof=1), 0.3)


def lagged(d):
    order = np.argsort(d["condition"] + np.arange(d["N"]) / d["N"])
    z, terms = d["y"][order], np.empty(d["N"])
    terms[order] = stats.norm.logpdf(z, 0.3 * np.append(0, z[:-1]))
    return np.delete(terms, order[0])


def plain(d):
    return stats.norm.logpdf(d["y"], 0.3)


@pytest.mark.parametrize("n", [20, 700])
@pytest.mark.parametrize(
    ("model", "derived", "expected"),
    [
        ("z ~ normal(m, 1);", SORTED + "vector[N] z = y[o];", plain),
        ("z ~ normal(m, 1);", "vector[N] z = sort_desc(y);", plain),
        ("reverse(y) ~ normal(m, 1);", "", None),
        ("vector[N] e = reverse(y) - m; e ~ normal(0, 1);", "", plain),
        ("z ~ normal(m, 1);", SORTED + "vector[N] z = (y[o] - mean(y)) / sd(y);", standardised),
        (
            "z ~ bernoulli_logit(m);",
            SORTED + "array[N] int z = k[o];",
            lambda d: stats.bernoulli.logpmf(d["k"], 1 / (1 + np.exp(-0.3))),
        ),
        (
            "for (t in 2:N) z[t] ~ normal(m * z[t - 1], 1);",
            "vector[N] z = y[sort_indices_asc(to_vector(condition) "
            "+ linspaced_vector(N, 0, 0.9))];",
            lagged,
        ),
        (
            "vector[N] e = y - 9 * m * append_row(0, y[1:(N - 1)]); e ~ normal(0, 1);",
            "",
            lambda d: stats.norm.logpdf(d["y"], 2.7 * np.append(0, d["y"][:-1])),
        ),
    ],
)
def test_terms_come_in_the_order_of_the_rows(program, model, derived, expected, n):
    found, data = program(source(model, derived), "k" if "k[o]" in derived else "y"), data_of(n)
    if expected is None:
        assert found.bind(Dataset(data)).why_no_terms
    else:
        np.testing.assert_allclose(terms_at(found, data), expected(data))


def test_an_own_log_lik_is_put_in_order_too(program):
    own = "vector[N] ll; for (i in 1:N) ll[i] = normal_lpdf(z[i] | m, 1);"
    text = source("z ~ normal(m, 1);", SORTED + "vector[N] z = y[o];", generated=own)
    np.testing.assert_allclose(
        terms_at(program(text, log_lik="ll"), data_of(20)), plain(data_of(20))
    )


def test_a_sorted_model_is_its_unsorted_self(program):
    data, options = data_of(40), {"seed": 1, "iter_sampling": 1000}
    fits = {
        "sorted": slt.sample(
            program(source("z ~ normal(m, 1);", SORTED + "vector[N] z = y[o];")), data, **options
        ),
        "plain": slt.sample(program(source("y ~ normal(m, 1);")), data, **options),
    }
    assert slt.compare(fits, criterion="waic")["delta_se"].max() < 0.1
    groups = np.arange(40) // 5
    rows = stats.norm.logpdf(data["y"], fits["sorted"]["posterior"]["m"].values[..., None])
    by_hand = slt.loo(slt.from_log_lik(rows, inv_temp=1), groups=groups)
    assert slt.loo(fits["sorted"], groups=groups).value == pytest.approx(by_hand.value)


KEPT = "real lp = 0; for (i in 1:size(v)) if (!gone[i]) lp += normal_lpdf(v[i] | m, 1);"


@pytest.mark.parametrize(
    ("model", "functions", "has_terms"),
    [
        (KEPT.replace("v", "y") + "target += lp;", "", True),
        (
            "target += f(y, gone, m);",
            f"real f(vector v, array[] int gone, real m) {{ {KEPT} return lp; }}",
            True,
        ),
        ("for (i in 1:N) target += gone[i] ? 0 : normal_lpdf(y[i] | m, 1);", "", True),
        (
            "for (i in 1:N) target += f(y[i], gone[i], m);",
            "real f(real v, int gone, real m) "
            "{ if (gone) return 0; return normal_lpdf(v | m, 1); }",
            True,
        ),
        (
            "target += f(y, gone, m);",
            f"real f(vector v, array[] int gone, real m) "
            f"{{ if (m > 99) return -9; {KEPT} return lp; }}",
            False,
        ),
    ],
)
def test_rows_that_are_gone_are_no_observations(program, model, functions, has_terms):
    found, data = program(source(model, functions=functions)), data_of(20)
    assert "n = 12:" in found.explain(data)
    if has_terms:
        np.testing.assert_allclose(terms_at(found, data), plain(data)[~data["gone"]])


@pytest.mark.parametrize("n", [20, 90])
@pytest.mark.parametrize("size", ["N", "M"])
def test_a_code_for_gaps_is_left_alone_while_rows_are_measured(program, size, n):
    derived = f"""int M = 0; for (i in 1:N) M += y[i] != -999; vector[{size}] z; int at = 0;
        for (i in 1:N) if (y[N + 1 - i] != -999) {{ at += 1; z[at] = y[N + 1 - i]; }}"""
    data = data_of(n)
    coded = data | {"y": np.where(data["gone"], -999, data["y"])}
    found = terms_at(program(source("z[1:M] ~ normal(m, 1);", derived)), coded)
    np.testing.assert_allclose(found, plain(data)[~data["gone"]])


def test_groups_may_label_the_rows_that_are_gone_too(program):
    data = data_of(20)
    model = program(source(KEPT.replace("v", "y") + "target += lp;"))
    fit = slt.sample(model, data, seed=1, iter_sampling=200)
    by_hand = slt.waic(fit, groups=data["condition"][~data["gone"]])
    assert slt.waic(fit, groups="condition").value == pytest.approx(by_hand.value)


@pytest.mark.parametrize("skips", [False, True])
def test_the_terms_keep_their_rows_labels(program, skips):
    data, scored = data_of(20), f"if (!({skips:d} * gone[o[i]])) z[i] ~ normal(m, 1);"
    y = pd.Series(data["y"], [f"person {k}" for k in range(20)])
    model = program(source(f"for (i in 1:N) {scored}", SORTED + "vector[N] z = y[o];"))
    fit = slt.sample(model, data | {"y": y}, seed=1, iter_sampling=10)
    terms, kept = fit["log_likelihood"]["y"][0, 0].to_pandas(), y[~(data["gone"] & skips)]
    assert terms.index.tolist() == kept.index.tolist()
    np.testing.assert_allclose(terms, stats.norm.logpdf(kept, fit["posterior"]["m"].values[0, 0]))


def test_a_tail_that_rounds_to_one_is_still_an_observation(program):
    model = (
        "for (i in 1:N) target += gone[i] ? normal_lcdf(y[i] | m, 1) : normal_lpdf(y[i] | m, 1);"
    )
    data = data_of(20)
    assert "n = 20:" in program(source(model)).explain(data | {"y": data["y"] + 60})


def test_means_of_rows_are_not_taken_for_observations(program):
    derived = "vector[N %/% 2] z; for (i in 1:(N %/% 2)) z[i] = (y[2 * i - 1] + y[2 * i]) / 2;"
    said = program(source("z ~ normal(m, 1);", derived)).explain(data_of(20))
    assert "n cannot be inferred" in said
    assert "no WAIC" in said


MATRIX = """data { int N; int K; array[N, K] int y; } parameters { vector[N] ability; }
    model { ability ~ normal(0, 1); for (i in 1:N) y[i] ~ bernoulli_logit(ability[i]); }"""


@pytest.mark.parametrize(("items", "warns"), [(100, False), (2, True)])
def test_a_latent_parameter_is_a_concern_only_with_few_observations_each(program, items, warns):
    y = np.random.default_rng(0).integers(2, size=(20, items))
    assert ("latent" in program(MATRIX).explain({"N": 20, "K": items, "y": y})) == warns


@pytest.mark.parametrize(
    ("model", "warns"),
    [
        ("y ~ normal(top > 0 ? m : -m, 1);", False),
        ("real s = 1; if (top > 9) s = 2; y ~ normal(m, s);", False),
        ("for (t in 3:N) y[t] ~ normal(m * mean(y[(t - 2):(t - 1)]), 1);", False),
        ("for (t in 1:N) y[t] ~ normal(m * mean(y[1:N]), 1);", True),
        ("y ~ normal(m, top);", True),
    ],
)
def test_a_summary_that_only_picks_a_branch_is_no_concern(program, model, warns):
    assert ("summary" in program(source(model, "real top = max(y);")).explain()) == warns
