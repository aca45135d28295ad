"""Syntax tree -> text. Brackets are nodes of the tree, so none are added here."""

from collections.abc import Iterable, Iterator

from slt_stan.language.syntax import (
    CDF_SUFFIXES,
    DENSITY_SUFFIXES,
    Body,
    Expr,
    Origin,
    Program,
    Stmt,
    TypeSpec,
)

BLOCK_ORDER = (
    "data",
    "transformed data",
    "parameters",
    "transformed parameters",
    "model",
    "generated quantities",
)
_LAYOUTS = {
    "group": "({0})",
    "prefix": "{text}{0}",
    "transpose": "{0}'",
    "binary": "{0} {text} {1}",
    "ternary": "{0} ? {1} : {2}",
    "range": "{0} : {1}",
    "member": "{0}.{text}",
}
_BRACKETS = {"array": "{}", "row": "[]", "tuple": "()"}

Line = tuple[str, Origin | None]


def show(expr: Expr) -> str:
    """Return the Stan text of an expression."""
    parts = [show(arg) for arg in expr.args]
    if expr.kind in _LAYOUTS:
        return _LAYOUTS[expr.kind].format(*parts, text=expr.text)
    if expr.kind == "tuple" and len(parts) == 1:
        return f"({parts[0]},)"
    if expr.kind in _BRACKETS:
        return ", ".join(parts).join(_BRACKETS[expr.kind])
    if expr.kind == "index":
        return f"{parts[0]}[{', '.join(parts[1:])}]"
    if expr.kind != "call":
        return expr.text
    if expr.text.endswith(DENSITY_SUFFIXES + CDF_SUFFIXES) and len(parts) > 1:
        return f"{expr.text}({parts[0]} | {', '.join(parts[1:])})"
    return f"{expr.text}({', '.join(parts)})"


def show_type(spec: TypeSpec) -> str:
    """Return the Stan text of a type, with its sizes and constraints."""
    text = "data " if spec.data_only else ""
    if spec.array_sizes:
        text += f"array[{_show_list(spec.array_sizes)}] "
    text += spec.base
    if spec.members:
        members = ", ".join(map(show_type, spec.members))
        text += f"({members},)" if len(spec.members) == 1 else f"({members})"
    if spec.constraints:
        text += f"<{', '.join(f'{key}={show(bound)}' for key, bound in spec.constraints)}>"
    return text + (f"[{_show_list(spec.sizes)}]" if spec.sizes else "")


def headline(stmt: Stmt) -> str:
    """Return a simple statement whole, or what comes before a compound one's brace."""
    first = show(stmt.exprs[0]) if stmt.exprs else ""
    match stmt.kind:
        case "declare":
            assert stmt.type is not None
            initial_value = f" = {first}" if first else ""
            return f"{show_type(stmt.type)} {stmt.text}{initial_value};"
        case "assign":
            return f"{first} {stmt.text} {show(stmt.exprs[1])};"
        case "tilde":
            truncation = f" T[{_show_list(stmt.bounds)}]" if stmt.bounds else ""
            return f"{first} ~ {stmt.text}({_show_list(stmt.exprs[1:])}){truncation};"
        case "target":
            return f"target += {first};"
        case "for":
            return f"for ({stmt.text} in {first})"
        case "while" | "if":
            return f"{stmt.kind} ({first})"
        case "block":
            return f"profile({first})" if first else ""
        case "comment":
            return f"// {stmt.text}"
    return f"{stmt.text} {first}".strip() + ";"


def lines(program: Program) -> Iterator[Line]:
    """Yield each line of the program's text, with its origin if it has one."""
    if program.functions:
        yield "functions {", None
        for function in program.functions:
            parameters = ", ".join(
                f"{show_type(spec)} {name}" for spec, name in function.parameters
            )
            head = f"  {show_type(function.returns)} {function.name}({parameters})"
            yield head + (";" if function.body is None else " {"), function.origin
            if function.body is not None:
                yield from _show_body(function.body, 2)
                yield "  }", None
        yield "}", None
    for title in BLOCK_ORDER:
        if title in program.blocks:
            yield f"{title} {{", None
            yield from _show_body(program.blocks[title], 1)
            yield "}", None


def text_of(program: Program) -> str:
    """Return the Stan text of a program."""
    return "".join(f"{text}\n" for text, _ in lines(program))


def _show_body(body: Body, depth: int) -> Iterator[Line]:
    """Yield the lines of these statements, indented `depth` levels."""
    indent = "  " * depth
    for stmt in body:
        if stmt.kind not in ("for", "while", "if", "block"):
            yield indent + headline(stmt), stmt.origin
            continue
        yield indent + f"{headline(stmt)} {{".lstrip(), stmt.origin
        yield from _show_body(stmt.body, depth + 1)
        if stmt.otherwise:
            yield indent + "} else {", stmt.origin
            yield from _show_body(stmt.otherwise, depth + 1)
        yield indent + "}", None


def _show_list(exprs: Iterable[Expr]) -> str:
    """Return the text of the expressions, separated by commas."""
    return ", ".join(map(show, exprs))
