"""Write the tempered program."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from slt_stan.language import printer, syntax
from slt_stan.language.parser import parse
from slt_stan.language.syntax import (
    Body,
    Expr,
    Namer,
    Origin,
    Program,
    Stmt,
    TypeSpec,
    binary,
    call,
    name,
    number,
)
from slt_stan.language.tokens import Token
from slt_stan.language.types import Type, Types
from slt_stan.results import InputError
from slt_stan.split import cautions, slicing
from slt_stan.split.cautions import Cautions
from slt_stan.split.expand import expanded
from slt_stan.split.flow import Flow
from slt_stan.split.observations import Layout, Observations
from slt_stan.split.roles import Split, refusal, split, summarise
from slt_stan.split.terms import Terms, increment, with_constants

GENERATED = "generated quantities"


@dataclass(frozen=True)
class Names:
    """What the tempered program calls its additions."""

    inv_temp: str
    total: str
    log_lik: str
    keep_log_lik: str
    keep_generated: str


@dataclass(frozen=True)
class Tempered:
    text: str
    origins: tuple[Origin | None, ...]  # of each line of the text
    original: Program
    names: Names
    likelihood: Body
    prior: Body
    layout: Layout
    cautions: Cautions


def temper(
    tokens: Sequence[Token],
    observed: Sequence[str],
    complaint: Callable[[str], str],
    *,
    forced: Mapping[int, str],
    log_lik: str | None = None,
    inv_temp: str | None = None,
) -> Tempered:
    """`log_lik` names the user's own pointwise terms, and `inv_temp` their own tempering."""
    original = parse(tokens)
    data = original.declared("data")
    for wanted in [*observed, *filter(None, [inv_temp])]:
        if wanted not in data:
            raise InputError(
                f"{wanted!r} is not in the data block, which declares "
                f"{', '.join(data) or 'nothing'}."
            )
    fresh = Namer(token.text for token in tokens)
    wishes = ("total_log_lik", "log_lik", "keep_log_lik", "keep_generated")
    names = Names(inv_temp or fresh("inv_temp"), *map(fresh, wishes))
    types = Types(original, complaint)
    program = original if log_lik else expanded(original, types, fresh)
    flow = Flow(program, observed)
    terms = Terms(program, types, fresh)
    if log_lik:
        parts = _from_own_log_lik(program, flow, terms, names, log_lik, bool(inv_temp))
    else:
        parts = _from_split(program, observed, flow, types, terms, names, forced)
    switches = [names.keep_log_lik, names.keep_generated]
    additions = [Stmt("declare", switch, type=_bounded("int", 0, 1)) for switch in switches]
    if not inv_temp:
        additions.insert(0, Stmt("declare", names.inv_temp, type=_bounded("real", 0)))
    blocks = {
        **program.blocks,
        "data": (*program.block("data"), Stmt("comment", "Added for tempering."), *additions),
        "model": parts.model,
        GENERATED: (
            *parts.records,
            *_optional(program.block(GENERATED), name(names.keep_generated)),
        ),
    }
    text, origins = zip(*printer.lines(Program(program.functions, blocks)), strict=True)
    found = cautions.examine(
        program, flow, parts.split.effects, parts.split.likelihood, parts.split.prior
    )
    return Tempered(
        "\n".join(text) + "\n",
        origins,
        original,
        names,
        parts.split.likelihood,
        parts.split.prior,
        parts.layout,
        found,
    )


@dataclass(frozen=True)
class _Parts:
    model: Body
    records: Body  # the start of generated quantities
    split: Split
    layout: Layout


def _from_split(
    program: Program,
    observed: Sequence[str],
    flow: Flow,
    types: Types,
    terms: Terms,
    names: Names,
    forced: Mapping[int, str],
) -> _Parts:
    body, found = program.block("model"), split(program, flow, forced)
    scopes = types.scopes(body)
    # A check such as reject goes with the likelihood if the observed data can trigger it.
    checks = {
        s: bool((e.value | e.control).sources)
        for s, e in found.effects.items()
        if s.kind == "call" and e.movable
    }
    with_prior = [
        s for s in syntax.walk(body) if s in found.prior or _calls_lp(s) or checks.get(s) is False
    ]
    with_likelihood = [
        s for s, sees in checks.items() if sees and not _calls_lp(s) and "print" not in s.calls()
    ]
    needed = slicing.needed_by(body, [*found.likelihood, *with_likelihood])
    for stmt in filter(_calls_lp, needed):
        raise refusal(
            stmt,
            "The likelihood needs the result of an _lp function, which only the model block may "
            "call. Move this to transformed parameters, or give the function another name.",
        )

    def likelihood(add: Callable[[Stmt], Body]) -> Body:
        rebuilt = slicing.rebuilt(body, needed, lambda s: add(s) if s in found.likelihood else None)
        return tuple(stmt.transformed(with_constants) for stmt in rebuilt)

    total, inv_temp = name(names.total), name(names.inv_temp)
    whole = likelihood(lambda stmt: terms.add_whole(total, stmt, scopes[stmt]))
    prior = slicing.rebuilt(body, slicing.needed_by(body, with_prior), lambda stmt: None)
    tempered = (_zero(names.total), *whole, Stmt("target", "", (binary(inv_temp, "*", total),)))
    model = (
        Stmt("comment", "The prior."),
        *_scoped(prior),
        Stmt(
            "comment",
            "The likelihood, with all its constants. At inv_temp = 0 it is left out, as it may "
            "be zero.",
        ),
        Stmt("if", "", (binary(inv_temp, ">", number(0)),), tempered),
    )
    seen = Observations(program, observed, flow, found, types, terms)
    records: Body = (
        Stmt("comment", "The untempered log likelihood."),
        _zero(names.total),
        *_scoped(whole),
    )
    if not seen.layout.why_no_terms:
        each = likelihood(lambda stmt: seen.add_each(name(names.log_lik), stmt))
        records += (
            _log_lik_declaration(names, seen.count()),
            Stmt("if", "", (name(names.keep_log_lik),), each),
        )
    return _Parts(model, records, found, seen.layout)


def _from_own_log_lik(
    program: Program, flow: Flow, terms: Terms, names: Names, own: str, is_tempered: bool
) -> _Parts:
    """The model block stays whole, and inv_temp - 1 times the user's log likelihood is added."""
    declared = program.declared("transformed parameters", GENERATED)
    if own not in declared or (spec := declared[own].type) is None:
        raise InputError(
            f"log_lik={own!r} is not declared in transformed parameters or generated quantities."
        )
    generated = program.block(GENERATED)
    needed = slicing.needed_by(generated, [], [own])
    for stmt in needed:
        if any(function.endswith("_rng") for function in stmt.calls()):
            raise refusal(stmt, f"{own} depends on this random draw, so it is not a likelihood.")
    compute = slicing.rebuilt(
        generated,
        needed,
        lambda s: (dataclasses.replace(s, type=s.type.unconstrained()),) if s.type else None,
    )
    summed = terms.summed(name(own), {own: spec})
    model = program.block("model")
    if not is_tempered:
        correction = binary(binary(name(names.inv_temp), "-", number(1)), "*", summed)
        model = (*_scoped(model), Stmt("block", body=(*compute, Stmt("target", "", (correction,)))))
    record = [increment(name(names.total), summed, declared[own])]
    records = [Stmt("comment", "The untempered log likelihood."), _zero(names.total)]
    if spec.shape:
        count = spec.shape[0]
        for size in spec.shape[1:]:
            count = binary(count, "*", size)
        rows_first = (
            Expr("transpose", "", (name(own),))
            if Type.declared(spec) == Type("matrix")
            else name(own)
        )
        flat = Stmt(
            "assign", "=", (name(names.log_lik), call("to_vector", call("to_array_1d", rows_first)))
        )
        records.append(_log_lik_declaration(names, count))
        record.append(Stmt("if", "", (name(names.keep_log_lik),), (flat,)))
    why = "" if spec.shape else f"{own} is a total, with no term for each observation."
    effects = summarise(flow)
    densities = [stmt for stmt in effects if stmt.kind != "call"]
    sees = [stmt for stmt in densities if (effects[stmt].value | effects[stmt].control).sources]
    likelihood = tuple(stmt for stmt in sees if not effects[stmt].value.priors)
    found = Split(likelihood, tuple(stmt for stmt in densities if stmt not in likelihood), effects)
    return _Parts(
        model,
        (*records, Stmt("block", body=(*compute, *record))),
        found,
        Layout(((own, len(spec.shape)),), why, why),
    )


def _optional(generated: Body, switch: Expr) -> Body:
    """The user's generated quantities, behind a switch.

    Near the prior they often overflow, and an error in them would blank the total as well.
    """
    declarations, statements = [], []
    for stmt in generated:
        if stmt.type is None:
            statements.append(stmt)
            continue
        spec = stmt.type.unconstrained()  # a bound would be checked even when nothing is computed
        if spec.array_sizes:
            spec = dataclasses.replace(
                spec, array_sizes=(binary(switch, "*", spec.array_sizes[0]), *spec.array_sizes[1:])
            )
        elif spec.sizes:
            spec = dataclasses.replace(
                spec, sizes=(binary(switch, "*", spec.sizes[0]), *spec.sizes[1:])
            )
        declarations.append(dataclasses.replace(stmt, exprs=(), type=spec))
        statements += [
            Stmt("assign", "=", (name(stmt.text), value), origin=stmt.origin)
            for value in stmt.exprs
        ]
    if not generated:
        return ()
    return (
        Stmt("comment", "The original generated quantities."),
        *declarations,
        Stmt("if", "", (switch,), tuple(statements)),
    )


def _log_lik_declaration(names: Names, count: Expr) -> Stmt:
    size = binary(name(names.keep_log_lik), "*", count)
    return Stmt(
        "declare",
        names.log_lik,
        (call("zeros_vector", size),),
        type=TypeSpec("vector", (), (size,)),
    )


def _zero(variable: str) -> Stmt:
    return Stmt("declare", variable, (number(0),), type=TypeSpec("real"))


def _bounded(base: str, *bounds: int) -> TypeSpec:
    return TypeSpec(
        base, constraints=tuple(zip(("lower", "upper"), map(number, bounds), strict=False))
    )


def _scoped(body: Body) -> Body:
    return (Stmt("block", body=body),) if any(stmt.kind == "declare" for stmt in body) else body


def _calls_lp(stmt: Stmt) -> bool:
    return any(function.endswith("_lp") for function in stmt.calls())
