"""The ladder of a free energy, and what can be read from it: WBIC, λ and the optimal β."""

import functools
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.optimize import brentq

from slt_stan.core import Array, Measured, mcse, totals
from slt_stan.doubts import Code, Doubt, Doubts, distinct
from slt_stan.draws import diagnostics, fits
from slt_stan.free_energies.lazy import Lazy
from slt_stan.free_energies.rungs import Rung, add_up, find_doubts
from slt_stan.results import NATS, Estimate, InputError

if TYPE_CHECKING:
    from slt_stan.free_energies.result import FreeEnergy

_STRAIGHT_WITHIN = 0.1  # the share by which the slope may change along a line that counts as one
_LOWEST_FOR_SLOPE = 0.2  # the inverse temperature that stands in for 1/log n, where there is no n
_NEAR_ZERO = 1e-300  # an inverse temperature at which the likelihood's zeros still count

_BENT = Doubt(
    Code.NO_SINGLE_RLCT,
    "E^β[nLₙ] is not a straight line in 1/β, so no single λ describes this posterior yet. "
    "See plots.ladder.",
)


@dataclass(frozen=True)
class Line:
    """E^β[nLₙ] ≈ intercept + slope / β, for β from `lowest_inv_temp` to 1."""

    slope: Estimate
    intercept: float
    lowest_inv_temp: float
    straight: bool


class Ladder:
    """Draws of the total log likelihood at inverse temperatures from 0, or a fraction, to 1."""

    HIGHEST_DELTA = diagnostics.CAUTIOUS_DELTAS[-1]  # a rung that diverges has as small steps

    def __init__(
        self, result: "FreeEnergy", rungs: Lazy[tuple[Rung, ...]], fit_doubts: Doubts
    ) -> None:
        self._result, self._rungs, self._fit_doubts = result, rungs, fit_doubts

    @property
    def attrs(self) -> Mapping[str, Any]:
        """Those of its free energy."""
        return self._result.attrs

    @property
    def n(self) -> int | None:
        """The number of observations, if it is known."""
        return int(self.attrs["n"]) if "n" in self.attrs else None

    @property
    def rungs(self) -> tuple[Rung, ...]:
        """The draws at each inverse temperature, from the lowest up."""
        return self._rungs()

    @property
    def has_rungs(self) -> bool:
        """Whether the rungs exist yet. A bridge needs none, so they are sampled on first use."""
        return self._rungs.is_ready

    def __repr__(self) -> str:
        if not self.has_rungs:
            return f"Ladder, not sampled yet\n{self._result!r}"
        draws = sum(rung.total.size for rung in self.rungs)
        return f"Ladder of {len(self.rungs)} temperatures and {draws} draws\n{self._result!r}"

    def free_energy(self) -> "FreeEnergy":
        """Return the result that this ladder belongs to. It samples nothing."""
        return self._result

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write its free energy to a netCDF file, which `slt.open_ladder` opens."""
        self._result.save(path)

    def curve(self) -> pd.DataFrame:
        """Return a row for each inverse temperature β: E^β[nLₙ], its MCSE, and diagnostics."""
        rows = [
            (rung.inv_temp, *loss, rung.total.size, mcse.r_hat(rung.ranks))
            for rung, loss in zip(self.rungs, self._losses, strict=True)
        ]
        table = pd.DataFrame(rows, columns=["inv_temp", "expected_loss", "mcse", "draws", "r_hat"])
        return table.assign(overlap_with_next=[*self._overlaps, np.nan])

    def wbic(self) -> Estimate:
        """Return WBIC, from the draws at inverse temperature 1/log n."""
        loss = self._loss_at(fits.resolve_inv_temp("wbic", self.n, self.attrs.get("why_no_n", "")))
        return Estimate(loss.value, loss.mcse, self._asymptotic_doubts, "WBIC", NATS)

    def rlct(self) -> Estimate:
        """Return λ, as the slope of E^β[nLₙ] against 1/β, for β from 1/log n to 1."""
        return self.line().slope

    def optimal_inv_temp(self) -> Estimate:
        """Return the β at which E^β[nLₙ] equals the free energy. WBIC guesses 1/log n for it."""
        if "fraction" in self.attrs:
            raise InputError("A fractional free energy has no optimal inverse temperature.")

        def excess(inv_temp: float) -> float:
            return self._loss_at(inv_temp).value - self._result.value

        is_above = np.array([loss.value > self._result.value for loss in self._losses])
        low = self._inv_temps[is_above].max(initial=0)
        if is_above.all() or not is_above.any() or excess(low or _NEAR_ZERO) <= 0:
            raise InputError(
                "E^β[nLₙ] does not cross the free energy: it is flat, or the likelihood is zero "
                "on much of the prior."
            )
        high = self._inv_temps[self._inv_temps > low].min()
        beta = brentq(excess, low or _NEAR_ZERO, high, xtol=_NEAR_ZERO, rtol=1e-8)
        slope = (self._loss_at(beta * 0.999).value - self._loss_at(beta).value) / (0.001 * beta)
        error = math.hypot(self._loss_at(beta).mcse, self._result.mcse) / slope
        return Estimate(beta, error, self._find_doubts(low), "optimal inverse temperature")

    def line(self) -> Line:
        """Return the least-squares line of E^β[nLₙ] against 1/β, whose slope is `rlct()`."""
        lowest = totals.wbic_inv_temp(self.n) if self.n and self.n >= 3 else _LOWEST_FOR_SLOPE
        within = int(np.searchsorted(self._inv_temps, 0.999 * lowest))
        first = max(1, min(within, len(self.rungs) - self.attrs.get("fewest_rungs_for_slope", 2)))
        if len(self.rungs) - first < 2:
            raise InputError(
                "The data hardly move the prior, so there are too few temperatures for a slope."
            )
        x = 1 / self._inv_temps[first:]
        y, errors = np.array(self._losses[first:]).T
        # Equal weights, so that the slope means the same however the draws were shared out.
        weights = (x - x.mean()) / ((x - x.mean()) ** 2).sum()
        slope, error = float(weights @ y), float(np.linalg.norm(weights * errors))
        intercept = float(y.mean() - slope * x.mean())
        if len(x) == 2:  # a third point, to tell whether it bends
            middle = self._loss_at(1 / x.mean())
            x, y, errors = np.r_[x, x.mean()], np.r_[y, middle.value], np.r_[errors, middle.mcse]
        misses = np.abs(y - intercept - slope * x)
        straight = bool((misses < 4 * errors + _STRAIGHT_WITHIN / 4 * abs(slope) * np.ptp(x)).all())
        doubts = self._asymptotic_doubts + (() if straight else (_BENT,))
        estimate = Estimate(slope, error, doubts, "RLCT")
        return Line(estimate, intercept, float(self._inv_temps[first]), straight)

    @functools.cached_property
    def _inv_temps(self) -> Array:
        return np.array([rung.inv_temp for rung in self.rungs])

    @functools.cached_property
    def _overlaps(self) -> Array:
        return add_up(self.rungs).overlaps

    @functools.cached_property
    def _losses(self) -> list[Measured]:
        return [totals.expected_loss(rung.total) for rung in self.rungs]

    def _loss_at(self, inv_temp: float) -> Measured:
        """Return E^β[nLₙ] by reweighting the next rung below, which keeps the weights bounded."""
        if inv_temp < self._inv_temps[0]:
            raise InputError(
                f"This ladder starts at the fraction {self._inv_temps[0]:g}, above the "
                f'{inv_temp:.3g} that is needed. Use slt.sample(..., inv_temp="wbic").'
            )
        below = int(np.searchsorted(self._inv_temps, inv_temp * (1 + 1e-12), side="right")) - 1
        rung = self.rungs[below]
        weights = totals.reweighting(rung.total, inv_temp - rung.inv_temp)
        loss = np.where(weights > 0, -rung.total, 0)
        mean = float((weights * loss).mean())
        return Measured(mean, mcse.standard_error(weights * (loss - mean)))

    @property
    def _asymptotic_doubts(self) -> Doubts:
        """Those of WBIC and λ, which rest on the rungs from 1/log n up."""
        lowest = 0.99 * totals.wbic_inv_temp(max(self.n or 0, 3))
        return distinct([*self._find_doubts(lowest), *self._fit_doubts])

    def _find_doubts(self, lowest: float) -> Doubts:
        """Return the doubts of the free energy, and of the rungs from this temperature up."""
        if self.attrs.get("estimator") == "ladder":  # its own include those of every rung
            return distinct(self._result.warnings)
        by_populations = self._result.method == "population"
        of_rungs = find_doubts(
            self.rungs, lowest=lowest, adapt_delta=self.HIGHEST_DELTA, by_populations=by_populations
        )
        return distinct([*self._result.warnings, *of_rungs])
