"""Run chains side by side, under one progress bar."""

import functools
import re
import sys
from collections.abc import Callable, Sequence
from typing import TypeVar

from slt_stan import progress
from slt_stan.engines.processes import Crew
from slt_stan.engines.protocol import Chain

T = TypeVar("T")
OnLine = Callable[[str], None]

ITERATION = re.compile(r"Iteration:\s*(\d+) / (\d+)")


def run_all(
    crew: Crew, chains: Sequence[Chain], parallel: int, run: Callable[[int, OnLine], T]
) -> list[T]:
    """`run` takes a chain's number, and a function for each line that Stan prints."""
    done, shown = [0.0] * len(chains), 0.0
    with progress.bar("Sampling", len(chains)) as advance:

        def tick() -> None:
            nonlocal shown
            now = min(sum(done), len(chains))
            advance(now - shown)
            shown = now

        def task(number: int) -> T:
            def on_line(line: str) -> None:
                if chains[number].options.show_console:
                    sys.stderr.write(f"Chain {number + 1}: {line}")
                if (match := ITERATION.search(line)) and int(match[2]) > 1:
                    done[number] = 0.999 * int(match[1]) / int(match[2])

            result = run(number, on_line)
            done[number] = 1.0
            return result

        return crew.map([functools.partial(task, k) for k in range(len(chains))], parallel, tick)
