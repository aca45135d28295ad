"""The forms of a family: joined items, transforms and covariances, and how they are chosen."""

import json

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib import pyplot
from scipy import stats

import slt_stan as slt
from slt_stan.cli import main
from slt_stan.dataset import Dataset
from slt_stan.families.items.joins import Joins
from slt_stan.families.items.transforms import Power
from slt_stan.inference import laplace
from slt_stan.selection.forms import choose_first
from slt_stan.selection.screening import screen
from slt_stan.selection.size_prior import POISSON
from tests import misfits
from tests.helpers import assert_agrees
from tests.oracles import forms

pytestmark = pytest.mark.usefixtures("interpreted")

ANSWERS = np.array([[1, 1, 1], [1, 1, 0], [0, 0, 0], [0, np.nan, 0], [np.nan, 1, 1], [0, 0, 1.0]])


@pytest.mark.parametrize("classes", [1, 2])
def test_joined_items_that_are_answered_in_part_have_the_exact_free_energy(classes):
    found = slt.free_energy(slt.LatentClass(classes, joined=[(0, 1)]), {"y": ANSWERS}, seed=1)
    assert_agrees(found, forms.joined(ANSWERS, classes), mcse_below=0.05)


@pytest.mark.parametrize("side", [1, -1])
def test_a_transformed_column_has_the_exact_free_energy_in_its_own_units(side):
    y = 3 + np.random.default_rng(1).lognormal(size=15)
    priors = {"mean_prior": (0, 1), "noise_prior": (2, 1)}
    model = slt.NormalMixture(1, transform={0: (0, 3 * side)}, **priors)
    found = slt.free_energy(model, {"y": side * y}, seed=1)
    assert_agrees(found, forms.lognormal(y, 3, **priors), mcse_below=0.05)


@given(st.sampled_from([0, 0.25, 0.5, 2]), st.floats(-5, 5), st.sampled_from([1, -1]))
def test_a_power_increases_by_its_slope_and_has_an_inverse(power, origin, side):
    transform, y = Power(power, origin, side), origin + side * np.array([0.1, 1, 30])
    z, log_slope = transform.forward(y)
    assert transform.backward(z) == pytest.approx(y, abs=1e-9)
    rise = transform.forward(y + 1e-6)[0] - transform.forward(y - 1e-6)[0]
    assert rise / 2e-6 == pytest.approx(np.exp(log_slope), rel=1e-4)


@settings(max_examples=20)
@given(st.permutations(range(4)), st.integers(0, 10**6))
def test_cells_and_answers_say_the_same(order, seed):
    levels, rng = (2, 3, 4, 2), np.random.default_rng(seed)
    joins = Joins(levels, tuple(sorted([tuple(sorted(order[:3])), (order[3],)])))
    codes = rng.integers(levels, size=(9, 4))
    cells = joins.combine(codes)
    assert (joins.separate(cells) == codes).all()
    flags = np.hstack([np.eye(size)[each] for size, each in zip(joins.sizes, cells.T, strict=True)])
    answers = np.hstack([np.eye(size)[each] for size, each in zip(levels, codes.T, strict=True)])
    assert (flags @ joins.answers == answers).all()


def test_laplaces_approximation_is_near_the_free_energy_of_clear_classes():
    data = Dataset({"y": misfits.copied_item(np.random.default_rng(1))})
    model = slt.LatentClass(2, joined=[("a", "b")])
    density = model.bind(data).density
    _, rough = laplace.approximate(density, density.starts(8, np.random.default_rng(1)))
    assert rough == pytest.approx(slt.free_energy(model, data, seed=1).value, abs=0.5)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("an item copies another", "a direct effect between 'a' and 'b'"),
        ("a lognormal cluster", "the log of 'income'"),
        ("correlated rows as a series", "full covariances"),
        ("skewed five-point items", "ordinal items, by thresholds"),
    ],
)
def test_a_misfit_is_met_by_a_form_and_not_by_a_larger_size(name, words):
    family, make, size, plain = misfits.MISFITS[name]
    data, sizes = {"y": make(np.random.default_rng(1))}, [size, size + 1]
    choice = slt.choose_size(family, data, sizes, seed=1)
    assert (choice.size, choice.warnings) == (size, ())
    assert words in choice.form == choice.forms["form"][0]
    assert f"Form: {choice.form}." in repr(choice)
    assert choice.results[size].model_and_data()[0] == choice.model
    fixed = slt.choose_size(family, data, sizes, seed=1, **plain)
    assert fixed.size == size + 1
    assert words not in fixed.form


@pytest.mark.parametrize("seed", [2, 3])
def test_a_copy_is_found_among_so_few_items_that_the_classes_follow_it(seed):
    truth = slt.truths.LatentClassTruth([0.6, 0.4], [[0.8] * 6, [0.2] * 6], missing=0.05)
    y = truth.simulate(400, seed).data["y"].set_axis(list("abcdef"), axis=1)
    y["b"] = y["b"].mask(np.random.default_rng(seed + 10).uniform(size=400) < 0.7, y["a"])
    choice = slt.choose_size(slt.LatentClass, {"y": y}, [1, 2, 3], seed=1)
    assert (choice.size, choice.form) == (2, "a direct effect between 'a' and 'b'")


def test_data_that_suit_the_plain_form_keep_it():
    data = slt.truths.NormalMixtureTruth([0.5, 0.5], [[9, 9], [14, 9]]).simulate(200, 1).data
    choice = slt.choose_size(slt.NormalMixture, data, [1, 2, 3], seed=1)
    assert (choice.size, choice.form) == (2, "shared diagonal covariances")
    assert choice.forms["probability"].sum() == pytest.approx(1)
    given = slt.choose_size(slt.NormalMixture, data, [2], seed=1, covariance="full")
    assert given.form == "shared full covariances"


def test_more_columns_than_rows_get_a_diagonal_form_and_a_total_is_still_refused():
    rng = np.random.default_rng(1)
    choice = slt.choose_size(slt.NormalMixture, {"y": rng.normal(size=(8, 9))}, [1], seed=1)
    assert "diagonal" in choice.form
    y = rng.normal(size=(50, 2))
    with pytest.raises(slt.InputError, match="fixed by the others"):
        slt.choose_size(slt.NormalMixture, {"y": np.c_[y, y.sum(axis=1)]}, [1], seed=1)


def test_only_forms_that_allow_the_largest_listed_size_are_weighed():
    rng = np.random.default_rng(1)
    data = Dataset({"y": rng.normal(size=(100, 1)) + 0.3 * rng.normal(size=(100, 30))})
    first = choose_first(slt.NormalMixture(5), data, ())
    screened = screen(first, data, [1, 5], POISSON, ["transform"])
    layouts = {(each.model.variance, each.model.covariance) for each in screened}
    assert layouts == {("shared", "full"), ("shared", "diagonal"), ("separate", "diagonal")}


@pytest.mark.parametrize("unit", [1e-55, 1e60])
def test_a_log_is_found_in_any_units(unit):
    y = unit * np.random.default_rng(1).lognormal(size=80)
    assert slt.choose_size(slt.NormalMixture, {"y": y}, [1], seed=1).form.endswith("the log of y")


def test_a_transform_that_would_blur_a_narrow_cluster_is_passed_over_or_named():
    rng = np.random.default_rng(1)
    y = np.r_[rng.lognormal(1.5, 0.7, 200), rng.lognormal(6.2, 0.03, 150)].round().clip(1)
    found = slt.choose_size(slt.NormalMixture, {"y": y}, [2], seed=1).clusters
    assert found.summary.loc[(2, "noise_sd", "0"), "mean"] == pytest.approx(y[200:].std(), rel=0.2)
    fit = slt.sample(slt.NormalMixture(2, transform={0: 0}), {"y": y}, seed=1, iter_sampling=250)
    assert "transform=None" in slt.clusters(fit).warnings[0]


def test_transformed_clusters_are_reported_in_the_datas_units(tmp_path):
    rng = np.random.default_rng(1)
    is_rich = np.arange(400) < 100
    y = pd.DataFrame({"income": rng.lognormal(4 * is_rich, 0.5), "age": rng.normal(40, 9, 400)})
    model = slt.NormalMixture(2, covariance="diagonal", transform={"income": 0})
    slt.sample(model, {"y": y}, seed=1, iter_sampling=250).to_netcdf(tmp_path / "fit.nc")
    with xr.open_datatree(tmp_path / "fit.nc") as saved:
        found = slt.clusters(saved.load())
    assert set(found.summary.index.unique("parameter")) == {"weight", "mean", "noise_sd"}
    for k, centre in ((1, 0), (2, 4)):
        true = stats.lognorm(0.5, scale=np.exp(centre))
        for name, value in (("mean", true.mean()), ("noise_sd", true.std())):
            row = found.summary.loc[k, name, "income"]
            assert abs(row["mean"] - value) < 3 * row["sd"] < value
    new = pd.DataFrame({"age": 40, "income": [1, 60, 0, -5]})
    assert found.predict({"y": new}).idxmax(axis=1).tolist() == [1, 2, 1, 1]
    assert found.local_dependence()["p_value"].item() > 0.01

    ring = [line for line in slt.plots.clusters(found).lines if len(line.get_xdata()) > 9][1]
    reach = 0.5 * stats.chi.ppf(0.9, 2)
    assert np.log(np.sort(ring.get_xdata())[[0, -1]]) == pytest.approx(
        [4 - reach, 4 + reach], abs=0.3
    )
    x, total = slt.plots.clusters(found, columns="income").lines[-1].get_data()
    assert np.trapezoid(total, x) * 40 / np.ptp(y["income"]) == pytest.approx(400, rel=0.05)
    pyplot.close("all")


def test_joined_items_keep_their_own_profiles_and_are_tested_as_one():
    y = misfits.copied_item(np.random.default_rng(1))
    model = slt.LatentClass(2, joined=[["b", "a"]])
    found = slt.clusters(slt.sample(model, {"y": y}, seed=1, iter_sampling=250))
    yes = found.summary["mean"].xs(("probability", "b: 1"), level=("parameter", "of"))
    assert yes.tolist() == pytest.approx([0.2, 0.8], abs=0.06)
    pairs = found.local_dependence()
    assert pairs.loc["a + b", "df"].tolist() == [3] * 6
    assert pairs["p_adjusted"].min() > 0.01
    part = found.predict({"y": y.head(1).assign(a=np.nan, b=1, c=1, d=1, e=1, f=1)})
    assert part.loc[0, 2] > 0.9


def test_the_overlap_is_drawn_along_the_directions_that_part_the_clusters():
    means = np.outer([0, 1, 0], [0, 0, 6, 0]) + np.outer([0, 0, 1], [3, 0, 0, 0])
    y = slt.truths.NormalMixtureTruth([0.4, 0.35, 0.25], means).simulate(300, 1).data["y"]
    y = pd.DataFrame(y * [1, 1000, 1, 1], columns=[*"abcd"]).mask(np.eye(300, 4) > 0)
    model = slt.NormalMixture(3, covariance="diagonal")
    found = slt.clusters(slt.sample(model, {"y": y}, seed=1, iter_sampling=250))
    ax = slt.plots.overlap(found)
    assert ax.get_xlabel().split(",")[0].endswith(" c")
    assert ax.get_ylabel().split(",")[0].endswith(" a")
    assert "4 with a gap not shown" in ax.get_xlabel()
    first, second, _ = (
        line.get_xydata().mean(axis=0) for line in ax.lines if len(line.get_xdata())
    )
    assert np.linalg.norm(first - second) == pytest.approx(6, abs=0.6)
    with pytest.raises(slt.InputError, match="two columns of numbers"):
        slt.plots.overlap(found, columns="a")
    pyplot.close("all")


@pytest.mark.parametrize(
    ("family", "keywords", "complaint"),
    [
        (slt.NormalMixture, {"transform": "log"}, "map columns to powers"),
        (slt.NormalMixture, {"transform": {"a": "log"}}, "map columns to powers"),
        (slt.NormalMixture, {"transform": {"a": (0, 1, 2)}}, "map columns to powers"),
        (slt.NormalMixture, {"transform": {"a": -1}}, "power from 0 to 3"),
        (slt.NormalMixture, {"transform": {"z": 0}}, "'z', which is not a normal column"),
        (slt.NormalMixture, {"transform": {"a": 0}}, r"runs from 0 to 1.*\(0, -1\)"),
        (slt.NormalMixture, {"transform": {"a": (0, -1)}, "noise_sd": 1}, "not both"),
        (slt.HiddenMarkov, {"covariance": "full", "noise_sd": 1}, "makes the covariance diagonal"),
        (slt.LatentClass, {"transform": {"a": 0}}, "is for normal items"),
        (slt.LatentClass, {"joined": ["a", "b"]}, "groups of two or more"),
        (slt.LatentClass, {"joined": [("a", "b"), ("b", "c")]}, "'b' twice"),
        (slt.LatentClass, {"joined": [("a", "z")]}, "'z', which is not a categorical column"),
        (slt.LatentClass, {"joined": [[*"abcdef"]]}, "64 combinations"),
    ],
)
def test_a_wrong_form_is_told_its_fix(family, keywords, complaint):
    data = Dataset({"y": misfits.copied_item(np.random.default_rng(1), 30)})
    with pytest.raises(slt.InputError, match=complaint):
        family(2, **keywords).bind(data)


def test_the_command_finds_the_form_unless_it_is_told_not_to(tmp_path, capsys):
    misfits.copied_item(np.random.default_rng(1)).to_csv(tmp_path / "y.csv", index=False)
    words = ["choose-size", "latent-class", f"{tmp_path}/y.csv", "--y", *"abcdefgh", "--json"]
    for more, form in (([], "a direct effect"), (["--no-direct-effects"], "independent items")):
        assert main([*words, "--sizes", "2", "--seed", "1", *more]) == 0
        printed = json.loads(capsys.readouterr().out)
        assert printed["form"].startswith(form)
        assert printed["forms"][0]["form"] == printed["form"]
