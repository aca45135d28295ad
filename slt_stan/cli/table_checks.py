"""Rows of a file that are shifted, or that are no observations."""

import functools
import re
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from slt_stan.cli.cells import is_number
from slt_stan.cli.records import Header, Row, key
from slt_stan.core import Array
from slt_stan.families import slips
from slt_stan.results import InputError

_SUMMARY = re.compile(
    r"\s*((grand |sub-?)?totals?|sum(me|ma)?|gesamt|mean|average|avg|median|overall)"
    r"\b[\s:=()\w]{0,12}",
    re.IGNORECASE,
)
_LINES_JUDGED = 100  # of one record
_FEWEST_ADDED = 5  # rows, below which one may equal the others' sum by chance
_FEWEST_FOR_LONE = 20  # rows
_LABEL_COLUMNS = 30  # the first so many of those that the model does not get
_UNUSED_BY_CHANCE = 1e-4
# The kinds of cell. An observation's id is of one kind throughout, and other rows' labels differ.
_BLANK, _NUMBER, _CODE, _WORDS, _SUMMING = " 0cws"


class Watch:
    def __init__(self, path: Path, header: Header, places: Sequence[int], ids: int) -> None:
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
        self._forms: list[str] = []  # for each admitted row, the kinds of its other cells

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
        others = [cells[k] if k < len(cells) else "" for k in self._others]
        self._forms.append(sys.intern("".join(map(_kind, others[:_LABEL_COLUMNS]))))
        for cell in filter(_SUMMARY.fullmatch, others):
            self._labels[line] = cell.strip()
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

    def kinds(self, lines: pd.Index) -> pd.DataFrame:
        """Of the other cells, in the admitted rows."""
        codes, forms = pd.factorize(np.array(self._forms, object))
        table = pd.DataFrame([list(form) for form in forms], dtype="category")
        return table.iloc[codes].set_axis(lines)

    def people(
        self,
        table: pd.DataFrame,
        kinds: pd.DataFrame,
        boxes: Sequence[str],
        blank_is_no: bool,
        notes: list[str],
    ) -> pd.DataFrame:
        """A row with no tick is a person, unless it lacks what all people have, such as an id."""
        items = table.iloc[:, self._ids :].drop(columns=boxes).notna()
        has_answer = (table[list(boxes)] == "yes").any(axis=1) | items.any(axis=1)
        if not has_answer.any():
            return table
        ids = kinds.loc[:, (kinds[has_answer] != _BLANK).all()]
        if ids.empty and not items[has_answer].all().any():
            lines = [k for k, length in self._empty.items() if length > self._last and blank_is_no]
            if lines:
                blank = dict.fromkeys(table.columns[: self._ids], "") | dict.fromkeys(boxes, "no")
                table = table.reindex(table.index.union(lines))
                table.loc[lines, list(blank)] = list(blank.values())
                self._empty = {k: n for k, n in self._empty.items() if n <= self._last}
                notes.append(f"Took {len(lines)} empty row(s) as people who ticked nothing.")
        else:
            is_stray = ~has_answer & (ids == _BLANK).all(axis=1)
            is_stray |= self._footnotes(kinds, ids, has_answer)
            table = passed_over(table, is_stray, "with no tick and nothing to name a person", notes)
        notes += _of_unused(table[list(boxes)], has_answer.index[has_answer][-1])
        return table

    def _footnotes(self, kinds: pd.DataFrame, ids: pd.DataFrame, has_answer: pd.Series) -> Array:
        """Words below the last answer, where people have numbers or after an empty row."""
        last = has_answer.index[has_answer][-1]
        gap = min((line for line in self._empty if line > last), default=np.inf)
        is_text = ids.isin([_WORDS, _SUMMING])
        is_odd = (is_text & ~is_text[has_answer].any()).any(axis=1)
        is_apart = (kinds.index > gap) & is_text.any(axis=1) & (kinds != _BLANK).sum(axis=1).eq(1)
        return np.asarray((kinds.index > last) & (is_odd | is_apart))

    def settled(self, table: pd.DataFrame, kinds: pd.DataFrame, notes: list[str]) -> pd.DataFrame:
        """The observations. What was left out is added to `notes`."""
        shortest, longest = min(self._first_of_length), max(self._first_of_length)
        if shortest < self._numeric_width or shortest < longest > self._width:
            raise self._uneven(longest if longest > self._width else shortest)
        last = table.index[-1]
        if skipped := [line for line in self._empty if table.index[0] < line < last]:
            notes.append(
                f"Passed over {len(skipped)} empty row(s), the first on line {skipped[0]}."
            )
        found = slips.summaries(
            table.select_dtypes("number").to_numpy(float), _set_apart(kinds.reindex(table.index))
        )
        names = {table.index[row]: name for row, name in found.names.items()}
        if found.is_sure:
            what = ", ".join(dict.fromkeys(names.values()))
            reason = f"that sum up others ({what})"
            table = passed_over(table, table.index.isin(list(names)), reason, notes)
            self._labels = {k: label for k, label in self._labels.items() if k not in names}
        elif _adds_up(table) and last in self._labels:
            notes.append(f"Passed over line {last}, which is the total of the others.")
            table = table.drop(last)
            del self._labels[last]
        elif names:
            line = next(line for line in names if names[line])
            rest = ", ".join(str(other) for other in list(names)[:10] if other != line)
            raise InputError(
                f"{self._path}, line {line} is the {names[line]} of other rows. Remove it"
                + f" and any other summaries (see line {rest})" * bool(rest)
                + " or, if it is an observation, move it among the others."
            )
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
        self._labels = {k: label for k, label in self._labels.items() if k in table.index}
        start, names = table.index[0], Counter(self._labels.values())
        for line, label in self._labels.items():
            is_footer = line == table.index[-1] and names[label] == 1
            is_answer = names[label] > max(2, len(table) / 5)
            if is_footer or (not is_answer and _adds_up(table.loc[start:line])):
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


def passed_over(table: pd.DataFrame, mask: Any, reason: str, notes: list[str]) -> pd.DataFrame:
    if len(lines := table.index[mask]):
        notes.append(f"Passed over {len(lines)} row(s) {reason}, the first on line {lines[0]}.")
    return table.drop(lines) if len(lines) else table


@functools.lru_cache(maxsize=10_000)
def _kind(cell: str) -> str:
    if not cell.strip():
        return _BLANK
    if is_number(cell):
        return _NUMBER
    if _SUMMARY.fullmatch(cell):
        return _SUMMING
    return _CODE if re.search(r"\d", cell) and len(cell.split()) < 3 else _WORDS


def _set_apart(kinds: pd.DataFrame) -> list[Array]:
    """For each column, the rows whose cell is not of its usual kind."""
    masks = (np.asarray(own != own.mode().iloc[0]) for _, own in kinds.items())
    return [mask for mask in masks if mask.any()]


def _of_unused(boxes: pd.DataFrame, last: int) -> list[str]:
    """More people with no tick at the end than chance allows, in rows that are not sorted."""
    is_none = (boxes == "no").all(axis=1)
    count, above = is_none[boxes.index > last].sum(), boxes.loc[:last]
    chance = ((is_none.loc[:last].sum() + 1) / (len(above) + 1)) ** count
    is_sorted = above.eq(above.shift()).all(axis=1).mean() > 0.5
    if count < _FEWEST_ADDED or chance > _UNUSED_BY_CHANCE or is_sorted:
        return []
    return [
        f"The {count} rows below line {last} have no tick, and count as people. If they are a "
        "form's unused rows, remove them."
    ]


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
