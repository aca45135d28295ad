"""CmdStan's file formats: JSON in, CSV out."""

import bz2
import csv
import gzip
import io
import lzma
import math
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from slt_stan.core import Array
from slt_stan.engines import columns
from slt_stan.results import InputError

_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_VALUES_PER_BLOCK = 10_000  # that are formatted at once


def write_json(path: Path, values: Mapping[str, Any]) -> None:
    """Write the values in Stan's JSON format."""
    path.write_text(columns.as_json(values), encoding="utf-8")


def read_csv(path: Path) -> tuple[dict[str, Array], list[str]]:
    """Return the variables, each with the file's rows as its first axis, and the comments."""
    header, table, comments = read_table(path)
    return columns.read_variables(header, table), comments


def read_draws(path: Path) -> dict[str, Array]:
    """Return the draws of a user's run, less any warm-up, or {} for a table of other things.

    The file may be compressed, or saved again with other separators and its columns in another
    order. stanio reads none of those.
    """
    header = ""
    try:
        opener = _OPENERS.get(path.suffix.lower(), open)
        with opener(path, "rt", encoding="utf-8-sig", errors="replace") as file:
            lines = [line for line in file if line.strip(",; \t\n")]
        settings = _read_settings(lines)
        rows = [line for line in lines if not line.startswith("#")]
        if not rows:
            raise ValueError("it has no header")
        header = rows[0].lower()
        if settings.get("method", "sample") != "sample":
            return {}
        if not lines[-1].endswith("\n") and not lines[-1].startswith("#"):
            raise ValueError("the last line is cut short")
        variables = _parse_rows(rows)
        first = _count_warmup_rows(settings)
    except (OSError, ValueError, EOFError, zlib.error, lzma.LZMAError) as error:
        if header and "lp__" not in header:
            return {}
        raise InputError(
            f"Cannot read {path} as a CSV file of CmdStan's ({error}). Give the file as CmdStan "
            "wrote it, once its run has ended."
        ) from error
    return {name: values[first:] for name, values in variables.items()}


def _read_settings(lines: list[str]) -> dict[str, str]:
    """Return the run's settings, from comments such as `# thin = 1 (Default)`."""
    pairs = (line[1:].partition("=") for line in lines if line.startswith("#"))
    return {key.strip(): "".join(value.split()[:1]) for key, _, value in pairs}


def _count_warmup_rows(settings: Mapping[str, str]) -> int:
    """Return how many of a file's first rows are warm-up."""
    is_saved = settings.get("save_warmup") in ("1", "true")
    warmup = int(settings.get("num_warmup", settings.get("warmup", 0))) if is_saved else 0
    return math.ceil(warmup / int(settings.get("thin", 1)))


def _is_diagnostic_header(names: list[str]) -> bool:
    """Tell whether the columns are each unconstrained parameter, its momentum and its gradient."""
    labels = [name for name in names if not name.endswith("__")]
    parameters = labels[: len(labels) // 3]
    expected = [prefix + name for prefix in ("", "p_", "g_") for name in parameters]
    return bool(labels) and labels == expected


def _parse_rows(rows: list[str]) -> dict[str, Array]:
    """Return the variables, whatever the order of their columns, or {} for a diagnostic file."""
    separator = max(",;\t", key=rows[0].count)
    names = [name.strip() for name in next(csv.reader(rows[:1], delimiter=separator))]
    names = [name.lower() if name.endswith("__") else name for name in names]
    if _is_diagnostic_header(names):
        return {}
    if len(rows) < 2:
        raise ValueError("it has no rows")
    table = np.loadtxt(rows[1:], delimiter=separator, quotechar='"', comments=None, ndmin=2)
    if table.shape[1] != len(names):
        raise ValueError(f"it has {len(names)} names for {table.shape[1]} columns")
    if any(":" in name or name.endswith(".real") for name in names):  # each is placed by its name
        return columns.read_variables(",".join(names), table)
    parts = [name.split(".") for name in names]
    order = sorted(range(len(names)), key=lambda k: (parts[k][0], *map(int, parts[k][:0:-1])))
    names = [names[k] for k in order]
    variables = columns.read_variables(",".join(names), table[:, order])
    if columns.labels_of(variables) != names:
        raise ValueError("a column is missing, or stands twice")
    return variables


def read_table(path: Path) -> tuple[str, Array, list[str]]:
    """Return the header, the table (row, column) and the comments of CmdStan's output.

    `stanio.read_csv` takes 3.5 times as long on a row of a million columns, and 1.7 times on 4,000
    draws of 200, though it is quicker on a few rows. It also drops the comments, which hold the
    adapted step size and metric.
    """
    content = path.read_bytes()
    if not content.endswith(b"\n"):
        raise ValueError("the last line is cut short")
    lines = content.splitlines()
    comments = [line[1:].strip().decode(errors="replace") for line in lines if line[:1] == b"#"]
    header, *rows = (line for line in lines if line and line[:1] != b"#")
    # As one long column, pandas reads rows of any width ten times as fast as NumPy does.
    # So each comma ends a line, and the separator is a character that never occurs.
    column = b",".join(rows)
    shape = len(rows), header.count(b",") + 1
    del content, lines, rows
    try:
        frame = pd.read_csv(
            io.BytesIO(column), header=None, dtype=float, sep=";", lineterminator=","
        )
        values = frame.to_numpy(copy=True)
    except ValueError:  # pandas refuses exponents near the limits of a double, and no rows
        values = np.array(column.split(b",") if column else [], dtype=float)
    return header.decode().strip(), values.reshape(shape), comments


def write_csv(path: Path, variables: Mapping[str, Array]) -> None:
    """Write draws in the form that CmdStan reads back. This is the inverse of `read_csv`."""
    labels, table = columns.labels_of(variables), columns.table_of(variables)
    row = ",".join(["%.17g"] * len(labels)) + "\n"
    with path.open("w", encoding="utf-8") as file:
        file.write(",".join(labels) + "\n")
        # Formatting many rows at once is faster, and blocks bound the text held in memory.
        for part in np.array_split(table, 1 + table.size // _VALUES_PER_BLOCK):
            file.write(row * len(part) % tuple(part.ravel().tolist()))
