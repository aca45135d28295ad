"""WAIC and LOO: their checks, their groups, and the error of a difference."""

import numpy as np
import pytest
from scipy import stats

import slt_stan as slt
from tests.helpers import PROGRAMS, assert_agrees
from tests.oracles import conjugate, modes


def left_out(data, rows):
    """By refitting in closed form."""
    rest = data | {name: np.delete(data[name], rows) for name in "xy"}
    return conjugate.Regression(data).free_energy() - conjugate.Regression(rest).free_energy()


def test_loo_against_refits(regression):
    data, _ = conjugate.simulate(60, seed=1)
    fit, labels = slt.sample(regression, data, seed=1, iter_sampling=1000), np.arange(60) % 20
    assert slt.loo(fit).warnings == slt.waic(fit).warnings == ()
    assert_agrees(slt.loo(fit), sum(left_out(data, i) for i in range(60)), mcse_below=0.1)
    exact = sum(left_out(data, np.flatnonzero(labels == g)) for g in range(20))
    assert_agrees(slt.loo(fit, groups=labels.astype(str)), exact, mcse_below=0.15)
    assert abs(slt.waic(fit, groups=labels).value - exact) < 0.5
    with pytest.raises(slt.InputError, match="59 labels for 60"):
        slt.loo(fit, groups=labels[1:])


def test_a_breakdown_is_reported(regression):
    data, _ = conjugate.simulate(20, seed=1)
    data["y"][0] += 30
    fit = slt.sample(regression, data, seed=1, iter_sampling=1000)
    assert sum(left_out(data, i) for i in range(20)) > slt.waic(fit).value + 5
    assert "WAIC has broken down" in slt.waic(fit).warnings[0]
    assert "Pareto k" in slt.loo(fit, refit=False).warnings[0]
    assert_agrees(slt.loo(fit), sum(left_out(data, i) for i in range(20)), mcse_below=0.3)


def test_a_group_with_its_own_parameter_is_reported():
    model = slt.StanModel(PROGRAMS / "groups.stan", observed="y")
    fit = slt.sample(model, modes.groups(12, centred=1).data, seed=1, iter_sampling=500)
    fit.attrs["model"] = "elsewhere:Groups"  # only a Stan program's can be integrated out
    for estimator in (slt.waic, slt.loo):
        with pytest.raises(slt.InputError, match=r"parameter of its own \(z\)"):
            estimator(fit, groups="group")


@pytest.mark.parametrize("criterion", ["waic", "loo"])
def test_a_difference_has_an_error_over_the_observations(criterion):
    rng = np.random.default_rng(0)
    terms = {name: rng.normal(-1, 0.2, 100) for name in "ab"}
    noise = -rng.gamma(1, 0.01, (4, 500, 1))
    fits = {name: slt.from_log_lik(each + noise, inv_temp=1) for name, each in terms.items()}
    worse = slt.compare(fits, criterion=criterion).iloc[1]
    assert worse["delta_se"] == pytest.approx(100 * stats.sem(terms["a"] - terms["b"]))
    assert worse["delta"] > 10 * worse["delta_mcse"]
    assert worse["too_close"]
    assert "other data" in worse["warnings"]
