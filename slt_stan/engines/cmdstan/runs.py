"""Run a compiled program: chains, generated quantities, log densities."""

import contextlib
import functools
import re
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from slt_stan import progress
from slt_stan.core import Array
from slt_stan.engines.cmdstan import files
from slt_stan.engines.cmdstan.processes import Workspace, workspace
from slt_stan.results import MachineError, StanError

T = TypeVar("T")

# CmdStan's default of 8 is too few for a large total log likelihood.
SIGNIFICANT_DIGITS = 15

_KILLED = (-2, -9, -15, -25)  # interrupted, killed, terminated, over a file-size limit
_ITERATION = re.compile(r"Iteration:\s*(\d+) / (\d+)")


@dataclass(frozen=True)
class Chain:
    """One run of CmdStan's `sample` method."""

    executable: Path
    data: Mapping[str, Any]
    seed: int
    stream: int  # picks an independent random stream under the seed
    arguments: Sequence[str]
    refresh: int = 100
    inits: Mapping[str, Any] | float | str | None = None
    inv_metric: Array | None = None
    digits: int = SIGNIFICANT_DIGITS
    timeout: float | None = None
    show_console: bool = False
    keep_gradients: bool = False


@dataclass(frozen=True)
class ChainOutput:
    variables: dict[str, Array]
    step_size: float | None = None
    inv_metric: Array | None = None
    complaints: str = ""
    position: Array | None = None  # unconstrained, (draw, dimension)
    score: Array | None = None  # the gradient of the log density there


def run_chains(
    chains: Sequence[Chain], parallel: int, reduce: Callable[[int, ChainOutput], T]
) -> list[T]:
    """Run the chains. `reduce` sees each as it ends, so that only what it keeps stays in memory."""
    done = [0.0] * len(chains)
    with workspace() as work, progress.bar("Sampling", len(chains)) as advance:
        shown = 0.0

        def tick() -> None:
            nonlocal shown
            now = min(sum(done), len(chains))
            advance(now - shown)
            shown = now

        def task(number: int) -> T:
            def on_line(line: str) -> None:
                if chains[number].show_console:
                    sys.stderr.write(f"Chain {number + 1}: {line}")
                if (match := _ITERATION.match(line)) and int(match[2]) > 1:
                    done[number] = 0.999 * int(match[1]) / int(match[2])

            result = reduce(number, _run_chain(work, chains[number], f"chain{number}", on_line))
            done[number] = 1.0
            return result

        return work.map([functools.partial(task, k) for k in range(len(chains))], parallel, tick)


def _run_chain(
    work: Workspace, chain: Chain, stem: str, on_line: Callable[[str], None]
) -> ChainOutput:
    arguments = ["sample", *chain.arguments]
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
    output = [f"refresh={chain.refresh}", f"sig_figs={chain.digits}"]
    if chain.keep_gradients:
        output.append(f"diagnostic_file={stem}-gradients.csv")
    variables, comments, console = _call(
        work,
        stem,
        chain.executable,
        arguments,
        chain.data,
        chain.seed,
        output,
        on_line=on_line,
        timeout=chain.timeout,
    )
    position = score = None
    if chain.keep_gradients:
        path = work.folder / f"{stem}-gradients.csv"
        with _expecting_whole_output(work, console):
            header, table, _ = files.read_table(path)
            position, _, force = np.split(table[:, header.count("__,") :], 3, axis=1)
            score = -force.reshape(len(variables["lp__"]), force.shape[1])
        position = position.copy()
        path.unlink()
    return ChainOutput(variables, *_adaptation(comments), complaints(console), position, score)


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


def generate_quantities(
    executable: Path, data: Mapping[str, Any], seed: int, parameters: Mapping[str, Array]
) -> dict[str, Array]:
    """The generated quantities at given draws of the parameters, in declaration order."""
    arguments = ["generate_quantities", "fitted_params=points.csv"]
    return _at_points(executable, arguments, data, seed, parameters)


def log_density(
    executable: Path, data: Mapping[str, Any], seed: int, parameters: Mapping[str, Array]
) -> tuple[Array, Array]:
    """The log density, with no Jacobian and none of the constants of `~`, and its gradient."""
    arguments = ["log_prob", "constrained_params=points.csv", "jacobian=0"]
    columns = _at_points(executable, arguments, data, seed, parameters)
    density = columns.pop("lp__")
    return density, np.hstack([part.reshape(len(density), -1) for part in columns.values()])


def _at_points(
    executable: Path,
    arguments: list[str],
    data: Mapping[str, Any],
    seed: int,
    parameters: Mapping[str, Array],
) -> dict[str, Array]:
    with workspace() as work:
        files.write_csv(work.folder / "points.csv", parameters)
        output = ["refresh=0", f"sig_figs={SIGNIFICANT_DIGITS}"]
        call = functools.partial(_call, work, "at", executable, arguments, data, seed, output)
        return work.map([call], 1)[0][0]


def _call(
    work: Workspace,
    stem: str,
    executable: Path,
    arguments: list[str],
    data: Mapping[str, Any],
    seed: int,
    output: list[str],
    on_line: Callable[[str], None] | None = None,
    timeout: float | None = None,
) -> tuple[dict[str, Array], list[str], str]:
    data_file, output_file = work.folder / f"{stem}.json", work.folder / f"{stem}.csv"
    files.write_json(data_file, data)
    command = [str(executable), *arguments, "data", f"file={data_file.name}"]
    command += ["random", f"seed={seed}", "output", f"file={output_file.name}", *output]
    code, console = work.run(command, on_line=on_line, timeout=timeout)
    if code in _KILLED:
        raise MachineError(
            f"Stan was killed by signal {-code}, perhaps for lack of memory or disk."
        )
    if code and not _disk_is_full(work.folder):
        raise StanError(f"Stan stopped with exit code {code}:\n{complaints(console)}")
    with _expecting_whole_output(work, console):
        variables, comments = files.read_csv(output_file)
        if code or (arguments[0] == "sample" and not any("Elapsed" in line for line in comments)):
            raise ValueError("no closing comment")
    data_file.unlink()
    output_file.unlink()
    return variables, comments, console


@contextlib.contextmanager
def _expecting_whole_output(work: Workspace, console: str) -> Iterator[None]:
    """CmdStan exits as usual when it cannot write."""
    try:
        yield
    except (ValueError, OSError) as error:
        raise MachineError(
            f"Stan's output in {work.folder.parent} is incomplete. If that disk is full, free some "
            f"space or set TMPDIR to another folder.\n{complaints(console)}"
        ) from error


def _disk_is_full(folder: Path) -> bool:
    return shutil.disk_usage(folder).free < 65536


def complaints(console: str) -> str:
    """What Stan said after echoing its settings, without the repeats of its hundred retries."""
    said = console.rpartition("num_threads = ")[2].splitlines()[1:] or console.splitlines()
    distinct: dict[str, str] = {}
    for line in map(str.strip, said):
        if line and not _ITERATION.match(line):
            distinct.setdefault(re.sub(r"is -?[\d.]+(e[-+]?\d+)?|\[\d+\]", "", line), line)
    return "\n".join(f"  {line}" for line in list(distinct.values())[-12:])
