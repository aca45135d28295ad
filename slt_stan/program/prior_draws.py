"""What a user's prior must satisfy to be drawn from, and what follows from its draws."""

import contextlib
from collections.abc import Sequence

from slt_stan.core import Array
from slt_stan.language import syntax
from slt_stan.language.printer import text_of
from slt_stan.posterior.observations import Arrays
from slt_stan.program.posterior import find_cautions
from slt_stan.program.runner import Runner
from slt_stan.results import InputError, RunError
from slt_stan.split import slicing
from slt_stan.split.flow import Flow
from slt_stan.split.roles import refusal

_GIVEN_OBSERVED = (
    "This gives a parameter a distribution that depends on observed values, as for a gap in a "
    "series. So it cannot be drawn before them. For a prior predictive, pass data with no gaps."
)


def require_drawable(runner: Runner, observed: Sequence[str]) -> None:
    """Raise if the prior is improper, or is no distribution until the data are known."""
    cautions, prior = find_cautions(runner, None), runner.tempered.prior_alone
    if cautions.improper:
        raise InputError(
            f"The prior of {', '.join(map(str, cautions.improper))} is improper, so nothing can be "
            "drawn from it. Give it a proper prior. slt.posterior_predictive needs none."
        )
    if cautions.why_no_evidence:
        raise InputError(cautions.why_no_evidence)
    if not prior:
        return
    flow = Flow(prior, observed)
    for stmt in syntax.walk(prior.block("model")):
        arguments = (argument for _, (_, *rest) in stmt.densities() for argument in rest)
        if any(flow.value(argument, flow.ever).observed for argument in arguments):
            written = runner.tempered.original.find_statement(stmt.origin)
            raise refusal(written or stmt, _GIVEN_OBSERVED)


def uses_summary(runner: Runner, observed: Sequence[str]) -> bool:
    """Tell whether the prior is built from a summary of the observed values, such as their mean."""
    prior = runner.tempered.prior_alone
    if not prior:
        return False
    flow = Flow(prior, observed)
    statements = syntax.walk(prior.statements("parameters", "model"))
    return any(flow.value(x, flow.ever).summarised for s in statements for x in s.expressions())


def derive(runner: Runner, observed: Sequence[str], points: Arrays) -> dict[str, Array]:
    """Return the transformed parameters that the observed values have no part in."""
    program = runner.tempered.original
    flow, declared = Flow(program, observed), program.find_declarations("transformed parameters")
    wanted = [name for name in declared if name in flow.ever and not flow.ever[name].sources]
    if not (wanted and points):
        return {}
    code = slicing.only(program.block("transformed parameters"), [], wanted)
    blocks = {"transformed parameters": (), "model": ()}
    moved = program.with_blocks({**blocks, "generated quantities": syntax.drop_constraints(code)})
    source = runner.original.with_text(text_of(moved))
    with contextlib.suppress(RunError):  # as where they come of an `_lp` function
        output = runner.interpreter.bind(source, runner.values, 0, 1).generate(points)
        return {name: output[name] for name in wanted if name in output}
    return {}
