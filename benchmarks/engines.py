"""The interpreter beside CmdStan. Each case runs in a process of its own."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from benchmarks.common import header, row, timed
from slt_stan.engines.cmdstan import toolchain
from tests.helpers import PROGRAMS
from tests.oracles import conjugate

EDITS = """
import sys, time, pathlib, slt_stan as slt
from tests.oracles import conjugate
path, data = pathlib.Path(sys.argv[1]), conjugate.simulate(50, 1)[0]
for engine in ("auto", "auto", "cmdstan"):  # the first pays for the imports
    path.write_text(path.read_text().replace("model {", "model { target += 1;"))
    start = time.perf_counter()
    model = slt.StanModel(path, observed="y")
    slt.wbic(slt.sample(model, data, inv_temp="wbic", engine=engine))
    print(time.perf_counter() - start)
"""
FIT = """
import time, slt_stan as slt
from benchmarks.common import program
from tests.oracles import conjugate
model, data = program("{name}"), conjugate.simulate({n}, 1)[0]
start = time.perf_counter()
fit = slt.sample(model, data, inv_temp="wbic", seed=1, engine="{engine}", chains=2,
                 iter_warmup=150, iter_sampling=150)
print(time.perf_counter() - start, fit.attrs["engine"])
"""


def watched(code, *arguments, **options):
    """What the code prints, and the peak of the memory of all its processes, in MB."""
    peak = 0
    command = [sys.executable, "-c", code, *arguments]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True, **options) as process:
        while process.poll() is None:
            try:
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            except psutil.NoSuchProcess:
                continue
            time.sleep(0.05)
        return process.stdout.read().split(), round(peak / 1e6)


def edit_to_answer():
    with tempfile.TemporaryDirectory() as folder:
        program, data = Path(folder, "mine.stan"), Path(folder, "data.json")
        program.write_text((PROGRAMS / "regression.stan").read_text())
        data.write_text(json.dumps(conjugate.simulate(50, 1)[0], default=list))
        env = os.environ | {"CMDSTAN": str(toolchain.require().path), "SLT_STAN_CACHE": folder}
        _, ours, theirs = map(float, watched(EDITS, program, env=env)[0])
        header("what", "time (s)", "beside (s)", "ratio")
        row("from a saved edit to WBIC, beside CmdStan", ours, theirs, theirs / ours)
        fit = ["-m", "slt_stan", "fit", program, "--data", data, "--observed", "y"]
        imports = [
            "-c",
            "import slt_stan.cli.commands, slt_stan as s; s.StanModel, s.sample, s.wbic",
        ]
        whole, bare = np.median(
            [
                [
                    timed(subprocess.check_output, [sys.executable, *words])[1]
                    for words in (fit, imports)
                ]
                for _ in range(5)
            ],
            axis=0,
        )
        row("a whole `slt-stan fit`, beside its imports", whole, bare, whole / bare)


def sizes():
    header("program", "n", "stanli (s)", "(MB)", "CmdStan (s)", "(MB)", "auto (MB)", "takes")
    for label, name in (("vectorised", "regression"), ("looped", "regression_loop")):
        watched(FIT.format(name=name, n=10, engine="cmdstan"))  # so that no time holds a compile
        for n in (100, 10_000, 100_000):
            cells = []
            for engine in ("stanli", "cmdstan", "auto"):
                (seconds, ran), peak = watched(FIT.format(name=name, n=n, engine=engine))
                cells += [peak, ran] if engine == "auto" else [float(seconds), peak]
            row(label, f"{n:,}", *cells)


PARTS = (edit_to_answer, sizes)
