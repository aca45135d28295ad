"""Write a program whose generated quantities add up its log density, statement by statement.

The interpreter can run those by a plain walk, which shares neither the inlining of functions nor
the graph that gives its densities. The walk has no `target`, so each `_lp` function becomes two
plain ones: the first gives its result, and the second what it adds.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple

from slt_stan.language import syntax
from slt_stan.language.printer import text_of
from slt_stan.language.syntax import EMPTY, Body, Expr, Function, Namer, Program, Stmt, TypeSpec
from slt_stan.language.tokens import tokenize
from slt_stan.language.types import Scope, Types
from slt_stan.split.terms import Terms, increment, with_constants

_REAL = TypeSpec("real")
_ZERO = Expr("literal", "0.0")
_UNUSED_DIMENSIONS = 9  # of an argument that no program would have


class Walkable(NamedTuple):
    """A program that the interpreter can walk, and the name of its total."""

    program: Program
    total: str  # the log density with all its constants, but without the constraints' Jacobian


def write_walkable(program: Program, complaint: Callable[[str], str]) -> Walkable:
    """Return the program with all that makes its density moved to generated quantities."""
    return _Writer(program, complaint).write()


def restore_constants(program: Program, complaint: Callable[[str], str]) -> Program:
    """Return the program with the constants that `~` and `_lupdf` drop, as the walk has them."""
    fresh = Namer(token.text for token in tokenize(text_of(program), ""))
    types = Types(program, complaint)
    terms, total = Terms(program, types, fresh), syntax.name(fresh("log_density"))

    def restore(body: Body, scope: Scope | None = None) -> Body:
        scopes = types.scopes(body, scope)

        def change(stmt: Stmt) -> Stmt:
            if stmt.kind != "tilde":
                inner, otherwise = tuple(map(change, stmt.body)), tuple(map(change, stmt.otherwise))
                return dataclasses.replace(stmt, body=inner, otherwise=otherwise)
            start = Stmt("declare", total.text, (_ZERO,), type=_REAL)
            adding = terms.add_whole(total, stmt, scopes[stmt])
            return Stmt("block", body=(start, *adding, Stmt("target", "", (total,))))

        return tuple(change(stmt).transform(with_constants) for stmt in body)

    functions = [
        dataclasses.replace(f, body=f.body and restore(f.body, {k: t for t, k in f.parameters}))
        for f in program.functions
    ]
    blocks = {**program.blocks, "model": restore(program.block("model"))}
    return Program((*functions, *terms.functions()), blocks)


class _Writer:
    """The writer of one walkable program, which holds the names that it adds."""

    def __init__(self, program: Program, complaint: Callable[[str], str]) -> None:
        self._program = program
        self._fresh = Namer(token.text for token in tokenize(text_of(program), ""))
        self._types = Types(program, complaint)
        self._terms = Terms(program, self._types, self._fresh)
        self._total = syntax.name(self._fresh("log_density"))
        adding = sorted({f.name for f in program.functions if f.name.endswith("_lp")})
        self._results = {name: self._fresh(f"{name}_result") for name in adding}
        self._additions = {name: self._fresh(f"{name}_added") for name in adding}
        self._voids = {f.name for f in program.functions if f.returns.base == "void"}

    def write(self) -> Walkable:
        """Return the walkable program."""
        derived, model = (self._program.block(title) for title in syntax.DENSITY_BLOCKS)
        body = self._convert((*derived, Stmt("block", body=model)), self._types.globals)
        body = tuple(stmt.transform(with_constants) for stmt in body)
        blocks = {k: v for k, v in self._program.blocks.items() if k not in syntax.DENSITY_BLOCKS}
        blocks["generated quantities"] = (self._declare_total(), *body)
        functions = [form for f in self._program.functions for form in self._split(f)]
        everything = (*functions, *self._terms.functions(), *_overload(functions, body))
        return Walkable(Program(everything, blocks), self._total.text)

    def _split(self, function: Function) -> Iterator[Function]:
        """Yield the plain functions that stand in for this one."""
        if function.name not in self._additions:
            yield function
            return
        if function.body is None:
            return
        scope = {name: spec for spec, name in function.parameters}
        if function.name not in self._voids:
            body = (self._declare_total(), *self._convert(function.body, scope))
            yield dataclasses.replace(function, name=self._results[function.name], body=body)
        give_total = Stmt("jump", "return", (self._total,))
        body = (self._declare_total(), *self._convert(function.body, scope, give_total), give_total)
        yield Function(self._additions[function.name], _REAL, function.parameters, body)

    def _convert(self, body: Body, scope: Scope, new_return: Stmt | None = None) -> Body:
        """Return statements that add to our total what these add to the target."""
        converted: list[Stmt] = []
        for stmt in body:
            added = (term for expr in stmt.expressions() for term in self._find_added(expr))
            additions = tuple(increment(self._total, term, stmt) for term in added)
            if stmt.kind in ("tilde", "target"):
                stand_ins = self._terms.add_whole(self._total, stmt, scope)
            elif stmt.kind == "call" and stmt.exprs[0].text in self._additions:
                stand_ins = ()
            elif stmt.kind == "jump" and stmt.text == "return":
                stand_ins = (new_return or stmt,)
            else:
                inside = self._types.inside(stmt, scope)
                inner = self._convert(stmt.body, inside, new_return)
                otherwise = self._convert(stmt.otherwise, inside, new_return)
                stand_ins = (dataclasses.replace(stmt, body=inner, otherwise=otherwise),)
            if stmt.kind == "while" and additions:  # its condition adds on every pass
                stop = Stmt("if", "", stmt.exprs, otherwise=(Stmt("jump", "break"),))
                passes = (*additions, stop, *stand_ins[0].body)
                stand_ins = (Stmt("while", "", (syntax.number(1),), passes),)
                additions = ()
            converted += (
                each.transform(self._call_for_result) for each in (*additions, *stand_ins)
            )
            if stmt.type:
                scope = {**scope, stmt.text: stmt.type}
        return tuple(converted)

    def _find_added(self, expr: Expr) -> list[Expr]:
        """Return the terms that evaluating the expression adds to the target."""
        by_argument = [self._find_added(arg) for arg in expr.args]
        is_lazy = expr.kind == "ternary" or (expr.kind == "binary" and expr.text in ("&&", "||"))
        if is_lazy and any(by_argument[1:]):
            branches = [_sum(terms) for terms in by_argument[1:]]
            if expr.text == "&&":
                branches = [*branches, _ZERO]
            elif expr.text == "||":
                branches = [_ZERO, *branches]
            chosen = Expr("ternary", "", tuple(map(syntax.bracket, (expr.args[0], *branches))))
            return [*by_argument[0], chosen]
        terms = [term for added in by_argument for term in added]
        if expr.kind == "call" and expr.text in self._additions:
            terms.append(syntax.call(self._additions[expr.text], *expr.args))
        return terms

    def _call_for_result(self, node: Expr) -> Expr:
        """Return a call of an `_lp` function as one of the plain function that gives its result."""
        if node.kind == "call" and node.text in self._results:
            return syntax.call(self._results[node.text], *node.args)
        return node

    def _declare_total(self) -> Stmt:
        """Return the declaration of the total, which starts at zero."""
        return Stmt("declare", self._total.text, (_ZERO,), type=_REAL)


def _sum(terms: list[Expr]) -> Expr:
    """Return the sum of the terms, or zero if there are none."""
    return syntax.binary(terms[0], "+", _sum(terms[1:])) if terms else _ZERO


def _overload(functions: list[Function], body: Body) -> Iterator[Function]:
    """Yield a second definition of each function that is called, which stops its inlining.

    The walk cannot call a void function, so those are left to be inlined.
    """
    bodies = (body, *(function.body or () for function in functions))
    called = {name for each in bodies for stmt in syntax.walk(each) for name in stmt.calls()}
    with_results = {function.name for function in functions if function.returns.base != "void"}
    for name in sorted(with_results & set(map(syntax.name_normalised, called))):
        base = "int" if name.endswith("_lpmf") else "real"
        unused = (TypeSpec(base, (EMPTY,) * _UNUSED_DIMENSIONS), "unused")
        yield Function(name, _REAL, (unused,), (Stmt("jump", "return", (_ZERO,)),))
