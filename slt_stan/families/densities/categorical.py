"""Answers to categorical items, as an `Emission`."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import gammaln

from slt_stan.core import Array
from slt_stan.families.densities import priors
from slt_stan.families.densities.emissions import TRACE, Backward
from slt_stan.families.densities.layout import Field, Raw

_MAX_EXPONENT = 700  # a little more, and its exponential overflows
_TINY = 1e-300  # added to a probability that is divided by


@dataclass(frozen=True)
class Categorical:
    """Independent answers, with a symmetric Dirichlet prior on each item's probabilities.

    The features are 1, and a flag for each answer to each item. A missing answer sets none.
    Last comes a flag for each of the `covers`, which are answers that are known only in part.
    """

    components: int
    member: Array  # (answer, item): 1 where the answer is one of the item's
    concentration: float
    covers: Array  # (cover, answer): 1 for each answer that it may be

    @functools.cached_property
    def is_free(self) -> Array:
        """A flag for each answer whose logit is a parameter. Each item's first has the logit 0."""
        return np.asarray((self.member.cumsum(axis=0) * self.member).sum(axis=1) > 1)

    @property
    def fields(self) -> Sequence[Field]:
        answers, items = self.member.shape
        return [Field("log_odds", (self.components, answers - items), "real", 1)]

    @property
    def n_features(self) -> int:
        return 1 + len(self.member) + len(self.covers)

    def features(self, codes: Array) -> Array:
        """Return the features before the covers, of codes as (row, item), negative if missing."""
        sizes = self.member.sum(axis=0).astype(int)
        flags = [v[:, None] == np.arange(size) for v, size in zip(codes.T, sizes, strict=True)]
        return np.column_stack([np.ones(len(codes)), *flags])

    def log_probabilities(self, log_odds: Array) -> Array:
        """Return the answers' log probabilities, as (point, component, answer)."""
        log_p = np.zeros((len(log_odds) * self.components, len(self.member)))
        log_p[:, self.is_free] = log_odds.reshape(len(log_p), log_odds.shape[-1])
        log_p -= np.log(np.exp(np.minimum(log_p, _MAX_EXPONENT)) @ self.member) @ self.member.T
        log_p[(log_p > 0).any(axis=1)] = np.nan  # beyond floating point, for Stan too
        return log_p.reshape(len(log_odds), self.components, len(self.member))

    def prior(self, raw: Raw) -> tuple[Array, Raw]:
        log_p = self.log_probabilities(raw["log_odds"])
        levels = self.member.sum(axis=0)
        alpha = self.concentration
        constant = self.components * (gammaln(alpha * levels) - levels * gammaln(alpha)).sum()
        gradient = alpha * (1 - np.exp(log_p) * (self.member @ levels))
        return alpha * priors.sum_by_point(log_p) + constant, {
            "log_odds": gradient[..., self.is_free]
        }

    def draw(self, count: int, rng: np.random.Generator) -> Raw:
        shape = (count, self.components, len(self.member))
        return self.of_logs(priors.log_gamma_draws(self.concentration, shape, rng))

    def slopes(self, raw: Raw) -> tuple[Array, Backward]:
        log_p = self.log_probabilities(raw["log_odds"])

        def backward(sums: Array) -> Raw:
            given = self._expect(np.exp(log_p), sums)
            asked = given.reshape(-1, len(self.member)) @ self.member @ self.member.T
            gradient = given - np.exp(log_p) * asked.reshape(log_p.shape)
            return {"log_odds": gradient[..., self.is_free]}

        of_covers = np.log(np.exp(log_p) @ self.covers.T + _TINY)
        return np.concatenate([np.zeros_like(log_p[..., :1]), log_p, of_covers], axis=2), backward

    def fit_roughly(self, sums: Array) -> Raw:
        return self.of_logs(np.log(self._expect(np.ones(len(self.member)), sums) + 0.05))

    def maximise(self, raw: Raw, sums: Array) -> Raw:
        p = np.exp(self.log_probabilities(raw["log_odds"]))
        return self.of_logs(np.log(self._expect(p, sums) + TRACE))

    def gibbs_step(self, raw: Raw, sums: Array, rng: np.random.Generator) -> Raw:
        whole, partial = np.split(sums[..., 1:], [len(self.member)], axis=2)
        shapes = whole + self.concentration
        if len(self.covers):
            p = np.nan_to_num(np.exp(self.log_probabilities(raw["log_odds"]))) + _TINY
            for cover, counts in zip(self.covers > 0, partial.T, strict=True):
                chances = p[..., cover] / p[..., cover].sum(axis=2, keepdims=True)
                shapes[..., cover] += rng.multinomial(counts.T.round().astype(int), chances)
        return self.of_logs(priors.log_gamma_draws(shapes, shapes.shape, rng))

    def _expect(self, p: Array, sums: Array) -> Array:
        """Return the answers' counts, with the covers' shared out by the probabilities p."""
        whole, partial = sums[..., 1 : 1 + len(self.member)], sums[..., 1 + len(self.member) :]
        return np.asarray(whole + p * (partial / (p @ self.covers.T + _TINY) @ self.covers))

    def log_evidence(self, sums: Array) -> float:
        """Return the log marginal likelihood of one component, given sums as (feature,)."""
        alpha = self.concentration
        item_alpha = alpha * self.member.sum(axis=0)
        of_items = gammaln(item_alpha) - gammaln(item_alpha + sums[1:] @ self.member)
        return float((gammaln(alpha + sums[1:]) - gammaln(alpha)).sum() + of_items.sum())

    def of_logs(self, logs: Array) -> Raw:
        """Return the log odds, given the logs of numbers in proportion to the probabilities."""
        first = logs[..., ~self.is_free] @ self.member.T
        return {"log_odds": (logs - first)[..., self.is_free]}
