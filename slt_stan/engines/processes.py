"""Child processes that never outlive the call that started them."""

import atexit
import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextvars import copy_context
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import psutil

from slt_stan.engines import guardian
from slt_stan.results import RunError

T = TypeVar("T")

_KEPT_LINES = 400  # of each end of a child's output
_TICK_SECONDS = 0.2  # between updates of a progress bar
_ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")


class Finished(NamedTuple):
    """A command's exit code, and both ends of what it printed."""

    code: int
    console: str


class Crew:
    """Threads that wait on child processes, and stop them all if one fails."""

    def __init__(self) -> None:
        self._running: list[subprocess.Popen[Any]] = []
        self._lock = threading.Lock()
        self._closed = False

    @property
    def is_stopped(self) -> bool:
        """Whether its processes have been told to die."""
        return self._closed

    def check_open(self) -> None:
        """Raise if the crew has been stopped."""
        if self._closed:
            raise RunError("The run was stopped.")

    @contextlib.contextmanager
    def watching(
        self, process: subprocess.Popen[Any], timeout: float | None = None
    ) -> Iterator[None]:
        """Kill the process if, within this context, the crew is stopped or the time runs out."""
        expired = threading.Event()

        def expire() -> None:
            """Kill the process for running too long."""
            expired.set()
            _kill_tree(process)

        timer = threading.Timer(timeout, expire) if timeout else None
        with self._lock:
            self._running.append(process)
            if self._closed:
                _kill_tree(process)
        try:
            if timer:
                timer.start()
            yield
        finally:
            if timer:
                timer.cancel()
            with self._lock:
                self._running.remove(process)
            if expired.is_set():
                raise RunError(f"A chain ran past timeout={timeout} seconds and was stopped.")

    def map(
        self,
        tasks: Sequence[Callable[[], T]],
        parallel: int,
        tick: Callable[[], object] = lambda: None,
    ) -> list[T]:
        """Return the results of the tasks, done in threads, calling `tick` while they run.

        A failure or an interrupt stops the rest, queued or running.
        """
        with ThreadPoolExecutor(parallel) as pool:
            try:
                futures = [pool.submit(copy_context().run, task) for task in tasks]
                while True:
                    done, waiting = wait(
                        futures, timeout=_TICK_SECONDS, return_when=FIRST_EXCEPTION
                    )
                    for future in done:
                        future.result()
                    tick()
                    if not waiting:
                        return [future.result() for future in futures]
            except BaseException:
                pool.shutdown(wait=False, cancel_futures=True)
                self._close()
                raise

    def _close(self) -> None:
        """Kill the processes that are running, and let no other start."""
        with self._lock:
            self._closed = True
            for process in self._running:
                _kill_tree(process)


class Workspace(Crew):
    """A temporary folder, and the processes that work in it."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder

    def run(
        self,
        command: Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        on_line: Callable[[str], None] | None = None,
        timeout: float | None = None,
    ) -> Finished:
        """Run one command in the folder, and return how it ended. Call it from a task of `map`."""
        self.check_open()
        process = subprocess.Popen(
            command,
            cwd=self.folder,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )
        lines: list[str] = []
        with _guard(process.pid), self.watching(process, timeout), process:
            assert process.stdout is not None
            try:
                for line in process.stdout:
                    lines.append(line)
                    if len(lines) > 2 * _KEPT_LINES:
                        del lines[_KEPT_LINES]
                    if on_line:
                        on_line(line)
            except BaseException:
                _kill_tree(process)
                raise
        return Finished(process.returncode, "".join(lines))


@contextlib.contextmanager
def open_workspace(parent: Path | None = None) -> Iterator[Workspace]:
    """Yield a workspace whose folder is removed afterwards, even if this process is killed."""
    with (
        exit_on_sigterm(),
        tempfile.TemporaryDirectory(prefix="slt-stan-", dir=parent) as folder,
        _guard(folder),
    ):
        yield Workspace(Path(folder))


def start_helper(script: str, stdout: int) -> subprocess.Popen[bytes]:
    """Start a Python script that reads our pipe, finds our packages, and ignores our Ctrl-C."""
    paths = os.pathsep.join(path for path in sys.path if path and isinstance(path, str))
    return subprocess.Popen(
        [sys.executable, "-P", script],
        env={**os.environ, **_ONE_THREAD, "PYTHONPATH": paths},
        stdin=subprocess.PIPE,
        stdout=stdout,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    )


@contextlib.contextmanager
def exit_on_sigterm() -> Iterator[None]:
    """Let SIGTERM unwind the stack, so that clean-up runs. A caller's own handler stays."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        yield
        return

    def leave(number: int, frame: FrameType | None) -> None:
        """Exit with the code that a shell gives for this signal."""
        raise SystemExit(128 + number)

    signal.signal(signal.SIGTERM, leave)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _kill_tree(process: subprocess.Popen[Any]) -> None:
    """Kill a child and its descendants, unless it has ended."""
    if process.returncode is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            guardian.kill_tree(psutil.Process(process.pid))


@contextlib.contextmanager
def _guard(pid_or_folder: int | str) -> Iterator[None]:
    """Have the guardian end a process or remove a folder, should we be killed meanwhile."""

    def tell(watch: bool) -> None:
        """Tell the guardian to watch it, or to forget it."""
        pipe = _ensure_guardian(os.getpid()).stdin
        assert pipe is not None
        with contextlib.suppress(OSError, ValueError):
            os.write(pipe.fileno(), f"{json.dumps([watch, pid_or_folder])}\n".encode())

    tell(True)
    try:
        yield
    finally:
        tell(False)


@functools.cache
def _ensure_guardian(owner: int) -> subprocess.Popen[bytes]:
    """Return the guardian of the process `owner`, which starts at the first call."""
    process = start_helper(guardian.__file__, subprocess.DEVNULL)

    @atexit.register
    def dismiss() -> None:
        """End the guardian's input, unless this process is a fork of its owner."""
        if os.getpid() == owner:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=1)

    return process
