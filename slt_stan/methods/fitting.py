"""The methods that draw a fit. A posterior lists those that suit it, under their names."""

import contextlib
import dataclasses
import math
import sys
from collections.abc import Iterator, Sequence

import numpy as np
import xarray as xr

from slt_stan import progress, resources
from slt_stan.draws import fits
from slt_stan.engines.options import Options
from slt_stan.inference import gibbs, hamiltonian, multimodal
from slt_stan.inference.effort import POPULATIONS, RUNG_DRAWS, Budget, Effort, mode_statistics
from slt_stan.inference.target import Target
from slt_stan.methods.protocol import Outcome
from slt_stan.methods.task import Task

Fits = Sequence[xr.DataTree]


class Gibbs:
    """The Gibbs sampler of a family with classes."""

    name = "gibbs"

    def why_not(self, task: Task, earlier: Fits) -> str:
        return "" if task.inv_temp == 1 else "its sweeps cannot be tempered"

    def run(self, task: Task, earlier: Fits) -> Outcome[xr.DataTree]:
        shape = task.options.chains, task.options.draws
        with _sampling_in_numpy(task, self.name) as (target, effort):
            # Its free energy comes at little cost, and shows whether the modes have their weights.
            estimate = gibbs.estimate(target, effort, shape)
            if not gibbs.is_sound(estimate, effort):
                return Outcome([], "its chains did not pass their checks")
            assert estimate.draws
            return Outcome([task.fit_at(*estimate.draws(), self.name)])


class Hamiltonian:
    """Hamiltonian Monte Carlo on a family's NumPy density, with a dense metric."""

    name = "hmc"

    def why_not(self, task: Task, earlier: Fits) -> str:
        return ""

    def run(self, task: Task, earlier: Fits) -> Outcome[xr.DataTree]:
        with _sampling_in_numpy(task, self.name) as (target, effort):
            draws = hamiltonian.sample(target, effort, task.options.chains, task.options.draws)
            if draws is None:
                return Outcome([], "there are several modes")
            return Outcome([task.fit_at(*draws, self.name)])


class Populations:
    """Sequential Monte Carlo from the prior, and then chains that jump between the modes."""

    name = "population"

    def why_not(self, task: Task, earlier: Fits) -> str:
        return ""

    def run(self, task: Task, earlier: Fits) -> Outcome[xr.DataTree]:
        with _sampling_in_numpy(task, self.name) as (target, effort):
            draws, doubts = multimodal.sample(target, effort, task.options.iter_sampling)
        (positions, stats), thin = draws, task.options.thin
        stats = mode_statistics(stats[fits.MODE][:, ::thin])
        return Outcome([task.fit_at(positions[:, ::thin], stats, self.name, doubts)])


class StanChains:
    """The Stan program's own chains: NUTS, or the sampler that is written into the program."""

    name = "stan"

    def why_not(self, task: Task, earlier: Fits) -> str:
        return ""

    def run(self, task: Task, earlier: Fits) -> Outcome[xr.DataTree]:
        draws, doubts = task.draw_chains()
        sampler = "nuts" if task.program.scheme.has_density else "own"
        return Outcome([task.examine_and_fit(draws, sampler, doubts)])


@contextlib.contextmanager
def _sampling_in_numpy(task: Task, sampler: str) -> Iterator[tuple[Target, Effort]]:
    """Yield the target for one of our own samplers, and its effort, under a progress bar."""
    options = pilot = task.options
    if not isinstance(options.inits, list):
        # The fit's chains are the populations. A program's own pilot has the usual number.
        pilot = dataclasses.replace(options, chains=min(options.chains, Options.chains), thin=1)
    stan = dataclasses.replace(task, options=pilot).make_stan_target()
    with (
        resources.one_thread(),
        np.errstate(all="ignore"),
        progress.bar("Sampling", unit="draws") as advance,
    ):
        effort = Effort(
            task.rng,
            Budget(sys.maxsize, lambda draws, _: advance(draws)),
            stops=[task.inv_temp],
            populations=options.chains,
            rung_draws=math.ceil(POPULATIONS * RUNG_DRAWS / options.chains),
        )
        yield task.posterior.make_fastest_target(stan, sampler, task.rng), effort
