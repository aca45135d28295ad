"""A prior that is a mixture, with each mixture replaced by one of its two components."""

import functools

from slt_stan.language.printer import text_of
from slt_stan.language.syntax import Body, Expr, Program, bracket

_MIXTURES = {"log_mix": 3, "log_sum_exp": 2}  # with their numbers of arguments


def write_components(prior: Program) -> list[str]:
    """Return its texts with only the first components and only the second, if it has mixtures."""
    texts = [text_of(_keep(prior, side)) for side in (-2, -1)]
    return texts if texts[0] != texts[1] else []


def _keep(prior: Program, side: int) -> Program:
    def rewrite(body: Body) -> Body:
        return tuple(stmt.transform(functools.partial(_choose, side)) for stmt in body)

    return prior.transform_functions(rewrite).with_blocks({"model": rewrite(prior.block("model"))})


def _choose(side: int, expr: Expr) -> Expr:
    is_mixture = expr.kind == "call" and _MIXTURES.get(expr.text) == len(expr.args)
    return bracket(expr.args[side]) if is_mixture else expr
