"""Read a hypothesis such as `b[2] == 0` or `0 < b[1] < b[2]`. Nothing else reaches a program."""

import itertools
import math
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from slt_stan.language import syntax
from slt_stan.language.printer import show
from slt_stan.language.syntax import Expr, Program, Stmt, TypeSpec
from slt_stan.results import InputError

MAX_CHARACTERS = 10_000
PLAIN = ("real", "vector", "row_vector", "matrix")
_AXIS = r"\s*(?:\d{1,9}|(?:\d{1,9})?\s*:\s*(?:\d{1,9})?)?\s*"
_PART = re.compile(rf"([A-Za-z]\w*)\s*(?:\[({_AXIS}(?:,{_AXIS})*)\])?")
_FORMS = '"b[2] == 0", "b[2:4] == 0", "b[1] < b[2]" or "0 < sigma < 1"'


class Part(NamedTuple):
    """A parameter, or some of its elements."""

    name: str
    axes: tuple[tuple[int, int | None], ...]  # the first and last index; None for the end

    def __str__(self) -> str:
        return show(self.expr)

    @property
    def is_whole(self) -> bool:
        return all(axis == (1, None) for axis in self.axes)

    @property
    def is_single(self) -> bool:
        return all(first == last for first, last in self.axes)

    @property
    def expr(self) -> Expr:
        places = (
            syntax.number(first)
            if first == last
            else syntax.span(syntax.number(first), syntax.number(last) if last else syntax.EMPTY)
            for first, last in self.axes
        )
        whole = syntax.name(self.name)
        return whole if self.is_whole else syntax.index(whole, *places)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(first - 1, last) for first, last in self.axes)

    def for_each(
        self,
        spec: TypeSpec,
        fresh: Callable[[str], str],
        statement: Callable[[Callable[[str], Expr]], Stmt],
    ) -> Stmt:
        """`statement` is given what picks the current element from a variable of this shape."""
        places, loops = [], []
        for (first, last), size in zip(self.axes, spec.shape, strict=True):
            places.append(syntax.number(first) if first == last else syntax.name(fresh("i")))
            if first != last:
                end = syntax.number(last) if last else size
                loops.append((places[-1].text, syntax.span(syntax.number(first), end)))
        inner = statement(
            lambda k: syntax.index(syntax.name(k), *places) if places else syntax.name(k)
        )
        for counter, head in reversed(loops):
            inner = Stmt("for", counter, (head,), (inner,), origin=inner.origin)
        return inner

    def contains(self, other: "Part") -> bool:
        return self.name == other.name and all(
            a <= c and (d or math.inf) <= (b or math.inf)
            for (a, b), (c, d) in zip(self.axes, other.axes, strict=True)
        )

    def overlaps(self, other: "Part") -> bool:
        return self.name == other.name and all(
            a <= (d or math.inf) and c <= (b or math.inf)
            for (a, b), (c, d) in zip(self.axes, other.axes, strict=True)
        )


class Hypotheses(NamedTuple):
    held: dict[Part, float]
    ordered: tuple[tuple[Part | float, Part | float], ...]  # the smaller of each pair is first

    @property
    def parts(self) -> list[Part]:
        sides = (side for pair in self.ordered for side in pair if isinstance(side, Part))
        return [*self.held, *dict.fromkeys(sides)]


def read(texts: Iterable[str], program: Program) -> Hypotheses:
    held: dict[Part, float] = {}
    ordered = []
    for text in texts:
        for left, sign, right in _comparisons(text, program):
            if sign != "==":
                ordered.append((left, right) if sign[0] == "<" else (right, left))
                continue
            chosen, value = (left, right) if isinstance(left, Part) else (right, left)
            if not isinstance(chosen, Part) or isinstance(value, Part):
                raise InputError(
                    f"{text!r}: a parameter can be held only at a number. To test that two are "
                    "equal, make their difference a parameter."
                )
            if held.setdefault(chosen, value) != value:
                raise InputError(f"{chosen} is held at two values.")
    found = Hypotheses(held, tuple(ordered))
    for one, other in itertools.combinations(found.parts, 2):
        if one.overlaps(other):
            raise InputError(f"{one} and {other} overlap. Name each element in one way only.")
    for pair in ordered:
        sides = [side for side in pair if isinstance(side, Part)]
        for side in sides:
            if side in held:
                raise InputError(f"{side} is both held and ordered. Put its value in its place.")
            if not side.is_single and (len(sides) > 1 or not side.is_whole):
                raise InputError(
                    f"{side} is several elements. Order single ones, or give a whole parameter "
                    "numbers as bounds."
                )
    return found


def part(text: object, program: Program) -> Part:
    if not isinstance(text, str) or not (match := _PART.fullmatch(text.strip())):
        raise InputError(f"Cannot read {text!r} as a parameter, such as tau, b[2] or b[2:4].")
    declared, name = program.declared("parameters"), match[1]
    if name not in declared or not (spec := declared[name].type):
        is_derived = name in program.declared("transformed parameters", "generated quantities")
        raise InputError(
            f"{name} is {'computed from the parameters' if is_derived else 'no parameter'}. Name "
            f"one from the parameters block: {', '.join(declared)}."
        )
    axes = []
    for axis in match[2].split(",") if match[2] is not None else ():
        first, colon, last = (word.strip() for word in axis.partition(":"))
        end = last if colon else first
        axes.append((int(first or 1), int(end) if end else None))
    if len(axes) > len(spec.shape) or any(a < 1 or (b is not None and b < a) for a, b in axes):
        raise InputError(
            f"{text.strip()} is no part of {name}, which takes {len(spec.shape)} indices, "
            "counting from 1."
        )
    return Part(name, (*axes, *[(1, None)] * (len(spec.shape) - len(axes))))


def named(given: Any, label: str) -> dict[Hashable, list[str]]:
    """Texts by name, from one text, a list or a mapping. An entry may itself be a list of them."""

    def listed(entry: Any) -> list[str]:
        texts = [entry] if isinstance(entry, str) else entry
        if not (
            isinstance(texts, list | tuple) and texts and all(isinstance(t, str) for t in texts)
        ):
            raise InputError(f'{label} must name parameters, as in ["b[1]", "b[2:4]", "tau"].')
        return list(texts)

    if isinstance(given, Mapping) and given:
        return {name: listed(entry) for name, entry in given.items()}
    entries = given if isinstance(given, list | tuple) and given else [given]
    found: dict[Hashable, list[str]] = {", ".join(own): own for own in map(listed, entries)}
    if len(found) < len(entries):
        raise InputError(f"{label} has an entry twice.")
    return found


def _comparisons(text: str, program: Program) -> Iterator[tuple[Part | float, str, Part | float]]:
    if not isinstance(text, str) or len(text) > MAX_CHARACTERS:
        raise InputError(f"A hypothesis is text of up to {MAX_CHARACTERS} characters: {_FORMS}.")
    for clause in re.split(r"&&?|;|\band\b|,(?![^\[]*\])", text):
        words = re.split(r"([<>]=?|==?)", clause)
        if len(words) < 3:
            raise InputError(f"Cannot read the hypothesis {text!r}. Write it as {_FORMS}.")
        sides = [_side(word, program) for word in words[::2]]
        signs = ["==" if sign == "=" else sign for sign in words[1::2]]
        if set(signs) == {"=="} and not isinstance(sides[-1], Part):  # as in a == b == 0
            yield from ((side, "==", sides[-1]) for side in sides[:-1])
            continue
        for left, sign, right in zip(sides, signs, sides[1:], strict=False):
            if not (isinstance(left, Part) or isinstance(right, Part)):
                raise InputError(f"{text!r} compares two numbers. Write it as {_FORMS}.")
            yield left, sign, right


def _side(word: str, program: Program) -> Part | float:
    if re.fullmatch(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?[0-2]?\d{1,2})?\s*", word):
        return float(word)
    found = part(word, program)
    spec = program.declared("parameters")[found.name].type
    if spec and spec.base not in PLAIN:
        raise InputError(
            f"{found.name} is a {spec.base}, whose elements are tied together, so none can be held "
            "or ordered by itself."
        )
    return found
