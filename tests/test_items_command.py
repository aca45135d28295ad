"""Weights, gaps, mixed items and covariates, from a file; and the covariates' effects."""

import json

import numpy as np
import pandas as pd
import pytest

import slt_stan as slt
from slt_stan.cli import main, sizes
from slt_stan.cli.parser import build_parser
from tests.helpers import assert_agrees
from tests.oracles import items

pytestmark = pytest.mark.usefixtures("interpreted")

SURVEY = """\
smokes,age,visits,sex,dose,n
no,31.5,0,f,1,9
yes,,4,m,2.5,2
,47,NA,f,9.5,0
,,,m,3,1
yes,9,2,F,4,3
Source: the clinic,,,,,
"""
FLAGS = "--y smokes age visits --kinds age=normal visits=poisson --covariates sex dose --weights n"


def read(tmp_path, text, flags=FLAGS, family="latent-class"):
    (path := tmp_path / "survey.csv").write_text(text)
    return sizes.read(build_parser().parse_args(["select", family, str(path), *flags.split()]))[0]


def test_a_file_gives_each_key(tmp_path, capsys):
    data = read(tmp_path, SURVEY.partition("Source")[0], f"{FLAGS} --missing 9")
    assert data["y"].astype(object).fillna("").to_numpy().tolist() == [
        ["no", 31.5, 0],
        ["yes", "", 4],
        ["", 47, ""],
        ["yes", "", 2],
    ]
    assert data["weights"].tolist() == [9, 2, 0, 3]
    assert data["covariates"].to_dict("list") == {"sex": list("fmff"), "dose": [1, 2.5, 9.5, 4]}
    assert "1 row(s) with no answer, the first on line 5" in capsys.readouterr().err


def test_a_step_with_no_value_stays_in_its_series(tmp_path):
    data = read(tmp_path, "day,v\n1,2.5\n2,\n3,7\n", "--y v", "hidden-markov")
    assert data["y"]["v"].isna().tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("text", "flags", "complaint"),
    [
        (SURVEY, FLAGS, "line 7, column 'n': the value is missing"),
        (SURVEY.replace("m,2.5", ",2.5"), FLAGS, "line 3, column 'sex': the value is missing"),
        (SURVEY.replace("2.5", "lots"), FLAGS, "line 3, column 'dose': 'lots' is not a plain"),
        (SURVEY, "--y smokes --kinds age=normal", "not among the columns of --y"),
        (SURVEY, "--y age --kinds age=normal age=poisson", "two kinds"),
        (SURVEY, "--y smokes --exposure dose", "is for counts"),
        (SURVEY, "--y smokes sex --covariates sex", "named twice"),
    ],
)
def test_a_bad_file_is_refused_with_the_place(tmp_path, text, flags, complaint):
    with pytest.raises(slt.InputError, match=complaint):
        read(tmp_path, text, flags)


def test_a_covariates_bayes_factor_is_the_ratio_of_exact_integrals(tmp_path):
    model, data, whole = items.predicted()
    slt.free_energy(model, data, seed=1).save(tmp_path / "saved.nc")
    found = slt.covariate_effects(slt.open_ladder(tmp_path / "saved.nc").free_energy())
    for left_out, other in (("dose", "sex"), ("sex", "dose")):
        value, mcse = found.bayes_factors.loc[left_out]
        assert abs(value - (items.predicted([other]).free_energy - whole)) < 4 * mcse < 0.15
    assert found.odds_ratios.index.tolist() == [("dose", 2), ("sex: m", 2)]


def test_effects_need_covariates():
    model, data, _ = items.predicted([])
    with pytest.raises(slt.InputError, match="no 'covariates'"):
        slt.covariate_effects(slt.free_energy(model.resized(1), data))
    with pytest.raises(slt.InputError, match="takes the result of"):
        slt.covariate_effects(model)


@pytest.mark.full
def test_the_command_finds_the_true_odds_ratio(tmp_path, capsys):
    rng = np.random.default_rng(1)
    dose, noise = rng.integers(0, 5, 2000), rng.integers(2, size=2000)
    is_second = rng.logistic(size=2000) < np.log(2) * dose - 2.5
    answers = rng.uniform(size=(2000, 4)) < np.where(is_second, 0.85, 0.15)[:, None]
    people = pd.DataFrame(answers * 1, columns=list("abcd")).assign(dose=dose, noise=noise)
    people.value_counts().to_csv(tmp_path / "table.csv")
    flags = "--y a b c d --covariates dose noise --weights count --sizes 2 --seed 1 --json"
    assert main(["choose-size", "latent-class", str(tmp_path / "table.csv"), *flags.split()]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["odds_ratios"][0]["odds_ratio"] == pytest.approx(2, rel=0.15)
    of_dose, of_noise = (row["log_bayes_factor"] for row in found["bayes_factors"])
    assert of_dose > 50 > 0 > of_noise


def test_the_order_of_a_covariates_levels_changes_no_free_energy():
    rng = np.random.default_rng(1)
    town = rng.choice(["Ayr", "Ely", "Rye"], 150, p=[0.1, 0.6, 0.3])
    is_second = rng.logistic(size=150) < np.where(town == "Ayr", 3, -0.5)
    y = rng.uniform(size=(150, 4)) < np.where(is_second, 0.85, 0.15)[:, None]
    first, second = (
        slt.free_energy(
            slt.LatentClass(2),
            {"y": y, "covariates": pd.Series(pd.Categorical(town, order))},
            seed=seed,
        )
        for seed, order in enumerate([["Ayr", "Ely", "Rye"], ["Ely", "Rye", "Ayr"]])
    )
    assert_agrees(first, second.value, second.mcse, mcse_below=0.03)


def test_a_column_has_one_role():
    cells = [(a, b) for a in "xy" for b in "uvw"]
    table = pd.DataFrame(cells, columns=["a", "b"]).assign(freq=[9, 3, 4, 1, 2, 12])
    model = slt.LatentClass(1)
    assert "frequency table" in slt.free_energy(model, {"y": table}).warnings[0]
    for key, name in [("weights", "freq"), ("covariates", "a")]:
        with pytest.raises(slt.InputError, match=f"'{name}' is in both 'y' and '{key}'"):
            slt.free_energy(model, {"y": table, key: table[name]})
    found = slt.clusters(slt.free_energy(model, {"y": table[["a", "b"]], "weights": table.freq}))
    with pytest.raises(slt.InputError, match="no outcome"):
        found.outcome(table["a"])


def test_words_in_a_series_are_told_of_kinds():
    with pytest.raises(slt.InputError, match=r"not a number.*kinds="):
        slt.free_energy(slt.HiddenMarkov(1), {"y": pd.DataFrame({"mood": [*"abab"]})})


def test_a_series_out_of_order_is_refused():
    y = pd.Series(np.sin(range(12)), pd.date_range("2020-01-01", periods=12))
    with pytest.raises(slt.InputError, match="order of time"):
        slt.free_energy(slt.HiddenMarkov(2), {"y": y.sample(frac=1, random_state=1)})
