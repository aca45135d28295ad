"""The declared parameters in which a density is normal, given all the others, and draws of them."""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from slt_stan.core import Array, LogDensity
from slt_stan.inference.target import FREE, Target

WIDEST = 150  # coordinates that are drawn together, each of which takes a gradient in every sweep
_STEPS = np.array([0.0, 1.0, 2.3])  # along a line on which the gradient must be linear
_ROUNDING = 1e-8  # of the largest element of a gradient
_HALVINGS = 8  # random halves of the rows that are moved, to see whether the others notice


class Conditional(NamedTuple):
    """A block's normal distribution at each chain's state. Its groups are independent."""

    mean: Array  # (chain, group, coordinate)
    root: Array  # (chain, group, coordinate, coordinate): Cholesky's, of the precision
    peak: Array  # the log density at the mean

    def draw_pair(self, rng: np.random.Generator) -> tuple[Array, Array]:
        """Return two draws, as (2, chain, group, coordinate), and the log density at the second.

        One lies as far inside the typical radius as the other lies outside it, so most of the noise
        in their log likelihoods cancels.
        """
        z = rng.standard_normal((2, *self.mean.shape))
        halves = (z**2).sum(axis=(2, 3)) / 2
        shape = self.mean[0].size / 2
        mirrored = special.gammainccinv(shape, special.gammainc(shape, halves[0]))
        z[1] *= np.sqrt(mirrored / halves[1])[:, None, None]
        offsets = np.linalg.solve(self.root.mT, np.moveaxis(z, 0, -1))
        return self.mean + np.moveaxis(offsets, -1, 0), self.peak - mirrored

    @property
    def log_volume(self) -> Array:
        """Each chain's entropy, up to a constant."""
        return np.asarray(-np.log(np.diagonal(self.root, axis1=2, axis2=3)).sum(axis=(1, 2)))


def condition(
    density: LogDensity, block: Array, x: Array, log_density: Array, score: Array
) -> Conditional:
    """Return the block's distribution given the rest of each position, which has these values.

    `block` holds its coordinates as (group, coordinate). One gradient gives a column of every
    group's Hessian, and exactly so for a step of any length.
    """
    width = block.shape[1]
    step = 1 + np.abs(x[:, block]).max(axis=(1, 2))
    moved = np.repeat(x[:, None], width, axis=1)
    moved[:, np.arange(width), block] += step[:, None, None]
    scores = density(np.concatenate(moved))[1].reshape(moved.shape)
    falls = (score[:, None] - scores)[:, :, block].swapaxes(1, 2) / step[:, None, None, None]
    precision = (falls + falls.mT) / 2
    root = np.linalg.cholesky(precision)
    newton = np.linalg.solve(precision, score[:, block, None])[..., 0]
    gain = (newton * score[:, block]).sum(axis=(1, 2)) / 2
    return Conditional(x[:, block] + newton, root, log_density + gain)


def integrate_out(density: LogDensity, block: Array) -> LogDensity:
    """Return the marginal density of the other coordinates. It ignores the block's own.

    Its log is the block's entropy plus the mean of the joint log density, and its gradient is the
    mean gradient. Both are quadratic in each group, so two points on each axis give them exactly.
    """
    width = block.shape[1]

    def marginal(x: Array) -> tuple[Array, Array]:
        try:
            normal = condition(density, block, x, *density(x))
        except np.linalg.LinAlgError:  # a path has run away, and only that one is to be rejected
            if len(x) == 1:
                return np.array([-np.inf]), np.zeros_like(x)
            each = [marginal(row) for row in x[:, None]]
            return np.hstack([value for value, _ in each]), np.vstack([score for _, score in each])
        axes = math.sqrt(width) * np.linalg.inv(normal.root).swapaxes(1, 2)
        points = np.repeat(x[:, None], 2 * width, axis=1)
        points[:, :, block] = normal.mean[:, None] + np.hstack([axes, -axes])
        values, scores = density(np.concatenate(points))
        # Not `normal.peak`, which is extrapolated from a position that may lie very far out.
        expected = values.reshape(len(x), -1).mean(axis=1)
        return expected + normal.log_volume, scores.reshape(points.shape).mean(axis=1)

    return marginal


def find_factors(target: Target, point: Array, rng: np.random.Generator) -> list[Array]:
    """Return the matrices in each of which the density is normal, unless it is so in all at once.

    Each must have a normal prior, since a flat one would leave the ridges without an end.
    """
    matrices = target.matrices(FREE)
    if len(matrices) < 2:
        return []
    is_normal = _are_normal(target, point, matrices, rng)
    factors = [matrix for matrix, holds in zip(matrices, is_normal, strict=True) if holds]
    if len(factors) < 2:
        return []
    together = np.concatenate([matrix.ravel() for matrix in factors])
    return [] if _are_normal(target, point, [together], rng)[0] else factors


def split_into_groups(
    density: LogDensity, point: Array, matrix: Array, rng: np.random.Generator
) -> Array:
    """Return the coordinates as (group, coordinate): by element, row or column if that may be."""
    ways = sorted([matrix.reshape(-1, 1), matrix, matrix.T], key=lambda groups: groups.shape[1])
    for groups in ways:
        is_moved = rng.random((_HALVINGS, len(groups))) < 0.5
        points = np.tile(point, (1 + _HALVINGS, 1))
        points[1:, groups] += is_moved[..., None] * rng.uniform(0.5, 1, groups.shape)
        scores = density(points)[1][:, groups]
        if _is_rounding((scores[1:] - scores[0])[~is_moved], scores):
            return groups
    return matrix.reshape(1, -1)


def _are_normal(
    target: Target, point: Array, parts: list[Array], rng: np.random.Generator
) -> list[bool]:
    """Tell for each set of coordinates whether prior and likelihood are quadratic in it."""
    directions = np.zeros((len(parts), len(point)))
    for direction, part in zip(directions, parts, strict=True):
        direction[part] = rng.standard_normal(part.shape)
    lines = target.points(np.concatenate(point + _STEPS[:, None] * directions[:, None]))
    verdicts = []
    for number, part in enumerate(parts):
        line = lines.take(slice(number * len(_STEPS), (number + 1) * len(_STEPS)))
        of_prior, of_both = line.prior_score[:, part], line.score(1)[:, part]
        is_proper = (of_prior[1] != of_prior[0]).all() and np.isfinite(line.total).all()
        verdicts.append(bool(is_proper) and _is_linear(of_prior) and _is_linear(of_both))
    return verdicts


def _is_linear(scores: Array) -> bool:
    """Tell whether the gradients at the three steps lie on a line."""
    return _is_rounding(scores[2] - scores[0] - _STEPS[2] * (scores[1] - scores[0]), scores)


def _is_rounding(differences: Array, scores: Array) -> bool:
    return bool(np.abs(differences).max(initial=0) <= _ROUNDING * np.abs(scores).max())
