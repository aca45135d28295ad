"""Reasons to distrust a set of draws, each with what to change.

A singular model's parameters are not identified, so their R-hat would be a false alarm. The total
log likelihood is judged instead.
"""

from collections.abc import Mapping

from slt_stan.core import Array, mcse

MAX_R_HAT = 1.02
MIN_EFFECTIVE_DRAWS = 400
MAX_PARETO_K = 0.7
MAX_SATURATED_SHARE = 0.05


def of_total(
    total: Array, *, max_r_hat: float = MAX_R_HAT, min_effective: float = MIN_EFFECTIVE_DRAWS
) -> list[str]:
    if (r_hat := mcse.r_hat(total)) > max_r_hat:
        return [
            f"The chains disagree on the log likelihood (R-hat {r_hat:.2f}), so the estimate and "
            "its MCSE are unreliable. Raise iter_warmup and iter_sampling. If that does not help, "
            "the posterior has separate modes, and chain means show which chains found which."
        ]
    if (effective := min(mcse.effective_size(total), total.size)) < min_effective:
        return [
            f"Only {effective:.0f} effective draws of the log likelihood, too few to trust the "
            f"MCSE. Raise iter_sampling until there are {min_effective:.0f}."
        ]
    return []


def of_transitions(stats: Mapping[str, Array], tolerated_share: float = 0.0) -> list[str]:
    found = []
    if "diverging" in stats and stats["diverging"].mean() > tolerated_share:
        found.append(
            f"{stats['diverging'].sum()} of {stats['diverging'].size} NUTS transitions diverged, "
            "which can bias the estimate by more than its MCSE. Raise adapt_delta towards 1, or "
            "reparameterise the model."
        )
    share = stats["reached_max_treedepth"].mean() if "reached_max_treedepth" in stats else 0
    if share > MAX_SATURATED_SHARE:
        found.append(
            f"{share:.0%} of NUTS transitions stopped at the tree-depth limit, so the chains move "
            "slowly and may miss part of the posterior. Raise max_treedepth."
        )
    return found


def of_tail(values: Array, what: str, remedy: str) -> list[str]:
    if (k := mcse.pareto_k(values)) > MAX_PARETO_K:
        return [f"{what} a heavy tail (Pareto k {k:.2f}), so the MCSE is too small. {remedy}"]
    return []
