"""Many integrals of one variable at once, each on nodes that adapt to its own integrand."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from slt_stan.core import Array

_FIRST_NODES = (49, 2001)  # the second for a narrow range that the first misses
_MORE_NODES = 48  # in each round
_LEAST_ROUNDS, _MOST_ROUNDS = 5, 14
_SETTLED = 5e-4  # the change in a log integral over one round
_FLAT_RISE = 1e-6  # of the log density across a cell, up to which the cell is taken as uniform
_NEAR_MODE = 0.1  # the fall in log density within which a node counts as at the mode


class Tabulated(NamedTuple):
    """Log densities, taken as linear between the nodes. Both are (node, distinct density)."""

    nodes: Array
    log_densities: Array  # the log densities at the nodes
    kinds: Array  # which of those each integrand is

    def log_integrals(self) -> Array:
        """Return the log integral of each distinct density."""
        return np.asarray(special.logsumexp(self._log_masses(), axis=0))

    def quantiles(self, shares: Array) -> Array:
        """Return the quantiles at (draw, integral) `shares`. A tail's mass is at its last node."""
        masses = np.exp(self._log_masses() - self.log_integrals())
        nodes = np.vstack([self.nodes[:1], self.nodes, self.nodes[-1:]])
        cells, within = _locate(masses, shares, self.kinds)
        with np.errstate(all="ignore"):
            rises = np.diff(self.log_densities, axis=0, prepend=0, append=0)
            rise = np.clip(np.nan_to_num(rises), -500, 500)[cells, self.kinds]
            is_sloped = np.abs(rise) > _FLAT_RISE
            within = np.where(is_sloped, np.log1p(within * np.expm1(rise)) / rise, within)
        return _interpolate(nodes, cells, np.clip(within, 0, 1), self.kinds)

    def peaks(self) -> tuple[Array, Array]:
        """Return, for each integrand, the ends of the range in which it is near its maximum."""
        is_near = self.log_densities > self.log_densities.max(axis=0) - _NEAR_MODE
        near = np.where(is_near, self.nodes, np.nan)
        return np.nanmin(near, axis=0)[self.kinds], np.nanmax(near, axis=0)[self.kinds]

    def _log_masses(self) -> Array:
        """Return the log masses of the lower tail, each cell, and the upper tail.

        Each tail goes on as the cell beside it does.
        """
        widths = np.diff(self.nodes, axis=0)
        left, right = self.log_densities[:-1], self.log_densities[1:]
        with np.errstate(all="ignore"):
            cells = np.maximum(left, right) + np.log(widths * special.exprel(-np.abs(right - left)))
            falls = np.array([right[0] - left[0], left[-1] - right[-1]]) / widths[[0, -1]]
            tails = self.log_densities[[0, -1]] - np.log(np.maximum(falls, 0))
        masses = np.vstack([tails[0], cells, tails[1]])
        return np.where(np.isnan(masses), -np.inf, masses)


def tabulate(log_density: Callable[[Array], Array], reach: Array) -> Tabulated:
    """Return the integrands on nodes that are added to until the integrals settle.

    `log_density` takes and gives (node, integral). Each integrand is tried from −reach to reach,
    and should have one mode, which may be narrow and far from zero.
    """
    for count in _FIRST_NODES:
        nodes = np.sinh(np.linspace(-1, 1, count)[:, None] * np.arcsinh(4 * reach)) / 4
        values = log_density(nodes)
        if np.isfinite(values).any():
            break
    _, firsts, kinds = np.unique(
        np.vstack([reach, values]), axis=1, return_index=True, return_inverse=True
    )
    nodes, values = nodes[:, firsts], values[:, firsts]
    kinds = kinds.ravel()
    previous = np.zeros(len(firsts))
    for turn in range(1, _MOST_ROUNDS + 1):
        more = _choose_nodes(nodes, values, turn)
        nodes = np.vstack([nodes, more])
        values = np.vstack([values, log_density(more[:, kinds])[:, firsts]])
        order = nodes.argsort(axis=0)
        nodes, values = (np.take_along_axis(part, order, axis=0) for part in (nodes, values))
        table = Tabulated(nodes, values, kinds)
        integrals = table.log_integrals()
        if turn >= _LEAST_ROUNDS and not (np.abs(integrals - previous) > _SETTLED).any():
            break
        previous = integrals
    return table


def _choose_nodes(nodes: Array, log_densities: Array, turn: int) -> Array:
    """Return one round's new nodes, as (node, distinct density), in the cells that need them."""
    left, right = log_densities[:-1], log_densities[1:]
    higher = np.maximum(left, right)
    with np.errstate(all="ignore"):
        bounds = np.nan_to_num(higher + np.log(np.diff(nodes, axis=0)), nan=-1e300)
        rise = np.minimum(np.nan_to_num(higher - np.minimum(left, right)), 1)
    # The root of a cell's largest possible mass, so that the tails get their share.
    need = np.exp((bounds - bounds.max(axis=0)) / 2) * np.sqrt(rise + 1e-3)
    shares = (np.arange(_MORE_NODES) + turn * 0.618 % 1) / _MORE_NODES
    columns = np.arange(nodes.shape[1])
    cells, within = _locate(
        need / need.sum(axis=0), np.tile(shares[:, None], len(columns)), columns
    )
    return _interpolate(nodes, cells, np.clip(within, 1e-3, 1 - 1e-3), columns)


def _locate(masses: Array, shares: Array, columns: Array) -> tuple[Array, Array]:
    """Return the cell in which each share of a column's mass is reached, and how far into it."""
    ends = masses.cumsum(axis=0)
    reached = [ends[:, k].searchsorted(share) for k, share in zip(columns, shares.T, strict=True)]
    cells = np.minimum(np.transpose(reached), len(ends) - 1)
    return cells, 1 - (ends[cells, columns] - shares) / np.maximum(masses[cells, columns], 1e-300)


def _interpolate(nodes: Array, cells: Array, within: Array, columns: Array) -> Array:
    """Return the points that lie the share `within` of the way across these cells."""
    low, high = nodes[cells, columns], nodes[cells + 1, columns]
    return np.asarray(low + within * (high - low))
