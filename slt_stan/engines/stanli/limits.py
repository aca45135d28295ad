"""What is known, before trying, to be beyond the interpreter or too large for it."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from slt_stan.engines.options import Options
from slt_stan.engines.source import Source
from slt_stan.engines.stanli import stochastic
from slt_stan.language import syntax
from slt_stan.language.evaluate import evaluate
from slt_stan.language.syntax import Body, Expr, Program, Stmt

# stanli unrolls loops, and takes time in step with the memory. A fit binds its program about seven
# times, so at this size those take as long as a compile. docs/benchmarks.md has the measurements.
MAX_BYTES = 200e6
# Where the estimate falls short, a worker is stopped once one program has added this much.
MAX_ADDED_BYTES = 380e6
_ALL_WORKERS_BYTES = 700e6  # that the workers of one job may take together
_EMPTY_WORKER_BYTES = 70e6  # of a worker that holds no program
_NODE_BYTES = 300  # for each node of an unrolled expression
_DATUM_BYTES = 200  # for each number in the data's arrays
_FIXED_OPTIONS = ("adapt_init_phase", "adapt_metric_window", "adapt_step_size")
_OUTPUTS = ("parameters", "transformed parameters", "generated quantities")


def find_objection(source: Source, options: Options | None) -> str:
    """Return why the interpreter cannot run the program with these options, or ""."""
    if source.optimiser.level == "compiled":
        return source.optimiser.why_lowered
    if options:
        for name in _FIXED_OPTIONS:
            if getattr(options, name) != getattr(Options, name):
                return f"it has no option {name}"
    program = source.parse()
    for name, stmt in program.find_declarations("data", *_OUTPUTS).items():
        if stmt.type and (stmt.type.members or "complex" in stmt.type.base):
            return f"{name} is a tuple or complex"
    matrices = list(stochastic.find_matrices(source))
    if matrices:
        return f"{matrices[0]} is a stochastic matrix"
    for stmt in syntax.walk(program.block("transformed data")):
        if any(function.endswith("_rng") for function in stmt.calls()):
            return "each of its chains would draw other random numbers in transformed data"
    return ""


def estimate_bytes(source: Source, data: Mapping[str, Any]) -> float:
    """Return roughly the bytes that one copy of the bound program takes."""
    program = source.parse()
    values = dict(data)
    sizes = [np.size(value) for value in data.values() if isinstance(value, np.ndarray)]
    for stmt in program.find_declarations("transformed data").values():
        if stmt.exprs and stmt.type and stmt.type.base == "int":
            values[stmt.text] = evaluate(stmt.exprs[0], values)
    blocks = ("transformed parameters", "model", "generated quantities")
    nodes = sum(_count_nodes(program.block(title), program, values, ()) for title in blocks)
    return _NODE_BYTES * nodes + _DATUM_BYTES * float(sum(sizes))


def count_allowed_workers(size: float) -> int:
    """Return how many workers may each hold a program of `size` bytes."""
    return max(1, math.floor(_ALL_WORKERS_BYTES / (_EMPTY_WORKER_BYTES + 1.5 * size)))


def _count_nodes(
    body: Body, program: Program, values: Mapping[str, Any], active: tuple[str, ...]
) -> float:
    """Return the number of nodes in the expressions, once loops and calls are unrolled.

    `active` names the functions that are being counted, so that a recursion ends.
    """
    count = 0.0
    for stmt in body:
        for node in (node for expr in stmt.exprs for node in _walk_unrolled(expr)):
            count += 1
            if node.kind == "call" and node.text not in active:
                for function in program.definitions(node.text, len(node.args))[:1]:
                    given = zip(function.parameters, node.args, strict=True)
                    inner = {name: evaluate(arg, values) for (_, name), arg in given}
                    count += _count_nodes(function.body or (), program, inner, (*active, node.text))
        times, otherwise = _count_passes(stmt, values)
        count += times * _count_nodes(stmt.body, program, values, active)
        count += otherwise * _count_nodes(stmt.otherwise, program, values, active)
    return count


def _walk_unrolled(expr: Expr) -> Iterator[Expr]:
    """Yield the nodes that remain once loops are unrolled. Indices are then mere numbers."""
    pending = [expr]
    while pending:
        node = pending.pop()
        if node.kind in ("index", "group"):
            pending.append(node.args[0])
        else:
            yield node
            pending += node.args


def _count_passes(stmt: Stmt, values: Mapping[str, Any]) -> tuple[float, float]:
    """Return how often a statement's body and its `else` run, or 1 where that cannot be told."""
    if stmt.kind == "for" and stmt.exprs[0].kind == "range":
        low, high = (evaluate(end, values) for end in stmt.exprs[0].args)
        if high is not None:
            return max(0, float(high) - float(low or 1) + 1), 1
    elif stmt.kind == "if":
        holds = evaluate(stmt.exprs[0], values)
        if holds is not None:
            return (1, 0) if holds else (0, 1)
    return 1, 1
