"""A Stan program as a target for `inference`."""

import dataclasses
import functools
from collections.abc import Collection, Sequence

import numpy as np

from slt_stan.core import Array
from slt_stan.engines import choice
from slt_stan.engines.options import Options
from slt_stan.engines.protocol import Bound, Chain, ChainOutput, Engine, Refused
from slt_stan.engines.source import Source
from slt_stan.fitting import (
    chains,
    extreme_shapes,
    funnels,
    prior_checks,
    prior_constant,
    rounded_mass,
)
from slt_stan.fitting.nuts import Nuts, Start
from slt_stan.inference.labels import Labelled
from slt_stan.inference.target import CONSTRAINED, FREE, POSITIVE, Target, tempered, thinned
from slt_stan.models.batch.twin import Twin
from slt_stan.models.problem import Problem, Program
from slt_stan.results import InputError, StanError

_WARMUP, _SHORT_WARMUP = 300, 150  # the second is for the prior, and for a scout
_SCOUT_DEPTH = 7  # of the tree, for a scout: one chain that is sent to weigh a mode
_TRIED_STARTS = 10
_PROBES = 64
_MOST_EXAMINED = 1000  # draws
_FAR = 700.0  # the position of a value that was rounded onto its bound


def why_unfit(program: Program) -> str:
    """Why this program cannot be a `StanTarget`, or an empty string if it can."""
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
    some = thinned(positions, 4)
    with chains.explained(program.explain):
        outputs = engine.bind(program.source, program.data_at(1.0), 0, 1).outputs(some)
    theirs, ours = outputs[program.total_name] + program.log_jacobian, twin.likelihood(some)[0]
    if not np.allclose(theirs, ours, rtol=1e-6, atol=0.01):
        raise StanError(
            f"{program.source.name} gives the log likelihood {theirs[0]:.8g} where NumPy gives "
            f"{ours[0]:.8g}, so rounding has swamped it. Remove values that are wildly out of "
            "scale, or widen the priors on the variances."
        )


class StanTarget(Target):
    def __init__(
        self,
        engine: Engine,
        problem: Problem,
        program: Program,
        options: Options,
        seed: int,
        chosen: Collection[str] = (),
    ) -> None:
        """`chosen` names the options that the user gave."""
        if "iter_warmup" not in chosen:
            options = dataclasses.replace(options, iter_warmup=_WARMUP)
        self._engine, self._problem, self._options, self._seed = engine, problem, options, seed
        self._original, self._streams, self._is_verified = self, 1000, False
        self._resumed: dict[str, Array] = {}  # draws in the coordinates before these
        self._linked: set[str] = set()  # variables that may be rounded onto a bound, to no harm
        self._of_prior: dict[int, Nuts] = {}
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

    def with_twin(self, *, with_chains: bool) -> Target:
        """The density in NumPy, where the model has that. It also knows its symmetry."""
        if not (twin := self._problem.twin):
            return self
        plain = self if with_chains else None
        return Labelled(twin.on_cores(self._options.parallel), twin.layout.dimension, None, plain)

    def starts(self, rng: np.random.Generator) -> list[Array]:
        """The user's inits, with what they leave out at random."""
        found = []
        for inits in map(self._options.inits_of, range(self._options.chains)):
            if isinstance(inits, dict):
                drawn = self.whole.constrain(rng.uniform(-2, 2, (1, self.whole.dimension())))
                for name in drawn.keys() & inits.keys():
                    drawn[name] = np.reshape(inits[name], drawn[name].shape)
                found.append(self.whole.unconstrain(drawn))
        return found

    def sampler(self, inv_temp: float, starts: Array | None = None) -> Nuts:
        options = self._options
        if is_scout := starts is not None and len(starts) < options.chains:
            options = dataclasses.replace(options, max_treedepth=_SCOUT_DEPTH)
        if is_scout or not inv_temp:
            options = dataclasses.replace(options, iter_warmup=_SHORT_WARMUP, thin=1)
        if starts is None and not (
            self._resumed or self._program.inits or options.inits is not None
        ):
            starts = self._likely_starts(inv_temp)
        each = [Start()] * options.chains if starts is None else list(map(Start, starts))
        return Nuts(functools.partial(self._run, inv_temp, not is_scout), options, each)

    def prior_draws(self, chains: int, draws: int, rng: np.random.Generator) -> Array:
        if chains not in self._of_prior:
            options = dataclasses.replace(self._options, iter_warmup=_SHORT_WARMUP, thin=1)
            run = functools.partial(self._run, 0.0, True)
            self._of_prior[chains] = Nuts(run, options, [Start()] * chains)
        return self._of_prior[chains].draw(draws)

    def rough_dimension(self) -> int:
        is_rough = self._problem.verify and self._program.smooth_dimension is None
        return self.whole.dimension() if is_rough else 0

    def has_quick_gradients(self) -> bool:
        """Each batch of a compiled program starts a process."""
        return not self.rough_dimension() and self._engine.name != "cmdstan"

    def constraints(self) -> Array | None:
        if not self._problem.verify:
            return None
        values, each = self.whole.constrain(np.full((1, self.whole.dimension()), 0.1)), []
        for name, stmt in self._program.source.parsed().declared("parameters").items():
            spec = stmt.type
            assert spec is not None
            bounds = len({"lower", "upper"} & dict(spec.constraints).keys())
            kind = (FREE, POSITIVE, CONSTRAINED)[bounds if spec.base == spec.plain_base else 2]
            each += [kind] * spec.dimension(values[name].shape[1:] if name in values else (0,))
        return np.array(each, int)

    def opened(self, positions: Array) -> "StanTarget | None":
        program, some = self._program, thinned(positions, _MOST_EXAMINED)
        piled = extreme_shapes.find_piled(program, self._prior_bound, some)
        # A gamma variable underflows only at a shape so small that non-centring does harm.
        if "exp" not in piled.values():
            program = funnels.opened(program, self.whole, self.prior, positions)
        linked = set(self._linked)
        for name in piled:
            if changed := extreme_shapes.on_link_scale(program, name):
                program = changed
                linked.add(name)
        if program is self._program:
            return None
        other = StanTarget(self._engine, self._problem, program, self._options, self._seed)
        other._original, other._options = self._original, self._options
        other._linked = linked
        other._resumed = self.whole.constrain(thinned(positions, self._options.chains))
        try:
            other.whole.dimension()
        except Refused:
            return None
        return other

    def lost_mass(self, inv_temp: float, positions: Array) -> rounded_mass.Loss | None:
        """Return the mass that these draws lack for being rounded onto a bound, if it counts."""
        density = tempered(self, inv_temp)
        original = self._original
        kinds = original.constraints()
        return rounded_mass.measure(density, positions, self.restored, original.whole, kinds)

    def require_representable(self, inv_temp: float, positions: Array) -> None:
        if loss := self.lost_mass(inv_temp, positions):
            raise InputError(f"{loss.cause} That loses {loss.nats:.2g} nats or more. {loss.remedy}")

    def funnels(self, positions: Array) -> list[str]:
        return funnels.harmful(self._program, self.whole, self.prior, positions)

    def restored(self, positions: Array) -> Array:
        if (original := self._original) is self:
            return positions
        values = self._prior_bound.outputs(positions.reshape(-1, positions.shape[-1]))
        names = original._program.source.parsed().declared("parameters")
        found = original.whole.unconstrain({k: values[k] for k in names if k in values})
        return np.nan_to_num(found, nan=np.nan, posinf=_FAR, neginf=-_FAR).reshape(positions.shape)

    def verify(self, positions: Array) -> None:
        """Check the tempering, once, at a few of these posterior draws."""
        if self._offset is None:
            self.calibrate(thinned(positions, 200))
        if self._problem.verify and self._original is self and not self._is_verified:
            outputs = self.whole.outputs(thinned(positions, 8))
            self._problem.verify(outputs, outputs[self._program.total_name], self._seed)
            self._is_verified = True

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

    def _likely_starts(self, inv_temp: float) -> Array | None:
        """For each chain, the best of a few of Stan's own. A bad one can cost more than the run."""
        rng = np.random.default_rng([self._seed, self._original._streams])
        drawn = rng.uniform(-2, 2, (self._options.chains, _TRIED_STARTS, self.whole.dimension()))
        heights = (self.joint if inv_temp else self.prior)(np.concatenate(drawn))[0].reshape(
            len(drawn), -1
        )
        is_possible = np.isfinite(heights).any(axis=1).all()
        return drawn[np.arange(len(drawn)), heights.argmax(axis=1)] if is_possible else None

    def _run(
        self,
        inv_temp: float,
        is_checked: bool,
        options: Options,
        starts: Sequence[Start],
        restarts: int = 2,
    ) -> list[ChainOutput]:
        """Chains of the prior alone, at an inverse temperature of 0."""
        source, runs = self._program.source if inv_temp else self._prior, []
        data = self._program.data_at(inv_temp)
        is_first = is_checked and starts[0].step_size is None
        if is_first and not inv_temp:
            self._require_no_flat_axis()
        for k, (position, step_size, inv_metric) in enumerate(starts):
            self._original._streams += 1
            number, stream = k % options.chains, self._original._streams
            inits = options.inits_of(number)
            if position is not None:
                inits = {name: v[0] for name, v in self.whole.constrain(position[None]).items()}
            elif self._resumed and inv_temp:
                inits = {name: v[k % len(v)] for name, v in self._resumed.items()}
            elif inits is None and self._program.inits:
                inits = self._program.inits(np.random.default_rng([self._seed, stream]))
            step = step_size or options.step_size_of(number)
            metric = options.inv_metric_of(number) if inv_metric is None else inv_metric
            runs.append(Chain(data, self._seed, stream, options, True, inits, step, metric, True))
        with chains.explained(self._program.explain if inv_temp else self._explain_prior):
            outputs = self._engine.run_chains(source, runs, lambda _, output: output)
        names = filter(outputs[0].variables.__contains__, self._problem.parameter_names)
        watched = (name for name in names if name not in self._linked)
        variables = {name: np.stack([o.variables[name] for o in outputs]) for name in watched}
        runaways = prior_checks.runaways(variables) if is_checked else {}
        if inv_temp and runaways and self.log_prior_constant() is not None:
            # With a proper prior, a chain is out there by right, or is trapped by rounding noise.
            ends = np.array([np.asarray(o.position)[-1] for o in outputs])
            is_trapped = np.any([*runaways.values()], axis=0) & prior_checks.is_noise(
                self.joint, ends
            )
            if is_first and restarts and 0 < is_trapped.mean() < 1:
                ends[is_trapped] = ends[is_trapped.argmin()]
                return self._run(inv_temp, is_checked, options, [*map(Start, ends)], restarts - 1)
            if is_trapped.any():
                raise prior_checks.trapped(next(iter(runaways)))
        elif is_checked:
            prior_checks.require_sampled(self._problem, variables, inv_temp)
        positions = np.concatenate(
            prior_checks.require_positions([np.asarray(o.position) for o in outputs])
        )
        if is_first and self._offset is None:
            self.calibrate(thinned(positions, 200))
            if not inv_temp and self._prior != source:
                return self._run(inv_temp, is_checked, options, starts)
        if is_first and inv_temp:
            self.verify(positions[np.argsort(-self.joint(positions)[0])[: len(positions) // 2]])
        elif is_first and self._program.is_cut_at_zero and not self._program.prior:
            prior_checks.require_no_wall(self._engine, self._program, positions)
        return outputs

    def log_prior_constant(self) -> float | None:
        return self._original._exact_constant  # a change of variables keeps it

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

    def _explain_prior(self, error: StanError) -> str:
        is_whole = self._prior == self._program.source
        return (self._program.explain if is_whole else self._program.explain_prior)(error)

    def _bind(self, source: Source, inv_temp: float) -> Bound:
        return self._engine.bind(
            source, self._program.data_at(inv_temp), self._seed, self._options.parallel
        )


def _finite(value: Array, gradient: Array) -> tuple[Array, Array]:
    return value, gradient if np.isfinite(gradient).all() else np.nan_to_num(
        gradient, posinf=0, neginf=0
    )
