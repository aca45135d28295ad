"""The leave-one-out loss of a unit whose importance weights fall short, as a ratio of constants.

Let Z(γ) be the constant of the fit's density when the unit's likelihood has the power γ. The loss
is log Z(0) − log Z(1), and each is found by its ratio to the fit's own Z(β). Averaging that
likelihood over a fit without the unit would fail just where the weights do, from the other side.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from slt_stan import progress
from slt_stan.core import Array
from slt_stan.doubts import Code, Doubt
from slt_stan.engines.protocol import Refused
from slt_stan.groups.fading import Fading, Source, Unit
from slt_stan.groups.moving import MovableDraws
from slt_stan.inference import continuation, verdict
from slt_stan.inference.effort import Budget, Effort
from slt_stan.inference.target import make_tempered_density, thin
from slt_stan.inference.verdict import Judged
from slt_stan.results import RunError

BUDGET = 400_000  # draws for all the units of one call: some 25 default fits
SAMPLING_COST, MOVING_COST = 4000, 100  # of one unit in draws of NUTS, at the least
_MOVED_DRAWS, _FEWEST_MOVED = 100_000, 500  # for all the units together, and for each
_MOST_RUNGS = 60  # of one unit. A posterior that is improper without it would never end.
_STREAM = 23  # with the seed and the unit, it starts the random numbers
_CHECKED_DRAWS = 4
_TERM_RTOL, _TERM_ATOL = 1e-6, 1e-4  # the rounding in a difference of two log densities


class Wanted(NamedTuple):
    """A unit to be mended."""

    number: int
    has_failed: bool  # whether its weights gave no usable loss
    is_worth_draws: bool  # whether it is sampled, if the fit's draws cannot be moved


class Mended(NamedTuple):
    """A unit's loss under the posterior of all the others."""

    loss: float
    mcse: float = 0.0  # from draws of its own
    influence: Array | float = 0.0  # of each of the fit's draws, which all units share
    doubts: Sequence[Doubt] = ()


def mend(
    source: Source,
    members: Array,
    units: Sequence[Wanted],
    *,
    inv_temp: float,
    has_modes: bool,
    seed: int,
    max_draws: int,
) -> dict[int, Mended | None]:
    """Return the units' losses by their numbers, with None for each that could not be had.

    Those that `max_draws` did not reach are absent. `members` has each observation's unit.
    """
    budget = Budget(max_draws)
    density = make_tempered_density(source.target, inv_temp)
    movable = MovableDraws(density, source.draws, max(_MOVED_DRAWS // len(units), _FEWEST_MOVED))
    checked = thin(source.draws, _CHECKED_DRAWS)
    terms = np.hstack([*source.compute_terms(checked)])

    def prepare(number: int) -> tuple[list[Fading], Effort]:
        """Return the ways to the unit's two constants, and the effort that they may take."""
        unit = source.take(members == number)
        _require_its_terms(unit, checked, terms[:, members == number])
        powers = sorted({0.0, 1.0} - {inv_temp})
        fadings = [Fading(source.target, source.draws, inv_temp, unit, power) for power in powers]
        rng = np.random.default_rng([seed, _STREAM, number])
        return fadings, Effort(rng, budget, max_rungs=_MOST_RUNGS)

    results: dict[int, Mended | None] = {}
    with progress.bar("Refitting", len(units), unit="terms") as advance:
        left = []
        for unit in units:
            budget.spend(MOVING_COST)
            if mended := _move(movable, *prepare(unit.number), is_searched=unit.has_failed):
                results[unit.number] = mended
            if mended or not unit.is_worth_draws:
                advance(1)
            else:
                left.append(unit)
        if sum(unit.has_failed for unit in left) * SAMPLING_COST > budget.left:
            return results
        for number, *_ in left:
            if budget.left < SAMPLING_COST:
                break
            mended = _sample(*prepare(number), has_modes=has_modes, has_labels=source.has_labels)
            if mended or budget.left > 0:
                results[number] = mended
            advance(1)
    return results


def _require_its_terms(unit: Unit, positions: Array, terms: Array) -> None:
    """Raise unless the unit's log likelihood there is the sum of the model's own terms for it."""
    found = unit.log_lik(positions)[0]
    if not np.allclose(found, terms.sum(axis=1), rtol=_TERM_RTOL, atol=_TERM_ATOL):
        raise RunError("This model cannot be refitted without some of its observations.")


def _move(
    movable: MovableDraws, fadings: list[Fading], effort: Effort, *, is_searched: bool
) -> Mended | None:
    """Return the loss from the fit's own draws, or None if they cannot be moved to give it."""
    mended = Mended(0.0)
    for fading in fadings:
        try:
            moved = movable.move_to(fading.joint, effort.rng)
            # A unit that sways the posterior may hold it away from a mode that no draw is near.
            if not moved or (
                is_searched and not continuation.has_one_mode(fading, fading.draws, effort)
            ):
                return None
        except Refused:
            raise
        except (RunError, np.linalg.LinAlgError):
            return None
        sign = -1 if fading.power else 1
        mended = Mended(
            mended.loss + sign * moved.log_ratio,
            influence=mended.influence + sign * moved.influence,
        )
    return mended


def _sample(
    fadings: list[Fading], effort: Effort, *, has_modes: bool, has_labels: bool
) -> Mended | None:
    """Return the loss from new draws, or None if no estimate holds."""
    ratios = {fadings[0].inv_temp: continuation.LogRatio(Judged(0.0, 0.0))}
    for fading in fadings:
        try:
            ratio = continuation.estimate(
                fading, effort, has_modes=has_modes, has_labels=has_labels
            )
        except Refused:
            raise
        except (RunError, np.linalg.LinAlgError):  # as where the posterior becomes improper
            return None
        if not ratio:
            return None
        ratios[fading.power] = ratio
    loss = ratios[1.0].judged.less(ratios[0.0].judged)
    doubts = []
    if loss.doubts:
        text = "The chains of its refit disagree, so its loss may be off by more than the MCSE."
        doubts.append(Doubt(Code.CHAINS_DISAGREE, text))
    divergent_share = max(ratio.divergent_share for ratio in ratios.values())
    if divergent_share > verdict.MAX_DIVERGENCES:
        text = (
            f"{divergent_share:.0%} of the transitions of its refit diverged, even with smaller "
            "steps. Write any hierarchical prior in its non-centred form."
        )
        doubts.append(Doubt(Code.DIVERGENCES, text))
    return Mended(loss.value, loss.mcse, doubts=doubts)
