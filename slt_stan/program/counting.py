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
from slt_stan.program import ownership
from slt_stan.program.data import shape_of
from slt_stan.program.runner import Runner
from slt_stan.results import InputError, RunError
from slt_stan.split.census import Census
from slt_stan.split.observations import Rows
from slt_stan.split.pointwise import Reading

EACH_ONCE = "each once"  # in place of a digest of how often each observation is scored
PASS_N = "Pass n= (on the command line, --n)."
_MIN_BLOCK_WIDTH = 100  # observations in a block, where terms are repeated

GivenN = int | str | Callable[[Mapping[str, Any]], int] | None


@dataclass(frozen=True)
class Count:
    """The number of observations, the reason for it, and how the terms stand for them."""

    n: int | None
    reason: str  # for n, or for there being none
    repeats: Array | None = None  # how many observations each term stands for, unless one each
    why_no_terms: str = ""
    weights: Array | None = None  # of the terms, where they are no counts
    is_each_once: bool = False
    sizes: tuple[int, ...] = ()  # the number of terms in each group of observed variables
    owners: Array | None = None  # each term's row, where that was measured to find n
    row_count: int = 0  # of the rows that those number
    is_table: bool = False  # whether the repeats are the observed counts themselves
    is_empty: bool = False  # whether the likelihood has no terms with these data

    @property
    def doubts(self) -> Doubts:
        """A doubt if every term has the same weight below 1, as in a tempered program."""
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
        """A digest of how often each observation is scored, or empty if that is unknown."""
        if self.weights is not None:
            return hashlib.sha256(self.weights.astype("<f4").tobytes()).hexdigest()
        if self.repeats is None or self.is_table:
            return EACH_ONCE if self.is_each_once else ""
        uses = self.repeats
        if self.owners is not None:
            uses = np.bincount(self.owners[uses > 0], uses[uses > 0], self.row_count)
        if (uses == 1).all():
            return EACH_ONCE
        return hashlib.sha256(uses.astype("<i8").tobytes()).hexdigest()

    def observations(self, blocks: Iterable[Array], order: Array) -> Iterator[Array]:
        """Yield blocks with a column for each observation, from blocks of terms in `order`."""
        first = 0
        for block in blocks:
            if self.repeats is None:
                yield block
                continue
            repeats = self.repeats[order[first : first + block.shape[1]]]
            first += block.shape[1]
            columns = np.repeat(np.arange(len(repeats)), repeats)
            width = max(block.shape[1], _MIN_BLOCK_WIDTH)
            for start in range(0, len(columns), width):
                chosen = columns[start : start + width]
                yield block[:, chosen] / repeats[chosen]


def _count_slots(runner: Runner) -> tuple[int, ...]:
    """Return the number of terms in each group of observed variables."""
    layout = runner.tempered.pointwise.observed.layout
    program = runner.tempered.original
    computed = program.find_declarations("transformed parameters", "generated quantities")
    shapes = {}
    for name, _ in layout.groups:
        if name in computed:
            shape = shape_of(program, computed[name], runner.values)
        else:
            shape = np.shape(runner.values[name])
        if shape is None:
            raise InputError(
                f"Declare the size of {name} with data variables, as in vector[N] {name}."
            )
        shapes[name] = shape
    return tuple(layout.sizes(shapes))


def count(given: tuple[int, str] | None, runner: Runner, points: Arrays | None) -> Count:
    """Return the count of the observations, with the user's n and its reason if `take_given`.

    With `points` of the parameters, what the program's text suggests is also measured.
    """
    reading = runner.tempered.pointwise.observed
    sizes = _count_slots(runner)
    inferred = dataclasses.replace(_count_from_text(runner, reading, sum(sizes)), sizes=sizes)
    why_no_terms = reading.layout.why_no_terms
    if points and not inferred.is_empty:
        with contextlib.suppress(RunError):  # the interpreter cannot run it
            copied = _count_copies(runner, points)
            if copied:
                inferred, why_no_terms = copied, ""
            elif inferred.n and not reading.layout.is_plain and not (why_no_terms and given):
                measure = _without_unused_rows if why_no_terms else _without_zero_terms
                inferred = measure(inferred, runner, points)
                inferred = _count_table(inferred, runner, points, not why_no_terms) or inferred
    if given is None or inferred.is_empty:
        return dataclasses.replace(inferred, why_no_terms=why_no_terms or inferred.why_no_terms)
    n, reason = given
    repeats = inferred.repeats if n == inferred.n else None
    return dataclasses.replace(
        inferred, n=n, reason=reason, repeats=repeats, why_no_terms=why_no_terms
    )


def _count_copies(runner: Runner, points: Arrays) -> Count | None:
    """Return the count, or None unless each term of the copies proves to be one observation's."""
    reading = runner.tempered.pointwise.copies
    if not (reading and runner.has_light_terms):
        return None
    apart = reading.layout.rows
    names = tuple(name for (name,), _ in apart)
    # Variables of one length may be the parts of the same observations, as brms's responses are.
    are_alike = len({runner.values[name].shape[:1] for name in names}) == 1 < len(names)
    candidates: list[Rows] = [apart, ((names, 1),)] if are_alike else [apart]
    for numbering in candidates:
        measured = _count_by_rows(runner, points, reading, numbering)
        if measured:
            return measured
    return None


def _count_by_rows(
    runner: Runner, points: Arrays, reading: Reading, numbering: Rows
) -> Count | None:
    """Return the count, or None unless each term changes with just one row of this numbering."""
    gauge = ownership.Gauge(runner, runner.interpreter, points, numbering)
    slots = gauge.before.shape[1]
    inferred = dataclasses.replace(_count_from_text(runner, reading, slots), sizes=(slots,))
    if not inferred.n:
        return None
    measured = gauge.owners(must_decode=True)
    if not measured:
        return None
    inferred = _without_zero_terms(inferred, runner, points)
    repeats = np.ones(slots, int) if inferred.repeats is None else inferred.repeats
    if not measured.is_sole[repeats > 0].all():
        return None
    reason = "the number of terms, each of which changes with one observation alone."
    return Count(
        inferred.n, reason, repeats, sizes=(slots,), owners=measured.rows, row_count=gauge.count
    )


def _count_table(inferred: Count, runner: Runner, points: Arrays, by_term: bool) -> Count | None:
    """Return the count of a table whose likelihood is its cells' counts times log probabilities."""
    (name, _), *others = runner.tempered.pointwise.observed.layout.groups
    counts = np.asarray(runner.values.get(name, 0.0))
    if others or not runner.has_light_terms or not (counts % 1 == 0).all():
        return None
    if counts.min(initial=0) < 0 or counts.max(initial=0) < 2:
        return None
    repeats = _measure_repeats(runner, points, name) if by_term else None
    n = _sum_linear_cells(runner, points, name) if repeats is None else int(repeats.sum())
    if n is None:
        return None
    reason, is_table = f"the sum of the counts in {name}.", repeats is not None
    return Count(n, reason, repeats, is_each_once=True, sizes=inferred.sizes, is_table=is_table)


def _measure_repeats(runner: Runner, points: Arrays, name: str) -> Array | None:
    """Return the count that multiplies each term, or None unless each is one cell's."""
    counts = runner.values[name]
    terms = runner.log_lik(points, 0)
    each = _with_table(runner, name, np.ones_like(counts)).log_lik(points, 0)
    with np.errstate(all="ignore"):  # a cell that is skipped has 0 / 0
        repeats: Array = np.nan_to_num(terms[0] / each[0], posinf=0, neginf=0).round().astype(int)
        is_multiple = np.allclose(terms, repeats * each, rtol=1e-9, atol=0)
    are_counts = repeats.max() > 1 and np.isin(repeats[repeats != 0], counts).all()
    return repeats if is_multiple and are_counts else None


def _sum_linear_cells(runner: Runner, points: Arrays, name: str) -> int | None:
    """Return the sum of the cells that are used, or None unless the total is linear in them."""
    counts = np.asarray(runner.values[name])

    def gauge(table: Array) -> ownership.Gauge:
        changed, cells = _with_table(runner, name, table), (((name,), counts.ndim),)
        return ownership.Gauge(changed, runner.interpreter, points, cells, by_term=False)

    given, of_ones, of_both = map(gauge, (counts, np.ones_like(counts), 2 * counts + 1))
    is_linear = np.allclose(of_both.before, 2 * given.before + of_ones.before, rtol=1e-9, atol=0)
    is_used = given.used_rows() if is_linear and np.isfinite(given.before).any() else None
    return None if is_used is None or not is_used.any() else int(counts.ravel() @ is_used)


def _with_table(runner: Runner, name: str, table: Array) -> Runner:
    return dataclasses.replace(runner, values={**runner.values, name: table})


def _without_zero_terms(inferred: Count, runner: Runner, points: Arrays) -> Count:
    """Return the count without the terms that are zero whatever the parameters."""
    if not runner.has_light_terms:
        return inferred
    is_zero = ownership.always_zero(runner, runner.interpreter, points)
    before = np.ones(len(is_zero), int) if inferred.repeats is None else inferred.repeats
    return (
        _count_uses(inferred, np.where(is_zero, 0, before)) if before[is_zero].any() else inferred
    )


def _without_unused_rows(inferred: Count, runner: Runner, points: Arrays) -> Count:
    """Return the count without the rows that a likelihood with only a total does not use."""
    layout = runner.tempered.pointwise.observed.layout
    gauge = ownership.Gauge(runner, runner.interpreter, points, layout.rows, by_term=False)
    if gauge.count != sum(inferred.sizes):
        return inferred
    is_used = gauge.used_rows()
    if is_used is None:
        why = "The likelihood does not change with some of the observed values."
        return Count(None, f"n cannot be inferred. {why} {PASS_N}", sizes=inferred.sizes)
    if is_used.all():
        return inferred
    return _count_uses(inferred, is_used * (1 if inferred.repeats is None else inferred.repeats))


def _count_uses(inferred: Count, repeats: Array) -> Count:
    """Return the count in which each term stands for its number in `repeats`."""
    reason = f"the likelihood uses that many of the {len(repeats)} observations."
    if not repeats.any():
        return Count(None, NO_TERMS, is_empty=True, sizes=inferred.sizes)
    return Count(int(repeats.sum()), reason, repeats, sizes=inferred.sizes)


def merged_rows(runner: Runner, observed: str, counted: Count) -> bool:
    """Tell whether n counts rows that each hold several terms."""
    length, *_ = np.shape(runner.values[observed]) or (1,)
    return (
        counted.n == length != sum(counted.sizes)
        and all(size and size % length == 0 for size in counted.sizes)
        and counted.repeats is None
    )


def take_given(given: GivenN, data: Dataset, values: Mapping[str, Any]) -> tuple[int, str] | None:
    """Return the user's own n with its reason, or None if they gave none."""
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


def _count_from_text(runner: Runner, reading: Reading, slots: int) -> Count:
    """Return the count that the program's text and its census give for `slots` terms."""
    layout, census = reading.layout, reading.census

    def unknown(why: str, spoils_terms: bool = False) -> Count:
        """Return a count with no n, for this reason."""
        advice = f"{why} {PASS_N}"
        why_no_terms = advice if spoils_terms else ""
        return Count(None, f"n cannot be inferred. {advice}", why_no_terms=why_no_terms)

    why = layout.why_no_n or census.why_no_n
    if why:
        return unknown(why, census.hides_weights)
    description = " plus the ".join(
        f"{'rows' if depth < np.ndim(runner.values.get(name, 0)) else 'values'} of {name}"
        for name, depth in layout.groups
    )
    each_once = Count(slots, f"the number of {description}.", is_each_once=True)
    tally = _run_census(runner, census)
    if tally is None:
        return each_once if slots else Count(None, NO_TERMS, is_empty=True)
    most, least, plain = tally[:-1].reshape(3, -1)
    untraced = tally[-1]
    uses = np.where((most == 0) & np.isinf(least), plain, most)
    if not uses.any() and not untraced and np.isinf(least).all():
        return Count(None, NO_TERMS, is_empty=True)
    if len(uses) != slots:  # the program's own log_lik has other observations than its data have
        return each_once
    if untraced:
        if slots in (untraced, untraced + uses.sum()):
            return each_once
        return unknown(
            f"The likelihood has {untraced + uses.sum():g} terms for {slots} {description}."
        )
    if (uses % 1).any() or (least < most).any():
        why = "The likelihood's terms have weights that are no counts of repeated observations."
        return dataclasses.replace(unknown(why, spoils_terms=True), weights=uses)
    if (uses == 1).all():
        return each_once
    reason = (
        f"the sum of the weights of the {slots} {description}."
        if uses.max() > 1
        else f"the likelihood uses that many of the {slots} {description}."
    )
    return Count(int(uses.sum()), reason, uses.astype(int))


def _run_census(runner: Runner, census: Census) -> Array | None:
    """Return the census's tally of how each observation is used, or None if there is none."""
    if not census.text:
        return None
    source = Source(
        f"the count of the observations of {runner.name}", census.text, Optimiser("minimal")
    )
    data = {name: runner.data()[name] for name in source.parse().find_declarations("data")}
    (placeholder,) = source.parse().find_declarations("parameters")
    try:
        output = choice.choose("auto", source, data).run(
            lambda engine: engine.bind(source, data, 0, 1).generate({placeholder: np.zeros(1)})
        )
    except RunError:  # the model fails on these data too, and will say where
        return None
    tally: Array = output[census.result][0]
    return tally
