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


class _Prior(NamedTuple):
    """A density in one model's prior."""

    model: Hashable
    density: Density
    distribution: str


def find_changes(
    programs: Mapping[Hashable, TemperedProgram],
) -> tuple[dict[Hashable, Change], list[str]]:
    """Return every possible change by its label, and each prior that is left, with the reason."""
    groups: list[list[_Prior]] = []
    not_varied: list[str] = []
    for model, program in programs.items():
        if not program.prior:
            continue
        prior = program.prior.parse()
        densities = widening.priors(prior)
        for density in densities:
            why = widening.why_fixed(density, prior, program.data)
            if why or widening.is_latent(density, program.source.parse()):
                not_varied.append(f"`{density}` ({why or 'its spread is another parameter'})")
                continue
            distribution = density.distribution(widening.constants(prior, program.data))
            groups = _add_to_groups(groups, _Prior(model, density, distribution))
        stated = {word for density in densities for word in density.args[0].names()}
        stated |= {word + COPY_SUFFIX for word in stated}
        for name in prior.find_declarations("parameters"):
            if name not in stated and "no_parameter" not in name:
                not_varied.append(f"that of {name} (it has no distribution of its own)")
    return _label_groups(groups), list(dict.fromkeys(not_varied))


def _add_to_groups(groups: list[list[_Prior]], new: _Prior) -> list[list[_Prior]]:
    """Return the groups, with all those that match the new prior joined into one that has it."""
    matching = [group for group in groups if any(_are_same(new, other) for other in group)]
    others = [group for group in groups if group not in matching]
    joined = [each for group in matching for each in group]
    return [*others, [*joined, new]]


def _label_groups(groups: list[list[_Prior]]) -> dict[Hashable, Change]:
    """Return each group's change, under the text of its density with the fewest indices."""
    changes: dict[Hashable, Change] = {}
    for group in groups:
        label = str(min((each.density for each in group), key=lambda d: len(d.element)))
        for each in group:
            changes.setdefault(label, {}).setdefault(each.model, {})[each.density] = None
    return changes


def _are_same(one: _Prior, other: _Prior) -> bool:
    """Tell whether they are the same distribution, on elements that are the same or overlap."""
    if str(one.density) == str(other.density):
        return True
    elements = zip(one.density.element, other.density.element, strict=False)
    is_shared = bool(one.density.parameter) and one.density.parameter == other.density.parameter
    return is_shared and one.distribution == other.distribution and all(a == b for a, b in elements)


def find_named_changes(
    programs: Mapping[Hashable, TemperedProgram], given: Any
) -> dict[Hashable, Change]:
    """Return the changes that the user's `priors=` asks for, by label."""
    changes: dict[Hashable, Change] = {}
    for label, texts in hypotheses.read_named(given, "priors").items():
        for text in texts:
            by_model = {k: _find_densities(program, text) for k, program in programs.items()}
            by_model = {k: named for k, named in by_model.items() if named}
            if not by_model:
                raise InputError(
                    f"None of these models gives {text} a prior whose width can be varied. Without "
                    "priors=, the result lists those that can, and says why the others cannot."
                )
            for model, named in by_model.items():
                densities = changes.setdefault(label, {}).setdefault(model, {})
                if any(densities.get(density, part) != part for density, part in named.items()):
                    raise InputError(f"Name the elements of {label} as one range, as in b[2:4].")
                densities |= named
    return changes


def _find_densities(program: TemperedProgram, text: str) -> dict[Density, Part | None]:
    """Return the densities on the parameter or elements in `text`, each with the part to vary."""
    if not program.prior:
        return {}
    prior = program.prior.parse()
    densities: dict[Density, Part | None] = {}
    for density in widening.priors(prior):
        is_named = density.parameter and text.partition("[")[0].strip() == density.parameter
        if not is_named or widening.why_fixed(density, prior, program.data):
            continue
        declared = prior.find_declarations("parameters", "transformed parameters")[density.variable]
        renamed = dataclasses.replace(declared, text=density.parameter)
        part = hypotheses.part(text, prior.with_blocks({"parameters": (renamed,)}))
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
            densities[density] = None if is_all else part
    return densities
