"""Laplace's approximation to the free energy of a model with exchangeable components."""

import math

import numpy as np

from slt_stan.core import Array
from slt_stan.inference import peaks
from slt_stan.inference.labels import Exchangeable

STARTS = 8  # that are enough, of a model's own
_FINISHED = 2  # the best of the starts, which L-BFGS takes on
_STEPS, _LEVEL = 30, 0.03  # of L-BFGS, which ends once a step would gain fewer nats
_STEP = 1e-5  # of the differences that give the Hessian
# No axis is taken to be flatter than a typical prior. That of a spare component seems so.
_FLATTEST = 0.25


def approximate(model: Exchangeable, starts: Array) -> tuple[Array, float]:
    """Return the posterior's mode, as found from these starts, and the free energy."""

    def log_density(positions: Array) -> tuple[Array, Array]:
        log_lik, gradient = model.likelihood(positions)
        log_prior, prior_gradient = model.prior(positions)
        return log_lik + log_prior, gradient + prior_gradient

    starts = starts[np.argsort(-log_density(starts)[0])[:_FINISHED]]
    dimension = starts.shape[1]
    mode = peaks.optimise(log_density, starts, np.ones(dimension), _STEPS, _LEVEL).position[0]
    values, gradients = log_density(mode + _STEP * np.eye(dimension + 1, dimension, -1))
    hessian = (gradients[0] - gradients[1:]) / _STEP
    curvatures = np.maximum(np.linalg.eigvalsh(np.nan_to_num(hessian + hessian.T)) / 2, _FLATTEST)
    log_labellings = math.lgamma(model.parts(starts).shape[1] + 1)
    return mode, float(-values[0] - np.log(2 * math.pi / curvatures).sum() / 2 - log_labellings)
