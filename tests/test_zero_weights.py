"""Rows of weight 0 change nothing, except that their answers are possible ones."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib import pyplot

import slt_stan as slt
from slt_stan.cli import main

pytestmark = pytest.mark.usefixtures("interpreted")

RNG, N = np.random.default_rng(1), 40
CLASS = np.arange(N) % 8 < 4
PEOPLE = pd.DataFrame(
    {
        "smokes": np.where(RNG.random(N) < 0.2 + 0.6 * CLASS, "yes", "no"),
        "grade": 1 + RNG.binomial(2, 0.2 + 0.6 * CLASS),
        "age": RNG.normal(30 + 20 * CLASS, 4),
        "height": RNG.normal(160 + 15 * CLASS, 5),
        "reach": RNG.normal(160 + 15 * CLASS, 5),
        "visits": RNG.poisson(1 + 5 * CLASS),
        "site": RNG.choice(["b", "c", "d"], N),
        "dose": RNG.normal(size=N),
        "years": RNG.uniform(1, 2, N),
        "who": np.arange(N) // 10,
        "count": 1 + np.arange(N) // 10 % 2,
    },
    index=2 * np.arange(N),
)
# One with values of its own, one that is blank, one that is unfit, and a copy of the first person.
NOBODY = pd.DataFrame(
    [
        ["no", 3, -999, 1e9, 0, 500, "a", 1e6, 1e-9, 77, 0],
        [*[np.nan] * 10, 0],
        ["yes", 1, np.inf, 3, 3, -1.5, "z", np.inf, 0, 1, 0],
        [*PEOPLE.iloc[0, :-1], 0],
    ],
    index=[-1, 11, 31, 99],
    columns=PEOPLE.columns,
)
EVERYONE = pd.concat([PEOPLE, NOBODY]).sort_index()
KINDS = {"age": "normal", "visits": "poisson"}
SIZES = ["age", "height", "reach"]
CASES = {
    "answers": (slt.LatentClass(2), {"y": ["smokes", "grade"], "covariates": ["site", "dose"]}),
    "mixed": (slt.LatentClass(2, kinds=KINDS), {"y": ["smokes", *KINDS], "exposure": "years"}),
    "full": (slt.NormalMixture(2, covariance="full"), {"y": SIZES}),
    "counts": (slt.PoissonMixture(2), {"y": "visits", "exposure": "years"}),
    "states": (slt.HiddenMarkov(2), {"y": "age", "sequence": "who"}),
    "factors": (slt.FactorModel(1), {"y": SIZES}),
}
SHORT = {"seed": 1, "iter_sampling": 100, "sampler": "population"}


def data_of(frame, keys):
    return {key: frame[columns] for key, columns in (keys | {"weights": "count"}).items()}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("form", [lambda v: v, np.asarray], ids=["pandas", "arrays"])
def test_a_ranking_is_that_of_the_data_without_them(name, form):
    model, keys = CASES[name]
    tables = [
        slt.select(
            {"it": model},
            {
                k: v if k == "y" and name == "mixed" else form(v)
                for k, v in data_of(frame, keys).items()
            },
            criterion="sbic",
            seed=1,
        )
        for frame in (EVERYONE, PEOPLE)
    ]
    pd.testing.assert_frame_equal(*tables, check_exact=True)


@pytest.mark.parametrize(
    "name",
    [k if k in ("answers", "mixed") else pytest.param(k, marks=pytest.mark.full) for k in CASES],
)
def test_a_stored_fit_has_the_same_draws_and_reports(name, tmp_path):
    model, keys = CASES[name]
    whole, plain = (
        slt.sample(model, data_of(frame, keys), **SHORT) for frame in (EVERYONE, PEOPLE)
    )
    xr.testing.assert_equal(whole["posterior"], plain["posterior"])
    whole.to_netcdf(tmp_path / "fit.nc")
    whole = xr.load_datatree(tmp_path / "fit.nc")
    assert slt.waic(whole).value == slt.waic(plain).value
    if name == "factors":
        return
    ours, theirs = slt.clusters(whole), slt.clusters(plain)
    assert (repr(ours), ours.entropy) == (repr(theirs), pytest.approx(theirs.entropy))
    assert ours.membership.index.equals(EVERYONE.index)
    assert ours.membership.sum(axis=1).to_numpy() == pytest.approx(1)
    pd.testing.assert_frame_equal(ours.membership.loc[PEOPLE.index], theirs.membership)
    limits = [slt.plots.clusters(found).axis() for found in (ours, theirs)]
    pyplot.close("all")
    assert limits[0] == limits[1]
    if name != "states":
        assert ours.membership.loc[99].to_numpy() == pytest.approx(ours.membership.loc[0])
        outcome = EVERYONE["dose"].rename("score")
        pd.testing.assert_frame_equal(ours.outcome(outcome), theirs.outcome(outcome))
        by_group = [
            slt.waic(whole, groups=EVERYONE.index // 8),
            slt.waic(plain, groups=PEOPLE.index // 8),
        ]
        assert by_group[0].value == by_group[1].value
    if name == "mixed":
        pd.testing.assert_frame_equal(ours.local_dependence(), theirs.local_dependence())


@pytest.mark.parametrize("form", [lambda v: v, np.asarray], ids=["pandas", "arrays"])
def test_their_answers_count_as_possible_ones(form):
    y = pd.DataFrame({"first": [1, 2, 3], "second": [1, 2, 2]})
    model = slt.LatentClass(1, answer_concentration=1)
    found = slt.free_energy(model, {"y": form(y), "weights": [4, 2, 0]}, seed=1)
    # Under uniform priors, K answers have the evidence (K − 1)! 4! 2! / (6 + K − 1)!.
    assert found.value == pytest.approx(-np.log(2 * 48 / 40320) - np.log(48 / 5040))


def test_an_error_names_the_row_as_the_user_counts_it():
    data = {"y": [7, 1, 2, -3, 4], "weights": [0, 1, 1, 1, 1]}
    with pytest.raises(slt.InputError, match="row 3 is -3"):
        slt.sample(slt.PoissonMixture(1), data)


def test_the_command_line_leaves_them_out(tmp_path, capsys):
    flags = "--y smokes grade --covariates site --weights count --sizes 1-2 --criterion sbic --json"
    printed = []
    for frame in (EVERYONE.drop(index=31).fillna({"smokes": "no"}), PEOPLE):
        frame.to_csv(path := tmp_path / "survey.csv", index=False)
        assert main(["select", "latent-class", str(path), *flags.split(), "--seed", "1"]) == 0
        printed.append(capsys.readouterr().out)
    assert printed[0] == printed[1]
