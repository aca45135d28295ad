"""The types of expressions, as far as the rewrite needs them: scalar, or which container."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from slt_stan.language import syntax
from slt_stan.language.syntax import Body, Expr, Program, Stmt, TypeSpec

_RANKS = {"vector": 1, "row_vector": 1, "matrix": 2}


class Type(NamedTuple):
    """A type without its sizes and constraints."""

    base: str
    array_dims: int = 0

    @property
    def rank(self) -> int:
        """The number of indices that it takes to reach a scalar."""
        return self.array_dims + _RANKS.get(self.base.removeprefix("complex_"), 0)

    @classmethod
    def of_declaration(cls, spec: TypeSpec) -> "Type":
        """Return the type of a variable that is declared with `spec`."""
        return cls(spec.plain_base, len(spec.array_sizes))


INT, REAL = Type("int"), Type("real")
_VARIADIC = {
    "reduce_sum": REAL,
    "integrate_1d": REAL,
    "map_rect": Type("vector"),
    "solve_": Type("vector"),
    "algebra_solver": Type("vector"),
    "ode_": Type("vector", 1),
    "dae": Type("vector", 1),
    "integrate_ode": Type("real", 2),
}
# Their type is plain even where that of their argument is not.
_SCALARS = dict.fromkeys(["size", "num_elements", "rows", "cols"], INT) | dict.fromkeys(
    ["mean", "sd", "variance", "dot_product", "dot_self"], REAL
)
Scope = Mapping[str, TypeSpec]


class Types:
    """The types of one program's variables and expressions."""

    def __init__(self, program: Program, complaint: Callable[[str], str]) -> None:
        """`complaint` gives what Stan's front end has against a program. Its errors tell types."""
        self._program = program
        self._complaint = complaint
        self.learn(program)

    def learn(self, program: Program) -> None:
        """Take in the variables that a rewrite has added."""
        titles = ("data", "transformed data", "parameters", "transformed parameters")
        self.globals = {n: s.type for n, s in program.find_declarations(*titles).items() if s.type}

    def scopes(self, body: Body, outer: Scope | None = None) -> dict[Stmt, Scope]:
        """Return the variables that each statement can see, for inner statements too."""
        scope: Scope = self.globals if outer is None else outer
        scopes = {}
        for stmt in body:
            scopes[stmt] = scope
            scopes |= self.scopes(stmt.body + stmt.otherwise, self.inside(stmt, scope))
            if stmt.type:
                scope = {**scope, stmt.text: stmt.type}
        return scopes

    def inside(self, stmt: Stmt, scope: Scope) -> Scope:
        """Return the scope of the statement's body, to which a `for` loop adds its variable."""
        if stmt.kind != "for":
            return scope
        whole = Type("int", 1) if stmt.exprs[0].kind == "range" else self.of(stmt.exprs[0], scope)
        if whole is None:
            return scope
        if not whole.array_dims:
            return {**scope, stmt.text: TypeSpec("real")}
        return {**scope, stmt.text: TypeSpec(whole.base, (syntax.EMPTY,) * (whole.array_dims - 1))}

    def of(self, expr: Expr, scope: Scope) -> Type | None:
        """Return the type of an expression, or None where it cannot be told."""
        if expr.kind == "name":
            return Type.of_declaration(scope[expr.text]) if expr.text in scope else None
        if expr.kind == "literal":
            return INT if expr.text.isdigit() else REAL
        if expr.kind == "call":
            return self._of_call(expr, scope)
        if expr.kind == "index":
            return self._of_index(expr, scope)
        if expr.kind == "member":
            spec = _find_declaration(expr, scope)
            return Type.of_declaration(spec) if spec else None
        parts = [self.of(arg, scope) for arg in expr.args]
        known = [part for part in parts if part]
        if not known or len(known) < len(parts):
            return None
        first = known[0]
        match expr.kind:
            case "group" | "prefix":
                return first
            case "transpose":
                return Type(
                    {"vector": "row_vector", "row_vector": "vector"}.get(first.base, first.base)
                )
            case "ternary":
                return known[2] if known[1].base == "int" else known[1]
            case "binary":
                return _of_operation(expr.text, *known)
            case "array":
                widest = next((part for part in known if part.base != "int"), first)
                return Type(widest.base, widest.array_dims + 1)
            case "row":
                return Type("matrix" if first.rank else "row_vector")
        return None

    def is_discrete(self, distribution: str, variate: str) -> bool:
        """Tell whether `~ distribution` calls a mass function.

        `variate` is the base type left of `~`, which decides between two that share a name.
        """
        if self._program.definitions(f"{distribution}_lpmf"):
            return True
        if self._program.definitions(f"{distribution}_lpdf") and variate != INT.base:
            return False
        return self._has_mass(distribution)

    def _has_mass(self, distribution: str) -> bool:
        """Tell whether Stan has a mass function of this name, by its error at a wrong call."""
        message = self._complaint(f"model {{ target += {distribution}_lpmf([[0]] | 0); }}")
        return "Ill-typed arguments" in message

    def _of_index(self, expr: Expr, scope: Scope) -> Type | None:
        """Return the type of an indexed expression. A scalar index drops its dimension."""
        base = self.of(expr.args[0], scope)
        kept = []
        for position in expr.args[1:]:
            kind = (
                Type("int", 1) if position.kind in ("range", "empty") else self.of(position, scope)
            )
            if kind is None:
                return None
            kept.append(kind.rank > 0)
        if base is None:
            return None
        kept += [True] * (base.rank - len(kept))
        array_dims = sum(kept[: base.array_dims])
        inner = kept[base.array_dims :]
        if all(inner):
            return Type(base.base, array_dims)
        if not any(inner):
            return Type("real", array_dims)
        return Type("vector" if inner[0] else "row_vector", array_dims)

    def _of_call(self, expr: Expr, scope: Scope) -> Type | None:
        """Return the type of a call, by the overload that needs the fewest promotions."""
        if expr.text.endswith(syntax.DENSITY_SUFFIXES + syntax.CDF_SUFFIXES):
            return REAL
        for prefix, result in _VARIADIC.items():
            if expr.text.startswith(prefix) and not self._program.definitions(expr.text):
                return result
        given = [self.of(arg, scope) for arg in expr.args]
        candidates = [
            (
                [Type.of_declaration(spec) for spec, _ in f.parameters],
                Type.of_declaration(f.returns),
            )
            for f in self._program.definitions(expr.text, len(expr.args))
        ]
        costs = [(_count_promotions(given, wanted), result) for wanted, result in candidates]
        fitting = [(cost, result) for cost, result in costs if cost is not None]
        if fitting:
            return min(fitting)[1]
        results = {result for _, result in candidates}
        built_in = self._of_built_in(expr.text, given)
        return built_in or (results.pop() if len(results) == 1 else None)

    def _of_built_in(self, function: str, given: Sequence[Type | None]) -> Type | None:
        """Return the type that a built-in function gives, from Stan's error at a wrong one."""
        if function in _SCALARS:
            return _SCALARS[function]
        if any(kind is None or kind.base == "tuple" for kind in given):
            return None
        names = [f"a{k}" for k in range(len(given))]
        parameters = (
            f"data {write_type(kind)} {n}" for kind, n in zip(given, names, strict=True) if kind
        )
        message = self._complaint(
            f"functions {{ void f_rng({', '.join(parameters)}) {{ "
            f"tuple(int, int, int) r = {function}({', '.join(names)}); }} }}"
        )
        match = re.search(r"Ill-typed assignment.*found type\s+([\w\[\], ]+)\.", message, re.DOTALL)
        return _parse_type(match[1]) if match else None


def holding(name: str, value: Expr, kind: Type, origin: syntax.Origin | None) -> Stmt:
    """Return the declaration of a local variable that holds `value`."""
    if kind.rank == 1:
        shape = [syntax.call("size", value)]
    else:
        shape = [
            syntax.index(syntax.call("dims", value), syntax.number(k + 1)) for k in range(kind.rank)
        ]
    spec = TypeSpec(kind.base, tuple(shape[: kind.array_dims]), tuple(shape[kind.array_dims :]))
    return Stmt("declare", name, (value,), type=spec, origin=origin)


def _find_declaration(expr: Expr, scope: Scope) -> TypeSpec | None:
    """Return the declared type of the variable or tuple member named, before any indexing."""
    if expr.kind not in ("index", "member"):
        return scope.get(expr.text) if expr.kind == "name" else None
    outer = _find_declaration(expr.args[0], scope)
    if outer and expr.kind == "member":
        return dict(enumerate(outer.members, 1)).get(int(expr.text))
    return outer


def _of_operation(operator: str, left: Type, right: Type) -> Type:
    """Return the type of `left operator right`."""
    if operator in ("||", "&&", "==", "!=", "<", "<=", ">", ">=", "%", "%/%"):
        return INT
    if not left.rank and not right.rank:
        return INT if left == right == INT and "^" not in operator else REAL
    if not left.rank or not right.rank:
        return left if left.rank else right
    if operator == "*":
        if left.base == "row_vector":
            return Type("real" if right.base == "vector" else "row_vector")
        return Type("vector" if right.base == "vector" else "matrix")
    return right if operator == "\\" else left


def write_type(kind: Type) -> str:
    """Return the Stan text of a type, as a function's parameter has it."""
    return f"array[{',' * (kind.array_dims - 1)}] {kind.base}" if kind.array_dims else kind.base


def _parse_type(text: str) -> Type:
    """Return the type that Stan's front end has named by `text`."""
    dims, _, base = text.removeprefix("data ").rpartition(" ")
    return Type(base, dims.count(",") + 1 if dims else 0)


def _count_promotions(given: Sequence[Type | None], wanted: Sequence[Type]) -> int | None:
    """Return how many ints must become reals for the call to fit, or None if it cannot."""
    if len(given) != len(wanted):
        return None
    changed = [(have, want) for have, want in zip(given, wanted, strict=True) if have != want]
    fits = all(
        have == Type("int", want.array_dims) and want.base == "real" for have, want in changed
    )
    return len(changed) if fits else None
