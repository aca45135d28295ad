"""Weights, gaps, mixed items and covariates, in the families with classes."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import slt_stan as slt
from slt_stan.dataset import Dataset
from slt_stan.inference.sticks import Sticks
from tests.helpers import assert_agrees
from tests.oracles import families, items
from tests.oracles.items import KINDS, PEOPLE

pytestmark = pytest.mark.usefixtures("interpreted")

_RNG = np.random.default_rng(1)
_TILTED = (_RNG.normal(size=(12, 1)) + _RNG.normal(0, 0.6, (12, 3))).round(1)
_HOLED = np.where(np.eye(12, 3) + np.eye(12, 3, -1) + np.eye(12, 3, -7), np.nan, _TILTED)
GIVEN = pd.DataFrame({"dose": [1, 2, 1, 3, 5, 4, 6], "site": list("abcabca")})
SURVEY = {"y": PEOPLE, "weights": [2, 1, 1, 0, 3, 1, 1], "covariates": GIVEN}
CASES = {
    "everything": (slt.LatentClass(3, kinds=KINDS), SURVEY | {"exposure": np.arange(1, 8)}),
    "one class": (slt.LatentClass(1, kinds=KINDS), SURVEY),
    "full": (slt.NormalMixture(2, covariance="full"), {"y": _TILTED}),
    "full, gaps": (
        slt.NormalMixture(2, covariance="full", noise_prior=(2, 1)),
        {"y": _HOLED, "weights": 1 + 7 * (np.arange(12) % 5 == 0)},
    ),
    "shared, gaps": (slt.NormalMixture(2, covariance="diagonal", variance="shared"), {"y": _HOLED}),
    "states": items.mixed_states()[:2],
    "joined": (slt.LatentClass(2, joined=[(0, 2)]), {"y": np.sign(_HOLED + 0.05)}),
    "transformed": (slt.NormalMixture(2, transform={0: (0, -4), 2: (0.5, 5)}), {"y": _HOLED}),
    "full states": (slt.HiddenMarkov(2, covariance="full"), {"y": _HOLED}),
}
_SPARSE = slt.LatentClass(3, concentration=1, answer_concentration=0.5)
each_case = pytest.mark.parametrize("name", CASES)


def bound(name):
    model, data = CASES[name]
    return model.bind(Dataset(data))


@pytest.mark.parametrize("name", items.CASES)
def test_the_free_energy_is_the_exact_integral(name):
    model, data, exact = items.CASES[name]()
    found = slt.free_energy(model, data, seed=1)
    assert_agrees(found, exact, mcse_below=0.05)
    assert (found.method, found.warnings) == ("bridge", ())


def test_one_class_has_a_closed_form_and_exact_draws():
    model, data, exact = families.classes(1)
    found = slt.free_energy(model, data, seed=1)
    assert (found.value, found.mcse) == (pytest.approx(exact), 0)
    draws = found.fit["posterior"]["probability"].sel(answer="smokes: yes").values.ravel()
    assert stats.kstest(draws, stats.beta(5.5, 3.5).cdf).pvalue > 1e-3


@each_case
def test_the_numpy_density_has_the_stan_programs_density_and_gradient(name):
    posterior = bound(name)
    program, numpy_density = posterior.program, posterior.density
    stan = program.choose("stanli").engine.bind(program.source, program.data_at(0.4), 1, 1)
    x = np.random.default_rng(1).normal(0, 0.7, (5, numpy_density.layout.dimension))
    (value, gradient), prior, likelihood = (
        stan.density(x),
        numpy_density.prior(x),
        numpy_density.likelihood(x),
    )
    assert np.ptp(value - prior[0] - 0.4 * likelihood[0]) < 1e-8
    assert gradient == pytest.approx(prior[1] + 0.4 * likelihood[1], abs=1e-8)
    outputs = stan.outputs(x)
    assert outputs["total_log_lik"] + program.log_jacobian == pytest.approx(likelihood[0])
    assert numpy_density.log_lik(x) == pytest.approx(likelihood[0])
    fitted = posterior.to_variables({name: values[None] for name, values in outputs.items()})
    fitted = {name: variable.values[0] for name, variable in fitted.items()}
    assert stan.unconstrain(posterior.to_parameters(fitted)) == pytest.approx(x)
    assert np.hstack(list(posterior.compute_terms(fitted, 0, None))).sum(1) == pytest.approx(
        likelihood[0]
    )


@each_case
def test_sweeps_alone_reach_the_posterior(name):
    """Under its own density, a score has mean 0, and its product with the position has mean −1."""
    numpy_density, rng = bound(name).density, np.random.default_rng(1)
    x, sums = numpy_density.draw(150, rng), 0
    for step in range(-40, 40):
        x = numpy_density.sweep(x, rng)
        if step >= 0 and step % 4 == 0:
            score = numpy_density.prior(x)[1] + numpy_density.likelihood(x)[1]
            sums += np.hstack([score, score * x + 1])
    assert (np.abs(sums.mean(axis=0)) < 4.5 * stats.sem(sums)).all()


@settings(max_examples=10)
@given(st.integers(0, 10**6))
def test_sticks_are_a_change_of_variables(seed):
    numpy_density, rng = _SPARSE.bind(Dataset({"y": GIVEN})).density, np.random.default_rng(seed)
    size = numpy_density.layout.dimension
    sticks, x = (
        Sticks(numpy_density.simplexes(), numpy_density.draw(5, rng)),
        rng.normal(0, 1.5, (1, size)),
    )
    y, log_slope = sticks.forward(x)
    assert sticks.backward(y) == pytest.approx(x)
    up, down = (sticks.backward(y + step * np.eye(size)) for step in (1e-6, -1e-6))
    assert np.linalg.slogdet((up - down) / 2e-6)[1] == pytest.approx(-log_slope[0], abs=1e-5)
    up, down = (numpy_density.prior(end)[0] - sticks.forward(end)[1] for end in (up, down))
    assert sticks.score(y, numpy_density.prior(x)[1])[0] == pytest.approx(
        (up - down) / 2e-6, abs=1e-4
    )


@settings(max_examples=10)
@given(st.lists(st.integers(1, 4), min_size=7, max_size=7))
def test_weights_are_repeated_rows_even_for_the_default_priors(weights):
    model, data = CASES["everything"]
    rows = np.repeat(np.arange(7), weights)
    repeated = {key: pd.DataFrame(v).iloc[rows] for key, v in data.items() if key != "weights"}
    ours, theirs = (model.bind(Dataset(d)) for d in (data | {"weights": weights}, repeated))
    x = np.random.default_rng(1).normal(size=(3, ours.density.layout.dimension))
    assert ours.observations.n == theirs.observations.n
    assert ours.density.prior(x)[0] == pytest.approx(theirs.density.prior(x)[0])
    assert ours.density.log_lik(x) == pytest.approx(theirs.density.log_lik(x))


@each_case
def test_new_rows_get_the_memberships_that_they_had_when_fitted(name):
    posterior, data = bound(name), dict(CASES[name][1])
    rows = {"states": [5, 6], "full states": list(range(12))}.get(name, [4, 2])
    new = {key: pd.DataFrame(value).iloc[rows] for key, value in data.items()}
    if isinstance(data["y"], pd.DataFrame):
        new["y"] = new["y"].iloc[:, ::-1]
    x = np.random.default_rng(1).normal(size=(2, posterior.density.layout.dimension))
    old, again = (
        numpy_density.memberships(x)[..., numpy_density.rows.of_observation]
        for numpy_density in (posterior.density, posterior.make_density_of(Dataset(new)))
    )
    assert again == pytest.approx(old[..., rows])


@each_case
def test_a_replica_has_everyone_with_their_own_gaps(name):
    (model, data), posterior, rng = CASES[name], bound(name), np.random.default_rng(1)
    values = posterior.density.layout.constrain(np.zeros((1, posterior.density.layout.dimension)))
    fitted = posterior.to_variables({key: value[None] for key, value in values.items()})
    made = model._simulate({k: v.values[0, 0] for k, v in fitted.items()}, Dataset(data), rng)
    assert model.bind(Dataset(made)).observations.n == posterior.observations.n
    gaps = posterior.density.rows.weights @ np.isnan(posterior.observations.observed["y"].values)
    assert made["y"].isna().sum().tolist() == gaps.tolist()


def test_a_saved_fit_keeps_it_all(tmp_path):
    model, data = CASES["everything"]
    fit = slt.sample(model, data, seed=1, iter_sampling=100, pointwise=False)
    fit.to_netcdf(tmp_path / "fit.nc")
    with xr.open_datatree(tmp_path / "fit.nc") as saved:
        assert slt.waic(saved).value == slt.waic(fit).value
        assert slt.waic(saved, groups=range(7)).value > 0
        found = slt.clusters(saved)
    assert (fit.attrs["n"], fit.attrs["sampler"]) == (9, "gibbs")
    assert found.weights.tolist() == data["weights"]
    assert found.summary.loc[1].loc["coefficient"].index.tolist() == ["dose", "site: b", "site: c"]


def test_parameters_are_counted():
    model, data = CASES["everything"]
    assert model.n_parameters(Dataset(data)) == 3 * (2 + 1 + 1) + 2 * (1 + 3)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"weights": np.full(7, 0.9)}, "is 0.9.*Sampling weights cannot be used"),
        ({"weights": [1, -1, 1, 1, 1, 1, 1]}, "row 1 .* is -1"),
        ({"weights": [1, 2]}, "7 rows but weights has 2"),
        ({"weights": np.zeros(7)}, "add up to 0"),
        ({"weights": pd.Series(range(7))[::-1]}, "different orders"),
        ({"freq": np.arange(7)}, "give it as 'weights'"),
        ({"predictors": GIVEN}, "columns of 'covariates'"),
        ({"covariates": GIVEN.mask(GIVEN == "b")}, "'site', row 1 is missing"),
        ({"covariates": GIVEN.assign(one=1)}, "'one' is the same for everyone"),
        ({"covariates": GIVEN.assign(one="x")}, "'one' is the same for everyone"),
        ({"covariates": GIVEN.assign(twice=2 * GIVEN["dose"])}, "'twice' is fixed by"),
        ({"covariates": GIVEN.assign(dose=list("12134x6"))}, "numbers as text"),
        ({"covariates": GIVEN[::-1]}, "different orders"),
        ({"covariates": np.ones((7, 31))}, "limit is 30"),
        ({"y": PEOPLE.drop(columns="age")}, "kinds names 'age'"),
        ({"y": PEOPLE.assign(age=np.nan)}, "'age' has no value"),
        ({"y": PEOPLE.assign(age="old")}, "'age', row 0 is 'old'"),
        ({"y": PEOPLE.assign(visits=0.5)}, "'visits', row 0 is 0.5"),
        ({"y": PEOPLE.mask(PEOPLE.index.to_series() == 2, axis=0)}, "row 2 has no answer"),
    ],
)
def test_bad_data_are_refused_with_the_cause(change, complaint):
    with pytest.raises(slt.InputError, match=complaint):
        slt.LatentClass(2, kinds=KINDS).bind(Dataset(SURVEY | change))


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: slt.LatentClass(2, kinds={"age": "gaussian"}), "kind of 'age'"),
        (lambda: slt.LatentClass(2, kinds="normal"), "must map columns"),
        (lambda: slt.LatentClass(2, mean_prior=(0, 1)), "for normal items"),
        (lambda: slt.HiddenMarkov(2, rate_prior=(1, 1)), "for poisson items"),
        (
            lambda: slt.HiddenMarkov(2).bind(Dataset({"y": _TILTED, "weights": range(12)})),
            "whole sequence",
        ),
    ],
)
def test_bad_settings_are_refused(make, complaint):
    with pytest.raises(slt.InputError, match=complaint):
        make()
