"""Do jobs here, in local worker processes, or on a Dask cluster."""

import contextlib
import functools
import itertools
import os
import pickle
import signal
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from typing import Any, Protocol

import cloudpickle
import loky
import psutil

from slt_stan import arguments, progress, resources
from slt_stan.results import InputError

# Starting workers takes seconds. Fewer jobs than this run in turn, each on all cores.
FEW_JOBS = 12

Finished = Callable[[Any, Any], None]  # takes a job and its result


class Performer(Protocol):
    """Something that does jobs, and can be pickled for a worker."""

    def perform(self, job: Any) -> Any:
        """Return the job's result."""


def require_one(client: Any, workers: int | None) -> None:
    """Raise if both a Dask client and a number of local workers are given."""
    if client is not None and workers is not None:
        raise InputError("Give client or workers, not both.")


def execute(
    performer: Callable[[int], Performer],
    jobs: Sequence[Any],
    finished: Finished,
    client: Any,
    workers: int | None,
) -> None:
    """Do every job, and call `finished` with each job and its result as it ends.

    `performer` is given the number of cores that one job may use.
    """
    count = resources.cores() if workers is None else arguments.whole("workers", workers, 1)
    in_turn = client is None and (count == 1 or (workers is None and len(jobs) < FEW_JOBS))
    if in_turn or not jobs:
        for job in jobs:
            finished(job, perform(performer(count), job))
    elif client is not None:
        run_on_cluster(performer(1), jobs, finished, client)
    else:
        run_locally(performer(1), jobs, finished, min(count, len(jobs)))


def perform(design: Performer, job: Any) -> Any:
    """Return the result of one job, done with one BLAS thread."""
    with resources.one_thread():
        return design.perform(job)


def perform_remotely(payload: bytes, job: Any) -> Any:
    """Return the result of one job, done silently by the performer pickled in `payload`."""
    with progress.shown(False):
        return perform(_unpickle(payload), job)


_unpickle = functools.lru_cache(maxsize=4)(pickle.loads)


def run_locally(design: Performer, jobs: Sequence[Any], finished: Finished, workers: int) -> None:
    """Do the jobs in worker processes on this machine.

    loky's workers do not import __main__ again, so a script needs no guard.
    """
    pool = loky.ProcessPoolExecutor(workers, initializer=_follow_parent, initargs=(os.getpid(),))
    try:
        _drive(pool, design, jobs, finished, lambda: 2 * workers)
    except BaseException:
        for pid in list(pool._processes):  # SIGTERM lets each remove its chains and files
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGTERM)
        time.sleep(0.3)
        pool.shutdown(kill_workers=True)
        raise
    pool.shutdown()


def run_on_cluster(design: Performer, jobs: Sequence[Any], finished: Finished, client: Any) -> None:
    """Do the jobs on a Dask cluster."""
    if not hasattr(client, "get_executor"):
        raise InputError(f"client must be a dask.distributed.Client; got {type(client).__name__}.")
    executor = client.get_executor(pure=False)
    try:
        # Asked again each time, since a cluster may grow or shrink.
        _drive(
            executor,
            design,
            jobs,
            finished,
            lambda: 4 * max(sum(client.nthreads().values()), resources.cores()),
        )
    finally:
        executor.shutdown(wait=False)


def _drive(
    pool: Executor,
    design: Performer,
    jobs: Sequence[Any],
    finished: Finished,
    window: Callable[[], int],
) -> None:
    """Do the jobs on `pool`, `window()` at a time, so that memory does not grow with the study."""
    payload = cloudpickle.dumps(design)
    queue = iter(jobs)
    running: dict[Future[Any], Any] = {}
    while True:
        for job in itertools.islice(queue, max(0, window() - len(running))):
            running[pool.submit(perform_remotely, payload, job)] = job
        if not running:
            return
        for future in wait(running, timeout=5, return_when=FIRST_COMPLETED).done:
            finished(running.pop(future), future.result())


def _follow_parent(parent: int) -> None:
    """Leave Ctrl-C to the parent, and stop if it dies without a word."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def watch() -> None:
        """Wait until the parent has gone, and then end this process."""
        with contextlib.suppress(psutil.NoSuchProcess):  # Windows keeps a dead parent's id
            process = psutil.Process(parent)
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
