"""Each observation comes from one of several components, and which one is summed out."""

import abc
import copy
import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from scipy.linalg import helmert

from slt_stan import resources
from slt_stan.core import BLOCK_VALUES, Array
from slt_stan.families.densities import priors
from slt_stan.families.densities.base import NumpyDensity, blocks
from slt_stan.families.densities.emissions import TRACE, Categorical, Joint
from slt_stan.families.densities.layout import Field, Layout, Raw
from slt_stan.inference.sticks import Simplex

_EM_STEPS = 25  # that lead to a start
_ROUGH_EM_STEPS = 2  # that lead to a rough one
_VALUES_A_BATCH = 150_000  # at least, so that NumPy's own work outweighs that of calling it


@dataclass(frozen=True)
class Rows:
    """The distinct observations."""

    features: Array  # (row, feature)
    places: Array  # (row, any): where each lies, so that starts can be spread over them
    counts: Array  # (row,): how many people each stands for
    constants: Array  # the part of each log density that no parameter changes
    of_observation: Array  # each observation's row; that of one with weight 0 may be any
    weights: Array  # how many people each observation stands for


def distinct(values: Array, weights: Array) -> tuple[Array, Array, Array]:
    """Return the distinct rows, the weight of each, and which of them each observation is."""
    groups = pd.DataFrame(values).groupby(list(range(values.shape[1])), sort=False, dropna=False)
    of_observation = groups.ngroup().to_numpy()
    rows = np.empty((groups.ngroups, values.shape[1]), values.dtype)
    rows[of_observation] = values
    return rows, np.bincount(of_observation, weights), of_observation


class Latent(NumpyDensity):
    """The density of a model whose observations each come from one hidden component.

    Throughout, `slopes` and `sums` are (point, component, feature), as for `Emission`, and `counts`
    say how often each share of each simplex is chosen, in the shape of that simplex's parameter.
    """

    def __init__(
        self, simplex_fields: Sequence[Field], emission: Joint, rows: Rows, concentration: float
    ) -> None:
        """Lay out the simplexes by which components are chosen, and then the emission's fields."""
        self.layout = Layout([*simplex_fields, *emission.fields])
        self.components = simplex_fields[0].shape[0]
        self.emission = emission
        self.rows = rows
        self._simplex_fields = simplex_fields
        self._concentration = concentration
        self._columns = np.ascontiguousarray(rows.features.T)

    @abc.abstractmethod
    def memberships(self, positions: Array) -> Array:
        """Return each row's probability of each component, as (point, component, row)."""

    @abc.abstractmethod
    def log_liks(self, positions: Array) -> Iterator[Array]:
        """Return the log likelihoods in blocks of (point, person), or of (point, sequence)."""

    @abc.abstractmethod
    def _e_step(self, raw: Raw, slopes: Array) -> tuple[Array, Array, Raw]:
        """Return the log likelihood less the rows' constants, and the expected sums and counts."""

    @abc.abstractmethod
    def _allocate(self, raw: Raw, slopes: Array, rng: np.random.Generator) -> tuple[Array, Raw]:
        """Return the sums and the counts under one draw of every observation's component."""

    @abc.abstractmethod
    def _count_choices(self, people: Array) -> Raw:
        """Return each simplex's counts, given each (component, row)'s number of people."""

    @abc.abstractmethod
    def _sum_log_lik(self, raw: Raw, slopes: Array) -> Array:
        """Return `_e_step`'s log likelihood alone, as (point,)."""

    def with_weights(self, weights: Array) -> Self:
        """Return the same density for a table that also has rows of weight 0 among these."""
        of_observation = np.zeros(len(weights), int)
        of_observation[weights > 0] = self.rows.of_observation
        other = copy.copy(self)
        other.rows = dataclasses.replace(self.rows, of_observation=of_observation, weights=weights)
        return other

    def exact_free_energy(self) -> float | None:
        """Return the free energy if the model is one component of answers, and otherwise None."""
        answers, *others = self.emission.parts
        if self.components > 1 or others or not isinstance(answers, Categorical):
            return None
        return -answers.log_evidence(self.rows.counts @ self.rows.features)

    def simplexes(self) -> list[Simplex]:
        """Return the simplexes that choose the components, and then those of the answers."""
        simplexes = []
        axes = self.layout.axes
        for field in self._simplex_fields:
            size = field.shape[-1]
            if size > 1:
                for coordinates in axes[field.name].reshape(-1, size - 1):
                    simplexes.append(Simplex(coordinates, helmert(size), self._concentration))
        answers = self.emission.parts[0]
        if isinstance(answers, Categorical):
            for item in answers.member[answers.is_free].T > 0:
                logits = np.eye(item.sum() + 1)[1:]
                for coordinates in axes["log_odds"]:
                    simplexes.append(Simplex(coordinates[item], logits, answers.concentration))
        return simplexes

    def sweep(self, positions: Array, rng: np.random.Generator) -> Array:
        """Return the positions after one Gibbs sweep, which draws the components first."""

        def sweep_batch(some: Array, rng: np.random.Generator) -> Array:
            raw = self.layout.split(some)
            sums, counts = self._allocate(raw, self.emission.slopes(raw)[0], rng)
            membership = self._gibbs_step(raw, sums, counts, rng)
            return self.layout.join(self.emission.gibbs_step(raw, sums, rng) | membership)

        batches = self._split_batches(positions)
        if len(batches) == 1:
            return sweep_batch(positions, rng)
        return np.vstack(self._on_cores(sweep_batch, batches, rng.spawn(len(batches))))

    def log_lik(self, positions: Array) -> Array:
        """Return the total log likelihood, as (point,), without its gradient."""
        batches = map(self.layout.split, self._split_batches(positions))
        total = np.concatenate(self._on_cores(self._log_lik, list(batches)))
        return np.where(np.isfinite(total), total, -np.inf)

    def starts(self, count: int, rng: np.random.Generator) -> Array:
        sums = np.array([self._draw_first_sums(rng) for _ in range(count)])
        equal_shares = {f.name: np.zeros((count, *f.shape)) for f in self._simplex_fields}
        positions = self.layout.join(equal_shares | self.emission.fit_roughly(sums))
        # Half of the starts stay rough, as EM leads some to a collapse.
        is_refined = np.arange(count) % 2 == 0
        with np.errstate(all="ignore"):
            for step in range(_EM_STEPS):
                raw = self.layout.split(positions)
                _, sums, counts = self._e_step(raw, self.emission.slopes(raw)[0])
                is_finite = np.isfinite(priors.sum_by_point(sums))
                is_going = is_finite & ((step < _ROUGH_EM_STEPS) | is_refined)
                logits = {name: np.log(values[is_going] + 0.1) for name, values in counts.items()}
                positions[is_going] = self.layout.join(
                    logits | self.emission.fit_roughly(sums[is_going])
                )
        return positions

    def in_order(self, positions: Array) -> Array:
        raw = self.layout.split(positions)
        means = raw.get("location", raw.get("rate"))
        if means is None or means.shape[2] > 1 or len(self.emission.parts) > 1:
            return positions
        return self.relabel(positions, means[..., 0].argsort(axis=1))

    def em_step(self, positions: Array) -> tuple[Array, Array]:
        """Return the log likelihood at each position, and where one step of EM takes it."""
        raw = self.layout.split(positions)
        total, sums, counts = self._e_step(raw, self.emission.slopes(raw)[0])
        total = total + self.rows.constants @ self.rows.counts - self._log_normaliser(raw)
        is_lost = ~np.isfinite(total + priors.sum_by_point(sums))
        total[is_lost], sums[is_lost] = -np.inf, 0
        fitted = self.emission.maximise(raw, sums) | self._maximise_membership(raw, sums, counts)
        return total, self.layout.join(fitted)

    def fit_to(self, membership: Array) -> Array:
        """Return a position that roughly fits these memberships, given as (component, row)."""
        people = membership * self.rows.counts
        logits = {name: np.log(v[None] + 0.1) for name, v in self._count_choices(people).items()}
        fitted = self.emission.fit_roughly((people @ self.rows.features)[None])
        return np.asarray(self.layout.join(logits | fitted)[0])

    def _maximise_membership(self, raw: Raw, sums: Array, counts: Raw) -> Raw:
        """Return EM's step for the parameters by which components are chosen."""
        return {name: np.log(values + TRACE) for name, values in counts.items()}

    def _log_normaliser(self, raw: Raw) -> Array | float:
        """Return the log of what `_e_step`'s likelihood must still be divided by."""
        return 0.0

    def _split_batches(self, positions: Array) -> list[Array]:
        """Return the positions in batches for threads.

        The batches do not depend on the cores, so that any number of those draws alike.
        """
        count = len(positions) * self.shareable_values // _VALUES_A_BATCH
        return np.array_split(positions, max(1, min(count // 2 * 2, len(positions))))

    def _prior(self, raw: Raw) -> tuple[Array, Raw]:
        value, gradient = self.emission.prior(raw)
        for field in self._simplex_fields:
            more, gradient[field.name] = priors.dirichlet(raw[field.name], self._concentration)
            value += more
        return value, gradient

    def _draw(self, count: int, rng: np.random.Generator) -> Raw:
        return self.emission.draw(count, rng) | {
            field.name: priors.log_gamma_draws(self._concentration, (count, *field.shape), rng)
            for field in self._simplex_fields
        }

    def _gibbs_step(self, raw: Raw, sums: Array, counts: Raw, rng: np.random.Generator) -> Raw:
        """Draw the parameters by which components are chosen, given an allocation."""
        return {
            name: priors.log_gamma_draws(values + self._concentration, values.shape, rng)
            for name, values in counts.items()
        }

    def _log_lik(self, raw: Raw) -> Array:
        """Return the total log likelihood, as (point,), with its constants and normaliser."""
        constant = self.rows.constants @ self.rows.counts
        total = self._sum_log_lik(raw, self.emission.slopes(raw)[0]) + constant
        return np.asarray(total - self._log_normaliser(raw))

    def _likelihood(self, raw: Raw) -> tuple[Array, Raw]:
        slopes, backward = self.emission.slopes(raw)
        total, sums, counts = self._e_step(raw, slopes)
        by_simplex = {
            name: priors.by_logits(values, priors.log_shares(raw[name]))
            for name, values in counts.items()
        }
        return total + self.rows.constants @ self.rows.counts, backward(sums) | by_simplex

    def _relative_densities(
        self, slopes: Array, columns: Array | None = None
    ) -> tuple[Array, Array]:
        """Return the densities over the largest, as (component, point, row), and its log.

        `columns` are the features as (feature, row), by default those of all the rows.
        """
        flat = slopes.transpose(1, 0, 2).reshape(-1, slopes.shape[2])
        columns = self._columns if columns is None else columns
        relative = (flat @ columns).reshape(self.components, len(slopes), -1)
        largest = relative.max(axis=0)
        relative -= largest
        return np.exp(relative, out=relative), largest

    def _sum_features(self, shares: Array) -> Array:
        """Return the sums, given the number of people as (component, point, row)."""
        sums = shares.reshape(-1, shares.shape[2]) @ self.rows.features
        return np.asarray(sums.reshape(*shares.shape[:2], -1).transpose(1, 0, 2))

    def _draw_first_sums(self, rng: np.random.Generator) -> Array:
        """Return sums, as (component, feature), once each row joins the nearest of some centres.

        The centres are random rows. In half of the starts, those are the likelier the further they
        lie from the ones before (k-means++).
        """
        places, counts = self.rows.places, self.rows.counts
        power = rng.integers(2)
        distances = []
        nearest = np.ones(len(places))
        for _ in range(self.components):
            odds = counts * (nearest**power * (nearest > 0) + 1e-12)
            chosen = places[rng.choice(len(places), p=odds / odds.sum())]
            distances.append(((places - chosen) ** 2).sum(axis=1))
            nearest = np.min(distances, axis=0)
        joins = np.array(distances) == nearest
        return np.asarray(joins * (counts / joins.sum(axis=0)) @ self.rows.features)


class Mixture(Latent):
    """A finite mixture, in which each observation's component is drawn by itself."""

    def __init__(self, components: int, emission: Joint, rows: Rows, concentration: float) -> None:
        super().__init__(
            [Field("weight", (components,), "simplex", 1)], emission, rows, concentration
        )
        self.shareable_values = components * len(rows.counts)

    def memberships(self, positions: Array) -> Array:
        raw = self.layout.split(positions)
        relative, _ = self._relative_densities(
            self._add_log_weights(raw, self.emission.slopes(raw)[0])
        )
        return np.asarray((relative / relative.sum(axis=0)).transpose(1, 0, 2))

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
            relative, largest = self._relative_densities(slopes, rows.features[chosen].T)
            yield np.log(relative.sum(axis=0)) + largest + rows.constants[chosen]

    @staticmethod
    def _add_log_weights(raw: Raw, slopes: Array) -> Array:
        """Return the slopes, with the components' log weights added to the first in place."""
        slopes[..., 0] += priors.log_shares(raw["weight"])
        return slopes

    def _e_step(self, raw: Raw, slopes: Array) -> tuple[Array, Array, Raw]:
        slopes = self._add_log_weights(raw, slopes)
        counts = self.rows.counts
        total, sums = np.empty(len(slopes)), np.empty_like(slopes)
        for some in blocks(len(slopes), self.components * len(counts)):
            relative, largest = self._relative_densities(slopes[some])
            mixed = relative.sum(axis=0)
            largest += np.log(mixed)
            total[some] = largest @ counts
            relative *= np.divide(counts, mixed, out=mixed)
            sums[some] = self._sum_features(relative)
        return total, sums, {"weight": sums[..., 0]}

    def _count_choices(self, people: Array) -> Raw:
        return {"weight": people.sum(axis=1)}

    def _sum_log_lik(self, raw: Raw, slopes: Array) -> Array:
        slopes = self._add_log_weights(raw, slopes)
        total = np.empty(len(slopes))
        for some in blocks(len(slopes), self.shareable_values):
            relative, largest = self._relative_densities(slopes[some])
            total[some] = (largest + np.log(relative.sum(axis=0))) @ self.rows.counts
        return total

    def _allocate(self, raw: Raw, slopes: Array, rng: np.random.Generator) -> tuple[Array, Raw]:
        slopes = self._add_log_weights(raw, slopes)
        sums = np.empty_like(slopes)
        for some in blocks(len(slopes), self.shareable_values):
            relative, _ = self._relative_densities(slopes[some])
            sums[some] = self._sum_features(_draw_multinomial(relative, self.rows.counts, rng))
        return sums, {"weight": sums[..., 0]}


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
