"""What a ranking must know of a user's program, to tell whether two are unlike."""

import contextlib
import hashlib
import json
from collections.abc import Callable

import numpy as np

from slt_stan.core import Array
from slt_stan.language import syntax
from slt_stan.language.syntax import Expr, Program
from slt_stan.posterior.observations import Arrays
from slt_stan.program.runner import Runner
from slt_stan.results import StanError
from slt_stan.split import widening

_MARKS = {"lpdf": 1.0, "lcdf": 2.0**-10, "lccdf": 2.0**-8}


def priors(runner: Runner) -> str:
    """The distributions of each parameter that hold no other parameter, as JSON."""
    if (prior := runner.tempered.prior_alone) is None:
        return ""
    values, found = widening.constants(prior, runner.values), dict[str, list[str]]()
    given = {name for name, value in values.items() if value is not None}
    for density in widening.priors(prior):
        if density.parameter and all(arg.names() <= given for arg in density.args[1:]):
            found.setdefault(density.parameter, []).append(density.distribution(values))
    return json.dumps({name: sorted(set(own)) for name, own in found.items()})


def censored(runner: Runner, points: Arrays | None, owners: Callable[[Arrays], Array]) -> str:
    """How many observations are scored by a probability and by no density; a digest of which; and
    one of their sides, if those can be told. Empty where nothing can.

    A mark is added to every density and a smaller one to every tail, to see which a term gains.
    """
    program, log_lik = runner.source.parsed(), runner.tempered.names.log_lik
    generated = program.block("generated quantities")
    calls = {function for stmt in syntax.walk(generated) for function in stmt.calls()}
    densities = [function for function in calls if function.endswith("_lpdf")]
    if runner.tempered.cautions.is_discrete or not densities:
        return ""
    if runner.layout.is_plain:
        return "none"

    def marked(node: Expr) -> Expr:
        mark = _MARKS.get(node.text.rpartition("_")[2]) if node.kind == "call" else None
        return (
            syntax.grouped(syntax.binary(node, "+", Expr("literal", str(mark)))) if mark else node
        )

    body = tuple(stmt.transformed(marked) for stmt in generated)
    changed = runner.source.rewritten(program.with_blocks({"generated quantities": body}))
    if not (points and runner.has_light_terms):
        return ""
    with contextlib.suppress(StanError), np.errstate(invalid="ignore"):
        before, after = (
            runner.interpreter.bind(source, runner.data(log_lik=True), 0, 1).generate(points)[
                log_lik
            ]
            for source in (runner.source, changed)
        )
        gains = np.nan_to_num(np.abs(after - before), posinf=0).max(axis=0)
        is_censored = (gains < _MARKS["lpdf"] / 10) & (before != 0).any(axis=0)
        if not is_censored.any():
            # A function of the user's may hide its tails.
            return (
                ""
                if any(map(program.definitions, densities)) and _has_branching_functions(program)
                else "none"
            )
        rows = owners(points)[is_censored]
        sides = np.round(gains[is_censored][rows.argsort()] / _MARKS["lcdf"])
        is_told = np.isin(sides * _MARKS["lcdf"], [_MARKS["lcdf"], _MARKS["lccdf"]]).all()
        return f"{len(rows)}:{_digest(np.sort(rows))}:{_digest(sides) if is_told else ''}"
    return ""


def _has_branching_functions(program: Program) -> bool:
    bodies = (stmt for function in program.functions for stmt in syntax.walk(function.body or ()))
    return any(stmt.kind == "if" for stmt in bodies)


def _digest(values: Array) -> str:
    return hashlib.sha256(values.astype("<i8").tobytes()).hexdigest()
