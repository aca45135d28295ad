"""One call of a compiled program, and what it leaves behind."""

import contextlib
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from slt_stan.core import Array
from slt_stan.engines.chain_pool import ITERATION, OnLine
from slt_stan.engines.cmdstan import files, toolchain
from slt_stan.engines.processes import Workspace
from slt_stan.results import MachineError, NoStart, StanError

_KILLED = (-2, -9, -15, -25)  # interrupted, killed, terminated, over a file-size limit
_REJECTED_POINT = "Error during log_prob calculation"


class Output(NamedTuple):
    header: str
    table: Array
    comments: list[str]
    console: str


def call(
    work: Workspace,
    stem: str,
    executable: Path,
    arguments: Sequence[str],
    data: Mapping[str, Any],
    seed: int,
    output: Sequence[str],
    on_line: OnLine | None = None,
    timeout: float | None = None,
) -> Output:
    """The `log_prob` method stops at the first point that it rejects; the rows before it stand."""
    data_file, output_file = work.folder / f"{stem}.json", work.folder / f"{stem}.csv"
    files.write_json(data_file, data)
    command = [str(executable), *arguments, "data", f"file={data_file.name}"]
    command += ["random", f"seed={seed}", "output", f"file={output_file.name}", *output]
    env = toolchain.require().run_environment()
    code, console = work.run(command, env=env, on_line=on_line, timeout=timeout)
    if code in _KILLED:
        raise MachineError(
            f"Stan was killed by signal {-code}, perhaps for lack of memory or disk."
        )
    failed = code and _REJECTED_POINT not in console
    if failed and shutil.disk_usage(work.folder).free > 65536:
        kind = NoStart if "Initialization" in console else StanError
        raise kind(f"Stan stopped with exit code {code}:\n{complaints(console)}")
    with expecting_whole_output(work, console):
        header, table, comments = files.read_table(output_file)
        if failed or (arguments[0] == "sample" and not any("Elapsed" in c for c in comments)):
            raise ValueError("no closing comment")
    data_file.unlink()
    output_file.unlink()
    return Output(header, table, comments, console)


@contextlib.contextmanager
def expecting_whole_output(work: Workspace, console: str) -> Iterator[None]:
    """CmdStan exits as usual when it cannot write."""
    try:
        yield
    except (ValueError, OSError) as error:
        raise MachineError(
            f"Stan's output in {work.folder.parent} is incomplete. If that disk is full, free some "
            f"space or set TMPDIR to another folder.\n{complaints(console)}"
        ) from error


def complaints(console: str) -> str:
    """What Stan said after echoing its settings, without the repeats of its hundred retries."""
    said = console.rpartition("num_threads = ")[2].splitlines()[1:] or console.splitlines()
    distinct: dict[str, str] = {}
    for line in map(str.strip, said):
        if line and not ITERATION.match(line):
            distinct.setdefault(re.sub(r"is -?[\d.]+(e[-+]?\d+)?|\[\d+\]", "", line), line)
    return "\n".join(f"  {line}" for line in list(distinct.values())[-12:])
