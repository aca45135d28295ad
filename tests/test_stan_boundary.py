import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import slt_stan as slt
from slt_stan.engines.cmdstan import compiler, files, toolchain
from slt_stan.engines.source import Source, load_packaged
from tests.helpers import classic_data, python, wait_until

FIT = """
import slt_stan as slt
data, _ = slt.truths.ReducedRankTruth.random(6, 6, 3, seed=1).simulate(50, 1)
model = slt.ReducedRank(6)
slt.sample(model, data, chains=8, parallel_chains=2, iter_warmup={warmup}, iter_sampling=10)
"""


def children(process, name):
    try:
        return [
            p
            for p in psutil.Process(process.pid).children(recursive=True)
            if p.name().startswith(name)
        ]
    except psutil.NoSuchProcess:
        return []


@pytest.fixture
def bare_machine(tmp_path, monkeypatch):
    for name in ("CMDSTAN", "CONDA_PREFIX"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SLT_STAN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    return tmp_path


def stub_cmdstan(folder, version):
    (folder / "bin").mkdir(parents=True)
    (folder / "bin" / f"stanc{toolchain.EXE}").touch()
    (folder / "makefile").write_text(f"CMDSTAN_VERSION := {version}\n")
    return folder


def test_the_order_of_the_search(bare_machine, monkeypatch):
    assert toolchain.find() is None
    for version in ("2.9.0", "2.38.0", "2.37.0"):
        stub_cmdstan(bare_machine / ".cmdstan" / f"cmdstan-{version}", version)
    assert toolchain.find().version == "2.38.0"
    stub_cmdstan(bare_machine / "bin" / "cmdstan", "2.37.1")
    assert toolchain.find().version == "2.37.1"
    monkeypatch.setenv("CMDSTAN", str(bare_machine / ".cmdstan" / "cmdstan-2.9.0"))
    with pytest.raises(slt.StanError, match=r"2\.37 or newer"):
        toolchain.find()


def test_opting_out_of_the_download_says_what_to_do(bare_machine, monkeypatch):
    monkeypatch.setenv("SLT_STAN_NO_INSTALL", "1")
    with pytest.raises(slt.StanError, match="set the environment variable CMDSTAN"):
        toolchain.require()
    assert not (bare_machine / "cache").exists()


@pytest.mark.parametrize(
    "number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.full)]
)
def test_a_signal_leaves_no_chain_and_no_file(tmp_path, number):
    compiler.executable(load_packaged("reduced_rank_gibbs.stan"))
    code = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)" + FIT.format(
        warmup=10**8
    )
    with subprocess.Popen(
        [sys.executable, "-c", code],
        env=os.environ | {"TMPDIR": str(tmp_path)},
        stderr=subprocess.DEVNULL,
    ) as process:
        wait_until(lambda: len(children(process, "model-")) == 2)
        chains = children(process, "model-")
        process.send_signal(number)
        assert process.wait(20) != 0
    assert not any(chain.is_running() for chain in chains)
    assert list(tmp_path.iterdir()) == []


def test_a_fit_leaves_the_process_as_it_found_it(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    before = dict(os.environ), signal.getsignal(signal.SIGTERM)
    slt.sample(slt.ReducedRank(1), classic_data(20).data, iter_sampling=10)
    assert (dict(os.environ), signal.getsignal(signal.SIGTERM)) == before
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("show", "quiet", "shown"), [(True, "", True), (False, "", False), (True, "1", False)]
)
def test_progress_shows_in_a_notebook_and_can_be_silenced(show, quiet, shown):
    code = f"""
import sys, time
from slt_stan import progress
sys.modules["ipykernel"] = sys
with progress.shown({show}), progress.bar("Working", 2) as advance:
    time.sleep(1.1)
    advance(1)
"""
    done = python(code, env=os.environ | {"SLT_STAN_QUIET": quiet})
    assert (done.returncode, done.stdout, "left" in done.stderr) == (0, "", shown)


@given(st.lists(st.lists(st.integers(1, 11), max_size=3), min_size=1, max_size=3))
def test_csv_files_keep_every_shape(tmp_path_factory, shapes):
    rng, path = np.random.default_rng(0), tmp_path_factory.getbasetemp() / "draws.csv"
    variables = {"a" * (k + 1): rng.normal(size=(2, *shape)) for k, shape in enumerate(shapes)}
    files.write_csv(path, variables)
    found, _ = files.read_csv(path)
    assert list(found) == list(variables)
    for name, values in variables.items():
        np.testing.assert_allclose(found[name], values, rtol=1e-12, strict=True)


def test_stans_column_order_and_tuples(tmp_path):
    (tmp_path / "a.csv").write_text("m.1.1,m.2.1,m.1.2,m.2.2\n1,2,3,4\n")
    assert files.read_csv(tmp_path / "a.csv")[0]["m"].tolist() == [[[1, 3], [2, 4]]]
    (tmp_path / "b.csv").write_text("s,t.1:1,t.1:2,t.2:1,t.2:2\n0,1,2,3,4\n")
    np.testing.assert_equal(
        files.read_csv(tmp_path / "b.csv")[0], {"s": [0], "t:1": [[1, 3]], "t:2": [[2, 4]]}
    )


@pytest.mark.full
def test_a_killed_compile_then_two_at_once(tmp_path):
    env = os.environ | {
        "CMDSTAN": str(toolchain.require().path),
        "SLT_STAN_CACHE": str(tmp_path),
        "TMPDIR": str(tmp_path),
    }
    command = [sys.executable, "-c", FIT.format(warmup=10)]
    with subprocess.Popen(command, env=env, start_new_session=True) as killed:
        wait_until(lambda: children(killed, "cc1plus") or children(killed, "clang"))
        os.killpg(killed.pid, signal.SIGKILL)
    both = [subprocess.Popen(command, env=env) for _ in range(2)]
    compilers = set()
    while any(process.poll() is None for process in both):
        compilers |= {
            process.pid for process in both if process.poll() is None and children(process, "make")
        }
        time.sleep(0.5)
    assert [process.returncode for process in both] == [0, 0]
    assert len(compilers) == 1
    assert "Compiling" not in python(FIT.format(warmup=10), env=env).stderr


def test_windows_line_ends_and_values_near_the_limits_of_a_double(tmp_path):
    (tmp_path / "a.csv").write_bytes(b"# note\r\na,b.1,b.2\r\n1,-1e+300,1.79769313486232e+308\r\n")
    found, comments = files.read_csv(tmp_path / "a.csv")
    assert (found["a"].tolist(), found["b"].tolist(), comments) == (
        [1],
        [[-1e300, np.inf]],
        ["note"],
    )


def test_condas_layout_on_windows(bare_machine, monkeypatch):
    monkeypatch.setattr(toolchain, "EXE", ".exe")
    folder = stub_cmdstan(bare_machine / "Library" / "bin" / "cmdstan", "2.39.0")
    (folder / "bin" / "stanc.exe").touch()
    (bare_machine / "conda-meta").mkdir()
    found = toolchain.find()
    assert found.conda_prefix == bare_machine.resolve()
    paths = found.run_environment()["PATH"].split(os.pathsep)
    assert paths[0].endswith("tbb")
    assert str(found.conda_prefix / "Library" / "bin") in paths


def test_a_mac_without_apples_tools_is_told_before_compiling(monkeypatch):
    toolchain.require()
    monkeypatch.setattr("platform.system", lambda: "Darwin")
    monkeypatch.setattr("shutil.which", lambda name: None)
    with pytest.raises(slt.StanError, match="xcode-select --install"):
        compiler.executable(Source("new.stan", "// never compiled\n"))


@pytest.mark.full
def test_a_truncated_executable_is_built_again_though_tmpdir_has_a_space(tmp_path):
    (tmp_path / "my temp").mkdir()
    whole = compiler.executable(load_packaged("reduced_rank_gibbs.stan"))
    copy = shutil.copytree(whole.parent, tmp_path / "programs") / whole.name
    copy.write_bytes(whole.read_bytes()[:100_000])
    env = {
        "CMDSTAN": toolchain.require().path,
        "SLT_STAN_CACHE": tmp_path,
        "TMPDIR": tmp_path / "my temp",
    }
    done = python(FIT.format(warmup=10), env=os.environ | env)
    assert done.returncode == 0, done.stderr
