"""method="bridge": from draws of the posterior, given or sampled here."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from slt_stan import progress, resources
from slt_stan.core import Array, Measured
from slt_stan.core.bridge import Bridged
from slt_stan.engines.protocol import Engine
from slt_stan.evidence.brief import Brief
from slt_stan.evidence.ladder import FreeEnergy, Ladder, Rung
from slt_stan.evidence.later import Later
from slt_stan.fitting import chains, diagnostics, foreign, importing, prior_checks
from slt_stan.fitting.target import StanTarget
from slt_stan.population import bridging
from slt_stan.population.labels import Labelled
from slt_stan.population.target import LogDensity, tempered

FIRST_DRAWS = 1000  # of each chain
_MOST_VALUES = 30_000_000  # coordinates of all the draws
_MOST_GROWTH = 16  # of the first draws
_MISSED_SHARE = 0.03
_LARGEST_TRUSTED_ERROR = 0.25
_OTHER_METHOD = 'Use method="population" or, for a large model, method="ladder".'


@dataclass
class Doubts:
    of_modes: list[str] = field(default_factory=list)
    of_overlap: list[str] = field(default_factory=list)
    others: list[str] = field(default_factory=list)


class Bridge:
    def __init__(self, brief: Brief, engine: Engine) -> None:
        self._brief, self._engine, self.doubts = brief, engine, Doubts()
        self.target = StanTarget(engine, brief.problem, brief.program, brief.options, brief.seed)
        self._rng, self._streams, self._spent = np.random.default_rng([brief.seed, 11]), 0, 0

    def run(self, draws: Any, rungs: Later[Sequence[Rung]]) -> FreeEnergy:
        """With no `draws`, it samples its own."""
        brief, engine = self._brief, self._engine
        with resources.one_thread(), progress.bar("Free energy", unit="draws") as self._advance:
            if draws is None:
                upper, imported = self._sampled(1.0)
            else:
                imported = importing.taken(
                    brief.model, brief.problem, self.target, draws, foreign.read(draws)
                )
                density, positions = self._in_one_labelling(1.0, imported.positions)
                upper = self._bridged(density, positions)
                self._judge(1.0, density, positions, upper, imported.stats, 0.8)
            brief.verify(self.target, np.concatenate(imported.positions))
            lower = self._sampled(brief.fraction)[0] if brief.fraction else self._prior_constant()
        found = Measured(
            lower.log_constant - upper.log_constant, math.hypot(lower.mcse, upper.mcse)
        )
        doubts = self.doubts
        if found.mcse > brief.precision:
            doubts.others.append(
                f"The MCSE is {found.mcse:.2g}, short of the {brief.precision:g} asked for. "
                + ("Raise iter_sampling" if draws is None else "Give more draws")
                + ", or ask for less."
            )
        attrs = brief.attributes(
            engine, "bridge", [*doubts.of_modes, *doubts.of_overlap, *doubts.others], found
        )
        attrs["pareto_k"] = max(upper.pareto_k, lower.pareto_k)
        sampler = "nuts" if draws is None else "imported"
        fit = Later(lambda: brief.fit_at(engine, imported.positions, imported.stats, sampler))
        # A call that names no method has always had WBIC beside it in a ranking.
        is_plain = draws is None and not brief.fraction and len(brief.stops) > 1
        return Ladder(
            rungs, attrs, None, fit, brief.later_fit(brief.stops[0]) if is_plain else None
        ).free_energy()

    def _sampled(self, inv_temp: float) -> tuple[Bridged, importing.Imported]:
        brief, options = self._brief, self._brief.options
        draws = self._draw(chains.Request(inv_temp, options))
        for delta in (0.95, 0.99):
            if (
                draws.stats["diverging"].mean() > diagnostics.TOLERATED_DIVERGENCES
                and delta > options.adapt_delta
            ):
                options = dataclasses.replace(options, adapt_delta=delta)
                draws = self._draw(chains.Request(inv_temp, options))
        stats = {k: draws.stats[k] for k in ("position", "diverging", "reached_max_treedepth")}
        if inv_temp == 1:
            self.target.calibrate(np.concatenate(stats["position"])[::50])
        while True:
            density, positions = self._in_one_labelling(inv_temp, stats["position"])
            found = self._bridged(density, positions)
            have, r_hat = positions.shape[1], bridging.largest_r_hat(positions)
            room = min(
                _MOST_GROWTH * options.draws - have,
                _MOST_VALUES // positions[:, 0].size - have,
                (brief.max_draws - self._spent) // (4 * options.chains),
            )
            is_done = found.mcse <= self._error and r_hat <= bridging.MAX_R_HAT
            if is_done or room < have / 2 or r_hat > 1.3:
                break
            more = int(min(room, have * np.clip((found.mcse / self._error) ** 2 - 1, 1, 3)))
            onward = dataclasses.replace(options, iter_warmup=0, iter_sampling=more * options.thin)
            draws = self._draw(chains.Request(inv_temp, onward, restarts=draws.restarts))
            stats = {name: np.hstack([values, draws.stats[name]]) for name, values in stats.items()}
        imported = importing.Imported(stats.pop("position"), stats)
        self._judge(inv_temp, density, positions, found, stats, options.adapt_delta)
        return found, imported

    def _in_one_labelling(self, inv_temp: float, positions: Array) -> tuple[LogDensity, Array]:
        """Where the model says which of its parameters are exchangeable."""
        if not (twin := self._brief.problem.twin):
            return tempered(self.target, inv_temp), positions
        x = np.concatenate(positions)
        target = Labelled(twin, x.shape[1]).fitted(x)
        return tempered(target, inv_temp), target.relabelled(x, self._rng).reshape(positions.shape)

    @property
    def _exact_prior_constant(self) -> float | None:
        return 0.0 if self._brief.problem.twin else self.target.log_prior_constant()

    def _draw(self, request: chains.Request) -> chains.Draws:
        brief = self._brief
        request = dataclasses.replace(request, first_stream=self._streams + 1, keep_gradients=True)
        self._streams += request.options.chains
        (draws,) = chains.draw(
            self._engine, brief.program.trimmed, [request], brief.seed, keep_variables=True
        )
        prior_checks.require_sampled(brief.problem, draws.variables, request.inv_temp)
        self._spend(draws.total.size)
        return draws

    def _prior_constant(self) -> Bridged:
        if (exact := self._exact_prior_constant) is not None:
            return Bridged(exact, 0.0, 0.0, 1.0, 0.0)
        for stream, draws in enumerate((FIRST_DRAWS, 4 * FIRST_DRAWS), 1):
            positions = self.target.prior_draws(4, draws, stream)
            self._spend(positions[..., 0].size)
            if (found := self._bridged(self.target.prior, positions)).mcse <= self._error:
                break
        if self._is_poor(found) or bridging.largest_r_hat(positions) > bridging.MAX_R_HAT:
            self.doubts.of_overlap.append(
                "The prior's constant cannot be read from the program, and its draws give it only "
                "poorly, so the estimate may be off by more than its MCSE. Give each parameter one "
                'of Stan\'s own distributions, or use method="ladder".'
            )
        return found

    def _bridged(self, density: LogDensity, positions: Array) -> Bridged:
        left = self._brief.max_draws - self._spent
        found, drawn = bridging.constant(density, positions, self._error, left, self._rng)
        self._spend(drawn)
        return found

    def _judge(
        self,
        inv_temp: float,
        density: LogDensity,
        positions: Array,
        found: Bridged,
        stats: Mapping[str, Array],
        delta: float,
    ) -> None:
        doubts = self.doubts
        where = "" if inv_temp == 1 else f"At the fraction {inv_temp:g}: "
        if (r_hat := bridging.largest_r_hat(positions)) > bridging.MAX_R_HAT:
            doubts.of_modes.append(
                f"{where}The chains disagree on the parameters (R-hat {r_hat:.2f}), so they may "
                f"cover only some modes or labellings, in the wrong proportions. {_OTHER_METHOD} "
                "If there is only one mode, raise iter_warmup."
            )
        elif (
            missed := bridging.missed_mass(density, positions, found.log_constant, self._rng)
        ) > math.log(_MISSED_SHARE):
            doubts.of_modes.append(
                f"{where}There is a mode or a labelling that these draws never visit, so the free "
                f"energy is too high, by about {np.logaddexp(0, missed):.1f} nats or more. "
                f"{_OTHER_METHOD}"
            )
        if self._is_poor(found):
            doubts.of_overlap.append(
                f"{where}The draws and their fitted proposal overlap poorly (Pareto k "
                f"{found.pareto_k:.2f}), so the estimate may be off by more than its MCSE. Use "
                'more draws, or method="ladder".'
            )
        doubts.others += (
            where + text
            for text in diagnostics.of_transitions(stats, delta, diagnostics.TOLERATED_DIVERGENCES)
        )

    @staticmethod
    def _is_poor(found: Bridged) -> bool:
        return found.pareto_k > diagnostics.MAX_PARETO_K or found.mcse > _LARGEST_TRUSTED_ERROR

    @property
    def _error(self) -> float:
        """For one of the two constants."""
        is_alone = not self._brief.fraction and self._exact_prior_constant is not None
        return self._brief.precision / (1 if is_alone else math.sqrt(2))

    def _spend(self, draws: int) -> None:
        self._spent += draws
        self._advance(draws)
