"""Undo label switching, so that each component has the same label in every posterior draw."""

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

_MOST_DRAWS, _MOST_PASSES = 2000, 6


@dataclass(frozen=True)
class Aligned:
    fit: Fit
    positions: Array  # (chain, draw, dimension), on the twin

    def membership(self, twin: Latent) -> Array:
        """The posterior mean for the twin's observations, as (observation, component)."""
        flat, each = np.concatenate(self.positions), twin.components * len(twin.rows.counts)
        with resources.one_thread():
            parts = blocks(len(flat), each, 4 * BLOCK_VALUES)
            total = np.add.reduce([twin.memberships(flat[some]).sum(axis=0) for some in parts])
        return np.asarray(total.T[twin.rows.of_observation] / len(flat))


def aligned(fit: Fit, posterior: Posterior) -> tuple[Aligned, Array]:
    """Also the mean membership, as (component, distinct row)."""
    twin, stride = twin_of(posterior), -(-fit.total.size // _MOST_DRAWS)
    some = Fit(fit.tree.isel(draw=slice(None, None, stride), missing_dims="ignore"))
    positions = twin.layout.unconstrained(posterior.to_parameters(some.variables()))
    with resources.one_thread():
        order, membership = _orders(twin, positions, int(some.total.argmax()))
    return Aligned(
        fit, twin.relabelled(positions, order).reshape(*some.total.shape, -1)
    ), membership


def labelled_like(twin: Latent, position: Array, membership: Array) -> Array:
    """With the labels under which it agrees best with these memberships."""
    overlap = (membership * twin.rows.counts) @ twin.memberships(position[None])[0].T
    return np.asarray(twin.relabelled(position[None], linear_sum_assignment(-overlap)[1][None])[0])


def variables(posterior: Posterior, positions: Array) -> dict[str, Variable]:
    """The fit's variables at these (chain, draw, dimension)."""
    values = twin_of(posterior).layout.constrained(np.concatenate(positions))
    lead = positions.shape[:2]
    return posterior.to_variables(
        {name: v.reshape(*lead, *v.shape[1:]) for name, v in values.items()}
    )


def twin_of(posterior: Posterior) -> Latent:
    assert isinstance(posterior, ClassesPosterior)
    return posterior.density


def _orders(twin: Latent, positions: Array, best: int) -> tuple[Array, Array]:
    """Stephens' relabelling (2000, JRSS B 62, 795-809): each draw takes the order that brings its
    memberships nearest to their mean. Returns the orders, and that mean as (component, row)."""
    mean = twin.memberships(positions[best : best + 1])[0]
    order = np.zeros((len(positions), twin.components), int)
    for _ in range(_MOST_PASSES):
        before, wanted, total = order.copy(), np.log(mean + 1e-6) * twin.rows.counts, 0 * mean
        for some in blocks(len(positions), mean.size, 4 * BLOCK_VALUES):
            shares = twin.memberships(positions[some])
            order[some] = [linear_sum_assignment(-gain)[1] for gain in wanted @ shares.mT]
            total += np.take_along_axis(shares, order[some, :, None], axis=1).sum(axis=0)
        mean = total / len(positions)
        if (order != before).any(axis=1).mean() < 0.005:
            break
    by_size = np.argsort(-mean @ twin.rows.counts)
    return order[:, by_size], mean[by_size]
