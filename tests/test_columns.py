"""Each column of a file by its own rule: signs, scales, decimal marks, codes, ticks and labels."""

import json
import tempfile

import cmdstanpy
import numpy as np
import pandas as pd
import pyreadstat
import pytest
from hypothesis import given
from hypothesis import strategies as st

import slt_stan as slt
from slt_stan.cli import main
from slt_stan.dataset import Dataset
from slt_stan.families import missing_codes
from tests.helpers import PROGRAMS, read_table

pytestmark = pytest.mark.usefixtures("interpreted")

SCORES = pd.DataFrame(np.random.default_rng(1).integers(1, 6, (60, 3)), columns=list("abc"))
AGREEMENT = ["Strongly disagree", "Disagree", "Neutral", "Agree", "Strongly agree"]


@pytest.fixture
def write(tmp_path):
    def save(content, name="t.csv", **options):
        path = tmp_path / name
        if isinstance(content, str):
            path.write_text(content)
        else:
            content.to_csv(path, index=False, **options)
        return path

    return save


def worded(words):
    return SCORES.map(lambda score: words[score - 1])


def column(table, name="a"):
    return table[name].astype(object).fillna("").tolist()


@pytest.mark.parametrize(
    "words",
    [
        ["--", "-", "0", "+", "++"],
        AGREEMENT,
        ["(1) never", "(2)", "(3)", "(4)", "(5) always"],
        ["1 - Never", "2", "3", "4", "5 - Always"],
        ["Never (1)", "Rarely (2)", "At times (3)", "Mostly (4)", "Always (5)"],
    ],
)
def test_a_scale_gives_its_answers_in_order_and_its_scores(write, words):
    path = write(worded(words))
    answers = read_table(path, "abc", texts="abc")
    assert column(answers) == column(worded(words))
    posterior = slt.LatentClass(1).bind(Dataset({"y": answers[["a"]]}))
    assert posterior.observations.coords["answer"] == [f"a: {word}" for word in words]
    assert np.array_equal(read_table(path, "abc", scales="abc"), SCORES)


def test_an_item_that_lacks_an_answer_is_scored_like_the_others(write):
    scores = SCORES.assign(a=SCORES["a"].replace(2, 1))
    path = write(scores.map(lambda score: AGREEMENT[score - 1]))
    assert np.array_equal(read_table(path, "abc", scales="abc"), scores)


def test_a_word_with_no_place_on_the_scale_is_named(write):
    path = write(worded([*AGREEMENT[:4], "Don't know"]))
    with pytest.raises(slt.InputError, match=r"Don't know.* has no known place.*--missing"):
        read_table(path, "abc", scales="abc")
    assert read_table(path, "abc", scales="abc", missing=["don't know"]).max(axis=None) == 4


def test_marks_and_signs_are_answers_and_a_lone_dash_is_a_gap(write):
    path = write("a,b,c\n+,1-,yes\n-,2+,-\n,2,no\n−,1-,no\n")
    table = read_table(path, "abc", texts="abc")
    assert column(table) == ["+", "-", "", "-"]
    assert column(table, "b") == ["1-", "2+", "2", "1-"]
    assert column(table, "c") == ["yes", "", "no", "no"]
    assert column(read_table(path, "ab", texts="ab", boxes="a")) == ["yes", "no", "", "no"]


@pytest.mark.parametrize(
    ("cells", "decimal", "values"),
    [
        (["987", "1.038"], ",", [987, 1038]),
        (["987", "1.038"], ".", [987, 1.038]),
        (["987", "1,038"], ".", [987, 1038]),
        (["1,70", "1,625"], None, [1.7, 1.625]),
        (["1,70", "1.62"], None, [1.7, 1.62]),
        (["1.125", "2.250"], None, [1.125, 2.25]),
        (["1,234.5", "2,000", "12"], None, [1234.5, 2000, 12]),
        (["1.234.567", "2.000"], None, [1234567, 2000]),
        (["1\u00a0038", "987,5"], None, [1038, 987.5]),
    ],
)
def test_each_column_has_its_own_decimal_mark(write, cells, decimal, values):
    path = write(pd.DataFrame({"a": cells, "b": "26.3"}), sep="\t")
    table = read_table(path, "ab", decimal=decimal)
    assert (column(table), set(table["b"])) == (values, {26.3})


@pytest.mark.parametrize("cells", [["987", "1.038"], ["12", "1,038"], ["1.7", "1,625"]])
@pytest.mark.parametrize("separator", ",\t;")
def test_a_number_that_could_be_grouped_needs_the_users_word(write, cells, separator):
    with pytest.raises(slt.InputError, match=r"line 3, column 'a'.*--decimal"):
        read_table(write(pd.DataFrame({"a": cells, "b": 1}), sep=separator), "ab")


def test_a_workbooks_numbers_are_never_in_doubt(tmp_path):
    pd.DataFrame({"a": [987, 1.038]}).to_excel(tmp_path / "t.xlsx")
    assert column(read_table(tmp_path / "t.xlsx", "a", decimal=",")) == [987, 1.038]


def test_a_quoted_comment_may_look_like_a_row(write, capsys):
    path = write('a,b,c,d\n1,2,3,"see\n3,4,5,6"\n4,6,8,x\n')
    assert column(read_table(path, "abc")) == [1, 4]
    assert "quoted text(s) of several lines" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("low", "high", "codes"),
    [
        (0, 10, [77, 88, 99]),
        (1, 5, [8, 9]),
        (1, 7, [9]),
        (-3, 3, [-9, -8]),
        (1, 4, [-1, 98]),
        (0, 10, [-1]),
    ],
)
def test_codes_for_a_gap_are_settled_before_any_fit(write, low, high, codes):
    rng = np.random.default_rng(1)
    clean = pd.DataFrame(rng.integers(low, high + 1, (300, 3)), columns=list("abc"))
    is_coded = rng.uniform(size=clean.shape) < 0.04
    coded = clean.mask(is_coded, rng.choice(codes, clean.shape))
    path, flags = write(coded), list(map(str, codes))
    for role in ("texts", "scales"):
        with pytest.raises(slt.InputError, match=f"--missing {' '.join(flags)}\\."):
            read_table(path, "abc", **{role: "abc"})
    found = read_table(path, "abc", scales="abc", missing=flags)
    assert np.array_equal(found, clean.mask(is_coded), equal_nan=True)
    assert np.array_equal(read_table(path, "abc", scales="abc", keep=flags), coded)
    assert "far from" in slt.FactorModel(1).bind(Dataset({"y": coded})).doubts[0]


def test_a_rare_code_is_found_with_those_of_other_items_and_a_real_value_is_spared(write):
    frame = SCORES.assign(d=np.arange(60) % 11)
    frame.loc[:1, ["a", "b", "c"]] = [[8, 9, 8], [9, 9, 8]]
    with pytest.raises(slt.InputError, match=r"--missing a=8 c=8 a=9 b=9\."):
        read_table(write(frame), "abcd", scales="abcd")


@pytest.mark.parametrize(
    ("values", "codes"),
    [
        (range(300, 7000, 333), [-2, -1, -1]),
        (range(0, 101, 10), [-9, -9]),
        (range(18, 90), [98, 99, 99]),
    ],
)
def test_a_few_codes_among_measurements(values, codes):
    assert missing_codes.among_numbers(np.array([*values, *codes], float)) == sorted(set(codes))


def test_a_box_may_have_a_comma_in_its_mark_and_a_list_may_have_spaces(write):
    table = read_table(write('a,b\n"Tea, hot",1 2\n0,1\n"Tea, hot",2\n'), "ab", boxes="ab")
    assert table.map(lambda cell: cell[0]).sum().to_dict() == {
        "a": "yny",
        "b: 1": "yyn",
        "b: 2": "yny",
    }


def test_a_numbered_refusal_is_no_score(write):
    path = write(worded(["1 - Never", "2", "3", "4 - Always", "5 - Not applicable"]))
    with pytest.raises(slt.InputError, match=r"--missing 5\."):
        read_table(path, "abc", scales="abc")
    assert read_table(path, "abc", scales="abc", missing=["5"]).max(axis=None) == 4


def test_a_dash_is_an_answer_wherever_the_other_answers_or_the_user_say_so(write):
    path = write("a,b,c,d\n-,--,+,1\n1+,0,-,-\n2+,-,0,2\n1+,0,0,2\n")
    table = read_table(path, "abcd", texts="abcd", keep=["d=-"])
    assert table.notna().all(axis=None)
    scores = read_table(path, "abc", scales="abc")
    assert (scores["a"].rank().tolist(), column(scores, "b")) == ([1, 2.5, 4, 2.5], [1, 3, 2, 3])


def test_words_below_a_column_of_ids_are_no_person(write):
    rows = SCORES.assign(id=[*range(59), "% agree"])
    with pytest.raises(slt.InputError, match="line 61 is labelled '% agree'"):
        read_table(write(rows), "abc", texts="abc")


def test_a_code_may_be_for_one_column(write):
    path = write("a,b\n9,9\n1,8\n")
    assert read_table(path, "ab", scales="ab", missing=["A=9"]).count().tolist() == [1, 2]


@given(st.integers(0, 10_000), st.sampled_from([(1, 7), (1, 9), (0, 10), (-3, 3), (0, 100)]))
def test_plain_ratings_have_no_codes(seed, ends):
    ratings = np.random.default_rng(seed).integers(ends[0], ends[1] + 1, 300)
    assert missing_codes.among_numbers(ratings.astype(float)) == []


def test_codes_that_are_kept_raise_no_warning(write, capsys):
    path = write(SCORES.replace(5, 9))
    words = ["select", "latent-class", str(path), "--y", *"abc", "--sizes", "1", "--json"]
    assert main(words) == 2
    capsys.readouterr()
    assert main([*words, "--keep", "9"]) == 0
    assert json.loads(capsys.readouterr().out)[0]["warnings"] == []


@pytest.mark.parametrize("separator", [";", ", "])
@pytest.mark.parametrize("is_declared", [False, True])
def test_several_ticks_in_a_cell_are_a_box_each(write, separator, is_declared):
    lists = [["Tea", "Coffee"], ["Tea"], ["coffee"], [], ["Milk, hot", "Tea"], ["Milk, hot", "Ale"]]
    path = write(pd.DataFrame({"id": range(6), "a": list(map(separator.join, lists))}))
    table = read_table(path, "a", texts="a", boxes="a" * is_declared)
    ticks = {name: "".join(cell[0] for cell in own) for name, own in table.items()}
    expected = {"Coffee": "ynynnn", "Milk, hot": "nnnnyy", "Tea": "yynnyn", "(other)": "nnnnny"}
    assert ticks == {
        f"a: {name}": own if is_declared else own[:3] + own[4:] for name, own in expected.items()
    }


def test_an_answer_with_a_comma_is_no_list(write):
    path = write(pd.DataFrame({"a": ["Yes, often", "Yes", "No, never", "Yes, often"]}))
    assert read_table(path, "a", texts="a")["a"].nunique() == 3


def test_new_people_are_scored_on_the_same_boxes(write, tmp_path):
    kinds = pd.DataFrame(
        {"a": ["Tea;Milk", "Tea", "Milk", "Ale;Gin"] * 2 + ["Tea;Milk", "Ale;Gin"] * 20}
    )
    old = write(kinds.assign(b=kinds["a"].str[0]))
    new = write("a,b\nAle;Gin,A\nTea,T\n", "new.csv")
    flags = ["--y", "a", "b", "--sizes", "2", "--seed", "1", "--no-direct-effects", "--predict"]
    assert (
        main(["choose-size", "latent-class", str(old), *flags, str(new), f"{tmp_path}/o.csv"]) == 0
    )
    assert pd.read_csv(tmp_path / "o.csv")["component"].tolist() == [2, 1]


@pytest.mark.parametrize("suffix", [".sav", ".dta"])
def test_a_labelled_file_gives_its_gaps_labels_and_order(tmp_path, suffix):
    words = ["Worst", "Bad", "So-so", "Good", "Best"]
    labels = {name: dict(enumerate(words, 1)) for name in "ab"}
    frame = SCORES.assign(d=np.r_[987, np.full(59, 1.038)]).astype(float)
    path = tmp_path / f"t{suffix}"
    if suffix == ".sav":
        frame.loc[:9, "a"] = [8, 9] * 5
        declared = {"missing_ranges": {"a": [{"lo": 8, "hi": 9}]}}
        pyreadstat.write_sav(frame, path, variable_value_labels=labels, **declared)
    else:
        frame["a"] = ["a", "b"] * 5 + frame["a"].tolist()[10:]
        declared = {"missing_user_values": {"a": ["a", "b"]}}
        pyreadstat.write_dta(frame, path, variable_value_labels=labels, **declared)
    table = read_table(path, "Abc", texts="Abc")
    assert column(table, "A") == [""] * 10 + column(worded(words))[10:]
    assert (list(table["b"].cat.categories), column(table, "c")) == (words, column(SCORES, "c"))
    assert table.index[0] == 1
    numbers = read_table(path, "abd", scales="abd", missing=["Best"])
    assert column(numbers, "b") == column(SCORES.mask(SCORES == 5), "b")
    assert column(numbers, "d")[:2] == [987, 1.038]
    path.write_text("a,b\n1,2\n")
    with pytest.raises(slt.InputError, match=f"cannot be read as a {suffix}"):
        read_table(path, "ab")


def test_the_advice_for_rs_dump_format_works(write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(slt.InputError, match="R's dump format") as caught:
        Dataset(write("N <- 2\ny <- c(1.5, 2)\n", "d.data.R"))
    eval(str(caught.value).partition("Python: ")[2].rstrip("."), {"cmdstanpy": cmdstanpy})
    assert dict(Dataset("data.json")) == {"N": 2, "y": [1.5, 2]}


def test_an_output_that_cannot_be_written_is_refused_before_the_input_is_read(
    tmp_path, capsys, monkeypatch
):
    def refuse(**_):  # a folder's permissions would not stop root
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)
    program = [str(next(PROGRAMS.glob("*.stan"))), "--data", "none.json", "--observed", "y"]
    for words in (
        ["choose-size", "latent-class", "none.csv", "--y", "a", "--clusters", f"{tmp_path}/o.csv"],
        ["inclusion", *program, "--terms", "b", "--plot", f"{tmp_path}/o.png"],
        ["reproduce", "wbic", "--out", str(tmp_path)],
    ):
        assert main(words) == 2
        assert "Permission denied" in capsys.readouterr().err


def test_the_plus_of_an_exponent_is_no_sign(tmp_path):
    values = np.array([[1.5, 2.25], [3.5, 1.75], [2.5, 4.0]])
    np.savetxt(tmp_path / "t.txt", values, header="a b")
    assert np.array_equal(read_table(tmp_path / "t.txt", "ab", scales="ab"), values)
