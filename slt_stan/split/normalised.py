"""Write a prior with all its constants, where that can be read off the program.

It can if each parameter has one of Stan's own distributions, or finite bounds, and none depends on
itself through others. `posterior/prior_constant.py` confirms the result by integration, and that an
element of a series depends only on earlier ones. For that, each element's log density is multiplied
by a weight, whose gradient then gives it alone.
"""

import dataclasses
import graphlib
from collections.abc import Callable
from dataclasses import dataclass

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
from slt_stan.language.types import Scope, Type, Types, holding
from slt_stan.results import InputError
from slt_stan.split import distributions, slicing, variates
from slt_stan.split.flow import Flow
from slt_stan.split.terms import Piece, Terms

_PLAIN = ("real", "vector", "row_vector", "matrix")
# The distributions of a whole constrained type, with that type.
_OF_WHOLES = {
    "dirichlet": "simplex",
    "lkj_corr_cholesky": "cholesky_factor_corr",
    "lkj_corr": "corr_matrix",
    "wishart": "cov_matrix",
    "inv_wishart": "cov_matrix",
}
_MULTIVARIATE = ("multi_normal", "multi_student_t")


class _Unreadable(Exception):
    """The prior's constants cannot be read off the program."""


@dataclass(frozen=True)
class Normalised:
    """A prior with all its constants, and what is needed to confirm them.

    The program's parameters are the prior's, then a weight for each of their elements.
    An element of a `joint` parameter has no density of its own, and its weight's gradient is the
    number of distributions that it was given.
    """

    program: Program
    switches: str  # the data variable that says which parameters' densities count
    generations: tuple[tuple[str, ...], ...]  # each depends on earlier ones alone
    joint: frozenset[str]
    by_hand: frozenset[str]  # scalars with a formula of their own, whose integral need not be 1
    series: frozenset[str]  # those whose elements depend on each other


def write_normalised(prior: Program, complaint: Callable[[str], str]) -> Normalised | None:
    """Return the prior with all its constants, or None if they cannot be read off it."""
    try:
        return _Writer(prior, complaint).write()
    except (_Unreadable, InputError, graphlib.CycleError):
        return None


class _Writer:
    """A prior's parameters, and what has been learnt of each as its statements are rewritten."""

    def __init__(self, prior: Program, complaint: Callable[[str], str]) -> None:
        self._prior = prior
        self._flow = Flow(prior, ())
        self._types = Types(prior, complaint)
        everything = syntax.walk(prior.statements())
        self._fresh = Namer(word for s in everything for word in (s.text, *s.reads(), *s.calls()))
        self._terms = Terms(prior, self._types, self._fresh)
        self._specs = {k: self._types.globals[k] for k in prior.find_declarations("parameters")}
        self._weights = {k: name(self._fresh(f"{k}_weight")) for k in self._specs}
        self._switches = self._fresh("is_counted")
        self._stated: set[str] = set()  # the parameters that have a density or a formula
        self._by_hand: set[str] = set()
        self._joint = {k for k, spec in self._specs.items() if spec.base not in _PLAIN}
        self._needs = {
            k: self._flow.parameters(*spec.expressions()) for k, spec in self._specs.items()
        }

    def write(self) -> Normalised:
        """Return the normalised prior, or raise if it cannot be read."""
        model = self._write_model()
        weights = [
            Stmt("declare", self._weights[k].text, type=spec.drop_constraints())
            for k, spec in self._specs.items()
        ]
        parameters = (*self._prior.block("parameters"), *weights)
        derived = slicing.only(
            self._prior.block("transformed data"), [], slicing.reads((*parameters, *model))
        )
        data = slicing.only(
            self._prior.block("data"), [], slicing.reads((*derived, *parameters, *model))
        )
        switches = Stmt(
            "declare", self._switches, type=TypeSpec("int", (number(len(self._specs)),))
        )
        blocks = {
            "data": (*data, switches),
            "transformed data": derived,
            "parameters": parameters,
            "model": model,
        }
        program = Program((*self._prior.functions, *self._terms.functions()), blocks)
        series = frozenset(k for k, needed in self._needs.items() if k in needed) - self._joint
        return Normalised(
            program,
            self._switches,
            self._sort_generations(series),
            frozenset(self._joint),
            frozenset(self._by_hand),
            series,
        )

    def _write_model(self) -> Body:
        """Return the model block, with every density normalised, weighted and behind a switch."""
        derived = self._prior.block("transformed parameters")
        body = (*syntax.drop_constraints(derived), *self._prior.block("model"))
        scopes = self._types.scopes(body)
        replacements: dict[Stmt, Body] = {}
        for stmt, parents in syntax.walk_with_parents(body):
            calls = stmt.calls()
            hides_density = any(function.endswith(("_lp", "_jacobian")) for function in calls)
            if calls & {"reject", "fatal_error"} or hides_density:
                raise _Unreadable
            densities = [
                (family, args)
                for family, args in stmt.densities()
                if self._flow.parameters(args[0])
            ]
            conditions = (expr for parent in parents for expr in parent.exprs)
            if densities and self._flow.parameters(*conditions):
                raise _Unreadable
            if densities or stmt.kind in ("tilde", "target") or stmt.is_jacobian:
                replacement: Body = (dataclasses.replace(stmt, exprs=()),) if stmt.type else ()
                for family, args in densities:
                    replacement += self._write_density(stmt, family, args, scopes[stmt])
                replacements[stmt] = (*replacement, *self._write_formula(stmt, parents))
        if any(self._needs[k] for k in self._by_hand):
            raise _Unreadable
        uniform = [self._write_uniform(k) for k in self._specs if k not in self._stated]
        model = (*slicing.replace_statements(body, replacements), *uniform)
        return slicing.only(model, [s for s in syntax.walk(model) if s.kind == "target"])

    def _sort_generations(self, series: frozenset[str]) -> tuple[tuple[str, ...], ...]:
        """Return the parameters in groups, each of which depends on earlier ones alone."""
        sorter = graphlib.TopologicalSorter(
            {k: needed - ({k} & series) for k, needed in self._needs.items()}
        )
        generations = []
        sorter.prepare()
        while ready := sorter.get_ready():
            generations.append(tuple(k for k in self._specs if k in ready))
            sorter.done(*ready)
        return tuple(generations)

    def _write_density(self, stmt: Stmt, family: str, args: tuple[Expr, ...], scope: Scope) -> Body:
        """Return the statements that add one density, with its constants and its weights."""
        variate = args[0].bare()
        base = name(variates.base_of(variates.as_indexed(variate, self._specs) or variate))
        kinds = [self._types.of(arg, scope) for arg in args]
        if (
            base.text not in self._specs
            or self._prior.definitions(f"{family}_lpdf")
            or None in kinds
        ):
            raise _Unreadable
        spec = self._specs[base.text]
        kind, *others = filter(None, kinds)
        self._needs[base.text] |= self._flow.parameters(*args[1:], *stmt.bounds)
        self._stated.add(base.text)
        weights = variate.transform(syntax.substitute({base.text: self._weights[base.text]}))
        counted = _add_to_target(
            call("sum", self._terms.flat(weights, kind)) if kind.rank else weights
        )
        if family in _OF_WHOLES or family.startswith(_MULTIVARIATE):
            _require_joint_support(family, spec, kind, others)
            self._joint.add(base.text)
            return self._put_behind_switch(
                base.text, (counted, _add_to_target(call(f"{family}_lpdf", *args)))
            )
        are_shared = not any(other.rank for other in others)
        is_ordered = spec.base.endswith("ordered") and variate == base and are_shared
        if not (spec.base in _PLAIN or is_ordered) or not (kind.rank or are_shared):
            raise _Unreadable
        bounds = self._find_truncation(spec, family, stmt.bounds or (EMPTY, EMPTY))
        if family == "uniform" and are_shared:
            low, high = (
                given if bound == EMPTY else call(inner, given, bound)
                for inner, given, bound in zip(("fmax", "fmin"), args[1:], bounds, strict=True)
            )
            args, bounds = (variate, low, high), ()
        elif family not in distributions.SUPPORTS:
            raise _Unreadable
        truncation = () if set(bounds) == {EMPTY} else bounds
        piece = Piece(call(f"{family}_lpdf", *args), truncation)
        if is_ordered:
            orderings = call("lgamma", binary(call("size", variate), "+", number(1)))
            added = (
                counted,
                _add_to_target(orderings),
                *self._write_elements(piece, None, stmt, scope),
            )
        else:
            added = self._write_elements(piece, weights, stmt, scope)
        return self._put_behind_switch(base.text, added)

    def _write_formula(self, stmt: Stmt, parents: Body) -> Body:
        """Return the weighted form of a term such as `-log(sigma)`, or nothing for any other.

        Such a term is of one scalar parameter, and of nothing else that varies.
        """
        if stmt.kind != "target" or parents or any(stmt.densities()):
            return ()
        varying = stmt.reads() - self._prior.find_declarations("data", "transformed data").keys()
        if len(varying) != 1:
            return ()
        (parameter,) = varying
        spec = self._specs.get(parameter)
        if spec is None or spec.shape:
            return ()
        self._stated.add(parameter)
        self._by_hand.add(parameter)
        weighted = binary(self._weights[parameter], "*", stmt.exprs[0])
        return self._put_behind_switch(parameter, (_add_to_target(weighted),))

    def _write_elements(self, piece: Piece, weights: Expr | None, stmt: Stmt, scope: Scope) -> Body:
        """Return the statements that add each element's log density, times its weight if any."""
        kind = self._types.of(piece.expr.args[0], scope)
        assert kind is not None
        if not kind.rank:
            return (_add_to_target(binary(weights or number(1), "*", piece.whole)),)
        elements = self._terms.elements(piece, scope, stmt)
        if not elements:
            raise _Unreadable
        setup, term = elements.setup, elements.term
        if weights:
            setup += (holding(self._fresh("weights"), weights, kind, None),)
            term = binary(syntax.index(name(setup[-1].text), self._terms.counter), "*", term)
        every = syntax.span(number(1), elements.count)
        return (*setup, Stmt("for", self._terms.counter.text, (every,), (_add_to_target(term),)))

    def _put_behind_switch(self, parameter: str, body: Body) -> Body:
        """Return the body inside an `if` on the parameter's switch."""
        place = number(list(self._specs).index(parameter) + 1)
        return (Stmt("if", "", (syntax.index(name(self._switches), place),), body),)

    def _find_truncation(
        self, spec: TypeSpec, family: str, stated: tuple[Expr, ...]
    ) -> tuple[Expr, ...]:
        """Return the declared bounds that cut the distribution. `stated` are those in `T[, ]`."""
        declared = dict(spec.constraints)
        if spec.base == "positive_ordered":
            declared["lower"] = number(0)
        support = distributions.SUPPORTS.get(family, (None, None))
        bounds = []
        for key, edge, stated_bound in zip(("lower", "upper"), support, stated, strict=True):
            bound = declared.get(key, EMPTY)
            kind = self._types.of(bound, self._types.globals)
            if stated_bound not in (EMPTY, bound):
                raise _Unreadable
            if bound != EMPTY and (kind is None or kind.rank):
                raise _Unreadable
            bounds.append(EMPTY if edge is not None and bound.text == f"{edge:g}" else bound)
        return tuple(bounds)

    def _write_uniform(self, parameter: str) -> Stmt:
        """Return the density of a parameter with no statement, which is uniform if it can be."""
        spec, weights = self._specs[parameter], self._weights[parameter]
        count = (
            call("sum", self._terms.flat(weights, Type.of_declaration(spec)))
            if spec.shape
            else weights
        )
        bounds = dict(spec.constraints)
        if spec.base == "simplex":
            simplexes = binary(call("num_elements", weights), "%/%", spec.sizes[0])
            added = binary(count, "+", binary(simplexes, "*", call("lgamma", spec.sizes[0])))
        elif bounds.keys() >= {"lower", "upper"}:
            width = binary(bounds["upper"], "-", bounds["lower"])
            kind = self._types.of(width, self._types.globals)
            if not kind or kind.rank:
                raise _Unreadable
            added = binary(count, "*", Expr("prefix", "-", (call("log", width),)))
        else:  # improper, unless it has no elements
            added = binary(count, "*", number(0))
        return self._put_behind_switch(parameter, (_add_to_target(added),))[0]


def _require_joint_support(family: str, spec: TypeSpec, kind: Type, others: list[Type]) -> None:
    """Raise unless a multivariate density is given once, to a variate that has just its support.

    `kind` is the type of the variate, and `others` are those of the other arguments.
    """
    if family in _OF_WHOLES:
        is_whole = Type(kind.base) == Type(spec.plain_base)
        has_support = spec.base == _OF_WHOLES[family] and is_whole
    else:
        has_support = distributions.is_untruncated(spec, "normal")
    if not has_support or any(other.array_dims > kind.array_dims for other in others):
        raise _Unreadable


def _add_to_target(amount: Expr) -> Stmt:
    """Return the statement `target += amount`."""
    return Stmt("target", "", (amount,))
