"""Programs in which a wrong number would look right, against quadrature and closed forms."""

import json

import numpy as np
import pytest
import xarray as xr
from scipy import special, stats

import slt_stan as slt
from tests.cases import COUNTS, PAIRS, X, Y
from tests.helpers import assert_agrees, totals
from tests.oracles.grid import Grid, midpoints

pytestmark = pytest.mark.usefixtures("interpreted")

DATA = {"N": 20, "x": X, "y": Y}
THETA = midpoints(-8, 8, 8000)[:, None]


def source(model, *, functions="", data="", derived="", more="", transformed="", generated=""):
    return f"""functions {{ {functions} }} data {{ int N; vector[N] x; vector[N] y; {data} }}
    transformed data {{ {derived} }} parameters {{ real theta; {more} }}
    transformed parameters {{ {transformed} }}
    model {{ theta ~ normal(0, 1);
    {model} }} generated quantities {{ {generated} }}"""


def exact(terms):
    return Grid(stats.norm.logpdf(THETA), terms.sum(axis=1))


SHIFTED = "for (i in 1:N) ll[i] = lognormal_lpdf(y[i] - theta | 0, 0.8);"
OWN = {"log_lik": "ll"}
LOG_LIK = f"vector[N] ll; {SHIFTED}"
TAIL = "y - theta ~ lognormal(0, 0.8);"


@pytest.mark.parametrize("method", ["auto", pytest.param("ladder", marks=pytest.mark.full)])
@pytest.mark.parametrize(
    ("model", "parts", "options"),
    [
        ("dt ~ lognormal(0, 0.8);", {"transformed": "vector<lower=0>[N] dt = y - theta;"}, {}),
        (TAIL, {"transformed": "real<upper=min(y)> copy = theta;"}, {}),
        (TAIL, {"transformed": 'if (theta > min(y)) reject("no");'}, {}),
        ("target += sum(ll);", {"transformed": LOG_LIK}, {}),
        (TAIL, {"generated": LOG_LIK}, OWN),
        (
            "target += heat * sum(ll);",
            {"data": "real heat;", "transformed": LOG_LIK},
            OWN | {"inv_temp": "heat"},
        ),
    ],
)
def test_what_the_data_make_fail_is_not_cut_out_of_the_prior(
    program, model, parts, options, method
):
    estimate = slt.free_energy(
        program(source(model, **parts), **options), DATA, seed=1, method=method
    )
    expected = exact(stats.lognorm.logpdf(Y - THETA, 0.8)).free_energy()
    assert stats.norm.logcdf(Y.min()) < -0.25  # the error that a cut would make
    assert_agrees(estimate, expected, mcse_below=0.05)


@pytest.mark.parametrize("method", ["auto", "ladder"])
def test_a_cut_prior_that_cannot_be_had_apart_is_refused(program, method):
    joint = "target += lognormal_lpdf(y - theta | 0, 0.8) + normal_lpdf(theta | 0, 1);"
    with pytest.raises(slt.InputError, match="separate statements"):
        slt.free_energy(
            program(source(joint, generated=LOG_LIK), **OWN), DATA, seed=1, method=method
        )


@pytest.mark.parametrize("method", ["auto", "ladder"])
def test_an_own_log_lik_overrules_the_split(program, method):
    """The split would take the second statement for a prior."""
    terms = """vector[N] ll;
        for (i in 1:N) ll[i] = normal_lpdf(y[i] | theta, 1) + normal_lpdf(theta | 3, 1) / N;"""
    model = program(source("y ~ normal(theta, 1); theta ~ normal(3, 1);", generated=terms), **OWN)
    expected = exact(stats.norm.logpdf(Y, THETA) + stats.norm.logpdf(THETA, 3) / 20)
    assert_agrees(
        slt.free_energy(model, DATA, seed=1, method=method), expected.free_energy(), mcse_below=0.05
    )


PRECISION = """data { int N; vector[N] y; real a; } parameters { real<lower=0> prec; }
    model { prec ~ gamma(a, a); y ~ normal(0, inv_sqrt(prec)); }"""


def precision_evidence(a):
    return -(
        a * np.log(a)
        - special.gammaln(a)
        + special.gammaln(a + 10)
        - (a + 10) * np.log(a + Y @ Y / 2)
        - 10 * np.log(2 * np.pi)
    )


@pytest.mark.parametrize("seed", range(3))
def test_a_prior_beyond_floating_point_is_integrated_or_named(program, seed):
    model, data = program(PRECISION), DATA | {"a": 0.001}
    assert_agrees(
        slt.free_energy(model, data, seed=seed), precision_evidence(0.001), mcse_below=0.02
    )
    with pytest.raises(slt.InputError, match=r"(?s)prec ~ gamma\(a, a\).*floating point"):
        slt.free_energy(model, data, seed=seed, method="ladder")


def test_a_vague_prior_within_floating_point(program):
    estimate = slt.free_energy(program(PRECISION), DATA | {"a": 0.02}, seed=1, precision=0.1)
    assert_agrees(estimate, precision_evidence(0.02), mcse_below=0.1)


def box_cox(y):
    return stats.norm.logpdf((y**THETA - 1) / THETA, 0.5, 0.5) + (THETA - 1) * np.log(y)


POWERED = "vector[N] z = (pow(y, theta) - 1) / theta;"
ROWS = "array[N] vector[2] ll; for (i in 1:N) ll[i] = [normal_lpdf(y[i] | theta, 1), 0]';"
SD = 0.5 + np.abs(X)
NORMAL = stats.norm.logpdf(Y, THETA)


@pytest.mark.parametrize(
    ("model", "parts", "options", "terms"),
    [
        (
            "z ~ normal(0.5, 0.5);",
            {"transformed": POWERED + "for (i in 1:N) jacobian += (theta - 1) * log(y[i]);"},
            {},
            box_cox(Y),
        ),
        (
            "z ~ normal(0.5, 0.5); target += (theta - 1) * sum(log(y));",
            {"transformed": POWERED},
            {},
            box_cox(Y),
        ),
        (
            "(y - theta) ./ w ~ std_normal(); target += -sum(log(w));",
            {"derived": "vector[N] w = 0.5 + abs(x);"},
            {},
            stats.norm.logpdf(Y, THETA, SD),
        ),
        ("target += ll;", {"transformed": ROWS}, {}, NORMAL),
        ("y ~ normal(theta, 1);", {"generated": ROWS}, OWN | {"n": 20}, NORMAL),
        pytest.param(
            "tuple(vector[N],) t = (y,); t.1 ~ normal(theta, 1);",
            {},
            {},
            NORMAL,
            marks=pytest.mark.full,
        ),
        ("y ~ normal_id_glm([1.0], 0, [theta]', 1);", {}, {}, NORMAL),
        (
            "add_lp(2 * y, N - 19, theta);",
            {
                "functions": "real f(data real a) { return a; } "
                "vector g(data vector v) { return v / 2; } "
                "void add_lp(data vector v, data real s, real m) { g(v) ~ normal(m, f(s)); }"
            },
            {},
            NORMAL,
        ),
        (
            "y ~ poisson(theta);",
            {"functions": "real poisson_lpdf(vector v, real m) { return normal_lpdf(v | m, 1); }"},
            {},
            NORMAL,
        ),
        (
            "for (t in 4:N) y[t] ~ normal(theta * y[t - 3], 1);",
            {},
            {},
            stats.norm.logpdf(Y[3:], THETA * Y[:-3]),
        ),
    ],
)
def test_the_whole_likelihood_is_tempered(program, model, parts, options, terms):
    fit = slt.sample(
        program(source(model, **parts), **options),
        DATA,
        inv_temp="wbic",
        seed=1,
        iter_sampling=1000,
    )
    assert fit.attrs["n"] == terms.shape[1]
    assert_agrees(slt.wbic(fit), exact(terms).wbic(terms.shape[1]), mcse_below=0.15)


def test_frequency_weights_give_the_numbers_of_the_expanded_rows(program, tmp_path):
    weighted = source("for (i in 1:N) target += x[i] * normal_lpdf(y[i] | theta, 1);")
    fit = slt.sample(program(weighted), DATA | {"x": COUNTS}, seed=1, pointwise=False)
    rows = stats.norm.logpdf(np.repeat(Y, COUNTS), fit["posterior"]["theta"].values[..., None])
    assert fit.attrs["n"] == COUNTS.sum()
    assert slt.waic(fit).value == pytest.approx(slt.waic(slt.from_log_lik(rows, inv_temp=1)).value)
    with pytest.raises(slt.InputError, match="no counts of repeated"):
        slt.waic(slt.sample(program(weighted), DATA | {"x": SD}, iter_sampling=10))


GAPS = np.array([2, 7, 11])


@pytest.mark.parametrize(
    ("model", "transformed"),
    [
        ("vector[N] Yl = y; Yl[J] = gap; target += normal_lpdf(Yl | theta * x, 1);", ""),
        ("for (i in 1:N) Yl[i] ~ normal(theta * x[i], 1);", "vector[N] Yl = y; Yl[J] = gap;"),
        (
            "vector[N] Yl; int k = 0; for (i in 1:N) if (is_inf(y[i])) { k += 1; Yl[i] = gap[k]; } "
            "else Yl[i] = y[i]; Yl ~ normal(theta * x, 1);",
            "",
        ),
    ],
)
def test_missing_values_merged_with_the_observed_are_prior(program, model, transformed):
    parts = {"data": "array[3] int J;", "more": "vector[3] gap;", "transformed": transformed}
    data = DATA | {"J": GAPS + 1, "y": np.where(np.isin(range(20), GAPS), np.inf, Y)}
    found = program(source(model, **parts))
    expected = exact(np.delete(stats.norm.logpdf(Y, THETA * X), GAPS, axis=1))
    fit = slt.sample(found, data, inv_temp="wbic", seed=1, iter_sampling=1000, pointwise=True)
    assert fit["untempered_log_likelihood"]["y"].shape[2] == fit.attrs["n"] == 17
    assert_agrees(slt.wbic(fit), expected.wbic(17), mcse_below=0.15)
    assert slt.wbic(fit).warnings == ()
    assert_agrees(slt.free_energy(found, data, seed=1), expected.free_energy(), mcse_below=0.05)


@pytest.mark.parametrize(
    "rest",
    [
        "model { y ~ normal(0, 1); }",
        "parameters { vector[0] b; } model { b ~ normal(0, 1); y ~ normal(sum(b), 1); }",
    ],
)
def test_a_point_null(program, rest):
    model, value = program("data { int N; vector[N] y; }" + rest), -stats.norm.logpdf(Y).sum()
    table = slt.select({"null": model}, DATA, criterion=["free_energy", "wbic", "waic"], seed=1)
    row = table.iloc[0]
    assert row[["free_energy", "wbic", "waic"]].tolist() == pytest.approx([value] * 3)
    assert (row["warnings"], row["rlct"]) == ("", pytest.approx(0, abs=1e-9))
    assert model.check(DATA)


def test_a_laplace_marginal_is_rewritten(program):
    model = program("""functions { matrix k(real a, int n) { return a * identity_matrix(n); } }
        data { int N; array[N] int y; array[N] int at; } parameters { real<lower=0> a; }
        model { a ~ exponential(1);
        y ~ laplace_marginal_poisson_log(at, rep_vector(0, N), 1, k, (a, N)); }""")
    assert "laplace_marginal_poisson_log_lpmf" in model.tempered_source


def test_the_size_of_a_matrix_is_all_its_entries(program):
    model = program("""data { matrix[20, 2] x; vector[size(x)] y; } parameters { real theta; }
        model { theta ~ std_normal(); y ~ normal(theta, 1); }""")
    assert "n = 40" in model.explain({"x": PAIRS, "y": PAIRS.ravel()})


def test_a_saved_fit_keeps_an_n_that_is_no_data_variable(program, tmp_path):
    model = program(source("y ~ normal(theta, 1);"), n="rows")
    fit = slt.sample(model, DATA | {"rows": 20}, inv_temp="wbic", seed=1, iter_sampling=50)
    fit.to_netcdf(tmp_path / "fit.nc")
    with xr.open_datatree(tmp_path / "fit.nc") as opened:
        assert slt.waic(opened).value > -totals(fit).max()


@pytest.mark.full
def test_a_saved_fit_keeps_tuple_data(program, tmp_path):
    model = program(source("y ~ normal(theta, t.2);", data="tuple(int, real) t;"))
    fit = slt.sample(model, DATA | {"t": (1, 2.0)}, seed=1, pointwise=False)
    fit.to_netcdf(tmp_path / "fit.nc")
    rows = stats.norm.logpdf(Y, fit["posterior"]["theta"].values[..., None], 2)
    with xr.open_datatree(tmp_path / "fit.nc") as opened:
        assert slt.waic(opened).value == pytest.approx(
            slt.waic(slt.from_log_lik(rows, inv_temp=1)).value
        )


def test_a_stored_fit_of_a_program_that_is_now_doubted_still_opens(program):
    text = source("target += normal_lpdf(y | theta, 1) - N * square(theta);")
    fit = slt.sample(program(text, likelihood="square", n=20), DATA, seed=1, iter_sampling=50)
    settings = json.loads(fit.attrs["model_settings"]) | {"roles": {}}
    assert "square" in slt.StanModel.from_settings(**settings).likelihood[0]
