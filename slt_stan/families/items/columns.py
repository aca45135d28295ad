"""Which of y's columns are of which kind."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from slt_stan import arguments
from slt_stan.catalogue import KINDS
from slt_stan.dataset import Dataset, Table, column_labels
from slt_stan.families import answers, covariates
from slt_stan.results import InputError, NotANumber

CATEGORICAL, NORMAL, POISSON = KINDS

Name = str | int  # of a column
Pairs = tuple[tuple[Name, str], ...]
Kinds = Mapping[Name, str] | Sequence[Sequence[Any]] | None

_MOST_LISTED = 20  # of the columns, in a message
_ADVICE_ON_ANSWERS = (
    'For answers, use LatentClass, or give HiddenMarkov kinds={name: "categorical"}.'
)


def checked_name(column: Any) -> Name:
    """Return a column's name in a setting as JSON can write it."""
    return int(column) if isinstance(column, int | np.integer) else str(column)


def find_place(setting: str, name: Name, names: Sequence[Name], kind: str = "") -> int:
    """Return the place of a column that a setting names, among the `names` of those of its kind."""
    texts = list(map(str, names))
    if str(name) not in texts:
        raise InputError(
            f"{setting} names {str(name)!r}, which is not a {f'{kind} column'.strip()} of y; "
            f"it has {list(names)[:_MOST_LISTED]}."
        )
    return texts.index(str(name))


def checked_kinds(kinds: Any) -> Pairs | None:
    """Return the kinds as sorted pairs, which can be hashed and written as JSON, or None."""
    if kinds is None:
        return None
    try:
        pairs = dict(kinds).items()
    except (TypeError, ValueError):
        raise InputError(
            'kinds must map columns to their kinds, as in {"age": "normal", "visits": "poisson"}; '
            f"got {arguments.brief(kinds)}."
        ) from None
    checked = [
        (checked_name(column), arguments.one_of(f"The kind of {column!r}", kind, KINDS))
        for column, kind in pairs
    ]
    return tuple(sorted(checked, key=str)) or None


@dataclass(frozen=True)
class Columns:
    """The names of y's columns, and the places of those of each kind."""

    names: tuple[str, ...] | tuple[int, ...]
    places: dict[str, list[int]]  # of each kind that occurs

    @classmethod
    def of(cls, data: Dataset, kinds: Pairs | None, usual: str) -> "Columns":
        """Return the data's columns. Those that `kinds` does not name are of the `usual` kind."""
        if kinds is None and usual != CATEGORICAL:
            try:
                names = data.tables("y", allow_missing=True)[0].columns
            except NotANumber as error:
                raise NotANumber(f"{error} {_ADVICE_ON_ANSWERS}") from None
        else:
            frame = answers.frame_of(data)
            names = column_labels("y", frame, frame.shape[1])
        named = {find_place("kinds", column, names): kind for column, kind in kinds or ()}
        of_column = np.array([named.get(place, usual) for place in range(len(names))])
        places = {
            kind: np.flatnonzero(of_column == kind).tolist() for kind in KINDS if kind in of_column
        }
        return cls(names, places)

    def split(self, data: Dataset) -> dict[str, Dataset]:
        """Return the data once for each kind, with only its columns as y. They may be new data."""
        if len(self.places) == 1:
            return dict.fromkeys(self.places, data)
        frame = covariates.in_order(
            "y", answers.frame_of(data), Table("y", np.empty(0), self.names)
        )
        return {
            kind: Dataset({**data, "y": frame.iloc[:, places]}, is_stored=data.is_stored)
            for kind, places in self.places.items()
        }
