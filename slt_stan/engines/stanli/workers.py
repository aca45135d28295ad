"""The worker processes, kept between calls so that the next one starts at once."""

import atexit
import contextlib
import os
import pickle
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from slt_stan.engines import processes
from slt_stan.engines.protocol import Refused
from slt_stan.engines.stanli import worker as script

# A worker that is this near to ending for idleness is given no further call.
_IDLE_MARGIN_SECONDS = 30


class Failure(Exception):
    """stanli raised an error, and the worker lives on."""


class Unbound(Exception):
    """The worker does not hold that model."""


class Worker:
    """A process that runs `worker.py`, and answers one call at a time."""

    def __init__(self) -> None:
        self.process = processes.start_helper(script.__file__, stdout=subprocess.PIPE)
        self.owes_reply = False
        self.last_used = time.monotonic()

    def call(self, method: str, key: Any, *arguments: Any) -> Any:
        """Return the result of a method of the worker's `Server`."""
        self.send(method, key, *arguments)
        return self.receive()

    def send(self, method: str, key: Any, *arguments: Any) -> None:
        """Start a call. Unless `key` is None, it names the model that the method is given."""
        assert self.process.stdin is not None
        self.owes_reply = True
        with contextlib.suppress(OSError):  # it has died, as `receive` will find
            pickle.dump((method, key, arguments), self.process.stdin, pickle.HIGHEST_PROTOCOL)
            self.process.stdin.flush()

    def receive(self, on_line: Callable[[str], None] = lambda line: None) -> Any:
        """Return the result of the call that was sent, passing printed lines to `on_line`."""
        assert self.process.stdout is not None
        while True:
            try:
                kind, content = pickle.load(self.process.stdout)
            except (EOFError, pickle.UnpicklingError):
                code = self.process.wait()
                if code == script.OVER_MEMORY:
                    raise Refused("its unrolled loops take too much memory") from None
                raise Refused(f"it crashed, with exit code {code}") from None
            if kind != "line":
                break
            on_line(content)
        self.owes_reply = False
        self.last_used = time.monotonic()
        if kind == "unbound":
            raise Unbound
        if kind != "result":
            raise Failure(content)
        return content

    @property
    def is_ready(self) -> bool:
        """Whether it is alive, free, and not about to end for idleness."""
        is_fresh = time.monotonic() - self.last_used < script.IDLE_SECONDS - _IDLE_MARGIN_SECONDS
        return is_fresh and not self.owes_reply and self.process.poll() is None

    def stop(self) -> None:
        """Kill the process, close its pipes and wait for it."""
        self.process.kill()
        with contextlib.suppress(OSError), self.process:
            pass


_idle: dict[int, list[Worker]] = {}  # by process, since a fork must not share its parent's
_lock = threading.Lock()
_crew: ContextVar[processes.Crew | None] = ContextVar("crew", default=None)


@contextlib.contextmanager
def put_under(crew: processes.Crew) -> Iterator[None]:
    """Let the crew stop whichever workers its threads borrow."""
    token = _crew.set(crew)
    try:
        yield
    finally:
        _crew.reset(token)


@contextlib.contextmanager
def borrow(count: int = 1) -> Iterator[list[Worker]]:
    """Yield `count` workers, and keep them afterwards for other calls.

    Workers that are left in the middle of a call, as by Ctrl-C, are stopped.
    """
    team: list[Worker] = []
    crew = _crew.get()
    try:
        with _lock:
            idle = _idle.setdefault(os.getpid(), [])
            while len(team) < count:
                worker = idle.pop() if idle else Worker()
                if worker.is_ready:
                    team.append(worker)
                else:
                    worker.stop()
        with contextlib.ExitStack() as stack:
            if crew:
                for worker in team:
                    stack.enter_context(crew.watching(worker.process))
            yield team
    finally:
        # A worker that its crew has killed still looks alive for a moment.
        is_killed = crew is not None and crew.is_stopped
        for worker in reversed(team):
            if worker.is_ready and not is_killed:
                idle.append(worker)
            else:
                worker.stop()


@atexit.register
def stop_all() -> None:
    """Stop the idle workers of this process."""
    with _lock:
        for worker in _idle.pop(os.getpid(), []):
            worker.stop()
