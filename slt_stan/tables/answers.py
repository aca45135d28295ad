"""A column of answers: as whole numbers, as words, or as the scores of a scale."""

import re
from collections.abc import Iterable, Mapping

import pandas as pd

from slt_stan.families import scales
from slt_stan.families.answers import MAX_LEVELS
from slt_stan.tables import numbers
from slt_stan.tables.cells import DASHES, GAPS, fault, require_no_error, tidy

# NumPy writes whole numbers with an exponent too.
_WHOLE = r"[-+]?[0-9]+(?:[.,]0*)?|[-+]?[0-9](?:[.,][0-9]*)?e(?:\+[0-9]+|0+)"
_ACCOUNTING = r"\([0-9]{2,}\)|[0-9]{2,}-"
_MOST_STRAYS = 2  # cells of text among whole numbers, which are then taken for slips


def have_signs(columns: Iterable[pd.Series]) -> bool:
    """Tell whether any of these columns has answers such as + and ++."""
    return any(_is_of_signs(cells, False) for cells in columns)


def _is_of_signs(cells: pd.Series, has_signs: bool) -> bool:
    """Tell whether a column holds signs, or grades from 1+ up, so that a dash is an answer."""
    others = {tidy(cell).casefold() for cell in cells.unique()} - GAPS - {"0", "o", "trace"}
    if not others:
        return has_signs
    are_grades = all(re.search("[+±]", text) and not numbers.is_number(text) for text in others)
    return are_grades or not others.isdisjoint(("+", "++"))


def read(cells: pd.Series, *, has_signs: bool = False, keeps_dashes: bool = False) -> pd.Series:
    """Return whole numbers if all are, and otherwise text, each answer spelt as it first is.

    A dash is a gap, unless the column holds signs. With `has_signs`, other columns do.
    """
    require_no_error(cells)
    texts = {cell: tidy(cell) for cell in cells.unique()}
    gaps = GAPS - set(DASHES) if keeps_dashes or _is_of_signs(cells, has_signs) else GAPS
    spellings: dict[str, str] = {}
    found: dict[str, str | float] = {}
    for cell, text in texts.items():
        key = text.casefold().removesuffix(".")
        if re.fullmatch(_WHOLE, key) and float(key.replace(",", ".")).is_integer():
            found[cell] = float(key.replace(",", "."))
        elif gaps.isdisjoint((key, text.casefold())):
            found[cell] = spellings.setdefault(key, text)
    if not spellings:
        return cells.map(found).astype(float)
    result = cells.map({cell: v if isinstance(v, str) else f"{v:.0f}" for cell, v in found.items()})
    _require_no_slip(cells, result, list(spellings.values()))
    return result


def apply_labels(values: pd.Series, labels: Mapping[str, str]) -> pd.Series:
    """Return codes as the answers that they stand for, in the order of the codes."""
    codes = sorted(values.dropna().unique())
    texts = list(map(numbers.as_text, codes))
    names = [labels.get(text, "").strip() or text for text in texts]
    if len(set(names)) < len(names):
        names = [f"{text} {name}" for text, name in zip(texts, names, strict=True)]
    return values.map(dict(zip(codes, names, strict=True))).astype(pd.CategoricalDtype(names, True))


def are_mostly_numbers(cells: pd.Series) -> bool:
    """Tell whether a column has more numbers than words."""
    is_numeric = cells.map(numbers.is_number).astype(bool)
    return bool(is_numeric.sum() > read(cells[~is_numeric]).count())


def score(columns: Mapping[str, pd.Series], notes: list[str]) -> dict[str, pd.Series]:
    """Return, as numbers, those of these columns that hold the words of a scale."""
    columns = {name: cells for name, cells in columns.items() if cells.nunique() <= MAX_LEVELS}
    has_signs = have_signs(columns.values())
    words = {
        name: read(cells, has_signs=has_signs)
        for name, cells in columns.items()
        if not are_mostly_numbers(cells)
        or _is_of_signs(cells, has_signs)
        or any(map(_is_on_a_scale, cells.unique()))
    }
    words = {name: own for name, own in words.items() if own.dtype != float}
    in_use = {answer for own in words.values() for answer in own.dropna().unique()}
    scored = {}
    for name, own in words.items():
        given = list(own.dropna().unique())
        scores = scales.score(given, in_use)
        unknown = [answer for answer in given if answer not in scores]
        if unknown:
            raise fault(
                columns[name],
                own.isin(unknown),
                "has no known place among that column's answers. If it is no answer, name it after "
                "--missing. Otherwise write the column as numbers, or as in '1 - Never'.",
            )
        scored[name] = own.map(scores).astype(float)
    if scored:
        name = next(iter(scored))
        pairs = sorted(set(zip(scored[name].dropna(), words[name].dropna(), strict=True)))
        listed = ", ".join(f"{value:g} for {answer!r}" for value, answer in pairs)
        notes.append(f"Scored the words of {len(scored)} column(s). {name!r} has {listed}.")
    return scored


def _is_on_a_scale(cell: str) -> bool:
    """Tell whether a cell is a numbered answer, a plus sign or a mark such as 2-."""
    text = tidy(cell)
    return scales.find_number(text) is not None or bool(re.fullmatch(r"\++|[0-9][-+]", text))


def _require_no_slip(cells: pd.Series, answers: pd.Series, words: list[str]) -> None:
    """Raise if a column of whole numbers has a stray text, or an accountant's negative number."""
    if len(words) == 1 and re.fullmatch(_ACCOUNTING, words[0]):
        raise fault(
            cells,
            answers == words[0],
            "may be a negative number, as accountants write one. If it marks a gap, name it after "
            "--missing, and otherwise put a minus sign before it.",
        )
    is_text = answers.isin(words)
    are_few = is_text.sum() <= _MOST_STRAYS < answers.count() / 5 and answers[is_text].is_unique
    is_stray = answers.isin([word for word in words if not _is_on_a_scale(word)])
    if are_few and is_stray.any():
        raise fault(
            cells,
            is_stray,
            "stands among whole numbers. Correct it, name it after --missing or, if the row holds "
            "no answers, remove it.",
        )
