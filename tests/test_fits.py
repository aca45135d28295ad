"""What a fit holds, and what the estimators make of it."""

import tracemalloc

import arviz_stats
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import slt_stan as slt
from slt_stan.core.moments import scatter_root
from slt_stan.dataset import Dataset
from tests.helpers import assert_agrees, classic_data, python, totals
from tests.oracles import conjugate

SHORT = {"iter_sampling": 400, "iter_warmup": 300, "seed": 1}


@pytest.fixture(scope="module")
def case():
    data, true_log_lik = conjugate.simulate(40, seed=1)
    return data, true_log_lik, conjugate.Regression(data)


@pytest.mark.parametrize("beta", [1.0, 0.5])
def test_pointwise_estimators_against_closed_forms(regression, case, beta):
    data, true_log_lik, exact = case
    fit = slt.sample(regression, data, inv_temp=beta, seed=2)
    assert_agrees(slt.waic(fit), exact.waic(beta), mcse_below=0.1)
    assert_agrees(slt.singular_fluctuation(fit), exact.fluctuation(beta), mcse_below=0.05)
    assert_agrees(slt.functional_variance(fit), 2 * exact.fluctuation(beta) / beta, mcse_below=0.2)
    errors, (bayes, gibbs) = (
        slt.training_errors(fit, true_log_lik),
        exact.errors(beta, true_log_lik),
    )
    assert_agrees(errors.bayes, bayes, mcse_below=0.001)
    assert_agrees(errors.gibbs, gibbs, mcse_below=0.002)


def test_wbic_and_rlct_against_closed_forms(regression, case):
    data, _, exact = case
    fit, beta = slt.sample(regression, data, inv_temp="wbic", seed=3), 1 / np.log(40)
    assert_agrees(slt.wbic(fit), exact.wbic(), mcse_below=0.1)
    assert_agrees(
        slt.wbic(fit, corrected=True), exact.wbic() + exact.fluctuation(beta), mcse_below=0.15
    )
    assert_agrees(slt.rlct(fit), exact.rlct(beta), mcse_below=0.05)
    assert_agrees(slt.rlct(fit, "variance"), exact.rlct(beta, 1.0001), mcse_below=0.1)
    assert slt.wbic(fit).warnings == ()


def test_generalization_errors_include_the_test_samples_error(regression, case):
    data, _, exact = case
    test, true_log_lik = conjugate.simulate(1500, seed=9)  # enough to go through the disk
    errors = slt.generalization_errors(
        slt.sample(regression, data, seed=4, iter_sampling=2000), test, true_log_lik
    )
    expected, _, predictive = exact.pointwise(1, test)
    for estimate, terms in (
        (errors.bayes, true_log_lik - predictive),
        (errors.gibbs, true_log_lik - expected),
    ):
        sampling_error = terms.std() / np.sqrt(1500)
        assert estimate.mcse == pytest.approx(sampling_error, rel=0.1)
        assert abs(estimate.value - terms.mean()) < sampling_error / 2


def test_generalization_refuses_a_program_that_recentres(regression):
    (data, _), (test, true_log_lik) = (conjugate.simulate(30, seed, centre=1) for seed in (1, 2))
    fit = slt.sample(regression, data, **SHORT)
    with pytest.raises(slt.InputError, match=r"depends on the other rows"):
        slt.generalization_errors(fit, test, true_log_lik)
    with pytest.raises(slt.InputError, match="rate is not a value for each observation"):
        slt.generalization_errors(fit, test | {"rate": 2}, true_log_lik)


def families(regression):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(25, 2)), rng.normal(3, 2, size=(25, 3))
    return {
        "reduced rank": (slt.ReducedRank(1), {"x": x, "y": y}),
        "rank 0": (slt.ReducedRank(0, noise_sd=[1, 2, 3], intercept=False), {"x": x, "y": y}),
        "network": (slt.ExpNetwork(noise_sd=2), {"x": x[:, 0], "y": y[:, 0]}),
        "separate": (slt.NormalMixture(2), {"y": y}),
        "shared": (slt.NormalMixture(2, variance="shared"), {"y": y}),
        "known": (slt.NormalMixture(2, noise_sd=2), {"y": y[:, 0]}),
        "factor": (slt.FactorModel(2), {"y": y}),
        "no factor": (slt.FactorModel(0, mean=False), {"y": y}),
        "own": (regression, conjugate.simulate(25, 1)[0]),
    }


@pytest.mark.parametrize("name", families(None))
def test_stored_recomputed_and_saved_fits_agree(name, regression, tmp_path):
    model, data = families(regression)[name]
    stored, bare = (slt.sample(model, data, pointwise=keep, **SHORT) for keep in (None, False))
    # Python's terms, in the user's units, add up to Stan's total on standardised data.
    np.testing.assert_allclose(
        stored["log_likelihood"]["y"].sum("observation"), totals(stored), rtol=1e-8
    )
    assert "log_likelihood" not in bare.children
    for number, fit in enumerate((stored, bare)):
        fit.to_netcdf(tmp_path / f"{number}.nc")
        with xr.open_datatree(tmp_path / f"{number}.nc") as opened:
            assert slt.waic(opened).value == pytest.approx(slt.waic(stored).value, rel=1e-9)
            assert slt.rlct(opened) == slt.rlct(stored)
    on_itself = slt.generalization_errors(bare, data, np.zeros(25))
    assert on_itself.bayes.value == pytest.approx(
        slt.training_errors(stored, np.zeros(25)).bayes.value
    )


def test_arviz_reads_an_ordinary_fit_and_cannot_misread_a_tempered_one():
    data, _ = classic_data(200)
    fit = slt.sample(slt.ReducedRank(3), data, **SHORT)
    assert len(arviz_stats.summary(fit, var_names=["coef"])) == 36
    assert -arviz_stats.loo(fit).elpd == pytest.approx(slt.waic(fit).value, abs=1)
    tempered = slt.sample(slt.ReducedRank(3), data, inv_temp=0.5, pointwise=True, **SHORT)
    assert "log_likelihood" not in tempered.children
    np.testing.assert_allclose(
        tempered["untempered_log_likelihood"]["y"].sum("observation"), totals(tempered)
    )
    with pytest.raises(slt.InputError, match='inv_temp="wbic"'):
        slt.wbic(fit)


def test_the_seed_fixes_the_numbers_whatever_runs_in_parallel():
    data, _ = classic_data(50)
    one, two, other = (
        totals(slt.sample(slt.ReducedRank(2), data, **SHORT | changes))
        for changes in ({"parallel_chains": 1}, {"parallel_chains": 2}, {"seed": 2})
    )
    np.testing.assert_array_equal(one, two)
    assert len({chain[0] for chain in [*one, *other]}) == 8


def test_a_fit_keeps_its_own_copy_of_the_data():
    data, _ = classic_data(50)
    fit = slt.sample(slt.ReducedRank(1), data, pointwise=False, **SHORT)
    before = slt.waic(fit)
    data["y"][:] = 0
    assert slt.waic(fit) == before


def test_a_newer_format_is_refused():
    fit = slt.from_log_lik(np.arange(10.0), inv_temp=1, n=5)
    fit.attrs["format_version"] = 99
    with pytest.raises(slt.InputError, match="Upgrade"):
        slt.rlct(fit)


@pytest.mark.parametrize(
    ("draws", "complaint"),
    [
        (lambda rng: rng.normal(size=(4, 1000)) + np.c_[[0, 0, 0, 2]], "chains disagree"),
        (lambda rng: rng.normal(size=(1, 1000)) + np.linspace(0, 3, 1000), "chains disagree"),
        (lambda rng: rng.normal(size=(2, 150)), "effective draws"),
    ],
)
def test_poor_draws_carry_a_warning_that_prints(draws, complaint):
    estimate = slt.wbic(slt.from_log_lik(draws(np.random.default_rng(1)), inv_temp="wbic", n=50))
    assert complaint in repr(estimate)
    assert complaint in estimate._repr_html_()


def test_unstable_reweighting_is_flagged():
    total = -np.random.default_rng(0).gamma(300, 1.0, (4, 1000))
    fit = slt.from_log_lik(total, inv_temp=1, n=50)
    assert 'method="variance"' in slt.rlct(fit, "reweight").warnings[0]
    assert_agrees(slt.rlct(fit), 300)
    assert slt.rlct(fit).warnings == ()


@pytest.mark.parametrize(
    ("values", "options", "complaint"),
    [
        (np.zeros((1000, 30)), {}, r"values\[None\]"),
        (np.zeros((1000, 30)), {"n": 30}, "axes must be"),
        (np.zeros((1000, 4, 30)), {}, "axes must be"),
        (np.zeros((4, 100, 30)), {"n": 31}, "n is 31"),
        (np.full((4, 100, 3), np.nan), {}, "finite"),
    ],
)
def test_from_log_lik_refuses_doubtful_arrays(values, options, complaint):
    with pytest.raises(slt.InputError, match=complaint):
        slt.from_log_lik(values, inv_temp=1, **options)


def test_import_and_help_load_nothing_heavy():
    done = python(
        "import sys, slt_stan.cli; slt_stan.cli.build_parser(); print('numpy' in sys.modules)"
    )
    assert done.stdout == "False\n"
    assert all(getattr(slt, name) for name in slt.__all__)


def test_from_log_lik_sees_swapped_axes_and_losses():
    rng = np.random.default_rng(0)
    values = -0.5 * (rng.normal(size=200) - rng.normal(0, 0.07, (4, 500, 1))) ** 2

    def said(array):
        return " ".join(slt.waic(slt.from_log_lik(array, inv_temp=1)).warnings)

    assert said(values) == said(values[:1]) == ""
    assert "change their sign" in said(-values)
    assert "swapaxes" in said(values[:1].swapaxes(1, 2))
    with pytest.raises(slt.InputError, match="holds observations"):
        slt.from_log_lik(values.swapaxes(1, 2), inv_temp=1)


@pytest.mark.parametrize(
    ("delta", "advice"), [(0.8, "to 0.95"), (0.95, "to 0.99"), (0.99, "already")]
)
def test_advice_on_divergences_knows_what_was_tried(program, delta, advice):
    wall = program(
        "data { real y; } parameters { real s; } model { s ~ uniform(0, 1); y ~ normal(s, 1); }"
    )
    fit = slt.sample(
        wall,
        {"y": 0.5},
        seed=1,
        adapt_delta=delta,
        iter_warmup=50,
        iter_sampling=50,
        max_treedepth=8,
    )
    assert advice in " ".join(slt.waic(fit).warnings)


def test_inits_may_be_the_end_of_another_fit(regression):
    data, _ = conjugate.simulate(20, seed=1)
    last = (
        slt.sample(regression, data, seed=1, iter_sampling=10)["posterior"]
        .to_dataset()
        .isel(chain=0, draw=-1)
    )
    still = {"iter_warmup": 0, "iter_sampling": 4, "step_size": 1e-7, "max_treedepth": 1}
    fit = slt.sample(regression, data, inits=dict(last.data_vars), **still)
    np.testing.assert_allclose(fit["posterior"]["tau"], float(last["tau"]), rtol=1e-4)


def test_a_boolean_column_costs_no_more_memory():
    frame = pd.DataFrame(np.ones((50_000, 10))).assign(flag=True)
    tracemalloc.start()
    Dataset({"x": frame}).tables("x")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * 8 * frame.size


def test_few_rows_of_many_inputs_leave_no_subnormal_numbers():
    x = np.random.default_rng(0).normal(size=(30, 700))
    root = scatter_root([x], np.zeros(700))
    np.testing.assert_allclose(root.T @ root, x.T @ x, atol=1e-10)
    assert not root[30:].any()
