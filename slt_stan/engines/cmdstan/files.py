"""CmdStan's file formats: JSON in, CSV out."""

import bz2
import codecs
import gzip
import io
import lzma
import re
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


def write_json(path: Path, values: Mapping[str, Any]) -> None:
    path.write_text(columns.as_json(values), encoding="utf-8")


def read_csv(path: Path) -> tuple[dict[str, Array], list[str]]:
    """The variables, each with the file's rows as its first axis, and the comments."""
    header, table, comments = read_table(path)
    return columns.variables_of(header, table), comments


def read_draws(path: Path) -> dict[str, Array]:
    """Of a user's run, without any warm-up that it saved. Nothing, for a table of other things."""
    header = ""
    try:
        with _OPENERS.get(path.suffix.lower(), open)(path, "rb") as file:
            content = file.read().removeprefix(codecs.BOM_UTF8)
        first_row = re.search(rb"(?m)^[^#\r\n][^\r\n]*", content)
        header = first_row[0].decode(errors="replace") if first_row else ""
        if _is_diagnostic(header.split(",")):
            return {}
        header, table, comments = _table_of(content)
        variables = columns.variables_of(header, table)
    except (OSError, ValueError, EOFError, zlib.error, lzma.LZMAError) as error:
        if header and "lp__" not in header:
            return {}
        raise InputError(
            f"Cannot read {path} as a CSV file of CmdStan's ({error}). Give the file as CmdStan "
            "wrote it, once its run has ended; a table exported from R will not do."
        ) from error
    pairs = (line.removesuffix("(Default)").partition("=") for line in comments)
    settings = {key.strip(): value.strip() for key, _, value in pairs}
    if settings.get("method", "sample") != "sample":
        raise InputError(
            f"{path} comes from method={settings['method']}. Draws of NUTS are needed."
        )
    first = 0
    if settings.get("save_warmup") in ("1", "true"):
        first = -(
            -int(settings.get("num_warmup", settings.get("warmup", 0)))
            // int(settings.get("thin", 1))
        )
    return {name: values[first:] for name, values in variables.items()}


def _is_diagnostic(names: list[str]) -> bool:
    """Such a file has each unconstrained parameter, then its momentum, then its gradient."""
    own = [name for name in names if not name.endswith("__")]
    first = own[: len(own) // 3]
    return bool(own) and own == [prefix + name for prefix in ("", "p_", "g_") for name in first]


def read_table(path: Path) -> tuple[str, Array, list[str]]:
    return _table_of(path.read_bytes())


def _table_of(content: bytes) -> tuple[str, Array, list[str]]:
    lines = content.splitlines()
    if not lines or not (content.endswith((b"\n", b"\r")) or lines[-1].startswith(b"#")):
        raise ValueError("the last line is cut short")
    comments = [line[1:].strip().decode(errors="replace") for line in lines if line[:1] == b"#"]
    header, *rows = (line for line in lines if line.strip(b", ") and line[:1] != b"#")
    if any(row.count(b",") != header.count(b",") for row in rows):
        raise ValueError("a row has more or fewer values than the header has names")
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
    """Draws in the form that CmdStan reads back; the inverse of `read_csv`."""
    labels, table = columns.labels_of(variables), columns.table_of(variables)
    row = ",".join(["%.17g"] * len(labels)) + "\n"
    with path.open("w", encoding="utf-8") as file:
        file.write(",".join(labels) + "\n")
        # Formatting many rows at once is faster, and blocks bound the text held in memory.
        for part in np.array_split(table, 1 + table.size // 10_000):
            file.write(row * len(part) % tuple(part.ravel().tolist()))
