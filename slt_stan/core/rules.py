"""Nodes and weights for an integral over the line, or a sum over the integers.

The integral is cut into pieces, each by the double exponential rule (Takahasi and Mori 1974), so a
jump or a pole at a cut costs no accuracy.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from slt_stan.core import Array

_REACH = 3.5  # of the rule's own variable. The nodes then span some 22 powers of ten, or more.


class Rule(NamedTuple):
    """Nodes with two sets of weights. The difference of the results bounds the error of `fine`."""

    nodes: Array
    fine: Array
    coarse: Array  # of fewer nodes, which reach less far


def over_line(cuts: Array, scale: float, step: float) -> Rule:
    """Return the rule for the pieces between the sorted cuts, and for the two beyond them."""
    count = 2 * round(_REACH / step / 2)
    places = np.arange(-count, count + 1)
    growth = math.pi / 2 * np.sinh(step * places)
    slope = step * math.pi / 2 * np.cosh(step * places)
    outward = scale * np.exp(growth)
    nodes, weights = [cuts[0] - outward, cuts[-1] + outward], [slope * outward] * 2
    for low, high in itertools.pairwise(cuts):
        # Each node is placed from the nearer end, which keeps its distance from that end exact.
        inward = (high - low) / (1 + np.exp(2 * np.abs(growth)))
        nodes.append(np.where(places < 0, low + inward, high - inward))
        weights.append((high - low) / 2 * slope / np.cosh(growth) ** 2)
    is_coarse = np.tile((places % 2 == 0) & (np.abs(places) < count), len(nodes))
    every, fine = np.concatenate(nodes), np.concatenate(weights)
    is_apart = ~np.isin(every, cuts)
    return Rule(every[is_apart], fine[is_apart], (2 * fine * is_coarse)[is_apart])


def over_integers(centre: float, reach: int) -> Rule:
    """Return the rule for the integers within `reach` of the centre."""
    offsets = np.arange(-reach, reach + 1)
    return Rule(centre + offsets, np.ones(len(offsets)), 1.0 * (np.abs(offsets) <= 3 * reach / 4))
