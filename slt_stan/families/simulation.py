"""What the families' truths share."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from slt_stan import arguments, resources
from slt_stan.core import Array

Seed = int | np.random.Generator | None


class Simulation(NamedTuple):
    """A data set from a truth, with the true log density of each observation."""

    data: Mapping[str, Any]
    true_log_lik: Array


def generator(seed: Seed) -> np.random.Generator:
    """Return the generator that was given, or one with this seed."""
    if isinstance(seed, np.random.Generator):
        return seed
    return np.random.default_rng(arguments.seed_or_random(seed))


def generator_for(n: int, columns: int, seed: Seed) -> np.random.Generator:
    """Return the generator for simulating n observations, once n is known to be sound."""
    resources.require_memory(4 * arguments.whole("n", n, 1) * columns, f"n={n}", "Lower n.")
    return generator(seed)
