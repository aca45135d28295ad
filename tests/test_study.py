import json
import os
import random
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pandas as pd
import psutil
import pytest
from matplotlib import pyplot

import slt_stan as slt
from slt_stan.engines.cmdstan import toolchain
from tests.helpers import ROOT, assert_agrees, python, wait_until
from tests.oracles import conjugate

MODELS = {h: slt.ReducedRank(h, noise_sd=0.1) for h in (1, 2)}
TRUTH = slt.truths.ReducedRankTruth.random(2, 2, 1, seed=1)
SETTINGS = {
    "sizes": [20, 30],
    "replicates": 4,
    "quantities": ["wbic", "training_errors"],
    "seed": 1,
    "chains": 2,
    "iter_sampling": 400,
}
SCRIPT = (
    "from tests.test_study import run; run(folder={folder!r}, replicates=30, workers={workers})"
)


def run(**changes):
    return slt.study(**{"models": MODELS, "truth": TRUTH, "workers": 1, **SETTINGS, **changes})


def stored(folder):
    path = folder / "results.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


@pytest.fixture(scope="module")
def unbroken():
    return run(replicates=30)


def test_a_users_truth_program_and_measurement_against_closed_forms(regression):
    def exact(fit, simulation):
        return {"exact": conjugate.Regression(simulation.data).wbic(), "n_used": fit.attrs["n"]}

    table = slt.study(
        regression,
        conjugate.simulate,
        sizes=[10, 25],
        replicates=2,
        quantities=["wbic", exact],
        seed=1,
        iter_sampling=1000,
    )
    wide = table.pivot(index=["n", "replicate"], columns="quantity")
    assert list(wide["value", "n_used"]) == [10, 10, 25, 25]
    assert wide["value", "exact"].nunique() == 4
    for _, row in wide.iterrows():
        assert_agrees(
            slt.Estimate(row["value", "wbic"], row["mcse", "wbic"]),
            row["value", "exact"],
            mcse_below=0.3,
        )


def test_competing_models_and_temperatures_see_the_same_data():
    table = run(
        quantities={"first": lambda fit, simulation: fit["observed_data"]["y"][0, 0]},
        inv_temps=[1, 0.5],
        replicates=2,
    )
    assert len(table) == 16
    assert (table.groupby(["n", "replicate"])["value"].nunique() == 1).all()


@pytest.mark.full
def test_a_script_with_no_main_guard_gives_the_same_table_on_two_workers(tmp_path, unbroken):
    script = tmp_path / "script.py"
    script.write_text(
        f"import sys; sys.path.insert(0, {str(ROOT)!r})\n"
        + SCRIPT.format(folder=str(tmp_path / "study"), workers=2)
    )
    subprocess.run([sys.executable, script], check=True)
    assert stored(tmp_path / "study") == 120
    pd.testing.assert_frame_equal(
        run(folder=tmp_path / "study", replicates=30), unbroken, check_exact=True
    )


def test_a_study_is_extended_and_does_only_what_is_missing(tmp_path):
    run(folder=tmp_path, sizes=[30], replicates=2)
    before = (tmp_path / "results.jsonl").read_bytes()
    pd.testing.assert_frame_equal(run(folder=tmp_path, seed=None), run(), check_exact=True)
    assert (tmp_path / "results.jsonl").read_bytes().startswith(before)
    assert stored(tmp_path) == 16
    assert json.loads((tmp_path / "study.json").read_text())["format_version"] == 1


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 2},
        {"models": {**MODELS, 2: slt.ReducedRank(2)}},
        {"truth": slt.truths.ReducedRankTruth.random(2, 2, 1, seed=2)},
        {"quantities": ["wbic"]},
        {"iter_sampling": 500},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_different_study_is_refused(tmp_path, change):
    run(folder=tmp_path, replicates=1, sizes=20)
    with pytest.raises(slt.InputError, match="different study"):
        run(folder=tmp_path, **change)
    assert stored(tmp_path) == 2


def test_a_failed_fit_is_a_row_and_is_counted(tmp_path):
    def sometimes_constant(n, rng):
        data, true_log_lik = TRUTH.simulate(n, rng)
        return {"x": data["x"], "y": data["y"] * (data["x"][0, 0] > 0)}, true_log_lik

    table = run(truth=sometimes_constant, quantities="wbic", folder=tmp_path)
    failed = table[table["error"] != ""]
    assert 0 < len(failed) < len(table) == 16
    assert failed["error"].str.contains("constant").all()
    summary, good = (
        slt.summarize(table, "model").iloc[0],
        table.query("model == 1")["value"].dropna(),
    )
    assert (summary["failed"], summary["count"]) == (len(failed) / 2, len(good))
    assert (summary["mean"], summary["se"]) == pytest.approx((good.mean(), good.sem()))
    pd.testing.assert_frame_equal(
        run(truth=sometimes_constant, quantities="wbic", folder=tmp_path), table
    )


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.full
def test_killed_at_random_moments_it_ends_with_the_same_table(tmp_path, unbroken, workers):
    rng = random.Random(0)
    for _ in range(3):
        target = stored(tmp_path) + rng.randint(1, 20)
        with subprocess.Popen(
            [sys.executable, "-c", SCRIPT.format(folder=str(tmp_path), workers=workers)], cwd=ROOT
        ) as process:
            wait_until(lambda target=target: stored(tmp_path) >= target)
            family = psutil.Process(process.pid).children(recursive=True)
            process.kill()
        wait_until(
            lambda family=family: all(not p.is_running() or p.status() == "zombie" for p in family),
            20,
        )
    assert stored(tmp_path) < 120
    with (tmp_path / "results.jsonl").open("ab") as file:
        file.write(b'{"model": "1", "n": 2')
    pd.testing.assert_frame_equal(run(folder=tmp_path, replicates=30), unbroken, check_exact=True)


@pytest.mark.parametrize(
    ("draws", "complaint"),
    [pytest.param(20, "What is stored there is safe", marks=pytest.mark.full), (2000, "disk")],
)
@pytest.mark.usefixtures("given_seeds")
def test_a_write_that_fails_midway_spoils_nothing(tmp_path, monkeypatch, draws, complaint):
    """With short chains the results reach the limit first, and with long ones Stan's own files."""
    changes = {"replicates": 8 if draws == 20 else 1, "iter_sampling": draws}
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # the limit would truncate cached modules
    limit = f"import resource; resource.setrlimit({resource.RLIMIT_FSIZE}, (10_000, 10_000)); "
    call = f"from tests.test_study import run; run(folder={str(tmp_path)!r}, **{changes})"
    assert complaint in python(limit + call, cwd=ROOT).stderr
    assert (0 < stored(tmp_path) < 32) == (draws == 20)
    pd.testing.assert_frame_equal(run(folder=tmp_path, **changes), run(**changes), check_exact=True)


@pytest.mark.full
def test_a_dask_cluster_with_separate_caches_and_a_killed_worker(tmp_path, unbroken):
    from distributed import Client, LocalCluster

    # The workers inherit any choice of BLAS kernels, since other kernels round differently.
    environment = os.environ | {"CMDSTAN": str(toolchain.require().path)}
    with (
        LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address=None) as cluster,
        Client(cluster) as client,
    ):
        command = [sys.executable, "-m", "distributed.cli.dask_worker", cluster.scheduler_address]
        command += ["--nthreads=1", "--no-nanny", "--no-dashboard", "--host=127.0.0.1"]
        workers = [
            subprocess.Popen(
                command,
                cwd=tmp_path,
                env=environment | {"SLT_STAN_CACHE": str(tmp_path / name)},
            )
            for name in "ab"
        ]

        def kill_one_midway():
            wait_until(
                lambda: (
                    stored(tmp_path / "study") > 10
                    and all(list(tmp_path.glob(f"{name}/programs/*[0-9a-f]")) for name in "ab")
                ),
                600,
            )
            workers[0].kill()
            return stored(tmp_path / "study")

        try:
            client.wait_for_workers(2)
            with ThreadPoolExecutor() as pool:
                killed_at = pool.submit(kill_one_midway)
                table = run(client=client, workers=None, folder=tmp_path / "study", replicates=30)
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
    assert killed_at.result() < 120
    pd.testing.assert_frame_equal(table, unbroken, check_exact=True)


def test_the_error_figures_show_means_and_single_data_sets():
    table = run(models={"only": MODELS[1]}, quantities="training_errors")
    bayes = table.query("quantity == 'bayes_training'")
    means, each = (slt.plots.errors(table, kind=kind)[0] for kind in ("mean", "each"))
    np.testing.assert_allclose(
        means.lines[0].get_ydata().astype(float), bayes.groupby("n")["value"].mean()
    )
    np.testing.assert_allclose(each.lines[0].get_ydata(), bayes["value"])
    assert each.lines[-1].get_color() == "red"
    pyplot.close("all")


def scaled(factor, fit, simulation):
    return factor(fit.attrs["n"])


@pytest.mark.parametrize(
    ("first", "same", "edited"),
    [
        (
            lambda fit, _: fit.attrs["n"] + fit.attrs["inv_temp"],
            lambda fit, _: fit.attrs["n"] + fit.attrs["inv_temp"],
            lambda fit, _: fit.attrs["n"] - fit.attrs["inv_temp"],
        ),
        (
            partial(scaled, lambda n: 2 * n),
            partial(scaled, lambda n: 2 * n),
            partial(scaled, lambda n: 2 / n),
        ),
    ],
)
def test_an_edited_function_is_a_different_study(tmp_path, monkeypatch, first, same, edited):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    small = {"models": slt.NormalMixture(1), "truth": slt.truths.NormalMixtureTruth([1], [0])}
    small |= {"folder": "~/x", "replicates": 1, "sizes": 20, "iter_sampling": 20}
    for function in (first, same):
        table = run(quantities={"mine": function}, **small)
    assert stored(tmp_path / "x") == 1
    assert table["warnings"][0] != ""  # of so short a fit
    with pytest.raises(slt.InputError, match="different study"):
        run(quantities={"mine": edited}, **small)


@pytest.mark.full
@pytest.mark.parametrize("engine", ["stanli", "cmdstan"])
def test_an_own_program_on_a_dask_cluster(regression, engine):
    from distributed import Client, LocalCluster

    study = partial(
        run,
        models=regression,
        truth=conjugate.simulate,
        quantities=["waic", "free_energy"],
        engine=engine,
        replicates=1,
    )
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as cluster,
        Client(cluster) as client,
    ):
        table = study(client=client, workers=None)
    assert (table["error"] == "").all()
    pd.testing.assert_frame_equal(table, study(), check_exact=True)


@pytest.mark.full
@pytest.mark.parametrize(
    ("model", "truth"),
    [
        (slt.LatentClass(2), slt.truths.LatentClassTruth([0.5, 0.5], [[0.8] * 3, [0.2] * 3])),
        (slt.HiddenMarkov(2), slt.truths.HiddenMarkovTruth([[0.8, 0.2], [0.2, 0.8]], [0, 3])),
    ],
    ids=["classes", "states"],
)
def test_populations_on_a_dask_cluster_that_loses_a_worker(model, truth, tmp_path):
    from distributed import Client, LocalCluster

    quantities = ["free_energy", "wbic"]
    study = partial(slt.study, model, truth, sizes=30, replicates=5, quantities=quantities, seed=1)
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as cluster,
        Client(cluster) as client,
        ThreadPoolExecutor() as pool,
    ):
        victim = psutil.Process(min(client.run(os.getpid).values()))

        def kill_one_midway():
            wait_until(lambda: stored(tmp_path) > 1)
            victim.kill()
            return stored(tmp_path)

        killed_at = pool.submit(kill_one_midway)
        table = study(client=client, folder=tmp_path)
    assert killed_at.result() < 10
    assert (table["error"] == "").all()
    pd.testing.assert_frame_equal(table, study(), check_exact=True)
