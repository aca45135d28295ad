"""Tick boxes: each in a column of its own, or several in one cell."""

from collections.abc import Mapping
from typing import NamedTuple

import pandas as pd

from slt_stan.families.answers import MAX_LEVELS
from slt_stan.results import InputError
from slt_stan.tables import answers, numbers

_TICKED = {"x", "1", "+", "y", "yes", "true", "checked", "selected", "✓", "✔", "☑", "☒"}
_UNTICKED = {"0", "-", "n", "no", "false", "unchecked", "not selected", "☐"}
_SEPARATORS = (";", "|", ",")
_OTHER = "(other)"


class Options(NamedTuple):
    """The boxes of a question whose ticks share a cell."""

    separator: str
    names: tuple[str, ...]

    def list_columns(self, question: str) -> list[str]:
        """Return the name of each box's column."""
        return [f"{question}: {name}" for name in self.names]


def read_boxes(cells: pd.DataFrame, labels: Mapping[str, Mapping[str, str]]) -> pd.DataFrame:
    """Return yes, no or a gap for each box."""
    found = cells.apply(lambda own: _read_box(own, labels[own.name]))
    is_blank = cells.map(str.strip) == ""
    is_shown = ~is_blank.all(axis=1)
    noes, blanks = ((found == "no") & ~is_blank).sum(), is_blank[is_shown].sum()
    # Where noes are written out, as REDCap's zeros are, a blank box was never shown.
    is_gap = is_blank & (noes > blanks)
    is_gap.loc[~is_shown] = noes.sum() > max(blanks.sum(), is_shown.sum() / 10)
    return found.mask(is_gap)


def _read_box(cells: pd.Series, labels: Mapping[str, str]) -> pd.Series:
    """Return yes for a box's one mark, such as x or its option's text."""
    is_blank = cells.str.strip() == ""
    written = cells.map(lambda cell: cell if cell == "0" else labels.get(cell, cell))
    marks = answers.read(written).dropna().map(numbers.as_text).map(str.casefold)
    is_ticked = ~marks.isin(_UNTICKED)
    kinds = list(marks[is_ticked].unique())
    if len(kinds) > 1 and not set(kinds) <= _TICKED:
        raise InputError(
            f"column {cells.name!r} holds both {kinds[0]!r} and {kinds[1]!r}, and a tick box has "
            "one mark. After --tick-boxes, name only the columns that are boxes."
        )
    # R writes every blank as NA. Beside true blanks or noes, NA is a gap.
    is_no = is_blank | (not is_blank.any() and is_ticked.all())
    found = pd.Series("no", cells.index, object).where(is_no)
    found[marks.index] = is_ticked.map({True: "yes", False: "no"})
    return found


def find_options(cells: pd.Series, *, is_declared: bool) -> Options | None:
    """Return a column's boxes, if some cell lists answers that other cells give alone.

    If the column `is_declared` to hold ticks, any list of differing cells will do.
    """
    given = answers.read(cells).dropna().map(numbers.as_text)
    distinct = {text.casefold().removesuffix(".") for text in given}
    has_many_marks = is_declared and len(distinct - _UNTICKED) > 1
    for separator in (*_SEPARATORS, " ") if has_many_marks else _SEPARATORS:
        lists = [_split(each, separator) for each in distinct if separator in each]
        # A comma or a space may well be part of one answer, as in "Yes, often" beside "Yes".
        needed = all if separator in ", " else any
        are_seen_alone = any(needed(part in distinct for part in parts) for parts in lists)
        if are_seen_alone or (has_many_marks and lists and separator != " "):
            return _list_options(given, separator)
    return None


def spread(cells: pd.Series, options: Options, *, blank_is_no: bool) -> pd.DataFrame:
    """Return a column of yes and no for each box."""
    given = answers.read(cells)
    ticked = [_split(numbers.as_text(each), options.separator).keys() for each in given]
    boxes = {name: _split(name, options.separator).keys() for name in options.names}
    known = set().union(*boxes.values())
    found = {
        name: [bool(own - known) if name == _OTHER else parts <= own for own in ticked]
        for name, parts in boxes.items()
    }
    table = pd.DataFrame(found, cells.index).map({True: "yes", False: "no"}.get)
    table.loc[given.isna() & ~(blank_is_no & (cells.str.strip() == ""))] = None
    return table.set_axis(options.list_columns(cells.name), axis=1)


def _split(cell: str, separator: str) -> dict[str, str]:
    """Return the parts of a cell, by their spelling in lower case."""
    parts = (part.strip().removesuffix(".") for part in cell.split(separator))
    return {part.casefold(): part for part in parts if part}


def _list_options(given: pd.Series, separator: str) -> Options:
    """Return the options. Those that only one person wrote in are pooled."""
    people: dict[str, list[int]] = {}
    spellings: dict[str, str] = {}
    for line, cell in given.items():
        for key, part in _split(cell, separator).items():
            people.setdefault(spellings.setdefault(key, part), []).append(line)
    # Parts that always come together are one option, with the separator in its text.
    together: dict[tuple[int, ...], list[str]] = {}
    for part, lines in people.items():
        together.setdefault(tuple(lines), []).append(part)
    shared = {lines: parts for lines, parts in together.items() if len(lines) > 1}
    names = sorted(f"{separator} ".join(parts) for parts in shared.values())
    if len(names) > MAX_LEVELS:
        raise InputError(
            f"column {given.name!r} lists {len(names)} options, and the limit is {MAX_LEVELS}."
        )
    return Options(separator, (*names, _OTHER) if len(shared) < len(together) else tuple(names))
