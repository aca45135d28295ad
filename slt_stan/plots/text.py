"""Text that a user may have written, put on a figure as it is.

Matplotlib reads dollar signs as mathematics, and leaves out of a legend any label that begins with
an underscore. So every name reaches a figure through this module.
"""

from collections.abc import Iterable
from typing import Any

from matplotlib.axes import Axes
from matplotlib.axis import Axis

from slt_stan.report import printable

_LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
_GUARD = "\N{ZERO WIDTH SPACE}"


def label(ax: Axes, *, x: Any = None, y: Any = None, title: Any = None) -> None:
    """Set those of the axis labels and the title that are given."""
    for put, words in ((ax.set_xlabel, x), (ax.set_ylabel, y), (ax.set_title, title)):
        if words is not None:
            put(printable(words), **_LITERAL)


def name_ticks(axis: Axis, places: Iterable[float], names: Iterable[Any], **style: Any) -> None:
    """Put a tick with its name at each place."""
    axis.set_ticks(list(places), [printable(name) for name in names], **_LITERAL, **style)


def annotate(ax: Axes, name: Any, point: tuple[float, float], **style: Any) -> None:
    """Write a name beside a point."""
    ax.annotate(printable(name), point, **_LITERAL, **style)


def entry(name: Any) -> str:
    """Return the `label` for a series, which `legend` shows as this name."""
    words = printable(name)
    return _GUARD + words if words.startswith("_") else words


def legend(ax: Axes, **style: Any) -> None:
    """Draw a legend with no frame."""
    for each in ax.legend(frameon=False, **style).get_texts():
        each.set(text=each.get_text().removeprefix(_GUARD), **_LITERAL)
