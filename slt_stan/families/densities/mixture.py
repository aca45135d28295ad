"""Components that are drawn for each observation by itself."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from slt_stan import resources
from slt_stan.core import BLOCK_VALUES, Array
from slt_stan.families.densities import priors
from slt_stan.families.densities.base import CACHED_VALUES, FEWEST_POINTS, blocks
from slt_stan.families.densities.emissions import Joint
from slt_stan.families.densities.latent import Latent
from slt_stan.families.densities.layout import Field, Raw
from slt_stan.families.densities.rows import Rows


class _Tile(NamedTuple):
    """Some rows, few enough that their features stay in the cache while many points use them."""

    features: Array  # (row, feature)
    columns: Array  # the same, as (feature, row)
    counts: Array

    def sum_features(self, people: Array) -> Array:
        """Return the sums, given the number of people as (component, point, row)."""
        sums = people.reshape(-1, people.shape[2]) @ self.features
        return np.asarray(sums.reshape(*people.shape[:2], -1).transpose(1, 0, 2))


class Mixture(Latent):
    """A finite mixture, in which each observation's component is drawn by itself."""

    def __init__(self, components: int, emission: Joint, rows: Rows, concentration: float) -> None:
        super().__init__(
            [Field("weight", (components,), "simplex", 1)], emission, rows, concentration
        )
        self.shareable_values = components * len(rows.counts)
        count = -(-FEWEST_POINTS * self.shareable_values // CACHED_VALUES)
        parts = (np.array_split(values, count) for values in (rows.features, rows.counts))
        self._tiles = [
            _Tile(features, np.ascontiguousarray(features.T), counts)
            for features, counts in zip(*parts, strict=True)
        ]

    def memberships(self, positions: Array) -> Array:
        raw = self.layout.split(positions)
        slopes = self._add_log_weights(raw, self.emission.slopes(raw)[0])
        relative, _ = _relative_densities(slopes, self.rows.features.T)
        return np.asarray((relative / relative.sum(axis=0)).transpose(1, 0, 2))

    def weigh_emptiness(self, positions: Array) -> Array | None:
        """Return the mean chance that a component is empty, over the prior's chance of that.

        Given that it is empty, the model is that of one component less (Nobile 2004, Ann. Statist.
        32).
        """
        size = self.components
        if size == 1:
            return None
        raw = self.layout.split(positions)
        log_chances = np.zeros((size, len(positions)))
        for some, tile, relative, _ in self._iter_tiles(raw, self.emission.slopes(raw)[0]):
            with np.errstate(divide="ignore"):  # where a row is sure of its component
                log_chances[:, some] += np.log1p(-relative / relative.sum(axis=0)) @ tile.counts
        return np.asarray(np.exp(log_chances + self.cost_of_one_empty).sum(axis=0))

    def log_liks(self, positions: Array) -> Iterator[Array]:
        people = self.rows.weights.sum()
        resources.require_memory(2 * people, f"Scoring {people:.0f} people", "Use the free energy.")
        return self._pointwise_log_liks(self.layout.split(positions))

    def _pointwise_log_liks(self, raw: Raw) -> Iterator[Array]:
        """Yield the log likelihoods in blocks of (point, person)."""
        slopes = self._add_log_weights(raw, self.emission.slopes(raw)[0])
        rows = self.rows
        of_person = np.repeat(rows.of_observation, rows.weights.astype(int))
        for some in blocks(len(of_person), slopes[..., 0].size, BLOCK_VALUES):
            chosen = of_person[some]
            relative, largest = _relative_densities(slopes, rows.features[chosen].T)
            yield np.log(relative.sum(axis=0)) + largest + rows.constants[chosen]

    @staticmethod
    def _add_log_weights(raw: Raw, slopes: Array) -> Array:
        """Return the slopes, with the components' log weights added to the first in place."""
        slopes[..., 0] += priors.log_shares(raw["weight"])
        return slopes

    def _iter_tiles(self, raw: Raw, slopes: Array) -> Iterator[tuple[slice, _Tile, Array, Array]]:
        """Yield each block of points with each tile, and their `_relative_densities`."""
        slopes = self._add_log_weights(raw, slopes)
        for tile in self._tiles:
            for some in blocks(len(slopes), self.components * len(tile.counts)):
                yield some, tile, *_relative_densities(slopes[some], tile.columns)

    def _e_step(self, raw: Raw, slopes: Array) -> tuple[Array, Array, Raw]:
        total, sums = np.zeros(len(slopes)), np.zeros_like(slopes)
        for some, tile, relative, largest in self._iter_tiles(raw, slopes):
            mixed = relative.sum(axis=0)
            largest += np.log(mixed)
            total[some] += largest @ tile.counts
            relative *= np.divide(tile.counts, mixed, out=mixed)
            sums[some] += tile.sum_features(relative)
        return total, sums, {"weight": sums[..., 0]}

    def _count_choices(self, people: Array) -> Raw:
        return {"weight": people.sum(axis=1)}

    def _sum_log_lik(self, raw: Raw, slopes: Array) -> Array:
        total = np.zeros(len(slopes))
        for some, tile, relative, largest in self._iter_tiles(raw, slopes):
            total[some] += (largest + np.log(relative.sum(axis=0))) @ tile.counts
        return total

    def _allocate(self, raw: Raw, slopes: Array, rng: np.random.Generator) -> tuple[Array, Raw]:
        sums = np.zeros_like(slopes)
        for some, tile, relative, _ in self._iter_tiles(raw, slopes):
            sums[some] += tile.sum_features(_draw_multinomial(relative, tile.counts, rng))
        return sums, {"weight": sums[..., 0]}


def _relative_densities(slopes: Array, columns: Array) -> tuple[Array, Array]:
    """Return the densities over the largest, as (component, point, row), and its log.

    `columns` are the features as (feature, row).
    """
    points, components, features = slopes.shape
    flat = slopes.transpose(1, 0, 2).reshape(-1, features)
    relative = (flat @ columns).reshape(components, points, -1)
    largest = relative.max(axis=0)
    relative -= largest
    return np.exp(relative, out=relative), largest


def _draw_multinomial(odds: Array, counts: Array, rng: np.random.Generator) -> Array:
    """Return each row's count shared out at random among the components, in place of `odds`.

    `odds` is (component, point, row), and `counts` is (row,).
    """
    repeated = np.flatnonzero(counts != 1)
    chances = np.nan_to_num(odds[..., repeated] / odds[..., repeated].sum(axis=0))
    # A row of one person goes to the first component whose cumulative odds pass a uniform draw.
    for k in range(1, len(odds)):
        odds[k] += odds[k - 1]
    is_past = odds >= rng.random(odds.shape[1:]) * odds[-1]
    is_past[1:] ^= is_past[:-1]
    odds[:] = is_past
    odds[..., repeated] = rng.multinomial(counts[repeated, None].astype(int), chances.T).T
    return odds
