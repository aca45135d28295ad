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

_DEEPEST = 6  # sums of sums, and functions that call functions


def unfolded(
    program: Program, likelihood: Body, types: Types, terms: Terms, fresh: Namer
) -> Iterator[Program]:
    """The likelihood alone, one layer further unfolded each time."""
    body = slicing.only(program.block("model"), likelihood)
    for _ in range(_DEEPEST):
        step = _Step(program, body, types, terms, fresh)
        if not step.replacements:
            return
        changed = program.with_blocks({"model": slicing.replaced(body, step.replacements)})
        body = expand.expanded(changed, types, fresh).block("model")
        body = slicing.only(body, added(body))
        yield program.with_blocks({"model": body})


def added(body: Body) -> Body:
    return tuple(stmt for stmt in syntax.walk(body) if stmt.kind in ("tilde", "target"))


class _Step:
    def __init__(
        self, program: Program, body: Body, types: Types, terms: Terms, fresh: Namer
    ) -> None:
        self._program, self._types, self._fresh = program, types, fresh
        self._parents, scopes = dict(syntax.walk_with_parents(body)), types.scopes(body)
        self.replacements: dict[Stmt, Body] = {}
        for stmt in added(body):
            pieces = [] if stmt.bounds else terms.pieces(stmt, scopes[stmt])
            opened = [self._opened(piece, stmt, scopes[stmt]) for piece in pieces]
            if any(new is not None for new in opened):
                self.replacements[stmt] = tuple(
                    inner
                    for piece, new in zip(pieces, opened, strict=True)
                    for inner in ((_adding(piece, piece.expr, stmt),) if new is None else new)
                )

    def _opened(self, piece: Piece, stmt: Stmt, scope: Scope) -> Body | None:
        """What stands in for the piece, or None if it stays."""
        expr = piece.expr
        if expr.kind == "call":
            block = expand.inlined(
                expr, self._program, self._types, scope, self._fresh, stmt.origin,
                lambda value: _adding(piece, value, stmt),
            )  # fmt: skip
            return (block,) if block else None
        if expr.kind != "name" or self._types.of(expr, scope) != REAL:
            return None
        if expr.text in self._program.declared("transformed parameters"):
            return self._as_local(piece, stmt)
        return () if self._moves_sum(piece, stmt, scope) else None

    def _as_local(self, piece: Piece, stmt: Stmt) -> Body | None:
        """A transformed parameter, computed once more where the next step can unfold it."""
        derived, own = self._program.block("transformed parameters"), piece.expr.text
        writes = [s for s in syntax.walk(derived) if own in s.writes()]
        copy = syntax.unconstrained(slicing.only(derived, writes))
        if any(f.endswith(("_lp", "_jacobian")) for s in syntax.walk(copy) for f in s.calls()):
            return None
        local = {s.text: self._fresh(s.text) for s in copy if s.type}
        last = _adding(piece, syntax.name(local[own]), stmt)
        return (Stmt("block", body=(*syntax.renamed(copy, local), last)),)

    def _moves_sum(self, piece: Piece, stmt: Stmt, scope: Scope) -> bool:
        """Makes each addition to a local sum add to the target, if it has no other use."""
        total, order = piece.expr, list(self._parents)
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
            shell = (dataclasses.replace(other, exprs=()),) if other.type else ()
            moves[other] = shell
            if not other.exprs:
                continue
            amount = _amount(other, total)
            if amount is None and not has_value and self._parents[other] == around:
                amount = other.exprs[-1]
            if amount is None or total.text in amount.names():
                return False
            has_value = True
            if amount.text not in ("0", "0.", "0.0"):
                moves[other] += (_adding(piece, amount, other),)
        is_used_again = stmt.exprs and sum(node == total for node in stmt.exprs[0].walk()) > 1
        for other in order[order.index(stmt) + 1 :]:
            if self._parents[other][: len(around)] == around and total.text in other.reads():
                is_used_again = True
        if not is_used_again:
            self.replacements |= moves
        return not is_used_again

    def _loop_of(self, stmt: Stmt) -> Stmt | None:
        return next((p for p in reversed(self._parents[stmt]) if p.kind in ("for", "while")), None)


def _amount(stmt: Stmt, total: Expr) -> Expr | None:
    """What `total += …`, `total -= …` or `total = total + …` adds."""
    if stmt.kind != "assign" or stmt.exprs[0] != total:
        return None
    value = stmt.exprs[1].bare()
    if stmt.text in ("+=", "-="):
        return value if stmt.text == "+=" else _negative(value)
    return _without(value, total) if stmt.text == "=" else None


def _without(expr: Expr, total: Expr) -> Expr | None:
    if expr.kind != "binary" or expr.text not in ("+", "-"):
        return None
    left, right = (side.bare() for side in expr.args)
    if left == total:
        return right if expr.text == "+" else _negative(right)
    if right == total and expr.text == "+":
        return left
    rest = _without(left, total)
    return rest and syntax.binary(rest, expr.text, right)


def _negative(expr: Expr) -> Expr:
    return Expr("prefix", "-", (syntax.grouped(expr),))


def _adding(piece: Piece, value: Expr, source: Stmt) -> Stmt:
    return Stmt("target", "", (piece.finish(value),), origin=source.origin)
