"""Emission distributions: an observation's density within one component.

Each log density is linear in some features of the observation, of which the first is 1. So a matrix
product gives all the densities, and the gradient needs only each component's sums of the features.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy.special import gammaln

from slt_stan.core import Array
from slt_stan.families.densities import priors
from slt_stan.families.densities.layout import Field, Raw

# From the sums of the features, as (point, component, feature), to the gradient.
Backward = Callable[[Array], Raw]

# Added to each expected count in EM. It keeps the logs finite, so that a probability can return
# from the edge, and costs about as many nats for each parameter that stays there.
TRACE = 1e-7


class Emission(Protocol):
    """The distribution of some items within each component, with its parameters' prior.

    Throughout, `sums` are each component's sums of the features, as (point, component, feature).
    """

    @property
    def fields(self) -> Sequence[Field]:
        """Its parameters, as the Stan program declares them."""

    @property
    def n_features(self) -> int:
        """The number of an observation's features, with the leading 1."""

    def prior(self, raw: Raw) -> tuple[Array, Raw]:
        """Return the log prior density, as (point,), and its gradient."""

    def draw(self, count: int, rng: np.random.Generator) -> Raw:
        """Return `count` draws from the prior."""

    def slopes(self, raw: Raw) -> tuple[Array, Backward]:
        """Return the log density's coefficients, and the function from sums to the gradient.

        The coefficients are (point, component, feature).
        """

    def fit_roughly(self, sums: Array) -> Raw:
        """Return a rough fit to the sums, held well off the edges, from which to start."""

    def maximise(self, raw: Raw, sums: Array) -> Raw:
        """Return EM's exact maximising step, given the sums that are expected at `raw`."""

    def gibbs_step(self, raw: Raw, sums: Array, rng: np.random.Generator) -> Raw:
        """Return a Markov step of the posterior, given the sums of each component's members."""


class Joint:
    """Parts that are independent within a component. Their features stand side by side.

    The methods other than `each` are those of `Emission`, applied to all the parts.
    """

    def __init__(self, parts: Sequence[Emission]) -> None:
        self.parts = tuple(parts)
        self.fields = [field for part in parts for field in part.fields]
        edges = np.cumsum([0, *(part.n_features for part in parts)]).tolist()
        self._spans = list(itertools.starmap(slice, itertools.pairwise(edges)))

    def each(self, sums: Array) -> Iterator[tuple[Emission, Array]]:
        """Return each part paired with the sums of its features."""
        return zip(self.parts, (sums[..., span] for span in self._spans), strict=True)

    def prior(self, raw: Raw) -> tuple[Array, Raw]:
        values, gradients = zip(*(part.prior(raw) for part in self.parts), strict=True)
        return np.sum(values, axis=0), _merge(gradients)

    def draw(self, count: int, rng: np.random.Generator) -> Raw:
        return _merge(part.draw(count, rng) for part in self.parts)

    def slopes(self, raw: Raw) -> tuple[Array, Backward]:
        slopes, backwards = zip(*(part.slopes(raw) for part in self.parts), strict=True)

        def backward(sums: Array) -> Raw:
            pairs = zip(backwards, self._spans, strict=True)
            return _merge(of_part(sums[..., span]) for of_part, span in pairs)

        return np.concatenate(slopes, axis=2), backward

    def fit_roughly(self, sums: Array) -> Raw:
        return _merge(part.fit_roughly(part_sums) for part, part_sums in self.each(sums))

    def maximise(self, raw: Raw, sums: Array) -> Raw:
        return _merge(part.maximise(raw, part_sums) for part, part_sums in self.each(sums))

    def gibbs_step(self, raw: Raw, sums: Array, rng: np.random.Generator) -> Raw:
        return _merge(part.gibbs_step(raw, part_sums, rng) for part, part_sums in self.each(sums))


def _merge(parts: Iterable[Raw]) -> Raw:
    """Return the parameters of all the parts in one mapping."""
    return {name: values for part in parts for name, values in part.items()}


@dataclass(frozen=True)
class Poisson:
    """Independent counts, with a log-normal prior on each rate.

    The features are 1, each count's exposure, and the counts. A missing count has neither.
    """

    components: int
    centre: Array  # of the normal prior on each column's log rate
    spread: Array

    @property
    def fields(self) -> Sequence[Field]:
        return [Field("rate", (self.components, len(self.centre)), "positive", 1)]

    @property
    def n_features(self) -> int:
        return 1 + 2 * len(self.centre)

    def encode(self, y: Array, exposure: Array) -> tuple[Array, Array]:
        """Return the features, and the part of each row's log density that no rate changes.

        y is (row, column) with NaN where missing, and `exposure` is (row, 1).
        """
        is_seen = ~np.isnan(y)
        y = np.where(is_seen, y, 0)
        features = np.column_stack([np.ones(len(y)), exposure * is_seen, y])
        return features, (y * np.log(exposure) - gammaln(y + 1)).sum(axis=1)

    def prior(self, raw: Raw) -> tuple[Array, Raw]:
        value, gradient = priors.normal(raw["rate"], self.centre, self.spread)
        return value, {"rate": gradient}

    def draw(self, count: int, rng: np.random.Generator) -> Raw:
        return {"rate": rng.normal(self.centre, self.spread, (count, *self.fields[0].shape))}

    def slopes(self, raw: Raw) -> tuple[Array, Backward]:
        rate = np.exp(raw["rate"])
        slopes = np.concatenate([np.zeros_like(rate[..., :1]), -rate, raw["rate"]], axis=2)

        def backward(sums: Array) -> Raw:
            exposure, total = np.split(sums[..., 1:], 2, axis=2)
            return {"rate": total - exposure * rate}

        return slopes, backward

    def fit_roughly(self, sums: Array) -> Raw:
        exposure, total = np.split(sums[..., 1:] + 0.01, 2, axis=2)
        return {"rate": np.log(total / exposure)}

    def maximise(self, raw: Raw, sums: Array) -> Raw:
        exposure, total = np.split(sums[..., 1:], 2, axis=2)
        rate = np.log((total + TRACE) / exposure)
        return {"rate": np.where(exposure > 0, rate, raw["rate"])}

    def gibbs_step(self, raw: Raw, sums: Array, rng: np.random.Generator) -> Raw:
        exposure, total = np.split(sums[..., 1:], 2, axis=2)

        def log_density(u: Array) -> Array:
            z = (u - self.centre) / self.spread
            return np.asarray(total * u - exposure * np.exp(u) - 0.5 * z**2)

        sd = (total + self.spread**-2) ** -0.5
        return {"rate": priors.grid_gibbs_step(log_density, raw["rate"], sd, rng)}
