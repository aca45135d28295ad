"""What tempering and Python add to Stan's own time."""

import time
from unittest import mock

import numpy as np

import slt_stan as slt
from benchmarks.common import header, program, row, timed
from slt_stan.dataset import Dataset
from slt_stan.engines.cmdstan import compiler, processes, runs
from slt_stan.engines.options import Options
from tests.oracles import conjugate


def outside_stan():
    """The share of a call's wall time during which no Stan process is running."""
    model, (data, _) = program("regression"), conjugate.simulate(42, seed=1)
    spans, real_run = [], processes.Workspace.run

    def recorded(*args, **options):
        start = time.perf_counter()
        result = real_run(*args, **options)
        spans.append((start, time.perf_counter()))
        return result

    header("call, on a regression with n = 42", "time (s)", "outside Stan")
    for label, call in {
        '`wbic(sample(..., inv_temp="wbic"))`': lambda: slt.wbic(
            slt.sample(model, data, inv_temp="wbic")
        ),
        "`sample(...)`, storing the pointwise terms": lambda: slt.sample(model, data),
    }.items():
        call()
        spans.clear()
        with mock.patch.object(processes.Workspace, "run", recorded):
            elapsed = sum(timed(call)[1] for _ in range(10))
        inside = reached = 0
        for start, end in sorted(spans):
            inside += max(0, end - max(start, reached))
            reached = max(reached, end)
        row(label, elapsed / 10, f"{1 - inside / elapsed:.0%}")


def gradients():
    """Both programs take the same tiny leapfrog steps, 255 to a draw."""
    data, _ = conjugate.simulate(1000, seed=1)
    arguments = Options(
        iter_warmup=0, iter_sampling=60, step_size=1e-7, max_treedepth=8
    ).nuts_arguments(0)
    header("program, n = 1,000", "original (µs)", "tempered (µs)", "ratio")
    for label, name in (("vectorised regression", "regression"), ("looped mixture", "mixture")):
        model = program(name)
        tempered = model.bind(Dataset(data)).program
        executables = compiler.executables(
            [compiler.Source(name, model.settings()["source"]), tempered.source]
        )

        def per_gradient(executable, values=tempered.data):
            chain = runs.Chain(executable, {**values, "inv_temp": 0.5}, 1, 1, arguments, inits=0.0)
            (steps,), seconds = timed(
                runs.run_chains,
                [chain],
                1,
                lambda _, output: output.variables["n_leapfrog__"].sum(),
            )
            return 1e6 * seconds / steps

        before, after = np.min(
            [[per_gradient(path) for path in executables] for _ in range(7)], axis=0
        )
        row(label, before, after, after / before)


PARTS = (outside_stan, gradients)
