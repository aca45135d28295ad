"""What makes a ranking meaningless, and what makes one doubtful."""

import itertools
import json
import math
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from slt_stan import resources
from slt_stan.core import totals
from slt_stan.doubts import Code, Doubt
from slt_stan.draws import fits, importing
from slt_stan.engines.options import Options
from slt_stan.inference import bridge
from slt_stan.inference.target import tempered
from slt_stan.results import InputError, SltError
from slt_stan.selection.ranking import DoubtsByModel

Attributes = Mapping[Any, Mapping[Any, Any]]

_CHECKED_DRAWS, _MOST_PARAMETERS = 2000, 100


def require_same_observations(attrs: Attributes, *, needs_n: bool) -> None:
    for key, fault in (
        (
            "observed_hash",
            "describe different observed values. Their likelihoods are comparable only on the "
            "same ones",
        ),
        ("n", "have different n. Their criteria are comparable only with the same n"),
    ):
        known = {name: found[key] for name, found in attrs.items() if key in found}
        first = next(iter(known), None)
        for name, value in known.items():
            if value != known[first] and (needs_n or key != "n"):
                detail = f" (it is {known[first]} and {value})" if key == "n" else ""
                raise InputError(f"{first!r} and {name!r} {fault}{detail}.")


def require_same_fraction(attrs: Attributes) -> None:
    fractions = {name: found.get("fraction", "none") for name, found in attrs.items()}
    if len(set(fractions.values())) > 1:
        raise InputError(
            "A fractional free energy can be ranked only against others with the same fraction, "
            f"and these have {', '.join(f'{k}: {b}' for k, b in fractions.items())}."
        )


def require_same_improper(attrs: Attributes) -> None:
    if len({found.get("improper") for found in attrs.values()}) > 1:
        raise InputError(
            "A free energy under an improper prior can be ranked only against those from the same "
            "call of select."
        )


def of_observations(attrs: Attributes) -> DoubtsByModel:
    kinds = {name: found["is_discrete"] for name, found in attrs.items() if "is_discrete" in found}
    doubts = []
    if len(set(kinds.values())) > 1:
        discrete = ", ".join(str(name) for name, is_discrete in kinds.items() if is_discrete)
        doubts.append(
            Doubt(
                Code.UNLIKE_OBSERVATIONS,
                f"The likelihood of {discrete} is a probability of whole numbers, and the others' "
                "is a density, which changes with the unit. They compare only if that density is "
                "nearly flat from one whole number to the next. Otherwise integrate it over each "
                "step.",
            )
        )
    used = {found["used"] for found in attrs.values() if "used" in found}
    if len(used) > 1:
        doubts.append(
            Doubt(
                Code.UNLIKE_OBSERVATIONS,
                "These likelihoods leave out different observations, as different lags do, or "
                "weigh them differently, and the one that scores less gains by it. Give all the "
                "same observations and weights.",
            )
        )
    censored = {name: found["censored"] for name, found in attrs.items() if "censored" in found}
    parts = [text.split(":") for text in censored.values()]
    if (
        len({tuple(own[:2]) for own in parts}) > 1
        or len({"".join(own[2:]) for own in parts} - {""}) > 1
    ):
        listing = "; ".join(f"{k}: {text.partition(':')[0]}" for k, text in censored.items())
        doubts.append(
            Doubt(
                Code.UNLIKE_OBSERVATIONS,
                f"These likelihoods censor different observations, or on different sides "
                f"({listing}). They then describe different data, and this ranking means nothing. "
                "Censor the same ones in all.",
            )
        )
    return dict.fromkeys(attrs, doubts)


def of_priors(attrs: Attributes) -> DoubtsByModel:
    """A Bayes factor also measures any difference between the priors of what the models share."""
    priors = {name: json.loads(found.get("priors", "{}")) for name, found in attrs.items()}
    unlike: dict[str, dict[Hashable, str]] = {}
    for one, other in itertools.combinations(priors, 2):
        for key in sorted(priors[one].keys() & priors[other].keys()):
            if set(priors[one][key]).isdisjoint(priors[other][key]):
                unlike.setdefault(key, {}).update(
                    {k: " or ".join(priors[k][key]) for k in (one, other)}
                )
    listing = "; ".join(
        f"{key} has " + " and ".join(f"{text} in {name}" for name, text in own.items())
        for key, own in unlike.items()
    )
    note = Doubt(
        Code.UNLIKE_PRIORS,
        f"The models' shared parameters have different priors, which the Bayes factor measures "
        f"too: {listing}. Unless that is what you test, give them the same.",
    )
    return {name: [note] for own in unlike.values() for name in own}


def of_wbic(candidates: Mapping[Hashable, fits.Fit]) -> DoubtsByModel:
    """WBIC hardly charges for a wide prior. Its own draws tell roughly what the free energy is."""
    if len(candidates) < 2 or not all(map(can_be_checked, candidates.values())):
        return {}
    try:
        rough = {name: _rough_free_energy(fit) for name, fit in candidates.items()}
    except SltError as why:  # the ranking stands without the check, but must not seem checked
        doubt = Doubt(
            Code.UNCHECKED,
            f"Whether WBIC's bias could change this order could not be checked: {why}",
        )
        return dict.fromkeys(candidates, (doubt,))
    wbic = {name: -float(fit.total.mean()) for name, fit in candidates.items()}
    best = min(wbic, key=wbic.__getitem__)
    margins = {name: rough[name] - rough[best] for name in candidates}
    rivals = [
        name for name, margin in margins.items() if margin < min(1, wbic[name] - wbic[best] - 1)
    ]
    if not rivals:
        return {}
    rival = min(rivals, key=margins.__getitem__)
    doubt = Doubt(
        Code.WBIC_BIAS,
        f"WBIC's bias could well change this order. It charges little for a wide prior, and lies "
        f"roughly {rough[best] - wbic[best]:.0f} nats below the free energy of {best}, and "
        f"{rough[rival] - wbic[rival]:.0f} below that of {rival}. "
        'Ranking with criterion="free_energy" settles it.',
    )
    return dict.fromkeys([best, rival], (doubt,))


def can_be_checked(fit: fits.Fit) -> bool:
    is_own = fit.tree.attrs.get("model") == "StanModel" and "posterior" in fit.tree.children
    is_own &= fits.GROUPED not in fit.tree.attrs  # its program is not the density that was sampled
    return is_own and fit.engine == "auto" and fit.total.size >= _CHECKED_DRAWS / 4


def _rough_free_energy(fit: fits.Fit) -> float:
    """The free energy at the fit's temperature, carried on to 1 along E[nLₙ] = a + λ/β.

    NaN where it cannot be told.
    """
    posterior, beta = fit.posterior(), fit.inv_temp
    if posterior.why_no_evidence or posterior.program.why_no_target:
        return math.nan
    density = posterior.make_stan_target(posterior.program.choose("stanli").engine, Options(), 0)
    prior = density.log_prior_constant()
    if prior is None or density.whole.dimension() > _MOST_PARAMETERS:
        return math.nan
    stride = -(-fit.total.size // _CHECKED_DRAWS)
    some = fits.Fit(fit.tree.isel(draw=slice(None, None, stride), missing_dims="ignore"))
    positions = importing.positions_of(posterior, density, some.variables())
    density.calibrate(positions[:16])
    with resources.one_thread():
        by_chain = positions.reshape(*some.total.shape, -1)
        found = bridge.roughly(tempered(density, beta), by_chain, np.random.default_rng(0))
    rlct = totals.rlct_by_variance(fit.total, beta).value
    lowest = -float(fit.total.mean()) - rlct / beta
    onward = (1 - beta) * lowest - rlct * math.log(beta)
    return prior - found.log_constant + onward if found.mcse < 0.3 else math.nan
