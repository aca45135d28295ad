"""The engine that compiles: cmdstanpy builds each program, and we run it."""

import functools
import os
import subprocess
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from slt_stan.core import Array
from slt_stan.engines import chain_pool, columns
from slt_stan.engines.cmdstan import calls, compiler, files, toolchain
from slt_stan.engines.processes import Workspace, workspace
from slt_stan.engines.protocol import Bound, Chain, ChainOutput, Density, Engine, Points, Refused
from slt_stan.engines.source import Source

T = TypeVar("T")

_ALL_DIGITS = ("refresh=0", "sig_figs=17")
_POINTS_FOR_A_PROCESS = 500


@dataclass(frozen=True)
class CmdStan:
    # CmdStan cannot map positions to parameters, so it borrows that from an engine that can.
    lender: Engine
    name: str = "cmdstan"

    def version(self) -> str:
        return toolchain.require().version

    def complaint(self, text: str, include_paths: Sequence[Path] = ()) -> str:
        finished = _stanc(["--info"], text, include_paths)
        return finished.stderr.strip() if finished.returncode else ""

    def meaning(self, text: str, include_paths: Sequence[Path] = ()) -> str:
        options = ["--O1", "--debug-optimized-mir-pretty", f"--o={os.devnull}"]
        return _stanc(options, text, include_paths).stdout

    def prepare(self, sources: Iterable[Source]) -> None:
        compiler.executables(sources)

    def bind(self, source: Source, data: Mapping[str, Any], seed: int, parallel: int) -> Bound:
        return _Bound(source, data, seed, parallel, self.lender)

    def run_chains(
        self, source: Source, chains: Sequence[Chain], reduce: Callable[[int, ChainOutput], T]
    ) -> list[T]:
        executable = compiler.executable(source)
        with workspace() as work:

            def run(number: int, on_line: chain_pool.OnLine) -> T:
                stem = f"chain{number}"
                return reduce(number, _run_chain(work, executable, chains[number], stem, on_line))

            return chain_pool.run_all(work, chains, chains[0].options.parallel, run)


@dataclass(frozen=True)
class _Bound:
    source: Source
    data: Mapping[str, Any]
    seed: int
    parallel: int
    lender: Engine

    def dimension(self) -> int:
        return self._declarations.dimension()

    def constrain(self, positions: Array) -> dict[str, Array]:
        return self._declarations.constrain(positions)

    def unconstrain(self, points: Points) -> Array:
        return self._declarations.unconstrain(points)

    def outputs(self, positions: Array) -> dict[str, Array]:
        points = self.constrain(positions)
        try:
            computed = self._lent("transformed parameters").outputs(positions)
        except Refused:
            computed = points
        has_generated = self.source.parsed().declared("generated quantities")
        return computed | (self.generate(points) if has_generated else {})

    def generate(self, points: Points) -> dict[str, Array]:
        executable = compiler.executable(self.source)
        with workspace() as work:
            files.write_csv(work.folder / "points.csv", points)
            arguments = ["generate_quantities", "fitted_params=points.csv"]
            call = functools.partial(self._call, work, "at", executable, arguments)
            (output,) = work.map([call], 1)
        return columns.variables_of(output.header, output.table)

    def density(self, positions: Array) -> Density:
        def write(stem: Path, rows: slice) -> str:
            files.write_json(file := stem.with_suffix(".json"), {"params_r": positions[rows]})
            return f"unconstrained_params={file.name}"

        return self._densities(len(positions), write)

    def density_of_points(self, points: Points) -> Density:
        def write(stem: Path, rows: slice) -> str:
            chosen = {name: values[rows] for name, values in points.items()}
            files.write_csv(file := stem.with_suffix(".csv"), chosen)
            return f"constrained_params={file.name}"

        return self._densities(len(next(iter(points.values()))), write)

    def _densities(self, count: int, write: Callable[[Path, slice], str]) -> Density:
        executable = compiler.executable(self.source)

        def batch(work: Workspace, first: int, end: int) -> Array:
            stem, parts, window = f"from{first}", [], end - first
            while first < end:
                last = min(end, first + window)
                given = write(work.folder / f"{stem}-points", slice(first, last))
                table = self._call(work, stem, executable, ["log_prob", given, "jacobian=1"]).table
                rejected = int(first + len(table) < last)
                parts += [table, np.full((rejected, table.shape[1]), np.nan)]
                first += len(table) + rejected
                window = 8 + 4 * len(table)  # so that many rejections cost no quadratic writing
            return np.vstack(parts)

        shares = max(1, min(self.parallel, count // _POINTS_FOR_A_PROCESS))
        edges = [count * k // shares for k in range(shares + 1)]
        with workspace() as work:
            tasks = [functools.partial(batch, work, *edges[k : k + 2]) for k in range(shares)]
            table = np.vstack(work.map(tasks, shares))
        usable = np.isfinite(table[:, 0])
        return Density(
            np.where(usable, table[:, 0], -np.inf), np.where(usable[:, None], table[:, 1:], 0)
        )

    def _call(
        self, work: Workspace, stem: str, executable: Path, arguments: list[str]
    ) -> calls.Output:
        return calls.call(work, stem, executable, arguments, self.data, self.seed, _ALL_DIGITS)

    @functools.cached_property
    def _declarations(self) -> Bound:
        return self._lent("parameters")

    def _lent(self, last_block: str) -> Bound:
        return self.lender.bind(self.source.up_to(last_block), self.data, self.seed, self.parallel)


def _stanc(
    options: list[str], text: str, include_paths: Sequence[Path]
) -> subprocess.CompletedProcess[str]:
    # stanc splits this option at commas, so the first folder is named from within.
    folders = ",".join([".", *map(str, include_paths[1:])])
    shared = [f"--include-paths={folders}", "--filename-in-msg=string", "-"]
    return subprocess.run(
        [str(toolchain.require().stanc), *options, *shared],
        input=text,
        capture_output=True,
        cwd=include_paths[0] if include_paths else None,
        encoding="utf-8",
        errors="replace",
        check=False,
    )


def _run_chain(
    work: Workspace, executable: Path, chain: Chain, stem: str, on_line: chain_pool.OnLine
) -> ChainOutput:
    options, arguments = chain.options, _sampler_arguments(chain)
    if chain.inv_metric is not None:
        files.write_json(work.folder / f"{stem}-metric.json", {"inv_metric": chain.inv_metric})
        arguments.append(f"metric_file={stem}-metric.json")
    if isinstance(chain.inits, Mapping):
        # Stan cannot tell the shape of an empty array, and needs no value for one.
        inits = {name: value for name, value in chain.inits.items() if np.size(value)}
        files.write_json(work.folder / f"{stem}-init.json", inits)
        arguments.append(f"init={stem}-init.json")
    elif chain.inits is not None:
        arguments.append(f"init={chain.inits}")
    arguments += [f"id={chain.stream}"]
    output = [f"refresh={options.refresh}", f"sig_figs={options.sig_figs}"]
    if chain.keep_gradients:
        output.append(f"diagnostic_file={stem}-gradients.csv")
    header, draws, comments, console = calls.call(
        work, stem, executable, arguments, chain.data, chain.seed, output, on_line, options.timeout
    )
    position = score = None
    if chain.keep_gradients:
        path = work.folder / f"{stem}-gradients.csv"
        with calls.expecting_whole_output(work, console):
            labels, table, _ = files.read_table(path)
            position, _, force = np.split(table[:, labels.count("__,") :], 3, axis=1)
            score = -force.reshape(len(draws), force.shape[1])
        position = position.copy()
        path.unlink()
    variables = columns.variables_of(header, draws)
    return ChainOutput(
        variables, *_adaptation(comments), calls.complaints(console), position, score
    )


def _sampler_arguments(chain: Chain) -> list[str]:
    if not chain.moves:
        once = ["num_samples=1", "num_warmup=0"]
        return ["sample", *once, "adapt", "engaged=0", "algorithm=fixed_param"]
    options = chain.options
    return [
        "sample",
        f"num_samples={options.iter_sampling}",
        f"num_warmup={options.iter_warmup}",
        f"thin={options.thin}",
        "adapt",
        f"engaged={int(options.adapts)}",
        f"delta={options.adapt_delta}",
        f"init_buffer={options.adapt_init_phase}",
        f"window={options.adapt_metric_window}",
        f"term_buffer={options.adapt_step_size}",
        "algorithm=hmc",
        "engine=nuts",
        f"max_depth={options.max_treedepth}",
        f"stepsize={chain.step_size}",
        f"metric={chain.metric}",
    ]


def _adaptation(comments: list[str]) -> tuple[float | None, Array | None]:
    """The step size and inverse metric that warm-up arrived at."""
    at = next((k for k, line in enumerate(comments) if line.startswith("Step size =")), None)
    if at is None:
        return None, None
    step_size = float(comments[at].partition("=")[2])
    if "inverse mass" not in comments[at + 1]:
        return step_size, None
    first = comments[at + 2]
    if comments[at + 1].startswith("Diagonal"):
        return step_size, np.array(first.split(","), dtype=float)
    rows = comments[at + 2 : at + 3 + first.count(",")]
    return step_size, np.array([row.split(",") for row in rows], dtype=float)
