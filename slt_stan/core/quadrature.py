"""Many integrals of one variable at once, each on nodes that adapt to its own integrand."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from slt_stan.core import Array

_FIRST_NODES = (49, 2001)  # the second for a narrow range that the first misses
_MORE_NODES, _ROUNDS, _LEAST_ROUNDS = 48, 14, 5
_SETTLED = 5e-4  # the change in a log integral over one round


class Tabulated(NamedTuple):
    """Log densities, taken as linear between the nodes. Both are (node, distinct density)."""

    nodes: Array
    heights: Array
    kinds: Array  # which of those each integrand is

    def log_integrals(self) -> Array:
        return np.asarray(special.logsumexp(self._log_masses(), axis=0))

    def quantiles(self, shares: Array) -> Array:
        """`shares` is (draw, integral). A tail's mass is put at the last node."""
        masses = np.exp(self._log_masses() - self.log_integrals())
        nodes = np.vstack([self.nodes[:1], self.nodes, self.nodes[-1:]])
        cells, within = _located(masses, shares, self.kinds)
        with np.errstate(all="ignore"):
            rises = np.diff(self.heights, axis=0, prepend=0, append=0)
            rise = np.clip(np.nan_to_num(rises), -500, 500)[cells, self.kinds]
            within = np.where(np.abs(rise) > 1e-6, np.log1p(within * np.expm1(rise)) / rise, within)
        return _between(nodes, cells, np.clip(within, 0, 1), self.kinds)

    def peaks(self) -> tuple[Array, Array]:
        """For each integrand, the ends of the range in which it is near its highest."""
        near = np.where(self.heights > self.heights.max(axis=0) - 0.1, self.nodes, np.nan)
        return np.nanmin(near, axis=0)[self.kinds], np.nanmax(near, axis=0)[self.kinds]

    def _log_masses(self) -> Array:
        """Of the lower tail, each cell, and the upper tail. The tails go on as their cells do."""
        widths, left, right = np.diff(self.nodes, axis=0), self.heights[:-1], self.heights[1:]
        with np.errstate(all="ignore"):
            cells = np.maximum(left, right) + np.log(widths * special.exprel(-np.abs(right - left)))
            falls = np.array([right[0] - left[0], left[-1] - right[-1]]) / widths[[0, -1]]
            tails = self.heights[[0, -1]] - np.log(np.maximum(falls, 0))
        masses = np.vstack([tails[0], cells, tails[1]])
        return np.where(np.isnan(masses), -np.inf, masses)


def tabulate(log_density: Callable[[Array], Array], reach: Array) -> Tabulated:
    """`log_density` takes and gives (node, integral). Each integrand is tried from −reach to
    reach, and should have one peak, which may be narrow and far from zero."""
    for count in _FIRST_NODES:
        nodes = np.sinh(np.linspace(-1, 1, count)[:, None] * np.arcsinh(4 * reach)) / 4
        if np.isfinite(heights := log_density(nodes)).any():
            break
    _, firsts, kinds = np.unique(
        np.vstack([reach, heights]), axis=1, return_index=True, return_inverse=True
    )
    nodes, heights, kinds = nodes[:, firsts], heights[:, firsts], kinds.ravel()
    each = np.arange(len(firsts))
    last = np.zeros(len(firsts))
    for turn in range(1, _ROUNDS + 1):
        # The root of a cell's largest possible mass, so that the tails get their share.
        higher = np.maximum(heights[:-1], heights[1:])
        with np.errstate(all="ignore"):
            bounds = np.nan_to_num(higher + np.log(np.diff(nodes, axis=0)), nan=-1e300)
            rise = np.minimum(np.nan_to_num(higher - np.minimum(heights[:-1], heights[1:])), 1)
        need = np.exp((bounds - bounds.max(axis=0)) / 2) * np.sqrt(rise + 1e-3)
        shares = (np.arange(_MORE_NODES) + turn * 0.618 % 1) / _MORE_NODES
        cells, within = _located(need / need.sum(axis=0), np.tile(shares[:, None], len(each)), each)
        more = _between(nodes, cells, np.clip(within, 1e-3, 1 - 1e-3), each)
        nodes = np.vstack([nodes, more])
        heights = np.vstack([heights, log_density(more[:, kinds])[:, firsts]])
        order = nodes.argsort(axis=0)
        nodes, heights = (np.take_along_axis(part, order, axis=0) for part in (nodes, heights))
        last, before = (table := Tabulated(nodes, heights, kinds)).log_integrals(), last
        if turn >= _LEAST_ROUNDS and not (np.abs(last - before) > _SETTLED).any():
            break
    return table


def _located(masses: Array, shares: Array, columns: Array) -> tuple[Array, Array]:
    """The cell in which each share of a column's mass is reached, and how far into it."""
    ends = masses.cumsum(axis=0)
    found = [ends[:, k].searchsorted(own) for k, own in zip(columns, shares.T, strict=True)]
    cells = np.minimum(np.transpose(found), len(ends) - 1)
    return cells, 1 - (ends[cells, columns] - shares) / np.maximum(masses[cells, columns], 1e-300)


def _between(nodes: Array, cells: Array, within: Array, columns: Array) -> Array:
    low, high = nodes[cells, columns], nodes[cells + 1, columns]
    return np.asarray(low + within * (high - low))
