"""Make a prior wider or narrower, by a factor that is passed as data."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from slt_stan.language import syntax
from slt_stan.language.evaluate import evaluate
from slt_stan.language.printer import show
from slt_stan.language.syntax import Body, Expr, Program, Stmt, TypeSpec, binary, call, name, number
from slt_stan.language.types import Scope, Type, Types
from slt_stan.split.conditioning import COPY_SUFFIX
from slt_stan.split.distributions import SUPPORTS, WIDENING_POWERS
from slt_stan.split.flow import Flow
from slt_stan.split.hypotheses import Part
from slt_stan.split.variates import base_of

WIDTH, _CHOSEN = "slt_prior_width", "slt_prior_chosen"


@dataclass(frozen=True)
class Density:
    family: str
    args: tuple[Expr, ...]  # the variate first

    def __str__(self) -> str:
        variate = show(self.args[0]).replace(self.variable, self.parameter, 1)
        return f"{variate} ~ {self.family}({', '.join(map(show, self.args[1:]))})"

    @property
    def variable(self) -> str:
        """The one that is plainly its variate, if any."""
        return base_of(self.args[0])

    @property
    def parameter(self) -> str:
        """As the user named it, before any hypothesis."""
        return self.variable.removesuffix(COPY_SUFFIX)

    @property
    def element(self) -> tuple[int, ...]:
        """The indices of its variate, if they are numbers."""
        places = self.args[0].args[1:] if self.args[0].kind == "index" else ()
        return tuple(int(p.text) for p in places) if all(p.text.isdigit() for p in places) else ()

    def distribution(self, data: Mapping[str, Any]) -> str:
        """With numbers for the data that it names, so that two programs' can be compared."""
        if self.family == "std_normal":
            return "normal(0, 1)"
        values = [evaluate(arg, data) for arg in self.args[1:]]
        shown = (
            show(arg) if value is None or np.ndim(value) else f"{value:.10g}"
            for arg, value in zip(self.args[1:], values, strict=True)
        )
        return f"{self.family}({', '.join(shown)})"


def priors(prior: Program) -> list[Density]:
    """Each density of parameters, once."""
    flow = Flow(prior, ())
    found = (Density(*density) for stmt in _statements(prior) for density in stmt.densities())
    own = [d for d in dict.fromkeys(found) if flow.parameters(d.args[0])]
    # Where a hypothesis leaves the prior on the parameter itself, its copy's is of idle elements.
    stated = {d.variable for d in own}
    return [d for d in own if d.parameter == d.variable or d.parameter not in stated]


def constants(prior: Program, data: Mapping[str, Any]) -> dict[str, Any]:
    """The data, and the variables that are computed from them once and for all."""
    everything = list(syntax.walk(prior.statements()))
    changed, values = {k for s in everything if s.kind == "assign" for k in s.writes()}, dict(data)
    for stmt in everything:
        if stmt.kind == "declare" and stmt.exprs and stmt.text not in changed:
            values[stmt.text] = evaluate(stmt.exprs[0], values)
    return values


def why_fixed(density: Density, prior: Program, data: Mapping[str, Any]) -> str:
    """Why it has no width to vary, or nothing."""
    if density.family == "uniform":
        ends = [evaluate(arg, data) for arg in density.args[1:]]
        is_free = all(end is not None and not np.ndim(end) for end in ends) and ends != [0, 1]
        return "" if is_free else "its ends are no matter of choice"
    is_own = prior.definitions(f"{density.family}_lpdf")
    has_width = density.family in (*WIDENING_POWERS, "std_normal") and not is_own
    return "" if has_width else "it has no width"


def is_latent(density: Density, whole: Program) -> bool:
    """Whether it is of effects whose spread is another parameter, with a prior of its own."""
    declared, flow = whole.declared("parameters"), Flow(whole, ())
    if (
        density.variable not in declared
        or not (declared[density.variable].type or TypeSpec("")).shape
    ):
        return False

    parameters = flow.parameters
    if parameters(*density.args[1:]):
        # Unlike the noise's scale, a hierarchy's has no part in the likelihood.
        scored = (
            args for s in _statements(whole) for _, args in s.densities() if not parameters(args[0])
        )
        return not parameters(density.args[-1]) & parameters(
            *(arg for args in scored for arg in args)
        )
    for node in (node for s in _statements(whole) for e in s.exprs for node in e.walk()):
        is_product = node.text in ("*", ".*") or (
            node.kind == "call" and whole.definitions(node.text)
        )
        own = [arg for arg in node.args if base_of(arg) == density.variable]
        if is_product and own and parameters(*node.args) - {density.variable}:
            is_scale = (declared[density.variable].type or TypeSpec("")).constraints
            return density.distribution({}) == "normal(0, 1)" and not is_scale
    return False


def widened(
    program: Program,
    densities: Mapping[Density, Part | None],
    data: Mapping[str, Any],
    complaint: Callable[[str], str],
) -> Program:
    """A density's `Part` names the only elements whose prior is to change."""
    types, masks = Types(program, complaint), dict[Density, str]()
    derived = program.block("transformed data")
    for density, part in densities.items():
        if part:
            masks[density] = f"{_CHOSEN}_{len(masks)}"
            derived += _mask(masks[density], part, types.globals[density.variable])

    def wider(density: Density, scope: Scope) -> tuple[str, tuple[Expr, ...]]:
        family, (variate, *args) = density.family, density.args
        if family == "uniform":
            return family, (variate, *_ends(args[0], args[1], data))
        if family == "std_normal":
            family, args = "normal", [number(0), number(1)]
        chosen = variate.transformed(
            syntax.substitute({density.variable: name(masks.get(density, ""))})
        )
        is_many = density in masks and (kind := types.of(variate, scope)) and kind.rank
        for k, power in enumerate(WIDENING_POWERS[family]):
            kind = types.of(args[k], scope) or Type("real")
            if not power:
                continue
            if is_many or (kind.array_dims and kind.rank == 1):
                args[k] = call("to_vector", args[k]) if kind.rank else args[k]
            exponent = number(power)
            if density in masks:
                exponent = binary(exponent, "*", call("to_vector", chosen) if is_many else chosen)
            factor = call("exp", binary(call("log", name(WIDTH)), "*", exponent))
            args[k] = binary(factor, ".*" if is_many and kind.rank else "*", args[k])
        return family, (variate, *args)

    def changed(body: Body) -> Body:
        scopes = types.scopes(body)

        def statement(stmt: Stmt) -> Stmt:
            def in_call(node: Expr) -> Expr:
                family, _, suffix = node.text.rpartition("_")
                is_density = node.kind == "call" and node.text.endswith(syntax.DENSITY_SUFFIXES)
                if not is_density or Density(family, node.args) not in densities:
                    return node
                family, args = wider(Density(family, node.args), scopes[stmt])
                return call(f"{family}_{suffix}", *args)

            if stmt.kind == "tilde" and Density(stmt.text, stmt.exprs) in densities:
                family, args = wider(Density(stmt.text, stmt.exprs), scopes[stmt])
                return replace(stmt, text=family, exprs=args)
            inner, otherwise = (tuple(map(statement, own)) for own in (stmt.body, stmt.otherwise))
            exprs = tuple(expr.transformed(in_call) for expr in stmt.exprs)
            return replace(stmt, exprs=exprs, body=inner, otherwise=otherwise)

        return tuple(map(statement, body))

    uniform = {d.variable: d.args[1:] for d in densities if d.family == "uniform"}
    blocks = {title: changed(program.block(title)) for title in syntax.DENSITY_BLOCKS} | {
        "data": (*program.block("data"), Stmt("declare", WIDTH, type=TypeSpec("real"))),
        "transformed data": derived,
        "parameters": tuple(
            _rebounded(s, uniform.get(s.text), data) for s in program.block("parameters")
        ),
    }
    return program.with_blocks(blocks)


def can_single_out(density: Density) -> bool:
    return density.family in SUPPORTS


def _statements(program: Program) -> Iterator[Stmt]:
    return syntax.walk(program.statements(*syntax.DENSITY_BLOCKS))


def _mask(variable: str, part: Part, spec: TypeSpec) -> Body:
    """Shaped like the parameter, with 1 for the part's elements and 0 for the others."""
    whole = Part(part.name, ((1, None),) * len(part.axes))

    def filled(where: Part, value: int) -> Stmt:
        counters = syntax.Namer([])
        return where.for_each(
            spec,
            lambda _: counters(f"{variable}_index"),
            lambda at: Stmt("assign", "=", (at(variable), number(value))),
        )

    return Stmt("declare", variable, type=spec.unconstrained()), filled(whole, 0), filled(part, 1)


def _ends(low: Expr, high: Expr, data: Mapping[str, Any]) -> tuple[Expr, Expr]:
    """A range keeps an end at zero, and otherwise its middle."""
    at = [evaluate(end, data) for end in (low, high)]
    middle = number(0) if 0 in at else binary(Expr("literal", "0.5"), "*", binary(low, "+", high))
    first, second = (
        end
        if value == 0
        else binary(middle, "+", binary(name(WIDTH), "*", binary(end, "-", middle)))
        for end, value in zip((low, high), at, strict=True)
    )
    return first, second


def _rebounded(stmt: Stmt, ends: tuple[Expr, ...] | None, data: Mapping[str, Any]) -> Stmt:
    """Declared bounds that only repeat a uniform prior's ends move with them."""
    if not ends or not stmt.type:
        return stmt
    new = dict(
        zip(("lower", "upper"), zip(ends, _ends(ends[0], ends[1], data), strict=True), strict=True)
    )
    constraints = tuple(
        (
            key,
            new[key][1]
            if key in new and evaluate(bound, data) == evaluate(new[key][0], data)
            else bound,
        )
        for key, bound in stmt.type.constraints
    )
    return replace(stmt, type=replace(stmt.type, constraints=constraints))
