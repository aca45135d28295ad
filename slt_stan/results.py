"""What estimators return, and what goes wrong."""

import html
import math
import re
import textwrap
from dataclasses import dataclass

NATS = "nats, summed over observations; lower is better"
PER_OBSERVATION = "nats per observation"


class SltError(Exception):
    """Base of every error that this package raises on purpose."""


class InputError(SltError, ValueError):
    """An argument, a data set or a Stan program cannot be used as it is."""


class UnsampledPrior(InputError):
    """The prior cannot be sampled, though a method that needs no draws of it may do."""


class StanError(SltError, RuntimeError):
    """Stan is missing, or failed to compile or run a program."""


class MachineError(StanError):
    """The fault lies with this machine, not with the model or the data."""


@dataclass(frozen=True, repr=False)
class Estimate:
    """A number with its Monte Carlo standard error, and any reasons to distrust both.

    The MCSE is the sampler's error alone. It leaves out the estimator's bias and the variation
    between data sets.
    """

    value: float
    mcse: float
    warnings: tuple[str, ...] = ()
    name: str = "estimate"
    scale: str = ""

    def __float__(self) -> float:
        return self.value

    def __repr__(self) -> str:
        return "\n".join([self._headline(), *map(format_warning, self.warnings)])

    def _repr_html_(self) -> str:
        return f"<p>{html.escape(self._headline())}</p>{warnings_html(self.warnings)}"

    def _headline(self) -> str:
        scale = f"; {self.scale}" if self.scale else ""
        return f"{self.name} = {with_error(self.value, self.mcse)} (MCSE{scale})"


@dataclass(frozen=True, repr=False)
class Errors:
    """The Bayes and Gibbs errors of one fit, per observation."""

    bayes: Estimate
    gibbs: Estimate

    def __repr__(self) -> str:
        lines = [self.bayes._headline(), self.gibbs._headline()]
        return "\n".join([*lines, *map(format_warning, self.warnings)])

    @property
    def warnings(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.bayes.warnings + self.gibbs.warnings))


def with_error(value: float, error: float) -> str:
    """Rounded to two digits of the error."""
    digits = min(max(1 - math.floor(math.log10(error)), 0), 10) if 0 < error < math.inf else 4
    layout = f".{digits}f" if abs(value) < 1e12 else ".2e"
    return f"{value:{layout}} ± {error:{layout}}"


def printable(name: object) -> str:
    """Return a name on one line, with a space for each character that XML or TeX cannot hold."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]", " ", str(name))


def without_maths(markup: str) -> str:
    """Return HTML in which a notebook leaves dollar signs and backslashes as they are."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{markup}</div>'


def format_warning(text: str) -> str:
    return textwrap.fill(f"Warning: {text}", 96, subsequent_indent="  ")


def warnings_html(warnings: tuple[str, ...]) -> str:
    return "".join(
        without_maths(f"<p><b>Warning:</b> {html.escape(text)}</p>") for text in warnings
    )
