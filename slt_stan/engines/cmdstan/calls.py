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
from slt_stan.results import MachineError, NoStart, RunError

_KILLED = (-2, -9, -15, -25)  # interrupted, killed, terminated, over a file-size limit
_REJECTED_POINT = "Error during log_prob calculation"
_FULL_DISK_BYTES = 65536  # with no more than this free, a failure is put down to the disk
_MAX_COMPLAINTS = 12  # the last lines of Stan's that a message quotes


class Output(NamedTuple):
    """The CSV file that a call wrote, and what it printed."""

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
    """Run the executable on the data, in files named after `stem`, and return its output.

    The `log_prob` method stops at the first point that it rejects; the rows before it stand.
    """
    data_file = work.folder / f"{stem}.json"
    output_file = work.folder / f"{stem}.csv"
    files.write_json(data_file, data)
    command = [str(executable), *arguments, "data", f"file={data_file.name}"]
    command += ["random", f"seed={seed}", "output", f"file={output_file.name}", *output]
    env = toolchain.require().run_environment()
    code, console = work.run(command, env=env, on_line=on_line, timeout=timeout)
    if code in _KILLED:
        raise MachineError(
            f"Stan was killed by signal {-code}, perhaps for lack of memory or disk."
        )
    failed = code != 0 and _REJECTED_POINT not in console
    if failed and shutil.disk_usage(work.folder).free > _FULL_DISK_BYTES:
        kind = NoStart if "Initialization" in console else RunError
        raise kind(f"Stan stopped with exit code {code}:\n{extract_complaints(console)}")
    with expect_whole_output(work, console):
        header, table, comments = files.read_table(output_file)
        if failed or (arguments[0] == "sample" and not any("Elapsed" in c for c in comments)):
            raise ValueError("no closing comment")
    data_file.unlink()
    output_file.unlink()
    return Output(header, table, comments, console)


@contextlib.contextmanager
def expect_whole_output(work: Workspace, console: str) -> Iterator[None]:
    """Raise MachineError if output is unreadable. CmdStan exits as usual when it cannot write."""
    try:
        yield
    except (ValueError, OSError) as error:
        raise MachineError(
            f"Stan's output in {work.folder.parent} is incomplete. If that disk is full, free some "
            f"space or set TMPDIR to another folder.\n{extract_complaints(console)}"
        ) from error


def extract_complaints(console: str) -> str:
    """Return what Stan said after its settings, without the repeats of its hundred retries."""
    after_settings = console.rpartition("num_threads = ")[2].splitlines()[1:]
    lines = after_settings or console.splitlines()
    distinct: dict[str, str] = {}
    for line in map(str.strip, lines):
        if line and not ITERATION.match(line):
            distinct.setdefault(re.sub(r"is -?[\d.]+(e[-+]?\d+)?|\[\d+\]", "", line), line)
    return "\n".join(f"  {line}" for line in list(distinct.values())[-_MAX_COMPLAINTS:])
