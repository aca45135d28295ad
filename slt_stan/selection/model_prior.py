"""Prior probabilities for the models of a ranking."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from slt_stan import arguments
from slt_stan.core import Array
from slt_stan.results import InputError

Probabilities = Mapping[Any, float] | Sequence[float]


class ModelPrior(NamedTuple):
    """A prior over some models."""

    name: str  # as a caption gives it, after "a" and before "prior"
    log_masses: Mapping[Hashable, float]  # up to a constant


def get_log_masses(prior: ModelPrior | None, names: Iterable[Hashable]) -> Array:
    """Return the log prior of each of these models. With no prior, they are equally probable."""
    return np.array([prior.log_masses[name] if prior else 0.0 for name in names])


def check(given: Any, names: Sequence[Hashable]) -> ModelPrior | None:
    """Return the prior that a user gave, by the models' names or in their order, or None."""
    if given is None:
        return None
    if isinstance(given, Mapping | pd.Series):
        by_name = dict(given.items())
    elif isinstance(given, list | tuple | np.ndarray) and np.shape(given) == (len(names),):
        by_name = dict(zip(names, given, strict=True))
    else:
        raise InputError(
            f"prior_probabilities must give a number for each of the {len(names)} models, by name "
            f"or in their order; got {arguments.brief(given)}."
        )
    unknown = [name for name in by_name if name not in names]
    if unknown:
        raise InputError(
            f"prior_probabilities names {unknown[0]!r}, which is not among the models: "
            f"{arguments.brief(list(names))}."
        )
    missing = [name for name in names if name not in by_name]
    if missing:
        raise InputError(f"prior_probabilities has none for {missing[0]!r}. Give every model one.")
    log_masses = {
        name: math.log(arguments.positive(f"The prior probability of {name!r}", by_name[name]))
        for name in names
    }
    return ModelPrior("given", log_masses)
