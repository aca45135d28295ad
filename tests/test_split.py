"""The split, n and the refusals. These need stanc but no compile."""

import numpy as np
import pandas as pd
import pytest

import slt_stan as slt

pytestmark = pytest.mark.usefixtures("no_compile")

DATA = {
    "N": 6,
    "K": 2,
    "U": 9,
    "y": np.arange(1.0, 7),
    "x": np.arange(6.0),
    "z": [0, 1, 0, 1, 1, 0],
    "Y": np.ones((6, 2)),
}
PRIORS = "mu ~ normal(0, U); sigma ~ exponential(1);"


def source(model, *, functions="", derived="", parameters="", transformed="", priors=PRIORS):
    """The model block's own statements start on line 8."""
    return f"""functions {{ {functions} }}
data {{ int N; int K; real U; vector[N] y; vector[N] x;
array[N] int<lower=0, upper=1> z; matrix[N, K] Y; }} transformed data {{ {derived} }}
parameters {{ real mu; real<lower=0> sigma; {parameters} }}
transformed parameters {{ {transformed} }}
model {{
{priors}
{model}
}}"""


@pytest.mark.parametrize(
    ("model", "parts", "likelihood"),
    [
        ("y ~ normal(mu + x, sigma);", {}, ["y ~"]),
        ("err ~ normal(0, sigma);", {"transformed": "vector[N] err = y - mu;"}, ["err ~"]),
        (
            "w ~ normal(mu, sigma);",
            {"derived": "vector[N] w; for (i in 1:N) w[i] = y[N + 1 - i];"},
            ["w ~"],
        ),
        (
            "real t = mu; for (i in 1:N) { t = y[i]; t ~ normal(mu, 1); } "
            "t = sigma; t ~ gamma(1, 1);",
            {},
            ["t ~ normal"],
        ),
        (
            "for (i in 1:N) { if (y[i] > U) { target += normal_lccdf(U | mu, 1); continue; } "
            "y[i] ~ normal(mu, 1); }",
            {},
            ["lccdf", "y[i] ~"],
        ),
        (
            "for (i in 1:N) { if (y[i] > 2) continue; target += log_inv_logit(mu); }",
            {},
            ["log_inv_logit"],
        ),
        (
            "for (i in 1:N) { vector[2] lp; for (k in 1:2) "
            "lp[k] = -k * sigma + normal_lpdf(y[i] | k * mu, 1); target += log_sum_exp(lp); }",
            {},
            ["log_sum_exp"],
        ),
        ("target += normal_lpdf(y | mu, 1) - N * normal_lccdf(0 | mu, 1);", {}, ["lccdf"]),
        ("for (i in 1:N) target += y[i] * mu - exp(mu);", {}, ["exp(mu)"]),
        ("log(sigma) ~ normal(0, 1); target += -log(sigma); y ~ normal(mu, sigma);", {}, ["y ~"]),
        (
            "target += lprior; y ~ normal(mu, 1);",
            {"transformed": "real lprior = normal_lpdf(sigma | 0, 1) - normal_lccdf(0 | 0, 1);"},
            ["y ~"],
        ),
        (
            "target += f(y, mu);",
            {"functions": "real f(vector v, real m) { return normal_lpdf(v | m, 1); }"},
            ["f(y"],
        ),
        (
            "both_lp(y, mu);",
            {"functions": "void both_lp(vector v, real m) { m ~ cauchy(0, 1); v ~ normal(m, 1); }"},
            ["y ~"],
        ),
        (
            "target += -square(mu); y ~ normal(mu, sigma);",
            {"priors": "sigma ~ gamma(1, 1);"},
            ["y ~"],
        ),
        (
            "target += -log1p(sigma^2); y ~ normal(mu, sigma);",
            {"priors": "mu ~ normal(0, 1);"},
            ["y ~"],
        ),
        ("gap ~ normal(mu, sigma); y ~ normal(mu, sigma);", {"parameters": "real gap;"}, ["y ~"]),
        ("(b - U) / K ~ normal(0, 1); y ~ normal(b, sigma);", {"parameters": "real b;"}, ["y ~"]),
        (
            "b[2:K] ~ normal(b[1:(K - 1)], 1); sum(b) ~ normal(0, 1); y ~ normal(b[1], 1);",
            {"parameters": "vector[K] b;"},
            ["y ~"],
        ),
        (
            "target += poisson_lpmf(to_int(to_array_1d(y)) | sigma) - N * log1m_exp(-sigma);",
            {},
            ["poisson"],
        ),
        (
            "p ~ dirichlet(rep_vector(1.0 / J, J)); for (j in 1:J) b[j] ~ normal(0, 1); "
            "y ~ normal(b[1], p[1]);",
            {"derived": "int J = to_int(max(y));", "parameters": "simplex[J] p; vector[J] b;"},
            ["y ~"],
        ),
        ("mu ~ normal(0, 1.0 * size(y)); y ~ normal(mu, 1);", {}, ["y ~"]),
        ("for (t in 2:N) y[t] ~ normal(mu * y[t - 1], sigma);", {}, ["y[t] ~"]),
        (
            'profile("fit") { int i = 1; while (i <= N) { y[i] ~ normal(mu, 1); i += 1; } }',
            {},
            ["y[i] ~"],
        ),
    ],
)
def test_the_split(program, model, parts, likelihood):
    found = program(source(model, **parts))
    assert len(found.likelihood) == len(likelihood)
    assert all(piece in text for piece, text in zip(likelihood, found.likelihood, strict=True))
    n = 5 if "2:N" in model else 2 if "y[i] > 2" in model else 6
    assert f"n = {n}:" in found.explain(DATA)
    assert "Warning" not in found.explain()


LIKELIHOOD = " y ~ normal(mu, sigma);"


@pytest.mark.parametrize(
    ("model", "parts", "complaint"),
    [
        (
            "target += normal_lpdf(y | mu, 1) + normal_lpdf(mu | 0, 1);",
            {},
            "mix prior and likelihood",
        ),
        (
            "real lp = normal_lpdf(mu | 0, 1); lp += normal_lpdf(y | mu, 1); target += lp;",
            {},
            "mix prior",
        ),
        ("target += -0.5 * dot_self(y - mu) - 0.5 * mu^2;", {}, "mix prior"),
        (
            "real lp = -mu^2; for (i in 1:N) lp += normal_lpdf(y[i] | mu, 1); target += lp;",
            {},
            "mix prior",
        ),
        (
            "y ~ f(mu);",
            {
                "functions": "real f_lpdf(vector v, real m) "
                "{ return normal_lpdf(v | m, 1) + normal_lpdf(m | 0, 1); }"
            },
            "mix prior",
        ),
        ("append_row(y, gap) ~ normal(mu, 1);", {"parameters": "vector<lower=U>[2] gap;"}, "mix"),
        ("target += normal_lpdf(y | mu, sigma) - 0.1 * N * square(mu);", {}, "penalty"),
        ("target += normal_lpdf(y | mu, sigma) - N * sigma;", {}, "penalty"),
        ("target += normal_lpdf(y / sigma | mu, 1) - N * log1p(mu * mu);", {}, "penalty"),
        ("for (i in 1:N) target += normal_lpdf(y[i] | mu, 1) - abs(mu);", {}, "penalty"),
        ("for (i in 1:N) if (y[i] > 0) target += normal_lpdf(y[i] | mu, 1) - mu^2;", {}, "penalty"),
        (
            "real lp = 0; for (i in 1:N) lp += normal_lpdf(y[i] | mu, 1) - mu^2; target += lp;",
            {},
            "penalty",
        ),
        (
            "y ~ f(mu);",
            {"functions": "real f_lpdf(vector v, real m) { return normal_lpdf(v | m, 1) - m^2; }"},
            "penalty",
        ),
        ("x - u ~ normal(0, 0.3);" + LIKELIHOOD, {"parameters": "vector[N] u;"}, "not listed"),
        (
            "for (i in 1:N) e[i] ~ normal(0, 1);" + LIKELIHOOD,
            {"parameters": "vector[N] u;", "transformed": "vector[N] e = (u - x) / 0.3;"},
            "not listed",
        ),
        ("U - mu ~ normal(0, 0.3);" + LIKELIHOOD, {}, "not listed"),
        ("target += -sum(log(x));" + LIKELIHOOD, {}, "never mentions"),
        ("vector[2] v; v[1] = y[1] - mu; v[2] = mu; v[2] ~ normal(0, 1);", {}, "mix prior"),
        (
            "for (i in 1:N) target += normal_lpdf(y[i] | u[i], 1) - u[i]^2;",
            {"parameters": "vector[N] u;"},
            "mix prior",
        ),
        (
            "mu ~ normal(mean(y), sd(y));" + LIKELIHOOD,
            {},
            r"built from the observed data.*prior=\[8\]",
        ),
        (
            "mu ~ normal(m, 1);" + LIKELIHOOD,
            {"derived": "real m = 0; for (i in 1:N) m += y[i] / N;"},
            "built from",
        ),
        ("(mu - mean(y)) / sd(y) ~ std_normal();" + LIKELIHOOD, {}, "built from"),
        ("if (y[1] > 0) mu ~ normal(1, 1);" + LIKELIHOOD, {}, "built from"),
        ("target += -square(mu - mean(y));" + LIKELIHOOD, {}, "only through summaries"),
        (
            "target += K * normal_lccdf(U | mu, sigma);" + LIKELIHOOD,
            {},
            r"never mentions.*likelihood=\[8\]",
        ),
        ("target += K * log1m_inv_logit(mu);" + LIKELIHOOD, {}, "never mentions"),
        ("for (k in 1:K) target += log1m_inv_logit(mu);" + LIKELIHOOD, {}, "never mentions"),
        (
            "target += -N * log(sigma); target += -0.5 * dot_self(y - mu) / sigma^2;",
            {},
            "never mentions",
        ),
        ("1 ~ bernoulli_logit(mu);" + LIKELIHOOD, {}, "never mentions"),
        (
            "above ~ normal(mu, sigma);" + LIKELIHOOD,
            {"parameters": "vector<lower=U>[K] above;"},
            "censored",
        ),
        ("w ~ normal(mu, sigma);" + LIKELIHOOD, {"parameters": "vector<lower=9>[K] w;"}, "censor"),
        ("U + c ~ normal(mu, sigma);" + LIKELIHOOD, {"parameters": "real<lower=0> c;"}, "censor"),
        ("target += -6 * log(Phi(mu / sigma));" + LIKELIHOOD, {}, "never mentions"),
        ("target += -6 * log(Phi(mu / sigma));" + LIKELIHOOD, {"priors": ""}, "never mentions"),
        ("target += -exp(mu);" + LIKELIHOOD, {}, "never mentions"),
        ("x ~ normal(mu, 1);" + LIKELIHOOD, {}, "not listed as observed"),
        (
            "vector[N] filled = x; filled[2] = gap; filled ~ normal(mu, 1);" + LIKELIHOOD,
            {"parameters": "real gap;"},
            "not listed as observed",
        ),
        ("target += -0.5 * target();" + LIKELIHOOD, {}, r"target\(\) is the running sum"),
    ],
)
def test_a_guess_is_refused_with_the_statement_and_the_remedy(program, model, parts, complaint):
    with pytest.raises(slt.InputError, match=rf"(?s)mine.stan, line 8: `.*;`.*{complaint}"):
        program(source(model, **parts))


def test_every_doubt_is_listed_at_once_with_its_own_remedy(program):
    text = "mu ~ normal(mean(y), 1);\nx ~ normal(mu, 1);\ntarget += K * normal_lccdf(U | mu, 1);"
    listing = r"(?s)3 statements.*line 8.*built from.*line 9.*not listed.*line 10.*never mentions"
    with pytest.raises(slt.InputError, match=listing):
        program(source(text + LIKELIHOOD))


def test_a_jacobian_of_the_data_inside_a_function_is_refused(program):
    function = "vector f_jacobian(vector v, real s) { jacobian += s * sum(v); return s * v; }"
    text = source(
        "w ~ normal(mu, 1);", functions=function, transformed="vector[N] w = f_jacobian(y, sigma);"
    )
    with pytest.raises(slt.InputError, match="Jacobian depends on the observed data"):
        program(text)


def test_a_jacobian_of_the_parameters_is_listed_and_is_no_prior(program):
    model = program(
        source(LIKELIHOOD, transformed="jacobian += mu;", priors="sigma ~ gamma(1, 1);")
    )
    assert "jacobian += mu;" in model.prior
    assert "prior of mu is improper" in model.explain()


def test_row_sums_are_observations_and_need_no_jacobian(program):
    derived = "array[N] int s; for (i in 1:N) s[i] = to_int(sum(Y[i]));"
    text = program(source("s ~ binomial_logit(K, mu);", derived=derived), observed="Y").explain(
        DATA
    )
    assert "n = 6: the number of rows of Y" in text
    assert "Jacobian" not in text
    assert "no WAIC" not in text


@pytest.mark.parametrize(
    ("model", "n"),
    [
        ("for (t in (K + 1):N) y[t] ~ normal(mu * y[t - K], sigma);", 4),
        ("y[(K + 1):N] ~ normal(mu * y[1:(N - K)], sigma);", 4),
        ("y[1:K] ~ normal(mu, sigma);", 2),
        ("head(y, K) ~ normal(mu, sigma); tail(y, 1) ~ normal(0, sigma);", 3),
        ("segment(y, 2, 3) ~ normal(mu, sigma);", 3),
        ("y[{1, 1, 2, 5}] ~ normal(mu, sigma);", 4),
        ("for (i in 1:N) if (z[i]) y[i] ~ normal(mu, sigma);", 3),
        ("for (i in 1:N) if (y[i] > mu) y[i] ~ normal(mu, 1); else y[i] ~ normal(mu, 2);", 6),
        ("vector[N] m = mu * x; for (i in 2:size(y)) y[i] ~ normal(m[i], 1);", 5),
        ("for (i in 1:N) target += x[i] * normal_lpdf(y[i] | mu, sigma);", 15),
        ("for (i in 1:N) target += normal_lpdf(y[i] | mu, sigma) * x[i];", 15),
        ("for (i in 1:N) target += x[i] * (normal_lpdf(y[i] | mu, sigma));", 15),
        ("for (i in 1:N) { real t = normal_lpdf(y[i] | mu, 1); target += x[i] * t; }", 15),
        ("vector[N] t; for (i in 1:N) t[i] = normal_lpdf(y[i] | mu, 1); target += x .* t;", 15),
        ("target += K * normal_lpdf(y | mu, sigma);", 12),
        (
            "for (i in 1:N) target += z[i] * normal_lpdf(y[i] | mu, 1) "
            "+ (1 - z[i]) * normal_lccdf(y[i] | mu, 1);",
            6,
        ),
        ("for (i in 1:N) target += x[i] / 4 * normal_lpdf(y[i] | mu, sigma);", None),
        ("target += normal_lpdf(y | mu, sigma) + K * normal_lccdf(U | mu, sigma);", None),
        ("target += to_int(max(y)) * normal_lccdf(U | mu, sigma);" + LIKELIHOOD, None),
        ("vector[N - 1] e = y[2:N] - mu * y[1:(N - 1)]; e ~ normal(0, sigma);", None),
        ("for (t in 1:(N - K)) { real e = y[t + K] - mu * y[t + 1]; e ~ normal(0, 1); }", None),
        ("real t = 0; for (i in 1:N) t += x[i] * normal_lpdf(y[i] | mu, 1); target += t;", 15),
        (
            "vector[N] t; for (i in 1:N) t[i] = normal_lpdf(y[i] | mu, 1); "
            "target += dot_product(x, t);",
            None,
        ),
    ],
)
def test_n_is_what_the_likelihood_uses(program, model, n):
    forced = {"likelihood": "max(y)"} if "max(y)" in model else {}
    assert (f"n = {n}:" if n else "Pass n=") in program(source(model), **forced).explain(DATA)


def test_one_model_counts_each_data_set_afresh(program):
    model = program(source("if (K) y[1:K] ~ normal(mu, sigma);"))
    for k in (3, 5):
        assert f"n = {k}:" in model.explain(DATA | {"K": k, "Y": np.ones((6, k))})
    for call in (slt.free_energy, lambda *given: slt.sample(*given, inv_temp="wbic")):
        with pytest.raises(slt.InputError, match="prior_only=1"):
            call(model, DATA | {"K": 0, "Y": np.ones((6, 0))})


def test_an_override_settles_a_refusal(program):
    text = source(
        "target += K * normal_lccdf(U | mu, sigma);\nmu ~ normal(mean(y), 1);\n" + LIKELIHOOD
    )
    model = program(text, likelihood=[8], prior="normal(mean(y)", n="N")
    assert model.likelihood == [
        "target += K * normal_lccdf(U | mu, sigma);",
        "y ~ normal(mu, sigma);",
    ]
    with pytest.raises(slt.InputError, match="matches 2 statements"):
        program(text, prior=[7])


@pytest.mark.parametrize(
    ("model", "options", "complaint"),
    [
        ("", {}, "No likelihood found"),
        (LIKELIHOOD, {"observed": "why"}, "'why' is not in the data block"),
        (LIKELIHOOD, {"log_lik": "terms"}, "not declared"),
        (LIKELIHOOD, {"inv_temp": 0.5}, "pass inv_temp to slt.sample"),
        (
            "y ~ normal(mu, sigma)\n\nmu ~ normal(0, 1);",
            {},
            r"(?s)Syntax error in 'mine.stan', line \d+",
        ),
    ],
)
def test_other_refusals(program, model, options, complaint):
    with pytest.raises(slt.InputError, match=complaint):
        program(source(model), **options)


@pytest.mark.parametrize(
    ("model", "observed", "n", "has_terms"),
    [
        (
            "for (i in 1:N) Y[i] ~ multi_normal(rep_vector(mu, K), identity_matrix(K));",
            "Y",
            6,
            True,
        ),
        ("to_vector(Y) ~ normal(mu, sigma);", "Y", 12, True),
        ("for (k in 1:K) Y[:, k] ~ normal(mu, sigma);", "Y", 12, True),
        ("for (i in 1:N) for (k in 1:K) Y[i, k] ~ normal(mu, sigma);", "Y", 12, True),
        (
            "for (i in 1:N) if (z[i]) target += normal_lccdf(y[i] | mu, 1); else y[i] ~ "
            "normal(mu, 1);",
            ["y", "z"],
            6,
            True,
        ),
        ("y ~ multi_normal(x * mu, identity_matrix(N));", "y", 6, False),
        ("y[1:K] ~ multi_normal(x[1:K] * mu, identity_matrix(K));", "y", None, False),
        ("y ~ normal(mu, 1); z ~ bernoulli_logit(mu);", ["y", "z"], None, True),
        ("z ~ multinomial(softmax(mu * x));", "z", None, False),
        ("target += -sum(square(Y - mu));", "Y", None, False),
    ],
)
def test_what_counts_as_an_observation(program, model, observed, n, has_terms):
    found = program(source(model), observed=observed)
    assert (f"n = {n}:" if n else "n cannot be inferred") in found.explain(DATA)
    assert ("no WAIC" not in found.explain()) == has_terms
    if n is None:
        with pytest.raises(slt.InputError, match="Pass n="):
            slt.sample(found, DATA, inv_temp="wbic")
    if not has_terms:
        with pytest.raises(slt.InputError, match="log_lik="):
            slt.select({"mine": found}, DATA, criterion="waic")


@pytest.mark.parametrize(
    ("model", "entry"),
    [
        ("for (t in 2:N) mu * y[t - 1] - y[t] ~ normal(0, sigma);", "log_lik[t] +="),
        ("mu * y[1:(N - 1)] - y[2:N] ~ normal(0, sigma);", "log_lik[(2 - 1) + element] +="),
    ],
)
def test_a_term_with_a_lag_belongs_to_the_later_observation(program, model, entry):
    assert entry in program(source(model)).tempered_source


@pytest.mark.parametrize(("n", "value"), [(40, 40), ("K", 2), (lambda data: data["N"] - 1, 5)])
def test_the_user_can_give_n(program, n, value):
    assert f"n = {value}:" in program(source(LIKELIHOOD), n=n).explain(DATA)


@pytest.mark.parametrize(
    ("model", "parts", "warning"),
    [
        (LIKELIHOOD, {"priors": "mu ~ normal(0, 1);"}, "prior of sigma is improper"),
        (
            "b[1] ~ normal(0, 1);" + LIKELIHOOD,
            {"parameters": "vector[2] b;"},
            "prior of b[2] is improper",
        ),
        (
            "for (k in 2:K) b[k] ~ normal(b[k - 1], 1);" + LIKELIHOOD,
            {"parameters": "vector[K] b;"},
            "b[1] is improper",
        ),
        (
            "u ~ normal(mu, 1); y ~ normal(u, 1);",
            {"parameters": "vector[N] u;"},
            "latent parameter for each observation (u)",
        ),
        (
            "target += lprior;" + LIKELIHOOD,
            {
                "parameters": "vector[2] b;",
                "transformed": "real lprior = normal_lpdf(b[1] | 0, 1);",
            },
            "b[2] is improper",
        ),
        (
            "for (k in 2:K) target += normal_lpdf(b[k] - b[k - 1] | 0, 1);" + LIKELIHOOD,
            {"parameters": "vector[K] b;"},
            "b[1] is improper",
        ),
        ("sum(b) ~ normal(0, 1);" + LIKELIHOOD, {"parameters": "vector[K] b;"}, "b is improper"),
        (
            "target += -log(sigma);" + LIKELIHOOD,
            {"priors": "mu ~ normal(0, 1);"},
            "sigma is improper",
        ),
        (
            "u ~ normal(0, 1);" + LIKELIHOOD,
            {"derived": "int M = N - 1;", "parameters": "vector[M] u;"},
            "latent parameter for each observation (u)",
        ),
        ("y ~ normal(mean(y) + mu, sigma);", {}, "summary of the observed data"),
    ],
)
def test_warnings(program, model, parts, warning):
    assert warning in program(source(model, **parts)).explain()


@pytest.mark.parametrize(
    ("parts", "complaint"),
    [
        ({"priors": "mu ~ normal(0, 1);"}, "prior of sigma is improper"),
        (
            {"parameters": "real<lower=max(y), upper=U> top;"},
            "bound of top depends on the observed",
        ),
    ],
)
def test_free_energy_refuses_where_there_is_no_evidence(program, parts, complaint):
    with pytest.raises(slt.InputError, match=complaint):
        slt.free_energy(program(source(LIKELIHOOD, **parts)), DATA)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"x": None, "X": 1}, r"no 'x' \(they have 'X'.*mine.stan, line 2"),
        ({"y": [1, 2]}, r"y has the shape \(2,\), but mine.stan, line 2 declares `vector\[N\] y;`"),
        ({"Y": np.ones((2, 6))}, r"Y has the shape \(2, 6\)"),
        ({"N": 6.5}, "N is 6.5, which is not a 32-bit whole number"),
        ({"z": [0, 1, 0, 2, 1, 0]}, "z, row 3 .* beyond its upper bound"),
        ({"y": pd.Series(DATA["y"]), "x": pd.Series(DATA["x"], range(1, 7))}, "different rows"),
        ({"y": [1, 2, None, 4, 5, 6]}, "y, row 2 .* is missing"),
    ],
)
def test_bad_data_are_reported_in_terms_of_the_users_file(program, changes, complaint):
    data = {key: value for key, value in (DATA | changes).items() if value is not None}
    with pytest.raises(slt.InputError, match=complaint):
        slt.sample(program(source(LIKELIHOOD)), data)


def test_a_windows_file_with_accents_in_its_comments(tmp_path, program):
    text = "// modèle\n" + source(LIKELIHOOD)
    for name, encoding in (("a b,c.stan", "utf-8-sig"), ("latin.stan", "cp1252")):
        (tmp_path / name).write_bytes(text.replace("\n", "\r\n").encode(encoding))
        model = slt.StanModel(tmp_path / name, observed="y")
        assert model.tempered_source == program(text).tempered_source
        assert f"{name}, line 9: y ~" in model.explain()
