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
from slt_stan.inference.target import make_tempered_density
from slt_stan.results import InputError, SltError
from slt_stan.selection.ranking import DoubtsByModel

Attributes = Mapping[Any, Mapping[Any, Any]]

# The check of WBIC's bias.
_CHECKED_DRAWS = 2000  # about the most that it uses of a fit
_MIN_DRAWS = _CHECKED_DRAWS / 4  # a shorter fit is not checked
_MAX_PARAMETERS = 100  # a larger model is not checked
_MAX_ROUGH_MCSE = 0.3  # nats, from which a rough free energy is not used
_CALIBRATION_DRAWS = 16
# Nats. A rival's free energy is within this of the best's, and nearer by this than its WBIC is.
_RIVAL_MARGIN = 1


def require_same_observations(attrs: Attributes, *, needs_n: bool) -> None:
    """Raise if the models' observed values differ, or, where `needs_n`, their n."""
    # Where we integrated out a model's latent parameters, its n counts their groups.
    needs_n &= not any(each.get(fits.GROUPED) == fits.FOUND_GROUPS for each in attrs.values())
    for key, fault in (
        (
            "observed_hash",
            "describe different observed values. Their likelihoods are comparable only on the "
            "same ones, coded alike",
        ),
        ("n", "have different n. Their criteria are comparable only with the same n"),
    ):
        known = {name: each[key] for name, each in attrs.items() if key in each}
        first = next(iter(known), None)
        for name, value in known.items():
            if value != known[first] and (needs_n or key != "n"):
                detail = f" (it is {known[first]} and {value})" if key == "n" else ""
                raise InputError(f"{first!r} and {name!r} {fault}{detail}.")


def require_same_fraction(attrs: Attributes) -> None:
    """Raise unless the free energies all have the same fraction, or all have none."""
    fractions = {name: each.get("fraction", "none") for name, each in attrs.items()}
    if len(set(fractions.values())) > 1:
        raise InputError(
            "A fractional free energy can be ranked only against others with the same fraction, "
            f"and these have {', '.join(f'{k}: {b}' for k, b in fractions.items())}."
        )


def require_same_improper(attrs: Attributes) -> None:
    """Raise unless any improper priors were confined to the same bounds in all the models."""
    if len({each.get("improper") for each in attrs.values()}) > 1:
        raise InputError(
            "A free energy under an improper prior can be ranked only against those from the same "
            "call of select."
        )


def require_same_rows(attrs: Attributes) -> None:
    """Raise if the likelihoods leave out or weigh the observations differently."""
    used = {name: each["used"] for name, each in attrs.items() if "used" in each}
    for one, other in itertools.combinations(used, 2):
        if used[one] != used[other]:
            raise InputError(
                f"{one!r} cannot be ranked against {other!r}. They leave out different "
                "observations, as different lags do, or weigh them differently, and the one that "
                "scores less would gain by it. Give all the same observations and weights."
            )


def require_same_censoring(attrs: Attributes, *, is_one_sided: bool) -> None:
    """Raise if the likelihoods differ in which observations they score by a probability.

    Unless all were measured to censor on one side, the names of their tails must agree too.
    """
    censored = {name: each["censored"] for name, each in attrs.items() if "censored" in each}
    records = [text.split(":") for text in censored.values()]
    heads = {tuple(fields[:2]) for fields in records}
    tails = {"".join(fields[2:]) for fields in records} - {""}  # a record may have none
    if len(heads) > 1 or (len(tails) > 1 and not is_one_sided):
        listing = "; ".join(f"{k}: {text.partition(':')[0]}" for k, text in censored.items())
        raise InputError(
            "These likelihoods censor different observations, or on different sides, or give "
            f"different ones a point mass, as a hurdle does ({listing}). A probability cannot be "
            "ranked against a density. Treat the same observations in that way in every model."
        )


def doubt_priors(attrs: Attributes) -> DoubtsByModel:
    """Return a doubt for the models whose shared parameters have different priors.

    A Bayes factor measures that difference too.
    """
    priors = {name: json.loads(each.get("priors", "{}")) for name, each in attrs.items()}
    unlike: dict[str, dict[Hashable, str]] = {}
    for one, other in itertools.combinations(priors, 2):
        for key in sorted(priors[one].keys() & priors[other].keys()):
            if set(priors[one][key]).isdisjoint(priors[other][key]):
                unlike.setdefault(key, {}).update(
                    {k: " or ".join(priors[k][key]) for k in (one, other)}
                )
    listing = "; ".join(
        f"{key} has " + " and ".join(f"{text} in {name}" for name, text in by_model.items())
        for key, by_model in unlike.items()
    )
    note = Doubt(
        Code.UNLIKE_PRIORS,
        f"The models' shared parameters have different priors, which the Bayes factor measures "
        f"too: {listing}. Unless that is what you test, give them the same.",
    )
    return {name: [note] for by_model in unlike.values() for name in by_model}


def doubt_wbic(
    candidates: Mapping[Hashable, fits.Fit], missing: Mapping[Hashable, float]
) -> DoubtsByModel:
    """Return a doubt for the best model and a rival, if WBIC's bias could change their order.

    WBIC hardly charges for a wide prior. Its own draws tell roughly what the free energy is.
    `missing` has the log factor that each likelihood lacks.
    """
    if len(candidates) < 2 or not all(map(can_be_checked, candidates.values())):
        return {}
    try:
        rough = {k: _estimate_rough_free_energy(fit) - missing[k] for k, fit in candidates.items()}
    except SltError as why:  # the ranking stands without the check, but must not seem checked
        doubt = Doubt(
            Code.UNCHECKED,
            f"Whether WBIC's bias could change this order could not be checked: {why}",
        )
        return dict.fromkeys(candidates, (doubt,))
    wbic = {name: -float(fit.total.mean()) - missing[name] for name, fit in candidates.items()}
    best = min(wbic, key=wbic.__getitem__)
    margins = {name: rough[name] - rough[best] for name in candidates}
    rivals = [
        name
        for name, margin in margins.items()
        if margin < min(_RIVAL_MARGIN, wbic[name] - wbic[best] - _RIVAL_MARGIN)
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
    """Tell whether WBIC's bias can be checked, which takes enough draws of a user's program."""
    if not fit.is_users_own or "posterior" not in fit.tree.children:
        return False
    if fits.GROUPED in fit.tree.attrs:  # its program is not the density that was sampled
        return False
    return fit.engine == "auto" and fit.total.size >= _MIN_DRAWS


def _estimate_rough_free_energy(fit: fits.Fit) -> float:
    """Return the free energy at the fit's temperature, carried on to 1 along E[nLₙ] = a + λ/β.

    It is NaN where it cannot be told.
    """
    posterior, beta = fit.posterior(), fit.inv_temp
    if posterior.why_no_evidence or posterior.program.why_no_target:
        return math.nan
    density = posterior.make_stan_target(posterior.program.choose("stanli").engine, Options(), 0)
    log_prior_constant = density.log_prior_constant()
    if log_prior_constant is None or density.whole.dimension() > _MAX_PARAMETERS:
        return math.nan
    stride = math.ceil(fit.total.size / _CHECKED_DRAWS)
    thinned = fits.Fit(fit.tree.isel(draw=slice(None, None, stride), missing_dims="ignore"))
    positions = importing.positions_of(posterior, density, thinned.variables())
    density.calibrate(positions[:_CALIBRATION_DRAWS])
    with resources.one_thread():
        by_chain = positions.reshape(*thinned.total.shape, -1)
        bridged = bridge.estimate_roughly(
            make_tempered_density(density, beta), by_chain, np.random.default_rng(0)
        )
    rlct = totals.rlct_by_variance(fit.total, beta).value
    lowest = -float(fit.total.mean()) - rlct / beta
    onward = (1 - beta) * lowest - rlct * math.log(beta)
    return (
        log_prior_constant - bridged.log_constant + onward
        if bridged.mcse < _MAX_ROUGH_MCSE
        else math.nan
    )
