"""Laplace's approximation to the free energy of a model with classes, at its posterior's mode."""

import math
from collections.abc import Sequence

import numpy as np

from slt_stan.core import Array
from slt_stan.families.densities.latent import Latent
from slt_stan.inference import peaks

_STARTS, _FINISHED = 8, 2  # of EM, and the best of those, which L-BFGS takes on
_STEPS, _LEVEL = 40, 0.01  # of L-BFGS, which ends once a step would gain fewer nats
_STEP = 1e-5  # of the differences that give the Hessian
# No axis is taken to be flatter than a typical prior. That of a spare component seems so.
_FLATTEST = 0.25


def approximate(
    density: Latent, memberships: Sequence[Array], rng: np.random.Generator
) -> tuple[Array, float]:
    """Return the mode and the free energy. Some starts are these memberships, (component, row)."""

    def log_density(positions: Array) -> tuple[Array, Array]:
        log_lik, gradient = density.likelihood(positions)
        log_prior, prior_gradient = density.prior(positions)
        return log_lik + log_prior, gradient + prior_gradient

    size = density.components
    starts = density.starts(_STARTS if size > 1 else 1, rng, memberships)
    starts = starts[np.argsort(-log_density(starts)[0])[:_FINISHED]]
    dimension = starts.shape[1]
    mode = peaks.optimise(log_density, starts, np.ones(dimension), _STEPS, _LEVEL).position[0]
    values, gradients = log_density(mode + _STEP * np.eye(dimension + 1, dimension, -1))
    hessian = (gradients[0] - gradients[1:]) / _STEP
    curvatures = np.maximum(np.linalg.eigvalsh(np.nan_to_num(hessian + hessian.T)) / 2, _FLATTEST)
    log_volume = np.log(2 * math.pi / curvatures).sum() / 2 + math.lgamma(size + 1)
    return mode, float(-values[0] - log_volume)
