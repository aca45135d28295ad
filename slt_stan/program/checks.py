"""Numerical checks of a user's prior: that it ignores the data, and that it can be sampled."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from slt_stan.core import Array
from slt_stan.language import syntax
from slt_stan.language.evaluate import evaluate
from slt_stan.language.printer import headline
from slt_stan.language.syntax import TypeSpec
from slt_stan.posterior.observations import Arrays
from slt_stan.program import audit
from slt_stan.program.runner import Runner
from slt_stan.results import InputError, StanError, UnsampledPrior
from slt_stan.split import distributions

_MOST_AT_EDGE, _VAGUE_SHAPE = 0.01, 0.05
# The draws do not fit changed data, so the terms that cancel may be this many times larger.
_MISFIT = 1e3
ADVICE = "Look at model.explain(), and correct it with likelihood=, prior= or log_lik=."


def prior_ignores_data(runner: Runner, observed: Sequence[str], points: Arrays, seed: int) -> bool:
    """False if it could not be tried, because the program accepts no changed data."""
    prior = runner.density(points, seed, 0.0)
    rng = np.random.default_rng(0)

    def resampled(values: Array) -> Array:
        """Rows of the same data obey the same constraints."""
        if values.ndim == 0:
            return np.asarray(values - 1 if values > 0 else values + 1)
        return values[rng.integers(len(values), size=len(values))] if len(values) else values

    changed = {name: resampled(runner.values[name]) for name in observed}
    try:
        other = dataclasses.replace(runner, values={**runner.values, **changed})
        other_prior = other.density(points, seed, 0.0)
    except StanError:
        return False
    if not np.isfinite(other_prior.value).all():
        return False
    whole = runner.density(points, seed, 1.0).value
    tolerance = audit.LEAST_TOLERANCE + audit.VALUE_SHARE * _MISFIT * np.abs(whole).max()
    comparison = audit.Comparison(tolerance, tolerance).only(np.isfinite(whole))
    # With log_lik=, the likelihood cancels only up to the constants that `~` drops.
    if comparison.differ(prior, other_prior, up_to_constant=True):
        raise InputError(
            f"At inverse temperature 0, the density of {runner.name} still depends on "
            f"{', '.join(observed)}, so part of the likelihood is not tempered. {ADVICE}"
        )
    return True


def prior_is_representable(runner: Runner, draws: Arrays) -> None:
    """Where a prior goes on below the smallest double, or closer to a bound, Stan's ends there."""
    for name, declaration in runner.tempered.original.declared("parameters").items():
        if name not in draws or not (spec := declaration.type):
            continue
        values = draws[name].reshape(-1, draws[name][0, 0].size)
        values = values[:, values.max(axis=0) > values.min(axis=0)]
        at_edge = (np.abs(values) < 1e-280) | (np.abs(values) > 1e280)
        for key, bound in spec.constraints:
            limit = evaluate(bound, runner.values)
            if key in ("lower", "upper") and limit is not None and not np.ndim(limit):
                at_edge |= np.abs(values - limit) < 1e-14 * abs(limit)
        statements = [s for s in runner.tempered.prior if name in s.exprs[0].names()]
        is_at_edge = at_edge.mean(axis=0).max(initial=0) > _MOST_AT_EDGE
        if is_at_edge or _misses_vague_half(runner, name, spec, values):
            prior = "".join(f"{s.origin}: `{headline(s)}`\n" for s in statements)
            reach = "the range of floating point" if is_at_edge else "the chains' reach"
            raise UnsampledPrior(
                f"{prior}Much of the prior of {name} lies beyond {reach}, so "
                "it cannot be sampled, and tempering would give too low a free energy. "
                'method="bridge" needs no draws of it, if each parameter has a standard '
                "distribution. Better, use a prior on a realistic scale: a Bayes factor mostly "
                "measures this one's width."
            )


def _misses_vague_half(runner: Runner, name: str, spec: TypeSpec, values: Array) -> bool:
    """With a small shape a, half of a gamma's mass is below 2^(−1/a). Under a centred hierarchy
    the chains never get there, and look healthy all the same."""
    low, high = distributions.declared_range(spec)
    for stmt in syntax.walk(runner.tempered.original.statements()):
        for family, (variate, *arguments) in stmt.densities():
            is_open = {"gamma": low == 0, "inv_gamma": high == math.inf}.get(family)
            if (
                not is_open
                or (variate.args[0] if variate.kind == "index" else variate).text != name
            ):
                continue
            shape, rate = (evaluate(argument, runner.values) for argument in arguments)
            if (
                all(v is not None and not np.ndim(v) for v in (shape, rate))
                and 0 < shape <= _VAGUE_SHAPE
            ):
                with np.errstate(divide="ignore"):
                    logs = np.log2(rate) + np.log2(values) * (1 if family == "gamma" else -1)
                if (logs < -1 / shape).mean(axis=0).max(initial=0) < 0.2:
                    return True
    return False
