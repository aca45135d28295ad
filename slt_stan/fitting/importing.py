"""Take posterior draws that were made elsewhere, once it is clear that they are this model's."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from slt_stan import progress
from slt_stan.core import Array, mcse
from slt_stan.dataset import Data
from slt_stan.engines.protocol import Engine
from slt_stan.fitting import fits, foreign, sampling
from slt_stan.fitting.target import StanTarget, require_fit
from slt_stan.models.protocol import Model, Problem
from slt_stan.population.target import Points
from slt_stan.results import InputError

FEWEST_DRAWS = 200
_CHECKED_DRAWS = 2000
_OTHER = "Give the program and the data that they were sampled with."


@dataclass(frozen=True)
class Imported:
    positions: Array  # (chain, draw, dimension)
    stats: dict[str, Array]


def from_draws(
    model: Model, data: Data, draws: Any, *, engine: str = "auto", pointwise: bool | None = None
) -> xr.DataTree:
    """A fit from posterior draws that were made elsewhere, for `waic`, `loo` and the rest.

    draws: a CmdStanMCMC, the paths of CmdStan's CSV files, an ArviZ object with a posterior group,
        or one of our own fits. Those of another program, data or temperature are refused.
    engine, pointwise: as for `sample`.
    """
    given = foreign.read(draws)
    problem = sampling.bind(model, data)
    count, length = next(iter(given.variables.values())).shape[:2]
    plan = posterior_plan(model, problem, 0, engine, count, length, pointwise)

    def run(chosen: Engine) -> xr.DataTree:
        own = dataclasses.replace(plan, problem=problem.on(plan.choice.request_after(chosen)))
        target = StanTarget(chosen, own.problem, own.program, own.options, 0)
        imported = taken(model, own.problem, target, draws, given)
        return own.fit_at(chosen, imported.positions, imported.stats, "imported")

    with progress.bar("Reading draws"):
        return plan.choice.run(run)


def posterior_plan(
    model: Model,
    problem: Problem,
    seed: int,
    engine: str,
    chains: int,
    draws: int,
    pointwise: bool | None = None,
) -> sampling.Plan:
    """For a fit at positions of the problem's `density_program`."""
    require_fit(problem.density_program, "Draws made elsewhere")
    options = {"chains": chains, "iter_sampling": max(draws, 4)}
    return sampling.plan_for(
        model, problem, problem.density_program, 1.0, seed, pointwise, options, engine
    )


def taken(
    model: Model, problem: Problem, target: StanTarget, draws: Any, given: foreign.Foreign
) -> Imported:
    is_ours = isinstance(draws, xr.DataTree) and "model" in draws.attrs
    if is_ours:
        _require_same(fits.describe(model, problem, 0), draws.attrs)
    shape = next(iter(given.variables.values())).shape[:2]
    if shape[0] * shape[1] < FEWEST_DRAWS or shape[1] < 20:
        raise InputError(
            f"There are {shape[0]} chains of {shape[1]} draws, too few to check or to use. Give "
            f"at least {FEWEST_DRAWS} draws; thousands are better."
        )
    positions = positions_of(
        problem, target, {k: np.concatenate(v) for k, v in given.variables.items()}
    )
    positions = positions.reshape(*shape, -1)
    stride = -(-shape[0] * shape[1] // _CHECKED_DRAWS)
    some = positions[:, ::stride]
    target.calibrate(np.concatenate(some)[:64])
    with np.errstate(all="ignore"):
        points = Points.at(target, np.concatenate(some))
    if impossible := np.isinf(points.total).mean():
        raise InputError(f"The density is zero at {impossible:.0%} of these draws. {_OTHER}")
    declared = problem.density_program.source.parsed().declared("parameters").values()
    # Stan has changed how it unconstrains these, and with that their share of lp__.
    has_changed = any(
        s.type and any(k in s.type.base for k in ("simplex", "stochastic", "sum_to"))
        for s in declared
    )
    # A family's own fit may be of another program of that family than the one used here.
    recorded = None if is_ours and not problem.verify else given.log_density
    is_sure = recorded is not None and _matches(recorded[:, ::stride].ravel(), points, has_changed)
    if is_ours:
        stored = fits.Fit(draws).total[:, ::stride].ravel()
        if not np.allclose(stored, points.total, rtol=1e-6, atol=1e-3):
            raise InputError(f"This fit has another likelihood, or other covariates. {_OTHER}")
        is_sure = _has_same_prior(fits.Fit(draws), problem) or is_sure
    if not is_sure:
        _require_level(points, some.shape[:2], target)
    stats = {} if given.diverging is None else {"diverging": given.diverging.astype(bool)}
    return Imported(positions, stats)


def positions_of(problem: Problem, target: StanTarget, variables: dict[str, Array]) -> Array:
    """Each variable has the draws as its first axis."""
    declared = problem.density_program.source.parsed().declared("parameters")
    expected = target.whole.constrain(np.zeros((1, target.whole.dimension())))
    try:
        found = problem.parameters(variables) if problem.parameters else variables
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
        points[name] = foreign.restored(
            found[name].reshape(count, *example.shape[1:]).astype(float), spec
        )
    positions = target.whole.unconstrain(points)
    is_sound = np.isfinite(positions).all(axis=1)
    if is_sound.mean() < 0.99:
        raise InputError(
            f"{1 - is_sound.mean():.0%} of these draws are missing, or on or beyond their "
            f"parameters' bounds. {_OTHER} If the files were rounded, raise sig_figs."
        )
    # The few that were rounded onto a bound give way to the draw before them.
    return positions[np.maximum.accumulate(np.where(is_sound, np.arange(count), is_sound.argmax()))]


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


def _has_same_prior(fit: fits.Fit, problem: Problem) -> bool:
    ours, theirs = problem.density_program, fit.problem().density_program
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
    return ours.source.text == theirs.source.text


def _matches(recorded: Array, points: Points, may_differ: bool) -> bool:
    """Whether their log density is ours, up to a constant. Raises if it plainly is not."""
    room = 0.01 + 1e-5 * np.abs(recorded).max()  # old files keep six digits

    def misses(inv_temp: float) -> bool:
        gap = recorded - points.density(inv_temp)
        return bool(np.median(np.abs(gap - np.median(gap))) > room / 2)

    if not misses(1):
        return True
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
    return False


def _require_level(points: Points, shape: tuple[int, ...], target: StanTarget) -> None:
    """Under its own density, a score has mean 0, and its product with the position has mean −1."""
    score, centred = points.score(1), points.position - points.position.mean(axis=0)
    spread = centred * score + 1
    tests = {
        "are off centre": score,
        "are too wide or too narrow, as at another temperature": np.column_stack(
            [spread, spread.mean(axis=1)]
        ),
    }
    for fault, values in tests.items():
        effect = np.abs(values.mean(axis=0)) / (values.std(axis=0) + 1e-100)
        for k in np.argsort(-effect)[:3]:
            error = mcse.standard_error(values[:, k].reshape(shape))
            if effect[k] > 0.1 and abs(values[:, k].mean()) > 6 * error:
                beyond = target.joint(points.position + 0.3 * centred)[0]
                if np.isfinite(beyond).all():  # the identity fails at a wall
                    raise InputError(
                        f"For this program and these data, the draws {fault}. They come from "
                        f"another posterior, or have not converged. {_OTHER}"
                    )
