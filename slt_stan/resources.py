"""How many cores and how much memory this process may use."""

import contextlib
import functools
from collections.abc import Iterator

import loky
import psutil
from threadpoolctl import ThreadpoolController

from slt_stan.results import InputError

_UNCHECKED_BYTES = 2**27  # up to which the memory is taken to be there


@functools.cache
def cores() -> int:
    """Return the number of usable cores, allowing for affinity masks and container quotas."""
    return int(loky.cpu_count())


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """Limit BLAS to one thread within.

    That leaves the cores to Stan, and makes sums round alike on a machine of any size.
    """
    with _thread_pools().limit(limits=1):
        yield


_thread_pools = functools.cache(ThreadpoolController)


def require_memory(values: float, what: str, remedy: str) -> None:
    """Raise if `values` doubles would not fit in the memory that is free."""
    needed = 8 * values
    if needed <= _UNCHECKED_BYTES:
        return
    free = psutil.virtual_memory().available
    if needed > free:
        raise InputError(
            f"{what} would take about {needed / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB "
            f"is free. {remedy}"
        )
