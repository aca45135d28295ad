"""How many observations a user's program has with given data, and which terms stand for them."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from slt_stan import arguments
from slt_stan.core import Array
from slt_stan.dataset import Dataset
from slt_stan.engines import choice
from slt_stan.engines.source import Source
from slt_stan.models.user.data import shape_of
from slt_stan.models.user.runner import Runner
from slt_stan.results import InputError, StanError

PASS_N = "Pass n= (on the command line, --n)."
NO_TERMS = (
    "With these data the likelihood has no terms, so there is nothing to score. Look for a switch "
    "such as prior_only=1, or a count of zero."
)

GivenN = int | str | Callable[[Mapping[str, Any]], int] | None


@dataclass(frozen=True)
class Count:
    n: int | None
    reason: str  # for n, or for there being none
    repeats: Array | None = None  # how many observations each term stands for, unless one each
    why_no_terms: str = ""
    weights: Array | None = None  # of the terms, where they are no counts
    is_each_once: bool = False

    @property
    def doubts(self) -> tuple[str, ...]:
        if self.weights is None or np.ptp(self.weights) or self.weights[0] >= 1:
            return ()
        return (
            f"The whole likelihood is raised to the power {self.weights[0]:.3g}. If that is your "
            "own inverse temperature, it is applied on top of ours: remove it, or name it with "
            "inv_temp= and log_lik=.",
        )

    @property
    def digest(self) -> str:
        if self.weights is not None:
            return hashlib.sha256(self.weights.astype("<f4").tobytes()).hexdigest()
        if self.repeats is None:
            return "each once" if self.is_each_once else ""
        return hashlib.sha256(self.repeats.astype("<i8").tobytes()).hexdigest()

    def observations(self, blocks: Iterable[Array]) -> Iterator[Array]:
        """From blocks of terms to blocks that have a column for each observation."""
        first = 0
        for block in blocks:
            if self.repeats is None:
                yield block
                continue
            repeats, first = self.repeats[first : first + block.shape[1]], first + block.shape[1]
            columns = np.repeat(np.arange(len(repeats)), repeats)
            width = max(block.shape[1], 100)
            for start in range(0, len(columns), width):
                chosen = columns[start : start + width]
                yield block[:, chosen] / repeats[chosen]


def term_counts(runner: Runner) -> list[int]:
    """The number of pointwise terms in each group of observed variables."""
    layout, program = runner.tempered.layout, runner.tempered.original
    computed = program.declared("transformed parameters", "generated quantities")
    shapes = {}
    for name, _ in layout.groups:
        values = runner.values
        shape = (
            shape_of(program, computed[name], values)
            if name in computed
            else np.shape(values[name])
        )
        if shape is None:
            raise InputError(
                f"Declare the size of {name} with data variables, as in vector[N] {name}."
            )
        shapes[name] = shape
    return layout.sizes(shapes)


def count(given: GivenN, data: Dataset, runner: Runner) -> Count:
    inferred = _inferred(runner)
    if given is None or inferred.reason == NO_TERMS:
        return inferred
    n, reason = _given(given, data, runner)
    repeats = inferred.repeats if n == inferred.n else None
    return dataclasses.replace(inferred, n=n, reason=reason, repeats=repeats, why_no_terms="")


def merged_rows(runner: Runner, observed: str, counted: Count) -> bool:
    """Whether n counts rows that each hold several terms."""
    counts, (rows, *_) = term_counts(runner), np.shape(runner.values[observed]) or (1,)
    divide = counted.n == rows != sum(counts) and all(size and size % rows == 0 for size in counts)
    return divide and counted.repeats is None


def _given(given: GivenN, data: Dataset, runner: Runner) -> tuple[int, str]:
    if callable(given):
        plain = {
            name: value.item() if np.ndim(value) == 0 and hasattr(value, "item") else value
            for name, value in runner.values.items()
        }
        n = arguments.whole("The result of n", given({**data, **plain}), 1)
        return n, "given by the function n."
    if isinstance(given, str):
        value = runner.values.get(given, data.get(given))
        if np.ndim(value) or not isinstance(np.asarray(value).item(), int | float) or value % 1:
            raise InputError(f"n={given!r} must name a whole number in the data.")
        return arguments.whole(given, int(value), 1), f"the data variable {given}."
    return arguments.whole("n", given, 1), "as given."


def _inferred(runner: Runner) -> Count:
    layout, census = runner.tempered.layout, runner.tempered.census

    def unknown(why: str, spoils_terms: bool = False) -> Count:
        return Count(
            None, f"n cannot be inferred. {why} {PASS_N}", None, f"{why} {PASS_N}" * spoils_terms
        )

    if why := layout.why_no_n or census.why_no_n:
        return unknown(why, census.hides_weights)
    slots = sum(term_counts(runner))
    things = " plus the ".join(
        f"{'rows' if depth < np.ndim(runner.values.get(name, 0)) else 'values'} of {name}"
        for name, depth in layout.groups
    )
    whole = Count(slots, f"the number of {things}.", is_each_once=True)
    if (tally := _tally(runner)) is None:
        return whole if slots else Count(None, NO_TERMS)
    (most, least, plain), untraced = tally[:-1].reshape(3, -1), tally[-1]
    uses = np.where((most == 0) & np.isinf(least), plain, most)
    if not uses.any() and not untraced and np.isinf(least).all():
        return Count(None, NO_TERMS)
    if len(uses) != slots:  # the program's own log_lik has other observations than its data have
        return whole
    if untraced:
        if slots in (untraced, untraced + uses.sum()):
            return whole
        return unknown(f"The likelihood has {untraced + uses.sum():g} terms for {slots} {things}.")
    if (uses % 1).any() or (least < most).any():
        why = "The likelihood's terms have weights that are no counts of repeated observations."
        return dataclasses.replace(unknown(why, spoils_terms=True), weights=uses)
    if (uses == 1).all():
        return whole
    reason = (
        f"the sum of the weights of the {slots} {things}."
        if uses.max() > 1
        else f"the likelihood uses that many of the {slots} {things}."
    )
    return Count(int(uses.sum()), reason, uses.astype(int))


def _tally(runner: Runner) -> Array | None:
    census = runner.tempered.census
    if not census.text:
        return None
    source = Source(f"the count of the observations of {runner.name}", census.text)
    data = {name: runner.data()[name] for name in source.parsed().declared("data")}
    (placeholder,) = source.parsed().declared("parameters")
    try:
        output = choice.choose("auto", source, data).run(
            lambda engine: engine.bind(source, data, 0, 1).generate({placeholder: np.zeros(1)})
        )
    except StanError:  # the model fails on these data too, and will say where
        return None
    tally: Array = output[census.result][0]
    return tally
