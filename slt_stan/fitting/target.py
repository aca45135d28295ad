"""A Stan program as something that populations and bridges can work on."""

import dataclasses
import functools

import numpy as np

from slt_stan.core import Array
from slt_stan.engines import choice
from slt_stan.engines.options import Options
from slt_stan.engines.protocol import Bound, Chain, Engine
from slt_stan.engines.source import Source
from slt_stan.fitting import chains, prior_checks, prior_constant
from slt_stan.models.batch.twin import Twin
from slt_stan.models.protocol import Problem, Program
from slt_stan.results import InputError, StanError

_PRIOR_WARMUP = 150
_PROBES = 64


def why_unfit(program: Program) -> str:
    """Why draws of its parameters cannot be turned into positions, or nothing."""
    for name, stmt in program.source.parsed().declared("parameters").items():
        if stmt.type and (
            stmt.type.members or stmt.type.base.startswith(("complex", "unit_vector"))
        ):
            return f"{name} is a tuple, complex or a unit vector"
    if not program.scheme.has_density:
        return "its program has no density"
    return (
        choice.interpreter_fault()
        and f"the interpreter is needed, and {choice.interpreter_fault()}"
    )


def require_fit(program: Program, what: str) -> None:
    if why := why_unfit(program):
        raise InputError(
            f'{what} cannot be used for {program.source.name}: {why}. NUTS and method="ladder" can.'
        )


def require_twin(engine: Engine, program: Program, twin: Twin, positions: Array) -> None:
    """The Stan program is the model, so what NumPy found is checked against it."""
    some = positions[:: -(-len(positions) // 4)]
    with chains.explained(program.explain):
        outputs = engine.bind(program.source, program.data_at(1.0), 0, 1).outputs(some)
    theirs, ours = outputs[program.total_name] + program.log_jacobian, twin.likelihood(some)[0]
    if not np.allclose(theirs, ours, rtol=1e-6, atol=0.01):
        raise StanError(
            f"{program.source.name} gives the log likelihood {theirs[0]:.8g} where NumPy gives "
            f"{ours[0]:.8g}, so rounding has swamped it. Remove values that are wildly out of "
            "scale, or widen the priors on the variances."
        )


class StanTarget:
    def __init__(
        self, engine: Engine, problem: Problem, program: Program, options: Options, seed: int
    ) -> None:
        self._engine, self._problem, self._options, self._seed = engine, problem, options, seed
        # A second compile is worth it only where the whole program would give a wrong prior.
        is_wanted = program.is_cut_at_zero or engine.name != "cmdstan"
        self._program = program.trimmed
        self._prior = (is_wanted and program.prior) or program.source
        self._offset: float | None = None
        self.whole = self._bind(program.source, 1.0)
        self._prior_bound = self._bind(self._prior, 0.0)

    def prior(self, positions: Array) -> tuple[Array, Array]:
        with chains.explained(self._explain_prior):
            return _finite(*self._prior_bound.density(positions))

    def joint(self, positions: Array) -> tuple[Array, Array]:
        with chains.explained(self._program.explain):
            value, gradient = _finite(*self.whole.density(positions))
        return value + (self._offset or 0.0), gradient

    @property
    def program(self) -> Program:
        return self._program

    def in_coordinates_of(self, program: Program) -> "StanTarget":
        """For the same model after a change of variables, which keeps the prior's constant."""
        options = dataclasses.replace(self._options, inits=None)
        other = StanTarget(self._engine, self._problem, program, options, self._seed)
        other._exact_constant = self._exact_constant
        return other

    def prior_outputs(self, positions: Array) -> dict[str, Array]:
        return self._prior_bound.outputs(positions)

    def calibrate(self, positions: Array) -> None:
        """Make `joint` − `prior` the log likelihood with all its constants, judging by these."""
        heights = self.joint(positions)[0]
        best = np.argsort(-heights)[: min(8, int(np.isfinite(heights).sum()))]
        if not len(best):
            self._offset = self._offset or 0.0
            return
        with chains.explained(self._program.explain):
            recorded = self.whole.outputs(positions[best])[self._program.total_name]
        total = recorded + self._program.log_jacobian
        prior_checks.require_likelihood(total)
        missing = total - (heights[best] - self.prior(positions[best])[0])
        is_constant = np.abs(missing - missing[0]) <= 1e-5 + 1e-9 * np.abs(total)
        if (
            not is_constant.all()
            and self._program.prior_is_guess
            and self._prior != self._program.source
        ):
            self._program = dataclasses.replace(self._program, prior=None)
            self._prior = self._program.source
            self._prior_bound = self._bind(self._prior, 0.0)
            return self.calibrate(positions)
        self._offset = (self._offset or 0.0) + float(missing[0])

    def prior_draws(self, count: int, draws: int, stream: int) -> Array:
        options = dataclasses.replace(
            self._options,
            iter_warmup=min(self._options.iter_warmup, _PRIOR_WARMUP),
            iter_sampling=draws,
            thin=1,
        )
        data, source = self._program.data_at(0.0), self._prior
        if stream == 1:
            self._require_no_flat_axis()
        runs = [
            Chain(
                data,
                self._seed,
                1000 * stream + k,
                options,
                inits=options.inits_of(k % options.chains),
                keep_gradients=True,
            )
            for k in range(count)
        ]
        with chains.explained(self._explain_prior):
            outputs = self._engine.run_chains(source, runs, lambda _, output: output)
        names = self._problem.parameter_names
        variables = {
            k: np.stack([o.variables[k] for o in outputs])
            for k in names
            if k in outputs[0].variables
        }
        prior_checks.require_sampled(self._problem, variables)
        # A draw that was rounded onto its bound has no position.
        positions: Array = np.clip(
            np.stack([np.asarray(output.position) for output in outputs]), -1e100, 1e100
        )
        prior_checks.require_positions(positions)
        for chain in positions:
            is_sound = (np.abs(chain) < 1e100).all(axis=1)
            chain[~is_sound] = chain[is_sound.argmax()]
        if self._offset is None:
            self.calibrate(np.concatenate(positions))
            if self._prior != source:
                return self.prior_draws(count, draws, stream)
            if self._program.is_cut_at_zero and not self._program.prior:
                prior_checks.require_no_wall(self._engine, self._program, np.concatenate(positions))
        return positions

    def log_prior_constant(self) -> float | None:
        return self._exact_constant

    @functools.cached_property
    def _exact_constant(self) -> float | None:
        return prior_constant.read(self._program, self.prior)

    def _require_no_flat_axis(self) -> None:
        """A short run along one does not get far enough to be seen running away."""
        position = np.linspace(0.1, 0.3, self._prior_bound.dimension())
        (height,), (slope,) = self.prior(position[None])
        if not np.isfinite(height):
            return
        # A slope of 1 is the Jacobian of a parameter with one bound, and no prior.
        for axis in np.flatnonzero((slope == 0) | (slope == 1))[:_PROBES].tolist():
            far = np.tile(position, (2, 1))
            far[:, axis] = [600, 650] if slope[axis] else [-1e100, 1e100]
            if (self.prior(far)[0] >= height).any():
                far[0, axis] = position[axis] + 1
                values = self._prior_bound.constrain(np.vstack([position, far[0]]))
                raise prior_checks.improper(self._problem.parameter_names, values)

    def _explain_prior(self, message: str) -> str:
        is_whole = self._prior == self._program.source
        return (self._program.explain if is_whole else self._program.explain_prior)(message)

    def _bind(self, source: Source, inv_temp: float) -> Bound:
        return self._engine.bind(
            source, self._program.data_at(inv_temp), self._seed, self._options.parallel
        )


def _finite(value: Array, gradient: Array) -> tuple[Array, Array]:
    return value, gradient if np.isfinite(gradient).all() else np.nan_to_num(
        gradient, posinf=0, neginf=0
    )
