"""Read posterior draws that were made elsewhere."""

import glob
import lzma
import os
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from slt_stan import arguments, progress
from slt_stan.core import Array
from slt_stan.draws import draw_tables
from slt_stan.draws.fits import SAMPLE_DIMS, refuse_localised
from slt_stan.draws.rounding import restored as restored
from slt_stan.engines import choice
from slt_stan.results import InputError

_TABLES = (".csv", ".csv.gz", ".csv.bz2", ".csv.xz")


@dataclass(frozen=True)
class Foreign:
    """Every array starts with (chain, draw)."""

    variables: dict[str, Array]
    log_density: Array | None  # as their sampler recorded it
    diverging: Array | None


def is_draws(given: Any) -> bool:
    first = given[0] if isinstance(given, list | tuple) and given else given
    if isinstance(first, str | os.PathLike):
        path = Path(first).expanduser()
        return path.name.lower().endswith((*_TABLES, ".nc")) or path.is_dir()
    return isinstance(given, pd.DataFrame) or (
        _is_cmdstanpy(given) or hasattr(given, "posterior") or "draw" in getattr(given, "dims", ())
    )


def _is_cmdstanpy(draws: Any) -> bool:
    return hasattr(type(draws), "num_draws_sampling")  # only its CmdStanMCMC has that


def read(draws: Any) -> Foreign:
    refuse_localised(draws)
    if _is_cmdstanpy(draws):
        kept = draws.num_draws_sampling  # these alone come with any saved warm-up
        own = {name: v[-kept:].swapaxes(0, 1) for name, v in draws.method_variables().items()}
        shape = draws.chains, -1
        variables = {
            name: v.reshape(*shape, *v.shape[1:])
            for name, v in draws.stan_variables().items()
            if v.size
        }
        return Foreign(variables, own["lp__"], own.get("divergent__"))
    if isinstance(draws, str | os.PathLike):
        draws = [draws]
    if (
        isinstance(draws, list | tuple)
        and draws
        and all(isinstance(p, str | os.PathLike) for p in draws)
    ):
        return _of_files([path for given in draws for path in _matches(Path(given).expanduser())])
    if isinstance(draws, pd.DataFrame):
        return _of_variables(draw_tables.of_frame(draws))
    if isinstance(draws, xr.Dataset):
        return Foreign(_arrays(draws), None, None)
    if hasattr(draws, "posterior"):
        stats = _arrays(draws.sample_stats) if hasattr(draws, "sample_stats") else {}
        return Foreign(
            _arrays(draws.posterior), stats.get("lp", stats.get("logp")), stats.get("diverging")
        )
    if isinstance(draws, Mapping) and draws and not isinstance(draws, xr.DataTree):
        return _of_variables(draw_tables.of_mapping(draws))
    raise InputError(
        "draws must be a fit, a CmdStanMCMC, the paths of CSV files, a data frame, a mapping of "
        f"arrays, or an ArviZ object with a posterior group; got {arguments.brief(draws)}."
    )


def _of_variables(variables: dict[str, Array]) -> Foreign:
    return Foreign(variables, variables.get("lp__"), variables.get("divergent__"))


def _exported(path: Path) -> pd.DataFrame | None:
    """A table as R or pandas writes draws, which has a column of chains or names such as b[1]."""
    try:
        names = [str(c).lower() for c in pd.read_csv(path, nrows=0, comment="#").columns]
        is_exported = any(
            "[" in k or k in ("unnamed: 0", *draw_tables.CHAIN_COLUMNS) for k in names
        )
        return pd.read_csv(path, comment="#") if is_exported else None
    except (OSError, ValueError, EOFError, zlib.error, lzma.LZMAError):  # CmdStan's reader says why
        return None


def _arrays(group: Any) -> dict[str, Array]:
    variables = {
        str(name): v for name, v in group.data_vars.items() if set(SAMPLE_DIMS) <= set(v.dims)
    }
    if not variables:
        raise InputError("These draws have no variable with the dimensions chain and draw.")
    return {name: v.transpose(*SAMPLE_DIMS, ...).values for name, v in variables.items()}


def _matches(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if path.is_dir():
        found = [file for file in path.iterdir() if file.name.lower().endswith(_TABLES)]
        found = [file for file in found if not file.name.startswith(".")]  # as macOS leaves them
    else:
        found = list(map(Path, glob.glob(str(path))))  # noqa: PTH207
    if not found:
        raise InputError(f"There are no draws at {path}.")
    return sorted(found)


def _chain(path: Path, among: int) -> dict[str, Array]:
    if among > 1 and not path.stat().st_size:
        return {}
    if (frame := _exported(path)) is not None and "lp__" in frame:
        return {name: np.concatenate(v) for name, v in draw_tables.of_frame(frame).items()}
    return choice.read_draws(path)


def _chains(paths: list[Path]) -> dict[Path, dict[str, Array]]:
    """A run's folder may also hold its profiles, its diagnostics, the data, or a packed copy."""
    read = {path: chain for path in paths if (chain := _chain(path, len(paths)))}
    if not read:
        raise InputError(
            f"{paths[0]} holds no draws of NUTS. Give the CSV files of CmdStan's method=sample as "
            "it wrote them, whose header starts with lp__. Those of ADVI, Pathfinder, Laplace or "
            "an optimiser will not do, nor a profile or a diagnostic file."
        )
    kept: dict[Path, dict[str, Array]] = {}
    for path in [path for path in read if "lp__" in read[path]] or read:
        if not any(_are_equal(read[path], other) for other in kept.values()):
            kept[path] = read[path]
    if others := [path.name for path in paths if path not in kept]:
        progress.say(f"Passed over {', '.join(others)}: no draws, or a copy of another file's.")
    return kept


def _are_equal(one: dict[str, Array], other: dict[str, Array]) -> bool:
    return one.keys() == other.keys() and all(
        np.array_equal(one[name], other[name], equal_nan=True) for name in one
    )


def _of_files(paths: list[Path]) -> Foreign:
    if len(paths) == 1 and paths[0].suffix.lower() == ".nc":
        try:
            tree = xr.open_datatree(paths[0])
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read {paths[0]} as a netCDF file. Save it again.") from error
        with tree:
            return read(tree)
    if len(paths) == 1 and (frame := _exported(paths[0])) is not None:
        return read(frame)
    found = _chains(paths)
    paths, chains = list(found), list(found.values())
    for path, chain in zip(paths, chains, strict=True):
        if {k: v.shape[1:] for k, v in chain.items()} != {
            k: v.shape[1:] for k, v in chains[0].items()
        }:
            raise InputError(
                f"{path} has other columns than {paths[0]}. Give the files of one run."
            )
    lengths = [len(next(iter(chain.values()))) for chain in chains]
    if 2 * (shortest := min(lengths)) < max(lengths):
        raise InputError(
            f"{paths[lengths.index(shortest)]} has {shortest} draws, and another file "
            f"{max(lengths)}. Give the files of one run, and leave out any that was stopped early."
        )
    if shortest < max(lengths):
        progress.say(f"The chains differ in length, so the last {shortest} draws of each are used.")
    return _of_variables(
        {k: np.stack([chain[k][-shortest:] for chain in chains]) for k in chains[0]}
    )
