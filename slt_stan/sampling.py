"""The calls that make a fit: `sample`, and `from_draws`."""

from typing import Any

import xarray as xr

from slt_stan import progress, router
from slt_stan.dataset import Data
from slt_stan.draws import foreign, importing
from slt_stan.methods.task import Task
from slt_stan.posterior.base import Model, bind
from slt_stan.settings import Settings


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
    options |= {"sampler": sampler, "engine": engine, "pointwise": pointwise}
    settings = Settings.of(options, seed).replace(inv_temp=inv_temp, groups=groups)
    with progress.shown(show_progress):
        posterior = bind(model, data)
        if posterior.transforms_data:
            posterior = posterior.with_measured_likelihood()
        return router.route_fit(posterior, settings).run()


def from_draws(
    model: Model, data: Data, draws: Any, *, engine: str = "auto", pointwise: bool | None = None
) -> xr.DataTree:
    """A fit from posterior draws that were made elsewhere, for `waic`, `loo` and the rest.

    draws: a CmdStanMCMC, the paths of CSV files, a data frame, a mapping of arrays, an ArviZ object
        with a posterior group, or one of our own fits. Those of another program, data or
        temperature are refused, and so are those of an approximation.
    engine, pointwise: as for `sample`.
    """
    given, posterior = foreign.read(draws), bind(model, data)
    posterior.program.require_target("Draws made elsewhere")
    settings = Settings.of({"engine": engine, "pointwise": pointwise}, seed=0)
    shape = next(iter(given.variables.values())).shape[:2]

    def import_draws(task: Task) -> xr.DataTree:
        imported = importing.take_positions(task.posterior, task.make_stan_target(), draws, given)
        return task.fit_at(imported.positions, imported.stats, "imported")

    with progress.bar("Reading draws"):
        return Task.of(posterior, settings, posterior.program).for_draws(*shape).run(import_draws)
