"""Fit a mixture to weighted points: by EM, splitting a component wherever that pays."""

import numpy as np

from slt_stan.core import Array
from slt_stan.core.weights import log_sum
from slt_stan.inference.metric import Metric, clip_scores
from slt_stan.inference.mixture import Mixture

MAX_COMPONENTS = 24
_MOST_WINDOWS = 5
# Points whose skew and kurtosis are this close to a normal's on every axis are not worth a split.
_NORMAL_SKEW, _NORMAL_EXCESS_KURTOSIS = 0.2, 0.5
_EVEN_SHARE = 0.1  # of the weight, spread evenly so that no component starves


def learn(x: Array, counts: Array, start: Mixture | None = None, rounds: int = 4) -> Mixture:
    """Return a mixture fitted by EM, with up to `rounds` of splits.

    `counts` are weights that add up to the number of independent points that `x` is worth.
    """
    mixture = _run_em(start, x, counts, 2) if start else _fit_to_shares(x, counts[None])
    for _ in range(rounds):
        larger = _split(mixture, x, counts)
        if larger is None:
            break
        mixture = _run_em(larger, x, counts, 2)
    return mixture


def reweight(mixture: Mixture, x: Array, counts: Array) -> Mixture:
    """Return the same components, with the weights that suit these points."""
    log_terms = mixture.log_terms(x)
    relative = np.exp(log_terms - log_sum(log_terms))
    factor = np.ones(len(mixture))
    for _ in range(10):
        factor *= relative @ (counts / (factor @ relative + 1e-300)) / mixture.weight / counts.sum()
    weight = (1 - _EVEN_SHARE) * factor * mixture.weight + _EVEN_SHARE / len(mixture)
    return mixture.with_weights(weight)


def by_scores(x: Array, score: Array, weights: Array | None = None) -> Mixture:
    """Return one component, fitted to positions and scores. For a normal density it is exact."""
    weights = np.full(len(x), 1 / len(x)) if weights is None else weights / weights.sum()
    metric = Metric.fit(x, score, weights)
    newton_step = metric.to_velocity(metric.to_force(weights @ clip_scores(score)))
    return Mixture(np.ones(1), (weights @ x + newton_step)[None], metric.root[None])


def by_windows(x: Array, score: Array) -> Mixture:
    """Return a mixture for many dimensions, with a component for each soft window along one axis.

    That axis is the one that bends the density most, as a hierarchy's scale does. The density
    times a window has a known gradient too, so each component is fitted to scores.
    """
    whole = by_scores(x, score)
    count = min(len(x) // (3 * x.shape[1]), _MOST_WINDOWS)
    if count < 2:
        return whole
    spread = x.std(axis=0)
    if not spread.all():
        return whole
    z = (x - x.mean(axis=0)) / spread
    axis = _find_bending_axis(z, spread, score, whole.root[0])

    centres = np.array([part.mean() for part in np.array_split(np.sort(z[:, axis]), count)])
    squares = (z[:, axis] - centres[:, None]) ** 2
    width = 2 * squares.min(axis=0).mean() + 1e-9
    log_windows = -squares / (2 * width)
    windows = np.exp(log_windows - log_sum(log_windows))
    slopes = (centres[:, None] - centres @ windows) / (width * spread[axis])
    along = np.arange(x.shape[1]) == axis
    parts = [
        (window.mean(), by_scores(x, score + np.outer(slope, along), window + 1e-12))
        for window, slope in zip(windows, slopes, strict=True)
    ]
    return Mixture.blend(parts)


def _find_bending_axis(z: Array, spread: Array, score: Array, root: Array) -> int:
    """Return the axis that best predicts where the scores depart from those of one normal.

    `z` holds the points, centred and divided by `spread`. `root` is that of the normal's scale.
    """
    residual = score @ root + np.linalg.solve(root, (z * spread).T).T
    misfit = np.log((residual**2).sum(axis=1) + 1e-9)
    association = sum(
        np.abs((misfit - misfit.mean()) @ feature) / feature.std(axis=0) for feature in (z, z**2)
    )
    return int(np.argmax(np.nan_to_num(association)))


def _fewest_points(x: Array) -> float:
    """Return the number of points that a component must hold."""
    return float(2 * x.shape[1] + 4)


def _run_em(mixture: Mixture, x: Array, counts: Array, steps: int) -> Mixture:
    """Return the mixture after so many steps of EM, without components that hold too few points."""
    for _ in range(steps):
        shares = mixture.shares(x) * counts
        held = shares.sum(axis=1)
        is_kept = held >= min(_fewest_points(x) / 2, held.max())
        if not is_kept.all():
            shares = mixture.take(is_kept).shares(x) * counts
        mixture = _fit_to_shares(x, shares)
    return mixture


def _fit_to_shares(x: Array, shares: Array) -> Mixture:
    """Return the mixture that fits points shared out as (component, point). It is EM's M step."""
    held = shares.sum(axis=1)
    mean = shares @ x / held[:, None]
    centred = np.ascontiguousarray(x.T) - mean[..., None]
    centred *= np.sqrt(shares / held[:, None])[:, None]
    covariance = centred @ centred.mT
    sd = np.sqrt(np.einsum("kii->ki", covariance)) + 1e-12 * (np.abs(mean) + 1e-100)
    correlation = covariance / sd[:, :, None] / sd[:, None]
    # Few points in many dimensions make some directions look thinner than they are.
    ridge = np.minimum(x.shape[1] / held, 1) ** 2 + 1e-12
    root = np.linalg.cholesky(correlation + ridge[:, None, None] * np.eye(x.shape[1]))
    return Mixture(held / held.sum(), mean, sd[:, :, None] * root)


def _split(mixture: Mixture, x: Array, counts: Array) -> Mixture | None:
    """Return the mixture with each component split where that pays, or None if none is."""
    owner = mixture.log_terms(x).argmax(axis=0)
    room = MAX_COMPONENTS - len(mixture)
    parts: list[tuple[float, Mixture]] = []
    splits = 0
    for k in np.argsort(-mixture.weight):
        rows = owner == k
        pair = None
        if splits < room and counts[rows].sum() >= 2 * _fewest_points(x):
            pair = _fit_pair(x[rows], counts[rows])
        if pair:
            splits += 1
            parts.append((mixture.weight[k], pair))
        else:
            parts.append((1, mixture.take(np.array([k]))))
    return Mixture.blend(parts) if splits else None


def _fit_pair(x: Array, counts: Array) -> Mixture | None:
    """Return two components for these points, if they gain more than their parameters cost."""
    whole = _fit_to_shares(x, counts[None])
    dimension = x.shape[1]
    cost = 0.75 * (dimension + 1) * (dimension + 2)
    best = None
    to_beat = counts @ whole.log_density(x) + cost
    for side in _suggest_cuts(x, counts, whole):
        if min(counts[side].sum(), counts[~side].sum()) < _fewest_points(x) / 2:
            continue
        pair = _run_em(_fit_to_shares(x, np.array([side, ~side]) * counts), x, counts, 2)
        if len(pair) != 2:
            continue
        log_lik = counts @ pair.log_density(x)
        if log_lik > to_beat:
            best, to_beat = pair, log_lik
    return best


def _suggest_cuts(x: Array, counts: Array, whole: Mixture) -> list[Array]:
    """Return masks that cut the points in two, or none if one component, `whole`, describes them.

    They part two lumps, a long tail from the body, and the outer points from the inner.
    """
    weight = counts / counts.sum()
    z = (x - whole.mean[0]) / np.linalg.norm(whole.root[0], axis=1)
    principal_axes = np.linalg.eigh((z.T * weight) @ z)[1]
    views = np.hstack([z, z @ principal_axes])
    views /= np.sqrt(weight @ views**2) + 1e-100
    squared = views**2
    skew = weight @ (squared * views)
    kurtosis = weight @ squared**2
    if np.abs(skew).max() < _NORMAL_SKEW and np.abs(kurtosis - 3).max() < _NORMAL_EXCESS_KURTOSIS:
        return []
    # Two lumps make kurtosis − skew² small, and a long tail makes the skew large.
    lumpy = views[:, (kurtosis - skew**2).argmin()]
    lopsided = views[:, np.abs(skew).argmax()]
    radius = whole.squared_distances(x)[0]
    return [lumpy > 0, lopsided > 0, radius > weight @ radius]
