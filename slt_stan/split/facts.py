"""What can be known of a value without running the program, and how operations change it."""

import dataclasses
import enum
from dataclasses import dataclass

Names = frozenset[str]


class Trait(enum.Flag):
    """A flag that a value can carry: what it is, what it came from, or what its terms are."""

    NONE = 0
    COUNT = enum.auto()  # involves the number of observations
    PLAIN = enum.auto()  # observed values as they are, at most moved or shifted
    FREE = enum.auto()  # some element may depend on parameters and on nothing observed
    FIXED = enum.auto()  # some element may depend on unlisted data and on no parameter
    # What the value was computed from:
    POOLED = enum.auto()  # a summary of several observations, other than to choose a branch
    DENSITY = enum.auto()  # any density or distribution function
    LIKELIHOOD = enum.auto()  # one of an observed variate
    OF_TRANSFORM = enum.auto()  # one of a transform of an observed variate
    OF_MIXED = enum.auto()  # one of a variate that joins observed values and parameters
    OF_CENTRED = enum.auto()  # one of parameters shifted by summaries of the observed
    OF_OTHER_DATA = enum.auto()  # one of data that are not listed as observed
    OF_CONSTANT = enum.auto()  # one of a literal
    TAIL = enum.auto()  # a distribution function at a fixed point
    NORMALISED = enum.auto()  # a whole density of an observed variate, which needs no more terms
    # What one of its added terms is:
    BARE = enum.auto()  # of parameters alone, and no logarithm, as a normalising term would be
    SQUARED = enum.auto()  # a power or a norm of parameters alone
    WEIGHTED = enum.auto()  # a likelihood times unlisted data


OF_A_TERM = Trait.BARE | Trait.SQUARED | Trait.WEIGHTED


@dataclass(frozen=True)
class Facts:
    """What a value depends on, and its traits."""

    observed: Names = frozenset()  # the observed variables that it depends on directly
    summarised: Names = frozenset()  # those it depends on through a mean, a sum or the like
    parameters: Names = frozenset()
    data: Names = frozenset()  # other data
    priors: Names = frozenset()  # parameters whose density it includes
    loose: Names = frozenset()  # parameters in added terms that involve nothing observed
    offsets: Names = frozenset()  # other data that were added to a parameter, or taken from one
    traits: Trait = Trait.NONE

    def __or__(self, other: "Facts") -> "Facts":
        """Return the facts of either value, or of a container of both."""
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Facts(*(left | right for left, right in pairs))

    @property
    def sources(self) -> Names:
        """The observed variables that it depends on, directly or through a summary."""
        return self.observed | self.summarised

    def has(self, traits: Trait) -> bool:
        """Tell whether it has any of these traits."""
        return bool(self.traits & traits)

    def plus(self, traits: Trait) -> "Facts":
        """Return a copy with these traits too."""
        return dataclasses.replace(self, traits=self.traits | traits)

    def minus(self, traits: Trait) -> "Facts":
        """Return a copy without these traits."""
        return dataclasses.replace(self, traits=self.traits & ~traits)

    def as_control(self) -> "Facts":
        """Return what the value passes on by choosing a branch or an element."""
        return Facts(self.observed, self.summarised, self.parameters)

    def summary(self, is_pooled: bool = True) -> "Facts":
        """Return the facts after a reduction. Terms with parameters are no summary of the data."""
        if self.parameters:
            return self
        result = dataclasses.replace(self, observed=frozenset(), summarised=self.sources)
        result = result.minus(Trait.PLAIN)
        return result.plus(Trait.POOLED) if is_pooled and self.sources else result


def of_any(*operands: Facts) -> Facts:
    """Return the facts of any one of the operands, or of a container of them all."""
    result = Facts()
    for operand in operands:
        result |= operand
    return result


def of_sum(*operands: Facts) -> Facts:
    """Return the facts of a sum.

    A term that is observed throughout, or free throughout, reaches every element of it.
    """
    result = of_any(*operands)
    if any(operand.parameters and not operand.has(Trait.FIXED) for operand in operands):
        result = result.minus(Trait.FIXED)
    if any(operand.sources and not operand.has(Trait.FREE) for operand in operands):
        return result.minus(Trait.FREE)
    return result


def of_function(*operands: Facts) -> Facts:
    """Return the facts of any function of the operands that has no rule of its own."""
    result = of_sum(*operands).minus(Trait.PLAIN | Trait.WEIGHTED)
    if result.sources:
        result = result.minus(OF_A_TERM)
    elif result.parameters:
        result = result.plus(Trait.BARE)
    return dataclasses.replace(result, loose=frozenset() if result.sources else result.parameters)


def of_density(variate: Facts, *arguments: Facts, cumulative: bool) -> Facts:
    """Return the facts of a log density or, if `cumulative`, of a distribution function."""
    result = of_function(variate, *arguments).plus(Trait.DENSITY).minus(OF_A_TERM)
    if variate.sources:
        if variate.has(Trait.FREE):
            return result.plus(Trait.NONE if cumulative else Trait.OF_MIXED)
        if variate.parameters and not variate.observed:
            return result.plus(Trait.OF_CENTRED)
        changed = Trait.NONE if cumulative or variate.has(Trait.PLAIN) else Trait.OF_TRANSFORM
        whole = Trait.NONE if cumulative else Trait.NORMALISED
        return result.plus(Trait.LIKELIHOOD | changed | whole)
    if variate.parameters and variate.has(Trait.FIXED) and not cumulative:
        return result.plus(Trait.OF_OTHER_DATA)  # data whose missing values are parameters
    if variate.parameters:
        if cumulative:  # a distribution function of a parameter is a link, not a prior
            return result
        return dataclasses.replace(result, priors=result.priors | variate.parameters)
    if not result.parameters:
        return result
    if cumulative:  # in a sum with the likelihood, this is its truncation
        return dataclasses.replace(result, loose=frozenset()).plus(Trait.TAIL)
    return result.plus(Trait.OF_OTHER_DATA if variate.data else Trait.OF_CONSTANT)
