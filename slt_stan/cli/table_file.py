"""Read named columns of numbers from a CSV or Excel file, as people save them."""

import csv
import difflib
import itertools
import unicodedata
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from slt_stan import progress
from slt_stan.cli import table_checks
from slt_stan.cli.cells import Numbers, labels, require_no_gap, without
from slt_stan.results import InputError

MAX_BYTES, MAX_WORKBOOK_BYTES = 2_000_000_000, 100_000_000
_SEPARATORS = ",;\t| "
_HEADER_WITHIN = 50  # lines
_BLOCK_ROWS = 20_000

Row = tuple[int, list[str]]  # its line, and its cells


class _Header(NamedTuple):
    line: int
    separator: str
    names: list[str]


class _Request(NamedTuple):
    wanted: Sequence[str]
    texts: Sequence[str]
    ids: Sequence[str]
    missing: Sequence[str]


def read_columns(
    path: Path,
    wanted: Sequence[str],
    decimal: str | None = None,
    encoding: str | None = None,
    texts: Sequence[str] = (),
    ids: Sequence[str] = (),
    missing: Sequence[str] = (),
) -> pd.DataFrame:
    """Indexed by row, as a spreadsheet counts. Empty rows and a total are left out, aloud.

    `texts` are the wanted columns that hold labels, and may have gaps. `ids` are further columns,
    which are kept as they are written. `missing` are the user's codes for a gap.
    """
    wanted = [*ids, *wanted]
    request = _Request(wanted, texts, ids, missing)
    is_workbook = path.suffix.lower() == ".xlsx"
    try:
        if path.stat().st_size > (limit := MAX_WORKBOOK_BYTES if is_workbook else MAX_BYTES):
            raise InputError(
                f"{path} is larger than {limit / 1e9:g} GB. Load it yourself and use the Python "
                "interface."
            )
        if is_workbook:
            header, rows = _sheet(path, wanted)
            return _table(path, header, rows[header.line :], request, Numbers(path, "", decimal))
        with path.open(encoding=encoding or "utf-8-sig", newline="") as file:
            top = list(itertools.islice(file, _HEADER_WITHIN))
            header = _choose(path, list(_headers(top)), wanted)
            numbers = Numbers(path, header.separator, decimal)
            lines = itertools.chain(top[header.line :], file)
            return _table(path, header, _rows(path, header, lines), request, numbers)
    except UnicodeError as error:
        raise InputError(
            f"{path} is not {encoding or 'UTF-8'} text. Save it as CSV UTF-8, or name its "
            "encoding, as in --encoding cp1252 or, for Excel's Unicode text, --encoding utf-16."
        ) from error
    except csv.Error as error:
        raise InputError(f"{path} is not a CSV file, or a quote is left open: {error}.") from error
    except (zipfile.BadZipFile, LookupError) as error:
        raise InputError(f"Cannot read {path}: {error}.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error


def _sheet(path: Path, wanted: Sequence[str]) -> tuple[_Header, list[Row]]:
    """The first sheet or, if that lacks a wanted column, the only one that has them all."""
    found, faults = {}, []
    with pd.ExcelFile(path, engine="openpyxl") as book:
        for name in book.sheet_names:
            sheet = pd.read_excel(book, name, header=None, dtype=str, na_filter=False)
            rows = list(enumerate(sheet.to_numpy().tolist(), 1))
            headers = [_Header(line, "", cells) for line, cells in rows[:_HEADER_WITHIN]]
            try:
                found[name] = _choose(path, headers, wanted), rows
            except InputError as fault:
                faults.append(fault)
            if not faults:
                return found[name]
    if len(found) != 1:
        several = f"The sheets {list(found)} of {path} all have these columns. Move yours first."
        raise InputError(several) if found else faults[0]
    progress.say(f"Took the sheet {next(iter(found))!r}.")
    return found.popitem()[1]


def _split(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _headers(top: list[str]) -> Iterator[_Header]:
    """Each way to read each line. NumPy writes its header as a comment."""
    for number, line in enumerate(top, 1):
        following = next((text.strip() for text in top[number:] if text.strip()), "")
        for separator in _SEPARATORS:
            (names,) = _split([line.strip("\r\n \ufeff").removeprefix("# ")], separator)
            (below,) = _split([following], separator)
            # R names its rows, in quotes, and gives that column no header.
            if (
                len(below) == len(names) + 1
                and following.startswith('"')
                and below[-1]
                and '"' in line
            ):
                names = ["", *names]
            if separator != " " or len(below) == len(names):  # a title has spaces too
                yield _Header(number, separator, names)


def _choose(path: Path, headers: list[_Header], wanted: Sequence[str]) -> _Header:
    """The first line that names every wanted column; titles and notes may stand above it."""
    keys = set(map(_key, wanted))

    def likeness(header: _Header) -> tuple[int, int]:
        return len(keys & set(map(_key, header.names))), len(header.names)

    if fitting := [header for header in headers if likeness(header)[0] == len(keys)]:
        header = max(
            (h for h in fitting if h.line == fitting[0].line), key=lambda h: len(h.names) > 1
        )
        # With one column, a comma below can only be a decimal mark.
        is_alone = len(header.names) == 1 and header.separator
        return _Header(
            header.line, "\t" if is_alone else header.separator, [n.strip() for n in header.names]
        )
    if not any(name for header in headers for name in header.names):
        raise InputError(f"{path} is empty.")
    closest = max((header for header in headers if header.separator != " "), key=likeness).names
    unknown = next(name for name in wanted if _key(name) not in map(_key, closest))
    guesses = difflib.get_close_matches(unknown, closest, 1)
    hint = f" Did you mean {guesses[0]!r}?" if guesses else ""
    listed = ", ".join(map(repr, closest[:40]))
    raise InputError(f"{path} has no column {unknown!r}. Its columns are {listed}.{hint}")


def _rows(path: Path, header: _Header, lines: Iterable[str]) -> Iterator[Row]:
    separator, line = header.separator, header.line + 1
    for cells in _split(
        (line.strip() + "\n" for line in lines) if separator == " " else lines, separator
    ):
        within = [
            part for cell in cells if "\n" in cell or "\r" in cell for part in cell.splitlines()[1:]
        ]
        if any(part.count(separator) >= len(header.names) - 1 for part in within):
            raise InputError(
                f"{path}, line {line} opens a quote that takes in the rows below it. Close that "
                "quote, or remove it."
            )
        yield line, cells
        line += 1


def _table(
    path: Path,
    header: _Header,
    rows: Iterable[Row],
    request: _Request,
    numbers: Numbers,
) -> pd.DataFrame:
    wanted, texts, ids, missing = request
    measured = [name for name in wanted if name not in (*texts, *ids)]
    places = [_place(path, header.names, name) for name in wanted]
    if len(set(places)) < len(places):
        twice = next(header.names[place] for place in places if places.count(place) > 1)
        raise InputError(f"The column {twice!r} is named twice. Each may be used once.")
    watch, parts = table_checks.Watch(path, header.names, places, len(ids)), []
    chosen = (
        (line, [cells[k] for k in places]) for line, cells in rows if watch.admits(line, cells)
    )
    while block := dict(itertools.islice(chosen, _BLOCK_ROWS)):
        cells = pd.DataFrame(block.values(), index=list(block), columns=list(wanted), dtype=object)
        cells[[*measured, *texts]] = without(missing, cells[[*measured, *texts]])
        parts.append(cells.apply(lambda own: numbers.read(own) if own.name in measured else own))
    if not parts:
        raise InputError(f"{path} has a header but no rows.")
    numbers.require_no_doubt()
    table = pd.concat(parts)
    require_no_gap(path, table[measured])
    for name in texts:
        table[name] = labels(path, table[name])
    table, notes = watch.settled(table)
    if not measured and len(blank := table.index[table[list(texts)].isna().all(axis=1)]):
        notes.append(
            f"Passed over {len(blank)} row(s) with no answer, the first on line {blank[0]}."
        )
        table = table.drop(blank)
    notes += table_checks.of_lone_labels(table[list(texts)])
    if gaps := table.isna().to_numpy().sum():
        notes.append(f"Took {gaps} cell(s) as missing.")
    progress.say(" ".join([f"Read {len(table)} rows of {path}.", *notes]))
    return table


def _place(path: Path, header: list[str], name: str) -> int:
    places = [k for k, cell in enumerate(header) if cell == name] or [
        k for k, cell in enumerate(header) if _key(cell) == _key(name)
    ]
    if len(places) > 1:
        raise InputError(f"{path} has {len(places)} columns called {name!r}. Rename all but one.")
    return places[0]


def _key(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).replace("’", "'").split()).casefold()
