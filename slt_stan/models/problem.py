"""A model bound to its data: what was observed, what to run, and what to beware of."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

import numpy as np

from slt_stan import arguments
from slt_stan.core import Array
from slt_stan.dataset import Dataset
from slt_stan.doubts import Doubts
from slt_stan.engines import choice
from slt_stan.engines.options import Options
from slt_stan.engines.schemes import Nuts, Scheme
from slt_stan.engines.source import Source
from slt_stan.inference.job import LARGEST_DIMENSION
from slt_stan.models.batch.latent import Latent
from slt_stan.models.batch.twin import Twin
from slt_stan.results import StanError

OBSERVATION = "observation"
SAMPLERS = ("auto", "nuts", "population")

Arrays = Mapping[str, Array]


class Variable(NamedTuple):
    dims: tuple[str, ...]  # a posterior variable's dims leave out chain and draw
    values: Array


def numbered_dims(name: str, count: int) -> tuple[str, ...]:
    return tuple(f"{name}_dim_{axis}" for axis in range(count))


def stored_name(name: str) -> str:
    return f"{name}_" if name in ("chain", "draw") else name


@dataclass(frozen=True)
class Program:
    """A tempered Stan program and its data, short of the inverse temperature."""

    source: Source
    data: Mapping[str, Any]
    defaults: Mapping[str, Any] = field(default_factory=dict)  # sampler options
    inits: Callable[[np.random.Generator], Mapping[str, Any]] | None = None
    # The number of parameters, if the density has no jumps; their gradients then sharpen a ladder.
    smooth_dimension: int | None = None
    log_jacobian: float = 0.0  # brings the total from standardised data to the user's units
    inv_temp_name: str = "inv_temp"
    total_name: str = "total_log_lik"
    without_extras: Mapping[str, Any] = field(default_factory=dict)  # data that trim the output
    extras: tuple[str, ...] = ()  # the variables that mean nothing once it is trimmed
    explain: Callable[[StanError], str] = str  # rewords Stan's errors for the user
    scheme: Scheme = field(default_factory=Nuts)
    compiled: bool = False  # whether engine="auto" means CmdStan
    prior: Source | None = None  # the prior alone, on the same data
    explain_prior: Callable[[StanError], str] = str
    prior_is_guess: bool = False  # it must first be compared with `source`
    is_cut_at_zero: bool = False  # whether the data can make `source` fail at inv_temp = 0
    original: Source | None = None  # the user's own, with the same parameters, to check against

    def data_at(self, inv_temp: float) -> dict[str, Any]:
        return {**self.data, self.inv_temp_name: inv_temp}

    @property
    def trimmed(self) -> "Program":
        """Without the user's generated quantities."""
        return dataclasses.replace(self, data={**self.data, **self.without_extras})

    def choose(self, engine: str, options: Options | None = None) -> choice.Choice:
        if choice.checked(engine) == "auto" and (self.compiled or not self.scheme.has_density):
            engine = "cmdstan"
        return choice.choose(engine, self.source, self.data_at(1.0), options)


@dataclass(frozen=True)
class Observations:
    n: int | None
    observed: Mapping[str, Variable]
    covariates: Mapping[str, Variable]
    coords: Mapping[str, Sequence[Any]]


@dataclass(frozen=True)
class Computation:
    program: Program
    # From the program's output to the fit's variables; both start with (chain, draw).
    posterior: Callable[[Arrays], dict[str, Variable]]
    # (the fit's variables with chain and draw merged, its seed, new data or None) -> blocks of
    # (draws, some observations). None if the likelihood is not a sum over observations.
    log_lik: Callable[[Arrays, int, Dataset | None], Iterator[Array]] | None
    plain_program: Program | None = None  # one with a density, where `program` has none
    values_per_draw: int = 0
    # The density of `program` in NumPy, for a family whose components are exchangeable.
    twin: Twin | None = field(default=None, kw_only=True)
    # For a family with classes: the twin of the same model on other rows.
    twin_for: Callable[[Dataset], Latent] | None = field(default=None, kw_only=True)
    prefers_populations: bool = field(default=False, kw_only=True)  # to NUTS, as sampler="auto"
    # The inverse of `posterior`, to the parameters of `density_program`; the draws come first.
    parameters: Callable[[Arrays], dict[str, Array]] | None = field(default=None, kw_only=True)
    # Makes a program whose parameters are the fit's own variables, where no other's are.
    likelihood_program: Callable[[], Program] | None = field(default=None, kw_only=True)

    @property
    def has_small_twin(self) -> bool:
        """Populations fit whole covariance matrices, whose cost soon outgrows that of NUTS."""
        return self.twin is not None and self.twin.layout.dimension <= LARGEST_DIMENSION

    @property
    def twin_with_chains(self) -> Twin | None:
        return self.twin if self.twin and self.twin.has_chains else None

    @property
    def density_program(self) -> Program:
        """The one for methods that work with the density itself."""
        return self.plain_program or self.program

    def program_for(self, sampler: str, engine: str = "auto") -> Program:
        plain = arguments.one_of("sampler", sampler, SAMPLERS) != "auto" or engine == "stanli"
        return self.density_program if plain else self.program


@dataclass(frozen=True)
class Caveats:
    """These mostly concern users' own programs."""

    why_no_n: str = ""
    why_no_log_lik: str = ""
    why_no_evidence: str = ""
    warnings: Doubts = ()
    evidence_warnings: Doubts = ()
    n_terms: int | None = None  # of log_lik, where that is not n
    resolved_settings: Mapping[str, Any] = field(default_factory=dict)  # that only a fit stores
    # (the program's output, its totals, the seed) -> warnings. Raises if the tempering is unsound.
    verify: Callable[[Arrays, Array, int], Doubts] | None = None
    parameter_names: tuple[str, ...] = ()  # to watch for an improper prior
    _: KW_ONLY
    used: str = ""  # a digest of how often each observed value is scored, where that is known
    why_no_fraction: str = ""  # why not even a fractional free energy
    is_discrete: bool = False  # whether the likelihood is a probability, not a density
    # Draws of the prior, from (chain, draw) on -> nothing. Raises if they cannot stand for it.
    verify_prior: Callable[[Arrays], None] | None = None
    # (a label for each row of the data, the fit's variables) -> one for each observation.
    by_observation: Callable[[Array, Arrays], Array] | None = None
    # (which observations to leave out, a few draws of the parameters) -> the program without them.
    without: Callable[[Array, Arrays], Program] | None = None
    # Further attributes of a result, by which a ranking can tell that models are unlike.
    traits: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Problem(Caveats, Computation, Observations):
    """A model bound to checked data."""

    # Where `log_lik` and `verify` run Stan: the same problem, with those on a named engine.
    with_engine: Callable[[str], "Problem"] | None = None

    def on(self, engine: str) -> "Problem":
        return self.with_engine(engine) if self.with_engine else self
