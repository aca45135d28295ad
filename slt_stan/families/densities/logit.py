"""Covariates that predict each observation's component, by a multinomial logit.

The log odds are linear in the covariates, which thus enter the joint density as one more item does.
The sum of the odds, by which that must be divided, is a mixture of that item alone.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from slt_stan.core import BLOCK_VALUES, Array
from slt_stan.families.densities import priors
from slt_stan.families.densities.base import blocks
from slt_stan.families.densities.emissions import Backward, Joint
from slt_stan.families.densities.layout import Field, Raw
from slt_stan.families.densities.mixture import Mixture
from slt_stan.families.densities.rows import Rows, distinct


@dataclass(frozen=True)
class Coefficients:
    """The covariates' coefficients, as an `Emission` whose features are 1 and the covariates.

    A covariate's coefficients add up to zero over the components.
    """

    components: int
    width: int
    sd: float  # of the normal prior on each orthonormal contrast

    @property
    def fields(self) -> Sequence[Field]:
        return [Field("contrast", (self.components, self.width), "centred", 1)]

    @property
    def n_features(self) -> int:
        return 1 + self.width

    def prior(self, raw: Raw) -> tuple[Array, Raw]:
        value, gradient = priors.normal(raw["contrast"], 0, self.sd)
        of_means = self.width * math.log(math.sqrt(2 * math.pi) * self.sd)  # which are not free
        return value + of_means, {"contrast": gradient}

    def draw(self, count: int, rng: np.random.Generator) -> Raw:
        return {"contrast": rng.normal(0, self.sd, (count, self.components, self.width))}

    def slopes(self, raw: Raw) -> tuple[Array, Backward]:
        slopes = np.concatenate([0 * raw["contrast"][..., :1], raw["contrast"]], axis=2)
        return slopes, lambda sums: {"contrast": sums[..., 1:]}

    def fit_roughly(self, sums: Array) -> Raw:
        """Return zeros, since EM finds the components without the coefficients."""
        return {"contrast": 0 * sums[..., 1:]}

    def maximise(self, raw: Raw, sums: Array) -> Raw:
        return {}  # they move with the weights

    def gibbs_step(self, raw: Raw, sums: Array, rng: np.random.Generator) -> Raw:
        return {}  # they move with the weights


class Logit(Mixture):
    """A mixture whose weights depend on covariates. Its emission ends with the `Coefficients`."""

    def __init__(self, components: int, emission: Joint, rows: Rows, concentration: float) -> None:
        super().__init__(components, emission, rows, concentration)
        last = emission.parts[-1]
        assert isinstance(last, Coefficients)
        self._coefficients = last
        x, counts, of_row = distinct(rows.features[:, -last.n_features :], rows.counts)
        covariate_rows = Rows(x, x, counts, 0 * counts, of_row[rows.of_observation], rows.weights)
        self._odds = Mixture(components, Joint([last]), covariate_rows, concentration)

    def mean_shares(self, weight: Array, coefficients: Array) -> Array:
        """Return the components' probabilities, averaged over the observations.

        They and `weight` are (point, component), and `coefficients` is (point, component,
        covariate).
        """
        x, counts = self._odds.rows.features[:, 1:], self._odds.rows.counts
        parts = blocks(len(weight), self._odds.shareable_values, BLOCK_VALUES)
        logits = (np.log(weight[some, :, None]) + coefficients[some] @ x.T for some in parts)
        return np.vstack([softmax(each, axis=1) @ counts / counts.sum() for each in logits])

    def weigh_emptiness(self, positions: Array) -> None:
        """Return None, since an empty component's coefficients still shift the others' shares."""

    def _pointwise_log_liks(self, raw: Raw) -> Iterator[Array]:
        return map(
            np.subtract, super()._pointwise_log_liks(raw), self._odds._pointwise_log_liks(raw)
        )

    def _likelihood(self, raw: Raw) -> tuple[Array, Raw]:
        total, gradient = super()._likelihood(raw)
        log_normaliser, by_odds = self._odds._likelihood(raw)
        changed = {name: gradient[name] - values for name, values in by_odds.items()}
        return total - log_normaliser, gradient | changed

    def _maximise_membership(self, raw: Raw, sums: Array, counts: Raw) -> Raw:
        """Take Böhning's step (1992, Ann. Inst. Statist. Math. 44), which never loses."""
        rows = self._odds.rows
        expected = self._odds._e_step(raw, self._coefficients.slopes(raw)[0])[1]
        gradient = sums[..., -self._coefficients.n_features :] - expected
        step = 2 * gradient @ np.linalg.inv(rows.features.T * rows.counts @ rows.features)
        return {"weight": raw["weight"] + step[..., 0], "contrast": raw["contrast"] + step[..., 1:]}

    def _log_normaliser(self, raw: Raw) -> Array | float:
        return self._odds._log_lik(raw)

    def _gibbs_step(self, raw: Raw, sums: Array, counts: Raw, rng: np.random.Generator) -> Raw:
        covariate_sums = sums[..., -self._coefficients.n_features :]
        parts = [
            self._move_coefficients(
                priors.log_shares(raw["weight"][some]),
                raw["contrast"][some],
                covariate_sums[some],
                rng,
            )
            for some in blocks(len(covariate_sums), self._odds.shareable_values, BLOCK_VALUES)
        ]
        weight, contrast = map(np.concatenate, zip(*parts, strict=True))
        return {"weight": weight, "contrast": contrast}

    def _move_coefficients(
        self, log_weight: Array, b: Array, sums: Array, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        """Return the log weights and the coefficients `b` after a Markov step.

        A gamma variable for each row's sum of odds makes the components independent (Caron and
        Doucet 2012). Each one's coefficients then take a step that is proposed by Newton's method,
        with its weight integrated out.
        `log_weight` is (point, component), `b` is (point, component, covariate), and `sums` is
        (point, component, 1 + covariate).
        """
        count, size, width = b.shape
        sd, alpha = self._coefficients.sd, self._concentration
        x, people = self._odds.rows.features[:, 1:], self._odds.rows.counts
        # What all components share is not in the model, and comes from its prior.
        b = b + rng.normal(0, sd / math.sqrt(size), (count, 1, width))
        log_weight = log_weight + priors.log_gamma_draws(size * alpha, (count, 1), rng)
        log_u = np.log(rng.standard_gamma(people, (count, len(x))))
        log_u -= _log_sum_exp(log_weight[..., None] + b @ x.T, 1)[:, 0]
        # The weight's own prior acts as one more row, at the covariates' means.
        x = np.vstack([x, 0 * x[0]])
        log_u = np.c_[log_u, np.zeros(count)][:, None]
        products = (x[:, None] * x[..., None]).reshape(len(x), -1)
        shape = alpha + sums[..., :1]
        pace = np.minimum(100 ** rng.uniform(-1, 1, shape.shape), 1)  # short steps serve far out

        def propose_from(b: Array) -> tuple[Array, Array, Array, Array]:
            """Return the log density, the proposal's mean and root precision, and the log rate."""
            logs = log_u + b @ x.T
            log_rate = _log_sum_exp(logs, 2)
            shares = np.exp(logs - log_rate)
            mean = shares @ x
            second = (shares @ products).reshape(*b.shape, width)
            spread = shape[..., None] * (second - mean[..., None] * mean[..., None, :])
            precision = np.nan_to_num(spread) + np.eye(width) / sd**2
            slope = sums[..., 1:] - shape * mean - b / sd**2
            aim = b + pace * np.linalg.solve(precision, slope[..., None])[..., 0]
            log_density = np.vecdot(b, sums[..., 1:] - b / (2 * sd**2)) - (shape * log_rate)[..., 0]
            root = np.linalg.cholesky(precision / (pace * (2 - pace))[..., None])
            return log_density, aim, root, log_rate

        log_density, aim, root, log_rate = propose_from(b)
        noise = rng.standard_normal(b.shape)
        new = aim + np.linalg.solve(root.mT, noise[..., None])[..., 0]
        new_log_density, new_aim, new_root, new_log_rate = propose_from(new)
        back = ((b - new_aim)[..., None, :] @ new_root)[..., 0, :]
        volume = np.log(np.diagonal(new_root, 0, 2, 3) / np.diagonal(root, 0, 2, 3)).sum(axis=2)
        log_ratio = new_log_density - log_density + volume + (noise**2 - back**2).sum(axis=2) / 2
        is_taken = (log_ratio > -rng.exponential(size=log_ratio.shape))[..., None]
        log_rate = np.where(is_taken, new_log_rate, log_rate)
        log_weight = priors.log_gamma_draws(shape, shape.shape, rng) - log_rate
        return log_weight[..., 0], np.where(is_taken, new, b)


def _log_sum_exp(logs: Array, axis: int) -> Array:
    """Return the log of the sum of exponentials along an axis, which is kept with length 1."""
    largest = logs.max(axis=axis, keepdims=True)
    return np.asarray(largest + np.log(np.exp(logs - largest).sum(axis=axis, keepdims=True)))
