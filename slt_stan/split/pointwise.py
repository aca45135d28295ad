"""Find the form of the likelihood in which each observation's term can be told apart."""

from collections.abc import Collection
from dataclasses import dataclass

from slt_stan.language import syntax
from slt_stan.language.syntax import Body, Expr, Namer, Program
from slt_stan.language.types import Types
from slt_stan.split import census, sharing, slicing, unfolding
from slt_stan.split.census import Census
from slt_stan.split.flow import Flow
from slt_stan.split.observations import Layout, Observations
from slt_stan.split.roles import Split, summarise
from slt_stan.split.terms import Terms, with_constants


@dataclass(frozen=True)
class Reading:
    """What the text says of the observations. `program/rows.py` measures it."""

    layout: Layout
    census: Census


@dataclass(frozen=True)
class Pointwise:
    """The code that gives each observation's term, with the readings that it rests on."""

    observed: Reading
    # Where the terms follow containers that are made from the observed variables, and are not as
    # long. Only a measurement can tell whether those are copies of observations.
    copies: Reading | None = None
    count: Expr | None = None  # of the terms, if there are any
    body: Body = ()  # adds each term to its entry


@dataclass(frozen=True)
class _Form:
    """One way of writing the likelihood, with its analysis."""

    program: Program
    flow: Flow
    split: Split
    observations: Observations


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
    """Return the pointwise terms of the first form of the likelihood that shows them.

    The program is tried as it is. If `unfolds`, it is then unfolded layer by layer. Next, a
    term that is their count times one expression is shared among the observations. At last
    copies of the observed variables may stand for them.
    """

    def analyse(changed: Program, copies: Collection[str] = (), *, shares: bool = False) -> _Form:
        """Return the form of a program whose model block is all likelihood."""
        new_flow = Flow(changed, observed, flow.sizes, copies)
        new_split = Split(
            unfolding.find_increments(changed.block("model")), (), summarise(new_flow)
        )
        writer = terms
        if shares:
            writer = terms.sharing(sharing.Finder(changed, observed, new_flow, types).find)
        observations = Observations(changed, observed, new_flow, new_split, types, writer, copies)
        return _Form(changed, new_flow, new_split, observations)

    def read(form: _Form) -> Reading:
        """Return the form's layout and census."""
        with_helpers = Program((*form.program.functions, *terms.functions()), form.program.blocks)
        counter = census.take(
            with_helpers, form.flow, form.split, types, terms, form.observations, fresh
        )
        return Reading(form.observations.layout, counter)

    def write(form: _Form, first: Reading, copies: Reading | None = None) -> Pointwise:
        """Return the form's pointwise terms, with all their constants."""
        body = form.program.block("model")
        likelihood = form.split.likelihood
        adding = slicing.rebuilt(
            body,
            slicing.needed_by(body, likelihood),
            lambda stmt: form.observations.add_each(log_lik, stmt) if stmt in likelihood else None,
        )
        whole = tuple(stmt.transform(with_constants) for stmt in adding)
        return Pointwise(first, copies, form.observations.count(), whole)

    plain = _Form(program, flow, split, Observations(program, observed, flow, split, types, terms))
    if not plain.observations.layout.why_no_terms:
        return write(plain, read(plain))
    if not unfolds:
        return Pointwise(read(plain))
    alone = program.with_blocks({"model": slicing.only(program.block("model"), split.likelihood)})
    forms = [analyse(alone)]
    for changed in unfolding.unfold(program, split.likelihood, types, terms, fresh):
        last = analyse(changed)
        forms.append(last)
        if not last.observations.layout.why_no_terms:
            return write(last, read(last))
    for form in forms:
        last = analyse(form.program, shares=True)
        if not last.observations.layout.why_no_terms:
            return write(last, read(last))
    for form in forms:
        copies = _find_copies(form, observed, types)
        if copies:
            last = analyse(form.program, copies)
            if not last.observations.layout.why_no_terms:
                return write(last, read(plain), read(last))
    return Pointwise(read(plain))


def _find_copies(form: _Form, observed: Collection[str], types: Types) -> list[str]:
    """Return the containers that are variates, come from the observed, and have a fixed size."""
    scopes = types.scopes(form.program.block("model"))
    data = set(form.program.find_declarations("data", "transformed data"))
    copies = []
    for stmt in form.split.likelihood:
        for _, (variate, *_) in stmt.densities():
            for variable in sorted(variate.names() - set(observed)):
                spec = scopes[stmt].get(variable)
                held = form.flow.ever.get(variable)
                if not (spec and spec.shape and held and held.observed):
                    continue
                if all(size != syntax.EMPTY and size.names() <= data for size in spec.shape):
                    copies.append(variable)
    return list(dict.fromkeys(copies))
