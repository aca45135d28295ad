"""Write a prior with all its constants, where that can be read off the program.

It can if each parameter has one of Stan's own distributions, or finite bounds, and none depends on
itself through others. The caller must still check that the result differs from the prior by a
constant: every other term of the prior is left out here.
"""

import dataclasses
import graphlib
from collections.abc import Callable

from slt_stan.language import syntax
from slt_stan.language.syntax import (
    EMPTY,
    Body,
    Expr,
    Namer,
    Program,
    Stmt,
    TypeSpec,
    binary,
    call,
    name,
    number,
)
from slt_stan.language.types import Scope, Type, Types
from slt_stan.results import InputError
from slt_stan.split import slicing, supports
from slt_stan.split.flow import Flow
from slt_stan.split.terms import Terms, increment

_PLAIN = ("real", "vector", "row_vector", "matrix")
_OF_WHOLES = {
    "dirichlet": "simplex",
    "lkj_corr_cholesky": "cholesky_factor_corr",
    "lkj_corr": "corr_matrix",
    "wishart": "cov_matrix",
    "inv_wishart": "cov_matrix",
}
_LINKS = ("inv_logit", "inv_cloglog", "Phi", "Phi_approx")
_MULTIVARIATE = ("multi_normal", "multi_student_t")


class _Unreadable(Exception):
    pass


def written(prior: Program, complaint: Callable[[str], str]) -> Program | None:
    """Its density is zero everywhere if some element has no distribution, or two."""
    try:
        return _Writer(prior, complaint).program()
    except (_Unreadable, InputError, graphlib.CycleError):
        return None


def _may_cut(variable: str, spec: TypeSpec, derived: Body) -> bool:
    """Whether a transformed parameter's bounds might take a part off the prior."""
    values = [s.exprs[-1] for s in syntax.walk(derived) if s.exprs and variable in s.writes()]
    is_chance = all(value.kind == "call" and value.text in _LINKS for value in values)
    harmless = [("lower", number(0)), *[("upper", number(1))] * is_chance]
    return spec.base not in (*_PLAIN, "int") or any(c not in harmless for c in spec.constraints)


class _Writer:
    def __init__(self, prior: Program, complaint: Callable[[str], str]) -> None:
        self._prior, self._flow = prior, Flow(prior, ())
        self._types = Types(prior, complaint)
        everything = syntax.walk(s for body in prior.blocks.values() for s in body)
        self._fresh = Namer(word for s in everything for word in (s.text, *s.reads(), *s.calls()))
        self._terms, self._total = (
            Terms(prior, self._types, self._fresh),
            name(self._fresh("sum_of_priors")),
        )
        self._specs = {k: self._types.globals[k] for k in prior.declared("parameters")}
        self._counts = {k: name(self._fresh(f"{k}_covered")) for k in self._specs}
        self._needs = {k: self._parameters(*spec.expressions()) for k, spec in self._specs.items()}

    def program(self) -> Program:
        derived = self._prior.block("transformed parameters")
        if any(stmt.type and _may_cut(stmt.text, stmt.type, derived) for stmt in derived):
            raise _Unreadable
        body = (*syntax.unconstrained(derived), *self._prior.block("model"))
        scopes, replacements = self._types.scopes(body), dict[Stmt, Body]()
        for stmt, parents in syntax.walk_with_parents(body):
            calls = stmt.calls()
            if calls & {"reject", "fatal_error"} or any(
                f.endswith(("_lp", "_jacobian")) for f in calls
            ):
                raise _Unreadable
            densities = [d for d in stmt.densities() if self._parameters(d[1][0])]
            if densities and self._parameters(*(e for parent in parents for e in parent.exprs)):
                raise _Unreadable
            if densities or stmt.kind in ("tilde", "target") or stmt.is_jacobian:
                shell = (dataclasses.replace(stmt, exprs=()),) if stmt.type else ()
                added = (
                    s
                    for family, args in densities
                    for s in self._of(stmt, family, args, scopes[stmt])
                )
                replacements[stmt] = (*shell, *added)
        graphlib.TopologicalSorter(self._needs).prepare()
        sums = [self._total, *self._counts.values()]
        model = (
            *(Stmt("declare", s.text, (number(0),), type=TypeSpec("real")) for s in sums),
            *slicing.replaced(body, replacements),
            *map(self._closing, self._specs),
            target := Stmt("target", "", (self._total,)),
        )
        return self._prior.with_blocks(
            {"transformed parameters": (), "model": slicing.only(model, [target])}
        )

    def _of(self, stmt: Stmt, family: str, args: tuple[Expr, ...], scope: Scope) -> Body:
        variate = args[0].bare()
        base = variate.args[0] if variate.text in ("to_vector", "to_array_1d") else variate
        while base.kind == "index":
            base = base.args[0]
        kinds = [self._types.of(arg, scope) for arg in args]
        if (
            base.text not in self._specs
            or self._prior.definitions(f"{family}_lpdf")
            or None in kinds
        ):
            raise _Unreadable
        spec, (kind, *others) = self._specs[base.text], filter(None, kinds)
        self._needs[base.text] |= self._parameters(*args[1:], *stmt.bounds)
        size = call("num_elements", variate) if kind.rank else number(1)
        counted = increment(self._counts[base.text], size, stmt)
        if family in _OF_WHOLES or family.startswith(_MULTIVARIATE):
            is_whole = Type(kind.base) == Type(spec.plain_base)
            fits = (
                spec.base == _OF_WHOLES[family] and is_whole
                if family in _OF_WHOLES
                else supports.is_untruncated(spec, "normal")
            )
            if not fits or any(other.array_dims > kind.array_dims for other in others):
                raise _Unreadable
            return counted, increment(self._total, call(f"{family}_lpdf", *args), stmt)
        are_shared = not any(other.rank for other in others)
        is_ordered = spec.base.endswith("ordered") and variate == base and are_shared
        if not (spec.base in _PLAIN or is_ordered) or not (kind.rank or are_shared):
            raise _Unreadable
        bounds = self._bounds(spec, family, stmt.bounds or (EMPTY, EMPTY))
        if family == "uniform" and are_shared:
            low, high = (
                given if bound == EMPTY else call(inner, given, bound)
                for inner, given, bound in zip(("fmax", "fmin"), args[1:], bounds, strict=True)
            )
            added: Body = (increment(self._total, call("uniform_lpdf", variate, low, high), stmt),)
        elif family in supports.SUPPORTS:
            cut = Stmt(
                "tilde",
                family,
                args,
                bounds=bounds * (bounds != (EMPTY, EMPTY)),
                origin=stmt.origin,
            )
            added = self._terms.add_whole(self._total, cut, scope)
        else:
            raise _Unreadable
        orderings = increment(self._total, call("lgamma", binary(size, "+", number(1))), stmt)
        return counted, *added, *[orderings] * is_ordered

    def _bounds(self, spec: TypeSpec, family: str, written: tuple[Expr, ...]) -> tuple[Expr, ...]:
        """Those of the declaration that cut the distribution."""
        declared = dict(spec.constraints) | (
            {"lower": number(0)} if spec.base == "positive_ordered" else {}
        )
        natural, bounds = supports.SUPPORTS.get(family, (None, None)), []
        for key, edge, own in zip(("lower", "upper"), natural, written, strict=True):
            bound = declared.get(key, EMPTY)
            kind = self._types.of(bound, self._types.globals)
            if own not in (EMPTY, bound) or (bound != EMPTY and (kind is None or kind.rank)):
                raise _Unreadable
            bounds.append(EMPTY if edge is not None and bound.text == f"{edge:g}" else bound)
        return tuple(bounds)

    def _closing(self, parameter: str) -> Stmt:
        """A parameter with no statement is uniform, if it can be."""
        spec, covered = self._specs[parameter], self._counts[parameter]
        size = call("num_elements", name(parameter)) if spec.shape else number(1)
        bounds, nothing = dict(spec.constraints), call("negative_infinity")
        uniform = nothing
        if bounds.keys() >= {"lower", "upper"}:
            width = binary(bounds["upper"], "-", bounds["lower"])
            if (kind := self._types.of(width, self._types.globals)) and not kind.rank:
                uniform = Expr(
                    "prefix", "-", (syntax.grouped(binary(size, "*", call("log", width))),)
                )
        elif spec.base == "simplex":
            each = binary(call("lgamma", spec.sizes[0]), "/", spec.sizes[0])
            uniform = binary(size, "*", each)
        if_short = Expr("ternary", "", (binary(covered, "==", number(0)), uniform, nothing))
        return Stmt(
            "if",
            "",
            (binary(covered, "!=", size),),
            (Stmt("assign", "+=", (self._total, if_short)),),
        )

    def _parameters(self, *exprs: Expr) -> set[str]:
        return {p for expr in exprs for p in self._flow.value(expr, self._flow.ever).parameters}
