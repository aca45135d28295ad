"""Measure a likelihood that is made of Stan's own densities, by putting marks in their place.

Those densities are normalised. If as many values are scored as were observed, and all else in the
likelihood is free of the parameters, then at most a Jacobian and a constant are missing.
"""

import functools
import math

import numpy as np

from slt_stan.core import Array
from slt_stan.program.probe import Probe

TOLERANCE = 1e-5  # nats for each observed value, within which two log densities are the same

_STEP = 1e-5  # of a central difference, as a share of the distance to the value's nearest edge
_SHIFT = 1e-9  # of all the values at once, as a share of the largest
_EDGES = (0.0, 1.0, -1.0)  # at which the usual transforms have their poles
_STRIDE = 11  # between the values that move at once. No usual lag is a multiple of it.
_MOST_MOVED_SINGLY = 1000
_FEWEST_FOR_SUMMARIES = 3  # unmoved terms, which show how a standardisation shifts them all


class Marks:
    """The likelihood with marks for its densities, at each of the probe's points."""

    def __init__(self, probe: Probe, term_owners: Array | None) -> None:
        """`term_owners` has the value of each pointwise term, if there is one for each."""
        self._probe, self._term_owners = probe, term_owners
        self._observed = probe.values[None]
        self._tolerance = TOLERANCE * probe.uses.sum()
        self.rest = probe.compute_totals(self._observed, "zero")[:, 0]
        self.scored = probe.compute_totals(self._observed, "size")[:, 0] - self.rest

    @functools.cached_property
    def variate_sum(self) -> float | None:
        """The sum of all that the densities score, or None unless that is one number."""
        sums = self._probe.compute_totals(self._observed, "sum")[:, 0] - self.rest
        is_fixed = self.scored.all() and np.allclose(sums, sums[0], 1e-9, self._tolerance)
        return float(sums[0]) if is_fixed else None

    @property
    def scores_each_value(self) -> bool:
        """Whether the densities score as many values as the likelihood uses."""
        return bool((np.abs(self.scored - self._probe.uses.sum()) <= self._tolerance).all())

    @property
    def scores_too_few(self) -> bool:
        """Whether the densities are all that the parameters enter, and score fewer values."""
        is_short = 0 < self.scored[0] < self._probe.uses.sum() - self._tolerance
        return bool(is_short and np.ptp(self.rest) <= self._tolerance)

    @property
    def scores_plain_values(self) -> bool:
        """Whether the densities score some values, and those move one for one with the data.

        The data move both up and down, since a value at a limit of detection may change its branch.
        """
        probe = self._probe
        if not self.scored.all() or probe.is_whole_number.all():
            return bool(self.scored.all())
        steps = _SHIFT * (np.abs(probe.values).max() or 1) * np.array([0, 1, -1])
        trials = self._observed + np.outer(steps, ~probe.is_whole_number)
        sums = self._compute_variates(trials, by_term=False)
        slopes = (sums[:, 1:] - sums[:, :1]) / steps[1:]
        return bool(np.isclose(slopes, self.scored[:, None], rtol=1e-3).any(axis=1).all())

    @property
    def adds_tails(self) -> bool:
        """Whether more tail probabilities are added than subtracted, as censoring does."""
        raised = self._probe.compute_totals(self._observed, "tails")
        return bool((raised > self._probe.compute_totals(self._observed) + 0.5).all())

    @functools.cached_property
    def log_jacobians(self) -> Array | None:
        """The log of each value's slope in what is scored for it, as (point, value).

        It is −inf where the transform is not one to one, and None if it cannot be measured.
        """
        probe = self._probe
        plain_sum = probe.uses @ np.where(probe.uses > 0, probe.values, 0)
        if self.variate_sum is not None and math.isclose(
            self.variate_sum, plain_sum, rel_tol=1e-12
        ):
            return np.zeros((len(self.rest), len(probe.values)))
        if probe.is_whole_number.any():
            return None
        slopes = self._find_slopes()
        if slopes is None:
            return None
        slopes = np.where(probe.uses > 0, slopes / probe.uses, np.nan)
        logs = np.log(np.maximum(slopes * np.sign(np.nanmedian(slopes)), 0))
        return np.where(probe.uses > 0, logs, 0)

    def _find_slopes(self) -> Array | None:
        """Return the slope of each value's variate in that value, times its uses."""
        values, owners = self._probe.values, self._term_owners
        distances = np.abs(values[:, None] - _EDGES).min(axis=1)
        steps = _STEP * np.where(distances > 0, distances, np.ptp(values) or 1)
        if owners is None:
            if len(values) > _MOST_MOVED_SINGLY:
                return None
            return self._compute_change(np.diag(steps), by_term=False) / steps
        is_moved = np.arange(len(values)) % _STRIDE == np.arange(_STRIDE)[:, None]
        changes = self._compute_change(is_moved * steps, by_term=True)
        variates = self._compute_variates(self._observed, by_term=True)[:, 0]
        slopes = np.zeros((len(changes), len(values)))
        for point, turn in np.ndindex(changes.shape[:2]):
            is_own = is_moved[turn, owners]
            own = _remove_shared_change(changes[point, turn], variates[point], ~is_own)
            slopes[point, owners[is_own]] = own[is_own]
        return np.asarray(slopes / steps)

    def _compute_change(self, moves: Array, *, by_term: bool) -> Array:
        """Return the central difference of the variates for each move, (move, value)."""
        trials = np.vstack([self._observed + moves, self._observed - moves])
        above, below = np.split(self._compute_variates(trials, by_term=by_term), 2, axis=1)
        return np.asarray((above - below) / 2)

    def _compute_variates(self, trials: Array, *, by_term: bool) -> Array:
        """Return the sum of the variates: in all, or in each term."""
        compute = self._probe.compute_terms if by_term else self._probe.compute_totals
        return np.asarray(compute(trials, "sum") - compute(trials, "zero"))


def _remove_shared_change(changes: Array, variates: Array, is_unmoved: Array) -> Array:
    """Return the changes less the shift and stretch that a new mean or sd gives to every variate.

    A user who standardises the data means those two as constants.
    """
    if is_unmoved.sum() < _FEWEST_FOR_SUMMARIES or not np.isfinite(changes + variates).all():
        return changes
    basis = np.column_stack([np.ones(len(variates)), variates])
    shared = basis @ np.linalg.lstsq(basis[is_unmoved], changes[is_unmoved])[0]
    fits = np.allclose(shared[is_unmoved], changes[is_unmoved], 1e-3, 1e-6 * np.abs(changes).max())
    return np.asarray(changes - shared) if fits else changes
