"""Exact, independent draws of a prior that states a distribution for each parameter."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from slt_stan.core import Array
from slt_stan.engines import choice
from slt_stan.engines.protocol import Bound
from slt_stan.engines.source import Source
from slt_stan.forward import refuting
from slt_stan.forward.drawing import Drawer, Listing, is_steady
from slt_stan.forward.laws import LAWS
from slt_stan.forward.recording import Variant
from slt_stan.forward.sites import Site, Unreadable
from slt_stan.language import syntax
from slt_stan.language.parser import parse_statements
from slt_stan.language.printer import show
from slt_stan.language.syntax import Body, Program, Stmt, TypeSpec
from slt_stan.language.types import Types
from slt_stan.posterior.observations import Arrays
from slt_stan.posterior.prior_constant import is_overflow
from slt_stan.results import RunError
from slt_stan.split import slicing

_FEWEST_DRAWS = 64  # from which it shows whether each distribution keeps its mass
_PILOT_DRAWS, _TESTED_DRAWS = 64, 128
# Of so many draws or more, where an order or a bound rejects the others.
_LEAST_ACCEPTED, _FEWEST_TRIED = 0.02, 500
_TYPICAL = 0.1  # an unconstrained coordinate at which nearly every program is defined
_PLAIN = ("real", "vector", "row_vector", "matrix", "ordered", "positive_ordered")
# The distributions whose draws have each constrained type.
_FAMILIES = {
    "simplex": ("dirichlet",),
    "cholesky_factor_corr": ("lkj_corr_cholesky",),
    "corr_matrix": ("lkj_corr",),
    "cov_matrix": ("wishart", "inv_wishart"),
    "cholesky_factor_cov": ("wishart_cholesky", "inv_wishart_cholesky"),
}
_UNIFORM = {
    "simplex": "dirichlet(rep_vector(1, {}))",
    "cholesky_factor_corr": "lkj_corr_cholesky(1)",
    "corr_matrix": "lkj_corr(1)",
}

_VERDICTS: dict[str, bool] = {}  # whether the draws of each prior's text were refuted


class _Inexact(Exception):
    """Drawing each parameter from its own distribution does not give this prior."""


def bind_parameters(source: Source, data: Mapping[str, Any]) -> Bound:
    """Return the parameters' declarations alone, to constrain and unconstrain their values."""
    return choice.frugal_interpreter().bind(_trim(source.up_to("parameters")), data, 0, 1)


def _trim(source: Source) -> Source:
    """Return the program without unused transformed data, which may be beyond the interpreter."""
    program = source.parse()
    wanted = slicing.reads(program.statements("parameters", *syntax.DENSITY_BLOCKS))
    derived = slicing.only(program.block("transformed data"), [], wanted)
    return source.rewritten(program.with_blocks({"transformed data": derived}))


def find_typical_point(source: Source, data: Mapping[str, Any]) -> dict[str, Array]:
    """Return a value of each parameter that is within its constraints."""
    bound = bind_parameters(source, data)
    values = bound.constrain(np.full((1, bound.dimension()), _TYPICAL))
    declared = source.parse().find_declarations("parameters")
    return {name: values[name][0] if name in values else np.empty(0) for name in declared}


class ExactPrior:
    """A prior's program with its data, drawn exactly for as long as that proves possible."""

    def __init__(self, source: Source | None, data: Mapping[str, Any]) -> None:
        self._source, self._data = source, data
        self._prior: _Prior | None = None

    def draw(self, count: int, rng: np.random.Generator) -> dict[str, Array] | None:
        """Return the parameters, with NaN for a draw that overflows; or None if it takes chains."""
        source = self._source
        if not source:
            return None
        try:
            with np.errstate(all="ignore"):
                self._prior = self._prior or _Prior(_trim(source), self._data)
                if source.text not in _VERDICTS:
                    _VERDICTS[source.text] = self._prior.is_refuted(np.random.default_rng(0))
                return None if _VERDICTS[source.text] else self._prior.draw(count, rng)
        except (_Inexact, Unreadable, RunError):
            return None


class _Prior:
    """A prior's program, run forwards."""

    def __init__(self, source: Source, data: Mapping[str, Any]) -> None:
        self._source, self._data = source, data
        program, start = source.parse(), find_typical_point(source, data)
        declared = program.find_declarations("parameters")
        self._specs = {name: stmt.type for name, stmt in declared.items() if stmt.type}
        self._bound: Bound = choice.frugal_interpreter().bind(source, data, 0, 1)
        model = (*program.block("model"), *_write_uniform_priors(program, self._specs))
        listing = Listing.of(source.name, program.with_blocks({"model": model}))
        self._drawer = Drawer(listing, list(declared), data, start, Variant(within_bounds=True))
        if not all(map(self._keeps_constraints, self._drawer.recording.sites)):
            raise _Inexact
        self._drawer.require_order({}, _FEWEST_DRAWS, np.random.default_rng(0))

    def draw(self, count: int, rng: np.random.Generator) -> dict[str, Array]:
        """Return draws that the program does not reject."""
        kept: list[Array] = []
        tried = 0
        while (lacking := count - sum(map(len, kept))) > 0:
            batch = max(math.ceil(lacking * (tried + 1) / (count - lacking + 1)), _FEWEST_DRAWS)
            batch = min(batch, max(2 * count, _FEWEST_DRAWS))
            drawn = self._drawer.draw({}, batch, rng)
            is_whole = ~np.isnan(drawn.elements).any(axis=1)
            if not (drawn.is_drawn.all() and is_steady(drawn.log_mass[is_whole])):
                raise _Inexact
            kept.append(drawn.elements[~self._is_rejected(self._drawer.split(drawn.elements))])
            tried += batch
            if tried > _FEWEST_TRIED and sum(map(len, kept)) < _LEAST_ACCEPTED * tried:
                raise _Inexact
        return self._drawer.split(np.concatenate(kept)[:count])

    def is_refuted(self, rng: np.random.Generator) -> bool:
        """Tell whether the draws fit the program's density better once shifted or stretched."""
        positions = self._bound.unconstrain(
            _drop_empty(self.draw(_PILOT_DRAWS + _TESTED_DRAWS, rng))
        )
        is_sound = np.isfinite(self._bound.density(positions).value)
        if is_sound.mean() < 1:  # a sample of those that do not overflow is not the prior's
            return False
        pilot, tested = np.split(positions, [_PILOT_DRAWS])
        centre, gradient = np.median(pilot, axis=0), self._bound.density(pilot).gradient
        scores = np.hstack([gradient, 1 + gradient * (pilot - centre)])
        shifts, log_scales = np.hsplit(refuting.propose_rivals(scores, rng), 2)
        at_draws = self._bound.density(tested).value
        ratios = [
            self._bound.density(centre + (tested - centre) * np.exp(scale) + shift).value
            + scale.sum()
            - at_draws
            for shift, scale in zip(shifts, log_scales, strict=True)
        ]
        return refuting.is_refuted(np.transpose(ratios))

    def _keeps_constraints(self, site: Site) -> bool:
        """Tell whether a site's draws have the type of their variable, but for any order."""
        specs = [self._specs[site.variable]] if site.variable else self._specs.values()
        for spec in specs:
            is_limited = site.variable and site.family in LAWS
            is_bounded = spec.bounds or spec.base == "positive_ordered"
            is_plain = spec.base in _PLAIN and (is_limited or not is_bounded)
            if not is_plain and site.family not in _FAMILIES.get(spec.base, ()):
                return False
        return True

    def _is_rejected(self, points: Arrays) -> Array:
        """Return whether each draw is out of order, or is one that the program rules out."""
        is_rejected = np.zeros(len(next(iter(points.values()))), bool)
        for name, spec in self._specs.items():
            if spec.base.endswith("ordered"):
                is_rejected |= (np.diff(points[name]) < 0).reshape(len(is_rejected), -1).any(axis=1)
        positions = self._bound.unconstrain(_drop_empty(points))
        is_suspect = np.isfinite(positions).all(axis=1) & np.isinf(
            self._bound.density(positions).value
        )
        if is_suspect.any():
            reasons = choice.rejections(self._source, self._data, positions[is_suspect])
            is_rejected[is_suspect] = [bool(text) and not is_overflow(text) for text in reasons]
        return is_rejected


def _drop_empty(points: Arrays) -> dict[str, Array]:
    return {name: values for name, values in points.items() if values.size}


def _write_uniform_priors(program: Program, specs: Mapping[str, TypeSpec]) -> Iterator[Stmt]:
    """Yield the distributions that Stan implies for parameters that are in no density's variate."""
    body, types = program.statements(*syntax.DENSITY_BLOCKS), Types(program, choice.complaint)
    variates = (args[0] for stmt in syntax.walk(body) for _, args in stmt.densities())
    stated = {name for variate in variates for name in variate.names()}
    stated |= slicing.reads(slicing.only(program.block("transformed parameters"), [], stated))
    for name, spec in specs.items():
        if name not in stated and (len(spec.bounds) == 2 or spec.base in _UNIFORM):
            yield from _write_uniform(name, spec, types)


def _write_uniform(name: str, spec: TypeSpec, types: Types) -> Body:
    """Return the statement of a flat prior, inside a loop for each axis that it does not span."""
    axes = spec.shape if spec.bounds else spec.array_sizes
    counters = [syntax.name(f"axis_{axis}_by_slt") for axis in range(len(axes))]

    def show_element(whole: syntax.Expr) -> str:
        kind = types.of(whole, types.globals)
        is_indexed = counters and kind and kind.rank
        return show(syntax.index(whole, *counters) if is_indexed else syntax.bracket(whole))

    variate = show_element(syntax.name(name))
    if spec.bounds:
        low, high = (show_element(dict(spec.bounds)[end]) for end in ("lower", "upper"))
        text = f"target += uniform_lpdf({variate} | {low}, {high}) + log({high} - {low});"
    else:
        text = f"{variate} ~ {_UNIFORM[spec.base].format(show(spec.sizes[0]))};"
    body = parse_statements(text)
    for counter, size in reversed([*zip(counters, axes, strict=True)]):
        body = (Stmt("for", counter.text, (syntax.span(syntax.number(1), size),), body),)
    return body
