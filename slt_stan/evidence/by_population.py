"""method="population"."""

import xarray as xr

from slt_stan import progress, resources
from slt_stan.core import Measured
from slt_stan.engines.protocol import Engine
from slt_stan.evidence.brief import Brief
from slt_stan.evidence.ladder import FreeEnergy, Ladder, Rung
from slt_stan.evidence.later import Later
from slt_stan.fitting import fits, funnels
from slt_stan.fitting.target import StanTarget, require_twin
from slt_stan.population import evidence, exchangeable, posterior

_POSTERIOR_DRAWS = 1000  # of each population
_FEWEST_RUNG_DRAWS = 64


def run(brief: Brief, engine: Engine) -> FreeEnergy:
    populations = max(brief.given.get("chains", 0) // 2 * 2, posterior.POPULATIONS)
    size = max(brief.given.get("iter_sampling", posterior.RUNG_DRAWS), _FEWEST_RUNG_DRAWS)
    limits = evidence.Limits(brief.precision, brief.max_draws, brief.max_rungs)
    with resources.one_thread(), progress.bar("Free energy", unit="draws") as advance:

        def report(draws: int, current: Measured | None) -> None:
            if current:
                progress.show_estimate(*current)
            advance(draws)

        task = brief.stops, populations, size, brief.seed, limits, report
        if twin := brief.problem.twin:
            found = exchangeable.estimate(twin.on_cores(brief.options.parallel), *task)
            require_twin(engine, brief.program, twin, found.descent.last.position)
            explored = funnels.Explored(found)
        else:
            target = StanTarget(engine, brief.problem, brief.program, brief.options, brief.seed)
            explored = funnels.explored(
                target, lambda own: evidence.estimate(own, *task), lambda o: o.descent.last.position
            )
            found = explored.result
            brief.verify(target, explored.restored(found.descent.last.position))
    descent = found.descent

    def fit() -> xr.DataTree:
        with resources.one_thread():
            positions, modes = found.draws(_POSTERIOR_DRAWS)
        return brief.fit_at(engine, explored.restored(positions), {fits.MODE: modes}, "population")

    warnings = [*found.warnings, *explored.warnings, *brief.shortfall(found.free_energy.mcse)]
    attrs = brief.attributes(engine, "population", warnings, found.free_energy)
    rungs = [
        Rung(beta, total, {}) for beta, total in zip(descent.inv_temps, descent.totals, strict=True)
    ]
    return Ladder(rungs, attrs | {"estimator": found.estimator}, posterior=Later(fit)).free_energy()
