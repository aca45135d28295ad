"""Check that a program under hypotheses is the first program conditional on them.

The hypotheses are imposed again here, on arrays, and the first program judges the result: its
support, its density, and which elements a scale of zero leaves with no spread.
"""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from slt_stan.core import Array
from slt_stan.engines import choice
from slt_stan.engines.comparison import Comparison
from slt_stan.engines.protocol import Bound, Density
from slt_stan.engines.source import Source
from slt_stan.posterior.observations import Arrays
from slt_stan.program import audit
from slt_stan.program.audit import Probes
from slt_stan.program.runner import Runner
from slt_stan.split.conditioning import Conditioned
from slt_stan.split.hypotheses import Hypotheses, Part

_RANDOM_POINTS = 24  # enough that some lie beyond a bound which has been lost
_TINY_SCALES = (1e-6, 1e-8)  # they stand in for a scale of zero, which has no density
_LEAST_GROWTH = 10  # of a collapsed element's gradient, which grows as 1 / scale: 100 times


def require(
    first: Source, runner: Runner, hypotheses: Hypotheses, written: Conditioned, points: Arrays
) -> None:
    """Raise unless the runner's program is `first` conditional on the hypotheses.

    `points` are parameters at which the runner's program has a density.
    """
    data = runner.data()
    check = _Check(_Program(first, data), _Program(runner.original, data), hypotheses, written)
    with np.errstate(all="ignore"):
        fault = check.find_fault(points)
    if fault:
        raise audit.blame_rewrite(runner.name, f"under those hypotheses, {fault}")


@dataclass(frozen=True)
class _Program:
    """One of the two programs, with its data."""

    source: Source
    data: Mapping[str, Any]

    @functools.cached_property
    def declarations(self) -> Bound:
        """The program up to its parameters, whose density is the log Jacobian."""
        return self.bind(self.source.up_to("parameters"))

    def bind(self, source: Source) -> Bound:
        return choice.frugal_interpreter().bind(source, self.data, 0, 1)

    def pick_parameters(self, values: Arrays) -> dict[str, Array]:
        return {
            k: values[k] for k in self.source.parse().find_declarations("parameters") if k in values
        }

    def find_outputs(self, positions: Array) -> dict[str, Array]:
        """Return the parameters and the transformed parameters at each position."""
        source = self.source.without("model")
        return choice.choose("auto", source, self.data).run(
            lambda engine: engine.bind(source, self.data, 0, 1).outputs(positions)
        )

    def find_origins(self, count: int) -> Array:
        """Return `count` positions of zeros, which serve to show the parameters' shapes."""
        return np.zeros((count, self.declarations.dimension()))

    def allows(self, values: Arrays) -> Array:
        """Return whether each point keeps to the declared bounds, or lies on them."""
        program = self.source.up_to("parameters").parse()
        bounded = tuple(
            dataclasses.replace(stmt, type=stmt.type and stmt.type.with_bounds_alone())
            for stmt in program.block("parameters")
        )
        source = self.source.rewritten(program.with_blocks({"parameters": bounded}))
        positions = self.bind(source).unconstrain(self.pick_parameters(values))
        return np.asarray(~np.isnan(positions).any(axis=1))

    def find_density(self, positions: Array) -> Density:
        """Return the reference density, for which a compile is not too dear."""
        return audit.find_reference(self.source, self.data, Probes(positions), fallback="cmdstan")

    def draw_positions(self) -> Array:
        """Return random positions, which reach as far as Stan's own starts."""
        return audit.draw_positions(_RANDOM_POINTS, self.declarations.dimension(), radius=2)

    def find_free_density(self, values: Arrays) -> Density:
        """Return the density in the declared variables, as if they had no constraints."""
        free = _Program(self.source.with_free_parameters(), self.data)
        return free.find_density(free.declarations.unconstrain(self.pick_parameters(values)))

    def find_slopes(self, values: Arrays) -> dict[str, Array]:
        """Return that density's gradient, by variable."""
        free = self.bind(self.source.with_free_parameters().up_to("parameters"))
        return free.constrain(self.find_free_density(values).gradient)


@dataclass(frozen=True)
class _Check:
    """The first program, and the one that was written from it under the hypotheses."""

    first: _Program
    restricted: _Program
    hypotheses: Hypotheses
    written: Conditioned

    def find_fault(self, points: Arrays) -> str:
        """Return the first claim about the restricted program that fails, in words, or ""."""
        positions = self.restricted.declarations.unconstrain(points)
        positions = np.vstack([positions, self.restricted.draw_positions()])
        is_replaced = self._find_replaced(positions[:1])
        is_idle = self._find_idle(is_replaced)
        positions[:, is_idle] = positions[0, is_idle]
        density = self.restricted.find_density(positions)
        values, has_density = self._to_first(positions), np.isfinite(density.value)
        if not (self.first.allows(values) & self._are_ordered(values))[has_density].all():
            return "it allows parameters that they or the declared bounds rule out"
        if not self.written.collapsed and not self._has_whole_support():
            return "it leaves out parameters that they allow"
        if self.written.collapsed and not self._collapses_rightly(positions[:1], is_replaced):
            return "a scale of zero fixes elements that keep their spread"
        slopes = density.gradient[has_density][:, is_idle]
        if not np.allclose(slopes, slopes[:1]):
            return "the elements that they fix still weigh on the other parameters"
        log_jacobian = self._find_log_jacobian(positions, is_idle, is_replaced)
        if not self._has_first_density(values, density, log_jacobian):
            return "it has another density than the first program"
        return ""

    def _has_first_density(self, values: Arrays, density: Density, log_jacobian: Array) -> bool:
        """Return whether the density in the declared variables is the first's, up to a factor."""
        has_density = np.isfinite(density.value)
        actual = np.where(has_density, density.value - log_jacobian, -np.inf)
        if self.written.collapsed:
            # At a tiny scale the first has a spike there. Only a plain scale keeps its width fixed.
            nearby = self._with_scales(values, _TINY_SCALES[-1])
            expected = self.first.find_free_density(nearby).value
            is_compared = has_density & self.written.has_plain_scales
        else:
            expected = self.first.find_free_density(values).value
            expected = np.where(self.first.allows(values), expected, -np.inf)
            is_compared = np.ones(len(actual), bool)
        # The first has no density at all where a parameter is held at the edge of its distribution.
        is_compared &= np.isfinite(expected).any()
        comparison = Comparison.of(density, source=self.restricted.source).only(is_compared)
        return not comparison.differ(actual, expected, up_to_constant=True)

    def _find_replaced(self, position: Array) -> dict[str, Array]:
        """Return, for each copy, which of its elements the first program's parameter ignores."""
        declared = self.restricted.declarations.constrain(position)
        values = self._to_first(position)
        return {
            copy: declared[copy][0] != values[name][0]
            for name, copy in self.written.copies.items()
            if copy in declared
        }

    def _find_idle(self, is_replaced: Arrays) -> Array:
        """Return which coordinates of the restricted program are those of such elements."""
        program, flags = self.restricted, []
        declared = program.source.parse().find_declarations("parameters")
        for name, values in program.declarations.constrain(program.find_origins(1)).items():
            spec = declared[name].type
            mask = is_replaced.get(name, np.zeros(values.shape[1:], bool))
            assert spec is not None
            by_position = mask.mT if spec.plain_base == "matrix" else mask
            flags.append(by_position.ravel()[: spec.dimension(mask.shape)])
        return np.concatenate(flags)

    def _find_log_jacobian(self, positions: Array, is_idle: Array, is_replaced: Arrays) -> Array:
        """Return the log Jacobian of the coordinates that are not idle, up to a constant."""
        declarations = self.restricted.declarations
        log_jacobian = declarations.density(positions).value
        before, after = (declarations.constrain(positions + step * is_idle) for step in (0, 1))
        for copy, mask in is_replaced.items():
            log_jacobian -= np.log(np.abs(after[copy] - before[copy])[:, mask]).sum(axis=1)
        return log_jacobian

    def _to_first(self, positions: Array) -> dict[str, Array]:
        """Return the first program's parameters at these positions of the restricted one."""
        declared = self.restricted.declarations.constrain(positions)
        values = self.first.declarations.constrain(self.first.find_origins(len(positions)))
        for name in values:
            values[name] = declared.get(self.written.copies.get(name, name), values[name]).copy()
        for part, stand_in in self.written.ordered.items():
            _select(values, part).flat[:] = declared[stand_in]
        if self.written.collapsed:
            outputs = self.restricted.find_outputs(positions)
            values |= {name: outputs[name] for name in self.written.collapsed if name in outputs}
        return self._hold(values)

    def _hold(self, values: dict[str, Array]) -> dict[str, Array]:
        """Set the held parts to their values, in place, and return the whole."""
        for part, value in self.hypotheses.held.items():
            _select(values, part)[...] = value
        return values

    def _with_scales(self, values: Arrays, scale: float) -> dict[str, Array]:
        """Return the values with a tiny number for each zero that may be a scale."""
        changed = {name: each.copy() for name, each in values.items()}
        for part, value in self.hypotheses.held.items():
            if not value and part.name not in self.written.collapsed:
                _select(changed, part)[...] = scale
        return changed

    def _are_ordered(self, values: Arrays) -> Array:
        """Return whether each point keeps to every order among the hypotheses."""
        count = len(next(iter(values.values())))
        holds = np.ones(count, bool)
        for pair in self.hypotheses.ordered:
            low, high = (_select(values, x) if isinstance(x, Part) else x for x in pair)
            low, high = (np.reshape(x, (count if np.ndim(x) else 1, -1)) for x in (low, high))
            holds &= (low <= high).all(axis=1)
        return holds

    def _has_whole_support(self) -> bool:
        """Return whether the new bounds allow whatever the first's and the hypotheses allow."""
        values = self._hold(self.first.declarations.constrain(self.first.draw_positions()))
        origins = self.restricted.find_origins(_RANDOM_POINTS)
        declared = self.restricted.declarations.constrain(origins)
        declared |= {self.written.copies.get(name, name): each for name, each in values.items()}
        for part, stand_in in self.written.ordered.items():
            declared[stand_in] = _select(values, part).ravel()
        is_wanted = self.first.allows(values) & self._are_ordered(values)
        return bool(self.restricted.allows(declared)[is_wanted].all())

    def _collapses_rightly(self, position: Array, is_replaced: Arrays) -> bool:
        """Return whether the first program, at a tiny scale, pins each element that is fixed."""
        values = self._to_first(position)
        is_fixed = self._find_collapsed(values, is_replaced)
        # Each moves by its own amount, since one may be the centre of another.
        rng = np.random.default_rng(0)
        steps = {
            name: chosen * rng.uniform(1, 2, chosen.shape) for name, chosen in is_fixed.items()
        }
        slopes = []
        for scale in _TINY_SCALES:
            moved = {name: each + scale * steps.get(name, 0) for name, each in values.items()}
            slopes.append(self.first.find_slopes(self._with_scales(moved, scale)))
        return all(
            (np.abs(slopes[1][name]) >= _LEAST_GROWTH * np.abs(slopes[0][name]))[chosen].all()
            for name, chosen in is_fixed.items()
        )

    def _find_collapsed(self, values: Arrays, is_replaced: Arrays) -> dict[str, Array]:
        """Return, by parameter, the elements that a scale of zero fixes and no hypothesis holds."""
        is_fixed = {}
        for name in self.written.collapsed:
            if name not in values:
                continue
            is_fixed[name] = np.ones(values[name].shape, bool)
            is_fixed[name] &= is_replaced.get(self.written.copies.get(name, ""), True)
            for part in self.hypotheses.held:
                if part.name == name:
                    _select(is_fixed, part)[...] = False
        return is_fixed


def _select(values: Arrays, part: Part) -> Array:
    """Return a view of the part's elements at every point. An empty parameter has none."""
    count = len(next(iter(values.values())))
    return values[part.name][:, *part.slices] if part.name in values else np.empty((count, 0))
