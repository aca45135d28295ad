"""The forms of a family that `choose_size` weighs: which there are, their prior, and their names.

A form is a model with any size. It is a layout of the covariances, with any amendments: transformed
columns and joined items. The layouts are few, and equally probable. The amendments are too many to
list, so a fit suggests them, and each pays in the prior for all that might have been in its place.
"""

import dataclasses
import itertools
import math
from collections.abc import Collection
from typing import Any

from slt_stan import progress
from slt_stan.core import Array
from slt_stan.dataset import Dataset
from slt_stan.families import ordinal, zero_weights
from slt_stan.families.base import MAX_PARAMETERS
from slt_stan.families.composed import ClassesPosterior
from slt_stan.families.factor_model import FactorModel, FactorPosterior
from slt_stan.families.items import joins, transforms
from slt_stan.families.items.categories import Categories
from slt_stan.families.items.columns import CATEGORICAL, NORMAL, POISSON
from slt_stan.families.items.measurements import Measurements
from slt_stan.families.protocol import NestedModel
from slt_stan.posterior.base import Posterior

_ODDS = 20  # against an amendment of one kind, wherever it is made


def choose_first(model: NestedModel, data: Dataset, fixed: Collection[str]) -> NestedModel:
    """Return the form to begin with, as far as the data and the model's size decide it."""
    if isinstance(model, FactorModel):
        return _choose_scale(model, data, fixed)
    if getattr(model, "covariance", None) == "full" and "covariance" not in fixed:
        # The diagonal form has no such limits of size, and raises any other error itself.
        diagonal: NestedModel = _replace(model, covariance="diagonal")
        measured = _get_measurements(diagonal.bind(data))
        is_too_large = model.n_parameters(data) > MAX_PARAMETERS
        if is_too_large or (measured and not measured.suits_full_covariance):
            return diagonal
    return model


def list_layouts(posterior: Posterior, fixed: Collection[str]) -> list[Any]:
    """Return the posterior's model with each layout of its covariances that is left open."""
    model, measured = posterior.model, _get_measurements(posterior)
    options = {}
    if measured and not measured.known_sd:
        options["variance"] = ("separate", "shared")
        if hasattr(model, "covariance") and measured.y.width > 1:
            options["covariance"] = ("diagonal", "full")
    names = [name for name in options if name not in fixed]
    layouts = itertools.product(*(options[name] for name in names))
    return [_replace(model, **dict(zip(names, layout, strict=True))) for layout in layouts]


def list_amendable(posterior: Posterior, fixed: Collection[str]) -> list[str]:
    """Return the settings that a fit may amend. A prior in the data's units bars transforms."""
    names = []
    model: Any = posterior.model
    if _get_measurements(posterior):
        has_units = model.mean_prior or model.noise_sd or isinstance(model.noise_prior, tuple)
        names += [] if has_units else ["transform"]
    answered = _get_categories(posterior)
    if answered and answered.answers.codes.width > 1:
        names.append("joined")
    return [name for name in names if name not in fixed]


def amend(posterior: Posterior, membership: Array, fixed: Collection[str]) -> Any:
    """Return the model with just the amendments that suit a (class, distinct row) membership."""
    assert isinstance(posterior, ClassesPosterior)
    model: Any = posterior.model
    rows = posterior.density.rows
    people = (membership[:, rows.of_observation] * rows.weights)[:, rows.weights > 0]
    changes: dict[str, Any] = {}
    open_names = list_amendable(posterior, fixed)
    measured, answered = _get_measurements(posterior), _get_categories(posterior)
    if measured and "transform" in open_names:
        y = measured.y
        changes["transform"] = []
        for name, column in zip(y.columns, y.values.T, strict=True):
            power, gain = transforms.suggest(column, people, model.variance == "shared")
            if power and gain > _cost_of_one(y.width):
                changes["transform"].append((name, power.power, power.origin))
    if answered and "joined" in open_names:
        names = answered.answers.codes.columns
        cost = _cost_of_one(math.comb(len(names), 2))
        groups = joins.suggest(answered.answers, people, model.answer_concentration, cost)
        changes["joined"] = [[names[item] for item in group] for group in groups]
    return _replace(model, **changes)


def take_logs(posterior: Posterior, fixed: Collection[str]) -> Any:
    """Return the model with the log of every positive column, if they covary and that is left open.

    Where columns grow in proportion, the log of any one alone would bend their relation.
    """
    measured = _get_measurements(posterior)
    if measured and measured.normal.is_full and "transform" in list_amendable(posterior, fixed):
        columns = zip(measured.y.columns, measured.y.values.T, strict=True)
        logs = [(name, 0, 0.0) for name, column in columns if transforms.is_positive(column)]
        return _replace(posterior.model, transform=logs)
    return posterior.model


def join_closest(posterior: Posterior, fixed: Collection[str]) -> Any:
    """Return the model with a direct effect between its two most related items, if that is open.

    Where items are few, the classes themselves follow such a pair, and so no fit suggests it.
    """
    model: Any = posterior.model
    answered = _get_categories(posterior)
    if not answered or "joined" not in list_amendable(posterior, fixed):
        return model
    assert isinstance(posterior, ClassesPosterior)
    weights, names = posterior.density.rows.weights, answered.answers.codes.columns
    pairs = joins.find_closest(answered.answers, weights[weights > 0], model.answer_concentration)
    return _replace(model, joined=[[names[item] for item in pair] for pair in pairs])


def compute_cost(posterior: Posterior) -> float:
    """Return minus the log prior probability of a form, against one with no amendments."""
    cost = 0.0
    measured, answered = _get_measurements(posterior), _get_categories(posterior)
    if measured:
        for power in measured.transforms.powers.values():
            cost += _cost_of_one(measured.y.width) - transforms.compute_log_share(power)
    if answered:
        pairs = math.comb(answered.answers.codes.width, 2)
        cost += sum((len(group) - 1) * _cost_of_one(pairs) for group in answered.joins.joined)
    return cost


def describe(posterior: Posterior) -> str:
    """Return the form in words."""
    if isinstance(posterior, FactorPosterior):
        return _describe_scale(posterior)
    if not isinstance(posterior, ClassesPosterior):
        return "the family's only form"
    parts = []
    measured, answered = _get_measurements(posterior), _get_categories(posterior)
    if answered:
        names = answered.answers.codes.columns
        groups = [_join_words([_name(names[k]) for k in each]) for each in answered.joins.joined]
        parts += [f"a direct effect between {group}" for group in groups] or ["independent items"]
    if measured:
        parts.append(_describe_layout(measured))
        names = measured.y.columns
        for place, power in measured.transforms.powers.items():
            parts.append(power.describe("y" if names == (0,) else _name(names[place])))
    if POISSON in posterior.items:
        parts.append("Poisson counts")
    return "; ".join(parts)


def _choose_scale(model: FactorModel, data: Dataset, fixed: Collection[str]) -> FactorModel:
    """Return the model with ordinal items, if the data have any and the settings allow."""
    if "ordinal" in fixed or model.mean_prior or model.sd_prior or not model.mean:
        return model
    people = zero_weights.drop(data)
    (y,) = people.tables("y", allow_missing=True)
    weights = people.weights(len(y.values))
    if not ordinal.find_items(y, weights).any():
        return model
    reason = ordinal.why_not(y, weights)
    if reason:
        progress.say(reason)
        return model
    return dataclasses.replace(model, ordinal=True)


def _describe_scale(posterior: FactorPosterior) -> str:
    items = posterior.standardised.ordinal
    if not items:
        return "numbers with normal noise"
    count = sum(scale.is_ordinal for scale in items.scales)
    others = len(items.scales) - count
    if not others:
        return "ordinal items, by thresholds"
    return f"ordinal items, by thresholds, in {count} of {count + others} columns"


def _describe_layout(measured: Measurements) -> str:
    if measured.known_sd:
        return "known variances"
    spread = "full covariances" if measured.normal.is_full else "diagonal covariances"
    if measured.y.width == 1:
        spread = "variances"
    return f"{measured.variance} {spread}"


def _cost_of_one(rivals: int) -> float:
    """Return the cost in nats of an amendment that is made in one of so many places."""
    return math.log(_ODDS * rivals)


def _get_measurements(posterior: Posterior) -> Measurements | None:
    found = getattr(posterior, "items", {}).get(NORMAL)
    return found if isinstance(found, Measurements) else None


def _get_categories(posterior: Posterior) -> Categories | None:
    found = getattr(posterior, "items", {}).get(CATEGORICAL)
    return found if isinstance(found, Categories) else None


def _replace(model: Any, **settings: Any) -> Any:
    return dataclasses.replace(model, **settings) if settings else model


def _name(column: str | int) -> str:
    return repr(column) if isinstance(column, str) else f"column {column}"


def _join_words(words: list[str]) -> str:
    return f"{', '.join(words[:-1])} and {words[-1]}"
