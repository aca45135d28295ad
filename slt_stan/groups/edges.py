"""The leave-one-out loss of an observation that sets an edge of the posterior.

Under uniform(0, t), the largest value rules out the t below it. No draw lies there, so no weight
can bring that part back. Let y′ be the data with that value replaced by one that rules out nothing.
The loss is log Z(y′) − log Z(y), plus the replacement's own loss, which weights can give.
"""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from slt_stan.core import Array, leave_one_out
from slt_stan.dataset import Dataset
from slt_stan.draws.fits import Fit
from slt_stan.groups.mending import Mended
from slt_stan.groups.own_effects import variables_at
from slt_stan.inference import bridge, verdict
from slt_stan.inference.target import thin
from slt_stan.posterior.base import Posterior
from slt_stan.posterior.observations import Arrays
from slt_stan.posterior.target import StanTarget

_QUANTILES = np.array([4, 2, 6, 3, 5, 1, 7, 0, 8]) / 8
_PROBES = 2000  # draws that are pushed outwards, by up to their own distance from the mean
_DRAWS = 2000  # of each chain, for the changed data


def find(fit: Fit, posterior: Posterior, seed: int) -> dict[int, Iterable[Posterior]]:
    """Return the observations that set an edge, each with posteriors in which it may set none."""
    variables = fit.variables()
    is_impossible = _probe(posterior, variables, seed)
    is_shut = is_impossible.any(axis=1)
    found: dict[int, Iterable[Posterior]] = dict.fromkeys(_find_sole_causes(is_impossible), ())
    (name, (_, values)), *others = posterior.observations.observed.items()
    if others or values.shape != is_impossible.shape[1:] or not is_shut.any():
        return found
    model, data = fit.model_and_data()

    def replace(number: int) -> Iterator[Posterior]:
        """Yield the posteriors in which that value is another, which opens some probes."""
        for value in np.quantile(np.delete(values, number), _QUANTILES, method="lower"):
            replaced = np.where(np.arange(len(values)) == number, value, values)
            changed = model.bind(Dataset({**data, name: replaced}, is_stored=True))
            is_now = _probe(changed, variables, seed)
            if number not in _find_sole_causes(is_now):
                if is_now[is_shut].any(axis=1).all():
                    return
                yield changed.on_engine(fit.engine)

    # Stan may reject a point as a whole, as for a negative y − t, and so name no observation.
    extremes = {int(values.argmin()), int(values.argmax())} - found.keys()
    numbers = [*found, *(number for number in extremes if any(replace(number)))]
    return {number: replace(number) for number in numbers}


def measure_constant(target: StanTarget, positions: Array, seed: int) -> verdict.Judged | None:
    """Return the log constant from these (chain, draw, dimension), or None if that is unsound."""
    bridged = bridge.estimate_roughly(target.joint, positions, np.random.default_rng(seed))
    is_sound = not verdict.is_poor(bridged) and bridge.largest_r_hat(positions) < verdict.MAX_R_HAT
    return verdict.Judged(bridged.log_constant, bridged.mcse) if is_sound else None


def refit(
    changed: Posterior,
    target: StanTarget,
    starts: Array,
    number: int,
    constant: verdict.Judged,
    seed: int,
) -> Mended | None:
    """Return one observation's loss, from the posterior with it `changed` and that one's target.

    `constant` is the fit's own log constant. Returns None if the new value sets an edge too.
    """
    positions = target.sampler(1.0, starts).draw(_DRAWS)
    variables = variables_at(target, np.concatenate(positions))
    if number in _find_sole_causes(_probe(changed, variables, seed)):
        return None
    terms = np.hstack([*changed.compute_terms(variables, seed)])[:, [number]]
    replacement = leave_one_out.losses([terms], positions.shape[:2], 1.0)
    other = measure_constant(target, positions, seed)
    if not other or not replacement.pareto_k[0] <= verdict.MAX_PARETO_K:
        return None
    ratio = other.less(constant)
    error = math.hypot(ratio.mcse, replacement.total.mcse)
    return Mended(ratio.value + replacement.total.value, error)


def _probe(posterior: Posterior, variables: Arrays, seed: int) -> Array:
    """Return (probe, observation): whether a draw, once pushed outwards, is impossible for it."""
    probes = {name: _push_outwards(draws) for name, draws in variables.items()}
    return np.isneginf(np.hstack([*posterior.compute_terms(probes, seed)]))


def _find_sole_causes(is_impossible: Array) -> list[int]:
    """Return the observations that rule out some probe which all the others allow."""
    is_alone = is_impossible.sum(axis=1) == 1
    return np.flatnonzero(is_impossible[is_alone].any(axis=0)).tolist()


def _push_outwards(draws: Array) -> Array:
    """Return some of a variable's draws, moved away from their mean and past any edge near them."""
    some = thin(draws, _PROBES)
    factors = np.linspace(0, 1, len(some)).reshape(-1, *[1] * (some.ndim - 1))
    return np.asarray(some + factors * (some - draws.mean(axis=0)))
