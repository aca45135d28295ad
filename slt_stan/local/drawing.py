"""Draws around each site, with one metric and one step size for all its chains.

Stan tunes each chain to where it happens to be. Near a singularity the density has arms that grow
thinner outwards, and a chain so tuned never enters them, often without a divergence to show it.
Here the step suits the stiffest place that any chain has reached.
"""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from slt_stan import progress
from slt_stan.core import Array
from slt_stan.draws import diagnostics
from slt_stan.engines.options import Options
from slt_stan.engines.protocol import Engine
from slt_stan.engines.schemes import Restart
from slt_stan.inference import verdict
from slt_stan.inference.blocks import drawing as blocks
from slt_stan.inference.blocks.sampler import Misjudged, Structure, Sweeps, find_structure
from slt_stan.inference.metric import Metric
from slt_stan.inference.target import LogDensity
from slt_stan.local.site import Site
from slt_stan.posterior.block_driver import BlockDriver
from slt_stan.posterior.chains import Chains
from slt_stan.posterior.driver import Draws, Driver, Request, Streams
from slt_stan.posterior.target import StanTarget

_ROUNDS = 3  # of tuning, which share the warm-up with Stan's own
_SHORTEST_ROUND = 20  # iterations, under which Stan adapts no metric
_SCOUTING_DEPTH = 8
_TRIAL_SWEEPS = 5
_MOST_RUNS = 100  # of a site, which has a block of random streams for so many
_STABLE = 1.6  # times the advised step; at 2 the integrator fails where the chains have been
_LEAST_ACCEPTANCE = 0.6
_PROBES, _POWER_STEPS = 16, 8
_DENSE_GAIN = 3  # fewer steps by this factor pay for a dense metric's arithmetic
_MOST_DENSE = 500  # dimensions
_DRAWS_PER_DIMENSION = 3  # from which a dense metric is estimated


@dataclass(frozen=True)
class Run:
    """A site with its chains."""

    site: Site
    chains: Chains
    sampler: str = "nuts"

    @property
    def draws(self) -> Draws:
        """The latest draws."""
        return self.chains.latest

    @property
    def adapt_delta(self) -> float:
        """The acceptance that the steps aim at."""
        return self.chains.request.options.adapt_delta

    @property
    def cloud(self) -> tuple[Array, Array]:
        """The positions and their gradients, but for any that were rounded onto a bound."""
        position, score = (np.concatenate(self.draws.stats[k]) for k in ("position", "score"))
        is_sound = np.isfinite(position + score).all(axis=1)
        return position[is_sound], score[is_sound]


def sample(
    engine: Engine, sites: Sequence[Site], options: Options, seed: int, first: int
) -> list[Run]:
    """Return a finished run at each site. `first` numbers the first site among all of a call's."""
    length = max(options.iter_warmup // (_ROUNDS + 2), _SHORTEST_ROUND)
    brief = dataclasses.replace(options, iter_sampling=length, thin=1)
    driver = Driver(engine, sites[0].program, seed)
    runs = [
        Run(site, Chains(driver.run, _request_scouting(site, brief, number)))
        for number, site in enumerate(sites, first)
    ]
    Chains.run_together([run.chains for run in runs])
    for _ in range(_ROUNDS):
        Chains.run_together([_retune(run, brief) for run in runs])
    Chains.run_together([_retune(run, options) for run in runs])
    unsettled = runs
    for _ in diagnostics.CAUTIOUS_DELTAS:
        deltas = [(run, _choose_new_delta(run)) for run in unsettled]
        unsettled = [run for run, delta in deltas if delta]
        if not unsettled:
            break
        Chains.run_together(
            [
                _retune(run, dataclasses.replace(options, adapt_delta=delta))
                for run, delta in deltas
                if delta
            ]
        )
    return runs


def sample_by_blocks(
    engine: Engine, site: Site, options: Options, seed: int, number: int
) -> Run | None:
    """Return a run of sweeps over normal blocks, or None if the likelihood does not suit them."""
    if not site.program.smooth_dimension:
        return None
    rng = np.random.default_rng([seed, number])
    target = StanTarget(engine, site.program, options, seed)
    structure = find_structure(target, len(site.position), rng)
    if not structure:
        return None
    starts = [Restart(site.start)] * options.chains
    request = Request(
        site.inv_temp, options, restarts=starts, keep_variables=True, keep_gradients=True
    )
    nuts = Driver(engine, site.program, seed)

    def run(structure: Structure) -> Run:
        at_site = np.tile(site.position, (options.chains, 1))
        trial = Sweeps(target, structure, site.inv_temp, at_site, rng)
        trial.run(_TRIAL_SWEEPS, adapts=True)
        trial.require_thin_ridges(blocks.THIN_FOR_NUTS)
        chains = Chains(BlockDriver(nuts, target, structure, rng).run, request)
        (draws,) = Chains.run_together([chains])
        blocks.require_mixing(structure, draws.total[:, :: trial.draws_per_sweep])
        return Run(site, chains, "blocks")

    try:
        with progress.bar("Sampling"):
            return blocks.collapse_if_stuck(run, structure)
    except (Misjudged, np.linalg.LinAlgError):
        return None


def _request_scouting(site: Site, options: Options, number: int) -> Request:
    """Return a site's first run, in which Stan tunes each chain by itself."""
    scouting = dataclasses.replace(
        options,
        inits=site.start,
        iter_warmup=options.iter_sampling,
        max_treedepth=min(options.max_treedepth, _SCOUTING_DEPTH),
    )
    return Request(
        site.inv_temp,
        scouting,
        Streams(_MOST_RUNS * number * options.chains),
        keep_variables=True,
        keep_gradients=True,
        data=site.program.data_at(site.inv_temp),
    )


def _retune(run: Run, options: Options) -> Chains:
    """Return the run's chains, with these options and the metric and step that its draws advise."""
    position, score = run.cloud
    metric = choose_metric(position, score)
    step = advise_step(run.site.density, position, score, metric)
    if not 0 < step < math.inf:  # the chains have not moved, or the density is flat
        step = min(restart.step_size or 1.0 for restart in run.draws.restarts) / 2
    # Rejections grow with the square of the step.
    step *= math.sqrt(min(1, (1 - options.adapt_delta) / (1 - Options.adapt_delta)))
    run.chains.request = dataclasses.replace(
        run.chains.request,
        options=dataclasses.replace(
            options, iter_warmup=0, inv_metric=metric.inverse, step_size=step
        ),
        restarts=[Restart(restart.state) for restart in run.draws.restarts],
    )
    return run.chains


def _choose_new_delta(run: Run) -> float | None:
    """Return the `adapt_delta` at which to retune and repeat a run, or None if it stands."""
    stats, options = run.draws.stats, run.chains.request.options
    is_rough = stats["diverging"].mean() > verdict.RETUNED_DIVERGENCES
    if is_rough or stats["acceptance_rate"].mean() < _LEAST_ACCEPTANCE:
        higher = (delta for delta in diagnostics.CAUTIOUS_DELTAS if delta > options.adapt_delta)
        return next(higher, None)
    metric = Metric.of_inverse(options.inv_metric)
    advised = advise_step(run.site.density, *run.cloud, metric)
    return options.adapt_delta if options.step_size > _STABLE * advised else None


def choose_metric(position: Array, score: Array) -> Metric:
    """Return a diagonal metric for these draws, or a dense one if that saves enough steps."""
    count, size = position.shape
    if not np.ptp(position, axis=0).all():  # chains that have not moved say nothing of the scales
        return Metric(np.ones(size))
    diagonal = Metric.fit(position, score, is_dense=False)
    if not 1 < size <= min(_MOST_DENSE, count // _DRAWS_PER_DIMENSION):
        return diagonal
    dense = Metric.fit(position, score)
    steps = [_count_steps(metric, position, score) for metric in (dense, diagonal)]
    return dense if _DENSE_GAIN * steps[0] < steps[1] else diagonal


def advise_step(density: LogDensity, position: Array, score: Array, metric: Metric) -> float:
    """Return half the longest step that is stable at every draw, or less if acceptance needs it."""
    force = metric.to_force(score)
    stiffest = np.argsort(-np.vecdot(force, force))[:_PROBES]
    standardised = (position - position.mean(axis=0)) / position.std(axis=0)
    outermost = np.argsort(-(standardised**2).max(axis=1))[:_PROBES]
    rows = np.r_[stiffest, outermost]
    # The sum of squared curvatures, from independent pairs of gradients, sets the energy's error.
    pairs = np.vecdot(force, np.roll(force, len(force) // 2, axis=0))
    curvature = np.sqrt(np.mean(pairs**2))
    # The power method, by finite differences, finds the largest curvature at each of those rows.
    direction, nudge = force[rows], 1e-4 / np.sqrt(curvature)
    for _ in range(_POWER_STEPS):
        direction = direction / np.linalg.norm(direction, axis=1, keepdims=True)
        log_density, moved = density(position[rows] + nudge * metric.to_velocity(direction))
        change = metric.to_force(moved - score[rows]) / nudge
        direction = np.where(np.isfinite(log_density)[:, None], change, np.nan)
    return float(np.fmax.reduce([curvature, *np.linalg.norm(direction, axis=1)]) ** -0.5)


def _count_steps(metric: Metric, position: Array, score: Array) -> float:
    """Return how many steps of the stiffest direction's width cross the widest direction."""
    spread, stiffness = np.cov(metric.whiten(position).T), np.cov(metric.to_force(score).T)
    return float(np.sqrt(np.linalg.eigvalsh(spread)[-1] * np.linalg.eigvalsh(stiffness)[-1]))
