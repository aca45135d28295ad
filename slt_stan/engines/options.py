"""cmdstanpy's sampling keywords, checked."""

import dataclasses
import json
import math
import numbers
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from slt_stan import arguments, resources
from slt_stan.core import Array
from slt_stan.results import InputError

MAX_ITERATIONS = 100_000_000
MAX_CHAINS = 1000
_MIN_DRAWS = 4  # that a chain must keep after thinning
_MAX_TREEDEPTH = 30  # the highest max_treedepth that is accepted
_MIN_SIG_FIGS, _MAX_SIG_FIGS = 10, 18  # of the numbers that CmdStan writes

NUTS_ONLY = (
    "adapt_delta",
    "adapt_engaged",
    "adapt_init_phase",
    "adapt_metric_window",
    "adapt_step_size",
    "inits",
    "inv_metric",
    "max_treedepth",
    "metric",
    "step_size",
)


@dataclasses.dataclass(frozen=True)
class Options:
    """The sampler's options, under cmdstanpy's names."""

    chains: int = 4
    parallel_chains: int | None = None
    iter_warmup: int = 1000
    iter_sampling: int = 1000
    thin: int = 1
    adapt_delta: float = 0.8
    adapt_engaged: bool = True
    adapt_init_phase: int = 75
    adapt_metric_window: int = 25
    adapt_step_size: int = 50
    inits: Any = None
    inv_metric: Any = None
    max_treedepth: int = 10
    metric: str | None = None
    step_size: Any = 1.0
    refresh: int = 100
    show_console: bool = False
    sig_figs: int = 15  # CmdStan's default of 8 is too few for a large total log likelihood
    timeout: float | None = None

    @classmethod
    def require_known(cls, given: Mapping[str, Any]) -> None:
        """Raise if a keyword is none of these options."""
        known = [field.name for field in dataclasses.fields(cls)]
        unknown = [name for name in given if name not in known]
        if unknown:
            means_inv_temp = unknown[0] in ("beta", "temperature")
            hint = " The inverse temperature is inv_temp." if means_inv_temp else ""
            raise InputError(
                f"Unknown option {unknown[0]!r}.{hint} The sampler's options are "
                f"{', '.join(known)}."
            )

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Options":
        """Return the options that these keywords give, with the defaults for any that are None."""
        cls.require_known(given)
        options = cls(**{name: value for name, value in given.items() if value is not None})
        arguments.whole("chains", options.chains, 1, MAX_CHAINS)
        arguments.whole("parallel_chains", options.parallel, 1)
        arguments.whole("thin", options.thin, 1, MAX_ITERATIONS)
        arguments.whole("iter_warmup", options.iter_warmup, 0, MAX_ITERATIONS)
        arguments.whole(
            "iter_sampling", options.iter_sampling, _MIN_DRAWS * options.thin, MAX_ITERATIONS
        )
        arguments.whole("max_treedepth", options.max_treedepth, 1, _MAX_TREEDEPTH)
        arguments.whole("sig_figs", options.sig_figs, _MIN_SIG_FIGS, _MAX_SIG_FIGS)
        arguments.whole("refresh", options.refresh, 1)
        for name in ("adapt_init_phase", "adapt_metric_window", "adapt_step_size"):
            arguments.whole(name, getattr(options, name), 0)
        if arguments.positive("adapt_delta", options.adapt_delta) >= 1:
            raise InputError(f"adapt_delta must be below 1; got {options.adapt_delta}.")
        if options.timeout is not None:
            arguments.positive("timeout", options.timeout)
        if options.metric is not None:
            arguments.one_of("metric", options.metric, ("diag_e", "dense_e", "unit_e"))
        for chain in range(options.chains):
            options.inits_of(chain)
            options.inv_metric_of(chain)
            options.step_size_of(chain)
        for name in ("adapt_engaged", "show_console"):
            arguments.flag(name, getattr(options, name))
        return options

    @property
    def parallel(self) -> int:
        """The number of chains that may run at once."""
        return resources.cores() if self.parallel_chains is None else self.parallel_chains

    @property
    def draws(self) -> int:
        """The number of draws kept from each chain."""
        return math.ceil(self.iter_sampling / self.thin)

    def inits_of(self, chain: int) -> Mapping[str, Any] | float | None:
        """Return a chain's initial values, or the radius to draw them within, or None."""
        inits = self._pick_for_chain("inits", chain)
        if isinstance(inits, numbers.Real) and not float(inits) < 0:
            return float(inits)
        if isinstance(inits, str | os.PathLike):
            inits = _read_json("inits", inits)
        if inits is None:
            return None
        if isinstance(inits, Mapping):
            return {str(name): _read_initial_value(name, value) for name, value in inits.items()}
        raise InputError("inits must be a radius, a mapping, a JSON file, or one for each chain.")

    def inv_metric_of(self, chain: int) -> Array | None:
        """Return a chain's inverse metric, as a diagonal or a matrix, or None if it has none."""
        metric = self._pick_for_chain("inv_metric", chain)
        if isinstance(metric, str | os.PathLike):
            metric = _read_json("inv_metric", metric)
        if metric is None:
            return None
        try:
            array = np.asarray(
                metric["inv_metric"] if isinstance(metric, Mapping) else metric, dtype=float
            )
            if array.ndim == 2 and np.allclose(array, array.T):
                np.linalg.cholesky(array)
            elif array.ndim != 1 or not (array > 0).all():
                raise ValueError
            wanted = "diag_e" if array.ndim == 1 else "dense_e"
            if self.metric not in (None, wanted) or not np.isfinite(array).all():
                raise ValueError
        except (KeyError, TypeError, ValueError):
            raise InputError(
                'inv_metric must be positive numbers, for metric="diag_e", or a symmetric, '
                'positive-definite matrix, for metric="dense_e". A list holds one for each chain.'
            ) from None
        return array

    def step_size_of(self, chain: int) -> float:
        """Return a chain's initial step size."""
        return arguments.positive("step_size", self._pick_for_chain("step_size", chain))

    @property
    def adapts(self) -> bool:
        """Whether there is a warm-up that tunes the sampler."""
        return bool(self.adapt_engaged and self.iter_warmup > 0)

    def _pick_for_chain(self, name: str, chain: int) -> Any:
        """Return an option's value for one chain. A list holds one value for each."""
        value = getattr(self, name)
        if not isinstance(value, list):
            return value
        if len(value) != self.chains:
            raise InputError(f"{name} has {len(value)} entries for {self.chains} chains.")
        return value[chain]


def _read_initial_value(name: object, value: Any) -> Any:
    """Return one parameter's initial value as an array, or in CmdStan's form of a tuple."""
    if isinstance(value, Mapping):  # a tuple, in CmdStan's form
        return _replace_tuples(value)
    try:
        return np.asarray(value, dtype=float)
    except (TypeError, ValueError):
        if isinstance(value, list) and all(isinstance(item, Mapping) for item in value):
            return _replace_tuples(value)
        raise InputError(f"inits[{name!r}] must be a number or an array of numbers.") from None


def _replace_tuples(value: Any) -> Any:
    """Return the value with lists for Python's tuples, which stanio would write as Stan's."""
    if isinstance(value, Mapping):
        return {key: _replace_tuples(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_tuples(item) for item in value]
    return value


def _read_json(name: str, path: str | os.PathLike[str]) -> Any:
    """Return the content of the JSON file that was given for the option `name`."""
    try:
        return json.loads(Path(path).expanduser().read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {name} from {path}: {error}") from error
