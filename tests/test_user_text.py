"""Names stay text in every figure, workbook and table."""

import io
import zipfile
from xml.etree import ElementTree

import matplotlib
import numpy as np
import openpyxl
import pandas as pd
import pytest
from matplotlib import pyplot

import slt_stan as slt
from slt_stan.cli import main

pytestmark = pytest.mark.usefixtures("interpreted")

NAMES = [r"_cost $\nope{$", r"$a_$ \$ <b>"]
Y = np.random.default_rng(1).normal(size=(30, 2)) + np.arange(30)[:, None] % 2 * 5
PROGRAM = """data { int N; vector[N] y; } parameters { real m; }
model { m ~ normal(0, %d); y ~ normal(m, 3); }"""
DATA = {"N": 30, "y": Y[:, 0]}


def drawn_text(axes):
    """Return the texts of the figure as they are drawn, one to a line."""
    figure, file = np.ravel(axes)[0].figure, io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(file, format="svg")
    pyplot.close(figure)
    texts = ElementTree.fromstring(file.getvalue()).findall(".//{*}text")
    return "\n".join(each.text or "" for each in texts)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    paths = [tmp_path_factory.mktemp("programs") / f"{sd}.stan" for sd in (3, 5, 9)]
    for path in paths:
        path.write_text(PROGRAM % int(path.stem))
    names = ["plain", *NAMES]
    return {name: slt.StanModel(p, observed="y") for name, p in zip(names, paths, strict=True)}


def test_names_of_models_and_groups(models):
    fits = {name: slt.sample(models[name], DATA, seed=1, iter_sampling=200) for name in NAMES}
    groups = pd.Series(np.resize([*NAMES, "bell\a"], 30), name=NAMES[0])
    losses = {name: slt.waic(fit, groups=groups) for name, fit in fits.items()}
    text = drawn_text(slt.plots.differences(losses))
    assert f"{NAMES[0]} against {NAMES[1]}" in text and {*NAMES} <= {*text.splitlines()}
    table = slt.compare(fits, criterion="waic")
    assert {*NAMES} <= {*drawn_text(slt.plots.criterion(table)).splitlines()}
    assert "mathjax_ignore" in table._repr_html_() and "<b> " not in table._repr_html_()


@pytest.mark.full
def test_names_in_a_figure_of_sensitivity(models):
    results = {name: slt.free_energy(m, DATA, seed=1, precision=0.1) for name, m in models.items()}
    text = drawn_text(slt.plots.sensitivity(slt.prior_sensitivity(results)))
    assert all(name in text for name in models)


def test_names_in_the_figures_of_a_study():
    truth = slt.truths.PoissonMixtureTruth([1], [3])
    models = {name: slt.PoissonMixture(1, concentration=1 + k) for k, name in enumerate(NAMES)}
    table = slt.study(
        models, truth, sizes=10, replicates=2, quantities="waic", seed=1, iter_sampling=100
    )
    table["quantity"] = "$^$"
    assert {*NAMES, "$^$"} <= {*drawn_text(slt.plots.errors(table)).splitlines()}


def test_names_of_columns():
    data = {"y": pd.DataFrame(Y, columns=NAMES)}
    fit = slt.sample(slt.NormalMixture(2), data, seed=1, iter_sampling=100, sampler="population")
    assert {*NAMES} <= {*drawn_text(slt.plots.clusters(slt.clusters(fit))).splitlines()}


def test_names_in_latex_and_markdown():
    models = {"a--b\x00`c": slt.PoissonMixture(1)}
    table = slt.select(models, {"y": [1, 2, 4]}, criterion="sbic", seed=1)
    assert r"a-{}-b \textasciigrave{}c &" in table.to_latex()
    assert r"| a--b \`c |" in table.to_markdown()


def test_ids_and_their_heading_stay_text_in_a_workbook(tmp_path):
    ids = ["#N/A", "#REF!", "#DIV/0!", "=1+1", "a\x07b", "c\uffffd", "007", "_x000D_"]
    frame = pd.DataFrame({"#NAME?": np.resize(ids, 30), "y": np.arange(30) % 5 + 9 * (Y[:, 0] > 2)})
    frame.to_csv(source := tmp_path / "in.csv", index=False)
    flags = ["--y", "y", "--id", "#NAME?", "--sizes", "2", "--criterion", "sbic", "--seed", "1"]
    flags += ["--clusters", str(tmp_path / "out.xlsx")]
    assert main(["select", "poisson-mixture", str(source), *flags]) == 0
    cells = openpyxl.load_workbook(tmp_path / "out.xlsx").active["B"]
    assert {cell.data_type for cell in cells} == {"s"}
    with zipfile.ZipFile(tmp_path / "out.xlsx") as archive:
        assert any(b"_x005F_x000D_" in archive.read(name) for name in archive.namelist())
    assert [cell.value for cell in cells[:8]] == ["#NAME?", *ids[:3], "'=1+1", "a b", "c d", "007"]
