"""Give a centred hierarchy non-centred coordinates. The model itself stays the same."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from slt_stan.language import syntax
from slt_stan.language.syntax import Expr, Program

_PLACES = {"normal": 1, "cauchy": 1, "double_exponential": 1, "logistic": 1, "student_t": 2}


class Hierarchy(NamedTuple):
    parameter: str
    scale: str  # a parameter, or a transformed one
    offset: Expr  # these two are written in data and other parameters
    multiplier: Expr


def centred(prior: Program) -> Iterator[Hierarchy]:
    """Each unbounded container whose elements share a scale that is itself unknown."""
    parameters, derived = prior.declared("parameters"), prior.block("transformed parameters")
    known = prior.declared("data", "transformed data", "parameters").keys()
    formulas: dict[str, Expr] = {}
    for stmt in derived:
        for name in stmt.writes() if stmt.exprs else ():
            if stmt.kind == "declare" or (stmt.text, stmt.exprs[0].kind) == ("=", "name"):
                formulas[name] = syntax.grouped(
                    stmt.exprs[-1].transformed(syntax.substitute(formulas))
                )
    for stmt in syntax.walk([*derived, *prior.block("model")]):
        for family, args in stmt.densities():
            if (at := _PLACES.get(family)) is None or len(args) != at + 2:
                continue
            name = (args[0].args[0] if args[0].kind == "index" else args[0]).text
            spec = parameters[name].type if name in parameters else None
            if not spec or not spec.shape or spec != spec.unconstrained():
                continue
            offset, multiplier = (arg.transformed(syntax.substitute(formulas)) for arg in args[at:])
            reads = offset.names() | multiplier.names()
            is_unknown = args[-1].kind == "name" and multiplier.names() & parameters.keys()
            if is_unknown and reads <= known - {name}:
                yield Hierarchy(name, args[-1].text, offset, multiplier)


def not_centred(program: Program, found: Hierarchy) -> Program:
    """Its declaration goes after those that it now reads."""
    declarations = list(program.declared("parameters").values())
    stmt = program.declared("parameters")[found.parameter]
    assert stmt.type is not None
    constraints = ("offset", found.offset), ("multiplier", found.multiplier)
    needs = {found.parameter, *found.offset.names(), *found.multiplier.names()}
    last = max(k for k, other in enumerate(declarations) if other.text in needs)
    changed = dataclasses.replace(stmt.type, constraints=constraints)
    declarations.insert(last + 1, dataclasses.replace(stmt, type=changed))
    declarations.remove(stmt)
    return program.with_blocks({"parameters": tuple(declarations)})
