"""The density that runs is the user's: real faults are routed around, and planted ones caught."""

import dataclasses
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import special, stats

import slt_stan as slt
from slt_stan.dataset import Dataset
from slt_stan.engines import choice
from slt_stan.engines.comparison import Comparison
from slt_stan.engines.protocol import Density
from slt_stan.engines.stanli import workers
from slt_stan.language import printer, syntax
from slt_stan.program import extreme_shapes, faithful, rewrites
from slt_stan.split import centring, localiser, prior, terms, widening
from tests.cases import PAIRS, X, Y
from tests.helpers import assert_agrees, totals
from tests.oracles import piled
from tests.oracles.grid import Grid, midpoints

pytestmark = pytest.mark.usefixtures("interpreted")

HEAD = "data { int N; vector[N] x; vector[N] y; matrix[N, 2] U; } "
DATA = {"N": 20, "x": X, "y": Y, "U": PAIRS}
LINE = HEAD + "parameters { real b; } model { b ~ normal(0, 2); y ~ normal(1 - b * x, 1); }"
OURS = "fault is ours"
NODES = midpoints(-8, 8, 4000)[:, None]


def exact(mean):
    return Grid(stats.norm.logpdf(NODES, 0, 2), stats.norm.logpdf(Y, mean).sum(axis=1))


@pytest.mark.parametrize(
    ("value", "slope", "exactly", "up_to_constant"),
    [
        ([-1 + 1e-6, -2, -np.inf], 1 + 1e-6, "", ""),
        ([-1, -2, -np.inf], np.nan, "", ""),
        ([4, 3, -np.inf], 1, "value", ""),
        ([-1, -2.001, -np.inf], 1, "value", "value"),
        ([-1, -2, -np.inf], 1.001, "gradient", "gradient"),
        ([-1, -2, -3], 1, "support", "support"),
        ([-1, np.nan, -np.inf], 1, "support", "support"),
    ],
)
def test_the_audit_says_how_two_densities_differ(value, slope, exactly, up_to_constant):
    reference = Density(np.array([-1, -2, -np.inf]), np.array([[1.0], [1], [0]]))
    other = Density(np.array(value), np.array([[1.0], [slope], [0]]))
    comparison = Comparison.of(reference)
    assert comparison.differ(other, reference) == exactly
    assert comparison.differ(other, reference, up_to_constant=True) == up_to_constant
    at_first = comparison.only(np.array([True, False, False]))
    assert not at_first.differ(other, reference, up_to_constant=True)


@pytest.mark.parametrize("third", ["1./3", "1.*1/3", "3.^-1", "1/3.", "1.e0/3"])
def test_a_point_after_a_digit_belongs_to_the_number(program, third):
    model = program(LINE.replace("1 - b * x", f"b * pow(abs(x), {third})"))
    expected = exact(NODES * np.abs(X) ** (1 / 3)).free_energy()
    assert_agrees(slt.free_energy(model, DATA, seed=1), expected, mcse_below=0.05)


FILLED = "vector[N] mu; vector[N] sg; for (j in 1:N) { mu[j] = U[j] * b; sg[j] = exp(a); }"
IN_LIKELIHOOD = f"""{HEAD} parameters {{ vector[2] b; real a; }}
    model {{ {FILLED} b ~ normal(0, 1); a ~ normal(0, 1); y ~ normal(mu, sg); }}"""
IN_PRIOR = f"""{HEAD} parameters {{ vector[2] b; real a; vector[N] u; }}
    model {{ {FILLED} b ~ normal(0, 1); a ~ normal(0, 1); u ~ normal(mu, sg);
    y ~ normal(u, 0.3); }}"""


def evidence_of_filled(noise):
    logs = np.linspace(-8, 4, 601)
    heights = [
        stats.multivariate_normal.logpdf(Y, cov=PAIRS @ PAIRS.T + variance * np.eye(20))
        for variance in np.exp(2 * logs) + noise**2
    ]
    return -special.logsumexp(heights + stats.norm.logpdf(logs)) - np.log(logs[1] - logs[0])


@pytest.mark.parametrize(("text", "noise"), [(IN_LIKELIHOOD, 0), (IN_PRIOR, 0.3)])
def test_a_loop_that_the_interpreter_miscompiles_gets_the_right_answer(program, text, noise):
    model = program(text)
    assert model.bind(Dataset(DATA)).program.source.optimiser.level == "unpartitioned"
    assert_agrees(slt.free_energy(model, DATA, seed=1), evidence_of_filled(noise), mcse_below=0.05)


SEARCH = "for (j in 1:3) { if (b > j - 1) continue; m = b + j; break; }"


@pytest.mark.parametrize(
    ("functions", "code"),
    [
        ("", f"real m = 0; {SEARCH}"),
        (f"functions {{ real f(real b) {{ real m = 0; {SEARCH} return m; }} }}", "real m = f(b);"),
    ],
)
def test_a_jump_that_the_interpreter_unrolls_wrongly_gets_the_right_answer(
    program, functions, code
):
    model = program(functions + LINE.replace("y ~ normal(1 - b * x", code + "y ~ normal(m"))
    mean = np.where(NODES > 2, 0, NODES + 1 + np.ceil(NODES.clip(0)))
    assert_agrees(slt.free_energy(model, DATA, seed=1), exact(mean).free_energy(), mcse_below=0.05)


def test_a_program_that_keeps_its_loops_still_has_its_terms(program):
    text = f"""{HEAD} parameters {{ real b; real<lower=0> s; }} model {{ real m = 0; {SEARCH}
        b ~ normal(0, 1); s ~ lognormal(0, 1); y ~ normal(m, s); }}"""
    fit = slt.sample(program(text), DATA, seed=1, iter_warmup=100, iter_sampling=20)
    b, s = (fit["posterior"][name].values[..., None] for name in "bs")
    mean = np.where(b > 2, 0, b + 1 + np.ceil(b.clip(0)))
    np.testing.assert_allclose(fit["log_likelihood"]["y"], stats.norm.logpdf(Y, mean, s))


def test_such_a_jump_in_a_prior_goes_to_cmdstan(program):
    text = LINE.replace("real b;", "real b; real c;").replace(
        "y ~", f"real m = 0; {SEARCH} c ~ normal(m, 1); y ~"
    )
    assert program(text).bind(Dataset(DATA)).program.choose("auto").engine.name == "cmdstan"


def test_a_fault_that_shows_only_at_posterior_draws_starts_the_run_again(program, monkeypatch):
    monkeypatch.setattr(faithful, "route", lambda runner, _: faithful.Route(runner))
    text = IN_PRIOR.replace("vector[N] sg;", "vector[N] sg = rep_vector(1, N);")
    fit = slt.sample(program(text), DATA, seed=1, iter_sampling=100)
    monkeypatch.undo()
    right = slt.sample(program(text), DATA, seed=1, iter_sampling=100)
    assert right["posterior"].equals(fit["posterior"])
    assert program(text).bind(Dataset(DATA)).program.source.optimiser.level != "usual"


@pytest.mark.parametrize(
    ("kind", "layout", "text"),
    [
        ("binary", "{1} {text} {0}", LINE),
        ("group", "{0}", LINE.replace("1 - b * x", "(1 - b) * x")),
        # Nothing but a constant, which no gradient shows.
        ("group", "{0}", HEAD + "model { y ~ normal((1 + 2) * 3, 1); }"),
    ],
)
def test_a_fault_in_the_printer_is_caught(program, monkeypatch, kind, layout, text):
    monkeypatch.setitem(printer._LAYOUTS, kind, layout)
    with pytest.raises(slt.StanError, match=OURS):
        program(text)


def test_a_fault_in_the_quick_rewrite_gives_way_to_the_cautious_one(program, monkeypatch):
    monkeypatch.setattr("slt_stan.split.rewrite._added_to_target", lambda *_: ())
    fit = slt.sample(program(LINE), DATA, inv_temp="wbic", seed=1, iter_sampling=1000)
    assert_agrees(slt.wbic(fit), exact(1 - NODES * X).wbic(20), mcse_below=0.1)


def lose_the_truncation(monkeypatch):
    monkeypatch.setattr(terms, "_truncated", lambda density, *_: density)


def halve_the_terms(monkeypatch):
    whole = terms.increment
    half = syntax.Expr("literal", "0.5")
    monkeypatch.setattr(
        terms, "increment", lambda to, x, at: whole(to, syntax.binary(half, "*", x), at)
    )


def lose_the_prior(monkeypatch):
    whole = prior.alone
    monkeypatch.setattr(prior, "alone", lambda program, flow, model: whole(program, flow, ()))


@pytest.mark.parametrize("plant", [lose_the_truncation, halve_the_terms, lose_the_prior])
@pytest.mark.parametrize("is_seen_early", [True, False])
def test_a_fault_in_the_tempering_is_caught(program, monkeypatch, plant, is_seen_early):
    text = LINE.replace("1 - b * x, 1)", "b, 1) T[0, ]")
    program(text).explain(DATA)  # so that the reference is written before the fault is planted
    plant(monkeypatch)
    if not is_seen_early:
        monkeypatch.setattr(faithful, "route", lambda runner, _: faithful.Route(runner))
    model = program(text)
    with pytest.raises((slt.StanError, slt.InputError), match=OURS):
        slt.sample(model, DATA, engine="stanli", seed=1, iter_warmup=100, iter_sampling=20)


@pytest.mark.full
def test_a_fault_in_the_tempering_is_caught_on_cmdstan(program, monkeypatch):
    program(LINE).explain(DATA)
    halve_the_terms(monkeypatch)
    with pytest.raises(slt.StanError, match=OURS):
        slt.sample(program(LINE), DATA, seed=1, iter_warmup=100, iter_sampling=20)


HIERARCHY = f"""{HEAD} parameters {{ real<lower=0> tau; vector[N] u; }} model {{
    tau ~ normal(0, 1); for (j in 2:N) u[j] ~ normal(u[j - 1], tau); u[1] ~ normal(0, 1);
    y ~ normal(u, 2); }}"""


@pytest.mark.parametrize("is_faulty", [False, True])
def test_a_fault_in_non_centring_is_caught(program, monkeypatch, is_faulty):
    if is_faulty:
        added = centring._Writer._added
        monkeypatch.setattr(
            centring._Writer, "_added", lambda own, x: added(own, syntax.binary(x, "+", x))
        )
    usual = program(HIERARCHY).bind(Dataset(DATA)).program.trimmed
    sources = usual.prior, usual.source
    written = centring.not_centred("u", *(s.parse() for s in sources), choice.complaint)
    alone, whole = (s.rewritten(new) for s, new in zip(sources, written, strict=True))
    positions = np.random.default_rng(0).normal(size=(5, 21))
    changed = dataclasses.replace(usual, source=whole, prior=alone)
    assert (rewrites.check_non_centred(usual, changed, positions) is None) == is_faulty


@pytest.mark.parametrize("factor", ["1.0", "1.0001"])
def test_a_fault_on_the_link_scale_is_caught(program, monkeypatch, factor):
    right, scale = extreme_shapes._log_density_of_linked, syntax.Expr("literal", factor)
    monkeypatch.setattr(
        extreme_shapes,
        "_log_density_of_linked",
        lambda *given: syntax.binary(scale, "*", right(*given)),
    )
    case = piled.beta(piled.unanimous(10, 2))
    usual = program(case.program).bind(Dataset(case.data)).program.trimmed
    assert (extreme_shapes.move_to_link_scale(usual, "u") is None) == (factor != "1.0")


def test_a_fault_in_widening_is_caught(program, monkeypatch):
    result, whole = slt.free_energy(program(LINE), DATA, seed=1), widening.widen

    def also_the_likelihood(parsed, densities, *rest):
        likelihoods = {
            widening.Density(s.text, s.exprs): None
            for s in syntax.walk(parsed.block("model"))
            if s.kind == "tilde" and s.exprs[0] == syntax.name("y")
        }
        return whole(parsed, densities | likelihoods, *rest)

    monkeypatch.setattr(widening, "widen", also_the_likelihood)
    with pytest.raises(slt.StanError, match=OURS):
        slt.prior_sensitivity(result)


@pytest.mark.parametrize(("part", "width"), [("_write_localiser", 5), ("_extract_summing", 8)])
def test_a_fault_in_localising_is_caught(program, monkeypatch, part, width):
    whole = getattr(localiser, part)
    doubled = syntax.substitute(
        {"b": syntax.bracket(syntax.binary(*[syntax.name("b"), "+"], syntax.name("b")))}
    )

    def faulty(*given):
        made = whole(*given)
        return (
            made.transform(doubled)
            if part == "_write_localiser"
            else tuple(s.transform(doubled) for s in made)
        )

    monkeypatch.setattr(localiser, part, faulty)
    model = program(LINE.replace("0, 2)", f"0, {width})"))  # a program that is new to the caches
    with pytest.raises(slt.StanError, match=OURS):
        slt.llc(model, DATA, at={"b": 0.3}, gamma=1, engine="stanli", seed=1)


def test_merging_repeated_observations_is_given_up_where_it_loses_digits(program):
    text = """data { int N; vector[N] y; real m; } parameters { real b; real<lower=0> s; }
        model { b ~ normal(0, 1); s ~ lognormal(0, 1); y ~ normal(m + b, s); }"""
    noise = np.random.default_rng(0).normal(size=500)
    assert (
        program(text).bind(Dataset({"N": 500, "y": noise, "m": 0})).program.source.optimiser.level
        == "fast"
    )
    fit = slt.sample(
        program(text), {"N": 500, "y": 1e7 + noise, "m": 1e7}, seed=1, iter_sampling=200
    )
    b, s = (fit["posterior"][name].values[..., None] for name in "bs")
    np.testing.assert_allclose(totals(fit), stats.norm.logpdf(noise, b, s).sum(axis=2), atol=1e-4)
    assert abs(s.mean() - noise.std()) < 0.02


def test_the_prior_does_not_solve_the_likelihoods_equations(program):
    model = program("""functions { vector decay(real t, vector z, real k) { return -k * z; }
        array[] vector path(real k, data array[] real at) {
            return ode_rk45(decay, [1]', 0, at, k); } }
        data { array[3] real at; vector[3] y; } parameters { real<lower=0> k; }
        transformed parameters { real<upper=9> checked = k;
            array[3] vector<lower=0>[1] z = path(k, at); vector[3] m = to_vector(z[:, 1]); }
        model { k ~ exponential(1); y ~ normal(m, 0.1); }""")
    alone = model.bind(Dataset({"at": [1, 2, 3], "y": [0.6, 0.4, 0.2]})).program.prior
    assert list(alone.parse().find_declarations("transformed parameters")) == ["checked"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_workers_children_would_inherit_the_null_device():
    with workers.borrow() as (worker,):
        worker.call("version", None)
        assert Path(f"/proc/{worker.process.pid}/fd/0").readlink() == Path(os.devnull)


@pytest.mark.full
def test_stochastic_matrices_have_every_method(program):
    model = program("""data { array[2, 3] int y; array[2, 3] int z; }
        parameters { row_stochastic_matrix[2, 3] P; column_stochastic_matrix[3, 2] Q; }
        model { for (k in 1:2) { y[k] ~ multinomial(P[k]'); z[k] ~ multinomial(Q[:, k]); } }""",
        ["y", "z"], n=200)  # fmt: skip
    data = {"y": [[30, 10, 5], [4, 20, 31]], "z": [[8, 9, 33], [25, 20, 5]]}
    rows = np.vstack([data["y"], data["z"]])

    def log_evidence(power):
        orders = special.gammaln(rows.sum(axis=1) + 1).sum() - special.gammaln(rows + 1).sum()
        after = (
            special.gammaln(power * rows + 1).sum()
            - special.gammaln(power * rows.sum(axis=1) + 3).sum()
        )
        return power * orders + after + 4 * np.log(2)

    fit = slt.sample(model, data, seed=1, iter_sampling=1000)
    assert_agrees(slt.free_energy(model, data, fit=fit, seed=1), -log_evidence(1), mcse_below=0.05)
    fractional = slt.free_energy(model, data, fraction=0.2, seed=1)
    assert_agrees(fractional, log_evidence(0.2) - log_evidence(1), mcse_below=0.05)
    shares = rows / rows.sum(axis=1, keepdims=True)
    local = slt.llc(
        model, data, at={"P": shares[:2], "Q": shares[2:].T}, gamma=1, inv_temp=5, seed=1
    )
    assert_agrees(local, 4, 0.02, mcse_below=0.1)
