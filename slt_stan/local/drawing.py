"""Draws around each site, all of whose chains share one pool."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from slt_stan.core import Array
from slt_stan.draws import diagnostics
from slt_stan.engines.options import Options
from slt_stan.engines.protocol import Engine
from slt_stan.inference import verdict
from slt_stan.inference.metric import Metric
from slt_stan.local import tuning
from slt_stan.local.site import Site
from slt_stan.posterior import chains

_ROUNDS = 3  # of tuning, which share the warm-up with Stan's own
_SCOUTING_DEPTH = 8
_STABLE = 1.6  # times the advised step; at 2 the integrator fails where the chains have been
_LEAST_ACCEPTANCE = 0.6


@dataclass(frozen=True)
class Run:
    site: Site
    draws: chains.Draws
    adapt_delta: float

    @property
    def cloud(self) -> tuple[Array, Array]:
        """The positions and their gradients, but for any that were rounded onto a bound."""
        position, score = (np.concatenate(self.draws.stats[k]) for k in ("position", "score"))
        is_sound = np.isfinite(position + score).all(axis=1)
        return position[is_sound], score[is_sound]


def sample(
    engine: Engine, sites: Sequence[Site], options: Options, seed: int, first: int
) -> list[Run]:
    """`first` numbers the first site among all of a call's."""
    turns = iter(range(100))

    def run(jobs: dict[int, Options], after: dict[int, Run]) -> dict[int, Run]:
        turn = next(turns)
        requests = [
            chains.Request(
                sites[k].inv_temp,
                dataclasses.replace(own, inits=_starts(after[k]) if after else sites[k].start),
                1 + (100 * (first + k) + turn) * options.chains,
                keep_gradients=True,
                data=sites[k].program.data_at(sites[k].inv_temp),
            )
            for k, own in jobs.items()
        ]
        drawn = chains.draw(engine, sites[0].program, requests, seed, keep_variables=True)
        return {k: Run(sites[k], d, jobs[k].adapt_delta) for k, d in zip(jobs, drawn, strict=True)}

    length = max(options.iter_warmup // (_ROUNDS + 2), 20)
    brief = dataclasses.replace(options, iter_sampling=length, thin=1)
    scouting = dataclasses.replace(
        brief, iter_warmup=length, max_treedepth=min(options.max_treedepth, _SCOUTING_DEPTH)
    )
    runs = run(dict.fromkeys(range(len(sites)), scouting), {})
    for _ in range(_ROUNDS):
        runs = run({k: _tuned(last, brief) for k, last in runs.items()}, runs)
    jobs = {k: _tuned(last, options) for k, last in runs.items()}
    for _ in range(len(diagnostics.CAUTIOUS_DELTAS) + 1):
        runs |= run(jobs, runs)
        jobs = {k: better for k, own in jobs.items() if (better := _improved(runs[k], own))}
        if not jobs:
            break
    return list(runs.values())


def _starts(run: Run) -> list[dict[str, Array]]:
    return [{name: each.state[name] for name in run.site.free} for each in run.draws.restarts]


def _tuned(last: Run, options: Options) -> Options:
    position, score = last.cloud
    metric = tuning.choose_metric(position, score)
    step = tuning.advise_step(last.site.density, position, score, metric)
    if not 0 < step < math.inf:  # the chains have not moved, or the density is flat
        step = min(restart.step_size or 1.0 for restart in last.draws.restarts) / 2
    return dataclasses.replace(
        options,
        iter_warmup=0,
        inv_metric=metric.inverse,
        # Rejections grow with the square of the step.
        step_size=step * math.sqrt(min(1, (1 - options.adapt_delta) / (1 - Options.adapt_delta))),
    )


def _improved(run: Run, options: Options) -> Options | None:
    """Smaller steps, if this run needed them."""
    stats = run.draws.stats
    if (
        stats["diverging"].mean() > verdict.RETUNED_DIVERGENCES
        or stats["acceptance_rate"].mean() < _LEAST_ACCEPTANCE
    ):
        higher = (delta for delta in diagnostics.CAUTIOUS_DELTAS if delta > options.adapt_delta)
        delta = next(higher, None)
        return _tuned(run, dataclasses.replace(options, adapt_delta=delta)) if delta else None
    metric = Metric.of_inverse(options.inv_metric)
    advised = tuning.advise_step(run.site.density, *run.cloud, metric)
    return _tuned(run, options) if options.step_size > _STABLE * advised else None
