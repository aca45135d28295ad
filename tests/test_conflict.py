"""Plain models whose mass is not where chains first go: far modes, and heavy tails."""

import numpy as np
import pytest
from scipy import special, stats

import slt_stan as slt
from tests.helpers import PROGRAMS, assert_agrees
from tests.oracles import conflict
from tests.oracles.grid import midpoints

pytestmark = pytest.mark.usefixtures("interpreted")

FULL = pytest.mark.full
NARROW = conflict.regression()


def model_of(case):
    return slt.StanModel(PROGRAMS / f"{case.program}.stan", observed="y")


def assert_right(case, **options):
    found = slt.free_energy(model_of(case), case.data, seed=1, **options)
    assert found.warnings == ()
    assert_agrees(found, case.free_energy, mcse_below=0.05)
    return found


@pytest.mark.parametrize(
    "method", ["auto", "population", pytest.param("bridge", marks=FULL), "ladder"]
)
def test_every_method_finds_the_mode_at_the_datas_own_values(method):
    assert NARROW.free_energy == pytest.approx(162.599, abs=5e-4)
    found = assert_right(NARROW, method=method)
    assert found.fit["posterior"]["a"].min() > 145


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: conflict.regression(40, 60, 1000, 50), id="40 slopes"),
        pytest.param(lambda: conflict.regression(level=171), id="both modes hold mass"),
        pytest.param(lambda: conflict.regression(0, 30, 1e6, 2e4), id="large units", marks=FULL),
        pytest.param(lambda: conflict.clumps(3, 45, 0.8), id="three rough axes", marks=FULL),
        pytest.param(lambda: conflict.clumps(8, 10), id="eight rough axes", marks=FULL),
        pytest.param(lambda: conflict.crossed(None, 300, 0, 1), id="in a hierarchy", marks=FULL),
    ],
)
def test_far_modes(make):
    assert_right(make())


@FULL
@pytest.mark.parametrize("regular", [45, 400])
def test_a_valley_on_one_axis_shows_among_many_regular_ones(regular):
    case = conflict.clumps(1, regular)
    assert_right(case, inits={"m": [10]})
    options = {"seed": 1, "iter_sampling": 200, "inits": {"m": [10]}}
    fit = slt.sample(model_of(case), case.data, sampler="nuts", **options)
    assert "never visit" in fit.attrs["warnings"]
    mended = slt.sample(model_of(case), case.data, **options)
    assert "never visit" not in mended.attrs["warnings"]
    assert (mended["posterior"]["m"] > 15).mean() > 0.9


@FULL
def test_heavy_tailed_noise_under_a_narrow_prior(program):
    model = program(
        """data { int N; vector[N] y; } parameters { real a; real<lower=0> s; }
        model { a ~ normal(0, 10); s ~ cauchy(0, 5); y ~ student_t(4, a, s); }"""
    )
    y, (a, s) = NARROW.data["y"], np.ix_(midpoints(147, 153, 300), midpoints(0.2, 4, 300))
    terms = sum(stats.t.logpdf(v, 4, a, s) for v in y)
    terms += stats.norm.logpdf(a, 0, 10) + stats.halfcauchy.logpdf(s, 0, 5)
    exact = -special.logsumexp(terms, b=6 * 3.8 / 300**2)
    assert_agrees(slt.free_energy(model, {"N": 30, "y": y}, seed=1), exact, mcse_below=0.02)


def test_the_search_starts_from_inits(program):
    """The second mode is a needle, to which nothing else points."""
    model = program(
        """data { vector[3] y; } parameters { vector[3] b; } model { b ~ normal(0, 3);
        target += log_mix(0.5, normal_lpdf(y | b, 0.001), normal_lpdf(y | b + [3, -5, 1]', 1)); }"""
    )
    y = np.array([1.0, -2, 2])
    each = [stats.norm.logpdf(y, m, np.hypot(3, s)).sum() for m, s in [(0, 0), ([3, -5, 1], 1)]]
    inits = [{"b": y}, {"b": -y}, {"b": -y}, {"b": -y}]
    found = slt.free_energy(model, {"y": y}, seed=1, inits=inits)
    assert_agrees(found, -special.logsumexp(each, b=0.5), mcse_below=0.02)


def test_chains_that_miss_it_say_so_and_the_remedy_works():
    model, options = (
        model_of(NARROW),
        {"seed": 1, "iter_sampling": 500, "inits": {"a": 0, "s": 150}},
    )
    fit = slt.sample(model, NARROW.data, sampler="nuts", **options)
    assert any("never visit a mode that holds about 100%" in w for w in slt.loo(fit).warnings)
    from_those = slt.free_energy(model, NARROW.data, fit=fit, seed=1)
    assert "never visit" in from_those.warnings[0]
    assert_agrees(from_those, NARROW.free_energy, mcse_below=0.15)
    crossed = slt.sample(model, NARROW.data, **options)
    assert crossed["posterior"]["a"].min() > 145
    # At WBIC's temperature the mass is where the chains are.
    hot = slt.wbic(slt.sample(model, NARROW.data, inv_temp="wbic", **options))
    assert hot.warnings == ()
    assert_agrees(hot, NARROW.grid(1 / np.log(30)), mcse_below=0.3)


def test_wbic_from_a_free_energy_is_of_the_right_mode_and_sampled_only_on_request():
    case = conflict.regression(n=300, level=100)
    results = {"only": slt.free_energy(model_of(case), case.data, seed=1)}
    assert "wbic" not in slt.compare(results)
    by_wbic = slt.compare(results, criterion="wbic").loc["only", ["wbic", "wbic_mcse"]]
    assert_agrees(slt.Estimate(*by_wbic), case.grid(1 / np.log(300)), mcse_below=0.5)
    assert slt.compare(results).loc["only", "wbic"] == by_wbic["wbic"]


def test_a_missed_copy_of_a_mode_is_no_cause_for_a_warning(program):
    model = program(
        """data { int N; vector[N] y; } parameters { real a; }
        model { a ~ normal(0, 3); y ~ normal(a^2, 1); }"""
    )
    data = {"N": 30, "y": NARROW.data["y"] - 141}
    fit = slt.sample(model, data, seed=1, iter_sampling=1000, inits={"a": 3})
    assert fit["posterior"]["a"].min() > 0
    assert slt.waic(fit).warnings == ()


@pytest.mark.parametrize("method", ["auto", pytest.param("population", marks=FULL)])
def test_a_scale_with_few_groups_keeps_its_tail(method):
    assert_right(conflict.crossed(), method=method)


@FULL
@pytest.mark.parametrize("centred", [0, 1])
def test_penicillin(public_data, centred):
    case = conflict.penicillin(public_data("penicillin"), centred)
    assert case.free_energy == pytest.approx(174.614, abs=5e-4)
    assert_right(case)
