"""A ranking supplies what a likelihood lacks of a distribution of the data, or is refused."""

import numpy as np
import pytest
import xarray as xr
from scipy import integrate, special, stats

import slt_stan as slt
from slt_stan.dataset import Dataset

N = 30
RNG = np.random.default_rng(5)
REALS = RNG.normal(8, 1.5, N)
SHARES = RNG.beta(2, 3, N)
COUNTS = RNG.poisson(4, N)
TRIALS = COUNTS + RNG.integers(1, 6, N)
ERRORS = RNG.uniform(0.5, 2, N)
FLAGS = (RNG.random(N) < 0.7).astype(int)
ANSWERS = (RNG.random((N, 4)) < 0.4).astype(int)
DETECTED = np.maximum(REALS, 7)
WITH_ZEROS = np.where(FLAGS, REALS, 0)
OTHERS = {"N": N, "x": RNG.normal(3, 1, N), "se": ERRORS, "trials": TRIALS, "d": FLAGS, "L": 2.5}
LOG_ROOT = 0.5 * np.log(2 * np.pi)

VECTOR, INTEGERS, TABLE = "vector[N] y;", "array[N] int y;", "array[N, 4] int y;"
NORMAL = "y ~ normal(m, s);"
KERNEL = "target += -N * log(s) - 0.5 * dot_self((y - m) / s);"
ROW_SUMS = "for (i in 1:N) sum(y[i]) ~ binomial(4, t);"
HURDLE = "for (i in 1:N) y[i] ~ hurdle(m, s, t);"
EACH = "for (i in 1:N) target += "
FUNCTIONS = """real hurdle_lpdf(real y, real m, real s, real t) {
    if (y == 0) return log(t);
    return log1m(t) + normal_lpdf(y | m, s); }"""


def model(likelihood, declared=VECTOR, derived="", /, **options):
    return slt.StanModel(
        f"""functions {{ {FUNCTIONS} }}
        data {{ int N; {declared} vector[N] x, se; array[N] int trials, d; real L; }}
        transformed data {{ {derived} }}
        parameters {{ real m; real<lower=0> s; real<lower=0, upper=1> t; }}
        model {{ m ~ normal(0, 10); s ~ lognormal(0, 1); t ~ beta(2, 2);
        {likelihood} }}""",
        **{"observed": "y"} | options,
    )


def measure(y, *parts):
    return model(*parts).bind(Dataset.of(OTHERS | {"y": y})).measure_likelihood()


def select(y, one, other, **options):
    return slt.select({"one": one, "other": other}, OTHERS | {"y": y}, seed=1, **options)


def normal_free_energy(y):
    """That of NORMAL, with the mean integrated in closed form and the scale by quadrature."""

    def log_joint(s):
        evidence = stats.multivariate_normal(np.zeros(N), s**2 * np.eye(N) + 100).logpdf(y)
        return evidence + stats.lognorm(1).logpdf(s)

    scales = y.std() * np.geomspace(0.3, 4, 200)
    logs = np.array([log_joint(s) for s in scales])
    return -np.log(integrate.simpson(np.exp(logs - logs.max()), x=scales)) - logs.max()


LACKING = {
    "kernel": (REALS, [KERNEL], -N * LOG_ROOT),
    "laplace": (REALS, [EACH + "-log(s) - abs(y[i] - m) / s;"], -N * np.log(2)),
    "known errors": (
        REALS,
        [EACH + "-0.5 * square((y[i] - m) / se[i]);"],
        -N * LOG_ROOT - np.log(ERRORS).sum(),
    ),
    "centred predictor": (
        REALS,
        ["target += -N * log(s) - 0.5 * dot_self((y - m - t * (x - mean(x))) / s);"],
        -N * LOG_ROOT,
    ),
    "series": (
        REALS,
        ["for (i in 2:N) target += -log(s) - 0.5 * square((y[i] - m - t * y[i - 1]) / s);"],
        -(N - 1) * LOG_ROOT,
    ),
    "lognormal": (
        REALS,
        [EACH + "-log(s) - 0.5 * square((log(y[i]) - m) / s);"],
        -N * LOG_ROOT - np.log(REALS).sum(),
    ),
    "poisson": (
        COUNTS,
        [EACH + "y[i] * log(s) - s;", INTEGERS],
        -special.gammaln(COUNTS + 1).sum(),
    ),
    "top-coded poisson": (
        np.minimum(COUNTS, 5),
        [EACH + "y[i] < 5 ? y[i] * log(s) - s : poisson_lccdf(4 | s);", INTEGERS],
        -special.gammaln(COUNTS[COUNTS < 5] + 1).sum(),
    ),
    "poisson by its sum": (
        COUNTS,
        ["target += sum(y) * log(s) - N * s;", INTEGERS],
        -special.gammaln(COUNTS + 1).sum(),
    ),
    "poisson of a vector": (
        COUNTS,
        [EACH + "y[i] * m - exp(m);"],
        -special.gammaln(COUNTS + 1).sum(),
    ),
    "binomial": (
        COUNTS,
        [EACH + "y[i] * log(t) + (trials[i] - y[i]) * log1m(t);", INTEGERS],
        np.log(special.comb(TRIALS, COUNTS)).sum(),
    ),
    "log": (REALS, ["log(y) ~ normal(m, s);"], -np.log(REALS).sum()),
    "logit": (SHARES, ["logit(y) ~ normal(m, s);"], -np.log(SHARES * (1 - SHARES)).sum()),
    "cube root": (
        REALS,
        ["z ~ student_t(4, m, s);", VECTOR, "vector[N] z = cbrt(y);"],
        np.log(REALS ** (-2 / 3) / 3).sum(),
    ),
    "units": (REALS, ["y / 100 ~ normal(m, s);"], -N * np.log(100)),
    "standardised logs": (
        REALS,
        ["z ~ normal(m, s);", VECTOR, "vector[N] z = (log(y) - mean(log(y))) / sd(log(y));"],
        -np.log(REALS * np.log(REALS).std(ddof=1)).sum(),
    ),
    "growth rates": (
        REALS,
        ["for (i in 2:N) log(y[i] / y[i - 1]) ~ normal(m, s);"],
        -np.log(REALS[1:]).sum(),
    ),
    "wrong sign": (
        REALS,
        ["log(y) ~ normal(m, s); target += sum(log(y));"],
        -2 * np.log(REALS).sum(),
    ),
    "censored logs": (
        REALS,
        [EACH + "d[i] ? normal_lpdf(log(y[i]) | m, s) : normal_lccdf(log(y[i]) | m, s);"],
        -np.log(REALS) @ FLAGS,
    ),
    "logs above a limit of detection": (
        DETECTED,
        [EACH + "y[i] > 7 ? normal_lpdf(log(y[i]) | m, s) : normal_lcdf(log(7) | m, s);"],
        -np.log(DETECTED[DETECTED > 7]).sum(),
    ),
}
WHOLE = {
    "jacobian given": (REALS, ["log(y) ~ normal(m, s); target += -sum(log(y));"]),
    "residuals": (REALS, ["y - t * x ~ normal(m, s);"]),
    "scaled": (REALS, ["target += std_normal_lpdf((y - m) / s) - N * log(s);"]),
    "mixture": (REALS, [EACH + "log_mix(t, normal_lpdf(y[i] | m, s), cauchy_lpdf(y[i] | 0, 1));"]),
    "truncated": (REALS, ["for (i in 1:N) y[i] ~ cauchy(m, s) T[L, ];"]),
    "truncated by hand": (REALS, [EACH + "cauchy_lpdf(y[i] | m, s) - cauchy_lccdf(x[i] | m, s);"]),
    "exponential": (REALS, [EACH + "log(s) - s * y[i];"]),
    "survival": (REALS, [EACH + "d[i] * log(s) - s * y[i];"]),
    "bernoulli": (FLAGS, [EACH + "y[i] * log(t) + (1 - y[i]) * log1m(t);", INTEGERS]),
    "shifted": (COUNTS + 1, ["for (i in 1:N) y[i] - 1 ~ poisson(s);", INTEGERS]),
    "no zeros": (COUNTS + 1, [EACH + "poisson_lpmf(y[i] | s) - poisson_lccdf(0 | s);", INTEGERS]),
    "hurdle": (
        WITH_ZEROS,
        ["for (i in 1:N) { (y[i] == 0) ~ bernoulli(t); if (y[i] > 0) y[i] ~ lognormal(m, s); }"],
    ),
    "tobit": (
        WITH_ZEROS,
        [EACH + "y[i] <= 0 ? normal_lcdf(0 | m, s) : normal_lpdf(y[i] | m, s);"],
    ),
}
FLAWED = {
    "no scale": (REALS, [EACH + "-0.5 * square((y[i] - m) / s);"], "changes with the parameters"),
    "scaled": (REALS, ["(y - m) / s ~ std_normal();"], "depends on the parameters"),
    "row sums": (ANSWERS, [ROW_SUMS, TABLE], "a summary of y"),
    "threshold": (COUNTS, ["for (i in 1:N) (y[i] > 3) ~ bernoulli(t);", INTEGERS], "summary of y"),
    "truncated once": (
        REALS,
        ["target += cauchy_lpdf(y | m, s) - cauchy_lccdf(L | m, s);"],
        "changes with the parameters",
    ),
}


@pytest.mark.parametrize("name", LACKING)
def test_what_a_likelihood_lacks_is_measured(name):
    y, parts, exact = LACKING[name]
    assert measure(y, *parts).missing == pytest.approx(exact, abs=2e-3)


@pytest.mark.parametrize("name", WHOLE)
def test_a_distribution_lacks_nothing(name):
    y, parts = WHOLE[name]
    measured = measure(y, *parts)
    assert (measured.is_known, measured.describe()) == (True, ())


@pytest.mark.full
@pytest.mark.parametrize("name", FLAWED)
def test_what_no_factor_mends_is_named(name):
    y, parts, cause = FLAWED[name]
    assert cause in measure(y, *parts).flaw


def test_a_missing_constant_is_supplied():
    table = select(REALS, model(KERNEL), model(NORMAL))
    error = 4 * table["free_energy_mcse"].max()
    assert table["free_energy"].tolist() == pytest.approx(
        [normal_free_energy(REALS)] * 2, abs=error
    )
    assert f"[one] The likelihood lacks a constant, so +{N * LOG_ROOT:.2f} nats" in str(table)


@pytest.mark.full
def test_a_missing_jacobian_is_supplied_to_saved_results(tmp_path):
    data, logged = OTHERS | {"y": REALS}, model("log(y) ~ normal(m, s);")
    alone = slt.free_energy(logged, data, seed=1)
    assert alone.warnings == ()
    assert f"{np.log(REALS).sum():.2f} nats" in alone.notes[0]
    alone.save(tmp_path / "logged.nc")
    plain = slt.free_energy(model(NORMAL), data, seed=1)
    results = {"log": slt.open_ladder(tmp_path / "logged.nc"), "plain": plain}
    exact = normal_free_energy(np.log(REALS)) + np.log(REALS).sum()
    supplied = slt.compare(results).loc["log", "free_energy"]
    assert supplied == pytest.approx(exact, abs=4 * alone.mcse)
    moved = slt.prior_sensitivity(results, scales=[2], priors=["t"])
    assert moved.attrs["free_energies"]["log"] == supplied


@pytest.mark.full
@pytest.mark.parametrize("groups", [None, np.arange(N) // 3])
def test_each_term_of_a_loss_gets_its_own_jacobian(groups, tmp_path):
    data = OTHERS | {"y": REALS}
    fits = {
        name: slt.sample(model(text), data, seed=1, iter_sampling=1000)
        for name, text in (("log", "log(y) ~ normal(m, s);"), ("own", "y ~ lognormal(m, s);"))
    }
    fits["log"].to_netcdf(tmp_path / "fit.nc")
    with xr.open_datatree(tmp_path / "fit.nc") as fits["log"]:
        worse = slt.compare(fits, groups=groups).iloc[1]
    assert worse["delta"] < 4 * worse["delta_mcse"]
    assert worse["delta_se"] < 0.1  # the Jacobians alone would give over 1


@pytest.mark.parametrize(
    ("y", "one", "other", "cause"),
    [
        (ANSWERS, [ROW_SUMS, TABLE], ["for (i in 1:N) y[i] ~ bernoulli(t);", TABLE], "a summary"),
        (WITH_ZEROS, [HURDLE], [NORMAL], "point mass"),
        (WITH_ZEROS, WHOLE["tobit"][1], [NORMAL], "point mass"),
        (REALS, WHOLE["survival"][1], ["y ~ exponential(s);"], "censor different"),
        (
            REALS,
            WHOLE["survival"][1],
            [EACH + "d[i] ? log(s) - s * y[i] : log1m_exp(-s * y[i]);"],
            "different sides",
        ),
        (REALS, FLAWED["no scale"][1], [NORMAL], "changes with the parameters"),
        (COUNTS, ["y ~ poisson(s);", INTEGERS], [NORMAL], "probability of whole numbers"),
        (REALS, ["y[2:N] ~ normal(m, s);"], [NORMAL], "leave out different"),
    ],
)
def test_a_ranking_with_no_meaning_is_refused(y, one, other, cause):
    with pytest.raises(slt.InputError, match=cause):
        select(y, model(*one), model(*other))


@pytest.mark.parametrize(
    ("y", "one", "other"),
    [
        (WITH_ZEROS, [HURDLE], WHOLE["hurdle"][1]),
        (WITH_ZEROS, [HURDLE], WHOLE["tobit"][1]),
        (
            REALS,
            [EACH + "d[i] ? normal_lpdf(y[i] | m, s) : std_normal_lcdf((m - y[i]) / s);"],
            [EACH + "d[i] ? logistic_lpdf(y[i] | m, s) : logistic_lccdf(y[i] | m, s);"],
        ),
        (ANSWERS, [ROW_SUMS, TABLE], ["for (i in 1:N) sum(y[i]) ~ beta_binomial(4, s, 1);", TABLE]),
        (
            np.minimum(COUNTS, 5),
            [EACH + "y[i] < 5 ? poisson_lpmf(y[i] | s) : poisson_lccdf(4 | s);", INTEGERS],
            [
                EACH + "y[i] == 5 ? binomial_lccdf(4 | 20, t) : binomial_lpmf(y[i] | 20, t);",
                INTEGERS,
            ],
        ),
        (COUNTS, LACKING["poisson of a vector"][1], ["y ~ neg_binomial_2(exp(m), s);", INTEGERS]),
    ],
)
def test_likelihoods_of_one_kind_are_ranked_unwarned(y, one, other):
    table = select(y, model(*one), model(*other), precision=0.2)
    assert [text for text in table["warnings"] if text and "Too close" not in text] == []


@pytest.mark.parametrize(
    "likelihood",
    [
        EACH + "d[i] ? lognormal_lpdf(y[i] | m, s) : lognormal_lccdf(y[i] | m, s);",
        "y[order[:k]] ~ lognormal(m, s); target += lognormal_lccdf(y[order[k + 1:]] | m, s);",
    ],
)
def test_a_censored_lognormal_is_whole_although_its_tail_is_finite_at_zero(likelihood):
    censored = model(
        likelihood, VECTOR, "int k = sum(d); array[N] int order = sort_indices_desc(d);"
    )
    data = {**OTHERS, "y": SHARES, "d": (np.arange(N) % 3 < 2).astype(int)}
    found = censored.bind(Dataset(data)).measure_likelihood()
    assert (found.is_known, found.tails, found.missing) == (True, {"upper"}, 0)


@pytest.mark.parametrize(
    ("density", "is_known"),
    [
        ("normal_lpdf(y[i] | m, s)", True),
        ("normal_lpdf(cbrt(y[i]) | m, s)", False),
        ("-log(s) - 0.5 * square((y[i] - m) / s)", False),
    ],
)
def test_censored_values_that_are_only_counted_hide_no_missing_factor(density, is_known):
    text = f"{EACH} {density};\ntarget += 3 * normal_lccdf(12 | m, s);"
    counted = model(text, likelihood="3 *", n=N + 3)
    found = counted.bind(Dataset.of(OTHERS | {"y": REALS})).measure_likelihood()
    assert found.is_known == is_known


@pytest.mark.parametrize(
    ("parts", "exact"), [(WHOLE["survival"][1], 0), LACKING["censored logs"][1:]]
)
def test_flags_of_censoring_may_be_among_the_observed_values(parts, exact):
    flagged = model(*parts, observed=["y", "d"])
    found = flagged.bind(Dataset.of(OTHERS | {"y": REALS})).measure_likelihood()
    assert (found.is_known, found.tails) == (True, {"upper"})
    assert found.missing == pytest.approx(exact, abs=2e-3)
    with pytest.raises(slt.InputError, match="censor different"):
        select(REALS, flagged, model("y ~ exponential(s);", observed=["y", "d"]))
