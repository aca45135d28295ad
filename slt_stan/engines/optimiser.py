"""How much of the interpreter's optimiser a program may use. It can give a wrong density."""

from dataclasses import dataclass

# From the quickest to the safest. The last gives the interpreter up for CmdStan.
LEVELS = ("fast", "usual", "unpartitioned", "minimal", "looped", "compiled")
# With every pass off, an unrolled loop that fills a vector takes quadratic time. Beyond this size
# it may write in place.
_MOST_UNROLLED_BYTES = 1e6


@dataclass(eq=False)
class Optimiser:
    """The level to which the interpreter optimises a program.

    All the programs that are derived from one share this, so a fault in any protects all.
    """

    level: str = "usual"
    why_lowered: str = ""

    @classmethod
    def off(cls, size: float) -> "Optimiser":
        """Return the least optimisation, for a few densities of a program of `size` bytes."""
        return cls("off" if size <= _MOST_UNROLLED_BYTES else "looped")

    def lower(self, why: str) -> None:
        """Step down to the next safer level, and record why."""
        self.level = LEVELS[min(LEVELS.index(self.level) + 1, len(LEVELS) - 1)]
        self.why_lowered = why
