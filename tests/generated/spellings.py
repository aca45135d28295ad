"""The many ways in which people write one model."""

from dataclasses import dataclass, field
from fractions import Fraction

import numpy as np

from tests.generated import models

BLOCKS = (
    "functions",
    "data",
    "transformed data",
    "parameters",
    "transformed parameters",
    "model",
)
LIKELIHOODS = (
    "vectorised",
    "loop",
    "backwards",
    "while",
    "running sum",
    "sum in transformed parameters",
    "vector of terms",
    "function",
    "function with a loop",
    "procedure",
    "slices",
    "branch",
    "filled vectors",
    "copy",
    "sorted copy",
    "split copies",
    "skipped rows",
    "skipped rows in a sum",
    "skipped rows as zeros",
    "gathered rows",
)


@dataclass(frozen=True)
class Case:
    seed: int
    model: models.Model
    likelihood: str  # how it is spelt
    text: str
    data: dict


def case(seed, largest=300, likelihood=None):
    rng = np.random.default_rng([seed, 22])
    model = models.draw(rng, largest)
    way = likelihood or LIKELIHOODS[rng.integers(len(LIKELIHOODS))]
    writer = _Writer(model, rng, dict(model.data))
    return Case(seed, model, way, writer.program(way), writer.data)


@dataclass
class _Writer:
    model: models.Model
    rng: np.random.Generator
    data: dict
    blocks: dict = field(default_factory=lambda: {title: [] for title in BLOCKS})

    def program(self, way):
        self.add("data", "int N;", *(f"{t} {k};" for k, t in self.model.declarations.items()))
        self.add("data", f"{self.container('N')} y;")
        for parameter in self.model.parameters:
            self.prior(parameter)
        first = self.blocks["model"] if self.rng.random() < 0.7 else []
        rest, self.blocks["model"] = [] if first else self.blocks["model"], first
        self.add("model", self.likelihood(way), *rest)
        return "".join(
            f"{title} {{\n  " + "\n  ".join(lines) + "\n}\n"
            for title, lines in self.blocks.items()
            if lines
        )

    def add(self, block, *lines):
        self.blocks[block] += lines

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def given(self, name, declaration, value):
        self.add("data", f"{declaration} {name};")
        self.data[name] = value
        return name

    def container(self, size):
        return f"vector[{size}]" if self.model.family == "normal" else f"array[{size}] int"

    def literal(self, value):
        if isinstance(value, str):
            return value
        ratio, way = Fraction(str(value)), self.rng.integers(7)
        top, bottom = ratio.numerator, ratio.denominator
        if way == 0:
            return self.given(f"h{len(self.data)}", "real", value)
        spelt = (f"{top}./{bottom}", f"{value:e}", f"{top}/{bottom}.", f"1.*{top}/{bottom}")
        return spelt[way - 1] if way < 5 else repr(value).replace("0.", ".", 0 < value < 1)

    def density(self, family, variate, arguments, *, drops=False):
        suffix = ("lup" if drops else "lp") + ("mf" if family in ("poisson", "binomial") else "df")
        return f"{family}_{suffix}({variate} | {', '.join(arguments)})"

    def statement(self, family, variate, arguments):
        if self.rng.random() < 0.5:
            return f"{variate} ~ {family}({', '.join(arguments)});"
        drops = self.rng.random() < 0.2
        return f"target += {self.density(family, variate, arguments, drops=drops)};"

    def prior(self, parameter):
        name, size, family = parameter.name, parameter.size, parameter.prior.family
        arguments = [self.literal(value) for value in parameter.prior.args]
        bounds = [f"{k}={v}" for k, v in zip(("lower", "upper"), parameter.bounds, strict=False)]
        is_located = family == "normal" and not bounds
        way = self.pick("plain", "plain", "raw", "affine") if is_located else "plain"
        if way == "affine":
            bounds = [f"offset={arguments[0]}", f"multiplier={arguments[1]}"]
        limits = f"<{', '.join(bounds)}>" * bool(bounds)
        declaration = f"vector{limits}[{size}]" if size else f"real{limits}"
        if way == "raw":
            shift, name = f"{arguments[0]} + ({arguments[1]}) * {name}_raw", f"{name}_raw"
            self.add("transformed parameters", f"{declaration} {parameter.name} = {shift};")
            arguments = ["0", "1"]
        self.add("parameters", f"{declaration} {name};")
        if family == "uniform" and self.rng.random() < 0.5:
            return
        if not size:
            ways = [self.statement(family, name, arguments)]
            if family in ("normal", "cauchy") and parameter.bounds:
                whole = self.density(family, name, arguments)
                tail = f"{family}_lccdf(0 | {', '.join(arguments)})"
                ways += [
                    f"{name} ~ {family}({', '.join(arguments)}) T[0, ];",
                    f"target += {whole} - {tail};",
                ]
        else:
            each = self.statement(family, f"{name}[j]", arguments)
            parts = (self.statement(family, f"{name}[{at}]", arguments) for at in ("1", "2:"))
            ways = [self.statement(family, name, arguments), f"for (j in 1:{size}) {each}"]
            ways += [" ".join(parts)] * (self.data[size] > 1)
            if arguments[1] == "tau" and way == "plain":
                filled = f"vector[{size}] m; vector[{size}] s; for (j in 1:{size})"
                whole = self.statement(family, name, ["m", "s"])
                ways.append(f"{{ {filled} {{ m[j] = 0 * a; s[j] = sqrt(tau^2); }} {whole} }}")
        if self.rng.random() < 0.15:  # as brms does
            total = f"lprior_{name}"
            value = self.density(family, name, arguments)
            self.add("transformed parameters", f"real {total} = 0;", f"{total} += {value};")
            ways = [f"target += {total};"]
        self.add("model", self.pick(*ways))

    def arguments(self, at=""):
        found = [text.replace("{}", f"[{at}]" * bool(at)) for text in self.model.arguments]
        return [text.replace(".*", "*") if at == "i" else text for text in found]

    def scored(self, at="", variate=None):
        variate = variate or "y" + f"[{at}]" * bool(at)
        return self.statement(self.model.family, variate, self.arguments(at))

    def term(self, variate="y[i]"):
        return self.density(self.model.family, variate, self.arguments("i"))

    def likelihood(self, way):
        if way.startswith(("skipped", "gathered")):
            return self.with_junk_rows(way)
        if way.startswith(("function", "procedure")):
            return self.through_function(way)
        if "cop" in way:
            return self.of_copies(way)
        half = self.given("H", "int", int(self.rng.integers(1, self.model.n)))
        step = self.pick(f"lp += {self.term()};", f"lp = lp + {self.term()};")
        summed = f"real lp = 0; for (i in 1:N) {step}"
        if way == "sum in transformed parameters":
            self.add("transformed parameters", summed)
            return "target += lp;"
        if way == "filled vectors":
            names = [f"v{k}" for k in range(len(self.model.arguments))]
            kinds = ["array[N] int" if "trials" in a else "vector[N]" for a in self.arguments()]
            head = " ".join(f"{kind} {name};" for kind, name in zip(kinds, names, strict=True))
            values = [a.replace("sigma", "sqrt(sigma^2)") for a in self.arguments("i")]
            pairs = zip(names, values, strict=True)
            body = " ".join(f"{name}[i] = {value};" for name, value in pairs)
            whole = self.statement(self.model.family, "y", names)
            return f"{{ {head} for (i in 1:N) {{ {body} }} {whole} }}"
        each = self.scored("i")
        return {
            "vectorised": self.scored(),
            "loop": f"for (i in 1:N) {each}",
            "backwards": f"for (k in 1:N) {{ int i = N + 1 - k; {each} }}",
            "while": f"{{ int i = 1; while (i <= N) {{ {each} i += 1; }} }}",
            "running sum": f"{{ {summed} target += lp; }}",
            "vector of terms": f"{{ vector[N] ll; for (i in 1:N) ll[i] = {self.term()}; "
            f"target += {self.pick('ll', 'sum(ll)')}; }}",
            "slices": f"{self.scored(f'1:{half}')} {self.scored(f'({half} + 1):N')}",
            "branch": f"for (i in 1:N) {{ if (i % 3 == 0) {each} else {self.scored('i')} }}",
        }[way]

    def through_function(self, way):
        family, given = self.model.family, self.arguments()
        is_shared = ["{}" not in text for text in self.model.arguments]
        kinds = [
            "real" if shared else "array[] int" if text == "trials" else "vector"
            for text, shared in zip(given, is_shared, strict=True)
        ]
        names = [f"v{k}" for k in range(len(given))]
        typed = [f"{kind} {name}" for kind, name in zip(kinds, names, strict=True)]
        head = ", ".join(["vector v" if family == "normal" else "array[] int v", *typed])
        if way == "procedure":
            # Stan has no unnormalised densities in such a function.
            scored = self.statement(family, "v", names).replace("_lup", "_lp")
            self.add("functions", f"void add_lp({head}) {{ {scored} }}")
            return f"add_lp(y, {', '.join(given)});"
        body = f"return {self.density(family, 'v', names)};"
        if way == "function with a loop":
            each = [k if shared else f"{k}[i]" for k, shared in zip(names, is_shared, strict=True)]
            term = self.density(family, "v[i]", each)
            body = f"real lp = 0; for (i in 1:size(v)) lp += {term}; return lp;"
        suffix = "lpdf" if family == "normal" else "lpmf"
        self.add("functions", f"real mine_{suffix}({head}) {{ {body} }}")
        listed = ", ".join(given)
        return self.pick(f"y ~ mine({listed});", f"target += mine_{suffix}(y | {listed});")

    def of_copies(self, way):
        if way == "split copies":
            self.given("H", "int", int(self.rng.integers(1, self.model.n)))
            early, late = f"{self.container('H')} y1", f"{self.container('N - H')} y2"
            self.add("transformed data", f"{early} = head(y, H);", f"{late} = y[(H + 1):N];")
            return f"{self.scored('(H + 1):N', 'y2')} {self.scored('1:H', 'y1')}"
        at = ""
        if way == "sorted copy":
            self.given("condition", "array[N] int", self.rng.integers(3, size=self.model.n))
            self.add("transformed data", "array[N] int order = sort_indices_asc(condition);")
            at = "order"
        self.add("transformed data", f"{self.container('N')} z = y{f'[{at}]' * bool(at)};")
        return self.scored(at, "z")

    def with_junk_rows(self, way):
        """Rows that are marked as gone are strewn among the model's own."""
        n, extra = self.model.n, int(self.rng.integers(1, self.model.n))
        is_gone = self.rng.permutation(np.arange(n + extra) >= n)
        rows = np.where(is_gone, self.rng.integers(n, size=n + extra), np.cumsum(~is_gone) - 1)
        for name, kind in (self.model.declarations | {"y": "[N]"}).items():
            if "[N" in kind:
                self.data[name] = self.data[name][rows]
        self.data["N"] = n + extra
        self.given("gone", "array[N] int", is_gone.astype(int))
        if way == "gathered rows":
            self.add(
                "transformed data",
                f"int M = N - sum(gone); array[M] int kept; {self.container('M')} z; int at = 0;",
                "for (i in 1:N) if (!gone[i]) { at += 1; kept[at] = i; z[at] = y[i]; }",
            )
            return self.scored("kept", "z")
        return {
            "skipped rows": f"for (i in 1:N) {{ if (gone[i]) continue; {self.scored('i')} }}",
            "skipped rows in a sum": "{ real lp = 0; for (i in 1:N) if (!gone[i]) "
            f"lp += {self.term()}; target += lp; }}",
            "skipped rows as zeros": "{ vector[N] ll; for (i in 1:N) "
            f"ll[i] = gone[i] ? 0 : {self.term()}; target += sum(ll); }}",
        }[way]
