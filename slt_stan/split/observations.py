"""Work out what one observation is, and which observation each likelihood term belongs to.

An observation is an index into an observed variable, over its first `depth` axes. Variables that
meet in a statement and have the same length, such as a time and its censoring flag, form a group.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from slt_stan.language import syntax
from slt_stan.language.printer import headline
from slt_stan.language.syntax import EMPTY, Body, Expr, Program, Stmt, binary, call, number
from slt_stan.language.types import Scope, Type, Types
from slt_stan.split.flow import SHAPE_FUNCTIONS, Flow
from slt_stan.split.roles import Split
from slt_stan.split.terms import Elements, Piece, Terms, increment

_ELEMENTWISE = frozenset(
    """log log1p log1m log2 log10 exp expm1 sqrt cbrt square inv logit inv_logit log_inv_logit
    log1m_inv_logit log1p_exp abs lgamma pow asin atanh tanh inv_Phi Phi to_vector to_row_vector
    to_array_1d to_int""".split()  # noqa: SIM905
)
_WHOLE_SAMPLE = ("multinomial", "dirichlet", "wishart", "inv_wishart")
_INDEXING_FUNCTIONS = ("head", "segment", "tail", "row", "col")

# Groups of observed variables, each with the number of leading axes that pick an observation.
Rows = tuple[tuple[tuple[str, ...], int], ...]


@dataclass(frozen=True)
class Layout:
    """The groups of observations, as (variable, depth). Either reason is empty when all is well."""

    groups: tuple[tuple[str, int], ...]
    why_no_n: str
    why_no_terms: str
    rows: Rows = ()
    is_plain: bool = False  # whether each term is Stan's own density of observed values as they are

    def sizes(self, shapes: Mapping[str, tuple[int, ...]]) -> list[int]:
        """Return the number of observations in each group."""
        return [math.prod(shapes[name][:depth]) for name, depth in self.groups]


@dataclass(frozen=True)
class Site:
    """The place in an observed variable that a term belongs to."""

    variable: str
    position: tuple[Expr, ...]  # along as many leading axes as could be told
    split_at: int | None = None  # the axis that `elements` runs along
    elements: Elements | None = None
    length: Expr | None = None  # of `elements`, from the data alone


class _Reference(NamedTuple):
    """A mention of an observed variable, or of a container that stands for one."""

    variable: str
    axes: list[Expr]  # an index for each axis, EMPTY where there is none
    is_direct: bool  # whether it is the observed variable itself


class Observations:
    """The sites of a likelihood's terms, and the layout that follows from them.

    A group is known by one of its variables, its leader. A slot is an observation's place among
    those of all the groups, counting from 1.
    """

    def __init__(
        self,
        program: Program,
        observed: Collection[str],
        flow: Flow,
        split: Split,
        types: Types,
        terms: Terms,
        copies: Collection[str] = (),
    ) -> None:
        self._program = program
        self._observed = observed
        self._flow = flow
        self._split = split
        self._types = types
        self._terms = terms
        self._copies = copies
        self._scopes = types.scopes(program.block("model"))
        self._shapes = {name: types.globals[name].shape for name in observed}
        for scope in (self._scopes[stmt] for stmt in split.likelihood):
            self._shapes |= {name: scope[name].shape for name in copies if name in scope}
        self._parents = dict(syntax.walk_with_parents(program.block("model")))
        self._leader = self._find_leaders()
        self.sites = {
            stmt: [
                (piece, self._locate(piece, stmt))
                for piece in terms.pieces(stmt, self._scopes[stmt])
            ]
            for stmt in split.likelihood
        }
        self.layout = self._find_layout()

    def count(self) -> Expr:
        """Return an expression for the number of observations."""
        return _add_up([self._count_slots(name, depth) for name, depth in self.layout.groups])

    def add_each(self, log_lik: Expr, stmt: Stmt) -> Body:
        """Return statements that add what `stmt` adds to the right entries of `log_lik`."""
        scope = self._scopes[stmt]
        additions: list[Stmt] = []
        for piece, site in self.sites[stmt]:
            assert site is not None
            entry = syntax.index(log_lik, self.slot(site))
            if site.elements and self.is_spread(site):
                additions += self._terms.loop(site.elements, entry, stmt)
            elif piece.bounds:
                additions += self._terms.add_whole(entry, stmt, scope)
            else:
                amount = piece.finish(self._terms.sum_up(piece.expr, scope))
                additions.append(increment(entry, amount, stmt))
        return tuple(additions)

    def slot(self, site: Site) -> Expr:
        """Return the site's place among all the observations."""
        leader = self._leader[site.variable]
        place = self._flat_index(site.variable, site.position[: dict(self.layout.groups)[leader]])
        return _add_up([*self._sizes_before(leader), place])

    def slots_of(self, variable: str) -> Expr | None:
        """Return the range of slots of the variable's group, or None if it has none."""
        leader = self._leader[variable]
        depths = dict(self.layout.groups)
        if leader not in depths:
            return None
        ends = number(1), self._count_slots(leader, depths[leader])
        return syntax.span(*(_add_up([*self._sizes_before(leader), end]) for end in ends))

    def is_spread(self, site: Site) -> bool:
        """Tell whether the site's elements are different observations."""
        depth = dict(self.layout.groups)[self._leader[site.variable]]
        return site.split_at is not None and site.split_at < depth

    def covers_its_group(self, site: Site, stmt: Stmt) -> bool:
        """Tell whether the site plainly reaches all of its group, whatever the data."""
        shape = self._shapes[site.variable]
        parents = self._parents[stmt]
        ranges = {syntax.name(p.text): p.exprs[0] for p in parents if p.kind == "for"}
        if site.length:
            ranges[self._terms.counter] = syntax.span(number(1), site.length)
        reached = [ranges.get(axis) for axis in site.position]
        return (
            all(parent.kind in ("for", "block") for parent in parents)
            and not any(inner.kind == "jump" for inner in syntax.walk(parents))
            and reached == [syntax.span(number(1), size) for size in shape[: len(reached)]]
        )

    def _sizes_before(self, leader: str) -> list[Expr]:
        """Return the sizes of the groups that come before this one."""
        groups = self.layout.groups
        return [self._count_slots(*group) for group in groups[: list(dict(groups)).index(leader)]]

    def _sources(self, stmt: Stmt) -> list[str]:
        """Return the observed variables that the statement depends on."""
        effect = self._split.effects[stmt]
        return [name for name in self._shapes if name in (effect.value | effect.control).sources]

    def _find_leaders(self) -> dict[str, str]:
        """Return the leader of each observed variable's group."""
        leader = {name: name for name in self._shapes}
        for stmt in self._split.likelihood:
            names = self._sources(stmt)
            for name in names:
                first = next(
                    other for other in names if self._shapes[other][:1] == self._shapes[name][:1]
                )
                old, new = leader[name], leader[first]
                leader = {key: new if value == old else value for key, value in leader.items()}
        return leader

    def _find_layout(self) -> Layout:
        """Return each group's depth, and the first reasons for having no n and no terms."""
        depths: dict[str, int] = {}
        why_no_n = why_no_terms = ""
        for stmt, sites in self.sites.items():
            where = f"{stmt.origin} (`{headline(stmt)}`)"
            for _, site in sites:
                if site:
                    leader = self._leader[site.variable]
                    depth = self._depth_of(site)
                    depths[leader] = min(depths.get(leader, depth), depth)
                    continue
                why_no_terms = why_no_terms or (
                    f"The likelihood at {where} is not a sum over observations that can be told "
                    "apart."
                )
                if self._hides_count(stmt):
                    why_no_n = why_no_n or (
                        f"The likelihood at {where} does not show how many observations it "
                        "stands for."
                    )
                for name in self._sources(stmt):
                    if len(self._shapes[name]) > 1 and self._leader[name] not in depths:
                        why_no_n = why_no_n or (
                            f"At {where}, an observation could be a row of {name} or one entry."
                        )
                    depths.setdefault(self._leader[name], min(len(self._shapes[name]), 1))
        lengths = [self._shapes[name][0] for name in depths if self._shapes[name]]
        if len(set(lengths)) < len(lengths) and not self._copies:
            why_no_n = why_no_n or (
                f"The observed variables {', '.join(depths)} have the same length, so they could "
                "be separate observations or parts of the same ones."
            )
        is_plain = all(self._is_plain(piece) for sites in self.sites.values() for piece, _ in sites)
        return Layout(
            tuple(depths.items()), why_no_n, why_no_terms, self._find_rows(depths), is_plain
        )

    def _depth_of(self, site: Site) -> int:
        """Return how many leading axes pick an observation, going by this site alone."""
        leader = self._leader[site.variable]
        members = [name for name in self._shapes if self._leader[name] == leader]
        shares_shape = self._shapes[leader] == self._shapes[site.variable] or len(members) == 1
        return len(site.position) if shares_shape else 1

    def _hides_count(self, stmt: Stmt) -> bool:
        """Tell whether a statement with no site hides how many observations it stands for."""
        is_of_whole_sample = any(
            name.startswith(_WHOLE_SAMPLE) for name in {stmt.text, *stmt.calls()}
        )
        is_unseen = not self._sources(stmt) and self._split.effects[stmt].value.parameters
        return bool(is_of_whole_sample or is_unseen or self._takes_a_part(stmt))

    def _is_plain(self, piece: Piece) -> bool:
        """Tell whether the piece is a built-in density of observed values as they are."""
        expr = piece.expr
        if not expr.text.endswith(syntax.DENSITY_SUFFIXES) or self._program.definitions(expr.text):
            return False
        variate = expr.args[0]
        return (variate.args[0] if variate.kind == "index" else variate).text in self._observed

    def _find_rows(self, depths: Mapping[str, int]) -> Rows:
        """Return the groups with all their variables, and not only their leaders."""
        if self._copies:  # an observation has as many axes of its own as in the copy
            inner = max(len(self._shapes[name]) - depth for name, depth in depths.items())
            return tuple(
                ((name,), max(1, len(self._shapes[name]) - inner)) for name in self._observed
            )
        return tuple(
            (
                tuple(name for name, its_leader in self._leader.items() if its_leader == leader),
                depth,
            )
            for leader, depth in depths.items()
        )

    def _takes_a_part(self, stmt: Stmt) -> bool:
        """Tell whether, outside any loop, it sees the observed variables only through slices."""
        references = [ref for expr in stmt.exprs for ref in self._references(expr, stmt)]
        is_in_loop = any(parent.kind in ("for", "while") for parent in self._parents[stmt])
        are_indexed = all(set(reference.axes) - {EMPTY} for reference in references)
        return bool(references) and not is_in_loop and are_indexed

    def _locate(self, piece: Piece, stmt: Stmt) -> Site | None:
        """Return the site that a piece belongs to, or None if that cannot be told."""
        scope = self._scopes[stmt]
        elements = self._terms.elements(piece, scope, stmt)
        if elements:
            is_sliced = piece.expr.text.startswith("reduce_sum")
            site = self._locate_along(elements, stmt, is_sliced)
            if site or is_sliced:
                return site
        loops = [parent for parent in self._parents[stmt] if parent.kind == "for"]
        counters = {loop.text for loop in loops}
        is_density = piece.expr.text.endswith(syntax.DENSITY_SUFFIXES)
        variates = piece.expr.args[:1] if is_density else ()
        # The variate says it best, then the term itself, then the loop that it is in.
        for expr in (*variates, piece.expr):
            for variable, axes, is_direct in sorted(self._references(expr, stmt), key=_lag):
                if not self._shapes[variable]:
                    return Site(variable, ())
                position = self._fixed_indices(axes, scope)
                if position and (is_direct or position[0].names() & counters):
                    return Site(variable, position)
                if is_direct and expr is not piece.expr:
                    return None  # a joint density of the whole variable
        return self._locate_by_loops(loops, stmt)

    def _locate_by_loops(self, loops: list[Stmt], stmt: Stmt) -> Site | None:
        """Return the first site that the loops' counters pick, from the innermost loop out."""
        counters = {loop.text for loop in loops}
        exprs = (
            expr
            for loop in reversed(loops)
            for inner in syntax.walk(loop.body)
            for expr in inner.exprs
        )
        for expr in exprs:
            for variable, axes, _ in self._references(expr, stmt):
                counted = [
                    axis if axis.kind == "name" and axis.text in counters else EMPTY
                    for axis in axes
                ]
                position = self._fixed_indices(counted, self._scopes[stmt])
                if position:
                    return Site(variable, position)
        return None

    def _locate_along(self, elements: Elements, stmt: Stmt, is_sliced: bool) -> Site | None:
        """Return the site of element j of a container that runs along an observed axis."""
        scope = self._scopes[stmt]
        over = elements.over
        candidates = list(self._aligned_parts(over))
        if is_sliced and over.text in scope:  # reduce_sum may slice any array of that length
            extent = scope[over.text].shape[:1]
            candidates += [
                syntax.name(y) for y in self._sources(stmt) if self._shapes[y][:1] == extent
            ]
        references = [(ref, c) for c in candidates if (ref := self._reference(c, stmt))]
        for (variable, axes, _), candidate in sorted(references, key=lambda pair: _lag(pair[0])):
            shape = self._shapes[variable]
            free = [k for k, axis in enumerate(axes) if not self._fixed_indices([axis], scope)]
            is_flattened = over.text in ("to_vector", "to_array_1d") and candidate.kind == "name"
            if (
                is_flattened
                and len(shape) == 2
                and self._types.of(candidate, scope) == Type("matrix")
            ):
                entry = _unflatten(self._terms.counter, shape[0])
                return Site(variable, entry, 0, elements, self._count_slots(variable, 2))
            kind = self._types.of(over, scope)
            if not free or kind is None or (len(free) != kind.rank and not is_sliced):
                continue
            split_at = free[0]
            moving, length = _step_along(axes[split_at], shape[split_at], self._terms.counter)
            with_one = [*axes[:split_at], number(1), *axes[split_at + 1 :]]
            position = self._fixed_indices(with_one, scope, split_at)
            if len(position) > split_at:
                position = (*position[:split_at], moving, *position[split_at + 1 :])
                return Site(variable, position, split_at, elements, length)
        return None

    def _aligned_parts(self, expr: Expr) -> Iterator[Expr]:
        """Yield the sub-expressions whose element j goes into element j of the whole."""
        if expr.kind == "call" and expr.text in _INDEXING_FUNCTIONS:
            yield _as_index(expr)
        elif expr.kind in ("name", "index"):
            yield expr
        elif expr.kind in ("group", "prefix", "transpose", "binary") or expr.text in _ELEMENTWISE:
            for arg in expr.args:
                yield from self._aligned_parts(arg)

    def _references(self, expr: Expr, stmt: Stmt) -> Iterator[_Reference]:
        """Yield the references in an expression, but for those that only ask for a shape."""
        reference = self._reference(_as_index(expr), stmt)
        if reference:
            yield reference
        if not (expr.kind == "call" and expr.text in SHAPE_FUNCTIONS):
            rest = expr.args[1:] if reference else expr.args
            for arg in rest:
                yield from self._references(arg, stmt)

    def _reference(self, expr: Expr, stmt: Stmt) -> _Reference | None:
        """Return the reference that the expression is, if it is one.

        A container that is computed from an observed variable and is as long stands for it.
        """
        axes: list[Expr] = []
        while expr.kind == "index":
            if axes and any(axis.kind in ("range", "empty") for axis in expr.args[1:]):
                return None
            axes = [*expr.args[1:], *axes]
            expr = expr.args[0]
        if expr.kind != "name":
            return None
        if expr.text in self._shapes:
            unindexed = [EMPTY] * (len(self._shapes[expr.text]) - len(axes))
            return _Reference(expr.text, axes + unindexed, is_direct=True)
        spec = self._scopes[stmt].get(expr.text)
        held = self._flow.ever.get(expr.text)
        term = self._split.effects[stmt].value
        is_constant = not term.sources and not term.parameters  # as `-sum(log(standard_errors))` is
        for name, shape in self._shapes.items():
            if spec and spec.shape and shape and held and (name in held.sources or is_constant):
                lengths = [shape[0], *(call(f, syntax.name(name)) for f in SHAPE_FUNCTIONS[:3])]
                if spec.shape[0] in lengths:
                    depth = len(shape) if spec.shape[1:] == shape[1:] else 1
                    return _Reference(name, (axes + [EMPTY] * len(shape))[:depth], is_direct=False)
        return None

    def _fixed_indices(self, axes: list[Expr], scope: Scope, exempt: int = 0) -> tuple[Expr, ...]:
        """Return the leading indices that pick one element.

        A literal column is only a field, unless it is the `exempt` axis.
        """
        position: list[Expr] = []
        for k, axis in enumerate(axes):
            kind = None if axis.kind in ("range", "empty") else self._types.of(axis, scope)
            if kind is None or kind.rank or (axis.kind == "literal" and k not in (0, exempt)):
                break
            position.append(axis)
        return tuple(position)

    def _count_slots(self, variable: str, depth: int) -> Expr:
        """Return the product of the variable's first `depth` sizes."""
        sizes = self._shapes[variable][:depth] or (number(1),)
        product = sizes[0]
        for size in sizes[1:]:
            product = binary(product, "*", size)
        return product

    def _flat_index(self, variable: str, position: tuple[Expr, ...]) -> Expr:
        """Return the position as one index, in row-major order, as NumPy flattens."""
        place = position[0] if position else number(1)
        for size, axis in zip(self._shapes[variable][1:], position[1:], strict=False):
            place = binary(binary(binary(place, "-", number(1)), "*", size), "+", axis)
        return place


def _add_up(parts: list[Expr]) -> Expr:
    """Return the sum of the expressions."""
    return parts[0] if len(parts) == 1 else binary(_add_up(parts[:-1]), "+", parts[-1])


def _lag(reference: _Reference) -> float:
    """Return a key that puts the latest first, so a term in y[t - 1] and y[t] belongs to y[t]."""
    axis = reference.axes[0] if reference.axes else EMPTY
    if axis.kind != "range":
        return -syntax.split_offset(axis)[1]
    start = axis.args[0].text if axis.args[0] != EMPTY else "1"
    return 1 - int(start) if start.isdigit() else -math.inf


def _unflatten(j: Expr, rows: Expr) -> tuple[Expr, Expr]:
    """Return the row and column of element j of a matrix, which flattens column by column."""
    before = binary(j, "-", number(1))
    row = binary(binary(before, "%", rows), "+", number(1))
    column = binary(binary(before, "%/%", rows), "+", number(1))
    return row, column


def _step_along(axis: Expr, size: Expr, j: Expr) -> tuple[Expr, Expr]:
    """Return the j-th index that a range or an array of indices picks, and how many it picks."""
    if axis.kind not in ("range", "empty"):
        return syntax.index(axis, j), call("size", axis)
    low, high = axis.args if axis.kind == "range" else (EMPTY, EMPTY)
    last = size if high == EMPTY else high
    if low in (EMPTY, number(1)):
        return j, last
    skipped = binary(low, "-", number(1))
    return binary(skipped, "+", j), binary(last, "-", skipped)


def _as_index(expr: Expr) -> Expr:
    """Return a call of head, segment, tail, row or col as indexing, and anything else as it is."""
    if expr.kind != "call" or expr.text not in _INDEXING_FUNCTIONS:
        return expr
    base, first = expr.args[:2]
    if expr.text == "row":
        return syntax.index(base, first)
    if expr.text == "col":
        return syntax.index(base, EMPTY, first)
    if expr.text == "head":
        return syntax.index(base, syntax.span(number(1), first))
    if expr.text == "tail":
        start = binary(binary(call("size", base), "-", first), "+", number(1))
        return syntax.index(base, syntax.span(start, EMPTY))
    end = binary(binary(first, "+", expr.args[-1]), "-", number(1))
    return syntax.index(base, syntax.span(first, end))
