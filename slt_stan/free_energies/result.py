"""A free energy as a result, and its netCDF file."""

import functools
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

import pandas as pd
import xarray as xr

from slt_stan import formats, storage
from slt_stan.dataset import Dataset
from slt_stan.doubts import Doubt, Doubts
from slt_stan.draws import fits
from slt_stan.free_energies.ladder import Ladder
from slt_stan.free_energies.lazy import Lazy
from slt_stan.free_energies.rungs import Rung, add_up, judge_sum
from slt_stan.posterior.base import Model
from slt_stan.results import NATS, Estimate, InputError

Rungs = tuple[Rung, ...]


@dataclass(frozen=True, repr=False)
class FreeEnergy(Estimate):
    """F = −log p(data). Its posterior and its ladder are drawn when they are first asked for."""

    _attrs: Mapping[str, Any] = field(kw_only=True, compare=False)
    _fit_doubts: Doubts = field(kw_only=True, compare=False)  # that any fit of the model has
    _fit: Lazy[xr.DataTree] | None = field(kw_only=True, compare=False)
    _rungs: Lazy[Rungs] = field(kw_only=True, compare=False)
    _subject: Lazy[tuple[Model, Dataset]] | None = field(kw_only=True, compare=False)

    @classmethod
    def of(
        cls,
        value: float,
        mcse: float,
        doubts: Doubts,
        attrs: Mapping[str, Any],
        *,
        fit_doubts: Doubts,
        fit: Lazy[xr.DataTree] | None,
        rungs: Lazy[Rungs],
        subject: Lazy[tuple[Model, Dataset]] | None,
    ) -> Self:
        """Return the result under the name that its attributes call for."""
        name = "relative free energy" if "improper" in attrs else "free energy"
        if "fraction" in attrs:
            name = f"fractional free energy (b = {attrs['fraction']:g})"
        parts: dict[str, Any] = {"_fit": fit, "_rungs": rungs, "_subject": subject}
        parts["notes"] = fits.read_notes(attrs)
        return cls(value, mcse, doubts, name, NATS, _attrs=attrs, _fit_doubts=fit_doubts, **parts)

    @property
    def attrs(self) -> Mapping[str, Any]:
        """Which model met which data, and how. `route` says what became of each method."""
        return MappingProxyType(self._attrs)

    @property
    def method(self) -> str:
        """The method that ran: "population", "bridge", "effects" or "ladder"."""
        return str(self._attrs["method"])

    @property
    def fit(self) -> xr.DataTree:
        """The posterior, as an ordinary fit."""
        if self._fit is None:
            raise InputError("This ladder was saved without a posterior. Draw one with slt.sample.")
        return self._fit()

    @property
    def modes(self) -> pd.DataFrame:
        """The modes that were found, with their shares of the posterior."""
        return fits.Fit(self.fit).modes()

    @functools.cached_property
    def ladder(self) -> Ladder:
        """The draws at other temperatures, which give WBIC and λ."""
        return Ladder(self, self._rungs, self._fit_doubts)

    def model_and_data(self) -> tuple[Model, Dataset]:
        """Return what this is the free energy of."""
        if self._subject is None:
            raise InputError("This ladder was saved without its model and data.")
        return self._subject()

    def with_doubt(self, doubt: Doubt, **attrs: Any) -> Self:
        """Return the same estimate with a further doubt, and the attributes that go with it."""
        return self.of(
            self.value,
            self.mcse,
            (*self.warnings, doubt),
            {**self._attrs, **attrs},
            fit_doubts=self._fit_doubts,
            fit=self._fit,
            rungs=self._rungs,
            subject=self._subject,
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a netCDF file. `slt.open_ladder(path).free_energy()` gives this result again."""
        attrs = {
            **self._attrs,
            "format_version": formats.LADDER,
            "free_energy": self.value,
            "free_energy_mcse": self.mcse,
            **formats.encode_doubts("warnings", self.warnings),
            **formats.encode_doubts("fit_warnings", self._fit_doubts),
        }
        rungs = self._rungs() if self._rungs.is_ready else ()
        groups = {f"rung_{number}": _as_group(rung) for number, rung in enumerate(rungs)}
        tree = xr.DataTree.from_dict({"/": xr.Dataset(attrs=attrs), **groups})
        if self._fit:
            tree["fit"] = self._fit()
        with storage.replacing(path) as partial:
            tree.to_netcdf(partial, engine="h5netcdf")


def load(
    path: str | os.PathLike[str], draw_rungs: Callable[[xr.DataTree, Mapping[str, Any]], Rungs]
) -> FreeEnergy:
    """Return a saved free energy. If it has no rungs, they are drawn from its fit on request."""
    tree = _read(path)
    attrs = formats.complete_ladder({str(key): value for key, value in tree.attrs.items()})
    stored = [_as_rung(node) for name, node in tree.children.items() if name != "fit"]
    rungs = tuple(sorted(stored, key=lambda rung: rung.inv_temp))
    doubts = formats.decode_doubts("warnings", attrs)
    if "free_energy" not in attrs:  # up to version 0.3, a sum over the rungs was not stored
        by_populations = attrs["method"] == "population"
        delta = attrs.get("adapt_delta", Ladder.HIGHEST_DELTA)
        value, mcse, of_rungs = judge_sum(
            rungs, add_up(rungs), delta, by_populations=by_populations
        )
        attrs |= {"free_energy": value, "free_energy_mcse": mcse, "estimator": "ladder"}
        doubts += of_rungs
    fit = tree.children["fit"].copy() if "fit" in tree.children else None
    return FreeEnergy.of(
        float(attrs["free_energy"]),
        float(attrs["free_energy_mcse"]),
        doubts,
        attrs,
        fit_doubts=formats.decode_doubts("fit_warnings", attrs),
        fit=None if fit is None else Lazy.of(fit),
        rungs=Lazy.of(rungs) if rungs or fit is None else Lazy(lambda: draw_rungs(fit, attrs)),
        subject=None if fit is None else Lazy(lambda: fits.Fit(fit).model_and_data()),
    )


def _read(path: str | os.PathLike[str]) -> xr.DataTree:
    try:
        with xr.open_datatree(Path(path).expanduser(), engine="h5netcdf") as tree:
            tree.load()
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot open {path} as a ladder: {error}") from error
    if not {"rung_0", "fit"} & tree.children.keys() or "format_version" not in tree.attrs:
        raise InputError(f"{path} holds no ladder. Open a saved fit with xarray.open_datatree.")
    formats.require_readable("This ladder", tree.attrs["format_version"], formats.LADDER)
    return tree


def _as_group(rung: Rung) -> xr.Dataset:
    arrays = {fits.TOTAL: rung.total, **rung.stats}
    dims = (*fits.SAMPLE_DIMS, "parameter")
    variables = {name: (dims[: values.ndim], values) for name, values in arrays.items()}
    return xr.Dataset(variables, attrs={"inv_temp": rung.inv_temp})


def _as_rung(group: xr.DataTree) -> Rung:
    arrays = {str(name): values.values for name, values in group.data_vars.items()}
    return Rung(float(group.attrs["inv_temp"]), arrays.pop(fits.TOTAL), arrays)
