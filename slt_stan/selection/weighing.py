"""One model's free energy: by reweighting a larger model's draws, or else by a fit of its own."""

import contextlib
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from slt_stan import router
from slt_stan.core import Array, quadrature
from slt_stan.core.transport import measure_unreached, transport
from slt_stan.dataset import Dataset
from slt_stan.draws import fits, importing
from slt_stan.engines.options import Options
from slt_stan.engines.protocol import Miscompiled
from slt_stan.inference import missed
from slt_stan.inference.importance import resample
from slt_stan.methods.task import Task
from slt_stan.posterior.target import StanTarget
from slt_stan.program import hypothesis
from slt_stan.program.stan_model import StanModel
from slt_stan.results import Estimate, RunError
from slt_stan.settings import Settings

_MAX_DRAWS = 8000  # that are kept of a fitted model
_IDLE_REACH = 1e9  # how far the quadrature may go along an idle coordinate
# Times the precision: the most mass that may lie beyond the source's outermost draws.
_MAX_UNREACHED = 0.1
_CALIBRATION_STRIDE = 50  # between the draws at which a density is calibrated


class SourceDraws(NamedTuple):
    """A fitted model's draws, and its density there, in the coordinates that are not idle."""

    number: int
    keys: list[tuple[str, int]]
    draws: Array  # (chain, draw, dimension)
    log_densities: Array  # normalised by the prior's constant
    scores: Array


class Weighing(NamedTuple):
    """One model's free energy, and its posterior draws."""

    free_energy: Estimate  # for borrowed draws, over that of their source
    positions: Array  # (draw, dimension), unweighted
    source: int  # the number of the model whose draws it rests on
    influence: Array | None = None  # of each borrowed draw, on the log of its evidence
    to_lend: SourceDraws | None = None


class Submodel(NamedTuple):
    """A job: the model that holds some parameters at zero, and the draws that it may borrow."""

    number: int
    held: tuple[str, ...]
    seed: int
    sources: Sequence[SourceDraws]


@functools.lru_cache(maxsize=32)
def hold_at_zero(model: StanModel, held: tuple[str, ...]) -> StanModel:
    """Return the model with these parameters held at zero."""
    return model.given(*(f"{part} == 0" for part in held))


@dataclass(frozen=True)
class Weigher:
    """The whole model with its data, from which any worker can weigh a submodel."""

    model: StanModel
    data: Dataset
    settings: Settings

    def on_cores(self, count: int) -> "Weigher":
        """Return a weigher that by default runs this many chains at once."""
        return replace(self, settings=self.settings.with_chain_defaults(parallel_chains=count))

    def perform(self, job: Submodel) -> Weighing:
        """Return a submodel's weighing: from borrowed draws if any will do, or else from a fit."""
        model = hold_at_zero(self.model, job.held)
        route = router.route_free_energy(
            model.bind(self.data), self.settings.replace(seed=job.seed)
        )

        def make_density(task: Task) -> _ActiveDensity:
            target = task.posterior.make_stan_target(task.engine, Options(), job.seed)
            return _ActiveDensity(model, target)

        def borrow(task: Task) -> Weighing | None:
            density = make_density(task)
            rng = np.random.default_rng(job.seed)
            tries = (density.borrow(source, self.settings.precision, rng) for source in job.sources)
            return next(filter(None, tries), None)

        borrowed = route.task.run(borrow) if job.sources else None
        if borrowed:
            return borrowed
        result = route.run()
        fit = fits.Fit(result.fit)
        density = route.task.run(make_density)
        by_chain = importing.chains_of(fit, route.task.posterior, density.target, _MAX_DRAWS)
        is_sound = not result.warnings and len(result.modes) == 1
        return Weighing(
            Estimate(result.value, result.mcse, result.warnings),
            np.concatenate(by_chain),
            job.number,
            to_lend=density.as_source(job.number, by_chain) if is_sound else None,
        )

    def compute_variables(
        self, held: tuple[str, ...], positions: Array, seed: int
    ) -> Mapping[str, Any]:
        """Return a submodel's variables at the positions, as one chain: each is (1, draw, ...)."""
        posterior = hold_at_zero(self.model, held).bind(self.data)
        program = posterior.program
        flat = program.choose(self.settings.engine).run(
            lambda engine: engine.bind(program.source, program.data_at(1.0), seed, 1).outputs(
                positions
            )
        )
        return posterior.to_variables({name: values[None] for name, values in flat.items()})


class _ActiveDensity:
    """A model's density over the coordinates that its hypotheses leave free.

    The others are idle: only the prior reads them, and they are integrated out.
    """

    def __init__(self, model: StanModel, target: StanTarget) -> None:
        self.target = target
        self._size = target.whole.dimension()
        example = target.whole.constrain(np.zeros((1, self._size)))
        keys, is_idle = hypothesis.coordinates(model, example)
        self._active, self._idle = np.flatnonzero(~is_idle), np.flatnonzero(is_idle)
        self._keys = [keys[k] for k in self._active]
        self._idle_table: quadrature.Tabulated | None = None
        self._base = np.zeros(self._size)  # a position that supplies the idle coordinates
        self._offset = 0.0  # added to the log density, to normalise the prior

    def as_source(self, number: int, positions: Array) -> SourceDraws | None:
        """Return these draws ready to lend, or None if the prior's constant is not known."""
        draws = positions[..., self._active]
        if not self._normalise(np.concatenate(draws)[:: len(positions) * _CALIBRATION_STRIDE]):
            return None
        log_densities, scores = self._evaluate(np.concatenate(draws))
        return SourceDraws(
            number,
            self._keys,
            draws,
            log_densities.reshape(draws.shape[:2]),
            scores.reshape(draws.shape),
        )

    def borrow(
        self, source: SourceDraws, precision: float, rng: np.random.Generator
    ) -> Weighing | None:
        """Return a weighing from the source's draws, or None unless it is as good as a fit's."""
        places = {key: k for k, key in enumerate(source.keys)}
        if not places.keys() >= set(self._keys):
            return None
        kept = np.array([places[key] for key in self._keys], int)
        if measure_unreached(source.draws, kept) > _MAX_UNREACHED * precision:
            return None
        with np.errstate(all="ignore"), contextlib.suppress(np.linalg.LinAlgError):
            try:
                if self._normalise(source.draws[0, ::_CALIBRATION_STRIDE][:, kept]):
                    moved, log_weights = transport(
                        self._evaluate, source.draws, source.log_densities, source.scores, kept
                    )
                    return self._resample(source, moved, log_weights, precision, rng)
            except Miscompiled:
                raise
            except RunError:  # a fit of its own will say what is wrong
                pass
        return None

    def _resample(
        self,
        source: SourceDraws,
        moved: Array,
        log_weights: Array,
        precision: float,
        rng: np.random.Generator,
    ) -> Weighing | None:
        """Return a weighing from moved draws, or None if their weights fail or miss a mode."""
        sample = resample(moved, log_weights, precision, rng)
        if not sample:
            return None
        positions = self._fill_idle(np.concatenate(sample.positions))
        if self._idle_table:
            positions[:, self._idle] = self._idle_table.quantiles(
                rng.random((len(positions), len(self._idle)))
            )
        self.target.verify(positions)
        # Without a term, the prior and the data may come to conflict, and open another mode.
        if missed.has_mass_elsewhere(self.target, positions.reshape(*log_weights.shape, -1), rng):
            return None
        gain, error = sample.log_ratio
        return Weighing(Estimate(-gain, error), positions, source.number, sample.influence)

    def _normalise(self, near: Array) -> bool:
        """Normalise the prior, and calibrate at the draws `near`. Tell whether that succeeded."""
        constant = self.target.log_prior_constant()
        if constant is None:
            return False
        self._base = self._fill_idle(near)[0]
        self._offset = -constant
        if len(self._idle):
            table = quadrature.tabulate(
                self._evaluate_along_idle, np.full(len(self._idle), _IDLE_REACH)
            )
            before = self.target.prior(self._base[None])[0][0]
            self._base[self._idle] = np.mean(table.peaks(), axis=0)
            self._idle_table = table
            # The integral over them all, as a multiple of the prior at their new values.
            self._offset += float((table.log_integrals()[table.kinds] - before).sum() + before)
            self._offset -= self.target.prior(self._base[None])[0][0]
        self.target.calibrate(self._fill_idle(near))
        return math.isfinite(self._offset)

    def _evaluate_along_idle(self, nodes: Array) -> Array:
        """Return the log prior at (node, idle) `nodes`, moving one idle coordinate at a time."""
        positions = np.tile(self._base, (*nodes.shape, 1))
        positions[:, np.arange(len(self._idle)), self._idle] = nodes
        return self.target.prior(positions.reshape(-1, self._size))[0].reshape(nodes.shape)

    def _evaluate(self, active: Array) -> tuple[Array, Array]:
        """Return the normalised log density and its gradient, in the active coordinates."""
        value, gradient = self.target.joint(self._fill_idle(active))
        return value + self._offset, gradient[:, self._active]

    def _fill_idle(self, active: Array) -> Array:
        """Return whole positions, (draw, dimension), from their active coordinates."""
        positions = np.tile(self._base, (len(active), 1))
        positions[:, self._active] = active
        return positions
