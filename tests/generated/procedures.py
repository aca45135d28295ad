"""Random procedures over Stan's statement language, each written in Stan and in Python.

The Python text is the oracle: it shares nothing with Stan's compiler, the interpreter or us.
"""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

SIZE = 4  # of every container
DATA = {"d": [0.3, -1.2, 0.8, 2.1], "y": [0.4, -0.6, 1.1, 0.2]}
SIZES = {"real": "", "int": "", "vector": f"[{SIZE}]", "matrix": f"[{SIZE}, {SIZE}]"}

# Statements, once every call is inlined. The time that Stan's compiler takes grows much faster.
LARGEST = 30


class Code(NamedTuple):
    """An expression in both languages. An int always lies between 1 and SIZE."""

    stan: str
    python: str

    @staticmethod
    def of(stan, python, *parts):
        return Code(
            stan.format(*(p.stan for p in parts)), python.format(*(p.python for p in parts))
        )


class Lines(NamedTuple):
    stan: list
    python: list

    def __add__(self, other):
        return Lines(self.stan + other.stan, self.python + other.python)


def line(stan, python, *parts):
    code = Code.of(stan, python, *parts)
    return Lines([code.stan], [code.python])


def nested(head, body):
    stan = [head.stan + " {", *(f"  {text}" for text in body.stan), "}"]
    return Lines(stan, [head.python + ":", *(f"    {text}" for text in body.python or ["pass"])])


def same(text):
    return Code(text, text)


class Function(NamedTuple):
    name: str
    returns: str
    parameters: tuple  # their types
    size: int = 0


@dataclass(frozen=True)
class Scope:
    readable: dict  # the type of each name
    writable: dict = field(default_factory=dict)
    returns: str = ""  # of the function that this code is in
    may_add: bool = False  # to the target
    # The split refuses a likelihood that uses the result of an _lp function in the model block.
    is_model: bool = False
    may_reject: bool = False
    in_loop: bool = False
    depth: int = 0

    def reading(self, name, kind):
        return replace(self, readable=self.readable | {name: kind})

    def writing(self, name, kind):
        return replace(self.reading(name, kind), writable=self.writable | {name: kind})


class Rejected(Exception):
    pass


@dataclass(frozen=True)
class Procedure:
    seed: int
    stan: str
    python: str

    def evaluate(self, point):
        """The log prior, the log likelihood and the generated quantity; None where it rejects."""
        added = []
        names = {"np": np, "math": math, "Rejected": Rejected, "add": added.append}
        names |= {name: np.array(value) for name, value in DATA.items()} | {"p": np.array(point)}
        try:
            exec(self.python, names)
        except Rejected:
            return None
        log_lik = -0.5 * ((names["y"] - names["mu"]) ** 2 + math.log(2 * math.pi)).sum()
        return sum(added) - 0.5 * (names["p"] ** 2).sum(), log_lik, names["score"]

    def rejects(self, point):
        return self.evaluate(point) is None

    def log_density(self, point):
        values = self.evaluate(point)
        return -math.inf if values is None else values[0] + values[1]


def procedure(seed):
    rng = np.random.default_rng([seed, 32])
    while True:
        writer = _Writer(rng)
        stan, python = writer.program()
        if writer.size <= LARGEST:
            return Procedure(seed, stan, python)


@dataclass
class _Writer:
    rng: np.random.Generator
    functions: list = field(default_factory=list)
    names: int = 0
    size: int = 0

    def program(self):
        definitions = sum((self.function() for _ in range(self.rng.integers(1, 4))), Lines([], []))
        scope = Scope({"d": "vector"})
        fixed, scope = self.block_with_result("fixed", "real", scope, count=self.pick(0, 0, 2))
        scope = replace(scope.reading("p", "vector"), may_add=True, may_reject=True)
        derived, scope = self.block_with_result("derived", "vector", scope, self.pick(0, 0, 2))
        model, _ = self.block_with_result("mu", "vector", replace(scope, is_model=True), count=2)
        last = replace(scope, may_add=False, may_reject=False)
        generated, _ = self.block_with_result("score", "real", last, self.pick(0, 2))
        blocks = {
            "functions": definitions.stan,
            "data": ["vector[4] d; vector[4] y;"],
            "transformed data": fixed.stan,
            "parameters": ["vector[4] p;"],
            "transformed parameters": derived.stan,
            "model": [*model.stan, "p ~ std_normal();", "target += normal_lpdf(y | mu, 1);"],
            "generated quantities": generated.stan,
        }
        stan = [text for title, body in blocks.items() for text in (f"{title} {{", *body, "}")]
        python = (definitions + fixed + derived + model + generated).python
        return "\n".join(stan) + "\n", "\n".join(python) + "\n"

    def block_with_result(self, name, kind, scope, count):
        """Statements that leave their result in `name`, and the scope that can read it."""
        start = self.declaration(name, kind, scope)
        inner, body = self.body(scope.writing(name, kind), count)
        for function in self.functions if scope.may_add else ():
            needs_derived = function.name.endswith("_lp") and function.returns != "void"
            if scope.is_model != needs_derived:
                body += self.use(function, inner, name)
        if count:
            body += self.assignment(replace(inner, writable={name: kind}), "+=")
        return start + Lines(["{", *body.stan, "}"], body.python), scope.reading(name, kind)

    def use(self, function, scope, vector):
        """A statement that adds the function's result to the vector, so that none lies idle."""
        call = self.call(function, scope)
        if function.returns == "void":
            return line("{};", "{}", call)
        if function.returns == "vector":
            return line("{0} += {1};", "{0} = {0} + {1}", same(vector), call)
        element = Code.of("{}[{}]", "{}[{} - 1]", same(vector), self.literal("int"))
        return line("{} += {};", "{} += {}", element, call)

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def fresh(self, prefix):
        self.names += 1
        return f"{prefix}{self.names}"

    def function(self):
        returns = self.pick("real", "real", "int", "vector", "void")
        may_add = returns == "void" or self.rng.random() < 0.15
        may_reject = self.rng.random() < 0.25
        kinds = ("real", "vector", *self.pick((), ("int",), ("real",)))
        is_recursive = self.rng.random() < 0.15
        kinds += ("int",) * is_recursive
        name = self.fresh("check" if may_reject else "f") + "_lp" * may_add
        function = Function(name, returns, kinds)
        arguments = {self.fresh("a"): kind for kind in kinds}
        scope = Scope(arguments, {}, returns, may_add=may_add, may_reject=may_reject)
        body = self.declaration(local := self.fresh("x"), "real", scope)
        scope, statements = self.body(scope.writing(local, "real"), self.rng.integers(1, 4))
        body += statements + self.ending(function, scope, list(arguments)[-1], is_recursive)
        self.functions.append(function._replace(size=self.size * (1 + is_recursive) + 1))
        self.size = 0
        typed = ", ".join(f"{kind} {name}" for name, kind in arguments.items())
        head = Code(f"{returns} {name}({typed})", f"def {name}({', '.join(arguments)})")
        return nested(head, body)

    def ending(self, function, scope, counter, is_recursive):
        """The last statements of a function, which must return or reject on every path."""
        if is_recursive:
            deeper = self.call(function, scope, last=same(f"{counter} - 1"))
            stop = nested(Code(f"if ({counter} == 1)", f"if {counter} == 1"), self.returned(scope))
            if function.returns == "void":
                return stop + self.addition(scope) + line("{};", "{}", deeper)
            if function.returns == "int":
                return stop + line("return {} % 4 + 1;", "return {} % 4 + 1", deeper)
            step = self.expression("real", scope, 1)
            return stop + line("return 0.5 * {} + {};", "return 0.5 * {} + {}", deeper, step)
        way = self.pick("plain", "plain", "branches", "reject" if scope.may_reject else "plain")
        if function.returns == "void" and way == "plain":
            return self.addition(scope)
        if way == "branches":
            first = nested(self.if_head(scope), self.returned(scope))
            return first + nested(same("else"), self.returned(scope))
        if way == "reject":
            is_fine = Code.of("if ({} < 1.937)", "if {} < 1.937", self.expression("real", scope, 1))
            return nested(is_fine, self.returned(scope)) + self.rejection()
        return self.returned(scope)

    def body(self, scope, count):
        lines = Lines([], [])
        for _ in range(count):
            if self.rng.random() < 0.4:
                kind = self.pick("real", "real", "int", "vector", "vector", "matrix")
                lines += self.declaration(name := self.fresh("x"), kind, scope)
                scope = scope.writing(name, kind)
            lines += self.statement(scope)
        return scope, lines

    def inner(self, scope, **changes):
        deeper = replace(scope, depth=scope.depth + 1, **changes)
        return self.body(deeper, self.rng.integers(1, 3))[1]

    def statement(self, scope):
        self.size += 1
        ways = [self.assignment] * 3
        if scope.depth < 3:
            ways += [self.branch, self.for_loop, self.while_loop, self.for_each_loop]
        if scope.in_loop or scope.returns:
            ways += [self.jump] * 4
        if scope.may_add and (scope.is_model or scope.returns):
            ways += [self.addition]
        if self.callable("void", scope):
            ways += [
                lambda s: line("{};", "{}", self.call(self.pick(*self.callable("void", s)), s))
            ]
        if scope.may_reject and self.rng.random() < 0.3:
            ways += [self.guard]
        return self.pick(*ways)(scope)

    def declaration(self, name, kind, scope):
        value = self.expression(kind, scope)
        stan = self.pick(f"{name} = {{0}};", f"{name}; {name} = {{0}};")
        return line(f"{kind}{SIZES[kind]} {stan}", f"{name} = 1 * {{0}}", value)

    def assignment(self, scope, operator=None):
        name = self.pick(*scope.writable)
        kind = scope.writable[name]
        # Stan does not let an index on the left read the variable that is assigned.
        others = {other: own for other, own in scope.readable.items() if other != name}
        at = self.expression("int", replace(scope, readable=others), 1)
        sign = "=" if kind == "int" else operator or self.pick("=", "=", "+=", "-=")
        value = self.expression(kind, scope)
        whole = f"{name} = 1 * {{}}" if sign == "=" else f"{name} = {name} {sign[0]} {{}}"
        ways = [line(f"{name} {sign} {{}};", whole, value)]
        if kind in ("vector", "matrix") and not operator:
            part = self.expression("real" if kind == "vector" else "vector", scope)
            turned = "'" * (kind == "matrix")
            ways += 2 * [
                line(f"{name}[{{}}] = ({{}}){turned};", f"{name}[{{}} - 1] = 1 * {{}}", at, part)
            ]
            ways += [
                line(f"{name}[2:4] {sign} {name}[1:3];", f"{name}[1:] {sign} 1 * {name}[:3]"),
                line(f"{name}[:2] = {name}[2:3];", f"{name}[:2] = 1 * {name}[1:3]"),
                line(f"{name}[{{{{4, 1, 2, 3}}}}] = {name};", f"{name}[[3, 0, 1, 2]] = 1 * {name}"),
                line(f"{name} = {name}[{{{{2, 2, 4, 1}}}}];", f"{name} = {name}[[1, 1, 3, 0]]"),
            ]
        if kind == "matrix":
            ways += [
                line(f"{name} = {name}';", f"{name} = 1 * {name}.T"),
                line(f"{name}[:, 2] = {name}[3]';", f"{name}[:, 1] = 1 * {name}[2]"),
            ]
        return self.pick(*ways)

    def addition(self, scope):
        if "p" in scope.readable:
            variate = Code.of("p[{}]", "p[{} - 1]", self.literal("int"))
        else:
            variate = same(next(iter(scope.readable)))
        stan = "target += normal_lpdf({} | {}, 3);"
        python = "add(-0.5 * (({} - {}) / 3) ** 2 - math.log(3 * math.sqrt(2 * math.pi)))"
        return line(stan, python, variate, self.expression("real", scope, 1))

    def if_head(self, scope):
        return Code.of("if ({})", "if {}", self.condition(scope))

    def branch(self, scope):
        lines = nested(self.if_head(scope), self.inner(scope))
        return lines + nested(same("else"), self.inner(scope)) if self.pick(0, 1) else lines

    def for_loop(self, scope):
        name = self.fresh("i")
        # Stan reads a loop's end again on every pass, so it names nothing that the loop may change.
        steady = {k: v for k, v in scope.readable.items() if k not in scope.writable}
        bounds = replace(scope, readable=steady, may_add=False)
        low = self.pick(same("1"), same("1"), self.expression("int", bounds, 1))
        high = self.pick(same("3"), self.expression("int", bounds, 1))
        head = Code.of(
            f"for ({name} in ({{}}):({{}}))", f"for {name} in range({{}}, {{}} + 1)", low, high
        )
        return nested(head, self.inner(scope.reading(name, "int"), in_loop=True))

    def for_each_loop(self, scope):
        name = self.fresh("e")
        steady = [k for k, v in scope.readable.items() if v == "vector" and k not in scope.writable]
        over = self.pick(*steady)
        head = Code(f"for ({name} in {over})", f"for {name} in {over}")
        return nested(head, self.inner(scope.reading(name, "real"), in_loop=True))

    def while_loop(self, scope):
        name = self.fresh("k")
        goes_on = same(f"{name} < {self.pick(2, 3)}")
        if self.pick(0, 1):
            goes_on = Code.of("{} && {}", "{} and {}", goes_on, self.condition(scope, 1))
        body = self.inner(scope.reading(name, "int"), in_loop=True)
        loop = nested(
            Code.of("while ({})", "while {}", goes_on), line(f"{name} += 1;", f"{name} += 1") + body
        )
        return line(f"int {name} = 0;", f"{name} = 0") + loop

    def jump(self, scope):
        ways = [line("break;", "break"), line("continue;", "continue")] * scope.in_loop
        ways += [self.returned(scope)] * 2 if scope.returns else []
        before = self.assignment(scope) if self.rng.random() < 0.3 else Lines([], [])
        lines = before + self.pick(*ways)
        is_bare = scope.depth and self.rng.random() < 0.15
        return lines if is_bare else nested(self.if_head(scope), lines)

    def returned(self, scope):
        if scope.returns == "void":
            return line("return;", "return")
        return line("return {};", "return 1 * {}", self.expression(scope.returns, scope))

    def guard(self, scope):
        is_extreme = Code.of("if ({} > 2.637)", "if {} > 2.637", self.expression("real", scope, 1))
        return nested(is_extreme, self.rejection())

    def rejection(self):
        return line('reject("out of range");', "raise Rejected")

    def callable(self, kind, scope):
        may_add = scope.may_add and (kind == "void" or not scope.is_model)
        return [
            function
            for function in self.functions
            if function.returns == kind
            and (may_add or not function.name.endswith("_lp"))
            and (scope.may_reject or not function.name.startswith("check"))
        ]

    def call(self, function, scope, last=None, depth=1):
        self.size += function.size
        arguments = [self.expression(kind, scope, depth) for kind in function.parameters]
        if function.name.endswith("_lp") and "p" in scope.readable:
            arguments[0] = Code.of("p[{}]", "p[{} - 1]", self.literal("int"))
        elif function.name.endswith("_lp"):
            arguments[0] = same(next(iter(scope.readable)))
        if last:
            arguments[-1] = last
        text = f"{function.name}({', '.join(['{}'] * len(arguments))})"
        return Code.of(text, text, *arguments)

    def condition(self, scope, depth=2):
        way = self.pick("real", "real", "int", "int", "both" if depth > 1 else "int")
        if way == "both":
            stan, python = self.pick(("&&", "and"), ("||", "or"))
            sides = self.condition(scope, 1), self.condition(scope, 1)
            return Code.of(f"({{}} {stan} {{}})", f"({{}} {python} {{}})", *sides)
        if way == "int":
            text = f"{{}} {self.pick('==', '!=', '<', '>=')} {{}}"
            return Code.of(text, text, self.expression("int", scope, 1), self.literal("int"))
        # The threshold has three digits, so that no value ties with it.
        text = f"{{}} {self.pick('<', '>')} {self.rng.integers(-60, 60) / 100 + 0.003:.3f}"
        return Code.of(text, text, self.expression("real", scope, 1))

    def literal(self, kind):
        if kind == "int":
            return same(str(self.rng.integers(1, SIZE + 1)))
        return same(f"({self.rng.integers(-9, 10) / 10})")

    def expression(self, kind, scope, depth=2):
        def part(of):
            return self.expression(of, scope, depth - 1)

        variables = [name for name, own in scope.readable.items() if own == kind]
        if depth <= 0 or self.rng.random() < 0.25:
            if variables and (kind == "vector" or self.rng.random() < 0.85):
                return same(self.pick(*variables, *variables[-2:]))
            if kind == "int":
                return self.literal(kind)
            if kind == "real":
                return Code.of("{}[{}]", "{}[{} - 1]", part("vector"), self.literal("int"))
        functions = self.callable(kind, scope)
        if functions and depth > 0 and self.rng.random() < 0.35:
            return self.call(self.pick(*functions), scope, depth=depth - 1)
        if depth > 1 and self.rng.random() < 0.12:
            parts = self.condition(scope, 1), part(kind), part(kind)
            return Code.of("({0} ? {1} : {2})", "({1} if {0} else {2})", *parts)
        stan, python, *kinds = self.pick(*_OPERATIONS[kind])
        parts = [self.literal("real") if of == "number" else part(of) for of in kinds]
        return Code.of(stan, python, *parts)


_OPERATIONS = {
    "int": [
        ("(5 - {})", "(5 - {})", "int"),
        ("(({} + {}) % 4 + 1)", "(({} + {}) % 4 + 1)", "int", "int"),
        ("min({}, {})", "min({}, {})", "int", "int"),
    ],
    "real": [
        ("({} + {})", "({} + {})", "real", "number"),
        ("(0.5 * {} - {})", "(0.5 * {} - {})", "real", "real"),
        ("(tanh({}) * {})", "(math.tanh({}) * {})", "real", "real"),
        ("sin({})", "math.sin({})", "real"),
        ("({} / 3.0)", "({} / 3.0)", "int"),
        ("{}[{}]", "{}[{} - 1]", "vector", "int"),
        ("mean({}[2:3])", "{}[1:3].mean()", "vector"),
        ("sin({}[{}, {}])", "math.sin({}[{} - 1, {} - 1])", "matrix", "int", "int"),
    ],
    "vector": [
        ("({} * {})", "({} * {})", "number", "vector"),
        ("(sin({}) + {})", "(np.sin({}) + {})", "vector", "real"),
        ("(0.5 * ({} - {}))", "(0.5 * ({} - {}))", "vector", "vector"),
        ("reverse({})", "{}[::-1]", "vector"),
        ("tanh({} * {})", "np.tanh({} @ {})", "matrix", "vector"),
    ],
    "matrix": [
        ("(sin({}) * cos({})')", "np.outer(np.sin({}), np.cos({}))", "vector", "vector"),
        ("diag_matrix({})", "np.diag({})", "vector"),
    ],
}
