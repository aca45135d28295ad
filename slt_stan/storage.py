"""Write a file so that a failure leaves the old one, or none."""

import contextlib
import os
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path

from slt_stan.results import InputError


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a path to write to, which takes the place of `path` once whole and on the disk."""
    target = Path(path).expanduser()
    partial = target.with_name(f"{target.name}.{secrets.token_hex(4)}.partial")
    try:
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def require_writable(path: Path) -> None:
    """Raise unless a file can be written at this path, so that no work is done in vain."""
    try:
        tempfile.TemporaryFile(dir=path.parent).close()
        if path.exists():
            path.open("r+b").close()
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Name another place.") from error


def make_folder(path: Path) -> None:
    """Make a folder if need be, and raise unless files can be written in it."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise InputError(
            f"Cannot write in {path}: {error.strerror}. Name another folder."
        ) from error
