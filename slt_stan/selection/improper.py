"""Bayes factors between models that share an improper prior.

Its arbitrary constant cancels. So the same very wide bounds are put on it in every model: they
leave each posterior whole, and make each free energy finite, up to one constant for all.
"""

import itertools
import json
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from slt_stan import router
from slt_stan.doubts import Code, Doubt, Doubts
from slt_stan.draws import fits
from slt_stan.free_energies.result import FreeEnergy
from slt_stan.posterior.base import Posterior
from slt_stan.posterior.observations import Arrays, stored_name
from slt_stan.program import flat_priors
from slt_stan.program.posterior import ProgramPosterior
from slt_stan.results import InputError
from slt_stan.selection.ranking import Ranking
from slt_stan.settings import Settings
from slt_stan.split.conditioning import COPY_SUFFIX
from slt_stan.split.hypotheses import Part

_PILOT = {"chains": 2, "iter_warmup": 300, "iter_sampling": 200}
# Times the range of the pilots' draws. A Cauchy tail then loses less than 0.001 of its mass.
_MARGIN = 300
_ROUNDING = 1e-10  # a term's relative change, below which it has not moved


class Window(NamedTuple):
    """The parameters whose shared prior is improper, and a hypothesis that bounds each."""

    names: tuple[str, ...] = ()
    hypotheses: tuple[str, ...] = ()
    doubts: Doubts = ()  # about every model

    def confine(self, models: Mapping[Any, Any]) -> Mapping[Any, Any]:
        """Return the models with their improper priors confined to these bounds."""
        return {name: model.given(*self.hypotheses) for name, model in models.items()}

    def mark(self, result: Any) -> Any:
        """Return the result. A free energy gains a warning that it means nothing by itself."""
        if not (self.names and isinstance(result, FreeEnergy)):
            return result
        note = Doubt(
            Code.IMPROPER_PRIOR,
            f"The prior of {', '.join(self.names)} is improper, so this is no free energy. Only "
            "its difference from those of the same call means anything.",
        )
        bounds = dict(zip(self.names, self.hypotheses, strict=True))
        return result.with_doubt(note, improper=json.dumps(bounds))


def drop_free_energies(table: Ranking, names: Collection[str]) -> None:
    """Drop the free energies if any parameters are named as having an improper prior.

    Only the Bayes factors then mean anything.
    """
    if names and "free_energy" in table:
        del table["free_energy"], table["free_energy_mcse"]
        table.attrs["improper"] = list(names)


def is_shared(posteriors: Mapping[Any, Posterior]) -> bool:
    """Tell whether there are several models, and all have the same improper prior."""
    priors = _find_priors(posteriors)
    return bool(priors) and not _explain_difference(priors)


def _explain_difference(priors: Mapping[Any, Mapping[Part, flat_priors.ImproperPrior]]) -> str:
    """Return why the models' improper priors do not cancel, or nothing if they do."""
    for (first, one), (second, other) in itertools.combinations(priors.items(), 2):
        for part in sorted(one.keys() | other.keys(), key=str):
            if not (part in one and part in other and one[part].cancels_with(other[part])):
                return (
                    f"{first!r} and {second!r} have improper priors, and not the same one on "
                    f"{part}, or it multiplies other data. So there is no Bayes factor. Give it a "
                    "proper prior, or pass fraction=0.1 or the like."
                )
    return ""


def _find_priors(
    posteriors: Mapping[Any, Posterior],
) -> dict[Any, dict[Part, flat_priors.ImproperPrior]]:
    """Return each model's improper priors, if there are several models and all have some."""
    programs = {k: each for k, each in posteriors.items() if isinstance(each, ProgramPosterior)}
    if len(posteriors) < 2 or len(programs) < len(posteriors):
        return {}
    priors = {name: flat_priors.of(each.model, each.data) for name, each in programs.items()}
    return priors if all(priors.values()) else {}


def find_window(posteriors: Mapping[Any, Posterior], settings: Settings) -> Window:
    """Return the bounds for an improper prior that all the models share. Otherwise it is empty."""
    priors = _find_priors(posteriors)
    if not priors:
        return Window()
    difference = _explain_difference(priors)
    if difference:
        raise InputError(difference)
    shared = next(iter(priors.values()))
    short = Settings(
        seed=settings.seed, engine=settings.engine, chain_options=_PILOT, pointwise=False
    )
    pilots = {
        name: fits.Fit(router.route_fit(posterior, short).run()).variables()
        for name, posterior in posteriors.items()
    }
    bounds, doubts = [], []
    for part, prior in shared.items():
        draws = np.concatenate(
            [each[stored_name(part.name)][:, *part.slices].ravel() for each in pilots.values()]
        )
        margin = _MARGIN * np.ptp(draws)
        low, high = draws.min() - margin, draws.max() + margin
        if prior.lower is not None and prior.power:  # a power law may be improper there too
            low = prior.lower + (draws.min() - prior.lower) / _MARGIN**2
        bounds.append(f"{low:.15e} < {part} < {high:.15e}")
        reached = {_find_reached(part, posteriors[name], pilots[name]) for name in pilots} - {()}
        pairs = itertools.combinations((own[part] for own in priors.values()), 2)
        if len(reached) > 1 or not all(one.is_used_like(other) for one, other in pairs):
            doubts.append(_doubt_meaning(part))
    return Window(tuple(map(str, shared)), tuple(bounds), tuple(doubts))


def _find_reached(part: Part, posterior: Posterior, draws: Arrays) -> tuple[int, ...]:
    """Return the observations whose terms move with a parameter, or none if that cannot be seen."""
    if posterior.why_no_terms:
        return ()
    pair = {name: values[[0, 0]] for name, values in draws.items()}
    for name in pair.keys() & {stored_name(part.name), part.name + COPY_SUFFIX}:
        pair[name][1:, *part.slices] = draws[name][-1:, *part.slices]
    before, after = np.hstack([*posterior.compute_terms(pair, 0)])
    return tuple(np.flatnonzero(~np.isclose(before, after, _ROUNDING, 0)))


def _doubt_meaning(part: Part) -> Doubt:
    """Return the doubt that the models give a parameter different meanings."""
    return Doubt(
        Code.UNLIKE_PRIORS,
        f"The improper prior on {part} cancels only if it has the same meaning and units in every "
        "model, and they use it in different terms or rows. If it does not, these Bayes factors "
        "are arbitrary. Give it a proper prior, or write it alike in each.",
    )
