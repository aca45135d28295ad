"""Choosing a size: what misleads, WsBIC, and the clusters of the size that was chosen."""

import json
import math

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from scipy import stats

import slt_stan as slt
from slt_stan import truths
from slt_stan.cli import main
from slt_stan.dataset import Dataset
from tests.helpers import assert_agrees

FAR_APART = np.repeat([0.0, 10, 1000], 40) + np.random.default_rng(1).normal(size=120)
ROUGH = {"criterion": "free_energy", "precision": 0.3, "seed": 1}


def sizes(family, listed, **settings):
    return {k: family(k, **settings) for k in listed}


@pytest.mark.parametrize(
    "y",
    [FAR_APART, np.r_[FAR_APART[:80], 9876]],
    ids=["far", "wild"],
)
@pytest.mark.full
def test_the_variance_prior_keeps_far_clusters_apart(y):
    table = slt.select(sizes(slt.NormalMixture, (2, 3, 4)), {"y": y}, **ROUGH)
    assert table.index[0] == 3
    assert table.notes() == ()


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        (slt.LatentClass(2), {"concentration": 2, "answer_concentration": 0.7}),
        (slt.NormalMixture(2), {"covariance": "full", "noise_prior": "learned"}),
        (slt.NormalMixture(2, covariance="diagonal"), {"noise_prior": "learned"}),
        (slt.NormalMixture(2, noise_sd=1), {"covariance": "diagonal", "noise_prior": None}),
        (slt.NormalMixture(2, noise_prior=(2, 1)), {"noise_prior": (2, 1)}),
        (slt.ReducedRank(2), {"whiten": True}),
        (slt.ReducedRank(2, prior_sd=10), {"whiten": False}),
        (slt.ReducedRank(2, prior_sd=10, whiten=True), {"whiten": True}),
        (slt.TanhNetwork(2), {"bias": True}),
    ],
)
def test_a_default_gives_way_to_the_prior_that_the_user_gives(model, settings):
    assert settings.items() <= model.settings().items()


def test_rounding_makes_no_clusters_under_the_learned_prior():
    data = Dataset({"y": np.random.default_rng(1).normal(3, 1, 200).round()})
    table = slt.select(sizes(slt.NormalMixture, (1, 4)), data, **ROUGH)
    assert table.index[0] == 1
    assert table.notes() == ()


def test_whitening_lets_the_prior_follow_correlated_inputs():
    rng = np.random.default_rng(1)
    year = rng.uniform(1990, 2020, 200)
    y = np.outer(((year - 2005) / 10) ** 2, [1, -1, 0.5]) + rng.normal(0, 0.1, (200, 3))
    data = {"x": np.column_stack([year, year**2]), "y": y}
    table, results = slt.select(sizes(slt.ReducedRank, range(3)), data, return_fits=True, **ROUGH)
    assert table.index[0] == 1
    assert table.notes() == ()
    curvature = results[1].fit["posterior"]["coef"].mean(("chain", "draw")).values[:, 1]
    assert curvature == pytest.approx([0.01, -0.01, 0.005], abs=5e-4)


def test_whitening_makes_the_prior_blind_to_any_mixing_of_the_inputs():
    data, _ = truths.ReducedRankTruth.random(3, 2, 1, seed=1).simulate(50, seed=1)
    mixed = data | {"x": data["x"] @ [[1, 1, 0], [0, 0.01, 5], [2, 2, 1]]}
    model = slt.ReducedRank(1)
    first, second = (slt.wbic(slt.sample(model, d, inv_temp="wbic", seed=1)) for d in (data, mixed))
    assert_agrees(first, second.value, second.mcse, mcse_below=0.2)


def test_a_size_that_barely_leads_is_not_the_one_advised():
    data, _ = truths.PoissonMixtureTruth([0.5, 0.5], [2, 7]).simulate(300, seed=1)
    table = slt.select(sizes(slt.PoissonMixture, (1, 2, 3)), data, seed=1)
    assert (table.index[0], table["free_energy"].idxmin()) == (2, 3)
    odds = np.exp(-table["delta"]) / [math.factorial(size) for size in table.index]
    assert table["probability"].tolist() == pytest.approx((odds / odds.sum()).tolist())
    assert "Size 2 is the most probable" in repr(table)
    assert table.notes() == ()
    (ring,) = (own for own in slt.plots.criterion(table).lines if "probable" in own.get_label())
    assert ring.get_xdata().tolist() == [2]
    pyplot.close("all")


@pytest.mark.parametrize("seed", range(3))
def test_sbic_says_when_it_is_outside_its_range(seed):
    rng = np.random.default_rng(seed)
    x, noise = rng.normal(size=(500, 50)), rng.normal(size=(500, 4))
    table = slt.select(sizes(slt.ReducedRank, range(5)), {"x": x, "y": noise}, criterion="sbic")
    assert table.index[0] > 0
    assert "outside its range" in table["warnings"].iloc[0]
    full = slt.select(
        sizes(slt.ReducedRank, range(5)), {"x": x, "y": x[:, :4] + noise}, criterion="sbic"
    )
    assert full.index[0] == 4
    assert full.notes() == ()  # nor is there a larger rank to try


def test_wsbic_is_sbic_where_the_coefficients_are_known_exactly():
    data, _ = truths.ReducedRankTruth.random(4, 3, 1, factor_sd=1, seed=1).simulate(2000, seed=1)
    models = sizes(slt.ReducedRank, (0, 1, 2), noise_sd=0.1, intercept=False)
    table = slt.select(models, data, criterion=["wsbic", "sbic"], seed=1, iter_sampling=4000)
    assert table.index[0] == 1
    spare = table.loc[2]
    assert 0 < spare["wsbic_mcse"] < 1.5
    assert abs(spare["wsbic"] - spare["sbic"]) < 4 * spare["wsbic_mcse"]
    assert spare["wsbic"] < spare["bic"] - 2


def test_memberships_and_summaries_do_not_mind_switched_labels():
    y = truths.NormalMixtureTruth([0.7, 0.3], [-2, 2]).simulate(300, seed=1).data["y"][:, 0]
    model = slt.NormalMixture(2, noise_sd=1)
    fit = slt.sample(model, {"y": y}, seed=1, chains=16, iter_warmup=200, iter_sampling=120)
    weight, mean = (np.concatenate(fit["posterior"][name].values) for name in ("weight", "mean"))
    order = np.argsort(mean[:, :, 0], axis=1)
    assert 0 < order[:, 0].mean() < 1
    weight, mean = (np.take_along_axis(v, order, axis=1) for v in (weight, mean[:, :, 0]))
    each = weight * stats.norm.pdf(y[:, None, None], mean)
    found = slt.clusters(fit)
    assert found.membership.to_numpy() == pytest.approx((each / each.sum(2, keepdims=True)).mean(1))
    assert found.summary["mean"].xs("mean", level="parameter").to_numpy() == pytest.approx(
        mean.mean(0)
    )
    assert found.labels[y < -1].eq(1).all()
    assert found.warnings == ()
    heights = [bar.get_height() for bar in slt.plots.clusters(found).containers[0]]
    assert sum(heights) == pytest.approx(found.membership[1].sum())
    pyplot.close("all")


def test_hidden_states_come_back_in_the_order_of_the_rows():
    rng, sequence = np.random.default_rng(1), np.tile([0, 1], 40)
    state = np.where(sequence, np.arange(80) > 60, np.arange(80) > 40)
    data = {"y": rng.normal(8 * state), "sequence": sequence}
    found = slt.clusters(slt.sample(slt.HiddenMarkov(2), data, seed=1, iter_sampling=250))
    assert (found.labels == 1 + state).all()
    # 50 stays and 2 moves, under a uniform prior.
    row = found.summary.loc[1, "transition", "to 2"]
    assert abs(row["mean"] - 3 / 54) < 4 * row["mcse"]


def test_clusters_say_when_the_prior_blurs_them_and_refuse_other_fits():
    y = FAR_APART[40:]
    fit = slt.sample(slt.NormalMixture(2, noise_prior="fixed"), {"y": y}, seed=1, iter_sampling=300)
    assert "Leave out noise_prior" in slt.clusters(fit).warnings[0]
    fit.attrs["inv_temp"] = 0.5
    with pytest.raises(slt.InputError, match="inverse temperature"):
        slt.clusters(fit)


@pytest.mark.full
def test_a_study_shows_the_phase_transition_beside_its_theory():
    models = {a: slt.PoissonMixture(2, concentration=a) for a in (0.1, 0.5, 2.0)}
    table = slt.study(
        models,
        truths.PoissonMixtureTruth([1], [5]),
        sizes=2000,
        replicates=4,
        quantities="rlct",
        seed=1,
    )
    ax = slt.plots.rlct(table)
    (theory,) = (line for line in ax.lines if "theory" in line.get_label())
    assert theory.get_xydata().tolist() == [[0.1, 0.55], [0.5, 0.75], [2.0, 0.75]]
    assert ax.get_xlabel() == "concentration"
    assert slt.summarize(table)["mean"].to_numpy() == pytest.approx([0.55, 0.75, 0.75], abs=0.15)
    pyplot.close("all")


@pytest.mark.parametrize(
    "words",
    [
        "poisson-mixture --y count --exposure hours --sizes 1",
        "hidden-markov --y level --sequence site --sizes 1-2",
        "tanh-network --x hours --y level --no-bias --sizes 0-1",
        "normal-mixture --y level hours --sizes 1",
    ],
)
@pytest.mark.usefixtures("given_seeds")
def test_each_familys_command_gives_the_python_interfaces_number(tmp_path, capsys, words):
    rng = np.random.default_rng(1)
    frame = pd.DataFrame({"count": rng.poisson(3, 40), "hours": rng.uniform(1, 2, 40)})
    frame = frame.assign(level=rng.normal(size=40), site=np.repeat(["north", "south"], 20))
    frame.to_csv(tmp_path / "t.csv", index=False)
    name, *flags = words.split()
    model, data = {
        "poisson-mixture": (
            slt.PoissonMixture(1),
            {"y": frame["count"], "exposure": frame["hours"]},
        ),
        "hidden-markov": (slt.HiddenMarkov(2), {"y": frame["level"], "sequence": frame["site"]}),
        "tanh-network": (
            slt.TanhNetwork(1, bias=False),
            {"x": frame["hours"], "y": frame["level"]},
        ),
        "normal-mixture": (
            slt.NormalMixture(1, covariance="full"),
            {"y": frame[["level", "hours"]]},
        ),
    }[name]
    main(
        [
            "select",
            name,
            str(tmp_path / "t.csv"),
            *flags,
            "--criterion",
            "sbic",
            "--json",
            "--seed",
            "1",
        ]
    )
    rows = {row["size"]: row for row in json.loads(capsys.readouterr().out)}
    assert rows[model.size]["max_log_lik"] == pytest.approx(model.maximum_log_lik(Dataset(data), 1))
