"""Measure a likelihood by summing or integrating it over the observed values of a few rows.

Let I be that integral over one value, relative to the likelihood at the data. Then 1/I is the
value's normalised density, and what the likelihood lacks of the product of those must be the same
at all parameter values. That is tried on each support and under each factor that a formula written
by hand may take for granted.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln, logsumexp

from slt_stan.core import Array, rules
from slt_stan.language import syntax
from slt_stan.program.marking import TOLERANCE
from slt_stan.program.probe import Probe

_ROUGH = 0.02  # the bound on a log integral's error, beyond which it shows nothing
SHARP = 1e-3  # and that within which a failure is the likelihood's
_MOST_ERROR = 0.01  # nats, in the constant of a whole data set
_NEAREST_BOUNDS = 2  # that are tried on each side, besides 0 and 1
_COMMONEST_VALUES = 2  # that are tried as point masses, besides the bounds
_NUDGE, _JUMP = 1e-9, 1e-4  # a share of the scale; and the change over it that is a jump, in nats


class _Effort(NamedTuple):
    """One attempt at the integrals."""

    step: float  # of the rule for real values
    reach: int  # of the rule for integers
    tries_all_bounds: bool = True
    can_refute: bool = True


_EFFORTS = (
    _Effort(1 / 12, 30, tries_all_bounds=False, can_refute=False),
    _Effort(1 / 12, 60, can_refute=False),
    _Effort(1 / 36, 400),
    _Effort(1 / 150, 2000),
)


class Factor(NamedTuple):
    """A function of an observed value alone, which a likelihood may have left out."""

    words: str
    log_at: Callable[[Array, Array | int], Array]  # of some values, and of whose values they are


class Verdict(NamedTuple):
    """What the likelihood of some rows lacks: a factor for each value, and a constant for all."""

    factor: Factor | None  # None if no factor will do
    constant: float = 0.0
    point_masses: tuple[float, ...] = ()
    tails: frozenset[str] = frozenset()  # the sides beyond which some value is scored
    is_sure: bool = True  # False if the integrals were too rough to tell


NO_FACTOR = Factor("a constant", lambda y, _: np.zeros_like(y))
_REAL_FACTORS = (
    Factor("the Jacobian of a logarithm", lambda y, _: -np.log(y)),
    Factor("the Jacobian of log1p", lambda y, _: -np.log1p(y)),
    Factor("the Jacobian of a square root", lambda y, _: -np.log(2 * np.sqrt(y))),
    Factor("the Jacobian of a logit", lambda y, _: -np.log(y * (1 - y))),
)


class Candidates(NamedTuple):
    """What is tried for a whole data set. Each bound has an element for each value."""

    lower: list[Array]
    upper: list[Array]
    factors: list[Factor]
    special: Array  # the values that may have a mass of their own
    scale: float
    observed: Array  # the values that the likelihood uses

    def without_other_bounds(self) -> "Candidates":
        """Return those of the whole line, and of the bounds 0 and 1."""
        lower, upper = (
            [bound for bound in side if np.isin(bound, [-np.inf, 0, 1, np.inf]).all()]
            for side in (self.lower, self.upper)
        )
        return self._replace(lower=lower, upper=upper)

    @classmethod
    def of(cls, probe: Probe) -> "Candidates":
        """Return the program's numbers and data that enclose the values, and what else may do."""
        values = probe.values
        used = values[probe.uses > 0]
        usual = [np.full(len(values), bound) for bound in (0.0, 1.0)]
        others = sorted(_list_numbers(probe), key=lambda bound: np.abs(bound - values).mean())

        def choose(side: int) -> list[Array]:
            def encloses(bound: Array) -> bool:
                return bool((side * (bound - values) >= 0)[probe.uses > 0].all())

            nearest = list(filter(encloses, others))[:_NEAREST_BOUNDS]
            return [np.full(len(values), side * np.inf), *filter(encloses, usual), *nearest]

        lower, upper = choose(-1), choose(1)
        distinct, counts = np.unique(used, return_counts=True)
        commonest = np.argsort(-counts, kind="stable")[:_COMMONEST_VALUES]
        special = distinct[commonest[counts[commonest] > 1]]
        factors = [NO_FACTOR, *_REAL_FACTORS]
        if probe.is_whole_number.all():
            factorial = Factor("the factorials", lambda y, _: -gammaln(y + 1))
            factors = [NO_FACTOR, factorial, *map(_make_binomial_factor, upper[1:])]
        return cls(lower, upper, factors, special, float(used.std() or 1), used)


class _Profile(NamedTuple):
    """One value's log likelihood at the nodes of a rule, less that at the value itself."""

    place: int  # among the values of the whole data set
    value: float
    rule: rules.Rule
    logs: Array  # (point, node)
    point_masses: tuple[float, ...]
    isolated: Array  # the real values at which the likelihood jumps on both sides


def integrate(
    probe: Probe, places: Array, candidates: Candidates, scanned: Array, log_lik: Array
) -> Verdict:
    """Return what `log_lik`, at each point, lacks as the log density of the `scanned` values.

    `places` says where each of the probe's values lies in the data set of the candidates.
    """
    uses = probe.uses[scanned]
    for effort in _EFFORTS:
        tried = candidates if effort.tries_all_bounds else candidates.without_other_bounds()
        scans = [_scan(probe, k, places[k], tried, effort) for k in scanned]
        verdict, error = _judge(scans, uses, tried, log_lik)
        is_sharp = error <= max(TOLERANCE, _MOST_ERROR / len(candidates.observed))
        if is_sharp if verdict.factor else verdict.is_sure and effort.can_refute:
            break
    return verdict


def are_independent(probe: Probe) -> bool:
    """Tell whether the likelihood is a product of a factor for each value."""
    values = probe.values
    shifted = np.where(probe.uses > 0, np.roll(values, 1), values)
    if probe.is_whole_number.all():
        shifted = np.where(values > 0, values - 1, 1)
    singly = np.where(np.eye(len(values), dtype=bool), shifted, values)
    observed, *changed = probe.compute_totals(np.vstack([values, singly])).T
    is_possible = np.isfinite(changed).all(axis=1)
    jointly = probe.compute_totals(np.where(is_possible, shifted, values)[None])[:, 0]
    separately = (np.array(changed)[is_possible] - observed).sum(axis=0)
    return bool(np.allclose(jointly - observed, separately, 1e-9, TOLERANCE))


def _list_numbers(probe: Probe) -> Iterator[Array]:
    """Yield each number in the program or its data, with an element for each value."""
    program = probe.runner.tempered.original
    functions = (stmt for function in program.functions for stmt in function.body or ())
    declared = [program.find_declarations("data")[name] for name in probe.observed]
    statements = [*declared, *functions, *program.block("transformed data")]
    literals = {
        float(node.text.replace("_", ""))
        for stmt in syntax.walk([*statements, *probe.runner.tempered.likelihood])
        for expr in stmt.expressions()
        for node in expr.walk()
        if node.kind == "literal" and node.text[-1].isdigit()
    }
    shapes = {probe.runner.values[name].shape for name in probe.observed}
    data = [
        array
        for name, array in probe.runner.values.items()
        if name not in (*probe.observed, probe.length_name)
        and isinstance(array, np.ndarray)
        and array.dtype.kind in "if"
        and (array.ndim == 0 or {array.shape} == shapes)
    ]
    scalars = literals | {-x for x in literals} | {float(x) for x in data if x.ndim == 0}
    numbers: list[Array | float] = [*sorted(scalars - {0, 1}), *(x for x in data if x.ndim)]
    for number in numbers:
        yield probe.lay_out([number] * len(probe.observed))


def _make_binomial_factor(trials: Array) -> Factor:
    def log_at(y: Array, whose: Array | int) -> Array:
        return np.asarray(
            gammaln(trials[whose] + 1) - gammaln(y + 1) - gammaln(trials[whose] - y + 1)
        )

    return Factor("the binomial coefficients", log_at)


def _scan(probe: Probe, k: int, place: int, candidates: Candidates, effort: _Effort) -> _Profile:
    """Return the scan of the probe's value `k`, with each point mass as one node of weight 1."""
    value, is_whole = probe.values[k], probe.is_whole_number[k]
    bounds = [bound[place] for bound in (*candidates.lower[1:], *candidates.upper[1:])]
    special = np.unique([*bounds, *candidates.special, value])
    special = special[np.isfinite(special)]

    def evaluate(nodes: Array) -> Array:
        trials = np.tile(probe.values, (1 + len(nodes), 1))
        trials[1:, k] = nodes
        totals = probe.compute_totals(trials)
        return np.asarray((totals[:, 1:] - totals[:, :1]) / probe.uses[k])

    if is_whole:
        rule = rules.over_integers(value, effort.reach)
        special = np.intersect1d(special, rule.nodes)
    else:
        rule = rules.over_line(special, candidates.scale, effort.step)
    nudges = _NUDGE * np.maximum(np.abs(special), candidates.scale) * (not is_whole)
    around = np.concatenate([special, special - nudges, special + nudges])
    logs, beside = np.split(evaluate(np.r_[rule.nodes, around]), [len(rule.nodes)], axis=1)
    at, below, above = np.split(beside, 3, axis=1)

    is_isolated = np.isfinite(at).all(axis=0)
    for near in (below, above):
        is_isolated &= ~(np.abs(near - at) <= _JUMP).all(axis=0)
    is_kept, is_mass = np.ones(len(rule.nodes), bool), is_isolated & (not is_whole)
    is_seen = np.isin(special, candidates.observed)
    for side in (-1, 1):
        limit = _find_limit(side * special, at, side * rule.nodes, logs)
        if limit is not None:
            is_kept &= side * rule.nodes < side * special[limit]
            is_mass &= side * special < side * special[limit]
            is_mass[limit] = True
            is_seen[limit] = (side * candidates.observed >= side * special[limit]).any()
    ones = np.ones(is_mass.sum())
    added = special[is_mass], ones, ones
    rule = rules.Rule(*(np.r_[part[is_kept], more] for part, more in zip(rule, added, strict=True)))
    logs = np.hstack([logs[:, is_kept], at[:, is_mass]])
    masses = tuple(special[is_mass & is_seen].tolist())
    return _Profile(place, value, rule, logs, masses, special[is_isolated & (not is_whole)])


def _find_limit(special: Array, at: Array, nodes: Array, logs: Array) -> int | None:
    """Return the lowest special value that stands for all above it, as a ceiling does.

    The likelihood is `at` at the special values, and `logs` at the nodes.
    """
    for j in np.argsort(special).tolist():
        is_level = (logs == at[:, [j]]).all(axis=0)
        is_above = nodes > special[j]
        if np.isfinite(at[:, j]).all() and is_above.any() and is_level[is_above].all():
            return None if is_level.all() else j
    return None


class _Reading(NamedTuple):
    """One way to take the scans, with what the likelihood then lacks at each point."""

    factor: Factor
    constants: Array
    error: float
    tails: frozenset[str]


def _judge(
    scans: list[_Profile], uses: Array, candidates: Candidates, log_lik: Array
) -> tuple[Verdict, float]:
    """Return the verdict on these scans, and the error of its constant for one value."""
    masses = tuple(sorted({mass for scan in scans for mass in scan.point_masses}))
    # A likelihood with no parameter is steady under any factor. The right one needs no constant.
    has_parameters = np.ptp(log_lik) > 0
    steady: list[tuple[Verdict, float]] = []
    is_sure = False
    for reading in _list_readings(scans, uses, candidates, log_lik):
        is_sure |= reading.factor is NO_FACTOR and not reading.tails and reading.error <= SHARP
        spread, constant = np.ptp(reading.constants) / uses.sum(), float(reading.constants.mean())
        slack = max(TOLERANCE, min(3 * reading.error, SHARP))
        if not (reading.error <= _ROUGH and spread <= slack):  # an empty support gives NaN
            continue
        is_whole = abs(constant) / uses.sum() <= slack
        verdict = Verdict(reading.factor, 0.0 if is_whole else constant, masses, reading.tails)
        # The points' integrals err apart, so their spread is a closer measure than the bound.
        error = 0.0 if is_whole else spread if has_parameters else reading.error
        if is_whole or has_parameters:
            return verdict, error
        steady.append((verdict, error))
    return steady[0] if steady else (Verdict(None, 0.0, masses, is_sure=is_sure), math.inf)


def _list_readings(
    scans: list[_Profile], uses: Array, candidates: Candidates, log_lik: Array
) -> Iterator[_Reading]:
    """Yield a reading for each factor, each support, and each choice of the censored values."""
    supports = itertools.product(candidates.lower, candidates.upper)
    for factor, (lower, upper) in itertools.product(candidates.factors, supports):
        ways = [
            _list_normalisers(scan, factor, lower[scan.place], upper[scan.place]) for scan in scans
        ]
        for chosen in itertools.product(*ways):
            logs, errors, sides = zip(*chosen, strict=True)
            tails = frozenset(filter(None, sides))
            yield _Reading(factor, -uses @ np.array(logs) - log_lik, max(errors), tails)


def _list_normalisers(
    scan: _Profile, factor: Factor, lower: float, upper: float
) -> list[tuple[Array, float, str]]:
    """Return the log of what the value's likelihood is divided by, its error, and any tail's side.

    A density is divided by its integral. The probability of a tail is monotone, and tends to 1.
    """
    nodes, fine, coarse = scan.rule
    is_inside = (lower <= nodes) & (nodes <= upper)
    logs = scan.logs[:, is_inside]
    is_plain = ~np.isin(nodes[is_inside], scan.point_masses)  # a point mass lacks no factor
    weighed = logs + np.where(is_plain, factor.log_at(nodes[is_inside], scan.place), 0)
    weighed[np.isnan(weighed)] = -np.inf
    integral, rough = (
        logsumexp(weighed, axis=1, b=weights[is_inside]) for weights in (fine, coarse)
    )
    error = np.abs(integral - rough).max()
    ways = [(integral, float(error), "")] if np.isfinite(error) else []
    # One value at the edge of its support makes Stan return 0 for a whole vector of tails.
    is_possible = np.isfinite(logs).all(axis=0) & ~np.isin(nodes[is_inside], scan.isolated)
    rises = np.diff(logs[:, is_possible][:, np.argsort(nodes[is_inside][is_possible])], axis=1)
    if rises.shape[1] > 1 and min(rises.max(), -rises.min()) <= TOLERANCE:
        side = "lower" if rises.sum() > 0 else "upper"
        ways.append((logs[:, is_possible].max(axis=1), 0.0, side))
    return ways
