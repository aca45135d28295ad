"""Write the localised program: a tempered one, with a localiser in place of its prior."""

import dataclasses
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from slt_stan.core import Array
from slt_stan.language import syntax
from slt_stan.language.evaluate import evaluate
from slt_stan.language.syntax import (
    Body,
    Expr,
    Namer,
    Program,
    Stmt,
    TypeSpec,
    binary,
    call,
    name,
    number,
)
from slt_stan.split import slicing

TRANSFORMED, GENERATED = "transformed parameters", "generated quantities"
_REAL = TypeSpec("real")


@dataclass(frozen=True)
class Localised:
    program: Program
    gamma: str
    centres: Mapping[str, str]  # the data variable that holds each parameter's value at the point
    sizes: Mapping[str, tuple[str, ...]]  # and those that hold its shape

    def data(self, point: Mapping[str, Array], gamma: float) -> dict[str, Any]:
        values: dict[str, Any] = {self.gamma: gamma}
        for parameter, centre in self.centres.items():
            values[centre] = point[parameter]
            values |= zip(self.sizes[parameter], np.shape(point[parameter]), strict=True)
        return values


def localised(
    tempered: Program,
    fresh: Namer,
    data: Mapping[str, Any],
    inv_temp: str,
    total: str,
    free: Collection[str],
) -> Localised:
    """The parameters that are not `free` become data. The result's only output is `total`."""
    declared = tempered.declared("parameters")
    gamma = fresh("gamma")
    centres = {key: fresh(f"{key}_at") if key in free else key for key in declared}
    sizes: dict[str, tuple[str, ...]] = {}
    added, walls, pulls = [Stmt("declare", gamma, type=_REAL)], [], []
    for key, stmt in declared.items():
        assert stmt.type is not None
        # A declared size may come from transformed data, which the data block cannot see.
        sizes[key] = tuple(fresh(f"{key}_size") for _ in stmt.type.shape)
        shape, arrays = tuple(map(name, sizes[key])), len(stmt.type.array_sizes)
        plain = TypeSpec(stmt.type.plain_base, shape[:arrays], shape[arrays:])
        added += [Stmt("declare", size, type=TypeSpec("int")) for size in sizes[key]]
        added.append(Stmt("declare", centres[key], type=plain))
        bounds = tuple(c for c in stmt.type.constraints if c[0] in ("lower", "upper"))
        if key in free:
            pulls.append(_pull(name(key), name(centres[key]), plain, name(gamma), fresh))
        elif any(bound.names() & set(free) for _, bound in bounds):
            spec = dataclasses.replace(plain, constraints=bounds)
            walls.append(Stmt("declare", fresh(key), (name(key),), type=spec, origin=stmt.origin))
    derived = _without_densities(tempered.block(TRANSFORMED))
    summing = _summing(tempered, data, total)
    power = Stmt("target", "", (binary(name(inv_temp), "*", name(total)),))
    blocks = {
        "data": (*tempered.block("data"), *added),
        "parameters": tuple(stmt for key, stmt in declared.items() if key in free),
        TRANSFORMED: (*walls, *derived),
        "model": (*syntax.unconstrained(summing), power, *pulls),
        GENERATED: summing,
    }
    functions = tuple(
        dataclasses.replace(f, body=_without_densities(f.body)) if f.body else f
        for f in tempered.functions
    )
    return Localised(Program(functions, {**tempered.blocks, **blocks}), gamma, centres, sizes)


def _pull(value: Expr, centre: Expr, spec: TypeSpec, gamma: Expr, fresh: Namer) -> Stmt:
    """Adds −γ‖value − centre‖²/2."""
    if spec.array_sizes and (spec.sizes or len(spec.array_sizes) > 1):
        counter = name(fresh("i"))
        inner = dataclasses.replace(spec, array_sizes=spec.array_sizes[1:])
        body = _pull(
            syntax.index(value, counter), syntax.index(centre, counter), inner, gamma, fresh
        )
        return Stmt("for", counter.text, (syntax.span(number(1), spec.array_sizes[0]),), (body,))
    if spec.shape:
        squared = call("dot_self", binary(call("to_vector", value), "-", call("to_vector", centre)))
    else:
        squared = call("square", binary(value, "-", centre))
    return Stmt("target", "", (binary(binary(Expr("literal", "-0.5"), "*", gamma), "*", squared),))


def _summing(tempered: Program, data: Mapping[str, Any], total: str) -> Body:
    """The generated quantities that make up the total, with the checks among them."""
    body = tuple(
        stmt
        for stmt in tempered.block(GENERATED)
        if stmt.kind != "if" or evaluate(stmt.exprs[0], data) != 0
    )
    if total not in tempered.declared(GENERATED):
        return ()
    return slicing.only(body, [s for s in syntax.walk(body) if "reject" in s.calls()], [total])


def _without_densities(body: Body) -> Body:
    """Outside the model block, whatever adds to the target belongs to the prior."""

    def plain_transform(node: Expr) -> Expr:
        is_built_in = node.kind == "call" and node.text.removesuffix("_jacobian") in _TRANSFORMS
        is_built_in &= node.text.endswith("_jacobian")
        return (
            call(node.text.replace("_jacobian", "_constrain"), *node.args) if is_built_in else node
        )

    adding = [s for s in syntax.walk(body) if s.kind in ("tilde", "target") or s.is_jacobian]
    return tuple(
        stmt.transformed(plain_transform)
        for stmt in slicing.replaced(body, dict.fromkeys(adding, ()))
    )


_TRANSFORMS = frozenset(
    """lower_bound upper_bound lower_upper_bound offset_multiplier ordered positive_ordered simplex
    sum_to_zero unit_vector cholesky_factor_corr cholesky_factor_cov corr_matrix cov_matrix
    stochastic_column stochastic_row""".split()  # noqa: SIM905
)
