"""Which parameters of a user's model have an improper prior, and which prior that is."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from slt_stan.dataset import Dataset
from slt_stan.language import syntax
from slt_stan.language.evaluate import evaluate
from slt_stan.language.printer import headline
from slt_stan.language.syntax import Expr, Program
from slt_stan.program.data import shape_of
from slt_stan.program.posterior import find_cautions
from slt_stan.program.runner import Runner
from slt_stan.split import slicing
from slt_stan.split.hypotheses import Part
from slt_stan.split.rewrite import Tempered
from slt_stan.split.variates import base_of

if TYPE_CHECKING:
    from slt_stan.program.stan_model import StanModel

_PRODUCTS = ("*", ".*", "dot_product")


class ImproperPrior(NamedTuple):
    """An improper prior, in a form that can be compared between models."""

    declared: str  # its bounds and its shape
    power: float | str  # of the parameter, which is 0 if it is flat; or else its statements
    lower: float | None
    predictors: frozenset[bytes]  # the columns of data that multiply the parameter
    uses: frozenset[tuple[str, ...]]  # the words of each term through which it reaches the data

    def cancels_with(self, other: "ImproperPrior") -> bool:
        """Tell whether it is the same prior on the same thing, so that one constant serves both.

        A slope of another predictor has other units. One matrix may have further columns.
        """
        is_nested = self.predictors <= other.predictors or other.predictors <= self.predictors
        is_scale_free = self.power == -1
        is_same = (self.declared, self.power) == (other.declared, other.power)
        return is_same and (is_nested or is_scale_free)

    def is_used_like(self, other: "ImproperPrior") -> bool:
        """Tell whether one model writes all its terms in the parameter as the other does."""
        return self.uses <= other.uses or other.uses <= self.uses


def of(model: "StanModel", data: Dataset) -> dict[Part, ImproperPrior]:
    """Return the improper prior of each parameter, or element of one, that has such a prior."""
    hypothesis = model._hypothesis
    base = hypothesis.base if hypothesis else model
    held = list(hypothesis.read.held) if hypothesis else []
    ordered = hypothesis.read.ordered if hypothesis else ()
    # One that a hypothesis bounds on both sides is proper.
    bounded = {pair[0] for pair in ordered} & {pair[1] for pair in ordered}
    tempered = base._tempered
    values = base.read_data(data)
    priors = {}
    declared = tempered.original.find_declarations("parameters")
    runner = Runner(repr(base), tempered, values, base.settings()["source"])
    for parameter in find_cautions(runner, None).improper:
        spec = declared[parameter.name].type
        assert spec is not None
        bounds = {key: evaluate(bound, values) for key, bound in spec.constraints}
        shape = shape_of(tempered.original, declared[parameter.name], values)
        parts = [Part(parameter.name, ((1, None),) * len(spec.shape))]
        if (
            shape
            and len(shape) == 1
            and (parameter.element or any(p.name == parameter.name for p in held))
        ):
            parts = [
                Part(parameter.name, ((k, k),)) for k in _find_flat_elements(runner, parameter.name)
            ]
            shape = ()
        power = _find_power(tempered, parameter.name)
        predictors = _find_predictors(tempered.original, parameter.name, values)
        uses = _find_uses(tempered, parameter.name)
        for part in parts:
            if not any(map(part.overlaps, held)) and part not in bounded:
                orders = [pair for pair in ordered if _is_ordered(part, pair)]
                form = f"{bounds} {shape} {orders}"
                priors[part] = ImproperPrior(form, power, bounds.get("lower"), predictors, uses)
    return priors


def _is_ordered(part: Part, pair: tuple[Part | float, Part | float]) -> bool:
    return any(isinstance(side, Part) and part.overlaps(side) for side in pair)


def _find_predictors(program: Program, name: str, values: Mapping[str, Any]) -> frozenset[bytes]:
    """Return the columns of those data variables whose product with a parameter is taken."""
    names: set[str] = set()
    for stmt in syntax.walk(program.statements(*syntax.DENSITY_BLOCKS)):
        nodes = (node for expr in stmt.exprs for node in expr.walk())
        products = [node.args for node in nodes if node.text in _PRODUCTS]
        # A generalised linear model's arguments are y, x, the intercept and the slopes.
        products += [args[1:4:2] for family, args in stmt.densities() if family.endswith("_glm")]
        for factors in products:
            others = [factor for factor in factors if base_of(factor) != name]
            if len(others) < len(factors):
                names.update(*(factor.names() for factor in others))
    names |= slicing.reads(slicing.only(program.block("transformed data"), [], names))
    tables = (values[each] for each in names & values.keys() if np.ndim(values[each]))
    columns = (
        column for table in tables if table.size for column in table.reshape(len(table), -1).T
    )
    return frozenset(column.astype(float).tobytes() for column in columns)


def _find_uses(tempered: Tempered, name: str) -> frozenset[tuple[str, ...]]:
    """Return the sorted words of each term that has the parameter, outside the prior.

    Loop counters are left out, and the definitions of any transformed data are added.
    """
    program = tempered.original
    statements = list(syntax.walk(program.statements(*syntax.DENSITY_BLOCKS)))
    counters = {stmt.text for stmt in statements if stmt.kind == "for"}
    of_prior = {stmt.origin for stmt in tempered.prior}
    exprs = (expr for stmt in statements if stmt.origin not in of_prior for expr in stmt.exprs)
    uses = set()
    for term in (term for expr in exprs for term in _split_terms(expr) if name in term.names()):
        words = [node.text for node in term.walk() if node.text and node.text not in counters]
        derived = slicing.only(program.block("transformed data"), [], term.names())
        uses.add(tuple(sorted([*words, *map(headline, syntax.walk(derived))])))
    return frozenset(uses)


def _split_terms(expr: Expr) -> Iterator[Expr]:
    """Yield the terms of a sum, going into branches and the arguments of densities."""
    expr = expr.bare()
    is_sum = expr.kind == "binary" and expr.text in ("+", "-")
    if is_sum or expr.kind == "ternary" or expr.text.endswith(syntax.PROBABILITY_SUFFIXES):
        for arg in expr.args:
            yield from _split_terms(arg)
    else:
        yield expr


def _find_power(tempered: Tempered, name: str) -> float | str:
    """Return p for a prior of x^p, or the prior's statements if they cannot be evaluated."""
    statements = [s for s in tempered.prior if s.kind == "target" and s.reads() == {name}]
    terms = [s for s in statements if not any(s.densities())]
    # The log of x^p rises by p from 1 to e.
    ends = [evaluate(s.exprs[0], {name: x}) for s in terms for x in (np.e, 1.0)]
    if None in ends:
        return " ".join(map(headline, terms))
    return round(float(sum(ends[::2]) - sum(ends[1::2])), 9)


def _find_flat_elements(runner: Runner, name: str) -> list[int]:
    """Return the elements, counted from 1, along which the prior is flat, short of its Jacobian."""
    assert runner.prior_source is not None
    bound = runner.interpreter.bind(runner.prior_source, runner.data(0.0), 0, 1)
    points = bound.constrain(np.random.default_rng(0).uniform(-1, 1, (1, bound.dimension())))
    free = runner.interpreter.bind(
        runner.prior_source.with_free_parameters(), runner.data(0.0), 0, 1
    )
    slopes = free.constrain(free.density_of_points(points).gradient)[name][0]
    return [int(k) + 1 for k in np.flatnonzero(slopes == 0)]
