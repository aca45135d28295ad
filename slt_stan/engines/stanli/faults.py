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
from slt_stan.results import NoStart, RunError

# What Stan itself would say of the program or its data. All else is put down to the interpreter.
_USER_FAULTS = re.compile(
    r"initialization failed|out of (bounds|range)|must (be|match|have)|is not a valid|reject"
    r"|step size|Posterior is improper|No acceptably small"
)
# An integer that was never set. The interpreter can use one where Stan would have rejected first.
_UNSET_INTEGER = str(-(2**31))
_PREFIXES = re.compile(r"^(\d+ of \d+ chains failed; first: chain \d+: |stanli [\w ]+: )+")
_REASON_CHARACTERS = 200  # the most that a refusal quotes


def translate(message: str, source: Source, fails: Callable[[Source], str]) -> RunError:
    """Return the error to raise: Refused if the fault is stanli's, or else one with its line.

    `fails` tries a shortened program in the same way, and returns its error if it has one.
    """
    reason = _PREFIXES.sub("", message)
    if "unsupported" in message or _UNSET_INTEGER in message or not _USER_FAULTS.search(message):
        return Refused(reason.splitlines()[0][:_REASON_CHARACTERS])
    culprit = _find_failing_statement(message, source, fails)
    origin = culprit.origin if culprit else None
    place = f" (in 'model.stan', line {origin.line}, column 0 to column 0)" if origin else ""
    reason = reason.replace("initialization failed", "Initialization failed")
    kind = NoStart if "Initialization failed" in reason else RunError
    return kind(f"Stan stopped{place}:\n  {reason}")


def _find_failing_statement(
    message: str, source: Source, fails: Callable[[Source], str]
) -> Stmt | None:
    """Return the first statement with which the program fails in this way, found by bisection."""
    program = source.parse()
    statements = [s for title in BLOCK_ORDER for s in _list_steps(program.block(title))]

    def find_first_to_fail(suspects: list[Stmt], others: Collection[Stmt]) -> int:
        """Return the index of the first suspect that brings the error, with `others` kept."""

        def fails_alike(count: int) -> bool:
            """Tell whether the error comes with the suspects up to this index."""
            shortened = text_of(_shorten(program, {*others, *suspects[: count + 1]}))
            return _strip_numbers(fails(source.with_text(shortened))) == _strip_numbers(message)

        return bisect.bisect_left(range(len(suspects)), True, key=fails_alike)

    index = find_first_to_fail(statements, ())
    if index < len(statements) and statements[index].kind == "target":
        # A term is not evaluated until the sum that it went into reaches the target.
        target, before = statements[index], statements[:index]
        terms = [s for s in before if s.kind == "assign" and s.writes() & target.reads()]
        statements = [*terms, target]
        index = find_first_to_fail(statements, {*before, target} - set(terms))
    return statements[index] if index < len(statements) else None


def _strip_numbers(message: str) -> str:
    """Return the message without its numbers."""
    return re.sub(r"[-+]?(\d[\d.]*(e[-+]?\d+)?|inf|nan)", "", message)


def _list_steps(body: Body) -> list[Stmt]:
    """Return the statements in order, with those nested in them.

    A `while` loop is one step, since a part of it might never end.
    """
    steps = []
    for stmt in body:
        steps.append(stmt)
        if stmt.kind != "while":
            steps += _list_steps(stmt.body + stmt.otherwise)
    return steps


def _shorten(program: Program, kept: set[Stmt]) -> Program:
    """Return the program with only the statements in `kept`."""

    def cut(body: Body) -> Body:
        """Return those of the statements that are kept."""
        return tuple(
            stmt
            if stmt.kind == "while"
            else dataclasses.replace(stmt, body=cut(stmt.body), otherwise=cut(stmt.otherwise))
            for stmt in body
            if stmt in kept
        )

    def cut_and_loosen(body: Body) -> Body:
        """Return the kept statements of a block, without their bounds unless it is whole.

        A block's bounds are checked at its end, so they wait until all of it is there.
        """
        if all(stmt in kept for stmt in _list_steps(body)):
            return body
        return tuple(
            dataclasses.replace(s, type=s.type.drop_constraints() if s.type else None)
            for s in cut(body)
        )

    blocks = {
        title: cut(body) if title in ("data", "parameters") else cut_and_loosen(body)
        for title, body in program.blocks.items()
    }
    return syntax.Program(program.functions, blocks)
