"""Find the statements that `likelihood=` and `prior=` name."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence

from slt_stan.language import syntax
from slt_stan.language.parser import parse
from slt_stan.language.printer import headline
from slt_stan.language.syntax import Origin
from slt_stan.language.tokens import Token
from slt_stan.program.reading import Reading
from slt_stan.results import InputError
from slt_stan.split.roles import Unsettled

Selectors = Iterable[int | str] | int | str
Terms = Mapping[Origin, str]  # the text of each statement that adds to the target


def choose_roles(
    program: Reading, split: Callable[[dict[int, str]], object], **selectors: Selectors
) -> tuple[dict[int, str], tuple[str, ...]]:
    """Return the roles that the selectors give, by line of the canonical text, and any notes.

    Each keyword is a role. A number that fits several statements of included files names those
    that are in doubt, which `split` tells by raising `Unsettled` when it is given the other roles.
    """
    terms = _list_terms(program.tokens)
    roles: dict[int, str] = {}
    shared = []
    for role, chosen in selectors.items():
        for selector in [chosen] if isinstance(chosen, int | str) else chosen:
            matches = _match_selector(selector, terms, program.written)
            # A file that is included twice gives copies of one statement.
            if len({(origin.file, origin.line, terms[origin]) for origin in matches}) == 1:
                _assign_role(role, matches, roles)
            elif matches and isinstance(selector, int) and matches[0].included_at:
                shared.append((role, selector, matches))
            else:
                raise _refuse_selector(role, selector, len(matches), terms)
    in_doubt: frozenset[int] = frozenset()
    if shared:
        try:
            split(roles)
        except Unsettled as error:
            in_doubt = error.lines
    notes = []
    for role, selector, matches in shared:
        meant = [origin for origin in matches if origin.canonical_line in in_doubt]
        if not meant:
            raise _refuse_selector(role, selector, len(matches), terms)
        _assign_role(role, meant, roles)
        places = " and ".join(dict.fromkeys(map(str, meant)))
        notes.append(f"{role}={selector} was taken to mean {places}, whose role was in doubt.")
    return roles, tuple(notes)


def _list_terms(tokens: Sequence[Token]) -> Terms:
    """Return the statements of the functions and the model block that add to the target."""
    program = parse(tokens)
    bodies = [function.body or () for function in program.functions] + [program.block("model")]
    return {
        stmt.origin: headline(stmt)
        for body in bodies
        for stmt in syntax.walk(body)
        if stmt.kind in ("tilde", "target") and stmt.origin
    }


def _match_selector(selector: int | str, terms: Terms, written: Sequence[Token]) -> list[Origin]:
    """Return the origins of the terms on a line, at a "file:line", or with a piece of text.

    A number is a line of the main file. Only if no term stands there may it be an `#include`, or a
    line of an included file. Text is looked for as we print it, and then as it was `written`.
    """
    if not isinstance(selector, str):
        in_main = [origin for origin in terms if origin.line == selector and not origin.included_at]
        return in_main or [
            origin
            for origin in terms
            if origin.included_at and selector in (origin.line, origin.included_at)
        ]
    wanted = "".join(selector.split())
    if not wanted:
        return []
    place = "/" + selector.lstrip("/")
    at_place = [origin for origin in terms if f"/{origin.file}:{origin.line}" == place]
    at_place = at_place or [o for o in terms if f"/{o.file}:{o.line}".endswith(place)]
    with_text = [origin for origin, text in terms.items() if wanted in "".join(text.split())]
    return at_place or with_text or _match_as_written(wanted, terms, written)


def _match_as_written(wanted: str, terms: Terms, written: Sequence[Token]) -> list[Origin]:
    """Return the origins of the terms on the lines where this text was written."""
    lines = set()
    code = (token for token in written if token.kind != "old_comment")
    for _, group in itertools.groupby(code, lambda token: token.text == ";"):
        statement = list(group)
        if wanted in "".join(token.text for token in statement) + ";":
            lines |= {(token.origin.file, token.origin.line) for token in statement}
    return [origin for origin in terms if (origin.file, origin.line) in lines]


def _assign_role(role: str, origins: Iterable[Origin], roles: dict[int, str]) -> None:
    """Enter the role of these statements in `roles`, and raise if one has the other already."""
    for origin in origins:
        if roles.setdefault(origin.canonical_line, role) != role:
            raise InputError(f"{origin} is named as both likelihood and prior.")


def _refuse_selector(role: str, selector: int | str, count: int, terms: Terms) -> InputError:
    """Return the error for a selector that matches `count` statements."""
    listing = "".join(f"\n  {origin}: {text}" for origin, text in terms.items())
    included = next((origin for origin in terms if origin.included_at), None)
    by_file = f", a file and line such as {included.selector}," if included else ""
    return InputError(
        f"{role}={selector!r} matches {count} statements, and must match one. "
        f"Give a line number{by_file} or a distinctive piece of text from:{listing}"
    )
