"""Open a saved free energy."""

import os
from collections.abc import Sequence
from pathlib import Path

import xarray as xr

from slt_stan import formats
from slt_stan.evidence import planning
from slt_stan.evidence.ladder import Ladder, Rung
from slt_stan.evidence.lazy import Lazy
from slt_stan.families import FAMILY_NAMES
from slt_stan.fitting import fits
from slt_stan.results import InputError


def open_ladder(path: str | os.PathLike[str]) -> Ladder:
    """Open a file that a free energy's `save` wrote.

    Returns a `Ladder`, whose `free_energy()` is the result, with its method and posterior.
    """
    try:
        with xr.open_datatree(Path(path).expanduser(), engine="h5netcdf") as tree:
            tree.load()
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot open {path} as a ladder: {error}") from error
    if not {"rung_0", "fit"} & tree.children.keys() or "format_version" not in tree.attrs:
        raise InputError(f"{path} holds no ladder. Open a saved fit with xarray.open_datatree.")
    formats.require_readable("This ladder", tree.attrs["format_version"], formats.LADDER)
    attrs = formats.complete_ladder({str(key): value for key, value in tree.attrs.items()})
    rungs = []
    for name, node in tree.children.items():
        if name != "fit":
            arrays = {str(key): values.values for key, values in node.data_vars.items()}
            rungs.append(Rung(float(node.attrs["inv_temp"]), arrays.pop(fits.TOTAL), arrays))
    rungs.sort(key=lambda rung: rung.inv_temp)
    if "fit" not in tree.children:
        return Ladder(rungs, attrs)
    fit = tree.children["fit"].copy()

    def again() -> planning.Plan:
        view, seed, fraction = fits.Fit(fit), int(attrs["seed"]), attrs.get("fraction")
        return planning.plan(
            *view.model_and_data(), seed, {}, engine=view.engine, fraction=fraction
        )

    sampled = Lazy[Sequence[Rung]](lambda: again().rough_rungs(attrs.get("rungs_by", "ladder")))
    ladder = Ladder(rungs or sampled, attrs, posterior=Lazy.of(fit))
    if attrs["model"] in FAMILY_NAMES:
        ladder.subject = fits.Fit(fit).model_and_data()
    return ladder
