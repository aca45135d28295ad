"""Move a network's units with its output weights integrated out.

A spare unit may lie anywhere, if its output weight suits it closely. That is a thin, bent ridge,
which other moves fill so slowly that the free energy comes out too high.
"""

import numpy as np

from slt_stan.core import Array


def redrawn(
    slopes: Array,
    offers: Array,
    x: Array,
    y: Array,
    precision: Array,
    weight_sd: Array,
    rng: np.random.Generator,
) -> tuple[Array, Array]:
    """The slopes after a Metropolis step for each offer, and output weights drawn given them.

    slopes: (point, unit, input).
    offers: (round, point, unit, input), drawn from the prior.
    x, y: (input, row) and (output, row).
    precision: of the noise, times the inverse temperature, as (point, output).
    weight_sd: of each unit's weight, and then of the intercept if there is one.
    """
    slopes, (count, units, _) = slopes.copy(), slopes.shape
    hidden = np.ones((count, len(weight_sd), x.shape[1]))
    hidden[:, :units] = np.tanh(slopes @ x)

    def conditional(gram: Array, cross: Array) -> tuple[Array, Array, Array]:
        """The log marginal likelihood; the weights' root precision, and whitened mean."""
        scaled = gram[:, None] * precision[..., None, None]
        root = np.linalg.cholesky(scaled + np.diag(weight_sd**-2.0))
        mean = np.linalg.solve(root, (cross.mT * precision[..., None])[..., None])[..., 0]
        height = (mean**2 / 2 - np.log(np.diagonal(root, axis1=2, axis2=3))).sum(axis=(1, 2))
        return height, root, mean

    gram, cross = hidden @ hidden.mT, hidden @ y.T
    height = conditional(gram, cross)[0]
    for offer in offers:
        for k in range(units):
            new, new_gram, new_cross = np.tanh(offer[:, k] @ x), gram.copy(), cross.copy()
            new_gram[:, k] = new_gram[:, :, k] = np.vecdot(hidden, new[:, None])
            new_gram[:, k, k], new_cross[:, k] = np.vecdot(new, new), new @ y.T
            new_height = conditional(new_gram, new_cross)[0]
            taken = new_height - height > -rng.exponential(size=count)
            slopes[taken, k], hidden[taken, k] = offer[taken, k], new[taken]
            gram[taken], cross[taken] = new_gram[taken], new_cross[taken]
            height[taken] = new_height[taken]
    _, root, mean = conditional(gram, cross)
    weights = np.linalg.solve(root.mT, rng.normal(mean)[..., None])[..., 0]
    return slopes, weights.mT
