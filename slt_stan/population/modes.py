"""Tell which mode each draw belongs to."""

import itertools

import numpy as np
from scipy.sparse.csgraph import connected_components

from slt_stan.core import Array
from slt_stan.population.mixture import Mixture
from slt_stan.population.target import LogDensity

_DIP = 2  # nats below the lower of two points, which a path between them must fall to part them
_ALONG = np.linspace(0, 1, 11)[:, None]


def are_joined(density: LogDensity, firsts: Array, seconds: Array) -> Array:
    """Whether the straight path from each first point to its second has no deep valley."""
    paths = firsts[:, None] + _ALONG * (seconds - firsts)[:, None]
    heights = density(np.concatenate(paths))[0].reshape(len(paths), -1)
    return np.asarray(heights.min(axis=1) > heights[:, [0, -1]].min(axis=1) - _DIP)


def labels(density: LogDensity, proposal: Mixture, x: Array, heights: Array) -> Array:
    """From 1 up, the heaviest first. The components of one mode are joined through each other."""
    _, owner = np.unique(proposal.each(x).argmax(axis=0), return_inverse=True)
    count = owner.max() + 1
    tops = x[[np.where(owner == k, heights, -np.inf).argmax() for k in range(count)]]
    links = np.zeros((count, count), bool)
    if count > 1:
        firsts, seconds = np.array(list(itertools.combinations(range(count), 2))).T
        links[firsts, seconds] = are_joined(density, tops[firsts], tops[seconds])
    mode = connected_components(links, directed=False)[1][owner]
    return np.asarray(1 + np.argsort(np.argsort(-np.bincount(mode), kind="stable"))[mode])
