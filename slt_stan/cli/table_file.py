"""Read named columns from a CSV or Excel file, as people save them."""

import csv
import itertools
import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import ParseError

import pandas as pd

from slt_stan import progress
from slt_stan.cli import records, table_checks
from slt_stan.cli.cells import Numbers, labels, numbers_or_words, require_no_gap, ticks, without
from slt_stan.cli.headings import Headings
from slt_stan.results import InputError

MAX_BYTES, MAX_WORKBOOK_BYTES = 2_000_000_000, 100_000_000
_BLOCK_ROWS = 20_000
_OTHER_FORMATS = (".xls", ".xlsb", ".ods", ".numbers", ".sav", ".dta", ".rds", ".gz", ".zip")


class _Request(NamedTuple):
    wanted: Sequence[str]
    texts: Sequence[str]
    ids: Sequence[str]
    missing: Sequence[str]
    boxes: Sequence[str]
    decimal: str | None
    items: Sequence[str]
    either: Sequence[str]
    weights: str | None
    is_series: bool


def read_columns(
    path: Path,
    wanted: Sequence[str],
    decimal: str | None = None,
    encoding: str | None = None,
    texts: Sequence[str] = (),
    ids: Sequence[str] = (),
    missing: Sequence[str] = (),
    boxes: Sequence[str] = (),
    *,
    items: Sequence[str] = (),
    either: Sequence[str] = (),
    weights: str | None = None,
    is_series: bool = False,
) -> pd.DataFrame:
    """Indexed by row, as a spreadsheet counts. Rows that are no observations are left out, aloud.

    `texts` are the wanted columns that hold labels, and may have gaps; in the `boxes` among them, a
    blank means no. `ids` are further columns, which are kept as they are written. `missing` are the
    user's codes for a gap. The `items` may have gaps even if they hold numbers, and a row with none
    of them is no observation, unless it is a step of a series. `either` hold numbers or words.
    In the `weights`, a number that is a code elsewhere is still a count.
    """
    items = items or (texts if len(texts) == len(wanted) else ())
    request = _Request(
        [*ids, *wanted], texts, ids, missing, boxes, decimal, items, either, weights, is_series
    )
    is_workbook = path.suffix.lower() in (".xlsx", ".xlsm")
    if path.suffix.lower() in _OTHER_FORMATS:
        raise InputError(f"A {path.suffix} file is not read. Save {path} as CSV or as .xlsx.")
    try:
        if path.stat().st_size > (limit := MAX_WORKBOOK_BYTES if is_workbook else MAX_BYTES):
            raise InputError(
                f"{path} is larger than {limit / 1e9:g} GB. Load it yourself and use the Python "
                "interface."
            )
        if is_workbook:
            return _table(path, records.of_workbook(path, request.wanted), request)
        with path.open(encoding=encoding or "utf-8-sig", newline="") as file:
            return _table(path, records.of_text(path, file, request.wanted), request)
    except UnicodeError as error:
        raise InputError(
            f"{path} is not {encoding or 'UTF-8'} text. Save it as CSV UTF-8, or name its "
            "encoding, as in --encoding cp1252 or, for Excel's Unicode text, --encoding utf-16."
        ) from error
    except (csv.Error, zipfile.BadZipFile, ParseError, LookupError) as error:
        raise InputError(f"Cannot read {path}: {error}.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error


def _table(path: Path, sheet: records.Sheet, request: _Request) -> pd.DataFrame:
    wanted, texts, ids, missing, boxes, decimal, items, either, weights, is_series = request
    header, words = sheet.header, [name for name in texts if name not in boxes]
    measured = [name for name in wanted if name not in (*texts, *ids, *either)]
    places = [_place(path, header.names, name) for name in wanted]
    if len(set(places)) < len(places):
        twice = next(header.names[place] for place in places if places.count(place) > 1)
        raise InputError(f"The column {twice!r} is named twice. Each may be used once.")
    rows = Headings(path, sheet, [*measured, *texts, *either], ids, boxes)
    numbers = Numbers(path, header.separator, decimal)
    watch, parts = table_checks.Watch(path, header, places, len(ids)), []
    chosen = (
        (line, [cells[k] for k in places]) for line, cells in rows if watch.admits(line, cells)
    )
    while block := dict(itertools.islice(chosen, _BLOCK_ROWS)):
        cells = pd.DataFrame(block.values(), index=list(block), columns=list(wanted), dtype=object)
        watch.require_closed_quotes(cells)
        coded = [name for name in (*measured, *words, *either) if name != weights]
        cells[coded] = without(missing, cells[coded])
        parts.append(cells.apply(lambda own: numbers.read(own) if own.name in measured else own))
    if not parts:
        raise InputError(f"{path} has a header but no rows.")
    table, notes = pd.concat(parts), [*sheet.notes, *rows.notes()]
    kinds = watch.kinds(table.index)
    for name in either:
        table[name] = numbers_or_words(path, table[name], numbers)
    numbers.require_no_doubt()
    needed = [name for name in (*measured, *either) if name not in items]
    if not items:
        require_no_gap(path, table[needed])
    for name in words:
        table[name] = labels(path, table[name])
    if boxes:
        table[list(boxes)], blank_is_no = ticks(path, table[list(boxes)], missing)
        table = watch.people(table, kinds, boxes, blank_is_no, notes)
    table = watch.settled(table, kinds, notes)
    if items and not is_series:
        is_blank = table[list(items)].isna().all(axis=1)
        table = table_checks.passed_over(table, is_blank, "with no answer", notes)
    people = table[table[weights] != 0] if weights else table
    require_no_gap(path, people[needed])
    notes += table_checks.of_lone_labels(people[[*words, *either]])
    if gaps := people.isna().to_numpy().sum():
        notes.append(f"Took {gaps} cell(s) as missing.")
    if notes:  # what was done to the data is no progress, so nothing silences it
        print(f"Read {len(table)} rows of {path}.", *notes, file=sys.stderr)
    else:
        progress.say(f"Read {len(table)} rows of {path}.")
    return table


def _place(path: Path, header: list[str], name: str) -> int:
    places = [k for k, cell in enumerate(header) if cell == name] or [
        k for k, cell in enumerate(header) if records.key(cell) == records.key(name)
    ]
    if len(places) > 1:
        raise InputError(f"{path} has {len(places)} columns called {name!r}. Rename all but one.")
    return places[0]
