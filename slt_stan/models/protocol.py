"""What a model must offer, and helpers that the built-in families share."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from slt_stan import arguments, resources
from slt_stan.core import Array
from slt_stan.dataset import Dataset, Table, numeric, require_finite
from slt_stan.engines.source import Source
from slt_stan.results import InputError
from slt_stan.theory import LearningCoefficient

OBSERVATION = "observation"
BLOCK_VALUES = 1_000_000

Arrays = Mapping[str, Array]
PerColumn = float | Sequence[float]
Seed = int | np.random.Generator | None


class Variable(NamedTuple):
    dims: tuple[str, ...]  # a posterior variable's dims leave out chain and draw
    values: Array


@dataclass(frozen=True)
class Program:
    """A tempered Stan program and its data, short of the inverse temperature."""

    source: Source
    data: Mapping[str, Any]
    defaults: Mapping[str, Any] = field(default_factory=dict)  # sampler options
    inits: Callable[[np.random.Generator], Mapping[str, Any]] | None = None
    whole_chain: bool = False  # it samples by itself, in generated quantities
    # The number of parameters, if the density has no jumps; their gradients then sharpen a ladder.
    smooth_dimension: int | None = None
    log_jacobian: float = 0.0  # brings the total from standardised data to the user's units
    inv_temp_name: str = "inv_temp"
    total_name: str = "total_log_lik"
    without_extras: Mapping[str, Any] = field(default_factory=dict)  # data that trim the output
    extras: tuple[str, ...] = ()  # the variables that mean nothing once it is trimmed
    explain: Callable[[str], str] = str  # rewords Stan's errors for the user


@dataclass(frozen=True)
class Problem:
    """A model bound to checked data."""

    n: int | None
    observed: Mapping[str, Variable]
    covariates: Mapping[str, Variable]
    coords: Mapping[str, Sequence[Any]]
    program: Program
    # From the program's output to the fit's variables; both start with (chain, draw).
    posterior: Callable[[Arrays], dict[str, Variable]]
    # (the fit's variables with chain and draw merged, its seed, new data or None) -> blocks of
    # (draws, some observations). None if the likelihood is not a sum over observations.
    log_lik: Callable[[Arrays, int, Dataset | None], Iterator[Array]] | None
    plain_program: Program | None = None  # for sampler="nuts", where that is not the default
    values_per_draw: int = 0
    # The rest concern users' own programs.
    why_no_n: str = ""
    why_no_log_lik: str = ""
    why_no_evidence: str = ""
    warnings: tuple[str, ...] = ()
    evidence_warnings: tuple[str, ...] = ()
    n_terms: int | None = None  # of log_lik, where that is not n
    resolved_settings: Mapping[str, Any] = field(default_factory=dict)  # that depend on the data
    # (the program's output, its totals, the seed) -> warnings. Raises if the tempering is unsound.
    verify: Callable[[Arrays, Array, int], tuple[str, ...]] | None = None
    parameter_names: tuple[str, ...] = ()  # to watch for an improper prior

    def program_for(self, sampler: str) -> Program:
        plain = arguments.one_of("sampler", sampler, ("auto", "nuts")) == "nuts"
        return self.plain_program if plain and self.plain_program else self.program


@runtime_checkable
class Model(Protocol):
    def bind(self, data: Dataset) -> Problem:
        """Check the data. Nothing compiles or samples here."""

    def settings(self) -> dict[str, Any]:
        """Keywords, fit for JSON, from which the class builds the same model again."""


@runtime_checkable
class NestedModel(Model, Protocol):
    """One size of a nested family, which gives it a theoretical λ and an sBIC."""

    @property
    def size(self) -> int: ...

    def resized(self, size: int) -> "NestedModel": ...

    def learning_coefficient(self, data: Dataset, true_size: int) -> LearningCoefficient: ...

    def n_parameters(self, data: Dataset) -> int:
        """The dimension of the model, which is what BIC charges for."""

    def maximum_log_lik(self, data: Dataset, seed: int) -> float: ...


class Simulation(NamedTuple):
    """A data set from a truth, with the true log density of each observation."""

    data: Mapping[str, Any]
    true_log_lik: Array


def generator(seed: Seed) -> np.random.Generator:
    if isinstance(seed, np.random.Generator):
        return seed
    return np.random.default_rng(arguments.seed_or_random(seed))


def generator_for(n: int, columns: int, seed: Seed) -> np.random.Generator:
    """The generator for simulating n observations, once n is known to be sound."""
    resources.require_memory(4 * arguments.whole("n", n, 1) * columns, f"n={n}", "Lower n.")
    return generator(seed)


def in_blocks(n: int, posterior: Arrays, log_lik_of: Callable[[slice], Array]) -> Iterator[Array]:
    rows = max(1, BLOCK_VALUES // len(next(iter(posterior.values()))))
    return (log_lik_of(slice(first, first + rows)) for first in range(0, n, rows))


def values_of(new_data: Dataset | None, *fitted: Table) -> list[Array]:
    """The tables' values, or those of the same variables and columns in new data."""
    if new_data is None:
        return [table.values for table in fitted]
    new = new_data.tables(*(table.name for table in fitted))
    return [table.ordered_like(old) for table, old in zip(new, fitted, strict=True)]


def normal_log_density(residual: Array, sd: Array | float) -> Array:
    density: Array = -0.5 * (residual / sd) ** 2 - np.log(np.sqrt(2 * np.pi) * sd)
    return density


def checked_array(name: str, value: Any, ndim: int) -> Array:
    array = numeric(name, value)
    if array.ndim != ndim:
        raise InputError(f"{name} must have {ndim} dimension(s); its shape is {array.shape}.")
    require_finite(name, value, array)
    return array


def checked_per_column(name: str, value: Any, *, positive: bool = True) -> PerColumn:
    """One number, or a tuple of one for each column."""
    if np.ndim(value) == 1 and len(value):
        return tuple(_checked_number(name, entry, positive) for entry in value)
    return _checked_number(name, value, positive)


def checked_prior(name: str, prior: Any, parts: str) -> tuple[PerColumn, PerColumn] | None:
    """A pair such as (mean, sd) or (shape, scale). Only a mean may be negative or zero."""
    if prior is None:
        return None
    if not isinstance(prior, tuple | list) or len(prior) != 2:
        raise InputError(f"{name} must be a pair ({parts}); got {prior!r}.")
    first, second = parts.split(", ")
    if first == "shape":
        start: PerColumn = arguments.positive(f"The shape of {name}", prior[0])
    else:
        start = checked_per_column(f"The {first} of {name}", prior[0], positive=first != "mean")
    return start, checked_per_column(f"The {second} of {name}", prior[1])


def per_column(name: str, value: PerColumn | Array, table: Table) -> Array:
    values = np.asarray(value, dtype=float)
    if values.ndim and len(values) != table.width:
        raise InputError(
            f"{name} has {len(values)} entries, but {table.name} has {table.width} columns."
        )
    return np.broadcast_to(values, table.width)


def store(model: object, **checked: Any) -> None:
    """Replace the fields of a frozen dataclass by their checked forms."""
    for name, value in checked.items():
        object.__setattr__(model, name, value)


def _checked_number(name: str, value: Any, positive: bool) -> float:
    if positive:
        return arguments.positive(name, value)
    if not isinstance(value, int | float | np.number) or not np.isfinite(value):
        raise InputError(f"{name} must be a finite number; got {value!r}.")
    return float(value)
