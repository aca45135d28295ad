"""Each observation comes from one of several components, and which one is summed out."""

import abc
import copy
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Self

import numpy as np
from scipy.linalg import helmert
from scipy.special import betaln

from slt_stan.core import Array
from slt_stan.families.densities import priors, regrouping
from slt_stan.families.densities.base import FEWEST_POINTS, NumpyDensity
from slt_stan.families.densities.categorical import Categorical
from slt_stan.families.densities.emissions import TRACE, Joint
from slt_stan.families.densities.layout import Field, Layout, Raw
from slt_stan.families.densities.missing import WithGaps
from slt_stan.families.densities.normal import Normal
from slt_stan.families.densities.rows import Rows
from slt_stan.inference.precisions import Precisions
from slt_stan.inference.sticks import Simplex

_EM_STEPS = 25  # that lead to a start
_ROUGH_EM_STEPS = 2  # that lead to a rough one
_ROUNDS_OF_SPLITS = 3  # that improve the best starts of full covariances
_VALUES_A_BATCH = 150_000  # at least, so that NumPy's own work outweighs that of calling it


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
        if len(answers.covers):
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

    def precisions(self) -> Precisions:
        """Return where the variances and tilts of any normal items lie."""
        normal = self.find_normal()
        return normal.precisions(self.layout.axes) if normal else Precisions.none()

    def find_normal(self) -> Normal | None:
        """Return the normal items, if there are any whose variances are unknown."""
        parts = (
            each.normal if isinstance(each, WithGaps) else each for each in self.emission.parts
        )
        return next((each for each in parts if isinstance(each, Normal) and each.n_variances), None)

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

    def starts(
        self, count: int, rng: np.random.Generator, memberships: Sequence[Array] = ()
    ) -> Array:
        """Return `count` starts, and one more from each of these memberships, (component, row)."""
        found = self._refine(count, rng, memberships)
        if count > 1 and self.has_minor_axes:
            best = self._pick_best(
                self._refine(1, rng, self.draw_along_axes(count, rng)), count // 4
            )
            found[count - len(best) : count] = best
        return found

    @property
    def has_minor_axes(self) -> bool:
        """Whether components may differ along an axis that no distance between rows shows."""
        is_full = any(each.name == "tilt" and 0 not in each.shape for each in self.emission.fields)
        return is_full and self.components > 1

    def draw_along_axes(self, count: int, rng: np.random.Generator) -> list[Array]:
        """Return `count` memberships that divide the rows along some of their principal axes."""
        return [regrouping.draw_along_axes(self.rows, self.components, rng) for _ in range(count)]

    def _pick_best(self, positions: Array, count: int) -> Array:
        """Return the `count` positions with the highest posterior density."""
        return positions[np.argsort(-self.prior(positions)[0] - self.log_lik(positions))[:count]]

    def _refine(self, count: int, rng: np.random.Generator, memberships: Sequence[Array]) -> Array:
        """Return `count` random starts and those of the memberships, after some steps of EM."""
        sums = np.array([self._draw_first_sums(rng) for _ in range(count)])
        equal_shares = {f.name: np.zeros((count, *f.shape)) for f in self._simplex_fields}
        positions = self.layout.join(equal_shares | self.emission.fit_roughly(sums))
        # Half of the starts stay rough, as EM leads some to a collapse.
        is_refined = np.r_[np.arange(count) % 2 == 0, np.ones(len(memberships), bool)]
        positions = np.vstack([positions, self.fit_to(memberships)])
        with np.errstate(all="ignore"):
            for step in range(_EM_STEPS if self.components > 1 else _ROUGH_EM_STEPS):
                going = np.flatnonzero((step < _ROUGH_EM_STEPS) | is_refined)
                raw = self.layout.split(positions[going])
                _, sums, counts = self._e_step(raw, self.emission.slopes(raw)[0])
                is_finite = np.isfinite(priors.sum_by_point(sums))
                logits = {name: np.log(values[is_finite] + 0.1) for name, values in counts.items()}
                fitted = self.emission.fit_roughly(sums[is_finite])
                positions[going[is_finite]] = self.layout.join(logits | fitted)
        return positions

    def varied_starts(self, count: int, rng: np.random.Generator) -> Array:
        """Return starts from EM, from changes to the best of those, and from the prior.

        The changes find small components, and the prior empty ones, which no optimiser does.
        """
        fresh = self.starts(count * 3 // 8, rng)
        changes = []
        for _ in range(_ROUNDS_OF_SPLITS * self.has_minor_axes):
            leaders = [*self.memberships(self._pick_best(fresh, 2))] * (count // 8)
            splits = [regrouping.split_along_an_axis(self.rows, m, rng) for m in leaders]
            better = self._pick_best(self._refine(1, rng, splits), 2)
            fresh = np.vstack([better, self._pick_best(fresh, len(fresh) - len(better))])
        if self.components > 1:
            memberships = self.memberships(self._pick_best(fresh, count // 8))
            changes = [regrouping.move_smallest(self.rows, m, rng) for m in [*memberships] * 4]
        found = np.vstack([fresh, self._refine(1, rng, changes)[1:]])
        return np.vstack([found, self.draw(count - len(found), rng)])

    @property
    def cost_of_one_empty(self) -> float:
        """Minus the log of the number of empty components that a mixture's prior expects."""
        alpha, n = self._concentration, self.rows.counts.sum()
        others = (self.components - 1) * alpha
        return float(betaln(alpha, others) - betaln(alpha, others + n) - np.log(self.components))

    def weigh_emptiness(self, positions: Array) -> Array | None:
        """Return the terms that `HasGibbsSweep` describes. Only a plain mixture has any."""
        return None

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

    def fit_to(self, memberships: Iterable[Array]) -> Array:
        """Return a position that roughly fits each of these memberships, (component, row)."""
        sums, counts = [], []
        for membership in memberships:
            people = membership * self.rows.counts
            sums.append(people @ self.rows.features)
            counts.append(self._count_choices(people))
        if not sums:
            return np.empty((0, self.layout.dimension))
        logits = {
            name: np.log(np.array([each[name] for each in counts]) + 0.1) for name in counts[0]
        }
        return self.layout.join(logits | self.emission.fit_roughly(np.array(sums)))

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
        count = min(count, len(positions) // FEWEST_POINTS)
        return np.array_split(positions, max(1, count // 2 * 2))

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
