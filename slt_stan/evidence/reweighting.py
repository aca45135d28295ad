"""The free energy under another prior, from the posterior draws under the first."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from slt_stan import arguments, resources
from slt_stan.core import Measured, mcse
from slt_stan.dataset import Dataset
from slt_stan.engines.options import Options
from slt_stan.evidence import planning
from slt_stan.evidence.ladder import FreeEnergy
from slt_stan.fitting import diagnostics, fits, importing, rewrites
from slt_stan.fitting.target import StanTarget, require_fit
from slt_stan.inference import pipeline
from slt_stan.inference.job import Budget, Job
from slt_stan.inference.mixture import effective_size, log_sum, normalised
from slt_stan.models.protocol import Problem
from slt_stan.results import InputError
from slt_stan.split import widening

_MOST_DRAWS = 4000
_FEWEST_EFFECTIVE = 100
_PRIOR_ERROR, _PRIOR_BUDGET = 0.02, 100_000


class Change(NamedTuple):
    prior: str
    value: float  # the factor, or the hyperparameter's new value
    is_scale: bool
    problem: Problem


class Moved(NamedTuple):
    shift: Measured  # of the free energy
    was_refitted: bool
    warnings: tuple[str, ...]


class Reweighter:
    def __init__(self, result: FreeEnergy) -> None:
        if "fraction" in result.ladder.attrs:
            raise InputError(
                "A fractional free energy leaves out the prior's width by design. Compute it at "
                "other values of fraction instead."
            )
        self._result, self._fit = result, fits.Fit(result.fit)
        self._model, self._data = self._fit.model_and_data()
        self._seed, self._problem = int(result.ladder.attrs["seed"]), self._fit.problem()
        require_fit(self._problem.density_program, "prior_sensitivity")
        self._target, chains = self._target_of(self._problem), len(self._fit.total)
        positions = importing.positions_of(self._problem, self._target, self._fit.variables())
        by_chain = positions.reshape(chains, -1, positions.shape[1])
        self._x = np.concatenate(by_chain[:, :: -(-len(positions) // _MOST_DRAWS)])
        self._target.calibrate(self._x)
        self._constant, _ = self._prior_constant(self._target)
        self._prior, self._joint = self._target.prior(self._x)[0], self._target.joint(self._x)[0]

    def changes(
        self, scales: Sequence[float], data: Mapping[str, Sequence[Any]]
    ) -> Iterator[Change]:
        program = self._problem.density_program
        prior = program.prior
        for density in dict.fromkeys(
            widening.top_level(prior.parsed()) if prior and scales else ()
        ):
            assert prior is not None
            whole, alone = (
                s.rewritten(widening.widened(s.parsed(), density)) for s in (program.source, prior)
            )
            for scale in scales:
                changed = dataclasses.replace(
                    program, source=whole, prior=alone, data={**program.data, widening.WIDTH: scale}
                )
                problem = dataclasses.replace(
                    self._problem,
                    program=rewrites.widened(program, changed, widening.WIDTH, self._x),
                    plain_program=None,
                    twin=None,
                    verify=None,
                    with_engine=None,
                )
                yield Change(str(density), scale, True, problem)
        for key, values in data.items():
            if key in self._problem.observed:
                raise InputError(f"{key} is observed, so changing it is no change of the prior.")
            for value in values if key in self._data else ():
                new = np.full(
                    np.shape(self._data[key]), arguments.finite(f"Each value of {key}", value)
                )
                changed_data = Dataset({**self._data, key: new})
                yield Change(key, value, False, self._model.bind(changed_data).on(self._fit.engine))

    def moved(self, change: Change) -> Moved:
        """log Z′/Z = log E[π′/π], with both priors normalised. A refit where the weights fail."""
        target = self._target_of(change.problem)
        if change.is_scale and not self._problem.program.prior_is_guess:
            ratios = target.prior(self._x)[0] - self._prior
        elif target.whole.dimension() == self._x.shape[1]:
            target.calibrate(self._x)
            ratios = target.joint(self._x)[0] - self._joint
        else:
            return self._refitted(change)
        weights = normalised(ratios) if np.isfinite(ratios).any() else np.eye(len(ratios))[0]
        is_wild = (
            weights.max() > 10 / len(weights) and mcse.pareto_k(weights) > diagnostics.MAX_PARETO_K
        )
        # A hyperparameter may also move a wall, and no draw has been beyond the old one.
        has_wall = (
            not change.is_scale
            and np.isinf(self._target.prior(1.5 * self._x - 0.5 * self._x.mean(axis=0))[0]).any()
        )
        if is_wild or has_wall or effective_size(weights) < _FEWEST_EFFECTIVE:
            return self._refitted(change)
        constant, doubts = self._prior_constant(target)
        shift = (
            constant.value - self._constant.value - float(log_sum(ratios)) + math.log(len(ratios))
        )
        error = mcse.standard_error(len(weights) * weights.reshape(len(self._fit.total), -1))
        return Moved(
            Measured(shift, math.hypot(error, constant.mcse, self._constant.mcse)), False, doubts
        )

    def _refitted(self, change: Change) -> Moved:
        found = planning.plan_for(
            self._model, change.problem, self._seed, {}, engine=self._fit.engine
        ).run()
        error = math.hypot(found.mcse, self._result.mcse)
        return Moved(Measured(found.value - self._result.value, error), True, found.warnings)

    def _target_of(self, problem: Problem) -> StanTarget:
        program = problem.density_program
        # A few thousand densities are not worth a compile for each change.
        engine = dataclasses.replace(program, compiled=False).choose("auto").engine
        return StanTarget(engine, problem, program, Options(), self._seed)

    def _prior_constant(self, target: StanTarget) -> tuple[Measured, tuple[str, ...]]:
        job = Job(np.random.default_rng(self._seed), Budget(_PRIOR_BUDGET))
        with resources.one_thread():
            value, error, doubts = pipeline.prior_constant(target, _PRIOR_ERROR, job)
        return Measured(value, error), doubts
