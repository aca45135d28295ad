"""The check of local dependence: a fitted model's real people, beside simulated ones."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import softmax

from slt_stan import resources
from slt_stan.clustering import aligning
from slt_stan.core import Array, local_dependence
from slt_stan.core.local_dependence import People, Statistic
from slt_stan.dataset import Dataset
from slt_stan.families import zero_weights
from slt_stan.families.composed import Composed
from slt_stan.families.items.categories import Categories
from slt_stan.families.items.measurements import Measurements
from slt_stan.families.memberships import Independent
from slt_stan.results import InputError

MAX_ITEMS = 100
_FEWEST_SIMULATED, _MOST_SIMULATED = 20_000, 100_000


class _Item(NamedTuple):
    """One column of the data, at the posterior mean of its parameters."""

    kind: str
    values: Array  # NaN in a gap; an answer is its place among the item's answers
    parameters: Array  # (class, any): the answers' probabilities; the mean and sd; or the rate

    def drawn(self, classes: Array, exposure: Array, rng: np.random.Generator) -> Array:
        own = self.parameters[classes]
        if self.kind == "normal":
            return np.asarray(rng.normal(*own.T))
        if self.kind == "poisson":
            return np.asarray(rng.poisson(own[:, 0] * exposure))
        return _chosen(own, rng)

    def log_density(self, y: Array, exposure: Array) -> Array:
        """(row, class), short of what all classes share."""
        own = self.parameters.T
        if self.kind == "normal":
            return np.asarray(-0.5 * ((y[:, None] - own[0]) / own[1]) ** 2 - np.log(own[1]))
        if self.kind == "poisson":
            return np.asarray(y[:, None] * np.log(own[0]) - exposure[:, None] * own[0])
        return np.asarray(np.log(own)[y.astype(int)])

    def statistics(self, y: Array, exposure: Array) -> list[Array]:
        """Those whose means are fitted, on a scale near 1. The first is paired."""
        if self.kind == "categorical":
            return [y[:, None] == np.arange(1, self.parameters.shape[1])]
        if self.kind == "poisson":
            return [y[:, None] / np.nanstd(self.values)]
        standard = (y[:, None] - np.nanmean(self.values)) / np.nanstd(self.values)
        return [standard, standard**2]


def table(draws: aligning.Aligned, columns: pd.Index) -> pd.DataFrame:
    if not 2 <= (width := len(columns)) <= MAX_ITEMS:
        raise InputError(
            f"This check takes from 2 to {MAX_ITEMS} items, and the data have {width}."
        )
    model, data = draws.fit.model_and_data()
    variables = aligning.variables(model.bind(data), draws.positions)
    fitted = {name: variable.values.mean(axis=(0, 1)) for name, variable in variables.items()}
    if "correlation" in fitted:
        raise InputError(
            "Full covariances already let the columns be related within a component. Their "
            "correlations are in the summary."
        )
    assert isinstance(model, Composed)
    items, membership = _items(model, data, fitted), model.membership(data)
    assert isinstance(membership, Independent)
    weights = membership.weights
    exposure = np.ravel(zero_weights.drop(data).get("exposure", np.ones(len(weights))))
    given, log_shares = membership.covariates, membership.log_odds(fitted)
    covariates = given.standardised(None, 0) if given else np.empty((len(weights), 0))

    def people(rows: Array, counts: Array, y: list[Array]) -> People:
        logs, paired, others = log_shares[rows], [], []
        for item, values in zip(items, y, strict=True):
            is_seen = ~np.isnan(item.values[rows])
            values = np.where(is_seen, values, 0)
            logs = logs + is_seen[:, None] * item.log_density(values, exposure[rows])
            scale = is_seen * (exposure[rows] if item.kind == "poisson" else 1.0)
            first, *more = (
                Statistic(is_seen[:, None] * each.astype(float), scale)
                for each in item.statistics(values, exposure[rows])
            )
            paired.append(first)
            others += more
        others.append(Statistic(covariates[rows], np.ones(len(rows))))
        return People(softmax(logs, axis=1), counts, paired, others)

    count = int(np.clip(10 * weights.sum(), _FEWEST_SIMULATED, _MOST_SIMULATED))
    held = 4 * (count + len(weights)) * sum(item.parameters.size for item in items)
    resources.require_memory(held, "This check", "Use fewer items, answers or classes.")
    # The simulated people take the gaps, exposures and covariates of real ones.
    rng = np.random.default_rng(int(draws.fit.tree.attrs["seed"]))
    rows = rng.choice(len(weights), count, p=weights / weights.sum())
    classes = _chosen(softmax(log_shares[rows], axis=1), rng)
    made = people(rows, np.ones(count), [i.drawn(classes, exposure[rows], rng) for i in items])
    real = people(np.arange(len(weights)), weights, [item.values for item in items])
    with resources.one_thread():
        tests = dict(local_dependence.pair_tests(real, made))
    names = [tuple(columns[list(pair)]) for pair in tests]
    found = pd.DataFrame(tests.values(), pd.MultiIndex.from_tuples(names, names=["item", "other"]))
    found["p_adjusted"] = local_dependence.holm(found["p_value"].to_numpy())
    return found.sort_values(["p_value", "statistic"], ascending=[True, False])


def _items(model: Composed, data: Dataset, fitted: dict[str, Array]) -> list[_Item]:
    """In the order of the data's columns."""
    found = {}
    for kind, own in model.items(data).items():
        y = own.observed.T
        if isinstance(own, Categories):
            y = np.where(own.answers.codes.values < 0, np.nan, own.answers.codes.values).T
            each = np.split(fitted["probability"], np.cumsum(own.answers.sizes)[:-1], axis=1)
        elif isinstance(own, Measurements):
            sd = np.asarray(fitted.get("noise_sd", own.known_sd))
            each = list(np.stack(np.broadcast_arrays(fitted["mean"], sd)).T)
        else:
            each = list(fitted["rate"].T[..., None])
        for place, values, parameters in zip(
            model.columns(data).places[kind], y, each, strict=True
        ):
            found[place] = _Item(kind, values, parameters)
    return [found[place] for place in sorted(found)]


def _chosen(probabilities: Array, rng: np.random.Generator) -> Array:
    marks = rng.uniform(size=(len(probabilities), 1))
    return np.asarray((marks > probabilities.cumsum(axis=1)[:, :-1]).sum(axis=1))
