"""From a file to the columns that a model needs. What is left out or assumed is said aloud."""

import csv
import sys
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import ParseError

import pandas as pd

from slt_stan import progress
from slt_stan.results import InputError
from slt_stan.tables import delimited, labelled, totals, workbooks
from slt_stan.tables.columns import Reader
from slt_stan.tables.request import Columns, Format
from slt_stan.tables.rows import Rows
from slt_stan.tables.sheet import Sheet, find_places, key
from slt_stan.tables.ticks import Options

MAX_BYTES, MAX_WORKBOOK_BYTES = 2_000_000_000, 100_000_000
_WORKBOOKS = (".xlsx", ".xlsm")
_OTHER_FORMATS = (".xls", ".xlsb", ".ods", ".numbers", ".rds", ".sas7bdat", ".gz", ".zip")
_FEWEST_FOR_LONE, _MOST_LONE = 20, 5  # rows, from which a lone answer is pointed out; such notes


class Read(NamedTuple):
    """The observations in a file."""

    table: pd.DataFrame  # indexed by line, as a spreadsheet counts
    y: list[str]  # the columns of y, with one for each box where a cell held several ticks
    options: Mapping[str, Options]  # those boxes


def read_columns(path: Path, columns: Columns, given: Format) -> Read:
    """Return the wanted columns of a CSV, Excel, SPSS or Stata file."""
    notes: list[str] = []
    try:
        found = _read_file(path, columns, given, notes)
    except UnicodeError as error:
        raise InputError(
            f"{path} is not {given.encoding or 'UTF-8'} text. Save it as CSV UTF-8, or name its "
            "encoding, as in --encoding cp1252 or, for Excel's Unicode text, --encoding utf-16."
        ) from error
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except (csv.Error, zipfile.BadZipFile, ParseError, LookupError) as error:
        raise InputError(f"Cannot read {path}: {error}.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
    summary = f"Read {len(found.table)} rows of {path}."
    if notes:  # what was done to the data is no progress, so nothing silences it
        print(summary, *notes, file=sys.stderr)
    else:
        progress.say(summary)
    return found


def _read_file(path: Path, columns: Columns, given: Format, notes: list[str]) -> Read:
    """Return the observations, by the reader that the file's suffix calls for."""
    suffix = path.suffix.lower()
    if suffix in _OTHER_FORMATS:
        raise InputError(f"a {suffix} file is not read. Save it as CSV or as .xlsx.")
    limit = MAX_WORKBOOK_BYTES if suffix in _WORKBOOKS else MAX_BYTES
    if path.stat().st_size > limit:
        raise InputError(
            f"it is larger than {limit / 1e9:g} GB. Load it yourself and use the Python interface."
        )
    if suffix in _WORKBOOKS:
        return _read_sheet(workbooks.read(path, columns.wanted, notes), columns, given, notes)
    if suffix in labelled.SUFFIXES:
        return _read_sheet(labelled.read(path, columns.wanted), columns, given, notes)
    with path.open(encoding=given.encoding or "utf-8-sig", newline="") as file:
        return _read_sheet(delimited.read(file, columns.wanted, notes), columns, given, notes)


def _read_sheet(sheet: Sheet, columns: Columns, given: Format, notes: list[str]) -> Read:
    """Return the observations: first the rows are settled, and then each column is read."""
    places = find_places(sheet.header, columns.wanted)
    rows = Rows(sheet, places, columns.boxes)
    cells, names = _gather(rows, places, columns)
    for what, lines in rows.skipped.items():
        listed = ", ".join(map(str, lines[:10])) + "…" * (len(lines) > 10)
        notes.append(f"Passed over line{'s' * (len(lines) > 1)} {listed}: {what}.")

    is_empty = (names == "") & (cells == "").all(axis=1)
    if is_empty.all():
        raise InputError("it has a header but no rows.")
    # An empty row is a case of a labelled file, and may be a person in a form of ticks with no ids.
    may_be_person = bool(columns.boxes) and (names[~is_empty] == "").any()
    if not (may_be_person or sheet.has_only_cases):
        is_inside = (~is_empty).cummax() & (~is_empty)[::-1].cummax()
        cells = _skip(cells[is_inside], is_empty[is_inside], "that are empty", notes)

    labels = {name: sheet.labels.get(key(name), {}) for name in columns.wanted}
    reader = Reader(columns, given, labels, sheet.header.separator, notes)
    cells = reader.mark_gaps(cells)
    found = {} if sheet.has_only_cases else totals.find(cells[columns.modelled], names[cells.index])
    what = f"that sum up others ({', '.join(dict.fromkeys(found.values()))})"
    cells = _skip(cells, cells.index.isin(list(found)), what, notes)

    table, y = reader.read_modelled(cells)
    if columns.boxes:
        is_stray = _find_strays(table[y], names[table.index], reader.list_boxes())
        table = _skip(table, is_stray, "with no tick and nothing to name a person", notes)
        blanks = is_empty[table.index] & table[y].notna().any(axis=1)
        if blanks.any():
            notes.append(f"Took {blanks.sum()} empty row(s) as people who ticked nothing.")
    if columns.allows_gaps and not columns.is_series:
        table = _skip(table, table[y].isna().all(axis=1), "with no answer", notes)
    people = table[table[columns.weights] != 0] if columns.weights else table
    _require_no_gap(people.drop(columns=y) if columns.allows_gaps else people)
    notes += _note_lone_answers(people)
    if people.isna().any(axis=None):
        notes.append(f"Took {people.isna().to_numpy().sum()} cell(s) as missing.")
    table = table.assign(**reader.read_others(cells.loc[table.index]))
    reader.require_no_code(table.loc[people.index], cells)
    return Read(table, y, reader.options)


def _gather(rows: Rows, places: list[int], columns: Columns) -> tuple[pd.DataFrame, pd.Series]:
    """Return the wanted cells, and a name for each row from the columns that no model gets.

    That name is a label such as Total if there is one. Otherwise it is the first filled cell, and
    columns that are mostly filled, as ids are, come first.
    """
    unused = [k for k in rows.list_places() if k not in places[: len(columns.modelled)]]
    picked, last = {}, max(places)
    for line, cells in rows:
        if len(cells) > last:  # the rest are blank lines
            others = [cells[k] for k in unused if k < len(cells) and cells[k].strip()]
            name = next(filter(totals.LABEL.fullmatch, others), others[0] if others else "")
            picked[line] = (name, *(cells[k] if cells[k].strip() else "" for k in places))
    table = pd.DataFrame(list(picked.values()), list(picked), range(1 + len(places)), object)
    return table.iloc[:, 1:].set_axis(columns.wanted, axis=1), table[0]


def _find_strays(y: pd.DataFrame, names: pd.Series, boxes: list[str]) -> pd.Series:
    """Return the rows with no tick that lack what all others have: an id, or another answer."""
    items = y.drop(columns=boxes).notna()
    has_answer = (y[boxes] == "yes").any(axis=1) | items.any(axis=1)
    has_ids = (names[has_answer] != "").all() or items[has_answer].all().any()
    return ~has_answer & (names == "") & bool(has_ids and has_answer.any())


def _skip(
    table: pd.DataFrame, is_skipped: pd.Series, reason: str, notes: list[str]
) -> pd.DataFrame:
    """Return the table without some rows, and note that."""
    lines = table.index[is_skipped]
    if lines.empty:
        return table
    notes.append(f"Passed over {len(lines)} row(s) {reason}, the first on line {lines[0]}.")
    return table.drop(lines)


def _require_no_gap(table: pd.DataFrame) -> None:
    """Raise at a gap, and list the other lines that have one."""
    lines = table.index[table.isna().any(axis=1)]
    if lines.empty:
        return
    message = (
        f"line {lines[0]}, column {table.loc[lines[0]].isna().idxmax()!r}: the value is missing. "
        "Fill it in or remove the row; rows are never dropped for you."
    )
    if len(lines) > 1:
        listed = ", ".join(map(str, lines[1:11])) + ("…" if len(lines) > 11 else ".")
        message += f" {len(lines) - 1} more rows have gaps: {listed}"
    raise InputError(message)


def _note_lone_answers(table: pd.DataFrame) -> list[str]:
    """Return notes on answers that only one person gave, as they may be misspelt."""
    words = table.select_dtypes(exclude=["number", "category"])
    if len(words) < _FEWEST_FOR_LONE:
        return []
    return [
        f"Only line {line} has the answer {answer!r} in {name!r}."
        for name, own in words.items()
        for line, answer in own.dropna().drop_duplicates(keep=False).head(1).items()
    ][:_MOST_LONE]
