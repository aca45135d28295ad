"""Find the form of the likelihood in which each observation's term can be told apart."""

from collections.abc import Collection
from dataclasses import dataclass

from slt_stan.language import syntax
from slt_stan.language.syntax import Body, Expr, Namer, Program
from slt_stan.language.types import Types
from slt_stan.split import census, slicing, unfolding
from slt_stan.split.census import Census
from slt_stan.split.flow import Flow
from slt_stan.split.observations import Layout, Observations
from slt_stan.split.roles import Split, summarise
from slt_stan.split.terms import Terms, with_constants


@dataclass(frozen=True)
class Reading:
    """What the text says of the observations. `models/user/rows.py` measures it."""

    layout: Layout
    census: Census


@dataclass(frozen=True)
class Pointwise:
    observed: Reading
    # Where the terms follow containers that are made from the observed variables, and are not as
    # long. Only a measurement can tell whether those are copies of observations.
    copies: Reading | None = None
    count: Expr | None = None  # of the terms, if there are any
    body: Body = ()  # adds each term to its entry


@dataclass(frozen=True)
class _Form:
    program: Program
    flow: Flow
    split: Split
    seen: Observations


def find(
    program: Program,
    observed: Collection[str],
    flow: Flow,
    split: Split,
    types: Types,
    terms: Terms,
    fresh: Namer,
    log_lik: Expr,
    *,
    unfolds: bool,
) -> Pointwise:
    def form(changed: Program, copies: Collection[str] = ()) -> _Form:
        own = Flow(changed, observed, flow.sizes, copies)
        found = Split(unfolding.added(changed.block("model")), (), summarise(own))
        seen = Observations(changed, observed, own, found, types, terms, copies)
        return _Form(changed, own, found, seen)

    def reading(of: _Form) -> Reading:
        helped = Program((*of.program.functions, *terms.functions()), of.program.blocks)
        counter = census.take(helped, of.flow, of.split, types, terms, of.seen, fresh)
        return Reading(of.seen.layout, counter)

    def written(of: _Form, first: Reading, copies: Reading | None = None) -> Pointwise:
        body, likelihood = of.program.block("model"), of.split.likelihood
        each = slicing.rebuilt(
            body,
            slicing.needed_by(body, likelihood),
            lambda stmt: of.seen.add_each(log_lik, stmt) if stmt in likelihood else None,
        )
        whole = tuple(stmt.transformed(with_constants) for stmt in each)
        return Pointwise(first, copies, of.seen.count(), whole)

    plain = _Form(program, flow, split, Observations(program, observed, flow, split, types, terms))
    if not plain.seen.layout.why_no_terms:
        return written(plain, reading(plain))
    if not unfolds:
        return Pointwise(reading(plain))
    alone = program.with_blocks({"model": slicing.only(program.block("model"), split.likelihood)})
    forms = [form(alone)]
    for changed in unfolding.unfolded(program, split.likelihood, types, terms, fresh):
        forms.append(last := form(changed))
        if not last.seen.layout.why_no_terms:
            return written(last, reading(last))
    for each in forms:
        if copies := _copies(each, observed, types):
            last = form(each.program, copies)
            if not last.seen.layout.why_no_terms:
                return written(last, reading(plain), reading(last))
    return Pointwise(reading(plain))


def _copies(form: _Form, observed: Collection[str], types: Types) -> list[str]:
    """The containers that stand as variates, come from the observed, and have a fixed size."""
    scopes, found = types.scopes(form.program.block("model")), list[str]()
    for stmt in form.split.likelihood:
        for _, (variate, *_) in stmt.densities():
            for word in sorted(variate.names() - set(observed)):
                spec, held = scopes[stmt].get(word), form.flow.ever.get(word)
                is_fixed = spec and all(
                    size != syntax.EMPTY and size.names() <= set(_data(form.program))
                    for size in spec.shape
                )
                if spec and spec.shape and is_fixed and held and held.observed:
                    found.append(word)
    return list(dict.fromkeys(found))


def _data(program: Program) -> Collection[str]:
    return program.declared("data", "transformed data")
