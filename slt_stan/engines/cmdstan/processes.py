"""Child processes that never outlive the call that started them."""

import contextlib
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path
from types import FrameType
from typing import NamedTuple, TypeVar

import psutil

from slt_stan.results import StanError

T = TypeVar("T")

_KEPT_LINES = 400  # of each end of a child's output


class Finished(NamedTuple):
    code: int
    console: str


class Workspace:
    """A temporary folder, and the processes that work in it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._running: set[subprocess.Popen[str]] = set()
        self._lock = threading.Lock()
        self._closed = False

    def check_open(self) -> None:
        if self._closed:
            raise StanError("The run was stopped.")

    def run(
        self,
        command: Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        on_line: Callable[[str], None] | None = None,
        timeout: float | None = None,
    ) -> Finished:
        """Run one command in the folder. Call it from a task given to `map`."""
        with self._lock:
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
            self._running.add(process)
        timer = threading.Timer(timeout, _kill_tree, [process]) if timeout else None
        lines: list[str] = []
        with process:
            assert process.stdout is not None
            try:
                if timer:
                    timer.start()
                for line in process.stdout:
                    lines.append(line)
                    if len(lines) > 2 * _KEPT_LINES:
                        del lines[_KEPT_LINES]
                    if on_line:
                        on_line(line)
            except BaseException:
                _kill_tree(process)
                raise
        with self._lock:
            self._running.discard(process)
        if timer:
            expired = process.returncode != 0 and timer.finished.wait(0.1)
            timer.cancel()
            if expired:
                raise StanError(f"A chain ran past timeout={timeout} seconds and was stopped.")
        return Finished(process.returncode, "".join(lines))

    def map(
        self,
        tasks: Sequence[Callable[[], T]],
        parallel: int,
        tick: Callable[[], object] = lambda: None,
    ) -> list[T]:
        """Do the tasks in threads. A failure or an interrupt stops the rest, queued or running."""
        with ThreadPoolExecutor(parallel) as pool:
            try:
                futures = [pool.submit(task) for task in tasks]
                while True:
                    done, waiting = wait(futures, timeout=0.2, return_when=FIRST_EXCEPTION)
                    for future in done:
                        future.result()
                    tick()
                    if not waiting:
                        return [future.result() for future in futures]
            except BaseException:
                pool.shutdown(wait=False, cancel_futures=True)
                with self._lock:
                    self._closed = True
                    for process in self._running:
                        _kill_tree(process)
                raise


@contextlib.contextmanager
def workspace() -> Iterator[Workspace]:
    with exit_on_sigterm(), tempfile.TemporaryDirectory(prefix="slt-stan-") as folder:
        yield Workspace(Path(folder))


@contextlib.contextmanager
def exit_on_sigterm() -> Iterator[None]:
    """Let SIGTERM unwind the stack, so that clean-up runs. A caller's own handler stays."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        yield
        return

    def leave(number: int, frame: FrameType | None) -> None:
        raise SystemExit(128 + number)

    signal.signal(signal.SIGTERM, leave)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _kill_tree(process: subprocess.Popen[str]) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(process.pid)
        for member in [parent, *parent.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
