"""Model + data + inverse temperature -> fit."""

import dataclasses
import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from slt_stan import arguments, formats, progress, resources
from slt_stan.core import Array
from slt_stan.dataset import Data, Dataset
from slt_stan.doubts import Code, Doubt
from slt_stan.engines.choice import Choice, interpreter_fault, versions
from slt_stan.engines.options import NUTS_ONLY, Options
from slt_stan.engines.protocol import Engine
from slt_stan.fitting import chains, coverage, fits, grouped, target, twin_chains
from slt_stan.inference import gibbs, multimodal
from slt_stan.inference.job import POPULATIONS, RUNG_DRAWS, Budget, Job, mode_statistics
from slt_stan.models.problem import Problem, Program, Variable
from slt_stan.models.protocol import Model
from slt_stan.results import InputError, StanError

# The most draws × n values that a fit stores unasked. ArviZ's loo needs them at inverse
# temperature 1; at any other, the estimators that want them can recompute them.
POINTWISE_LIMIT = 20_000_000


def sample(
    model: Model,
    data: Data,
    *,
    inv_temp: float | str = 1.0,
    seed: int | None = None,
    sampler: str = "auto",
    engine: str = "auto",
    pointwise: bool | None = None,
    groups: Any = None,
    show_progress: bool = True,
    **options: Any,
) -> xr.DataTree:
    """Draw from the posterior ∝ likelihood^inv_temp × prior.

    inv_temp: a positive number, or "wbic" for 1/log n.
    sampler: "nuts" forces the plain program where a model has a faster one. "population" gives
        separate modes their right weights; its chains are independent populations.
    engine: "stanli" interprets the program and "cmdstan" compiles it. "auto" interprets, except
        for ReducedRank and ExpNetwork, and where the interpreter refuses or compiling pays.
    pointwise: whether to store each observation's log likelihood. By default it is stored at
        inverse temperature 1, up to 20 million values. Estimators recompute what is not stored.
    groups: a label for each observation, or a data variable's name. The groups are then the
        observations: n is their number, and their own effects are integrated out of the likelihood.
    options: cmdstanpy's own, such as chains, iter_warmup, iter_sampling and adapt_delta.
    """
    route: dict[str, Any] = {"sampler": sampler, "engine": engine}
    with progress.shown(show_progress):
        if groups is not None:
            return plan_by_group(model, data, inv_temp, seed, groups, options, **route).run()
        return plan(model, data, inv_temp, seed, pointwise, options, **route).run()


def require_model(model: object) -> None:
    if isinstance(model, type) or not isinstance(model, Model):
        raise InputError(
            "model must be a model such as slt.ReducedRank(2) or "
            f'slt.StanModel("mine.stan", observed="y"); got {arguments.brief(model)}.'
        )


def bind(model: Model, data: Data) -> Problem:
    require_model(model)
    return model.bind(Dataset.of(data))


def suits_populations(options: Mapping[str, Any], engine: str) -> bool:
    """Whether nothing that was asked for calls for Stan's own chains."""
    asks_nuts = any(options.get(name) is not None for name in NUTS_ONLY)
    return not (
        asks_nuts or engine == "cmdstan" or options.get("chains") == 1 or interpreter_fault()
    )


def plan(
    model: Model,
    data: Data,
    inv_temp: float | str,
    seed: int | None,
    pointwise: bool | None,
    options: Mapping[str, Any],
    *,
    sampler: str = "auto",
    engine: str = "auto",
    totals_only: bool = False,
) -> "Plan":
    """Check everything that can be checked before a compile."""
    problem = bind(model, data)
    program = problem.program_for(sampler, engine)
    prefers = (problem.prefers_populations and problem.has_small_twin) or problem.twin_with_chains
    if is_chosen := sampler == "auto" and bool(prefers) and suits_populations(options, engine):
        # The fit has the shape that NUTS would give it.
        given = {name: value for name, value in options.items() if value is not None}
        sampler, options = "population", {"chains": Options.chains, **program.defaults, **given}
    beta = fits.resolve_inv_temp(inv_temp, problem.n, problem.why_no_n)
    if sampler == "population":
        target.require_fit(program, 'sampler="population"')
        if problem.why_no_evidence:
            raise InputError(
                f'sampler="population" starts from the prior. {problem.why_no_evidence}'
            )
        options = {"chains": POPULATIONS, "iter_sampling": 2000} | {
            k: v for k, v in options.items() if v is not None
        }
        arguments.whole("chains", options["chains"], 2)
    made = plan_for(model, problem, program, beta, seed, pointwise, options, engine, totals_only)
    return dataclasses.replace(
        made, by_population=sampler == "population", tries_own_sampler=is_chosen
    )


def plan_by_group(
    model: Model,
    data: Data,
    inv_temp: float | str,
    seed: int | None,
    groups: Any,
    options: Mapping[str, Any],
    **route: Any,
) -> grouped.GroupedPlan:
    given = {"iter_sampling": grouped.DRAWS} | {k: v for k, v in options.items() if v is not None}
    return grouped.planned(plan(model, data, 1.0, seed, False, given, **route), groups, inv_temp)


def plan_for(
    model: Model,
    problem: Problem,
    program: Program,
    beta: float,
    seed: int | None,
    pointwise: bool | None,
    options: Mapping[str, Any],
    engine: str,
    totals_only: bool = False,
) -> "Plan":
    checked = chains.options_for(program, options)
    draws = checked.chains * checked.draws
    terms = problem.n_terms or problem.n or 0
    if pointwise is None:
        small = draws * terms <= POINTWISE_LIMIT
        pointwise = beta == 1 and small and problem.log_lik is not None and not totals_only
    elif arguments.flag("pointwise", pointwise) and problem.log_lik is None:
        raise InputError(problem.why_no_log_lik)
    held = program.scheme.peak_values(problem.values_per_draw, not totals_only)
    resources.require_memory(
        draws * (held + pointwise * terms),
        f"A fit of {draws} draws",
        "Lower iter_sampling or raise thin" + (", or pass pointwise=False." if pointwise else "."),
    )
    seed = arguments.seed_or_random(seed)
    choice = program.choose(engine, checked)
    return Plan(model, problem, program, checked, beta, seed, pointwise, totals_only, choice)


def examine_draws(
    engine: Engine,
    problem: Problem,
    program: Program,
    options: Options,
    inv_temp: float,
    draws: chains.Draws,
    seed: int,
) -> coverage.Coverage:
    """Return what the chains of a user's program miss, even if they agree with each other."""
    if not problem.verify or target.why_unfit(program):
        return coverage.Coverage()
    declared = program.source.parsed().declared("parameters")
    parameters = {name: values for name, values in draws.variables.items() if name in declared}
    stan = target.StanTarget(engine, problem, program, options, seed)
    return coverage.examine(stan, inv_temp, parameters, seed)


@dataclass(frozen=True)
class Plan:
    model: Model
    problem: Problem
    program: Program
    options: Options
    inv_temp: float
    seed: int
    pointwise: bool
    totals_only: bool  # the caller needs no parameters
    choice: Choice
    by_population: bool = False
    tries_own_sampler: bool = False  # a family's Gibbs or Hamiltonian one, before populations
    is_examined: bool = False  # what its draws miss is known already

    def run(self) -> xr.DataTree:
        def run_on(engine: Engine) -> xr.DataTree:
            problem = self.problem.on(self.choice.request_after(engine))
            plan = dataclasses.replace(self, problem=problem)
            return plan._by_population(engine) if self.by_population else plan._by_chains(engine)

        return self.choice.run(run_on)

    def fit_at(
        self, engine: Engine, positions: Array, stats: Mapping[str, Array], sampler: str
    ) -> xr.DataTree:
        """The fit of draws that were made elsewhere, given as (chain, draw, dimension)."""

        def outputs(program: Program) -> chains.Draws:
            x, parallel = np.concatenate(positions), self.options.parallel
            if twin := self.problem.twin:
                x = twin.in_order(x) if sampler in ("population", "gibbs") else x
                target.require_twin(engine, program, twin, x)
                with resources.one_thread():
                    total = twin.on_cores(parallel).likelihood(x)[0] - program.log_jacobian
                flat = twin.layout.constrained(x) | {program.total_name: total}
            else:
                data = program.data_at(self.inv_temp)
                with chains.explained(program.explain):
                    flat = engine.bind(program.source, data, self.seed, parallel).outputs(x)
            found = {k: v.reshape(*positions.shape[:2], *v.shape[1:]) for k, v in flat.items()}
            return chains.Draws(
                found[program.total_name] + program.log_jacobian, found, dict(stats), []
            )

        return self._fit(engine, outputs, sampler)

    def _by_population(self, engine: Engine) -> xr.DataTree:
        options = self.options
        # Its chains are the populations. A program's own pilot has the usual number.
        pilot = dataclasses.replace(options, chains=min(options.chains, Options.chains), thin=1)
        pilot = options if isinstance(options.inits, list) else pilot
        stan = target.StanTarget(engine, self.problem, self.program, pilot, self.seed)
        size = math.ceil(POPULATIONS * RUNG_DRAWS / options.chains)
        with resources.one_thread(), progress.bar("Sampling", unit="draws") as advance:
            job = Job(
                np.random.default_rng([self.seed, 11]),
                Budget(sys.maxsize, lambda draws, _: advance(draws)),
                "population",
                stops=[self.inv_temp],
                populations=options.chains,
                rung_draws=size,
            )
            twin, shape = stan.with_twin(with_chains=False), (options.chains, options.draws)
            with np.errstate(all="ignore"):
                by_gibbs = (
                    self.tries_own_sampler
                    and self.inv_temp == 1
                    and gibbs.estimate(twin, job, shape)
                )
                if by_gibbs and gibbs.is_sound(by_gibbs, job):
                    return self.fit_at(engine, *by_gibbs.draws(), "gibbs")
            chained = self.problem.twin_with_chains if self.tries_own_sampler else None
            if chained and (drawn := twin_chains.sample(chained, job, *shape)):
                return self.fit_at(engine, *drawn, twin_chains.SAMPLER)
            found = multimodal.sample(twin, job, options.iter_sampling)
        (positions, stats), doubts = found
        stats = mode_statistics(stats[fits.MODE][:, :: options.thin])
        warned = dataclasses.replace(self.problem, warnings=(*self.problem.warnings, *doubts))
        plan = dataclasses.replace(self, problem=warned)
        return plan.fit_at(engine, positions[:, :: options.thin], stats, "population")

    def _by_chains(self, engine: Engine) -> xr.DataTree:
        def run(program: Program) -> chains.Draws:
            keep = not self.totals_only or self.problem.verify is not None
            request = chains.Request(self.inv_temp, self.options)
            return chains.draw(engine, program, [request], self.seed, keep_variables=keep)[0]

        return self._fit(engine, run, "nuts" if self.program.scheme.has_density else "own")

    def _fit(
        self, engine: Engine, run: Callable[[Program], chains.Draws], sampler: str
    ) -> xr.DataTree:
        draws, warnings = self._draws(run)
        if self.problem.verify:
            warnings += self.problem.verify(draws.variables, draws.total, self.seed)
        if fits.MODE not in draws.stats and not self.is_examined:
            task = self.problem, self.program, self.options, self.inv_temp, draws, self.seed
            found = examine_draws(engine, *task)
            if sampler == "nuts" and (fit := self._without_rounding(engine, found)) is not None:
                return fit
            warnings += found.warnings()
        posterior = {} if self.totals_only else self.problem.posterior(draws.variables)
        attrs = fits.describe(self.model, self.problem, self.seed) | {
            "inv_temp": self.inv_temp,
            "sampler": sampler,
            "adapt_delta": self.options.adapt_delta,
            "program": self.program.source.name,
            **versions(engine),
            **formats.encode_doubts("warnings", [*self.problem.warnings, *warnings]),
        }
        return fits.assemble(
            attrs,
            draws.total,
            stats=draws.stats,
            posterior=posterior,
            pointwise=self._pointwise(posterior, draws.total.shape) if self.pointwise else None,
            problem=None if self.totals_only else self.problem,
        )

    def _without_rounding(self, engine: Engine, found: coverage.Coverage) -> xr.DataTree | None:
        """Return a fit from other coordinates, if the chains lost mass and there are such."""
        if not found.loss or found.positions is None:
            return None
        task = self.problem, self.program, self.options, self.seed
        stan = target.StanTarget(engine, *task, chosen=["iter_warmup"])
        redrawn = coverage.redraw(
            stan, self.inv_temp, found.positions, self.options.draws, self.seed
        )
        if redrawn is None:
            return None
        positions, stats, found = redrawn
        warnings = (*self.problem.warnings, *found.warnings())
        warned = dataclasses.replace(self.problem, warnings=warnings)
        plan = dataclasses.replace(self, problem=warned, is_examined=True)
        return plan.fit_at(engine, positions, stats, "nuts")

    def _draws(self, run: Callable[[Program], chains.Draws]) -> tuple[chains.Draws, list[Doubt]]:
        draws, warnings = run(self.program), []
        if np.isnan(draws.total).any() and self.program.without_extras:
            # An error anywhere in generated quantities blanks the whole block, our total included.
            draws = run(self.program.trimmed)
            for name in self.program.extras:
                draws.variables.pop(name, None)
            warnings.append(
                Doubt(
                    Code.GENERATED_QUANTITIES_FAILED,
                    "The program's generated quantities failed at some draws, so the fit leaves "
                    "them out. No estimate depends on them. Guard them against extreme parameters "
                    "to keep them.",
                )
            )
        if not np.isfinite(draws.total).all():
            raise StanError(
                f"The log likelihood is not finite at {(~np.isfinite(draws.total)).sum()} of "
                f"{draws.total.size} draws. Rescale the data, or use a narrower prior."
            )
        return draws, warnings

    def _pointwise(self, posterior: Mapping[str, Variable], shape: tuple[int, ...]) -> Array:
        assert self.problem.log_lik is not None
        count = shape[0] * shape[1]
        merged = {
            name: v.values.reshape(count, *v.values.shape[2:]) for name, v in posterior.items()
        }
        blocks = self.problem.log_lik(merged, self.seed, None)
        # Observation-major, as the blocks come and as the estimators read.
        values, filled = np.empty((self.problem.n_terms or self.problem.n or 0, count)), 0
        for block in blocks:
            values[filled : filled + block.shape[1]] = block.T
            filled += block.shape[1]
        return values.T.reshape(*shape, -1)
