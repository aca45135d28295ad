"""Sufficient statistics of normal models, in one pass and in bounded memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from slt_stan.core import Array

_BLOCK_ROWS = 4096


def scatter_root(tables: Sequence[Array], centres: Array) -> Array:
    """Return the square, upper-triangular R with RᵀR = ZᵀZ.

    Z is the tables side by side, less `centres`. QR keeps the digits that forming ZᵀZ would lose
    when the fit is nearly exact.
    """
    root: Any = np.empty((0, len(centres)))
    for first in range(0, len(tables[0]), _BLOCK_ROWS):
        block = np.hstack([table[first : first + _BLOCK_ROWS] for table in tables]) - centres
        root = np.linalg.qr(np.vstack([root, block]), mode="r")
    # Rows of zeros go in last: under QR they fill with subnormal numbers, which are very slow.
    return np.pad(root, ((0, len(centres) - len(root)), (0, 0)))
