"""Named columns from a file, as people save it.

A format's module gives a `Sheet` of text. `rows` and `totals` decide which rows are observations.
Then each column is read by one rule, which sees all its cells. `reading` puts these in order.
"""

from slt_stan.tables.reading import Read, read_columns
from slt_stan.tables.request import Columns, Format

__all__ = ["Columns", "Format", "Read", "read_columns"]
