"""Take apart a density of a vector that mixes observed values with parameters for missing ones.

The observed entries are likelihood. The others are the prior of the missing values. To tell which
is which, the code that fills the vector runs once more as transformed data, on positions in place
of values: k for the k-th observed value, and −k for the k-th missing one.
"""

import dataclasses
from collections.abc import Collection, Mapping

from slt_stan.language import syntax
from slt_stan.language.syntax import Body, Expr, Namer, Program, Stmt, TypeSpec, call, name, number
from slt_stan.language.types import Scope, Type, Types, holding
from slt_stan.split import distributions, slicing
from slt_stan.split.facts import Trait
from slt_stan.split.flow import Flow
from slt_stan.split.roles import LIKELIHOOD, PRIOR
from slt_stan.split.terms import Terms

_MERGERS = ("append_row", "append_col", "append_array", "to_vector", "to_row_vector", "to_array_1d")


class _NoPlainMerge(Exception):
    """The variate is not plainly a rearrangement of observed and missing values."""


def taken_apart(
    program: Program, flow: Flow, types: Types, terms: Terms, fresh: Namer, settled: Collection[int]
) -> tuple[Program, dict[Stmt, str], list[Expr]]:
    """Return the program taken apart, its new statements' roles, and its tables of positions.

    Statements on the `settled` lines are left as they are.
    """
    model = program.block("model")
    scopes = types.scopes(model)
    positions: list[Stmt] = []
    replacements = {}
    tables = []
    for stmt in syntax.walk(model):
        is_open = stmt.origin and stmt.origin.canonical_line not in settled
        if is_open and any(e.value.has(Trait.OF_MIXED) for e in flow.effects.get(stmt, ())):
            try:
                merge = _Merge(program, flow, types, terms, fresh, stmt, scopes[stmt])
                replacements[stmt] = merge.write_statements()
                positions += merge.positions
                tables.append(name(merge.positions[-1].text))
            except _NoPlainMerge:
                continue
    if not replacements:
        return program, {}, []
    model = slicing.replace_statements(model, replacements)
    roles = {
        branch[0]: role
        for body in replacements.values()
        for fork in syntax.walk(body)
        if fork.kind == "if"
        for branch, role in ((fork.body, LIKELIHOOD), (fork.otherwise, PRIOR))
    }
    derived = (*program.block("transformed data"), *positions)
    return program.with_blocks({"transformed data": derived, "model": model}), roles, tables


class _Merge:
    """One density whose variate merges an observed variable with a parameter of missing values.

    Its `positions` are the transformed data that tell them apart. The last declares the table.
    """

    def __init__(
        self,
        program: Program,
        flow: Flow,
        types: Types,
        terms: Terms,
        fresh: Namer,
        stmt: Stmt,
        scope: Scope,
    ) -> None:
        self._flow, self._terms, self._stmt, self._scope = flow, terms, stmt, scope
        densities = list(stmt.densities())
        if len(densities) != 1 or stmt.bounds:
            raise _NoPlainMerge
        family, args = densities[0]
        self._variate = args[0]
        facts = flow.value(self._variate, flow.ever)
        declared = program.find_declarations("data", "parameters")
        sources = [source for source in facts.sources if declared[source].type.base != "int"]  # type: ignore[union-attr]
        if len(sources) != 1 or len(facts.parameters) != 1:
            raise _NoPlainMerge
        self._observed = sources[0]
        self._missing = min(facts.parameters)
        specs = {leaf: types.globals[leaf] for leaf in (self._observed, self._missing)}
        if any(len(spec.shape) != 1 for spec in specs.values()):
            raise _NoPlainMerge
        # Bounds on the missing values would say something of them, as censoring does.
        if not distributions.is_untruncated(specs[self._missing], family):
            raise _NoPlainMerge
        self._names = {leaf: fresh(f"{leaf}_position") for leaf in specs}
        numbered = [
            _declare_positions(self._names[leaf], spec, leaf == self._missing)
            for leaf, spec in specs.items()
        ]
        self._is_scalar = types.of(self._variate, scope) == Type("real")
        whole = self._variate.args[0] if self._is_scalar and self._variate.args else self._variate
        kind = types.of(whole, scope)
        if kind is None or kind.rank != 1:
            raise _NoPlainMerge
        self._source = fresh("source")
        self.positions = (*numbered, *self._write_positions(program, whole, kind, fresh))

    def write_statements(self) -> Body:
        """Return the statements that replace the density, with a fork for each element."""
        stmt, terms = self._stmt, self._terms
        pieces = terms.pieces(stmt, self._scope)
        if len(pieces) != 1 or pieces[0].expr.args[:1] != (self._variate,):
            raise _NoPlainMerge
        (piece,) = pieces
        if self._is_scalar:
            return (
                self._write_fork(piece.finish(piece.expr), self._variate, self._variate.args[1]),
            )
        elements = terms.elements(piece, self._scope, stmt)
        if elements is None:
            raise _NoPlainMerge
        each = next(node for node in elements.term.walk() if node.text == piece.expr.text).args[0]
        fork = self._write_fork(elements.term, each, terms.counter)
        head = syntax.span(number(1), call("size", name(self._source)))
        loop = Stmt("for", terms.counter.text, (head,), (fork,), origin=stmt.origin)
        return syntax.enclose((*elements.setup, loop))

    def _write_fork(self, term: Expr, variate: Expr, element: Expr) -> Stmt:
        """Return an `if` that adds the term of the observed value, or else of the missing one."""
        place = syntax.index(name(self._source), element)

        def add_term(variable: str, position: Expr) -> Body:
            entry = syntax.index(name(variable), position)
            amount = term.transform(lambda node: entry if node == variate else node)
            return (Stmt("target", "", (amount,), origin=self._stmt.origin),)

        return Stmt(
            "if",
            "",
            (syntax.binary(place, ">", number(0)),),
            add_term(self._observed, place),
            add_term(self._missing, Expr("prefix", "-", (place,))),
            origin=self._stmt.origin,
        )

    def _write_positions(self, program: Program, whole: Expr, kind: Type, fresh: Namer) -> Body:
        """Return transformed data that declare and fill the positions of `whole`."""
        body = program.statements(*syntax.DENSITY_BLOCKS)
        needed = slicing.needed_by(body, [], whole.names())
        order = list(syntax.walk(body))
        around = dict(syntax.walk_with_parents(body))
        self._holders = {
            s.text for s in needed if s.type and s.type.base != "int" and self._holds_values(s.text)
        }
        hoisted = [s for s in order if s in needed and s.type and s.text in self._holders]
        is_set_later = any(s in needed and s.writes() for s in order[order.index(self._stmt) :])
        is_in_loop = any(parent.kind in ("for", "while") for s in hoisted for parent in around[s])
        if is_set_later or is_in_loop:
            raise _NoPlainMerge
        self._names |= {holder: fresh(f"{holder}_position") for holder in sorted(self._holders)}

        def on_positions(stmt: Stmt) -> Body | None:
            if not stmt.writes() & self._holders:
                if self._flow.parameters(*stmt.exprs):
                    raise _NoPlainMerge
                return None
            if stmt.kind == "assign" and stmt.text != "=":
                raise _NoPlainMerge
            sides = (name(stmt.text), *stmt.exprs) if stmt.type else stmt.exprs
            assignment = Stmt("assign", "=", tuple(map(self._rearrange_positions, sides)))
            return (assignment,) if len(sides) == 2 else ()

        fill = syntax.drop_constraints(slicing.rebuilt(body, needed, on_positions))
        declared = [
            dataclasses.replace(s, text=self._names[s.text], exprs=())
            for s in syntax.drop_constraints(tuple(hoisted))
        ]
        merged = holding(fresh("merged_position"), self._rearrange_positions(whole), kind, None)
        spec = TypeSpec("int", (call("size", name(merged.text)),))
        result = Stmt(
            "declare", self._source, (self._terms.whole_numbers(name(merged.text)),), type=spec
        )
        return (*declared, *syntax.enclose(fill), merged, result)

    def _holds_values(self, variable: str) -> bool:
        """Tell whether a variable ever depends on a parameter, or on the observed variable."""
        facts = self._flow.ever.get(variable)
        return bool(facts and (facts.parameters or self._observed in facts.observed))

    def _rearrange_positions(self, expr: Expr) -> Expr:
        """Return the same rearrangement, of positions. Indices and conditions stay as they are."""
        if expr.kind == "name" and expr.text in self._names:
            return name(self._names[expr.text])
        values: Mapping[str, slice] = {
            "index": slice(1),
            "ternary": slice(1, 3),
            **dict.fromkeys(["group", "transpose", "array", "row"], slice(None)),
        }
        chosen = slice(None) if expr.text in _MERGERS else values.get(expr.kind)
        if chosen is None:
            raise _NoPlainMerge
        args = list(expr.args)
        args[chosen] = map(self._rearrange_positions, args[chosen])
        if self._flow.parameters(*args):
            raise _NoPlainMerge
        return Expr(expr.kind, expr.text, tuple(args))


def _declare_positions(variable: str, spec: TypeSpec, is_negative: bool) -> Stmt:
    """Return the declaration of a variable of this type that holds k, or −k, at place k."""
    (size,) = spec.shape
    integers = call("linspaced_int_array", size, number(1), call("max", size, number(1)))
    values = call("to_vector", integers)
    if is_negative:
        values = Expr("prefix", "-", (values,))
    conversions = {"vector": "to_vector", "row_vector": "to_row_vector"}
    conversion = conversions.get(spec.plain_base, "to_array_1d")
    return Stmt("declare", variable, (call(conversion, values),), type=spec.drop_constraints())
