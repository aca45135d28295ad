"""Memberships from which EM can start, as (component, row): fresh ones, and changes to a fit's."""

import numpy as np

from slt_stan.core import Array
from slt_stan.families.densities.rows import Rows

_LLOYD_STEPS = 5  # of k-means, which EM takes further
_FEWEST_GATHERED = 3  # rows; fewer give a component no spread to start from
_PLACES_COMPARED = 12  # for a tight spot; one with 5% of the rows is then hit every other time
_MOST_TRADED = 3  # outliers in one move
_MOST_MOVED = 0.7  # the share of the rows that a move may shake or leave out


def draw_fresh(rows: Rows, components: int, rng: np.random.Generator) -> Array:
    """Return the groups around random rows, or those of k-means, or groups made by lot."""
    kind = int(rng.integers(4))
    if kind == 0:
        return rng.dirichlet(np.ones(components), len(rows.counts)).T
    return _cluster(rows.places, rows.counts, components, is_k_means=kind > 1, rng=rng)


def draw_along_axes(rows: Rows, components: int, rng: np.random.Generator) -> Array:
    """Return the groups of k-means along a few random principal axes.

    Where columns rise and fall together, groups may differ only along a minor axis, which
    distances in the columns themselves do not show.
    """
    count = rows.axes.shape[1]
    chosen = rng.choice(count, min(rng.integers(1, components + 1), count), replace=False)
    return _cluster(rows.axes[:, chosen], rows.counts, components, is_k_means=True, rng=rng)


def split_along_an_axis(rows: Rows, membership: Array, rng: np.random.Generator) -> Array:
    """Empty one component, and give it half of another, cut across one of that one's own axes."""
    giver, taker = rng.choice(len(membership), 2, replace=False)
    changed = _empty(membership, taker)
    people = changed[giver] * rows.counts + np.finfo(float).tiny
    offsets = rows.places - np.average(rows.places, axis=0, weights=people)
    axes = np.linalg.eigh((offsets.T * people) @ offsets).eigenvectors
    changed[taker] = changed[giver] * (offsets @ axes[:, rng.integers(len(axes))] > 0)
    changed[giver] -= changed[taker]
    return changed


def draw_change(rows: Rows, membership: Array, rng: np.random.Generator) -> Array:
    """Return a fit's memberships after one random move.

    Those that put a component elsewhere are the split and merge of Ueda and others (2000, Neural
    Computation 12).
    """
    relocations = (_split_another, _found_anew)
    moves = (_shake, _thin, _hand_over, _trade_outliers, *2 * relocations)
    return moves[rng.integers(len(moves))](rows, membership, rng)


def move_smallest(rows: Rows, membership: Array, rng: np.random.Generator) -> Array:
    """Return a fit's memberships, with its smallest component moved to rows that lie together."""
    return _found_anew(rows, membership, rng, int((membership @ rows.counts).argmin()))


def _shake(rows: Rows, membership: Array, rng: np.random.Generator) -> Array:
    """Give some rows their memberships by lot."""
    is_shaken = rng.random(len(rows.counts)) < rng.uniform(0, _MOST_MOVED)
    by_lot = rng.dirichlet(np.ones(len(membership)), len(is_shaken)).T
    return np.where(is_shaken, by_lot, membership)


def _thin(rows: Rows, membership: Array, rng: np.random.Generator) -> Array:
    """Leave some rows out. With many columns, each row otherwise holds its component to itself."""
    return np.asarray(membership * (rng.random(len(rows.counts)) > rng.uniform(0, _MOST_MOVED)))


def _hand_over(rows: Rows, membership: Array, rng: np.random.Generator) -> Array:
    """Give part of one component to another."""
    giver, taker = rng.choice(len(membership), 2, replace=False)
    return _transfer(rows, membership, giver, taker, rng)


def _trade_outliers(rows: Rows, membership: Array, rng: np.random.Generator) -> Array:
    """Give a few outliers to other components. Each holds its own to itself, so EM never would."""
    changed = membership.copy()
    odds = _weigh_outliers(rows, membership)
    for _ in range(rng.integers(1, _MOST_TRADED + 1)):
        row = _draw_row(odds, rng)
        changed[:, row] = np.roll(membership[:, row], rng.integers(1, len(membership)))
    return changed


def _split_another(rows: Rows, membership: Array, rng: np.random.Generator) -> Array:
    """Empty one component, and give it part of another."""
    giver, taker = rng.choice(len(membership), 2, replace=False)
    return _transfer(rows, _empty(membership, taker), giver, taker, rng)


def _found_anew(
    rows: Rows, membership: Array, rng: np.random.Generator, taker: int | None = None
) -> Array:
    """Empty one component, by default any, and give it some rows that lie together."""
    taker = int(rng.integers(len(membership))) if taker is None else taker
    changed = _empty(membership, taker)
    gathered = _gather(rows, changed, rng)
    changed[:, gathered] = 0
    changed[taker, gathered] = 1
    return changed


def _empty(membership: Array, component: int) -> Array:
    """Return the memberships with one component's members shared among the others."""
    changed = membership + np.finfo(float).tiny
    changed[component] = 0
    return np.asarray(changed / changed.sum(axis=0))


def _transfer(
    rows: Rows, membership: Array, giver: int, taker: int, rng: np.random.Generator
) -> Array:
    """Return the memberships with a random part of `giver` moved to `taker`."""
    changed = membership.copy()
    part = membership[giver] * _split(rows, membership[giver], rng)
    changed[giver] -= part
    changed[taker] += part
    return changed


def _cluster(
    places: Array, people: Array, count: int, *, is_k_means: bool, rng: np.random.Generator
) -> Array:
    """Give each row to the nearest of some centres, which k-means also spreads and moves."""
    distances = np.empty((count, len(places)))
    nearest = np.ones(len(places))
    for k in range(count):
        odds = people * (nearest if is_k_means else nearest > 0)
        centre = places[_draw_row(odds, rng)]
        distances[k] = _squared_distances(places, centre)
        nearest = distances[: k + 1].min(axis=0)
    if is_k_means:
        for _ in range(_LLOYD_STEPS):
            members = (distances == distances.min(axis=0)) * people + np.finfo(float).tiny
            centres = members @ places / members.sum(axis=1, keepdims=True)
            distances = (centres**2).sum(axis=1, keepdims=True) - 2 * centres @ places.T
    joins = distances == distances.min(axis=0)
    return np.asarray(joins / joins.sum(axis=0))


def _split(rows: Rows, shares: Array, rng: np.random.Generator) -> Array:
    """Return each row's share in one part of a component: one side of it, or its core."""
    people = shares * rows.counts + np.finfo(float).tiny
    kind = int(rng.integers(4))
    if kind > 0:
        return np.asarray(_cluster(rows.places, people, 2, is_k_means=kind > 1, rng=rng)[0])
    distances = _squared_distances(rows.places, np.average(rows.places, axis=0, weights=people))
    return np.asarray(distances < distances[_draw_row(people, rng)])


def _gather(rows: Rows, membership: Array, rng: np.random.Generator) -> Array:
    """Return the rows around one: any one, one far from its component, or one in a tight spot."""
    places, count = rows.places, len(rows.counts)
    most = max(count / len(membership), _FEWEST_GATHERED)
    size = min(round(_FEWEST_GATHERED * (most / _FEWEST_GATHERED) ** rng.random()), count)
    kind = rng.integers(3)
    odds = rows.counts
    if kind == 0:
        odds = _weigh_outliers(rows, membership)
    tried = _PLACES_COMPARED if kind == 1 else 1
    around = [_squared_distances(places, places[_draw_row(odds, rng)]) for _ in range(tried)]
    tightest = min(around, key=lambda distances: np.partition(distances, size - 1)[size - 1])
    return np.argpartition(tightest, size - 1)[:size]


def _weigh_outliers(rows: Rows, membership: Array) -> Array:
    """Return odds for the rows that rise steeply with the distance from their components."""
    people = membership * rows.counts + np.finfo(float).tiny
    centres = people @ rows.places / people.sum(axis=1, keepdims=True)
    return np.asarray(rows.counts * _squared_distances(rows.places, membership.T @ centres) ** 2)


def _squared_distances(places: Array, centre: Array) -> Array:
    """Return each row's squared distance from a centre, or from one centre for each row."""
    offsets = places - centre
    return np.asarray(np.vecdot(offsets, offsets))


def _draw_row(odds: Array, rng: np.random.Generator) -> int:
    """Return the number of a random row, drawn in proportion to `odds`."""
    edges = np.cumsum(odds + np.finfo(float).tiny)
    return int(np.searchsorted(edges, rng.random() * edges[-1]))
