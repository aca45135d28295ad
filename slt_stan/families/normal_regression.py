"""The likelihood of the families in which y is a function of x, plus independent normal noise.

Such a family states only that function. Its pointwise terms, its truth and its replicas follow.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np

from slt_stan.core import Array
from slt_stan.families.densities.base import blocks
from slt_stan.families.settings import PerColumn
from slt_stan.families.simulation import Simulation
from slt_stan.families.terms import as_one_draw, count_draws, in_blocks
from slt_stan.posterior.observations import Arrays

# From a fit's variables, which start with the draws, and x as (row, input), to a new array of the
# mean of y, as (draw, output, row).
Mean = Callable[[Arrays, Array], Array]


def compute_terms(
    compute_mean: Mean, variables: Arrays, x: Array, y: Array, known_sd: PerColumn | None
) -> Iterator[Array]:
    """Yield the log likelihoods in blocks of (draw, row), for y as (row, output).

    Without `known_sd`, the noise is the variable `noise_sd`.
    """
    count, outputs = count_draws(variables), y.shape[1]
    sd = variables["noise_sd"] if known_sd is None else np.broadcast_to(known_sd, (count, outputs))

    def log_lik_of(rows: slice) -> Array:
        inputs, observed = np.asfortranarray(x[rows]), np.asfortranarray(y[rows])
        terms = np.empty((count, len(observed)))
        for draws in blocks(count, observed.size):
            some = {name: values[draws] for name, values in variables.items()}
            terms[draws] = _log_lik(observed, compute_mean(some, inputs), sd[draws])
        return terms

    return in_blocks(len(y), variables, log_lik_of)


def simulate(
    compute_mean: Mean, values: Arrays, x: Array, sd: float, rng: np.random.Generator
) -> Simulation:
    """Return data with y as (row, output), and their log likelihoods at the true `values`."""
    mean = compute_mean(as_one_draw(values), x)
    y = _add_noise(mean, sd, rng)
    return Simulation({"x": x, "y": y}, _log_lik(y, mean, np.full(mean.shape[:2], sd))[0])


def draw(
    compute_mean: Mean, values: Arrays, x: Array, sd: PerColumn | Array, rng: np.random.Generator
) -> Array:
    """Return y, as (row, output), at one value of each of a fit's variables."""
    return _add_noise(compute_mean(as_one_draw(values), x), sd, rng)


def append_ones(x: Array) -> Array:
    """Return x, which is (row, input), with a last input that is always 1."""
    return np.vstack([x.T, np.ones(len(x))]).T


def _add_noise(mean: Array, sd: PerColumn | Array, rng: np.random.Generator) -> Array:
    """Return y, as (row, output), about the mean of the first draw."""
    y = rng.standard_normal(mean[0].T.shape)
    y *= sd
    y += mean[0].T
    return np.asarray(y)


def _log_lik(y: Array, mean: Array, sd: Array) -> Array:
    """Return the log likelihoods as (draw, row), given `sd` as (draw, output).

    To save memory and time, it overwrites `mean`.
    """
    with np.errstate(over="ignore"):  # a mean that is far out has the log likelihood −∞
        residuals = np.subtract(mean, y.T, out=mean)
        squares = np.square(residuals, out=residuals)
        log_lik = ((-0.5 / sd**2)[:, None] @ squares)[:, 0]
    log_lik -= np.log(math.sqrt(2 * math.pi) * sd).sum(axis=1, keepdims=True)
    return np.asarray(log_lik)
