"""A study's folder: study.json says what it is, and results.jsonl gains a line for each fit."""

import contextlib
import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from slt_stan import formats, progress, storage
from slt_stan.posterior.base import Model
from slt_stan.results import InputError, MachineError
from slt_stan.studies import identity
from slt_stan.studies.design import Design, Job, Row

Results = dict[Job, list[Row]]
Record = Callable[[Job, list[Row]], None]

_LOCK_WAIT = 2  # seconds, after which another process is taken to be running the study


def read_choices(folder: Path) -> dict[str, Any]:
    """Return the seed and the choices of the study in a folder, if it holds one."""
    header = _read_header(folder)
    if not header:
        return {}
    return {"seed": header["study"]["seed"], **formats.find_study_choices(header["study"])}


def restore_models(folder: Path, models: Mapping[Any, Model]) -> dict[Any, Model]:
    """Return the models, with the defaults that any study in the folder began with."""
    restored = dict(models)
    header = _read_header(folder)
    if not header:
        return restored
    stored = header["study"]["models"]
    for name, model in models.items():
        if str(name) in stored:
            restored[name] = identity.restore_defaults(model, stored[str(name)], header["defaults"])
    changed = [restored[name] for name, model in models.items() if restored[name] is not model]
    if changed:
        progress.say(f"This study keeps the defaults that it began with, as in {changed[0]!r}.")
    return restored


@contextlib.contextmanager
def open_folder(folder: Path, design: Design, size: int) -> Iterator[tuple[Results, Record]]:
    """Lock the folder. Yield what it holds so far, and a function that adds to it."""
    with _explain_write_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / "study.lock")
        try:
            lock.acquire(timeout=_LOCK_WAIT)
        except Timeout:
            raise InputError(
                f"Another process is running a study in {folder}. Wait for it to end."
            ) from None
    try:
        _claim(folder, design, size)
        path = folder / "results.jsonl"
        with _explain_write_errors(folder):
            results = _read_results(path)
            file = path.open("ab", buffering=0)

        def record(job: Job, rows: list[Row]) -> None:
            entry = {**job._asdict(), "rows": [_encode(row) for row in rows]}
            line = memoryview((json.dumps(entry, allow_nan=False) + "\n").encode())
            with _explain_write_errors(folder):
                while line:
                    line = line[file.write(line) :]
                os.fsync(file.fileno())

        with file:
            yield results, record
    finally:
        lock.release()


def _claim(folder: Path, design: Design, size: int) -> None:
    """Write the study's identity to the folder. Raise if that holds a different study."""
    header = _read_header(folder)
    size = header["probe_size"] if header else size
    current = identity.describe(design, size)
    if header:
        stored = identity.upgrade(header["study"], design)
        changed = [key for key in stored if stored[key] != current.get(key)]
        if changed:
            raise InputError(
                f"{folder} holds a different study: its {' and '.join(changed)} differ. Only sizes "
                "and replicates may change. Restore the rest, or use a new folder."
            )
    elif (folder / "results.jsonl").exists():
        raise InputError(
            f"{folder} holds results.jsonl but no study.json. Restore it, or use a new folder."
        )
    wanted = {
        "format_version": formats.STUDY,
        "defaults": header["defaults"] if header else formats.DEFAULTS,
        "probe_size": size,
        "study": current,
    }
    if wanted != header:
        with _explain_write_errors(folder), storage.replacing(folder / "study.json") as partial:
            partial.write_text(json.dumps(wanted, indent=1), encoding="utf-8")


def _read_header(folder: Path) -> dict[str, Any] | None:
    """Return the content of study.json, or None if there is no such file."""
    path = folder / "study.json"
    if not path.is_file():
        return None
    try:
        header: dict[str, Any] = json.loads(path.read_bytes())
        version = header["format_version"]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} does not describe a study. Use another folder.") from error
    formats.require_readable(str(path), version, formats.STUDY)
    return {"defaults": formats.FIRST_DEFAULTS, **header}


def _read_results(path: Path) -> Results:
    """Return the stored rows by job, and remove a last line that was cut off."""
    results: Results = {}
    if not path.exists():
        return results
    with path.open("r+b") as file:
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n"):  # a write that was cut off; its job is done again
                file.truncate(file.tell() - len(line))
                break
            try:
                entry = json.loads(line)
                rows = [_decode(row) for row in entry.pop("rows")]
                results[Job(**entry)] = rows
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                raise InputError(
                    f"Line {number} of {path} is damaged. Delete that line, and its fit is done "
                    "again."
                ) from error
    return results


def _encode(row: Row) -> dict[str, Any]:
    """Return a row for JSON, which has no NaN or infinity: those become "nan" and "inf"."""
    return {
        k: str(v) if isinstance(v, float) and not math.isfinite(v) else v
        for k, v in row._asdict().items()
    }


def _decode(fields: Mapping[str, Any]) -> Row:
    """Return the row that `_encode` wrote."""
    return Row(**fields)._replace(value=float(fields["value"]), mcse=float(fields["mcse"]))


@contextlib.contextmanager
def _explain_write_errors(folder: Path) -> Iterator[None]:
    """Turn an OSError into an error that says how to resume the study."""
    try:
        yield
    except OSError as error:
        raise MachineError(
            f"Cannot write to {folder}: {error.strerror}. What is stored there is safe. Free some "
            "space or mend the folder, then run the study again to resume it."
        ) from error
