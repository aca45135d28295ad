"""The Gibbs step of a `Normal` emission: its means, variances, tilts and learned scale in turn."""

from typing import TYPE_CHECKING

import numpy as np

from slt_stan.core import Array
from slt_stan.families.densities import priors
from slt_stan.families.densities.layout import Raw

if TYPE_CHECKING:
    from slt_stan.families.densities.normal import Normal


def step(normal: "Normal", raw: Raw, sums: Array, rng: np.random.Generator) -> Raw:
    """Return a Markov step of the posterior, given the sums of each component's members."""
    raw = {field.name: raw[field.name] for field in normal.fields}
    raw["location"] = _draw_location(normal, raw, sums, rng)
    if not normal.n_variances:
        return raw
    count = normal.pool(normal.count_values(sums))
    mean = raw["location"]
    if normal.has_tilts:
        scatter = normal.pool(normal.compute_scatter(sums, mean))
        raw["noise_variance"] = _draw_variances_in_turn(normal, raw, count, scatter, rng)
        raw["tilt"] = _draw_tilts(normal, raw, scatter, rng)
    else:
        first, second, held = np.split(sums[..., 1:], 3, axis=2)
        scatter = normal.pool(second - mean * (2 * first - held * mean))
        current, scale = raw["noise_variance"], np.exp(normal.compute_log_scale(raw["scale_place"]))
        raw["noise_variance"] = _draw_variance(
            normal, current, np.s_[:], scale, count, scatter, rng
        )
    if normal.is_learned:
        raw["scale_place"] = _draw_scale_place(normal, raw, rng)
    return raw


def _draw_scale_place(normal: "Normal", raw: Raw, rng: np.random.Generator) -> Array:
    """Return a Markov step for the learned scale's place, as (point, column)."""
    pull = (np.exp(-raw["noise_variance"]) * compute_stretch(normal, raw)).sum(axis=1)
    shape = normal.n_variances * (normal.shapes + _count_tilts(normal) / 2)

    def log_density(place: Array) -> Array:
        share = 1 / (1 + np.exp(-place))
        log_scale = np.log(normal.least_scale) + normal.log_range * share
        uniform = 2 * np.log(share) - place
        return np.asarray(shape * log_scale - pull * np.exp(log_scale) + uniform)

    sd = np.minimum(5 / normal.log_range / np.sqrt(shape), 1)
    return priors.grid_gibbs_step(log_density, raw["scale_place"], sd, rng)


def _draw_location(normal: "Normal", raw: Raw, sums: Array, rng: np.random.Generator) -> Array:
    """Return a draw of the means given the variances, as (point, component, column)."""
    count = normal.count_values(sums)
    first = sums[..., 1 : 1 + normal.width]
    prior_precision = normal.mean_spread**-2.0
    noise = rng.standard_normal(first.shape)
    if not normal.has_tilts:
        noise_precision = np.exp(-normal.log_variance(raw))
        precision = prior_precision + count * noise_precision
        pull = prior_precision * normal.mean_centre + noise_precision * first
        return np.asarray((pull + noise * np.sqrt(precision)) / precision)
    root = normal.root(raw)
    pull = prior_precision * normal.mean_centre + noise / normal.mean_spread
    pull += _apply(root, _apply(root.mT, first) + np.sqrt(count) * rng.standard_normal(first.shape))
    precision = np.diag(prior_precision) + count[..., None] * (root @ root.mT)
    return np.asarray(np.linalg.solve(precision, pull[..., None])[..., 0])


def _draw_variance(
    normal: "Normal",
    current: Array,
    columns: slice,
    scale: Array,
    count: Array,
    scatter: Array,
    rng: np.random.Generator,
    tied: Array | float = 0.0,
) -> Array:
    """Return a Markov step from the `current` log variances of some columns.

    They are (point, variance, column). `scale` is that of their prior, to which the tilts add
    `tied` times the variance.
    """
    shape = (normal.shapes + _count_tilts(normal) / 2)[columns]
    least = normal.is_learned * normal.least_scale[columns]

    def log_density(u: Array) -> Array:
        excess = np.exp(u)
        variance = excess + least
        misfit = count * np.log(variance) + scatter / variance
        return np.asarray(-shape * u - (scale + tied * variance) / excess - 0.5 * misfit)

    return priors.grid_gibbs_step(log_density, current, (shape + count / 2) ** -0.5, rng)


def _draw_variances_in_turn(
    normal: "Normal", raw: Raw, count: Array, scatter: Array, rng: np.random.Generator
) -> Array:
    """Return a Markov step for the log variances of full covariances. The tilts must be redrawn.

    Each step scales one column of `root`, and so keeps that column's regression on the later ones.
    With the tilts held instead, the variances of closely correlated columns could hardly move.
    `scatter` is (point, variance, column, column).
    """
    logs = raw["noise_variance"].copy()
    scale = np.exp(normal.compute_log_scale(raw["scale_place"]))
    least = normal.is_learned * normal.least_scale
    variances, root = np.exp(normal.log_variance(raw)), normal.root(raw)
    squares = np.tril(normal.fill_tilts(raw), -1) ** 2
    of_tilts = _apply(squares.mT, scale * np.exp(-logs))
    misfits = (np.vecdot(root.mT, root.mT @ scatter) + 2 * of_tilts) * variances
    for j in range(normal.width):
        column = np.s_[j : j + 1]
        # The tilts below the diagonal fall with the sd, and those beside it rise.
        jacobian = (normal.width - 1 - j) - j
        tied = scale[..., column] * squares[..., column, :].sum(axis=-1) / variances[..., column]
        given = scale[..., column], count + jacobian, misfits[..., column]
        logs[..., column] = _draw_variance(normal, logs[..., column], column, *given, rng, tied)
        squares[..., j] *= variances[..., column] / (np.exp(logs[..., column]) + least[j])
    return logs


def _draw_tilts(normal: "Normal", raw: Raw, scatter: Array, rng: np.random.Generator) -> Array:
    """Return a draw of the tilts given the variances, under which they are jointly normal.

    With T = I + tilts, their log density is −½ |UᵀT|² for an upper triangular U. So UᵀT is
    lower triangular, with U's diagonal and standard normal entries below it.
    """
    identity = np.eye(normal.width)
    inverse_sd = np.exp(-0.5 * normal.log_variance(raw))
    of_prior = 2 * np.exp(normal.compute_log_scale(raw["scale_place"]) - raw["noise_variance"])
    precision = scatter * inverse_sd[..., None] * inverse_sd[..., None, :]
    upper = _upper_root(precision + of_prior[..., None] * identity)
    product = upper * identity
    product[..., *normal.tilt_indices] = rng.standard_normal(raw["tilt"].shape)
    return np.asarray(np.linalg.solve(upper.mT, product)[..., *normal.tilt_indices])


def compute_stretch(normal: "Normal", raw: Raw) -> Array | float:
    """Return the factor by which the tilts' prior multiplies each variance's scale."""
    rows, _ = normal.tilt_indices
    return 1 + raw["tilt"] ** 2 @ np.eye(normal.width)[rows] if normal.has_tilts else 1.0


def _count_tilts(normal: "Normal") -> Array:
    """Return the number of tilts in each row of `root`."""
    return normal.is_full * np.arange(normal.width)


def _apply(matrices: Array, vectors: Array) -> Array:
    """Return each matrix times its vector: (..., i, j) and (..., j) give (..., i)."""
    return np.asarray(np.vecdot(matrices, vectors[..., None, :]))


def _upper_root(matrices: Array) -> Array:
    """Return each upper triangular U with U Uᵀ = the matrix. Where there is none, it has NaN.

    NumPy's own would raise for all the matrices, if rounding had spoiled one.
    """
    upper = np.zeros_like(matrices)
    for j in reversed(range(matrices.shape[-1])):
        above, later = np.s_[: j + 1], np.s_[j + 1 :]
        column = matrices[..., above, j] - _apply(upper[..., above, later], upper[..., j, later])
        upper[..., above, j] = column / np.sqrt(column[..., -1:])
    return upper
