"""A program that counts, from the data alone, how often the likelihood uses each observation.

It is the model block with every term replaced by a mark, run as transformed data.
"""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

from slt_stan.language import syntax
from slt_stan.language.printer import headline, text_of
from slt_stan.language.syntax import (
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
from slt_stan.language.types import Types
from slt_stan.split import slicing
from slt_stan.split.facts import Facts, Trait
from slt_stan.split.flow import Flow
from slt_stan.split.observations import Observations, Site
from slt_stan.split.roles import Split
from slt_stan.split.terms import Piece, Terms

_ONE = number(1)


@dataclass(frozen=True)
class Census:
    """The program gives `result`: three values for each observation, then one more.

    They are the largest weight of a density of it; the smallest that is not zero; and 1 if a term
    with no weight has it. The last counts the terms that could not be traced to an observation.
    """

    text: str = ""  # empty if each observation plainly counts once
    result: str = ""
    why_no_n: str = ""
    hides_weights: bool = False


@dataclass(frozen=True)
class _Term:
    stmt: Stmt
    site: Site | None
    core: Expr
    facts: Facts  # of the core
    factors: tuple[Expr, ...]  # those that hold no parameter
    is_subtracted: bool


def take(
    program: Program,
    flow: Flow,
    split: Split,
    types: Types,
    terms: Terms,
    seen: Observations,
    fresh: Namer,
) -> Census:
    return _Writer(program, flow, split, types, terms, seen, fresh).census()


class _Writer:
    def __init__(
        self,
        program: Program,
        flow: Flow,
        split: Split,
        types: Types,
        terms: Terms,
        seen: Observations,
        fresh: Namer,
    ) -> None:
        self._program, self._flow, self._split, self._types = program, flow, split, types
        self._seen, self._fresh, self._counter = seen, fresh, terms.counter
        self._scopes = types.scopes(program.block("model"))
        self._parents = dict(syntax.walk_with_parents(program.block("model")))
        self._most, self._least, self._plain, self._untraced = (
            name(fresh(word)) for word in ("most", "least", "plain", "untraced")
        )
        self._all = [
            self._term(stmt, piece, site) for stmt, own in seen.sites.items() for piece, site in own
        ]
        # A truncation or a constant is no further use of an observation.
        self._terms = [
            term
            for term in self._all
            if term.facts.has(Trait.LIKELIHOOD)
            or (
                term.facts.parameters and not (term.facts.has(Trait.DENSITY) and term.is_subtracted)
            )
        ] or self._all
        self._weights = {
            factor
            for term in self._terms
            if term.facts.has(Trait.DENSITY)
            for factor in term.factors
        }

    def census(self) -> Census:
        for term in self._terms:
            where = f"The likelihood at {term.stmt.origin} (`{headline(term.stmt)}`)"
            if term.facts.has(Trait.WEIGHTED):
                why = f"{where} has weights, which may stand for repeated observations."
                return Census(why_no_n=why, hides_weights=True)
            if self._adds_observations(term):
                return Census(why_no_n=f"{where} may stand for more observations than it mentions.")
        covered = {
            self._seen.slots_of(term.site.variable)
            for term in self._terms
            if term.site and self._seen.covers_its_group(term.site, term.stmt)
        }
        is_whole = len(covered) == len(self._seen.layout.groups)
        # Only the program can tell the length of a copy.
        is_sized = all(
            name in self._program.declared("data") for name, _ in self._seen.layout.groups
        )
        return Census() if is_whole and is_sized and not self._weights else self._written()

    def _term(self, stmt: Stmt, piece: Piece, site: Site | None) -> _Term:
        factors, signs, core = [], 0, piece.finish(piece.expr)
        while True:
            core = core.bare()
            if core.kind == "prefix" and core.text == "-":
                signs, core = signs + 1, core.args[0]
            elif core.kind == "call" and core.text == "sum" and site and site.elements:
                core = core.args[0]
            elif core.kind == "binary" and (pair := self._factor_and_rest(core, stmt, site)):
                factor, core = pair
                signs += sum(node.kind == "prefix" and node.text == "-" for node in factor.walk())
                factors.append(factor)
            else:
                return _Term(stmt, site, core, self._facts(core), tuple(factors), signs % 2 == 1)

    def _factor_and_rest(
        self, core: Expr, stmt: Stmt, site: Site | None
    ) -> tuple[Expr, Expr] | None:
        orders = {"*": 2, ".*": 2, "/": 1, "./": 1}.get(core.text, 0)
        for factor, rest in (core.args[::-1], core.args)[:orders]:
            facts, kind = self._facts(factor), self._types.of(factor, self._scopes[stmt])
            if facts.parameters or facts.has(Trait.DENSITY) or kind is None:
                continue
            if kind.rank:
                if not (site and site.elements and core.text[0] == "."):
                    continue
                factor = syntax.index(factor, self._counter)
            return (
                binary(Expr("literal", "1.0"), "/", factor) if orders == 1 else factor.bare()
            ), rest
        return None

    def _adds_observations(self, term: _Term) -> bool:
        """As `n_censored * normal_lccdf(limit | mu, sigma)` does."""
        if term.site or term.facts.sources or not term.facts.parameters:
            return False
        given = {word for factor in term.factors for word in self._facts(factor).data}
        whole = {word for word in given - {"a size"} if self._types.globals[word].base == "int"}
        return term.facts.has(Trait.DENSITY) or bool(whole - self._flow.counts)

    def _written(self) -> Census:
        marks: dict[Stmt, Body] = dict.fromkeys(self._split.effects, ())
        for term in self._terms:
            marks[term.stmt] += tuple(self._marks(term))
        totals = [self._most, self._least, self._plain, self._untraced]
        wanted = {total.text for total in totals}
        model = slicing.only(
            self._either_way(slicing.replaced(self._program.block("model"), marks)), [], wanted
        )
        if any(self._facts(e).parameters for s in syntax.walk(model) for e in s.exprs):
            return Census()
        # Only their sizes are asked for.
        varying = self._program.declared("parameters", "transformed parameters")
        used = slicing.reads(model)
        shells = [dataclasses.replace(s, exprs=()) for key, s in varying.items() if key in used]
        count = self._seen.count()
        starts = [number(0), call("positive_infinity"), number(0), number(0)]
        derived = (
            *self._program.block("transformed data"),
            *(
                _vector(total.text, size, call("rep_vector", start, size))
                for total, size, start in zip(
                    totals, [count, count, count, _ONE], starts, strict=True
                )
            ),
            Stmt("block", body=(*syntax.unconstrained(tuple(shells)), *model)),
        )
        derived = slicing.only(derived, [], wanted)
        joined = totals[0]
        for total in totals[1:]:
            joined = call("append_row", joined, total)
        result = _vector(
            self._fresh("census"), binary(binary(number(3), "*", count), "+", _ONE), joined
        )
        blocks = {
            "data": slicing.only(self._program.block("data"), [], slicing.reads(derived)),
            "transformed data": derived,
            "parameters": (Stmt("declare", self._fresh("nothing"), type=TypeSpec("real")),),
            "generated quantities": (result,),
        }
        return Census(text_of(Program(self._program.functions, blocks)), result.text)

    def _marks(self, term: _Term) -> Iterator[Stmt]:
        is_density, site = term.facts.has(Trait.DENSITY), term.site
        factors = [factor for factor in term.factors if factor in self._weights]
        weight: Expr = Expr("literal", "1.0")
        for factor in factors:
            weight = binary(weight, "*", factor)

        def mark(slot: Expr) -> Body:
            most, least, plain = (
                syntax.index(v, slot) for v in (self._most, self._least, self._plain)
            )
            if not is_density and not factors:
                return (_set(plain, _ONE),)
            is_looked_up = any(self._is_look_up(node, term) for node in slot.walk())
            if is_looked_up and term.facts.has(Trait.NORMALISED):  # an index may repeat
                return (Stmt("assign", "+=", (most, weight)),)
            lower = (_set(least, call("fmin", least, weight)),)
            return _set(most, call("fmax", most, weight)), Stmt("if", "", (weight_is_set,), lower)

        weight_is_set = binary(weight, "!=", number(0))
        if site and site.length:
            yield self._loop(syntax.span(_ONE, site.length), mark(self._seen.slot(site)))
        elif site:
            yield from mark(self._seen.slot(site))
        elif count := self._untraced_count(term):
            yield Stmt(
                "assign", "+=", (syntax.index(self._untraced, _ONE), binary(weight, "*", count))
            )
        else:
            effect = self._split.effects[term.stmt]
            for variable in sorted((effect.value | effect.control).sources):
                if slots := self._seen.slots_of(variable):
                    yield self._loop(slots, mark(self._counter))

    def _is_look_up(self, node: Expr, term: _Term) -> bool:
        """An index that is itself read from the data, in the variate of a plain density."""
        site = term.site
        is_own = term.core.kind == "call" and site and site.variable in term.core.args[0].names()
        return bool(node.kind == "index" and is_own and site and len(site.position) == 1)

    def _untraced_count(self, term: _Term) -> Expr | None:
        """Of a density of values computed from the observed, such as residuals from lags."""
        if not term.core.text.endswith(syntax.DENSITY_SUFFIXES):
            return None
        variate, scope = term.core.args[0].bare(), self._scopes[term.stmt]
        facts, kind = self._facts(variate), self._types.of(variate, scope)
        if not facts.observed or kind is None:
            return None
        if not kind.rank:
            return (
                _ONE if any(p.kind in ("for", "while") for p in self._parents[term.stmt]) else None
            )
        is_computed = variate.kind == "name" and variate.text not in facts.observed
        return scope[variate.text].shape[0] if is_computed else None

    def _either_way(self, body: Body) -> Body:
        """Both sides of a branch that the parameters decide."""
        result: list[Stmt] = []
        for stmt in body:
            sides = self._either_way(stmt.body), self._either_way(stmt.otherwise)
            jumps = any(inner.kind == "jump" for inner in syntax.walk([stmt]))
            if stmt.kind == "if" and not jumps and self._facts(stmt.exprs[0]).parameters:
                result += [Stmt("block", body=side) for side in sides]
            else:
                result.append(dataclasses.replace(stmt, body=sides[0], otherwise=sides[1]))
        return tuple(result)

    def _loop(self, head: Expr, body: Body) -> Stmt:
        return Stmt("for", self._counter.text, (head,), body)

    def _facts(self, expr: Expr) -> Facts:
        return self._flow.value(expr, self._flow.ever)


def _set(target: Expr, value: Expr) -> Stmt:
    return Stmt("assign", "=", (target, value))


def _vector(variable: str, size: Expr, value: Expr) -> Stmt:
    return Stmt("declare", variable, (value,), type=TypeSpec("vector", (), (size,)))
