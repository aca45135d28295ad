"""Keep only the statements that some chosen ones need."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping

from slt_stan.language import syntax
from slt_stan.language.syntax import Body, Stmt


def needed_by(body: Body, seeds: Iterable[Stmt], names: Collection[str] = ()) -> set[Stmt]:
    """Return the seeds, whatever computes what they use or `names`, and the enclosing code."""
    parents = dict(syntax.walk_with_parents(body))
    kept = set(seeds)
    wanted = set(names)
    while True:
        size = len(kept)
        kept |= {parent for stmt in kept for parent in parents[stmt]}
        wanted |= {name for stmt in kept for name in stmt.reads()}
        for stmt, around in parents.items():
            loops = [parent for parent in around if parent.kind in ("for", "while")]
            if stmt.writes() & wanted or (stmt.kind == "jump" and loops and loops[-1] in kept):
                kept.add(stmt)
        if len(kept) == size:
            return kept


def rebuilt(body: Body, kept: Collection[Stmt], replace: Callable[[Stmt], Body | None]) -> Body:
    """Return the kept statements. `replace` may give others to stand in for one."""
    result: list[Stmt] = []
    for stmt in body:
        if stmt not in kept:
            continue
        replacement = replace(stmt)
        if replacement is None:
            inner = rebuilt(stmt.body, kept, replace)
            otherwise = rebuilt(stmt.otherwise, kept, replace)
            replacement = (dataclasses.replace(stmt, body=inner, otherwise=otherwise),)
        result += replacement
    return tuple(result)


def only(body: Body, seeds: Iterable[Stmt], names: Collection[str] = ()) -> Body:
    """Return the body with only what the seeds and the variables `names` need."""
    return rebuilt(body, needed_by(body, seeds, names), lambda stmt: None)


def replace_statements(body: Body, replacements: Mapping[Stmt, Body]) -> Body:
    """Return the body with these statements replaced, at any depth."""
    return rebuilt(body, set(syntax.walk(body)), replacements.get)


def reads(body: Body) -> set[str]:
    """Return the variables that the body reads, at any depth."""
    return {name for stmt in syntax.walk(body) for name in stmt.reads()}
