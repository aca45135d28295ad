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
from slt_stan.engines.processes import Workspace, open_workspace
from slt_stan.engines.protocol import Bound, Chain, ChainOutput, Density, Engine, Points, Refused
from slt_stan.engines.source import Source

T = TypeVar("T")

_ALL_DIGITS = ("refresh=0", "sig_figs=17")
_POINTS_FOR_A_PROCESS = 500  # the fewest for which a further process is started


@dataclass(frozen=True)
class CmdStan:
    """The engine that compiles each program, and starts a process for each call."""

    # CmdStan cannot map positions to parameters, so it borrows that from an engine that can.
    lender: Engine
    name: str = "cmdstan"

    def version(self) -> str:
        return toolchain.require().version

    def complaint(self, text: str, include_paths: Sequence[Path] = ()) -> str:
        finished = _run_stanc(["--info"], text, include_paths)
        return finished.stderr.strip() if finished.returncode else ""

    def meaning(self, text: str, include_paths: Sequence[Path] = ()) -> str:
        options = ["--O1", "--debug-optimized-mir-pretty", f"--o={os.devnull}"]
        return _run_stanc(options, text, include_paths).stdout

    def prepare(self, sources: Iterable[Source]) -> None:
        compiler.executables(sources)

    def bind(self, source: Source, data: Mapping[str, Any], seed: int, parallel: int) -> Bound:
        return _Bound(source, data, seed, parallel, self.lender)

    def run_chains(
        self, source: Source, chains: Sequence[Chain], reduce: Callable[[int, ChainOutput], T]
    ) -> list[T]:
        executable = compiler.executable(source)
        with open_workspace() as work:

            def run(number: int, on_line: chain_pool.OnLine) -> T:
                """Run one chain, and return what `reduce` keeps of it."""
                stem = f"chain{number}"
                return reduce(number, _run_chain(work, executable, chains[number], stem, on_line))

            return chain_pool.run_all(work, chains, chains[0].options.parallel, run)


@dataclass(frozen=True)
class _Bound:
    """A compiled program with its data."""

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
            computed = self._bind_on_lender("transformed parameters").outputs(positions)
        except Refused:
            computed = points
        has_generated = self.source.parse().find_declarations("generated quantities")
        return computed | (self.generate(points) if has_generated else {})

    def generate(self, points: Points) -> dict[str, Array]:
        executable = compiler.executable(self.source)
        with open_workspace() as work:
            files.write_csv(work.folder / "points.csv", points)
            arguments = ["generate_quantities", "fitted_params=points.csv"]
            call = functools.partial(self._call, work, "at", executable, arguments)
            (output,) = work.map([call], 1)
        return columns.read_variables(output.header, output.table)

    def density(self, positions: Array) -> Density:
        def write(stem: Path, rows: slice) -> str:
            """Write these positions to a file, and return the argument that names it."""
            file = stem.with_suffix(".json")
            files.write_json(file, {"params_r": positions[rows]})
            return f"unconstrained_params={file.name}"

        return self._compute_densities(len(positions), write)

    def density_of_points(self, points: Points) -> Density:
        def write(stem: Path, rows: slice) -> str:
            """Write these points to a file, and return the argument that names it."""
            chosen = {name: values[rows] for name, values in points.items()}
            file = stem.with_suffix(".csv")
            files.write_csv(file, chosen)
            return f"constrained_params={file.name}"

        return self._compute_densities(len(next(iter(points.values()))), write)

    def _compute_densities(self, count: int, write: Callable[[Path, slice], str]) -> Density:
        """Return the density at `count` points, which `write` hands to CmdStan by slices."""
        executable = compiler.executable(self.source)

        def evaluate(work: Workspace, first: int, end: int) -> Array:
            """Return the log density and gradient of each point in a range, or NaN if rejected."""
            stem = f"from{first}"
            parts = []
            window = end - first
            while first < end:
                last = min(end, first + window)
                given = write(work.folder / f"{stem}-points", slice(first, last))
                table = self._call(work, stem, executable, ["log_prob", given, "jacobian=1"]).table
                # CmdStan stops at a point that it rejects, so the next call begins after it.
                rejected = int(first + len(table) < last)
                parts += [table, np.full((rejected, table.shape[1]), np.nan)]
                first += len(table) + rejected
                window = 8 + 4 * len(table)  # so that many rejections cost no quadratic writing
            return np.vstack(parts)

        shares = max(1, min(self.parallel, count // _POINTS_FOR_A_PROCESS))
        edges = [count * k // shares for k in range(shares + 1)]
        with open_workspace() as work:
            tasks = [functools.partial(evaluate, work, *edges[k : k + 2]) for k in range(shares)]
            table = np.vstack(work.map(tasks, shares))
        usable = np.isfinite(table[:, 0])
        return Density(
            np.where(usable, table[:, 0], -np.inf), np.where(usable[:, None], table[:, 1:], 0)
        )

    def _call(
        self, work: Workspace, stem: str, executable: Path, arguments: list[str]
    ) -> calls.Output:
        """Return the output of one call on this data, with every digit kept."""
        return calls.call(work, stem, executable, arguments, self.data, self.seed, _ALL_DIGITS)

    @functools.cached_property
    def _declarations(self) -> Bound:
        """The program up to its parameters, on the lender."""
        return self._bind_on_lender("parameters")

    def _bind_on_lender(self, last_block: str) -> Bound:
        """Return the program up to this block, bound to its data by the lender."""
        return self.lender.bind(self.source.up_to(last_block), self.data, self.seed, self.parallel)


def _run_stanc(
    options: list[str], text: str, include_paths: Sequence[Path]
) -> subprocess.CompletedProcess[str]:
    """Run Stan's front end on the text, and return the finished process."""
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
    """Run one chain, in files named after `stem`, and return its output."""
    options = chain.options
    arguments = [
        *_list_sampler_arguments(chain),
        *_write_start(work, chain, stem),
        f"id={chain.stream}",
    ]
    output = [f"refresh={options.refresh}", f"sig_figs={options.sig_figs}"]
    if chain.keep_gradients:
        output.append(f"diagnostic_file={stem}-gradients.csv")
    header, draws, comments, console = calls.call(
        work, stem, executable, arguments, chain.data, chain.seed, output, on_line, options.timeout
    )
    position = score = None
    if chain.keep_gradients:
        path = work.folder / f"{stem}-gradients.csv"
        position, score = _read_gradients(work, path, len(draws), console)
        path.unlink()
    variables = columns.read_variables(header, draws)
    step_size, inv_metric = _read_adaptation(comments)
    complaints = calls.extract_complaints(console)
    return ChainOutput(variables, step_size, inv_metric, complaints, position, score)


def _write_start(work: Workspace, chain: Chain, stem: str) -> list[str]:
    """Write any metric and initial values to files, and return the arguments that give them."""
    arguments = []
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
    return arguments


def _read_gradients(work: Workspace, path: Path, draws: int, console: str) -> tuple[Array, Array]:
    """Return a diagnostic file's positions and log density gradients, each (draw, dimension)."""
    with calls.expect_whole_output(work, console):
        header, table, _ = files.read_table(path)
        sampler_columns = header.count("__,")
        position, _, energy_gradient = np.split(table[:, sampler_columns:], 3, axis=1)
        score = -energy_gradient.reshape(draws, energy_gradient.shape[1])
    return position.copy(), score


def _list_sampler_arguments(chain: Chain) -> list[str]:
    """Return CmdStan's arguments for the chain's sampler."""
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


def _read_adaptation(comments: list[str]) -> tuple[float | None, Array | None]:
    """Return the step size and inverse metric that warm-up arrived at, or None for either."""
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
