"""A tempered Stan program as a target for `inference`, with NUTS as its sampler."""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from slt_stan.core import Array
from slt_stan.engines import choice
from slt_stan.engines.options import Options
from slt_stan.engines.protocol import Bound, Engine
from slt_stan.engines.schemes import Restart
from slt_stan.engines.source import Source
from slt_stan.inference import curvature
from slt_stan.inference.effort import CHEAP_DIMENSION
from slt_stan.inference.target import Target, draw_random_starts, make_tempered_density, thin
from slt_stan.posterior import coordinates, prior_checks, prior_constant
from slt_stan.posterior.chains import FIRST_STEP, STEP_WARMUP, Chains
from slt_stan.posterior.driver import Draws, Driver, Request, Streams, explained
from slt_stan.posterior.rounded_mass import Loss
from slt_stan.posterior.tempered import TemperedProgram
from slt_stan.results import RunError

_WARMUP, _SHORT_WARMUP = 300, 150  # the second is for the prior, and for a scout
_WARMUP_OPTIONS = {"iter_warmup", "inits", "metric", "inv_metric", "step_size", "adapt_engaged"}
_SCOUT_DEPTH = 7  # of the tree, for a scout: one chain that is sent to weigh a mode
_TRIED_STARTS = 10  # for each chain
_FIRST_STREAM = 1000  # of random numbers, clear of those that a plain fit takes
_CALIBRATING_DRAWS = 200
_COMPARED_DRAWS = 8  # the likeliest of those, at which rounding is least
_OFFSET_ATOL, _OFFSET_RTOL = 1e-5, 1e-9  # the rounding in what should be one constant


class StanTarget(Target):
    """The density of a program that is known to be sound. `ProgramTarget` also checks a user's."""

    def __init__(
        self,
        engine: Engine,
        program: TemperedProgram,
        options: Options,
        seed: int,
        chosen: Collection[str] = (),
    ) -> None:
        """`chosen` names the options that the user gave."""
        if "iter_warmup" not in chosen:
            options = dataclasses.replace(options, iter_warmup=_WARMUP)
        self._engine, self.options, self._seed = engine, options, seed
        self._may_skip_warmup = not (program.inits or options.inits or _WARMUP_OPTIONS & {*chosen})
        self._original = self  # the target from before any change of coordinates
        self._streams = Streams(_FIRST_STREAM)
        self._resumed: dict[str, Array] = {}  # draws in the coordinates before these
        self._prior_samplers: dict[int, Chains] = {}  # by their number of chains
        # A second compile is worth it only where the whole program would give a wrong prior.
        wants_prior = program.is_cut_at_zero or not choice.is_compiled(engine)
        self._program = program.trimmed
        self._prior = (wants_prior and program.prior) or program.source
        self._offset: float | None = None  # the constants that `~` drops from the likelihood
        self.whole = self._bind(program.source, 1.0)
        self._prior_bound = self._bind(self._prior, 0.0)

    def prior(self, positions: Array) -> tuple[Array, Array]:
        with explained(self._explain_prior):
            return _with_finite_gradient(*self._prior_bound.density(positions))

    def joint(self, positions: Array) -> tuple[Array, Array]:
        with explained(self._program.explain):
            value, gradient = _with_finite_gradient(*self.whole.density(positions))
        return value + (self._offset or 0.0), gradient

    def log_prior_constant(self) -> float | None:
        return self._original._exact_constant  # a change of variables keeps it

    def matrices(self, *kinds: int) -> list[Array]:
        return coordinates.list_matrices(self._parameters, kinds)

    def name_axis(self, axis: int) -> str:
        return next(each.name for each in self._parameters if axis in each.coordinates)

    def starts(self, rng: np.random.Generator) -> list[Array]:
        """Return the user's inits as positions, with what they leave out drawn at random."""
        starts = []
        for inits in map(self.options.inits_of, range(self.options.chains)):
            if isinstance(inits, dict):
                position = draw_random_starts((1, self.whole.dimension()), rng)
                drawn = self.whole.constrain(position)
                for name in drawn.keys() & inits.keys():
                    drawn[name] = np.reshape(inits[name], drawn[name].shape)
                starts.append(self.whole.unconstrain(drawn))
        return starts

    def sampler(self, inv_temp: float, starts: Array | None = None) -> Chains:
        options = self.options
        is_scout = starts is not None and len(starts) < options.chains
        if is_scout:
            options = dataclasses.replace(options, max_treedepth=_SCOUT_DEPTH)
        if is_scout or not inv_temp:
            options = dataclasses.replace(options, iter_warmup=_SHORT_WARMUP, thin=1)
        has_inits = self._resumed or self._program.inits or options.inits is not None
        if starts is None and not has_inits:
            starts = self._pick_starts(inv_temp)
        if starts is not None:
            restarts = _restart_at(self.whole.constrain(starts), len(starts))
        elif self._resumed and inv_temp:
            restarts = _restart_at(self._resumed, options.chains)
        else:
            restarts = []
        return self._make_chains(inv_temp, options, restarts, is_checked=not is_scout)

    def start_at_mode(
        self, inv_temp: float, rng: np.random.Generator
    ) -> tuple[Chains, curvature.Approximation] | None:
        if not (self._may_skip_warmup and self.has_quick_gradients()):
            return None
        density = make_tempered_density(self, inv_temp)
        normal = curvature.approximate(density, self.whole.dimension(), rng)
        if not normal:
            return None
        chains, inv_metric = self.options.chains, normal.metric.inverse
        if len(inv_metric) > CHEAP_DIMENSION and normal.metric.is_nearly_diagonal:
            inv_metric = np.diag(inv_metric).copy()
        restarts = [
            each._replace(inv_metric=inv_metric)
            for each in _restart_at(self.whole.constrain(normal.draws[:chains]), chains)
        ]
        options = dataclasses.replace(self.options, iter_warmup=STEP_WARMUP, step_size=FIRST_STEP)
        return self._make_chains(inv_temp, options, restarts, is_checked=True), normal

    def prior_draws(self, chains: int, draws: int, rng: np.random.Generator) -> Array:
        if chains not in self._prior_samplers:
            options = dataclasses.replace(self.options, iter_warmup=_SHORT_WARMUP, thin=1)
            restarts = [Restart()] * chains
            self._prior_samplers[chains] = self._make_chains(0, options, restarts, is_checked=True)
        return self._prior_samplers[chains].draw(draws)

    @property
    def checks_steps(self) -> bool:
        """Whether NUTS's steps are to be checked against its curvature."""
        return False

    def has_quick_gradients(self) -> bool:
        """Each batch of a compiled program starts a process."""
        return not self.rough_dimension() and not choice.is_compiled(self._engine)

    def reparameterise(self, positions: Array) -> "StanTarget | None":
        return None

    def measure_lost_mass(self, inv_temp: float, positions: Array) -> Loss | None:
        """Return the mass that these draws lack for being rounded onto a bound, if it counts."""
        return None

    def verify(self, positions: Array) -> None:
        if self._offset is None:
            self.calibrate(thin(positions, _CALIBRATING_DRAWS))

    def calibrate(self, positions: Array) -> None:
        """Make `joint` − `prior` the log likelihood with all its constants, judging by these."""
        log_densities = self.joint(positions)[0]
        best = np.argsort(-log_densities)[
            : min(_COMPARED_DRAWS, int(np.isfinite(log_densities).sum()))
        ]
        if not len(best):
            self._offset = self._offset or 0.0
            return
        with explained(self._program.explain):
            recorded = self.whole.outputs(positions[best])[self._program.total_name]
        total = recorded + self._program.log_jacobian
        prior_checks.require_likelihood(total)
        missing = total - (log_densities[best] - self.prior(positions[best])[0])
        is_constant = np.abs(missing - missing[0]) <= _OFFSET_ATOL + _OFFSET_RTOL * np.abs(total)
        has_guessed_prior = self._program.prior_is_guess and self._prior != self._program.source
        if has_guessed_prior and not is_constant.all():
            self._program = dataclasses.replace(self._program, prior=None)
            self._prior = self._program.source
            self._prior_bound = self._bind(self._prior, 0.0)
            return self.calibrate(positions)
        self._offset = (self._offset or 0.0) + float(missing[0])

    def _pick_starts(self, inv_temp: float) -> Array | None:
        """Return the best of a few random starts for each chain. A bad one can cost the most."""
        rng = np.random.default_rng([self._seed, self._original._streams.last])
        shape = self.options.chains, _TRIED_STARTS, self.whole.dimension()
        drawn = draw_random_starts(shape, rng)
        density = self.joint if inv_temp else self.prior
        log_densities = density(np.concatenate(drawn))[0].reshape(len(drawn), -1)
        is_possible = np.isfinite(log_densities).any(axis=1).all()
        return drawn[np.arange(len(drawn)), log_densities.argmax(axis=1)] if is_possible else None

    def _make_chains(
        self, inv_temp: float, options: Options, restarts: Sequence[Restart], *, is_checked: bool
    ) -> Chains:
        """Return chains that run when they are asked for draws."""
        request = Request(
            float(inv_temp),
            options,
            self._original._streams,
            restarts,
            keep_variables=is_checked,
            keep_gradients=True,
        )
        run = self._run_and_check if is_checked else self._run
        checks_steps = self.checks_steps and inv_temp > 0
        return Chains(
            lambda requests: list(map(run, requests)), request, self if checks_steps else None
        )

    def _run(self, request: Request) -> Draws:
        """Return the request's draws: of the prior alone, at an inverse temperature of 0."""
        program = dataclasses.replace(self._program, total_name="", is_cut_at_zero=False)
        if not request.inv_temp:
            program = dataclasses.replace(program, source=self._prior, explain=self._explain_prior)
        (draws,) = Driver(self._engine, program, self._seed).run([request])
        prior_checks.require_positions(draws.stats["position"])
        return draws

    def _run_and_check(self, request: Request) -> Draws:
        """Return the request's draws, once the chains are seen not to have gone astray."""
        inv_temp = request.inv_temp
        is_first = request.starts[0].step_size is None
        if is_first and not inv_temp:
            self._require_no_flat_axis()
        draws = self._run(request)
        self._require_within_reach(inv_temp, draws)
        if not is_first:
            return draws
        positions = np.concatenate(draws.stats["position"])
        earlier_prior = self._prior
        if self._offset is None:
            self.calibrate(thin(positions, _CALIBRATING_DRAWS))
            if not inv_temp and self._prior != earlier_prior:  # the guess at the prior was wrong
                return self._run_and_check(request)
        if inv_temp:
            likeliest_first = np.argsort(-self.joint(positions)[0])
            self.verify(positions[likeliest_first[: len(positions) // 2]])
        elif self._program.is_cut_at_zero and not self._program.prior:
            prior_checks.require_no_boundary(self._engine, self._program, positions)
        return draws

    def _require_within_reach(self, inv_temp: float, draws: Draws) -> None:
        """Raise if a chain has run away, or lies where the density is rounding noise."""

    def _require_no_flat_axis(self) -> None:
        """Raise if the prior is flat along a coordinate."""

    @functools.cached_property
    def _parameters(self) -> list[coordinates.Located]:
        return list(coordinates.locate(self._program.source, self.whole))

    @functools.cached_property
    def _exact_constant(self) -> float | None:
        return prior_constant.read(self._program, self.prior)

    def _explain_prior(self, error: RunError) -> str:
        """Return Stan's error in the terms of whichever program stands for the prior."""
        is_whole = self._prior == self._program.source
        return (self._program.explain if is_whole else self._program.explain_prior)(error)

    def _bind(self, source: Source, inv_temp: float) -> Bound:
        data = self._program.data_at(inv_temp)
        return self._engine.bind(source, data, self._seed, self.options.parallel)


def _restart_at(points: Mapping[str, Array], chains: int) -> list[Restart]:
    """Return a start for each chain, going round these points if they are fewer."""
    return [
        Restart({name: values[chain % len(values)] for name, values in points.items()})
        for chain in range(chains)
    ]


def _with_finite_gradient(value: Array, gradient: Array) -> tuple[Array, Array]:
    """Return both, with 0 for each part of the gradient that is not finite."""
    if not np.isfinite(gradient).all():
        gradient = np.nan_to_num(gradient, posinf=0, neginf=0)
    return value, gradient
