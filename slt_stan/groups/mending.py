"""The leave-one-out loss of a unit whose importance weights fail, as a ratio of two constants.

Let Z(γ) be the constant of the fit's density when the unit's likelihood has the power γ. The loss
is log Z(0) − log Z(1). Averaging that likelihood over a fit without the unit would fail just where
the weights do, from the other side.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from slt_stan import progress
from slt_stan.core import Array, Measured
from slt_stan.doubts import Code, Doubt
from slt_stan.groups.fading import Fading, Source, Unit
from slt_stan.inference import continuation, verdict
from slt_stan.inference.effort import Budget, Effort
from slt_stan.inference.target import thin
from slt_stan.inference.verdict import Judged
from slt_stan.results import StanError

BUDGET = 400_000  # draws for all the units of one call: some 25 default fits, and 50 usual units
LEAST_DRAWS = 4000  # that one unit takes
_MOST_RUNGS = 60  # of one unit. A posterior that is improper without it would never end.
_STREAM = 23  # with the seed and the unit, it starts the random numbers
_CHECKED_DRAWS = 4
_TERM_RTOL, _TERM_ATOL = 1e-6, 1e-4  # the rounding in a difference of two log densities


class Mended(NamedTuple):
    """A unit's loss under the posterior of all the others, with the doubts about it."""

    loss: Measured
    doubts: list[Doubt]


def mend(
    source: Source,
    members: Array,
    units: Sequence[int],
    *,
    inv_temp: float,
    has_modes: bool,
    seed: int,
    max_draws: int,
) -> list[Mended | None]:
    """Return the units' losses in order, with None for each that could not be had.

    The list stops short where `max_draws` are spent. `members` has each observation's unit.
    """
    budget = Budget(max_draws)
    results: list[Mended | None] = []
    with progress.bar("Refitting", len(units), unit="terms") as advance:
        for number in units:
            if budget.left < LEAST_DRAWS:
                break
            unit = source.take(members == number)
            _require_its_terms(source, unit, members == number)
            rng = np.random.default_rng([seed, _STREAM, number])
            effort = Effort(rng, budget, max_rungs=_MOST_RUNGS)
            mended = _estimate_loss(source, unit, inv_temp, effort, has_modes)
            if not mended and budget.left <= 0:
                break
            results.append(mended)
            advance(1)
    return results


def _require_its_terms(source: Source, unit: Unit, is_left_out: Array) -> None:
    """Raise unless the unit's log likelihood is the sum of the model's own terms for it."""
    some = thin(source.draws, _CHECKED_DRAWS)
    wanted = np.hstack([*source.compute_terms(some)])[:, is_left_out].sum(axis=1)
    if not np.allclose(unit.log_lik(some)[0], wanted, rtol=_TERM_RTOL, atol=_TERM_ATOL):
        raise StanError("This model cannot be refitted without some of its observations.")


def _estimate_loss(
    source: Source, unit: Unit, inv_temp: float, effort: Effort, has_modes: bool
) -> Mended | None:
    """Return log Z(0) − log Z(1), each by its ratio to the fit's own Z(β)."""
    ratios = {inv_temp: continuation.Ratio(Judged(0.0, 0.0))}
    for power in sorted({0.0, 1.0} - {inv_temp}):
        fading = Fading(source.target, source.draws, inv_temp, unit, power)
        try:
            ratio = continuation.estimate(
                fading, effort, has_modes=has_modes, has_labels=source.has_labels
            )
        except (StanError, np.linalg.LinAlgError):  # as where the posterior becomes improper
            return None
        if not ratio:
            return None
        ratios[power] = ratio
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
    return Mended(Measured(loss.value, loss.mcse), doubts)
