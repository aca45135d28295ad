"""Do jobs here, in local worker processes, or on a Dask cluster."""

import contextlib
import itertools
import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from typing import Any

import cloudpickle
import loky
import psutil

from slt_stan import resources
from slt_stan.results import InputError
from slt_stan.studies.design import Design, Job, Row, perform, perform_remotely

# Starting workers takes seconds. Fewer jobs than this run in turn, each on all cores.
FEW_JOBS = 12

Finished = Callable[[Job, list[Row]], None]


def run_in_turn(design: Design, jobs: Sequence[Job], finished: Finished) -> None:
    for job in jobs:
        finished(job, perform(design, job))


def run_locally(design: Design, jobs: Sequence[Job], finished: Finished, workers: int) -> None:
    """loky's workers do not import __main__ again, so a script needs no guard."""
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


def run_on_cluster(design: Design, jobs: Sequence[Job], finished: Finished, client: Any) -> None:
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
    design: Design,
    jobs: Sequence[Job],
    finished: Finished,
    window: Callable[[], int],
) -> None:
    """Keep only a few jobs in flight, so that memory does not grow with the study."""
    payload, queue = cloudpickle.dumps(design), iter(jobs)
    running: dict[Future[list[Row]], Job] = {}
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
        with contextlib.suppress(psutil.NoSuchProcess):  # Windows keeps a dead parent's id
            process = psutil.Process(parent)
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
