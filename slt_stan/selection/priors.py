"""Which priors `prior_sensitivity` changes together, across models and their spellings."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from slt_stan.posterior.tempered import TemperedProgram
from slt_stan.program.data import shape_of
from slt_stan.results import InputError
from slt_stan.split import hypotheses, widening
from slt_stan.split.conditioning import COPY_SUFFIX
from slt_stan.split.hypotheses import Part
from slt_stan.split.widening import Density

# For each model, its densities that change, each with the elements that do, unless that is all.
Change = dict[Hashable, dict[Density, Part | None]]


class _Found(NamedTuple):
    model: Hashable
    density: Density
    distribution: str


def every(programs: Mapping[Hashable, TemperedProgram]) -> tuple[dict[Hashable, Change], list[str]]:
    """The changes, by label; and each prior that is left as it is, with the reason."""
    groups, left = list[list[_Found]](), list[str]()
    for model, program in programs.items():
        if not program.prior:
            continue
        prior = program.prior.parsed()
        densities = widening.priors(prior)
        for density in densities:
            why = widening.why_fixed(density, prior, program.data)
            if why or widening.is_latent(density, program.source.parsed()):
                left.append(f"`{density}` ({why or 'its spread is another parameter'})")
                continue
            own = _Found(
                model, density, density.distribution(widening.constants(prior, program.data))
            )
            joined = [group for group in groups if any(_are_one(own, other) for other in group)]
            groups = [group for group in groups if group not in joined]
            groups.append([*(each for group in joined for each in group), own])
        named = {word for density in densities for word in density.args[0].names()}
        named |= {word + COPY_SUFFIX for word in named}
        unstated = (
            k for k in prior.declared("parameters") if k not in named and "no_parameter" not in k
        )
        left += [f"that of {k} (it has no distribution of its own)" for k in unstated]
    changes: dict[Hashable, Change] = {}
    for group in groups:
        label = str(min((each.density for each in group), key=lambda d: len(d.element)))
        for each in group:
            changes.setdefault(label, {}).setdefault(each.model, {})[each.density] = None
    return changes, list(dict.fromkeys(left))


def _are_one(one: _Found, other: _Found) -> bool:
    """The same distribution, on elements that are the same or overlap."""
    if str(one.density) == str(other.density):
        return True
    elements = zip(one.density.element, other.density.element, strict=False)
    is_shared = bool(one.density.parameter) and one.density.parameter == other.density.parameter
    return is_shared and one.distribution == other.distribution and all(a == b for a, b in elements)


def chosen(programs: Mapping[Hashable, TemperedProgram], given: Any) -> dict[Hashable, Change]:
    changes: dict[Hashable, Change] = {}
    for label, texts in hypotheses.named(given, "priors").items():
        for text in texts:
            found = {k: own for k, program in programs.items() if (own := _of_part(program, text))}
            if not found:
                raise InputError(
                    f"None of these models gives {text} a prior whose width can be varied. Without "
                    "priors=, the result lists those that can, and says why the others cannot."
                )
            for model, own in found.items():
                densities = changes.setdefault(label, {}).setdefault(model, {})
                if any(densities.get(density, part) != part for density, part in own.items()):
                    raise InputError(f"Name the elements of {label} as one range, as in b[2:4].")
                densities |= own
    return changes


def _of_part(program: TemperedProgram, text: str) -> dict[Density, Part | None]:
    if not program.prior:
        return {}
    prior, found = program.prior.parsed(), dict[Density, Part | None]()
    for density in widening.priors(prior):
        is_named = density.parameter and text.partition("[")[0].strip() == density.parameter
        if not is_named or widening.why_fixed(density, prior, program.data):
            continue
        declared = prior.declared("parameters", "transformed parameters")[density.variable]
        own = dataclasses.replace(declared, text=density.parameter)
        part = hypotheses.part(text, prior.with_blocks({"parameters": (own,)}))
        element = Part(
            part.name, tuple((k, k) for k in density.element) + part.axes[len(density.element) :]
        )
        if not part.overlaps(element):
            continue
        is_all = part.is_whole or len(density.element) == len(part.axes)
        if not is_all and not widening.can_single_out(density):
            raise InputError(f"`{density}` cannot change for {part} alone. Name {part.name} whole.")
        shape = shape_of(prior, declared, program.data) or ()
        if all(first <= size for (first, _), size in zip(part.axes, shape, strict=False)):
            found[density] = None if is_all else part
    return found
