"""Measure whether a user's likelihood is a normalised distribution of the observed values.

Only then can it be ranked against another. Marks settle most programs at once, and integrals over
a few rows settle those that are written by hand.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from slt_stan.core import Array
from slt_stan.posterior.normalisation import Normalisation
from slt_stan.program import integrating
from slt_stan.program.integrating import NO_FACTOR, Candidates, Verdict
from slt_stan.program.marking import TOLERANCE, Marks
from slt_stan.program.probe import Probe
from slt_stan.program.scoring import Scorer
from slt_stan.results import InputError, RunError

_POINTS = 3  # parameter values, at which the likelihood must lack the same
_SAMPLED_VALUES, _MOST_SCANNED = 3, 12  # that are integrated over at once, as a rule and at most
_MOST_LEVELS = 4  # of a predictor that may switch the likelihood, so that each gets a row
_MOST_IN_TURN = 2000  # values, each of which is integrated over if their constants differ
_HISTORIES = (13, 16)  # rows of a series, whose last is integrated over given the others

_UNKNOWN = Normalisation(is_known=False)


class _Missing(NamedTuple):
    """The log factor that each value's likelihood lacks, and what it is."""

    by_value: Array
    words: str


def measure(scorer: Scorer) -> Normalisation:
    """Return what the likelihood is as a distribution, which is measured once for each data set."""
    if scorer.findings.normalisation is None:
        try:
            with np.errstate(all="ignore"):
                scorer.findings.normalisation = _measure(scorer)
        except (RunError, InputError):  # the interpreter cannot run it with other values
            scorer.findings.normalisation = _UNKNOWN
    return scorer.findings.normalisation


def _measure(scorer: Scorer) -> Normalisation:
    probe = _make_probe(scorer)
    if not probe:
        return _UNKNOWN
    marks = Marks(probe, _find_term_owners(scorer, probe))
    missing, verdict, measures = _read_marks(probe, marks), Verdict(NO_FACTOR), frozenset[bool]()
    if not missing:
        probe = dataclasses.replace(probe, points=_draw_points(scorer))
        # A formula for counts may read them from a vector.
        if marks.scored.any() or probe.is_whole_number.any() or (probe.values % 1).any():
            missing, verdict = _integrate_given_flags(probe) or _integrate(probe)
        else:
            missing, verdict, measures = _sum_or_integrate(probe)
    is_discrete = probe.is_whole_number.all() or True in measures  # so that every value has a mass
    found = Normalisation(
        point_masses=() if is_discrete else verdict.point_masses,
        tails=verdict.tails,
        variate_sum=marks.variate_sum,
        discreteness=measures,
    )
    if missing and abs(missing.by_value.sum()) > TOLERANCE * probe.uses.sum():
        return dataclasses.replace(
            found,
            missing=float(missing.by_value.sum()),
            missing_part=missing.words,
            missing_by_observation=_gather_by_observation(scorer, probe, missing.by_value),
        )
    # Censored values that are only counted add a term which belongs to no row.
    if missing or (marks.adds_tails and marks.scores_plain_values):
        return found
    return dataclasses.replace(found, is_known=False, flaw=_explain_flaw(probe, marks, verdict))


def _make_probe(scorer: Scorer) -> Probe | None:
    """Return the probe of the whole data set, or None if it is unknown which values count."""
    runner, count = scorer.runner, scorer.count
    if not runner.can_evaluate or count.is_empty:
        return None
    points = scorer.findings.points or _draw_points(scorer)
    probe = Probe(runner, scorer.observed, {k: v[:_POINTS] for k, v in points.items()}, np.ones(0))
    size = len(probe.values)
    uses = count.repeats if count.weights is None else count.weights
    if uses is None:
        uses = np.ones(size)
    elif count.owners is not None:
        uses = np.bincount(count.owners, uses, count.row_count)
    if len(uses) != size and probe.length_name and len(uses) == probe.rows.max() + 1:
        uses = uses[probe.rows]
    return dataclasses.replace(probe, uses=uses.astype(float)) if len(uses) == size else None


def _draw_points(scorer: Scorer) -> dict[str, Array]:
    """Return a few posterior draws, under which the likelihood's mass lies near the data."""
    draws = scorer.runner.points(scorer.runner.short_chain(0).variables)
    return {name: values[:: len(values) // _POINTS][-_POINTS:] for name, values in draws.items()}


def _find_term_owners(scorer: Scorer, probe: Probe) -> Array | None:
    """Return each pointwise term's value, if there is one term for each."""
    if scorer.count.why_no_terms or sum(scorer.count.sizes) != len(probe.values):
        return None
    return scorer.find_rows(probe.points)


def _read_marks(probe: Probe, marks: Marks) -> _Missing | None:
    """Return what the marks show to be missing, or None if they leave that open."""
    if not marks.scores_each_value or marks.log_jacobians is None:
        return None
    jacobians = marks.log_jacobians * probe.uses
    missing = jacobians.sum(axis=1) - marks.rest
    tolerance = TOLERANCE * probe.uses.sum()
    if not np.ptp(missing) <= tolerance:
        return None
    if abs(marks.rest[0]) <= tolerance:
        return _Missing(jacobians[0], f"the Jacobian of its transform of {_name(probe)}")
    return _Missing(missing[0] * probe.uses / probe.uses.sum(), "a constant")


def _integrate(probe: Probe) -> tuple[_Missing | None, Verdict]:
    """Return what the integrals show to be missing, if a factor will do, and their verdict."""
    candidates = Candidates.of(probe)
    rows = _choose_rows(probe, candidates)
    sample = probe.of_rows(rows)
    if np.count_nonzero(sample.uses) > _MOST_SCANNED:
        return None, Verdict(None, is_sure=False)
    is_series = not integrating.are_independent(sample)
    if is_series:
        judged = [_judge_last_row(probe, candidates, length) for length in _HISTORIES]
    else:
        judged = [_judge_rows(probe, candidates, rows)]
    verdict, weight = judged[0]
    if not verdict.factor:
        # Fewer rows may be another model, as they are with a centred predictor.
        return None, verdict._replace(is_sure=verdict.is_sure and not is_series)
    if verdict.factor is NO_FACTOR and not verdict.constant:
        return _Missing(np.zeros(len(probe.values)), ""), verdict

    if not is_series:
        judged.append(_judge_rows(probe, candidates, _choose_other_rows(probe, rows)))
    other, other_weight = judged[1]
    is_uniform = (
        other.factor is verdict.factor
        and not (verdict.tails or other.tails)
        and abs(verdict.constant / weight - other.constant / other_weight) <= integrating.SHARP
    )
    if is_uniform:
        by_value = _spread(probe, verdict, weight, np.arange(len(probe.values)))
        return _Missing(by_value, verdict.factor.words), verdict
    missing = None if is_series else _integrate_in_turn(probe, candidates, verdict.factor)
    return missing, verdict._replace(is_sure=False)


def _integrate_given_flags(probe: Probe) -> tuple[_Missing, Verdict] | None:
    """Return what the real values lack, if the observed integers mark some of them as censored."""
    is_real = ~probe.is_whole_number
    if is_real.all() or not is_real.any():
        return None
    reals = [name for name in probe.observed if probe.runner.values[name].dtype.kind != "i"]
    missing, verdict = _integrate(
        dataclasses.replace(probe, observed=reals, uses=probe.uses[is_real])
    )
    if not (missing and verdict.tails):
        return None
    by_value = np.zeros(len(is_real))
    by_value[is_real] = missing.by_value
    return missing._replace(by_value=by_value), verdict


def _sum_or_integrate(probe: Probe) -> tuple[_Missing | None, Verdict, frozenset[bool]]:
    """Return the reading of whole numbers that holds, with whether it is discrete, or is both."""
    as_counts, summed = _integrate(dataclasses.replace(probe, takes_whole_numbers=True))
    if as_counts and summed.factor is not NO_FACTOR:
        return as_counts, summed, frozenset([True])
    as_density, integrated = _integrate(probe)
    if not as_counts:
        return as_density, integrated, frozenset()
    if not as_density:
        return as_counts, summed, frozenset([True])
    is_both = np.allclose(as_density.by_value, as_counts.by_value, 0, integrating.SHARP)
    return as_density, integrated, frozenset([False, is_both])


def _choose_rows(probe: Probe, candidates: Candidates) -> Array:
    """Return a few rows: one of each kind that the data suggest, and others evenly spread."""
    rows, is_used = probe.rows, probe.uses > 0
    used = np.unique(rows[is_used])
    kinds = [
        np.broadcast_to(array.reshape(-1)[rows], rows.shape)
        for name, array in probe.runner.values.items()
        if name not in probe.observed and np.shape(array) == (rows.max() + 1,)
    ]
    kinds += [probe.values == value for value in candidates.special]
    levels = [np.unique(kind[is_used], return_index=True)[1] for kind in kinds]
    telling = [rows[is_used][firsts] for firsts in levels if len(firsts) <= _MOST_LEVELS]
    row_size = len(rows) // (rows.max() + 1)
    spread = used[np.linspace(0, len(used) - 1, max(2, _SAMPLED_VALUES // row_size)).astype(int)]
    chosen = list(dict.fromkeys(np.concatenate([*telling, spread]).tolist()))
    most = max(1, _MOST_SCANNED // 2 // row_size)
    return np.sort(chosen[:most])


def _choose_other_rows(probe: Probe, rows: Array) -> Array:
    """Return two other rows, or these again if there are no two."""
    others = np.setdiff1d(probe.rows[probe.uses > 0], rows)
    return others[[len(others) // 3, -1]] if len(others) > 1 else rows


def _judge_rows(probe: Probe, candidates: Candidates, rows: Array) -> tuple[Verdict, float]:
    """Return the verdict on independent rows, and how many observations they count as."""
    sample, places = probe.of_rows(rows), np.flatnonzero(np.isin(probe.rows, rows))
    total = sample.compute_totals(sample.values[None])[:, 0]
    verdict = integrating.integrate(sample, places, candidates, np.flatnonzero(sample.uses), total)
    return verdict, float(sample.uses.sum())


def _judge_last_row(probe: Probe, candidates: Candidates, length: int) -> tuple[Verdict, float]:
    """Return the verdict on one value of a series, given those before it, and its weight."""
    length = min(length, len(probe.values))
    if len(probe.values) != probe.rows.max() + 1 or not probe.uses[length - 1]:
        return Verdict(None, is_sure=False), 1.0
    series, before = (probe.of_rows(np.arange(count)) for count in (length, length - 1))
    totals = [each.compute_totals(each.values[None])[:, 0] for each in (series, before)]
    last = np.array([length - 1])
    verdict = integrating.integrate(
        series, np.arange(length), candidates, last, totals[0] - totals[1]
    )
    return verdict, float(probe.uses[length - 1])


def _spread(probe: Probe, verdict: Verdict, weight: float, places: Array) -> Array:
    """Return what each of these values lacks, under a verdict on observations of this weight."""
    assert verdict.factor
    values = probe.values[places]
    factors = np.where(
        np.isin(values, verdict.point_masses), 0, verdict.factor.log_at(values, places)
    )
    each = factors + verdict.constant / weight
    return np.where(probe.uses[places] > 0, probe.uses[places] * each, 0)


def _integrate_in_turn(
    probe: Probe, candidates: Candidates, factor: integrating.Factor
) -> _Missing | None:
    """Return what each value lacks, from its own row alone. None if some row has no verdict."""
    if len(probe.values) > _MOST_IN_TURN:
        return None
    probe = dataclasses.replace(probe, points={k: v[:2] for k, v in probe.points.items()})
    by_value = np.zeros(len(probe.values))
    for row in np.unique(probe.rows[probe.uses > 0]):
        verdict, weight = _judge_rows(probe, candidates._replace(factors=[factor]), np.array([row]))
        if not verdict.factor:
            return None
        places = np.flatnonzero(probe.rows == row)
        verdict = verdict._replace(factor=NO_FACTOR) if verdict.tails else verdict
        by_value[places] = _spread(probe, verdict, weight, places)
    return _Missing(by_value, factor.words)


def _gather_by_observation(scorer: Scorer, probe: Probe, by_value: Array) -> Array | None:
    """Return each observation's part, or None if it is unknown which values are whose."""
    repeats = scorer.count.repeats
    if repeats is not None and len(repeats) == len(by_value):
        return np.repeat(by_value / np.maximum(probe.uses, 1), probe.uses.astype(int))
    if scorer.count.n == len(by_value):
        return by_value
    by_row = np.bincount(probe.rows, by_value)
    return by_row if scorer.count.n == len(by_row) else None


def _explain_flaw(probe: Probe, marks: Marks, verdict: Verdict) -> str:
    """Return why the likelihood is no distribution, or nothing if that is not sure."""
    name = _name(probe)
    is_of_summary = marks.scores_too_few or (
        marks.scores_each_value and probe.is_whole_number.all() and not np.ptp(marks.rest)
    )
    if is_of_summary and len(probe.observed) == 1:
        return (
            f"The likelihood is of a summary of {name}, such as a total or a threshold, and not of "
            "the values themselves."
        )
    if marks.scores_each_value and marks.log_jacobians is not None and marks.variate_sum is None:
        return (
            f"The likelihood is of a transform of {name} that depends on the parameters. It needs "
            "its Jacobian, which changes the posterior too."
        )
    if verdict.is_sure:
        return (
            f"The likelihood is no distribution of {name}: its total over an observation's values "
            "changes with the parameters. It may lack a term, such as the log of a scale."
        )
    return ""


def _name(probe: Probe) -> str:
    return " and ".join(probe.observed)
