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

Pairs = tuple[tuple[str | int, str], ...]
Kinds = Mapping[str | int, str] | Sequence[Sequence[Any]] | None


def checked_kinds(kinds: Any) -> Pairs | None:
    """As pairs, which can be hashed and written as JSON."""
    if kinds is None:
        return None
    try:
        pairs = dict(kinds).items()
    except (TypeError, ValueError):
        raise InputError(
            'kinds must map columns to their kinds, as in {"age": "normal", "visits": "poisson"}; '
            f"got {arguments.brief(kinds)}."
        ) from None
    found = [
        (
            int(column) if isinstance(column, int | np.integer) else str(column),
            arguments.one_of(f"The kind of {column!r}", kind, KINDS),
        )
        for column, kind in pairs
    ]
    return tuple(sorted(found, key=str)) or None


_OF_WORDS = 'For answers, use LatentClass, or give HiddenMarkov kinds={name: "categorical"}.'


@dataclass(frozen=True)
class Columns:
    names: tuple[str, ...] | tuple[int, ...]
    places: dict[str, list[int]]  # of each kind that occurs

    @classmethod
    def of(cls, data: Dataset, kinds: Pairs | None, usual: str) -> "Columns":
        if kinds is None and usual != CATEGORICAL:
            try:
                names = data.tables("y", gaps=True)[0].columns
            except NotANumber as error:
                raise NotANumber(f"{error} {_OF_WORDS}") from None
        else:
            frame = answers.frame_of(data)
            names = column_labels("y", frame, frame.shape[1])
        named = {str(column): kind for column, kind in kinds or ()}
        for unknown in sorted(named.keys() - set(map(str, names))):
            raise InputError(
                f"kinds names {unknown!r}, which is not a column of y; it has {list(names)[:20]}."
            )
        each = np.array([named.get(str(name), usual) for name in names])
        return cls(names, {k: np.flatnonzero(each == k).tolist() for k in KINDS if k in each})

    def split(self, data: Dataset) -> dict[str, Dataset]:
        """The data once for each kind, with only its columns as y. They may be new data."""
        if len(self.places) == 1:
            return dict.fromkeys(self.places, data)
        frame = covariates.in_order(
            "y", answers.frame_of(data), Table("y", np.empty(0), self.names)
        )
        return {
            kind: Dataset({**data, "y": frame.iloc[:, own]}, is_stored=data.is_stored)
            for kind, own in self.places.items()
        }
