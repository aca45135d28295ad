"""Write a program under hypotheses. Its prior is the first one's, conditional on them.

A parameter that is held whole becomes a transformed one. A container of which only some elements
are held or ordered is rebuilt from a copy, `b_unheld`, whose own elements in those places are idle:
they reach nothing, and have a proper prior whose mass no other parameter changes.
"""

import dataclasses
import functools
import graphlib
import math
from collections.abc import Callable, Iterator

from slt_stan.language import syntax
from slt_stan.language.evaluate import evaluate
from slt_stan.language.printer import headline
from slt_stan.language.syntax import Body, Expr, Namer, Program, Stmt, TypeSpec, call, name, number
from slt_stan.language.types import Types
from slt_stan.results import InputError
from slt_stan.split import collapsing, distributions, slicing
from slt_stan.split.flow import Flow
from slt_stan.split.hypotheses import Hypotheses, Part
from slt_stan.split.variates import base_of, find_reach

COPY_SUFFIX = "_unheld"


@dataclasses.dataclass(frozen=True)
class Conditioned:
    """A program under hypotheses, and what became of the parameters that they name."""

    program: Program
    copies: dict[str, str]  # the name of each rebuilt container's copy
    ordered: dict[Part, str]  # the parameter that stands for each ordered element
    collapsed: tuple[str, ...]  # parameters of which a scale of zero holds some at their centre
    has_plain_scales: bool  # whether no free parameter multiplies such a scale


def condition(
    program: Program, hypotheses: Hypotheses, observed: list[str], complaint: Callable[[str], str]
) -> Conditioned:
    """Return the program conditional on the hypotheses."""
    return _Writer(program, hypotheses, observed, Types(program, complaint)).write()


class _Writer:
    """What the hypotheses do to each parameter, and the means to write that in Stan."""

    def __init__(
        self, program: Program, hypotheses: Hypotheses, observed: list[str], types: Types
    ) -> None:
        self._program, self._types = program, types
        self._flow = Flow(program, observed)
        self._declared = program.find_declarations("parameters")
        self._specs = {k: stmt.type for k, stmt in self._declared.items() if stmt.type}
        self._around = dict(syntax.walk_with_parents(program.statements(*syntax.DENSITY_BLOCKS)))
        hypotheses = self._with_implied_orders(hypotheses)
        self._hypotheses = hypotheses
        everything = syntax.walk(program.statements())
        self._fresh = Namer(word for s in everything for word in (s.text, *s.reads()))
        # The variates of densities that do not simply multiply the rest.
        self._entangled = {
            base
            for stmt, _, base, args in self._walk_densities()
            if not self._is_factor(stmt, args)
        }
        self._collapses = collapsing.find_collapses(program, hypotheses, types, self._is_factor)
        self._values = {part: _write_literal(value) for part, value in hypotheses.held.items()}
        self._values |= {
            self._make_whole_part(c.parameter): c.centre for c in self._collapses if c.is_whole
        }
        # A collapsed parameter is gone too, but is no constant: it follows its centre.
        self._constants = {part.name for part in hypotheses.held if part.is_whole}
        self._gone = {part.name for part in self._values if part.is_whole}
        rebuilt = {part.name for part in hypotheses.parts if not part.is_whole}
        rebuilt = (rebuilt | {collapse.parameter for collapse in self._collapses}) - self._gone
        self._copies = {k: self._fresh(k + COPY_SUFFIX) for k in self._specs if k in rebuilt}

    def write(self) -> Conditioned:
        """Return the program under the hypotheses."""
        ordered = self._declare_ordered()
        parameters = [
            self._declare_copy(k) if k in self._copies else self._declare_kept(k)
            for k in self._declared
            if k not in self._gone and self._make_whole_part(k) not in ordered
        ]
        standing_in = {part: stmt.text for part, stmt in ordered.items() if not part.is_whole}
        values = self._values | {part: name(text) for part, text in standing_in.items()}
        known = {
            part.expr: syntax.bracket(value) for part, value in values.items() if part.is_single
        }
        declarations = self._sort_declarations(
            [
                s.transform(lambda node: known.get(node, node))
                for s in (*parameters, *ordered.values())
            ]
        )
        moved = {k for k in self._copies if self._has_independent_prior(k)}
        idle = [self._write_idle_prior(p) for p in values if p.name in self._copies.keys() - moved]
        blocks = {
            title: self._with_priors_moved(self._program.block(title), moved)
            for title in syntax.DENSITY_BLOCKS
        }
        derived = (*self._rebuild(values), *blocks["transformed parameters"])
        program = self._program.with_blocks(
            {
                "parameters": declarations,
                "transformed parameters": derived,
                "model": (*idle, *blocks["model"]),
            }
        )
        collapsed = tuple(dict.fromkeys(collapse.parameter for collapse in self._collapses))
        in_scales = self._find_dependencies(*(collapse.args[-1] for collapse in self._collapses))
        has_plain_scales = in_scales <= self._constants
        return Conditioned(program, self._copies, standing_in, collapsed, has_plain_scales)

    def _with_implied_orders(self, hypotheses: Hypotheses) -> Hypotheses:
        """Return the hypotheses, with each held value ordered against a scalar that bounds it.

        Any other such bound is still checked, by a rejection, but samplers do worse at a boundary.
        """
        implied: list[tuple[Part | float, Part | float]] = []
        for part, value in hypotheses.held.items():
            for key, bound in self._specs[part.name].bounds:
                spec = self._specs.get(bound.text) if bound.kind == "name" else None
                other = Part(bound.text, ())
                if spec and not spec.shape and other not in hypotheses.held:
                    implied.append((other, value) if key == "lower" else (value, other))
        return hypotheses._replace(ordered=(*hypotheses.ordered, *implied))

    def _declare_kept(self, parameter: str) -> Stmt:
        """Return a parameter's declaration, less a multiplier that is held, perhaps at zero."""
        spec, declared = self._specs[parameter], self._declared[parameter]
        multiplier = dict(spec.constraints).get("multiplier")
        if multiplier and multiplier.names() & {part.name for part in self._values}:
            return dataclasses.replace(declared, type=spec.with_bounds_alone())
        return declared

    def _declare_copy(self, parameter: str) -> Stmt:
        """Return the declaration of a parameter's copy, which keeps its bounds alone.

        An offset and a multiplier change no density, and a held multiplier might be zero.
        """
        copy = self._specs[parameter].with_bounds_alone()
        return dataclasses.replace(
            self._declared[parameter], text=self._copies[parameter], type=copy
        )

    def _rebuild(self, values: dict[Part, Expr]) -> Body:
        """Return the transformed parameters that stand in for those that the hypotheses touch.

        They keep their bounds, which may be other parameters.
        """
        rebuilt: dict[str, Body] = {}
        for k, spec in self._specs.items():
            if k not in self._gone and k not in self._copies:
                continue
            # Elements that collapse onto one value are no longer strictly ordered.
            kept = spec.drop_constraints() if spec.base.endswith("ordered") else spec
            kept = dataclasses.replace(kept, constraints=spec.bounds)
            start = (name(self._copies[k]),) if k in self._copies else ()
            declaration = dataclasses.replace(self._declared[k], type=kept, exprs=start)
            named = [
                self._write_assignment(part, x) for part, x in values.items() if part.name == k
            ]
            replays = [c.replay for c in self._collapses if c.parameter == k and not c.is_whole]
            rebuilt[k] = (declaration, *named, *replays)
        needs = {
            k: sorted(slicing.reads(body) & (rebuilt.keys() - {k})) for k, body in rebuilt.items()
        }
        try:
            order = list(graphlib.TopologicalSorter(needs).static_order())
        except graphlib.CycleError as error:
            names = " and ".join(dict.fromkeys(error.args[1]))
            raise InputError(f"Under these hypotheses, {names} each fix the other.") from None
        return tuple(stmt for k in order for stmt in rebuilt[k])

    def _make_whole_part(self, parameter: str) -> Part:
        """Return the part that is all of a parameter."""
        return Part(parameter, ((1, None),) * len(self._specs[parameter].shape))

    def _walk_densities(self) -> Iterator[tuple[Stmt, str, str, tuple[Expr, ...]]]:
        """Yield each density's statement, family, plain variate's name, and arguments."""
        for stmt in self._around:
            for family, args in stmt.densities():
                yield stmt, family, base_of(args[0]), args

    def _is_factor(self, stmt: Stmt, args: tuple[Expr, ...]) -> bool:
        """Tell whether the density simply multiplies the rest, as one in a mixture does not."""
        around = self._around
        if self._flow.parameters(*(expr for parent in around[stmt] for expr in parent.exprs)):
            return False
        if stmt.kind == "tilde":
            return True
        if stmt.kind == "assign" and stmt.text not in ("=", "+="):
            return False
        if not any(term.args == args for term in _split_sum(stmt.exprs[-1])):
            return False
        holders = stmt.writes()

        def only_adds_to_target(reader: Stmt) -> bool:
            if reader.kind != "target" or around[reader]:
                return False
            terms = _split_sum(reader.exprs[0])
            return not any(term.kind != "name" and term.names() & holders for term in terms)

        readers = [s for s in around if s.reads() & holders and s.writes() != holders]
        return all(map(only_adds_to_target, readers))

    def _declare_ordered(self) -> dict[Part, Stmt]:
        """Return a declaration for each ordered part.

        Each has those that must be smaller as its lower bound, so that no sampler meets a boundary.
        """
        pairs = self._hypotheses.ordered
        parts = self._hypotheses.parts[len(self._hypotheses.held) :]
        below = {p: [low for low, high in pairs if high == p] for p in parts}
        try:
            graph = {p: [low for low in lows if isinstance(low, Part)] for p, lows in below.items()}
            order = list(graphlib.TopologicalSorter(graph).static_order())
        except graphlib.CycleError:
            raise InputError("These orders contradict each other.") from None
        limits = self._find_upper_limits(order)
        declarations: dict[Part, Stmt] = {}
        floors: dict[Part, float] = {}
        for part in order:
            lower = self._bounds_at(part, "lower")
            lower += [
                name(declarations[low].text) if isinstance(low, Part) else _write_literal(low)
                for low in below[part]
            ]
            declared_floor = distributions.declared_range(self._specs[part.name])[0]
            numbers = (floors[low] if isinstance(low, Part) else low for low in below[part])
            floors[part] = max([-math.inf if declared_floor is None else declared_floor, *numbers])
            if any(floors[part] >= x for x in map(_read_number, limits[part]) if x is not None):
                raise InputError(f"No value of {part} meets these hypotheses and its own bounds.")
            declarations[part] = self._declare_between(part, lower, limits[part])
        return declarations

    def _find_upper_limits(self, order: list[Part]) -> dict[Part, list[Expr]]:
        """Return the upper bounds of each part and of all above it. `order` is ascending."""
        limits: dict[Part, list[Expr]] = {}
        for part in reversed(order):
            limits[part] = self._bounds_at(part, "upper")
            for low, high in self._hypotheses.ordered:
                if low == part:
                    limits[part] += (
                        limits[high] if isinstance(high, Part) else [_write_literal(high)]
                    )
        return limits

    def _declare_between(self, part: Part, lower: list[Expr], upper: list[Expr]) -> Stmt:
        """Return the declaration of a parameter that stands for the part, within all the bounds."""
        bounds = [
            ("lower", _write_extreme("fmax", lower)),
            ("upper", _write_extreme("fmin", upper)),
        ]
        constraints = tuple((key, bound) for key, bound in bounds if bound)
        label = "_".join([part.name, *(str(first) for first, _ in part.axes)])
        spec = self._specs[part.name] if part.is_whole else TypeSpec("real")
        return Stmt(
            "declare",
            part.name if part.is_whole else self._fresh(label),
            type=dataclasses.replace(spec, constraints=constraints),
            origin=self._declared[part.name].origin,
        )

    def _bounds_at(self, part: Part, key: str) -> list[Expr]:
        """Return the declared bound of a whole parameter or of one element, if there is one."""
        bounds = [bound for side, bound in self._specs[part.name].constraints if side == key]
        if part.is_whole:
            return bounds
        return [self._index_bound(bound, part.expr) for bound in bounds]

    def _index_bound(self, bound: Expr, element: Expr) -> Expr:
        """Return the bound on this element, where the elements have one each."""
        kind = self._types.of(bound, self._types.globals)
        if not (kind and kind.rank):
            return bound
        return syntax.index(bound, *element.args[-kind.rank :])

    def _sort_declarations(self, declarations: list[Stmt]) -> Body:
        """Return the declarations in their first order, but each after those its bounds name."""
        places = {k: n for n, k in enumerate(self._declared)}
        places |= {copy: places[k] for k, copy in self._copies.items()}
        waiting = sorted(declarations, key=lambda s: places.get(s.text, math.inf))
        done: list[Stmt] = []
        lost = self._gone | self._copies.keys()
        while waiting:
            pending = {s.text for s in waiting} | lost
            ready = next((s for s in waiting if not s.reads() & pending), None)
            if ready is None:
                raise InputError(
                    f"{waiting[0].origin}: `{headline(waiting[0])}`\nIts bounds depend on a "
                    "parameter in a way that these hypotheses leave no room for."
                )
            done.append(ready)
            waiting.remove(ready)
        return tuple(done)

    def _has_independent_prior(self, parameter: str) -> bool:
        """Tell whether its prior can move to its copy, where it serves the idle elements too."""
        priors = [
            (stmt, family, base, args)
            for stmt, family, base, args in self._walk_densities()
            if parameter in self._flow.parameters(args[0])
            and not self._flow.value(args[0], self._flow.ever).sources
        ]
        spec = self._specs[parameter]
        named = [part for part in self._hypotheses.parts if part.name == parameter]
        is_plain = all(
            base == parameter
            and family in (*distributions.SUPPORTS, "uniform")
            and not self._find_dependencies(*args[1:], *stmt.bounds)
            for stmt, family, base, args in priors
        )
        bounds = [bound for _, bound in spec.bounds]
        if not is_plain or self._find_dependencies(*bounds) or parameter in self._entangled:
            return False
        reaches = [find_reach(args[0], self._around[stmt], spec) for stmt, _, _, args in priors]
        covered = [Part(parameter, tuple(reach)) for reach in reaches if reach]
        return all(p in self._values and any(c.contains(p) for c in covered) for p in named)

    def _find_dependencies(self, *exprs: Expr) -> set[str]:
        """Return the parameters and the observed variables that these can depend on."""
        each = [self._flow.value(expr, self._flow.ever) for expr in exprs]
        return {word for facts in each for word in facts.parameters | facts.sources}

    def _with_priors_moved(self, body: Body, moved: set[str]) -> Body:
        """Return the body with the priors of the `moved` parameters given to their copies.

        A density of what is held goes, unless it tells of other parameters.
        """
        rename = syntax.substitute({k: name(self._copies[k]) for k in moved})
        collapses = {collapse.args: collapse for collapse in self._collapses}

        def convert(family: str, args: tuple[Expr, ...], bounds: tuple[Expr, ...]) -> Stmt | None:
            """Return what stands in for a density, as a `~` statement; or None if it goes."""
            base = base_of(args[0])
            collapse = collapses.get(args)
            if collapse and not collapse.is_whole:
                variate = collapse.variate_in(self._copies[collapse.parameter])
                return Stmt("tilde", "normal", (variate, collapse.idle_centre, number(1)))
            is_held = base in self._constants - self._entangled
            if collapse or (is_held and self._find_dependencies(*args, *bounds) <= self._constants):
                return None
            same = Stmt("tilde", family, args, bounds=bounds)
            return same.transform(rename) if base in moved else same

        def convert_call(node: Expr) -> Expr:
            if node.kind != "call" or not node.text.endswith(syntax.DENSITY_SUFFIXES):
                return node
            family, _, suffix = node.text.rpartition("_")
            new = convert(family, node.args, ())
            return call(f"{new.text}_{suffix}", *new.exprs) if new else _write_literal(0)

        tildes = {}
        for stmt in syntax.walk(body):
            if stmt.kind != "tilde":
                continue
            new = convert(stmt.text, stmt.exprs, stmt.bounds)
            tildes[stmt] = (dataclasses.replace(new, origin=stmt.origin),) if new else ()
        return tuple(
            stmt.transform(convert_call) for stmt in slicing.replace_statements(body, tildes)
        )

    def _write_assignment(self, part: Part, value: Expr) -> Stmt:
        """Return a statement that sets every element of the part to the value."""
        return self._for_each(part, lambda at: Stmt("assign", "=", (at(part.name), value)))

    def _write_idle_prior(self, part: Part) -> Stmt:
        """Return a prior whose mass is the same wherever the elements' bounds lie."""

        def prior(at: Callable[[str], Expr]) -> Stmt:
            element = at(self._copies[part.name])
            bounds = {k: self._index_bound(b, element) for k, b in self._specs[part.name].bounds}
            if len(bounds) == 2:
                return Stmt("tilde", "uniform", (element, bounds["lower"], bounds["upper"]))
            centre = next(iter(bounds.values()), number(0))
            return Stmt("tilde", "normal", (element, centre, number(1)))

        return self._for_each(part, prior)

    def _for_each(self, part: Part, statement: Callable[[Callable[[str], Expr]], Stmt]) -> Stmt:
        """Return `Part.for_each` of the statement, with the parameter's declaration as origin."""
        origin = self._declared[part.name].origin
        return part.for_each(
            self._specs[part.name],
            self._fresh,
            lambda at: dataclasses.replace(statement(at), origin=origin),
        )


def _split_sum(expr: Expr) -> Iterator[Expr]:
    """Yield the terms of a sum. What is subtracted is one negated term."""
    expr = expr.bare()
    if expr.kind != "binary" or expr.text not in ("+", "-"):
        yield expr
        return
    yield from _split_sum(expr.args[0])
    if expr.text == "+":
        yield from _split_sum(expr.args[1])
    else:
        yield Expr("prefix", "-", expr.args[1:])


def _write_literal(value: float) -> Expr:
    """Return a number as a real Stan expression."""
    size = Expr("literal", repr(abs(float(value))))
    return Expr("prefix", "-", (size,)) if value < 0 else size


def _read_number(expr: Expr) -> float | None:
    """Return the value of an expression, or None if it is no plain number."""
    value: float | None = evaluate(expr, {})
    return value


def _write_extreme(function: str, bounds: list[Expr]) -> Expr | None:
    """Return "fmax" or "fmin" of the bounds. Of numbers, only the one that counts is kept."""
    numbers = [b for b in bounds if _read_number(b) is not None]
    pick = max if function == "fmax" else min
    kept = [b for b in dict.fromkeys(bounds) if b not in numbers]
    if numbers:
        kept.append(pick(numbers, key=lambda b: _read_number(b) or 0))
    return functools.reduce(lambda a, b: call(function, a, b), kept) if kept else None
