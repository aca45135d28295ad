"""CmdStan's file formats: JSON in, CSV out."""

import io
import itertools
import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from slt_stan.core import Array

_INDEX = re.compile(r"\.(\d+)")


def write_json(path: Path, values: Mapping[str, Any]) -> None:
    # CmdStan reads the NaN and Infinity that Python writes.
    text = json.dumps(dict(values), default=lambda array: array.tolist())
    path.write_text(text, encoding="utf-8")


def read_csv(path: Path) -> tuple[dict[str, Array], list[str]]:
    """The variables, each with the file's rows as its first axis, and the comments."""
    header, table, comments = read_table(path)
    irregular = ":" in header or ".real" in header
    return (_scattered_variables if irregular else _contiguous_variables)(header, table), comments


def read_table(path: Path) -> tuple[str, Array, list[str]]:
    lines = path.read_bytes().split(b"\n")
    if lines.pop():
        raise ValueError("the last line is cut short")
    comments = [line[1:].strip().decode(errors="replace") for line in lines if line[:1] == b"#"]
    header, *rows = (line for line in lines if line[:1] != b"#")
    # As one long column, pandas reads rows of any width ten times as fast as NumPy does.
    # So each comma ends a line, and the separator is a character that never occurs.
    column = io.BytesIO(b",".join(rows))
    shape = len(rows), header.count(b",") + 1
    del lines, rows
    values = pd.read_csv(column, header=None, dtype=float, sep=";", lineterminator=",")
    return header.decode().strip(), values.to_numpy(copy=True).reshape(shape), comments


def _contiguous_variables(header: str, table: Array) -> dict[str, Array]:
    """Columns run in column-major order, so a variable's last name gives its shape.

    A header can hold millions of names. This reads two of them for each variable.
    """
    variables: dict[str, Array] = {}
    header = f",{header},"
    position = column = 0
    while column < table.shape[1]:
        first = header[position + 1 : header.index(",", position + 1)]
        name, dot, _ = first.partition(".")
        last = header.rindex(f",{name}.") if dot else position
        position = header.index(",", last + 1)
        shape = [int(size) for size in header[last + 1 : position].split(".")[1:]]
        block = table[:, column : column + math.prod(shape)]
        reversed_axes = block.reshape(len(table), *shape[::-1])
        variables[name] = reversed_axes.transpose(0, *range(len(shape), 0, -1))
        column += block.shape[1]
    return variables


def _scattered_variables(header: str, table: Array) -> dict[str, Array]:
    """Tuples and complex numbers interleave their parts; each part becomes a variable."""
    places: dict[str, list[tuple[int, ...]]] = {}
    for column, label in enumerate(header.split(",")):
        index = (int(position) - 1 for position in _INDEX.findall(label))
        places.setdefault(_INDEX.sub("", label), []).append((column, *index))
    variables = {}
    for name, entries in places.items():
        columns, *indices = np.array(entries).T
        values = np.empty((len(table), *(axis.max() + 1 for axis in indices)))
        values[(slice(None), *indices)] = table[:, columns] if indices else table[:, columns[0]]
        variables[name] = values
    return variables


def write_csv(path: Path, variables: Mapping[str, Array]) -> None:
    """Draws in the form that CmdStan reads back; the inverse of `read_csv`."""
    labels = [
        name + "".join(f".{position}" for position in index[::-1])
        for name, values in variables.items()
        for index in itertools.product(*(range(1, size + 1) for size in values.shape[:0:-1]))
    ]
    table = np.hstack([values.T.reshape(-1, len(values)).T for values in variables.values()])
    row = ",".join(["%.17g"] * len(labels)) + "\n"
    with path.open("w", encoding="utf-8") as file:
        file.write(",".join(labels) + "\n")
        # Formatting many rows at once is faster, and blocks bound the text held in memory.
        for part in np.array_split(table, 1 + table.size // 10_000):
            file.write(row * len(part) % tuple(part.ravel().tolist()))
