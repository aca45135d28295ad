"""What every method is given, and how its draws become a fit."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import numpy as np
import xarray as xr

from slt_stan import formats, progress, resources
from slt_stan.core import Array
from slt_stan.doubts import Code, Doubt, Doubts
from slt_stan.draws import fits
from slt_stan.engines import choice
from slt_stan.engines.options import Options
from slt_stan.engines.protocol import Engine
from slt_stan.engines.schemes import Restart
from slt_stan.inference import verdict
from slt_stan.inference.blocks.sampler import Structure, find_structure
from slt_stan.methods import coverage
from slt_stan.posterior.base import Posterior
from slt_stan.posterior.driver import Draws, Driver, Request, explained
from slt_stan.posterior.observations import Variable
from slt_stan.posterior.target import StanTarget
from slt_stan.posterior.tempered import TemperedProgram
from slt_stan.results import RunError
from slt_stan.settings import Settings

T = TypeVar("T")

# The most draws × n values that a fit stores unasked. ArviZ's loo needs them at inverse
# temperature 1; at any other, the estimators that want them can recompute them.
POINTWISE_LIMIT = 20_000_000
LENGTH_OPTIONS = ("iter_sampling", "thin")
STEP_OPTIONS = ("adapt_delta", "step_size", "adapt_engaged")
_SHORT_STEPS_DELTA = 0.95  # gives steps about half as long as the default does
_NUMPY_STREAM = 11  # with the seed, it starts the random numbers that are not Stan's

_LOST_EXTRAS = Doubt(
    Code.GENERATED_QUANTITIES_FAILED,
    "The program's generated quantities failed at some draws, so the fit leaves them out. No "
    "estimate depends on them. Guard them against extreme parameters to keep them.",
)


@dataclass(frozen=True)
class Task:
    """A posterior with checked settings, and the program and the engine that are to serve them."""

    posterior: Posterior
    settings: Settings
    program: TemperedProgram  # the posterior's own, or its faster sampler
    options: Options  # the settings' options for the chains, with the defaults filled in
    choice: choice.Choice
    engine: Engine  # the choice's, or the one that took over from it
    inv_temp: float = 1.0

    @classmethod
    def of(
        cls,
        posterior: Posterior,
        settings: Settings,
        program: TemperedProgram,
        inv_temp: float = 1.0,
        defaults: Mapping[str, Any] | None = None,
    ) -> Self:
        """Check the options of the chains and choose an engine. Nothing compiles yet."""
        options = program.complete_options({**(defaults or {}), **settings.chain_options})
        chosen = program.choose(settings.engine, options)
        return cls(posterior, settings, program, options, chosen, chosen.engine, inv_temp)

    def run(self, job: Callable[["Task"], T]) -> T:
        """Return what the job makes of this task. It starts afresh if the engine has to change."""

        def run_on(engine: Engine) -> T:
            request = self.choice.request_after(engine)
            posterior = self.posterior.on_engine(request)
            settings = self.settings.replace(engine=request)
            changes: dict[str, Any] = {"posterior": posterior, "settings": settings}
            return job(dataclasses.replace(self, engine=engine, **changes))

        return self.choice.run(run_on)

    @functools.cached_property
    def rng(self) -> np.random.Generator:
        """The stream that its methods draw from in turn. A changed copy starts it again."""
        return np.random.default_rng([self.settings.seed, _NUMPY_STREAM])

    def make_stan_target(self, chosen: Mapping[str, Any] | None = None) -> StanTarget:
        """Return the posterior's Stan target. Its warm-up is short unless `chosen` names that."""
        return self.posterior.make_stan_target(
            self.engine, self.options, self.settings.seed, chosen
        )

    def may_use(self, sampler: str) -> bool:
        """Tell whether a sampler that needs many quick gradients of the Stan program may run."""
        is_open = sampler in self.posterior.samplers and self.settings.leaves_sampler_open
        return is_open and not (self.program.why_no_target or choice.is_compiled(self.engine))

    def find_structure(self) -> Structure | None:
        """Return the normal blocks and the symmetries of its density, if they may be used."""
        if not self.may_use("blocks"):
            return None
        target = self.make_stan_target()
        with explained(self.program.explain):
            dimension = target.whole.dimension()
        return find_structure(target, dimension, self.rng.spawn(1)[0])

    def with_options(self, **changes: Any) -> Self:
        """Return the same task, with these options of its chains changed."""
        return dataclasses.replace(self, options=dataclasses.replace(self.options, **changes))

    def with_default_length(self, draws: int) -> Self:
        """Return the same task with chains of at most so many draws, unless the user set theirs."""
        if self.settings.chain_options.keys() & LENGTH_OPTIONS:
            return self
        return self.with_options(iter_sampling=min(self.options.iter_sampling, draws))

    def for_draws(self, chains: int, draws: int) -> Self:
        """Return the task of making a fit of so many draws, which exist already."""
        shape = {"chains": chains, "iter_sampling": max(draws, 4)}
        cores = {"parallel_chains": self.options.parallel_chains}
        task = dataclasses.replace(self, options=self.program.complete_options(shape | cores))
        task.require_room_for_fit()
        return task

    @property
    def stores_terms(self) -> bool:
        """Whether its fit holds each observation's log likelihood."""
        if self.settings.pointwise is not None:
            return self.settings.pointwise
        values = self.options.chains * self.options.draws * self.posterior.observations.term_count
        is_wanted = self.inv_temp == 1 and not self.settings.totals_only
        return is_wanted and values <= POINTWISE_LIMIT and not self.posterior.why_no_terms

    def require_room_for_fit(self) -> None:
        """Raise if its fit would need terms that do not exist, or more memory than there is."""
        draws, keeps_variables = (
            self.options.chains * self.options.draws,
            not self.settings.totals_only,
        )
        each = self.program.scheme.peak_values(self.posterior.values_per_draw, keeps_variables)
        remedy = "Lower iter_sampling or raise thin."
        if self.stores_terms:
            self.posterior.require_terms()
            each += self.posterior.observations.term_count
            remedy = "Lower iter_sampling or raise thin, or pass pointwise=False."
        resources.require_memory(draws * each, f"A fit of {draws} draws", remedy)

    def fit_chains(self, tuned: Sequence[Restart] = ()) -> xr.DataTree:
        """Return the fit of the program's own chains, which go on from any `tuned` ones."""
        draws, doubts = self._draw_chains(tuned)
        return self.examine_and_fit(
            draws, "nuts" if self.program.scheme.has_density else "own", doubts
        )

    def _draw_chains(self, tuned: Sequence[Restart]) -> tuple[Draws, Doubts]:
        """Return the checked draws of the program's own chains, and their doubts."""
        # A program that samples by itself is much faster if it writes only the totals.
        keeps = self.program.scheme.has_density or not self.settings.totals_only
        request = Request(self.inv_temp, self.options, keep_variables=keeps)
        if tuned:
            request = request.go_on_from(tuned)
        seed = self.settings.seed
        return self._check(lambda program: Driver(self.engine, program, seed).run([request])[0])

    @progress.bar("Computing the outputs")
    def draws_at(self, positions: Array, stats: Mapping[str, Array]) -> tuple[Draws, Doubts]:
        """Return what `_draw_chains` does, for positions given as (chain, draw, dimension)."""
        flat, shape, cores = np.concatenate(positions), positions.shape[:2], self.options.parallel

        def draw(program: TemperedProgram) -> Draws:
            posterior = dataclasses.replace(self.posterior, program=program)
            output = posterior.compute_output(
                self.engine, flat, self.inv_temp, self.settings.seed, cores
            )
            output = {name: each.reshape(*shape, *each.shape[1:]) for name, each in output.items()}
            total = output[program.total_name] + program.log_jacobian
            return Draws(total, output, dict(stats), [])

        return self._check(draw)

    @progress.bar("Searching for modes")
    def examine(self, draws: Draws, sampler: str) -> coverage.Coverage:
        """Return what these chains miss, even if they agree with each other."""
        if self.posterior.is_vetted or self.program.why_no_target:
            return coverage.Coverage()
        declared = self.program.source.parse().find_declarations("parameters")
        parameters = {name: values for name, values in draws.variables.items() if name in declared}
        target = self.make_stan_target()
        # Long steps are often a little unstable at no cost. So those that the user insists on are
        # not doubted, since only shorter ones would tell.
        is_fixed = (
            self.settings.sampler == "nuts" or self.settings.chain_options.keys() & STEP_OPTIONS
        )
        checks_steps = not is_fixed or self.options.adapt_delta >= _SHORT_STEPS_DELTA
        return coverage.examine(
            target,
            self.inv_temp,
            parameters,
            self.settings.seed,
            enters_necks=sampler == "whitened",
            ends=draws.restarts if checks_steps else (),
        )

    def fit_at(
        self,
        positions: Array,
        stats: Mapping[str, Array],
        sampler: str,
        doubts: Sequence[Doubt] | None = None,
    ) -> xr.DataTree:
        """Return the fit of these positions.

        `doubts` are those of their sampler. If it has not looked for modes, that is done here.
        """
        if sampler in ("population", "gibbs"):  # these give the components any labels
            positions = self.posterior.sort_components(np.concatenate(positions)).reshape(
                positions.shape
            )
        draws, of_output = self.draws_at(positions, stats)
        if doubts is None and fits.MODE not in stats:
            return self.examine_and_fit(draws, sampler, of_output)
        return self.make_fit(draws, sampler, [*(doubts or ()), *of_output])

    def examine_and_fit(self, draws: Draws, sampler: str, doubts: Doubts) -> xr.DataTree:
        """Return the fit of these chains, or of new ones if NUTS lost mass to rounding."""
        missed = self.examine(draws, sampler)
        redrawn = None
        if sampler == "nuts" and missed.loss and missed.positions is not None:
            target = self.make_stan_target({"iter_warmup": self.options.iter_warmup})
            redrawn = coverage.redraw(
                target, self.inv_temp, missed.positions, self.options.draws, self.settings.seed
            )
        if redrawn is None:
            fit = self.make_fit(draws, sampler, [*doubts, *missed.warnings()])
        else:
            positions, stats, missed = redrawn
            fit = self.fit_at(positions, stats, sampler, missed.warnings())
        if sampler == "nuts" and missed.positions is not None:
            fit.attrs[fits.TOLERATED] = verdict.RETUNED_DIVERGENCES
        return fit

    def make_fit(self, draws: Draws, sampler: str, doubts: Sequence[Doubt]) -> xr.DataTree:
        """Return the fit of checked draws."""
        posterior, totals_only = self.posterior, self.settings.totals_only
        variables = {} if totals_only else posterior.to_variables(draws.variables)
        attrs = fits.describe(posterior, self.settings.seed) | {
            "inv_temp": self.inv_temp,
            "sampler": sampler,
            "adapt_delta": self.options.adapt_delta,
            "program": self.program.source.name,
            **choice.versions(self.engine),
            **formats.encode_doubts("warnings", [*posterior.doubts, *doubts]),
        }
        terms = self._compute_terms(variables, draws.total.shape) if self.stores_terms else None
        return fits.assemble(
            attrs,
            draws.total,
            stats=draws.stats,
            posterior=variables,
            pointwise=terms,
            observations=None if totals_only else posterior.observations,
        )

    def _check(self, draw: Callable[[TemperedProgram], Draws]) -> tuple[Draws, Doubts]:
        draws, doubts = draw(self.program), []
        if np.isnan(draws.total).any() and self.program.without_extras:
            # An error anywhere in generated quantities blanks the whole block, our total included.
            draws, doubts = draw(self.program.trimmed), [_LOST_EXTRAS]
            for name in self.program.extras:
                draws.variables.pop(name, None)
        if not np.isfinite(draws.total).all():
            raise RunError(
                f"The log likelihood is not finite at {(~np.isfinite(draws.total)).sum()} of "
                f"{draws.total.size} draws. Rescale the data, or use a narrower prior."
            )
        of_program = self.posterior.check_draws(draws.variables, draws.total, self.settings.seed)
        return draws, (*doubts, *of_program)

    @progress.bar("Log likelihoods")
    def _compute_terms(self, variables: Mapping[str, Variable], shape: tuple[int, ...]) -> Array:
        """Return (chain, draw, term), laid out term by term, as the estimators read it."""
        count = shape[0] * shape[1]
        merged = {k: v.values.reshape(count, *v.values.shape[2:]) for k, v in variables.items()}
        terms, filled = np.empty((self.posterior.observations.term_count, count)), 0
        for block in self.posterior.compute_terms(merged, self.settings.seed):
            terms[filled : filled + block.shape[1]] = block.T
            filled += block.shape[1]
        return terms.T.reshape(*shape, -1)
