"""The text of a Stan program."""

import dataclasses
import functools
from dataclasses import dataclass, field
from pathlib import Path

from slt_stan.engines.optimiser import Optimiser
from slt_stan.language.parser import parse
from slt_stan.language.printer import BLOCK_ORDER, lines
from slt_stan.language.syntax import Program
from slt_stan.language.tokens import tokenize


@dataclass(frozen=True)
class Source:
    """The programs derived from one keep its line numbers, so that their errors point into it."""

    name: str  # for messages only
    text: str
    optimiser: Optimiser = field(default_factory=Optimiser, compare=False)

    def parsed(self) -> Program:
        return _parsed(self)

    def without(self, *titles: str) -> "Source":
        return self.with_text(_without(self, titles).text)

    def up_to(self, title: str) -> "Source":
        return self.without(*BLOCK_ORDER[BLOCK_ORDER.index(title) + 1 :])

    def with_free_parameters(self) -> "Source":
        program = self.parsed()
        free = tuple(
            dataclasses.replace(stmt, type=stmt.type and stmt.type.unconstrained())
            for stmt in program.block("parameters")
        )
        return self.rewritten(Program(program.functions, {**program.blocks, "parameters": free}))

    def rewritten(self, program: Program) -> "Source":
        rows = [""]
        for text, origin in lines(program):
            rows += [""] * ((origin.line if origin else 0) - len(rows))
            if not text.lstrip().startswith("//"):
                rows[-1] += text
        return self.with_text("\n".join(rows) + "\n")

    def with_text(self, text: str) -> "Source":
        return dataclasses.replace(self, text=text)


@functools.lru_cache(maxsize=64)
def _parsed(source: Source) -> Program:
    return parse(list(tokenize(source.text, source.name)))


@functools.lru_cache(maxsize=64)
def _without(source: Source, titles: tuple[str, ...]) -> Source:
    program = source.parsed()
    blocks = {title: body for title, body in program.blocks.items() if title not in titles}
    return source.rewritten(Program(program.functions, blocks))


@functools.cache
def packaged(name: str) -> Source:
    """A program from stan_models/, which a wheel holds as slt_stan/_stan."""
    package = Path(__file__).parent.parent
    folder = package / "_stan" if (package / "_stan").is_dir() else package.parent / "stan_models"
    return Source(name, (folder / name).read_text(encoding="utf-8"))
