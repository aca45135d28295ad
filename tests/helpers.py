import math
import os
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import slt_stan as slt
from slt_stan import tables
from slt_stan.engines.cmdstan import compiler

ROOT = Path(__file__).parent.parent
PROGRAMS = ROOT / "tests" / "programs"
# Published data sets that may not be redistributed.
PUBLIC_DATA = Path(os.environ.get("PUBLIC_DATA", ROOT / "public-data"))
CLASSIC = {"noise_sd": 0.1, "prior_sd": 10, "intercept": False}


def assert_agrees(estimate, exact, error=0.0, *, mcse_below=math.inf):
    """Within four combined standard errors. `mcse_below` stops a vague estimate from passing."""
    assert estimate.mcse < mcse_below
    assert abs(estimate.value - exact) <= 4 * math.hypot(estimate.mcse, error), (estimate, exact)


class NeedsCompile(Exception):
    pass


def refusing_to_compile():
    """A context in which a call that turns to CmdStan raises NeedsCompile instead."""
    return mock.patch.object(compiler, "executables", side_effect=NeedsCompile)


def classic_data(n=500, seed=1):
    return slt.truths.ReducedRankTruth.random(6, 6, 3, seed=seed).simulate(n, seed + 1)


def totals(fit):
    return fit["sample_stats"]["total_log_lik"].values


def python(code, **options):
    return subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=False, **options
    )


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def read_table(path, wanted, texts=(), boxes=(), scales=(), **flags):
    """The wanted columns as y. They hold numbers, but for those that are named again."""
    columns = tables.Columns(
        numbers=[name for name in wanted if name not in (*texts, *boxes, *scales)],
        scales=list(scales),
        answers=[name for name in texts if name not in boxes],
        boxes=list(boxes),
        y=list(wanted),
        allows_gaps=bool(texts or boxes or scales),
    )
    found = tables.read_columns(path, columns, tables.Format(**flags))
    return found.table[found.y]
