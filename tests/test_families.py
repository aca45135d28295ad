"""The families with a NumPy density: against exact integrals, against Stan, and on bad input."""

import itertools

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import slt_stan as slt
from slt_stan import truths
from slt_stan.dataset import Dataset
from slt_stan.inference.labels import Labelled
from tests.helpers import assert_agrees, totals
from tests.oracles import families

pytestmark = pytest.mark.usefixtures("interpreted")

HALVES = [0.5, 0.5]
TILTED = truths.NormalMixtureTruth(
    HALVES, [[-2, 0, 1], [2, 1, 0]], correlations=[[1, 0.5, 0], [0.5, 1, 0.2], [0, 0.2, 1]]
)
COUNTS = truths.PoissonMixtureTruth(HALVES, [[2, 1], [7, 3]], exposure_spread=0.5)
ANSWERS = truths.LatentClassTruth(
    HALVES, [[[0.7, 0.2, 0.1], [0.1, 0.3, 0.6]]] * 2 + [[[0.8, 0.2], [0.3, 0.7]]] * 2, missing=0.1
)
SERIES = truths.HiddenMarkovTruth([[0.9, 0.1], [0.2, 0.8]], [-1, 2], sequences=3)
UNITS = truths.TanhNetworkTruth([[2, 1], [-1, 0]], [[1, 0], [1, 2]], noise_sd=0.3)
FACTORS = truths.FactorModelTruth([[1], [2], [1], [-1]])
MODELS = [
    (slt.NormalMixture(3, covariance="diagonal", noise_prior="fixed"), TILTED),
    (slt.NormalMixture(2, noise_sd=1), TILTED),
    (slt.NormalMixture(2, covariance="diagonal", variance="shared"), TILTED),
    (slt.NormalMixture(2, covariance="full"), TILTED),
    (slt.NormalMixture(3, covariance="full", variance="shared", noise_prior=(2, 1)), TILTED),
    (slt.PoissonMixture(3, concentration=0.5), COUNTS),
    (slt.LatentClass(3, answer_concentration=2), ANSWERS),
    (slt.HiddenMarkov(3), SERIES),
    (slt.TanhNetwork(2, bias=False), UNITS),
    (slt.TanhNetwork(2, bias=True, noise_sd=1), UNITS),
    (slt.FactorModel(2), FACTORS),
    (slt.PoissonMixture(1), COUNTS),
    (slt.LatentClass(1), ANSWERS),
    (slt.HiddenMarkov(1), SERIES),
    (slt.TanhNetwork(0, bias=False), UNITS),
    (slt.FactorModel(0, mean=False), FACTORS),
]
each_model = pytest.mark.parametrize(
    ("model", "truth"), MODELS, ids=[f"{type(m).__name__}-{k}" for k, (m, _) in enumerate(MODELS)]
)


def bound(model, truth, n=30):
    return model.bind(Dataset(truth.simulate(n, seed=1).data))


@pytest.mark.parametrize("name", families.CASES)
def test_the_free_energy_is_the_exact_integral(name):
    model, data, exact = families.CASES[name]()
    found = slt.free_energy(model, data, seed=1)
    assert_agrees(found, exact, mcse_below=0.05)
    assert found.warnings == ()


@pytest.mark.parametrize("make", [families.poisson, families.tilted, families.network])
def test_stans_own_chains_bridge_to_it_whatever_their_labels(make):
    model, data, exact = make()
    fit = slt.sample(model, data, seed=1, sampler="nuts", iter_warmup=300, iter_sampling=1000)
    assert fit.attrs["sampler"] == "nuts"
    assert_agrees(slt.free_energy(model, data, fit=fit, seed=1), exact, mcse_below=0.1)


@pytest.mark.full
@pytest.mark.parametrize("make", [families.classes, families.states])
def test_the_ladder_agrees_on_both_engines(make):
    model, data, exact = make()
    for engine in ("stanli", "cmdstan"):
        found = slt.free_energy(model, data, seed=1, method="ladder", engine=engine)
        assert_agrees(found, exact, mcse_below=0.06)


@each_model
def test_a_numpy_density_has_its_stan_programs_density_and_gradient(model, truth):
    posterior = bound(model, truth)
    program, numpy_density = posterior.program, posterior.density
    stan = program.choose("stanli").engine.bind(program.source, program.data_at(0.4), 1, 1)
    x = np.random.default_rng(1).normal(0, 0.7, (20, numpy_density.layout.dimension))
    (value, gradient), prior, likelihood = (
        stan.density(x),
        numpy_density.prior(x),
        numpy_density.likelihood(x),
    )
    assert np.ptp(value - prior[0] - 0.4 * likelihood[0]) < 1e-8
    assert gradient == pytest.approx(prior[1] + 0.4 * likelihood[1], abs=1e-8)
    outputs = stan.outputs(x)
    assert outputs["total_log_lik"] + program.log_jacobian == pytest.approx(likelihood[0])
    fitted = posterior.to_variables({name: values[None] for name, values in outputs.items()})
    fitted = {name: variable.values[0] for name, variable in fitted.items()}
    assert numpy_density.layout.unconstrain(posterior.to_parameters(fitted)) == pytest.approx(x)
    terms = np.hstack(list(posterior.compute_terms(fitted, 0, None)))
    assert terms.sum(axis=1) == pytest.approx(likelihood[0])


@each_model
def test_a_numpy_densitys_draws_are_of_its_prior_with_or_without_a_labelling(model, truth):
    """Under its own density, a score has mean 0, and its product with the position has mean −1."""
    numpy_density, rng = bound(model, truth).density, np.random.default_rng(1)
    plain = Labelled(numpy_density, numpy_density.layout.dimension)
    for target in (plain, plain.fit_labels(numpy_density.draw(400, rng))):
        (x,) = target.prior_draws(1, 4000, rng)
        score = target.prior(x)[1]
        values = np.hstack([score, score * (x - x.mean(axis=0)) + 1])
        assert (np.abs(values.mean(axis=0)) < 4.5 * stats.sem(values)).all()


@settings(max_examples=15)
@given(st.integers(0, 10**6), st.sampled_from([0, 5, 7, 8]))
def test_a_labelling_only_shares_the_prior_out_among_the_copies(seed, which):
    numpy_density, rng = bound(*MODELS[which]).density, np.random.default_rng(seed)
    x, count = numpy_density.draw(1, rng), MODELS[which][0].size
    target = Labelled(numpy_density, x.shape[1]).fit_labels(numpy_density.draw(100, rng))
    orders = np.array(list(itertools.permutations(range(count))))
    copies = numpy_density.relabel(np.repeat(x, len(orders), axis=0), orders)
    if numpy_density.is_mirrored:
        signs = np.repeat([[1, 1], [1, -1], [-1, 1], [-1, -1]], 2, axis=0)
        copies = numpy_density.relabel(np.tile(copies, (4, 1)), np.tile([0, 1], (8, 1)), signs)
    assert np.exp(target.prior(copies)[0] - numpy_density.prior(x)[0]).mean() == pytest.approx(1)
    assert numpy_density.likelihood(copies)[0] == pytest.approx(numpy_density.likelihood(x)[0][0])


@pytest.mark.parametrize("which", [3, 5, 6, 7, 8], ids=lambda k: type(MODELS[k][0]).__name__)
def test_a_saved_fit_predicts_new_data_nearly_as_the_truth_does(which, tmp_path):
    model, truth = MODELS[which]
    data, _ = truth.simulate(240, seed=1)
    fit = slt.sample(model.resized(2), data, seed=1, iter_sampling=250, pointwise=False)
    fit.to_netcdf(tmp_path / "fit.nc")
    new = truth.simulate(240, seed=2)
    with xr.open_datatree(tmp_path / "fit.nc") as saved:
        assert slt.waic(saved).value == slt.waic(fit).value
        errors = slt.generalization_errors(saved, *new)
    # In expectation, new data of the same size cost half a nat for each parameter.
    assert -5 < errors.bayes.value * len(new.true_log_lik) < 25


@pytest.mark.parametrize("which", [3, 5, 6, 7, 8, 10], ids=lambda k: type(MODELS[k][0]).__name__)
def test_a_replica_comes_from_the_best_fit(which):
    model, truth = MODELS[which]
    model, (data, true_log_lik) = model.resized(truth.size), truth.simulate(400, seed=1)
    data, rng = Dataset(data), np.random.default_rng(2)
    best = model.maximum_log_lik(data, 1)
    assert 0 < best - true_log_lik.sum() < model.n_parameters(data) + 5
    again = model.maximum_log_lik(Dataset(model.replica(data, 1, rng)), 1)
    assert abs(again - best) < 100  # about four times the sd of a sum of 400 terms


@pytest.mark.full
def test_one_core_gives_the_numbers_of_two():
    data, _ = truths.NormalMixtureTruth(HALVES, [-2, 2]).simulate(600, seed=1)
    one, two = (
        slt.sample(slt.NormalMixture(2), data, seed=1, sampler="population", parallel_chains=cores)
        for cores in (1, 2)
    )
    assert (totals(one) == totals(two)).all()


def test_answers_mean_the_same_however_they_are_written():
    codes = ANSWERS.simulate(60, seed=1).data["y"].astype(float)
    text = codes.map(lambda code: "abc"[int(code)] + "x " if code == code else "")
    x = np.random.default_rng(1).normal(size=(3, 13))
    forms = (codes, codes.to_numpy() + 1, codes.astype("Int64"), text, text.to_numpy().tolist())
    found = [slt.LatentClass(2).bind(Dataset({"y": y})).density.likelihood(x)[0] for y in forms]
    assert np.array(found) == pytest.approx(np.tile(found[0], (5, 1)))


def test_the_work_of_latent_classes_does_not_grow_with_n():
    small, large = (bound(slt.LatentClass(2), ANSWERS, n).program.data for n in (20_000, 200_000))
    assert small["R"] <= large["R"] <= 3 * 4 * 3 * 3
    assert large["repeats"].sum() == 200_000


def test_a_number_that_may_stand_for_a_gap_is_pointed_out():
    y = pd.DataFrame({"a": [1, 2, 3, 99], "b": [7, 8, 9, 9]})
    (warning,) = slt.LatentClass(2).bind(Dataset({"y": y})).doubts
    assert "'a' has the answer 99" in warning
    assert slt.LatentClass(2).bind(Dataset({"y": y[["b"]]})).doubts == ()


def test_one_sequence_has_no_pointwise_criteria(no_compile):
    data, _ = truths.HiddenMarkovTruth([[0.9, 0.1], [0.2, 0.8]], [-1, 2]).simulate(30, seed=1)
    with pytest.raises(slt.InputError, match="depend on each other"):
        slt.select({2: slt.HiddenMarkov(2)}, data, criterion="loo")


@pytest.mark.full
def test_spare_factors_at_a_large_n_raise_no_warning():
    data, _ = truths.FactorModelTruth([[1 + k % 3] for k in range(6)]).simulate(5000, seed=1)
    found = slt.rlct(slt.sample(slt.FactorModel(2), data, inv_temp="wbic", seed=1))
    assert found.warnings == ()
    assert 9 < found.value < float(slt.theory.factor_analysis(6, 2, 1, mean=True)) + 4 * found.mcse


@pytest.mark.parametrize(
    ("model", "data", "complaint"),
    [
        (slt.PoissonMixture(2), {"y": [1, 2.5, 3]}, r"row 1 .* is 2.5.*exposure"),
        (slt.PoissonMixture(2), {"y": [1, -2, 3]}, "is -2"),
        (slt.PoissonMixture(2), {"y": [1, 2], "exposure": [1, 0]}, "not as its log"),
        (slt.PoissonMixture(2), {"y": [1, 2], "exposure": [1]}, "2 rows but exposure has 1"),
        (slt.LatentClass(2), {"y": [[1, 0.5], [2, 1]]}, "0.5.*whole number or text"),
        (slt.LatentClass(2), {"y": [["Yes"], ["yes"], ["no"]]}, "both 'Yes' and 'yes'"),
        (slt.LatentClass(2), {"y": [[1, 1], [2, 1]]}, "fewer than two"),
        (slt.LatentClass(2), {"y": [[1, 1], [2, 2], [None, None]]}, "row 2 has no answer"),
        (slt.LatentClass(2), {"y": [[1, 1], [2]]}, "ragged"),
        (slt.LatentClass(2), {"y": np.arange(100)}, "names the people"),
        (slt.LatentClass(90), {"y": np.eye(30)}, "limit is 2000"),
        (slt.HiddenMarkov(2), {"y": [np.arange(9.0), np.arange(5.0)]}, "list of sequences"),
        (slt.HiddenMarkov(2), {"y": [1, 2, 3], "sequence": [1, 2, 3]}, "no transition"),
        (slt.HiddenMarkov(2), {"y": [1, 2, 3], "sequence": [1, None, 1]}, "missing in row 1"),
        (slt.HiddenMarkov(2), {"y": np.arange(200_000)}, "at most 100000"),
        (slt.NormalMixture(2, covariance="full"), {"y": np.outer(range(9), [1, 2])}, "redundant"),
        (slt.TanhNetwork(1, bias=True), {"x": [1, 1, 1], "y": [1, 2, 3]}, "x is constant"),
    ],
)
def test_bad_data_are_refused_with_the_cause(model, data, complaint, no_compile):
    with pytest.raises(slt.InputError, match=complaint):
        slt.free_energy(model, data)
