"""Measure which observation each likelihood term belongs to: change values, and see what moves.

Rows are numbered as `Layout.rows` lists them. Each change of the data binds the program anew.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from slt_stan.core import Array
from slt_stan.engines import choice
from slt_stan.engines.protocol import Engine
from slt_stan.posterior.observations import Arrays
from slt_stan.program.runner import Runner
from slt_stan.results import StanError
from slt_stan.split.observations import Rows

_BUDGET_BYTES = 1e7  # of bound programs, which is about a tenth of a second
_LEAST_BYTES = 1e5  # what any binding costs
_NUDGE = 1e-6  # of a variable's standard deviation
_NEGLIGIBLE = 0.01  # a term's move, beside its move when the other rows change
_WIDE_POINTS, _SAMPLED_ROWS = 64, 32
# Of changing the values, since a program may refuse some: how, and which value to leave alone, as
# it may be the code for a gap.
_WAYS = [
    (how, spared) for how in range(4) for spared in (None, np.nanmin, np.nanmax, np.zeros_like)
]
Way = tuple[int, Callable[[Array], Any] | None]
_ONE_BY_ONE = 40  # with more rows, halves of them are changed at a time


class Owners(NamedTuple):
    rows: Array  # of each term
    is_sole: Array  # whether that row moved the term, and no other did
    is_lost: Array  # whether the term is not its own slot's, and no other row's could be told

    @classmethod
    def as_read(cls, count: int) -> "Owners":
        return cls(np.arange(count), np.zeros(count, bool), np.zeros(count, bool))


class _Strongest(NamedTuple):
    rows: Array  # the one that moves each term most, or −1
    is_sole: Array
    is_refuted: Array  # whether other rows move the term, and its own slot's does not


class Gauge:
    """A program's terms, or their total, at fixed parameters and on changed data."""

    def __init__(
        self, runner: Runner, engine: Engine, points: Arrays, rows: Rows, *, by_term: bool = True
    ) -> None:
        self._runner, self._engine, self._points, self._by_term = runner, engine, points, by_term
        self._groups = []
        for members, depth in rows:
            # A flag or a label may decide the order, and a measurement seldom does.
            reals = [name for name in members if runner.values[name].dtype.kind == "f"]
            self._groups.append((reals or members, depth))
        self._sizes = [count_of(runner, (group,)) for group in rows]
        self.count, self.before = sum(self._sizes), self._terms({})
        size = choice.interpreted_size(runner.source, runner.data(log_lik=by_term))
        self._affordable = max(2, int(_BUDGET_BYTES / max(size, _LEAST_BYTES)))

    def owners(self, *, must_decode: bool) -> Owners | None:
        """None if no change of the data could be tried. Unless it `must_decode`, a few random
        halves come first, and if each term moves with its own slot's half, that is all."""
        is_plain, rng = self._runner.layout.is_plain, np.random.default_rng(0)
        bits = self.count.bit_length()
        must_decode |= not is_plain and 2 * bits <= self._affordable
        halves = rng.random((1 if is_plain else self._affordable // 2, self.count)) < 0.5
        codes = rng.permutation(2**bits)[: self.count]
        for way in _WAYS:
            if not must_decode:
                if (moves := self._moves(np.vstack([halves, ~halves]), way)) is None:
                    continue
                own, other = _sides(moves, halves)
                if not (other > own).any():
                    return Owners.as_read(self.count)
            if self.count <= _ONE_BY_ONE:
                if (moves := self._moves(np.eye(self.count, dtype=bool), way)) is not None:
                    return _resolved(_of_single_rows(moves), self.count)
                continue
            halves = codes >> np.arange(bits)[:, None] & 1 == 1
            if (moves := self._moves(np.vstack([halves, ~halves]), way)) is not None:
                return _resolved(_of_coded_rows(moves, halves, codes), self.count)
        return None

    def used_rows(self) -> Array | None:
        """Which rows move the total. None if some do not, and there are too many to try each."""
        is_used, tried = np.ones(self.count, bool), 0
        for row in np.random.default_rng(0).permutation(self.count):
            if tried == min(self._affordable, _SAMPLED_ROWS) and is_used.all():
                break
            if tried == 20 * self._affordable:
                return None
            is_used[row], tried = (
                not all(self._is_unmoved(row, way) for way in ((1, None), (0, None))),
                tried + 1,
            )
        return is_used

    def _is_unmoved(self, row: int, way: Way) -> bool:
        after = self._after(np.arange(self.count) == row, way)
        return after is not None and np.array_equal(after, self.before)

    def _moves(self, trials: Array, way: Way) -> Array | None:
        """(trial, term). None if the program or its terms ignore this way."""
        found = []
        for chosen in trials:
            after = self._after(chosen, way)
            # If other terms are now in use, the program has arranged its rows anew.
            if after is None or ((after == 0).all(axis=0) != (self.before == 0).all(axis=0)).any():
                return None
            with np.errstate(invalid="ignore"):
                found.append(np.nan_to_num(np.abs(after - self.before)).max(axis=0))
        return np.array(found) if np.any(found) else None

    def _after(self, chosen: Array, way: Way) -> Array | None:
        """None if the program refuses such data."""
        changed, parts = {}, np.split(chosen, np.cumsum(self._sizes)[:-1])
        for (names, _), part in zip(self._groups, parts, strict=True):
            for name in names if part.any() else ():
                values = self._runner.values[name]
                table = values.reshape(len(part), -1)
                is_free = (table != way[1](table)).all(axis=1) if way[1] else part | True
                new = table.copy()
                if is_free.any():
                    own = _changed(table[is_free], part[is_free], way[0])
                    new[is_free] = np.where(part[is_free, None], own, table[is_free])
                changed[name] = new.reshape(values.shape)
        try:
            after = self._terms(changed)
        except StanError:
            return None
        is_whole = after.shape == self.before.shape and not np.isnan(after).all()
        return after if is_whole else None

    def _terms(self, changed: Mapping[str, Any]) -> Array:
        runner, names = self._runner, self._runner.tempered.names
        data = runner.data(log_lik=self._by_term) | dict(changed)
        output = self._engine.bind(runner.source, data, 0, 1).generate(self._points)
        return output[names.log_lik] if self._by_term else output[names.total][:, None]


def count_of(runner: Runner, rows: Rows) -> int:
    return sum(math.prod(runner.values[names[0]].shape[:depth]) for names, depth in rows)


def always_zero(runner: Runner, engine: Engine, points: Arrays) -> Array:
    """Which terms are zero whatever the parameters. A tail's probability can round to 1 near the
    origin, so suspects are tried far and wide."""
    bound = engine.bind(runner.source, runner.data(log_lik=True), 0, 1)
    is_zero: Array = (bound.generate(points)[runner.tempered.names.log_lik] == 0).all(axis=0)
    if is_zero.any():
        rng = np.random.default_rng(0)
        size = engine.bind(runner.source, runner.data(), 0, 1).dimension()
        wide = rng.normal(size=(_WIDE_POINTS, size)) * np.geomspace(1, 200, _WIDE_POINTS)[:, None]
        terms = bound.generate(bound.constrain(wide))[runner.tempered.names.log_lik]
        is_zero &= ((terms == 0) | np.isnan(terms)).all(axis=0)
    return is_zero


def _sides(moves: Array, halves: Array) -> tuple[Array, Array]:
    """Each term's move with the half that holds its own slot's row, and with the other."""
    inside, outside = np.split(moves, 2)
    return np.where(halves, inside, outside), np.where(halves, outside, inside)


def _of_single_rows(moves: Array) -> _Strongest:
    largest = moves.max(axis=0)
    is_sole = (moves > _NEGLIGIBLE * largest).sum(axis=0) == 1
    own = moves.diagonal() if len(moves) == moves.shape[1] else largest
    return _Strongest(
        np.where(largest > 0, moves.argmax(axis=0), -1), is_sole, (own == 0) & (largest > 0)
    )


def _of_coded_rows(moves: Array, halves: Array, codes: Array) -> _Strongest:
    """Each bit of the code of a term's row is that of the half which moves it more."""
    inside, outside = np.split(moves, 2)
    larger, smaller = np.maximum(inside, outside), np.minimum(inside, outside)
    by_code = np.full(2 ** len(halves), -1)
    by_code[codes] = np.arange(len(codes))
    rows = by_code[((inside > outside) << np.arange(len(halves))[:, None]).sum(axis=0)]
    rows[(larger == 0).any(axis=0)] = -1
    is_sole = (rows >= 0) & (smaller <= _NEGLIGIBLE * larger).all(axis=0)
    own, other = _sides(moves, halves) if len(codes) == len(rows) else (larger, smaller)
    return _Strongest(rows, is_sole, ((own == 0) & (other > 0)).any(axis=0))


def _resolved(found: _Strongest, count: int) -> Owners:
    """A term that several rows move goes to the strongest only if no two terms then share one."""
    slots, has_moved = np.arange(len(found.rows)), found.rows >= 0
    # A term with lags belongs to the latest row, even if an earlier one moves it more.
    shifts = (found.rows - slots)[has_moved & ~found.is_sole]
    usual = np.median(shifts) if len(shifts) else 0
    is_lag = usual < 0 and (shifts == usual).mean() > 0.5
    is_one_to_one = len(set(found.rows[has_moved])) == has_moved.sum()
    is_told = found.is_sole | (has_moved & is_one_to_one & (not is_lag))
    rows = np.where(is_told, found.rows, slots)
    if len(slots) == count and (rows != slots).any():
        rows[~is_told] = np.setdiff1d(slots, rows[is_told])[: (~is_told).sum()]  # those left over
    return Owners(rows, found.is_sole, found.is_refuted & ~is_told)


def _changed(table: Array, chosen: Array, way: int) -> Array:
    """Other values for each row, mostly within the data's range and so within their bounds."""
    known = table[np.isfinite(table)]
    low, high = (known.min(), known.max()) if known.size else (0, 0)
    if table.dtype.kind == "i":
        goes_down = [table > low, table > 0, table >= high, table > low][way]
        return np.where(goes_down, table - 1, table + (way < 3))
    if table.shape[1] > 1 and way < 2:  # a mixture of two simplexes is a simplex
        share = _NUDGE if way == 0 else 0.5
        return np.asarray((1 - share) * table + share * np.roll(table, 1, axis=0))
    if low == high:
        return np.asarray(table + (_NUDGE, -_NUDGE, 1, -0.5)[way] * (abs(low) or 1))
    if way:
        return np.where(table > (low + high) / 2, low, high)
    step, signs = _NUDGE * known.std(), np.random.default_rng(0).choice([-1.0, 1.0], table.shape)
    signs = np.where(table - 3 * step < low, 1, np.where(table + 3 * step > high, -1, signs))
    # With the mean and the sd as they were, a standardised copy changes in these rows alone.
    is_inside = chosen & (np.abs(table[:, 0] - (low + high) / 2) < (high - low) / 2 - 3 * step)
    if is_inside.sum() > 3:
        is_moved = chosen & np.isfinite(table[:, 0])
        basis = np.column_stack([np.ones(len(table)), (table[:, 0] - known.mean()) / known.std()])
        excess = basis[is_moved].T @ signs[is_moved, 0]
        signs[is_inside, 0] -= np.linalg.lstsq(basis[is_inside].T, excess)[0].clip(-0.7, 0.7)
    return np.asarray(table + step * signs)
