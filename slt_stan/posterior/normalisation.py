"""What a likelihood is as a distribution of the observed values."""

from dataclasses import dataclass

from slt_stan.core import Array


@dataclass(frozen=True, kw_only=True)
class Normalisation:
    """By default, that of a likelihood that is a normalised distribution as it stands."""

    # The log of the factor that it lacks, which no parameter changes, and what that factor is.
    missing: float = 0.0
    missing_part: str = ""
    missing_by_observation: Array | None = None
    # The observed values that have a probability of their own, where the others have a density.
    point_masses: tuple[float, ...] = ()
    tails: frozenset[str] = frozenset()  # "lower" or "upper", if seen to score an observation
    # Whether it is a probability of whole numbers, where that was measured. It may be both.
    discreteness: frozenset[bool] = frozenset()
    flaw: str = ""  # why no factor makes it a distribution
    is_known: bool = True  # False if it has a flaw, or could not be measured
    # The sum of what Stan's own densities score in it, unless it has none of those.
    variate_sum: float | None = None

    def describe(self) -> tuple[str, ...]:
        """Return a note for a result that is of the likelihood as it was written."""
        if self.flaw:
            return (f"{self.flaw} Compare this only with results for the same kind of likelihood.",)
        if not self.missing_part:
            return ()
        return (
            f"This is of the likelihood as written, which lacks {self.missing_part}. That adds "
            f"{-self.missing:.2f} nats, and compare and select supply it.",
        )
