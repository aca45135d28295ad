"""Bring into view the terms that a program sums before it adds them to the target.

A running sum, or a function, hides which observation each term has. The model block that is written
here serves for the pointwise terms and their count alone.
"""

import dataclasses
from collections.abc import Iterator

from slt_stan.language import syntax
from slt_stan.language.syntax import Body, Expr, Namer, Program, Stmt
from slt_stan.language.types import REAL, Scope, Types
from slt_stan.split import expand, slicing
from slt_stan.split.terms import Piece, Terms

_MAX_LAYERS = 6  # sums of sums, and functions that call functions


def unfold(
    program: Program, likelihood: Body, types: Types, terms: Terms, fresh: Namer
) -> Iterator[Program]:
    """Yield the likelihood alone, one layer further unfolded each time."""
    body = slicing.only(program.block("model"), likelihood)
    for _ in range(_MAX_LAYERS):
        step = _Step(program, body, types, terms, fresh)
        if not step.replacements:
            return
        changed = program.with_blocks(
            {"model": slicing.replace_statements(body, step.replacements)}
        )
        body = expand.expand_calls(changed, types, fresh).block("model")
        body = slicing.only(body, find_increments(body))
        yield program.with_blocks({"model": body})


def find_increments(body: Body) -> Body:
    """Return the statements that add to the target, at any depth."""
    return tuple(stmt for stmt in syntax.walk(body) if stmt.kind in ("tilde", "target"))


class _Step:
    """The replacements that unfold a model block by one layer."""

    def __init__(
        self, program: Program, body: Body, types: Types, terms: Terms, fresh: Namer
    ) -> None:
        self._program = program
        self._types = types
        self._fresh = fresh
        self._parents = dict(syntax.walk_with_parents(body))
        scopes = types.scopes(body)
        self.replacements: dict[Stmt, Body] = {}
        for stmt in find_increments(body):
            pieces = [] if stmt.bounds else terms.pieces(stmt, scopes[stmt])
            stand_ins = [self._unfold_piece(piece, stmt, scopes[stmt]) for piece in pieces]
            if all(stand_in is None for stand_in in stand_ins):
                continue
            replacement: list[Stmt] = []
            for piece, stand_in in zip(pieces, stand_ins, strict=True):
                if stand_in is None:
                    replacement.append(_add_to_target(piece, piece.expr, stmt))
                else:
                    replacement += stand_in
            self.replacements[stmt] = tuple(replacement)

    def _unfold_piece(self, piece: Piece, stmt: Stmt, scope: Scope) -> Body | None:
        """Return what stands in for the piece, or None if it stays."""
        expr = piece.expr
        if expr.kind == "call":
            block = expand.inline_call(
                expr, self._program, self._types, scope, self._fresh, stmt.origin,
                lambda value: _add_to_target(piece, value, stmt),
            )  # fmt: skip
            return (block,) if block else None
        if expr.kind != "name" or self._types.of(expr, scope) != REAL:
            return None
        if expr.text in self._program.find_declarations("transformed parameters"):
            return self._copy_locally(piece, stmt)
        return () if self._move_sum(piece, stmt, scope) else None

    def _copy_locally(self, piece: Piece, stmt: Stmt) -> Body | None:
        """Return a block that recomputes a transformed parameter, for the next step to unfold."""
        derived = self._program.block("transformed parameters")
        variable = piece.expr.text
        writes = [s for s in syntax.walk(derived) if variable in s.writes()]
        copy = syntax.drop_constraints(slicing.only(derived, writes))
        if any(f.endswith(("_lp", "_jacobian")) for s in syntax.walk(copy) for f in s.calls()):
            return None
        local = {s.text: self._fresh(s.text) for s in copy if s.type}
        last = _add_to_target(piece, syntax.name(local[variable]), stmt)
        return (Stmt("block", body=(*syntax.rename(copy, local), last)),)

    def _move_sum(self, piece: Piece, stmt: Stmt, scope: Scope) -> bool:
        """Make each addition to a local sum add to the target, and tell whether that was done.

        It is done only if the sum has no other use.
        """
        total = piece.expr
        order = list(self._parents)
        before = order[: order.index(stmt)]
        declared = [s for s in before if s.type is scope[total.text] and s.text == total.text]
        if not declared or piece.finish(total).names() - {total.text, *self._types.globals}:
            return False
        around = self._parents[declared[-1]]
        if any(p.kind != "block" for p in self._parents[stmt][len(around) :]):
            return False
        moves: dict[Stmt, Body] = {}
        has_value = False
        for other in before[before.index(declared[-1]) :]:
            if other.kind == "jump" and self._loop_of(other) in around:
                return False
            if total.text not in other.reads() | other.writes():
                continue
            if other in self.replacements or total.text not in other.writes():
                return False
            moves[other] = (dataclasses.replace(other, exprs=()),) if other.type else ()
            if not other.exprs:
                continue
            amount = _amount_added(other, total)
            if amount is None and not has_value and self._parents[other] == around:
                amount = other.exprs[-1]
            if amount is None or total.text in amount.names():
                return False
            has_value = True
            if amount.text not in ("0", "0.", "0.0"):
                moves[other] += (_add_to_target(piece, amount, other),)
        if self._is_used_again(total, stmt, around):
            return False
        self.replacements |= moves
        return True

    def _is_used_again(self, total: Expr, stmt: Stmt, around: Body) -> bool:
        """Tell whether `stmt` reads the sum twice, or later code inside `around` reads it."""
        if stmt.exprs and sum(node == total for node in stmt.exprs[0].walk()) > 1:
            return True
        order = list(self._parents)
        return any(
            self._parents[later][: len(around)] == around and total.text in later.reads()
            for later in order[order.index(stmt) + 1 :]
        )

    def _loop_of(self, stmt: Stmt) -> Stmt | None:
        """Return the innermost loop around the statement, if any."""
        return next((p for p in reversed(self._parents[stmt]) if p.kind in ("for", "while")), None)


def _amount_added(stmt: Stmt, total: Expr) -> Expr | None:
    """Return what `total += …`, `total -= …` or `total = total + …` adds, or else None."""
    if stmt.kind != "assign" or stmt.exprs[0] != total:
        return None
    value = stmt.exprs[1].bare()
    if stmt.text in ("+=", "-="):
        return value if stmt.text == "+=" else _negate(value)
    return _drop_term(value, total) if stmt.text == "=" else None


def _drop_term(expr: Expr, total: Expr) -> Expr | None:
    """Return a sum without its term `total`, or None if it is no such sum."""
    if expr.kind != "binary" or expr.text not in ("+", "-"):
        return None
    left, right = (side.bare() for side in expr.args)
    if left == total:
        return right if expr.text == "+" else _negate(right)
    if right == total and expr.text == "+":
        return left
    rest = _drop_term(left, total)
    return rest and syntax.binary(rest, expr.text, right)


def _negate(expr: Expr) -> Expr:
    """Return minus the expression."""
    return Expr("prefix", "-", (syntax.bracket(expr),))


def _add_to_target(piece: Piece, value: Expr, source: Stmt) -> Stmt:
    """Return a statement that adds `value` to the target, with the piece's sign and scale."""
    return Stmt("target", "", (piece.finish(value),), origin=source.origin)
