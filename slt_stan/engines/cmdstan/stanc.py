"""Ask stanc about a program or about the language. Nothing here compiles C++."""

import functools
import subprocess
from collections.abc import Sequence
from pathlib import Path

from slt_stan.engines.cmdstan import toolchain
from slt_stan.results import InputError


def canonical(text: str, path: Path, include_paths: Sequence[Path]) -> str:
    """The program with its includes inlined, every body in braces and no comments."""
    return _stanc(
        "--auto-format",
        "--canonicalize=deprecations,includes,braces,strip-comments",
        "--max-line-length=100000",
        # stanc splits this option at commas, so name the folders from where it runs.
        "--include-paths=" + ",".join([".", *map(str, include_paths)]),
        f"--filename-in-msg={path.name}",
        "-",
        text=text,
        folder=path.parent,
    )


def check(text: str) -> None:
    """Raise what stanc has against this program, if anything."""
    _stanc("--info", "-", text=text)


@functools.cache
def signatures() -> str:
    """One line for each built-in function and choice of argument types."""
    return _stanc("--dump-stan-math-signatures")


def _stanc(*arguments: str, text: str = "", folder: Path | None = None) -> str:
    finished = subprocess.run(
        [str(toolchain.require().stanc), *arguments],
        input=text,
        capture_output=True,
        cwd=folder,
        encoding="utf-8",
        errors="replace",
        check=False,
    )
    if finished.returncode:
        raise InputError(finished.stderr.strip())
    return finished.stdout
