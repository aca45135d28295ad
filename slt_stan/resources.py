"""How many cores and how much memory this process may use."""

import contextlib
import functools
from collections.abc import Iterator

import loky
import psutil
from threadpoolctl import ThreadpoolController

from slt_stan.results import InputError


@functools.cache
def cores() -> int:
    """Usable cores, allowing for affinity masks and container quotas."""
    return int(loky.cpu_count())


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """One BLAS thread leaves the cores to Stan, and makes sums round alike on any machine size."""
    with _thread_pools().limit(limits=1):
        yield


_thread_pools = functools.cache(ThreadpoolController)


def require_memory(values: float, what: str, remedy: str) -> None:
    """Refuse at once if `values` doubles would not fit in the memory that is free."""
    needed = 8 * values
    if needed > 2**27 and needed > (free := psutil.virtual_memory().available):
        raise InputError(
            f"{what} would take about {needed / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB "
            f"is free. {remedy}"
        )
