"""The text of a Stan program."""

import functools
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Source:
    name: str  # for messages only
    text: str


@functools.cache
def packaged(name: str) -> Source:
    """A program from stan_models/, which a wheel holds as slt_stan/_stan."""
    package = Path(__file__).parent.parent
    folder = package / "_stan" if (package / "_stan").is_dir() else package.parent / "stan_models"
    return Source(name, (folder / name).read_text(encoding="utf-8"))
