"""What the built-in families make of stray keys, the rows' labels and redundant columns."""

import datetime
import decimal
import uuid

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import slt_stan as slt
from slt_stan.catalogue import FAMILY_NAMES
from slt_stan.dataset import Dataset
from slt_stan.draws import row_labels

pytestmark = pytest.mark.usefixtures("interpreted")

RNG = np.random.default_rng(1)
Y, PER_ROW = RNG.integers(1, 6, (40, 4)), RNG.integers(1, 9, 40)
SHORT = {"seed": 1, "iter_sampling": 100}


def bound(name, **more):
    model = getattr(slt, name)(1)
    data = {"y": Y[:, 0], "x": np.sin(PER_ROW)} if "x" in model.data_keys else {"y": Y}
    return model.bind(Dataset(data | more))


@pytest.mark.parametrize("name", sorted(FAMILY_NAMES))
def test_no_family_ignores_a_key(name):
    for key in ("sample_weight", "Freq", "count", "w", "predictors"):
        with pytest.raises(slt.InputError, match=f"does not read the data key '{key}'"):
            bound(name, **{key: PER_ROW})
    for key, value in {"weights": np.full(40, 2), "covariates": PER_ROW}.items():
        try:
            assert key in bound(name, **{key: value}).observations.covariates
        except slt.InputError as error:
            assert f"does not read the data key '{key}'" in str(error)
    assert bound(name).doubts == ()
    harmless = bound(name, N=40, id=PER_ROW, shares=[0.4, 0.6], w=np.ones(40))
    assert "'N', 'id', 'shares', 'w' had no effect" in harmless.doubts[0]
    assert harmless.evidence_doubts == harmless.doubts


@pytest.mark.parametrize(
    ("name", "key", "value", "remedy"),
    [
        ("HiddenMarkov", "lengths", [25, 15], "Give 'sequence'"),
        ("HiddenMarkov", "Sequence", PER_ROW, "Give 'sequence'"),
        ("PoissonMixture", "exposures", PER_ROW, "as 'exposure'"),
        ("PoissonMixture", "offset", np.log(PER_ROW), "not as its log"),
        ("ReducedRank", "offset", PER_ROW, "Subtract"),
    ],
)
def test_another_programs_word_is_refused_with_ours(name, key, value, remedy):
    with pytest.raises(slt.InputError, match=remedy):
        bound(name, **{key: value})


def test_weights_are_told_from_measurements():
    for key, value in [
        ("wts", dict(enumerate(PER_ROW))),
        ("w3_wgt", PER_ROW / PER_ROW.mean()),
        *((name, PER_ROW) for name in ("svy_wt", "pspwght", "WTMEC2YR", "PERWT")),
    ]:
        with pytest.raises(slt.InputError, match="Sampling weights cannot"):
            bound("LatentClass", **{key: value})
    for key in ("birth_weight", "bwt", "wt_kg", "growth"):
        assert "had no effect" in bound("LatentClass", **{key: PER_ROW}).doubts[0]


def test_data_that_other_models_share_still_run_and_say_what_was_unread():
    table = slt.select({0: slt.FactorModel(0)}, {"y": Y, "x": PER_ROW}, criterion="sbic")
    assert "'x' had no effect" in table["warnings"][0]
    assert "as a keyword of NormalMixture" in bound("NormalMixture", noise_sd=1).doubts[0]
    frame = pd.DataFrame({"y": Y[:, 0], "weight": 60 + PER_ROW})
    assert "'weight' had no effect" in slt.NormalMixture(1).bind(Dataset(frame)).doubts[0]


def test_after_dropna_each_person_keeps_their_class(tmp_path):
    kind = RNG.uniform(size=60) < 0.7
    frame = pd.DataFrame({"value": np.where(kind, 0, 20) + RNG.normal(size=60), "kind": kind})
    frame.loc[::7, "value"] = np.nan
    kept = frame.dropna()[::-1]
    fit = slt.sample(slt.NormalMixture(2), {"y": kept[["value"]]}, sampler="population", **SHORT)
    fit.to_netcdf(tmp_path / "fit.nc")
    for found in map(slt.clusters, (fit, xr.open_datatree(tmp_path / "fit.nc"))):
        joined = frame.assign(component=found.labels).dropna()
        assert joined["component"].to_dict() == (2 - kept["kind"]).to_dict()
        assert found.observed.index.equals(kept.index)
    assert fit["log_likelihood"]["observation"].values.tolist() == list(kept.index)
    assert slt.waic(fit, groups=kept["kind"]).value == slt.waic(fit, groups=[*kept["kind"]]).value
    with pytest.raises(slt.InputError, match="different orders"):
        slt.loo(fit, groups=kept["kind"].sort_index())
    with pytest.raises(slt.InputError, match="'freq'"):
        slt.generalization_errors(fit, {"y": [0, 1], "freq": [2, 3]}, [-1, -1])


def test_a_series_of_several_sequences_keeps_labels_that_repeat():
    y = pd.Series(np.repeat([0, 9, 0, 9], 10) + RNG.normal(size=40), [*range(20)] * 2)
    fit = slt.sample(slt.HiddenMarkov(2), {"y": y, "sequence": np.arange(40) // 20}, **SHORT)
    assert slt.clusters(fit).labels.index.equals(y.index)
    assert fit["log_likelihood"].sizes["observation"] == 2


@pytest.mark.parametrize(
    "labels",
    [
        pd.Index(["ann", "bo", "çem"], name="who"),
        pd.Index([5, 5, 1]),
        pd.Index([1, "1", None]),
        pd.Index([True, False, True]),
        pd.Index([datetime.date(2024, 1, day) for day in (1, 2, 3)]),
        pd.CategoricalIndex(["b", "a", "c"]),
        pd.interval_range(0, 3, closed="left"),
        pd.CategoricalIndex(pd.cut([1, 2, 9], 2)),
        pd.interval_range(pd.Timestamp("2024-03-30", tz="Europe/Oslo"), periods=3),
        pd.Index([5, 5, 2**60 + 1], dtype="Int64"),
        pd.Index([decimal.Decimal("0.1"), uuid.UUID(int=1), datetime.time(9)]),
        pd.date_range("2024", periods=3),
        pd.date_range("2024", periods=3, tz="Europe/Oslo"),
        pd.period_range("2024-01", periods=3, freq="M"),
        pd.to_timedelta([1, 2, 3], "s"),
        pd.MultiIndex.from_arrays([["a", "a", "b"], [1, 2, 1]], names=["site", "visit"]),
    ],
    ids=lambda labels: labels.inferred_type,
)
def test_any_labels_survive_a_file(tmp_path, labels):
    group = xr.Dataset({"y": ("observation", [1, 2, 3])}, row_labels.as_coords(labels))
    xr.DataTree.from_dict({"observed_data": group}).to_netcdf(tmp_path / "fit.nc")
    found = row_labels.of_fit(xr.open_datatree(tmp_path / "fit.nc"))
    assert (found.tolist(), found.names) == (labels.tolist(), labels.names)
    joined = pd.DataFrame(index=labels).assign(k=pd.Series([1, 2, 3], found))
    assert joined["k"].tolist() == [1, 2, 3]


ITEMS = pd.DataFrame(Y, columns=list("abcd"))
MEASURES = pd.DataFrame(RNG.normal(size=(40, 4)), columns=list("abcd"))


@pytest.mark.parametrize(
    ("y", "complaint"),
    [
        (ITEMS.assign(e=6 - ITEMS["b"]), "'e' is fixed by 'b', as a reversed"),
        (ITEMS.assign(e=ITEMS[["a", "c", "d"]].sum(axis=1)), "'e' is fixed by 'a', 'c', 'd'"),
        (ITEMS.assign(e=ITEMS[["a", "b", "c"]].mean(axis=1).round(1)), "as a total or a mean"),
        (MEASURES.assign(e=MEASURES.sum(axis=1)).round(2), "as a total or a mean"),
        (MEASURES.assign(e=1.8 * MEASURES["a"] + 32).astype("float32"), "'e' is fixed by 'a'"),
        (ITEMS.assign(e=6 - ITEMS["b"] + (ITEMS.index == 7)), "97.5% of the rows by 'b'"),
        (ITEMS.assign(e=ITEMS["a"] + ITEMS["c"] + 50 * (ITEMS.index == 7)), "rows by 'a', 'c'"),
        ((ITEMS.T - ITEMS.mean(axis=1)).T.round(1), "the same sum"),
        (MEASURES.cov().assign(m=MEASURES.mean()), "matrix of correlations"),
        (np.c_[MEASURES.mean(), MEASURES.std(), MEASURES.corr()].round(2), "matrix of correl"),
        (np.r_[MEASURES.cov(), [MEASURES.mean()]], "matrix of correlations"),
        (MEASURES.corr().round(2), "matrix of correlations"),
        (MEASURES.corr()[["d", "a", "b"]], "matrix of correlations"),
        (MEASURES.cov(), "matrix of correlations"),
        (np.tril(MEASURES.corr()), "matrix of correlations"),
    ],
)
def test_redundant_columns_and_matrices_get_no_factor(y, complaint):
    with pytest.raises(slt.InputError, match=complaint):
        slt.free_energy(slt.FactorModel(1), {"y": y})
    slt.FactorModel(1).bind(Dataset({"y": y}, is_stored=True))  # an earlier version's fit opens


@given(st.integers(0, 10**6), st.integers(8, 80), st.integers(2, 12), st.sampled_from([0.01, 1]))
def test_items_that_merely_correlate_are_taken(seed, n, width, noise):
    rng = np.random.default_rng(seed)
    y = rng.normal(size=(n, 1)) + rng.normal(0, noise, (n, width))
    assert slt.FactorModel(1).bind(Dataset({"y": y.round(3)})).doubts == ()


def test_a_rounded_score_is_pointed_out_and_close_measurements_are_not():
    score = (4.3 * (ITEMS["a"] + ITEMS["c"])).round()
    (text,) = slt.FactorModel(1).bind(Dataset({"y": ITEMS.assign(e=score)})).doubts
    assert "explained by 'a', 'c'" in text
    rng = np.random.default_rng(1)
    body = 160 + 9 * (rng.normal(size=(200, 1)) + rng.normal(0, 0.23, (200, 5)))
    rare = rng.normal(size=(200, 1)) + rng.normal(0, 0.3, (200, 5)) > 1.5
    for y in (body.round(), np.c_[body, rng.normal(size=(200, 3))], rare):
        assert slt.FactorModel(1).bind(Dataset({"y": y})).doubts == ()


def test_other_families_point_out_a_copy():
    y = pd.concat([ITEMS.assign(e=6 - ITEMS["b"])] * 2)
    diagonal = slt.NormalMixture(2, covariance="diagonal")
    for model in (slt.LatentClass(2), diagonal, slt.HiddenMarkov(2)):
        assert "'e' is fixed by 'b'" in model.bind(Dataset({"y": y})).doubts[0]
    with pytest.raises(slt.InputError, match="fixed by the others"):
        slt.NormalMixture(2).bind(Dataset({"y": y}))


def test_a_frequency_table_without_its_counts_is_pointed_out():
    people = pd.DataFrame(np.random.default_rng(1).integers(2, size=(200, 4)))
    assert slt.LatentClass(2).bind(Dataset({"y": people})).doubts == ()
    (text,) = slt.LatentClass(2).bind(Dataset({"y": people.drop_duplicates()})).doubts
    assert "frequency table" in text


def test_log_likelihoods_from_elsewhere_keep_their_labels_and_a_warning_names_the_row():
    values = np.random.default_rng(1).normal(-1, [0.1, 3, 0.1], (4, 100, 3))
    named = xr.DataArray(values, {"who": ["ann", "bo", "cy"]}, ("chain", "draw", "who"))
    assert "row bo" in slt.waic(slt.from_log_lik(named, inv_temp=1)).warnings[-1]
