"""Latent classes behind categorical items."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from slt_stan import arguments, resources, theory
from slt_stan.core import Array
from slt_stan.dataset import Data, Dataset
from slt_stan.models import data_keys, protocol, twinned
from slt_stan.models.answers import LEVELS, Answers
from slt_stan.models.batch import latent
from slt_stan.models.batch.emissions import Categorical
from slt_stan.models.protocol import OBSERVATION, Arrays, Problem, Variable
from slt_stan.results import InputError


@dataclass(frozen=True)
class LatentClass(twinned.Twinned):
    """Each person belongs to one of `classes`, within which the items are independent.

    The data are `y` (n, items): whole numbers, text or pandas categories. A missing answer is taken
    to be missing at random, and is integrated out.

    concentration: of the symmetric Dirichlet prior on the classes' weights.
    answer_concentration: of that on the probabilities of an item's answers, in each class.
    """

    classes: int
    _: KW_ONLY
    concentration: float = 1.0
    answer_concentration: float = 1.0

    def __post_init__(self) -> None:
        protocol.store(
            self,
            classes=arguments.whole("classes", self.classes, 1, twinned.MAX_COMPONENTS),
            concentration=arguments.positive("concentration", self.concentration),
            answer_concentration=arguments.positive(
                "answer_concentration", self.answer_concentration
            ),
        )

    @data_keys.reads("y", private=[LEVELS])
    def bind(self, data: Dataset) -> Problem:
        answers, sizes = Answers.of(data), _sizes(data)
        twinned.require_size(self.n_parameters(data), "Use fewer items, answers or classes.")
        rows = data.remember(LatentClass, lambda: _rows(answers.codes.values, sizes))
        member = np.repeat(np.eye(len(sizes)), sizes, axis=0)
        emission = Categorical(self.classes, member, self.answer_concentration)
        twin = latent.Mixture(self.classes, emission, rows, self.concentration)
        stan_data = {
            "R": len(rows.counts),
            "J": len(sizes),
            "A": len(member),
            "K": self.classes,
            "member": member,
            "later": np.flatnonzero(emission.is_free) + 1,
            "given": rows.features[:, 1:].T,
            "repeats": rows.counts,
            "concentration": self.concentration,
            "answer_concentration": self.answer_concentration,
        }

        def posterior(output: Arrays) -> dict[str, Variable]:
            log_p = emission.log_probabilities(np.concatenate(output["log_odds"]))
            probability = np.exp(log_p).reshape(*output["weight"].shape, -1)
            return {
                "weight": Variable(("component",), output["weight"]),
                "probability": Variable(("component", "answer"), probability),
            }

        def parameters(fitted: Arrays) -> dict[str, Array]:
            logs = np.log(np.maximum(fitted["probability"], 1e-300))
            return {"weight": fitted["weight"], **emission.of_logs(logs)}

        items, doubts = answers.codes.columns, data.remember("doubts", answers.doubts)
        names = [f"{k}: {v}" for k, own in zip(items, answers.levels, strict=True) for v in own]
        return Problem(
            n=len(rows.of_observation),
            observed={"y": Variable((OBSERVATION, "item"), data.remember(LEVELS, answers.stored))},
            covariates={},
            coords={"item": items, "answer": names},
            program=twinned.program("latent_class.stan", stan_data, twin),
            twin=twin,
            prefers_populations=True,
            parameters=parameters,
            posterior=posterior,
            log_lik=twinned.pointwise(
                twin, parameters, lambda new: _rows(answers.like(new), sizes)
            ),
            values_per_draw=self.classes * (1 + 2 * len(member)),
            resolved_settings={"other_data": {LEVELS: answers.levels}},
            is_discrete=True,
            warnings=doubts,
            evidence_warnings=doubts,
        )

    def learning_coefficient(self, data: Dataset, true_size: int) -> theory.LearningCoefficient:
        return theory.latent_class(
            _sizes(data), self.classes, true_size, concentration=self.concentration
        )

    def n_parameters(self, data: Dataset) -> int:
        sizes = _sizes(data)
        return self.classes * (1 + sum(sizes) - len(sizes)) - 1

    def is_saturated(self, data: Dataset) -> bool:
        return self.n_parameters(data) >= math.prod(_sizes(data)) - 1 and len(_sizes(data)) < 4

    def _simulated(self, fitted: Arrays, data: Dataset, rng: np.random.Generator) -> Data:
        codes, sizes = Answers.of(data).codes.values, _sizes(data)
        tables = np.split(fitted["probability"], np.cumsum(sizes)[:-1], axis=1)
        drawn = _answered(twinned.drawn_labels(fitted["weight"], len(codes), rng), tables, rng)
        return {"y": _as_categories(np.where(codes < 0, -1, drawn), sizes)}


def _sizes(data: Dataset) -> list[int]:
    return [len(own) for own in Answers.of(data).levels]


def _rows(codes: Array, sizes: Sequence[int]) -> latent.Rows:
    patterns, counts, of_observation = latent.distinct(codes)
    resources.require_memory(4 * len(patterns) * sum(sizes), "These answers", "Use fewer rows.")
    flags = [item[:, None] == np.arange(size) for item, size in zip(patterns.T, sizes, strict=True)]
    features = np.column_stack([np.ones(len(patterns)), *flags])
    return latent.Rows(features, features[:, 1:], counts, np.zeros(len(counts)), of_observation)


def _answered(labels: Array, tables: Sequence[Array], rng: np.random.Generator) -> Array:
    marks = rng.uniform(size=(len(tables), len(labels), 1))
    edges = (table.cumsum(axis=1)[labels, :-1] for table in tables)
    return np.column_stack([(m > e).sum(axis=1) for m, e in zip(marks, edges, strict=True)])


def _as_categories(codes: Array, sizes: Sequence[int]) -> pd.DataFrame:
    """So that an answer which nobody gave is still a possible one."""
    items = zip(codes.T, sizes, strict=True)
    return pd.DataFrame(dict(enumerate(pd.Categorical.from_codes(c, range(s)) for c, s in items)))


class LatentClassTruth:
    """`probabilities` is (classes, items), of answering 1 and not 0. For items with more answers,
    it is a list that holds a (classes, answers) table for each item.

    missing: the chance that an answer is missing. Everyone answers the first item.
    """

    def __init__(self, weights: Any, probabilities: Any, *, missing: float = 0.0) -> None:
        self.weights = twinned.checked_shares("weights", weights)
        if not isinstance(probabilities, list | tuple | np.ndarray) or not len(probabilities):
            raise InputError("probabilities must be a table, or a list of one for each item.")
        if np.ndim(probabilities[0]) < 2:
            yes = protocol.checked_array("probabilities", probabilities, 2)
            probabilities = np.stack([1 - yes.T, yes.T], axis=2)
        self.tables = [twinned.checked_shares("probabilities", own, 2) for own in probabilities]
        if any(len(table) != len(self.weights) for table in self.tables):
            raise InputError("probabilities needs a row for each weight.")
        if not 0 <= arguments.finite("missing", missing) < 1:
            raise InputError(f"missing must be at least 0 and below 1; got {missing}.")
        self.missing = float(missing)

    @property
    def size(self) -> int:
        return len(np.unique(np.hstack(self.tables)[self.weights > 0], axis=0))

    def simulate(self, n: int, seed: protocol.Seed = None) -> protocol.Simulation:
        rng = protocol.generator_for(n, len(self.tables) + len(self.weights), seed)
        codes = _answered(twinned.drawn_labels(self.weights, n, rng), self.tables, rng)
        codes[:, 1:][rng.uniform(size=codes[:, 1:].shape) < self.missing] = -1
        each = sum(
            special.xlogy(item[:, None] >= 0, table.T[item])
            for item, table in zip(codes.T, self.tables, strict=True)
        )
        y = _as_categories(codes, [table.shape[1] for table in self.tables])
        return protocol.Simulation({"y": y}, special.logsumexp(each, axis=1, b=self.weights))
