"""Tell whether two programs have one density, and what to do if ours is not the user's."""

from typing import NamedTuple

import numpy as np

from slt_stan.core import Array
from slt_stan.engines import choice
from slt_stan.engines.protocol import Bound, Density, Engine, Miscompiled
from slt_stan.engines.source import Source
from slt_stan.language.syntax import SOLVERS
from slt_stan.results import StanError

# Of the largest term. Draws are read back with 15 digits, and a steep density amplifies that.
_VALUE_ROOM, _GRADIENT_ROOM, _LEAST_ROOM = 1e-8, 1e-6, 1e-5
# A solver takes other steps when it also finds gradients, and agrees only to its tolerance.
_SOLVER_FACTOR = 1e4


class Places(NamedTuple):
    """A few values of the parameters. Not every program's can be had in both forms."""

    positions: Array | None
    points: dict[str, Array] | None = None

    def density(self, bound: Bound) -> Density:
        if self.positions is not None:
            return bound.density(self.positions)
        assert self.points is not None
        return bound.density_of_points(self.points)


class Comparison(NamedTuple):
    """Judges two densities at the same places, allowing for rounding in terms of a given size."""

    value_room: Array
    gradient_room: Array

    @classmethod
    def of(cls, source: Source, *densities: Density) -> "Comparison":
        factor = _SOLVER_FACTOR if SOLVERS.search(source.text) else 1
        values, gradients = (
            np.nan_to_num(np.abs(part), nan=0, posinf=0) for part in zip(*densities, strict=True)
        )
        return cls(
            _LEAST_ROOM + factor * _VALUE_ROOM * values.max(axis=0),
            _LEAST_ROOM + factor * _GRADIENT_ROOM * gradients.max(axis=(0, 2), initial=0),
        )

    def at(self, chosen: Array) -> "Comparison":
        return Comparison(self.value_room[chosen], self.gradient_room[chosen])

    def equal(self, left: Array, right: Array, *, up_to_constant: bool = False) -> bool:
        """Both must be finite at the same places."""
        is_finite = np.isfinite(left)
        if (is_finite != np.isfinite(right)).any():
            return False
        gaps, room = left[is_finite] - right[is_finite], self.value_room[is_finite]
        if up_to_constant and len(gaps):
            gaps = gaps - gaps[room.argmin()]
        return bool((np.abs(gaps) <= room).all())

    def same(self, left: Density, right: Density) -> bool:
        """Up to the constants that `~` drops. A gradient may be undefined at a kink."""
        with np.errstate(invalid="ignore"):
            is_off = np.abs(left.gradient - right.gradient) > self.gradient_room[:, None]
        is_off &= np.isfinite(left.gradient) & np.isfinite(right.gradient)
        return self.equal(left.value, right.value, up_to_constant=True) and not is_off.any()


def picked(density: Density, chosen: Array) -> Density:
    return Density(density.value[chosen], density.gradient[chosen])


def fail(engine: Engine, source: Source, difference: str) -> StanError:
    """The error that starts a job again by a safer route, or ends it if none is left."""
    if choice.is_compiled(engine):
        return our_fault(source.name, difference)
    source.optimiser.lower(blame(difference))
    return Miscompiled(source.optimiser.why_lowered)


def blame(difference: str) -> str:
    return f"{difference}; that fault is ours or the interpreter's, and not your program's"


def our_fault(name: str, difference: str) -> StanError:
    return StanError(
        f"slt_stan cannot run {name} faithfully: {difference}. The fault is ours and not your "
        "program's, so please report it with the program. Writing the same model another way will "
        "probably avoid it."
    )
