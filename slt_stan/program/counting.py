"""How many observations a user's program has with given data, and which terms stand for them."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from slt_stan import arguments
from slt_stan.core import Array
from slt_stan.dataset import Dataset
from slt_stan.doubts import Code, Doubt, Doubts
from slt_stan.engines import choice
from slt_stan.engines.optimiser import Optimiser
from slt_stan.engines.source import Source
from slt_stan.posterior.observations import Arrays
from slt_stan.posterior.prior_checks import NO_TERMS
from slt_stan.program import rows
from slt_stan.program.data import shape_of
from slt_stan.program.runner import Runner
from slt_stan.results import InputError, StanError
from slt_stan.split.census import Census
from slt_stan.split.observations import Rows
from slt_stan.split.pointwise import Reading

EACH_ONCE = "each once"  # in place of a digest of how often each observation is scored
PASS_N = "Pass n= (on the command line, --n)."

GivenN = int | str | Callable[[Mapping[str, Any]], int] | None


@dataclass(frozen=True)
class Count:
    n: int | None
    reason: str  # for n, or for there being none
    repeats: Array | None = None  # how many observations each term stands for, unless one each
    why_no_terms: str = ""
    weights: Array | None = None  # of the terms, where they are no counts
    is_each_once: bool = False
    sizes: tuple[int, ...] = ()  # the number of terms in each group of observed variables
    owners: Array | None = None  # each term's row, where that was measured to find n
    row_count: int = 0  # of the rows that those number
    is_empty: bool = False  # whether the likelihood has no terms with these data

    @property
    def doubts(self) -> Doubts:
        if self.weights is None or np.ptp(self.weights) or self.weights[0] >= 1:
            return ()
        return (
            Doubt(
                Code.TEMPERED_TWICE,
                f"The whole likelihood is raised to the power {self.weights[0]:.3g}. If that is "
                "your own inverse temperature, it is applied on top of ours: remove it, or name it "
                "with inv_temp= and log_lik=.",
            ),
        )

    @property
    def digest(self) -> str:
        if self.weights is not None:
            return hashlib.sha256(self.weights.astype("<f4").tobytes()).hexdigest()
        if self.repeats is None:
            return EACH_ONCE if self.is_each_once else ""
        uses = self.repeats
        if self.owners is not None:
            uses = np.bincount(self.owners[uses > 0], uses[uses > 0], self.row_count)
        if (uses == 1).all():
            return EACH_ONCE
        return hashlib.sha256(uses.astype("<i8").tobytes()).hexdigest()

    def observations(self, blocks: Iterable[Array], order: Array) -> Iterator[Array]:
        """From blocks of terms, in that order, to blocks with a column for each observation."""
        first = 0
        for block in blocks:
            if self.repeats is None:
                yield block
                continue
            repeats = self.repeats[order[first : first + block.shape[1]]]
            first += block.shape[1]
            columns = np.repeat(np.arange(len(repeats)), repeats)
            width = max(block.shape[1], 100)
            for start in range(0, len(columns), width):
                chosen = columns[start : start + width]
                yield block[:, chosen] / repeats[chosen]


def _sizes(runner: Runner) -> tuple[int, ...]:
    layout, program = runner.tempered.pointwise.observed.layout, runner.tempered.original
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
    return tuple(layout.sizes(shapes))


def count(given: tuple[int, str] | None, runner: Runner, points: Arrays | None) -> Count:
    """With `points` of the parameters, what the program's text suggests is also measured."""
    reading, sizes = runner.tempered.pointwise.observed, _sizes(runner)
    inferred = dataclasses.replace(_read(runner, reading, sum(sizes)), sizes=sizes)
    why_no_terms = reading.layout.why_no_terms
    if points and not inferred.is_empty:
        with contextlib.suppress(StanError):  # the interpreter cannot run it
            if copied := _of_copies(runner, points):
                inferred, why_no_terms = copied, ""
            elif inferred.n and not reading.layout.is_plain and not (why_no_terms and given):
                measure = _without_unused_rows if why_no_terms else _without_zero_terms
                inferred = measure(inferred, runner, points)
    if given is None or inferred.is_empty:
        return dataclasses.replace(inferred, why_no_terms=why_no_terms or inferred.why_no_terms)
    n, reason = given
    repeats = inferred.repeats if n == inferred.n else None
    return dataclasses.replace(
        inferred, n=n, reason=reason, repeats=repeats, why_no_terms=why_no_terms
    )


def _of_copies(runner: Runner, points: Arrays) -> Count | None:
    """None unless each term of the copies turns out to be one observation's."""
    reading = runner.tempered.pointwise.copies
    if not (reading and runner.has_light_terms):
        return None
    apart = reading.layout.rows
    names = tuple(name for (name,), _ in apart)
    # Variables of one length may be the parts of the same observations, as brms's responses are.
    are_alike = len({runner.values[name].shape[:1] for name in names}) == 1 < len(names)
    readings = (
        _by_rows(runner, points, reading, own) for own in (apart, *[((names, 1),)] * are_alike)
    )
    return next(filter(None, readings), None)


def _by_rows(runner: Runner, points: Arrays, reading: Reading, own: Rows) -> Count | None:
    gauge = rows.Gauge(runner, runner.interpreter, points, own)
    slots = gauge.before.shape[1]
    found = dataclasses.replace(_read(runner, reading, slots), sizes=(slots,))
    if not found.n or not (owners := gauge.owners(must_decode=True)):
        return None
    found = _without_zero_terms(found, runner, points)
    repeats = np.ones(slots, int) if found.repeats is None else found.repeats
    if not owners.is_sole[repeats > 0].all():
        return None
    reason = "the number of terms, each of which changes with one observation alone."
    return Count(
        found.n, reason, repeats, sizes=(slots,), owners=owners.rows, row_count=gauge.count
    )


def _without_zero_terms(read: Count, runner: Runner, points: Arrays) -> Count:
    if not runner.has_light_terms:
        return read
    is_zero = rows.always_zero(runner, runner.interpreter, points)
    before = np.ones(len(is_zero), int) if read.repeats is None else read.repeats
    return _using(read, np.where(is_zero, 0, before)) if before[is_zero].any() else read


def _without_unused_rows(read: Count, runner: Runner, points: Arrays) -> Count:
    """For a likelihood that has only a total."""
    layout = runner.tempered.pointwise.observed.layout
    gauge = rows.Gauge(runner, runner.interpreter, points, layout.rows, by_term=False)
    if gauge.count != sum(read.sizes) or (
        (is_used := gauge.used_rows()) is not None and is_used.all()
    ):
        return read
    if is_used is None:
        why = "The likelihood does not change with some of the observed values."
        return Count(None, f"n cannot be inferred. {why} {PASS_N}", sizes=read.sizes)
    return _using(read, is_used * (1 if read.repeats is None else read.repeats))


def _using(read: Count, repeats: Array) -> Count:
    reason = f"the likelihood uses that many of the {len(repeats)} observations."
    if not repeats.any():
        return Count(None, NO_TERMS, is_empty=True, sizes=read.sizes)
    return Count(int(repeats.sum()), reason, repeats, sizes=read.sizes)


def merged_rows(runner: Runner, observed: str, counted: Count) -> bool:
    """Whether n counts rows that each hold several terms."""
    counts, (length, *_) = counted.sizes, np.shape(runner.values[observed]) or (1,)
    divide = counted.n == length != sum(counts) and all(
        size and size % length == 0 for size in counts
    )
    return divide and counted.repeats is None


def given(given: GivenN, data: Dataset, values: Mapping[str, Any]) -> tuple[int, str] | None:
    """The user's own n, with its reason."""
    if given is None:
        return None
    if callable(given):
        plain = {
            name: value.item() if np.ndim(value) == 0 and hasattr(value, "item") else value
            for name, value in values.items()
        }
        n = arguments.whole("The result of n", given({**data, **plain}), 1)
        return n, "given by the function n."
    if isinstance(given, str):
        value = values.get(given, data.get(given))
        if np.ndim(value) or not isinstance(np.asarray(value).item(), int | float) or value % 1:
            raise InputError(f"n={given!r} must name a whole number in the data.")
        return arguments.whole(given, int(value), 1), f"the data variable {given}."
    return arguments.whole("n", given, 1), "as given."


def _read(runner: Runner, reading: Reading, slots: int) -> Count:
    layout, census = reading.layout, reading.census

    def unknown(why: str, spoils_terms: bool = False) -> Count:
        return Count(
            None, f"n cannot be inferred. {why} {PASS_N}", None, f"{why} {PASS_N}" * spoils_terms
        )

    if why := layout.why_no_n or census.why_no_n:
        return unknown(why, census.hides_weights)
    things = " plus the ".join(
        f"{'rows' if depth < np.ndim(runner.values.get(name, 0)) else 'values'} of {name}"
        for name, depth in layout.groups
    )
    whole = Count(slots, f"the number of {things}.", is_each_once=True)
    if (tally := _tally(runner, census)) is None:
        return whole if slots else Count(None, NO_TERMS, is_empty=True)
    (most, least, plain), untraced = tally[:-1].reshape(3, -1), tally[-1]
    uses = np.where((most == 0) & np.isinf(least), plain, most)
    if not uses.any() and not untraced and np.isinf(least).all():
        return Count(None, NO_TERMS, is_empty=True)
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


def _tally(runner: Runner, census: Census) -> Array | None:
    if not census.text:
        return None
    source = Source(
        f"the count of the observations of {runner.name}", census.text, Optimiser("minimal")
    )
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
