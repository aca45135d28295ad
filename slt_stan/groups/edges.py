"""The leave-one-out loss of an observation that sets an edge of the posterior.

Under uniform(0, t), the largest value rules out the t below it. No draw lies there, so no weight
can bring that part back. Let y′ be the data with that value replaced by one that rules out nothing.
The loss is log Z(y′) − log Z(y), plus the replacement's own loss, which weights can give.

Edges are found by probes, which are draws pushed away from their mean.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from slt_stan.core import Array, leave_one_out, pareto
from slt_stan.dataset import Dataset
from slt_stan.groups.mending import Mended
from slt_stan.groups.own_effects import variables_at
from slt_stan.inference import bridge, verdict
from slt_stan.inference.target import thin
from slt_stan.posterior.base import Model, Posterior
from slt_stan.posterior.observations import Arrays
from slt_stan.posterior.target import StanTarget
from slt_stan.results import InputError, RunError

_PROBES = 600
_DRAWS = 2000  # of each chain, for the changed data
# Replacements, as places in the range of the observed values. The first few are for the search.
_PLACES, _SEARCHED = np.array([4, -1, 9, 0, 8, 2, 6, 3, 5, 1, 7]) / 8, 5


@dataclass(frozen=True)
class Probed:
    """A model with some data, and draws around which to look for its edges."""

    model: Model
    data: Dataset
    engine: str
    variables: Arrays
    seed: int

    @functools.cached_property
    def posterior(self) -> Posterior:
        """The model, bound to these data."""
        return self.model.bind(self.data).on_engine(self.engine)

    def find_edges(self) -> list[int]:
        """Return the observations that each rule out some probe which all the others allow."""
        # Stan may reject a probe as a whole, as for a negative y − t, and so name no observation.
        return self._sole_causes or self._bisect(np.arange(self._is_impossible.shape[1]))

    def sets_edge(self, number: int) -> bool:
        """Tell whether this observation rules out some probe which all the others allow."""
        return number in self._sole_causes or bool(self._bisect(np.array([number])))

    def loosen(self, numbers: Array, places: Array = _PLACES) -> Iterator[Self]:
        """Yield copies whose data have these observations replaced, so that more probes pass."""
        (name, (_, values)), *others = self.posterior.observations.observed.items()
        is_shut = self._is_impossible.any(axis=1)
        if others or values.shape != self._is_impossible.shape[1:] or not is_shut.any():
            return
        for value in (values.min() + places * np.ptp(values)).astype(values.dtype):
            replaced = np.where(np.isin(np.arange(len(values)), numbers), value, values)
            data = Dataset({**self.data, name: replaced}, is_stored=True)
            changed = dataclasses.replace(self, data=data)
            try:
                is_now_shut = changed._is_impossible.any(axis=1)
            except (InputError, RunError):  # the program does not take that value
                continue
            if (is_shut & ~is_now_shut).any() and not (is_now_shut & ~is_shut).any():
                yield changed

    def _bisect(self, numbers: Array) -> list[int]:
        """Return those of these observations that open some probes when they are replaced."""
        if not any(self.loosen(numbers, _PLACES[:_SEARCHED])):
            return []
        if len(numbers) == 1:
            return [int(numbers[0])]
        return [number for half in np.array_split(numbers, 2) for number in self._bisect(half)]

    @property
    def _sole_causes(self) -> list[int]:
        """The observations that are alone in being impossible at some probe."""
        is_alone = self._is_impossible.sum(axis=1) == 1
        return np.flatnonzero(self._is_impossible[is_alone].any(axis=0)).tolist()

    @functools.cached_property
    def _is_impossible(self) -> Array:
        """(probe, observation): whether the likelihood is zero."""
        posterior, program = self.posterior, self.posterior.program
        probes = {name: _push_outwards(draws) for name, draws in self.variables.items()}
        is_impossible = np.isneginf(np.hstack([*posterior.compute_terms(probes, self.seed)]))
        if posterior.has_bound_from_data:
            # The bound alone may state the support, as for errors that are half-normal.
            engine = program.choose(self.engine).engine
            bound = engine.bind(program.source, program.data_at(1.0), self.seed, 1)
            is_outside = np.isnan(bound.unconstrain(posterior.to_parameters(probes))).any(axis=1)
            is_impossible[is_outside & ~is_impossible.any(axis=1)] = True
        return is_impossible


def measure_constant(target: StanTarget, positions: Array, seed: int) -> verdict.Judged | None:
    """Return the log constant from these (chain, draw, dimension), or None if that is unsound."""
    bridged = bridge.estimate_roughly(target.joint, positions, np.random.default_rng(seed))
    is_sound = not verdict.is_poor(bridged) and bridge.largest_r_hat(positions) < verdict.MAX_R_HAT
    return verdict.Judged(bridged.log_constant, bridged.mcse) if is_sound else None


def refit(
    changed: Probed, target: StanTarget, starts: Array, number: int, constant: verdict.Judged
) -> Mended | None:
    """Return one observation's loss, from the model with that value `changed`, and its target.

    `constant` is the fit's own log constant. Returns None if the new value sets an edge too.
    """
    positions = target.sampler(1.0, starts).draw(_DRAWS)
    variables = variables_at(target, np.concatenate(positions))
    if dataclasses.replace(changed, variables=variables).sets_edge(number):
        return None
    terms = np.hstack([*changed.posterior.compute_terms(variables, changed.seed)])[:, [number]]
    replacement = leave_one_out.losses([terms], positions.shape[:2], 1.0)
    other = measure_constant(target, positions, changed.seed)
    if not other or not replacement.pareto_k[0] <= pareto.MAX_K:
        return None
    ratio = other.less(constant)
    error = math.hypot(ratio.mcse, replacement.total.mcse)
    return Mended(ratio.value + replacement.total.value, error)


def _push_outwards(draws: Array) -> Array:
    """Return some of a variable's draws, at up to twice their distance from the mean.

    The first and the last stay, since the order of the terms is measured at those.
    """
    some = thin(draws, _PROBES)
    factors = 1 - np.abs(np.linspace(-1, 1, len(some))).reshape(-1, *[1] * (some.ndim - 1))
    return np.asarray(some + factors * (some - draws.mean(axis=0)))
