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
    """A program's text, with the optimiser that the interpreter may use on it.

    The programs derived from one keep its line numbers, so that their errors point into it.
    """

    name: str  # for messages only
    text: str
    optimiser: Optimiser = field(default_factory=Optimiser, compare=False)

    def parse(self) -> Program:
        """Return the program's syntax tree."""
        return _parse_source(self)

    def without(self, *titles: str) -> "Source":
        """Return the program without the blocks of these titles."""
        return self.with_text(_drop_blocks(self, titles).text)

    def up_to(self, title: str) -> "Source":
        """Return the program without the blocks that follow this one."""
        return self.without(*BLOCK_ORDER[BLOCK_ORDER.index(title) + 1 :])

    def with_free_parameters(self) -> "Source":
        """Return the program with no constraint on any parameter."""
        program = self.parse()
        free = tuple(
            dataclasses.replace(stmt, type=stmt.type.drop_constraints() if stmt.type else None)
            for stmt in program.block("parameters")
        )
        return self.rewritten(Program(program.functions, {**program.blocks, "parameters": free}))

    def rewritten(self, program: Program) -> "Source":
        """Return `program` as a source, with each statement on the line that it came from."""
        rows = [""]
        for text, origin in lines(program):
            if origin:
                rows += [""] * (origin.line - len(rows))
            if not text.lstrip().startswith("//"):
                rows[-1] += text
        return self.with_text("\n".join(rows) + "\n")

    def with_text(self, text: str) -> "Source":
        """Return a source of other text, which shares this one's name and optimiser."""
        return dataclasses.replace(self, text=text)


@functools.lru_cache(maxsize=64)
def _parse_source(source: Source) -> Program:
    """Return the syntax tree of a source."""
    return parse(list(tokenize(source.text, source.name)))


@functools.lru_cache(maxsize=64)
def _drop_blocks(source: Source, titles: tuple[str, ...]) -> Source:
    """Return the source without the blocks of these titles."""
    program = source.parse()
    blocks = {title: body for title, body in program.blocks.items() if title not in titles}
    return source.rewritten(Program(program.functions, blocks))


@functools.cache
def load_packaged(name: str) -> Source:
    """Return a program from stan_models/, which a wheel holds as slt_stan/_stan."""
    package = Path(__file__).parent.parent
    folder = package / "_stan" if (package / "_stan").is_dir() else package.parent / "stan_models"
    return Source(name, (folder / name).read_text(encoding="utf-8"))
