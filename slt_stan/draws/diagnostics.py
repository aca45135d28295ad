"""Reasons to distrust a set of draws, each with what to change.

A singular model's parameters are not identified, so their R-hat would be a false alarm. The total
log likelihood is judged instead.
"""

from collections.abc import Mapping

import numpy as np

from slt_stan.core import Array, mcse
from slt_stan.doubts import Code, Doubt
from slt_stan.inference import verdict
from slt_stan.results import InputError

CAUTIOUS_DELTAS = (0.95, 0.99, 0.999)  # tried in turn on a run that diverges


def of_total(total: Array, *, across_modes: str = 'sampler="population"') -> list[Doubt]:
    """`across_modes` is the option that samples across modes, unless that was used."""
    if (r_hat := mcse.r_hat(total)) > verdict.FIT_R_HAT:
        remedy = (
            f"The posterior may have separate modes: pass {across_modes}, which weighs them. "
            "Otherwise raise iter_warmup and iter_sampling."
            if across_modes
            else "Raise iter_sampling."
        )
        return [
            Doubt(
                Code.CHAINS_DISAGREE,
                f"The chains disagree on the log likelihood (R-hat {r_hat:.2f}), so the estimate "
                f"and its MCSE are unreliable. {remedy}",
            )
        ]
    if (effective := min(mcse.effective_size(total), total.size)) < verdict.MIN_FIT_DRAWS:
        return [
            Doubt(
                Code.FEW_DRAWS,
                f"Only {effective:.0f} effective draws of the log likelihood, too few to trust the "
                f"MCSE. Raise iter_sampling until there are {verdict.MIN_FIT_DRAWS}.",
            )
        ]
    return []


def of_transitions(
    stats: Mapping[str, Array],
    adapt_delta: float,
    tolerated_share: float = 0.0,
    instead: str = "",
) -> list[Doubt]:
    """`instead` is the option that does without NUTS, where there is one."""
    found, higher = [], 0.95 if adapt_delta < 0.9 else 0.99
    remedy = (
        f"Raise adapt_delta to {higher}, or reparameterise the model."
        if adapt_delta < 0.99
        else "The steps are already small, so reparameterise the model: declare every bound, and "
        "write a hierarchical prior in its non-centred form."
    )
    remedy += f" Up to a few dozen parameters, {instead} needs neither." if instead else ""
    if "diverging" in stats and stats["diverging"].mean() > tolerated_share:
        found.append(
            Doubt(
                Code.DIVERGENCES,
                f"{stats['diverging'].sum()} of {stats['diverging'].size} NUTS transitions "
                f"diverged, which can bias the estimate by more than its MCSE. {remedy}",
            )
        )
    return found + verdict.of_tree_depth(stats)


def of_tail(values: Array, code: Code, what: str, remedy: str) -> list[Doubt]:
    if (k := mcse.pareto_k(values)) > verdict.MAX_PARETO_K:
        return [
            Doubt(
                code, f"{what} a heavy tail (Pareto k {k:.2f}), so the MCSE is too small. {remedy}"
            )
        ]
    return []


def of_foreign_log_lik(values: Array, total: Array) -> list[Doubt]:
    """Signs that axes were swapped, or that the values are losses."""
    found = []
    if values.ndim == 3 and min(values.shape[1:]) >= 4:
        swap = "The axes must be (chain, draw, observation): pass values.swapaxes(1, 2)."
        by_draw, by_observation = values.mean(axis=2), values.mean(axis=1)
        # Observations keep their own levels from chain to chain, and draws do not.
        if by_draw.var(axis=1).mean() > 2 * by_observation.var(axis=1).mean():
            if len(values) > 1 and _agreement(by_draw) > 0.95 and _agreement(by_observation) < 0.5:
                raise InputError(f"The second axis of values holds observations, not draws. {swap}")
            if len(values) == 1 and values.shape[2] > values.shape[1]:
                found.append(
                    Doubt(
                        Code.MISTAKEN_INPUT,
                        f"The second axis of values seems to hold observations. {swap}",
                    )
                )
    if mcse.varies(total):
        centred = (total - total.mean()) / np.ptp(total)
        skew = (centred**3).mean() / centred.std() ** 3
        if skew > max(0.1, 4 * np.sqrt(6 / mcse.effective_size(total))):
            found.append(
                Doubt(
                    Code.MISTAKEN_INPUT,
                    "These values have a long tail upwards, as losses and deviances do; a log "
                    "likelihood's points down. If they are losses, change their sign.",
                )
            )
    return found


def _agreement(profiles: Array) -> float:
    """The mean correlation between two chains' profiles."""
    with np.errstate(invalid="ignore", divide="ignore"):
        return float(np.nan_to_num(np.corrcoef(profiles)[np.triu_indices(len(profiles), 1)]).mean())
