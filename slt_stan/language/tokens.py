"""Stan's tokens, each with its file and line."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from slt_stan.language.syntax import Origin
from slt_stan.results import InputError

_TOKEN = re.compile(
    r"""(?P<space>\s+|//[^\n]*|/\*.*?\*/)
      | \#include\s*(?P<include>"[^"\n]*"|<[^>\n]*>|\S+)
      | (?P<string>"[^"\n]*")
      | (?P<number>(?:\d[\d_]*(?:\.[\d_]*)?|\.\d[\d_]*)(?:[eE][-+]?\d+)?i?)
      | (?P<word>[A-Za-z]\w*)
      | (?P<symbol>%/%|\.[*/]=?|\.\^|[-+*/<>=!]=|&&|\|\||[-+*/\\%^'!<>=?:|~,;(){}\[\]])
    """,
    re.VERBOSE | re.DOTALL,
)


class Token(NamedTuple):
    """A piece of a program's text, whose `kind` is the name of a group in `_TOKEN`, or "end"."""

    kind: str
    text: str
    origin: Origin


def tokenize(text: str, file: str, include: Callable[[str], str] | None = None) -> Iterator[Token]:
    """Yield the tokens of `text`. `include` gives the text of an included file."""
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
        position = match.end()
        line += match[0].count("\n")
