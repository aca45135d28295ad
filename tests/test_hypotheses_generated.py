"""A hypothesis changes nothing that it does not name: not another element, and not a bound."""

import numpy as np
import pytest
from scipy import special, stats

import slt_stan as slt
from slt_stan.split import collapsing, conditioning
from tests.generated import hypotheses
from tests.helpers import assert_agrees

pytestmark = pytest.mark.usefixtures("interpreted")

RNG = np.random.default_rng(2)
X = np.column_stack([np.ones(20), RNG.normal(size=(20, 2))])
Y = X @ [0.8, 0.1, 0] + RNG.normal(size=20)
DATA = {"X": X, "y": Y}
HEAD = "data { matrix[20, 3] X; vector[20] y; } "
PARTLY_POOLED = f"""{HEAD} parameters {{ vector[3] b; real<lower=0> tau; }} model {{
    tau ~ normal(0, 1); head(b, 1) ~ normal(0, 5); b[2:3] ~ normal(0, tau);
    y ~ normal(X * b, 1); }}"""
ABOVE = f"""{HEAD} parameters {{ real a; real<lower=a> b; }}
    model {{ a ~ normal(0, 1); b ~ normal(0, 1); y ~ normal(a + b * X[:, 2], 1); }}"""
GRID = np.arange(-5.995, 6, 0.01)


def evidence_above(b):
    """For each b, the log of the likelihood's and the prior's integrals over a < b."""
    squares = ((Y - b[:, None] * X[:, 1])[:, None] - GRID[:, None]) ** 2
    log_lik = -0.5 * squares.sum(axis=2) - 10 * np.log(2 * np.pi)
    log_prior = np.where(b[:, None] > GRID, stats.norm.logpdf(GRID), -np.inf)
    return (special.logsumexp(values, axis=1) for values in (log_lik + log_prior, log_prior))


def test_a_scale_of_zero_leaves_the_elements_that_it_does_not_pool():
    found = slt.free_energy(
        slt.StanModel(PARTLY_POOLED, observed="y").given("tau == 0"), DATA, seed=1
    )
    exact = -stats.multivariate_normal.logpdf(Y, cov=25 + np.eye(20))
    assert_agrees(found, exact, mcse_below=0.05)
    assert found.warnings == ()
    assert (found.fit["posterior"]["b"][..., 1:] == 0).all()


@pytest.mark.parametrize("bound", ["a", "0.5 * a"])
def test_a_held_value_still_bounds_the_parameter_that_bounded_it(bound):
    model = slt.StanModel(ABOVE.replace("lower=a", f"lower={bound}"), observed="y")
    found = slt.free_energy(model.given("b == 0"), DATA, seed=1)
    joint, prior = evidence_above(np.zeros(1))
    assert_agrees(found, (prior - joint).item(), 0.003, mcse_below=0.05)
    assert found.warnings == ()


def test_inclusion_keeps_that_bound():
    values = np.arange(-5.98, 6, 0.02)
    joint, prior = (
        special.logsumexp(logs + stats.norm.logpdf(values)) for logs in evidence_above(values)
    )
    expected = joint - prior - np.subtract(*evidence_above(np.zeros(1))).item()
    row = slt.inclusion(slt.StanModel(ABOVE, observed="y"), DATA, ["b"], seed=1).terms.iloc[0]
    found = slt.Estimate(row["log_bayes_factor"], row["log_bayes_factor_mcse"])
    assert_agrees(found, expected, 0.003, mcse_below=0.05)


@pytest.mark.parametrize(
    "seed",
    # 1004 has its mode on a kink, and 1050 holds a multiplier at zero.
    [0, 2, 4, 8, 1004, 1050, *(pytest.param(k, marks=pytest.mark.full) for k in range(9, 29))],
)
def test_generated_hypotheses(seed):
    case = hypotheses.case(seed)
    model = slt.StanModel(case.text, observed="y").given(*case.hypotheses)
    assert_agrees(
        slt.free_energy(model, case.data, seed=seed), *case.free_energy(), mcse_below=0.05
    )


POOLED = """data {{ vector[20] y; }}
    parameters {{ real mu; real<lower=0> s; real<lower=0> tau; real m; vector{}[2] u; }}
    model {{ mu ~ normal(0, 1); s ~ exponential(1); tau ~ exponential(1); {}
    y ~ normal(u[2], 1); }}"""
SECOND_PRIOR = "m ~ normal(0, 1); u ~ normal(mu, tau); u[1] ~ normal(1, 0.5);"


@pytest.mark.parametrize(
    ("priors", "given", "mean", "variance"),
    [
        (SECOND_PRIOR, "tau == 0", 0.8, 0.2),
        ("m ~ normal(mu, s); for (j in 1:2) u[j] ~ normal(m, tau);", "s == 0, tau == 0", 0, 1),
        ("m ~ normal(u[1], 1); u ~ normal(mu, tau);", "m == 2, tau == 0", 1, 0.5),
    ],
)
def test_collapsed_effects_keep_their_other_densities(priors, given, mean, variance):
    model = slt.StanModel(POOLED.format("", priors), observed="y").given(given)
    exact = -stats.multivariate_normal.logpdf(Y, np.full(20, mean), variance + np.eye(20))
    assert_agrees(slt.free_energy(model, DATA, seed=1), exact, mcse_below=0.05)


@pytest.mark.parametrize(
    "prior",
    [
        "for (j in 1:2) u[j] ~ normal(mu, tau) T[0, ];",
        "u ~ normal(mu, tau); target += -2 * normal_lccdf(0 | mu, tau);",
        "u ~ lognormal(mu, tau);",
    ],
)
def test_a_scale_of_zero_with_no_plain_limit_is_refused(prior):
    text = POOLED.format("<lower=0>", f"m ~ normal(0, 1); {prior}")
    model = slt.StanModel(text, observed="y", prior=["normal_lccdf"] * ("lccdf" in prior))
    with pytest.raises(slt.InputError, match="write it non-centred"):
        slt.free_energy(model.given("tau == 0"), DATA)


def drop_a_second_prior(monkeypatch):
    moved = conditioning._Writer._with_priors_moved

    def faulty(writer, *rest):
        writer._constants = writer._gone
        return moved(writer, *rest)

    monkeypatch.setattr(conditioning._Writer, "_with_priors_moved", faulty)
    return POOLED.format("", SECOND_PRIOR), "tau == 0"


def collapse_everything(monkeypatch):
    monkeypatch.setattr(collapsing, "find_reach", lambda *_: [(1, None)])
    return PARTLY_POOLED, "tau == 0"


def lose_the_bound(monkeypatch):
    rebuild = conditioning._Writer._rebuild
    monkeypatch.setattr(conditioning._Writer, "_with_implied_orders", lambda _, given: given)
    monkeypatch.setattr(
        conditioning._Writer,
        "_rebuild",
        lambda *a: conditioning.syntax.drop_constraints(rebuild(*a)),
    )
    return ABOVE, "b == 0"


def add_a_bound(monkeypatch):
    monkeypatch.setattr(conditioning._Writer, "_bounds_at", lambda _, part, key: [
        conditioning.number(1)] * (key == "upper"))  # fmt: skip
    return ABOVE.replace("<lower=a>", ""), "b > 0"


def let_an_idle_element_weigh(monkeypatch):
    monkeypatch.setattr(conditioning._Writer, "_has_independent_prior", lambda *_: True)
    text = PARTLY_POOLED.replace(
        "vector[3] b; real<lower=0> tau;", "real tau; vector<lower=tau>[3] b;"
    )
    return text.replace("normal(0, tau)", "normal(0, 1)"), "b[2] == 0"


@pytest.mark.parametrize(
    "plant",
    [
        drop_a_second_prior,
        collapse_everything,
        lose_the_bound,
        add_a_bound,
        let_an_idle_element_weigh,
    ],
)
def test_a_fault_in_the_support_or_the_collapse_is_caught(plant, monkeypatch):
    text, hypothesis = plant(monkeypatch)
    with pytest.raises(slt.StanError, match="fault is ours"):
        slt.StanModel(text, observed="y").given(hypothesis).explain(DATA)


@pytest.mark.parametrize(
    ("text", "given", "complaint"),
    [
        (ABOVE, "a == 1, b == 0", "b cannot be 0"),
        (PARTLY_POOLED, "tau == 0, b[2] == 1", "already holds"),
    ],
)
def test_hypotheses_that_the_model_rules_out_are_refused(text, given, complaint):
    with pytest.raises(slt.InputError, match=complaint):
        slt.free_energy(slt.StanModel(text, observed="y").given(given), DATA)
