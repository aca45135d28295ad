"""The free energy and WBIC across modes."""

import pickle

import numpy as np
import pytest
from matplotlib import pyplot
from scipy import special, stats

import slt_stan as slt
from slt_stan.inference import constants, peaks, proposals, verdict
from slt_stan.inference.effort import Budget, Effort
from slt_stan.inference.exploration import explore
from slt_stan.inference.mixture import Mixture
from slt_stan.inference.target import Target
from tests.helpers import PROGRAMS, assert_agrees, python
from tests.oracles import conjugate, modes
from tests.oracles.grid import midpoints

FULL = pytest.mark.full


def model_of(case):
    return slt.StanModel(PROGRAMS / f"{case.program}.stan", observed="y")


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: modes.sine(600), id="thin basins"),
        pytest.param(modes.spike, id="spike"),
        pytest.param(modes.coins, id="coins"),
        pytest.param(modes.plateaus, id="plateaus"),
        pytest.param(modes.mostly_zero, id="mostly zero"),
        pytest.param(modes.components, id="unordered labels", marks=FULL),
        pytest.param(modes.swiss_francs, id="Swiss francs", marks=FULL),
        pytest.param(lambda: modes.two_modes(30), id="30 dimensions", marks=FULL),
        pytest.param(lambda: modes.hidden_mode(10), id="no mirror image", marks=FULL),
    ],
)
def test_hard_posteriors(make, interpreted):
    case = make()
    found = slt.free_energy(model_of(case), case.data, seed=1)
    assert found.warnings == ()
    assert_agrees(found, case.free_energy, mcse_below=0.05)


@pytest.mark.parametrize(("components", "variance"), modes.GALAXIES)
def test_the_galaxies(public_data, components, variance):
    model = slt.NormalMixture(components, variance=variance, **modes.GALAXY_PRIORS)
    found = slt.free_energy(model, modes.corrected_galaxies(public_data("galaxies")), seed=1)
    assert_agrees(found, modes.GALAXIES[components, variance], 0.01, mcse_below=0.02)
    assert (found.fit["posterior"]["mean"].diff("component") > 0).all()


@pytest.fixture(scope="module")
def two_modes():
    case = modes.two_modes(4)
    return case, slt.free_energy(model_of(case), case.data, seed=1)


def test_the_posterior_weighs_its_modes_rightly(two_modes):
    case, found = two_modes
    assert_agrees(found, case.free_energy, mcse_below=0.02)
    assert len(found.modes) == 2
    assert_agrees(
        slt.Estimate(*found.modes.loc[1, ["mass", "mass_mcse"]]), 10 / 11, mcse_below=0.01
    )
    in_narrow = found.fit["posterior"]["theta"].values @ case.data["y"] > 0
    assert (in_narrow == (found.fit["sample_stats"]["mode"] == 1)).all()
    left, right = slt.plots.modes(found)
    assert [bar.get_height() for bar in left.patches] == list(found.modes["mass"])
    assert right.get_xlabel().startswith("theta[")
    pyplot.close("all")


def test_a_saved_or_pickled_result_keeps_its_estimate_method_and_posterior(two_modes, tmp_path):
    _, found = two_modes
    copy = pickle.loads(pickle.dumps(found))
    found.save(tmp_path / "result.nc")
    opened = slt.open_ladder(tmp_path / "result.nc")
    assert opened.attrs["format_version"] == 2
    for other in (opened.free_energy(), copy):
        assert (other, other.method) == (found, "population")
        assert other.fit["posterior"].equals(found.fit["posterior"])
        assert other.modes.equals(found.modes)
        assert other.ladder.curve().equals(found.ladder.curve())


@FULL
def test_wbic_across_modes_and_the_warning_that_points_to_it():
    case = modes.sine()
    model, beta = model_of(case), 1 / np.log(60)
    fit = slt.sample(model, case.data, inv_temp="wbic", sampler="population", seed=1)
    assert slt.wbic(fit).warnings == ()
    assert_agrees(slt.wbic(fit), case.grid(beta), mcse_below=0.15)
    slope = (case.grid(beta) - case.grid(1.5 * beta)) / (1 / beta - 1 / (1.5 * beta))
    assert_agrees(slt.rlct(fit), slope, mcse_below=0.1)
    brief = {"chains": 8, "iter_warmup": 200, "iter_sampling": 200}
    chains = slt.sample(model, case.data, seed=1, sampler="nuts", **brief)
    assert 'sampler="population"' in slt.waic(chains).warnings[0]


def test_one_core_gives_the_numbers_of_two(two_modes):
    case, found = two_modes
    assert slt.free_energy(model_of(case), case.data, seed=1, parallel_chains=1) == found


@FULL
def test_populations_on_cmdstan(regression):
    data, _ = conjugate.simulate(20, seed=1)
    found = slt.free_energy(regression, data, seed=1, method="population", engine="cmdstan")
    assert_agrees(found, conjugate.Regression(data).free_energy(), mcse_below=0.02)
    assert found.fit.attrs["engine"] == "cmdstan"
    assert_agrees(slt.waic(found.fit), conjugate.Regression(data).waic(), mcse_below=0.2)


@pytest.mark.parametrize("method", ["auto", pytest.param("population", marks=FULL)])
def test_the_limits_keep_their_meaning(regression, method):
    data, _ = conjugate.simulate(200, seed=1)
    assert slt.free_energy(regression, data, seed=1, precision=0.0015, method=method).mcse <= 0.0015
    short = slt.free_energy(
        regression, data, seed=1, precision=0.001, max_draws=40_000, max_rungs=4, method=method
    )
    assert len(short.ladder.rungs) <= 4
    assert "Raise max_draws" in " ".join(short.warnings)


def test_progress_shows_the_estimate():
    done = python(
        "import sys, time, slt_stan.progress as p; sys.modules['ipykernel'] = sys\n"
        "with p.bar('F', unit='draws') as advance:\n"
        "    p.show_estimate(12.34, 0.05); time.sleep(1.1); advance(1)"
    )
    assert "now 12.34 ± 0.05" in done.stderr


class Normal(Target):
    """A target that needs no Stan: a standard normal prior, and one observation of each value."""

    def __init__(self, claimed_constant):
        self.claimed_constant = claimed_constant

    def prior(self, x):
        return -0.5 * (x**2).sum(axis=1), -x

    def joint(self, x):
        return self.prior(x)[0] + stats.norm.logpdf(2, x, 0.2).sum(axis=1), (2 - x) / 0.04 - x

    def prior_draws(self, chains, draws, rng):
        return rng.normal(size=(chains, draws, 3))

    def log_prior_constant(self):
        return self.claimed_constant


def judged(target):
    effort = Effort(np.random.default_rng(1), Budget(10**6))
    ratio = constants.prepare_ratio(explore(target, 1.0, effort), 0.0, effort)
    estimates, _ = constants.by_populations(ratio, effort)
    return verdict.choose_estimate([estimate.judged for estimate in estimates], effort.precision)[1]


def test_the_two_estimates_check_each_other():
    sound = judged(Normal(1.5 * np.log(2 * np.pi)))
    assert_agrees(sound, -3 * stats.norm.logpdf(2, 0, np.sqrt(1.04)), mcse_below=0.02)
    assert sound.doubts == ()
    assert "Two estimates disagree" in judged(Normal(0.0)).doubts[0]


def test_of_two_sound_estimates_that_disagree_the_lower_is_shown():
    bridged, rungs = verdict.Judged(10.59, 0.01), verdict.Judged(6.85, 0.04)
    assert verdict.choose_estimate([bridged, rungs], 0.05) == (1, rungs)
    assert verdict.choose_estimate([rungs, bridged], 0.05) == (0, rungs)
    place, shown = verdict.choose_estimate([bridged, rungs.with_doubts("unsound")], 0.05)
    assert place == 0
    assert "Two estimates disagree" in shown.doubts[0]


@FULL
def test_more_modes_than_any_proposal_holds(program):
    """Each of 2⁶ has its own height, so none is a copy."""
    model = program(
        """data { vector[6] y; } parameters { vector[6] b; }
        model { b ~ normal(0.1, 2); y ~ normal(square(b), 0.3); }"""
    )
    y, b = np.linspace(3, 6, 6), midpoints(-4, 4, 8000)[:, None]
    terms = stats.norm.logpdf(b, 0.1, 2) + stats.norm.logpdf(y, b**2, 0.3)
    found = slt.free_energy(model, {"y": y}, seed=1, precision=0.1)
    assert found.warnings == ()
    assert_agrees(found, -special.logsumexp(terms, axis=0, b=0.001).sum(), mcse_below=0.1)


@FULL
def test_a_family_is_judged_as_any_other_model_is():
    data, _ = slt.truths.LatentClassTruth([0.6, 0.4], [[0.8] * 12, [0.3] * 12]).simulate(200, 1)
    found = slt.free_energy(slt.LatentClass(6), data, seed=1, max_draws=4000, iter_sampling=64)
    assert any("short of the 0.05 asked for" in text for text in found.warnings)
    longer = slt.free_energy(slt.LatentClass(6), data, seed=2, precision=0.2)
    assert_agrees(found, longer.value, longer.mcse)


@pytest.mark.parametrize("seed", range(5))
def test_a_climb_finds_the_mass_of_any_normal(seed):
    rng = np.random.default_rng(seed)
    root = rng.normal(size=(6, 6)) * 10 ** rng.uniform(0, 2, 6)
    precision, mean = root @ root.T + np.eye(6), rng.normal(size=6)

    def density(x):
        return -0.5 * np.vecdot((x - mean) @ precision, x - mean), (mean - x) @ precision

    ends = peaks.optimise(density, rng.normal(size=(5, 6)), np.ones(6))
    (peak,) = peaks.find_distinct(density, ends.optima, np.ones(6))
    assert peak.log_mass == pytest.approx(
        -0.5 * np.linalg.slogdet(precision / 2 / np.pi)[1], abs=1e-2
    )


def test_a_proposal_gains_a_part_only_for_a_tail_that_outlasts_it():
    rng = np.random.default_rng(1)
    proposal = Mixture(np.ones(1), np.zeros((1, 10)), np.eye(10)[None])
    x = rng.normal(size=(500, 10))

    def normal(x):
        return stats.norm.logpdf(x).sum(axis=1), -x

    def long_on_the_left(x):
        return stats.norm.logpdf(x[:, 1:]).sum(axis=1) + x[:, 0] - np.exp(x[:, 0]), -x

    assert proposals.with_tails(normal, proposal, x) is proposal
    x[:, 0] = np.log(rng.exponential(size=500))
    (tail,) = proposals.with_tails(long_on_the_left, proposal, x).mean[1:]
    assert tail[0] < -4
    assert not tail[1:].any()
