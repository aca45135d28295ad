"""The maxima and the counts of parameters behind BIC, against optimisers that are not ours."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats
from sklearn import datasets
from sklearn.mixture import GaussianMixture

import slt_stan as slt
from tests.oracles import heavy_tailed

NOISE = np.random.default_rng(0).normal(size=200)


def by_sbic(model, data, seed=1):
    return slt.select({"it": model}, data, criterion="sbic", seed=seed).loc["it"]


def from_labels(y, labels, covariance):
    """Return the log likelihood that scikit-learn's EM reaches from these groups."""
    y = y.reshape(len(y), -1)
    groups = [y[labels == k] for k in np.unique(labels)]
    precisions = {
        "diag": lambda: [1 / group.var(axis=0) for group in groups],
        "full": lambda: [np.linalg.inv(np.cov(group.T)) for group in groups],
        "tied": lambda: np.linalg.inv(np.mean([np.cov(group.T) for group in groups], axis=0)),
    }
    peer = GaussianMixture(
        len(groups),
        covariance_type=covariance,
        weights_init=[len(group) / len(y) for group in groups],
        means_init=[group.mean(axis=0) for group in groups],
        precisions_init=precisions[covariance](),
        reg_covar=0,
        tol=1e-10,
        max_iter=5000,
    )
    return peer.fit(y).score(y) * len(y)


@pytest.mark.parametrize(
    ("broad", "centre"), [(np.linspace(4, 6, 20), 0), (NOISE, 0.5)], ids=["apart", "within"]
)
def test_a_narrow_cluster_is_found_whatever_the_seed(broad, centre):
    y = np.r_[centre + np.linspace(-1e-3, 1e-3, 10), broad]
    found = [by_sbic(slt.NormalMixture(2), {"y": y}, seed) for seed in range(1, 5)]
    exact = from_labels(y, np.arange(len(y)) < 10, "diag")
    assert [row["max_log_lik"] for row in found] == pytest.approx([exact] * 4, abs=1e-3)
    assert not any(row["warnings"] for row in found)


def test_a_chance_streak_through_an_outlier_is_no_maximum():
    """Five rows lie on a line with the outlier, and a component on them gains 6 nats."""
    y, _ = heavy_tailed.simulate(41)
    model = slt.NormalMixture(4, covariance="full")
    found = [by_sbic(model, {"y": y}, seed)["max_log_lik"] for seed in range(8)]
    settings = {"init_params": "random", "tol": 1e-6, "max_iter": 2000}
    peers = [GaussianMixture(4, random_state=seed, **settings).fit(y) for seed in range(10)]
    best = max(peer.score(y) for peer in peers if peer.weights_.min() > 0.05) * len(y)
    assert min(found) > best and np.ptp(found) < 0.05


@pytest.mark.parametrize(
    ("covariance", "settings"),
    [("diag", {"covariance": "diagonal"}), ("tied", {"covariance": "full", "variance": "shared"})],
)
def test_the_wines_have_one_maximum_whatever_the_seed(covariance, settings):
    y, labels = datasets.load_wine(return_X_y=True)
    model = slt.NormalMixture(3, **settings)
    found = [by_sbic(model, {"y": y}, seed)["max_log_lik"] for seed in range(1, 4)]
    assert min(found) > from_labels(y, labels, covariance) - 1e-3
    assert np.ptp(found) < 1e-3


@pytest.mark.full
def test_full_covariances_of_the_wines_beat_em_from_the_labels():
    y, labels = datasets.load_wine(return_X_y=True)
    row = by_sbic(slt.NormalMixture(3, covariance="full"), {"y": y})
    assert row["max_log_lik"] > from_labels(y, labels, "full")


def test_a_maximum_that_cannot_be_settled_is_reported():
    y = np.random.default_rng(1).normal(size=(90, 6))
    row = by_sbic(slt.NormalMixture(3, covariance="full"), {"y": y})
    assert "is not settled" in row["warnings"]


def test_two_values_that_lie_close_by_chance_make_no_cluster():
    y = np.r_[NOISE, NOISE[0] + 1e-4]
    models = {k: slt.NormalMixture(k) for k in (1, 2)}
    for seed in (1, 2, 3):
        gain = slt.select(models, {"y": y}, criterion="sbic", seed=seed)["max_log_lik"].diff().abs()
        assert gain.max() < 4


def test_two_outliers_that_line_up_in_one_column_make_no_spike():
    rng = np.random.default_rng(3)
    y = rng.standard_t(3, (150, 3)) + 3 * rng.integers(0, 2, (150, 1))
    model = slt.NormalMixture(4, covariance="diagonal")
    maxima = [by_sbic(model, {"y": y}, seed)["max_log_lik"] for seed in (2, 3)]
    assert np.ptp(maxima) < 0.1


def test_a_small_cluster_that_stands_apart_is_real(public_data):
    """Two of the galaxies make the fifth component, as in scikit-learn's best fit."""
    y = public_data("galaxies").to_numpy() / 1000
    assert by_sbic(slt.NormalMixture(5), {"y": y})["max_log_lik"] == pytest.approx(
        -190.07, abs=0.01
    )


def test_covariates_and_gaps_against_a_general_optimiser():
    rng = np.random.default_rng(1)
    x = rng.normal(size=200)
    y = rng.poisson(np.where(rng.random(200) < special.expit(x), 6, 2)[:, None], (200, 2)) * 1.0
    y[:30, 1] = np.nan

    def loss(p):
        each = np.nansum(stats.poisson.logpmf(y[:, None], np.exp(p[2:].reshape(2, 2))), axis=2)
        shares = special.log_expit(np.outer(p[0] + p[1] * x, [1, -1]))
        return -special.logsumexp(each + shares, axis=1).sum()

    best = optimize.minimize(loss, [0, 1, 2, 2, 1, 1])
    row = by_sbic(slt.PoissonMixture(2), {"y": y, "covariates": x})
    assert row["max_log_lik"] == pytest.approx(-best.fun, abs=1e-3)
    assert row["bic"] == pytest.approx(best.fun + 6 / 2 * np.log(200), abs=1e-3)


@pytest.mark.parametrize(("sequences", "parameters"), [(1, 6), (20, 7)])
def test_the_first_state_counts_once_there_are_several_sequences(sequences, parameters):
    truth = slt.truths.HiddenMarkovTruth([[0.9, 0.1], [0.2, 0.8]], [-1, 2], sequences=sequences)
    data = truth.simulate(100, seed=1).data
    y = data["y"].reshape(sequences, -1)

    def loss(p):
        first, stay = np.array([p[0], 1 - p[0]]), p[1:3]
        moves = np.array([[stay[0], 1 - stay[0]], [1 - stay[1], stay[1]]])
        ahead, total = first, 0
        for density in stats.norm.pdf(y.T[..., None], p[3:5], p[5:]):
            chance = (ahead * density).sum(axis=1, keepdims=True)
            ahead, total = ahead * density / chance @ moves, total + np.log(chance).sum()
        return -total

    bounds = [(0, 1), (0.01, 0.99), (0.01, 0.99), (-3, 0), (0, 4), (0.3, 3), (0.3, 3)]
    best = optimize.minimize(loss, [0.5, 0.9, 0.8, -1, 2, 1, 1], bounds=bounds)
    row = by_sbic(slt.HiddenMarkov(2), data)
    assert row["bic"] == pytest.approx(best.fun + parameters / 2 * np.log(100), abs=1e-3)
    assert row["sbic"] == pytest.approx(row["bic"])


def test_a_table_of_sizes_says_where_there_is_no_maximum():
    data = {"y": pd.Series(np.repeat([1.0, 2.0, 5.0], 10))}
    settings = {"noise_prior": (1, 0.1), "variance": "separate", "precision": 1}
    table = slt.choose_size(slt.NormalMixture, data, [1, 3], seed=1, **settings).table
    assert table["bic"].isna().tolist() == [False, True]
    assert "At size 3, the likelihood has no maximum" in repr(table)
