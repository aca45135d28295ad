"""What each release stored still opens, and what was written against it still runs."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
import xarray as xr
from scipy import stats

import slt_stan as slt
from slt_stan.cli.parser import build_parser
from tests.helpers import ROOT, assert_agrees
from tests.released import calls, calls_0_2, calls_0_3, family

FOLDER = ROOT / "tests" / "released"
NUMBERS = json.loads((FOLDER / "numbers.json").read_text())
FOLDER_0_2 = FOLDER / "0.2"
NUMBERS_0_2 = json.loads((FOLDER_0_2 / "numbers.json").read_text())
FOLDER_0_3 = FOLDER / "0.3"
NUMBERS_0_3 = json.loads((FOLDER_0_3 / "numbers.json").read_text())


@pytest.fixture(params=[FOLDER, FOLDER_0_2], ids=["0.1", "0.2"])
def interface(request):
    return json.loads((request.param / "interface.json").read_text())


@pytest.mark.parametrize("name", ["built_in_fit", "own_fit"])
def test_a_stored_fit_gives_the_same_numbers(name):
    with xr.open_datatree(FOLDER / f"{name}.nc") as fit:
        assert calls.numbers_of_fit(fit) == pytest.approx(NUMBERS[name], rel=1e-9)


def test_a_stored_ladder_gives_the_same_numbers():
    ladder = slt.open_ladder(FOLDER / "ladder.nc")
    assert calls.numbers_of_ladder(ladder) == pytest.approx(NUMBERS["ladder"], rel=1e-6)


@pytest.mark.parametrize("study", [calls.built_in_study, calls.own_study])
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


def test_a_study_resumes_after_its_model_gains_a_setting_with_a_default(tmp_path):
    grown = dataclasses.make_dataclass(
        "ReducedRank", [("novelty", tuple, (1, 2))], bases=(slt.ReducedRank,), frozen=True
    )
    folder = shutil.copytree(FOLDER / "built_in_study", tmp_path / "study")
    assert len(calls.built_in_study(folder, 2, grown)) == 4
    with pytest.raises(slt.InputError, match="different study"):
        calls.built_in_study(folder, 2, lambda rank, **rest: grown(rank, (3,), **rest))


def test_every_released_name_takes_its_released_arguments(interface):
    today = calls.interface()
    for path, released in interface["names"].items():
        now = {name: (kind, required) for name, kind, required in today[path]}
        for place, (name, kind, required) in enumerate(released):
            assert name in now, (path, name)
            if kind == "POSITIONAL_OR_KEYWORD":
                assert today[path][place][:2] == [name, kind], (path, name)
            assert required or not now.pop(name)[1], (path, name)
            now.pop(name, None)
        assert not any(needed and "VAR" not in kind for kind, needed in now.values()), path


def test_every_released_flag_remains(interface):
    assert set(interface["flags"]) <= set(calls.flags(build_parser()))


def test_a_family_written_against_the_released_protocol():
    y = np.random.default_rng(0).normal(1, 1, 15)
    estimate = slt.free_energy(family.Level(), {"y": y}, seed=1)
    exact = -stats.multivariate_normal.logpdf(y, cov=np.eye(15) + 4)
    assert_agrees(estimate, exact, mcse_below=0.05)
    fit = slt.sample(family.Level(), {"y": y}, inv_temp=0.5, seed=1)
    assert slt.waic(fit).warnings == ("A caution of the family's own.",)


def test_a_released_family_that_samples_by_itself():
    data, _ = slt.truths.ExpNetworkTruth().simulate(10, seed=1)
    theirs, ours = (
        slt.sample(model, data, **calls.SHORT) for model in (family.OwnChain(), slt.ExpNetwork())
    )
    assert theirs["posterior"]["a"].equals(ours["posterior"]["a"])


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


def test_a_half_finished_study_of_a_mixture_resumes(tmp_path):
    folder = shutil.copytree(FOLDER_0_2 / "counts_study", tmp_path / "study")
    before = (folder / "results.jsonl").read_bytes()
    table, unbroken = calls_0_2.counts_study(folder, 2), np.array(NUMBERS_0_2["counts_study"])
    assert (folder / "results.jsonl").read_bytes().startswith(before)
    old = (table["replicate"] == 0).to_numpy()
    assert table["value"][old].tolist() == unbroken[old, 0].tolist()
    room = 4 * np.hypot(table["mcse"], unbroken[:, 1])
    assert (np.abs(table["value"] - unbroken[:, 0]) <= room).all()


def test_a_ranking_of_a_familys_free_energies_has_wbic_beside_them():
    data = slt.truths.PoissonMixtureTruth([0.5, 0.5], [2, 7]).simulate(40, 1).data
    results = {k: slt.free_energy(slt.PoissonMixture(k), data, seed=1) for k in (1, 2)}
    assert "wbic" not in slt.compare(results, criterion="free_energy")
    table = slt.compare(results)
    assert table.loc[2, "wbic"] == results[2].ladder.wbic().value
    assert table["wbic"].to_numpy() == pytest.approx(table["free_energy"], abs=4)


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
