"""Take posterior draws that were made elsewhere, once it is clear that they are this model's."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from slt_stan import progress
from slt_stan.core import Array
from slt_stan.draws import fits, foreign, rounding, stationarity
from slt_stan.inference.target import Points
from slt_stan.posterior.base import Posterior
from slt_stan.posterior.target import StanTarget
from slt_stan.results import InputError

FEWEST_DRAWS = 200
_FEWEST_PER_CHAIN = 20
_MIN_SOUND_SHARE = 0.99  # of the draws, that must lie strictly within their parameters' bounds
_CHECKED_DRAWS, _JITTERED_DRAWS = 4000, 200
_HARMLESS_NOISE = 0.05  # nats; a posterior's variance is then about 1% too large in one direction
_REFRESHMENTS = 2
# Draws too doubtful to trust and too good to refuse are moved; so are this share of true ones.
_DOUBTED, _REFRESHMENTS_IN_DOUBT = 0.02, 5
_OTHER = "Give the program and the data that they were sampled with."


@dataclass(frozen=True)
class Imported:
    """Draws that have passed the checks, with their sampler's statistics."""

    positions: Array  # (chain, draw, dimension)
    stats: dict[str, Array]


def take_positions(
    posterior: Posterior, target: StanTarget, draws: Any, given: foreign.Foreign
) -> Imported:
    """Return the positions of `draws`, read as `given`. Raise unless they are this posterior's."""
    is_slt_fit = isinstance(draws, xr.DataTree) and "model" in draws.attrs
    if is_slt_fit:
        _require_same_attributes(fits.describe(posterior, 0), draws.attrs)
    chains, length = next(iter(given.variables.values())).shape[:2]
    if chains * length < FEWEST_DRAWS or length < _FEWEST_PER_CHAIN:
        raise InputError(
            f"There are {chains} chains of {length} draws, too few to check or to use. Give "
            f"at least {FEWEST_DRAWS} draws; thousands are better."
        )
    merged = {name: np.concatenate(values) for name, values in given.variables.items()}
    positions = positions_of(posterior, target, merged).reshape(chains, length, -1)

    stride = math.ceil(chains * length / _CHECKED_DRAWS)
    checked = np.concatenate(positions[:, ::stride])
    points = _evaluate(target, checked)
    sparse = slice(None, None, math.ceil(len(checked) / _JITTERED_DRAWS))
    few = {name: np.concatenate(v[:, ::stride])[sparse] for name, v in given.variables.items()}
    noise = _measure_rounding_noise(posterior, target, few, points.take(sparse))
    # A family's own fit may be of another program of that family than the one used here.
    recorded = None if is_slt_fit and posterior.is_vetted else given.log_density
    if recorded is not None:
        may_differ = _has_changed_transform(posterior)
        _require_same_density(recorded[:, ::stride].ravel(), points, noise, may_differ)
    if is_slt_fit:
        stored = fits.Fit(draws).total[:, ::stride].ravel()
        if not np.allclose(stored, points.total, rtol=1e-6, atol=1e-3):
            raise InputError(f"This fit has another likelihood, or other covariates. {_OTHER}")
        _require_same_prior(fits.Fit(draws), posterior)
    elif noise > _HARMLESS_NOISE:
        progress.say("Rounding has disturbed these draws, so each takes a few more steps of HMC.")
        positions = _refresh(target, positions, _REFRESHMENTS, seed=1)

    # A matching log density shows that the program is the same, and not that it was sampled.
    doubt = _find_fault(posterior, target, positions[:, ::stride], false_alarms=_DOUBTED)
    if doubt:
        _require_stationary(posterior, target, positions[:, ::stride], noise)
        if not is_slt_fit:
            progress.say(f"It may be that these draws {doubt}, so each takes more steps of HMC.")
            positions = _refresh(target, positions, _REFRESHMENTS_IN_DOUBT, seed=2)
    stats = {} if given.diverging is None else {"diverging": given.diverging.astype(bool)}
    return Imported(positions, stats)


def _evaluate(target: StanTarget, positions: Array) -> Points:
    """Return the positions with their log densities. Raise if the likelihood is zero at any."""
    target.calibrate(positions[:64])
    with np.errstate(all="ignore"):
        points = target.points(positions)
    impossible = np.isinf(points.total).mean()
    if impossible:
        raise InputError(f"The density is zero at {impossible:.0%} of these draws. {_OTHER}")
    return points


def _has_changed_transform(posterior: Posterior) -> bool:
    """Tell whether Stan has changed how it unconstrains a parameter, and so its share of lp__."""
    declared = posterior.program.source.parse().find_declarations("parameters").values()
    bases = [stmt.type.base for stmt in declared if stmt.type]
    return any(kind in base for base in bases for kind in ("simplex", "stochastic", "sum_to"))


def chains_of(fit: fits.Fit, posterior: Posterior, target: StanTarget, most: int) -> Array:
    """Return a fit's positions as (chain, draw, dimension), thinned to about `most` in all."""
    positions = positions_of(posterior, target, fit.variables())
    step = math.ceil(len(positions) / most)
    return positions.reshape(*fit.total.shape, -1)[:, ::step]


def positions_of(posterior: Posterior, target: StanTarget, variables: dict[str, Array]) -> Array:
    """Return finite positions, (draw, dimension), from variables whose first axis is the draws."""
    positions = _unconstrain(posterior, target, variables)
    is_sound = np.isfinite(positions).all(axis=1)
    if is_sound.mean() < _MIN_SOUND_SHARE:
        raise InputError(
            f"{1 - is_sound.mean():.0%} of these draws are missing, or on or beyond their "
            f"parameters' bounds. {_OTHER} If the files were rounded, raise sig_figs. If the "
            "posterior itself piles up at a bound, let slt_stan draw its own."
        )
    # The few that were rounded onto a bound give way to the draw before them.
    rows = np.where(is_sound, np.arange(len(positions)), is_sound.argmax())
    return positions[np.maximum.accumulate(rows)]


def _unconstrain(posterior: Posterior, target: StanTarget, variables: dict[str, Array]) -> Array:
    """Return the draws' positions, (draw, dimension). Raise if they do not fit the program."""
    declared = posterior.program.source.parse().find_declarations("parameters")
    expected = target.whole.constrain(np.zeros((1, target.whole.dimension())))
    try:
        parameters = posterior.to_parameters(variables)
    except (KeyError, IndexError, ValueError) as error:
        raise InputError(
            f"These draws do not have this model's variables ({error}). {_OTHER}"
        ) from error
    count = len(next(iter(variables.values())))
    points = {}
    for name, example in expected.items():
        spec = declared[name].type
        if name not in parameters and name.startswith("no_parameter"):
            parameters[name] = np.random.default_rng(0).uniform(size=count)
        if name not in parameters:
            raise InputError(
                f"These draws have no parameter {name}. {_OTHER} With brms, fit with "
                "save_pars(all = TRUE) and give CmdStan's own files."
            )
        sizes = [size for size in parameters[name].shape[1:] if size != 1]
        if sizes != [size for size in example.shape[1:] if size != 1]:
            raise InputError(
                f"{name} has the shape {parameters[name].shape[1:]} in these draws, and "
                f"{example.shape[1:]} with these data. {_OTHER}"
            )
        assert spec is not None
        points[name] = rounding.restore_constraint(
            parameters[name].reshape(count, *example.shape[1:]).astype(float), spec
        )
    return target.whole.unconstrain(points)


def _require_same_attributes(expected: dict[str, Any], stored: Any) -> None:
    """Raise unless a fit's attributes are of this model and these observations, untempered."""
    if stored["inv_temp"] != 1:
        raise InputError(
            f"This fit is at inverse temperature {stored['inv_temp']:.3g}, and the posterior is "
            "at 1. Sample with inv_temp=1."
        )
    if stored["observed_hash"] != expected["observed_hash"]:
        raise InputError(f"This fit is of other observed values. {_OTHER}")
    if stored["model"] != expected["model"]:
        raise InputError(f"This fit is of a {stored['model']}, not of a {expected['model']}.")


def _require_same_prior(fit: fits.Fit, posterior: Posterior) -> None:
    """Raise if the fit is of the same program with other data, such as the prior's constants."""
    program, stored = posterior.program, fit.posterior().program
    if program.source.text != stored.source.text:
        return
    for name in sorted(program.data.keys() & stored.data.keys()):
        value, stored_value = np.asarray(program.data[name]), np.asarray(stored.data[name])
        if value.dtype.kind in "if" and not (
            value.shape == stored_value.shape and np.allclose(value, stored_value, equal_nan=True)
        ):
            raise InputError(f"This fit was made with another {name}. {_OTHER}")


def _require_same_density(recorded: Array, points: Points, noise: float, may_differ: bool) -> None:
    """Raise unless the recorded log density is the program's, up to a constant and to rounding.

    If it `may_differ`, only a density at another temperature is refused.
    """
    tolerance = 0.01 + 1e-5 * np.abs(recorded).max() + 4 * noise

    def misses(inv_temp: float) -> bool:
        """Tell whether the recorded log density differs from that at this temperature."""
        difference = recorded - points.density(inv_temp)
        return bool(np.median(np.abs(difference - np.median(difference))) > tolerance / 2)

    if not misses(1):
        return
    slope = np.polyfit(points.total, recorded - points.prior, 1)[0] if np.ptp(points.total) else 1
    if not misses(slope):
        raise InputError(
            f"These draws are at inverse temperature {slope:.3g}, and the posterior is at 1. "
            "Sample the untempered program."
        )
    if not may_differ:
        raise InputError(
            "The log density that was stored with these draws is not this program's on these "
            f"data, so they come from another program, prior or data set. {_OTHER}"
        )


def _measure_rounding_noise(
    posterior: Posterior, target: StanTarget, variables: dict[str, Array], points: Points
) -> float:
    """Return the typical change, in nats, that such rounding makes to a true draw's log density.

    It is told from the curvature, since the slope is also large at draws of another posterior.
    """
    rng = np.random.default_rng(0)
    jittered = {name: rounding.jitter(values, rng) for name, values in variables.items()}
    if all(np.array_equal(jittered[name], variables[name], equal_nan=True) for name in jittered):
        return 0.0
    with np.errstate(all="ignore"):
        shift = _unconstrain(posterior, target, jittered) - points.position
        shift[~np.isfinite(shift)] = 0
        ends = sum(target.joint(points.position + sign * shift)[0] for sign in (1, -1))
        curvature = np.abs(ends - 2 * points.density(1))
    squared = float(np.median(np.where(np.isfinite(curvature), curvature, 0)))
    return math.sqrt(squared) + squared


def _refresh(target: StanTarget, positions: Array, times: int, seed: int) -> Array:
    """Return the positions after `times` rounds of HMC from each."""
    rng = np.random.default_rng(seed)
    for _ in range(times):
        positions = stationarity.refresh(target.joint, positions, rng)
    return positions


def _find_fault(posterior: Posterior, target: StanTarget, positions: Array, **level: float) -> str:
    """Return how the draws differ from the posterior, as in "the draws …", or an empty string."""
    rng = np.random.default_rng(0)
    is_relabelled = posterior.has_symmetry
    return stationarity.find_fault(
        target.joint, positions, rng, is_relabelled=is_relabelled, **level
    )


def _require_stationary(
    posterior: Posterior, target: StanTarget, positions: Array, noise: float
) -> None:
    """Raise, with the likely cause, if the draws fail the test of stationarity."""
    fault = _find_fault(posterior, target, positions)
    if not fault:
        return
    if noise > _HARMLESS_NOISE:
        cause = (
            f"They are rounded so coarsely that their log density moves by {noise:.2g} nats. "
            "Sample again with a larger sig_figs, or centre the predictors."
        )
    else:
        cause = (
            "They come from another posterior, from an approximation such as ADVI, or "
            "from chains that have not converged. Give converged MCMC draws of this program "
            "on these data, or let slt_stan do the sampling."
        )
    raise InputError(f"For this program and these data, the draws {fault}. {cause}")
