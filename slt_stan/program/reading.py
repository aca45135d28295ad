"""Read a user's Stan file into tokens, and find the statements that an override names."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from slt_stan.engines import choice
from slt_stan.language import old_syntax, syntax
from slt_stan.language.parser import parse
from slt_stan.language.printer import headline, lines
from slt_stan.language.tokens import Token, tokenize
from slt_stan.program import audit
from slt_stan.results import InputError

MAX_BYTES = 1_000_000

Selectors = Iterable[int | str] | int | str


def read(path: Path, include_paths: Sequence[Path], text: str = "") -> tuple[str, list[Token]]:
    """Return the canonical text, and its tokens with their lines in the user's own files.

    Given the `text`, the path only names it.
    """
    if len(text) > MAX_BYTES:
        raise InputError(f"The program is longer than {MAX_BYTES} characters, which is the limit.")
    text = text or _read_text(path)
    folders = [path.absolute().parent, *include_paths]
    complaint = choice.complaint_of_file(text, folders)
    if complaint:
        message = complaint.replace("'string'", f"'{path.name}'")
        raise InputError(message + _advise_on_old_syntax(text))

    def read_include(name: str) -> str:
        """Return the text of an included file, from the first folder that has it."""
        places = [folder / name for folder in folders]
        return _read_text(next((place for place in places if place.is_file()), places[0]))

    program = parse(list(tokenize(text, path.name, read_include)), is_limited=True)
    source, tokens = canonical(program, path.name)
    # Stan's front end is the judge of whether we read and printed the same program.
    if choice.complaint(source) or choice.meaning(source) != choice.meaning(text, folders):
        raise audit.blame_rewrite(path.name, "our reprint of it means something else to Stan")
    return source, tokens


def _advise_on_old_syntax(text: str) -> str:
    """Return the lines to write in place of any old syntax, or an empty string."""
    changes = old_syntax.changed_lines(text, choice.complaint)
    if not changes:
        return ""
    listing = "".join(f"\n  line {number}: {line}" for number, line in changes.items())
    return f"\n\nStan no longer reads the old syntax in this file. Write instead:{listing}"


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
    return "".join(f"{text}\n" for text, _ in rows), tokens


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


def roles_by_line(tokens: Sequence[Token], file: str, **selectors: Selectors) -> dict[int, str]:
    """Return the roles that the selectors give, by line of the canonical text.

    Each keyword is a role. A selector is a line number in the user's file, or a piece of text.
    """
    program = parse(tokens)
    bodies = [function.body or () for function in program.functions] + [program.block("model")]
    terms = [
        (stmt, stmt.origin)
        for body in bodies
        for stmt in syntax.walk(body)
        if stmt.kind in ("tilde", "target") and stmt.origin
    ]
    roles: dict[int, str] = {}
    for role, chosen in selectors.items():
        listed = [chosen] if isinstance(chosen, int | str) else chosen
        for selector in listed:
            matches = _match_selector(selector, terms, file)
            if len(matches) != 1:
                listing = "".join(f"\n  {origin}: {headline(stmt)}" for stmt, origin in terms)
                raise InputError(
                    f"{role}={selector!r} matches {len(matches)} statements, and must match one. "
                    f"Give a line number or a distinctive piece of text from:{listing}"
                )
            if roles.setdefault(matches[0].canonical_line, role) != role:
                raise InputError(f"{matches[0]} is named as both likelihood and prior.")
    return roles


def _match_selector(
    selector: int | str, terms: Sequence[tuple[syntax.Stmt, syntax.Origin]], file: str
) -> list[syntax.Origin]:
    """Return the origins of the terms that hold this text, or that are on this line.

    A line of `file` itself takes precedence over the same line of an included one.
    """
    if isinstance(selector, str):
        wanted = "".join(selector.split())
        return [
            origin for stmt, origin in terms if wanted and wanted in "".join(headline(stmt).split())
        ]
    on_line = [origin for _, origin in terms if origin.line == selector]
    return [origin for origin in on_line if origin.file == file] or on_line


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
