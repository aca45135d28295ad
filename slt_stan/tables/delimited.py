"""A CSV file as a sheet. Its separator is the one under which the wanted columns appear."""

import csv
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TextIO

from slt_stan.results import InputError
from slt_stan.tables.sheet import HEADER_WITHIN, Header, Row, Sheet, choose_header

_SEPARATORS = ",;\t| "
_TOP_LINES = 2000  # of text, which the titles and the header may take

_Record = tuple[list[str], list[str]]  # its cells, and its lines of text


def read(file: TextIO, wanted: Sequence[str], notes: list[str]) -> Sheet:
    """Return the sheet, whose rows are read from the open file as they are needed."""
    csv.field_size_limit(2**31 - 1)  # with the wrong separator, a whole line is one field
    top = list(itertools.islice(file, _TOP_LINES))
    header = choose_header([h for mark in _SEPARATORS for h in _list_headers(top, mark)], wanted)
    if len(header.names) == 1:  # a comma below can then only be part of a value
        header = header._replace(separator="\t")
    records = _split(itertools.chain(top, file), header.separator)
    *titles, _ = (cells for cells, _ in itertools.islice(records, header.line))
    return Sheet(header, titles, _check_quotes(records, header, notes))


def _split(lines: Iterable[str], separator: str, *, strict: bool = False) -> Iterator[_Record]:
    """Yield the records of these lines."""
    taken: list[str] = []

    def feed() -> Iterator[str]:
        for line in lines:
            line = line.lstrip("\ufeff")  # files that were joined each bring their byte-order mark
            taken.append(line.strip() + "\n" if separator == " " else line)
            yield taken[-1]

    for cells in csv.reader(feed(), delimiter=separator, skipinitialspace=True, strict=strict):
        yield cells, taken.copy()
        taken.clear()


def _list_headers(top: list[str], separator: str) -> Iterator[Header]:
    """Yield each of the first records, in each way that it could be the header."""
    found, start = [], 0
    records = itertools.islice(_split(top, separator), HEADER_WITHIN + 1)
    for line, (cells, text) in enumerate(records, 1):
        if "".join(cells).strip():
            found.append(Header(line, cells, separator, start))
        start += len(text)
    for header, below in zip(found, found[1:] + found[-1:], strict=True):
        names, width = header.names, len(below.names)
        # R names its rows, in quotes, and gives that column no header.
        is_quoted = '"' in top[header.start] and top[below.start].startswith('"')
        has_row_names = is_quoted and width == len(names) + 1 and below.names[-1]
        readings = [["", *names] if has_row_names else names]
        if names[0].startswith("#"):  # NumPy writes its header as a comment
            first = names[0][1:].strip()
            readings.append([first, *names[1:]] if first else names[1:])
        for names in readings:
            if separator != " " or len(names) == width:  # a title has spaces too
                yield header._replace(names=names, fits_below=len(names) == width)


def _check_quotes(records: Iterable[_Record], header: Header, notes: list[str]) -> Iterator[Row]:
    """Yield the rows, and raise at a stray quote that takes in those below it."""
    separator, width, doubted = header.separator, len(header.names), []
    for line, (cells, text) in enumerate(records, header.line + 1):
        if len(text) > 1:
            are_rows = all(each.count(separator) == width - 1 for each in text)
            has_dittos = all('"' in each.strip().split(separator) for each in (text[0], text[-1]))
            is_open = len(cells) < width - 1 or not _is_valid(text, separator)
            if is_open or (are_rows and has_dittos):
                raise InputError(
                    f"line {line} opens a quote that takes in the rows below it. Close that quote "
                    "or remove it."
                )
            if are_rows:
                doubted.append(line)
        yield line, cells
    if doubted:
        notes.append(
            f"Took {len(doubted)} quoted text(s) of several lines as one cell each, the first on "
            f"line {doubted[0]}. If those lines are rows, remove the quotes."
        )


def _is_valid(lines: list[str], separator: str) -> bool:
    """Tell whether every quote in these lines is closed, and at the end of its cell."""
    try:
        list(_split(lines, separator, strict=True))
    except csv.Error:
        return False
    return True
