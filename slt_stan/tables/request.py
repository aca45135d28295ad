"""What is wanted from a file, and what the user has said about how it is written."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from slt_stan.tables.sheet import key
from slt_stan.tables.ticks import Options


@dataclass(frozen=True)
class Columns:
    """The wanted columns' names, by what they hold and what they are for."""

    numbers: Sequence[str] = ()
    scales: Sequence[str] = ()  # numbers, or the words of a scale
    answers: Sequence[str] = ()  # whole numbers or words
    boxes: Sequence[str] = ()  # ticks, where a blank means no
    either: Sequence[str] = ()  # numbers or words, whichever most cells are
    outcomes: Sequence[str] = ()  # likewise, but they may have gaps, and decide no row's fate
    ids: Sequence[str] = ()  # kept as they are written

    y: Sequence[str] = ()  # those of the above that the model explains
    allows_gaps: bool = False  # in y. A row with no value there is then no observation…
    is_series: bool = False  # …unless it is a step of a series
    weights: str | None = None  # one of the numbers, in which nothing is a code
    # The boxes of the questions that another file had several ticks for, if that is to be matched.
    options: Mapping[str, Options] | None = None

    @property
    def modelled(self) -> list[str]:
        """The columns that a model gets."""
        return [*self.numbers, *self.scales, *self.answers, *self.boxes, *self.either]

    @property
    def wanted(self) -> list[str]:
        """All the columns."""
        return [*self.modelled, *self.outcomes, *self.ids]


@dataclass(frozen=True)
class Format:
    """The flags that settle what a file leaves in doubt."""

    decimal: str | None = None
    encoding: str | None = None
    missing: Sequence[str] = ()  # each a code, or COL=CODE
    keep: Sequence[str] = ()  # likewise, numbers that look like codes and are none


def pick_codes(given: Sequence[str], column: str, columns: Sequence[str]) -> list[str]:
    """Return the codes that apply to a column: the bare ones, and those after its own name."""
    codes = []
    for text in given:
        name, _, code = text.rpartition("=")
        if key(name) == key(column):
            codes.append(code)
        elif key(name) not in map(key, columns):
            codes.append(text)
    return codes
