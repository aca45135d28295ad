"""The mathematics on arrays: no Stan, no xarray, no I/O.

`total` is always the untempered log likelihood of all the data, shaped (chain, draw). In
Watanabe's notation it is -nLₙ.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Array = np.ndarray[Any, np.dtype[Any]]
# Rows of positions -> their log densities, and the gradients. Where it is zero: −inf, and 0.
LogDensity = Callable[[Array], tuple[Array, Array]]

BLOCK_VALUES = 1_000_000  # the most numbers to work on at once, so that memory stays bounded


class Measured(NamedTuple):
    value: float
    mcse: float
