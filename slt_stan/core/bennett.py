"""Bennett's equation, and from it the free energy of a ladder of inverse temperatures.

See Bennett 1976, J. Comput. Phys. 22, 245-268. A total of −inf, where the likelihood is zero, can
occur only at inverse temperature 0.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit

from slt_stan.core import Array
from slt_stan.core.control_variates import apply_controls
from slt_stan.core.mcse import between_chains, standard_error
from slt_stan.core.weights import ImportanceWeights

Gradients = tuple[Array, Array] | None

_TOLERANCE = 1e-8  # nats
_SOLVABLE_OVERLAP = 0.01  # below it, a Newton step divides noise by nothing
_UNKNOWN_ERROR = 1e3
_KEPT_SHARE = 0.4  # of a rung's draws that stay effective when reweighted to the next rung
# Control variates must cut an error to this share of itself, since a small gain may be luck.
_MOST_REMAINING = 0.8
_LARGEST_SHIFT = 5  # errors. If controls move a mean further, Stein's identity fails there.


@dataclass(frozen=True)
class LadderSum:
    """The free energy of a ladder, with where its error comes from."""

    free_energy: float
    rung_errors: Array  # each rung's share of the MCSE; the shares add in squares
    overlaps: Array  # of each rung with the next

    @property
    def mcse(self) -> float:
        """Return the Monte Carlo standard error of the free energy."""
        return float(np.linalg.norm(self.rung_errors))


def solve(from_lower: Array, from_upper: Array, upper_worth: float | None = None) -> float:
    """Return log(Z₁/Z₀): where each density's draws are as often taken for the other's.

    `from_lower` and `from_upper` hold log p₁ − log p₀ at draws of p₀ and of p₁. `upper_worth` is
    the effective number of the latter, if they are not independent.
    """
    worth = from_upper.size if upper_worth is None else upper_worth
    log_odds = math.log(worth / from_lower.size)

    def excess(log_ratio: float) -> float:
        up, down = mistake_chances(from_lower, from_upper, log_odds - log_ratio)
        return float(up.sum() - worth * down.mean())

    guess, reach = float(np.median(from_upper)), 1.0
    while excess(guess - reach) < 0 or excess(guess + reach) > 0:
        reach *= 4
    return float(brentq(excess, guess - reach, guess + reach, xtol=_TOLERANCE, maxiter=2000))


def mistake_chances(from_lower: Array, from_upper: Array, offset: float) -> tuple[Array, Array]:
    """Return the chance that each draw, of p₀ and of p₁, is taken for one of the other density.

    `offset` is the log ratio of their numbers of draws, less that of their constants.
    """
    return expit(from_lower + offset), expit(-from_upper - offset)


class Bridge:
    """Two neighbouring rungs, and the log ratio of their normalising constants."""

    def __init__(self, lower: Array, upper: Array, step: float) -> None:
        self._lower, self._upper = step * lower, step * upper
        self.log_ratio = solve(self._lower, self._upper)
        up, down = self._mistake_chances()
        self._slope = max(float((up * (1 - up)).sum() + (down * (1 - down)).sum()), 1e-100)
        self.overlap = self._slope * (1 / lower.size + 1 / upper.size)  # from 0 to 1

    @property
    def independent_error(self) -> float:
        """Return Bennett's own error, which holds for independent draws and little overlap."""
        return min(1 / math.sqrt(self._slope), _UNKNOWN_ERROR)

    def influences(self) -> tuple[Array, Array]:
        """Return each rung's influences on the log ratio. Their means make a Newton step."""
        up, down = self._mistake_chances()
        return up * (up.size / self._slope), -down * (down.size / self._slope)

    def _mistake_chances(self) -> tuple[Array, Array]:
        offset = math.log(self._upper.size / self._lower.size) - self.log_ratio
        return mistake_chances(self._lower, self._upper, offset)


def sum_ladder(
    inv_temps: Sequence[float], totals: Sequence[Array], gradients: Sequence[Gradients] = ()
) -> LadderSum:
    """Return F = −Σ log ratios, from each rung's log likelihoods as (chain, draw).

    `gradients` holds each rung's positions and scores, where it has them.
    """
    bridges = _join_rungs(inv_temps, totals)
    # Control variates move each ratio by about its raw error. One Newton step would leave a bias of
    # that error squared, which matters beside the much smaller error that remains.
    errors = _newton_step(bridges, gradients)
    if any(gradients):
        errors = _newton_step(bridges, gradients)
    # Where no draw could be mistaken, each has the same influence, none, and the error looks nil.
    for number, bridge in enumerate(bridges):
        if bridge.overlap <= _SOLVABLE_OVERLAP:
            errors[number] = max(errors[number], bridge.independent_error)
    free_energy = -sum(bridge.log_ratio for bridge in bridges)
    return LadderSum(free_energy, errors, np.array([bridge.overlap for bridge in bridges]))


def sum_populations(inv_temps: Sequence[float], totals: Sequence[Array]) -> tuple[LadderSum, Array]:
    """Return the sum of rungs that descend from each other row by row, and each row's error in F.

    The MCSE is raised to what the scatter of the rows implies, if that is more.
    """
    summed = sum_ladder(inv_temps, totals)
    misses = sum(
        -influence.mean(axis=1)
        for bridge in _join_rungs(inv_temps, totals)
        for influence in bridge.influences()
    )
    misses = np.asarray(misses)
    scatter = between_chains(misses[:, None])
    errors = summed.rung_errors
    if summed.mcse:
        errors = errors * max(1, scatter / summed.mcse)
    return LadderSum(summed.free_energy, errors, summed.overlaps), misses


def _join_rungs(inv_temps: Sequence[float], totals: Sequence[Array]) -> list[Bridge]:
    """Return the bridge from each rung to the next."""
    pairs = zip(itertools.pairwise(totals), np.diff(inv_temps), strict=True)
    return [Bridge(lower, upper, step) for (lower, upper), step in pairs]


def _newton_step(bridges: Sequence[Bridge], gradients: Sequence[Gradients]) -> Array:
    """Update the ratios, and return each rung's error.

    A rung enters two bridges, so its two influences add before its error is taken.
    """
    errors, moves = [], []
    from_below: Array | float = 0.0
    for bridge, controls in itertools.zip_longest([*bridges, None], gradients):
        from_above, following = bridge.influences() if bridge else (0.0, 0.0)
        both = np.stack(np.broadcast_arrays(from_below, from_above), axis=-1)
        error = standard_error(both.sum(axis=-1))
        if controls:
            sharper = apply_controls(both, *controls)
            shift = (sharper - both).sum(axis=-1).mean()
            remaining = standard_error(sharper.sum(axis=-1))
            if remaining < _MOST_REMAINING * error and abs(shift) < _LARGEST_SHIFT * error:
                both, error = sharper, remaining
        errors.append(error)
        moves.append(both.mean(axis=(0, 1)))
        from_below = following
    for bridge, (lower, upper) in zip(bridges, itertools.pairwise(moves), strict=True):
        if bridge.overlap > _SOLVABLE_OVERLAP:
            bridge.log_ratio += float(lower[1] + upper[0])
    return np.array(errors)


def next_inv_temp(total: Array, last: float, stops: Sequence[float]) -> float:
    """Return the furthest inverse temperature that keeps a fixed share of these draws effective.

    The draws are at `last`. No stop is passed, and a step is stretched a little rather than leave
    a sliver before one.
    """
    finite = total[np.isfinite(total)]
    stop = next(beta for beta in stops if beta > last)

    def surplus(log_step: float) -> float:
        weights = ImportanceWeights(math.exp(log_step) * (finite - finite.max()))
        return weights.effective_size / finite.size - _KEPT_SHARE

    longest = math.log((stop - last) / 1.3)
    if surplus(longest) >= 0:
        return stop
    shortest = math.log(0.01) - math.log(finite.max() - finite.min())
    return last + math.exp(brentq(surplus, shortest, longest, xtol=0.01))
