"""What an engine offers. Nothing above this package knows which one it has."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

from slt_stan.core import Array
from slt_stan.engines.options import Options
from slt_stan.engines.source import Source
from slt_stan.results import RunError

T = TypeVar("T")
Points = Mapping[str, Array]  # parameters as they are declared, each with the draws as first axis


class Refused(RunError):
    """This engine cannot run the program, though another may."""


class Miscompiled(Refused):
    """The interpreter gave a wrong density. Its optimiser is now lowered: start the job again."""


@dataclass(frozen=True)
class Chain:
    """One run of NUTS or, if not `moves`, one pass through the generated quantities."""

    data: Mapping[str, Any]
    seed: int
    stream: int  # picks an independent random stream under the seed
    options: Options
    moves: bool = True
    inits: Mapping[str, Any] | float | None = None
    step_size: float = 1.0
    inv_metric: Array | None = None
    keep_gradients: bool = False

    @property
    def metric(self) -> str:
        """The kind of metric, in CmdStan's words: as asked for, or as `inv_metric` implies."""
        dense = self.inv_metric is not None and self.inv_metric.ndim == 2
        return self.options.metric or ("dense_e" if dense else "diag_e")


@dataclass(frozen=True)
class ChainOutput:
    """The draws of one chain, and the step size and metric that its warm-up arrived at."""

    variables: dict[str, Array]  # with the sampler's own columns, under CmdStan's names
    step_size: float | None = None
    inv_metric: Array | None = None
    complaints: str = ""
    position: Array | None = None  # unconstrained, (draw, dimension)
    score: Array | None = None  # the gradient of the log density there


class Density(NamedTuple):
    """The log density, (position,), and its gradient, (position, dimension).

    Both are on the unconstrained scale: with the Jacobian, and without the constants that `~`
    drops. Where the program rejects a point, the value is −inf and the gradient zero.
    """

    value: Array
    gradient: Array


class Bound(Protocol):
    """A program with its data. A position is a row of unconstrained coordinates."""

    def dimension(self) -> int:
        """Return the number of unconstrained coordinates."""

    def density(self, positions: Array) -> Density:
        """Return the log density and its gradient at each position."""

    def density_of_points(self, points: Points) -> Density:
        """Return the same as `density`, for parameters given as they are declared."""

    def constrain(self, positions: Array) -> dict[str, Array]:
        """Return the parameters at each position."""

    def unconstrain(self, points: Points) -> Array:
        """Return the position of each point, or NaN for one that breaks its constraints."""

    def outputs(self, positions: Array) -> dict[str, Array]:
        """Return the parameters, transformed parameters and generated quantities."""

    def generate(self, points: Points) -> dict[str, Array]:
        """Return the generated quantities, or NaN where they fail."""


class Engine(Protocol):
    """A way to run programs: the interpreter or CmdStan, or a library for Python functions."""

    @property
    def name(self) -> str:
        """The name by which `engine=` asks for it."""

    def version(self) -> str:
        """Return the version of what it runs on."""

    def prepare(self, sources: Iterable[Source]) -> None:
        """Do now, side by side, what the first use of each would wait for."""

    def bind(self, source: Source, data: Mapping[str, Any], seed: int, parallel: int) -> Bound:
        """Return the program with its data, to be evaluated in at most `parallel` processes."""

    def run_chains(
        self, source: Source, chains: Sequence[Chain], reduce: Callable[[int, ChainOutput], T]
    ) -> list[T]:
        """Run the chains, and return what `reduce` makes of each one's number and output.

        `reduce` sees each chain as it ends, so that only what it keeps stays in memory.
        """
