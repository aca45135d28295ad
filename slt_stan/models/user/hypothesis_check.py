"""Check that a program under hypotheses is the first program conditional on them.

The hypotheses are imposed again here, on arrays, and the first program judges the result: its
support, its density, and which elements a scale of zero leaves with no spread.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from slt_stan.core import Array
from slt_stan.engines import audit, choice
from slt_stan.engines.audit import Comparison, Places
from slt_stan.engines.protocol import Bound, Density
from slt_stan.engines.source import Source
from slt_stan.models.protocol import Arrays
from slt_stan.models.user.reference import find_or_compile
from slt_stan.models.user.runner import Runner
from slt_stan.split.conditioning import Conditioned
from slt_stan.split.hypotheses import Hypotheses, Part

_RANDOM_POINTS = 24  # enough that some lie beyond a bound which has been lost
_TINY_SCALES = (1e-6, 1e-8)
_LEAST_GROWTH = 10  # of a collapsed element's gradient, which grows as 1 / scale: 100 times


def require(
    first: Source, runner: Runner, hypotheses: Hypotheses, written: Conditioned, points: Arrays
) -> None:
    """Raise unless it is. `points` are parameters at which the runner's program has a density."""
    data = runner.data()
    check = _Check(_Program(first, data), _Program(runner.original, data), hypotheses, written)
    with np.errstate(all="ignore"):
        fault = check.find_fault(points)
    if fault:
        raise audit.our_fault(runner.name, f"under those hypotheses, {fault}")


@dataclass(frozen=True)
class _Program:
    source: Source
    data: Mapping[str, Any]

    @property
    def declarations(self) -> Bound:
        return self.bind(self.source.up_to("parameters"))

    def bind(self, source: Source) -> Bound:
        return choice.frugal_interpreter().bind(source, self.data, 0, 1)

    def pick_parameters(self, values: Arrays) -> dict[str, Array]:
        return {k: values[k] for k in self.source.parsed().declared("parameters") if k in values}

    def find_outputs(self, positions: Array) -> dict[str, Array]:
        source = self.source.without("model")
        return choice.choose("auto", source, self.data).run(
            lambda engine: engine.bind(source, self.data, 0, 1).outputs(positions)
        )

    def find_origins(self, count: int) -> Array:
        return np.zeros((count, self.declarations.dimension()))

    def allows(self, values: Arrays) -> Array:
        """Return whether each point keeps to the declared bounds, or lies on them."""
        program = self.source.up_to("parameters").parsed()
        bounded = tuple(
            dataclasses.replace(stmt, type=stmt.type and stmt.type.with_bounds_alone())
            for stmt in program.block("parameters")
        )
        source = self.source.rewritten(program.with_blocks({"parameters": bounded}))
        positions = self.bind(source).unconstrain(self.pick_parameters(values))
        return np.asarray(~np.isnan(positions).any(axis=1))

    def find_free_density(self, values: Arrays) -> Density:
        """Return the density in the declared variables, as if they had no constraints."""
        free = self.source.with_free_parameters()
        positions = self.bind(free.up_to("parameters")).unconstrain(self.pick_parameters(values))
        return find_or_compile(free, self.data, Places(positions))

    def find_slopes(self, values: Arrays) -> dict[str, Array]:
        """Return that density's gradient, by variable."""
        free = self.bind(self.source.with_free_parameters().up_to("parameters"))
        return free.constrain(self.find_free_density(values).gradient)


@dataclass(frozen=True)
class _Check:
    first: _Program
    ours: _Program
    hypotheses: Hypotheses
    written: Conditioned

    def find_fault(self, points: Arrays) -> str:
        """Return what is wrong, or nothing."""
        rng, declarations = np.random.default_rng(0), self.ours.declarations
        drawn = rng.uniform(-2, 2, (_RANDOM_POINTS, declarations.dimension()))
        positions = np.vstack([declarations.unconstrain(points), drawn])
        is_idle = self._find_idle(positions[:1])
        positions[:, is_idle] = positions[0, is_idle]
        density = find_or_compile(self.ours.source, self.ours.data, Places(positions))
        values = self._to_first(positions)
        has_density = np.isfinite(density.value)
        if not (self.first.allows(values) & self._are_ordered(values))[has_density].all():
            return "it allows parameters that they or the declared bounds rule out"
        if self.written.collapsed:
            possible = {name: own[has_density] for name, own in values.items()}
            is_right = self._collapses_rightly(positions[has_density], possible)
            return "" if is_right else "a scale of zero fixes elements that keep their spread"
        if not self._has_whole_support(rng):
            return "it leaves out parameters that they allow"
        theirs = self.first.find_free_density(values).value
        theirs = np.where(self.first.allows(values), theirs, -np.inf)
        ours = density.value - self._find_log_jacobian(positions, is_idle)
        ours = np.where(has_density, ours, -np.inf)
        # The first program has no density at all where it is held at the edge of a distribution.
        kept = np.full(len(ours), np.isfinite(theirs).any())
        compare = Comparison.of(self.ours.source, density).at(kept)
        if not compare.equal(ours[kept], theirs[kept], up_to_constant=True):
            return "it has another density than the first program"
        slopes = density.gradient[has_density][:, is_idle]
        if not np.allclose(slopes, slopes[:1]):
            return "the elements that they fix still weigh on the other parameters"
        return ""

    def _find_idle(self, position: Array) -> Array:
        """Return which coordinates of our program are those of a copy's named elements."""
        is_idle = np.zeros(position.shape[1], bool)
        declared, first = self.ours.source.parsed().declared("parameters"), 0
        for name, values in self.ours.declarations.constrain(position).items():
            spec, mask = declared[name].type, self._find_named(name, values.shape[1:])
            assert spec is not None
            size = spec.dimension(mask.shape)
            by_position = mask.mT if spec.plain_base == "matrix" else mask
            is_idle[first : first + size] = by_position.ravel()[:size]
            first += size
        return is_idle

    def _find_named(self, copy: str, shape: tuple[int, ...]) -> Array:
        mask = np.zeros(shape, bool)
        for part in self.hypotheses.parts:
            if self.written.copies.get(part.name) == copy:
                mask[part.slices] = True
        return mask

    def _find_log_jacobian(self, positions: Array, is_idle: Array) -> Array:
        """Return that of the constraints on the coordinates that are not idle, up to a constant."""
        declarations = self.ours.declarations
        log_jacobian = declarations.density(positions).value
        before, after = (declarations.constrain(positions + step * is_idle) for step in (0, 1))
        for copy in self.written.copies.values():
            stretch = np.abs(after[copy] - before[copy])
            log_jacobian -= np.log(stretch[:, self._find_named(copy, stretch.shape[1:])]).sum(
                axis=1
            )
        return log_jacobian

    def _to_first(self, positions: Array) -> dict[str, Array]:
        """Return the first program's parameters at these positions of ours."""
        own = self.ours.declarations.constrain(positions)
        values = self.first.declarations.constrain(self.first.find_origins(len(positions)))
        for name in values:
            values[name] = own.get(self.written.copies.get(name, name), values[name]).copy()
        for part, stand_in in self.written.ordered.items():
            _select(values, part).flat[:] = own[stand_in]
        if self.written.collapsed:
            outputs = self.ours.find_outputs(positions)
            values |= {name: outputs[name] for name in self.written.collapsed if name in outputs}
        return self._hold(values)

    def _hold(self, values: dict[str, Array]) -> dict[str, Array]:
        for part, value in self.hypotheses.held.items():
            _select(values, part)[...] = value
        return values

    def _are_ordered(self, values: Arrays) -> Array:
        count = len(next(iter(values.values())))
        holds = np.ones(count, bool)
        for pair in self.hypotheses.ordered:
            low, high = (_select(values, x) if isinstance(x, Part) else x for x in pair)
            low, high = (np.reshape(x, (count if np.ndim(x) else 1, -1)) for x in (low, high))
            holds &= (low <= high).all(axis=1)
        return holds

    def _has_whole_support(self, rng: np.random.Generator) -> bool:
        """Return whether our declarations allow whatever the first's and the hypotheses allow."""
        drawn = rng.uniform(-2, 2, (_RANDOM_POINTS, self.first.declarations.dimension()))
        values = self._hold(self.first.declarations.constrain(drawn))
        own = self.ours.declarations.constrain(self.ours.find_origins(_RANDOM_POINTS))
        own |= {self.written.copies.get(name, name): each for name, each in values.items()}
        own |= {name: _select(values, part).ravel() for part, name in self.written.ordered.items()}
        is_wanted = self.first.allows(values) & self._are_ordered(values)
        return bool(self.ours.allows(own)[is_wanted].all())

    def _collapses_rightly(self, positions: Array, values: Arrays) -> bool:
        """Return whether the first program, at a tiny scale, pins each element that ours fixes."""
        own, is_fixed = self.ours.declarations.constrain(positions), {}
        for name in filter(values.__contains__, self.written.collapsed):
            copy = self.written.copies.get(name, "")
            is_fixed[name] = values[name] != own.get(copy, np.nan)
            is_fixed[name] &= ~self._find_named(copy, values[name].shape[1:])
        slopes = []
        for scale in _TINY_SCALES:
            near = {name: each + scale * is_fixed.get(name, 0) for name, each in values.items()}
            for part in (part for part, value in self.hypotheses.held.items() if not value):
                if part.name not in is_fixed:
                    _select(near, part)[...] = scale
            slopes.append(self.first.find_slopes(near))
        return all(
            (np.abs(slopes[1][name]) >= _LEAST_GROWTH * np.abs(slopes[0][name]))[chosen].all()
            for name, chosen in is_fixed.items()
        )


def _select(values: Arrays, part: Part) -> Array:
    """Return a view of the part's elements at every point. An empty parameter has none."""
    count = len(next(iter(values.values())))
    return values[part.name][:, *part.slices] if part.name in values else np.empty((count, 0))
