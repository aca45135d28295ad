"""A free energy, its ladder, and what can be read from that."""

import functools
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.optimize import brentq

from slt_stan import formats, storage
from slt_stan.core import Array, Measured, bennett, mcse, totals
from slt_stan.dataset import Dataset
from slt_stan.doubts import Code, Doubt, Doubts
from slt_stan.evidence.lazy import Lazy
from slt_stan.fitting import fits
from slt_stan.inference import verdict
from slt_stan.models.protocol import Model
from slt_stan.results import NATS, Estimate, InputError

_STRAIGHT_WITHIN = 0.1


@dataclass(frozen=True)
class Rung:
    inv_temp: float
    total: Array  # (chain, draw)
    stats: Mapping[str, Array]  # each starts with (chain, draw)

    @property
    def gradients(self) -> tuple[Array, Array] | None:
        """Not after a divergence, which may mark a wall in the density."""
        usable = "score" in self.stats and not self.stats["diverging"].any()
        return (self.stats["position"], self.stats["score"]) if usable else None


def add_up(rungs: Sequence[Rung]) -> bennett.LadderSum:
    return bennett.sum_ladder(
        [rung.inv_temp for rung in rungs],
        [rung.total for rung in rungs],
        [rung.gradients for rung in rungs],
    )


@dataclass(frozen=True, repr=False)
class FreeEnergy(Estimate):
    """F = −log p(data), with the ladder that it came from."""

    ladder: "Ladder" = field(kw_only=True, compare=False)

    @property
    def method(self) -> str:
        """The method that ran: "population", "bridge", "effects" or "ladder"."""
        return str(self.ladder.attrs["method"])

    @property
    def fit(self) -> xr.DataTree:
        """The posterior, as an ordinary fit. It is drawn when it is first asked for."""
        if self.ladder.posterior is None:
            raise InputError("This ladder was saved without a posterior. Draw one with slt.sample.")
        return self.ladder.posterior()

    @property
    def modes(self) -> pd.DataFrame:
        """The modes that were found, with their shares of the posterior."""
        return fits.Fit(self.fit).modes()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a netCDF file. `slt.open_ladder(path).free_energy()` gives this result again."""
        self.ladder.save(path)


class Ladder:
    """Draws of the total log likelihood at inverse temperatures from 0, or a fraction, to 1."""

    def __init__(
        self,
        rungs: Sequence[Rung] | Lazy[Sequence[Rung]],
        attrs: Mapping[str, Any],
        summed: bennett.LadderSum | None = None,
        posterior: Lazy[xr.DataTree] | None = None,
    ) -> None:
        self._rungs = rungs if isinstance(rungs, Lazy) else Lazy[Sequence[Rung]].of(tuple(rungs))
        self.attrs, self.posterior = dict(attrs), posterior
        self.n = int(attrs["n"]) if "n" in attrs else None
        self._summed = summed
        self.subject: tuple[Model, Dataset] | None = None  # where a ranking of sizes may need it

    @property
    def rungs(self) -> tuple[Rung, ...]:
        return tuple(self._rungs())

    @property
    def has_rungs(self) -> bool:
        """Whether the rungs exist yet. A bridge needs none, so they are sampled on first use."""
        return self._rungs.is_ready

    def __repr__(self) -> str:
        if not self.has_rungs:
            return f"Ladder, not sampled yet\n{self.free_energy()!r}"
        draws = sum(rung.total.size for rung in self.rungs)
        return f"Ladder of {len(self.rungs)} rungs and {draws} draws\n{self.free_energy()!r}"

    def free_energy(self) -> FreeEnergy:
        """The result that this ladder belongs to. It samples nothing."""
        fraction = self.attrs.get("fraction")
        name = f"fractional free energy (b = {fraction:g})" if fraction else "free energy"
        return FreeEnergy(*self._estimate, self._warnings, name, NATS, ladder=self)

    def curve(self) -> pd.DataFrame:
        """A row for each inverse temperature β: E^β[nLₙ], its MCSE, and diagnostics."""
        rows = [
            (rung.inv_temp, *loss, rung.total.size, mcse.r_hat(_ranked(rung.total)))
            for rung, loss in zip(self.rungs, self._losses, strict=True)
        ]
        table = pd.DataFrame(rows, columns=["inv_temp", "expected_loss", "mcse", "draws", "r_hat"])
        return table.assign(overlap_with_next=[*self._sum.overlaps, np.nan])

    def wbic(self) -> Estimate:
        """WBIC, from the draws at inverse temperature 1/log n."""
        why = self.attrs.get("why_no_n", "")
        loss = self._loss_at(fits.resolve_inv_temp("wbic", self.n, why))
        return Estimate(loss.value, loss.mcse, self._asymptotic_warnings, "WBIC", NATS)

    def optimal_inv_temp(self) -> Estimate:
        """The β at which E^β[nLₙ] equals the free energy; WBIC guesses 1/log n for it."""
        if "fraction" in self.attrs:
            raise InputError("A fractional free energy has no optimal inverse temperature.")
        target = self._estimate.value
        above = [
            rung.inv_temp
            for rung, loss in zip(self.rungs, self._losses, strict=True)
            if loss.value > target
        ]
        if (
            len(above) in (0, len(self.rungs))
            or self._loss_at(max(above) or 1e-300).value <= target
        ):
            raise InputError(
                "E^β[nLₙ] does not cross the free energy: it is flat, or the likelihood is zero "
                "on much of the prior."
            )
        low = max(above)
        high = self._inv_temps[self._inv_temps > low].min()
        beta = brentq(
            lambda b: self._loss_at(b).value - target, low or 1e-300, high, xtol=1e-300, rtol=1e-8
        )
        slope = (self._loss_at(beta * 0.999).value - self._loss_at(beta).value) / (0.001 * beta)
        error = math.hypot(self._loss_at(beta).mcse, self._estimate.mcse) / slope
        return Estimate(
            beta,
            error,
            tuple(
                dict.fromkeys(
                    [*self._warnings, *self._faults(low if "free_energy" in self.attrs else 0)]
                )
            ),
            "optimal inverse temperature",
        )

    def rlct(self) -> Estimate:
        """λ as the slope of E^β[nLₙ] against 1/β, over the rungs from 1/log n to 1."""
        return self.line().slope

    def line(self) -> "Line":
        """The least-squares line of E^β[nLₙ] against 1/β, whose slope is `rlct()`."""
        lowest = totals.wbic_inv_temp(self.n) if self.n and self.n >= 3 else 0.2
        fewest = self.attrs.get("fewest_rungs_for_slope", 2)
        within = int(np.searchsorted(self._inv_temps, 0.999 * lowest))
        first = max(1, min(within, len(self.rungs) - fewest))
        if len(self.rungs) - first < 2:
            raise InputError(
                "The data hardly move the prior, so the ladder has too few rungs for a slope."
            )
        x = 1 / self._inv_temps[first:]
        y, errors = np.array(self._losses[first:]).T
        # Equal weights, so that the slope means the same however the draws were shared out.
        weights = (x - x.mean()) / ((x - x.mean()) ** 2).sum()
        slope = float(weights @ y)
        error, intercept = (
            float(np.linalg.norm(weights * errors)),
            float(y.mean() - slope * x.mean()),
        )
        if len(x) == 2:  # a third point, to tell whether it bends
            middle = self._loss_at(1 / x.mean())
            x, y, errors = np.r_[x, x.mean()], np.r_[y, middle.value], np.r_[errors, middle.mcse]
        misses = np.abs(y - intercept - slope * x)
        straight = bool((misses < 4 * errors + _STRAIGHT_WITHIN / 4 * abs(slope) * np.ptp(x)).all())
        bent = Doubt(
            Code.NO_SINGLE_RLCT,
            "E^β[nLₙ] is not a straight line in 1/β, so no single λ describes this posterior yet. "
            "See plots.ladder.",
        )
        warnings = self._asymptotic_warnings + (() if straight else (bent,))
        estimate = Estimate(slope, error, warnings, "RLCT")
        return Line(estimate, intercept, float(self._inv_temps[first]), straight)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a netCDF file, which `slt.open_ladder` opens."""
        groups = {
            f"rung_{number}": xr.Dataset(
                {
                    name: ((*fits.SAMPLE_DIMS, "parameter")[: values.ndim], values)
                    for name, values in {fits.TOTAL: rung.total, **rung.stats}.items()
                },
                attrs={"inv_temp": rung.inv_temp},
            )
            for number, rung in enumerate(self.rungs if self.has_rungs else ())
        }
        attrs = self.attrs | {"format_version": formats.LADDER}
        tree = xr.DataTree.from_dict({"/": xr.Dataset(attrs=attrs), **groups})
        if self.posterior:
            tree["fit"] = self.posterior()
        with storage.replacing(path) as partial:
            tree.to_netcdf(partial, engine="h5netcdf")

    @functools.cached_property
    def _inv_temps(self) -> Array:
        return np.array([rung.inv_temp for rung in self.rungs])

    @functools.cached_property
    def _sum(self) -> bennett.LadderSum:
        return self._summed or add_up(self.rungs)

    @property
    def _estimate(self) -> Measured:
        if "free_energy" in self.attrs:
            return Measured(float(self.attrs["free_energy"]), float(self.attrs["free_energy_mcse"]))
        return Measured(self._sum.free_energy, self._sum.mcse)

    @functools.cached_property
    def _losses(self) -> list[Measured]:
        return [totals.expected_loss(rung.total) for rung in self.rungs]

    def _loss_at(self, inv_temp: float) -> Measured:
        """By reweighting the next rung below, which keeps the weights bounded."""
        if inv_temp < self._inv_temps[0]:
            raise InputError(
                f"This ladder starts at the fraction {self._inv_temps[0]:g}, above the "
                f'{inv_temp:.3g} that is needed. Use slt.sample(..., inv_temp="wbic").'
            )
        rung = self.rungs[
            int(np.searchsorted(self._inv_temps, inv_temp * (1 + 1e-12), side="right")) - 1
        ]
        weights = totals.reweighting(rung.total, inv_temp - rung.inv_temp)
        loss = np.where(weights > 0, -rung.total, 0)
        mean = float((weights * loss).mean())
        return Measured(mean, mcse.standard_error(weights * (loss - mean)))

    @property
    def _asymptotic_warnings(self) -> Doubts:
        of_rungs = (
            self._faults(0.99 / math.log(max(self.n or 0, 3)))
            if "free_energy" in self.attrs
            else ()
        )
        return tuple(
            dict.fromkeys(
                [*self._warnings, *of_rungs, *formats.decode_doubts("fit_warnings", self.attrs)]
            )
        )

    @functools.cached_property
    def _warnings(self) -> Doubts:
        stored = formats.decode_doubts("warnings", self.attrs)
        if "free_energy" in self.attrs:  # the method that found it has judged it
            return tuple(stored)
        gaps = verdict.of_overlaps(self._inv_temps.tolist(), self._sum.overlaps)
        return (*stored, *self._faults(0), *gaps)

    def _faults(self, lowest: float) -> list[Doubt]:
        """Of the rungs from this inverse temperature up."""
        made_by = self.attrs.get("adapt_delta", 0.999), self.attrs.get("method") == "population"
        doubts = {
            rung.inv_temp: found
            for rung in self.rungs
            if rung.inv_temp >= lowest
            and (found := verdict.of_rung(_ranked(rung.total), rung.stats, *made_by))
        }
        return verdict.of_ladder(doubts, len(self.rungs))


@dataclass(frozen=True)
class Line:
    """E^β[nLₙ] ≈ intercept + slope / β, for β from `lowest_inv_temp` to 1."""

    slope: Estimate
    intercept: float
    lowest_inv_temp: float
    straight: bool


def _ranked(total: Array) -> Array:
    """Bounded and in the same order. Near the prior, totals span many decades and include -inf."""
    stride = -(-total.shape[1] // 4000)  # enough draws for a verdict, at a bounded cost
    thinned = total[:, ::stride]
    return np.searchsorted(np.sort(thinned, axis=None), thinned).astype(float)
