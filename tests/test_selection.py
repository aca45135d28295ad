import numpy as np
import pytest
from matplotlib import pyplot

import slt_stan as slt
from tests.helpers import CLASSIC, classic_data


def fit_at(level, seed, n=50, **options):
    total = -level - np.random.default_rng(seed).gamma(2, np.log(n), (4, 1000))
    return slt.from_log_lik(total, inv_temp="wbic", n=n, **options)


def test_compare_ranks_and_says_when_it_is_too_close():
    table = slt.compare({"far": fit_at(30, 0), "a": fit_at(0, 1), "b": fit_at(0.05, 1)})
    assert list(table.index) == ["a", "b", "far"]
    assert table.loc["b", "delta"] == pytest.approx(0.05)
    assert table.loc["b", "delta_mcse"] == pytest.approx(np.sqrt(2) * table.loc["a", "wbic_mcse"])
    assert list(table["too_close"]) == [True, True, False]
    for shown in (repr(table), table._repr_html_()):
        assert "Too close to call" in shown
        assert "lower is better" in shown


def test_compare_refuses_other_observations():
    with pytest.raises(slt.InputError, match="different n"):
        slt.compare({1: fit_at(0, 0), 2: fit_at(0, 0, n=60)})
    with pytest.raises(slt.InputError, match="different observed values"):
        slt.compare({1: fit_at(0, 0, observed=[1, 2]), 2: fit_at(0, 0, observed=[1, 3])})
    assert (
        len(
            slt.compare(
                {1: fit_at(0, 0, observed=[0, 2]), 2: fit_at(9, 0, observed=[[-0.0], [2.0]])}
            )
        )
        == 2
    )


def test_select_gives_the_same_table_with_and_without_fits():
    (data, _), models = classic_data(60), {f"rank {h}": slt.ReducedRank(h) for h in (2, 3)}
    options = {"criterion": "wbic", "seed": 5, "iter_sampling": 500}
    table, fits = slt.select(models, data, return_fits=True, **options)
    assert table.equals(slt.select(models, data, **options))
    assert list(slt.compare(fits)["wbic"]) == list(table["wbic"])
    assert len({fit.attrs["seed"] for fit in fits.values()}) == 2


def test_select_by_waic():
    data, _ = classic_data(100)
    table, fits = slt.select(
        {h: slt.ReducedRank(h) for h in (1, 3)},
        data,
        criterion="waic",
        seed=1,
        iter_sampling=300,
        return_fits=True,
    )
    assert table.index[0] == 3
    assert table.loc[3, "waic"] == slt.waic(fits[3]).value


def test_the_figures_show_the_tables_numbers():
    data, _ = classic_data()
    table = slt.select(
        {h: slt.ReducedRank(h, **CLASSIC) for h in (4, 1, 3)},
        data,
        criterion="wbic",
        seed=1,
        iter_sampling=500,
    )
    _, (left, right) = pyplot.subplots(1, 2)
    assert slt.plots.criterion(table, ax=left) is left
    assert list(left.lines[0].get_xdata()) == [1, 3, 4]
    assert list(left.lines[0].get_ydata()) == list(table.sort_index()["delta"])
    assert left.get_yscale() == "symlog"
    slt.plots.rlct(table, ax=right)
    assert [list(line.get_ydata()) for line in right.lines[-2:]] == [
        [5.5, 13.5, 15],
        [5.5, 13.5, 16],
    ]
    assert all(ax.get_xlabel() and ax.get_ylabel() for ax in (left, right))
    _, second = slt.plots.criterion(table.assign(sbic=table["wbic"] - 500)).containers
    assert second.lines[0].get_ydata() == pytest.approx(table.sort_index()["delta"].to_numpy())
    pyplot.close("all")
