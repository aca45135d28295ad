"""What estimators return, and what goes wrong."""

from dataclasses import dataclass, field

from slt_stan.doubts import Doubts, distinct
from slt_stan.report import Report, Reported, Section, format_with_error

NATS = "nats, summed over observations; lower is better"
PER_OBSERVATION = "nats per observation"


class SltError(Exception):
    """Base of every error that this package raises on purpose."""


class InputError(SltError, ValueError):
    """An argument, a data set or a Stan program cannot be used as it is."""


class NotANumber(InputError):
    """A cell of the data holds text, or something else that is no number."""


class UnsampledPrior(InputError):
    """The prior cannot be sampled, though a method that needs no draws of it may do."""


class Overflow(InputError):
    """A simulated data set has a value that is too large, or that has no distribution."""


class StanError(SltError, RuntimeError):
    """Stan is missing, or failed to compile or run a program."""


class RunError(StanError):
    """A program gave no result for these values. Unlike a `MachineError`, others may do."""


class NoStart(RunError):
    """Stan found no point with a density above zero at which to start a chain."""


class MachineError(StanError):
    """The fault lies with this machine, not with the model or the data."""


@dataclass(frozen=True, repr=False)
class Estimate(Reported):
    """A number with its Monte Carlo standard error, and any reasons to distrust both.

    The MCSE is the sampler's error alone. It leaves out the estimator's bias and the variation
    between data sets.
    """

    value: float
    mcse: float
    warnings: Doubts = ()
    name: str = "estimate"
    scale: str = ""
    notes: tuple[str, ...] = field(default=(), kw_only=True)  # on remedies that were applied

    def __float__(self) -> float:
        return self.value

    def __format__(self, spec: str) -> str:
        return format(self.value, spec) if spec else str(self)

    def report(self) -> Report:
        """Return one line with the number, its error and its scale, and the warnings."""
        scale = f"; {self.scale}" if self.scale else ""
        line = f"{self.name} = {format_with_error(self.value, self.mcse)} (MCSE{scale})"
        return Report([Section([line])], self.warnings, self.notes)


@dataclass(frozen=True, repr=False)
class Errors(Reported):
    """The Bayes and Gibbs errors of one fit, per observation."""

    bayes: Estimate
    gibbs: Estimate

    @property
    def warnings(self) -> Doubts:
        """Those of either error."""
        return distinct(self.bayes.warnings + self.gibbs.warnings)

    def report(self) -> Report:
        """Return a line for each error, and the warnings."""
        lines = [error.report().sections[0].as_text() for error in (self.bayes, self.gibbs)]
        notes = tuple(dict.fromkeys(self.bayes.notes + self.gibbs.notes))
        return Report([Section(lines)], self.warnings, notes)
