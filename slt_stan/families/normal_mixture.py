"""Mixtures of normal distributions."""

import dataclasses
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from scipy import special

from slt_stan import arguments, theory
from slt_stan.dataset import Dataset
from slt_stan.doubts import Code, Doubt
from slt_stan.engines.source import load_packaged
from slt_stan.families import covariates, zero_weights
from slt_stan.families.base import draw_labels, require_size
from slt_stan.families.composed import COVARIATE_SD, ClassesPosterior, Composed
from slt_stan.families.items import measurements
from slt_stan.families.items.columns import NORMAL
from slt_stan.families.items.measurements import LEARNED, NoisePrior
from slt_stan.families.protocol import CLEAR_LEAD
from slt_stan.families.settings import PerColumn, checked_array, per_column, store
from slt_stan.families.simulation import Seed, Simulation, generator_for
from slt_stan.posterior.tempered import TemperedProgram
from slt_stan.results import InputError

_MOST_CHECKED_COLUMNS = 20  # for correlations, since a full covariance grows with their square
_COLLINEAR = 1e-10  # an eigenvalue of the correlations that is taken for a rounded 0


@dataclass(frozen=True)
class NormalMixture(Composed):
    """A mixture of `components` normal distributions.

    The data are `y`, (n) or (n, D). A missing value is integrated out. `weights` (n) count people,
    and `covariates` predict their components.

    covariance: "full" lets the columns be correlated within a component, and "diagonal" does not.
        The default is "full", unless `noise_sd` is given.
    variance: "separate" for each component, or "shared" by all.
    noise_sd: makes the variance known; one number, or one for each column.
    concentration: of the symmetric Dirichlet prior on the weights.
    mean_prior: (mean, sd) of a normal prior on each component's mean.
    noise_prior: (shape, scale) of an inverse-gamma prior on each unknown variance. The default,
        "learned", takes that scale from the components themselves, and "fixed" from all the data.
    covariate_sd: of the normal prior on a log odds ratio, for one sd of a covariate.
    """

    components: int
    _: KW_ONLY
    covariance: str | None = None
    variance: str = "separate"
    noise_sd: PerColumn | None = None
    concentration: float = 1.0
    mean_prior: tuple[PerColumn, PerColumn] | None = None
    noise_prior: NoisePrior = None
    covariate_sd: float = COVARIATE_SD

    usual_kind = NORMAL
    collapse_remedy = 'Use fewer components, variance="shared", or WBIC or the free energy.'

    def __post_init__(self) -> None:
        self._check_settings()
        is_known = self.variance == "known"
        if self.covariance is None:
            store(self, covariance="diagonal" if is_known else "full")
        if self.noise_prior is None and not is_known:
            store(self, noise_prior=LEARNED)
        arguments.one_of("covariance", self.covariance, ("diagonal", "full"))
        if self.covariance == "full" and self.variance == "known":
            raise InputError('noise_sd makes the covariance diagonal. Leave out covariance="full".')

    def _require_size(self, data: Dataset) -> None:
        if self.covariance == "full" and data.tables("y", allow_missing=True)[0].width > 1:
            remedy = 'Use fewer columns or components, or covariance="diagonal".'
            require_size(self.n_parameters(data), remedy)
            _require_full_rank(data)

    def _bind(self, data: Dataset) -> ClassesPosterior:
        posterior = super()._bind(data)
        is_learned = posterior.program.data["is_learned"]
        is_full = self.covariance == "full"
        prefers_numpy = bool(is_learned or is_full or not self._is_simple(posterior))
        return dataclasses.replace(posterior, prefers_numpy=prefers_numpy)

    def make_likelihood_program(self, posterior: ClassesPosterior) -> TemperedProgram | None:
        if not self._is_simple(posterior):
            return None
        (y,) = zero_weights.drop(posterior.data).tables("y", allow_missing=True)
        known_sd = per_column("noise_sd", self.noise_sd or y.values.std(axis=0), y)
        sizes = {name: posterior.program.data[name] for name in ("D", "K", "n_variances")}
        return TemperedProgram(
            load_packaged("normal_mixture_likelihood.stan"),
            sizes | {"n": len(y.values), "y": y.values, "known_sd": known_sd},
            smooth_dimension=self.n_parameters(posterior.data),
        )

    def _is_simple(self, posterior: ClassesPosterior) -> bool:
        """Tell whether it has no correlations, weights, covariates or missing values."""
        people = zero_weights.drop(posterior.data)
        has_missing = np.isnan(people.tables("y", allow_missing=True)[0].values).any()
        has_more = (self._weights(people) != 1).any() or covariates.KEY in people or has_missing
        return not (posterior.program.data["is_full"] or has_more)

    def learning_coefficient(
        self, data: Dataset, true_size: int, *, sharp: bool = False
    ) -> theory.LearningCoefficient:
        return self._bound_coefficient(data, true_size, sharp)

    def conflict(self, data: Dataset, larger: Sequence[int], seed: int) -> list[Doubt]:
        if self.variance == "known" or (self.noise_prior == LEARNED and self.covariance == "full"):
            return []
        data = zero_weights.drop(data)
        robust = dataclasses.replace(self, noise_prior=LEARNED, mean_prior=None)
        to_beat = robust.rough_bic(data, seed) - CLEAR_LEAD
        doubts = []
        if self.noise_prior != LEARNED:
            doubts += _doubt_narrow_components(robust, data, larger, seed, to_beat)
            if self.size > 1 and self.rough_bic(data, seed) < to_beat:
                doubts.append(
                    Doubt(
                        Code.UNSUITED_PRIOR,
                        "Some components sit on tied values, where a density gains without limit, "
                        'so there may be too many. Pass noise_prior="learned", which allows for '
                        "rounding.",
                    )
                )
        width = data.tables("y", allow_missing=True)[0].width
        if self.covariance == "diagonal" and self.size > 1 and 1 < width <= _MOST_CHECKED_COLUMNS:
            doubts += _doubt_correlations(robust, data, seed, to_beat)
        return doubts


def _doubt_narrow_components(
    robust: NormalMixture, data: Dataset, larger: Sequence[int], seed: int, to_beat: float
) -> list[Doubt]:
    """Return a doubt if, under the prior of `robust`, one of the next two sizes beats this BIC."""
    for size in sorted(larger)[:2]:
        if robust.resized(size).rough_bic(data, seed) < to_beat:
            return [
                Doubt(
                    Code.UNSUITED_PRIOR,
                    f"Size {size} fits these data far better, with components that are narrower "
                    "than the prior on their variances allows, as when clusters lie far apart or a "
                    'value is wild. Pass noise_prior="learned".',
                )
            ]
    return []


def _doubt_correlations(
    robust: NormalMixture, data: Dataset, seed: int, to_beat: float
) -> list[Doubt]:
    """Return a doubt if fewer components than `robust` has beat this BIC with full covariances."""
    if not _has_full_rank(data):
        return []
    for size in range(1, robust.size):
        full = dataclasses.replace(robust, components=size, covariance="full")
        try:
            full.bind(data)
        except InputError:  # too many parameters, or patterns of missing values
            break
        if full.rough_bic(data, seed) < to_beat:
            return [
                Doubt(
                    Code.UNSUITED_FORM,
                    "The columns are correlated within the clusters, and diagonal "
                    "components must split them to follow that: with full covariances, "
                    f'size {size} fits far better. Pass covariance="full".',
                )
            ]
    return []


def _has_full_rank(data: Dataset) -> bool:
    """Tell whether the complete rows have full rank, or are too few to show that they lack it."""
    (y,) = data.tables("y", allow_missing=True)
    y.require_values(in_rows=False)
    y.require_variation()
    complete = y.values[~np.isnan(y.values).any(axis=1)]
    if len(complete) < len(y.values) and len(y.values) > y.width:
        are_too_few = len(complete) <= 2 * y.width or not np.ptp(complete, axis=0).all()
        if are_too_few:
            return True

    def test_rank() -> bool:
        if len(complete) < 2:
            return False
        return bool(np.linalg.eigvalsh(np.corrcoef(complete.T))[0] > _COLLINEAR)

    return data.remember("full rank", test_rank)


def _require_full_rank(data: Dataset) -> None:
    if not _has_full_rank(data):
        raise InputError(
            "A column of y is fixed by the others, as a total is, or the columns outnumber the "
            "rows. No full covariance fits that: leave the redundant columns out, or pass "
            'covariance="diagonal".'
        )


class NormalMixtureTruth:
    """A normal mixture to simulate from, whose components have these `weights`.

    means: (components) or (components, D).
    sds: one number, or an array shaped like the means.
    correlations: a (D, D) matrix, or one for each component. By default there are none.
    """

    def __init__(
        self, weights: Any, means: Any, sds: Any = 1.0, *, correlations: Any = None
    ) -> None:
        self.weights = checked_array("weights", weights, 1)
        if (self.weights <= 0).any() or not np.isclose(self.weights.sum(), 1):
            raise InputError(f"weights must be positive and add up to 1; got {self.weights}.")
        self.means, self.sds = measurements.checked_emissions(len(self.weights), means, sds)
        shape = (*self.means.shape, self.means.shape[1])
        given = np.eye(shape[2]) if correlations is None else correlations
        given = checked_array("correlations", given, 3 if np.ndim(given) > 2 else 2)
        if not (
            given.shape in (shape, shape[1:])
            and np.allclose(given, given.mT)
            and np.allclose(np.diagonal(given, axis1=-2, axis2=-1), 1)
            and np.linalg.eigvalsh(given).min() > 0
        ):
            raise InputError(
                f"correlations must have the shape {shape[1:]} or {shape}, and be symmetric and "
                "positive definite, with ones on the diagonal."
            )
        self.correlations = np.broadcast_to(given, shape)

    @property
    def size(self) -> int:
        """The number of distinct components."""
        correlations = self.correlations.reshape(len(self.sds), -1)
        return len(np.unique(np.hstack([self.means, self.sds, correlations]), axis=0))

    def simulate(self, n: int, seed: Seed = None) -> Simulation:
        """Return n observations, with the true log density of each."""
        rng = generator_for(n, self.means.size, seed)
        fitted = {"mean": self.means, "noise_sd": self.sds, "correlation": self.correlations}
        y = measurements.draw_measurements(fitted, draw_labels(self.weights, n, rng), None, rng)
        each = measurements.compute_true_log_densities(y, self.means, self.sds, self.correlations)
        return Simulation({"y": y}, special.logsumexp(each, axis=1, b=self.weights))
