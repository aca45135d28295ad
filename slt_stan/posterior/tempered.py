"""A Stan program that takes the inverse temperature as data."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from slt_stan.core import Array
from slt_stan.engines import choice
from slt_stan.engines.options import Options
from slt_stan.engines.schemes import Nuts, Scheme
from slt_stan.engines.source import Source
from slt_stan.language.syntax import Namer
from slt_stan.language.tokens import tokenize
from slt_stan.results import InputError, RunError
from slt_stan.split import localiser


class Localised(NamedTuple):
    """A program whose prior is replaced by a pull towards a point. It serves every point and γ."""

    source: Source
    make_data: Callable[[Mapping[str, Array], float], dict[str, Any]]  # from the point and γ
    # From draws of whole parameters to those that the program declares, which may be parts.
    to_declared: Callable[[Mapping[str, Array]], dict[str, Array]]


@dataclass(frozen=True)
class TemperedProgram:
    """A program with all its data but the inverse temperature, and how it is best run."""

    source: Source
    data: Mapping[str, Any]
    defaults: Mapping[str, Any] = field(default_factory=dict)  # sampler options
    inits: Callable[[np.random.Generator], Mapping[str, Any]] | None = None
    # The number of parameters, if the density has no jumps; their gradients then sharpen a ladder.
    smooth_dimension: int | None = None
    log_jacobian: float = 0.0  # brings the total from standardised data to the user's units
    inv_temp_name: str = "inv_temp"
    total_name: str = "total_log_lik"  # empty if no total is to be read
    without_extras: Mapping[str, Any] = field(default_factory=dict)  # data that trim the output
    extras: tuple[str, ...] = ()  # the variables that mean nothing once it is trimmed
    explain: Callable[[RunError], str] = str  # rewords Stan's errors for the user
    scheme: Scheme = field(default_factory=Nuts)
    compiled: bool = False  # whether engine="auto" means CmdStan
    prior: Source | None = None  # the prior alone, on the same data
    explain_prior: Callable[[RunError], str] = str
    prior_is_guess: bool = False  # it must first be compared with `source`
    is_cut_at_zero: bool = False  # whether the data can make `source` fail at inv_temp = 0
    original: Source | None = None  # the user's own, with the same parameters, to check against

    def data_at(self, inv_temp: float) -> dict[str, Any]:
        """Return all the program's data at this inverse temperature."""
        return {**self.data, self.inv_temp_name: inv_temp}

    @property
    def trimmed(self) -> "TemperedProgram":
        """The same program without the user's generated quantities."""
        return dataclasses.replace(self, data={**self.data, **self.without_extras})

    def complete_options(self, given: Mapping[str, Any]) -> Options:
        """Return the checked sampler options, with the program's defaults for those not given."""
        given = {name: value for name, value in given.items() if value is not None}
        options = Options.of({**self.defaults, **given})
        self.scheme.refuse_foreign(given)
        return options

    def choose(self, engine: str, options: Options | None = None) -> choice.Choice:
        """Return the engine that is to run the program, given the one that was asked for."""
        if choice.check_name(engine) == "auto" and (self.compiled or not self.scheme.has_density):
            engine = "cmdstan"
        return choice.choose(engine, self.source, self.data_at(1.0), options)

    @property
    def chains_at_once(self) -> int:
        """So many chains take hardly longer than one."""
        return 1

    def localise(self, free: Mapping[str, Array]) -> Localised:
        """Return the program with a localiser. `free` has a mask of each parameter that moves."""
        fresh = Namer(token.text for token in tokenize(self.source.text, self.source.name))
        switches = {k: v for k, v in self.data.items() if isinstance(v, int) and v == 0}
        names = self.inv_temp_name, self.total_name
        written = localiser.localise(self.source.parse(), fresh, switches, *names, free)
        source = self.source.rewritten(written.program)
        if written.parts and choice.complaint(source.text):
            raise InputError(
                f"only frees a part of {' and '.join(written.parts)}, whose bounds differ between "
                "its elements, or which bounds another parameter. Free it whole."
            )
        return Localised(source, written.data, written.to_declared)

    @property
    def why_no_target(self) -> str:
        """Why its density cannot be evaluated at positions of our choice. Empty if it can."""
        for name, declaration in self.source.parse().find_declarations("parameters").items():
            kind = declaration.type
            if kind and (kind.members or kind.base.startswith(("complex", "unit_vector"))):
                return f"{name} is a tuple, complex or a unit vector"
        if not self.scheme.has_density:
            return "its program has no density"
        fault = choice.interpreter_fault()
        return f"the interpreter is needed, and {fault}" if fault else ""

    def require_target(self, purpose: str) -> None:
        """Raise unless its density can be evaluated. `purpose` names what needs that."""
        if self.why_no_target:
            raise InputError(
                f"{purpose} cannot be used for {self.source.name}: {self.why_no_target}. NUTS and "
                'method="ladder" can.'
            )
