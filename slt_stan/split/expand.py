"""Put the model block in a form whose every density is in plain view."""

import dataclasses
from collections.abc import Callable

from slt_stan.language import syntax
from slt_stan.language.syntax import Body, Expr, Namer, Origin, Program, Stmt
from slt_stan.language.types import INT, REAL, Scope, Type, Types, holding
from slt_stan.split import slicing
from slt_stan.split.flow import Flow

_SLICES = ("head", "segment", "tail", "row", "col")


def expand_calls(program: Program, types: Types, fresh: Namer) -> Program:
    """Return the program with void `_lp` functions inlined, and for-each loops given an index."""

    def expand_body(body: Body, scope: Scope, active: tuple[str, ...]) -> Body:
        """Return the body expanded. `active` are the functions that it is already inside."""
        result = []
        for stmt in body:
            calling = active
            if stmt.kind == "call" and stmt.exprs[0].text not in active:
                calling = (*active, stmt.exprs[0].text)
                if stmt.exprs[0].text.endswith("_lp"):
                    stmt = (
                        inline_call(stmt.exprs[0], program, types, scope, fresh, stmt.origin)
                        or stmt
                    )
            elif stmt.kind == "for":
                stmt = _index_loop(stmt, types, scope, fresh)
            inner = types.inside(stmt, scope)
            nested = expand_body(stmt.body, inner, calling)
            otherwise = expand_body(stmt.otherwise, inner, calling)
            result.append(dataclasses.replace(stmt, body=nested, otherwise=otherwise))
            if stmt.type:
                scope = {**scope, stmt.text: stmt.type}
        return tuple(result)

    model = expand_body(program.block("model"), types.globals, ())
    return program.with_blocks({"model": model})


def with_data_jacobians_in_model(program: Program, flow: Flow, fresh: Namer) -> Program:
    """Return the program with each `jacobian +=` of the observed data moved to the model block.

    Such a statement is a term of the likelihood.
    """
    body = program.block("transformed parameters")
    moving = [
        stmt
        for stmt in syntax.walk(body)
        if stmt.is_jacobian and any((e.value | e.control).sources for e in flow.effects[stmt])
    ]
    needed = slicing.needed_by(body, moving)
    if not moving or any(f.endswith(("_jacobian", "_lp")) for s in needed for f in s.calls()):
        return program
    copy = slicing.rebuilt(
        body,
        needed,
        lambda s: (Stmt("target", "", s.exprs[1:], origin=s.origin),) if s in moving else None,
    )
    local = {stmt.text: fresh(stmt.text) for stmt in copy if stmt.kind == "declare"}
    copy = syntax.enclose(syntax.rename(syntax.drop_constraints(copy), local))
    rest = slicing.replace_statements(body, dict.fromkeys(moving, ()))
    return program.with_blocks(
        {"transformed parameters": rest, "model": (*copy, *program.block("model"))}
    )


def inline_call(
    call: Expr,
    program: Program,
    types: Types,
    scope: Scope,
    fresh: Namer,
    origin: Origin | None,
    use: Callable[[Expr], Stmt] | None = None,
) -> Stmt | None:
    """Return a block that does what a call of the user's function does, or None if none can.

    `use` makes the block's last statement from the function's result.
    """
    candidates = program.definitions(call.text, len(call.args))
    if len(candidates) != 1:
        return None
    (function,) = candidates
    body = function.body or ()
    result: tuple[Expr, ...] = ()
    if body and body[-1].text == "return":
        result = body[-1].exprs
        body = body[:-1]
    if use and result:
        body = (*body, Stmt("target", "", result))
    if any(inner.text == "return" or inner.calls() & {call.text} for inner in syntax.walk(body)):
        return None
    arguments = []
    replacements = {}
    for (spec, name), value in zip(function.parameters, call.args, strict=True):
        wanted, given = Type.of_declaration(spec), types.of(value, scope)
        is_simple = value.kind in ("name", "literal", "index") or (use and value.text in _SLICES)
        if given == wanted and (is_simple or given in (INT, REAL)):
            replacements[name] = syntax.bracket(value)
        elif (given, wanted) == (INT, REAL) and value.kind == "literal":
            replacements[name] = Expr("literal", f"{value.text}.0")
        elif spec.data_only and (as_data := _promote(value, given, wanted)):
            replacements[name] = syntax.bracket(as_data)  # a local variable would not be data
        elif spec.members or spec.data_only:
            return None
        else:  # evaluate it once, and promote it as the call would
            replacements[name] = syntax.name(fresh(name))
            arguments.append(holding(replacements[name].text, value, wanted, origin))
    local_names = sorted(
        {inner.text for inner in syntax.walk(body) if inner.kind in ("declare", "for")}
    )
    body = syntax.rename(body, {name: fresh(name) for name in local_names})
    steps = [inner.transform(syntax.substitute(replacements)) for inner in body]
    if use and result:
        steps[-1] = use(steps[-1].exprs[0])
    return Stmt("block", body=(*arguments, *steps), origin=origin)


def _promote(value: Expr, given: Type | None, wanted: Type) -> Expr | None:
    """Return the value promoted as a call would promote it, with no local variable; or None."""
    if given == INT and given != wanted:
        return syntax.binary(Expr("literal", "1.0"), "*", value)
    if given == Type("int", 1) and given != wanted:
        return syntax.call("to_array_1d", syntax.call("to_vector", value))
    return value if given in (None, wanted) else None


def _index_loop(loop: Stmt, types: Types, scope: Scope, fresh: Namer) -> Stmt:
    """Return a for-each loop as a loop over indices, where that is safe, or else as it is."""
    (container,) = loop.exprs
    kind = types.of(container, scope) if container.kind in ("name", "index") else None
    changed = {name for inner in syntax.walk(loop.body) for name in inner.writes()}
    if kind is None or kind == Type("matrix") or changed & container.names():
        return loop
    counter = fresh(f"{loop.text}_index")
    change = syntax.substitute({loop.text: syntax.index(container, syntax.name(counter))})
    whole: Expr = syntax.span(syntax.number(1), syntax.call("size", container))
    body = tuple(inner.transform(change) for inner in loop.body)
    return Stmt("for", counter, (whole,), body, origin=loop.origin)
