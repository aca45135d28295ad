"""Read a user's Stan file, with those that it includes, into tokens in today's syntax."""

import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from slt_stan.engines import choice
from slt_stan.language import syntax
from slt_stan.language.old_expressions import update_expressions
from slt_stan.language.old_syntax import update_tokens
from slt_stan.language.parser import parse
from slt_stan.language.printer import Line, lines, text_of
from slt_stan.language.tokens import Token, tokenize
from slt_stan.program import audit
from slt_stan.results import InputError

MAX_BYTES = 1_000_000

# The start of stanc's message: the kind of error, its place, and an excerpt between two rules.
_PLACE = re.compile(r"(\w+ error) in 'string', line (\d+),.*?\n *-{9,}\n.*?\n *-{9,}\n", re.DOTALL)


class Reading(NamedTuple):
    """A user's program, as it will be run."""

    source: str  # the canonical text
    tokens: list[Token]  # of that text, with their lines in the user's own files
    written: list[Token]  # as the user wrote them
    renamed: Mapping[str, str] = {}  # the new name for each that Stan has since reserved
    notes: tuple[str, ...] = ()


def read(path: Path, include_paths: Sequence[Path], text: str = "") -> Reading:
    """Return the program in a file, or raise if Stan has more against it than old syntax.

    Given the `text`, the path only names it.
    """
    if len(text) > MAX_BYTES:
        raise InputError(f"The program is longer than {MAX_BYTES} characters, which is the limit.")
    text = text or _read_text(path)
    folders = [path.absolute().parent, *include_paths]
    written = list(_tokenize_with_includes(text, (path.name,), folders))
    complaint = choice.complaint_of_file(text, folders)
    if not complaint:
        program = _parse_faithfully(written, choice.meaning(text, folders), path.name)
        return Reading(*canonical(program, path.name), written)
    return _read_old_syntax(written, path.name, complaint.replace("'string'", f"'{path.name}'"))


def _tokenize_with_includes(
    text: str, files: tuple[str, ...], folders: Sequence[Path]
) -> Iterator[Token]:
    """Yield the tokens of the last of `files`, each of which includes the next."""

    def include(spelling: str, place: syntax.Origin) -> Iterator[Token]:
        """Yield the tokens of an included file, from the first folder that has it."""
        name = spelling.lstrip("/")  # Stan puts a folder before every name
        if name in files[1:]:
            raise InputError(f"{place}: {name} includes itself.")
        path = next(filter(os.path.isfile, (folder / name for folder in folders)), None)
        if not path:
            raise InputError(
                f"{place}: cannot find the included file {spelling!r} under "
                f"{' or '.join(map(str, folders))}. Name the folder that it is under in "
                "include_paths=."
            )
        for token in _tokenize_with_includes(_read_text(path), (*files, name), folders):
            yield token._replace(origin=token.origin._replace(included_at=place.line))

    return tokenize(text, files[-1], include)


def _parse_faithfully(tokens: Sequence[Token], meaning: str, file: str) -> syntax.Program:
    """Return the syntax tree, or raise unless Stan's front end gives its reprint this meaning."""
    program = parse(tokens, is_limited=True)
    reprint = text_of(program)
    if choice.complaint(reprint) or choice.meaning(reprint) != meaning:
        raise audit.blame_rewrite(file, "our reprint of it means something else to Stan")
    return program


def _read_old_syntax(written: list[Token], file: str, complaint: str) -> Reading:
    """Return a program that Stan rejects with `complaint`, if it accepts it in today's syntax."""
    tokens, renamed, unobvious = update_tokens(written, choice.complaint)
    by_line = itertools.groupby(tokens, lambda token: token.origin)
    rows: list[Line] = [(" ".join(token.text for token in row), origin) for origin, row in by_line]
    text = _join_rows(rows)
    remaining = choice.complaint(text)
    if tokens == written and (not remaining or remaining.startswith("Syntax error")):
        raise InputError(complaint)
    if not remaining:
        program = _parse_faithfully(tokens, choice.meaning(text), file)
    elif remaining.startswith("Syntax error"):  # our parser would overlook some of these
        raise _relocate_complaint(rows)
    else:
        parsed = parse(tokens, is_limited=True)
        readings = update_expressions(parsed, choice.complaint)
        # A reprint alone would mend some faults that are no old syntax.
        changed = [each for each in readings if text_of(each) != text_of(parsed)]
        accepted = [each for each in changed if not choice.complaint(text_of(each))]
        if not accepted:
            rows = list(lines(changed[-1])) if changed else rows
            fault = _PLACE.sub("", choice.complaint(_join_rows(rows)))
            raise InputError(complaint) if complaint.endswith(fault) else _relocate_complaint(rows)
        program = accepted[0]
    note = f"{file} has syntax that Stan no longer reads, so it runs in today's form"
    changes = [f"{old} named {new}" for old, new in renamed.items()]
    changes += [f"calls of {old} read as {new}" for old, new in unobvious.items()]
    if changes:
        note += ", with " + " and ".join(changes)
    return Reading(*canonical(program, file), written, renamed, (f"{note}.",))


def _relocate_complaint(rows: Sequence[Line]) -> InputError:
    """Return Stan's error at these lines of an updated program, in terms of the user's files."""
    origins = [origin for _, origin in rows]

    def relocate(match: re.Match[str]) -> str:
        """Return the user's file and line in place of those of the updated text."""
        origin = next(filter(None, reversed(origins[: int(match[2])])), None)
        return f"{match[1]} in '{origin.file}', line {origin.line}:" if origin else match[0]

    message = _PLACE.sub(relocate, choice.complaint(_join_rows(rows)), 1)
    return InputError(f"{message}\n\nThat fault remains once the program's old syntax is updated.")


def _join_rows(rows: Sequence[Line]) -> str:
    """Return the text of these lines."""
    return "".join(f"{text}\n" for text, _ in rows)


def canonical(program: syntax.Program, file: str) -> tuple[str, list[Token]]:
    """Return the text with one statement a line and no comments or includes, and its tokens.

    The tokens keep the program's origins.
    """
    rows = list(lines(program))
    tokens = []
    last = syntax.Origin(file, 1, 1)
    for number, (text, origin) in enumerate(rows, 1):
        last = (origin or last)._replace(canonical_line=number)
        tokens += [token._replace(origin=last) for token in tokenize(text, file)]
    return _join_rows(rows), tokens


def list_origins(tokens: Sequence[Token]) -> list[tuple[str, int]]:
    """Return the user's file and line for each line of the canonical text, for a fit to store."""
    origins = {token.origin.canonical_line: token.origin for token in tokens}
    return [(origin.file, origin.line) for origin in origins.values()]


def restore(source: str, name: str, origins: Sequence[tuple[str, int]] | None) -> list[Token]:
    """Return the tokens of a stored canonical text. An older fit has no `origins`."""
    tokens = list(tokenize(source, f"the fit's copy of {name}"))
    if not origins:
        return tokens
    by_line = {k: syntax.Origin(file, line, k) for k, (file, line) in enumerate(origins, 1)}
    return [token._replace(origin=by_line[token.origin.line]) for token in tokens]


def _read_text(path: Path) -> str:
    """Return the text of a Stan file. Raise if it is unreadable or too large."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(
                f"{path} is larger than {MAX_BYTES} bytes, the limit for a Stan program."
            )
        # Only comments and strings may hold more than ASCII.
        return path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise InputError(f"Cannot read the Stan program {path}: {error.strerror}.") from error
