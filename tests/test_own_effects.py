"""WAIC and LOO by group are marginal, or are refused. LOO also copes with tied weights."""

import functools

import numpy as np
import pytest
import xarray as xr
from scipy import special, stats

import slt_stan as slt
from tests.helpers import assert_agrees
from tests.oracles import own_effects
from tests.oracles.own_effects import CASES

full = pytest.mark.full
_SHORT = {"seed": 1, "iter_warmup": 300, "iter_sampling": 500}


def quick_or_full(names, quick):
    return [name if name in quick else pytest.param(name, marks=full) for name in names]


@functools.cache
def fit_of(name):
    model = slt.StanModel(CASES[name].program, observed="y")
    return model, slt.sample(model, CASES[name].data, **_SHORT)


@pytest.mark.parametrize("name", quick_or_full(CASES, ["steep", "beta"]))
def test_effects_that_are_far_from_normal_are_integrated_out(name):
    waic, loo, _ = CASES[name].criteria()
    assert_agrees(slt.waic(fit_of(name)[1], groups="g"), waic, mcse_below=0.2)
    if name != "bounded":  # its largest observation alone holds t up
        assert_agrees(slt.loo(fit_of(name)[1], groups="g"), loo, mcse_below=0.2)


@full
def test_stored_imported_and_compared_fits_are_integrated_too(tmp_path):
    (model, fit), case = fit_of("steep"), CASES["steep"]
    fit.to_netcdf(tmp_path / "fit.nc")
    draws = {name: fit["posterior"][name].values for name in "tz"}
    fits = {
        "stored": xr.open_datatree(tmp_path / "fit.nc"),
        "imported": slt.from_draws(model, case.data, draws),
    }
    table = slt.compare(fits, criterion="waic", groups="g")
    assert ((table["waic"] - case.criteria()[0]).abs() < 4 * table["waic_mcse"]).all()


@full
def test_plain_loo_integrates_out_a_steep_effect_on_each_observation():
    steep = CASES["steep"]
    case = own_effects.Case(**vars(steep) | {"y": steep.y[:20, :1]})
    fit = slt.sample(slt.StanModel(case.program, observed="y"), case.data, **_SHORT)
    assert slt.loo(fit).value == pytest.approx(20 * np.log(2), abs=0.01)


@full
@pytest.mark.parametrize("name", ["steep", "two modes", "beta"])
def test_groups_as_observations_may_have_such_effects(name):
    case = CASES[name]
    model = slt.StanModel(case.program, observed="y")
    fit = slt.sample(model, case.data, groups="g", inv_temp="wbic", seed=1, iter_sampling=300)
    assert_agrees(slt.wbic(fit), case.criteria(1 / np.log(len(case.y)))[2], mcse_below=0.1)


@full
def test_the_effects_of_such_a_fit_are_drawn_given_their_data():
    model, plain = fit_of("cauchy")
    fit = slt.sample(model, CASES["cauchy"].data, groups="g", seed=1, iter_sampling=400)
    ours, theirs = (np.concatenate(each["posterior"]["z"].values) for each in (fit, plain))
    assert ours.mean(axis=0) == pytest.approx(theirs.mean(axis=0), abs=0.06)
    assert ours.std(axis=0) == pytest.approx(theirs.std(axis=0), abs=0.05)


def test_a_tempered_fit_is_refused():
    fit = slt.sample(
        fit_of("steep")[0], CASES["steep"].data, inv_temp=0.5, seed=1, iter_sampling=20
    )
    for estimator in (slt.waic, slt.loo, functools.partial(slt.loo, refit=True)):
        with pytest.raises(slt.InputError, match=r"Pass groups= to slt\.sample"):
            estimator(fit, groups="g")


_TIED = {
    "sum to zero": ("sum_to_zero_vector[4] z;", "z ~ std_normal(); y ~ normal(m + z[g], 0.5);"),
    "walk": ("vector[4] z;", "z ~ normal(append_row(0, z[:3]), 1); y ~ normal(m + z[g], 0.5);"),
    "steps": ("vector[4] z;", "z ~ std_normal(); y ~ normal(m + cumulative_sum(z)[g], 0.5);"),
}
_TIED_DATA = {"g": np.arange(8) // 2 + 1, "y": np.array([0, 0.4, 1, 0.5, -0.3, 0.2, 0.9, 1.4])}


def tied(name):
    return slt.StanModel(
        "data {{ array[8] int g; vector[8] y; }} parameters {{ real m; {} }} "
        "model {{ m ~ std_normal(); {} }}".format(*_TIED[name]),
        observed="y",
    )


@pytest.mark.parametrize("name", quick_or_full(_TIED, ["sum to zero"]))
def test_effects_that_depend_on_each_other_are_refused(name):
    fit = slt.sample(tied(name), _TIED_DATA, seed=1, iter_warmup=100, iter_sampling=20)
    for estimator in (slt.waic, functools.partial(slt.loo, refit=False)):
        with pytest.raises(slt.InputError, match=r"not independent.*which refits them"):
            estimator(fit, groups="g")
    with pytest.raises(slt.InputError, match="here it cannot"):
        slt.sample(tied(name), _TIED_DATA, groups="g", seed=1)


@full
def test_refits_leave_out_groups_whose_effects_depend_on_each_other():
    g, y = _TIED_DATA.values()
    covariance = 1 + np.minimum.outer(g, g) + 0.25 * np.eye(8)

    def log_density(rows):
        return stats.multivariate_normal.logpdf(y[rows], cov=covariance[np.ix_(rows, rows)])

    exact = sum(log_density(g != k) - log_density(g > 0) for k in range(1, 5))
    found = slt.loo(slt.sample(tied("steps"), _TIED_DATA, **_SHORT), groups="g")
    assert found.by_group["refitted"].all()
    assert_agrees(found, exact, mcse_below=0.15)


@pytest.mark.parametrize(("chains", "jitter"), [(4, 0), (1, 0), (4, 1e-3)])
def test_a_likelihood_with_few_distinct_values_has_the_exact_loo(chains, jitter):
    """The draws are exact ones of a change point, between two known probabilities."""
    rng = np.random.default_rng(1)
    is_after = np.arange(30) >= np.arange(31)[:, None]
    y = rng.random(30) < np.where(is_after[12], 0.8, 0.2)
    terms = np.log(np.where(is_after == y, 0.8, 0.2))
    weights = special.softmax(terms.sum(axis=1))
    drawn = terms[rng.choice(31, (chains, 4000 // chains), p=weights)]
    found = slt.loo(slt.from_log_lik(drawn + rng.normal(0, jitter, drawn.shape), inv_temp=1))
    assert_agrees(found, np.log(weights @ np.exp(-terms)).sum(), mcse_below=0.1)
    assert not [text for text in found.warnings if "Pareto" in text]


def test_tied_weights_that_rest_on_a_few_draws_are_reported():
    terms = np.full((4, 1000, 3), -1.0)
    terms[0, :3, 1] = -30
    assert "Pareto k" in " ".join(slt.loo(slt.from_log_lik(terms, inv_temp=1)).warnings)


@pytest.mark.parametrize("draws", [4, 10, 24, 30])
def test_very_few_draws_give_a_loo_with_a_warning(draws):
    terms = -np.random.default_rng(1).exponential(1, (1, draws, 3))
    found = slt.loo(slt.from_log_lik(terms, inv_temp=1))
    assert np.isfinite(found.value) and found.warnings


def test_an_impossible_observation_has_an_infinite_loss():
    fit = slt.from_log_lik(-np.random.default_rng(1).random((2, 100, 3)), inv_temp=1)
    fit["log_likelihood"]["y"][0, 0, 1] = -np.inf
    found = slt.loo(fit)
    assert np.isinf(found.terms).tolist() == [False, True, False] and found.warnings
