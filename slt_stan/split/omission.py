"""Write the program that leaves out some of the likelihood's terms, chosen by data."""

from slt_stan.language import syntax
from slt_stan.language.syntax import Expr, Program, Stmt, TypeSpec, binary, call, name, number
from slt_stan.split import slicing
from slt_stan.split.rewrite import GENERATED, Names


def without_terms(tempered: Program, names: Names, shares: str, count: int) -> Program:
    """Return the program in which the data vector `shares` says how much of each term to omit."""

    def switch_on(expr: Expr) -> Expr:
        """Return 1 in place of the switch that keeps the pointwise terms."""
        return number(1) if expr == name(names.keep_log_lik) else expr

    pointwise = slicing.only(tempered.block(GENERATED), [], [names.log_lik])
    left_out = call("dot_product", name(shares), name(names.log_lik))
    subtraction = Stmt(
        "target", "", (binary(binary(number(0), "-", name(names.inv_temp)), "*", left_out),)
    )
    body = (*(stmt.transform(switch_on) for stmt in pointwise), subtraction)
    declaration = Stmt("declare", shares, type=TypeSpec("vector", (), (number(count),)))
    return tempered.with_blocks(
        {
            "data": (*tempered.block("data"), declaration),
            "model": (*syntax.enclose(tempered.block("model")), Stmt("block", body=body)),
        }
    )
