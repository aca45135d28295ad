"""Find which observations share latent parameters, where the user has named no groups."""

import numpy as np

from slt_stan.core import Array
from slt_stan.groups.own_effects import MOVE_TOLERANCE, SHORT_MOVE, variables_at
from slt_stan.inference.effects.layout import find_blocks
from slt_stan.posterior.base import Posterior
from slt_stan.posterior.target import StanTarget


def find_groups(target: StanTarget, posterior: Posterior, seed: int) -> Array | None:
    """Return a label for each observation, or None if the parameters fall into no blocks.

    An observation that depends on no block is a group by itself.
    """
    rng = np.random.default_rng(seed)
    dimension = target.whole.dimension()
    blocks = find_blocks(target.joint, dimension, rng)
    if blocks is None:
        return None
    # The blocks are numbered from 1, and move once for each 1 among their binary digits. The terms
    # that change then spell the number of their own block.
    digits = 2 ** np.arange(int(blocks.max() + 1).bit_length())
    is_moved = (blocks + 1) & np.r_[0, digits][:, None] > 0
    positions = rng.uniform(0.1, 0.4, dimension) + SHORT_MOVE * is_moved
    terms = np.hstack([*posterior.compute_terms(variables_at(target, positions), seed)])
    labels = digits @ (np.abs(terms[1:] - terms[0]) > MOVE_TOLERANCE * np.abs(terms[0]))
    return np.where(labels > 0, labels, -np.arange(len(labels)))
