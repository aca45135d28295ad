"""Give a centred hierarchy non-centred coordinates. The model itself stays the same.

The parameter becomes a transformed one. Each of its densities shifts and scales the elements that
it covers by amounts that do not depend on them. That is a change of variables whatever the
amounts, so a poor one costs speed alone.
"""

import dataclasses
from collections.abc import Callable

from slt_stan.language import syntax
from slt_stan.language.syntax import Body, Expr, Namer, Program, Stmt, binary, call, name
from slt_stan.language.types import Scope, Type, Types
from slt_stan.split import distributions, series, slicing
from slt_stan.split.flow import Flow


def _write_log_ratio(numerator: Expr, denominator: Expr) -> Expr:
    """Return `log(numerator) - log(denominator)`."""
    return binary(call("log", numerator), "-", call("log", denominator))


def _write_beta_moments(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """Return the centre and width of a beta distribution on the logit scale."""
    return _write_log_ratio(a, b), call("sqrt", binary(call("inv", a), "+", call("inv", b)))


_LOCATED = (*distributions.LOCATION_SCALE, "lognormal")
# A family's arguments -> its centre and width on the unconstrained scale, exact as it narrows.
_MOMENTS: dict[str, Callable[..., tuple[Expr, Expr]]] = {
    **dict.fromkeys(_LOCATED, lambda *args: (args[-2], args[-1])),
    "gamma": lambda shape, rate: (_write_log_ratio(shape, rate), call("inv_sqrt", shape)),
    "inv_gamma": lambda shape, scale: (_write_log_ratio(scale, shape), call("inv_sqrt", shape)),
    "beta": _write_beta_moments,
    "beta_proportion": lambda mean, count: _write_beta_moments(
        binary(mean, ".*", count), binary(binary(syntax.number(1), "-", mean), ".*", count)
    ),
}
_MULTIVARIATE = ("multi_normal", "multi_student_t")
_FROM_VECTOR = {Type("row_vector"): "to_row_vector", Type("real", 1): "to_array_1d"}
# The bounds -> what undoes the link, and the terms of its log Jacobian.
_LINKS: dict[distributions.Interval, tuple[str, tuple[str, ...]]] = {
    distributions.SUPPORTS["gamma"]: ("exp", ("",)),
    distributions.SUPPORTS["beta"]: ("inv_logit", ("log_inv_logit", "log1m_inv_logit")),
}


def hierarchies(prior: Program) -> list[str]:
    """Return the containers whose elements' spread depends on other parameters."""
    parameters = prior.find_declarations("parameters")
    flow = Flow(prior, ())
    dependent: set[str] = set()
    for stmt in syntax.walk(_join_density_blocks(prior)):
        for family, (variate, *args) in stmt.densities():
            shaping = args[-1:] if family.startswith((*_LOCATED, *_MULTIVARIATE)) else args
            in_variate = flow.parameters(variate)
            if flow.parameters(*shaping) - in_variate:
                dependent |= in_variate
    return [k for k, stmt in parameters.items() if k in dependent and stmt.type and stmt.type.shape]


def not_centred(
    parameter: str, prior: Program, whole: Program, complaint: Callable[[str], str]
) -> tuple[Program, Program] | None:
    """Return both programs with the parameter non-centred, or None if its form is not known."""
    everything = syntax.walk([*prior.statements(), *whole.statements()])
    fresh = Namer(word for stmt in everything for word in (stmt.text, *stmt.reads()))
    writer = _Writer(parameter, prior, Types(prior, complaint), fresh)
    return (writer.rewrite(prior), writer.rewrite(whole)) if writer.moves else None


def _join_density_blocks(prior: Program) -> Body:
    """Return the transformed parameters and the model block as one body."""
    return (*syntax.drop_constraints(prior.block("transformed parameters")), *prior.block("model"))


class _Writer:
    """The change of variables for one parameter.

    Its `moves` are the statements that shift and scale the raw values, and add the log Jacobian.
    There are none if the hierarchy has a form that is not known here.
    """

    def __init__(self, parameter: str, prior: Program, types: Types, fresh: Namer) -> None:
        self._name, self._types = parameter, types
        self._spec = types.globals[parameter]
        self._raw, self._free = fresh(f"{parameter}_raw"), fresh(f"{parameter}_free")
        self._counter = name(fresh("element"))
        self._volume = name(fresh("log_volume"))  # the interpreter has no `jacobian +=`
        self.moves = self._write_all_moves(_join_density_blocks(prior))

    def rewrite(self, program: Program) -> Program:
        """Return the program with the parameter computed from its raw, non-centred values."""
        old = program.find_declarations("parameters")[self._name]
        plain = dataclasses.replace(old, type=self._spec.drop_constraints())
        free = name(self._free)
        inverse, terms = _LINKS.get(distributions.declared_range(self._spec), ("", ()))
        front = (
            Stmt("declare", self._volume.text, (syntax.number(0),), type=syntax.TypeSpec("real")),
            dataclasses.replace(plain, text=self._free, exprs=(name(self._raw),)),
            Stmt("block", body=self.moves),
            dataclasses.replace(plain, exprs=(call(inverse, free) if inverse else free,)),
            *(self._added(call("sum", call(term, free) if term else free)) for term in terms),
        )
        raw = dataclasses.replace(plain, text=self._raw)
        return program.with_blocks(
            {
                "parameters": slicing.replace_statements(
                    program.block("parameters"), {old: (raw,)}
                ),
                "transformed parameters": (*front, *program.block("transformed parameters")),
                "model": (Stmt("target", "", (self._volume,)), *program.block("model")),
            }
        )

    def _added(self, log_jacobian: Expr) -> Stmt:
        """Return the statement that adds to the log Jacobian of the change of variables."""
        return Stmt("assign", "+=", (self._volume, log_jacobian))

    def _write_all_moves(self, body: Body) -> Body:
        """Return the moves of all its densities, with a copy of whatever computes their amounts."""
        scopes = self._types.scopes(body)
        replacements: dict[Stmt, Body] = {}
        for stmt in syntax.walk(body):
            densities = [
                (family, args) for family, args in stmt.densities() if self._name in args[0].names()
            ]
            if len(densities) != 1 or stmt.type:
                continue
            write = (
                self._write_series_moves
                if self._is_sliced_series(densities[0][1], scopes[stmt])
                else self._write_moves
            )
            moves = write(*densities[0], scopes[stmt])
            if moves:
                replacements[stmt] = moves
        seeds = syntax.walk(stmt for moves in replacements.values() for stmt in moves)
        kept = slicing.only(slicing.replace_statements(body, replacements), seeds)
        calls = {function for stmt in syntax.walk(kept) for function in stmt.calls()}
        adds_density = any(function.endswith(("_lp", "_jacobian")) for function in calls)
        return () if adds_density or self._name in slicing.reads(kept) else kept

    def _is_sliced_series(self, args: tuple[Expr, ...], scope: Scope) -> bool:
        """Tell whether a density gives several elements at once, from others of the parameter."""
        kind = self._types.of(args[0], scope)
        return bool(kind and kind.rank) and any(self._name in arg.names() for arg in args[1:])

    def _write_series_moves(self, family: str, args: tuple[Expr, ...], scope: Scope) -> Body:
        """Return its moves as a loop, since each element's need those of the one before."""
        unfolded = series.unfold(args, self._counter, lambda expr: self._types.of(expr, scope))
        if not unfolded:
            return self._write_moves(family, args, scope)
        every, at_counter = unfolded
        every = every.transform(syntax.substitute({self._name: name(self._free)}))
        moves = self._write_moves(
            family, at_counter, {**scope, self._counter.text: syntax.TypeSpec("int")}
        )
        return (Stmt("for", self._counter.text, (every,), moves),) if moves else ()

    def _write_moves(self, family: str, args: tuple[Expr, ...], scope: Scope) -> Body:
        """Return the moves of one density, or none if its form is not known here."""
        variate, *amounts = args
        variate = variate.args[0] if variate.text in ("to_vector", "to_array_1d") else variate
        is_joint = family.startswith(_MULTIVARIATE)
        support = distributions.SUPPORTS.get("normal" if is_joint else family)
        kind, *kinds = (self._types.of(arg, scope) for arg in (variate, *amounts))
        if (
            not (is_joint or family in _MOMENTS)
            or not distributions.is_untruncated(self._spec, family)
            or distributions.declared_range(self._spec) != support
            or not self._is_part(variate, scope)
            or kind is None
            or None in kinds
        ):
            return ()
        rename = syntax.substitute({self._name: name(self._free)})
        if support not in _LINKS and all(self._is_apart(variate, arg) for arg in amounts):
            amounts = [arg.transform(rename) for arg in amounts]  # as in a random walk
        part = variate.transform(rename)
        if is_joint:
            return self._write_joint_moves(family, part, amounts[-2:], kind, kinds[-2])
        return self._write_univariate_moves(family, part, amounts, kind, kinds)

    def _write_univariate_moves(
        self, family: str, part: Expr, amounts: list[Expr], kind: Type, kinds: list[Type | None]
    ) -> Body:
        """Return the moves to `centre + width * part`. `kinds` are the types of the amounts."""
        if not kind.rank:
            if any(other and other.rank for other in kinds):
                return ()
            centre, width = _MOMENTS[family](*amounts)
            moved = binary(centre, "+", binary(width, "*", part))
            return Stmt("assign", "=", (part, moved)), self._added(call("log", width))
        size = call("num_elements", part)
        centre, width = _MOMENTS[family](
            *(
                call("to_vector", arg) if other and other.rank else call("rep_vector", arg, size)
                for arg, other in zip(amounts, kinds, strict=True)
            )
        )
        moved = binary(centre, "+", binary(width, ".*", call("to_vector", part)))
        return _assign_vector(part, moved, kind), self._added(call("sum", call("log", width)))

    def _write_joint_moves(
        self, family: str, part: Expr, amounts: list[Expr], kind: Type, centres: Type | None
    ) -> Body:
        """Return the moves to `centre + L * part`, for the covariance's Cholesky factor L."""
        centre, root = amounts
        if not family.endswith("_cholesky"):
            root = call("inverse_spd", root) if family.endswith("_prec") else root
            root = call("cholesky_decompose", root)
        each = syntax.index(part, self._counter) if kind.array_dims else part
        if centres and centres.array_dims:
            centre = syntax.index(centre, self._counter)
        moved = binary(call("to_vector", centre), "+", binary(root, "*", call("to_vector", each)))
        moves = (
            _assign_vector(each, moved, Type(kind.base)),
            self._added(call("sum", call("log", call("diagonal", root)))),
        )
        if not kind.array_dims:
            return moves
        every = syntax.span(syntax.number(1), call("size", part))
        return (Stmt("for", self._counter.text, (every,), moves),)

    def _is_part(self, variate: Expr, scope: Scope) -> bool:
        """Tell whether the variate is the parameter or a slice of it.

        An array of indices does not count, as it might name an element twice.
        """
        if variate.kind != "index":
            return variate == name(self._name)
        base, *places = variate.args
        return self._is_part(base, scope) and all(
            place.kind in ("range", "empty") or self._types.of(place, scope) == Type("int")
            for place in places
        )

    def _is_apart(self, variate: Expr, amount: Expr) -> bool:
        """Tell whether the amount reads only other elements, as `b[t - 1]` is other than `b[t]`."""
        if variate.kind != "index":
            return False

        def is_other_element(node: Expr) -> bool:
            if not (node.kind == "index" and node.args[0] == variate.args[0] == name(self._name)):
                return False
            counter, shift = syntax.split_offset(variate.args[1])
            other_counter, other_shift = syntax.split_offset(node.args[1])
            return counter == other_counter and counter.kind == "name" and shift != other_shift

        uses = sum(node == name(self._name) for node in amount.walk())
        return uses == sum(map(is_other_element, amount.walk()))


def _assign_vector(part: Expr, vector: Expr, kind: Type) -> Stmt:
    """Return the assignment of a vector to `part`, converted to its type `kind`."""
    if kind.base == "matrix":
        vector = call("to_matrix", vector, call("rows", part), call("cols", part))
    elif kind in _FROM_VECTOR:
        vector = call(_FROM_VECTOR[kind], vector)
    return Stmt("assign", "=", (part, vector))
