"""Hidden Markov models."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from slt_stan import arguments, theory
from slt_stan.core import Array
from slt_stan.dataset import Dataset
from slt_stan.families import sequences, zero_weights
from slt_stan.families.base import checked_shares
from slt_stan.families.composed import ClassesPosterior, Composed
from slt_stan.families.items import joins, measurements, transforms
from slt_stan.families.items.columns import NORMAL, Kinds
from slt_stan.families.items.measurements import NoisePrior
from slt_stan.families.settings import PerColumn
from slt_stan.families.simulation import Seed, Simulation, generator_for
from slt_stan.results import InputError

MAX_STATES = 20


@dataclass(frozen=True)
class HiddenMarkov(Composed):
    """A Markov chain of hidden `states`, in each of which the columns are normal.

    The data are `y`, (n) or (n, D), in order of time. For several sequences, `sequence` (n) says
    which one each row belongs to. n is the number of rows that hold a value: a gap is integrated
    out. `weights` (n) count the people who share a sequence.

    covariance: "full" lets the normal columns be correlated within a state. The default is
        "diagonal".
    variance: "separate" for each state, or "shared" by all.
    noise_sd: makes the variance known; one number, or one for each column.
    concentration: of the Dirichlet priors on the first state and on the moves from each state.
    mean_prior: (mean, sd) of a normal prior on each state's mean.
    noise_prior: (shape, scale) of an inverse-gamma prior on each unknown variance. By default that
        scale is learned.
    kinds: columns that are not normal, as in {"mood": "categorical", "visits": "poisson"}.
    answer_concentration, joined, rate_prior: of those, as for `LatentClass` and `PoissonMixture`.
    transform: of the normal columns, as for `NormalMixture`.
    """

    states: int
    _: KW_ONLY
    covariance: str = "diagonal"
    variance: str = "separate"
    noise_sd: PerColumn | None = None
    concentration: float = 1.0
    mean_prior: tuple[PerColumn, PerColumn] | None = None
    noise_prior: NoisePrior = None
    kinds: Kinds = None
    answer_concentration: float = 1.0
    rate_prior: tuple[PerColumn, PerColumn] | None = None
    joined: joins.Setting = None
    transform: transforms.Setting = None

    usual_kind = NORMAL
    membership_keys = ("sequence",)
    collapse_remedy = 'Use fewer states, variance="shared", or WBIC or the free energy.'

    def __post_init__(self) -> None:
        self._check_settings(MAX_STATES)

    def _bind(self, data: Dataset) -> ClassesPosterior:
        sequences.require_joined(data)
        return super()._bind(data)

    def _bound_coefficient(
        self, data: Dataset, true_size: int, sharp: bool = False
    ) -> theory.LearningCoefficient:
        """Return the bound on λ, in which the first state counts if there are several sequences.

        One sequence shows one first state however long it is, so there its probabilities add no
        multiple of log n.
        """
        per_state, shared = self._count_item_parameters(data)
        has_several = data.remember(
            "several sequences", lambda: len(self.membership(data).firsts) > 1
        )
        return theory.hidden_markov(
            self.states,
            true_size,
            own=per_state,
            shared=shared,
            concentration=self.concentration,
            initial=has_several,
        )

    def membership(self, data: Dataset) -> sequences.MarkovChain:
        return sequences.MarkovChain.of(self, zero_weights.drop(data), self._weights(data))


class HiddenMarkovTruth:
    """A hidden Markov model with normal emissions, to simulate from.

    All first states are equally likely.

    transition: probabilities, as (from, to).
    means: (states) or (states, D).
    sds: one number, or an array shaped like the means.
    sequences: how many the n steps are shared among. There is one true log density for each.
    """

    def __init__(self, transition: Any, means: Any, sds: Any = 1.0, *, sequences: int = 1) -> None:
        self.transition = checked_shares("transition", transition, 2)
        if len(self.transition) != self.transition.shape[1]:
            raise InputError("transition must be square.")
        self.means, self.sds = measurements.checked_emissions(len(self.transition), means, sds)
        self.sequences = arguments.whole("sequences", sequences, 1)

    @property
    def size(self) -> int:
        """The number of states."""
        return len(self.transition)

    def simulate(self, n: int, seed: Seed = None) -> Simulation:
        """Return n steps, with the true log density of each sequence."""
        rng = generator_for(n, self.means.size + self.transition.size, seed)
        sequence = np.arange(arguments.whole("n", n, self.sequences)) * self.sequences // n
        firsts = np.flatnonzero(np.diff(sequence, prepend=-1))
        initial = np.full(len(self.means), 1 / len(self.means))
        path = sequences.draw_path(initial, self.transition, n, firsts, rng)
        y = measurements.draw_measurements(
            {"mean": self.means, "noise_sd": self.sds}, path, None, rng
        )
        log_densities = measurements.compute_true_log_densities(y, self.means, self.sds)
        data = {"y": y, "sequence": sequence} if self.sequences > 1 else {"y": y}
        return Simulation(data, self._run_forward(log_densities, initial, firsts))

    def _run_forward(self, log_densities: Array, initial: Array, firsts: Array) -> Array:
        """Return each sequence's log likelihood, given the log densities as (row, state).

        `Markov` has the same recursion for many points at once, which is slower on one sequence.
        """
        largest = log_densities.max(axis=1)
        relative = np.exp(log_densities - largest[:, None], order="C")
        totals = np.add.reduceat(largest, firsts)
        for k, steps in enumerate(np.split(relative, firsts[1:])):
            ahead = initial  # the states' probabilities, given the steps before
            for density in steps:
                scale = ahead @ density
                totals[k] += np.log(scale)
                ahead = ahead * density @ self.transition / scale
        return np.asarray(totals)
