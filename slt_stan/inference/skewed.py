"""A proposal for many skewed coordinates, such as the logs of rates with few counts.

Each is only a little unlike a normal, but the misfits add up. So each side of each gets the power
that makes it most nearly normal (Yeo and Johnson 2000, Biometrika 87, 954-959).
"""

from dataclasses import dataclass

import numpy as np

from slt_stan.core import Array
from slt_stan.inference import learning
from slt_stan.inference.mixture import Mixture
from slt_stan.inference.target import centre_and_scale

_LEAST_GAIN = 5  # nats over all the draws, below which a coordinate's skew may be noise


@dataclass(frozen=True)
class Skewed:
    """A `proposals.Proposal`: a mixture in coordinates that powers have straightened."""

    centre: Array
    scale: Array
    powers: Array  # (side, dimension): below the centre, and above it
    straightened: Mixture

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        y = self.straightened.draw(count, rng)
        power = np.where(y < 0, self.powers[0], self.powers[1])
        z = np.sign(y) * np.expm1(np.log1p(power * np.abs(y)) / power)
        return np.asarray(self.centre + self.scale * z)

    def log_density(self, positions: Array) -> Array:
        y, log_slope = _straighten((positions - self.centre) / self.scale, self.powers)
        return np.asarray(
            self.straightened.log_density(y) + (log_slope - np.log(self.scale)).sum(axis=1)
        )


def fit(x: Array, score: Array) -> Skewed:
    """Return a proposal fitted to a density's draws and their scores."""
    centre, scale = centre_and_scale(x)
    z = (x - centre) / scale
    powers = _choose_powers(z)
    y, log_slope = _straighten(z, powers)
    bend = np.sign(z) * (np.where(z < 0, powers[0], powers[1]) - 1) / (1 + np.abs(z))
    straight_score = (score * scale - bend) / np.exp(log_slope)
    return Skewed(centre, scale, powers, learning.by_windows(y, straight_score))


def _choose_powers(z: Array) -> Array:
    """Return the powers that make each column of `z` most nearly normal, as (side, dimension)."""

    def normal_log_lik(powers: Array) -> Array:
        y, log_slope = _straighten(z, powers)
        return np.asarray(log_slope.mean(axis=0) - np.log(y.std(axis=0)))

    powers = np.ones((2, z.shape[1]))
    plain = normal_log_lik(powers)
    best = plain
    for step in (0.5, 0.3, 0.15, 0.08, 0.04):
        for move in ([1, -1], [-1, 1], [1, 0], [-1, 0], [0, 1], [0, -1]):
            trial = powers * np.exp(step * np.array(move))[:, None]
            log_lik = normal_log_lik(trial)
            powers = np.where(log_lik > best, trial, powers)
            best = np.fmax(log_lik, best)
    return np.where((best - plain) * len(z) > _LEAST_GAIN, powers, 1)


def _straighten(z: Array, powers: Array) -> tuple[Array, Array]:
    """Return the Yeo-Johnson transform of `z`, and the log of its slope."""
    power = np.where(z < 0, powers[0], powers[1])
    size = np.log1p(np.abs(z))
    return np.sign(z) * np.expm1(power * size) / power, (power - 1) * size
