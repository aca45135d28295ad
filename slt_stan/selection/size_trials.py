"""The free energies of one form's sizes: how far to go, and how precisely."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.special import softmax

from slt_stan import progress, router
from slt_stan.core import Array
from slt_stan.dataset import Dataset
from slt_stan.doubts import Code, has_code
from slt_stan.families.protocol import Family, NestedModel
from slt_stan.free_energies.result import FreeEnergy
from slt_stan.inference.emptying import STUCK
from slt_stan.posterior.base import Posterior
from slt_stan.results import InputError
from slt_stan.selection import size_prior, unfinished
from slt_stan.settings import Settings

LARGEST_UNASKED = 10  # the largest size that is tried, unless the user lists the sizes
_NEGLIGIBLE = 0.01  # the posterior probability of all larger sizes, below which the search stops
# In nats. Every size gets the first. One that leaves the choice in doubt is estimated again, with
# the second.
_ROUGH_PRECISION, _PRECISION = 0.3, 0.1
_MOST_ERROR = 0.035  # of a probability
OF_SAMPLING = (Code.POOR_OVERLAP, Code.CHAINS_DISAGREE, Code.UNVISITED_MODE)
# A size is out of reach if it is so many nats behind the best, after a miss of so many MCSE.
_OUT_OF_REACH, _WORST_MISS = 5, 10


@dataclass
class Trials:
    """The sizes that were fitted, from the smallest up. `advance` is told of each estimate."""

    data: Dataset
    prior: size_prior.SizePrior
    options: Mapping[str, Any]
    seed: int
    advance: Callable[[int], object]
    posteriors: dict[int, Posterior] = field(default_factory=dict)
    results: dict[int, FreeEnergy] = field(default_factory=dict)
    _rough: dict[Any, FreeEnergy] = field(default_factory=dict)  # by model, of any form

    @property
    def energies(self) -> Array:
        """Minus the log posterior of each size, up to a constant."""
        return self.prior.energies({size: result.value for size, result in self.results.items()})

    @property
    def best(self) -> int:
        """The most probable size."""
        return list(self.results)[self.energies.argmin()]

    def compute_probabilities(self) -> tuple[Array, Array]:
        """Return each size's probability, and its MCSE."""
        errors = np.array([result.mcse for result in self.results.values()])
        return size_prior.compute_probabilities(self.energies, errors)

    def list_finished(self) -> unfinished.Rows:
        """Return the free energies so far, each as a row."""
        return {f"size {size}": {"free_energy": result} for size, result in self.results.items()}

    def estimate(self, model: NestedModel) -> FreeEnergy:
        """Return the rough free energy of any form and size, which is found only once."""
        if model not in self._rough:
            self._rough[model] = self._run(model, _ROUGH_PRECISION)
        return self._rough[model]

    def fit_sizes(self, posteriors: Iterable[Posterior], at_least: int) -> None:
        """Add each size's free energy. Beyond `at_least`, stop where larger ones are negligible."""
        for posterior in posteriors:
            model: Any = posterior.model
            self.posteriors[model.size] = posterior
            self.results[model.size] = self.estimate(model)
            if model.size > at_least and self._is_last(model.size):
                break
        renewed: set[int] = set()
        for size, posterior in self.posteriors.items():
            rests_on_smaller = self.results[size].attrs["estimator"] == "emptying"
            if self._needs_more(size):
                # Populations take minutes over a spare component, and settle nothing.
                is_spare = size > self.best
                self.results[size] = self._run(posterior.model, _PRECISION, is_quick=is_spare)
            elif rests_on_smaller and size - 1 in renewed:
                self.results[size] = self._run(posterior.model, _ROUGH_PRECISION)
            else:
                continue
            renewed.add(size)

    def is_out_of_reach(self, size: int) -> bool:
        """Tell whether a size is too far behind the best for any likely error to matter."""
        behind = self.energies[list(self.results).index(size)] - self.energies.min()
        return bool(behind > _OUT_OF_REACH + _WORST_MISS * self.results[size].mcse)

    def _is_last(self, size: int) -> bool:
        """Tell whether the sizes beyond this one can be left untried."""
        if self._is_stuck(size):  # the chains of a larger one would be stuck too
            return True
        # One size may be worse than both its neighbours, so two must follow the best, unless the
        # chains have already left a component empty.
        is_spare = self.results[size].attrs["estimator"] == "emptying"
        return size >= self.best + (1 if is_spare else 2) and is_enough(self.energies)

    def _is_stuck(self, size: int) -> bool:
        """Tell whether a size has a spare component that its chains seldom empty or fill."""
        return STUCK in self.results[size].warnings and size > self.best

    def _needs_more(self, size: int) -> bool:
        """Tell whether a size's doubts or its error bear on the choice, and more work may help."""
        result = self.results[size]
        if self.is_out_of_reach(size) or self._is_stuck(size):
            return False
        if has_code(result.warnings, *OF_SAMPLING):
            return True
        probability, errors = self.compute_probabilities()
        own = probability[list(self.results).index(size)]
        matters = errors.max() > _MOST_ERROR and own * (1 - own) * result.mcse > _MOST_ERROR / 2
        return bool(matters and result.mcse > _PRECISION and "precision" not in self.options)

    def _run(self, model: Any, precision: float, *, is_quick: bool = True) -> FreeEnergy:
        """Return a free energy, which may rest on that of the size below."""
        below: Any = self.posteriors.get(model.size - 1)
        is_below = below is not None and below.model.resized(model.size) == model
        smaller = self.results[model.size - 1] if is_below else None
        options = {"precision": precision, **self.options}
        # A stream for each estimate, so that their errors are independent.
        stream = np.random.SeedSequence([self.seed, model.size, precision == _ROUGH_PRECISION])
        settings = Settings.of(options, int(stream.generate_state(1)[0]), for_free_energy=True)
        settings = settings.replace(is_quick=is_quick, smaller=smaller)
        result = router.route_free_energy(model.bind(self.data), settings).run()
        self.advance(1)
        return result


def is_enough(energies: Array) -> bool:
    """Tell whether all larger sizes together are negligible.

    The probability is taken to go on falling as it last did.
    """
    if energies[-1] <= energies[-2]:
        return False
    ratio = math.exp(energies[-2] - energies[-1])
    return bool(softmax(-energies)[-1] * ratio < _NEGLIGIBLE * (1 - ratio))


def grow_sizes(model: NestedModel, data: Dataset) -> Iterator[Posterior]:
    """Yield the posterior of this size and of each larger one, until one cannot be fitted."""
    yield model.bind(data)
    while model.size < LARGEST_UNASKED:
        if isinstance(model, Family) and model.is_saturated(data):
            return
        try:
            model = model.resized(model.size + 1)
            posterior = model.bind(data)
        except InputError as error:  # the data are sound, as a smaller size took them
            progress.say(f"Size {model.size} is not tried. {error}")
            return
        yield posterior
