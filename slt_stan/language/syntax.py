"""The syntax tree of a Stan program."""

import dataclasses
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

NORMALISED = ("_lpdf", "_lpmf")
DENSITY_BLOCKS = ("transformed parameters", "model")  # those that can add to the target
DENSITY_SUFFIXES = (*NORMALISED, "_lupdf", "_lupmf")
CDF_SUFFIXES = ("_cdf", "_lcdf", "_lccdf")
SOLVERS = re.compile(
    r"\b(ode_|dae(_tol)?\b|integrate_|solve_(newton|powell)|algebra_solver|laplace_marginal)"
)


class Origin(NamedTuple):
    file: str
    line: int  # in the user's file
    canonical_line: int

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}"


@dataclass(frozen=True)
class Expr:
    """kind is one of: name, literal, empty, group, prefix, transpose, binary, ternary, call,
    index (the base, then the indices), range, member, array, row, tuple."""

    kind: str
    text: str = ""
    args: tuple["Expr", ...] = ()

    def walk(self) -> Iterator["Expr"]:
        pending = [self]
        while pending:
            node = pending.pop()
            yield node
            pending.extend(reversed(node.args))

    def height(self) -> int:
        level, height = [self], 0
        while level:
            level, height = [arg for node in level for arg in node.args], height + 1
        return height

    def names(self) -> set[str]:
        return {node.text for node in self.walk() if node.kind == "name"}

    def transformed(self, change: Callable[["Expr"], "Expr"]) -> "Expr":
        return change(Expr(self.kind, self.text, tuple(a.transformed(change) for a in self.args)))

    def bare(self) -> "Expr":
        return self.args[0].bare() if self.kind == "group" else self


EMPTY = Expr("empty")


def name(text: str) -> Expr:
    return Expr("name", text)


def number(value: int) -> Expr:
    return Expr("literal", str(value))


def call(function: str, *args: Expr) -> Expr:
    return Expr("call", function, args)


def grouped(expr: Expr) -> Expr:
    return Expr("group", "", (expr,)) if expr.kind in ("binary", "ternary", "prefix") else expr


def binary(left: Expr, operator: str, right: Expr) -> Expr:
    return Expr("binary", operator, (grouped(left), grouped(right)))


def index(base: Expr, *indices: Expr) -> Expr:
    return Expr("index", "", (grouped(base), *indices))


def span(low: Expr, high: Expr) -> Expr:
    return Expr("range", "", (low, high))


def shifted(expr: Expr) -> tuple[Expr, int]:
    """`t - 1` as (t, -1)."""
    expr = expr.bare()
    if expr.kind == "binary" and expr.text in ("+", "-") and expr.args[1].text.isdigit():
        return expr.args[0].bare(), int(expr.text + expr.args[1].text)
    return expr, 0


@dataclass(frozen=True)
class TypeSpec:
    base: str
    array_sizes: tuple[Expr, ...] = ()  # EMPTY where unsized
    sizes: tuple[Expr, ...] = ()
    constraints: tuple[tuple[str, Expr], ...] = ()
    members: tuple["TypeSpec", ...] = ()  # of a tuple
    data_only: bool = False

    @property
    def plain_base(self) -> str:
        """The base type with no constraint."""
        if self.base in (
            "simplex",
            "unit_vector",
            "ordered",
            "positive_ordered",
            "sum_to_zero_vector",
        ):
            return "vector"
        constrained_matrix = self.base.startswith(("cholesky", "corr", "cov", "sum_to_zero"))
        return "matrix" if constrained_matrix or "stochastic" in self.base else self.base

    @property
    def shape(self) -> tuple[Expr, ...]:
        square = self.plain_base == "matrix" and len(self.sizes) == 1
        return self.array_sizes + self.sizes * (2 if square else 1)

    def dimension(self, shape: tuple[int, ...]) -> int:
        """The number of unconstrained coordinates of a value of this shape."""
        count, (rows, columns) = math.prod(shape), (1, 1, *shape)[-2:]
        if self.plain_base != "matrix":
            rows = 1
        lost = {
            "simplex": 1,
            "sum_to_zero_vector": 1,
            "sum_to_zero_matrix": rows + columns - 1,
            "row_stochastic_matrix": rows,
            "column_stochastic_matrix": columns,
            **dict.fromkeys(["cov_matrix", "cholesky_factor_cov"], math.comb(columns, 2)),
            **dict.fromkeys(["corr_matrix", "cholesky_factor_corr"], math.comb(columns + 1, 2)),
        }.get(self.base, 0)
        return count and count - lost * count // (rows * columns)

    def unconstrained(self) -> "TypeSpec":
        members = tuple(member.unconstrained() for member in self.members)
        sizes = self.shape[len(self.array_sizes) :]
        return TypeSpec(self.plain_base, self.array_sizes, sizes, (), members)

    @property
    def bounds(self) -> tuple[tuple[str, Expr], ...]:
        """The constraints that limit its values, as an offset and a multiplier do not."""
        return tuple((key, bound) for key, bound in self.constraints if key in ("lower", "upper"))

    def with_bounds_alone(self) -> "TypeSpec":
        return dataclasses.replace(self.unconstrained(), constraints=self.bounds)

    def expressions(self) -> Iterator[Expr]:
        yield from self.shape
        yield from (bound for _, bound in self.constraints)
        for member in self.members:
            yield from member.expressions()

    def transformed(self, change: Callable[[Expr], Expr]) -> "TypeSpec":
        return dataclasses.replace(
            self,
            array_sizes=tuple(size.transformed(change) for size in self.array_sizes),
            sizes=tuple(size.transformed(change) for size in self.sizes),
            constraints=tuple((key, bound.transformed(change)) for key, bound in self.constraints),
            members=tuple(member.transformed(change) for member in self.members),
        )


@dataclass(frozen=True, eq=False)
class Stmt:
    """Statements compare by identity: the same text may play two roles in two places.

    kind       text          exprs
    declare    the name      the initial value, if any
    assign     the operator  target, value
    tilde      distribution  variate, arguments; `bounds` holds a truncation
    target                   the increment
    call                     the call, which may be print or reject
    for        the variable  a range or a container
    while, if                the condition
    block                    a profile's label, if any
    jump       the keyword   the value returned, if any
    comment    the comment
    """

    kind: str
    text: str = ""
    exprs: tuple[Expr, ...] = ()
    body: tuple["Stmt", ...] = ()
    otherwise: tuple["Stmt", ...] = ()
    type: TypeSpec | None = None
    bounds: tuple[Expr, ...] = ()
    origin: Origin | None = None

    @property
    def is_jacobian(self) -> bool:
        return self.kind == "assign" and self.exprs[0] == name("jacobian")

    def expressions(self) -> tuple[Expr, ...]:
        """Its own, not those of the statements inside it."""
        return (*self.exprs, *self.bounds, *(self.type.expressions() if self.type else ()))

    def reads(self) -> set[str]:
        return {word for expr in self.expressions() for word in expr.names()}

    def writes(self) -> set[str]:
        if self.kind == "declare":
            return {self.text}
        assigns = self.kind == "assign" and not self.is_jacobian
        return set(assigned_names(self.exprs[0])) if assigns else set()

    def calls(self) -> set[str]:
        return {
            node.text for expr in self.expressions() for node in expr.walk() if node.kind == "call"
        }

    def densities(self) -> Iterator[tuple[str, tuple[Expr, ...]]]:
        """The family of each density in it, with its variate and then its arguments."""
        if self.kind == "tilde":
            yield self.text, self.exprs
        for node in (node for expr in self.exprs for node in expr.walk()):
            if node.kind == "call" and node.text.endswith(DENSITY_SUFFIXES):
                yield node.text.rpartition("_")[0], node.args

    def transformed(self, change: Callable[[Expr], Expr]) -> "Stmt":
        return dataclasses.replace(
            self,
            exprs=tuple(expr.transformed(change) for expr in self.exprs),
            bounds=tuple(expr.transformed(change) for expr in self.bounds),
            type=self.type and self.type.transformed(change),
            body=tuple(inner.transformed(change) for inner in self.body),
            otherwise=tuple(inner.transformed(change) for inner in self.otherwise),
        )


Body = tuple[Stmt, ...]


@dataclass(frozen=True, eq=False)
class Function:
    name: str
    returns: TypeSpec
    parameters: tuple[tuple[TypeSpec, str], ...]
    body: Body | None  # None for a forward declaration
    origin: Origin | None = None


@dataclass(frozen=True)
class Program:
    functions: tuple[Function, ...]
    blocks: Mapping[str, Body]

    def block(self, title: str) -> Body:
        return self.blocks.get(title, ())

    def statements(self, *titles: str) -> Body:
        """The top-level ones of these blocks or, with no titles, of all."""
        return tuple(stmt for title in titles or self.blocks for stmt in self.block(title))

    def declared(self, *titles: str) -> dict[str, Stmt]:
        """The top-level declarations of these blocks, by name."""
        return {s.text: s for title in titles for s in self.block(title) if s.kind == "declare"}

    def with_blocks(self, blocks: Mapping[str, Body]) -> "Program":
        return Program(self.functions, {**self.blocks, **blocks})

    def definitions(self, function: str, arity: int | None = None) -> list[Function]:
        function = normalised(function)
        return [
            f
            for f in self.functions
            if f.name == function and f.body is not None and arity in (None, len(f.parameters))
        ]


def normalised(function: str) -> str:
    """The density that keeps its constants."""
    return (
        function[:-6] + "_l" + function[-3:]
        if function.endswith(("_lupdf", "_lupmf"))
        else function
    )


def assigned_names(target: Expr) -> Iterator[str]:
    if target.kind == "name":
        yield target.text
    else:
        for part in target.args if target.kind == "tuple" else target.args[:1]:
            yield from assigned_names(part)


def walk(body: Iterable[Stmt]) -> Iterator[Stmt]:
    for stmt in body:
        yield stmt
        yield from walk(stmt.body + stmt.otherwise)


def walk_with_parents(body: Iterable[Stmt], parents: Body = ()) -> Iterator[tuple[Stmt, Body]]:
    for stmt in body:
        yield stmt, parents
        yield from walk_with_parents(stmt.body + stmt.otherwise, (*parents, stmt))


def substitute(replacements: Mapping[str, Expr]) -> Callable[[Expr], Expr]:
    return lambda node: replacements.get(node.text, node) if node.kind == "name" else node


def renamed(body: Body, names: Mapping[str, str]) -> Body:
    """Where they are declared, too."""
    change = substitute({old: name(new) for old, new in names.items()})

    def declare(stmt: Stmt) -> Stmt:
        return dataclasses.replace(
            stmt,
            text=names.get(stmt.text, stmt.text) if stmt.kind in ("declare", "for") else stmt.text,
            body=tuple(map(declare, stmt.body)),
            otherwise=tuple(map(declare, stmt.otherwise)),
        )

    return tuple(declare(stmt.transformed(change)) for stmt in body)


def unconstrained(body: Body) -> Body:
    """A block's statements, fit for a place that allows only local variables."""
    return tuple(
        dataclasses.replace(stmt, type=stmt.type.unconstrained()) if stmt.type else stmt
        for stmt in body
    )


def scoped(body: Body) -> Body:
    return (Stmt("block", body=body),) if any(stmt.kind == "declare" for stmt in body) else body


class Namer:
    """Hands out names that the program does not use."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(taken)

    def __call__(self, wanted: str) -> str:
        chosen, count = wanted, 1
        while chosen in self._taken:
            count += 1
            chosen = f"{wanted}_{count}"
        self._taken.add(chosen)
        return chosen
