"""stanli's errors: whose fault each is, and on which line, which stanli does not say."""

import bisect
import dataclasses
import re
from collections.abc import Callable, Collection

from slt_stan.engines.protocol import Refused
from slt_stan.engines.source import Source
from slt_stan.language import syntax
from slt_stan.language.printer import BLOCK_ORDER, text_of
from slt_stan.language.syntax import Body, Program, Stmt
from slt_stan.results import NoStart, StanError

# What Stan itself would say of the program or its data. All else is put down to the interpreter.
_USERS = re.compile(
    r"initialization failed|out of (bounds|range)|must (be|match|have)|is not a valid|reject"
    r"|step size|Posterior is improper|No acceptably small"
)
_PREFIXES = re.compile(r"^(\d+ of \d+ chains failed; first: chain \d+: |stanli [\w ]+: )+")


def translated(message: str, source: Source, fails: Callable[[Source], str]) -> StanError:
    """`fails` tries a shortened program in the same way, and returns its error if it has one."""
    said = _PREFIXES.sub("", message)
    if "unsupported" in message or not _USERS.search(message):
        return Refused(said.splitlines()[0][:200])
    program = source.parsed()
    statements = [s for title in BLOCK_ORDER for s in _steps(program.block(title))]

    def first_to_fail(suspects: list[Stmt], others: Collection[Stmt]) -> int:
        def fails_alike(count: int) -> bool:
            shortened = text_of(_first(program, {*others, *suspects[: count + 1]}))
            return _gist(fails(source.with_text(shortened))) == _gist(message)

        return bisect.bisect_left(range(len(suspects)), True, key=fails_alike)

    found = first_to_fail(statements, ())
    if found < len(statements) and statements[found].kind == "target":
        # A term is not evaluated until the sum that it went into reaches the target.
        target, before = statements[found], statements[:found]
        terms = [s for s in before if s.kind == "assign" and s.writes() & target.reads()]
        statements = [*terms, target]
        found = first_to_fail(statements, {*before, target} - set(terms))
    origin = statements[found].origin if found < len(statements) else None
    place = f" (in 'model.stan', line {origin.line}, column 0 to column 0)" if origin else ""
    said = said.replace("initialization failed", "Initialization failed")
    kind = NoStart if "Initialization failed" in said else StanError
    return kind(f"Stan stopped{place}:\n  {said}")


def _gist(message: str) -> str:
    return re.sub(r"[-+]?(\d[\d.]*(e[-+]?\d+)?|inf|nan)", "", message)


def _steps(body: Body) -> list[Stmt]:
    """A `while` loop is one step, since a part of it might never end."""
    steps = []
    for stmt in body:
        steps += [stmt, *_steps(() if stmt.kind == "while" else stmt.body + stmt.otherwise)]
    return steps


def _first(program: Program, kept: set[Stmt]) -> Program:
    def cut(body: Body) -> Body:
        return tuple(
            stmt
            if stmt.kind == "while"
            else dataclasses.replace(stmt, body=cut(stmt.body), otherwise=cut(stmt.otherwise))
            for stmt in body
            if stmt in kept
        )

    def loosened(body: Body) -> Body:
        """A block's bounds are checked at its end, so they wait until all of it is there."""
        if all(stmt in kept for stmt in _steps(body)):
            return body
        return tuple(
            dataclasses.replace(s, type=s.type and s.type.unconstrained()) for s in cut(body)
        )

    blocks = {
        title: cut(body) if title in ("data", "parameters") else loosened(body)
        for title, body in program.blocks.items()
    }
    return syntax.Program(program.functions, blocks)
