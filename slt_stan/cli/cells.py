"""Cells of text -> numbers, with either decimal mark."""

import re
import unicodedata
from collections.abc import Collection
from pathlib import Path

import numpy as np
import pandas as pd

from slt_stan.results import InputError

NUMBER = r"[-+]?(?:[0-9]+[.,]?[0-9]*|[.,][0-9]+)(?:[eE][-+]?[0-9]+)?"
_GROUPED = r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}"  # 1,234 or 1.234
_WHOLE = r"[-+]?[0-9]+(?:[.,]0*)?"
_ACCOUNTING = r"\([0-9]+\)|[0-9]+-"
_MOST_STRAYS = 2  # cells of text in a column of numbers, which are then taken for slips
_MISSING = ("", "na", "n/a", "n.a", "n.a.", "nan", "null", "none", "-", ".", "?", "#n/a")


def as_text(cell: str) -> str:
    """So that no spreadsheet takes it for a formula."""
    cell = re.sub(r"[\x00-\x1f]", " ", cell).strip()
    is_formula = cell.startswith(("=", "+", "-", "@")) and not re.fullmatch(NUMBER, cell)
    return f"'{cell}" if is_formula else cell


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
        if re.fullmatch(_WHOLE, key):
            found[cell] = float(key.replace(",", "."))
        elif re.fullmatch(_ACCOUNTING, key):
            raise InputError(
                f"{path}, line {(cells == cell).idxmax()}, column {cells.name!r}: {cell!r} may be "
                "a negative number, as accountants write one. Put a minus sign before it, or give "
                "that answer a name in words."
            )
        elif key not in _MISSING or key == "none":  # an answer, as to a question about symptoms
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
            raise InputError(
                f"{self._where(cells, bad.index[0])}: {cells[bad.index[0]]!r} is not a plain, "
                "finite number. "
                + (
                    "Remove any units, signs of currency or thousands separators."
                    if re.search("[0-9]", bad.iloc[0])
                    else "Write ordered answers as numbers, such as 1 to 5; latent-class takes "
                    "words."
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
