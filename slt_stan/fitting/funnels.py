"""Populations cannot enter a funnel's neck, and unlike NUTS they give no sign of it."""

import dataclasses

import numpy as np

from slt_stan.core import Array
from slt_stan.engines import choice
from slt_stan.engines.source import Source
from slt_stan.fitting.target import StanTarget
from slt_stan.models.protocol import Problem
from slt_stan.split import centring

_DRAWS = 500
_LOOSE = 0.4  # an element's posterior sd over the scale, from which the scale may reach zero


def opened(problem: Problem, target: StanTarget, positions: Array) -> Problem | None:
    """The same model in non-centred coordinates, if the data hold its elements only loosely."""
    program = problem.program
    if not (problem.parameter_names and (prior := program.prior)):
        return None
    if not (hierarchies := {h.parameter: h for h in centring.centred(prior.parsed())}):
        return None
    drawn = target.whole.outputs(positions[:: -(-len(positions) // _DRAWS)])
    source = program.source
    for found in hierarchies.values():
        if not {found.parameter, found.scale} <= drawn.keys():
            continue
        is_loose = _spread(drawn[found.parameter]) > _LOOSE * np.median(drawn[found.scale])
        if is_loose and not choice.complaint(_changed(source, found).text):
            source, prior = _changed(source, found), _changed(prior, found)
    if source == program.source:
        return None
    return dataclasses.replace(
        problem, program=dataclasses.replace(program, source=source, prior=prior), with_engine=None
    )


def _spread(draws: Array) -> float:
    """Of a typical element, apart from what moves them all, as an intercept does."""
    each = draws.reshape(len(draws), -1)
    if each.shape[1] < 2:
        return 0.0
    return float(np.median((each - each.mean(axis=1, keepdims=True)).std(axis=0)))


def _changed(source: Source, found: centring.Hierarchy) -> Source:
    return source.rewritten(centring.not_centred(source.parsed(), found))
