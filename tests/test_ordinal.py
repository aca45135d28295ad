"""Ordinal items of a factor model: their correlations, their likelihood and their free energy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.special import ndtri

import slt_stan as slt
from slt_stan.dataset import Dataset, as_table
from slt_stan.families.ordinal import Ordinal, why_not
from tests import misfits
from tests.oracles import ordinal

pytestmark = pytest.mark.usefixtures("interpreted")

TWO = [[0.8, 0], [0.2, 0.7]] * 3


def of(y, weights=None):
    return Ordinal.of(as_table("y", y, True), np.ones(len(y)) if weights is None else weights)


@settings(max_examples=15, deadline=None)
@given(st.floats(-0.9, 0.9), st.floats(-1, 1))
def test_a_table_of_exact_chances_gives_back_its_correlation(correlation, shift):
    edges = np.array([-9, -0.5, 0.7, 9]), np.array([-9, shift, 9])
    normal = stats.multivariate_normal(cov=[[1, correlation], [correlation, 1]])
    below = normal.cdf(np.stack(np.meshgrid(*edges, indexing="ij"), axis=2))
    people = (1e7 * np.diff(np.diff(below, axis=0), axis=1)).round().ravel()
    rows = of(np.indices((3, 2)).reshape(2, -1).T, people).patterns.rows
    assert (rows.T @ rows)[0, 1] / people.sum() == pytest.approx(correlation, abs=1e-3)


def test_expectation_propagation_gives_the_likelihood_that_a_grid_does():
    rng = np.random.default_rng(1)
    y = misfits.skewed_items(rng, 200, TWO).mask(rng.uniform(size=(200, 6)) < 0.1)
    loadings = np.array(TWO)
    uniqueness = 1 - (loadings**2).sum(axis=1)
    shares = (y[item].value_counts(normalize=True).sort_index().cumsum() for item in y)
    exact = ordinal.Model(y.to_numpy(), 2).log_lik(
        [ndtri(each.to_numpy()[None, :-1]) for each in shares],
        (loadings / np.sqrt(uniqueness)[:, None])[None],
    )
    # Strong loadings and skewed items are its worst case, where it is 0.004 low for each person.
    assert of(y).compute_log_lik(loadings, uniqueness) == pytest.approx(exact[0], abs=0.005 * 200)


def test_a_measurement_beside_ordinal_items_keeps_its_density():
    rng = np.random.default_rng(1)
    y = np.c_[rng.normal(50, 7, 90), np.arange(90) % 3]
    exact = stats.norm.logpdf(y[:, 0], y[:, 0].mean(), y[:, 0].std()).sum() - 90 * np.log(3)
    model = slt.FactorModel(0, ordinal=True)
    assert model.maximum_log_lik(Dataset({"y": y}), 1) == pytest.approx(exact, abs=1e-3)
    assert model.n_parameters(Dataset({"y": y})) == 4


@pytest.mark.parametrize(("factors", "allowed"), [(0, 0.1), (1, 2)])
def test_the_free_energy_is_near_the_exact_one_and_says_that_it_is_approximate(factors, allowed):
    y = misfits.skewed_items(np.random.default_rng(1), 300, [[0.8]] * 6).clip(2, 4)
    found = slt.free_energy(slt.FactorModel(factors, ordinal=True), {"y": y}, seed=1)
    exact, error = ordinal.free_energy(y, factors, draws=2000, rounds=8)
    assert abs(found.value - exact) < allowed + 4 * np.hypot(error, found.mcse) < allowed + 0.2
    assert "approximated" in found.notes[0]


def test_the_stand_in_has_the_stan_programs_density_and_gradient():
    y = misfits.skewed_items(np.random.default_rng(1), 100, TWO)
    posterior = slt.FactorModel(2, ordinal=True).bind(Dataset({"y": y}))
    program, density = posterior.program, posterior.density
    stan = program.choose("stanli").engine.bind(program.source, program.data_at(1.0), 1, 1)
    x = np.random.default_rng(1).normal(0, 0.7, (5, density.layout.dimension))
    (value, gradient), prior, likelihood = stan.density(x), density.prior(x), density.likelihood(x)
    assert np.ptp(value - prior[0] - likelihood[0]) < 1e-8
    assert gradient == pytest.approx(prior[1] + likelihood[1], abs=1e-8)


def test_the_loadings_are_those_of_the_normal_variables_and_there_is_no_loo():
    data = Dataset({"y": misfits.skewed_items(np.random.default_rng(1), 2000)})
    model = slt.FactorModel(1, ordinal=True)
    fit = slt.sample(model, data, seed=1, iter_sampling=250)
    found = slt.loadings(fit).summary
    assert (abs(found["mean"] - 0.8) < 4 * found["sd"]).all()
    assert found["sd"].max() < 0.03
    with pytest.raises(slt.InputError, match="polychoric"):
        slt.loo(fit)
    replica = model.replica(data, 1, np.random.default_rng(1))["y"]
    assert np.corrcoef(replica.T) == pytest.approx(data["y"].corr().to_numpy(), abs=0.1)


def test_items_that_cannot_be_ordinal_are_refused_or_taken_as_numbers():
    rng = np.random.default_rng(1)
    with pytest.raises(slt.InputError, match="No column of y has at most 11"):
        slt.FactorModel(1, ordinal=True).bind(Dataset({"y": rng.normal(size=(50, 3))}))
    with pytest.raises(slt.InputError, match="thresholds in place of a mean"):
        slt.FactorModel(1, ordinal=True, mean=False)
    y = misfits.skewed_items(rng, 100).astype(float)
    y.iloc[:50, 0] = y.iloc[50:, 1] = np.nan
    with pytest.raises(slt.InputError, match="both 'q0' and 'q1'"):
        slt.FactorModel(1, ordinal=True).bind(Dataset({"y": y}))
    assert slt.choose_size(slt.FactorModel, {"y": y}, [0], seed=1).form.startswith("numbers")


@pytest.mark.parametrize("asked", [[4, 5], [2, 3, 4], [1, 5]])
def test_items_that_follow_from_an_answer_are_taken_as_numbers(asked):
    rng = np.random.default_rng(1)
    z = 0.7 * rng.normal(size=(1000, 1)) + 0.7 * rng.normal(size=(1000, 6))
    y = 1.0 + np.digitize(z, [-1.2, -0.4, 0.4, 1.2])
    by_chance = np.where(rng.uniform(size=y.shape) < 0.3, np.nan, y)
    assert why_not(as_table("y", by_chance, True), np.ones(1000)) == ""
    y[~np.isin(y[:, 0], asked), 3:] = np.nan
    assert "unlike the others" in why_not(as_table("y", y, True), np.ones(1000))


def test_a_measurement_keeps_its_units_and_the_two_likelihoods_are_not_compared():
    rng = np.random.default_rng(1)
    data = {"y": np.c_[rng.normal(50, 7, 300), np.arange(300) % 3, np.arange(300) < 1]}
    models = {flag: slt.FactorModel(0, ordinal=flag) for flag in (True, False)}
    posterior = slt.sample(models[True], data, seed=1, iter_sampling=250)["posterior"]
    found = [posterior[name][..., 0].mean() for name in ("mean", "noise_sd")]
    assert found == pytest.approx([data["y"][:, 0].mean(), data["y"][:, 0].std()], abs=0.15)
    with pytest.raises(slt.InputError, match="densit"):
        slt.select(models, data, seed=1)
    for _ in range(10):  # one person gives the last item's rarer answer
        replica = models[True].replica(Dataset(data), 1, rng)
        assert models[True].bind(Dataset(replica)).standardised.centre[0] == pytest.approx(
            50, abs=3
        )
