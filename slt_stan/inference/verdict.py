"""Whether a free energy can be trusted: every threshold and every warning, for every method.

A fit's own warnings are worded in `draws.diagnostics`, with thresholds from here.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from slt_stan.core import Array, bennett, mcse
from slt_stan.core.bridge import Bridged
from slt_stan.doubts import Code, Doubt, Doubts, has_code

# R-hat: of a fit's log likelihood; of a bridge's run; of a pilot, which is short; and beyond which
# more draws do not help.
FIT_R_HAT, MAX_R_HAT, PILOT_R_HAT, HOPELESS_R_HAT = 1.02, 1.05, 1.1, 1.3
# Modes that hold less than this share are weighed by themselves and added, and need no crossing.
LIGHT_SHARE = 0.02
_NOTICED_SHARE = 0.05  # that a fit may miss
MOST_MODES = 6  # that hold mass, beyond which a proposal may well lack others
# Shares of transitions that diverge: from which steps are made smaller, and from which those that
# still do are a warning. Funnels, which lose the most mass for each, have a check of their own. A
# rung does not get that check, so it is held to the first.
RETUNED_DIVERGENCES, MAX_DIVERGENCES = 0.002, 0.01
PILOT_DIVERGENCES = 0.05  # before any step is made smaller
WALLED_SHARE = 0.005  # of points just beyond the draws, at zero density. A wall biases nothing.
_MIN_COVERED = 0.15  # of the mass, that the proposal's draws must reach
_MAX_SATURATED_SHARE = 0.05  # of transitions, that stop at the tree-depth limit
MIN_OVERLAP = 0.3  # of a rung with the next
# Effective draws of the log likelihood. A rung needs fewer, as it has only a part of the error.
MIN_FIT_DRAWS, _MIN_RUNG_DRAWS = 400, 100
# Importance weights have a variance up to the first Pareto k, and a usable mean up to the second
# (Vehtari and others 2024, JMLR 25(72)).
MILD_PARETO_K, MAX_PARETO_K = 0.5, 0.7
_LARGEST_TRUSTED_ERROR = 0.25  # the MCSE is a first-order one
_LARGEST_SCATTER = 0.7  # nats between populations, beyond which their mean is biased
_MOST_UNEVEN = 30  # draws for each effective one
_APART = 4  # errors

_MORE = "Raise iter_sampling and max_draws."
_LONGER = "If there is only one mode, raise iter_warmup and iter_sampling."
_ACROSS = 'Use method="population" or, for a large model, method="ladder".'


class Run(NamedTuple):
    """A bridge, with what is known of its chains."""

    bridged: Bridged
    draws: int
    r_hat: float


class Judged(NamedTuple):
    """An estimate, with the reasons to doubt it."""

    value: float
    mcse: float
    doubts: Doubts = ()

    def less(self, other: "Judged") -> "Judged":
        error = math.hypot(self.mcse, other.mcse)
        return Judged(self.value - other.value, error, self.doubts + other.doubts)

    def pooled(self, earlier: "Judged", share: float) -> "Judged":
        error = math.hypot(share * self.mcse, (1 - share) * earlier.mcse)
        return Judged(share * self.value + (1 - share) * earlier.value, error, self.doubts)

    def doubted(self, *doubts: Doubt) -> "Judged":
        return self._replace(doubts=self.doubts + doubts)


def of_bridge(
    run: Run, inv_temp: float, funnels: Sequence[str], diverged: float = 0.0, modes: int = 1
) -> Judged:
    """The log constant at one temperature, with its doubts."""
    found, doubts = run.bridged, list(map(of_funnel, funnels))
    if run.r_hat > MAX_R_HAT:
        doubts.append(_disagreeing(run.r_hat, f"{_ACROSS} {_LONGER}"))
    if is_poor(found):
        doubts.append(
            Doubt(
                Code.POOR_OVERLAP,
                "The draws and their fitted proposal overlap poorly (it covers "
                f"{found.covered:.0%}, with Pareto k {found.pareto_k:.2f}), so the estimate may be "
                'off by more than its MCSE. Use more draws, or method="ladder".',
            )
        )
    if modes > MOST_MODES:
        doubts.append(
            Doubt(
                Code.MANY_MODES,
                f"There are at least {modes} modes, and the proposal may lack some. Order the "
                'components, or use method="ladder".',
            )
        )
    if diverged > MAX_DIVERGENCES:
        doubts.append(_diverging(diverged, 0.0))
    if inv_temp == 0:
        subject = "For the prior's constant, which cannot be read from the program"
        doubts = [doubt.about(subject) for doubt in doubts]
    elif inv_temp != 1:
        doubts = [doubt.about(f"At the fraction {inv_temp:g}") for doubt in doubts]
    return Judged(found.log_constant, found.mcse, tuple(doubts))


def _disagreeing(r_hat: float, remedy: str) -> Doubt:
    return Doubt(
        Code.CHAINS_DISAGREE,
        f"The chains disagree (R-hat {r_hat:.2f}), so they may cover only some modes or "
        f"labellings, in the wrong proportions. {remedy}",
    )


def _diverging(share: float, adapt_delta: float) -> Doubt:
    remedy = "Raise adapt_delta to 0.99, or" if adapt_delta < 0.99 else "The steps are small, so"
    return Doubt(
        Code.DIVERGENCES,
        f"{share:.1%} of NUTS transitions diverged, which can bias the estimate by more than its "
        f"MCSE. {remedy} reparameterise: declare every bound, and write a hierarchical prior in "
        "its non-centred form.",
    )


def needs_smaller_steps(diverging: Array, halvings: int) -> bool:
    """Each halving of the step size doubles the cost, so takes more divergences than the last."""
    return bool(diverging.mean() > RETUNED_DIVERGENCES * 2**halvings)


def of_modes(found: Judged) -> bool:
    """Whether its doubts say that the chains do not cross between modes."""
    return has_code(found.doubts, Code.CHAINS_DISAGREE, Code.UNVISITED_MODE)


def is_poor(found: Bridged) -> bool:
    return (
        found.covered < _MIN_COVERED
        or found.pareto_k > MAX_PARETO_K
        or found.mcse > _LARGEST_TRUSTED_ERROR
    )


def of_populations(
    inv_temps: Sequence[float], totals: Sequence[Array], funnels: Sequence[str]
) -> Judged:
    """The free energy from the rungs, with its doubts. Each row of `totals` is a population."""
    summed, misses = bennett.sum_populations(inv_temps, totals)
    doubts = [*map(of_funnel, funnels), *of_overlaps(inv_temps, summed.overlaps)]
    if (r_hat := mcse.r_hat(totals[-1])) > PILOT_R_HAT or misses.std() > _LARGEST_SCATTER:
        doubts.append(
            Doubt(
                Code.POPULATIONS_DISAGREE,
                f"Independent populations disagree: by {np.ptp(misses):.1f} nats on the free "
                f"energy, and with R-hat {r_hat:.2f} on the log likelihood. The estimate may be "
                f"off by more than its MCSE. {_MORE}",
            )
        )
    return Judged(summed.free_energy, summed.mcse, tuple(doubts))


def of_overlaps(inv_temps: Sequence[float], overlaps: Array) -> list[Doubt]:
    worst = int(overlaps.argmin())
    doubt = Doubt(
        Code.POOR_OVERLAP,
        f"The rungs at inverse temperatures {inv_temps[worst]:.3g} and {inv_temps[worst + 1]:.3g} "
        f"overlap poorly ({overlaps[worst]:.2g}), so the estimate may be off by more than its "
        "MCSE. Raise max_rungs and iter_sampling, or narrow the prior.",
    )
    return [doubt] if overlaps[worst] < MIN_OVERLAP else []


def of_ladder(doubts: Mapping[float, Sequence[Doubt]], rungs: int) -> list[Doubt]:
    """One warning from the doubts of all rungs, by inverse temperature. It quotes the worst."""
    if not doubts:
        return []
    worst = max(doubts, key=lambda inv_temp: (len(doubts[inv_temp]), inv_temp))
    return [
        Doubt(
            Code.UNSOUND_RUNGS,
            f"{len(doubts)} of {rungs} rungs are in doubt. At inverse temperature {worst:.3g}: "
            + " ".join(doubts[worst]),
        )
    ]


def of_rung(
    ranks: Array, stats: Mapping[str, Array], adapt_delta: float, is_population: bool
) -> list[Doubt]:
    """Of one rung's chains, from the ranks of their log likelihoods."""
    doubts, remedy = [], _MORE if is_population else f'Use method="population". {_LONGER}'
    if (r_hat := mcse.r_hat(ranks)) > MAX_R_HAT:
        doubts.append(_disagreeing(r_hat, remedy))
    elif (effective := min(mcse.effective_size(ranks), ranks.size)) < _MIN_RUNG_DRAWS:
        doubts.append(
            Doubt(
                Code.FEW_DRAWS,
                f"Only {effective:.0f} draws are effective, too few for an MCSE. {_MORE}",
            )
        )
    if (diverged := float(np.mean(stats.get("diverging", 0)))) > RETUNED_DIVERGENCES:
        doubts.append(_diverging(diverged, adapt_delta))
    return doubts + of_tree_depth(stats)


def of_tree_depth(stats: Mapping[str, Array]) -> list[Doubt]:
    share = np.mean(stats.get("reached_max_treedepth", 0))
    doubt = Doubt(
        Code.TREE_DEPTH,
        f"{share:.0%} of NUTS transitions stopped at the tree-depth limit, so the chains move "
        "slowly and may miss part of the posterior. Raise max_treedepth.",
    )
    return [doubt] if share > _MAX_SATURATED_SHARE else []


def of_prior(
    constant: Judged, drawn: Bridged, bridged: Judged, rungs: Judged, precision: float
) -> tuple[Judged, Judged]:
    """Reconcile the bridge, which starts from the prior's `constant`, with the rungs, which start
    from draws of the prior whose mass is `drawn`.

    Draws may miss some mass, and the rungs are then corrected. To find more shows the constant to
    be wrong, and both estimates are doubted.
    """
    found = Judged(drawn.log_constant, drawn.mcse)
    if is_below(constant, found, precision):
        return bridged.doubted(_disagreement(bridged, rungs)), rungs.doubted(
            _disagreement(rungs, bridged)
        )
    if is_below(found, constant, precision):
        rungs = Judged(
            constant.less(found).value + rungs.value,
            math.hypot(rungs.mcse, constant.less(found).mcse),
            rungs.doubts,
        )
    return bridged, rungs


def with_missed(found: Judged, log_share: float) -> Judged:
    """A log constant, with the mass of the modes that its chains never visit."""
    gain = float(np.logaddexp(0, log_share))
    whole = Judged(found.value + gain, math.hypot(found.mcse, min(gain / 3, 0.1)), found.doubts)
    doubt = Doubt(
        Code.UNVISITED_MODE,
        f"There is a mode or a labelling that these draws never visit. The estimate includes the "
        f"{gain:.1f} nats that it was roughly found to be worth, and there may be more. {_ACROSS}",
    )
    return whole.doubted(doubt) if gain > LIGHT_SHARE else whole


def of_unvisited(log_share: float) -> list[Doubt]:
    """For a fit, whose chains have missed modes with this mass over their own."""
    doubt = Doubt(
        Code.UNVISITED_MODE,
        f"The chains never visit a mode that holds about {expit(log_share):.0%} of the posterior, "
        "so every estimate from these draws may be far off. A prior that conflicts with the data "
        'is the usual cause. Pass sampler="population", which weighs separate modes.',
    )
    return [doubt] if expit(log_share) > _NOTICED_SHARE else []


def of_crossing(diverged: float) -> list[Doubt]:
    """For an estimate across modes, where this share of NUTS transitions diverged."""
    doubt = Doubt(
        Code.DIVERGENCES,
        f"{diverged:.0%} of a pilot's NUTS transitions diverged. Populations lose mass in such a "
        "posterior too, with no sign of their own, so the estimate may be some tenths of a nat too "
        "high. Reparameterise: drop redundant parameters, and put the priors on the data's scale.",
    )
    return [doubt] if diverged > PILOT_DIVERGENCES else []


def of_funnel(parameter: str) -> Doubt:
    return Doubt(
        Code.FUNNEL,
        f"The data allow the elements of {parameter} to have almost no spread, and the sampler "
        "cannot enter the neck of that funnel, so a free energy may be off by some tenths of a "
        f"nat. Write {parameter} non-centred: as a centre plus a scale times parameters whose "
        "prior is fixed.",
    )


def is_below(one: Judged, other: Judged, precision: float) -> bool:
    """Whether `one` is lower than `other` by more than their errors and the precision allow."""
    return other.value - one.value > _APART * math.hypot(one.mcse, other.mcse) + precision


def may_be_below(one: Judged, other: Judged) -> bool:
    """Enough of a sign to spend more work on."""
    return other.value - one.value > 1.5 * math.hypot(one.mcse, other.mcse)


def settled(estimates: Sequence[Judged], precision: float) -> tuple[int, Judged]:
    """The free energy to show and its place, among estimates that stand in order of preference.

    A sampler can miss mass, and cannot invent it. So of two sound ones that disagree, the lower
    is right.
    """
    places = sorted(range(len(estimates)), key=lambda k: bool(estimates[k].doubts))
    best = places[0]
    for k in places[1:]:
        is_as_sound = bool(estimates[k].doubts) <= bool(estimates[best].doubts)
        best = k if is_as_sound and is_below(estimates[k], estimates[best], precision) else best
    shown = estimates[best]
    for other in filter(lambda other: is_below(other, shown, precision), estimates):
        return best, shown.doubted(_disagreement(shown, other))
    return best, shown


def _disagreement(shown: Judged, other: Judged) -> Doubt:
    return Doubt(
        Code.ESTIMATES_DISAGREE,
        f"Two estimates disagree: {shown.value:.2f} ± {shown.mcse:.2f}, which is shown, and "
        f"{other.value:.2f} ± {other.mcse:.2f}. A mode may be missing from one of them. {_MORE}",
    )


def of_precision(error: float, precision: float, remedy: str) -> list[Doubt]:
    doubt = Doubt(
        Code.IMPRECISE,
        f"The MCSE is {error:.2g}, short of the {precision:g} asked for. {remedy}, or ask for "
        "less.",
    )
    return [doubt] if error > precision else []


def are_failing(weights: Array, is_rough: Array) -> bool:
    """A mixed model's importance weights, over their mean. Some may be only Laplace's, and some
    zero for want of a mode."""
    is_sound = max(np.mean(weights * is_rough), np.mean(is_rough & (weights == 0))) < LIGHT_SHARE
    return not (is_sound and np.mean(weights**2) < _MOST_UNEVEN)


def have_heavy_tail(weights: Array) -> bool:
    return bool(weights.max() > 0.02 * weights.sum() and mcse.pareto_k(weights) > MAX_PARETO_K)


def are_sound_weights(weights: Array, precision: float) -> bool:
    """Whether importance weights of mean 1 have a variance, and no few of them dominate.

    Uneven weights also understate their own error, so that must be well within the precision.
    """
    is_wild = weights.max() > 10 and mcse.pareto_k(weights) > MILD_PARETO_K
    is_vague = np.mean(weights**2) > 10 or mcse.standard_error(weights) > 0.6 * precision
    return not (is_wild or is_vague)
