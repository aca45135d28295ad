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
    """Return the prior's program, and whether what it leaves out can fail.

    `model` is the prior's part of the model block.
    """
    body = program.block(TRANSFORMED)
    parents = dict(syntax.walk_with_parents(body))

    def sees_observed(*exprs: Expr) -> bool:
        """Tell whether any of the expressions depends on the observed data."""
        return any(flow.value(expr, flow.ever).sources for expr in exprs)

    def has_blind_bounds(stmt: Stmt) -> bool:
        """Tell whether the observed data have no part in the declared bounds, if any."""
        return not stmt.type or not sees_observed(*(bound for _, bound in stmt.type.constraints))

    def is_blind(stmt: Stmt) -> bool:
        """Tell whether the observed data have no part in the statement, or in whether it runs."""
        exprs = (*stmt.exprs, *map(syntax.name, stmt.writes()))
        return not sees_observed(
            *exprs, *(expr for parent in parents[stmt] for expr in parent.exprs)
        )

    # Only the likelihood needs what comes of a solver, unless the prior itself reads it.
    solved = _find_solved(program, body)

    def is_check(stmt: Stmt) -> bool:
        """Tell whether the statement may fail, and needs no solver."""
        may_fail = stmt.kind == "call" or _is_constrained(stmt) or stmt.calls() - _NEVER_FAIL
        needs = {word for s in (stmt, *parents[stmt]) for word in s.reads()} | stmt.writes()
        return bool(may_fail) and stmt.kind in ("call", "declare", "assign") and not needs & solved

    # A check that the data have no part in is a bound of the prior's own.
    seeds = [
        stmt
        for stmt in parents
        if any(function.endswith(("_lp", "_jacobian")) for function in stmt.calls())
        or ((stmt.is_jacobian or is_check(stmt)) and is_blind(stmt))
    ]
    checked = {stmt.text for stmt in seeds if _is_constrained(stmt)}
    kept = slicing.needed_by(body, seeds, slicing.reads(model) | checked)

    def drop_bounds(stmt: Stmt) -> Body | None:
        """Return a declaration without bounds if the observed data bear on it, else None."""
        is_cut = stmt.type and not (has_blind_bounds(stmt) and is_blind(stmt))
        return syntax.drop_constraints((stmt,)) if is_cut else None

    can_fail = any(
        (_is_constrained(stmt) and (stmt not in kept or drop_bounds(stmt)))
        or (stmt not in kept and stmt.calls() - _NEVER_FAIL)
        for stmt in parents
    )
    blocks = {
        title: body for title, body in program.blocks.items() if title != "generated quantities"
    }
    blocks |= {TRANSFORMED: slicing.rebuilt(body, kept, drop_bounds), "model": model}
    return dataclasses.replace(program, blocks=blocks), can_fail


def _find_solved(program: Program, body: Body) -> set[str]:
    """Return the variables that come of a solver, as far as two passes over the body show."""
    solved: set[str] = set()
    for _ in range(2):
        for stmt in syntax.walk(body):
            if stmt.reads() & solved or any(map(syntax.SOLVERS.match, _find_calls(program, stmt))):
                solved |= stmt.writes()
    return solved


def _find_calls(program: Program, stmt: Stmt) -> set[str]:
    """Return the functions that a statement calls, directly or through the user's functions."""
    called: set[str] = set()
    waiting = stmt.calls()
    while waiting:
        called |= waiting
        bodies = (f.body or () for name in waiting for f in program.definitions(name))
        inner = {name for body in bodies for s in syntax.walk(body) for name in s.calls()}
        waiting = inner - called
    return called


def _is_constrained(stmt: Stmt) -> bool:
    """Tell whether the statement declares a constrained variable."""
    return stmt.type is not None and stmt.type != stmt.type.drop_constraints()
