"""Draw the observed variables from a user's likelihood, once that way of drawing has been checked.

There are two checks. The likelihood's total mass over the drawn values must not change with the
parameters, and the untouched program's density must not refute the draws.
"""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from slt_stan import progress
from slt_stan.core import Array
from slt_stan.engines import choice
from slt_stan.engines.protocol import Refused
from slt_stan.forward import prior
from slt_stan.forward.drawing import Drawer, Drawn, Listing, is_steady
from slt_stan.forward.joint_laws import JOINT_LAWS
from slt_stan.forward.recording import Variant, list_derived_integers
from slt_stan.forward.sites import Unreadable
from slt_stan.language import syntax
from slt_stan.language.printer import headline
from slt_stan.language.syntax import Origin
from slt_stan.posterior.observations import Arrays
from slt_stan.posterior.prior_checks import NO_TERMS
from slt_stan.posterior.simulator import find_failed
from slt_stan.program import new_data
from slt_stan.program.referee import Referee
from slt_stan.program.runner import Runner
from slt_stan.results import InputError, RunError
from slt_stan.split import summaries

_POINTS, _LEAST_RADIUS = 24, 0.05  # random parameters, at which the mass is compared
_TRIED_POINTS = 4  # random and given ones, until one gives data that the program can score
# The test binds the program to each data set. A large one needs fewer, as each shows more.
_FEWEST_SETS, _MOST_SETS, _TESTED_BYTES = 6, 48, 60e6

_CENSORED = (
    "It is the probability of a tail, and does not make up for a truncation of the other terms. If "
    "it stands for censored values, the program must say which those are by a branch on the value "
    "itself, such as `if (y[n] >= limit)`."
)
_OF_SUMMARY = (
    "It depends on the observed values in a way that cannot be undone, as through their total, a "
    "count of them or a function that has no known inverse here."
)
_BY_HAND = (
    "It is a formula with none of Stan's distributions of an observed value in it, and the rest of "
    "the likelihood does not account for it. Use one of those, such as normal or ordered_logistic."
)
_NOT_NORMALISED = "Its total over all values changes with the parameters, so it is no distribution."
_REFUTED = (
    "Data drawn from its statements fit the program better at other parameters than at those that "
    "made them. So the likelihood is not the distribution that it appears to be."
)
_IMPOSSIBLE = "Data drawn from its statements have no density under the program itself."
_OF_OTHER_ROWS = (
    "In {name}, a row's distribution depends on the other rows or on their number, so at new data "
    "it would be another model than the one that was fitted. A data variable's own mean, sd, "
    "variance, min and max are kept from the fit. Compute any other such quantity in Python, and "
    "pass it as data."
)
_UNCHECKED = "The simulator was not tested against the program's density, which {why}."


# The notes on each program that has passed the second check. A study draws many data sets from one.
_TESTED: dict[Listing, tuple[str, ...]] = {}


class Likelihood:
    """A program's likelihood with given sizes and predictors."""

    def __init__(self, runner: Runner, observed: Sequence[str]) -> None:
        program = runner.tempered.likelihood_alone
        has_parameters = bool(runner.tempered.original.find_declarations("parameters"))
        if program is None or (has_parameters and not runner.can_evaluate):
            why = "has tuple or complex parameters" if program else "is known only by log_lik="
            raise InputError(f"{runner.name} cannot be simulated from, because it {why}.")
        self._runner, self._observed = runner, observed
        self._listing = Listing.of(runner.name, program)
        self._start = prior.find_typical_point(runner.original, runner.values)
        self._drawn_at_random: Arrays = {}  # whether each element was, at the random points
        self._start |= {name: runner.values[name] for name in observed}

    @property
    def notes(self) -> tuple[str, ...]:
        """What the checks could not do."""
        return _TESTED.get(self._listing, ())

    @property
    def keeps_totals(self) -> bool:
        """Whether its draws keep the totals of the given counts, as a multinomial's do."""
        families = {site.family for site in self._drawer.recording.sites}
        return any(JOINT_LAWS[family].keeps_total for family in families & JOINT_LAWS.keys())

    def is_conditional(self, name: str, is_drawn: Array) -> bool:
        """Tell whether some of a variable's elements are drawn in some draws only.

        `is_drawn` is of the latest draws, which may be too few to show it by themselves.
        """
        every = np.concatenate([is_drawn, self._drawn_at_random[name]])
        return bool((every.any(axis=0) & ~every.all(axis=0)).any())

    def at_new_data(self, runner: Runner, changed: Collection[str]) -> "Likelihood":
        """Return the likelihood of other rows, with any summary of the data kept as it is here."""
        if not changed:
            return Likelihood(runner, self._observed)
        program = summaries.keep_fitted(self._listing.program, changed)
        fitted = {summaries.name_fitted(name): each for name, each in self._runner.values.items()}
        tempered = dataclasses.replace(runner.tempered, likelihood_alone=program)

        def on(values: Mapping[str, Any]) -> Likelihood:
            other = dataclasses.replace(runner, tempered=tempered, values={**values, **fitted})
            return Likelihood(other, self._observed)

        new = on(runner.values)
        # The untouched program would take its summaries afresh, so it is asked at the fitted rows.
        self.draw(self._random_points, _POINTS, np.random.default_rng(0))
        _TESTED[new._listing] = self.notes
        joined = on(new_data.join_data(self._runner, runner, self._observed))
        # A series, or a run of the fitted rows, may depend on where it starts.
        is_placed = self._drawer.needs_sweeps or _share_first_rows(self._runner, runner, changed)
        fits = self._agrees_with(joined) and (is_placed or new._agrees_with(joined, at_end=True))
        if not fits or not new._agrees_with(
            on(new_data.join_data(runner, self._runner, self._observed))
        ):
            raise InputError(_OF_OTHER_ROWS.format(name=runner.name))
        return new

    def _agrees_with(self, longer: "Likelihood", *, at_end: bool = False) -> bool:
        """Tell whether its rows have the same distributions at the start, or the end, of more."""
        point = {name: values[[_POINTS // 2]] for name, values in self._random_points.items()}
        variant = self._drawer.variant
        ours, theirs = (
            drawer.split(drawer.summarise_distributions(point))
            for drawer in (self._make_drawer(variant), longer._make_drawer(variant))
        )
        for name, (own,) in ours.items():
            (whole,) = theirs[name]
            part = whole[len(whole) - len(own) :] if at_end else whole[: len(own)]
            if not np.allclose(own, part, rtol=1e-9, atol=1e-12):
                return False
        return True

    def _make_drawer(self, variant: Variant) -> Drawer:
        return Drawer(self._listing, self._observed, self._runner.values, self._start, variant)

    def draw(
        self, points: Arrays, count: int, rng: np.random.Generator
    ) -> tuple[dict[str, Array], Arrays]:
        """Return the observed variables at each point, and whether each element was drawn."""
        try:
            with np.errstate(all="ignore"):
                drawer = self._drawer
                if self._listing not in _TESTED:
                    _TESTED[self._listing] = self._test_against_density(points)
            drawn = drawer.draw(points, count, rng)
        except Unreadable as refusal:
            raise self._refuse(*refusal.args) from None
        except RunError as error:  # whose lines are those of a rewrite
            raise type(error)(self._runner.explain(error, self._runner.original)) from None
        return drawer.split(drawn.elements), drawer.split(drawn.is_drawn)

    @functools.cached_property
    def _drawer(self) -> Drawer:
        if list_derived_integers(self._listing.program):
            # Those are slow to recompute. What is no distribution without that is none with it.
            self._find_drawer(holds_integers=True)
        return self._find_drawer(holds_integers=False)

    def _find_drawer(self, *, holds_integers: bool) -> Drawer:
        """Return the first reading whose mass is the same at all the random points, or raise."""
        rng = np.random.default_rng(0)
        declared = self._runner.tempered.original.find_declarations("data")
        specs = [declared[name].type for name in self._observed]
        for within_bounds in [False, True][: 1 + any(spec and spec.bounds for spec in specs)]:
            variant = Variant(within_bounds, holds_integers)
            drawer = self._make_drawer(variant)
            drawer.require_order(self._random_points, _POINTS, rng)
            drawn = drawer.draw(self._random_points, _POINTS, rng)
            masses = drawn.log_mass, drawn.log_mass - drawn.log_slopes
            if drawer.recording.sites and not drawn.is_drawn.any() and not drawn.log_mass.any():
                raise InputError(NO_TERMS)
            if drawer.recording.sites and any(map(is_steady, masses)):
                is_whole = ~np.isnan(drawn.elements).all(axis=1)
                self._drawn_at_random = drawer.split(drawn.is_drawn[is_whole])
                return drawer
        raise Unreadable(*self._find_culprit(drawer, drawn))

    @functools.cached_property
    def _random_points(self) -> Arrays:
        """Parameters that lie ever nearer to the origin of their unconstrained coordinates."""
        bound = prior.bind_parameters(self._runner.original, self._runner.values)
        radii = np.geomspace(1, _LEAST_RADIUS, _POINTS)[:, None]
        positions = radii * np.random.default_rng(0).uniform(-1, 1, (_POINTS, bound.dimension()))
        return bound.constrain(positions) if positions.size else {}

    @progress.bar("Checking the simulator")
    def _test_against_density(self, given: Arrays) -> tuple[str, ...]:
        """Raise if the untouched program refutes the draws. Return a note if it cannot be asked."""
        runner, drawer, rng = self._runner, self._drawer, np.random.default_rng(0)
        if not self._random_points:
            return ()
        if not (runner.prior_source and choice.is_interpreted(runner.original, runner.values)):
            return (_UNCHECKED.format(why="would take a compile"),)
        size = choice.interpreted_size(runner.original, runner.values)
        count = int(np.clip(_TESTED_BYTES / size, _FEWEST_SETS, _MOST_SETS))
        points = {
            name: np.concatenate([values[:: _POINTS // _TRIED_POINTS], given[name][:_TRIED_POINTS]])
            for name, values in self._random_points.items()
        }
        has_overflowed = True
        for row in range(len(next(iter(points.values())))):
            point = {name: values[[row]] for name, values in points.items()}
            repeated = {name: values.repeat(count, axis=0) for name, values in point.items()}
            sets = drawer.split(drawer.draw(repeated, count, rng).elements)
            if find_failed(sets).any():
                continue
            try:
                has_overflowed, is_refuted = False, Referee(runner, point).judge(sets, rng)
            except Refused:
                return (_UNCHECKED.format(why="would take a compile"),)
            if is_refuted:
                raise Unreadable(None, _REFUTED)
            if is_refuted is not None:
                return ()
        if has_overflowed:
            return (_UNCHECKED.format(why="overflows at all the parameters that were tried"),)
        raise Unreadable(None, _IMPOSSIBLE)

    def _find_culprit(self, drawer: Drawer, drawn: Drawn) -> tuple[Origin | None, str]:
        """Return the statement that keeps the likelihood from being drawn, and the reason."""
        recording = drawer.recording
        drawing = {site.origin for site in recording.sites}
        varying = [
            stmt
            for stmt, totals in zip(recording.increments, drawn.terms.T, strict=False)
            if not is_steady(totals)
        ]
        candidates = sorted(varying or recording.increments, key=lambda s: s.origin in drawing)
        stmt = candidates[0]
        if any(function.endswith(syntax.CDF_SUFFIXES) for function in stmt.calls()):
            return stmt.origin, _CENSORED
        if stmt.origin in drawing:
            return stmt.origin, _NOT_NORMALISED
        return stmt.origin, _OF_SUMMARY if any(stmt.densities()) else _BY_HAND

    def _refuse(self, origin: Origin | None, reason: str) -> InputError:
        """Return an error that quotes the user's statement at this origin, or else the first."""
        tempered = self._runner.tempered
        stmt = tempered.original.find_statement(origin) or tempered.likelihood[0]
        return InputError(f"{stmt.origin}: `{headline(stmt)}`\nThis cannot be simulated. {reason}")


def _share_first_rows(fitted: Runner, new: Runner, changed: Collection[str]) -> bool:
    """Tell whether the shorter data set's predictors are the first rows of the longer one's."""
    pairs = [(fitted.values[k], new.values[k]) for k in changed if np.ndim(new.values[k])]
    return all(np.array_equal(one[: len(other)], other[: len(one)]) for one, other in pairs)
