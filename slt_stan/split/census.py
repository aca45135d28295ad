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
    """The counting program, or the reason that there can be no count.

    Its variable `result` has three values for each observation, then one more. They are the largest
    weight of a density of it; the smallest that is not zero; and 1 if a term with no weight has it.
    The last counts the terms that could not be traced to an observation.
    """

    text: str = ""  # empty if each observation plainly counts once
    result: str = ""
    why_no_n: str = ""
    hides_weights: bool = False


@dataclass(frozen=True)
class _Term:
    """One added term of the likelihood, as a sign and factors times a core."""

    stmt: Stmt
    site: Site | None
    core: Expr
    facts: Facts  # of the core
    factors: tuple[Expr, ...]  # those that hold no parameter
    is_subtracted: bool

    @property
    def is_use(self) -> bool:
        """Whether it is a further use of an observation, as a truncation or a constant is not."""
        if self.facts.has(Trait.LIKELIHOOD):
            return True
        is_truncation = self.facts.has(Trait.DENSITY) and self.is_subtracted
        return bool(self.facts.parameters) and not is_truncation


def take(
    program: Program,
    flow: Flow,
    split: Split,
    types: Types,
    terms: Terms,
    observations: Observations,
    fresh: Namer,
) -> Census:
    """Return the census of a split program."""
    return _Writer(program, flow, split, types, terms, observations, fresh).write()


class _Writer:
    """The likelihood's terms, and the means to write a program that counts them."""

    def __init__(
        self,
        program: Program,
        flow: Flow,
        split: Split,
        types: Types,
        terms: Terms,
        observations: Observations,
        fresh: Namer,
    ) -> None:
        self._program, self._flow, self._split, self._types = program, flow, split, types
        self._observations, self._fresh = observations, fresh
        self._counter = terms.counter
        self._scopes = types.scopes(program.block("model"))
        self._parents = dict(syntax.walk_with_parents(program.block("model")))
        self._most, self._least, self._plain, self._untraced = (
            name(fresh(word)) for word in ("most", "least", "plain", "untraced")
        )
        all_terms = [
            self._read_term(stmt, piece, site)
            for stmt, sites in observations.sites.items()
            for piece, site in sites
        ]
        self._terms = [term for term in all_terms if term.is_use] or all_terms
        self._weights = {
            factor
            for term in self._terms
            if term.facts.has(Trait.DENSITY)
            for factor in term.factors
        }

    def write(self) -> Census:
        """Return the census, which has a program only if the count is neither plain nor hidden."""
        for term in self._terms:
            where = f"The likelihood at {term.stmt.origin} (`{headline(term.stmt)}`)"
            if term.facts.has(Trait.WEIGHTED):
                why = f"{where} has weights, which may stand for repeated observations."
                return Census(why_no_n=why, hides_weights=True)
            if self._adds_observations(term):
                return Census(why_no_n=f"{where} may stand for more observations than it mentions.")
        covered = {
            self._observations.slots_of(term.site.variable)
            for term in self._terms
            if term.site and self._observations.covers_its_group(term.site, term.stmt)
        }
        is_whole = len(covered) == len(self._observations.layout.groups)
        # Only the program can tell the length of a copy.
        is_sized = all(
            name in self._program.find_declarations("data")
            for name, _ in self._observations.layout.groups
        )
        if is_whole and is_sized and not self._weights:
            return Census()
        return self._write_program()

    def _read_term(self, stmt: Stmt, piece: Piece, site: Site | None) -> _Term:
        """Return the piece with its signs, and its factors that hold no parameter, peeled off."""
        factors = []
        signs = 0
        core = piece.finish(piece.expr)
        while True:
            core = core.bare()
            if core.kind == "prefix" and core.text == "-":
                signs += 1
                core = core.args[0]
            elif core.kind == "call" and core.text == "sum" and site and site.elements:
                core = core.args[0]
            elif core.kind == "binary" and (pair := self._split_factor(core, stmt, site)):
                factor, core = pair
                signs += sum(node.kind == "prefix" and node.text == "-" for node in factor.walk())
                factors.append(factor)
            else:
                return _Term(
                    stmt, site, core, self._find_facts(core), tuple(factors), signs % 2 == 1
                )

    def _split_factor(self, core: Expr, stmt: Stmt, site: Site | None) -> tuple[Expr, Expr] | None:
        """Return a factor of a product or quotient that holds no parameter, and the rest."""
        is_quotient = core.text in ("/", "./")
        if not is_quotient and core.text not in ("*", ".*"):
            return None
        left, right = core.args
        candidates = [(right, left)] if is_quotient else [(right, left), (left, right)]
        for factor, rest in candidates:
            facts = self._find_facts(factor)
            kind = self._types.of(factor, self._scopes[stmt])
            if facts.parameters or facts.has(Trait.DENSITY) or kind is None:
                continue
            if kind.rank:
                if not (site and site.elements and core.text[0] == "."):
                    continue
                factor = syntax.index(factor, self._counter)
            if is_quotient:
                return binary(Expr("literal", "1.0"), "/", factor), rest
            return factor.bare(), rest
        return None

    def _adds_observations(self, term: _Term) -> bool:
        """Tell whether it stands for unlisted observations, as `m * normal_lccdf(...)` does."""
        if term.site or term.facts.sources or not term.facts.parameters:
            return False
        given = {word for factor in term.factors for word in self._find_facts(factor).data}
        integers = {word for word in given - {"a size"} if self._types.globals[word].base == "int"}
        return term.facts.has(Trait.DENSITY) or bool(integers - self._flow.counts)

    def _write_program(self) -> Census:
        """Return the census with its program, or with none if the marks need the parameters."""
        marks: dict[Stmt, Body] = dict.fromkeys(self._split.effects, ())
        for term in self._terms:
            marks[term.stmt] += tuple(self._write_marks(term))
        totals = [self._most, self._least, self._plain, self._untraced]
        wanted = {total.text for total in totals}
        marked = slicing.replace_statements(self._program.block("model"), marks)
        model = slicing.only(self._take_both_branches(marked), [], wanted)
        if any(self._find_facts(e).parameters for s in syntax.walk(model) for e in s.exprs):
            return Census()
        # Only their sizes are asked for.
        varying = self._program.find_declarations("parameters", "transformed parameters")
        used = slicing.reads(model)
        shells = [dataclasses.replace(s, exprs=()) for key, s in varying.items() if key in used]
        count = self._observations.count()
        derived = (
            *self._program.block("transformed data"),
            _declare_total(self._most, count, number(0)),
            _declare_total(self._least, count, call("positive_infinity")),
            _declare_total(self._plain, count, number(0)),
            _declare_total(self._untraced, _ONE, number(0)),
            Stmt("block", body=(*syntax.drop_constraints(tuple(shells)), *model)),
        )
        derived = slicing.only(derived, [], wanted)
        joined = totals[0]
        for total in totals[1:]:
            joined = call("append_row", joined, total)
        length = binary(binary(number(3), "*", count), "+", _ONE)
        result = _declare_vector(self._fresh("census"), length, joined)
        blocks = {
            "data": slicing.only(self._program.block("data"), [], slicing.reads(derived)),
            "transformed data": derived,
            "parameters": (Stmt("declare", self._fresh("nothing"), type=TypeSpec("real")),),
            "generated quantities": (result,),
        }
        return Census(text_of(Program(self._program.functions, blocks)), result.text)

    def _write_marks(self, term: _Term) -> Iterator[Stmt]:
        """Yield the statements that record the term's weight against its observations."""
        is_density = term.facts.has(Trait.DENSITY)
        site = term.site
        factors = [factor for factor in term.factors if factor in self._weights]
        weight: Expr = Expr("literal", "1.0")
        for factor in factors:
            weight = binary(weight, "*", factor)

        def mark(slot: Expr) -> Body:
            most, least, plain = (
                syntax.index(v, slot) for v in (self._most, self._least, self._plain)
            )
            if not is_density and not factors:
                return (_assign(plain, _ONE),)
            is_looked_up = any(self._is_look_up(node, term) for node in slot.walk())
            if is_looked_up and term.facts.has(Trait.NORMALISED):  # an index may repeat
                return (Stmt("assign", "+=", (most, weight)),)
            lower = (_assign(least, call("fmin", least, weight)),)
            is_nonzero = binary(weight, "!=", number(0))
            return _assign(most, call("fmax", most, weight)), Stmt("if", "", (is_nonzero,), lower)

        if site and site.length:
            yield self._write_loop(
                syntax.span(_ONE, site.length), mark(self._observations.slot(site))
            )
        elif site:
            yield from mark(self._observations.slot(site))
        elif count := self._count_untraced(term):
            yield Stmt(
                "assign", "+=", (syntax.index(self._untraced, _ONE), binary(weight, "*", count))
            )
        else:
            effect = self._split.effects[term.stmt]
            for variable in sorted((effect.value | effect.control).sources):
                if slots := self._observations.slots_of(variable):
                    yield self._write_loop(slots, mark(self._counter))

    def _is_look_up(self, node: Expr, term: _Term) -> bool:
        """Tell whether this is an index read from the data, in the variate of a plain density."""
        site = term.site
        if term.core.kind != "call" or not site:
            return False
        is_variate = site.variable in term.core.args[0].names()
        return node.kind == "index" and is_variate and len(site.position) == 1

    def _count_untraced(self, term: _Term) -> Expr | None:
        """Return the size of a variate computed from the observed, such as residuals from lags."""
        if not term.core.text.endswith(syntax.DENSITY_SUFFIXES):
            return None
        variate = term.core.args[0].bare()
        scope = self._scopes[term.stmt]
        facts = self._find_facts(variate)
        kind = self._types.of(variate, scope)
        if not facts.observed or kind is None:
            return None
        if not kind.rank:
            is_in_loop = any(parent.kind in ("for", "while") for parent in self._parents[term.stmt])
            return _ONE if is_in_loop else None
        is_computed = variate.kind == "name" and variate.text not in facts.observed
        return scope[variate.text].shape[0] if is_computed else None

    def _take_both_branches(self, body: Body) -> Body:
        """Return the body with both sides run, of each branch that the parameters decide."""
        result: list[Stmt] = []
        for stmt in body:
            sides = self._take_both_branches(stmt.body), self._take_both_branches(stmt.otherwise)
            jumps = any(inner.kind == "jump" for inner in syntax.walk([stmt]))
            if stmt.kind == "if" and not jumps and self._find_facts(stmt.exprs[0]).parameters:
                result += [Stmt("block", body=side) for side in sides]
            else:
                result.append(dataclasses.replace(stmt, body=sides[0], otherwise=sides[1]))
        return tuple(result)

    def _write_loop(self, head: Expr, body: Body) -> Stmt:
        """Return a loop of the element counter over the range `head`."""
        return Stmt("for", self._counter.text, (head,), body)

    def _find_facts(self, expr: Expr) -> Facts:
        """Return the facts of an expression, given all that its variables ever hold."""
        return self._flow.value(expr, self._flow.ever)


def _assign(target: Expr, value: Expr) -> Stmt:
    """Return the statement `target = value`."""
    return Stmt("assign", "=", (target, value))


def _declare_total(total: Expr, size: Expr, start: Expr) -> Stmt:
    """Return the declaration of a vector whose elements all begin at `start`."""
    return _declare_vector(total.text, size, call("rep_vector", start, size))


def _declare_vector(variable: str, size: Expr, value: Expr) -> Stmt:
    """Return the statement `vector[size] variable = value`."""
    return Stmt("declare", variable, (value,), type=TypeSpec("vector", (), (size,)))
