"""Hidden Markov models with normal emissions."""

import dataclasses
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import pandas as pd

from slt_stan import arguments, theory
from slt_stan.core import Array
from slt_stan.dataset import Data, Dataset, require_same_rows
from slt_stan.models import data_keys, normal_parts, protocol, slips, twinned
from slt_stan.models.batch.markov import Markov
from slt_stan.models.normal_parts import LEARNED, Components, NoisePrior
from slt_stan.models.protocol import OBSERVATION, Arrays, PerColumn, Problem, Variable
from slt_stan.results import InputError

MAX_STATES, MAX_STEPS = 20, 100_000
_ONE_SEQUENCE = (
    "The steps of one sequence depend on each other, so none can be left out or scored alone: "
    "WAIC, LOO, ν and the Bayes and Gibbs errors have no meaning here. Use the free energy or "
    "WBIC. With several sequences they are taken over whole sequences."
)


@dataclass(frozen=True)
class HiddenMarkov(twinned.Twinned):
    """A Markov chain of hidden `states`, each with its own normal distribution.

    The data are `y`, (n) or (n, D), in order of time. For several sequences, `sequence` (n) says
    which one each row belongs to. n is the number of rows.

    variance: "separate" for each state, or "shared" by all.
    noise_sd: makes the variance known; one number, or one for each column.
    concentration: of the Dirichlet priors on the first state and on the moves from each state.
    mean_prior: (mean, sd) of a normal prior on each state's mean.
    noise_prior: (shape, scale) of an inverse-gamma prior on each unknown variance. By default that
        scale is learned.
    """

    states: int
    _: KW_ONLY
    variance: str = "separate"
    noise_sd: PerColumn | None = None
    concentration: float = 1.0
    mean_prior: tuple[PerColumn, PerColumn] | None = None
    noise_prior: NoisePrior = None

    collapse_remedy = 'Use fewer states, variance="shared", or WBIC or the free energy.'

    def __post_init__(self) -> None:
        protocol.store(self, states=arguments.whole("states", self.states, 1, MAX_STATES))
        normal_parts.check_settings(self)

    @data_keys.reads("y", "sequence")
    def bind(self, data: Dataset) -> Problem:
        codes, order, firsts = _sequences(data)
        twinned.require_size(self.n_parameters(data), "Use fewer columns or states.")
        parts, n = Components.of(self, data, self.noise_prior or LEARNED), len(codes)

        def twin_of(values: Array, order: Array, firsts: Array) -> Markov:
            rows = dataclasses.replace(parts.rows(values[order]), of_observation=order.argsort())
            return Markov(self.states, parts.normal, rows, self.concentration, firsts)

        def parameters(fitted: Arrays) -> dict[str, Array]:
            return {k: fitted[k] for k in ("initial", "transition")} | parts.parameters(fitted)

        def log_lik(fitted: Arrays, seed: int, new_data: Dataset | None) -> Iterator[Array]:
            (values,) = protocol.values_of(new_data, parts.y)
            scored = twin if new_data is None else twin_of(values, *_sequences(new_data)[1:])
            return iter([scored.log_liks(twin.layout.unconstrained(parameters(fitted)))])

        twin, is_alone = twin_of(parts.y.values, order, firsts), len(firsts) == 1
        stan_data = parts.stan_data(parts.y.values[order]) | {
            "S": len(firsts),
            "first": np.r_[firsts, n] + 1,
            "concentration": self.concentration,
        }
        return Problem(
            n=n,
            observed={"y": Variable((OBSERVATION, "column"), parts.y.values)},
            covariates={} if is_alone else {"sequence": Variable((OBSERVATION,), codes)},
            coords={"column": parts.y.columns},
            program=twinned.program("hidden_markov.stan", stan_data, twin, n * parts.log_jacobian),
            twin=twin,
            prefers_populations=True,
            parameters=parameters,
            posterior=lambda output: {
                "initial": Variable(("component",), output["initial"]),
                "transition": Variable(("component", "next_component"), output["transition"]),
                **parts.variables(output),
            },
            log_lik=None if is_alone else log_lik,
            why_no_log_lik=_ONE_SEQUENCE,
            n_terms=len(firsts),
            values_per_draw=self.states * (1 + self.states + 2 * parts.y.width),
            **slips.of_measurements(data),
        )

    def learning_coefficient(self, data: Dataset, true_size: int) -> theory.LearningCoefficient:
        width = data.tables("y")[0].width
        return theory.hidden_markov(
            self.states,
            true_size,
            own=width * (1 + (self.variance == "separate")),
            shared=width * (self.variance == "shared"),
            concentration=self.concentration,
        )

    def n_parameters(self, data: Dataset) -> int:
        """Without the first state's probabilities, about which longer sequences say no more."""
        return int(2 * self.learning_coefficient(data, self.states).value)

    def _simulated(self, fitted: Arrays, data: Dataset, rng: np.random.Generator) -> Data:
        codes, order, firsts = _sequences(data)
        path = _path(fitted["initial"], fitted["transition"], len(codes), firsts, rng)
        return {
            "y": normal_parts.emitted(fitted, path, self.noise_sd, rng),
            "sequence": codes[order],
        }


def _sequences(data: Dataset) -> tuple[Array, Array, Array]:
    """Each row's sequence; the order that brings each sequence together; where each then begins."""
    given = data.get("y")
    if (
        isinstance(given, list | tuple)
        and len(given)
        and np.ndim(given[0])
        and (
            len({len(part) for part in given}) > 1
            or np.ndim(given[0]) > 1
            or len(given[0]) > len(given)
        )
    ):
        raise InputError(
            "y seems to be a list of sequences. Join them end to end, and say which one each row "
            'belongs to: {"y": numpy.concatenate(parts), "sequence": labels}.'
        )
    n = len(data.tables("y")[0].values)
    if n > MAX_STEPS:
        raise InputError(f"y has {n} rows, and HiddenMarkov takes at most {MAX_STEPS}.")
    labels = np.asarray(data.get("sequence", np.zeros(n)))
    if labels.shape not in ((n,), (n, 1)):
        raise InputError(f"sequence must hold a label for each of the {n} rows of y.")
    require_same_rows("y", given, "sequence", data.get("sequence"))
    codes, _ = pd.factorize(labels.ravel())
    if codes.min() < 0:
        raise InputError(f"sequence is missing in row {codes.argmin()} (counting from 0).")
    if codes.max() + 1 == n:
        raise InputError(
            "Every row is a sequence of its own, so there is no transition to learn from. "
            "sequence must say which series a row is in, not when it was seen."
        )
    order = np.argsort(codes, kind="stable")
    return codes, order, np.flatnonzero(np.diff(codes[order], prepend=-1))


def _path(
    initial: Array, transition: Array, n: int, firsts: Array, rng: np.random.Generator
) -> Array:
    edges = np.vstack([transition, initial]).cumsum(axis=1)[:, :-1]
    following = (rng.uniform(size=(n, 1, 1)) > edges).sum(axis=2)  # from each state, and from none
    following[firsts] = following[firsts, -1:]
    states = [-1]
    for row in following.tolist():
        states.append(row[states[-1]])
    return np.array(states[1:])


class HiddenMarkovTruth:
    """`transition` is (from, to); `means` is (states) or (states, D); `sds` is one number or has
    that shape. The first state is any with equal chance.

    sequences: how many the n steps are shared among. There is one true log density for each.
    """

    def __init__(self, transition: Any, means: Any, sds: Any = 1.0, *, sequences: int = 1) -> None:
        self.transition = twinned.checked_shares("transition", transition, 2)
        if len(self.transition) != self.transition.shape[1]:
            raise InputError("transition must be square.")
        self.means, self.sds = normal_parts.checked_emissions(len(self.transition), means, sds)
        self.sequences = arguments.whole("sequences", sequences, 1)

    @property
    def size(self) -> int:
        return len(self.transition)

    def simulate(self, n: int, seed: protocol.Seed = None) -> protocol.Simulation:
        rng = protocol.generator_for(n, self.means.size + self.transition.size, seed)
        sequence = np.arange(arguments.whole("n", n, self.sequences)) * self.sequences // n
        firsts = np.flatnonzero(np.diff(sequence, prepend=-1))
        initial = np.full(len(self.means), 1 / len(self.means))
        path = _path(initial, self.transition, n, firsts, rng)
        y = normal_parts.emitted({"mean": self.means, "noise_sd": self.sds}, path, None, rng)
        each = protocol.normal_log_density(y[:, None] - self.means, self.sds).sum(axis=2)
        totals, largest = np.zeros(self.sequences), each.max(axis=1)
        for k, steps in enumerate(np.split(np.exp(each - largest[:, None]), firsts[1:])):
            ahead = initial
            for density in steps:
                totals[k] += np.log(total := ahead @ density)
                ahead = ahead * density @ self.transition / total
        data = {"y": y, "sequence": sequence} if self.sequences > 1 else {"y": y}
        return protocol.Simulation(data, totals + np.add.reduceat(largest, firsts))
