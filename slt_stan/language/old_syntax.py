"""Today's tokens for the syntax that Stan has removed, most of it in version 2.33.

The old forms whose meaning depends on types are left to `old_expressions.py`.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from slt_stan.language.parser import TYPES
from slt_stan.language.syntax import NORMALISED, Namer
from slt_stan.language.tokens import Token, tokenize
from slt_stan.results import InputError

_CONSTRAINTS = ("lower", "upper", "offset", "multiplier")
_NEW_TYPES = frozenset(
    """array tuple complex complex_vector complex_row_vector complex_matrix sum_to_zero_vector
    sum_to_zero_matrix column_stochastic_matrix row_stochastic_matrix""".split()  # noqa: SIM905
)
_NOW_RESERVED = frozenset([*_CONSTRAINTS, *_NEW_TYPES, "jacobian", "profile", "fatal_error"])
_RENAMED = {
    "get_lp": "target",
    "multiply_log": "lmultiply",
    "binomial_coefficient_log": "lchoose",
    "cov_exp_quad": "gp_exp_quad_cov",
}
_TAILS = {"_cdf_log": "_lcdf", "_ccdf_log": "_lccdf"}
_OPENING, _CLOSING = ("(", "[", "{"), (")", "]", "}")
_BEFORE_STATEMENT = (";", "{", "}", ")", "else")


class _Head(NamedTuple):
    """What the first line of one of the user's functions says."""

    returns_real: bool
    first_base: str  # of the first parameter's type, or "" if there is none
    arity: int


class Update(NamedTuple):
    """A program in today's syntax, with the changes that its author should be told of."""

    tokens: list[Token]
    renamed: dict[str, str]  # the new name for each that is now reserved
    unobvious: dict[str, str]  # such as poisson_log(y, r), which was poisson_lpmf and no log link


def update_tokens(tokens: Sequence[Token], complaint: Callable[[str], str]) -> Update:
    """Return the tokens in today's syntax.

    `complaint` gives what Stan's front end has against a program.
    """
    code = _Code([token for token in tokens if token.kind != "old_comment"])
    fresh = Namer(token.text for token in tokens)
    renamed = _rename_reserved_words(code, fresh)
    _update_arrays(code)
    _update_assignments(code)
    _update_increments(code)
    unobvious = _update_functions(code, fresh, complaint)
    return Update(code.tokens, renamed, unobvious)


class _Code:
    """Tokens that are being edited. They may be any, since Stan has not yet accepted them."""

    def __init__(self, tokens: list[Token]) -> None:
        self.tokens = tokens

    def text(self, at: int) -> str:
        """Return a token's text, or "" beyond either end."""
        return self.tokens[at].text if 0 <= at < len(self.tokens) else ""

    def has(self, at: int, *texts: str) -> bool:
        """Tell whether these texts follow one another from this place on."""
        return all(self.text(at + k) == text for k, text in enumerate(texts))

    def is_word(self, at: int) -> bool:
        """Tell whether a name or a keyword stands here."""
        return 0 <= at < len(self.tokens) and self.tokens[at].kind == "word"

    def find(self, *texts: str) -> list[int]:
        """Return the places of these texts, last first, so that an edit moves none yet to come."""
        return [k for k, token in enumerate(self.tokens) if token.text in texts][::-1]

    def scan(self, start: int) -> Iterator[int]:
        """Yield the places from `start` on, but none inside brackets, up to a closing bracket."""
        depth = 0
        for at in range(start, len(self.tokens)):
            text = self.tokens[at].text
            if not depth:
                yield at
            depth += (text in _OPENING) - (text in _CLOSING)
            if depth < 0:
                return

    def seek(self, start: int, *texts: str) -> int:
        """Return the first place of `scan` with one of these texts or a closing bracket."""
        stops = (*texts, *_CLOSING)
        return next((at for at in self.scan(start) if self.text(at) in stops), len(self.tokens))

    def skip(self, at: int, opening: str) -> int:
        """Return the place after the brackets that `opening` begins here, or else `at`."""
        if self.text(at) != opening:
            return at
        return (self.seek(at + 1, ">", ";") if opening == "<" else self.seek(at + 1)) + 1

    def replace(self, start: int, end: int, text: str) -> None:
        """Put the tokens of `text` in place of those from `start` up to `end`, on the same line."""
        origin = self.tokens[start].origin
        self.tokens[start:end] = [token._replace(origin=origin) for token in tokenize(text, "")]


def _rename_reserved_words(code: _Code, fresh: Namer) -> dict[str, str]:
    """Rename what is declared under a name that is now reserved, and return the new names."""
    places = [at for at in code.find(*_NOW_RESERVED) if not _is_keyword(code, at)]
    declared = {
        code.text(at)
        for at in places
        if code.text(at - 1) in (*TYPES, "void", ">", "]") or code.text(at + 1) == "in"
    }
    renamed = {word: fresh(f"{word}_") for word in sorted(declared)}
    for at in places:
        if code.text(at) in renamed:
            code.replace(at, at + 1, renamed[code.text(at)])
    return renamed


def _is_keyword(code: _Code, at: int) -> bool:
    """Tell whether a word that is now reserved has today's meaning in this place."""
    word = code.text(at)
    if word in _CONSTRAINTS:
        return code.text(at - 1) in ("<", ",") and code.text(at + 1) == "="
    if word == "profile":
        return code.text(at + 1) == "(" and code.text(at + 2).startswith('"')
    after = code.skip(at + 1, "(" if word == "tuple" else "[")
    return word in _NEW_TYPES and code.is_word(after) and code.text(after) not in ("in", "T")


def _update_arrays(code: _Code) -> None:
    """Turn `real y[N]` into `array[N] real y`, and `real[,]` into `array[,] real`."""
    for at in code.find(*(TYPES - {"array", "tuple"})):
        start = at + 1
        is_unsized = code.text(start) == "[" and code.text(start + 1) in (",", "]")
        if not is_unsized:
            name = code.skip(code.skip(start, "<"), "[")
            start = name + 1
            if not code.is_word(name) or code.text(start) != "[":
                continue
        end = code.skip(start, "[")
        if is_unsized or code.text(end) in (";", "="):
            origin = code.tokens[at].origin
            sizes = [token._replace(origin=origin) for token in code.tokens[start:end]]
            code.tokens[at:end] = [Token("word", "array", origin), *sizes, *code.tokens[at:start]]


def _update_assignments(code: _Code) -> None:
    """Put `=` for each `<-` that assigns. Anywhere else it is "less than minus"."""
    for at in code.find(*_BEFORE_STATEMENT):
        if not code.is_word(at + 1):
            continue
        arrow = at + 2
        while code.text(arrow) == "[":
            arrow = code.skip(arrow, "[")
        if code.text(arrow) != "<" or code.tokens[arrow].kind != "arrow_tip":
            continue
        if code.text(at + 1) != "return" and code.text(code.seek(arrow, ";")) == ";":
            code.replace(arrow, arrow + 2, "=")


def _update_increments(code: _Code) -> None:
    """Put `target += x` for `increment_log_prob(x)` and for `lp__ = lp__ + x`."""
    for at in code.find("increment_log_prob"):
        end = code.skip(at + 1, "(")
        if code.text(at - 1) in _BEFORE_STATEMENT and end > at + 1 and code.text(end) == ";":
            del code.tokens[end - 1]
            code.replace(at, at + 2, "target +=")
    for at in code.find("lp__"):
        if code.has(at, "lp__", "=", "lp__", "+"):
            code.replace(at, at + 4, "target +=")
        elif code.has(at, "lp__", "=", "lp__", "-"):
            code.replace(at, at + 3, "target +=")
    for at in code.find("lp__"):
        raise InputError(
            f"{code.tokens[at].origin}: Stan no longer lets a program read or set lp__, and only "
            "`lp__ <- lp__ + term` has a form today. Write `target += term;` for each term."
        )


def _update_functions(code: _Code, fresh: Namer, complaint: Callable[[str], str]) -> dict[str, str]:
    """Give each function today's name and any bar, and return the `unobvious` changes."""

    def find_suffix(family: str) -> str:
        """Return the suffix of Stan's own density of this name, or "" if it has none."""
        for suffix in NORMALISED:
            if "Ill-typed" in complaint(f"model {{ target += {family}{suffix}([[0]] | [[0]]); }}"):
                return suffix
        return ""

    heads = _read_heads(code)
    # The old compiler let a suffix stand after `~`. But `~ gamma_log` may be meant as a log link.
    for at in code.find("~"):
        name = code.text(at + 1)
        has_suffix = name.endswith(NORMALISED) or (name.endswith("_log") and name in heads)
        if has_suffix and not any(name + suffix in heads for suffix in ("_log", *NORMALISED)):
            code.replace(at + 1, at + 2, name if find_suffix(name) else name.rpartition("_")[0])
    own_names, families = _rename_own_functions(code, heads, fresh, find_suffix)
    unobvious = {}
    for at in reversed(range(len(code.tokens))):
        name = new = code.text(at)
        is_called = code.is_word(at) and code.text(at + 1) == "("
        separator = code.seek(at + 2, ",", "|") if is_called else at
        if code.text(at - 1) == "~":
            new = families.get(name, name)
        elif name in heads:
            new = own_names.get(name, name)
        elif is_called and code.text(separator) != "|":  # no old function took a bar
            new = _rename_built_in(name, find_suffix)
            if new != name and new.endswith(NORMALISED) and find_suffix(name):
                unobvious[name] = new
        if new != name:
            code.replace(at, at + 1, new)
        takes_bar = new.endswith("_cdf") or (
            new != name and new.endswith((*NORMALISED, *_TAILS.values()))
        )
        is_applied = is_called and code.text(at - 1) not in ("~", "real")
        if is_applied and takes_bar and code.text(separator) == ",":
            code.replace(separator, separator + 1, "|")
    return unobvious


def _read_heads(code: _Code) -> dict[str, _Head]:
    """Return the head of each function that the program defines, by name."""
    heads = {}
    for at in code.scan(2) if code.has(0, "functions", "{") else ():
        if code.text(at) == "(" and code.text(at - 1) != "tuple":
            first = at + 1 + (code.text(at + 1) == "data")
            if code.text(first) == "array":
                first = code.skip(first + 1, "[")
            arity = 1 + sum(code.text(k) == "," for k in code.scan(at + 1))
            returns_real = code.text(at - 2) == "real" and code.text(at - 3) != "]"
            base = code.text(first) if code.is_word(first) else ""
            heads[code.text(at - 1)] = _Head(returns_real, base, arity if base else 0)
    return heads


def _rename_own_functions(
    code: _Code, heads: dict[str, _Head], fresh: Namer, find_suffix: Callable[[str], str]
) -> tuple[dict[str, str], dict[str, str]]:
    """Return the new names of the user's functions, and of their families that Stan now has too.

    A `_log` that is only a helper, such as `safe_log`, is no density, and keeps its name.
    """
    sampled = {code.text(at + 1) for at in code.find("~")}
    added = {code.text(at + 2) for at in code.find("target") if code.text(at + 1) == "+="}
    adjusts = bool(code.find("jacobian")) or any(
        code.text(at).endswith("_jacobian") and code.text(at) not in heads
        for at in (bracket - 1 for bracket in code.find("("))
    )
    names, families = {}, {}
    for name, head in heads.items():
        may_be_density = head.returns_real and head.arity > 0
        family = name.removesuffix("_log")
        is_density = family in sampled or (name in added and head.arity > 1)
        has_false_suffix = name.endswith("_cdf") and not may_be_density
        if has_false_suffix or (name.endswith("_jacobian") and not adjusts):
            names[name] = fresh(f"{name}_")
        elif family == name or name.endswith(tuple(_TAILS)):
            continue
        elif may_be_density and is_density and not any(family + s in heads for s in NORMALISED):
            families[family] = fresh(f"own_{family}") if find_suffix(family) else family
            names[name] = families[family] + ("_lpmf" if head.first_base == "int" else "_lpdf")
    for name, head in heads.items():
        for old, suffix in {**_TAILS, "_cdf": "_cdf"}.items():
            family = name.removesuffix(old)
            new = families.get(family, family) + suffix
            if family != name and head.returns_real and head.arity and new not in heads:
                names[name] = new
    return names, families


def _rename_built_in(name: str, find_suffix: Callable[[str], str]) -> str:
    """Return today's name for a function that the program calls and does not define."""
    if name in _RENAMED or not name.endswith("_log"):
        return _RENAMED.get(name, name)
    for old, suffix in _TAILS.items():
        if name.endswith(old):
            return name.removesuffix(old) + suffix
    family = name.removesuffix("_log")
    suffix = find_suffix(family)
    return family + suffix if suffix else name
