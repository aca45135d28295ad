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
    """Return the result of `run` for each chain, with at most `parallel` running at once.

    `run` takes a chain's number, and a function for each line that Stan prints.
    """
    done = [0.0] * len(chains)  # the fraction of each chain
    shown = 0.0
    with progress.bar("Sampling", len(chains)) as advance:

        def tick() -> None:
            """Bring the bar up to date."""
            nonlocal shown
            now = min(sum(done), len(chains))
            advance(now - shown)
            shown = now

        def run_one(number: int) -> T:
            """Return the result of one chain, noting its progress meanwhile."""

            def on_line(line: str) -> None:
                """Echo the line if that was asked for, and note any iteration that it reports."""
                if chains[number].options.show_console:
                    sys.stderr.write(f"Chain {number + 1}: {line}")
                match = ITERATION.search(line)
                if match and int(match[2]) > 1:
                    done[number] = 0.999 * int(match[1]) / int(match[2])

            result = run(number, on_line)
            done[number] = 1.0
            return result

        tasks = [functools.partial(run_one, number) for number in range(len(chains))]
        return crew.map(tasks, parallel, tick)
