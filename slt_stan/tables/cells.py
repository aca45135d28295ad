"""What a cell of text can be in any column: a gap, one of the user's codes, or an error."""

import re
import unicodedata
from collections.abc import Collection, Mapping

import pandas as pd

from slt_stan.dataset import GAP_MARKS, SAS_GAP_MARKS, is_spreadsheet_error
from slt_stan.families import scales
from slt_stan.results import InputError

NUMBER = r"[-+]?(?:[0-9]+[.,]?[0-9]*|[.,][0-9]+)(?:[eE][-+]?[0-9]+)?"
DASHES = ("-", "--", "---")
GAPS = {"", "na", "n/a", "n.a", "n.a.", "nan", "null", "_", "?", "\\n"}
GAPS |= {*DASHES, *GAP_MARKS, *SAS_GAP_MARKS}


def tidy(cell: str) -> str:
    """Return the text with single spaces, plain characters, and hyphens for dashes."""
    return re.sub("[−–—]", "-", " ".join(unicodedata.normalize("NFKC", cell).split()))


def is_words(cell: str) -> bool:
    """Tell whether a cell is a text, and not a number, a date or a short code such as P12."""
    if not re.search(r"\d", cell):
        return bool(cell.strip())
    return " " in cell.strip() and bool(re.search(r"[^\W\d]{3}", cell))


def fault(cells: pd.Series, is_faulty: pd.Series, text: str) -> InputError:
    """Return an error about the first faulty cell. `text` follows that cell's content."""
    line = is_faulty.idxmax()
    return InputError(f"line {line}, column {cells.name!r}: {cells[line].strip()!r} {text}")


def require_no_error(cells: pd.Series) -> None:
    """Raise at a cell such as #REF!."""
    errors = list(filter(is_spreadsheet_error, cells.unique()))
    if errors:
        raise fault(
            cells,
            cells.isin(errors),
            "is a spreadsheet's error, not a value. Mend the formula or, if it stands for a gap, "
            "name it after --missing.",
        )


def mark_gaps(cells: pd.Series, codes: Collection[str], labels: Mapping[str, str]) -> pd.Series:
    """Return the cells, with NA in those whose text, number or label is one of the codes."""
    meanings = set(map(read_code, codes))
    if not meanings:
        return cells

    def is_coded(cell: str) -> bool:
        own = read_code(cell), scales.find_number(tidy(cell)), read_code(labels.get(cell, cell))
        return not meanings.isdisjoint(own)

    return cells.mask(cells.isin(list(filter(is_coded, cells.unique()))), "NA")


def read_code(text: str) -> str | float:
    """Return what a code is, however it is typed."""
    text = tidy(text).casefold()
    return float(text.replace(",", ".")) if re.fullmatch(NUMBER, text) else text
