"""Make a prior wider or narrower, by a factor that is passed as data."""

from collections.abc import Callable, Collection, Iterator, Mapping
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

WIDTH = "slt_prior_width"  # the factor's name in the data block
_CHOSEN = "slt_prior_chosen"  # the start of each mask's name


@dataclass(frozen=True)
class Density:
    """A density as a program states it."""

    family: str
    args: tuple[Expr, ...]  # the variate first

    def __str__(self) -> str:
        variate = show(self.args[0]).replace(self.variable, self.parameter, 1)
        return f"{variate} ~ {self.family}({', '.join(map(show, self.args[1:]))})"

    @property
    def variable(self) -> str:
        """The variable that is plainly its variate, if any."""
        return base_of(self.args[0])

    @property
    def parameter(self) -> str:
        """The variable as the user named it, before any hypothesis."""
        return self.variable.removesuffix(COPY_SUFFIX)

    @property
    def element(self) -> tuple[int, ...]:
        """The indices of its variate, if they are numbers."""
        places = self.args[0].args[1:] if self.args[0].kind == "index" else ()
        return tuple(int(p.text) for p in places) if all(p.text.isdigit() for p in places) else ()

    def distribution(self, data: Mapping[str, Any]) -> str:
        """Return its text with numbers for the data it names, so that programs can be compared."""
        if self.family == "std_normal":
            return "normal(0, 1)"
        values = [evaluate(arg, data) for arg in self.args[1:]]
        shown = (
            show(arg) if value is None or np.ndim(value) else f"{value:.10g}"
            for arg, value in zip(self.args[1:], values, strict=True)
        )
        return f"{self.family}({', '.join(shown)})"


def priors(prior: Program) -> list[Density]:
    """Return each density of parameters, once."""
    flow = Flow(prior, ())
    densities = (
        Density(*density) for stmt in _walk_statements(prior) for density in stmt.densities()
    )
    of_parameters = [d for d in dict.fromkeys(densities) if flow.parameters(d.args[0])]
    # Where a hypothesis leaves the prior on the parameter itself, its copy's is of idle elements.
    stated = {d.variable for d in of_parameters}
    return [d for d in of_parameters if d.parameter == d.variable or d.parameter not in stated]


def constants(prior: Program, data: Mapping[str, Any]) -> dict[str, Any]:
    """Return the data, and the variables that are computed from them once and for all."""
    everything = list(syntax.walk(prior.statements()))
    changed = {k for s in everything if s.kind == "assign" for k in s.writes()}
    values = dict(data)
    for stmt in everything:
        if stmt.kind == "declare" and stmt.exprs and stmt.text not in changed:
            values[stmt.text] = evaluate(stmt.exprs[0], values)
    return values


def why_fixed(density: Density, prior: Program, data: Mapping[str, Any]) -> str:
    """Return why the density has no width to vary, or nothing."""
    if density.family == "uniform":
        ends = [evaluate(arg, data) for arg in density.args[1:]]
        is_free = all(end is not None and not np.ndim(end) for end in ends) and ends != [0, 1]
        return "" if is_free else "its ends are no matter of choice"
    is_user_defined = prior.definitions(f"{density.family}_lpdf")
    has_width = density.family in (*WIDENING_POWERS, "std_normal") and not is_user_defined
    return "" if has_width else "it has no width"


def is_latent(density: Density, whole: Program) -> bool:
    """Tell whether it is of effects whose spread is another parameter, with a prior of its own."""
    declared = whole.find_declarations("parameters")
    parameters = Flow(whole, ()).parameters
    spec = declared[density.variable].type if density.variable in declared else None
    if not spec or not spec.shape:
        return False
    if parameters(*density.args[1:]):
        # Unlike the noise's scale, a hierarchy's has no part in the likelihood.
        of_data = (
            args
            for s in _walk_statements(whole)
            for _, args in s.densities()
            if not parameters(args[0])
        )
        in_likelihood = parameters(*(arg for args in of_data for arg in args))
        return not parameters(density.args[-1]) & in_likelihood
    # Non-centred effects are standard normals that another parameter multiplies.
    for node in (node for s in _walk_statements(whole) for e in s.exprs for node in e.walk()):
        is_product = node.text in ("*", ".*") or (
            node.kind == "call" and whole.definitions(node.text)
        )
        has_variable = any(base_of(arg) == density.variable for arg in node.args)
        if is_product and has_variable and parameters(*node.args) - {density.variable}:
            is_scale = bool(spec.constraints)
            return density.distribution({}) == "normal(0, 1)" and not is_scale
    return False


def widen(
    program: Program,
    densities: Mapping[Density, Part | None],
    data: Mapping[str, Any],
    complaint: Callable[[str], str],
) -> Program:
    """Return the program with these densities widened by the factor `WIDTH`, a new datum.

    A density's `Part` names the only elements whose prior is to change.
    """
    types = Types(program, complaint)
    masks: dict[Density, str] = {}
    derived = program.block("transformed data")
    for density, part in densities.items():
        if part:
            masks[density] = f"{_CHOSEN}_{len(masks)}"
            derived += _write_mask(masks[density], part, types.globals[density.variable])

    widener = _Widener(densities, masks, types, data)
    uniform = {d.variable: d.args[1:] for d in densities if d.family == "uniform"}
    blocks = {
        title: widener.widen_body(program.block(title)) for title in syntax.DENSITY_BLOCKS
    } | {
        "data": (*program.block("data"), Stmt("declare", WIDTH, type=TypeSpec("real"))),
        "transformed data": derived,
        "parameters": tuple(
            _move_bounds(s, uniform.get(s.text), data) for s in program.block("parameters")
        ),
    }
    return program.with_blocks(blocks)


@dataclass(frozen=True)
class _Widener:
    """The rewriter of the chosen densities, wherever they stand."""

    densities: Collection[Density]
    masks: Mapping[Density, str]  # the mask's name, for each density that changes only in part
    types: Types
    data: Mapping[str, Any]

    def widen_body(self, body: Body) -> Body:
        """Return the statements of a block with the chosen densities widened."""
        scopes = self.types.scopes(body)
        return tuple(self._widen_statement(stmt, scopes) for stmt in body)

    def _widen_statement(self, stmt: Stmt, scopes: Mapping[Stmt, Scope]) -> Stmt:
        """Return the statement with the chosen densities widened, at any depth."""

        def widen_call(node: Expr) -> Expr:
            """Return a chosen density's call widened, and any other node as it is."""
            family, _, suffix = node.text.rpartition("_")
            is_density = node.kind == "call" and node.text.endswith(syntax.DENSITY_SUFFIXES)
            if not is_density or Density(family, node.args) not in self.densities:
                return node
            family, args = self._widen_density(Density(family, node.args), scopes[stmt])
            return call(f"{family}_{suffix}", *args)

        if stmt.kind == "tilde" and Density(stmt.text, stmt.exprs) in self.densities:
            family, args = self._widen_density(Density(stmt.text, stmt.exprs), scopes[stmt])
            return replace(stmt, text=family, exprs=args)
        inner = tuple(self._widen_statement(each, scopes) for each in stmt.body)
        otherwise = tuple(self._widen_statement(each, scopes) for each in stmt.otherwise)
        exprs = tuple(expr.transform(widen_call) for expr in stmt.exprs)
        return replace(stmt, exprs=exprs, body=inner, otherwise=otherwise)

    def _widen_density(self, density: Density, scope: Scope) -> tuple[str, tuple[Expr, ...]]:
        """Return the family and its arguments, each scaled by its power of the width."""
        family = density.family
        variate, *args = density.args
        if family == "uniform":
            return family, (variate, *_widen_ends(args[0], args[1], self.data))
        if family == "std_normal":
            family = "normal"
            args = [number(0), number(1)]
        mask = name(self.masks.get(density, ""))
        chosen = variate.transform(syntax.substitute({density.variable: mask}))
        masked_type = self.types.of(variate, scope) if density in self.masks else None
        is_many = masked_type is not None and masked_type.rank > 0
        for k, power in enumerate(WIDENING_POWERS[family]):
            kind = self.types.of(args[k], scope) or Type("real")
            if not power:
                continue
            if (is_many and kind.rank) or (kind.array_dims and kind.rank == 1):
                args[k] = call("to_vector", args[k])
            exponent = number(power)
            if density in self.masks:
                exponent = binary(exponent, "*", call("to_vector", chosen) if is_many else chosen)
            factor = call("exp", binary(call("log", name(WIDTH)), "*", exponent))
            args[k] = binary(factor, ".*" if is_many and kind.rank else "*", args[k])
        return family, (variate, *args)


def can_single_out(density: Density) -> bool:
    """Tell whether the density can be widened for some of its elements alone."""
    return density.family in SUPPORTS


def _walk_statements(program: Program) -> Iterator[Stmt]:
    """Yield every statement of the blocks that can add to the target."""
    return syntax.walk(program.statements(*syntax.DENSITY_BLOCKS))


def _write_mask(variable: str, part: Part, spec: TypeSpec) -> Body:
    """Return code for a variable like the parameter, with 1 in the part and 0 elsewhere."""
    whole = Part(part.name, ((1, None),) * len(part.axes))

    def fill(where: Part, value: int) -> Stmt:
        """Return a statement that sets these elements of the mask to `value`."""
        counters = syntax.Namer([])
        return where.for_each(
            spec,
            lambda _: counters(f"{variable}_index"),
            lambda at: Stmt("assign", "=", (at(variable), number(value))),
        )

    return Stmt("declare", variable, type=spec.drop_constraints()), fill(whole, 0), fill(part, 1)


def _widen_ends(low: Expr, high: Expr, data: Mapping[str, Any]) -> tuple[Expr, Expr]:
    """Return the ends of a widened range, which keeps an end at zero, and otherwise its middle."""
    values = [evaluate(end, data) for end in (low, high)]
    middle = (
        number(0) if 0 in values else binary(Expr("literal", "0.5"), "*", binary(low, "+", high))
    )

    def move(end: Expr, value: Any) -> Expr:
        """Return the end with its distance from the middle multiplied by the width."""
        if value == 0:
            return end
        return binary(middle, "+", binary(name(WIDTH), "*", binary(end, "-", middle)))

    return move(low, values[0]), move(high, values[1])


def _move_bounds(stmt: Stmt, ends: tuple[Expr, ...] | None, data: Mapping[str, Any]) -> Stmt:
    """Return the declaration with the bounds that only repeat a uniform prior's ends moved too."""
    if not ends or not stmt.type:
        return stmt
    old = dict(zip(("lower", "upper"), ends, strict=True))
    new = dict(zip(("lower", "upper"), _widen_ends(ends[0], ends[1], data), strict=True))
    constraints = []
    for key, bound in stmt.type.constraints:
        repeats_end = key in old and evaluate(bound, data) == evaluate(old[key], data)
        constraints.append((key, new[key] if repeats_end else bound))
    return replace(stmt, type=replace(stmt.type, constraints=tuple(constraints)))
