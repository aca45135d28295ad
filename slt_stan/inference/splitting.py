"""Fit a mixture to few points in many dimensions, with the help of their gradients.

A normal density's points spread just as far as its gradients imply. Where they spread further, as
across two modes, they are cut in two, and each side is fitted again.
"""

import numpy as np

from slt_stan.core import Array
from slt_stan.inference import learning
from slt_stan.inference.mixture import Mixture

_MOST_PARTS, _FEWEST_POINTS = 16, 24
# A part costs its dimension cubed, so all parts have about so many together, but some are allowed.
_DIMENSIONS_OF_ALL, _ALWAYS_ALLOWED = 2400, 6
_EXCESS = 1.5  # of the variance along some axis, beyond what chance would give


def fit(x: Array, score: Array) -> Mixture:
    """Return a mixture fitted to a density's draws and scores. The largest part is cut first."""
    waiting = [(np.arange(len(x)), learning.by_scores(x, score))]
    most_parts = np.clip(_DIMENSIONS_OF_ALL // x.shape[1], _ALWAYS_ALLOWED, _MOST_PARTS)
    done: list[tuple[float, Mixture]] = []
    while waiting:
        waiting.sort(key=lambda each: len(each[0]))
        rows, part = waiting.pop()
        # In these units, a side with too few points to fix its own shape keeps that of the whole.
        mean, root = part.mean[0], part.root[0]
        z = (x[rows] - mean) @ np.linalg.inv(root).T
        force = score[rows] @ root
        has_room = len(waiting) + len(done) + 1 < most_parts
        side = _find_cut(z - z.mean(axis=0)) if has_room else None
        if side is None:
            done.append((float(len(rows)), part))
            continue
        for is_inside in (side, ~side):
            half = learning.by_scores(z[is_inside], force[is_inside])
            half = Mixture(half.weight, mean + half.mean @ root.T, root @ half.root)
            waiting.append((rows[is_inside], half))
    whole = Mixture.blend(done)
    covariance_entries = x.shape[1] ** 2 / 2
    if len(x) < covariance_entries:
        return whole
    # Gradients make too little of long tails, which so many points can show by themselves.
    return Mixture.blend([(1, whole), (1, learning.learn(x, np.full(len(x), 0.5), whole, 0))])


def _find_cut(z: Array) -> Array | None:
    """Return a mask of one side of the best cut across the widest axis, or None if none is due.

    The best leaves the least variance within its two sides. `z` is centred and whitened.
    """
    count, dimension = z.shape
    values, vectors = np.linalg.eigh(z.T @ z / count)
    widest_by_chance = (1 + (dimension / count) ** 0.5) ** 2  # the Marchenko-Pastur edge
    if count < 2 * _FEWEST_POINTS or values[-1] < _EXCESS * widest_by_chance:
        return None
    along = z @ vectors[:, -1]
    ordered = np.sort(along)
    below = np.arange(1, count)
    between_sides = ordered.cumsum()[:-1] ** 2 / (below * below[::-1])
    # A few wild points must not be the only cut that is tried.
    allowed = np.s_[_FEWEST_POINTS - 1 : count - _FEWEST_POINTS]
    side: Array = along > ordered[allowed][np.argmax(between_sides[allowed])]
    return side if _FEWEST_POINTS <= side.sum() <= count - _FEWEST_POINTS else None
