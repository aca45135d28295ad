"""Give each function one `return`, at its end, so that the interpreter inlines it rightly.

The interpreter's compiler turns each `return` into a `break`. That goes wrong for a `return` inside
`while`, for one with no value, and for an only one that is not last. No switch turns that step off.
"""

import dataclasses
import functools

from slt_stan.engines.source import Source
from slt_stan.language import syntax
from slt_stan.language.syntax import Body, Expr, Function, Namer, Program, Stmt, TypeSpec
from slt_stan.language.tokens import tokenize

_BREAK = Stmt("jump", "break")


@functools.lru_cache(maxsize=64)
def make_safe_to_inline(source: Source) -> str:
    """Return the text of an equivalent program, which is the same text if none returns early."""
    if "return" not in source.text:
        return source.text
    program = source.parse()
    if not any(map(_returns_early, program.functions)):
        return source.text
    fresh = Namer(token.text for token in tokenize(source.text, source.name))
    flag = syntax.name(fresh("has_returned"))
    result = syntax.name(fresh("result"))
    functions = tuple(
        _give_one_exit(function, flag, result) if _returns_early(function) else function
        for function in program.functions
    )
    return source.rewritten(Program(functions, program.blocks)).text


def _returns_early(function: Function) -> bool:
    """Tell whether the function has a `return` other than its last statement."""
    body = function.body or ()
    return any(stmt is not body[-1] for stmt in _find_returns(body))


def _find_returns(body: Body) -> list[Stmt]:
    """Return the `return` statements, however deeply they are nested."""
    return [stmt for stmt in syntax.walk(body) if stmt.kind == "jump" and stmt.text == "return"]


def _give_one_exit(function: Function, flag: Expr, result: Expr) -> Function:
    """Return the function with its value kept in `result`, and returned only at its end."""
    start = [Stmt("declare", flag.text, (syntax.number(0),), type=TypeSpec("int"))]
    end = []
    if function.returns.base != "void":
        start.append(Stmt("declare", result.text, type=_make_empty(function.returns)))
        end.append(Stmt("jump", "return", (result,)))
    body = _replace_returns(function.body or (), flag, result, in_loop=False)
    return dataclasses.replace(function, body=(*start, *body, *end))


def _make_empty(spec: TypeSpec) -> TypeSpec:
    """Return the type with every size zero. Such a variable takes the size of what it is given."""
    zero = (syntax.number(0),)
    axes = 2 if spec.base.endswith("matrix") else int(spec.base.endswith("vector"))
    members = tuple(map(_make_empty, spec.members))
    return TypeSpec(spec.base, zero * len(spec.array_sizes), zero * axes, (), members)


def _replace_returns(body: Body, flag: Expr, result: Expr, *, in_loop: bool) -> Body:
    """Return statements that set `result` and `flag` instead, and then skip all that follows."""

    def replace(statements: Body, in_loop: bool = in_loop) -> Body:
        """Return these statements with their returns replaced likewise."""
        return _replace_returns(statements, flag, result, in_loop=in_loop)

    place = next((k for k, stmt in enumerate(body) if _find_returns((stmt,))), None)
    if place is None:
        return body
    before, stmt, after = body[:place], body[place], body[place + 1 :]
    if stmt.kind == "jump":
        keep = (Stmt("assign", "=", (result, value), origin=stmt.origin) for value in stmt.exprs)
        mark = Stmt("assign", "=", (flag, syntax.number(1)))
        leave_loop = [_BREAK] if in_loop else []
        return (*before, *keep, mark, *leave_loop)
    is_loop = stmt.kind in ("for", "while")
    inner = replace(stmt.body, in_loop or is_loop)
    changed = dataclasses.replace(stmt, body=inner, otherwise=replace(stmt.otherwise))
    if in_loop:
        leave_outer_loop = [Stmt("if", "", (flag,), (_BREAK,))] if is_loop else []
        return (*before, changed, *leave_outer_loop, *replace(after))
    if not after:
        return (*before, changed)
    if stmt.kind == "if" and not stmt.otherwise and stmt.body[-1].text == "return":
        return (*before, dataclasses.replace(changed, otherwise=replace(after)))
    goes_on = syntax.binary(flag, "==", syntax.number(0))
    return (*before, changed, Stmt("if", "", (goes_on,), replace(after)))
