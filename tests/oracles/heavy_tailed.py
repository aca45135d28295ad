"""Clusters with Student t noise, whose outliers give a normal mixture many local maxima."""

import numpy as np


def simulate(number):
    """Return the rows and the number of clusters. `number` sets their shape and is their seed."""
    rng = np.random.default_rng(number)
    columns, rows = (1, 2, 3, 2)[number % 4], (150, 300)[number // 4 % 2]
    clusters, freedom = ((2, 3), (3, 2))[number % 2]
    centres = rng.normal(0, 4, (clusters, columns))
    means = centres[rng.integers(clusters, size=rows)]
    return means + rng.standard_t(freedom, (rows, columns)), clusters
