"""Stan's tokens, each with its file and line."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from slt_stan.language.syntax import Origin

_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_TOKEN = re.compile(
    rf"""(?P<space>\s+|//[^\n]*|/\*.*?\*/)
      | \#include\s+(?:"(?P<quoted>[^"\n]*)"|<(?P<angled>[^>\n]*)>|(?P<bare>\S+))
      | (?P<old_comment>\#[^\n]*)
      | (?P<string>"[^"\n]*")
      | (?P<number>(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][-+]?{_DIGITS})?i?)
      | (?P<word>[A-Za-z]\w*)
      | (?P<arrow_tip><(?=-))  # "less than minus", or the old assignment
      | (?P<symbol>%/%|\.[*/]=?|\.\^|[-+*/<>=!]=|&&|\|\||[-+*/\\%^'!<>=?:|~,;(){{}}\[\]])
      | (?P<unknown>.)
    """,
    re.VERBOSE | re.DOTALL,
)
_INCLUDES = ("quoted", "angled", "bare")


class Token(NamedTuple):
    """A piece of a program's text, whose `kind` is the name of a group in `_TOKEN`, or "end"."""

    kind: str
    text: str
    origin: Origin


def tokenize(
    text: str, file: str, include: Callable[[str, Origin], Iterable[Token]] | None = None
) -> Iterator[Token]:
    """Yield the tokens of `text`. `include` gives those of a file that is named at a place."""
    line = 1
    for match in _TOKEN.finditer(text):
        kind = match.lastgroup or "unknown"
        if kind in _INCLUDES and include:
            yield from include(match[kind], Origin(file, line, line))
        elif kind != "space":
            yield Token(kind, match[0], Origin(file, line, line))
        line += match[0].count("\n")
