"""Read posterior draws that were made elsewhere."""

import glob
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from slt_stan import arguments
from slt_stan.core import Array
from slt_stan.engines import choice
from slt_stan.fitting.fits import SAMPLE_DIMS, refuse_localised
from slt_stan.language.syntax import TypeSpec
from slt_stan.results import InputError


@dataclass(frozen=True)
class Foreign:
    """Every array starts with (chain, draw)."""

    variables: dict[str, Array]
    log_density: Array | None  # as their sampler recorded it
    diverging: Array | None


def is_draws(given: Any) -> bool:
    first = given[0] if isinstance(given, list | tuple) and given else given
    if isinstance(first, str | os.PathLike):
        return Path(first).suffix in (".csv", ".nc") or Path(first).expanduser().is_dir()
    return (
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
    if isinstance(draws, xr.Dataset):
        return Foreign(_arrays(draws), None, None)
    if hasattr(draws, "posterior"):
        stats = _arrays(draws.sample_stats) if hasattr(draws, "sample_stats") else {}
        return Foreign(
            _arrays(draws.posterior), stats.get("lp", stats.get("logp")), stats.get("diverging")
        )
    raise InputError(
        "draws must be a fit, a CmdStanMCMC, the paths of CmdStan's CSV files, or an ArviZ object "
        f"with a posterior group; got {arguments.brief(draws)}."
    )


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
    pattern = f"{glob.escape(str(path))}/*.csv" if path.is_dir() else str(path)
    if not (found := sorted(glob.glob(pattern))):  # noqa: PTH207
        raise InputError(f"There are no draws at {path}.")
    return list(map(Path, found))


def _of_files(paths: list[Path]) -> Foreign:
    if len(paths) == 1 and paths[0].suffix == ".nc":
        with xr.open_datatree(paths[0]) as tree:
            return read(tree)
    chains = [choice.read_draws(path) for path in paths]
    for path, chain in zip(paths, chains, strict=True):
        if {k: v.shape for k, v in chain.items()} != {k: v.shape for k, v in chains[0].items()}:
            raise InputError(
                f"{path} has other columns than {paths[0]}, or another number of draws. Give the "
                "files of one run."
            )
    variables = {name: np.stack([chain[name] for chain in chains]) for name in chains[0]}
    return Foreign(variables, variables.get("lp__"), variables.get("divergent__"))


def restored(values: Array, spec: TypeSpec) -> Array:
    """Files round their numbers, and a simplex must still add up to 1, to eight digits."""
    axis = -2 if spec.base == "column_stochastic_matrix" else -1
    fixes: Mapping[str, Any] = {
        "simplex": lambda: values / values.sum(axis, keepdims=True),
        "stochastic": lambda: values / values.sum(axis, keepdims=True),
        "cholesky_factor_corr": lambda: values / np.linalg.norm(values, axis=-1, keepdims=True),
        "sum_to_zero_vector": lambda: values - values.mean(axis, keepdims=True),
    }
    fixed = next((fix() for kind, fix in fixes.items() if kind in spec.base), values)
    return fixed if np.allclose(fixed, values, rtol=1e-3, atol=1e-4) else values
