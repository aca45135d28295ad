import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import slt_stan as slt
from slt_stan.dataset import Dataset
from tests.helpers import CLASSIC, assert_agrees, classic_data, python
from tests.oracles import reduced_rank as oracle


def correlated(n=80, inputs=5, outputs=3, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, inputs)) @ (np.eye(inputs) + 0.7) + 2
    return {
        "x": x,
        "y": np.outer(x @ rng.normal(0, 0.3, inputs), rng.normal(size=outputs))
        + rng.normal(0, 0.5, (n, outputs)),
    }


def assert_matches_numpy(fit, data, rank, **priors):
    beta = 1 / np.log(len(data["y"]))
    wbic, rlct = oracle.loss_and_rlct(
        oracle.gibbs_totals(data["x"], data["y"], rank, beta, **priors), beta
    )
    assert wbic[1] < 0.3
    assert_agrees(slt.wbic(fit), *wbic, mcse_below=0.3)
    assert_agrees(slt.rlct(fit, "variance"), *rlct, mcse_below=0.4)


def test_the_classic_experiment_finds_rank_three():
    table = slt.experiments.rank_selection()
    assert list(table.index[:4]) == [3, 4, 5, 6]
    assert (table["wbic_mcse"] <= 0.3).all()
    assert not table["warnings"].any()
    assert list(table.sort_index()["rlct_theory"]) == [5.5, 10, 13.5, 15, 16, 17]
    np.testing.assert_allclose(
        table["rlct"], table["rlct_theory"], atol=1.2
    )  # 4 sd between data sets


@pytest.mark.parametrize(
    "rank", [2, *(pytest.param(h, marks=pytest.mark.full) for h in (1, 3, 4, 5, 6))]
)
def test_the_classic_case_against_numpy(rank):
    data, _ = classic_data()
    fit = slt.sample(slt.ReducedRank(rank, **CLASSIC), data, inv_temp="wbic", seed=1)
    assert_matches_numpy(fit, data, rank, noise_sd=0.1, prior_sd=10, draws=1000)


@pytest.mark.parametrize(
    ("rank", "shape"),
    [(2, {}), (4, {}), (2, {"inputs": 2, "outputs": 5}), (2, {"n": 5, "inputs": 8})],
    ids=["more inputs", "beyond full rank", "more outputs", "more inputs than rows"],
)
def test_correlated_inputs_against_numpy(rank, shape):
    data = correlated(**shape)
    fit = slt.sample(
        slt.ReducedRank(rank, noise_sd=0.5, prior_sd=2, intercept=False),
        data,
        inv_temp="wbic",
        seed=1,
    )
    assert_matches_numpy(fit, data, rank, noise_sd=0.5, prior_sd=2)


@pytest.mark.parametrize("sampler", ["auto", pytest.param("nuts", marks=pytest.mark.full)])
def test_intercept_unknown_noise_and_collinear_inputs_against_numpy(sampler):
    data = correlated(n=30, inputs=3)
    data["x"] = np.column_stack([data["x"], data["x"][:, 0] - data["x"][:, 1], np.full(30, 0.1)])
    model = slt.ReducedRank(2, prior_sd=0.4, intercept_prior=(1, 3), noise_prior=(2, 0.5))
    fit = slt.sample(model, data, inv_temp="wbic", seed=1, sampler=sampler, iter_sampling=6000)
    assert_matches_numpy(fit, data, 2, prior_sd=0.4, level=(1, 3), noise_prior=(2, 0.5))


def test_one_product_against_quadrature():
    x, y = np.random.default_rng(3).normal(size=(2, 50))
    model, exact = (
        slt.ReducedRank(1, noise_sd=1, prior_sd=2, intercept=False),
        oracle.rank_one_grid(x, y, 1, 2),
    )
    fit = slt.sample(model, {"x": x, "y": y}, inv_temp="wbic", seed=1)
    assert_agrees(slt.wbic(fit), exact.wbic(50), mcse_below=0.05)
    assert_agrees(
        slt.free_energy(model, {"x": x, "y": y}, seed=1, precision=0.02),
        exact.free_energy(),
        mcse_below=0.02,
    )


def test_rank_zero_with_nothing_to_learn_is_exact():
    data = correlated()
    table = slt.select(
        {0: slt.ReducedRank(0, noise_sd=2, intercept=False)},
        data,
        criterion=["wbic", "free_energy"],
    )
    exact = -stats.norm.logpdf(data["y"], 0, 2).sum()
    assert list(table.loc[0, ["wbic", "free_energy", "wbic_mcse", "rlct"]]) == pytest.approx(
        [exact, exact, 0, 0]
    )


def test_coefficients_are_labelled_and_in_the_users_units():
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"mm": rng.normal(5000, 1000, 2000), "kg": rng.normal(size=2000)})
    signal = 0.002 * x["mm"] - x["kg"]
    y = pd.DataFrame({"a": 7 + signal, "b": 300 * signal}) + rng.normal(size=(2000, 2)) * [0.05, 15]
    means = slt.sample(slt.ReducedRank(1), {"x": x, "y": y}, seed=1, iter_sampling=300)[
        "posterior"
    ].mean(["chain", "draw"])
    assert float(means["coef"].sel(output="b", input="mm")) == pytest.approx(0.6, rel=0.01)
    assert float(means["intercept"].sel(output="a")) == pytest.approx(7, abs=0.03)
    assert list(means["noise_sd"].values) == pytest.approx([0.05, 15], rel=0.07)


def test_changing_units_leaves_the_ranking_of_the_tobacco_data(public_data):
    frame = public_data("tobacco")
    other = frame * np.array([1000, 1, 1, 0.001, 1, 1, 1, 1, 1]) + 5
    models = {h: slt.ReducedRank(h) for h in range(4)}
    first, second = (
        slt.select(models, {"x": f.iloc[:, 3:], "y": f.iloc[:, :3]}, criterion="wbic", seed=1)
        for f in (frame, other)
    )
    assert list(first.index) == list(second.index)
    shift = second["wbic"] - first["wbic"] - 25 * np.log(1000)
    assert (shift.abs() < 4 * np.hypot(first["wbic_mcse"], second["wbic_mcse"])).all()


def test_maximum_likelihood_against_a_general_optimiser():
    data = correlated(n=60, inputs=3)
    x, y = (data[name] - data[name].mean(axis=0) for name in "xy")

    def loss(point):
        residual = y - np.outer(x @ point[:3], point[3:])
        return -stats.norm.logpdf(residual, 0, np.sqrt((residual**2).mean(axis=0))).sum()

    best = min(
        optimize.minimize(loss, start).fun for start in np.random.default_rng(0).normal(size=(5, 6))
    )
    assert slt.ReducedRank(1).maximum_log_lik(Dataset(data), 0) == pytest.approx(-best, abs=1e-4)


@pytest.mark.full
def test_a_million_rows_need_less_than_a_gigabyte():
    done = python("""
import psutil, slt_stan as slt
data, _ = slt.truths.ReducedRankTruth.random(6, 6, 3, seed=1).simulate(1_000_000, 2)
models = {h: slt.ReducedRank(h) for h in range(1, 7)}
table, fits = slt.select(models, data, criterion="wbic", seed=1, return_fits=True)
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(table.index[0], peak.split()[1])
""")
    best, kilobytes = map(int, done.stdout.split())
    assert best == 3
    assert kilobytes < 1e6
