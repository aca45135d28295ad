"""A column of numbers. Its own cells show its decimal mark, or else the file's or the user does."""

import re
from collections.abc import Iterable

import numpy as np
import pandas as pd

from slt_stan.tables.cells import GAPS, NUMBER, fault, require_no_error, tidy

_EITHER = r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}"  # 1,234 or 1.234
_OTHER = {".": ",", ",": "."}
_NUMBER = re.compile(rf"\s*{NUMBER}\s*")


def is_number(cell: str) -> bool:
    """Tell whether a cell is a plain number, with either decimal mark."""
    return bool(_NUMBER.fullmatch(cell))


def as_text(value: object) -> str:
    """Return a cell of a file that knows its types. No number is written in a doubtful way."""
    if pd.isna(value):
        return ""
    if not isinstance(value, float):
        return str(value)
    text = str(value).removesuffix(".0")
    return f"{text}0" if re.fullmatch(_EITHER, text) else text


def read_roughly(cells: pd.Series) -> pd.Series:
    """Return the plain numbers, with NaN for every other cell."""
    values = pd.to_numeric(cells.str.replace(",", "."), errors="coerce").astype(float)
    return values.where(np.isfinite(values))


def find_marks(columns: Iterable[pd.Series]) -> set[str]:
    """Return the marks that some cell of these columns can only be using as its decimal mark."""
    return {
        mark
        for cells in columns
        for mark in _OTHER
        if any(_shows(mark, cell.strip()) for cell in cells if mark in cell)
    }


def read(cells: pd.Series, usual: set[str], decimal: str | None) -> pd.Series:
    """Return the numbers, with NaN for gaps.

    `usual` are the decimal marks of the whole file, and `decimal` is the user's.
    """
    text = cells.str.strip()
    is_odd = ~text.str.fullmatch(NUMBER).astype(bool)
    text[is_odd] = text[is_odd].map(tidy)
    mark = _choose_mark(text, usual, decimal)
    is_grouped = text.str.fullmatch(_grouped(mark)).astype(bool)
    text[is_grouped] = text[is_grouped].str.replace(f"[ '’{_OTHER[mark]}]", "", regex=True)
    values = text.where(text.str.fullmatch(NUMBER)).str.replace(",", ".").astype(float)
    unread = cells[~np.isfinite(values)]
    is_text = ~unread.map(lambda cell: tidy(cell).lower() in GAPS | {"none"}).astype(bool)
    if is_text.any():
        require_no_error(unread)
        remedy = (
            "Remove any row of units or questions, or name the text after --missing. latent-class "
            "takes words, and so does hidden-markov with --kinds NAME=categorical."
        )
        if re.search("[0-9]", unread[is_text].iloc[0]):
            remedy = "Remove any units or signs of currency, and put a minus sign in front."
        raise fault(cells, is_text, f"is not a plain, finite number. {remedy}")
    return values


def _grouped(mark: str) -> str:
    """Return the pattern of a number with thousands separators, and with this decimal mark."""
    return rf"[-+]?[1-9][0-9]{{0,2}}(?:[ '’{_OTHER[mark]}][0-9]{{3}})+(?:[{mark}][0-9]*)?"


def _shows(mark: str, cell: str) -> bool:
    """Tell whether a cell that has this mark is a number only if that is its decimal mark."""
    if is_number(cell):
        return not re.fullmatch(_EITHER, cell)
    return bool(re.fullmatch(_grouped(mark), cell))


def _choose_mark(text: pd.Series, usual: set[str], decimal: str | None) -> str:
    """Return a column's decimal mark, or raise if some cell could mean two numbers."""
    shown = find_marks([text])
    is_either = text.str.fullmatch(_EITHER).astype(bool)
    # 1,234.5 and 1,234,567 show both what the one mark is, and what the other is not.
    for mark in _OTHER:
        if text[~is_either].str.fullmatch(_grouped(mark).replace(" '’", "")).any():
            return mark
    doubtful = {cell[-4] for cell in text[is_either]}
    if len(shown) == 1 and doubtful <= shown:
        return max(shown)
    if not doubtful or (decimal and (decimal in shown or not shown)):
        return decimal or "."
    # 987 beside 1.038 looks like a whole number beside a grouped one, whatever is usual.
    has_whole = text.str.fullmatch("[-+]?[1-9][0-9]*").any()
    if not (shown or has_whole) and len(usual) == 1 and doubtful == usual:
        return max(usual)
    raise fault(
        text,
        is_either & text.str[-4].isin(doubtful - shown or doubtful),
        "could be a decimal or a grouped whole number. Pass --decimal . or --decimal , to say "
        "which is the decimal mark.",
    )
