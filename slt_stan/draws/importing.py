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
_CHECKED_DRAWS, _JITTERED_DRAWS = 4000, 200
_HARMLESS_NOISE = 0.05  # nats; a posterior's variance is then about 1% too large in one direction
_REFRESHMENTS = 2
# Draws too doubtful to trust and too good to refuse are moved; so are this share of true ones.
_DOUBTED, _REFRESHMENTS_IN_DOUBT = 0.02, 5
_OTHER = "Give the program and the data that they were sampled with."


@dataclass(frozen=True)
class Imported:
    positions: Array  # (chain, draw, dimension)
    stats: dict[str, Array]


def taken(posterior: Posterior, target: StanTarget, draws: Any, given: foreign.Foreign) -> Imported:
    """Return the positions of `draws`, which were read as `given`. Raise if they are not its."""
    is_ours = isinstance(draws, xr.DataTree) and "model" in draws.attrs
    if is_ours:
        _require_same(fits.describe(posterior, 0), draws.attrs)
    shape = next(iter(given.variables.values())).shape[:2]
    if shape[0] * shape[1] < FEWEST_DRAWS or shape[1] < 20:
        raise InputError(
            f"There are {shape[0]} chains of {shape[1]} draws, too few to check or to use. Give "
            f"at least {FEWEST_DRAWS} draws; thousands are better."
        )
    positions = positions_of(
        posterior, target, {k: np.concatenate(v) for k, v in given.variables.items()}
    )
    positions = positions.reshape(*shape, -1)
    stride = -(-shape[0] * shape[1] // _CHECKED_DRAWS)
    some = positions[:, ::stride]
    target.calibrate(np.concatenate(some)[:64])
    with np.errstate(all="ignore"):
        points = target.points(np.concatenate(some))
    if impossible := np.isinf(points.total).mean():
        raise InputError(f"The density is zero at {impossible:.0%} of these draws. {_OTHER}")
    declared = posterior.program.source.parsed().declared("parameters").values()
    # Stan has changed how it unconstrains these, and with that their share of lp__.
    has_changed = any(
        s.type and any(k in s.type.base for k in ("simplex", "stochastic", "sum_to"))
        for s in declared
    )
    # A family's own fit may be of another program of that family than the one used here.
    recorded = None if is_ours and posterior.is_vetted else given.log_density
    sparse = slice(None, None, -(-some[..., 0].size // _JITTERED_DRAWS))
    noise = _rounding_noise(
        posterior,
        target,
        {k: np.concatenate(v[:, ::stride])[sparse] for k, v in given.variables.items()},
        points.take(sparse),
    )
    if recorded is not None:
        _require_same_density(recorded[:, ::stride].ravel(), points, noise, has_changed)
    if is_ours:
        stored = fits.Fit(draws).total[:, ::stride].ravel()
        if not np.allclose(stored, points.total, rtol=1e-6, atol=1e-3):
            raise InputError(f"This fit has another likelihood, or other covariates. {_OTHER}")
        _require_same_prior(fits.Fit(draws), posterior)
    elif noise > _HARMLESS_NOISE:
        progress.say("Rounding has disturbed these draws, so each takes a few more steps of HMC.")
        positions = _moved(target, positions, _REFRESHMENTS, seed=1)
    # A matching log density shows that the program is the same, and not that it was sampled.
    if doubt := _fault(posterior, target, positions[:, ::stride], false_alarms=_DOUBTED):
        _require_stationary(posterior, target, positions[:, ::stride], noise)
        if not is_ours:
            progress.say(f"It may be that these draws {doubt}, so each takes more steps of HMC.")
            positions = _moved(target, positions, _REFRESHMENTS_IN_DOUBT, seed=2)
    stats = {} if given.diverging is None else {"diverging": given.diverging.astype(bool)}
    return Imported(positions, stats)


def chains_of(fit: fits.Fit, posterior: Posterior, target: StanTarget, most: int) -> Array:
    """A fit's positions as (chain, draw, dimension), thinned to about `most` in all."""
    positions = positions_of(posterior, target, fit.variables())
    return positions.reshape(*fit.total.shape, -1)[:, :: -(-len(positions) // most)]


def positions_of(posterior: Posterior, target: StanTarget, variables: dict[str, Array]) -> Array:
    """Each variable has the draws as its first axis."""
    positions = _unconstrained(posterior, target, variables)
    is_sound = np.isfinite(positions).all(axis=1)
    if is_sound.mean() < 0.99:
        raise InputError(
            f"{1 - is_sound.mean():.0%} of these draws are missing, or on or beyond their "
            f"parameters' bounds. {_OTHER} If the files were rounded, raise sig_figs. If the "
            "posterior itself piles up at a bound, let slt_stan draw its own."
        )
    # The few that were rounded onto a bound give way to the draw before them.
    rows = np.where(is_sound, np.arange(len(positions)), is_sound.argmax())
    return positions[np.maximum.accumulate(rows)]


def _unconstrained(posterior: Posterior, target: StanTarget, variables: dict[str, Array]) -> Array:
    declared = posterior.program.source.parsed().declared("parameters")
    expected = target.whole.constrain(np.zeros((1, target.whole.dimension())))
    try:
        found = posterior.to_parameters(variables)
    except (KeyError, IndexError, ValueError) as error:
        raise InputError(
            f"These draws do not have this model's variables ({error}). {_OTHER}"
        ) from error
    count, points = len(next(iter(variables.values()))), {}
    for name, example in expected.items():
        spec = declared[name].type
        if name not in found and name.startswith("no_parameter"):
            found[name] = np.random.default_rng(0).uniform(size=count)
        if name not in found:
            raise InputError(
                f"These draws have no parameter {name}. {_OTHER} With brms, fit with "
                "save_pars(all = TRUE) and give CmdStan's own files."
            )
        if [s for s in found[name].shape[1:] if s != 1] != [s for s in example.shape[1:] if s != 1]:
            raise InputError(
                f"{name} has the shape {found[name].shape[1:]} in these draws, and "
                f"{example.shape[1:]} with these data. {_OTHER}"
            )
        assert spec is not None
        points[name] = rounding.restored(
            found[name].reshape(count, *example.shape[1:]).astype(float), spec
        )
    return target.whole.unconstrain(points)


def _require_same(ours: dict[str, Any], theirs: Any) -> None:
    if theirs["inv_temp"] != 1:
        raise InputError(
            f"This fit is at inverse temperature {theirs['inv_temp']:.3g}, and the posterior is "
            "at 1. Sample with inv_temp=1."
        )
    if theirs["observed_hash"] != ours["observed_hash"]:
        raise InputError(f"This fit is of other observed values. {_OTHER}")
    if theirs["model"] != ours["model"]:
        raise InputError(f"This fit is of a {theirs['model']}, not of a {ours['model']}.")


def _require_same_prior(fit: fits.Fit, posterior: Posterior) -> None:
    ours, theirs = posterior.program, fit.posterior().program
    for name in (
        sorted(ours.data.keys() & theirs.data.keys())
        if ours.source.text == theirs.source.text
        else ()
    ):
        mine, other = np.asarray(ours.data[name]), np.asarray(theirs.data[name])
        if mine.dtype.kind in "if" and not (
            mine.shape == other.shape and np.allclose(mine, other, equal_nan=True)
        ):
            raise InputError(f"This fit was made with another {name}. {_OTHER}")


def _require_same_density(recorded: Array, points: Points, noise: float, may_differ: bool) -> None:
    """Their log density must be ours, up to a constant and to what rounding does to both."""
    room = 0.01 + 1e-5 * np.abs(recorded).max() + 4 * noise

    def misses(inv_temp: float) -> bool:
        gap = recorded - points.density(inv_temp)
        return bool(np.median(np.abs(gap - np.median(gap))) > room / 2)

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


def _rounding_noise(
    posterior: Posterior, target: StanTarget, variables: dict[str, Array], points: Points
) -> float:
    """The typical change, in nats, that such rounding makes to the log density of a true draw.

    It is told from the curvature, since the slope is also large at draws of another posterior.
    """
    rng = np.random.default_rng(0)
    others = {name: rounding.jittered(values, rng) for name, values in variables.items()}
    if all(np.array_equal(others[name], variables[name], equal_nan=True) for name in others):
        return 0.0
    with np.errstate(all="ignore"):
        shift = _unconstrained(posterior, target, others) - points.position
        shift[~np.isfinite(shift)] = 0
        ends = sum(target.joint(points.position + sign * shift)[0] for sign in (1, -1))
        curvature = np.abs(ends - 2 * points.density(1))
    squared = float(np.median(np.where(np.isfinite(curvature), curvature, 0)))
    return math.sqrt(squared) + squared


def _moved(target: StanTarget, positions: Array, times: int, seed: int) -> Array:
    rng = np.random.default_rng(seed)
    for _ in range(times):
        positions = stationarity.refreshed(target.joint, positions, rng)
    return positions


def _fault(posterior: Posterior, target: StanTarget, positions: Array, **level: float) -> str:
    rng, is_relabelled = np.random.default_rng(0), posterior.has_symmetry
    return stationarity.fault(target.joint, positions, rng, is_relabelled=is_relabelled, **level)


def _require_stationary(
    posterior: Posterior, target: StanTarget, positions: Array, noise: float
) -> None:
    if fault := _fault(posterior, target, positions):
        raise InputError(
            f"For this program and these data, the draws {fault}. "
            + (
                f"They are rounded so coarsely that their log density moves by {noise:.2g} nats. "
                "Sample again with a larger sig_figs, or centre the predictors."
                if noise > _HARMLESS_NOISE
                else "They come from another posterior, from an approximation such as ADVI, or "
                "from chains that have not converged. Give converged MCMC draws of this program "
                "on these data, or let slt_stan do the sampling."
            )
        )
