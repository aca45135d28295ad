"""Compile Stan programs through cmdstanpy, into a cache keyed by their content."""

import functools
import hashlib
import json
import os
import platform
import shutil
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

from filelock import FileLock, Timeout

from slt_stan import progress, resources, storage
from slt_stan.engines.cmdstan import toolchain
from slt_stan.engines.processes import Workspace, open_workspace
from slt_stan.engines.source import Source
from slt_stan.results import MachineError

# cmdstanpy reads the compiler's settings from the process's environment and cannot be interrupted
# cleanly, so it runs in a child.
_COMPILE = """
import json, sys, cmdstanpy
try:
    cmdstanpy.compile_stan_file(sys.argv[1], cpp_options=json.loads(sys.argv[2]))
except Exception as error:
    sys.exit(str(error))
"""
_MEMORY_BOUND_JOBS = 4  # a compile takes about 2 GB
_QUOTED_CHARACTERS = 3000  # from the end of a failed compile's output


def executable(source: Source) -> Path:
    """Return the path of the compiled program, compiling it if it is not in the cache."""
    return executables([source])[0]


def executables(sources: Iterable[Source]) -> list[Path]:
    """Return the paths of the compiled programs. Those not in the cache compile side by side."""
    cmdstan = toolchain.require()
    targets = [(_locate_in_cache(source, cmdstan), source) for source in sources]
    missing = {path: source for path, source in targets if not _is_whole(path)}
    if missing:
        toolchain.require_writable_cache("programs")
        if toolchain.lacks_apple_tools():
            raise MachineError(toolchain.APPLE_TOOLS)
        names = ", ".join(source.name for source in missing.values())
        progress.say(f"Compiling {names} (about a minute, once only).")
        with (
            open_workspace(_find_folder_without_spaces()) as work,
            progress.bar("Compiling") as advance,
        ):
            tasks = [
                functools.partial(_build, work, source, path, cmdstan)
                for path, source in missing.items()
            ]
            work.map(tasks, min(resources.cores(), _MEMORY_BOUND_JOBS), lambda: advance(0))
    return [path for path, _ in targets]


def _is_whole(executable: Path) -> bool:
    """Tell whether the executable is there, at the size that was recorded for it.

    One that was cut short, as in a half-restored cache, would crash at every use.
    """
    try:
        return int(executable.with_suffix(".size").read_bytes()) == executable.stat().st_size
    except (OSError, ValueError):
        return False


def _find_folder_without_spaces() -> Path:
    """Return a writable folder with no space in its path, since make cannot build in others."""
    usual = Path(tempfile.gettempdir())
    for folder in (usual, toolchain.cache_folder(), Path("/tmp"), Path("/var/tmp")):
        if " " not in str(folder) and os.access(folder, os.W_OK):
            return folder
    raise MachineError(
        f"CmdStan cannot compile in {usual}, because of the space. Set TMPDIR to another folder."
    )


def _locate_in_cache(source: Source, cmdstan: toolchain.CmdStan) -> Path:
    """Return where the cache keeps this program, as this CmdStan compiles it."""
    # The path matters because an executable loads libraries from it; make/local holds the options.
    local = cmdstan.path / "make" / "local"
    options = local.read_text(encoding="utf-8") if local.exists() else ""
    identity = [source.text, cmdstan.version, str(cmdstan.path), options, platform.machine()]
    key = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:24]
    return toolchain.cache_folder() / "programs" / f"model-{key}{toolchain.EXE}"


def _build(work: Workspace, source: Source, target: Path, cmdstan: toolchain.CmdStan) -> None:
    """Compile the program into the cache at `target`, unless another process does so first."""
    lock = FileLock(target.with_suffix(".lock"))
    while True:
        try:
            lock.acquire(blocking=False)
            break
        except Timeout:  # another process is compiling the same program
            work.check_open()
            time.sleep(0.2)
    try:
        if not _is_whole(target):
            built = _compile(work, source, target.stem, cmdstan)
            with storage.replacing(target) as partial:
                shutil.copy(built, partial)
            with storage.replacing(target.with_suffix(".size")) as partial:
                partial.write_text(str(built.stat().st_size), encoding="utf-8")
    finally:
        lock.release()


def _compile(work: Workspace, source: Source, stem: str, cmdstan: toolchain.CmdStan) -> Path:
    """Compile the program in the workspace, and return the path of its executable."""
    folder = work.folder / stem
    folder.mkdir()
    file = folder / "model.stan"
    file.write_text(source.text, encoding="utf-8")
    command = [sys.executable, "-c", _COMPILE, str(file), json.dumps(cmdstan.make_options())]
    finished = work.run(command, env={**cmdstan.build_environment(), "TMPDIR": str(folder)})
    if finished.code:
        raise MachineError(
            f"Compiling {source.name} failed. `slt-stan doctor` checks the compiler. It said:\n"
            + finished.console[-_QUOTED_CHARACTERS:]
        )
    return file.with_suffix(toolchain.EXE)
