"""Functions, loops and jumps give the numbers that Python gives, whatever the interpreter does."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import slt_stan as slt
from slt_stan.engines import choice
from slt_stan.engines.optimiser import Optimiser
from slt_stan.engines.source import Source
from slt_stan.engines.stanli import engine, returns, worker
from tests.generated import judging, procedures
from tests.helpers import NeedsCompile, assert_agrees, refusing_to_compile
from tests.oracles.grid import Grid, midpoints

pytestmark = pytest.mark.usefixtures("interpreted")

TIMES, CUTS = np.linspace(0, 4, 24), np.array([1.0, 2.5])
LEVELS = 1 + np.searchsorted(CUTS, TIMES, side="right")
Y = 0.8 * LEVELS + np.random.default_rng(1).normal(size=24)
DATA = {"N": 24, "t": TIMES, "c": CUTS, "y": Y, "on": 0}
NODES = midpoints(-8, 8, 4000)[:, None]
LOOK_UP = """int level(real t, vector c) { int k = 1;
    while (k <= rows(c)) { if (t < c[k]) return k; k += 1; } return rows(c) + 1; }"""
EXTRA = "void extra_lp(real m, int on) { if (on == 0) return; target += normal_lpdf(m | 0, 0.1); }"
# Each is a function, a model block that uses it, and the mean of y.
EARLY_RETURNS = {
    "inside while": (
        LOOK_UP,
        "for (i in 1:N) y[i] ~ normal(m * level(t[i], c), 1);",
        NODES * LEVELS,
    ),
    "void": (EXTRA, "extra_lp(m, on); y ~ normal(m, 1);", NODES),
    "before a reject": (
        'real checked(real x) { if (x > -20) return x; reject("too low"); }',
        "y ~ normal(checked(m), 1);",
        NODES,
    ),
    "void, inside for": (
        """void some_lp(real m, vector c) { for (k in 1:2) { if (c[k] > 0) return; }
        target += normal_lpdf(m | 0, 0.1); }""",
        "some_lp(m, c); y ~ normal(m, 1);",
        NODES,
    ),
    "of a vector": (
        """vector scaled(vector t, real m) { int k = 0;
        while (k < 5) { k += 1; if (k == 2) return m * t / k; } return t; }""",
        "y ~ normal(scaled(t, m), 1);",
        NODES * TIMES / 2,
    ),
    "in a density": (
        """real mine_lpdf(real y, real m) { int k = 0;
        while (k < 3) { k += 1; if (k == 2) return normal_lpdf(y | k * m, 1); } return 0; }""",
        "for (i in 1:N) y[i] ~ mine(m);",
        2 * NODES,
    ),
}


def model_with(function, statements):
    return slt.StanModel(
        f"""functions {{ {function} }}
        data {{ int N; vector[N] t; vector[2] c; vector[N] y; int on; }} parameters {{ real m; }}
        model {{ m ~ normal(0, 2); {statements} }}""",
        observed="y",
    )


def exact(mean):
    log_lik = stats.norm.logpdf(Y, mean).sum(axis=1)
    return Grid(stats.norm.logpdf(NODES, 0, 2), log_lik).free_energy()


@pytest.mark.parametrize("name", EARLY_RETURNS)
def test_an_early_return_needs_no_compile(name):
    *program, mean = EARLY_RETURNS[name]
    found = slt.free_energy(model_with(*program), DATA, seed=1)
    assert_agrees(found, exact(mean), mcse_below=0.02)
    assert found.warnings == ()


@pytest.mark.full
def test_an_early_return_passes_the_checks_on_cmdstan():
    model = model_with(LOOK_UP + EXTRA, "extra_lp(m, on);" + EARLY_RETURNS["inside while"][1])
    found = slt.free_energy(model, DATA, engine="cmdstan", seed=1)
    assert_agrees(found, exact(NODES * LEVELS), mcse_below=0.02)


@pytest.mark.parametrize("name", ["inside while", "void", "before a reject"])
def test_the_reference_does_not_share_a_fault_in_inlining(name, monkeypatch):
    monkeypatch.setattr(returns, "make_safe_to_inline", lambda source: source.text)
    function, statements, _ = EARLY_RETURNS[name]
    # A program that no worker holds yet.
    model = model_with(function, statements.replace("1);", "1.01);"))
    with refusing_to_compile(), pytest.raises(NeedsCompile):
        slt.free_energy(model, DATA, seed=1)


def test_a_wrong_gradient_is_caught(monkeypatch):
    right = engine._density
    monkeypatch.setattr(engine, "_density", lambda table: right(table * [1, 1.1]))
    with refusing_to_compile(), pytest.raises(NeedsCompile):
        slt.free_energy(model_with("", "y ~ normal(m, 1);"), DATA, seed=1)


@pytest.mark.parametrize(
    "seeds", [range(12), pytest.param(range(12, 100), marks=pytest.mark.full)], ids=["few", "more"]
)
def test_random_procedures_give_pythons_numbers(seeds):
    with refusing_to_compile():
        verdicts = [judging.judge_procedure(procedures.procedure(seed)) for seed in seeds]
    assert verdicts.count("right") > len(seeds) / 2


def test_the_reference_is_right_or_withheld():
    verdicts = [judging.judge_reference(procedures.procedure(seed)) for seed in range(100, 130)]
    assert verdicts.count("right") > 15


def test_a_wrong_constant_is_never_interpreted():
    # The interpreter multiplies a constant term by the length of `4:2`, which it takes as −1.
    assert judging.judge_reference(procedures.procedure(2727)) == "found wrong"
    with refusing_to_compile():
        assert judging.judge_procedure(procedures.procedure(2727)) == "left to CmdStan"


def test_an_index_is_not_blamed_for_a_rejection():
    with refusing_to_compile():
        assert judging.judge_procedure(procedures.procedure(5275)) == "left to CmdStan"


def density_at(level, statements):
    text = f"""data {{ int N; vector[N] y; matrix[N, 2] U; }} parameters {{ vector[2] b; real a; }}
        model {{ {statements} }}"""
    rng = np.random.default_rng(0)
    data = {"N": 500, "y": rng.normal(size=500), "U": rng.normal(size=(500, 2))}
    source = Source("switched", text, Optimiser(level))
    return np.column_stack(choice.verbatim_density(source, data, rng.uniform(-1, 2, (8, 3))))


@pytest.mark.parametrize(
    ("faster", "safer", "statements"),
    [
        (
            "usual",
            "unpartitioned",
            """vector[N] mu; vector[N] s; for (j in 1:N) { mu[j] = U[j] * b; s[j] = exp(a); }
            y ~ normal(mu, s);""",
        ),
        ("unpartitioned", "minimal", "for (j in 1:N) target += exp(a * b[1]) * y[j];"),
        (
            "minimal",
            "looped",
            """real m = 0; for (j in 1:3) { if (a > j - 1) continue; m = a + j; break; }
            y ~ normal(m, 1);""",
        ),
    ],
)
def test_each_level_of_the_optimiser_computes_otherwise(faster, safer, statements):
    """If it did not, the checks would compare the interpreter with itself."""
    assert (density_at(faster, statements) != density_at(safer, statements)).any()


def test_the_interpreter_knows_every_switch_that_we_set():
    folder = Path(importlib.util.find_spec("stanli").origin).parent / "_bin"
    library = b"".join(path.read_bytes() for path in folder.iterdir())
    for switch in set().union(*worker._SWITCHES.values()):
        assert switch.encode() + b"\0" in library, switch
