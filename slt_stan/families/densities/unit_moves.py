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
    """Return the slopes after a Metropolis step for each offer, and output weights given them.

    slopes: (point, unit, input).
    offers: (round, point, unit, input), drawn from the prior.
    x, y: (input, row) and (output, row).
    precision: of the noise, times the inverse temperature, as (point, output).
    weight_sd: of each unit's weight, and then of the intercept if there is one.

    The weights come back as (point, unit or intercept, output).
    """
    slopes = slopes.copy()
    count, units, _ = slopes.shape
    hidden = np.ones((count, len(weight_sd), x.shape[1]))
    hidden[:, :units] = np.tanh(slopes @ x)

    def integrate_weights(gram: Array, cross: Array) -> tuple[Array, Array, Array]:
        """Return the log marginal likelihood, and the weights' root precision and whitened mean."""
        scaled = gram[:, None] * precision[..., None, None]
        root = np.linalg.cholesky(scaled + np.diag(weight_sd**-2.0))
        mean = np.linalg.solve(root, (cross.mT * precision[..., None])[..., None])[..., 0]
        log_marginal = (mean**2 / 2 - np.log(np.diagonal(root, axis1=2, axis2=3))).sum(axis=(1, 2))
        return log_marginal, root, mean

    gram = hidden @ hidden.mT
    cross = hidden @ y.T
    log_marginal = integrate_weights(gram, cross)[0]
    for offer in offers:
        for k in range(units):
            new_hidden = np.tanh(offer[:, k] @ x)
            new_gram, new_cross = gram.copy(), cross.copy()
            new_gram[:, k] = new_gram[:, :, k] = np.vecdot(hidden, new_hidden[:, None])
            new_gram[:, k, k] = np.vecdot(new_hidden, new_hidden)
            new_cross[:, k] = new_hidden @ y.T
            new_log_marginal = integrate_weights(new_gram, new_cross)[0]
            is_taken = new_log_marginal - log_marginal > -rng.exponential(size=count)
            slopes[is_taken, k], hidden[is_taken, k] = offer[is_taken, k], new_hidden[is_taken]
            gram[is_taken], cross[is_taken] = new_gram[is_taken], new_cross[is_taken]
            log_marginal[is_taken] = new_log_marginal[is_taken]
    _, root, mean = integrate_weights(gram, cross)
    weights = np.linalg.solve(root.mT, rng.normal(mean)[..., None])[..., 0]
    return slopes, weights.mT
