"""What a ranking must know of a user's program, to tell whether two are unlike."""

import contextlib
import hashlib
import json
from collections.abc import Callable

import numpy as np

from slt_stan.core import Array
from slt_stan.engines.source import Source
from slt_stan.language import syntax
from slt_stan.language.syntax import Expr, Program
from slt_stan.posterior.observations import Arrays
from slt_stan.program.runner import Runner
from slt_stan.results import RunError
from slt_stan.split import widening

_MARKS = {"lpdf": 1.0, "lcdf": 2.0**-10, "lccdf": 2.0**-8}
_LEAST_DENSITY_GAIN = _MARKS["lpdf"] / 10  # a term that gains less from the marks holds no density


def priors(runner: Runner) -> str:
    """Return, as JSON, each parameter's distributions that hold no other parameter."""
    prior = runner.tempered.prior_alone
    if prior is None:
        return ""
    values = widening.constants(prior, runner.values)
    by_parameter: dict[str, list[str]] = {}
    given = {name for name, value in values.items() if value is not None}
    for density in widening.priors(prior):
        if density.parameter and all(arg.names() <= given for arg in density.args[1:]):
            by_parameter.setdefault(density.parameter, []).append(density.distribution(values))
    return json.dumps(
        {name: sorted(set(distributions)) for name, distributions in by_parameter.items()}
    )


def find_censored(runner: Runner, points: Arrays | None, owners: Callable[[Arrays], Array]) -> str:
    """Return which observations are scored by a probability and by no density.

    The result is "count:digest of the rows:digest of their sides", the last only if the sides can
    be told. It is "none" if there are none, and empty where nothing can be told.

    A mark is added to every density and a smaller one to every tail, to see which a term gains.
    """
    program = runner.source.parse()
    generated = program.block("generated quantities")
    calls = {function for stmt in syntax.walk(generated) for function in stmt.calls()}
    densities = [function for function in calls if function.endswith("_lpdf")]
    if runner.tempered.cautions.is_discrete or not densities:
        return ""
    if runner.layout.is_plain:
        return "none"
    body = tuple(stmt.transform(_add_mark) for stmt in generated)
    marked = runner.source.rewritten(program.with_blocks({"generated quantities": body}))
    if not (points and runner.has_light_terms):
        return ""
    with contextlib.suppress(RunError), np.errstate(invalid="ignore"):
        before = _compute_terms(runner, runner.source, points)
        after = _compute_terms(runner, marked, points)
        gains = np.nan_to_num(np.abs(after - before), posinf=0).max(axis=0)
        is_censored = (gains < _LEAST_DENSITY_GAIN) & (before != 0).any(axis=0)
        if not is_censored.any():
            # A function of the user's may hide its tails.
            has_users_density = any(map(program.definitions, densities))
            return "" if has_users_density and _has_branching_functions(program) else "none"
        rows = owners(points)[is_censored]
        sides = np.round(gains[is_censored][rows.argsort()] / _MARKS["lcdf"])
        is_told = np.isin(sides * _MARKS["lcdf"], [_MARKS["lcdf"], _MARKS["lccdf"]]).all()
        return f"{len(rows)}:{_digest(np.sort(rows))}:{_digest(sides) if is_told else ''}"
    return ""


def _add_mark(node: Expr) -> Expr:
    """Return the node plus its mark if it calls a density or a tail, and else the node."""
    mark = _MARKS.get(node.text.rpartition("_")[2]) if node.kind == "call" else None
    return syntax.bracket(syntax.binary(node, "+", Expr("literal", str(mark)))) if mark else node


def _compute_terms(runner: Runner, source: Source, points: Arrays) -> Array:
    """Return (point, term) from this version of the runner's program, on the interpreter."""
    bound = runner.interpreter.bind(source, runner.data(log_lik=True), 0, 1)
    return bound.generate(points)[runner.tempered.names.log_lik]


def _has_branching_functions(program: Program) -> bool:
    """Tell whether any of the program's functions has an `if`."""
    bodies = (stmt for function in program.functions for stmt in syntax.walk(function.body or ()))
    return any(stmt.kind == "if" for stmt in bodies)


def _digest(values: Array) -> str:
    """Return a hash of these whole numbers."""
    return hashlib.sha256(values.astype("<i8").tobytes()).hexdigest()
