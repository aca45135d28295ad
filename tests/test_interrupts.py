"""What a user sees during a long call, and after Ctrl-C."""

import itertools
import sys
import threading

import numpy as np
import pytest

import slt_stan as slt
from slt_stan import progress, router
from slt_stan.engines import processes
from slt_stan.engines.stanli import workers
from tests.helpers import wait_until

pytestmark = pytest.mark.usefixtures("interpreted")

COUNTS = {"y": np.random.default_rng(0).poisson(4, 60)}
MEANS = """data { vector[3] y; } parameters { vector[3] m; }
model { m ~ normal(0, 1); y ~ normal(m, 1); }"""


@pytest.fixture
def third_fit_is_interrupted(monkeypatch):
    run, calls = router.Route.run, itertools.count(1)

    def run_or_interrupt(route):
        if next(calls) == 3:
            raise KeyboardInterrupt
        return run(route)

    monkeypatch.setattr(router.Route, "run", run_or_interrupt)


def note_of(call, *arguments, **options):
    with pytest.raises(KeyboardInterrupt) as caught:
        call(*arguments, seed=1, **options)
    (note,) = caught.value.__notes__
    return note


@pytest.mark.usefixtures("third_fit_is_interrupted")
def test_choose_size_shows_the_sizes_that_were_finished():
    note = note_of(slt.choose_size, slt.PoissonMixture, COUNTS)
    assert "size 1" in note and "size 2" in note and "size 3" not in note


@pytest.mark.usefixtures("third_fit_is_interrupted")
def test_select_shows_the_models_that_were_finished():
    models = {name: slt.StanModel(MEANS, observed="y") for name in ("first", "second", "third")}
    rows = note_of(slt.select, models, {"y": [0.0, 0.0, 0.0]}).splitlines()[2:]
    assert [row.split()[0] for row in rows] == ["first", "second"]
    assert float(rows[0].split()[1]) == pytest.approx(1.5 * np.log(4 * np.pi), abs=0.06)


@pytest.mark.usefixtures("third_fit_is_interrupted")
def test_inclusion_shows_the_models_that_were_finished():
    model, data = slt.StanModel(MEANS, observed="y"), {"y": [9.0, 9.0, 9.0]}
    models = [["m[1]", "m[2]"], ["m[1]", "m[3]"], ["m[2]", "m[3]"]]
    note = note_of(slt.inclusion, model, data, ["m[1]", "m[2]", "m[3]"], models=models)
    assert "m[1] + m[2]" in note and "m[1] + m[3]" in note and "m[2] + m[3]" not in note


def test_a_bar_shows_during_one_long_step_and_leaves_no_thread(monkeypatch, capsys):
    monkeypatch.setenv("SLT_STAN_QUIET", "0")
    monkeypatch.setitem(sys.modules, "ipykernel", None)  # as in a notebook
    threads = threading.active_count()
    with progress.bar("Thinking"):
        wait_until(lambda: "Thinking" in capsys.readouterr().err, seconds=20)
    assert threading.active_count() == threads


def test_a_worker_that_is_still_dying_is_not_lent_again(monkeypatch):
    monkeypatch.setattr(processes, "_kill_tree", lambda process: None)  # the signal is on its way
    crew = processes.Crew()
    with workers.put_under(crew), workers.borrow() as (killed,), pytest.raises(ZeroDivisionError):
        crew.map([lambda: 1 / 0], parallel=1)
    with workers.borrow() as (lent,):
        assert lent is not killed
