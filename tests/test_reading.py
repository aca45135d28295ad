"""Old syntax, included files, numeric literals, and the statements that an override names."""

import numpy as np
import pytest
import xarray as xr
from scipy import stats

import slt_stan as slt
from slt_stan.engines import choice
from slt_stan.language.old_syntax import update_tokens
from slt_stan.language.tokens import tokenize
from tests.helpers import ROOT, totals

pytestmark = pytest.mark.usefixtures("interpreted")

Y = np.array([0.3, -1.2, 2.1, 0.8])
K = np.array([3, 0, 2, 5])
DATA = {"N": 4, "y": Y, "k": K}
OLD_HEAD = "data { int<lower=0> N; real y[N]; int<lower=0, upper=9> k[N]; } parameters { real m; }"
NEW_HEAD = """data { int<lower=0> N; array[N] real y; array[N] int<lower=0, upper=9> k; }
    parameters { real m; }"""
PRIOR = "m ~ normal(0, 1);"


def write(head, functions, model):
    return f"functions {{ {functions} }}\n{head}\nmodel {{ {model} }}"


def short_fit(model, data=DATA):
    return slt.sample(model, data, seed=1, chains=1, iter_warmup=60, iter_sampling=20)


def draws(fit, name):
    return fit["posterior"][name].values.reshape(-1, 1)


# The old functions and model block, and the same by hand in today's syntax.
PAIRS = {
    "arrays": (
        "real f(real[] a, data int[ , ] b, vector[] c) { return a[1] + b[1, 1] + c[1][1]; }"
        "real[] g(real x) { real r[1] = {x}; return r; }",
        "vector[max(k[1:2])] v[1]; v[1] = rep_vector(m, 3); y ~ normal(f(g(m), {k}, v), 1);",
        "real f(array[] real a, data array[,] int b, array[] vector c) {"
        "return a[1] + b[1, 1] + c[1][1]; }"
        "array[] real g(real x) { array[1] real r = {x}; return r; }",
        "array[1] vector[max(k[1:2])] v; v[1] = rep_vector(m, 3); y ~ normal(f(g(m), {k}, v), 1);",
    ),
    "arrows": (
        "int f(real x) { return x<-1; }",
        "real s[2]; s[1]<-1; if (m<-1) s[2] <- m<-2; else s[2]<--1;"
        "y ~ normal(s[2], {m<-9}[1] + 1);",
        "int f(real x) { return x < -1; }",
        "array[2] real s; s[1] = 1; if (m < -1) s[2] = m < -2; else s[2] = -1;"
        "y ~ normal(s[2], {m < -9}[1] + 1);",
    ),
    "comments": (
        "",
        '# real a[2]; /* "\n print("# <- fabs(1)"); /* # */ y ~ normal(m, 1); #included\n',
        "",
        'print("# <- fabs(1)"); y ~ normal(m, 1);',
    ),
    "increments": (
        "",
        "for (i in 1:N) increment_log_prob(normal_log(y[i], m, 1)); print(get_lp());"
        "lp__ <- lp__ - normal_ccdf_log(y[1], m, 1) + normal_cdf_log(y[2], m, 1);",
        "",
        "for (i in 1:N) target += normal_lpdf(y[i] | m, 1); print(target());"
        "target += -normal_lccdf(y[1] | m, 1) + normal_lcdf(y[2] | m, 1);",
    ),
    "functions": (
        "",
        "y ~ normal(multiply_log(m, 2) + binomial_coefficient_log(4, 2) + normal_cdf(m, 0, 1),"
        "fabs(m) + if_else(m > 0, 1, m ^ 2) + cov_exp_quad(y, 1.0, 2.0)[1, 2]);",
        "",
        "y ~ normal(lmultiply(m, 2) + lchoose(4, 2) + normal_cdf(m | 0, 1),"
        "abs(m) + ((m > 0) ? 1 : m ^ 2) + gp_exp_quad_cov(y, 1.0, 2.0)[1, 2]);",
    ),
    "conditions": (
        "",
        "if (m) y ~ normal(m, 1 + !m + (m - 1 && N)); else y ~ normal(0, 1);",
        "",
        "if (m != 0) y ~ normal(m, 1 + !(m != 0) + (((m - 1) != 0) && N)); else y ~ normal(0, 1);",
    ),
    "own densities": (
        "real safe_log(real x) { return log1p(x * x); }"
        "real mine_log(real y, real m) { return normal_log(y, safe_log(m), 1); }"
        "real mine_cdf_log(real y, real m) { return normal_cdf_log(y, m, 1); }"
        "real mine_ccdf_log(real y, real m) { return normal_ccdf_log(y, m, 1); }"
        "real count_log(int[] k, real m) { return poisson_log_log(k, m); }",
        "for (i in 1:N) y[i] ~ mine(m) T[-5, 5]; increment_log_prob(count_log(k, m));",
        "real safe_log(real x) { return log1p(x * x); }"
        "real mine_lpdf(real y, real m) { return normal_lpdf(y | safe_log(m), 1); }"
        "real mine_lcdf(real y, real m) { return normal_lcdf(y | m, 1); }"
        "real mine_lccdf(real y, real m) { return normal_lccdf(y | m, 1); }"
        "real count_lpmf(array[] int k, real m) { return poisson_log_lpmf(k | m); }",
        "for (i in 1:N) y[i] ~ mine(m) T[-5, 5]; target += count_lpmf(k | m);",
    ),
    "suffixes that mean more today": (
        "real log_jacobian(real x) { return x; } int step_cdf(int a, int b) { return a > b; }",
        "y ~ normal_lpdf(log_jacobian(m), 1 + step_cdf(N, 2));",
        "real log_jacobian_(real x) { return x; } int step_cdf_(int a, int b) { return a > b; }",
        "y ~ normal(log_jacobian_(m), 1 + step_cdf_(N, 2));",
    ),
}


@pytest.mark.parametrize("case", PAIRS)
def test_an_old_program_is_the_one_written_in_todays_syntax(program, case):
    old_functions, old_model, new_functions, new_model = PAIRS[case]
    old = program(write(OLD_HEAD, old_functions, PRIOR + old_model), ["y", "k"])
    new = program(write(NEW_HEAD, new_functions, PRIOR + new_model), ["y", "k"])
    assert old.settings() == new.settings()
    assert "Note: mine.stan has syntax that Stan no longer reads" in old.explain()
    assert "Note" not in new.explain()


@pytest.mark.parametrize(
    ("functions", "model", "log_lik"),
    [
        (
            "",
            "y ~ normal(m + fabs(-3) / 2 + sum(fabs(k)) / 4, if_else(N > 1, 3, 1) / 2);",
            lambda m: stats.norm.logpdf(Y, m + 1.5 + 2.5, 1.5),
        ),
        (
            "",
            "int j = if_else(N > 1, 3, 1); y ~ normal(m, j);",
            lambda m: stats.norm.logpdf(Y, m, 3),
        ),
        (
            "real loglogistic_log(real y, real m) { return double_exponential_log(y, m, 2); }",
            "for (i in 1:N) y[i] ~ loglogistic(m);",
            lambda m: stats.laplace.logpdf(Y, m, 2),
        ),
        (
            "",
            "increment_log_prob(poisson_log(k, exp(m))); k ~ poisson_log(m);",
            lambda m: 2 * stats.poisson.logpmf(K, np.exp(m)),
        ),
        (
            "",
            "y[1 : 0_4] ~ normal(m + 1_0 / 1e0_1 + 1_2.5_0E-0_1 + .2_5 + 010 / 1.e1,1e1_0 / 1e10);",
            lambda m: stats.norm.logpdf(Y, m + 3.5, 1),
        ),
    ],
    ids=["reals of integers", "an integer choice", "a name that Stan took", "poisson", "literals"],
)
def test_the_likelihood_is_what_the_program_meant(program, functions, model, log_lik):
    fit = short_fit(program(write(OLD_HEAD, functions, PRIOR + model), ["y", "k"]))
    np.testing.assert_allclose(totals(fit).ravel(), log_lik(draws(fit, "m")).sum(axis=1), rtol=1e-6)


def test_a_call_that_looks_like_a_log_link_is_named_in_the_note(program):
    text = write(NEW_HEAD, "", PRIOR + "target += poisson_log(k, exp(m));")
    assert "poisson_log read as poisson_lpmf" in " ".join(program(text, "k").explain().split())


RESERVED = """data { int lower; vector[lower] upper; real array[lower]; real upper_; }
parameters { real<lower=-9, upper=9 + lower> offset; }
model { real jacobian = 0;
  jacobian += upper_;
  offset ~ normal(0, 1);
  for (tuple in 1:lower) upper[tuple] ~ normal(offset + array[tuple], jacobian); }"""


def test_reserved_names_are_given_as_written_and_the_fit_reopens(program, tmp_path):
    data = {"lower": 4, "upper": Y, "array": K, "upper_": 2.0}
    model = program(RESERVED, "upper", n="lower", prior="offset ~ normal")
    fit = short_fit(model, data)
    expected = stats.norm.logpdf(Y, draws(fit, "offset_") + K, 2)
    np.testing.assert_allclose(totals(fit).ravel(), expected.sum(axis=1), rtol=1e-6)
    (note,) = slt.loo(fit).notes
    assert "offset named offset_" in note
    assert "line 5: offset_ ~ normal" in model.explain(data)
    assert "no longer reads" in model.given("offset > 0").explain()

    fit.to_netcdf(tmp_path / "fit.nc")
    (tmp_path / "mine.stan").unlink()
    with xr.open_datatree(tmp_path / "fit.nc") as reopened:
        assert slt.waic(reopened).value == pytest.approx(slt.waic(fit).value)
        assert slt.loo(reopened).notes == (note,)


@pytest.mark.parametrize(
    ("functions", "model", "cause"),
    [
        ("", "\nlp__ <- 2 * lp__;", r"line 4: .* read or set lp__"),
        ("", "\nincrement_log_prob(get_lp());", r"line 4: .*\n.*running sum"),
        ("real f_lp() { return 1; }", "\nprint(if_else(N, f_lp(), 0));", "line 4: .*both of its"),
        ("", "real a[2, 2];\na[1:2][1] <- y;", r"line 4:\n.*nested multi-indexing"),
        ("", "\ny ~ normal(fabs(typo), 1);", r"'mine.stan', line 4:\n.*typo"),
        ("", "\ny ~ normal(m, 1)\n\n @", r"Syntax error in 'mine.stan', line [46]:"),
        ("", "\ntarget = 1;", r"Syntax error in 'mine.stan', line 4:"),
        ("", "y ~ gamma_log(m, 1);", "gamma_log"),
        ("", "target += poisson_log(k | m);", "line 3"),
    ],
)
def test_what_has_no_form_today_is_refused_with_the_cause(program, functions, model, cause):
    with pytest.raises(slt.InputError, match=cause):
        program(write(OLD_HEAD, functions, PRIOR + model))


@pytest.mark.parametrize(
    "model", ["target += normal_lpdf(y, m, 1);", "if (typo) m ~ normal(0, 1);", "m < - 1;", "m.2;"]
)
def test_a_slip_in_todays_syntax_is_not_called_old(program, model):
    with pytest.raises(slt.InputError, match=r"'mine\.stan', line 4, column") as refusal:
        program(write(NEW_HEAD, "", model))
    assert "old syntax" not in str(refusal.value)


def test_todays_syntax_is_left_as_it_is():
    for path in sorted(ROOT.glob("tests/programs/*.stan")):
        tokens = list(tokenize(path.read_text(), path.name))
        assert update_tokens(tokens, choice.complaint).tokens == tokens, path.name


@pytest.fixture
def parts(tmp_path):
    def add(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    return add


@pytest.mark.parametrize("head", [NEW_HEAD, OLD_HEAD], ids=["new", "old"])
@pytest.mark.parametrize(
    "spelling",
    [
        "/pre/x.stan",
        '"/pre/x.stan"',
        "<pre/x.stan>",
        "\n ./pre//x.stan // why",
        "../lib/pre/x.stan",
    ],
)
def test_an_include_is_read_from_the_include_path(program, parts, tmp_path, head, spelling):
    parts("lib/pre/x.stan", "#include /pre/head.stan\n")
    parts("lib/pre/head.stan", head)
    text = f"#include {spelling}\nmodel {{ {PRIOR} y ~ normal(m, 1); }}"
    model = program(text, include_paths=[tmp_path / "lib"])
    assert model.likelihood == ["y ~ normal(m, 1);"]
    with pytest.raises(slt.InputError, match=r"mine\.stan, line 1: cannot find .*include_paths="):
        program(text)


def test_an_included_file_keeps_its_lines_and_may_not_include_itself(program, parts):
    parts("pre/x.stan", "# why\n\nincrement_log_prob(\nnormal_log(y, m, 1));")
    text = write(OLD_HEAD, "", f"{PRIOR}\n#include /pre/x.stan\n")
    assert "pre/x.stan, line 3: target += normal_lpdf(y | m, 1);" in program(text).explain()
    assert program(text, likelihood="increment_log_prob(normal_log").prior == [PRIOR]
    parts("pre/x.stan", "#include ./pre/x.stan")
    with pytest.raises(slt.InputError, match="includes itself"):
        program(text)


def test_a_line_number_among_included_files(program, parts):
    doubtful = "m ~ normal(mean(y), 1);"
    parts("a/x.stan", f"\n\n\n\n{doubtful}")
    parts("b/x.stan", "\n\n\n\ny ~ normal(m, 1);")
    includes = "\n#include a/x.stan\n#include /b/x.stan\n"
    text = write(NEW_HEAD, "", f"\n{includes}")
    with pytest.raises(slt.InputError, match=r'pass prior=\["a/x.stan:5"\]'):
        program(text)
    assert program(text, prior=["a/x.stan:5"]).prior == [doubtful]
    assert program(text, prior=[6]).prior == [doubtful]  # the line of its #include
    with pytest.raises(slt.InputError, match="matches 2 statements"):
        program(text, prior=["x.stan:5"])
    model = program(text, prior=[5])
    assert (model.prior, model.likelihood) == ([doubtful], ["y ~ normal(m, 1);"])
    assert "prior=5 was taken to mean a/x.stan, line 5" in model.explain()

    text = write(NEW_HEAD, "", f"\nm ~ normal(max(y), 1);{includes}")
    with pytest.raises(slt.InputError, match=r"^a/x.stan, line 5"):
        program(text, prior=[5])  # the main file's line, which leaves the other in doubt
    assert len(program(text, prior=[5, "/a/x.stan:5"]).prior) == 2
