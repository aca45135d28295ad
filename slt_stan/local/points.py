"""From what the user gives to a point: a value for every parameter, within its bounds."""

import functools
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from slt_stan.core import Array
from slt_stan.dataset import Dataset, numeric, require_finite
from slt_stan.draws import foreign
from slt_stan.engines.protocol import Bound, Engine
from slt_stan.language.printer import headline
from slt_stan.posterior.tempered import TemperedProgram
from slt_stan.results import InputError

Point = dict[str, Array]

# Stan's density includes the prior and the Jacobian. Beside this power they count for nothing.
SHARPNESS = 1e9
_CANDIDATES = 400
_NUDGES = (0, 1e-11, 1e-8)  # a point on a bound has no position, so it moves this far inwards


@dataclass(frozen=True)
class Space:
    """A program's parameters, as they are declared."""

    program: TemperedProgram
    engine: Engine

    @functools.cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        declared = self.program.source.parsed().declared("parameters")
        bound = self._first(len(declared))
        found = bound.constrain(np.zeros((1, bound.dimension())))
        return {
            name: found[name].shape[1:] if name in found else (0,) * len(stmt.type.shape)
            for name, stmt in declared.items()
            if stmt.type
        }

    def checked(self, given: Any, label: str) -> Point:
        values = Dataset(given) if isinstance(given, str | os.PathLike) else given
        shapes, parsed = self.shapes, self.program.source.parsed()
        present = [name for name, shape in shapes.items() if math.prod(shape)]
        derived = parsed.declared("transformed parameters", "generated quantities")
        for name in values:
            if name not in present and name not in derived and np.size(values[name]):
                raise InputError(
                    f"{label} names {name!r}, which is not among this model's parameters: "
                    f"{', '.join(present)}."
                )
        if missing := [name for name in present if name not in values]:
            raise InputError(
                f"{label} has no value for {', '.join(missing)}. Give one for every parameter."
            )
        return {
            name: self._array(name, values[name], shape, label)
            if name in present
            else np.empty(shape)
            for name, shape in shapes.items()
        }

    def inside(self, point: Point, label: str) -> Point:
        """The point, moved by a hair where it lies on a bound."""
        declared = self.program.source.parsed().declared("parameters")
        if np.isfinite(self._first(len(point)).unconstrain(as_draws(point))).all():
            return point
        inner: Point = {}
        position = np.empty((1, 0))
        for count, (name, value) in enumerate(point.items(), 1):
            inner[name] = value
            if not value.size:
                continue
            bound = self._first(count)
            padded = np.pad(position, ((0, 0), (0, bound.dimension() - position.shape[1])))
            middle = bound.constrain(padded)[name][0]
            for share in _NUDGES:
                inner[name] = value + share * (middle - value)
                if np.isfinite(position := bound.unconstrain(as_draws(inner))).all():
                    break
            else:
                shown = np.array2string(value, threshold=12, precision=6, separator=", ")
                raise InputError(
                    f"{label} has {name} = {shown}, which is beyond its declared bounds: "
                    f"`{headline(declared[name])}`"
                )
        return inner

    def most_likely(self, draws: Mapping[str, Array]) -> Point:
        """Of some of the draws."""
        self.checked({k: v[0] for k, v in draws.items() if k in self.shapes}, "The fit")
        some = {
            name: draws[name][:: math.ceil(len(draws[name]) / _CANDIDATES)].reshape(-1, *shape)
            for name, shape in self.shapes.items()
            if math.prod(shape)
        }
        declared = self.program.source.parsed().declared("parameters")
        some = {k: foreign.restored(v, spec) for k, v in some.items() if (spec := declared[k].type)}
        bound = self.engine.bind(self.program.source, self.program.data_at(SHARPNESS), 0, 1)
        best = bound.density_of_points(some).value.argmax()
        return {name: values[best] for name, values in some.items()}

    def _array(self, name: str, given: Any, shape: tuple[int, ...], label: str) -> Array:
        array = numeric(f"{label}[{name!r}]", given)
        require_finite(f"{label}[{name!r}]", given, array)
        if np.squeeze(array).shape != tuple(size for size in shape if size != 1):
            raise InputError(f"{label}[{name!r}] has the shape {array.shape}, and needs {shape}.")
        spec = self.program.source.parsed().declared("parameters")[name].type
        assert spec is not None
        with np.errstate(all="ignore"):
            return foreign.restored(array.reshape(shape), spec)

    def _first(self, count: int) -> Bound:
        source = self.program.source.up_to("parameters")
        parsed = source.parsed()
        kept = tuple(parsed.declared("parameters").values())
        if count < len(kept):
            source = source.rewritten(parsed.with_blocks({"parameters": kept[:count]}))
        return self.engine.bind(source, self.program.data_at(1.0), 0, 1)


def as_draws(point: Mapping[str, Array]) -> Point:
    return {name: np.asarray(value)[None] for name, value in point.items() if np.size(value)}


def is_values(given: object) -> bool:
    """Values for the parameters, as opposed to draws of them."""
    if isinstance(given, str | os.PathLike):
        return os.fspath(given).lower().endswith(".json")
    return isinstance(given, Mapping) and not foreign.is_draws(given)
