"""Restart an optimiser until its best result has been met again."""

from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")

SAME = 0.05  # nats. Maxima that differ by less move a BIC by under 0.1, and count as one
FEWEST_WITNESSES = 3  # independent searches that end at the best value, if it is to be trusted
_MOST_BATCHES = 6


def find_best(
    run_batch: Callable[[], Iterable[T]], log_lik: Callable[[T], float]
) -> tuple[T, bool]:
    """Return the best result of some batches of random starts, and whether enough met it."""
    results: list[T] = []
    for _ in range(_MOST_BATCHES):
        results += run_batch()
        best = max(results, key=log_lik)
        if sum(log_lik(each) > log_lik(best) - SAME for each in results) >= FEWEST_WITNESSES:
            return best, True
    return best, False
