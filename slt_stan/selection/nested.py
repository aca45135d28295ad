"""What can be said of a ranking whose models are sizes of one family."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from slt_stan import progress, theory
from slt_stan.dataset import Dataset
from slt_stan.doubts import Code, Doubt
from slt_stan.families.base import Sized
from slt_stan.families.normal_mixture import NormalMixture
from slt_stan.families.protocol import Family, NestedModel
from slt_stan.posterior.base import Model
from slt_stan.results import InputError
from slt_stan.selection import size_prior
from slt_stan.selection.model_prior import ModelPrior
from slt_stan.selection.ranking import DoubtsByModel, Ranking, Row

# Nats for each extra parameter. A larger gain, or one above BIC's charge, is not put down to noise.
_CLEAR_GAIN = 2

Rlct = Callable[[int, int], float]  # of a model and a truth, by their places among the sizes
UNSETTLED = Doubt(
    Code.UNSETTLED_MAXIMUM,
    "The maximum likelihood is not settled: independent searches end at different values, and this "
    "is the best of them. A criterion that rests on it may be too high, and may change with the "
    "seed. The free energy needs no maximum.",
)


def sort_by_size(models: Mapping[Any, Model]) -> dict[Any, NestedModel] | None:
    """Return the models from the smallest up, or None unless they differ in size alone."""
    nested = {name: model for name, model in models.items() if isinstance(model, NestedModel)}
    if len({model.size for model in nested.values()}) < len(models):
        return None
    first = next(iter(nested.values()))
    if all(type(m) is type(first) and m.resized(first.size) == first for m in nested.values()):
        return dict(sorted(nested.items(), key=lambda item: item[1].size))
    return None


def is_settled(model: NestedModel, data: Dataset, seed: int) -> bool:
    """Tell whether its maximum is beyond doubt. A user's own family is taken at its word."""
    return not isinstance(model, Sized) or model.is_maximum_settled(data, seed)


class Maxima:
    """The maximum-likelihood fits on which BIC, sBIC and WsBIC rest."""

    def __init__(self, models: Mapping[Any, Model], data: Dataset, seed: int) -> None:
        sizes = sort_by_size(models)
        if sizes is None:
            raise InputError(
                "sBIC needs different sizes of one nested family, such as ReducedRank, "
                "NormalMixture or FactorModel, with their other settings alike. For other models "
                "use slt.theory.sbic."
            )
        self.names, self.models = list(sizes), list(sizes.values())
        self.data, self.seed = data, seed
        self.n = self.models[0].bind(data).observations.n or 0
        self.parameters = [model.n_parameters(data) for model in self.models]
        self.log_liks: list[float] = []
        with progress.bar("Maximising", len(sizes)) as advance:
            for model in self.models:
                # A larger model contains the smaller ones, whatever its optimiser found.
                self.log_liks.append(max([model.maximum_log_lik(data, seed), *self.log_liks]))
                advance(1)

    def coefficient(self, model: int, truth: int) -> theory.LearningCoefficient:
        """Return λ of a model under a truth, each given by its place among the sizes."""
        return self.models[model].learning_coefficient(self.data, self.models[truth].size)

    def sbic(self) -> tuple[dict[Hashable, Row], DoubtsByModel]:
        """Return each model's row of sBIC, BIC and maximum log likelihood, and its doubts."""
        values = theory.sbic(self.log_liks, self.coefficient, self.n).tolist()
        rows: dict[Hashable, Row] = {
            name: {"sbic": value, "bic": count / 2 * math.log(self.n) - best, "max_log_lik": best}
            for name, value, count, best in zip(
                self.names, values, self.parameters, self.log_liks, strict=True
            )
        }
        return rows, self.doubts("sBIC", values, lambda i, j: float(self.coefficient(i, j)))

    def doubts(self, label: str, values: Sequence[float], rlct: Rlct) -> DoubtsByModel:
        """Return each model's reasons to distrust these values of the criterion `label`."""
        doubts = dict(self._doubt_range(label, values, rlct))
        for name, model in zip(self.names, self.models, strict=True):
            if not is_settled(model, self.data, self.seed):
                doubts[name] = [UNSETTLED, *doubts.get(name, ())]
        return doubts

    def _doubt_range(self, label: str, values: Sequence[float], rlct: Rlct) -> DoubtsByModel:
        """Return a doubt for the winner, if it may owe its lead to noise.

        The criterion keeps λ log n and drops what noise alone gains, about half a nat a parameter.
        Where that is the larger, a spare size wins by rights.
        """
        best = min(range(len(values)), key=values.__getitem__)
        log_n = math.log(self.n)
        for smaller in range(best):
            more = self.parameters[best] - self.parameters[smaller]
            charge = (rlct(best, smaller) - rlct(smaller, smaller)) * log_n
            gain = self.log_liks[best] - self.log_liks[smaller]
            if charge < more / 2 and gain < more * min(_CLEAR_GAIN, log_n / 2):
                return {
                    self.names[best]: [
                        Doubt(
                            Code.SBIC_OUT_OF_RANGE,
                            f"{label} is outside its range here. It charges size "
                            f"{self.models[best].size} only {charge:.1f} nats for {more} more "
                            f"parameters than size {self.models[smaller].size} has, and those gain "
                            f'about {more / 2:.1f} from noise alone. Use criterion="free_energy".',
                        )
                    ]
                }
        return {}


def choose_prior(models: Mapping[Any, Model]) -> ModelPrior | None:
    """Return the family's prior over these models, or None unless they differ in size alone."""
    sizes = sort_by_size(models)
    if not sizes:
        return None
    prior = size_prior.choose(next(iter(sizes.values())))
    return ModelPrior(prior.name, {k: prior.log_mass(model.size) for k, model in sizes.items()})


def doubt_winner(models: Mapping[Any, Model], data: Dataset, best: Hashable) -> DoubtsByModel:
    """Return a doubt if the model named `best` is the largest of a family's sizes."""
    sizes = sort_by_size(models)
    winner = models[best]
    if not sizes or len(sizes) < 2 or not isinstance(winner, Family):
        return {}
    if any(model.size > winner.size for model in sizes.values()) or winner.is_saturated(data):
        return {}
    text = "The largest size tried is the best, so a larger one may be better. Try it."
    return {best: [Doubt(Code.LARGEST_SIZE, text)]}


def find_sharpest_rlct(
    model: NestedModel, data: Dataset, true_size: int
) -> theory.LearningCoefficient:
    """Return the best known λ.

    A normal mixture's sBIC keeps to the customary bound, which is not always the tightest.
    """
    if isinstance(model, NormalMixture):
        return model.learning_coefficient(data, true_size, sharp=True)
    return model.learning_coefficient(data, true_size)


def add_sizes(table: Ranking, models: Mapping[Any, Model]) -> None:
    """Note the models' sizes in the table, if they differ in size alone."""
    sizes = sort_by_size(models)
    if sizes:
        table.attrs["sizes"] = {name: model.size for name, model in sizes.items()}


def add_theory(
    table: Ranking, models: Mapping[Any, Model], data: Dataset, true_size: int | None = None
) -> None:
    """Put the theoretical λ beside the estimate. By default the best model is taken as true."""
    sizes = sort_by_size(models)
    if sizes is None:
        return
    add_sizes(table, models)
    if "rlct" in table:
        true_size = sizes[table.index[0]].size if true_size is None else true_size
        known = [find_sharpest_rlct(sizes[name], data, true_size) for name in table.index]
        after = table.columns.get_loc("rlct_mcse") + 1
        table.insert(after, "rlct_theory", [float(value) for value in known])
        table.insert(after + 1, "assumed_true_size", true_size)
        table.attrs["rlct_is_bound"] = not all(value.exact for value in known)
        table.attrs["half_parameters"] = {
            name: model.n_parameters(data) / 2 for name, model in sizes.items()
        }
