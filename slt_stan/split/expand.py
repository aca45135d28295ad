"""Put the model block in a form whose every density is in plain view."""

import dataclasses

from slt_stan.language import syntax
from slt_stan.language.syntax import Body, Expr, Namer, Program, Stmt
from slt_stan.language.types import INT, REAL, Scope, Type, Types, holding


def expanded(program: Program, types: Types, fresh: Namer) -> Program:
    """Inline calls of void `_lp` functions, and give for-each loops an index."""

    def block(body: Body, scope: Scope, active: tuple[str, ...]) -> Body:
        result = []
        for stmt in body:
            calling = active
            if stmt.kind == "call" and stmt.exprs[0].text not in active:
                calling = (*active, stmt.exprs[0].text)
                stmt = _inlined(stmt, program, types, scope, fresh)
            elif stmt.kind == "for":
                stmt = _indexed(stmt, types, scope, fresh)
            inner = types.inside(stmt, scope)
            bodies = block(stmt.body, inner, calling), block(stmt.otherwise, inner, calling)
            result.append(dataclasses.replace(stmt, body=bodies[0], otherwise=bodies[1]))
            if stmt.type:
                scope = {**scope, stmt.text: stmt.type}
        return tuple(result)

    model = block(program.block("model"), types.globals, ())
    return Program(program.functions, {**program.blocks, "model": model})


def _inlined(stmt: Stmt, program: Program, types: Types, scope: Scope, fresh: Namer) -> Stmt:
    (call,) = stmt.exprs
    candidates = program.definitions(call.text, len(call.args))
    if not call.text.endswith("_lp") or len(candidates) != 1:
        return stmt
    (function,) = candidates
    body = function.body or ()
    if body and body[-1].text == "return":
        body = body[:-1]
    if any(inner.text == "return" or inner.calls() & {call.text} for inner in syntax.walk(body)):
        return stmt
    arguments, replacements = [], {}
    for (spec, name), value in zip(function.parameters, call.args, strict=True):
        wanted, given = Type.declared(spec), types.of(value, scope)
        if given == wanted and (value.kind in ("name", "literal", "index") or given in (INT, REAL)):
            replacements[name] = syntax.grouped(value)
        elif spec.members:
            return stmt
        else:  # evaluate it once, and promote it as the call would
            replacements[name] = syntax.name(fresh(name))
            arguments.append(holding(replacements[name].text, value, wanted, stmt.origin))
    own = sorted({inner.text for inner in syntax.walk(body) if inner.kind in ("declare", "for")})
    renamed = {name: fresh(name) for name in own}
    change = syntax.substitute(
        replacements | {old: syntax.name(new) for old, new in renamed.items()}
    )

    def rename(inner: Stmt) -> Stmt:
        return dataclasses.replace(
            inner,
            text=renamed[inner.text] if inner.kind in ("declare", "for") else inner.text,
            body=tuple(map(rename, inner.body)),
            otherwise=tuple(map(rename, inner.otherwise)),
        )

    inlined = [rename(inner.transformed(change)) for inner in body]
    return Stmt("block", body=(*arguments, *inlined), origin=stmt.origin)


def _indexed(loop: Stmt, types: Types, scope: Scope, fresh: Namer) -> Stmt:
    (container,) = loop.exprs
    kind = types.of(container, scope) if container.kind in ("name", "index") else None
    changed = {name for inner in syntax.walk(loop.body) for name in inner.writes()}
    if kind is None or kind == Type("matrix") or changed & container.names():
        return loop
    counter = fresh(f"{loop.text}_index")
    change = syntax.substitute({loop.text: syntax.index(container, syntax.name(counter))})
    whole: Expr = syntax.span(syntax.number(1), syntax.call("size", container))
    body = tuple(inner.transformed(change) for inner in loop.body)
    return Stmt("for", counter, (whole,), body, origin=loop.origin)
