"""Undo label switching, so that each component has the same label in every posterior draw."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.optimize import linear_sum_assignment

from slt_stan import resources
from slt_stan.core import BLOCK_VALUES, Array
from slt_stan.draws.fits import Fit
from slt_stan.families.composed import ClassesPosterior
from slt_stan.families.densities.base import blocks
from slt_stan.families.densities.latent import Latent
from slt_stan.posterior.base import Posterior
from slt_stan.posterior.observations import Variable

_MOST_DRAWS = 2000  # over all chains; a longer fit is thinned to about this many
_MOST_PASSES = 6  # of the relabelling
_SETTLED_SHARE = 0.005  # the relabelling stops once a pass changes a smaller share of the draws


@dataclass(frozen=True)
class Aligned:
    """A fit, and some of its draws with their labels aligned."""

    fit: Fit
    positions: Array  # (chain, draw, dimension), in the NumPy density's coordinates

    def average_membership(self, density: Latent) -> Array:
        """Return the mean membership of the density's observations, as (observation, component)."""
        flat = np.concatenate(self.positions)
        values_per_draw = density.components * len(density.rows.counts)
        with resources.one_thread():
            parts = blocks(len(flat), values_per_draw, 4 * BLOCK_VALUES)
            total = np.add.reduce([density.memberships(flat[some]).sum(axis=0) for some in parts])
        return np.asarray(total.T[density.rows.of_observation] / len(flat))


def align(fit: Fit, posterior: Posterior) -> tuple[Aligned, Array]:
    """Return the aligned draws, and their mean membership as (component, distinct row)."""
    density = get_density(posterior)
    stride = math.ceil(fit.total.size / _MOST_DRAWS)
    thinned = Fit(fit.tree.isel(draw=slice(None, None, stride), missing_dims="ignore"))
    positions = density.layout.unconstrain(posterior.to_parameters(thinned.variables()))
    with resources.one_thread():
        order, membership = _find_orders(density, positions, int(thinned.total.argmax()))
    by_chain = density.relabel(positions, order).reshape(*thinned.total.shape, -1)
    return Aligned(fit, by_chain), membership


def match_labels(density: Latent, position: Array, membership: Array) -> Array:
    """Return the position with the labels under which it agrees best with these memberships."""
    overlap = (membership * density.rows.counts) @ density.memberships(position[None])[0].T
    _, order = linear_sum_assignment(-overlap)
    return np.asarray(density.relabel(position[None], order[None])[0])


def variables(posterior: Posterior, positions: Array) -> dict[str, Variable]:
    """Return the fit's variables at these positions, which are (chain, draw, dimension)."""
    values = get_density(posterior).layout.constrain(np.concatenate(positions))
    lead = positions.shape[:2]
    return posterior.to_variables(
        {name: v.reshape(*lead, *v.shape[1:]) for name, v in values.items()}
    )


def get_density(posterior: Posterior) -> Latent:
    """Return the NumPy density of a posterior that has classes."""
    assert isinstance(posterior, ClassesPosterior)
    return posterior.density


def _find_orders(density: Latent, positions: Array, best: int) -> tuple[Array, Array]:
    """Return each draw's order of the labels, and the mean membership as (component, row).

    This is Stephens' relabelling (2000, JRSS B 62, 795-809): each draw takes the order that brings
    its memberships nearest to their mean, which starts as those of the draw `best`.
    """
    mean = density.memberships(positions[best : best + 1])[0]
    order = np.zeros((len(positions), density.components), int)
    for _ in range(_MOST_PASSES):
        before = order.copy()
        log_mean = np.log(mean + 1e-6) * density.rows.counts
        total = 0 * mean
        for some in blocks(len(positions), mean.size, 4 * BLOCK_VALUES):
            shares = density.memberships(positions[some])
            order[some] = [linear_sum_assignment(-gain)[1] for gain in log_mean @ shares.mT]
            total += np.take_along_axis(shares, order[some, :, None], axis=1).sum(axis=0)
        mean = total / len(positions)
        if (order != before).any(axis=1).mean() < _SETTLED_SHARE:
            break
    by_size = np.argsort(-mean @ density.rows.counts)
    return order[:, by_size], mean[by_size]
