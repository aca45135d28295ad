"""Rows of a file that are shifted, or that are no observations."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from slt_stan.cli.cells import is_number
from slt_stan.cli.records import Header, Row, key
from slt_stan.results import InputError

_SUMMARY = re.compile(
    r"\s*((grand |sub-?)?totals?|sum(me|ma)?|gesamt|mean|average|avg|median|overall)"
    r"\b[\s:=()\w]{0,12}",
    re.IGNORECASE,
)
_LINES_JUDGED = 100  # of one record
_FEWEST_ADDED = 5  # rows, below which one may equal the others' sum by chance
_FEWEST_FOR_LONE = 20  # rows


class Watch:
    def __init__(
        self, path: Path, header: Header, places: Sequence[int], ids: int, *, has_boxes: bool
    ) -> None:
        """The first `ids` of the places name the rows, and so may label a total."""
        self._path, self._width, self._places = path, len(header.names), places
        self._separator, self._ids, self._last = header.separator, ids, max(places)
        self._is_spaced = header.is_spaced
        self._others = [k for k in range(self._width) if k not in places[ids:]]
        self._empty: dict[int, int] = {}  # line -> its number of fields
        self._labels: dict[int, str] = {}
        self._first_of_length: dict[int, int] = {}
        self._numeric_width = 0  # up to the last column that holds a number
        self._spanning: list[Row] = []  # records of several lines, not yet judged
        self._always_filled = set(range(self._width)) if has_boxes else None

    def admits(self, line: int, cells: list[str]) -> bool:
        if not (text := "".join(cells)).strip():
            self._empty[line] = len(cells)
            return False
        self._first_of_length.setdefault(len(cells), line)
        is_uneven = "".join(cells[self._width :]).strip() or len(cells) <= self._last
        if self._separator and ("\n" in text or "\r" in text):
            if is_uneven:
                raise self._open_quote(line)
            self._spanning.append((line, cells))
        if is_uneven:
            raise self._uneven(len(cells))
        for k in range(self._numeric_width, len(cells)):
            if is_number(cells[k]):
                self._numeric_width = k + 1
        for k in self._others:
            if k < len(cells) and _SUMMARY.fullmatch(cells[k]):
                self._labels[line] = cells[k].strip()
        if self._always_filled:
            self._always_filled &= {k for k, cell in enumerate(cells) if cell.strip()}
        return True

    def require_closed_quotes(self, block: pd.DataFrame) -> None:
        """A stray quote takes in the rows below it, and the file may still be valid CSV. It is told
        from a comment of several lines in that those lines read as observations."""
        spanning, self._spanning = self._spanning, []
        if not spanning:
            return
        columns = block.iloc[:, self._ids :].items()
        answers = [set(map(key, own.unique())) for _, own in columns]
        shortest = min(self._width, *self._first_of_length)

        def is_observation(text: str) -> bool:
            cells = text.replace('"', "").split(self._separator)
            is_prose = not self._is_spaced and all(cell[:1] == " " for cell in cells[1:])
            if len(cells) < shortest or (is_prose and len(cells) > 1):
                return False
            own = zip((key(cells[k]) for k in self._places[self._ids :]), answers, strict=True)
            known = [is_number(cell) or cell in seen for cell, seen in own if cell]
            return 2 * sum(known) > len(known)

        for line, cells in spanning:
            lines = self._separator.join(cells).splitlines()[:_LINES_JUDGED]
            if sum(map(is_observation, lines)) > 1:
                raise self._open_quote(line)

    def people_with_no_tick(self) -> list[int]:
        """Unless some column, such as an id, is filled for everyone, empty rows are people too."""
        if self._always_filled != set():
            return []
        lines = [line for line, length in self._empty.items() if length > self._last]
        for line in lines:
            del self._empty[line]
        return lines

    def settled(self, table: pd.DataFrame, notes: list[str]) -> pd.DataFrame:
        """The observations. What was left out is added to `notes`."""
        shortest, longest = min(self._first_of_length), max(self._first_of_length)
        if shortest < self._numeric_width or shortest < longest > self._width:
            raise self._uneven(longest if longest > self._width else shortest)
        last = table.index[-1]
        if skipped := [line for line in self._empty if table.index[0] < line < last]:
            notes.append(
                f"Passed over {len(skipped)} empty row(s), the first on line {skipped[0]}."
            )
        if _adds_up(table) and last in self._labels:
            notes.append(f"Passed over line {last}, which is the total of the others.")
            table = table.drop(last)
            del self._labels[last]
        elif (
            len(table) > _FEWEST_ADDED
            and _adds_up(table)
            and (table != 0).sum().max() > _FEWEST_ADDED
        ):
            raise InputError(f"{self._path}, line {last} is the sum of the rows above. Remove it.")
        self._refuse_summaries(table)
        return table

    def _refuse_summaries(self, table: pd.DataFrame) -> None:
        """A label may also be an answer, as "average" is, so it counts at the end or on a sum."""
        start, names = table.index[0], list(self._labels.values())
        for line, label in self._labels.items():
            is_footer = line == table.index[-1] and names.count(label) == 1
            if is_footer or _adds_up(table.loc[start:line]):
                raise InputError(
                    f"{self._path}, line {line} is labelled {label!r}, so it seems to sum up other "
                    "rows. Remove it or, if it is an observation, give it another label."
                )
            start = line + 1

    def _open_quote(self, line: int) -> InputError:
        return InputError(
            f"{self._path}, line {line} opens a quote that takes in the rows below it. Close that "
            "quote or remove it; if that cell is a comment, take out its line breaks."
        )

    def _uneven(self, length: int) -> InputError:
        hint = (
            "If a number has a comma in it, quote it; if the rows have names, name that column."
            if length > self._width
            else "Give every row all its fields, so that none can slip into another column."
        )
        return InputError(
            f"{self._path}, line {self._first_of_length[length]} has {length} fields, and the "
            f"header has {self._width}. {hint}"
        )


def of_lone_labels(labels: pd.DataFrame) -> list[str]:
    """An answer that stands alone may be a slip, as a misspelling is."""
    text = labels.select_dtypes(exclude="number")
    if len(text) < _FEWEST_FOR_LONE or text.empty:
        return []
    is_lone = text.apply(lambda own: ~own.duplicated(keep=False) & own.notna())
    return [
        f"Only line {line} has the answer {text[name][line]!r} in {name!r}."
        for name in text
        for line in text.index[is_lone[name]][:1]
    ][:5]


def _adds_up(table: pd.DataFrame) -> bool:
    """Whether the last row is the sum of two or more above it."""
    numbers = table.select_dtypes("number")
    last, above = numbers.iloc[-1], numbers.iloc[:-1]
    return len(above) > 1 and last.any() and np.allclose(above.sum(), last, rtol=1e-4, atol=0)
