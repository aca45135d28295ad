"""Put likelihoods on one footing: as distributions of the same values, against the same measure."""

import dataclasses
import itertools
import math
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from slt_stan.core import Array
from slt_stan.doubts import Code, Doubt, without_code
from slt_stan.estimators import Loss
from slt_stan.posterior.base import Posterior
from slt_stan.posterior.normalisation import Normalisation
from slt_stan.results import Estimate, InputError
from slt_stan.selection import comparability
from slt_stan.selection.comparability import Attributes
from slt_stan.selection.ranking import DoubtsByModel

Normalisations = Mapping[Hashable, Normalisation]


class Footing(NamedTuple):
    """What each model's likelihood lacks beside the others, and doubts about the comparison."""

    lacks: Normalisations
    doubts: DoubtsByModel

    @property
    def missing(self) -> dict[Hashable, float]:
        """The log of the factor that each one lacks."""
        return {name: each.missing for name, each in self.lacks.items()}


def find_footing(attrs: Attributes, posteriors: Mapping[Any, Posterior]) -> Footing:
    """Return the models' footing. Raise if no ranking of them has a meaning.

    A model that is not among the `posteriors` is taken to be normalised.
    """
    comparability.require_same_rows(attrs)
    whole = dict.fromkeys(attrs, Normalisation())
    keys = {posteriors[name].likelihood_key if name in posteriors else "" for name in attrs}
    # What one likelihood lacks, it lacks under all its hypotheses.
    measured = whole | {
        k: each.measure_likelihood() for k, each in posteriors.items() if len(keys) > 1
    }
    known = {name: each for name, each in measured.items() if each.is_known}
    unknown = {name: each for name, each in measured.items() if not each.is_known}
    _require_same_discreteness(measured, attrs)
    _require_same_point_masses(known)
    _require_same_censoring(measured, attrs)
    if _score_the_same(measured):
        return Footing(whole, {})
    _require_no_flaws(unknown, known)
    return Footing(measured, {name: [_doubt_unknown(each)] for name, each in unknown.items()})


def supply(
    estimate: Estimate, lack: Normalisation, share: float = 1.0, members: Array | None = None
) -> Estimate:
    """Return a criterion with this share of what its likelihood lacks, and a note of that.

    `members` has each observation's group, if the criterion is by groups.
    """
    if not lack.missing_part:
        return estimate
    added = -share * lack.missing
    note = f"The likelihood lacks {lack.missing_part}, so {added:+.2f} nats were added."
    changed = dataclasses.replace(
        estimate,
        value=estimate.value + added,
        warnings=without_code(estimate.warnings, Code.TRANSFORMED_RESPONSE),
        notes=(*(text for text in estimate.notes if text not in lack.describe()), note),
    )
    if not isinstance(changed, Loss):
        return changed
    parts = lack.missing_by_observation
    if parts is not None and members is not None and len(members) == len(parts):
        parts = np.bincount(members, parts)
    if parts is None or len(parts) != len(changed.terms):
        parts = np.full(len(changed.terms), np.nan)
    return dataclasses.replace(changed, terms=changed.terms - parts)


def _require_same_discreteness(measured: Normalisations, attrs: Attributes) -> None:
    """Raise if one likelihood is a probability, and another is a density."""
    kinds = {
        name: each.discreteness or {bool(attrs[name]["is_discrete"])}
        for name, each in measured.items()
        if "is_discrete" in attrs[name]
    }
    discrete = [name for name, kind in kinds.items() if kind == {True}]
    continuous = [name for name, kind in kinds.items() if kind == {False}]
    if discrete and continuous:
        raise InputError(
            f"{discrete[0]!r} cannot be ranked against {continuous[0]!r}. The first is a "
            "probability of whole numbers, and the second a density, which changes with the unit. "
            "Integrate that density from half below each whole number to half above it."
        )


def _score_the_same(measured: Normalisations) -> bool:
    """Tell whether all are in doubt, but are Stan's own densities of the same numbers."""
    sums = [each.variate_sum for each in measured.values() if not each.is_known]
    known_sums = [total for total in sums if total is not None]
    return len(known_sums) == len(measured) > 0 and math.isclose(min(known_sums), max(known_sums))


def _require_no_flaws(unknown: Normalisations, known: Normalisations) -> None:
    """Raise if one likelihood is no distribution, and another is or scores something else."""
    for name, each in unknown.items():
        rivals = [
            other
            for other, theirs in unknown.items()
            if other != name and None not in (each.variate_sum, theirs.variate_sum)
        ]
        if each.flaw and (known or rivals):
            raise InputError(
                f"{name!r} cannot be ranked against {[*known, *rivals][0]!r}. {each.flaw} Write "
                "every likelihood as a distribution of the same observed values."
            )


def _require_same_point_masses(known: Normalisations) -> None:
    """Raise if one model gives some observed value a probability, and another does not."""
    for name, each in known.items():
        for other, theirs in known.items():
            for value in set(each.point_masses) - set(theirs.point_masses):
                raise InputError(
                    f"{name!r} cannot be ranked against {other!r}. It puts a point mass on the "
                    f"observed value {value:g}, as a hurdle or a limit of detection does, where "
                    f"{other!r} has a density, or only that value's own probability. Such a ratio "
                    "depends on the units. Treat that value in the same way in every model."
                )


def _require_same_censoring(measured: Normalisations, attrs: Attributes) -> None:
    """Raise unless the likelihoods censor alike, whether by Stan's own tails or by hand."""
    sides = {each.tails for each in measured.values()}
    is_one_sided = sides in ({frozenset({"lower"})}, {frozenset({"upper"})})
    comparability.require_same_censoring(attrs, is_one_sided=is_one_sided)
    censoring = {name: each.tails for name, each in measured.items() if each.tails}
    for (name, tails), (other, theirs) in itertools.product(censoring.items(), measured.items()):
        is_uncensored = attrs[other].get("censored", "none" if theirs.is_known else "") == "none"
        if tails.isdisjoint(theirs.tails) and (theirs.tails or is_uncensored):
            raise InputError(
                f"{name!r} cannot be ranked against {other!r}: they censor different observations "
                "or on different sides, and so describe different data. Censor alike in all."
            )


def _doubt_unknown(normalisation: Normalisation) -> Doubt:
    lead = (
        normalisation.flaw or "Whether this likelihood has all its constants could not be measured."
    )
    return Doubt(
        Code.UNLIKE_OBSERVATIONS,
        f"{lead} The ranking holds only if every model leaves out the same factor, or none.",
    )
