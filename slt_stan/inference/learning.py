"""Fit a mixture to weighted points: by EM, splitting a component wherever that pays."""

import numpy as np

from slt_stan.core import Array
from slt_stan.core.weights import log_sum
from slt_stan.inference.metric import Metric, clip_scores
from slt_stan.inference.mixture import Mixture

MAX_COMPONENTS, _MOST_WINDOWS = 24, 5
_EVEN_SHARE = 0.1  # of the weight, spread evenly so that no component starves


def learn(x: Array, counts: Array, start: Mixture | None = None, rounds: int = 4) -> Mixture:
    """Fit by EM, with up to `rounds` of splits. `counts` are weights that add up to the number of
    independent points that `x` is worth."""
    mixture = _improved(start, x, counts, 2) if start else _of_shares(x, counts[None])
    for _ in range(rounds):
        if (larger := _split(mixture, x, counts)) is None:
            break
        mixture = _improved(larger, x, counts, 2)
    return mixture


def reweighted(mixture: Mixture, x: Array, counts: Array) -> Mixture:
    """The same components, with the weights that suit these points."""
    each = mixture.each(x)
    relative, factor = np.exp(each - log_sum(each)), np.ones(len(mixture))
    for _ in range(10):
        factor *= relative @ (counts / (factor @ relative + 1e-300)) / mixture.weight / counts.sum()
    return mixture.weighted(
        (1 - _EVEN_SHARE) * factor * mixture.weight + _EVEN_SHARE / len(mixture)
    )


def by_scores(x: Array, score: Array, weights: Array | None = None) -> Mixture:
    """Return one component, fitted to positions and scores. For a normal density it is exact."""
    weights = np.full(len(x), 1 / len(x)) if weights is None else weights / weights.sum()
    metric = Metric.fit(x, score, weights)
    newton_step = metric.to_velocity(metric.to_force(weights @ clip_scores(score)))
    return Mixture(np.ones(1), (weights @ x + newton_step)[None], metric.root[None])


def by_windows(x: Array, score: Array) -> Mixture:
    """For many dimensions: a component for each soft window along the axis that bends the density
    most, as a hierarchy's scale does. The density times a window has a known gradient too."""
    whole, count = by_scores(x, score), min(len(x) // (3 * x.shape[1]), _MOST_WINDOWS)
    if count < 2 or not (spread := x.std(axis=0)).all():
        return whole
    z, (root,) = (x - x.mean(axis=0)) / spread, whole.root
    misfit = np.log(
        ((score @ root + np.linalg.solve(root, (z * spread).T).T) ** 2).sum(axis=1) + 1e-9
    )
    signs = sum(np.abs((misfit - misfit.mean()) @ f) / f.std(axis=0) for f in (z, z**2))
    axis = int(np.argmax(np.nan_to_num(signs)))
    centres = np.array([part.mean() for part in np.array_split(np.sort(z[:, axis]), count)])
    squares = (z[:, axis] - centres[:, None]) ** 2
    width = 2 * squares.min(axis=0).mean() + 1e-9
    windows = np.exp(-squares / (2 * width) - log_sum(-squares / (2 * width)))
    slopes = (centres[:, None] - centres @ windows) / (width * spread[axis])
    along = np.arange(x.shape[1]) == axis
    return Mixture.blend(
        [
            (window.mean(), by_scores(x, score + np.outer(slope, along), window + 1e-12))
            for window, slope in zip(windows, slopes, strict=True)
        ]
    )


def _fewest(x: Array) -> float:
    """Points that a component must hold."""
    return float(2 * x.shape[1] + 4)


def _improved(mixture: Mixture, x: Array, counts: Array, steps: int) -> Mixture:
    for _ in range(steps):
        shares = mixture.shares(x) * counts
        held = shares.sum(axis=1)
        if not (kept := held >= min(_fewest(x) / 2, held.max())).all():
            shares = mixture.take(kept).shares(x) * counts
        mixture = _of_shares(x, shares)
    return mixture


def _of_shares(x: Array, shares: Array) -> Mixture:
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
    owner, parts, room = mixture.each(x).argmax(axis=0), [], MAX_COMPONENTS - len(mixture)
    for k in np.argsort(-mixture.weight):
        rows, pair = owner == k, None
        if room > 0 and counts[rows].sum() >= 2 * _fewest(x):
            pair = _pair(x[rows], counts[rows])
        room -= pair is not None
        parts.append((mixture.weight[k], pair) if pair else (1, mixture.take(np.array([k]))))
    return Mixture.blend(parts) if room < MAX_COMPONENTS - len(mixture) else None


def _pair(x: Array, counts: Array) -> Mixture | None:
    """Two components for these points, if they gain more than their parameters cost."""
    whole, weight, d = _of_shares(x, counts[None]), counts / counts.sum(), x.shape[1]
    z = (x - whole.mean[0]) / np.linalg.norm(whole.root[0], axis=1)
    views = np.hstack([z, z @ np.linalg.eigh((z.T * weight) @ z)[1]])
    views /= np.sqrt(weight @ views**2) + 1e-100
    squared = views**2
    skew, kurtosis = weight @ (squared * views), weight @ squared**2
    # Two lumps make kurtosis − skew² small, and a long tail makes the skew large.
    lumpy, lopsided = views[:, (kurtosis - skew**2).argmin()], views[:, np.abs(skew).argmax()]
    radius = whole.squares(x)[0]
    is_plain = np.abs(skew).max() < 0.2 and np.abs(kurtosis - 3).max() < 0.5
    best, bar = None, counts @ whole.log_density(x) + 0.75 * (d + 1) * (d + 2)
    for side in () if is_plain else (lumpy > 0, lopsided > 0, radius > weight @ radius):
        if min(counts[side].sum(), counts[~side].sum()) < _fewest(x) / 2:
            continue
        pair = _improved(_of_shares(x, np.array([side, ~side]) * counts), x, counts, 2)
        if len(pair) == 2 and (fit := counts @ pair.log_density(x)) > bar:
            best, bar = pair, fit
    return best
