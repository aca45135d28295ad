"""A user's program as a target: checked as it is sampled, and reparameterised where that helps."""

import contextlib
import dataclasses

import numpy as np

from slt_stan.core import Array
from slt_stan.engines import choice
from slt_stan.engines.protocol import Refused
from slt_stan.inference import peaks
from slt_stan.inference.target import make_tempered_density, thin
from slt_stan.posterior import coordinates, rounded_mass
from slt_stan.posterior.unvetted import UnvettedTarget
from slt_stan.program import extreme_shapes, funnels
from slt_stan.results import InputError, RunError
from slt_stan.split import components, normal_twin

_MOST_EXAMINED = 1000  # draws
_FAR = 700.0  # the position of a value that was rounded onto its bound


class ProgramTarget(UnvettedTarget):
    """The density of a user's program, or of the same model in other coordinates."""

    def rough_dimension(self) -> int:
        return self.whole.dimension() if self._program.smooth_dimension is None else 0

    def find_prior_peaks(self, start: Array, scale: Array) -> list[Array]:
        prior, data, found = self._program.prior, self._program.data_at(0.0), []
        if not prior:
            return []
        for text in components.write_components(prior.parse()):
            with contextlib.suppress(RunError):
                bound = choice.frugal_interpreter().bind(prior.with_text(text), data, 0, 1)
                ends = peaks.optimise(bound.density, start[None], scale, steps=50, level=0.01)
                found.append(ends.position)
        return found

    def make_normal_twin(self) -> "ProgramTarget":
        source = self._program.source
        text = normal_twin.write_normal_twin(source.without("generated quantities").parse())
        if not text or choice.complaint(text):
            return self
        program = dataclasses.replace(self._program, source=source.with_text(text), original=None)
        twin = ProgramTarget(self._posterior, self._engine, program, self.options, self._seed)
        with contextlib.suppress(Refused):
            twin.whole.dimension()
            return twin
        return self

    def constraints(self) -> Array:
        return coordinates.list_kinds(self._parameters)

    def reparameterise(self, positions: Array) -> "ProgramTarget | None":
        program = self._program
        some = thin(positions, _MOST_EXAMINED)
        piled = extreme_shapes.find_piled(program, self._prior_bound, some)
        # A gamma variable underflows only at a shape so small that non-centring does harm.
        if "exp" not in piled.values():
            program = funnels.non_centre(program, self.whole, self.prior, positions)
        linked = set(self._linked)
        for name in piled:
            changed = extreme_shapes.move_to_link_scale(program, name)
            if changed:
                program = changed
                linked.add(name)
        if program is self._program:
            return None
        other = self._take_over(program, positions)
        other._linked = linked
        try:
            other.whole.dimension()  # raises if the engine refuses the rewritten program
        except Refused:
            return None
        return other

    def to_original(self, positions: Array) -> Array:
        original = self._original
        if original is self:
            return positions
        values = self._prior_bound.outputs(positions.reshape(-1, positions.shape[-1]))
        names = original._program.source.parse().find_declarations("parameters")
        restored = original.whole.unconstrain({k: values[k] for k in names if k in values})
        restored = np.nan_to_num(restored, nan=np.nan, posinf=_FAR, neginf=-_FAR)
        return restored.reshape(positions.shape)

    def funnels(self, positions: Array) -> list[str]:
        return funnels.find_harmful(self._program, self.whole, self.prior, positions)

    def measure_lost_mass(self, inv_temp: float, positions: Array) -> rounded_mass.Loss | None:
        density = make_tempered_density(self, inv_temp)
        original = self._original
        kinds = original.constraints()
        return rounded_mass.measure(density, positions, self.to_original, original.whole, kinds)

    def require_representable(self, inv_temp: float, positions: Array) -> None:
        loss = self.measure_lost_mass(inv_temp, positions)
        if loss:
            raise InputError(f"{loss.cause} That loses {loss.nats:.2g} nats or more. {loss.remedy}")
