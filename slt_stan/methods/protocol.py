"""What a method offers to the router."""

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

from slt_stan.engines.protocol import Refused
from slt_stan.results import InputError, RunError

Work = TypeVar("Work", contravariant=True)
Result = TypeVar("Result")


class Outcome(NamedTuple, Generic[Result]):
    """What a method found. With a `shortfall`, which says why, the next method is tried too."""

    results: Sequence[Result]
    shortfall: str = ""


class Method(Protocol[Work, Result]):
    """One way to a fit or to a free energy."""

    @property
    def name(self) -> str:
        """Its name in the record of what was tried."""

    def why_not(self, work: Work, earlier: Sequence[Result]) -> str:
        """Return why it does not apply, or nothing if it does. `earlier` methods found those."""

    def run(self, work: Work, earlier: Sequence[Result]) -> Outcome[Result]:
        """Return its results, which may be none if only trying shows it to be unsuited."""


def unless_it_fails(remedy: Callable[[], Outcome[Result]]) -> Outcome[Result]:
    """Return the remedy's outcome, or an empty one if it fails, so that earlier results stand."""
    try:
        return remedy()
    except Refused:  # the whole call starts again on another engine
        raise
    except (InputError, RunError) as error:
        return Outcome([], f"it failed: {error}")
