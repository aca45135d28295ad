"""A user's likelihood at a few parameter values, as a function of the observed values."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from slt_stan.core import Array
from slt_stan.engines.optimiser import Optimiser
from slt_stan.engines.source import Source
from slt_stan.language import syntax
from slt_stan.language.printer import text_of
from slt_stan.posterior.observations import Arrays
from slt_stan.program.runner import Runner
from slt_stan.split import probing
from slt_stan.split.probing import Mark


@dataclass(frozen=True)
class Probe:
    """The observed variables' elements, laid end to end, are its *values*."""

    runner: Runner
    observed: Sequence[str]
    points: Arrays
    uses: Array  # how often the likelihood counts each value
    takes_whole_numbers: bool = False  # as such, though they are declared real

    @functools.cached_property
    def values(self) -> Array:
        """The values as they were observed."""
        return self.lay_out([self.runner.values[name] for name in self.observed])

    @property
    def is_whole_number(self) -> Array:
        """Whether each value can only be an integer."""
        flags = [self.runner.values[name].dtype.kind == "i" for name in self.observed]
        return (self.lay_out(flags) > 0) | self.takes_whole_numbers

    @property
    def rows(self) -> Array:
        """The row of each value. They are all in one if the data cannot be cut into rows."""
        if not self.length_name:
            return np.zeros(len(self.values), int)
        shapes = [self.runner.values[name].shape for name in self.observed]
        return np.concatenate([np.indices(shape)[0].ravel() for shape in shapes])

    @functools.cached_property
    def length_name(self) -> str:
        """The data variable that is the length of every observed one, or else nothing."""
        lengths = {self._find_shape(name)[:1] for name in self.observed}
        names = [length[0].text for length in lengths if length and length[0].kind == "name"]
        return names[0] if len(names) == len(lengths) == 1 else ""

    def lay_out(self, parts: Sequence[Array | float]) -> Array:
        """Return an element for each value, from an array or a number for each variable."""
        shapes = [self.runner.values[name].shape for name in self.observed]
        pairs = zip(parts, shapes, strict=True)
        return np.concatenate([np.broadcast_to(*pair).ravel() for pair in pairs], dtype=float)

    def of_rows(self, rows: Array) -> Self:
        """Return the probe of a data set that has only these rows, which are in order."""
        if not self.length_name:
            return self

        def cut(name: str, array: Array, first_axis: int) -> Array:
            for axis, size in enumerate(self._find_shape(name), first_axis):
                if size == syntax.name(self.length_name):
                    array = np.take(array, rows, axis)
            return array

        data = {name: cut(name, array, 0) for name, array in self.runner.values.items()}
        runner = dataclasses.replace(
            self.runner, values=data | {self.length_name: np.array(len(rows))}
        )
        points = {name: cut(name, draws, 1) for name, draws in self.points.items()}
        uses = self.uses[np.isin(self.rows, rows)]
        return dataclasses.replace(self, runner=runner, points=points, uses=uses)

    def compute_totals(self, trials: Array, mark: Mark = "density") -> Array:
        """Return the log likelihood, as (point, trial), at `trials` of (trial, value)."""
        return self._evaluate(trials, mark, 0)[probing.TOTAL]

    def compute_terms(self, trials: Array, mark: Mark) -> Array:
        """Return (point, trial, term), for a likelihood that has one term for each value."""
        return self._evaluate(trials, mark, len(self.values))[probing.TERMS]

    def _evaluate(self, trials: Array, mark: Mark, term_count: int) -> dict[str, Array]:
        """Return the probing program's output, with −inf where it is undefined."""
        runner, by_term = self.runner, bool(term_count)
        names = runner.tempered.names
        program = probing.write_probe(
            runner.source.parse(), names, self.observed, mark, by_term=by_term
        )
        source = Source(runner.name, text_of(program), Optimiser("minimal"))
        data = {k: v for k, v in runner.data(log_lik=by_term).items() if k not in self.observed}
        points = np.hstack([draws.reshape(len(draws), -1) for draws in self.points.values()])
        start, count = np.r_[self.values, points[0]], len(points)
        whole = np.r_[np.where(self.is_whole_number, self.values, 0), np.zeros(points.shape[1])]
        data |= {probing.ELEMENT_COUNT: len(start), probing.TERM_COUNT: term_count}
        data |= {probing.START: start, probing.WHOLE_START: whole.astype(int)}
        elements = np.hstack([np.tile(trials, (count, 1)), points.repeat(len(trials), axis=0)])
        batch = {probing.SWITCH: np.ones(len(elements)), probing.ELEMENTS: elements}
        output = runner.interpreter.bind(source, data, 0, 1).generate(batch)
        return {
            name: np.where(np.isnan(each), -np.inf, each).reshape(
                count, len(trials), *each.shape[1:]
            )
            for name, each in output.items()
        }

    def _find_shape(self, name: str) -> tuple[syntax.Expr, ...]:
        """Return the declared sizes of a data variable or a parameter."""
        spec = self.runner.tempered.original.find_declarations("data", "parameters")[name].type
        return spec.shape if spec else ()
