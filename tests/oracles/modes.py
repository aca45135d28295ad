"""Posteriors that are hard to sample, and their free energies, found with no sampler."""

import itertools
from typing import Any, NamedTuple

import numpy as np
from scipy import special, stats

from tests.oracles.grid import Grid, midpoints


class Case(NamedTuple):
    program: str
    data: dict
    free_energy: float
    grid: Any = None


def sine(span=30, n=60):
    """The amplitude integrates out in closed form, at any temperature."""
    rng = np.random.default_rng(1)
    x = np.sort(rng.uniform(0, span, n))
    y = np.sin(3.3 * x) + rng.normal(size=n)
    waves = np.sin(np.outer(midpoints(0, 10, 40 * span + 20_000), x))
    square, cross = (waves**2).sum(axis=1), waves @ y

    def log_z(beta):
        precision = 0.25 + beta * square
        each = 0.5 * (beta * cross) ** 2 / precision - 0.5 * np.log(4 * precision)
        return special.logsumexp(each, b=1 / len(each)) + beta * stats.norm.logpdf(y).sum()

    def loss(beta):
        return (log_z(beta - 1e-6) - log_z(beta + 1e-6)) / 2e-6

    return Case("sine", {"N": n, "x": x, "y": y}, -log_z(1), loss)


def _two(y, shift, flip, narrow, wide, prior_sd, ratio):
    """The narrow mode has `ratio` times the other's mass."""
    first = stats.norm.logpdf(y, 0, np.hypot(prior_sd, narrow)).sum()
    second = stats.norm.logpdf(y, shift, np.hypot(prior_sd, wide)).sum()
    share = special.expit(np.log(ratio) + second - first)
    data = {"D": len(y), "y": y, "shift": shift, "flip": flip, "share": share}
    data |= {"narrow": narrow, "wide": wide, "prior_sd": prior_sd}
    return Case("two_modes", data, -(np.log(share) + first + np.log1p(1 / ratio)))


def two_modes(d, ratio=10, narrow=0.3):
    y = np.random.default_rng(d).choice([-1, 1], d) * np.linspace(2, 3, d)
    return _two(y, np.zeros(d), -1, narrow, 0.6, 3, ratio)


def spike(d=5, offset=0.0, narrow=0.01):
    """It holds nine tenths of the evidence. `offset` is its distance from the slab's centre."""
    return _two(np.full(d, 0.5), np.full(d, offset / np.sqrt(d)), 1, narrow, 1, 3, 9)


def hidden_mode(d):
    """A narrow mode in a random direction from a wide one, which is not its mirror image."""
    rng = np.random.default_rng(d)
    return _two(rng.normal(0, 3, d), rng.normal(0, 3, d), 1, 0.3, 0.6, 3, 10)


# Lin, Sturmfels and Xu 2009, JMLR 10, 1611-1631.
def coins():
    return Case("coins", {"y": [51, 18, 73, 25, 75]}, 398.925568)


def swiss_francs():
    return Case("latent_class", {"y": 2 + 2 * np.eye(4, dtype=int)}, 117.487481)


def components(k=4, y=(-6.2, -5.5, -2.1, -1.4, 2.0, 2.6, 6.1, 6.6)):
    """The sum over every allocation of the points."""
    y = np.array(y)
    member = np.array(list(itertools.product(range(k), repeat=len(y))))[..., None] == np.arange(k)
    count, total = member.sum(axis=1), y @ member
    each = special.gammaln(1 + count) + 0.5 * (total**2 / (count + 1 / 25) - np.log1p(25 * count))
    constant = special.gammaln(k) - special.gammaln(k + len(y)) + stats.norm.logpdf(y).sum()
    return Case(
        "components", {"N": len(y), "K": k, "y": y}, -constant - special.logsumexp(each.sum(axis=1))
    )


def plateaus():
    y, steps = np.random.default_rng(1).normal(1.3, 1, 30), np.arange(-20, 20)
    mass = np.log(np.maximum(np.diff(stats.norm.cdf(np.r_[steps, 20], 0, 3)), 1e-300))
    total = stats.norm.logpdf(y, (steps[:, None] + 0.5 * steps)[..., None]).sum(axis=2)
    return Case(
        "steps", {"N": 30, "y": y, "steps": 1}, Grid(mass[:, None] + mass, total).free_energy()
    )


def mostly_zero():
    y, second = np.random.default_rng(1).uniform(1, 3, 30), midpoints(-20, 20, 20_000)
    extra = 0.01 * second**2
    allowed = stats.norm.cdf(y.min() + 1, 0, 3) - stats.norm.cdf(y.max() - 1 - extra, 0, 3)
    grid = Grid(stats.norm.logpdf(second, 0, 3), np.log(allowed) - 30 * np.log(2 + extra))
    return Case("steps", {"N": 30, "y": y, "steps": 0}, grid.free_energy())


def groups(count, centred=0, each=11):
    """The coefficients integrate out in closed form, and the two scales on a grid."""
    rng, n = np.random.default_rng(count), count * each
    group, x = np.repeat(np.arange(count), each), rng.normal(size=n)
    y = 1 + 0.5 * x + rng.normal(0, 0.8, count)[group] + rng.normal(size=n)
    tau, sigma = np.ix_(midpoints(0, 4, 800), midpoints(0.5, 1.8, 600))
    columns = np.column_stack([np.ones(n), x, y])
    sums = columns.reshape(count, each, 3).sum(axis=1)
    shrink = (tau**2 / (sigma**2 + each * tau**2))[..., None, None]
    inner = (columns.T @ columns - shrink * (sums.T @ sums)) / (sigma**2)[..., None, None]
    precision = inner[..., :2, :2] + np.eye(2) / 25
    explained = (inner[..., 2:, :2] @ np.linalg.solve(precision, inner[..., :2, 2:]))[..., 0, 0]
    log_det = n * np.log(sigma**2) + count * np.log1p(each * tau**2 / sigma**2)
    log_det = log_det + np.linalg.slogdet(25 * precision)[1]
    total = -0.5 * (n * np.log(2 * np.pi) + log_det + inner[..., 2, 2] - explained)
    prior = stats.halfnorm.logpdf(tau, 0, 2) + stats.halfnorm.logpdf(sigma, 0, 2)
    data = {"N": n, "J": count, "group": group + 1, "x": x, "y": y, "centred": centred}
    return Case("groups", data, -special.logsumexp(total + prior, b=4 / 800 * 1.3 / 600))


# Neal's 1999 correction of Chib's values, for the galaxies in 1,000 km/s; good to 0.01.
GALAXIES = {(2, "shared"): 239.764, (3, "shared"): 226.803, (3, "separate"): 226.791}
GALAXY_PRIORS = {"mean_prior": (20, 10), "noise_prior": (3, 20)}


def corrected_galaxies(table):
    return {"y": np.where(table.to_numpy() == 26690, 26960, table.to_numpy())[:, 0] / 1000}
