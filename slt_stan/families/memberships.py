"""How a row comes to be in a class, and how that is joined to the items."""

import abc
import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.linalg import helmert

from slt_stan import resources
from slt_stan.core import Array
from slt_stan.dataset import Dataset, place
from slt_stan.families import answers, covariates, zero_weights
from slt_stan.families.densities.emissions import Joint
from slt_stan.families.densities.latent import Latent
from slt_stan.families.densities.logit import Coefficients, Logit
from slt_stan.families.densities.mixture import Mixture
from slt_stan.families.densities.rows import Rows, distinct
from slt_stan.families.items.kind import Encoded, Kind
from slt_stan.posterior.observations import OBSERVATION, Arrays, Variable
from slt_stan.results import InputError


class Joined(NamedTuple):
    """A membership with its items, as a NumPy density and as the data of classes.stan."""

    density: Latent
    stan_data: dict[str, Any]
    log_jacobian: float


@dataclass(frozen=True)
class Membership(abc.ABC):
    """How the rows of one data set come to be in classes. `weights` count their people."""

    model: Any
    weights: Array

    @property
    def coords(self) -> dict[str, Sequence[Any]]:
        """The labels along the dimensions of its variables."""
        return {}

    @property
    def sequence_count(self) -> int | None:
        """The number of sequences, if those are the independent units in place of the rows."""
        return None

    @abc.abstractmethod
    def count(self, observed: Array, data: Dataset) -> int:
        """Return n, once the rows are known to be sound."""

    @abc.abstractmethod
    def join(
        self, items: Sequence[Kind], values: Sequence[Array], new_data: Dataset | None
    ) -> Joined:
        """Return the whole model, given each item's values in the fitted data or in `new_data`."""

    @abc.abstractmethod
    def to_variables(self, density: Latent, output: Arrays) -> dict[str, Variable]:
        """Return its variables in a fit, given the program's output as (chain, draw, ...)."""

    @abc.abstractmethod
    def to_parameters(self, fitted: Arrays) -> dict[str, Array]:
        """Return its parameters in the program, given a fit's variables as (draw, ...)."""

    @abc.abstractmethod
    def store(self) -> tuple[dict[str, Variable], dict[str, Any]]:
        """Return its data as a fit keeps them: the arrays, and the rest."""

    @abc.abstractmethod
    def store_dropped(self, data: Dataset) -> dict[str, Array]:
        """Return the arrays of `store` for the rows of weight 0."""

    @abc.abstractmethod
    def of_dropped(self, data: Dataset) -> "Membership":
        """Return the membership of the rows of weight 0, as if each stood for one person."""

    @abc.abstractmethod
    def draw(self, fitted: Arrays, rng: np.random.Generator) -> tuple[Array, Array, dict[str, Any]]:
        """Return each person's row, a random class for each, and the data that go with them."""

    def _assemble(
        self, encoded: Sequence[Encoded], counts: Array, of_observation: Array, weights: Array
    ) -> tuple[Joint, Rows, dict[str, Any], float]:
        """Return the density's emission and rows, the Stan data, and the log Jacobian."""
        emissions, features, places, constants, stan, jacobians = zip(*encoded, strict=True)
        zeros, size = np.zeros(len(counts)), self.model.size
        rows = Rows(
            np.hstack(features),
            np.hstack(places),
            counts,
            sum(constants, zeros),
            of_observation,
            weights,
        )
        stan_data = _make_absent_data(len(counts))
        for of_item in stan:
            stan_data |= of_item
        stan_data |= {"R": len(counts), "K": size, "repeats": counts, "contrasts": helmert(size).T}
        stan_data["concentration"] = self.model.concentration
        return Joint(emissions), rows, stan_data, float(sum(jacobians, zeros) @ counts)


@dataclass(frozen=True)
class Independent(Membership):
    """Each person's class is drawn by itself."""

    covariates: covariates.Covariates | None

    @property
    def coords(self) -> dict[str, Sequence[Any]]:
        given = self.covariates
        if not given:
            return {}
        return {
            "covariate": [name for _, name in given.terms],
            "covariate_column": given.table.columns,
        }

    def count(self, observed: Array, data: Dataset) -> int:
        is_blank = np.asarray(np.isnan(observed).all(axis=1))
        if is_blank.any():
            if observed.shape[1] == 1 == np.ndim(data["y"]):
                where = place("y", data["y"], (int(is_blank.argmax()),))
                fault = f"{where} is missing"
                if is_blank.sum() > 1:
                    fault += f" (and {is_blank.sum() - 1} more)"
            else:
                rows = answers.name_rows(answers.frame_of(data), is_blank)
                fault = f"y, {rows} no answer at all"
            raise InputError(f"{fault}. Remove such rows, since they would count towards n.")
        return int(self.weights.sum())

    def join(
        self, items: Sequence[Kind], values: Sequence[Array], new_data: Dataset | None
    ) -> Joined:
        n, size, given = len(values[0]), self.model.size, self.covariates
        weights = self.weights if new_data is None else new_data.weights(n)
        values = [*values, given.standardise(new_data, n) if given else np.empty((n, 0))]
        unique, counts, of_observation = distinct(np.hstack(values), weights)
        edges = np.cumsum([part.shape[1] for part in values])[:-1]
        *parts, x = np.split(unique, edges, axis=1)
        encoded = [item.encode(part) for item, part in zip(items, parts, strict=True)]
        if given:
            # A log odds ratio is the difference of two coefficients.
            emission = Coefficients(size, x.shape[1], self.model.covariate_sd / math.sqrt(2))
            stan_data = {"P": x.shape[1], "covariates": x.T, "contrast_sd": emission.sd}
            encoded.append(Encoded(emission, np.c_[np.ones(len(x)), x], x[:, :0], 0.0, stan_data))
        joint, rows, stan_data, jacobian = self._assemble(encoded, counts, of_observation, weights)
        density = (Logit if given else Mixture)(size, joint, rows, self.model.concentration)
        return Joined(density, stan_data, jacobian)

    def to_variables(self, density: Latent, output: Arrays) -> dict[str, Variable]:
        weight = output["weight"]
        if not self.covariates:
            return {"weight": Variable(("component",), weight)}
        assert isinstance(density, Logit)
        none = np.empty((*weight.shape[:2], 0, len(self.covariates.centre)))  # for one class
        coefficient = helmert(self.model.size).T @ output.get("contrast", none)
        shares = density.mean_shares(np.concatenate(weight), np.concatenate(coefficient))
        return {
            "weight": Variable(("component",), shares.reshape(weight.shape)),
            "weight_at_means": Variable(("component",), weight),
            "coefficient": Variable(
                ("component", "covariate"), coefficient @ self.covariates.scaling.T
            ),
        }

    def to_parameters(self, fitted: Arrays) -> dict[str, Array]:
        if not self.covariates:
            return {"weight": fitted["weight"]}
        scaled = fitted["coefficient"] @ np.linalg.inv(self.covariates.scaling).T
        contrast = helmert(self.model.size) @ scaled
        return {"weight": fitted["weight_at_means"], "contrast": contrast}

    def store(self) -> tuple[dict[str, Variable], dict[str, Any]]:
        given = self.covariates
        if not given:
            return {}, {}
        values = Variable((OBSERVATION, "covariate_column"), given.table.values)
        return {covariates.KEY: values}, {covariates.LEVELS: given.levels}

    def store_dropped(self, data: Dataset) -> dict[str, Array]:
        if not self.covariates:
            return {}
        cells = zero_weights.cells(data, covariates.KEY)
        values = zero_weights.as_numbers(cells)
        for column, levels in enumerate(self.covariates.levels):
            if levels and covariates.LEVELS not in data:
                values[:, column] = zero_weights.as_codes(cells.iloc[:, column], levels)
        return {covariates.KEY: values}

    def of_dropped(self, data: Dataset) -> "Independent":
        given = self.covariates
        if given:
            values = self.store_dropped(data)[covariates.KEY]
            table = dataclasses.replace(given.table, values=values)
            given = dataclasses.replace(given, table=table)
        return Independent(self.model, np.ones(zero_weights.find(data).sum()), given)

    def log_odds(self, fitted: Arrays) -> Array:
        """Return the log odds as (row, class), at one value of each of a fit's variables."""
        logs = np.log(np.maximum(fitted.get("weight_at_means", fitted["weight"]), 1e-300))
        given = self.covariates
        if not given:
            return np.broadcast_to(logs, (len(self.weights), len(logs)))
        return np.asarray(logs + given.centre_terms(None, 0) @ fitted["coefficient"].T)

    def draw(self, fitted: Arrays, rng: np.random.Generator) -> tuple[Array, Array, dict[str, Any]]:
        resources.require_memory(
            8 * self.weights.sum() * self.model.size,
            "A simulation of everyone",
            "Use fewer people.",
        )
        rows = np.repeat(np.arange(len(self.weights)), self.weights.astype(int))
        logs = self.log_odds(fitted)[rows]
        labels = (logs + rng.gumbel(size=logs.shape)).argmax(axis=1)
        given = self.covariates
        if not given:
            return rows, labels, {}
        values = pd.DataFrame(given.table.values[rows], columns=given.table.columns)
        return rows, labels, {covariates.KEY: values, covariates.LEVELS: given.levels}


def _make_absent_data(rows: int) -> dict[str, Any]:
    """Return the Stan data of the parts that a model lacks."""
    sizes = ("is_chain", "P", "J", "A", "U", "D", "n_variances", "is_learned", "is_full", "G", "C")
    tables = ("covariates", "given", "given_in_part", "y", "is_measured", "counts", "exposure")
    vectors = ("mean_centre", "mean_spread", "known_variance", "variance_scale", "least_scale")
    return {
        **dict.fromkeys(sizes, 0),
        **dict.fromkeys(tables, np.empty((0, rows))),
        **dict.fromkeys((*vectors, "rate_centre", "rate_spread"), np.empty(0)),
        **dict.fromkeys(("is_first", "later", "by_group"), np.empty(0, int)),
        **dict.fromkeys(("contrast_sd", "answer_concentration", "variance_shape"), 1.0),
        **dict.fromkeys(("member", "covers"), np.empty((0, 0))),
        "group_start": np.ones(1, int),
    }
