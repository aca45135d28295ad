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
from slt_stan.core.transport import transport, unreached
from slt_stan.dataset import Dataset
from slt_stan.draws import fits, importing
from slt_stan.engines.options import Options
from slt_stan.engines.protocol import Miscompiled
from slt_stan.inference import missed
from slt_stan.inference.importance import resampled
from slt_stan.methods.task import Task
from slt_stan.posterior.target import StanTarget
from slt_stan.program import hypothesis
from slt_stan.program.stan_model import StanModel
from slt_stan.results import Estimate, StanError
from slt_stan.settings import Settings

_MOST_DRAWS, _IDLE_REACH = 8000, 1e9


class SourceDraws(NamedTuple):
    """A fitted model's draws, and its density there, in the coordinates that are not idle."""

    number: int
    keys: list[tuple[str, int]]
    draws: Array
    heights: Array  # normalised by the prior's constant
    scores: Array


class Weighed(NamedTuple):
    free_energy: Estimate  # for borrowed draws, over that of their source
    positions: Array  # (draw, dimension), unweighted
    source: int  # the number of the model whose draws it rests on
    influence: Array | None = None  # of each borrowed draw, on the log of its evidence
    to_lend: SourceDraws | None = None


class Submodel(NamedTuple):
    number: int
    held: tuple[str, ...]
    seed: int
    sources: Sequence[SourceDraws]


@functools.lru_cache(maxsize=32)
def without(model: StanModel, held: tuple[str, ...]) -> StanModel:
    return model.given(*(f"{part} == 0" for part in held))


@dataclass(frozen=True)
class Weigher:
    model: StanModel
    data: Dataset
    settings: Settings

    def on_cores(self, count: int) -> "Weigher":
        return replace(self, settings=self.settings.with_chain_defaults(parallel_chains=count))

    def perform(self, job: Submodel) -> Weighed:
        model = without(self.model, job.held)
        route = router.route_free_energy(
            model.bind(self.data), self.settings.replace(seed=job.seed)
        )

        def density(task: Task) -> _ActiveDensity:
            target = task.posterior.make_stan_target(task.engine, Options(), job.seed)
            return _ActiveDensity(model, target)

        def lent(task: Task) -> Weighed | None:
            own, rng = density(task), np.random.default_rng(job.seed)
            tries = (own.borrowing(source, self.settings.precision, rng) for source in job.sources)
            return next(filter(None, tries), None)

        if job.sources and (found := route.task.run(lent)):
            return found
        result = route.run()
        fit, own = fits.Fit(result.fit), route.task.run(density)
        by_chain = importing.chains_of(fit, route.task.posterior, own.target, _MOST_DRAWS)
        is_sound = not result.warnings and len(result.modes) == 1
        return Weighed(
            Estimate(result.value, result.mcse, result.warnings),
            np.concatenate(by_chain),
            job.number,
            to_lend=own.as_source(job.number, by_chain) if is_sound else None,
        )

    def outputs(self, held: tuple[str, ...], positions: Array, seed: int) -> Mapping[str, Any]:
        """The variables of a fit, each with (chain, draw) as 1 and the positions."""
        posterior = without(self.model, held).bind(self.data)
        program = posterior.program
        flat = program.choose(self.settings.engine).run(
            lambda engine: engine.bind(program.source, program.data_at(1.0), seed, 1).outputs(
                positions
            )
        )
        return posterior.to_variables({name: values[None] for name, values in flat.items()})


class _ActiveDensity:
    """A model's density over the coordinates that its hypotheses leave free. The others are idle:
    only the prior reads them, and they are integrated out."""

    def __init__(self, model: StanModel, target: StanTarget) -> None:
        self.target, self._size = target, target.whole.dimension()
        example = target.whole.constrain(np.zeros((1, self._size)))
        keys, is_idle = hypothesis.coordinates(model, example)
        self._active, self._idle = np.flatnonzero(~is_idle), np.flatnonzero(is_idle)
        self._keys = [keys[k] for k in self._active]
        self._idle_table: quadrature.Tabulated | None = None
        self._base, self._offset = np.zeros(self._size), 0.0

    def as_source(self, number: int, positions: Array) -> SourceDraws | None:
        draws = positions[..., self._active]
        if not self._normalise(np.concatenate(draws)[:: len(positions) * 50]):
            return None
        heights, scores = self._density(np.concatenate(draws))
        return SourceDraws(
            number, self._keys, draws, heights.reshape(draws.shape[:2]), scores.reshape(draws.shape)
        )

    def borrowing(
        self, source: SourceDraws, precision: float, rng: np.random.Generator
    ) -> Weighed | None:
        """None unless the source's draws give this model's free energy as well as a fit would."""
        places = {key: k for k, key in enumerate(source.keys)}
        if not places.keys() >= set(self._keys):
            return None
        kept = np.array([places[key] for key in self._keys], int)
        if unreached(source.draws, kept) > 0.1 * precision:
            return None
        with np.errstate(all="ignore"), contextlib.suppress(np.linalg.LinAlgError):
            try:
                if self._normalise(source.draws[0, ::50][:, kept]):
                    return self._resampled(
                        source, *transport(self._density, *source[2:], kept), precision, rng
                    )
            except Miscompiled:
                raise
            except StanError:  # a fit of its own will say what is wrong
                pass
        return None

    def _resampled(
        self,
        source: SourceDraws,
        moved: Array,
        log_weights: Array,
        precision: float,
        rng: np.random.Generator,
    ) -> Weighed | None:
        if not (found := resampled(moved, log_weights, precision, rng)):
            return None
        positions = self._whole(np.concatenate(found.positions))
        if self._idle_table:
            positions[:, self._idle] = self._idle_table.quantiles(
                rng.random((len(positions), len(self._idle)))
            )
        self.target.verify(positions)
        # Without a term, the prior and the data may come to conflict, and open another mode.
        if missed.has_mass_elsewhere(self.target, positions.reshape(*log_weights.shape, -1), rng):
            return None
        gain, error = found.log_ratio
        return Weighed(Estimate(-gain, error), positions, source.number, found.influence)

    def _normalise(self, near: Array) -> bool:
        """False if the prior's constant is not known."""
        if (constant := self.target.log_prior_constant()) is None:
            return False
        self._base = self._whole(near)[0]
        self._offset = -constant
        if len(self._idle):
            table = quadrature.tabulate(self._along_idle, np.full(len(self._idle), _IDLE_REACH))
            before = self.target.prior(self._base[None])[0][0]
            self._base[self._idle], self._idle_table = np.mean(table.peaks(), axis=0), table
            # The integral over them all, as a multiple of the prior at their new values.
            self._offset += float((table.log_integrals()[table.kinds] - before).sum() + before)
            self._offset -= self.target.prior(self._base[None])[0][0]
        self.target.calibrate(self._whole(near))
        return math.isfinite(self._offset)

    def _along_idle(self, nodes: Array) -> Array:
        """The prior, with one idle coordinate moved at a time."""
        positions = np.tile(self._base, (*nodes.shape, 1))
        positions[:, np.arange(len(self._idle)), self._idle] = nodes
        return self.target.prior(positions.reshape(-1, self._size))[0].reshape(nodes.shape)

    def _density(self, active: Array) -> tuple[Array, Array]:
        value, gradient = self.target.joint(self._whole(active))
        return value + self._offset, gradient[:, self._active]

    def _whole(self, active: Array) -> Array:
        positions = np.tile(self._base, (len(active), 1))
        positions[:, self._active] = active
        return positions
