"""Read posterior draws that were made elsewhere: as fits, files, tables or arrays."""

import glob
import lzma
import math
import os
import re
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
from slt_stan.draws.fits import SAMPLE_DIMS, refuse_localised
from slt_stan.engines import choice
from slt_stan.results import InputError

_TABLES = (".csv", ".csv.gz", ".csv.bz2", ".csv.xz")
_MAX_LENGTH_RATIO = 2  # of the longest chain to the shortest, beyond which the files are refused
CHAIN_COLUMNS = (".chain", "chain", "chain__")
_ELEMENT = re.compile(r"([A-Za-z]\w*)(?:\[([\d, ]+)\]|((?:\.\d+)+)\.?)?")
_MOST_CHAINS = 100  # so that a first axis this short cannot be the draws


@dataclass(frozen=True)
class Foreign:
    """Draws that were made elsewhere. Every array starts with (chain, draw)."""

    variables: dict[str, Array]
    log_density: Array | None  # as their sampler recorded it
    diverging: Array | None


def is_draws(given: Any) -> bool:
    """Tell whether `given` looks like draws, or like the paths of their files."""
    first = given[0] if isinstance(given, list | tuple) and given else given
    if isinstance(first, str | os.PathLike):
        path = Path(first).expanduser()
        return path.name.lower().endswith((*_TABLES, ".nc")) or path.is_dir()
    return isinstance(given, pd.DataFrame) or (
        _is_cmdstanpy(given) or hasattr(given, "posterior") or "draw" in getattr(given, "dims", ())
    )


def _is_cmdstanpy(draws: Any) -> bool:
    """Tell whether `draws` is a CmdStanMCMC, without importing CmdStanPy."""
    return hasattr(type(draws), "num_draws_sampling")  # only its CmdStanMCMC has that


def read(draws: Any) -> Foreign:
    """Return the draws of a fit, a CmdStanMCMC, files, a table, a mapping or an ArviZ object."""
    refuse_localised(draws)
    if _is_cmdstanpy(draws):
        return _of_cmdstanpy(draws)
    if isinstance(draws, str | os.PathLike):
        draws = [draws]
    if (
        isinstance(draws, list | tuple)
        and draws
        and all(isinstance(p, str | os.PathLike) for p in draws)
    ):
        return _of_files(
            [path for given in draws for path in _list_files(Path(given).expanduser())]
        )
    if isinstance(draws, pd.DataFrame):
        return _of_variables(of_frame(draws))
    if isinstance(draws, xr.Dataset):
        return Foreign(_extract_arrays(draws), None, None)
    if hasattr(draws, "posterior"):
        stats = _extract_arrays(draws.sample_stats) if hasattr(draws, "sample_stats") else {}
        return Foreign(
            _extract_arrays(draws.posterior),
            stats.get("lp", stats.get("logp")),
            stats.get("diverging"),
        )
    if isinstance(draws, Mapping) and draws and not isinstance(draws, xr.DataTree):
        return _of_variables(of_mapping(draws))
    raise InputError(
        "draws must be a fit, a CmdStanMCMC, the paths of CSV files, a data frame, a mapping of "
        f"arrays, or an ArviZ object with a posterior group; got {arguments.brief(draws)}."
    )


def _of_cmdstanpy(mcmc: Any) -> Foreign:
    """Return the draws of a CmdStanMCMC, without its warm-up."""
    kept = mcmc.num_draws_sampling  # only the sampler's statistics come with any saved warm-up
    stats = {name: v[-kept:].swapaxes(0, 1) for name, v in mcmc.method_variables().items()}
    variables = {
        name: values.reshape(mcmc.chains, -1, *values.shape[1:])
        for name, values in mcmc.stan_variables().items()
        if values.size
    }
    return Foreign(variables, stats["lp__"], stats.get("divergent__"))


def _of_variables(variables: dict[str, Array]) -> Foreign:
    """Return the draws of variables that may include Stan's `lp__` and `divergent__`."""
    return Foreign(variables, variables.get("lp__"), variables.get("divergent__"))


def _read_exported_table(path: Path) -> pd.DataFrame | None:
    """Return the file's table if R or pandas wrote it, and else None.

    Such a table has a column of chains, or names such as b[1].
    """
    try:
        names = [str(c).lower() for c in pd.read_csv(path, nrows=0, comment="#").columns]
        is_exported = any("[" in k or k in ("unnamed: 0", *CHAIN_COLUMNS) for k in names)
        return pd.read_csv(path, comment="#") if is_exported else None
    except (OSError, ValueError, EOFError, zlib.error, lzma.LZMAError):  # CmdStan's reader says why
        return None


def _extract_arrays(group: Any) -> dict[str, Array]:
    """Return the variables of an xarray group that have draws, as (chain, draw, ...)."""
    variables = {
        str(name): v for name, v in group.data_vars.items() if set(SAMPLE_DIMS) <= set(v.dims)
    }
    if not variables:
        raise InputError("These draws have no variable with the dimensions chain and draw.")
    return {name: v.transpose(*SAMPLE_DIMS, ...).values for name, v in variables.items()}


def _list_files(path: Path) -> list[Path]:
    """Return the files that a path names, as a file, a folder of tables or a glob pattern."""
    if path.is_file():
        return [path]
    if path.is_dir():
        files = [file for file in path.iterdir() if file.name.lower().endswith(_TABLES)]
        files = [file for file in files if not file.name.startswith(".")]  # as macOS leaves them
    else:
        files = list(map(Path, glob.glob(str(path))))  # noqa: PTH207
    if not files:
        raise InputError(f"There are no draws at {path}.")
    return sorted(files)


def _read_chain(path: Path, file_count: int) -> dict[str, Array]:
    """Return a file's variables as (draw, ...), or none if it holds no draws."""
    if file_count > 1 and not path.stat().st_size:
        return {}
    frame = _read_exported_table(path)
    if frame is not None and "lp__" in frame:
        return {name: np.concatenate(v) for name, v in of_frame(frame).items()}
    return choice.read_draws(path)


def _read_chains(paths: list[Path]) -> dict[Path, dict[str, Array]]:
    """Return the chain in each file, passing over files with no draws and copies of others.

    A run's folder may also hold its profiles, its diagnostics, the data, or a packed copy.
    """
    chains = {path: chain for path in paths if (chain := _read_chain(path, len(paths)))}
    if not chains:
        raise InputError(
            f"{paths[0]} holds no draws of NUTS. Give the CSV files of CmdStan's method=sample as "
            "it wrote them, whose header starts with lp__. Those of ADVI, Pathfinder, Laplace or "
            "an optimiser will not do, nor a profile or a diagnostic file."
        )
    distinct: dict[Path, dict[str, Array]] = {}
    with_density = [path for path in chains if "lp__" in chains[path]]
    for path in with_density or chains:
        if not any(_are_equal(chains[path], other) for other in distinct.values()):
            distinct[path] = chains[path]
    others = [path.name for path in paths if path not in distinct]
    if others:
        progress.say(f"Passed over {', '.join(others)}: no draws, or a copy of another file's.")
    return distinct


def _are_equal(one: dict[str, Array], other: dict[str, Array]) -> bool:
    """Tell whether two chains have the same variables with the same values."""
    return one.keys() == other.keys() and all(
        np.array_equal(one[name], other[name], equal_nan=True) for name in one
    )


def _of_files(paths: list[Path]) -> Foreign:
    """Return the draws in one netCDF file, one exported table, or a file for each chain."""
    if len(paths) == 1 and paths[0].suffix.lower() == ".nc":
        try:
            tree = xr.open_datatree(paths[0])
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read {paths[0]} as a netCDF file. Save it again.") from error
        with tree:
            return read(tree)
    frame = _read_exported_table(paths[0]) if len(paths) == 1 else None
    if frame is not None:
        return read(frame)
    return _stack_chains(_read_chains(paths))


def _stack_chains(by_path: dict[Path, dict[str, Array]]) -> Foreign:
    """Return the chains of one run together, each cut to the length of the shortest."""
    paths, chains = list(by_path), list(by_path.values())
    shapes = [{name: values.shape[1:] for name, values in chain.items()} for chain in chains]
    for path, shape in zip(paths, shapes, strict=True):
        if shape != shapes[0]:
            raise InputError(
                f"{path} has other columns than {paths[0]}. Give the files of one run."
            )
    lengths = [len(next(iter(chain.values()))) for chain in chains]
    shortest = min(lengths)
    if _MAX_LENGTH_RATIO * shortest < max(lengths):
        raise InputError(
            f"{paths[lengths.index(shortest)]} has {shortest} draws, and another file "
            f"{max(lengths)}. Give the files of one run, and leave out any that was stopped early."
        )
    if shortest < max(lengths):
        progress.say(f"The chains differ in length, so the last {shortest} draws of each are used.")
    return _of_variables(
        {k: np.stack([chain[k][-shortest:] for chain in chains]) for k in chains[0]}
    )


def of_frame(frame: pd.DataFrame) -> dict[str, Array]:
    """Return each variable as (chain, draw, ...), from columns named as `b[1,2]` or `b.1.2`."""
    if "chain" in frame.index.names:
        frame = frame.reset_index()
    chain = next((frame[c] for c in frame if str(c).lower() in CHAIN_COLUMNS), None)
    codes = np.zeros(len(frame), int) if chain is None else pd.factorize(chain)[0]
    if not len(frame) or codes.min() < 0 or np.ptp(np.bincount(codes)):
        raise InputError("The table of draws must have as many rows for each chain, and some.")
    rows = np.argsort(codes, kind="stable").reshape(codes.max() + 1, -1)
    elements: dict[str, dict[tuple[int, ...], Array]] = {}
    for label, column in frame.select_dtypes(["number", "bool"]).items():
        match = _ELEMENT.fullmatch(str(label).strip())
        if match:
            index = tuple(map(int, re.findall(r"\d+", match[2] or match[3] or "")))
            elements.setdefault(match[1], {})[index] = column.to_numpy(float)[rows]
    if not elements:
        raise InputError("The table of draws has no numeric column that is named like a parameter.")
    return {name: _assemble(name, parts) for name, parts in elements.items()}


def _assemble(name: str, parts: Mapping[tuple[int, ...], Array]) -> Array:
    """Return one variable from the (chain, draw) of each element. Raise if any is missing."""
    indices = sorted(parts)
    shape = tuple(len(set(axis)) for axis in zip(*indices, strict=False))
    first, last = indices[0], indices[-1]
    is_whole = len(indices) == math.prod(shape) and len(set(map(len, indices))) == 1
    if not is_whole or set(first) - {0, 1} or tuple(np.subtract(last, first) + 1) != shape:
        raise InputError(f"The table of draws lacks some elements of {name}. Keep all its columns.")
    stacked = np.stack([parts[index] for index in indices], axis=-1)
    return stacked.reshape(*stacked.shape[:2], *shape)


def of_mapping(given: Mapping[Any, Any]) -> dict[str, Array]:
    """Return each variable as (chain, draw, ...), from arrays that may lack the chain axis."""
    try:
        arrays = {str(name): np.asarray(values, float) for name, values in given.items()}
    except (TypeError, ValueError):
        raise InputError("Each variable of the draws must be an array of numbers.") from None
    are_flat = all(values.ndim == 1 for values in arrays.values())
    if are_flat and len(set(map(len, arrays.values()))) == 1:
        return of_frame(pd.DataFrame(arrays))
    if not all(values.ndim > 1 and len(values) <= _MOST_CHAINS for values in arrays.values()):
        arrays = {name: values[None] for name, values in arrays.items()}
    shapes = {values.shape[:2] for values in arrays.values()}
    if len(shapes) != 1 or len(min(shapes)) < 2:
        raise InputError(
            "Each variable of the draws must start with the same axes: (draw) or (chain, draw)."
        )
    return arrays
