"""Rows of totals or means in a file. They are skipped if labelled, and otherwise refused."""

import itertools
import re

import numpy as np
import pandas as pd

from slt_stan.core import Array
from slt_stan.families import summaries
from slt_stan.results import InputError
from slt_stan.tables import numbers
from slt_stan.tables.cells import is_words

LABEL = re.compile(
    r"\s*((grand |sub-?)?totals?|sum(me|ma)?|gesamt|mean|average|avg|median|mode|overall)"
    r"\b[\s:=()\w]{0,12}",
    re.IGNORECASE,
)


def find(cells: pd.DataFrame, names: pd.Series) -> dict[int, str]:
    """Return the statistic that each line of summaries holds.

    `names` has each row's id or label, if it has any.
    """
    table, lines = _take_numbers(cells), cells.index
    is_labelled = names.map(LABEL.fullmatch).notna().to_numpy()
    is_text, is_blank = names.map(is_words).to_numpy(bool), (names == "").to_numpy()
    # Words and blanks also set a row apart from those with ids. One column may agree by chance.
    has_ids = (is_text | is_blank).mean() < 0.5
    odd = [is_text, is_blank] if has_ids and table.shape[1] > 1 else []
    for mask in (np.any([is_labelled, *odd], axis=0), *odd, is_labelled):
        found = summaries.check(table, mask)
        if found and all(found.values()):
            return {lines[row]: statistic for row, statistic in found.items()}
    for row, statistic in summaries.find_unlabelled(table).items():
        raise InputError(
            f"line {lines[row]} is the {statistic} of other rows. Remove it and any other "
            "summaries or, if it is an observation, move it among the others."
        )
    # Such a label may be an answer, as "average" is. Then it is common, and stands anywhere.
    if is_labelled.sum() > max(2, len(table) / 5):
        return {}
    doubted = [row for row, name in summaries.check(table, is_labelled).items() if name == "sum"]
    ends_in_words = is_text[-1] and (is_text == np.sort(is_text)).all()
    if has_ids and names.is_unique and ends_in_words:
        doubted.append(int(is_text.argmax()))
    elif is_labelled[-1] and (names == names.iloc[-1]).sum() == 1:
        doubted.append(len(table) - 1)
    if doubted:
        raise InputError(
            f"line {lines[doubted[0]]} is labelled {names.iloc[doubted[0]].strip()!r}, so it seems "
            "to sum up other rows. Remove it or, if it is an observation, give it another label."
        )
    return {}


def _take_numbers(cells: pd.DataFrame) -> Array:
    """Return the first few columns that are mostly numbers."""
    columns = (numbers.read_roughly(own) for _, own in cells.items())
    numeric = (own for own in columns if 2 * own.count() > len(own))
    return np.column_stack(
        [np.empty((len(cells), 0)), *itertools.islice(numeric, summaries.COLUMNS)]
    )
