"""The free energy under another prior, from the posterior draws under the first."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from slt_stan import arguments, router
from slt_stan.core import Measured
from slt_stan.core.transport import transport
from slt_stan.dataset import Dataset
from slt_stan.doubts import Doubts
from slt_stan.draws import fits, importing
from slt_stan.engines import choice
from slt_stan.engines.options import Options
from slt_stan.free_energies.result import FreeEnergy
from slt_stan.inference import bridge, constants, missed
from slt_stan.inference.effort import Budget, Effort
from slt_stan.inference.importance import resampled
from slt_stan.inference.verdict import Judged
from slt_stan.language.printer import headline
from slt_stan.posterior.base import Posterior
from slt_stan.posterior.target import StanTarget
from slt_stan.program import rewrites
from slt_stan.results import InputError
from slt_stan.settings import Settings
from slt_stan.split import widening
from slt_stan.split.hypotheses import Part

_MOST_DRAWS = 4000
_PRECISION = 0.05  # of a shift, as of a refit
_PRIOR_ERROR, _PRIOR_BUDGET = 0.02, 100_000


class Moved(NamedTuple):
    shift: Measured  # of the free energy
    was_refitted: bool
    warnings: Doubts


class Reweighter:
    def __init__(self, result: FreeEnergy) -> None:
        if "fraction" in result.attrs:
            raise InputError(
                "A fractional free energy leaves out the prior's width by design. Compute it at "
                "other values of fraction instead."
            )
        self._result, self._fit = result, fits.Fit(result.fit)
        self._model, self._data = self._fit.model_and_data()
        self._seed, self._posterior = int(result.attrs["seed"]), self._fit.posterior()
        self.program = self._posterior.program
        self.program.require_target("prior_sensitivity")
        self._target = self._target_of(self._posterior)
        self._draws = importing.chains_of(self._fit, self._posterior, self._target, _MOST_DRAWS)
        self._x = np.concatenate(self._draws)
        self._target.calibrate(self._x)
        self._constant = self._prior_constant(self._target)
        self._prior, self._joint = self._target.prior(self._x)[0], self._target.joint(self._x)

    def widened(
        self, densities: Mapping[widening.Density, Part | None], scales: Sequence[float]
    ) -> Iterator[tuple[float, Moved]]:
        """The furthest scales come first. Between those and 1, no other mode is looked for."""
        program, searched = self.program, set[bool]()
        assert program.prior is not None
        whole, alone = (
            s.rewritten(widening.widened(s.parsed(), densities, program.data, choice.complaint))
            for s in (program.source, program.prior)
        )
        declarations = (
            list(map(headline, s.parsed().block("parameters"))) for s in (whole, program.source)
        )
        is_moved = next(declarations) != next(declarations)
        changed = dataclasses.replace(program, source=whole, prior=alone)
        changed = rewrites.widened(program, changed, widening.WIDTH, self._x, is_moved=is_moved)
        # No draw has been beyond a uniform prior's ends.
        needs_fit = any(density.family == "uniform" for density in densities)
        for scale in sorted(scales, key=lambda scale: -abs(math.log(scale))):
            own = dataclasses.replace(changed, data={**program.data, widening.WIDTH: scale})
            posterior = self._posterior.with_prior(own)
            searches = (scale > 1) not in searched
            found = (
                None
                if needs_fit
                else self._reweighted(posterior, is_prior_alone=True, searches=searches)
            )
            searched |= {scale > 1} if found else set()
            yield scale, found or self._refitted(posterior)

    def takes(self, key: str) -> bool:
        if key in self._posterior.observations.observed:
            raise InputError(f"{key} is observed, so changing it is no change of the prior.")
        return key in self._data

    def with_value(self, key: str, value: Any) -> Moved:
        new = np.full(np.shape(self._data[key]), arguments.finite(f"Each value of {key}", value))
        posterior = self._model.bind(Dataset({**self._data, key: new}, is_stored=True)).on_engine(
            self._fit.engine
        )
        if self._has_walls:
            return self._refitted(posterior)
        found = self._reweighted(posterior, is_prior_alone=False, searches=True)
        return found or self._refitted(posterior)

    @functools.cached_property
    def _has_walls(self) -> bool:
        """A hyperparameter may also move a wall, and no draw has been beyond the old one."""
        return bridge.walled_share(self._target.prior, self._x) > 0

    def _reweighted(
        self, posterior: Posterior, *, is_prior_alone: bool, searches: bool
    ) -> Moved | None:
        """log Z′/Z = log E[π′/π], with both priors normalised. None where the weights fail."""
        target, rng = self._target_of(posterior), np.random.default_rng(self._seed)
        if target.whole.dimension() != self._x.shape[1]:
            return None
        target.calibrate(self._x[:: max(1, len(self._x) // 16)])
        shape = self._draws.shape[:2]
        if is_prior_alone and not self.program.prior_is_guess:
            ratios = (target.prior(self._x)[0] - self._prior).reshape(shape)
        else:
            ratios = (target.joint(self._x)[0] - self._joint[0]).reshape(shape)
        found = resampled(self._draws, ratios, _PRECISION, rng)
        if not found and len(self._result.modes) == 1:
            heights, scores = self._joint[0].reshape(shape), self._joint[1].reshape(*shape, -1)
            every = np.arange(self._x.shape[1])
            moved = transport(target.joint, self._draws, heights, scores, every)
            found = resampled(*moved, _PRECISION, rng)
        # Another prior can open a mode that no draw has visited, while the weights look stable.
        is_searched = searches and not self._posterior.has_symmetry
        if not found or (is_searched and missed.has_mass_elsewhere(target, found.positions, rng)):
            return None
        shift = (constant := self._prior_constant(target)).less(self._constant)
        gain, error = found.log_ratio
        shifted = Measured(shift.value - gain, math.hypot(shift.mcse, error))
        return Moved(shifted, False, constant.doubts)

    def _refitted(self, posterior: Posterior) -> Moved:
        settings = Settings(seed=self._seed, engine=self._fit.engine)
        found = router.route_free_energy(posterior, settings).run()
        error = math.hypot(found.mcse, self._result.mcse)
        return Moved(Measured(found.value - self._result.value, error), True, found.warnings)

    def _target_of(self, posterior: Posterior) -> StanTarget:
        program = posterior.program
        # A few thousand densities are not worth a compile for each change.
        engine = dataclasses.replace(program, compiled=False).choose("auto").engine
        return posterior.make_stan_target(engine, Options(), self._seed)

    def _prior_constant(self, target: StanTarget) -> Judged:
        effort = Effort(np.random.default_rng(self._seed), Budget(_PRIOR_BUDGET))
        return constants.prior_constant(target, _PRIOR_ERROR, effort)
