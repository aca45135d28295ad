"""Categorical items."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from slt_stan import resources
from slt_stan.core import Array
from slt_stan.dataset import Dataset
from slt_stan.families.answers import Answers
from slt_stan.families.densities.emissions import Categorical
from slt_stan.families.items.kind import Encoded
from slt_stan.posterior.observations import Arrays, Variable


@dataclass(frozen=True)
class Categories:
    """The categorical columns, as a `Kind`. Their values are codes, and negative if missing."""

    answers: Answers
    observed: Array
    emission: Categorical

    @classmethod
    def of(cls, model: Any, data: Dataset) -> "Categories":
        """Return the data's answers, with the model's prior."""
        answers = Answers.of(data)
        member = np.repeat(np.eye(len(answers.sizes)), answers.sizes, axis=0)
        emission = Categorical(model.size, member, model.answer_concentration)
        return cls(answers, data.remember("stored answers", answers.stored), emission)

    @property
    def coords(self) -> dict[str, Sequence[Any]]:
        items = zip(self.answers.codes.columns, self.answers.levels, strict=True)
        return {"answer": [f"{item}: {level}" for item, levels in items for level in levels]}

    def values(self, new_data: Dataset | None) -> Array:
        return self.answers.codes.values if new_data is None else self.answers.like(new_data)

    def read_stored(self, stored: Array, exposure: Array) -> Array:
        return self.answers.codes_of_stored(stored)

    def encode(self, values: Array) -> Encoded:
        sizes, emission = self.answers.sizes, self.emission
        resources.require_memory(4 * len(values) * sum(sizes), "These answers", "Use fewer rows.")
        features = emission.features(values)
        stan_data = {
            "J": len(sizes),
            "A": sum(sizes),
            "member": emission.member,
            "later": np.flatnonzero(emission.is_free) + 1,
            "given": features[:, 1:].T,
            "answer_concentration": emission.concentration,
        }
        return Encoded(emission, features, features[:, 1:], 0.0, stan_data)

    def variables(self, output: Arrays) -> dict[str, Variable]:
        log_p = self.emission.log_probabilities(np.concatenate(output["log_odds"]))
        probability = np.exp(log_p).reshape(*output["log_odds"].shape[:3], -1)
        return {"probability": Variable(("component", "answer"), probability)}

    def parameters(self, fitted: Arrays) -> dict[str, Array]:
        return self.emission.of_logs(np.log(np.maximum(fitted["probability"], 1e-300)))

    def emit(
        self, fitted: Arrays, labels: Array, rows: Array, rng: np.random.Generator
    ) -> pd.DataFrame:
        sizes = self.answers.sizes
        tables = np.split(fitted["probability"], np.cumsum(sizes)[:-1], axis=1)
        drawn = draw_answers(labels, tables, rng)
        return as_categories(np.where(self.values(None)[rows] < 0, -1, drawn), sizes)


def draw_answers(labels: Array, tables: Sequence[Array], rng: np.random.Generator) -> Array:
    """Return random codes, as (row, item), for people in the classes `labels`.

    Each item has a table of probabilities, as (component, answer).
    """
    marks = rng.uniform(size=(len(tables), len(labels), 1))
    edges = (table.cumsum(axis=1)[labels, :-1] for table in tables)
    return np.column_stack([(m > e).sum(axis=1) for m, e in zip(marks, edges, strict=True)])


def as_categories(codes: Array, sizes: Sequence[int]) -> pd.DataFrame:
    """Return codes as categorical columns, so that an answer nobody gave is still possible."""
    items = zip(codes.T, sizes, strict=True)
    columns = (pd.Categorical.from_codes(item, range(size)) for item, size in items)
    return pd.DataFrame(dict(enumerate(columns)))
