"""Find the elements that a scale of zero holds at the centre of their distribution."""

from collections.abc import Callable
from dataclasses import dataclass

from slt_stan.language import syntax
from slt_stan.language.evaluate import evaluate
from slt_stan.language.printer import headline
from slt_stan.language.syntax import Body, Expr, Program, Stmt, call, number
from slt_stan.language.types import Type, Types
from slt_stan.results import InputError
from slt_stan.split import distributions, slicing
from slt_stan.split.hypotheses import PLAIN, Hypotheses, Part
from slt_stan.split.variates import as_indexed, find_reach

NO_DENSITY = (
    "With a scale of zero this has no density. If it is a hierarchy, write it non-centred: as a "
    "centre plus the scale times parameters whose prior is fixed."
)

IsFactor = Callable[[Stmt, tuple[Expr, ...]], bool]


@dataclass(frozen=True)
class Collapse:
    """One density of a centred hierarchy, which has no spread left."""

    args: tuple[Expr, ...]  # the density's, with its variate first
    parameter: str
    is_whole: bool  # whether it surely reaches every element of the parameter
    replay: Stmt  # sets the elements that it reaches to the centre, however the data choose them
    idle_centre: Expr  # of a prior for those elements in the parameter's copy

    @property
    def centre(self) -> Expr:
        """The location of the density."""
        return self.args[-2]

    def variate_in(self, copy: str) -> Expr:
        """Return the variate, with the parameter's copy in place of the parameter."""
        return self.args[0].transform(syntax.substitute({self.parameter: syntax.name(copy)}))


def find_collapses(
    program: Program, hypotheses: Hypotheses, types: Types, is_factor: IsFactor
) -> list[Collapse]:
    """Return a collapse for each density whose scale the hypotheses hold at zero."""
    zeros = {part.expr for part, value in hypotheses.held.items() if not value}
    collapses = []
    for title in syntax.DENSITY_BLOCKS:
        for stmt, around in syntax.walk_with_parents(program.block(title)):
            for family, args in stmt.densities():
                if family not in distributions.LOCATION_SCALE or not _vanishes(args[-1], zeros):
                    continue
                collapse = _describe(program, program.block(title), types, stmt, around, args)
                if not (collapse and is_factor(stmt, args) and _keeps_centre(stmt, args[-2])):
                    raise InputError(f"{stmt.origin}: `{headline(stmt)}`\n{NO_DENSITY}")
                _require_no_conflict(collapse, hypotheses)
                collapses.append(collapse)
    return collapses


def _describe(
    program: Program, block: Body, types: Types, stmt: Stmt, around: Body, args: tuple[Expr, ...]
) -> Collapse | None:
    """Return the collapse, or None where the elements or their centre cannot be written out."""
    specs = {k: s.type for k, s in program.find_declarations("parameters").items() if s.type}
    elements = as_indexed(args[0], specs)
    centre = args[-2]
    if elements is None:
        return None
    parameter = next(syntax.assigned_names(elements))
    spec = specs[parameter]
    visible = program.find_declarations("data", "transformed data", "parameters")
    if not centre.names() <= visible.keys() - {parameter}:
        return None
    if types.of(centre, types.globals) not in (Type("real"), Type("int")):
        return None
    is_whole = find_reach(elements, around, spec) == [(1, None)] * len(spec.shape)
    is_whole &= not any(parent.kind == "if" for parent in around)
    bounds = [bound for _, bound in spec.bounds]
    has_fixed_bounds = not any(bound.names() & specs.keys() for bound in bounds)
    kind = types.of(elements, types.scopes(block)[stmt])
    if not kind or not (is_whole or (spec.base in PLAIN and has_fixed_bounds)):
        return None
    assignment = Stmt("assign", "=", (elements, _fill(elements, kind, centre)), origin=stmt.origin)
    changed = slicing.replace_statements(block, {stmt: (assignment,)})
    seeds = [s for s in syntax.walk(changed) if s.exprs == assignment.exprs]
    replay = syntax.drop_constraints(slicing.only(changed, seeds))
    idle_centre = bounds[0] if bounds else number(0)
    return Collapse(args, parameter, is_whole, Stmt("block", body=replay), idle_centre)


def _keeps_centre(stmt: Stmt, centre: Expr) -> bool:
    """Tell whether any truncation surely includes the centre. If not, the limit is no point."""
    for bound, sign in zip(stmt.bounds, (1, -1), strict=False):
        if bound in (syntax.EMPTY, centre):
            continue
        bound_value, centre_value = evaluate(bound, {}), evaluate(centre, {})
        if bound_value is None or centre_value is None or sign * (centre_value - bound_value) < 0:
            return False
    return True


def _fill(elements: Expr, kind: Type, value: Expr) -> Expr:
    """Return a container of the elements' type and sizes that holds the value throughout."""
    sizes = [syntax.index(call("dims", elements), number(axis + 1)) for axis in range(kind.rank)]
    if kind.base in ("vector", "row_vector"):
        value = call(f"rep_{kind.base}", value, sizes[kind.array_dims])
    elif kind.base == "matrix":
        value = call("rep_matrix", value, *sizes[-2:])
    for size in reversed(sizes[: kind.array_dims]):
        value = call("rep_array", value, size)
    return value


def _require_no_conflict(collapse: Collapse, hypotheses: Hypotheses) -> None:
    """Raise if a hypothesis names a collapsed parameter, other than to hold it at its centre."""
    centre = evaluate(collapse.centre, {})
    named: list[Part] = [part for part in hypotheses.parts if part.name == collapse.parameter]
    for part in named:
        if centre is None or hypotheses.held.get(part) != centre:
            raise InputError(
                f"A scale of zero already holds elements of {part.name} at their centre, so no "
                f"other hypothesis can be made about {part}. Write the hierarchy non-centred."
            )


def _vanishes(scale: Expr, zeros: set[Expr]) -> bool:
    """Tell whether the scale is zero when the expressions in `zeros` are."""
    scale = scale.bare()
    if scale.kind == "index" and scale.args[0] in zeros:
        return True
    numerators = scale.args[:1] if scale.text in ("/", "./") else ()
    factors = scale.args if scale.text in ("*", ".*", "sqrt") else numerators
    return scale in zeros or any(_vanishes(factor, zeros) for factor in factors)
