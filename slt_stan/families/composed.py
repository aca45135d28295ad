"""The families with classes. Each is a membership and a list of items.

The membership says how a row comes to be in a class: by weights, which covariates may shift, or by
a Markov chain. The items say what a class makes of each column.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from slt_stan import arguments, theory
from slt_stan.core import Array
from slt_stan.dataset import Data, Dataset
from slt_stan.doubts import Doubt, Doubts
from slt_stan.families import answers, covariates, slips, zero_weights
from slt_stan.families.answers import Answers
from slt_stan.families.base import MAX_COMPONENTS, OptimisedFamily, make_program, require_size
from slt_stan.families.densities.latent import Latent
from slt_stan.families.items import measurements
from slt_stan.families.items.categories import Categories
from slt_stan.families.items.columns import CATEGORICAL, NORMAL, POISSON, Columns, checked_kinds
from slt_stan.families.items.counts import Counts
from slt_stan.families.items.kind import Kind
from slt_stan.families.items.measurements import LEARNED, Measurements, NoisePrior
from slt_stan.families.memberships import Independent, Membership
from slt_stan.families.posterior import FamilyPosterior
from slt_stan.families.settings import checked_prior, store
from slt_stan.families.terms import digest
from slt_stan.posterior.observations import OBSERVATION, Arrays, Observations, Variable
from slt_stan.posterior.tempered import TemperedProgram
from slt_stan.results import InputError

COVARIATE_SD = 1.5  # so that one sd of a covariate seldom changes the odds over 20 times

_ONE_SEQUENCE = (
    "The steps of one sequence depend on each other, so none can be left out or scored alone: "
    "WAIC, LOO, ν and the Bayes and Gibbs errors have no meaning here. Use the free energy or "
    "WBIC. With several sequences they are taken over whole sequences."
)

# The settings that concern one kind of item alone.
_SETTINGS_OF = {
    CATEGORICAL: ("answer_concentration",),
    NORMAL: ("noise_sd", "mean_prior", "noise_prior", "variance"),
    POISSON: ("rate_prior",),
}


@dataclass(frozen=True)
class Composed(OptimisedFamily):
    usual_kind: ClassVar[str]  # of the columns that `kinds` does not name
    membership_keys: ClassVar[tuple[str, ...]] = (covariates.KEY,)

    @property
    def data_keys(self) -> tuple[str, ...]:
        exposure = ["exposure"] if POISSON in self._kinds else []
        return ("y", *exposure, "weights", *self.membership_keys)

    def n_parameters(self, data: Dataset) -> int:
        return int(2 * self._bound(data, self.size).value)

    def learning_coefficient(self, data: Dataset, true_size: int) -> theory.LearningCoefficient:
        return self._bound(data, true_size, sharp=True)

    def _bound(
        self, data: Dataset, true_size: int, sharp: bool = False
    ) -> theory.LearningCoefficient:
        """A class's coefficients count as its own, but for those of one class, which are zero."""
        own, shared = self._counted(data)
        terms = len(found.terms) if (found := self._covariates(data)) else 0
        bound = theory.mixture(
            self.size,
            true_size,
            own=own + terms,
            shared=shared,
            concentration=self._setting("concentration"),
            sharp=sharp and not terms,
        )
        return dataclasses.replace(bound, value=bound.value - Fraction(terms, 2))

    def _counted(self, data: Dataset) -> tuple[int, int]:
        """The items' parameters: those of each class, and those that all share."""
        found, parts = self._split(data)
        width, variance = len(found.places.get(NORMAL, ())), self._setting("variance")
        spread = width * (width + 1) // 2 if self._setting("covariance") == "full" else width
        own = width + spread * (variance == "separate") + len(found.places.get(POISSON, ()))
        if CATEGORICAL in parts:
            own += sum(size - 1 for size in Answers.of(parts[CATEGORICAL]).sizes)
        return own, spread * (variance == "shared")

    def _is_plain(self, data: Dataset) -> bool:
        """Whether it has only its usual kind of item, and no covariates."""
        return [*self._split(data)[1]] == [self.usual_kind] and covariates.KEY not in data

    def columns(self, data: Dataset) -> Columns:
        return self._split(data)[0]

    def membership(self, data: Dataset) -> Membership:
        return Independent(self, self._weights(data), self._covariates(data))

    @property
    def _noise_prior(self) -> NoisePrior:
        return self._setting("noise_prior") or LEARNED

    def _require_size(self, data: Dataset) -> None:
        remedy = "Use fewer columns or answers, or a smaller size."
        require_size(self.n_parameters(data), remedy)

    def make_likelihood_program(self, posterior: "ClassesPosterior") -> TemperedProgram | None:
        """Return a program whose parameters are the fit's variables, if there is one."""
        return None

    def _bind(self, data: Dataset) -> "ClassesPosterior":
        people = zero_weights.drop(data)
        posterior = self._bind_people(people)
        if people is data:
            return posterior
        stored = {"y": self._store_dropped(data), **self.membership(data).store_dropped(data)}
        if "exposure" in data:
            stored["exposure"] = zero_weights.as_numbers(zero_weights.cells(data, "exposure"))
        posterior = zero_weights.restore(posterior, data, stored)
        weights = posterior.observations.covariates["weights"].values
        return dataclasses.replace(posterior, density=posterior.density.with_weights(weights))

    def _store_dropped(self, data: Dataset) -> Array:
        """Return y in the rows of weight 0, as a fit stores it."""
        (found, parts), cells = self._split(data), zero_weights.cells(data, "y")
        y = zero_weights.as_numbers(cells)
        if CATEGORICAL in parts and answers.LEVELS not in data:
            each = zip(
                found.places[CATEGORICAL], Answers.of(parts[CATEGORICAL]).levels, strict=True
            )
            for place, levels in each:
                if any(isinstance(level, str) for level in levels):
                    y[:, place] = zero_weights.as_codes(cells.iloc[:, place], levels)
        return y

    def twin_of_dropped(self, data: Dataset) -> Latent:
        """Return the twin on the rows of weight 0 of a fit's stored data.

        Those rows were never checked, so a cell that the model cannot read is taken as a gap.
        """
        y = zero_weights.as_numbers(zero_weights.cells(data, "y"))
        exposure = np.ones(len(y))
        if "exposure" in data:
            exposure = zero_weights.as_numbers(zero_weights.cells(data, "exposure"))[:, 0]
        items, places = self.items(data), self.columns(data).places
        values = [item.read_stored(y[:, places[kind]], exposure) for kind, item in items.items()]
        membership = self.membership(data).of_dropped(data)
        return membership.joined([*items.values()], values, None).twin

    def _bind_people(self, data: Dataset) -> "ClassesPosterior":
        (found, parts), weights = self._split(data), self._weights(data)
        self._require_size(data)
        items, membership = self.items(data), self.membership(data)
        observed = np.hstack([item.observed for item in items.values()])
        if len(items) > 1:
            observed = observed[:, np.argsort(np.concatenate([*found.places.values()]))]
        n = membership.count(observed, data)
        kinds = list(items.values())
        twin, stan_data, log_jacobian = membership.joined(
            kinds, [k.values(None) for k in kinds], None
        )
        dim = "item" if self._setting("kinds") or CATEGORICAL in items else "column"
        coords = {k: v for item in items.values() for k, v in item.coords.items()}
        constants, other_data = membership.stored()
        if isinstance(counts := items.get(POISSON), Counts) and counts.exposure is not None:
            constants["exposure"] = Variable((OBSERVATION,), counts.exposure)
        if CATEGORICAL in parts:
            other_data[answers.LEVELS] = Answers.of(parts[CATEGORICAL]).levels
        if (weights != 1).any():
            constants["weights"] = Variable((OBSERVATION,), weights)
        sequences = membership.sequence_count
        return ClassesPosterior(
            model=self,
            data=data,
            observations=Observations(
                n=n,
                observed={"y": Variable((OBSERVATION, dim), observed)},
                covariates=constants,
                coords={dim: found.names, **coords, **membership.coords},
                terms=sequences,
                is_discrete=NORMAL not in items,
                used=digest(weights),
                stored_settings={"other_data": other_data} if other_data else {},
            ),
            program=make_program("classes.stan", stan_data, twin, log_jacobian),
            density=twin,
            prefers_populations=True,
            values_per_draw=4 * twin.layout.dimension + 2 * self.size,
            row_weights=None if sequences else weights,
            doubts=_doubts(parts),
            why_no_terms=_ONE_SEQUENCE if sequences == 1 else "",
            membership=membership,
            items=items,
            columns=found,
        )

    def _simulated(self, fitted: Arrays, data: Dataset, rng: np.random.Generator) -> Data:
        """A row for each person, with the data's own gaps, exposures and covariates."""
        found, items = self.columns(data), self.items(data)
        rows, labels, more = self.membership(data).drawn(fitted, rng)
        tables = [pd.DataFrame(item.emitted(fitted, labels, rows, rng)) for item in items.values()]
        y = pd.concat(tables, axis=1).iloc[:, np.argsort(np.concatenate([*found.places.values()]))]
        if isinstance(counts := items.get(POISSON), Counts) and counts.exposure is not None:
            more["exposure"] = counts.exposure[rows]
        return {"y": y.set_axis(found.names, axis=1), **more}

    def items(self, data: Dataset) -> dict[str, Kind]:
        parts, weights = self._split(data)[1], self._weights(data)
        items: dict[str, Kind] = {}
        is_mixed = bool(self._setting("kinds"))
        if CATEGORICAL in parts:
            items[CATEGORICAL] = Categories.of(self, parts[CATEGORICAL])
        if NORMAL in parts:
            dim, prior = "measurement" if is_mixed else "column", self._noise_prior
            items[NORMAL] = Measurements.of(
                self, parts[NORMAL], weights, prior, dim, len(parts) == 1
            )
        if POISSON in parts:
            dim = "count" if is_mixed else "column"
            items[POISSON] = Counts.of(self, parts[POISSON], weights, dim)
        return items

    def _split(self, data: Dataset) -> tuple[Columns, dict[str, Dataset]]:
        """Return the columns, and the people's data for each kind of them."""
        data, key = zero_weights.drop(data), (self._setting("kinds"), self.usual_kind)
        found = data.remember(key, lambda: Columns.of(data, *key))
        return found, data.remember((key, "split"), lambda: found.split(data))

    def _weights(self, data: Dataset) -> Array:
        kind, part = next(iter(self._split(data)[1].items()))
        y = Answers.of(part).codes if kind == CATEGORICAL else part.tables("y", gaps=True)[0]
        return zero_weights.drop(data).weights(len(y.values))

    def _covariates(self, data: Dataset) -> covariates.Covariates | None:
        if covariates.KEY not in data or covariates.KEY not in self.membership_keys:
            return None
        data = zero_weights.drop(data)
        return data.remember(
            covariates.KEY, lambda: covariates.Covariates.of(data, self._weights(data))
        )

    @property
    def _kinds(self) -> set[str]:
        """Those that it may have."""
        return {self.usual_kind, *dict(self._setting("kinds") or ()).values()}

    def _setting(self, name: str) -> Any:
        return getattr(self, name, None)

    def _check_settings(self, most: int = MAX_COMPONENTS) -> None:
        """Those that the family has are replaced by their checked forms."""
        size, *fields = dataclasses.fields(self)
        checks: dict[str, Callable[[str, Any], Any]] = {
            "concentration": arguments.positive,
            "answer_concentration": arguments.positive,
            "covariate_sd": arguments.positive,
            "kinds": lambda _, kinds: checked_kinds(kinds),
            "rate_prior": lambda name, pair: checked_prior(name, pair, "median, spread"),
        }
        store(
            self,
            **{size.name: arguments.whole(size.name, getattr(self, size.name), 1, most)},
            **{
                f.name: checks[f.name](f.name, getattr(self, f.name))
                for f in fields
                if f.name in checks
            },
        )
        if hasattr(self, "variance"):
            measurements.check_settings(self)
        changed = {f.name for f in fields if getattr(self, f.name) != f.default}
        for kind, names in _SETTINGS_OF.items():
            for name in filter(changed.__contains__, names * (kind not in self._kinds)):
                raise InputError(
                    f"{name} is for {kind} items, and this model has none. Name them in kinds, as "
                    f'in kinds={{"column": "{kind}"}}.'
                )


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ClassesPosterior(FamilyPosterior):
    """The membership and each kind of item convert their own parameters."""

    model: Composed
    density: Latent
    membership: Membership
    items: dict[str, Kind]
    columns: Columns

    def to_variables(self, output: Arrays) -> dict[str, Variable]:
        variables = self.membership.variables(self.density, output)
        for item in self.items.values():
            variables |= item.variables(output)
        return variables

    def to_parameters(self, variables: Arrays) -> dict[str, Array]:
        return _with_absent(self._to_present_parameters(variables), self.program.data)

    def make_density_of(self, new_data: Dataset) -> Latent:
        """Return the density of the same model on other rows."""
        parts = self.columns.split(new_data)
        values = [self.items[kind].values(part) for kind, part in parts.items()]
        return self.membership.joined(list(self.items.values()), values, new_data).twin

    def make_likelihood_program(self) -> TemperedProgram | None:
        return self.model.make_likelihood_program(self)

    def _to_present_parameters(self, variables: Arrays) -> dict[str, Array]:
        parameters = self.membership.parameters(variables)
        for item in self.items.values():
            parameters |= item.parameters(variables)
        return parameters

    def _compute_terms(self, variables: Arrays, new_data: Dataset | None) -> Iterator[Array]:
        scored = self.density if new_data is None else self.make_density_of(new_data)
        parameters = self._to_present_parameters(variables)
        return scored.log_liks(self.density.layout.unconstrained(parameters))


def _doubts(parts: dict[str, Dataset]) -> Doubts:
    found: list[Doubt] = []
    for kind, part in parts.items():
        if kind == CATEGORICAL:
            is_raw = len(parts) == 1 and "weights" not in part
            answered = Answers.of(part)
            found += part.remember("doubts", answered.doubts)
            found += part.remember("table", answered.of_patterns) if is_raw else ()
        else:
            found += slips.of_measurements(part)
    return tuple(found)


def _with_absent(parameters: dict[str, Array], stan_data: Mapping[str, Any]) -> dict[str, Array]:
    """With those of the program's parameters that this model lacks, which are empty."""
    count, size = len(next(iter(parameters.values()))), stan_data["K"]
    variances = (stan_data["n_variances"], 0)
    shapes = {"weight": (1,), "initial": (1,), "transition": (0, size)}  # in the program's order
    shapes |= {"log_odds": (size, 0), "location": (size, 0), "noise_variance": variances}
    shapes |= {"tilt": variances, "scale_place": (0,), "rate": (size, 0), "contrast": (size - 1, 0)}
    return {name: np.ones((count, *shape)) for name, shape in shapes.items()} | parameters
