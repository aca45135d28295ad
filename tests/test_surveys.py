"""Surveys as people save them: codes for gaps, words, ids, and several sheets."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import slt_stan as slt
from slt_stan.cli import main
from slt_stan.cli.common import as_flags
from slt_stan.dataset import Dataset
from tests.helpers import read_table

SURVEY = "id,a,b\n1,Yes,1\n2,None,2\n3,,2\n4,Yes,\n"


@pytest.mark.parametrize(
    "text",
    [
        SURVEY,
        SURVEY.replace("4,Yes,", "4, YES ,NA").replace("3,,2", "3,n/a,2.0"),
        SURVEY.replace("4,Yes", "4,Ｙｅｓ.").replace("None,2", "None,２"),
        "Survey\n" + SURVEY.replace(",", ";").replace(";2\n", ";2,0\n"),
    ],
)
def test_answers_as_people_save_them(tmp_path, text):
    (tmp_path / "t.csv").write_text(text)
    table = read_table(tmp_path / "t.csv", ["a", "b"], texts=["a", "b"])
    assert table.astype(object).fillna(0).to_numpy().tolist() == [
        ["Yes", 1],
        ["None", 2],
        [0, 2],
        ["Yes", 0],
    ]


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        ("Sleep well?,Happy?,", "row 2 has no answer in common"),
        ("no,no,unsure", "'unsure' stands among"),
        ("no,#REF!,1", "'#REF!' is a spreadsheet's error"),
    ],
)
def test_a_row_that_holds_no_answers_is_refused(tmp_path, row, complaint):
    (tmp_path / "t.csv").write_text(f"a,b,c\n{row}\n" + "yes,no,1\nno,yes,2\n" * 15)
    with pytest.raises(slt.InputError, match=complaint):
        answers = read_table(tmp_path / "t.csv", list("abc"), texts=list("abc"))
        slt.LatentClass(1).bind(Dataset({"y": answers}))


def test_from_a_survey_file_to_its_classes(tmp_path, capsys):
    kind = np.arange(60) < 40
    flips = np.random.default_rng(1).uniform(size=(60, 6)) < 0.03
    frame = pd.DataFrame(np.where(kind[:, None] ^ flips, "yes", "no"), columns=list("abcdef"))
    frame.to_csv(survey := tmp_path / "survey.csv", index=False)
    words = [
        "select",
        "latent-class",
        str(survey),
        "--y",
        *"abcdef",
        "--sizes",
        "1-3",
        "--seed",
        "1",
    ]
    assert main([*words, "--clusters", str(tmp_path / "out.csv")]) == 0
    assert "Size 2 is the most probable" in capsys.readouterr().out
    written = pd.read_csv(tmp_path / "out.csv", index_col="line")
    assert written["component"].to_dict() == dict(enumerate(2 - kind, 2))
    assert main([*words, "--clusters", str(survey)]) == 2


SCORES = np.random.default_rng(1).integers(1, 6, (40, 4))
WORDS = np.array(["Strongly disagree", "Disagree", "Neutral", "Agree", "Strongly agree"])
FAMILIES = (
    slt.NormalMixture,
    slt.PoissonMixture,
    slt.HiddenMarkov,
    slt.FactorModel,
    slt.LatentClass,
    slt.ReducedRank,
    slt.TanhNetwork,
)


def doubts(family, y):
    inputs = {"x": np.sin(np.arange(len(y)))} if family in FAMILIES[-2:] else {}
    return family(1).bind(Dataset({"y": y, **inputs})).evidence_doubts


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_points_out_a_code_for_a_gap(family):
    coded = SCORES.copy()
    coded[3, 1:3] = 99
    assert doubts(family, SCORES) == ()
    (text,) = doubts(family, coded)
    assert "column 1 (and 1 more)" in text
    assert "99" in text


@given(st.integers(0, 10_000), st.sampled_from([0.3, 1, 3, 8, 80, 95, 1000]))
def test_plain_counts_are_not_taken_for_codes(seed, rate):
    counts = np.random.default_rng(seed).poisson(rate, (60, 2))
    assert doubts(slt.PoissonMixture, counts) == ()


def test_a_code_among_words_and_a_row_number_are_pointed_out_under_any_criterion():
    words = pd.DataFrame(WORDS[SCORES - 1])
    words.iloc[:3, 0] = "-99"
    table = slt.select({1: slt.LatentClass(1)}, {"y": words}, criterion="sbic")
    assert "has the answer -99" in table["warnings"][1]
    assert "counts the rows" in doubts(slt.FactorModel, np.c_[np.arange(40), SCORES])[0]


def test_the_words_of_a_scale_keep_their_order():
    posterior = slt.LatentClass(1).bind(Dataset({"y": {"q": WORDS[SCORES[:, 0] - 1]}}))
    assert posterior.observations.coords["answer"] == [f"q: {word}" for word in WORDS]


def test_declared_codes_are_gaps_and_all_gaps_in_numbers_are_listed(tmp_path):
    (path := tmp_path / "t.csv").write_text("a,b\n1,2\n-99.0,1\nSkip,-99\n2,-99\n")
    table = read_table(path, "ab", texts="ab", missing=["-99", "skip"])
    assert table.fillna(0).T.to_dict("list") == {2: [1, 2], 3: [0, 1], 5: [2, 0]}
    with pytest.raises(slt.InputError, match=r"line 3, column 'a'.* 2 more rows have gaps: 4, 5"):
        read_table(path, "ab", missing=["-99", "skip"])


def test_the_only_sheet_with_the_columns_is_taken(tmp_path):
    def write(**sheets):
        with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
            for name, columns in sheets.items():
                pd.DataFrame(columns).to_excel(book, sheet_name=name, index=False)
        return read_table(tmp_path / "t.xlsx", ["a"])["a"].tolist()

    assert write(codebook={"item": [0]}, data={"a": [1, 5]}) == [1, 5]
    assert write(first={"a": [3, 4]}, second={"a": [1, 5]}) == [3, 4]
    with pytest.raises(slt.InputError, match="'one', 'two'"):
        write(codebook={"item": [0]}, one={"a": [1]}, two={"a": [2]})


def test_memberships_carry_the_spreadsheets_rows_and_ids_that_stay_text(tmp_path):
    kind = np.arange(30) < 20
    frame = pd.DataFrame({item: np.where(kind, "yes", "no") for item in "abcd"})
    frame = frame.assign(who=["=1+1", *(f"{k:03}" for k in range(1, 30))], note="one\ntwo")
    frame.to_csv(tmp_path / "t.csv", index=False)
    words = ["select", "latent-class", f"{tmp_path}/t.csv", "--y", *"abcd", "--sizes", "2"]
    words += ["--seed", "1", "--criterion", "sbic", "--id", "who", "--plot", f"{tmp_path}/o.png"]
    assert main([*words, "--clusters", f"{tmp_path}/3"]) == 2
    assert main([*words, "--clusters", f"{tmp_path}/o.xlsx"]) == 0
    written = pd.read_excel(tmp_path / "o.xlsx", dtype={"who": str})
    assert written["line"].tolist() == list(range(2, 32))
    assert written["who"].tolist()[:2] == ["'=1+1", "001"]
    assert written["component"].tolist() == (2 - kind).tolist()
    assert (tmp_path / "o.png").read_bytes().startswith(b"\x89PNG")


def test_the_command_names_remedies_by_its_own_flags():
    text = 'Pass fraction=0.1, criterion="free_energy" or whiten=True. Raise max_draws.'
    flags = "Pass --fraction 0.1, --criterion free-energy or --whiten. Raise --max-draws."
    assert as_flags(text) == flags
    assert as_flags('Use method="variance", or log_lik=.') == 'Use method="variance", or --log-lik.'


@pytest.mark.parametrize("cell", ["(99)", "99-"])
def test_an_accountants_negative_is_no_new_answer(tmp_path, cell):
    (tmp_path / "t.csv").write_text(f"a,b\n1,{cell}\n2,1\n1,{cell}\n")
    with pytest.raises(slt.InputError, match=r"line 2, column 'b'.*may be a negative number"):
        read_table(tmp_path / "t.csv", ["a", "b"], texts=["a", "b"])
