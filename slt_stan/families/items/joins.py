"""Items that are joined into one, whose answers are their combinations.

That lets them be related within a class in any way: the direct effect of latent class analysis.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.linalg import block_diag
from scipy.special import gammaln

from slt_stan import arguments
from slt_stan.core import Array
from slt_stan.families.answers import MAX_LEVELS, Answers
from slt_stan.families.items.columns import Name, checked_name, find_place
from slt_stan.results import InputError

Setting = Sequence[Sequence[Name]] | None
Checked = tuple[tuple[Name, ...], ...]
Group = tuple[int, ...]  # the places of its items


def check(setting: Any) -> Checked | None:
    """Return the setting as sorted tuples, which can be hashed and written as JSON, or None."""
    if setting is None:
        return None
    is_nested = isinstance(setting, list | tuple) and all(
        isinstance(group, list | tuple) and len(group) > 1 for group in setting
    )
    if not is_nested:
        raise InputError(
            'joined must list groups of two or more items, as in [("q1", "q2")]; got '
            f"{arguments.brief(setting)}."
        )
    groups = [tuple(map(checked_name, group)) for group in setting]
    names = [str(name) for group in groups for name in group]
    if len(set(names)) < len(names):
        raise InputError(f"joined names {max(names, key=names.count)!r} twice. Merge its groups.")
    return tuple(sorted(groups, key=str)) or None


@dataclass(frozen=True)
class Joins:
    """All the items in groups, of which most hold one. A group's cells are its combinations."""

    levels: tuple[int, ...]  # the number of each item's answers
    groups: tuple[Group, ...]

    @classmethod
    def of(cls, setting: Checked | None, answers: Answers) -> "Joins":
        """Return the setting's groups and the other items, once none has too many cells."""
        names = answers.codes.columns
        groups = [
            tuple(sorted(find_place("joined", name, names, "categorical") for name in group))
            for group in setting or ()
        ]
        taken = set(itertools.chain(*groups))
        groups += [(item,) for item in range(len(names)) if item not in taken]
        joins = cls(tuple(answers.sizes), tuple(sorted(groups)))
        for group, size in zip(joins.groups, joins.sizes, strict=True):
            if size > MAX_LEVELS:
                raise InputError(
                    f"The joined items {[names[item] for item in group]} have {size} combinations "
                    f"of answers, and the limit is {MAX_LEVELS}. Join fewer."
                )
        return joins

    @property
    def joined(self) -> list[Group]:
        """The groups of more than one item."""
        return [group for group in self.groups if len(group) > 1]

    @property
    def sizes(self) -> list[int]:
        """The number of each group's cells."""
        return [math.prod(self._shape(group)) for group in self.groups]

    @functools.cached_property
    def member(self) -> Array:
        """(cell, group): 1 where the cell is one of the group's."""
        return np.repeat(np.eye(len(self.groups)), self.sizes, axis=0)

    @functools.cached_property
    def answers(self) -> Array:
        """(cell, answer): 1 where the cell has that answer, with the items in their own order."""
        blocks = [
            np.hstack([np.eye(self.levels[item])[codes] for item, codes in self._list_codes(group)])
            for group in self.groups
        ]
        items = np.concatenate(self.groups)
        of_answer = np.repeat(items, np.array(self.levels)[items])
        return np.asarray(block_diag(*blocks)[:, np.argsort(of_answer, kind="stable")])

    def combine(self, codes: Array) -> Array:
        """Return each group's cell as (row, group). It is −1 where any of its items is missing."""
        columns = []
        for group in self.groups:
            given = codes[:, group].astype(int)
            cells = np.ravel_multi_index(tuple(given.T), self._shape(group), mode="clip")
            columns.append(np.where((given < 0).any(axis=1), -1, cells))
        return np.column_stack(columns)

    def separate(self, cells: Array) -> Array:
        """Return the items' codes as (row, item), given every group's cell."""
        codes = np.empty((len(cells), len(self.levels)), int)
        for group, column in zip(self.groups, cells.T, strict=True):
            codes[:, group] = np.column_stack(np.unravel_index(column, self._shape(group)))
        return codes

    def find_partial(self, codes: Array) -> tuple[Array, Array]:
        """Return the ways in which groups are answered in part.

        The first array is (way, cell), with 1 for each cell that a way allows. The second is
        (row, way), with 1 where a row has that way.
        """
        covers, flags = [np.empty((0, len(self.member)))], [np.empty((len(codes), 0))]
        for group, is_member in zip(self.groups, self.member.T > 0, strict=True):
            given = codes[:, group]
            is_partial = (given < 0).any(axis=1) & (given >= 0).any(axis=1)
            ways = np.unique(given[is_partial], axis=0)
            of_cells = np.column_stack([each for _, each in self._list_codes(group)])
            cover = np.zeros((len(ways), len(self.member)))
            cover[:, is_member] = ((ways[:, None] == of_cells) | (ways[:, None] < 0)).all(axis=2)
            covers.append(cover)
            flags.append((given[:, None] == ways).all(axis=2))
        return np.vstack(covers), np.hstack(flags)

    def _shape(self, group: Group) -> tuple[int, ...]:
        return tuple(self.levels[item] for item in group)

    def _list_codes(self, group: Group) -> list[tuple[int, Array]]:
        """Return each of a group's items, with its code in each of the cells."""
        codes = np.indices(self._shape(group)).reshape(len(group), -1)
        return list(zip(group, codes, strict=True))


def suggest(answers: Answers, people: Array, concentration: float, cost: float) -> list[Group]:
    """Return the groups of items that are related within these classes, given as (class, row).

    Two groups are joined if that gains more than `cost` nats of evidence, the best pairs first.
    """
    joins = Joins.of(None, answers)
    while True:
        gains = _compute_gains(joins, answers.codes.values, people, concentration)
        groups = dict(enumerate(joins.groups))
        pairs = np.argwhere(np.triu(gains > cost, 1))
        if not len(pairs):
            return joins.joined
        merged = []
        for first, second in pairs[np.argsort(-gains[*pairs.T])]:
            if first in groups and second in groups:
                merged.append(tuple(sorted(groups.pop(first) + groups.pop(second))))
        joins = Joins(joins.levels, tuple(sorted([*groups.values(), *merged])))


def find_closest(answers: Answers, weights: Array, concentration: float) -> list[Group]:
    """Return the pair of items that is most related among all the people, if any can be joined."""
    gains = _compute_gains(
        Joins.of(None, answers), answers.codes.values, weights[None], concentration
    )
    gains = np.triu(gains, 1)
    first, second = np.unravel_index(gains.argmax(), gains.shape)
    return [(int(first), int(second))] if gains.max() > 0 else []


def _compute_gains(joins: Joins, codes: Array, people: Array, alpha: float) -> Array:
    """Return the log Bayes factor for joining each two groups, if the classes were known."""
    member, sizes = joins.member, np.array(joins.sizes)
    cells = joins.combine(codes).T
    flags = np.hstack([each[:, None] == np.arange(k) for each, k in zip(cells, sizes, strict=True)])
    together = np.outer(sizes, sizes)
    gains = np.zeros(together.shape)
    for counts in people:
        tables = (flags.T * counts) @ flags
        margins = tables @ member
        totals = member.T @ margins
        gains += member.T @ _log_rising(alpha, tables) @ member
        gains -= _log_rising(alpha * together, totals)
        apart = member.T @ _log_rising(alpha, margins) - _log_rising(alpha * sizes[:, None], totals)
        gains -= apart + apart.T
    return np.where(together <= MAX_LEVELS, gains, -np.inf)


def _log_rising(start: Array | float, count: Array) -> Array:
    """Return the log of the rising factorial, of which a Dirichlet's evidence is made."""
    return np.asarray(gammaln(start + count) - gammaln(start))
