"""Stan's tokens, each traced from the canonical text back to its line in the user's file."""

import difflib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from slt_stan.language.syntax import Origin
from slt_stan.results import InputError

_TOKEN = re.compile(
    r"""(?P<space>\s+|//[^\n]*|/\*.*?\*/)
      | \#include\s*(?P<include>"[^"\n]*"|<[^>\n]*>|\S+)
      | (?P<string>"[^"\n]*")
      | (?P<number>(?:\d[\d_]*(?:\.(?![*/^])[\d_]*)?|\.\d[\d_]*)(?:[eE][-+]?\d+)?i?)
      | (?P<word>[A-Za-z]\w*)
      | (?P<symbol>%/%|\.[*/]=?|\.\^|[-+*/<>=!]=|&&|\|\||[-+*/\\%^'!<>=?:|~,;(){}\[\]])
    """,
    re.VERBOSE | re.DOTALL,
)


class Token(NamedTuple):
    kind: str
    text: str
    origin: Origin


def tokenize(text: str, file: str, include: Callable[[str], str] | None = None) -> Iterator[Token]:
    """`include` gives the text of an included file."""
    position, line = 0, 1
    while position < len(text):
        match = _TOKEN.match(text, position)
        if not match or not match.lastgroup:
            raise InputError(
                f"{file}, line {line}: cannot read {text[position : position + 20]!r}."
            )
        if match.lastgroup == "include" and include:
            included = match["include"].strip('"<>')
            yield from tokenize(include(included), included, include)
        elif match.lastgroup != "space":
            yield Token(match.lastgroup, match[0], Origin(file, line, line))
        position, line = match.end(), line + match[0].count("\n")


def traced(canonical: Sequence[Token], original: Sequence[Token]) -> list[Token]:
    """The canonical tokens, with the lines that they had in the original.

    Formatting moves tokens and adds braces, but keeps nearly every word, so the words are matched.
    """
    ours = [k for k, token in enumerate(canonical) if token.text not in "{}();,|"]
    theirs = [token for token in original if token.text not in "{}();,|"]
    left, right = [canonical[k].text for k in ours], [token.text for token in theirs]
    runs: Sequence[tuple[int, int, int]] = [(0, 0, len(left))]
    if len(left) != len(right):
        runs = difflib.SequenceMatcher(None, left, right).get_matching_blocks()
    matched = {ours[i + k]: theirs[j + k].origin for i, j, size in runs for k in range(size)}
    result: list[Token] = []
    # An unmatched token, such as the bracket that opens a statement, belongs with what follows.
    origin = original[-1].origin if original else Origin("", 1, 1)
    for k in reversed(range(len(canonical))):
        origin = matched.get(k, origin)
        result.append(
            canonical[k]._replace(origin=origin._replace(canonical_line=canonical[k].origin.line))
        )
    return result[::-1]
