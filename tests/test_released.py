"""What each release stored still opens."""

import dataclasses
import functools
import json
import shutil

import numpy as np
import pytest
import xarray as xr

import slt_stan as slt
from slt_stan import formats
from slt_stan.draws import fits
from tests.helpers import ROOT
from tests.released import calls, calls_0_2, calls_0_3

FOLDER = ROOT / "tests" / "released"
NUMBERS = json.loads((FOLDER / "numbers.json").read_text())
FOLDER_0_2 = FOLDER / "0.2"
NUMBERS_0_2 = json.loads((FOLDER_0_2 / "numbers.json").read_text())
FOLDER_0_3 = FOLDER / "0.3"
NUMBERS_0_3 = json.loads((FOLDER_0_3 / "numbers.json").read_text())


@pytest.mark.parametrize("name", ["built_in_fit", "own_fit"])
def test_a_stored_fit_gives_the_same_numbers(name):
    with xr.open_datatree(FOLDER / f"{name}.nc") as fit:
        assert calls.numbers_of_fit(fit) == pytest.approx(NUMBERS[name], rel=1e-9)


def test_a_stored_ladder_gives_the_same_numbers():
    ladder = slt.open_ladder(FOLDER / "ladder.nc")
    assert calls.numbers_of_ladder(ladder) == pytest.approx(NUMBERS["ladder"], rel=1e-6)


@pytest.mark.parametrize("study", [calls.built_in_study, calls.own_study])
@pytest.mark.usefixtures("given_seeds")
def test_a_half_finished_study_resumes(study, tmp_path):
    folder = shutil.copytree(FOLDER / study.__name__, tmp_path / "study")
    before = (folder / "results.jsonl").read_bytes()
    table, unbroken = study(folder, 2), np.array(NUMBERS[study.__name__])
    assert (folder / "results.jsonl").read_bytes().startswith(before)
    assert (table["error"] == "").all()
    old = (table["replicate"] == 0).to_numpy()
    assert table["value"][old].tolist() == unbroken[old, 0].tolist()
    # Another processor may round differently, and its chains then differ as another seed's would.
    room = 6 * np.where(table["quantity"] == "slope", 0.05, unbroken[:, 1])
    assert (np.abs(table["value"] - unbroken[:, 0]) <= room).all()


def test_a_study_keeps_a_former_default_only_where_the_user_names_no_other(tmp_path):
    folder = shutil.copytree(FOLDER / "built_in_study", tmp_path / "study")
    plain, whitened = (functools.partial(slt.ReducedRank, whiten=flag) for flag in (False, True))
    with pytest.raises(slt.InputError, match="different study"):
        calls.built_in_study(folder, 1, whitened)
    resumed = calls.built_in_study(folder, 2)
    assert resumed["value"].equals(calls.built_in_study(folder, 2)["value"])
    afresh = calls.built_in_study(tmp_path / "new", 2, plain)
    is_new = resumed["replicate"] == 1
    assert resumed["value"][is_new].equals(afresh["value"][is_new])
    with pytest.raises(slt.InputError, match="different study"):
        calls.built_in_study(tmp_path / "new", 2)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("LatentClass", {"concentration": 1, "answer_concentration": 1}),
        ("NormalMixture", {"covariance": "diagonal", "noise_prior": "fixed"}),
        ("ReducedRank", {"whiten": False}),
        ("TanhNetwork", {"bias": False}),
    ],
)
def test_a_stored_fit_keeps_the_prior_that_was_then_the_default(name, settings):
    with xr.open_datatree(FOLDER_0_3 / f"{name}.nc") as fit:
        model, _ = fits.Fit(fit).model_and_data()
    assert settings.items() <= model.settings().items()


@pytest.mark.parametrize("name", calls_0_3.FAMILIES)
def test_every_setting_has_a_value_for_files_that_lack_it(name):
    fields = dataclasses.fields(getattr(slt, name))
    optional = {field.name for field in fields if field.default is not dataclasses.MISSING}
    assert formats.UNNAMED_SETTINGS[name].keys() == optional


def test_a_stored_fit_keeps_its_meaning_when_a_default_changes(monkeypatch):
    with xr.open_datatree(FOLDER_0_3 / "ReducedRank.nc") as fit:
        settings = json.loads(fit.attrs["model_settings"])
        del settings["intercept"]
        fit.attrs["model_settings"] = json.dumps(settings)
        monkeypatch.setitem(slt.ReducedRank.__init__.__kwdefaults__, "intercept", False)
        found = calls_0_3.numbers_of_family("ReducedRank", fit)
    assert found == pytest.approx(NUMBERS_0_3["ReducedRank"])


def test_a_stored_ladder_says_what_it_lacks():
    stored = slt.open_ladder(FOLDER / "ladder.nc").free_energy()
    assert stored.method == "ladder"
    with pytest.raises(slt.InputError, match="without a posterior"):
        _ = stored.fit


@pytest.mark.parametrize("method", ["population", "bridge"])
def test_a_stored_free_energy_opens_with_its_posterior(method):
    stored = slt.open_ladder(FOLDER_0_2 / f"{method}.nc").free_energy()
    assert stored.method == method
    assert calls_0_2.numbers_of_free_energy(stored) == pytest.approx(NUMBERS_0_2[method], rel=1e-6)


def test_a_stored_localised_fit_opens_and_is_no_posterior():
    with xr.open_datatree(FOLDER_0_2 / "localised.nc") as fit:
        assert calls_0_2.numbers_of_localised(fit) == pytest.approx(NUMBERS_0_2["localised"])
        with pytest.raises(slt.InputError, match=r"slt\.llc"):
            slt.wbic(fit)


@pytest.mark.usefixtures("given_seeds")
def test_a_half_finished_study_of_a_mixture_resumes(tmp_path):
    folder = shutil.copytree(FOLDER_0_2 / "counts_study", tmp_path / "study")
    before = (folder / "results.jsonl").read_bytes()
    table, unbroken = calls_0_2.counts_study(folder, 2), np.array(NUMBERS_0_2["counts_study"])
    assert (folder / "results.jsonl").read_bytes().startswith(before)
    old = (table["replicate"] == 0).to_numpy()
    assert table["value"][old].tolist() == unbroken[old, 0].tolist()
    room = 4 * np.hypot(table["mcse"], unbroken[:, 1])
    assert (np.abs(table["value"] - unbroken[:, 0]) <= room).all()


@pytest.mark.parametrize("name", calls_0_3.FAMILIES)
def test_a_stored_fit_of_each_family_rebuilds_its_model(name):
    with xr.open_datatree(FOLDER_0_3 / f"{name}.nc") as fit:
        assert calls_0_3.numbers_of_family(name, fit) == pytest.approx(NUMBERS_0_3[name])


def test_a_stored_free_energy_by_effects_opens_with_its_posterior():
    stored = slt.open_ladder(FOLDER_0_3 / "effects.nc").free_energy()
    assert stored.method == "effects"
    assert calls_0_3.numbers_of_effects(stored) == pytest.approx(NUMBERS_0_3["effects"])


def test_a_stored_fit_by_groups_keeps_the_groups_as_its_observations():
    with xr.open_datatree(FOLDER_0_3 / "groups.nc") as fit:
        assert calls_0_3.numbers_of_groups(fit) == pytest.approx(NUMBERS_0_3["groups"])


def test_a_stored_fit_under_a_hypothesis_rebuilds_its_model():
    with xr.open_datatree(FOLDER_0_3 / "hypothesis.nc") as fit:
        assert calls_0_3.numbers_of_hypothesis(fit) == pytest.approx(NUMBERS_0_3["hypothesis"])
