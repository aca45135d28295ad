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
from slt_stan.results import RunError
from slt_stan.split.observations import Rows

_BUDGET_BYTES = 1e7  # of bound programs, which is about a tenth of a second
_LEAST_BYTES = 1e5  # what any binding costs
_NUDGE = 1e-6  # of a variable's standard deviation
_NEGLIGIBLE = 0.01  # a term's move, beside its move when the other rows change
_WIDE_POINTS, _SAMPLED_ROWS = 64, 32
# Of changing the values, since a program may refuse some: how, and which value to leave alone, as
# it may be the code for a missing value.
_WAYS = [
    (how, spared) for how in range(4) for spared in (None, np.nanmin, np.nanmax, np.zeros_like)
]
Way = tuple[int, Callable[[Array], Any] | None]
_ONE_BY_ONE = 40  # with more rows, halves of them are changed at a time
_MAX_OVERSPEND = 20  # times the budget, once some row has proved to be unused
_LAGGED_SHARE = 0.5  # more of the terms than this share one backward shift in a model with lags


class Owners(NamedTuple):
    """The row of the data that each term belongs to, and how surely."""

    rows: Array  # of each term
    is_sole: Array  # whether that row moved the term, and no other did
    is_lost: Array  # whether the term is not its own slot's, and no other row's could be told

    @classmethod
    def as_read(cls, count: int) -> "Owners":
        """Return the owners that the program's text suggests: each term has its slot's row."""
        return cls(np.arange(count), np.zeros(count, bool), np.zeros(count, bool))


class _Strongest(NamedTuple):
    """The row that moves each term most, before conflicts between terms are resolved."""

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
        self.count = sum(self._sizes)
        self.before = self._compute_terms({})
        size = choice.interpreted_size(runner.source, runner.data(log_lik=by_term))
        self._affordable = max(2, int(_BUDGET_BYTES / max(size, _LEAST_BYTES)))

    def owners(self, *, must_decode: bool) -> Owners | None:
        """Return the row of each term, or None if no change of the data could be tried.

        Unless it `must_decode`, a few random halves come first, and if each term moves with its own
        slot's half, that is all.
        """
        is_plain = self._runner.layout.is_plain
        rng = np.random.default_rng(0)
        bits = self.count.bit_length()
        must_decode |= not is_plain and 2 * bits <= self._affordable
        halves = rng.random((1 if is_plain else self._affordable // 2, self.count)) < 0.5
        codes = rng.permutation(2**bits)[: self.count]
        for way in _WAYS:
            if not must_decode:
                moves = self._measure_moves(np.vstack([halves, ~halves]), way)
                if moves is None:
                    continue
                with_own_row, with_others = _split_by_own_half(moves, halves)
                if not (with_others > with_own_row).any():
                    return Owners.as_read(self.count)
            if self.count <= _ONE_BY_ONE:
                moves = self._measure_moves(np.eye(self.count, dtype=bool), way)
                if moves is not None:
                    return _resolve_owners(_of_single_rows(moves), self.count)
                continue
            coded = ((codes >> np.arange(bits)[:, None]) & 1) == 1
            moves = self._measure_moves(np.vstack([coded, ~coded]), way)
            if moves is not None:
                return _resolve_owners(_of_coded_rows(moves, coded, codes), self.count)
        return None

    def used_rows(self) -> Array | None:
        """Return which rows move the total, or None if some do not and too many are left."""
        is_used = np.ones(self.count, bool)
        for tried, row in enumerate(np.random.default_rng(0).permutation(self.count)):
            if tried == min(self._affordable, _SAMPLED_ROWS) and is_used.all():
                break
            if tried == _MAX_OVERSPEND * self._affordable:
                return None
            is_used[row] = not all(self._is_unmoved(row, way) for way in ((1, None), (0, None)))
        return is_used

    def _is_unmoved(self, row: int, way: Way) -> bool:
        """Tell whether changing this one row leaves every term as it was."""
        after = self._compute_changed_terms(np.arange(self.count) == row, way)
        return after is not None and np.array_equal(after, self.before)

    def _measure_moves(self, trials: Array, way: Way) -> Array | None:
        """Return how far the terms move, (trial, term), for the rows chosen in (trial, row).

        Returns None if the program refuses this way of changing them, or its terms ignore it.
        """
        moves = []
        for chosen in trials:
            after = self._compute_changed_terms(chosen, way)
            # If other terms are now in use, the program has arranged its rows anew.
            if after is None or ((after == 0).all(axis=0) != (self.before == 0).all(axis=0)).any():
                return None
            with np.errstate(invalid="ignore"):
                moves.append(np.nan_to_num(np.abs(after - self.before)).max(axis=0))
        return np.array(moves) if np.any(moves) else None

    def _compute_changed_terms(self, chosen: Array, way: Way) -> Array | None:
        """Return the terms with the chosen rows changed, or None if the program refuses that."""
        how, spared = way
        changed = {}
        parts = np.split(chosen, np.cumsum(self._sizes)[:-1])
        for (names, _), part in zip(self._groups, parts, strict=True):
            if not part.any():
                continue
            for name in names:
                values = self._runner.values[name]
                table = values.reshape(len(part), -1)
                is_free = (table != spared(table)).all(axis=1) if spared else np.ones_like(part)
                new = table.copy()
                if is_free.any():
                    altered = _change_values(table[is_free], part[is_free], how)
                    new[is_free] = np.where(part[is_free, None], altered, table[is_free])
                changed[name] = new.reshape(values.shape)
        try:
            after = self._compute_terms(changed)
        except RunError:
            return None
        is_whole = after.shape == self.before.shape and not np.isnan(after).all()
        return after if is_whole else None

    def _compute_terms(self, changed: Mapping[str, Any]) -> Array:
        """Return (point, term), or the total as (point, 1), with these variables replaced."""
        runner, names = self._runner, self._runner.tempered.names
        data = runner.data(log_lik=self._by_term) | dict(changed)
        output = self._engine.bind(runner.source, data, 0, 1).generate(self._points)
        return output[names.log_lik] if self._by_term else output[names.total][:, None]


def count_of(runner: Runner, rows: Rows) -> int:
    """Return how many rows these groups of observed variables have in all."""
    return sum(math.prod(runner.values[names[0]].shape[:depth]) for names, depth in rows)


def always_zero(runner: Runner, engine: Engine, points: Arrays) -> Array:
    """Return which terms are zero whatever the parameters.

    A tail's probability can round to 1 near the origin, so suspects are tried far and wide.
    """
    bound = engine.bind(runner.source, runner.data(log_lik=True), 0, 1)
    is_zero: Array = (bound.generate(points)[runner.tempered.names.log_lik] == 0).all(axis=0)
    if is_zero.any():
        rng = np.random.default_rng(0)
        size = engine.bind(runner.source, runner.data(), 0, 1).dimension()
        wide = rng.normal(size=(_WIDE_POINTS, size)) * np.geomspace(1, 200, _WIDE_POINTS)[:, None]
        terms = bound.generate(bound.constrain(wide))[runner.tempered.names.log_lik]
        is_zero &= ((terms == 0) | np.isnan(terms)).all(axis=0)
    return is_zero


def _split_by_own_half(moves: Array, halves: Array) -> tuple[Array, Array]:
    """Return each term's move with the half that holds its own slot's row, and with the other."""
    inside, outside = np.split(moves, 2)
    return np.where(halves, inside, outside), np.where(halves, outside, inside)


def _of_single_rows(moves: Array) -> _Strongest:
    """Return each term's strongest row, from the moves as (row, term)."""
    largest = moves.max(axis=0)
    is_sole = (moves > _NEGLIGIBLE * largest).sum(axis=0) == 1
    with_own_row = moves.diagonal() if len(moves) == moves.shape[1] else largest
    return _Strongest(
        np.where(largest > 0, moves.argmax(axis=0), -1),
        is_sole,
        (with_own_row == 0) & (largest > 0),
    )


def _of_coded_rows(moves: Array, halves: Array, codes: Array) -> _Strongest:
    """Return each term's strongest row, from the moves with each half and then its complement.

    Each bit of the code of a term's row is that of the half which moves it more.
    """
    inside, outside = np.split(moves, 2)
    larger, smaller = np.maximum(inside, outside), np.minimum(inside, outside)
    by_code = np.full(2 ** len(halves), -1)
    by_code[codes] = np.arange(len(codes))
    rows = by_code[((inside > outside) << np.arange(len(halves))[:, None]).sum(axis=0)]
    rows[(larger == 0).any(axis=0)] = -1
    is_sole = (rows >= 0) & (smaller <= _NEGLIGIBLE * larger).all(axis=0)
    with_own_row, with_others = (
        _split_by_own_half(moves, halves) if len(codes) == len(rows) else (larger, smaller)
    )
    return _Strongest(rows, is_sole, ((with_own_row == 0) & (with_others > 0)).any(axis=0))


def _resolve_owners(strongest: _Strongest, count: int) -> Owners:
    """Return the terms' owners among `count` rows.

    A term that several rows move goes to the strongest only if no two terms then share one.
    """
    slots = np.arange(len(strongest.rows))
    has_moved = strongest.rows >= 0
    # A term with lags belongs to the latest row, even if an earlier one moves it more.
    shifts = (strongest.rows - slots)[has_moved & ~strongest.is_sole]
    usual = np.median(shifts) if len(shifts) else 0
    is_lag = usual < 0 and (shifts == usual).mean() > _LAGGED_SHARE
    is_one_to_one = len(set(strongest.rows[has_moved])) == has_moved.sum()
    is_told = strongest.is_sole | (has_moved & is_one_to_one & (not is_lag))
    rows = np.where(is_told, strongest.rows, slots)
    if len(slots) == count and (rows != slots).any():
        rows[~is_told] = np.setdiff1d(slots, rows[is_told])[: (~is_told).sum()]  # those left over
    return Owners(rows, strongest.is_sole, strongest.is_refuted & ~is_told)


def _change_values(table: Array, chosen: Array, how: int) -> Array:
    """Return other values for each row, mostly within the data's range and so their bounds."""
    known = table[np.isfinite(table)]
    low, high = (known.min(), known.max()) if known.size else (0, 0)
    if table.dtype.kind == "i":
        goes_down = [table > low, table > 0, table >= high, table > low][how]
        return np.where(goes_down, table - 1, table + (how < 3))
    if table.shape[1] > 1 and how < 2:  # a mixture of two simplexes is a simplex
        share = _NUDGE if how == 0 else 0.5
        return np.asarray((1 - share) * table + share * np.roll(table, 1, axis=0))
    if low == high:
        return np.asarray(table + (_NUDGE, -_NUDGE, 1, -0.5)[how] * (abs(low) or 1))
    if how:
        return np.where(table > (low + high) / 2, low, high)
    return _nudge(table, chosen, known)


def _nudge(table: Array, chosen: Array, known: Array) -> Array:
    """Return the table with each value moved a little, within the range of the `known` ones."""
    low, high = known.min(), known.max()
    step = _NUDGE * known.std()
    signs = np.random.default_rng(0).choice([-1.0, 1.0], table.shape)
    signs = np.where(table - 3 * step < low, 1, np.where(table + 3 * step > high, -1, signs))
    # With the mean and the sd as they were, a standardised copy changes in these rows alone.
    is_inside = chosen & (np.abs(table[:, 0] - (low + high) / 2) < (high - low) / 2 - 3 * step)
    if is_inside.sum() > 3:
        is_moved = chosen & np.isfinite(table[:, 0])
        basis = np.column_stack([np.ones(len(table)), (table[:, 0] - known.mean()) / known.std()])
        excess = basis[is_moved].T @ signs[is_moved, 0]
        signs[is_inside, 0] -= np.linalg.lstsq(basis[is_inside].T, excess)[0].clip(-0.7, 0.7)
    return np.asarray(table + step * signs)
