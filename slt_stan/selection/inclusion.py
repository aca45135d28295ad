"""Each term's Bayes factor, over all the models that hold it and all that do not."""

import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import expit, logit, logsumexp, softmax

from slt_stan import arguments, executors, progress, resources
from slt_stan.core import Array, mcse
from slt_stan.dataset import Data, Dataset
from slt_stan.draws.fits import SAMPLE_DIMS
from slt_stan.inference.mixture import resample
from slt_stan.program import hypothesis
from slt_stan.program.stan_model import StanModel
from slt_stan.report import Report, Reported, Section
from slt_stan.results import Estimate, InputError
from slt_stan.selection import improper
from slt_stan.selection.ranking import Ranking, rank
from slt_stan.selection.weighing import Submodel, Weighed, Weigher, without
from slt_stan.settings import Settings

MAX_MODELS = 1024
_DRAWS = (4, 1000)
_SOURCES_TRIED = 2


@dataclass(frozen=True, repr=False)
class Inclusion(Reported):
    """What `inclusion` returns: the evidence for each term, and the average over the models.

    terms: for each term, the log Bayes factor for including it and its probability, with MCSEs.
    models: the ranking of the models that were weighed.
    draws: the posterior, averaged over the models. Its `model` names each draw's.
    """

    terms: pd.DataFrame
    models: Ranking
    draws: xr.DataTree

    def report(self) -> Report:
        """Return the terms, and then the ranking of the models."""
        terms = Section(["Bayes factors for including each term:"], self.terms)
        models = self.models.report()
        return Report([terms, *models.sections], models.warnings)


def inclusion(
    model: StanModel,
    data: Data,
    terms: Sequence[Any] | Mapping[Any, Any],
    *,
    models: Sequence[Sequence[Any]] | None = None,
    seed: int | None = None,
    client: Any = None,
    workers: int | None = None,
    show_progress: bool = True,
    **options: Any,
) -> Inclusion:
    """Weigh the models that hold some of the terms at zero, each with equal prior probability.

    terms: parameters or their elements, such as "b[1]", "b[2:4]" or "tau". A list of those is one
        term too. A mapping gives them names of your own.
    models: for each model to weigh, the terms that it includes. By default every subset.
    client, workers: as for `study`.
    options: those of `free_energy`, such as precision.
    """
    if not isinstance(model, StanModel):
        raise InputError(f"inclusion takes a StanModel; got {arguments.brief(model)}.")
    if options.get("fraction") or options.get("fit") is not None:
        raise InputError("inclusion samples for itself, and needs proper priors on the terms.")
    executors.require_one(client, workers)
    dataset, seed = Dataset.of(data), arguments.seed_or_random(seed)
    parts = hypothesis.named_parts(model, dataset, terms, "terms")
    subsets = _subsets(list(parts), models)
    settings = Settings.of(options, seed, for_free_energy=True)
    held = [
        tuple(str(part) for name in parts if name not in own for part in parts[name])
        for own in subsets
    ]
    with progress.shown(show_progress), resources.one_thread():
        ends = {own: without(model, own).bind(dataset) for own in (held[0], held[-1])}
        window = improper.window(ends, settings)
        weigher = Weigher(model.given(*window.hypotheses), dataset, settings)
        found = _weighed(weigher, held, seed, client, workers)
        names = [" + ".join(str(k) for k in parts if k in own) or "none" for own in subsets]
        values = np.array([_free_energy(each, found).value for each in found])
        draws = _averaged(weigher, held, found, names, softmax(-values), seed)
    rows: dict[Hashable, dict[str, Estimate]] = {
        name: {"free_energy": _free_energy(each, found)}
        for name, each in zip(names, found, strict=True)
    }
    table = rank(rows, "free_energy")
    improper.without_free_energies(table, window.names)
    table.attrs["seed"] = seed
    holds = {term: np.array([term in own for own in subsets]) for term in parts}
    records = [_of_term(values, found, is_in) for is_in in holds.values()]
    index = pd.Index(list(parts), name="term", tupleize_cols=False)
    return Inclusion(pd.DataFrame(records, index), table, draws)


def _subsets(
    terms: list[Hashable], given: Sequence[Sequence[Any]] | None
) -> list[frozenset[Hashable]]:
    """The largest first."""
    if (2 ** len(terms) if given is None else len(given)) > MAX_MODELS:
        raise InputError(
            f"That is more than {MAX_MODELS} models, the limit. Join some terms in blocks, or list "
            "the models with models=."
        )
    if given is None:
        sizes = range(len(terms), -1, -1)
        return [frozenset(own) for k in sizes for own in itertools.combinations(terms, k)]
    subsets = [frozenset([own] if isinstance(own, str) else own) for own in given]
    if unknown := [term for own in subsets for term in own if term not in terms]:
        raise InputError(f"models names {unknown[0]!r}, which is not among the terms: {terms}.")
    if len(set(subsets)) < max(len(subsets), 2):
        raise InputError("models must list two or more different sets of terms, each once.")
    return sorted(subsets, key=len, reverse=True)


def _weighed(
    weigher: Weigher, held: list[tuple[str, ...]], seed: int, client: Any, workers: int | None
) -> list[Weighed]:
    """In waves, so that each model can borrow from the nearest larger ones that were fitted."""
    found: dict[int, Weighed] = {}
    seeds = np.random.SeedSequence(seed).generate_state(len(held)).tolist()

    def job(number: int) -> Submodel:
        larger = [k for k in sorted(found) if set(held[k]) < set(held[number])]
        lent = (found[k].to_lend for k in sorted(larger, key=lambda k: -len(held[k])))
        return Submodel(
            number, held[number], seeds[number], list(filter(None, lent))[:_SOURCES_TRIED]
        )

    with progress.bar("Weighing models", len(held)) as advance:

        def finished(done: Submodel, result: Weighed) -> None:
            found[done.number] = result
            advance(1)

        for size in sorted(set(map(len, held))):
            jobs = [job(k) for k, own in enumerate(held) if len(own) == size]
            executors.execute(weigher.on_cores, jobs, finished, client, workers)
    return [found[k] for k in range(len(held))]


def _free_energy(own: Weighed, found: Sequence[Weighed]) -> Estimate:
    if own.influence is None:
        return own.free_energy
    source, gap = found[own.source].free_energy, own.free_energy
    return Estimate(source.value + gap.value, float(np.hypot(source.mcse, gap.mcse)))


def _of_term(values: Array, found: Sequence[Weighed], is_in: Array) -> dict[str, float]:
    share, log_odds, error = float(is_in.mean()), np.nan, np.nan
    if 0 < share < 1:
        log_odds = logsumexp(-values[is_in]) - logsumexp(-values[~is_in])
        slopes = np.zeros(len(values))
        slopes[is_in], slopes[~is_in] = softmax(-values[is_in]), -softmax(-values[~is_in])
        error = _error(slopes, found)
    probability = expit(log_odds) if 0 < share < 1 else share
    return {
        "log_bayes_factor": log_odds - logit(share),
        "log_bayes_factor_mcse": error,
        "probability": probability,
        "probability_mcse": probability * (1 - probability) * error,
        "prior_probability": share,
    }


def _error(slopes: Array, found: Sequence[Weighed]) -> float:
    """Of a sum of log evidences. Those that rest on the same draws err together."""
    variance = 0.0
    for source in {each.source for each in found}:
        own = [
            (slope, each)
            for slope, each in zip(slopes, found, strict=True)
            if each.source == source
        ]
        variance += (sum(slope for slope, _ in own) * found[source].free_energy.mcse) ** 2
        if borrowed := [
            slope * each.influence for slope, each in own if each.influence is not None
        ]:
            variance += mcse.standard_error(np.sum(borrowed, axis=0)) ** 2
    return float(np.sqrt(variance))


def _averaged(
    weigher: Weigher,
    held: list[tuple[str, ...]],
    found: Sequence[Weighed],
    names: list[str],
    probabilities: Array,
    seed: int,
) -> xr.DataTree:
    rng = np.random.default_rng(seed)
    numbers = rng.permutation(resample(probabilities, math.prod(_DRAWS), rng))
    wanted, merged = hypothesis.own_variables(weigher.model), dict[str, Any]()
    for number in np.unique(numbers):
        places, positions = np.flatnonzero(numbers == number), found[number].positions
        chosen = np.resize(rng.permutation(len(positions)), len(places))
        for name, (dims, values) in weigher.outputs(held[number], positions[chosen], seed).items():
            if name in wanted:
                blank = (*SAMPLE_DIMS, *dims), np.full((*_DRAWS, *values.shape[2:]), np.nan)
                merged.setdefault(name, blank)[1][np.unravel_index(places, _DRAWS)] = values[0]
    coords = {dim: np.arange(size) for dim, size in zip(SAMPLE_DIMS, _DRAWS, strict=True)}
    labels = {"model": (SAMPLE_DIMS, np.array(names, object)[numbers].reshape(_DRAWS))}
    groups = {"posterior": xr.Dataset(merged, coords), "sample_stats": xr.Dataset(labels, coords)}
    return xr.DataTree.from_dict(groups)
