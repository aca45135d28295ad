"""Numerical checks of a user's prior: that it ignores the data, and that it can be sampled."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from slt_stan.core import Array
from slt_stan.engines.comparison import LEAST_TOLERANCE, VALUE_SHARE, Comparison
from slt_stan.language import syntax
from slt_stan.language.evaluate import evaluate
from slt_stan.language.printer import headline
from slt_stan.language.syntax import TypeSpec
from slt_stan.posterior.observations import Arrays
from slt_stan.program.runner import Runner
from slt_stan.results import InputError, RunError, UnsampledPrior
from slt_stan.split import distributions

_MOST_AT_EDGE = 0.01  # of an element's draws; with more, the prior goes on beyond that edge
_SMALLEST, _LARGEST = 1e-280, 1e280  # close to the ends of a double's range
_BOUND_RESOLUTION = 1e-14  # as a share of a bound: nearer values are a few roundings from it
_VAGUE_SHAPE = 0.05  # of a gamma, half of whose mass is then below 2^−20
_LEAST_IN_LOWER_HALF = 0.2  # of the draws, where one half is due
# The draws do not fit changed data, so the terms that cancel may be this many times larger.
_MISFIT = 1e3
ADVICE = "Look at model.explain(), and correct it with likelihood=, prior= or log_lik=."


def check_prior_ignores_data(
    runner: Runner, observed: Sequence[str], points: Arrays, seed: int
) -> bool:
    """Raise if the density at inverse temperature 0 changes with the observed values.

    Return whether that could be tried, which it cannot if the program accepts no changed data.
    """
    prior = runner.density(points, seed, 0.0)
    rng = np.random.default_rng(0)

    def resample(values: Array) -> Array:
        """Return rows of the same data, since those obey the same constraints."""
        if values.ndim == 0:
            return np.asarray(values - 1 if values > 0 else values + 1)
        return values[rng.integers(len(values), size=len(values))] if len(values) else values

    changed = {name: resample(runner.values[name]) for name in observed}
    try:
        other = dataclasses.replace(runner, values={**runner.values, **changed})
        other_prior = other.density(points, seed, 0.0)
    except RunError:
        return False
    if not np.isfinite(other_prior.value).all():
        return False
    whole = runner.density(points, seed, 1.0).value
    has_density = np.isfinite(whole)
    largest = np.abs(whole).max(where=has_density, initial=0)
    tolerance = LEAST_TOLERANCE + VALUE_SHARE * _MISFIT * largest
    comparison = Comparison(tolerance, tolerance).only(has_density)
    # With log_lik=, the likelihood cancels only up to the constants that `~` drops.
    if comparison.differ(prior, other_prior, up_to_constant=True):
        raise InputError(
            f"At inverse temperature 0, the density of {runner.name} still depends on "
            f"{', '.join(observed)}, so part of the likelihood is not tempered. {ADVICE}"
        )
    return True


def require_representable_prior(runner: Runner, draws: Arrays) -> None:
    """Raise if these prior draws, (chain, draw, ...), cannot cover some parameter's prior."""
    for name, declaration in runner.tempered.original.find_declarations("parameters").items():
        spec = declaration.type
        if name not in draws or not spec:
            continue
        values = draws[name].reshape(-1, draws[name][0, 0].size)
        values = values[:, values.max(axis=0) > values.min(axis=0)]
        is_at_edge = _reaches_edge(runner, spec, values)
        if is_at_edge or _misses_vague_half(runner, name, spec, values):
            statements = [s for s in runner.tempered.prior if name in s.exprs[0].names()]
            prior = "".join(f"{s.origin}: `{headline(s)}`\n" for s in statements)
            reach = "the range of floating point" if is_at_edge else "the chains' reach"
            raise UnsampledPrior(
                f"{prior}Much of the prior of {name} lies beyond {reach}, so "
                "it cannot be sampled, and tempering would give too low a free energy. "
                'method="bridge" needs no draws of it, if each parameter has a standard '
                "distribution. Better, use a prior on a realistic scale: a Bayes factor mostly "
                "measures this one's width."
            )


def _reaches_edge(runner: Runner, spec: TypeSpec, values: Array) -> bool:
    """Return whether many of an element's draws, (draw, element), are as extreme as doubles get.

    Where a prior goes on below the smallest double, or closer to a bound, Stan's ends there.
    """
    is_at_edge = (np.abs(values) < _SMALLEST) | (np.abs(values) > _LARGEST)
    for key, bound in spec.constraints:
        limit = evaluate(bound, runner.values)
        if key in ("lower", "upper") and limit is not None and not np.ndim(limit):
            is_at_edge |= np.abs(values - limit) < _BOUND_RESOLUTION * abs(limit)
    return bool(is_at_edge.mean(axis=0).max(initial=0) > _MOST_AT_EDGE)


def _misses_vague_half(runner: Runner, name: str, spec: TypeSpec, values: Array) -> bool:
    """Return whether the draws miss the extreme half of a vague gamma or inverse gamma prior.

    With a small shape a, half of a gamma's mass is below 2^(−1/a). Under a centred hierarchy the
    chains never get there, and look healthy all the same.
    """
    low, high = distributions.declared_range(spec)
    has_whole_tail = {"gamma": low == 0, "inv_gamma": high == math.inf}
    for stmt in syntax.walk(runner.tempered.original.statements()):
        for family, (variate, *arguments) in stmt.densities():
            variable = variate.args[0] if variate.kind == "index" else variate
            if not has_whole_tail.get(family) or variable.text != name:
                continue
            shape, rate = (evaluate(argument, runner.values) for argument in arguments)
            are_numbers = all(each is not None and not np.ndim(each) for each in (shape, rate))
            if not (are_numbers and 0 < shape <= _VAGUE_SHAPE):
                continue
            with np.errstate(divide="ignore"):
                logs = np.log2(rate) + np.log2(values) * (1 if family == "gamma" else -1)
            if (logs < -1 / shape).mean(axis=0).max(initial=0) < _LEAST_IN_LOWER_HALF:
                return True
    return False
