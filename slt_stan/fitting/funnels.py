"""Populations cannot enter a funnel's neck, and unlike NUTS they give no sign of it."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from slt_stan.core import Array
from slt_stan.engines import choice
from slt_stan.engines.protocol import Refused
from slt_stan.fitting import rewrites
from slt_stan.fitting.target import StanTarget
from slt_stan.models.protocol import Program
from slt_stan.results import UnsampledPrior
from slt_stan.split import centring

T = TypeVar("T")

_DRAWS = 2000
# An element's posterior sd over its prior's, from which the latter may shrink to nothing, and from
# which a centred hierarchy is measurably wrong, by 0.02 nats or more.
_LOOSE, _HARMFUL = 0.4, 0.72
_NECK = -0.3  # a correlation: in a funnel, the prior pulls hardest where the elements lie closest
_MEDIAN_OF_NORMAL = 0.674  # of its absolute value
_FAR = 700.0  # the position of a value that was rounded onto its bound


@dataclass(frozen=True)
class Explored(Generic[T]):
    result: T
    warnings: tuple[str, ...] = ()
    restored: Callable[[Array], Array] = np.asarray  # the result's positions -> the program's own


def explored(
    target: StanTarget, run: Callable[[StanTarget], T], positions: Callable[[T], Array]
) -> Explored[T]:
    """Run, and then again in non-centred coordinates if the data hold a hierarchy only loosely."""
    result, program = run(target), target.program
    holds = list(_holds(target, positions(result)))
    for hold in holds:
        if hold.looseness > _LOOSE:
            changed = _not_centred(hold.parameter, program)
            if changed and (changed := rewrites.non_centred(program, changed, positions(result))):
                program = changed
    if program is target.program:
        return Explored(result, _warnings(holds))
    opened = target.in_coordinates_of(program)
    try:
        result = run(opened)
    except (Refused, UnsampledPrior):
        return Explored(result, _warnings(holds))

    def restored(positions: Array) -> Array:
        values = opened.prior_outputs(positions.reshape(-1, positions.shape[-1]))
        names = target.program.source.parsed().declared("parameters")
        found = target.whole.unconstrain({k: values[k] for k in names if k in values})
        return np.nan_to_num(found, nan=np.nan, posinf=_FAR, neginf=-_FAR).reshape(positions.shape)

    return Explored(result, _warnings(list(_holds(opened, positions(result)))), restored)


class _Hold(NamedTuple):
    parameter: str
    looseness: float
    has_neck: bool


def _holds(target: StanTarget, positions: Array) -> Iterator[_Hold]:
    """Judged by the prior's gradient, whose size is 1 over its width in any family."""
    prior = target.program.prior
    if not prior or not (names := centring.hierarchies(prior.parsed())):
        return
    positions = positions[:: -(-len(positions) // _DRAWS)]
    pulls, size = target.prior(positions)[1], positions.shape[1]
    nudged = target.whole.constrain(np.vstack([np.zeros(size), np.eye(size)]))
    for name in filter(nudged.__contains__, names):
        axes = (nudged[name][1:] != nudged[name][0]).reshape(size, -1).any(axis=1)
        if axes.sum() < 2:
            continue
        own, pull = positions[:, axes], np.abs(pulls[:, axes])
        # Apart from what moves them all, as an intercept does.
        own = own - own.mean(axis=1, keepdims=True)
        looseness = np.median(own.std(axis=0)) * np.median(pull) / _MEDIAN_OF_NORMAL
        with np.errstate(all="ignore"):
            correlation = np.corrcoef(np.log(np.linalg.norm([own, pull], axis=2)))[0, 1]
        yield _Hold(name, looseness, correlation < _NECK)


def _not_centred(parameter: str, program: Program) -> Program | None:
    assert program.prior
    sources = program.prior, program.source
    found = centring.not_centred(
        parameter, sources[0].parsed(), sources[1].parsed(), choice.complaint
    )
    if not found:
        return None
    prior, whole = (source.rewritten(new) for source, new in zip(sources, found, strict=True))
    if choice.complaint(prior.text) or choice.complaint(whole.text):
        return None
    return dataclasses.replace(program, source=whole, prior=prior)


def _warnings(holds: list[_Hold]) -> tuple[str, ...]:
    return tuple(
        f"The data allow the elements of {hold.parameter} to have almost no spread, and the "
        "sampler cannot enter the neck of that funnel, so a free energy may be off by some tenths "
        f"of a nat. Write {hold.parameter} non-centred: as a centre plus a scale times parameters "
        "whose prior is fixed."
        for hold in holds
        if hold.looseness > _HARMFUL and hold.has_neck
    )
