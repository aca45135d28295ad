"""Equivalent forms of densities that Stan computes as rounding noise at a huge shape.

A vague prior lets chains go there, and the noise then traps them or hides the posterior's tail.
"""

import dataclasses

from slt_stan.language import syntax
from slt_stan.language.syntax import Body, Expr, Program
from slt_stan.split import slicing

# The shape's place among the arguments, and the value from which the density is at its limit.
_SHAPES = {
    "student_t": (1, Expr("literal", "1e8")),
    "multi_student_t": (1, Expr("literal", "1e8")),
    "multi_student_t_cholesky": (1, Expr("literal", "1e8")),
    "neg_binomial_2": (2, Expr("literal", "1e11")),
    "neg_binomial_2_log": (2, Expr("literal", "1e11")),
}
_GLM_ARGUMENTS = 5  # the variate, the design, the intercept, the slopes and the shape


def with_stable_densities(program: Program) -> Program:
    """Return the program with each such shape capped where its density has reached its limit."""
    parameters = program.find_declarations("parameters").keys()

    def stabilise(family: str, args: tuple[Expr, ...]) -> tuple[str, tuple[Expr, ...]]:
        """Return the family and arguments of a density's stable form."""
        if family == "neg_binomial_2_log_glm" and len(args) == _GLM_ARGUMENTS:
            y, x, intercept, slopes, shape = args
            mean = syntax.binary(intercept, "+", syntax.binary(x, "*", slopes))
            family = "neg_binomial_2_log"
            args = (y, mean, shape)
        place, limit = _SHAPES.get(family, (len(args), None))
        # Only a parameter itself is capped: an expression might be NaN, which fmin would hide.
        if limit and place < len(args) and _variable_of(args[place]) in parameters:
            args = (*args[:place], syntax.call("fmin", args[place], limit), *args[place + 1 :])
        return family, args

    def stabilise_call(node: Expr) -> Expr:
        """Return a density's call in its stable form, and any other node as it is."""
        family, _, suffix = node.text.rpartition("_")
        if node.kind != "call" or not family or suffix == "rng":
            return node
        family, args = stabilise(family, node.args)
        return syntax.call(f"{family}_{suffix}", *args)

    def stabilise_body(body: Body) -> Body:
        """Return the statements with every density in its stable form."""
        tildes = {}
        for stmt in syntax.walk(body):
            if stmt.kind != "tilde":
                continue
            family, args = stabilise(stmt.text, stmt.exprs)
            if args != stmt.exprs:
                tildes[stmt] = (dataclasses.replace(stmt, text=family, exprs=args),)
        return tuple(
            stmt.transform(stabilise_call) for stmt in slicing.replace_statements(body, tildes)
        )

    return Program(
        tuple(
            dataclasses.replace(f, body=f.body and stabilise_body(f.body))
            for f in program.functions
        ),
        {title: stabilise_body(body) for title, body in program.blocks.items()},
    )


def _variable_of(expr: Expr) -> str:
    """Return the variable that the expression is, or is indexed from; or nothing."""
    expr = expr.bare()
    if expr.kind == "index":
        return _variable_of(expr.args[0])
    return expr.text if expr.kind == "name" else ""
