"""Properties of the tokenizer, the parser and the printer."""

import contextlib

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import slt_stan as slt
from slt_stan.engines import choice
from slt_stan.language import printer, syntax
from slt_stan.language.parser import parse
from slt_stan.language.syntax import Expr
from slt_stan.language.tokens import tokenize
from tests.helpers import ROOT


def tokens(text):
    return list(tokenize(text, "test.stan"))


def parse_expression(inner):
    (stmt,) = parse([*tokens("model { target +="), *inner, *tokens("; }")]).block("model")
    (expr,) = stmt.exprs
    return expr


def compound(inner):
    operand = inner.map(syntax.bracket)
    several = st.lists(inner, min_size=2, max_size=3).map(tuple)
    operators = st.sampled_from(
        ["+", "-", "*", "/", ".*", "./", "%", "%/%", "\\", "^", ".^", "<", ">=", "==", "&&", "||"]
    )
    position = inner | st.just(syntax.EMPTY) | st.builds(syntax.span, operand, operand)
    return st.one_of(
        st.builds(syntax.binary, inner, operators, inner),
        st.builds(Expr, st.just("prefix"), st.sampled_from("-!"), st.tuples(operand)),
        st.builds(Expr, st.just("transpose"), st.just(""), st.tuples(operand)),
        st.builds(Expr, st.just("ternary"), st.just(""), st.tuples(operand, inner, inner)),
        st.builds(Expr, st.just("call"), st.sampled_from(["f", "normal_lpdf", "g_cdf"]), several),
        st.builds(Expr, st.sampled_from(["array", "row", "tuple"]), st.just(""), several),
        st.builds(syntax.index, inner, position, position),
    )


leaves = st.sampled_from(["y", "T", "real_part", "target_1"]).map(syntax.name) | st.sampled_from(
    ["1", "2.5", "1e-3", "3i"]
).map(lambda text: Expr("literal", text))
expressions = st.recursive(leaves, compound, max_leaves=12)


@given(expressions)
def test_printing_and_parsing_are_inverse(expr):
    assert parse_expression(tokens(printer.show(expr))) == expr


@given(
    st.lists(
        st.tuples(st.sampled_from("+-*/^"), st.sampled_from(["", "-"]), st.sampled_from("12")),
        max_size=4,
    )
)
def test_precedence_is_that_of_ordinary_arithmetic(steps):
    def bracketed(expr):
        parts = [bracketed(arg) for arg in expr.args]
        return (
            f"({expr.text.join(parts if len(parts) == 2 else ['', *parts])})"
            if parts
            else expr.text
        )

    text = "2.0" + "".join(f" {operator} {sign}{digit}.0" for operator, sign, digit in steps)
    with contextlib.suppress(OverflowError):
        assert eval(bracketed(parse_expression(tokens(text))).replace("^", "**")) == eval(
            text.replace("^", "**")
        )


@given(expressions, st.data())
def test_comments_and_line_breaks_change_nothing(expr, data):
    plain = tokens(printer.show(expr))
    gaps = st.sampled_from([" ", "\n", " // y ~ normal(0, 1); {\n", " /* } \n */ "])
    spread = tokens("".join(token.text + data.draw(gaps) for token in plain))
    assert parse_expression(spread) == expr


@given(
    st.lists(
        st.sampled_from(
            [
                "model",
                "{",
                "}",
                "(",
                ")",
                "[",
                "]",
                "y",
                "~",
                ";",
                "real",
                "<",
                "for",
                "in",
                ",",
                "1",
                "=",
                "if",
                "@",
            ]
        ),
        max_size=14,
    )
)
def test_nonsense_is_parsed_or_refused(words):
    try:
        program = parse(tokens("model { " + " ".join(words)))
    except slt.InputError as error:
        assert "test.stan, line 1" in str(error)
    else:
        assert "model" in program.blocks


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("stan_models/*.stan")), ids=lambda path: path.stem
)
def test_a_printed_program_is_the_same_program(path):
    printed = printer.text_of(parse(tokens(path.read_text())))
    assert choice.complaint(printed) == ""
    assert [t.text for t in tokens(printed) if t.text not in "{}"] == [
        t.text for t in tokens(path.read_text()) if t.text not in "{}"
    ]


def arithmetic(inner):
    gap = st.sampled_from(["", " "])
    operators = st.sampled_from(["+", "-", "*", "/", "^", ".^", "<", ">=", "==", "&&", "||"])
    return st.one_of(
        st.tuples(inner, gap, operators, gap, inner).map("".join),
        st.tuples(st.sampled_from("-+!"), inner).map("".join),
        inner.map("({})".format),
        st.tuples(inner, inner).map(lambda pair: "sum({}.*v./{})".format(*pair)),
        st.tuples(inner, inner, inner).map(lambda three: "({})>0?{}:{}".format(*three)),
        inner.map("(v'*v*{})".format),
    )


numbers = st.sampled_from(
    ["a", "k", "v[1]", "t.1", "2", "3.", ".5", "1.5", "1e2", "2.e-1", "1_0", "1e1_0", ".1_1E-0_1"]
)


@settings(max_examples=400)
@given(st.recursive(numbers, arithmetic, max_leaves=6))
def test_stan_reads_our_reprint_as_it_reads_the_original(expression):
    text = f"""data {{ int k; tuple(real, real) t; }} parameters {{ real a; vector[2] v; }}
        model {{ target += {expression}; }}"""
    assume(not choice.complaint(text))
    printed = printer.text_of(parse(tokens(text)))
    assert choice.meaning(printed) == choice.meaning(text)


def nested(kind, count):
    return {
        "brackets": "y ~ normal(" + "(" * count + "m" + ")" * count + ", 1);",
        "calls": "y ~ normal(" + "tanh(" * count + "m" + ")" * count + ", 1);",
        "branches": "".join(f"if (k == {j}) y ~ normal(m, {j + 1}); else " for j in range(count))
        + "y ~ normal(m, 1);",
        "choices": "y ~ normal(" + "k > 9 ? 1 : " * count + "m, 1);",
        "sum": "y ~ normal(" + " + ".join(["m"] * count) + ", 1);",
        "terms": "target += " + " + ".join(["normal_lpdf(y | m, 1)"] * count) + ";",
    }[kind]


@pytest.mark.parametrize(
    ("kind", "within", "beyond"),
    [
        ("brackets", 95, 300),
        ("calls", 95, 300),
        ("branches", 95, 300),
        ("choices", 95, 300),
        ("sum", 240, 3000),
        ("terms", 240, 3000),
    ],
)
def test_programs_run_up_to_the_limits_and_are_refused_beyond(program, kind, within, beyond):
    def text(count):
        head = "data { real y; int k; } parameters { real m; }"
        return f"{head} model {{ m ~ normal(0, 1); {nested(kind, count)} }}"

    assert program(text(within)).check({"y": 0.5, "k": 3})
    with pytest.raises(slt.InputError, match=r"line 1: .*which is the limit"):
        program(text(beyond))
