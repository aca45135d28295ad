"""Work out what one observation is, and which observation each likelihood term belongs to.

An observation is an index into an observed variable, over its first `depth` axes. Variables that
meet in a statement and have the same length, such as a time and its censoring flag, form a group.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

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

# Groups of observed variables, each with the number of leading axes that pick an observation.
Rows = tuple[tuple[tuple[str, ...], int], ...]


@dataclass(frozen=True)
class Layout:
    """`groups` holds (variable, depth). Either reason is empty when all is well."""

    groups: tuple[tuple[str, int], ...]
    why_no_n: str
    why_no_terms: str
    rows: Rows = ()
    is_plain: bool = False  # whether each term is Stan's own density of observed values as they are

    def sizes(self, shapes: Mapping[str, tuple[int, ...]]) -> list[int]:
        return [math.prod(shapes[name][:depth]) for name, depth in self.groups]


@dataclass(frozen=True)
class Site:
    variable: str
    position: tuple[Expr, ...]  # along as many leading axes as could be told
    split_at: int | None = None  # the axis that `elements` runs along
    elements: Elements | None = None
    length: Expr | None = None  # of `elements`, from the data alone


class Observations:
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
        self._flow, self._split, self._types, self._terms = flow, split, types, terms
        self._program, self._observed, self._copies = program, observed, copies
        self._scopes = types.scopes(program.block("model"))
        self._shapes = {name: types.globals[name].shape for name in observed}
        for scope in (self._scopes[stmt] for stmt in split.likelihood):
            self._shapes |= {name: scope[name].shape for name in copies if name in scope}
        self._parents = dict(syntax.walk_with_parents(program.block("model")))
        self._leader = self._grouped()
        self.sites = {
            stmt: [
                (piece, self._locate(piece, stmt))
                for piece in terms.pieces(stmt, self._scopes[stmt])
            ]
            for stmt in split.likelihood
        }
        self.layout = self._layout()

    def count(self) -> Expr:
        return _total([self._slots(name, depth) for name, depth in self.layout.groups])

    def add_each(self, log_lik: Expr, stmt: Stmt) -> Body:
        """Statements that add what `stmt` adds to the right entries of `log_lik`."""
        result: list[Stmt] = []
        for piece, site in self.sites[stmt]:
            assert site is not None
            entry = syntax.index(log_lik, self.slot(site))
            if site.elements and self.is_spread(site):
                result += self._terms.loop(site.elements, entry, stmt)
            elif piece.bounds:
                result += self._terms.add_whole(entry, stmt, self._scopes[stmt])
            else:
                result.append(
                    increment(
                        entry,
                        piece.finish(self._terms.summed(piece.expr, self._scopes[stmt])),
                        stmt,
                    )
                )
        return tuple(result)

    def slot(self, site: Site) -> Expr:
        """Its place among all the observations."""
        leader = self._leader[site.variable]
        place = self._flat(site.variable, site.position[: dict(self.layout.groups)[leader]])
        return _total([*self._before(leader), place])

    def slots_of(self, variable: str) -> Expr | None:
        """The range of places of its group."""
        leader, depths = self._leader[variable], dict(self.layout.groups)
        if leader not in depths:
            return None
        ends = number(1), self._slots(leader, depths[leader])
        return syntax.span(*(_total([*self._before(leader), end]) for end in ends))

    def is_spread(self, site: Site) -> bool:
        """Whether its elements are different observations."""
        depth = dict(self.layout.groups)[self._leader[site.variable]]
        return site.split_at is not None and site.split_at < depth

    def covers_its_group(self, site: Site, stmt: Stmt) -> bool:
        """Whether it plainly reaches every observation there, whatever the data."""
        shape, parents = self._shapes[site.variable], self._parents[stmt]
        ranges = {syntax.name(p.text): p.exprs[0] for p in parents if p.kind == "for"}
        if site.length:
            ranges[self._terms.counter] = syntax.span(number(1), site.length)
        reached = [ranges.get(axis) for axis in site.position]
        return (
            all(parent.kind in ("for", "block") for parent in parents)
            and not any(inner.kind == "jump" for inner in syntax.walk(parents))
            and reached == [syntax.span(number(1), size) for size in shape[: len(reached)]]
        )

    def _before(self, leader: str) -> list[Expr]:
        groups = self.layout.groups
        return [self._slots(*group) for group in groups[: list(dict(groups)).index(leader)]]

    def _sources(self, stmt: Stmt) -> list[str]:
        effect = self._split.effects[stmt]
        return [name for name in self._shapes if name in (effect.value | effect.control).sources]

    def _grouped(self) -> dict[str, str]:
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

    def _layout(self) -> Layout:
        depths: dict[str, int] = {}
        why_no_n = why_no_terms = ""
        for stmt, sites in self.sites.items():
            where = f"{stmt.origin} (`{headline(stmt)}`)"
            for _, site in sites:
                if site:
                    leader = self._leader[site.variable]
                    same = [name for name in self._shapes if self._leader[name] == leader]
                    shared = self._shapes[leader] == self._shapes[site.variable] or len(same) == 1
                    depth = len(site.position) if shared else 1
                    depths[leader] = min(depths.get(leader, depth), depth)
                    continue
                why_no_terms = why_no_terms or (
                    f"The likelihood at {where} is not a sum over observations that can be told "
                    "apart."
                )
                whole = any(name.startswith(_WHOLE_SAMPLE) for name in {stmt.text, *stmt.calls()})
                value = self._split.effects[stmt].value
                is_unseen = not self._sources(stmt) and value.parameters
                if whole or is_unseen or self._takes_a_part(stmt):
                    why_no_n = why_no_n or (
                        f"The likelihood at {where} does not show how many observations it "
                        "stands for."
                    )
                for name in self._sources(stmt):
                    if len(self._shapes[name]) > 1 and self._leader[name] not in depths:
                        why_no_n = (
                            why_no_n
                            or f"At {where}, an observation could be a row of {name} or one entry."
                        )
                    depths.setdefault(self._leader[name], min(len(self._shapes[name]), 1))
        lengths = [self._shapes[name][0] for name in depths if self._shapes[name]]
        if len(set(lengths)) < len(lengths) and not self._copies:
            why_no_n = why_no_n or (
                f"The observed variables {', '.join(depths)} have the same length, so they could "
                "be separate observations or parts of the same ones."
            )
        is_plain = all(self._is_plain(piece) for own in self.sites.values() for piece, _ in own)
        return Layout(tuple(depths.items()), why_no_n, why_no_terms, self._rows(depths), is_plain)

    def _is_plain(self, piece: Piece) -> bool:
        expr = piece.expr
        if not expr.text.endswith(syntax.DENSITY_SUFFIXES) or self._program.definitions(expr.text):
            return False
        variate = expr.args[0]
        return (variate.args[0] if variate.kind == "index" else variate).text in self._observed

    def _rows(self, depths: Mapping[str, int]) -> Rows:
        if self._copies:  # an observation has as many axes of its own as in the copy
            inner = max(len(self._shapes[name]) - depth for name, depth in depths.items())
            return tuple(
                ((name,), max(1, len(self._shapes[name]) - inner)) for name in self._observed
            )
        return tuple(
            (tuple(name for name, own in self._leader.items() if own == leader), depth)
            for leader, depth in depths.items()
        )

    def _takes_a_part(self, stmt: Stmt) -> bool:
        """Whether, outside any loop, it sees the observed variables only through slices."""
        found = [ref for expr in stmt.exprs for ref in self._references(expr, stmt)]
        looped = any(parent.kind in ("for", "while") for parent in self._parents[stmt])
        return bool(found) and not looped and all(set(axes) - {EMPTY} for _, axes, _ in found)

    def _locate(self, piece: Piece, stmt: Stmt) -> Site | None:
        scope = self._scopes[stmt]
        elements = self._terms.elements(piece, scope, stmt)
        if elements:
            sliced = piece.expr.text.startswith("reduce_sum")
            site = self._along(elements, stmt, sliced)
            if site or sliced:
                return site
        loops = [parent for parent in self._parents[stmt] if parent.kind == "for"]
        counters = {loop.text for loop in loops}
        is_density = piece.expr.text.endswith(syntax.DENSITY_SUFFIXES)
        # The variate says it best, then the term itself, then the loop that it is in.
        for expr in (*piece.expr.args[:is_density], piece.expr):
            for variable, axes, own in sorted(self._references(expr, stmt), key=_lag):
                if not self._shapes[variable]:
                    return Site(variable, ())
                position = self._fixed(axes, scope)
                if position and (own or position[0].names() & counters):
                    return Site(variable, position)
                if own and expr is not piece.expr:
                    return None  # a joint density of the whole variable
        for loop in reversed(loops):
            for inner in syntax.walk(loop.body):
                for variable, axes, _ in (
                    found for e in inner.exprs for found in self._references(e, stmt)
                ):
                    known = [
                        axis if axis.kind == "name" and axis.text in counters else EMPTY
                        for axis in axes
                    ]
                    if position := self._fixed(known, scope):
                        return Site(variable, position)
        return None

    def _along(self, elements: Elements, stmt: Stmt, sliced: bool) -> Site | None:
        """The site of element j of a container that runs along an axis of an observed variable."""
        scope, j = self._scopes[stmt], self._terms.counter
        candidates = list(self._aligned_parts(elements.over))
        if sliced and elements.over.text in scope:  # reduce_sum may slice any array of that length
            extent = scope[elements.over.text].shape[:1]
            candidates += [
                syntax.name(y) for y in self._sources(stmt) if self._shapes[y][:1] == extent
            ]
        references = [(found, c) for c in candidates if (found := self._reference(c, stmt))]
        for (variable, axes, _), candidate in sorted(references, key=lambda pair: _lag(pair[0])):
            shape = self._shapes[variable]
            free = [k for k, axis in enumerate(axes) if not self._fixed([axis], scope)]
            flattened = (
                elements.over.text in ("to_vector", "to_array_1d") and candidate.kind == "name"
            )
            if flattened and len(shape) == 2 and self._types.of(candidate, scope) == Type("matrix"):
                before = binary(j, "-", number(1))  # a matrix flattens column by column
                row, column = (
                    binary(binary(before, op, shape[0]), "+", number(1)) for op in ("%", "%/%")
                )
                return Site(variable, (row, column), 0, elements, self._slots(variable, 2))
            over = self._types.of(elements.over, scope)
            if not free or over is None or (len(free) != over.rank and not sliced):
                continue
            axis = axes[free[0]]
            low, high = axis.args if axis.kind == "range" else (EMPTY, EMPTY)
            moving, length = j, shape[free[0]] if high == EMPTY else high
            if axis.kind not in ("range", "empty"):
                moving, length = syntax.index(axis, j), call("size", axis)
            elif low not in (EMPTY, number(1)):
                skipped = binary(low, "-", number(1))
                moving, length = binary(skipped, "+", j), binary(length, "-", skipped)
            position = self._fixed(
                [*axes[: free[0]], number(1), *axes[free[0] + 1 :]], scope, free[0]
            )
            if len(position) > free[0]:
                return Site(
                    variable,
                    (*position[: free[0]], moving, *position[free[0] + 1 :]),
                    free[0],
                    elements,
                    length,
                )
        return None

    def _aligned_parts(self, expr: Expr) -> Iterator[Expr]:
        """Sub-expressions whose element j goes into element j of the whole."""
        if expr.kind == "call" and expr.text in ("head", "segment", "tail", "row", "col"):
            yield _as_index(expr)
        elif expr.kind in ("name", "index"):
            yield expr
        elif expr.kind in ("group", "prefix", "transpose", "binary") or expr.text in _ELEMENTWISE:
            for arg in expr.args:
                yield from self._aligned_parts(arg)

    def _references(self, expr: Expr, stmt: Stmt) -> Iterator[tuple[str, list[Expr], bool]]:
        found = self._reference(_as_index(expr), stmt)
        if found:
            yield found
        if not (expr.kind == "call" and expr.text in SHAPE_FUNCTIONS):
            for arg in expr.args[bool(found) :]:
                yield from self._references(arg, stmt)

    def _reference(self, expr: Expr, stmt: Stmt) -> tuple[str, list[Expr], bool] | None:
        """(observed variable, an index for each axis, whether it is that variable itself).

        A container that is computed from an observed variable and is as long stands for it.
        """
        axes: list[Expr] = []
        while expr.kind == "index":
            if axes and any(axis.kind in ("range", "empty") for axis in expr.args[1:]):
                return None
            expr, axes = expr.args[0], [*expr.args[1:], *axes]
        if expr.kind != "name":
            return None
        if expr.text in self._shapes:
            return expr.text, axes + [EMPTY] * (len(self._shapes[expr.text]) - len(axes)), True
        spec, held = self._scopes[stmt].get(expr.text), self._flow.ever.get(expr.text)
        own = self._split.effects[stmt].value
        is_constant = not own.sources and not own.parameters  # as `-sum(log(standard_errors))` is
        for name, shape in self._shapes.items():
            if spec and spec.shape and shape and held and (name in held.sources or is_constant):
                lengths = [shape[0], *(call(f, syntax.name(name)) for f in SHAPE_FUNCTIONS[:3])]
                if spec.shape[0] in lengths:
                    depth = len(shape) if spec.shape[1:] == shape[1:] else 1
                    return name, (axes + [EMPTY] * len(shape))[:depth], False
        return None

    def _fixed(self, axes: list[Expr], scope: Scope, exempt: int = 0) -> tuple[Expr, ...]:
        """The leading indices that pick one element. A literal column is only a field."""
        position: list[Expr] = []
        for k, axis in enumerate(axes):
            kind = None if axis.kind in ("range", "empty") else self._types.of(axis, scope)
            if kind is None or kind.rank or (axis.kind == "literal" and k not in (0, exempt)):
                break
            position.append(axis)
        return tuple(position)

    def _slots(self, variable: str, depth: int) -> Expr:
        sizes = self._shapes[variable][:depth] or (number(1),)
        product = sizes[0]
        for size in sizes[1:]:
            product = binary(product, "*", size)
        return product

    def _flat(self, variable: str, position: tuple[Expr, ...]) -> Expr:
        """Row-major, as NumPy flattens."""
        place = position[0] if position else number(1)
        for size, axis in zip(self._shapes[variable][1:], position[1:], strict=False):
            place = binary(binary(binary(place, "-", number(1)), "*", size), "+", axis)
        return place


def _total(parts: list[Expr]) -> Expr:
    return parts[0] if len(parts) == 1 else binary(_total(parts[:-1]), "+", parts[-1])


def _lag(reference: tuple[str, list[Expr], bool]) -> float:
    """Least for the latest: a term in y[t - 1] and y[t] belongs to y[t], in either order."""
    axis = (reference[1] or [EMPTY])[0]
    if axis.kind != "range":
        return -syntax.shifted(axis)[1]
    start = axis.args[0].text if axis.args[0] != EMPTY else "1"
    return 1 - int(start) if start.isdigit() else -math.inf


def _as_index(expr: Expr) -> Expr:
    """head, segment, tail, row and col as indexing."""
    if expr.kind != "call" or expr.text not in ("head", "segment", "tail", "row", "col"):
        return expr
    base, first = expr.args[:2]
    if expr.text in ("row", "col"):
        return syntax.index(base, *[EMPTY] * (expr.text == "col"), first)
    from_end = binary(binary(call("size", base), "-", first), "+", number(1))
    start = {"head": number(1), "segment": first, "tail": from_end}[expr.text]
    end = binary(binary(first, "+", expr.args[-1]), "-", number(1))
    return syntax.index(
        base, syntax.span(start, {"head": first, "segment": end}.get(expr.text, EMPTY))
    )
