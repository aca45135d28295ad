"""The units of a built-in family, each scored as new data under the fit's own priors and scales."""

from collections.abc import Callable, Iterator

import numpy as np
import xarray as xr

from slt_stan.core import BLOCK_VALUES, Array, LogDensity
from slt_stan.dataset import Dataset
from slt_stan.engines.options import Options
from slt_stan.families.composed import ClassesPosterior
from slt_stan.families.posterior import FamilyPosterior
from slt_stan.families.sequences import MarkovChain
from slt_stan.groups.fading import Source, Unit
from slt_stan.inference.labels import Labelled
from slt_stan.inference.target import thin
from slt_stan.posterior.observations import OBSERVATION, Arrays

_MOST_DRAWS = 16_000
_AT_BOUND = 30.0  # a logit that is still apart from 0 and 1
_STARTS = 8  # in the search for modes
_DIFFERENCE = 1e-7  # the step of a forward difference, which only has to steer Hamiltonian paths


class FamilySource(Source):
    """The fit of a family: on its NumPy density if it has one, and else on the interpreter."""

    _compute_output: Callable[[Array], dict[str, Array]]

    def __init__(self, posterior: FamilyPosterior, variables: Arrays, seed: int) -> None:
        self._posterior, self._seed = posterior, seed
        parameters = posterior.to_parameters(
            {name: thin(values, _MOST_DRAWS) for name, values in variables.items()}
        )
        density = posterior.density
        if density:
            draws = density.layout.unconstrain(parameters)
            self.target = Labelled(density, density.layout.dimension).fit_labels(draws)
            self.draws = self.target.relabel(draws, np.random.default_rng(seed))
            self.has_labels = True
            self._compute_output = density.layout.constrain
        else:
            engine = posterior.program.choose("stanli").engine
            self.target = stan = posterior.make_stan_target(engine, Options(), seed)
            draws = stan.whole.unconstrain(parameters)
            self.draws = np.nan_to_num(draws, posinf=_AT_BOUND, neginf=-_AT_BOUND)
            self._compute_output = stan.whole.outputs

    def take(self, is_left_out: Array) -> Unit:
        posterior = self._posterior
        rows = self._select_rows(is_left_out)
        if not isinstance(posterior, ClassesPosterior):
            return Unit(self._differentiate(rows), self.target.starts)

        def find_starts(rng: np.random.Generator) -> list[Array]:
            """Return fits to the other rows, which may use a class that this unit had taken."""
            others = posterior.make_density_of(self._select_rows(~is_left_out))
            return [others.starts(_STARTS, rng)]

        return Unit(posterior.make_density_of(rows).likelihood, find_starts)

    def compute_terms(self, positions: Array, rows: Dataset | None = None) -> Iterator[Array]:
        output = {name: values[None] for name, values in self._compute_output(positions).items()}
        variables = self._posterior.to_variables(output)
        merged = {name: variable.values[0] for name, variable in variables.items()}
        return self._posterior.compute_terms(merged, self._seed, rows)

    def _select_rows(self, is_chosen: Array) -> Dataset:
        """Return the data of these terms alone. A row's weight counts its people among them."""
        posterior, data = self._posterior, self._posterior.data
        weights = np.asarray(data.get("weights", np.ones(len(data["y"])))).astype(int)
        kept = np.flatnonzero(weights)
        membership = getattr(posterior, "membership", None)
        if isinstance(membership, MarkovChain):
            lengths = np.diff(membership.firsts, append=len(membership.order))
            chosen = membership.order[is_chosen.repeat(lengths)]
        else:
            chosen = np.arange(len(kept)).repeat(weights[kept])[is_chosen]
        rows, counts = np.unique(kept[chosen], return_counts=True)
        selected = {
            name: values[rows] if _is_by_row(values) else values for name, values in data.items()
        }
        if "weights" in data:
            selected["weights"] = counts
        return Dataset(selected, is_stored=True)

    def _differentiate(self, rows: Dataset) -> LogDensity:
        """Return the log likelihood of these rows, with its gradient by differences."""
        dimension = self.draws.shape[1]
        steps = np.vstack([np.zeros(dimension), _DIFFERENCE * np.eye(dimension)])

        def evaluate(positions: Array) -> Array:
            moved = np.concatenate(positions[:, None] + steps)
            total = sum(block.sum(axis=1) for block in self.compute_terms(moved, rows))
            return np.reshape(total, (len(positions), -1))

        def log_lik(positions: Array) -> tuple[Array, Array]:
            if not len(positions):
                return np.empty(0), positions
            batches = min(len(positions), 1 + len(positions) * steps.size // BLOCK_VALUES)
            values = np.vstack([evaluate(some) for some in np.array_split(positions, batches)])
            return values[:, 0], (values[:, 1:] - values[:, :1]) / _DIFFERENCE

        return log_lik


def _is_by_row(values: object) -> bool:
    """Tell whether a variable of a fit's stored data has an entry for each row."""
    return isinstance(values, xr.DataArray) and values.dims[:1] == (OBSERVATION,)
