"""Follow what depends on the observed variables, by running the program on Facts."""

import dataclasses
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from slt_stan.language import syntax
from slt_stan.language.syntax import Body, Expr, Program, Stmt
from slt_stan.split import facts
from slt_stan.split.facts import Facts, Trait

SHAPE_FUNCTIONS = ("size", "num_elements", "rows", "cols", "dims")
_REDUCTIONS = ("mean", "sd", "variance", "min", "max", "prod", "dot_self", "norm1", "norm2")
_REARRANGEMENTS = frozenset(
    """to_vector to_row_vector to_matrix to_array_1d to_array_2d to_int head tail segment block row
    col sub_col sub_row transpose reverse sort_asc sort_desc diagonal rep_vector rep_row_vector
    rep_array rep_matrix""".split()  # noqa: SIM905
)
_DISCONTINUOUS = frozenset(
    """< <= > >= == != step int_step floor ceil round trunc fmod atan2 rank sort_indices_asc
    sort_indices_desc""".split()  # noqa: SIM905
)
_POWERS = ("square", "pow", "^", ".^", "abs", "dot_self", "norm1", "norm2", "quad_form")

Env = dict[str, Facts]


@dataclass(frozen=True)
class Context:
    """Where in the program a statement runs."""

    control: Facts = field(default_factory=Facts)  # what decides whether this code runs
    per_observation: bool = False  # inside a loop over the observations
    calls: tuple[str, ...] = ()  # the user's functions that it is inside
    movable: bool = False  # directly in the model block
    counters: frozenset[str] = frozenset()  # of the loops around it


@dataclass(frozen=True)
class Effect:
    """A statement that adds to the target, or that can stop the program."""

    value: Facts
    control: Facts
    per_observation: bool
    movable: bool


@dataclass
class _Exits:
    """What leaves a loop or a function by a jump."""

    env: Env = field(default_factory=dict)
    control: Facts = field(default_factory=Facts)
    returned: Facts = field(default_factory=Facts)


class Flow:
    """The facts of a program's variables, and the effects of its statements."""

    def __init__(
        self,
        program: Program,
        observed: Collection[str],
        sizes: Collection[Expr] = (),
        copies: Collection[str] = (),
    ) -> None:
        """Run the program on facts.

        `sizes` are taken to be given, even if they are computed from the observed variables.
        `copies` are computed variables that count as observed ones in their own right.
        """
        self._program, self.sizes, self._copies = program, sizes, copies
        self.effects: dict[Stmt, list[Effect]] = {}
        self.may_jump = False  # whether a comparison or a rounding depends on the parameters
        self.ever: Env = {}  # everything that each variable outside functions ever holds
        data, parameters = (
            program.find_declarations("data"),
            program.find_declarations("parameters"),
        )
        self.counts = {name for y in observed for name in _find_size_names(data[y])}
        self.indexed_like_data: frozenset[str] = frozenset()
        env = {name: Facts(data=frozenset([name]), traits=Trait.FIXED) for name in data}
        env |= {name: env[name].plus(Trait.COUNT) for name in self.counts}
        env |= {name: Facts(observed=frozenset([name]), traits=Trait.PLAIN) for name in observed}
        self._run(program.block("transformed data"), env, Context(), _Exits(), _Exits())
        self.indexed_like_data = frozenset(
            name
            for name, stmt in parameters.items()
            if stmt.type and any(self.value(s, env).has(Trait.COUNT) for s in stmt.type.shape)
        )
        for name in parameters:
            env[name] = Facts(
                parameters=frozenset([name]),
                loose=frozenset([name]),
                traits=Trait.FREE | Trait.BARE,
            )
        self._run(program.block("transformed parameters"), env, Context(), _Exits(), _Exits())
        self.globals = dict(env)
        self._run(program.block("model"), env, Context(movable=True), _Exits(), _Exits())
        self.ever |= self.globals

    def parameters(self, *exprs: Expr) -> set[str]:
        """Return the parameters on which these expressions can ever depend."""
        return {name for expr in exprs for name in self.value(expr, self.ever).parameters}

    def value(self, expr: Expr, env: Env | None = None, context: Context | None = None) -> Facts:
        """Return the facts of an expression, by default as at the start of the model block."""
        env = self.globals if env is None else env
        context = context or Context()
        if expr in self.sizes:
            return Facts(data=frozenset(["a size"]))
        if expr.kind == "name":
            return env.get(expr.text, Facts())
        parts = [self.value(arg, env, context) for arg in expr.args]
        if expr.text in _DISCONTINUOUS and any(part.parameters for part in parts):
            self.may_jump = True
        result = self._combine(expr, parts, context)
        if result.sources or not result.parameters:
            return result
        if expr.kind == "call" and expr.text.startswith(("log", "lgamma", "lbeta", "lchoose")):
            return result.minus(Trait.BARE if expr.text == "log1p" else facts.OF_A_TERM)
        is_product = expr.text in ("*", ".*", "dot_product") and len(parts) == 2
        is_square = is_product and parts[0].parameters & parts[1].parameters
        return result.plus(Trait.SQUARED) if expr.text in _POWERS or is_square else result

    def _combine(self, expr: Expr, parts: list[Facts], context: Context) -> Facts:
        """Return the facts of an expression, given `parts`, the facts of its arguments."""
        match expr.kind:
            case "call":
                return self._call(expr, parts, context)
            case "index":
                return _choose(parts[0], parts[1:])
            case "ternary":
                return _choose(parts[1] | parts[2], parts[:1])
            case "binary" if expr.text in ("+", "-"):
                result = facts.of_sum(*parts)
                fixed = facts.of_any(*(part for part in parts if not part.parameters)).data
                offsets = result.offsets | (fixed if result.parameters else frozenset())
                return dataclasses.replace(result, offsets=offsets)
            case "binary" if expr.text in ("*", "/", ".*", "./"):
                return self._multiply(*parts)
            case "binary":
                return facts.of_function(*parts)
        return facts.of_any(*parts)

    def _multiply(self, left: Facts, right: Facts) -> Facts:
        """Return the facts of a product or a quotient. A scaled term keeps a term's traits."""
        result = facts.of_function(left, right)
        for term, factor in ((left, right), (right, left)):
            if not factor.parameters and not factor.sources:
                scaled = dataclasses.replace(result, loose=term.loose).minus(facts.OF_A_TERM)
                scaled = scaled.plus(term.traits & facts.OF_A_TERM)
                if term.has(Trait.LIKELIHOOD) and factor.data:
                    scaled = scaled.plus(Trait.WEIGHTED)
                return self._repeat(scaled) if factor.has(Trait.COUNT) else scaled
        return result

    def _repeat(self, term: Facts) -> Facts:
        """Return the facts of a term that is counted once for each observation.

        Such a term is no prior, unless of a latent variable.
        """
        return dataclasses.replace(term, loose=term.loose & self.indexed_like_data)

    def _call(self, expr: Expr, parts: list[Facts], context: Context) -> Facts:
        """Return the facts of a call, given those of its arguments."""
        function = expr.text
        if function in SHAPE_FUNCTIONS:
            return Facts(
                data=frozenset(["a size"]), traits=Trait.COUNT if parts[0].sources else Trait.NONE
            )
        if function.startswith("reduce_sum"):
            return self._apply(expr.args[0].text, [parts[1], Facts(), Facts(), *parts[3:]], context)
        if function == "map_rect":
            return self._apply(expr.args[0].text, parts[1:], context)
        if function.endswith(syntax.DENSITY_SUFFIXES + syntax.CDF_SUFFIXES):
            return self._call_density(function, parts, context)
        if self._program.definitions(function):
            return self._apply(function, parts, context)
        if function in _REARRANGEMENTS:
            return _choose(parts[0], parts[1:])
        if function.startswith("append_"):
            return facts.of_any(*parts)
        if function == "dot_product" and any(part.has(Trait.LIKELIHOOD) for part in parts):
            return self._multiply(*parts)
        if function not in ("sum", "quantile") and (function not in _REDUCTIONS or len(parts) > 1):
            return facts.of_function(*parts)
        whole = parts[0] if function == "sum" else facts.of_function(*parts)
        # That of a row, or of a window that moves with the loop, is part of the model of that row.
        is_local = context.per_observation and expr.args[0].names() & context.counters
        return whole.summary(is_pooled=not is_local)

    def _call_density(self, function: str, parts: list[Facts], context: Context) -> Facts:
        """Return the facts of a density or a distribution function, Stan's or the user's."""
        result = facts.of_density(*parts, cumulative=function.endswith(syntax.CDF_SUFFIXES))
        # A user's density is trusted to be one, unless it hides a prior.
        inside = self._apply(function, parts, context)
        if inside.has(Trait.NORMALISED):
            if inside.has(Trait.OF_TRANSFORM):  # a bare term may then be its Jacobian
                inside = inside.minus(Trait.BARE)
            result = result.plus(inside.traits & facts.OF_A_TERM)
        return dataclasses.replace(result, priors=result.priors | inside.priors)

    def _apply(self, function: str, arguments: Sequence[Facts], context: Context) -> Facts:
        """Run every overload of a user's function, and return the facts of what they return."""
        if function in context.calls:
            return facts.of_function(*arguments)
        inner = dataclasses.replace(context, calls=(*context.calls, function), movable=False)
        result = Facts()
        for definition in self._program.definitions(function, len(arguments)):
            env = {
                name: value
                for (_, name), value in zip(definition.parameters, arguments, strict=True)
            }
            exits = _Exits()
            self._run(definition.body or (), env, inner, _Exits(), exits)
            result |= exits.returned
        return result

    def _run(self, body: Body, env: Env, context: Context, loop: _Exits, function: _Exits) -> None:
        """Run the statements, changing `env`. Jumps are recorded in `loop` and `function`."""
        for stmt in body:
            # Whatever decided an earlier jump decides whether this statement is reached.
            here = dataclasses.replace(
                context, control=context.control | loop.control | function.control
            )
            match stmt.kind:
                case "assign" if stmt.is_jacobian:
                    self._record(stmt, env, here)
                case "declare" | "assign":
                    self._assign(stmt, env, here)
                case "tilde" | "target" | "call":
                    self._record(stmt, env, here)
                case "block":
                    self._run(stmt.body, env, here, loop, function)
                case "if":
                    decides = self.value(stmt.exprs[0], env, here).as_control()
                    inner = dataclasses.replace(here, control=here.control | decides)
                    other = dict(env)
                    self._run(stmt.body, env, inner, loop, function)
                    self._run(stmt.otherwise, other, inner, loop, function)
                    _merge(env, other)
                case "for" | "while":
                    self._run_loop(stmt, env, here, function)
                case "jump":
                    exits = function if stmt.text == "return" else loop
                    exits.control |= here.control
                    _merge(exits.env, env)
                    for expr in stmt.exprs:
                        exits.returned |= _choose(self.value(expr, env, here), [here.control])

    def _run_loop(self, stmt: Stmt, env: Env, context: Context, function: _Exits) -> None:
        """Run a loop's body until the facts stop changing."""
        exits = _Exits()
        is_for_each = stmt.kind == "for" and stmt.exprs[0].kind != "range"
        while True:
            env_before = dict(env)
            controls_before = exits.control, function.control
            head = self.value(stmt.exprs[0], env, context)
            is_over_observations = head.has(Trait.COUNT) or bool(head.sources)
            inner = dataclasses.replace(
                context,
                control=context.control if is_for_each else context.control | head.as_control(),
                per_observation=context.per_observation or is_over_observations,
                counters=context.counters | {stmt.text},
            )
            if stmt.kind == "for":
                env[stmt.text] = head if is_for_each else head.as_control()
            self._run(stmt.body, env, inner, exits, function)
            _merge(env, env_before)
            _merge(env, exits.env)
            if env == env_before and (exits.control, function.control) == controls_before:
                return

    def _assign(self, stmt: Stmt, env: Env, context: Context) -> None:
        """Run a declaration or an assignment, changing `env`."""
        if not stmt.exprs:
            env[stmt.text] = Facts()
            return
        value = self.value(stmt.exprs[-1], env, context)
        target = stmt.exprs[0] if stmt.kind == "assign" else syntax.name(stmt.text)
        is_whole = target.kind == "name"
        old = self.value(target, env, context) if stmt.kind == "assign" else Facts()
        if stmt.text in ("+=", "-=", "=") and context.per_observation and value.sources:
            # Only what this iteration adds is repeated, not what the variable held before.
            value = dataclasses.replace(
                value, loose=self._repeat(value).loose | (value.loose & old.loose)
            )
        if stmt.kind == "assign" and stmt.text != "=":
            operation = facts.of_sum if stmt.text in ("+=", "-=") else self._multiply
            value = operation(old, value)
        positions = [
            self.value(position, env, context)
            for node in target.walk()
            if node.kind == "index"
            for position in node.args[1:]
        ]
        value = _choose(value, [context.control, *positions])
        accumulates = stmt.kind == "assign" and (
            stmt.text != "=" or target.text in stmt.exprs[1].names()
        )
        if is_whole and accumulates and context.per_observation:
            value = value.summary()
        for name in stmt.writes():
            if name in self._copies and not context.calls:
                value = dataclasses.replace(
                    value, observed=frozenset([name]), summarised=frozenset()
                )
            env[name] = value if is_whole else env.get(name, Facts()) | value
            if not context.calls:
                self.ever[name] = self.ever.get(name, Facts()) | value

    def _record(self, stmt: Stmt, env: Env, context: Context) -> None:
        """Record the effect of a statement that adds to the target, or that calls a function."""
        if stmt.kind == "tilde":
            suffix = "_lpmf" if self._program.definitions(f"{stmt.text}_lpmf") else "_lpdf"
            value = self.value(syntax.call(stmt.text + suffix, *stmt.exprs), env, context)
            value = _choose(value, [self.value(bound, env, context) for bound in stmt.bounds])
        elif stmt.kind == "call":
            value = facts.of_any(*(self.value(arg, env, context) for arg in stmt.exprs[0].args))
            self.value(stmt.exprs[0], env, context)  # for the densities inside it
        else:
            value = self.value(stmt.exprs[-1], env, context)
        if value.sources and context.per_observation:
            value = self._repeat(value)
        effect = Effect(value, context.control, context.per_observation, context.movable)
        self.effects.setdefault(stmt, []).append(effect)


def _choose(value: Facts, choosers: Sequence[Facts]) -> Facts:
    """Return the facts of `value` when indices or branches pick it."""
    control = facts.of_any(*choosers).as_control()
    result = value | control
    return dataclasses.replace(result, loose=frozenset()) if control.sources else result


def _merge(env: Env, other: Env) -> None:
    """Join to `env` the facts of another path through the program."""
    for name, value in other.items():
        if env.get(name) is not value:
            env[name] = env.get(name, value) | value


def _find_size_names(declaration: Stmt) -> set[str]:
    """Return the variables that a declaration's sizes name."""
    assert declaration.type is not None
    return {name for size in declaration.type.shape for name in size.names()}
