import numpy as np
import pytest
from scipy import optimize, stats

import slt_stan as slt
from slt_stan.dataset import Dataset
from tests.helpers import assert_agrees
from tests.oracles.grid import Grid, midpoints
from tests.oracles.samplers import metropolis

LOADINGS = [[1.5], [1.0], [-1.2], [0.8]]


def test_two_components_against_quadrature():
    data, _ = slt.truths.NormalMixtureTruth([0.4, 0.6], [-1, 1.5]).simulate(30, seed=1)
    w, first, second = np.ix_(midpoints(0, 1, 60), midpoints(-9, 10, 110), midpoints(-9, 10, 110))
    total = sum(
        np.log(w * stats.norm.pdf(y, first) + (1 - w) * stats.norm.pdf(y, second))
        for y in data["y"][:, 0]
    )
    exact = Grid(
        stats.beta.logpdf(w, 2, 2)
        + stats.norm.logpdf(first, 0.5, 2)
        + stats.norm.logpdf(second, 0.5, 2),
        total,
    )
    model = slt.NormalMixture(2, noise_sd=1, concentration=2, mean_prior=(0.5, 2))
    wbic = slt.wbic(slt.sample(model, data, inv_temp="wbic", seed=1))
    assert_agrees(wbic, exact.wbic(30), mcse_below=0.1)
    assert wbic.warnings == ()
    assert_agrees(slt.free_energy(model, data, seed=1), exact.free_energy(), mcse_below=0.05)


@pytest.mark.parametrize("variance", ["separate", "shared"])
def test_unknown_variances_against_prior_sampling(variance):
    y = np.random.default_rng(1).normal([1, 10], [1, 3], (6, 2))
    rng, count = np.random.default_rng(2), 400_000
    w, mean = rng.uniform(size=count), rng.normal([1, 10], [1, 3], (count, 2, 2))
    sd = np.sqrt([2, 18] / rng.gamma(3, size=(count, 1 + (variance == "separate"), 2)))
    each = (np.exp(-0.5 * ((row - mean) / sd) ** 2) / (sd * np.sqrt(2 * np.pi)) for row in y)
    total = sum(np.log(w * d[:, 0].prod(axis=1) + (1 - w) * d[:, 1].prod(axis=1)) for d in each)
    model = slt.NormalMixture(
        2,
        covariance="diagonal",
        variance=variance,
        mean_prior=([1, 10], [1, 3]),
        noise_prior=(3, [2, 18]),
    )
    fit = slt.sample(model, {"y": y}, inv_temp="wbic", seed=1)
    assert_agrees(slt.wbic(fit), Grid(np.zeros(count), total).wbic(6), 0.01, mcse_below=0.05)


def test_label_switching_alone_gives_no_warning():
    data, _ = slt.truths.NormalMixtureTruth([0.5, 0.5], [-5, 5]).simulate(100, seed=1)
    model = slt.NormalMixture(2, noise_prior="fixed")
    fit = slt.sample(
        model, data, seed=1, sampler="nuts", chains=12, iter_warmup=300, iter_sampling=400
    )
    assert len(set(np.sign(fit["posterior"]["mean"].mean("draw").values[:, 0, 0]))) == 2
    assert slt.waic(fit).warnings == ()


def test_chains_in_different_modes_give_a_warning():
    data, _ = slt.truths.NormalMixtureTruth([0.3, 0.4, 0.3], [-20, 0, 24]).simulate(60, seed=1)
    fit = slt.sample(
        slt.NormalMixture(2, noise_sd=1),
        data,
        inv_temp="wbic",
        seed=1,
        chains=8,
        iter_warmup=300,
        iter_sampling=300,
    )
    assert "chains disagree" in slt.wbic(fit).warnings[0]


@pytest.mark.full
@pytest.mark.parametrize("components", range(1, 7))
def test_three_seeds_agree_on_the_galaxies(public_data, components):
    data = {"y": public_data("galaxies")}
    runs = [
        slt.wbic(slt.sample(slt.NormalMixture(components), data, inv_temp="wbic", seed=seed))
        for seed in (1, 2, 3)
    ]
    for run, other in zip(runs, [*runs[1:], runs[0]], strict=True):
        assert components > 3 or run.warnings == ()
        assert_agrees(run, other.value, other.mcse, mcse_below=0.4)


def test_mixture_maxima_on_the_galaxies_reach_the_published_ones(public_data):
    data = Dataset({"y": public_data("galaxies") / 1000})
    found = [slt.NormalMixture(k).maximum_log_lik(data, 1) for k in (1, 2, 3)]
    assert [found[0], found[2]] == pytest.approx([-240.3379, -203.1792], abs=1e-3)
    assert -220.2445 - 1e-3 < found[1] < -220


@pytest.mark.parametrize("settings", [{"noise_sd": 1}, {"variance": "shared"}], ids=str)
def test_mixture_maximum_against_a_general_optimiser(settings):
    y = slt.truths.NormalMixtureTruth([0.4, 0.6], [[-2, 0], [1, 1]]).simulate(80, seed=1).data["y"]

    def loss(p):
        sd = 1 if "noise_sd" in settings else p[5:]
        return -np.log(
            p[0] * stats.norm.pdf(y, p[1:3], sd).prod(axis=1)
            + (1 - p[0]) * stats.norm.pdf(y, p[3:5], sd).prod(axis=1)
        ).sum()

    best = optimize.minimize(
        loss,
        [0.4, -2, 0, 1, 1, 1, 1],
        method="SLSQP",
        bounds=[(0.1, 0.9), *[(-5, 5)] * 4, *[(0.3, 3)] * 2],
    )
    model = slt.NormalMixture(2, covariance="diagonal", **settings)
    assert model.maximum_log_lik(Dataset({"y": y}), 1) == pytest.approx(-best.fun, abs=1e-3)


def test_sbic_charges_less_than_bic_whatever_the_concentration():
    data, _ = slt.truths.NormalMixtureTruth([1], [0]).simulate(100, seed=1)
    models = {k: slt.NormalMixture(k, noise_sd=1, concentration=4) for k in (1, 2)}
    row = slt.select(models, data, criterion="sbic", seed=1).loc[2]
    assert row["sbic"] < row["bic"] - 1


def test_ties_get_a_sound_answer_or_a_clear_error():
    data = {"y": np.repeat([1.0, 2.0, 5.0], 10)}
    fit = slt.sample(slt.NormalMixture(3), data, inv_temp="wbic", seed=1, iter_sampling=500)
    assert fit["posterior"]["noise_sd"].min() > 0.03
    with pytest.raises(slt.InputError, match="collapses"):
        fixed = {k: slt.NormalMixture(k, noise_prior="fixed") for k in (1, 2, 3)}
        slt.select(fixed, data, criterion="sbic")


def test_a_narrow_cluster_is_no_collapse():
    y = np.r_[np.linspace(-1e-3, 1e-3, 10), np.linspace(4, 6, 20)]
    models = {k: slt.NormalMixture(k) for k in (1, 2)}
    table = slt.select(models, {"y": y}, criterion="sbic", seed=1)
    parts = np.split(y, [10])
    exact = sum(
        len(part) * (np.log(len(part) / 30) - np.log(2 * np.pi * np.e * part.var()) / 2)
        for part in parts
    )
    assert table["bic"].min() == pytest.approx(5 / 2 * np.log(30) - exact, abs=0.01)


@pytest.mark.parametrize("factors", [1, pytest.param(2, marks=pytest.mark.full)])
def test_factor_model_against_metropolis_on_the_whole_loading_matrix(factors):
    y = 3 + slt.truths.FactorModelTruth(LOADINGS).simulate(40, seed=1).data["y"] * [1, 2, 1, 1]
    scatter, centre = np.cov(y.T, bias=True), y.mean(axis=0)

    def density(points):
        mean, log_sd, ratio = points[:, :4], points[:, 4:8], points[:, 8:].reshape(-1, 4, factors)
        noise = np.exp(log_sd) / np.sqrt(1 + (ratio**2).sum(axis=2))
        covariance = (ratio @ ratio.mT + np.eye(4)) * noise[:, :, None] * noise[:, None]
        squares = scatter + (centre - mean)[:, :, None] * (centre - mean)[:, None]
        trace = np.einsum("cii->c", np.linalg.solve(covariance, squares))
        total = -20 * (np.linalg.slogdet(2 * np.pi * covariance)[1] + trace)
        prior = (
            ((mean - 3) ** 2).sum(axis=1)
            + ((log_sd - np.log(2)) ** 2).sum(axis=1) / 0.25
            + (ratio**2).sum(axis=(1, 2))
        )
        return -prior / 2, total

    start = np.r_[centre, np.log(y.std(axis=0)), np.zeros(4 * factors)]
    by_chain = -metropolis(density, start, 1 / np.log(40), step=0.15).mean(axis=1)
    model = slt.FactorModel(factors, mean_prior=(3, 1), sd_prior=(2, 0.5), loading_sd=1)
    fit = slt.sample(model, {"y": y}, inv_temp="wbic", seed=1)
    assert_agrees(slt.wbic(fit), by_chain.mean(), stats.sem(by_chain), mcse_below=0.2)


def test_factor_maxima_at_both_ends():
    y = slt.truths.FactorModelTruth(LOADINGS[:3]).simulate(200, seed=1).data["y"]
    independent = stats.norm.logpdf(y, y.mean(axis=0), y.std(axis=0)).sum()
    saturated = stats.multivariate_normal.logpdf(y, y.mean(axis=0), np.cov(y.T, bias=True)).sum()
    found = [slt.FactorModel(k).maximum_log_lik(Dataset({"y": y}), 0) for k in (0, 1)]
    assert found == pytest.approx([independent, saturated], abs=1e-4)


@pytest.mark.parametrize(
    ("family", "truth", "sizes", "true_size"),
    [
        (slt.FactorModel, slt.truths.FactorModelTruth(LOADINGS), (0, 1, 2), 1),
        (slt.NormalMixture, slt.truths.NormalMixtureTruth([0.5, 0.5], [-2.5, 2.5]), (1, 2, 3), 2),
        (slt.ReducedRank, slt.truths.ReducedRankTruth.random(3, 3, 1, seed=1), (0, 1, 2), 1),
    ],
)
def test_criteria_stand_side_by_side(family, truth, sizes, true_size):
    data, _ = truth.simulate(120, seed=1)
    table = slt.select(
        {k: family(k) for k in sizes},
        data,
        criterion=["sbic", "wbic"],
        seed=1,
        iter_warmup=300,
        iter_sampling=300,
    )
    assert table.index[0] == table["bic"].idxmin() == true_size
    assert table.loc[sizes[0], "wbic"] > table.loc[true_size, "wbic"] + 10
    assert (table["sbic"] <= table["bic"] + 1e-9).all()
    assert f"size {true_size} is true" in repr(table)
