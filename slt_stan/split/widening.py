"""Make a prior wider or narrower, by a factor that is passed as data."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from slt_stan.language import syntax
from slt_stan.language.printer import show
from slt_stan.language.syntax import Body, Expr, Program, Stmt, TypeSpec
from slt_stan.split.flow import Flow

WIDTH = "slt_prior_width"
_BLOCKS = ("transformed parameters", "model")
# The power of the factor that each argument is multiplied by. A family with no scale keeps its
# mean, and has its concentration divided by the factor squared.
_POWERS = {
    **dict.fromkeys(
        [
            "normal",
            "cauchy",
            "logistic",
            "double_exponential",
            "gumbel",
            "lognormal",
            "weibull",
            "multi_normal_cholesky",
        ],
        (0, 1),
    ),
    **dict.fromkeys(["gamma", "inv_gamma", "beta"], (-2, -2)),
    "student_t": (0, 0, 1),
    "skew_normal": (0, 1, 0),
    "multi_normal": (0, 2),
    "exponential": (-1,),
    "dirichlet": (-2,),
    "lkj_corr": (-2,),
    "lkj_corr_cholesky": (-2,),
}


@dataclass(frozen=True)
class Density:
    family: str
    args: tuple[Expr, ...]  # the variate first

    def __str__(self) -> str:
        return f"{show(self.args[0])} ~ {self.family}({', '.join(map(show, self.args[1:]))})"


def top_level(prior: Program) -> Iterator[Density]:
    """The densities of parameters that hold no other parameter, and that have a width."""
    flow = Flow(prior, ())
    for stmt in syntax.walk(s for title in _BLOCKS for s in prior.block(title)):
        for family, args in stmt.densities():
            variate, *others = (flow.value(arg, flow.ever).parameters for arg in args)
            if (
                family in _POWERS
                and variate
                and not any(others)
                and not prior.definitions(f"{family}_lpdf")
            ):
                yield Density(family, args)


def widened(program: Program, density: Density) -> Program:
    def wider(args: tuple[Expr, ...]) -> tuple[Expr, ...]:
        factors = (
            syntax.call("pow", syntax.name(WIDTH), syntax.number(p))
            for p in _POWERS[density.family]
        )
        scaled = (
            syntax.binary(factor, "*", arg) if power else arg
            for arg, power, factor in zip(args[1:], _POWERS[density.family], factors, strict=True)
        )
        return args[0], *scaled

    def in_calls(node: Expr) -> Expr:
        is_density = node.kind == "call" and node.text.endswith(syntax.DENSITY_SUFFIXES)
        is_it = is_density and Density(node.text.rpartition("_")[0], node.args) == density
        return replace(node, args=wider(node.args)) if is_it else node

    def in_statements(body: Body) -> Body:
        return tuple(
            replace(stmt, exprs=wider(stmt.exprs))
            if stmt.kind == "tilde" and Density(stmt.text, stmt.exprs) == density
            else replace(
                stmt, body=in_statements(stmt.body), otherwise=in_statements(stmt.otherwise)
            )
            for stmt in body
        )

    blocks = {
        t: in_statements(tuple(s.transformed(in_calls) for s in program.block(t))) for t in _BLOCKS
    }
    width = Stmt("declare", WIDTH, type=TypeSpec("real"))
    return program.with_blocks({**blocks, "data": (*program.block("data"), width)})
