"""A built-in family as a simulator. A row that stands for several people becomes a row for each."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from slt_stan.core import Array
from slt_stan.dataset import Dataset
from slt_stan.doubts import Doubts
from slt_stan.engines import choice
from slt_stan.families.posterior import FamilyPosterior
from slt_stan.families.terms import as_one_draw
from slt_stan.forward import chains, prior
from slt_stan.posterior.observations import OBSERVATION, Arrays, Observations, Variable
from slt_stan.results import InputError

_UNSOUND = (ValueError, np.linalg.LinAlgError)  # of NumPy's generators, at extreme parameters
_SAME_SUM = 1e-10  # relative; two draws agree so well only where the sum is a constraint


class FamilySimulator:
    """A family with its data, whose missing cells stay missing."""

    absent: frozenset[str] = frozenset()
    notes: tuple[str, ...] = ()

    def __init__(self, posterior: FamilyPosterior) -> None:
        self._posterior = posterior

    @functools.cached_property
    def observations(self) -> Observations:
        given = self._posterior.observations
        if "weights" not in given.covariates:
            return given
        weights = given.covariates["weights"].values.astype(int)
        if self._posterior.row_weights is None and weights.max() > 1:
            raise InputError("Weighted sequences cannot be simulated. Write each one out in full.")
        rows = np.repeat(np.arange(len(weights)), weights)

        def repeat(variables: Any) -> dict[str, Variable]:
            return {
                k: Variable(v.dims, v.values[rows]) for k, v in variables.items() if k != "weights"
            }

        return dataclasses.replace(
            given,
            observed=repeat(given.observed),
            covariates=repeat(given.covariates),
            coords={dim: labels for dim, labels in given.coords.items() if dim != OBSERVATION},
        )

    def at_new_data(self, data: Dataset) -> "FamilySimulator":
        """Refuse, since its variables rest on its columns' levels, centres and transforms."""
        raise InputError("A built-in family is simulated at the fit's own rows. Leave out data.")

    def draw_prior(
        self, count: int, rng: np.random.Generator
    ) -> tuple[dict[str, Variable], Doubts]:
        posterior, doubts = self._posterior, Doubts()
        program, interpreter = posterior.program, choice.frugal_interpreter()
        if posterior.density:
            output = posterior.density.layout.constrain(posterior.density.draw(count, rng))
        else:
            data = program.data_at(0.0)
            points = prior.ExactPrior(program.prior, data).draw(count, rng)
            if points is None:
                points, doubts = chains.draw_prior_by_chains(posterior, count, rng)
            bound = interpreter.bind(program.source, data, 0, 1)
            output = bound.outputs(bound.unconstrain({k: v for k, v in points.items() if v.size}))
        with np.errstate(all="ignore"):
            variables = posterior.to_variables(as_one_draw(output))
        return {
            name: Variable(dims, values[0]) for name, (dims, values) in variables.items()
        }, doubts

    def draw_data(
        self, variables: Arrays, count: int, rng: np.random.Generator
    ) -> dict[str, Array]:
        given = self.observations.observed["y"].values
        drawn = np.full((count, *given.shape), np.nan)
        for row in range(count):
            point = {name: values[row] for name, values in variables.items()}
            try:
                with np.errstate(all="ignore"):
                    y = self._posterior.draw_observed(point, rng).reshape(given.shape)
            except KeyError as error:
                raise InputError(f"The parameters have no {error}, which a fit has.") from None
            except InputError:
                raise
            except _UNSOUND:
                continue
            if (np.isfinite(y) | np.isnan(given)).all():
                drawn[row] = np.where(np.isnan(given), np.nan, y)
        return {"y": drawn}

    def check_variables(self, variables: Arrays) -> dict[str, Array]:
        examples = self.draw_prior(1, np.random.default_rng(0))[0]
        _require_shapes(variables, examples)
        return {name: values for name, values in variables.items() if name in examples}

    def read_truth(self, point: Arrays) -> dict[str, Array]:
        # Two draws of the prior show which variables a fit has, and what the model fixes in them.
        prior_draws = self.draw_prior(2, np.random.default_rng(0))[0]
        examples = {name: variable.values for name, variable in prior_draws.items()}
        needed = self._find_needed({name: values[0] for name, values in examples.items()})
        faults = [
            f"At its settings, the model has no {name!r}." for name in point if name not in examples
        ]
        faults += [f"The model needs {name!r}." for name in needed if name not in point]
        idle = [k for k in point if k in examples.keys() - needed and np.ptp(examples[k], 0).any()]
        faults += [f"{name!r} would have no effect." for name in idle]
        if faults:
            raise InputError(f"{' '.join(faults)} Its truth takes {', '.join(needed)}.")
        variables = {name: values[None] for name, values in point.items()}
        _require_shapes(variables, prior_draws)
        for name, values in point.items():
            first, second = examples[name]
            is_fixed = first == second
            if not np.allclose(values[is_fixed], first[is_fixed]):
                raise InputError(
                    f"This model fixes {name} at {first[is_fixed]}, and no other value."
                )
            # Running sums also find each item's own total among all the answers' probabilities.
            sums, others, given = (
                np.atleast_1d(each).cumsum(axis=-1) for each in (first, second, values)
            )
            is_total = np.isclose(sums, others, rtol=_SAME_SUM, atol=0)
            if not np.allclose(given[is_total], sums[is_total]):
                raise InputError(f"In {name}, each set of probabilities must add up to 1.")
        return variables

    def _find_needed(self, point: Arrays) -> list[str]:
        """Return the variables without which the simulated data would differ."""

        def draw(without: str) -> Array | None:
            rest = {name: values for name, values in point.items() if name != without}
            with contextlib.suppress(KeyError, TypeError, *_UNSOUND), np.errstate(all="ignore"):
                return self._posterior.draw_observed(rest, np.random.default_rng(0))
            return None

        whole: Any = draw(without="")
        return [name for name in point if not np.array_equal(draw(name), whole)]  # type: ignore[arg-type]

    def as_data(self, observed: Arrays) -> Dataset:
        given, original = self.observations, self._posterior.data
        variables = {"y": given.observed["y"]._replace(values=observed["y"]), **given.covariates}
        tables = {
            name: pd.DataFrame(values, columns=given.coords.get(dims[1])) if dims[1:] else values
            for name, (dims, values) in variables.items()
        }
        others = {} if original.is_frame else {k: v for k, v in original.items() if k != "weights"}
        levels = given.stored_settings.get("other_data", {})
        return Dataset({**others, **tables, **levels}, is_stored=True)


def _require_shapes(variables: Arrays, examples: Mapping[str, Variable]) -> None:
    """Raise if a draw of some variable has another shape than one of its `examples`."""
    for name in variables.keys() & examples.keys():
        shape, wanted = variables[name].shape[1:], examples[name].values.shape[1:]
        if shape != wanted:
            raise InputError(f"{name} has the shape {shape}, and with these data needs {wanted}.")
