"""What is shown of a table whose making is interrupted."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping

import pandas as pd

from slt_stan.report import Report, Section
from slt_stan.results import NATS, Estimate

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
    records, warnings = [], []
    for name, row in rows.items():
        record = {}
        for column, entry in row.items():
            record[column] = float(entry)
            if isinstance(entry, Estimate):
                record[f"{column}_mcse"] = entry.mcse
                warnings += [f"[{name}] {text}" for text in entry.warnings]
        records.append(record)
    table = pd.DataFrame(records, list(map(str, rows)))
    if is_relative and "free_energy" in table:
        table["free_energy"] -= table["free_energy"].min()
        table = table.rename(columns=lambda column: column.replace("free_energy", "delta"))
    section = Section([f"Finished before the interrupt, in {NATS}:"], table)
    return Report([section], tuple(dict.fromkeys(warnings))).as_text()
