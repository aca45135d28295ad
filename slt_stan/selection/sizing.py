"""`choose_size`: the posterior over a family's sizes, with the table that a journal asks for."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import softmax

from slt_stan import arguments, clustering, progress, router
from slt_stan.core import Array
from slt_stan.dataset import Data, Dataset
from slt_stan.doubts import Code, Doubt
from slt_stan.families import restarts
from slt_stan.families.composed import ClassesPosterior
from slt_stan.families.protocol import CLEAR_LEAD, Family, NestedModel
from slt_stan.free_energies.result import FreeEnergy
from slt_stan.posterior.base import Posterior
from slt_stan.report import Report, Reported
from slt_stan.results import InputError
from slt_stan.selection import nested, size_prior, unfinished
from slt_stan.selection.ranking import CLOSE_CALL, Ranking, write_advice
from slt_stan.settings import Settings

LARGEST_UNASKED = 10  # the largest size that is tried, unless the user lists the sizes
_NEGLIGIBLE = 0.01  # the posterior probability of all larger sizes, below which the search stops
# In nats. The first leaves an MCSE of at most 0.035 in a probability. The second is for the sizes
# after one that is under half as probable as the best, which cost the most and matter the least.
_PRECISION, _ROUGH_PRECISION = 0.1, 0.3
_REMARKS = {
    "unsettled": "searches for that maximum disagree, and log_lik is the best that they found",
    "no_maximum": "the likelihood has no maximum",
}


class SizeTable(Ranking):
    """A row for each size, from the smallest up."""

    def _write_caption(self) -> list[str]:
        of_maximum = [name for name in ("log_lik", "entropy", "smallest_class") if name in self]
        lines = [
            write_advice(self),
            "bic and free_energy are in nats; lower is better. Most journals print twice this bic.",
            f"At the maximum likelihood: {', '.join(of_maximum)}.",
        ]
        for key, remark in _REMARKS.items():
            sizes = [str(size) for size in self.attrs.get(key, ()) if size in self.index]
            if sizes:
                lines.append(f"At size {', '.join(sizes)}, {remark}.")
        return lines

    def _select_numbers(self) -> pd.DataFrame:
        chances = ["probability", "probability_mcse"]
        shown = super()._select_numbers().astype(dict.fromkeys(chances, object))
        shown[chances] = self[chances].map("{:.3f}".format)
        return shown.rename(columns=lambda name: "mcse" if name.endswith("_mcse") else name)


@dataclass(frozen=True, repr=False, eq=False)
class SizeChoice(Reported):
    """What `choose_size` found.

    size: the most probable one.
    table: a row for each size that was tried.
    results: the free energy of each size. Its `.fit` is that size's posterior.
    """

    size: int
    table: pd.DataFrame
    results: Mapping[int, FreeEnergy]
    _maximum: Array | None = field(kw_only=True)  # its position, if there is one
    _has_components: bool = field(kw_only=True)

    @functools.cached_property
    def clusters(self) -> clustering.Clusters | None:
        """The components at that size, beside their maximum-likelihood values. None for a family
        that has no components."""
        if not self._has_components:
            return None
        return clustering.beside_maximum(self.results[self.size].fit, self._maximum)

    @property
    def warnings(self) -> tuple[str, ...]:
        """Those of the table, and any more that the clusters have."""
        in_table = {text for cell in self.table["warnings"] for text in cell.splitlines()}
        of_clusters = self.clusters.warnings if self.clusters else ()
        return (*self.table.notes(), *(doubt for doubt in of_clusters if doubt not in in_table))

    def report(self) -> Report:
        """Return the table of sizes, and then any clusters of the chosen one."""
        of_clusters = self.clusters.report().sections if self.clusters else ()
        return Report([*self.table.report().sections, *of_clusters], self.warnings)


class _Trials(NamedTuple):
    """The sizes that were fitted, from the smallest up."""

    models: dict[int, NestedModel]
    results: dict[int, FreeEnergy]
    rows: list[dict[str, float]]  # the columns that rest on each one's maximum likelihood

    def energies(self, prior: size_prior.SizePrior) -> Array:
        """Return minus the log posterior of each size, up to a constant."""
        return prior.energies({size: result.value for size, result in self.results.items()})

    def list_finished(self) -> unfinished.Rows:
        """Return the free energies so far, each as a row."""
        return {f"size {size}": {"free_energy": result} for size, result in self.results.items()}


def choose_size(
    family: type[NestedModel],
    data: Data,
    sizes: Iterable[int] | None = None,
    *,
    seed: int | None = None,
    show_progress: bool = True,
    **settings: Any,
) -> SizeChoice:
    """How many classes, components, states, factors, ranks or units the data support.

    The answer is the posterior over sizes. Its prior is Poisson(1) for latent classes and mixtures,
    geometric(1/2) for hidden states and units, and otherwise uniform.

    The result has `.size`, `.table`, `.clusters` and `.results`.

    family: a class such as `LatentClass`.
    sizes: those to try. By default the size grows until it is two beyond the best, and larger ones
        would have under 1% of the probability; or until it is 10.
    settings: keywords of the family, and options of `free_energy`. Here `precision` is 0.1 by
        default, or 0.3 well past the best size.
    """
    smallest, options = _make_smallest(family, settings)
    dataset = Dataset.of(data)
    seed = arguments.seed_or_random(seed)
    prior = size_prior.choose(smallest)
    is_open_ended = sizes is None
    candidates = (
        _grow_sizes(smallest, dataset) if is_open_ended else _bind_sizes(smallest, sizes, dataset)
    )
    trials = _Trials({}, {}, [])
    with (
        unfinished.shown_on_interrupt(trials.list_finished),
        progress.shown(show_progress),
        progress.bar("Fitting", unit="sizes") as advance,
    ):
        _fit_sizes(trials, candidates, prior, options, seed, advance, stops_early=is_open_ended)
        table = _make_table(trials.rows, trials.results, prior)
        _mark_maxima(table, trials.models, dataset, seed)
        size = int(table["probability"].idxmax())
        doubts = nested.doubt_winner(trials.models, dataset, size, seed).get(size, ())
    for doubt in [*doubts, *_doubt_close_call(table, trials.energies(prior))]:
        _add_warning(table, size, doubt)
    table.attrs["seed"] = seed
    has_components = "entropy" in table
    maximum = None
    if has_components and math.isfinite(table.loc[size, "smallest_class"]):
        maximum = trials.models[size].maximum(dataset, seed).position  # type: ignore[attr-defined]
    return SizeChoice(size, table, trials.results, _maximum=maximum, _has_components=has_components)


def _fit_sizes(
    trials: _Trials,
    candidates: Iterable[tuple[NestedModel, Posterior]],
    prior: size_prior.SizePrior,
    options: dict[str, Any],
    seed: int,
    advance: Callable[[int], Any],
    *,
    stops_early: bool,
) -> None:
    """Add each size's free energy and maximum to `trials`. It may stop at negligible ones."""
    precision = _PRECISION
    for model, posterior in candidates:
        # A stream for each size, so that their errors are independent.
        size_seed = int(np.random.SeedSequence([seed, model.size]).generate_state(1)[0])
        settings = Settings.of({"precision": precision} | options, size_seed, for_free_energy=True)
        trials.models[model.size] = model
        trials.results[model.size] = router.route_free_energy(posterior, settings).run()
        of_smaller = np.nanmax([-math.inf, *(row["log_lik"] for row in trials.rows)])
        trials.rows.append(_describe_maximum(model, posterior, seed, of_smaller))
        advance(1)
        energies = trials.energies(prior)
        if stops_early and is_enough(energies):
            break
        is_past_best = energies[-1] > energies.min() + math.log(2)
        precision = _ROUGH_PRECISION if is_past_best else _PRECISION


def is_enough(energies: Array) -> bool:
    """Tell whether all larger sizes together are negligible.

    The probability is taken to go on falling as it last did. One size may be worse than both its
    neighbours, so two must have followed the best.
    """
    if energies.argmin() >= len(energies) - 2 or energies[-1] <= energies[-2]:
        return False
    ratio = math.exp(energies[-2] - energies[-1])
    return bool(softmax(-energies)[-1] * ratio < _NEGLIGIBLE * (1 - ratio))


def _make_smallest(family: Any, keywords: Mapping[str, Any]) -> tuple[NestedModel, dict[str, Any]]:
    """Return the family's smallest model, and the keywords that are not the family's."""
    is_class = isinstance(family, type) and dataclasses.is_dataclass(family)
    if not (is_class and hasattr(family, "maximum_log_lik")):
        raise InputError(
            "choose_size takes a family that has sizes, such as slt.LatentClass: the class itself, "
            "with its settings as further keywords. To rank other models, use slt.select."
        )
    size, *names = (each.name for each in dataclasses.fields(family))
    if size in keywords:
        raise InputError(f"{size} is what choose_size chooses. To try only some, pass sizes=.")
    of_family = {name: value for name, value in keywords.items() if name in names}
    model: NestedModel = family(1, **of_family)
    with contextlib.suppress(InputError):
        model = model.resized(0)
    return model, {name: value for name, value in keywords.items() if name not in of_family}


def _grow_sizes(model: NestedModel, data: Dataset) -> Iterator[tuple[NestedModel, Posterior]]:
    """Yield this size and each larger one with its posterior, until one cannot be fitted."""
    yield model, model.bind(data)
    while model.size < LARGEST_UNASKED:
        if isinstance(model, Family) and model.is_saturated(data):
            return
        try:
            model = model.resized(model.size + 1)
            posterior = model.bind(data)
        except InputError as error:  # the data are sound, as a smaller size took them
            progress.say(f"Size {model.size} is not tried. {error}")
            return
        yield model, posterior


def _bind_sizes(
    smallest: NestedModel, sizes: Any, data: Dataset
) -> list[tuple[NestedModel, Posterior]]:
    """Return these sizes with their posteriors, so that all are checked before any is fitted."""
    if isinstance(sizes, str) or not isinstance(sizes, Iterable):
        raise InputError(f"sizes must list the sizes to try, as range(1, 7) does; got {sizes!r}.")
    models = {model.size: model for model in map(smallest.resized, sizes)}
    if not models:
        raise InputError("sizes is empty. Leave it out, or list the sizes to try.")
    return [(models[size], models[size].bind(data)) for size in sorted(models)]


def _describe_maximum(
    model: NestedModel, posterior: Posterior, seed: int, of_smaller: float
) -> dict[str, float]:
    """Return the columns that need a maximum. `of_smaller` is the best of the smaller sizes."""
    data = posterior.data
    count = model.n_parameters(data)
    row = {"log_lik": math.nan, "parameters": count, "bic": math.nan}
    if isinstance(posterior, ClassesPosterior):
        row |= {"entropy": math.nan, "smallest_class": math.nan}
    try:
        row["log_lik"] = model.maximum_log_lik(data, seed)
    except InputError:  # there is none, which the table's caption says
        return row
    if row["log_lik"] < of_smaller - restarts.SAME:
        row["log_lik"] = of_smaller  # that fit is in this model too, with a component to spare
    elif isinstance(posterior, ClassesPosterior):
        density = posterior.density
        maximum = posterior.model.maximum(data, seed)
        membership = density.memberships(maximum.position[None])[0].T
        row["entropy"] = clustering.relative_entropy(membership, density.rows.counts)
        row["smallest_class"] = np.average(membership, 0, density.rows.counts).min()
    row["bic"] = count / 2 * math.log(posterior.observations.n or 1) - row["log_lik"]
    return row


def _mark_maxima(
    table: SizeTable, models: Mapping[int, NestedModel], data: Dataset, seed: int
) -> None:
    """Note the sizes whose maximum is missing or in doubt. Warn where a reader would rely on it."""
    missing = table.index[table["log_lik"].isna()].tolist()
    present = [size for size in models if size not in missing]
    unsettled = [size for size in present if not nested.is_settled(models[size], data, seed)]
    table.attrs |= {"no_maximum": missing, "unsettled": unsettled}
    for size in unsettled:
        is_near_best = table.loc[size, "bic"] < table["bic"].min() + CLEAR_LEAD
        if is_near_best or size == table["probability"].idxmax():
            _add_warning(table, size, nested.UNSETTLED)


def _add_warning(table: SizeTable, size: int, doubt: Doubt) -> None:
    """Add a line to one size's warnings."""
    table.loc[size, "warnings"] = f"{table.loc[size, 'warnings']}\n{doubt}".strip()


def _make_table(
    rows: list[dict[str, float]], results: Mapping[int, FreeEnergy], prior: size_prior.SizePrior
) -> SizeTable:
    """Return the columns at each maximum, beside the free energies and the sizes' posterior."""
    table = SizeTable(rows, pd.Index(list(results), name="size"))
    values = {size: result.value for size, result in results.items()}
    errors = np.array([result.mcse for result in results.values()])
    probability, mcse = size_prior.compute_probabilities(prior.energies(values), errors)
    columns = {"free_energy": list(values.values()), "free_energy_mcse": errors}
    columns |= {"probability": probability, "probability_mcse": mcse}
    for place, (name, column) in enumerate(columns.items(), 3):
        table.insert(place, name, column)
    table["warnings"] = ["\n".join(result.warnings) for result in results.values()]
    table.attrs |= {"criterion": "free_energy", "prior": prior.name}
    table.attrs["sizes"] = {size: size for size in results}
    return table


def _doubt_close_call(table: pd.DataFrame, energies: Array) -> list[Doubt]:
    """Return a doubt if Monte Carlo error could swap the two most probable sizes."""
    two = np.argsort(energies)[:2]
    error = np.linalg.norm(table["free_energy_mcse"].iloc[two])
    if len(two) < 2 or np.ptp(energies[two]) > CLOSE_CALL * error:
        return []
    return [
        Doubt(
            Code.CLOSE_CALL,
            f"Sizes {' and '.join(map(str, table.index[two]))} are about equally probable, so "
            "another seed could choose the other. Report both.",
        )
    ]
