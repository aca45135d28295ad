"""The calls that give a free energy: `free_energy`, and `open_ladder` for a saved one."""

import os
from collections.abc import Mapping
from typing import Any

import xarray as xr

from slt_stan import progress, router
from slt_stan.dataset import Data
from slt_stan.draws import fits
from slt_stan.free_energies import result
from slt_stan.free_energies.ladder import Ladder
from slt_stan.free_energies.result import FreeEnergy
from slt_stan.free_energies.rungs import Rung
from slt_stan.posterior.base import Model, bind
from slt_stan.settings import Settings


def free_energy(
    model: Model,
    data: Data,
    *,
    seed: int | None = None,
    method: str = "auto",
    fit: Any = None,
    fraction: float | None = None,
    precision: float = 0.05,
    max_draws: int | None = None,
    max_rungs: int = 500,
    sampler: str = "auto",
    engine: str = "auto",
    show_progress: bool = True,
    **options: Any,
) -> FreeEnergy:
    """F = −log p(data) in nats, as a ratio to the prior, which therefore need not be normalised.

    The result is an Estimate with `.method`, `.fit` (the posterior), `.modes` and `.ladder`.

    method: "bridge" works from NUTS at the posterior; "population" also tempers from the prior,
        which crosses between modes; "ladder" runs the model's own sampler at many temperatures.
        "effects" integrates out a mixed model's effects. "auto" does that where it can, and
        otherwise bridges, unless its search finds several modes.
    fit: posterior draws to use, in any form that `from_draws` takes.
    fraction: b, for O'Hagan's fractional free energy −log Z(1)/Z(b), which allows flat priors.
    precision: the MCSE to reach.
    max_draws: the budget: by default 1 million, and 10 million for the Gibbs and Metropolis
        samplers. If it ends first, the result says so.
    max_rungs: the most inverse temperatures to use.
    sampler, engine, options: as for `sample`. iter_sampling is the length of each first run.
    """
    options |= {"sampler": sampler, "engine": engine, "method": method, "fit": fit}
    options |= {"fraction": fraction, "precision": precision}
    options |= {"max_draws": max_draws, "max_rungs": max_rungs}
    settings = Settings.of(options, seed, for_free_energy=True)
    with progress.shown(show_progress):
        posterior = bind(model, data).with_measured_likelihood()
        return router.route_free_energy(posterior, settings).run()


def open_ladder(path: str | os.PathLike[str]) -> Ladder:
    """Open a file that a free energy's `save` wrote.

    Returns a `Ladder`, whose `free_energy()` is the result, with its method and posterior.
    """
    return result.load(path, _draw_rungs_afresh).ladder


def _draw_rungs_afresh(fit: xr.DataTree, attrs: Mapping[str, Any]) -> tuple[Rung, ...]:
    """Return the rungs of a free energy that was saved without them, from its fit's model."""
    view, method = fits.Fit(fit), attrs.get("rungs_by", "ladder")
    settings = Settings(
        seed=int(attrs["seed"]),
        engine=view.engine,
        method=method,
        fraction=float(attrs.get("fraction", 0)),
    )
    route = router.route_free_energy(bind(*view.model_and_data()), settings)
    return router.draw_rungs(route.task, method)
