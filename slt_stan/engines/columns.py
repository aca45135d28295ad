"""Stan's flat columns, such as `m.2.1`, and the arrays that they stand for."""

import itertools
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import stanio

from slt_stan.core import Array

_INDEX = re.compile(r"\.(\d+)")


def as_json(values: Mapping[str, Any]) -> str:
    """Return the values in Stan's JSON format.

    stanio leaves NaN and Infinity bare, which the interpreter refuses where it computes outputs.
    """
    text: str = stanio.dump_stan_json(values)
    if "NaN" in text or "Infinity" in text:  # both engines read these as strings
        text = re.sub(r'(?<![\w"])(NaN|-?Inf)(?:inity)?(?![\w"])', r'"\1"', text)
    return text


def read_variables(header: str, table: Array) -> dict[str, Array]:
    """Return each variable, with the table's rows as its first axis. Commas part the header."""
    if ":" in header or ".real" in header:
        return _gather_variables(header, table)
    return _slice_variables(header, table)


def labels_of(variables: Mapping[str, Array]) -> list[str]:
    """Return the names of the variables' columns, in Stan's column-major order."""
    return [
        name + "".join(f".{position}" for position in index[::-1])
        for name, values in variables.items()
        for index in itertools.product(*(range(1, size + 1) for size in values.shape[:0:-1]))
    ]


def table_of(variables: Mapping[str, Array]) -> Array:
    """Return the variables as one table, (draw, column), in the order of their labels."""
    return np.hstack([values.T.reshape(-1, len(values)).T for values in variables.values()])


def _slice_variables(header: str, table: Array) -> dict[str, Array]:
    """Return each variable as a view of its block of columns.

    Columns run in column-major order, so a variable's last name gives its shape. A header can hold
    millions of names, and this reads two of them for each variable. stanio's `parse_header` reads
    them all: with `stan_variables` it takes 28 times as long on a row of a million columns, such as
    a Gibbs program writes.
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


def _gather_variables(header: str, table: Array) -> dict[str, Array]:
    """Return each part of a tuple or complex number as a variable, placing columns by name.

    Stan interleaves those parts. stanio would join them in arrays of objects or of complex numbers,
    where every variable here is an array of reals.
    """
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
