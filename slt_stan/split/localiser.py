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
# Stan's own transforms, which each have a `_jacobian` and a `_constrain` function.
_TRANSFORMS = frozenset(
    """lower_bound upper_bound lower_upper_bound offset_multiplier ordered positive_ordered simplex
    sum_to_zero unit_vector cholesky_factor_corr cholesky_factor_cov corr_matrix cov_matrix
    stochastic_column stochastic_row""".split()  # noqa: SIM905
)


@dataclass(frozen=True)
class Localised:
    """The localised program, and the names of the data that it adds."""

    program: Program
    gamma: str  # the data variable that holds the localiser's strength
    centres: Mapping[str, str]  # the data variable that holds each parameter's value at the point
    sizes: Mapping[str, tuple[str, ...]]  # and those that hold its shape

    def data(self, point: Mapping[str, Array], gamma: float) -> dict[str, Any]:
        """Return the added data, for a localiser of strength `gamma` around `point`."""
        values: dict[str, Any] = {self.gamma: gamma}
        for parameter, centre in self.centres.items():
            values[centre] = point[parameter]
            values |= zip(self.sizes[parameter], np.shape(point[parameter]), strict=True)
        return values


def localise(
    tempered: Program,
    fresh: Namer,
    data: Mapping[str, Any],
    inv_temp: str,
    total: str,
    free: Collection[str],
) -> Localised:
    """Return the localised program, whose only output is `total`.

    The parameters that are not `free` become data.
    """
    declared = tempered.find_declarations("parameters")
    gamma = fresh("gamma")
    centres = {key: fresh(f"{key}_at") if key in free else key for key in declared}
    sizes: dict[str, tuple[str, ...]] = {}
    added = [Stmt("declare", gamma, type=_REAL)]
    bound_checks = []  # of the parameters that become data, where a free one bounds them
    localiser_terms = []
    for key, stmt in declared.items():
        assert stmt.type is not None
        # A declared size may come from transformed data, which the data block cannot see.
        sizes[key] = tuple(fresh(f"{key}_size") for _ in stmt.type.shape)
        shape = tuple(map(name, sizes[key]))
        arrays = len(stmt.type.array_sizes)
        plain = TypeSpec(stmt.type.plain_base, shape[:arrays], shape[arrays:])
        added += [Stmt("declare", size, type=TypeSpec("int")) for size in sizes[key]]
        added.append(Stmt("declare", centres[key], type=plain))
        bounds = tuple((side, b) for side, b in stmt.type.constraints if side in ("lower", "upper"))
        if key in free:
            localiser_terms.append(
                _write_localiser(name(key), name(centres[key]), plain, name(gamma), fresh)
            )
        elif any(bound.names() & set(free) for _, bound in bounds):
            spec = dataclasses.replace(plain, constraints=bounds)
            bound_checks.append(
                Stmt("declare", fresh(key), (name(key),), type=spec, origin=stmt.origin)
            )
    derived = _drop_densities(tempered.block(TRANSFORMED))
    summing = _extract_summing(tempered, data, total)
    power = Stmt("target", "", (binary(name(inv_temp), "*", name(total)),))
    blocks = {
        "data": (*tempered.block("data"), *added),
        "parameters": tuple(stmt for key, stmt in declared.items() if key in free),
        TRANSFORMED: (*bound_checks, *derived),
        "model": (*syntax.drop_constraints(summing), power, *localiser_terms),
        GENERATED: summing,
    }
    functions = tuple(
        dataclasses.replace(f, body=_drop_densities(f.body)) if f.body else f
        for f in tempered.functions
    )
    return Localised(Program(functions, {**tempered.blocks, **blocks}), gamma, centres, sizes)


def _write_localiser(value: Expr, centre: Expr, spec: TypeSpec, gamma: Expr, fresh: Namer) -> Stmt:
    """Return a statement that adds −γ‖value − centre‖²/2 to the target."""
    if spec.array_sizes and (spec.sizes or len(spec.array_sizes) > 1):
        counter = name(fresh("i"))
        inner = dataclasses.replace(spec, array_sizes=spec.array_sizes[1:])
        body = _write_localiser(
            syntax.index(value, counter), syntax.index(centre, counter), inner, gamma, fresh
        )
        return Stmt("for", counter.text, (syntax.span(number(1), spec.array_sizes[0]),), (body,))
    if spec.shape:
        squared = call("dot_self", binary(call("to_vector", value), "-", call("to_vector", centre)))
    else:
        squared = call("square", binary(value, "-", centre))
    return Stmt("target", "", (binary(binary(Expr("literal", "-0.5"), "*", gamma), "*", squared),))


def _extract_summing(tempered: Program, data: Mapping[str, Any], total: str) -> Body:
    """Return the generated quantities that make up the total, with the checks among them."""
    body = tuple(
        stmt
        for stmt in tempered.block(GENERATED)
        if stmt.kind != "if" or evaluate(stmt.exprs[0], data) != 0
    )
    if total not in tempered.find_declarations(GENERATED):
        return ()
    return slicing.only(body, [s for s in syntax.walk(body) if "reject" in s.calls()], [total])


def _drop_densities(body: Body) -> Body:
    """Return the body without what adds to the target: outside the model block, that is prior."""

    def drop_jacobian(node: Expr) -> Expr:
        if node.kind != "call" or not node.text.endswith("_jacobian"):
            return node
        if node.text.removesuffix("_jacobian") not in _TRANSFORMS:
            return node
        return call(node.text.replace("_jacobian", "_constrain"), *node.args)

    adding = [s for s in syntax.walk(body) if s.kind in ("tilde", "target") or s.is_jacobian]
    return tuple(
        stmt.transform(drop_jacobian)
        for stmt in slicing.replace_statements(body, dict.fromkeys(adding, ()))
    )
