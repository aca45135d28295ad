"""Cells of text -> numbers, with either decimal mark."""

import re
import unicodedata
from collections.abc import Collection
from pathlib import Path

import numpy as np
import pandas as pd

from slt_stan.dataset import GAP_MARKS, SAS_GAP_MARKS, is_spreadsheet_error
from slt_stan.results import InputError

NUMBER = r"[-+]?(?:[0-9]+[.,]?[0-9]*|[.,][0-9]+)(?:[eE][-+]?[0-9]+)?"
_GROUPED = r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}"  # 1,234 or 1.234
_WHOLE = r"[-+]?[0-9]+(?:[.,]0*)?"
_EXPONENTIAL = r"[-+]?[0-9](?:[.,][0-9]*)?e(?:\+[0-9]+|0+)"  # as NumPy writes whole numbers too
_ACCOUNTING = r"\([0-9]+\)|[0-9]+-"
_MOST_STRAYS = 2  # cells of text in a column of numbers, which are then taken for slips
_MISSING = frozenset(
    ("", "na", "n/a", "n.a", "n.a.", "nan", "null", "none", "-", "--", "–", "—", "_", "?", "\\n")
).union(GAP_MARKS, SAS_GAP_MARKS)
_TICKED = ("x", "1", "y", "yes", "true", "checked", "selected", "✓", "✔", "☑", "☒")
_UNTICKED = ("0", "n", "no", "false", "unchecked", "not selected", "☐")
_NUMBER = re.compile(rf"\s*{NUMBER}\s*")


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def without(codes: Collection[str], cells: pd.DataFrame) -> pd.DataFrame:
    """With the cells emptied that hold one of the user's codes for a gap."""

    def key(text: str) -> str | float:
        text = " ".join(text.split()).replace("\N{MINUS SIGN}", "-").casefold()
        return float(text.replace(",", ".")) if re.fullmatch(NUMBER, text) else text

    keys = set(map(key, codes))
    return cells.map(lambda cell: "" if key(cell) in keys else cell) if keys else cells


def require_no_gap(path: Path, numbers: pd.DataFrame) -> None:
    if len(lines := numbers.index[numbers.isna().any(axis=1)]):
        more = f" {len(lines) - 1} more rows have gaps: {', '.join(map(str, lines[1:11]))}"
        raise InputError(
            f"{path}, line {lines[0]}, column {numbers.loc[lines[0]].isna().idxmax()!r}: the value "
            "is missing. Fill it in or remove the row; rows are never dropped for you."
            + (more + ("…" if len(lines) > 11 else "."))
            * (len(lines) > 1)
        )


def labels(path: Path, cells: pd.Series) -> pd.Series:
    """Whole numbers, if all are. Otherwise text, each label spelt as where it first stands."""
    spellings: dict[str, str] = {}
    found: dict[str, str | float] = {}
    for cell in cells.unique():
        text = " ".join(unicodedata.normalize("NFKC", cell).split()).replace("\N{MINUS SIGN}", "-")
        key = text.casefold().removesuffix(".")
        if re.fullmatch(_WHOLE, key) or (
            re.fullmatch(_EXPONENTIAL, key) and float(key.replace(",", ".")).is_integer()
        ):
            found[cell] = float(key.replace(",", "."))
        elif re.fullmatch(_ACCOUNTING, key):
            raise InputError(
                f"{path}, line {(cells == cell).idxmax()}, column {cells.name!r}: {cell!r} may be "
                "a negative number, as accountants write one. Put a minus sign before it, or give "
                "that answer a name in words."
            )
        elif is_spreadsheet_error(text):
            raise _error_cell(path, cells, (cells == cell).idxmax())
        # "None" is an answer, as to a question about symptoms.
        elif key == "none" or _MISSING.isdisjoint((key, text.casefold())):
            found[cell] = spellings.setdefault(key, text)
    if not spellings:
        return cells.map(found).astype(float)
    result = cells.map({cell: v if isinstance(v, str) else f"{v:.0f}" for cell, v in found.items()})
    is_text = result.isin(spellings.values())
    if is_text.sum() <= _MOST_STRAYS < result.count() / 5 and result[is_text].is_unique:
        raise InputError(
            f"{path}, line {is_text.idxmax()}, column {cells.name!r}: {result[is_text].iloc[0]!r} "
            "stands among whole numbers. Correct it, empty the cell or, if the row holds no "
            "answers, remove it."
        )
    return result


def numbers_or_words(path: Path, cells: pd.Series, numbers: "Numbers") -> pd.Series:
    """Numbers if most of its cells are."""
    is_numeric = cells.map(is_number)
    is_words = is_numeric.sum() <= labels(path, cells[~is_numeric]).count()
    return labels(path, cells) if is_words else numbers.read(cells)


def ticks(path: Path, cells: pd.DataFrame, codes: Collection[str]) -> tuple[pd.DataFrame, bool]:
    """Yes, no or a gap for each box; and whether a row of blanks is a person who ticked nothing."""
    answers = cells.apply(lambda own: _box(path, own, codes))
    is_blank = cells.map(str.strip) == ""
    is_no, is_shown = (answers == "no") & ~is_blank, ~is_blank.all(axis=1)
    # Where noes are written out, as REDCap's zeros are, a blank box was never shown.
    is_gap = is_blank & (is_no.sum() > is_blank[is_shown].sum())
    has_noes = is_no.sum().sum() > max(is_blank[is_shown].sum().sum(), is_shown.sum() / 10)
    is_gap.loc[~is_shown] = has_noes
    return answers.mask(is_gap), not has_noes


def _box(path: Path, cells: pd.Series, codes: Collection[str]) -> pd.Series:
    """A box holds one mark, such as x or its option's text, and is otherwise blank."""
    is_blank = cells.str.strip() == ""
    is_coded = (without(codes, cells.to_frame()).iloc[:, 0] == "") & ~is_blank
    marks = labels(path, cells.mask(is_coded, "")).dropna()
    marks = marks.map(lambda mark: mark.casefold() if isinstance(mark, str) else f"{mark:.0f}")
    is_ticked = ~marks.isin(_UNTICKED)
    if len(kinds := list(marks[is_ticked].unique())) > 1 and not set(kinds) <= set(_TICKED):
        raise InputError(
            f"{path}, column {cells.name!r} holds both {kinds[0]!r} and {kinds[1]!r}, and a tick "
            "box has one mark. After --tick-boxes, name only the columns that are boxes."
        )
    # R writes every blank as NA. Beside true blanks or noes, NA is a gap.
    is_no = is_blank if is_blank.any() or not is_ticked.all() else ~is_coded
    answers = pd.Series("no", cells.index, object).where(is_no)
    answers[marks.index] = np.where(is_ticked, "yes", "no")
    return answers


def _error_cell(path: Path, cells: pd.Series, line: int) -> InputError:
    return InputError(
        f"{path}, line {line}, column {cells.name!r}: {cells[line].strip()!r} is a spreadsheet's "
        "error, not a value. Mend the formula or, if it stands for a gap, name it after --missing."
    )


class Numbers:
    """Reads a file's columns, a block at a time, and keeps track of its decimal mark."""

    def __init__(self, path: Path, separator: str, decimal: str | None) -> None:
        self._path, self._separator = path, separator
        self._certain = {decimal: ""} if decimal else {}  # mark -> a cell where it is a decimal one
        self._seen: dict[str, str] = {}  # mark -> a cell that has it

    def read(self, cells: pd.Series) -> pd.Series:
        text = cells.str.strip().str.replace("\N{MINUS SIGN}", "-")
        values = text.where(text.str.fullmatch(NUMBER)).str.replace(",", ".").astype(float)
        unread = text[~np.isfinite(values)]
        if len(bad := unread[~unread.str.lower().isin(_MISSING)]):
            if is_spreadsheet_error(bad.iloc[0]):
                raise _error_cell(self._path, cells, bad.index[0])
            raise InputError(
                f"{self._where(cells, bad.index[0])}: {cells[bad.index[0]]!r} is not a plain, "
                "finite number. "
                + (
                    "Remove any units, signs of currency or thousands separators."
                    if re.search("[0-9]", bad.iloc[0])
                    else "Remove any row of units or questions, and write ordered answers as "
                    "numbers, such as 1 to 5; latent-class takes words, and so does "
                    "hidden-markov with --kinds NAME=categorical."
                )
            )
        text = text[values.notna()]
        for mark in sorted({".", ","} - (self._seen.keys() & self._certain.keys())):
            marked = text[text.str.contains(mark, regex=False)]
            for found, shown in (
                (self._seen, marked),
                (self._certain, marked[~marked.str.fullmatch(_GROUPED).astype(bool)]),
            ):
                if len(shown):
                    found.setdefault(
                        mark, f"{self._where(cells, shown.index[0])}: {shown.iloc[0]!r}"
                    )
        return values

    def require_no_doubt(self) -> None:
        # A point is a decimal mark, except where semicolons suggest a locale that groups with it.
        settled = next(iter(self._certain), "." if self._separator != ";" else None)
        for mark, where in self._seen.items():
            if mark != settled:
                raise InputError(
                    f"{where} does not use the decimal mark {settled!r}. Use one mark throughout, "
                    "and no thousands separators."
                    if self._certain
                    else f"{where} could be a decimal or a grouped whole number. Pass --decimal, "
                    "and remove any thousands separators."
                )

    def _where(self, cells: pd.Series, line: int) -> str:
        return f"{self._path}, line {line}, column {cells.name!r}"
