"""Progress on standard error, which terminals and notebooks both show."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tqdm import tqdm

_silenced: ContextVar[bool] = ContextVar("silenced", default=False)
_open_bar: "ContextVar[_Bar | None]" = ContextVar("open_bar", default=None)

_printed: set[str] = set()
_TICK_SECONDS = 1

Advance = Callable[[float], object]


class _Bar(tqdm):  # type: ignore[type-arg]
    """A progress bar that leaves no thread behind."""

    monitor_interval = 0  # tqdm's own watcher would outlive the bar


class _Lines:
    """A stream for a pipe or a log, where nothing can be redrawn: a bar's states become lines."""

    def write(self, text: str) -> None:
        """Write the text as a line of its own, unless it is blank."""
        text = text.strip()
        if text:
            sys.stderr.write(f"{text}\n")

    def flush(self) -> None:
        """Flush standard error."""
        sys.stderr.flush()


def is_silent() -> bool:
    """Tell whether the caller or SLT_STAN_QUIET has turned progress off."""
    return _silenced.get() or os.environ.get("SLT_STAN_QUIET", "0") not in ("", "0")


@contextmanager
def shown(show: bool) -> Iterator[None]:
    """Silence everything within, unless `show`."""
    token = _silenced.set(_silenced.get() or not show)
    try:
        yield
    finally:
        _silenced.reset(token)


def say(message: str) -> None:
    """Print a line without breaking an open bar, unless progress is off."""
    if not is_silent():
        _Bar.write(message, file=sys.stderr)


def say_once(message: str) -> None:
    """Print a line as `say` does, unless this process has already printed it."""
    if not is_silent() and message not in _printed:
        _printed.add(message)
        say(message)


@contextmanager
def bar(label: str, total: float | None = None, *, unit: str = "") -> Iterator[Advance]:
    """Yield a function that advances a bar, which appears once the work has taken a while.

    Only the outermost bar shows.
    """
    if is_silent() or _open_bar.get() is not None:
        yield lambda amount: None
        return
    live = sys.stderr.isatty() or "ipykernel" in sys.modules
    if total is not None:
        layout = "{l_bar}{bar}| {elapsed}, {remaining} left"
    else:
        layout = "{desc}: {n_fmt} {unit}, {elapsed}{postfix}" if unit else "{desc}: {elapsed}"
    with _Bar(
        desc=label,
        total=total,
        unit=unit,
        bar_format=layout,
        file=sys.stderr if live else _Lines(),
        leave=False,
        delay=1 if live else 5,
        mininterval=0.2 if live else 15,
        miniters=0,
        smoothing=0,
    ) as meter:
        token = _open_bar.set(meter)
        try:
            with _ticking(meter):
                yield meter.update
        finally:
            _open_bar.reset(token)


@contextmanager
def _ticking(meter: _Bar) -> Iterator[None]:
    """Keep the bar's clock running within, however long one step of the work takes."""
    is_over = threading.Event()

    def tick() -> None:
        while not is_over.wait(_TICK_SECONDS):
            meter.update(0)

    clock = threading.Thread(target=tick, daemon=True)
    clock.start()
    try:
        yield
    finally:
        is_over.set()
        clock.join()


def show_estimate(value: float, error: float) -> None:
    """Show the estimate so far beside the open bar, if there is one."""
    meter = _open_bar.get()
    if meter is not None:
        meter.set_postfix_str(f"now {value:.2f} ± {error:.2g}", refresh=False)
