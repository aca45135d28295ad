"""What is shown of a table whose making is interrupted."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping

import pandas as pd

from slt_stan.report import Report, Section
from slt_stan.results import NATS, Estimate
from slt_stan.selection.ranking import make_record

Rows = Mapping[Hashable, Mapping[str, Estimate | float]]


@contextlib.contextmanager
def shown_on_interrupt(
    get_rows: Callable[[], Rows], *, is_relative: bool = False
) -> Iterator[None]:
    """Put the rows that are finished into a note on any KeyboardInterrupt from within.

    With `is_relative`, only differences between the free energies have a meaning.
    """
    try:
        yield
    except KeyboardInterrupt as interrupt:
        if rows := get_rows():
            interrupt.add_note(_write_table(rows, is_relative=is_relative))
        raise


def _write_table(rows: Rows, *, is_relative: bool) -> str:
    """Return the rows as text. They have no probabilities, which depend on the missing rows."""
    records = [make_record(name, row, ()) for name, row in rows.items()]
    table = pd.DataFrame(records, list(map(str, rows)))
    warnings = [f"[{name}] {text}" for name, own in table.pop("warnings").items() for text in own]
    if is_relative and "free_energy" in table:
        table["free_energy"] -= table["free_energy"].min()
        table = table.rename(columns=lambda column: column.replace("free_energy", "delta"))
    section = Section([f"Finished before the interrupt, in {NATS}:"], table)
    return Report([section], tuple(warnings)).as_text()
