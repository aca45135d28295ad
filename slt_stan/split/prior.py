"""Write the program of the prior alone.

The tempered program cannot serve for it: its transformed parameters run at every temperature, and
whatever the observed data make fail there would cut a piece out of the prior.
"""

import dataclasses

from slt_stan.language import syntax
from slt_stan.language.syntax import Body, Expr, Program, Stmt
from slt_stan.split import slicing
from slt_stan.split.flow import Flow

TRANSFORMED = "transformed parameters"
_NEVER_FAIL = frozenset(
    """exp log log1p_exp inv_logit sqrt square abs inv pow sum mean sd dot_product dot_self size
    rows cols num_elements rep_vector rep_matrix rep_array to_vector append_row head tail segment
    tanh""".split()  # noqa: SIM905
)


def alone(program: Program, flow: Flow, model: Body) -> tuple[Program, bool]:
    """`model` is the prior's part of the model block. Also whether what it leaves out can fail."""
    body = program.block(TRANSFORMED)
    around = dict(syntax.walk_with_parents(body))

    def sees(*exprs: Expr) -> bool:
        return any(flow.value(expr, flow.ever).sources for expr in exprs)

    def has_blind_bounds(stmt: Stmt) -> bool:
        return not stmt.type or not sees(*(bound for _, bound in stmt.type.constraints))

    def is_blind(stmt: Stmt) -> bool:
        own = (*stmt.exprs, *map(syntax.name, stmt.writes()))
        return not sees(*own, *(expr for parent in around[stmt] for expr in parent.exprs))

    # A check that the data have no part in is a bound of the prior's own.
    seeds = [
        stmt
        for stmt in around
        if any(function.endswith(("_lp", "_jacobian")) for function in stmt.calls())
        or ((stmt.kind == "call" or stmt.is_jacobian or stmt.writes()) and is_blind(stmt))
    ]
    kept = slicing.needed_by(body, seeds, slicing.reads(model))

    def unbounded(stmt: Stmt) -> Body | None:
        is_cut = stmt.type and not (has_blind_bounds(stmt) and is_blind(stmt))
        return syntax.unconstrained((stmt,)) if is_cut else None

    can_fail = any(
        (_is_constrained(stmt) and unbounded(stmt))
        or (stmt not in kept and stmt.calls() - _NEVER_FAIL)
        for stmt in around
    )
    blocks = {
        title: body for title, body in program.blocks.items() if title != "generated quantities"
    }
    blocks |= {TRANSFORMED: slicing.rebuilt(body, kept, unbounded), "model": model}
    return dataclasses.replace(program, blocks=blocks), can_fail


def _is_constrained(stmt: Stmt) -> bool:
    return stmt.type is not None and stmt.type != stmt.type.unconstrained()
