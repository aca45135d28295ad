"""From the draws around a point to its coefficient, and the reasons to doubt it."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from slt_stan import formats
from slt_stan.core import Array, Measured, local, mcse
from slt_stan.doubts import Code, Doubt
from slt_stan.draws import diagnostics, fits
from slt_stan.inference import verdict
from slt_stan.local.drawing import Run
from slt_stan.local.results import LocalCoefficient
from slt_stan.local.site import Site
from slt_stan.posterior.observations import Observations, Variable, numbered_dims, stored_name
from slt_stan.results import Estimate

# A fault is named once it accounts for this share of λ.
_TELLING_SHARE = 0.25
_LEAST_DROP = 1e-3  # of the tempered loss near the point; a smaller one is never named
_ZERO_COEFFICIENT = 1e-9  # below this, only the localiser holds the draws


def measure(run: Run, observations: Observations, attrs: Mapping[str, Any]) -> LocalCoefficient:
    """Return the local learning coefficient from one run's draws, with its doubts."""
    site, draws = run.site, run.draws
    stats = dict(draws.stats)
    position, score = stats.pop("position"), stats.pop("score")
    excess = site.inv_temp * (site.log_lik - draws.total)
    pull = site.compute_pull(draws.variables)
    plain = controlled = local.moments(excess, pull)
    if site.tempered.smooth_dimension:
        controlled = local.apply_controls(plain, position, score)
    value, slope, drift = local.means(plain, controlled)
    warnings = (
        *_find_point_doubts(site, run.cloud[0], excess, value, drift),
        *diagnostics.of_total(draws.total, across_modes=""),
        *_find_transition_doubts(stats, pull, run.adapt_delta),
    )
    point = {name: values for name, values in site.point.items() if values.size}
    local_attrs = {
        "inv_temp": site.inv_temp,
        "sampler": run.sampler,
        "adapt_delta": run.adapt_delta,
        "at": json.dumps({name: values.tolist() for name, values in point.items()}),
        "llc": value.value,
        "llc_mcse": value.mcse,
        **formats.encode_doubts("warnings", warnings),
    }
    return LocalCoefficient(
        *value,
        warnings,
        "local learning coefficient",
        slope=Estimate(*slope, warnings, "local learning coefficient, slope form"),
        drift=Estimate(*drift, warnings, "its change with log gamma"),
        gamma=site.gamma,
        at=point,
        fit=_assemble_fit(run, stats, observations, {**attrs, **local_attrs}),
    )


def _find_point_doubts(
    site: Site, positions: Array, excess: Array, value: Measured, drift: Measured
) -> list[Doubt]:
    """Return one doubt if the number is not that of a minimum at this point, and else none."""
    survey = site.survey(positions)
    if survey.share_beyond:
        return [
            Doubt(
                Code.LEFT_BASIN,
                f"The chains left this point's basin: about {survey.share_beyond:.0%} of the draws "
                "lie around other minima of the loss, so the number is not this point's. Raise "
                "gamma.",
            )
        ]
    drop = site.inv_temp * (np.nanmax(site.compute_log_lik(survey.downhill)) - site.log_lik)
    drop = max(drop, -excess.min())
    above_minimum = value.value + drop
    if drop > _TELLING_SHARE * above_minimum and drop > _LEAST_DROP:
        return [
            Doubt(
                Code.NO_MINIMUM,
                f"This point is no local minimum of the loss, which is {drop / site.inv_temp:.3g} "
                f'nats lower nearby. That takes {drop:.3g} off the coefficient. Pass at="maximum" '
                "with start= this point, to measure the nearest minimum.",
            )
        ]
    depends_on_gamma = -drift.value - 2 * drift.mcse >= _TELLING_SHARE * above_minimum
    if depends_on_gamma or above_minimum < _ZERO_COEFFICIENT:
        return [
            Doubt(
                Code.STRONG_LOCALISER,
                "The localiser, not the likelihood, holds the draws, so the number depends on "
                "gamma and is too low. Lower gamma; a list of values shows where the number levels "
                "off.",
            )
        ]
    return []


def _find_transition_doubts(
    stats: Mapping[str, Array], pull: Array, adapt_delta: float
) -> list[Doubt]:
    """Return the doubts that the sampler's divergences and tree depths raise.

    Trajectories lengthen with n, and one that is cut short is slower but not biased. So the
    tree-depth limit is named only if the chains fail to cross the loss's flat directions. The
    distance from the point shows that, where the log likelihood may not.
    """
    has_mixed = (
        mcse.r_hat(pull) <= verdict.FIT_R_HAT and mcse.effective_size(pull) >= verdict.MIN_FIT_DRAWS
    )
    judged = {"diverging": stats["diverging"]} if has_mixed else stats
    return diagnostics.of_transitions(judged, adapt_delta, verdict.RETUNED_DIVERGENCES)


def _assemble_fit(
    run: Run, stats: Mapping[str, Array], observations: Observations, attrs: Mapping[str, Any]
) -> xr.DataTree:
    """Return the run's draws of the free parameters, as a fit that is marked as localised."""
    variables = {
        stored_name(name): Variable(numbered_dims(name, values.ndim - 2), values)
        for name, values in run.draws.variables.items()
        if name in run.site.free
    }
    marks = {"format_version": formats.LOCALISED_FIT, fits.LOCALISER: run.site.gamma}
    tree = fits.assemble(
        {**attrs, **marks},
        run.draws.total,
        stats=stats,
        posterior=variables,
        pointwise=None,
        observations=observations,
    )
    tree["posterior"].attrs[fits.LOCALISER] = run.site.gamma  # it may be passed on alone
    return tree
