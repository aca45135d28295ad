"""The Gibbs sampler where it is hardest: spare components, real data, and long series."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn.datasets import load_iris, load_wine
from sklearn.metrics import adjusted_rand_score

import slt_stan as slt
from slt_stan.dataset import Dataset
from slt_stan.families.densities import markov, packing
from slt_stan.inference import balance, emptying, gibbs
from slt_stan.inference.effort import Budget, Effort
from slt_stan.inference.gibbs_chains import draw_sweeps
from slt_stan.inference.labels import Labelled
from slt_stan.inference.verdict import Judged
from tests.helpers import assert_agrees
from tests.oracles import class_sizes

pytestmark = pytest.mark.usefixtures("interpreted")

IRIS = {"y": load_iris().data}
# From benchmarks/mixture_reference.c, with errors of about 0.01.
OF_IRIS = {3: 290.671, 4: 291.970, 5: 294.081}


@pytest.mark.parametrize("concentration", [0.5, 2])
def test_empty_components_give_the_exact_cost_of_a_size(concentration):
    y = np.array([[1, 1, 1, 0]] * 3 + [[0, 0, 0, 1]] * 3 + [[1, 0, 1, 1], [0, 1, 0, 0]])
    density = slt.LatentClass(3, concentration=concentration).bind(Dataset({"y": y})).density
    rng = np.random.default_rng(1)
    found, _ = emptying.run(density, density.draw(64, rng), Effort(rng, Budget(10**6), 0.03))
    smaller, larger = (class_sizes.free_energy(y, k, concentration, 0.7) for k in (2, 3))
    assert_agrees(found.judged, larger - smaller, mcse_below=0.06)
    assert found.judged.doubts == ()


def test_chains_that_keep_their_empty_components_are_not_believed():
    stuck = np.repeat(np.arange(64)[:, None] < 20, 32, axis=1) * 1.0
    assert "seldom empty or fill" in emptying.Emptiness.of(stuck).judged.doubts[0]
    shuffled = np.random.default_rng(1).permuted(stuck, axis=0)
    found = emptying.Emptiness.of(shuffled)
    assert (found.cost, found.is_sound) == (pytest.approx(math.log(20 / 64)), True)


def test_a_bridge_gets_back_the_mass_of_the_empty_component_that_its_chains_left():
    y = np.repeat([[1] * 12, [0] * 12], 5, axis=0)
    two, three = (class_sizes.free_energy(y, k, 0.01, 0.7) for k in (2, 3))
    density = slt.LatentClass(3, concentration=0.01).bind(Dataset({"y": y})).density
    filled = np.tile(density.fit_to([np.array([[1, 0], [0, 0.5], [0, 0.5]])]), (8, 4, 1))
    found = emptying.restore(density, filled, Judged(three + 6, 0.05), Judged(two, 0.0))
    assert found.value == pytest.approx(three, abs=0.05)
    emptied = np.tile(density.fit_to([np.array([[1, 0], [0, 1], [0, 0]])]), (8, 4, 1))
    right = Judged(three, 0.05)
    assert emptying.restore(density, emptied, right, Judged(two, 0.0)) == right


def test_the_sizes_of_iris_have_the_references_free_energies():
    choice = slt.choose_size(slt.NormalMixture, IRIS, seed=1)
    assert (choice.size, choice.form) == (3, "separate full covariances")
    for size, exact in OF_IRIS.items():
        assert_agrees(choice.results[size], exact, 0.01, mcse_below=0.35)


def test_a_spare_size_by_itself_finds_the_sizes_below_it_and_has_a_fit():
    found = slt.free_energy(slt.NormalMixture(6), IRIS, seed=1, precision=0.4)
    assert found.attrs["estimator"] == "emptying"
    # A third spare component costs about as much as the second.
    assert OF_IRIS[5] + 1.5 < found.value < OF_IRIS[5] + 3.5
    shares = slt.clusters(found).shares
    assert shares[:3].sum() > 0.9


def test_chains_that_are_stuck_empty_do_not_make_a_needed_component_spare():
    """Two clusters of wines gain over 100 nats on one, whatever the chains show."""
    density = slt.NormalMixture(2).bind(Dataset({"y": load_wine().data})).density
    rng = np.random.default_rng(1)
    stuck = draw_sweeps(density, density.draw(64, rng), 8, rng)
    assert emptying.is_promising(density, stuck)
    chains = SimpleNamespace(latest=stuck, ends=stuck[:, -1], needs_settling=False)
    one = slt.free_energy(slt.NormalMixture(1), {"y": load_wine().data}, seed=1)
    below = Judged(one.value, one.mcse)
    assert gibbs._empty(density, chains, None, lambda _: below, Effort(rng, Budget(10**6))) is None


def test_a_chain_that_the_proposal_cannot_reach_does_not_draw_the_others_to_it():
    rng = np.random.default_rng(1)
    region = np.repeat([0, 1], [1000, 24])
    of_chains = rng.normal(np.where(region, 1700, 0.5))
    of_proposal = rng.normal(np.where(region, -800, -0.5))
    weights = balance.compute_weights(of_chains, region, of_proposal, region)
    assert weights[region == 0].mean() == pytest.approx(1, abs=0.05)


def test_a_poor_bridge_is_believed_only_where_the_empty_components_agree():
    poor = Judged(10.0, 0.3, (emptying.STUCK,))
    assert gibbs._corroborate(poor, Judged(10.5, 0.2)) == Judged(10.25, 0.5)
    for far in (Judged(10.9, 0.2), Judged(12.0, 2.0)):
        assert gibbs._corroborate(poor, far) == poor


def measure_crabs(seed):
    """Five lengths that grow with a crab's size, and two groups that differ only in shape."""
    rng = np.random.default_rng(seed)
    group = np.arange(160) % 2
    shape = np.outer(group, [0.09, 0, 0, -0.09, 0]) + rng.normal(0, 0.015, (160, 5))
    return np.exp(3 + rng.normal(0, 0.4, (160, 1)) + shape), group


@pytest.mark.parametrize("variance", ["shared", "separate"])
def test_groups_that_differ_along_a_minor_axis_are_found(variance):
    y, group = measure_crabs(1)
    for seed in (1, 2):
        found = slt.free_energy(
            slt.NormalMixture(2, variance=variance), {"y": np.log(y)}, seed=seed
        )
        assert adjusted_rand_score(group, slt.clusters(found).labels) > 0.95


def test_lengths_that_grow_in_proportion_all_get_their_logs():
    choice = slt.choose_size(slt.NormalMixture, {"y": measure_crabs(2)[0]}, seed=1)
    assert (choice.size, choice.form.count("the log of")) == (2, 5)


def test_sweeps_move_the_variances_of_closely_correlated_columns():
    density = slt.NormalMixture(1).bind(Dataset({"y": np.log(measure_crabs(1)[0])})).density
    rng = np.random.default_rng(1)
    draws = draw_sweeps(density, density.starts(32, rng), 24, rng)
    before, after = (density.layout.split(draws[:, k])["noise_variance"] for k in (-5, -1))
    # The log of a variance from n rows has a posterior sd of about √(2 / n).
    assert np.all((after - before).std(axis=0) > 0.8 * math.sqrt(2 / 160))


@pytest.mark.full
def test_wines_need_no_size_beyond_their_first_spare_one():
    choice = slt.choose_size(slt.NormalMixture, {"y": load_wine().data}, seed=3)
    assert (choice.size, list(choice.results)) == (3, [1, 2, 3, 4])
    assert choice.results[3].warnings == ()


@settings(max_examples=10)
@given(st.integers(0, 10**6))
def test_precisions_are_a_change_of_variables(seed):
    density = slt.NormalMixture(2).bind(Dataset({"y": IRIS["y"][:, :3]})).density
    size, precisions = density.layout.dimension, density.precisions()
    x = np.random.default_rng(seed).normal(-1, 1.5, (1, size))
    y, log_slope = precisions.forward(x)
    assert precisions.backward(y) == pytest.approx(x)
    up, down = (precisions.backward(y + step * np.eye(size)) for step in (1e-6, -1e-6))
    assert np.linalg.slogdet((up - down) / 2e-6)[1] == pytest.approx(-log_slope[0], abs=1e-5)
    up, down = (density.prior(end)[0] - precisions.forward(end)[1] for end in (up, down))
    score = precisions.score(x, density.prior(x)[1])[0]
    assert score == pytest.approx((up - down) / 2e-6, abs=1e-4, rel=1e-5)


@settings(max_examples=10, deadline=None)
@given(st.lists(st.integers(2, 60), min_size=1, max_size=4), st.integers(0, 10**6))
def test_a_series_that_is_cut_into_pieces_has_the_same_density_and_paths(lengths, seed):
    rng = np.random.default_rng(seed)
    lengths = [*lengths, 30]
    data = {"y": rng.normal(size=sum(lengths)), "sequence": np.repeat(range(len(lengths)), lengths)}
    whole = slt.HiddenMarkov(3).bind(Dataset(data)).density
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packing, "_LONGEST_UNCUT", 5)
        patch.setattr(markov, "_SIDE_BY_SIDE", 2)
        cut = slt.HiddenMarkov(3).bind(Dataset(data)).density
    assert cut._groups[-1]._packing.links
    x = rng.normal(0, 0.7, (3, whole.layout.dimension))
    for ours, theirs in zip(cut.likelihood(x), whole.likelihood(x), strict=True):
        assert ours == pytest.approx(theirs, abs=1e-8)
    assert next(cut.log_liks(x)) == pytest.approx(next(whole.log_liks(x)))
    assert cut.memberships(x) == pytest.approx(whole.memberships(x))
    raw = cut.layout.split(np.repeat(x[:1], 400, axis=0))
    slopes = cut.emission.slopes(raw)[0]
    drawn = cut._allocate(raw, slopes, rng)[1]["transition"]
    expected = whole._e_step(raw, slopes)[2]["transition"][0]
    assert (abs(drawn.mean(axis=0) - expected) < 5 * stats.sem(drawn) + 0.02).all()


def test_the_smaller_size_is_estimated_once(monkeypatch):
    """Each request takes the next size down, so a second would get the wrong one."""
    asked = []

    def smaller(effort):
        asked.append(effort)
        return Judged(1e6, 0.1)

    monkeypatch.setattr(gibbs.GibbsChains, "is_lost", True)
    monkeypatch.setattr(emptying, "is_promising", lambda *_: True)
    monkeypatch.setattr("slt_stan.inference.gibbs_chains._SLOW_RATE", 1)
    density = slt.NormalMixture(2).bind(Dataset(IRIS)).density
    effort = Effort(np.random.default_rng(1), Budget(10**4), 0.3)
    target = Labelled(density, density.layout.dimension)
    gibbs.estimate(target, effort, smaller=smaller, checks_bridge=True)
    assert len(asked) == 1
