"""A search among a family's forms by Laplace's approximation, which leaves few to be sampled."""

import contextlib
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from scipy.special import logsumexp

from slt_stan import resources
from slt_stan.core import Array
from slt_stan.dataset import Dataset
from slt_stan.families.base import MAX_PARAMETERS
from slt_stan.families.composed import Composed
from slt_stan.families.protocol import NestedModel
from slt_stan.inference import laplace
from slt_stan.results import InputError
from slt_stan.selection import forms
from slt_stan.selection.size_prior import SizePrior

_MOST_ROUNDS = 3  # of amendments
_HOPELESS = 10  # nats behind the best form, beyond the errors of the approximation


class Screened(NamedTuple):
    """A form at its best size, with Laplace's free energy there."""

    model: NestedModel
    free_energy: float
    charge: float  # added to that, it gives minus the form's log posterior, over all its sizes
    mcse: float = math.nan  # until the free energy has been sampled

    @property
    def energy(self) -> float:
        """Minus the log posterior of the form, up to a constant."""
        return self.free_energy + self.charge


class _Fit(NamedTuple):
    """One size of one form."""

    model: Composed
    free_energy: float
    energy: float  # with the prior over forms and sizes
    membership: Array  # (component, distinct row), at the mode


def screen(
    model: NestedModel,
    data: Dataset,
    sizes: Sequence[int],
    prior: SizePrior,
    fixed: Collection[str],
) -> list[Screened]:
    """Return the forms that were tried, best first. It is empty if there is nothing to choose.

    `model` is the form to begin with, at a size that every form must allow. `fixed` names the
    settings that the user gave. The search has a seed of its own, so that calls with different
    seeds give tables of the same form.
    """
    posterior = model.resized(sizes[0]).bind(data)
    has_layouts = len(forms.list_layouts(posterior, fixed)) > 1
    if not (has_layouts or forms.list_amendable(posterior, fixed)):
        return []
    search = _Search(model, data, sizes, prior, fixed, np.random.default_rng(0))
    with resources.one_thread(), np.errstate(all="ignore"):
        search.run()
    return search.rank()


@dataclass
class _Search:
    """It goes from the best form so far to its other layouts, and to what its fits suggest."""

    first: NestedModel
    data: Dataset
    sizes: Sequence[int]
    prior: SizePrior
    fixed: Collection[str]
    rng: np.random.Generator
    fits: dict[Any, dict[int, _Fit | None]] = field(default_factory=dict)  # by form, and by size

    def run(self) -> None:
        """Try forms until the best has no neighbour that is better."""
        self._try(self.first, self.sizes[0])
        for rounds in range(_MOST_ROUNDS):
            leader = self._find_best().model
            for layout in forms.list_layouts(leader.bind(self.data), self.fixed):
                self._try(layout, leader.size if rounds else self.sizes[0])
            leader = self._find_best().model
            if not rounds:
                for guess in (forms.take_logs, forms.join_closest):
                    self._try(guess(leader.bind(self.data), self.fixed), leader.size)
            # A size that is too large has patched the misfit, so the smaller ones are asked too.
            for size in self.sizes[: self.sizes.index(leader.size) + 1]:
                fit = self._fit(leader, size)
                if fit:
                    self._try(
                        forms.amend(fit.model.bind(self.data), fit.membership, self.fixed), size
                    )
            if self._find_best().model.resized(1) == leader.resized(1):
                break

    def rank(self) -> list[Screened]:
        """Return the forms that could be fitted, best first."""
        screened = []
        for by_size in self.fits.values():
            fits = list(filter(None, by_size.values()))
            if fits:
                best = min(fits, key=lambda fit: fit.energy)
                energy = -logsumexp([-fit.energy for fit in fits])
                screened.append(Screened(best.model, best.free_energy, energy - best.free_energy))
        return sorted(screened, key=lambda each: each.energy)

    def _list_fits(self) -> list[_Fit]:
        """Return the fits of all forms and sizes, best first."""
        fits = (fit for by_size in self.fits.values() for fit in by_size.values() if fit)
        return sorted(fits, key=lambda fit: fit.energy)

    def _find_best(self) -> _Fit:
        """Return the best fit of any form and size."""
        return self._list_fits()[0]

    def _try(self, model: NestedModel, start: int) -> None:
        """Fit a form at the size `start`, and at any smaller or larger that may be better."""
        if model.resized(self.first.size).n_parameters(self.data) > MAX_PARAMETERS:
            return
        place = self.sizes.index(start)
        for sizes in (self.sizes[place::-1], self.sizes[place:]):
            energies = []
            for left, size in zip(reversed(range(len(sizes))), sizes, strict=True):
                fit = self._fit(model, size)
                if not fit:
                    break
                energies.append(fit.energy)
                if _is_enough(energies, left, self._find_best().energy):
                    break

    def _fit(self, model: NestedModel, size: int) -> _Fit | None:
        """Return a form's fit at one size, or None if it does not suit the data."""
        by_size = self.fits.setdefault(model.resized(1), {})
        if size not in by_size:
            by_size[size] = None
            # The data are sound, as the first form took them.
            with contextlib.suppress(InputError):
                by_size[size] = self._approximate(model.resized(size).bind(self.data))
        return by_size[size]

    def _approximate(self, posterior: Any) -> _Fit:
        """Return the fit of one size, which also starts from the classes of the best rivals."""
        density, size = posterior.density, posterior.model.size
        rivals = [fit.membership for fit in self._list_fits() if fit.model.size == size][:2]
        starts = density.starts(laplace.STARTS if size > 1 else 1, self.rng, rivals)
        mode, free_energy = laplace.approximate(density, starts)
        energy = free_energy + forms.compute_cost(posterior) - self.prior.log_mass(size)
        return _Fit(posterior.model, free_energy, energy, density.memberships(mode[None])[0])


def _is_enough(energies: Sequence[float], left: int, best: float) -> bool:
    """Tell whether a form's `left` further sizes can be skipped, after these of its energies.

    One size may be worse than both its neighbours, so a form near the best is given two more.
    """
    since_best = len(energies) - 1 - int(np.argmin(energies))
    if len(energies) < 2 or since_best > 1:
        return since_best > 1
    pace = max(0, *-np.diff(energies[-3:]))
    return bool(min(energies) - left * pace > best + _HOPELESS)
