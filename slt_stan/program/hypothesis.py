"""What `StanModel.given` makes of a model and its hypotheses."""

import dataclasses
import itertools
import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from slt_stan.core import Array
from slt_stan.dataset import Dataset
from slt_stan.engines import choice
from slt_stan.engines.protocol import Refused
from slt_stan.language.evaluate import evaluate
from slt_stan.language.printer import headline, lines
from slt_stan.language.syntax import Program, TypeSpec
from slt_stan.language.tokens import Token
from slt_stan.posterior.observations import Arrays, stored_name
from slt_stan.program import hypothesis_check, reading
from slt_stan.program.data import shape_of
from slt_stan.program.runner import Runner
from slt_stan.results import InputError
from slt_stan.split import collapsing, conditioning, hypotheses
from slt_stan.split.rewrite import Tempered
from slt_stan.split.roles import PRIOR

if TYPE_CHECKING:
    from slt_stan.program.stan_model import StanModel

_TRIED_POINTS = 8
_ZERO_SCALE = re.compile(r"is -?0, but must be positive")  # in Stan's own words


@dataclass(frozen=True)
class Hypothesis:
    base: "StanModel"
    program: Program  # the base's
    texts: tuple[str, ...]
    read: hypotheses.Hypotheses
    conditioned: conditioning.Conditioned

    @property
    def note(self) -> str:
        return (
            f"The other parameters keep their prior conditional on {' and '.join(self.texts)}. "
            "Where priors depend on each other, that is not the prior that a smaller model, "
            "written afresh, would have."
        )

    def require_faithful(self, runner: Runner, points: Arrays) -> None:
        """Raise unless the runner's program is the first one under these hypotheses."""
        text = self.base.settings()["source"]
        first = dataclasses.replace(runner, tempered=self.base._tempered, users_text=text)
        hypothesis_check.require(first.original, runner, self.read, self.conditioned, points)

    def require_no_zero_scale(self, runner: Runner) -> None:
        """Raise if Stan rejects every point, some for a scale that these hypotheses make zero."""
        data, source = runner.data(), runner.original
        if 0 not in self.read.held.values() or not choice.is_interpreted(source, data):
            return
        try:
            size = runner.interpreter.bind(source.up_to("parameters"), data, 0, 1).dimension()
            positions = np.random.default_rng(0).uniform(-1, 1, (_TRIED_POINTS, size))
            said = choice.rejections(source, data, positions)
        except Refused:  # CmdStan will run it, and will give its own reason
            return
        reasons = list(filter(_ZERO_SCALE.search, said))
        if reasons and all(said):
            raise InputError(f"{runner.name}: {reasons[0].strip()}\n{collapsing.NO_DENSITY}")

    def require_within(self, values: Mapping[str, Any]) -> None:
        require_within(self.read.parts, self.program, values)
        declared = self.program.declared("parameters")
        held = {part.name: value for part, value in self.read.held.items() if not part.axes}
        for part, value in self.read.held.items():
            spec = declared[part.name].type
            for key, bound in spec.constraints if spec else ():
                limit = evaluate(bound, {**values, **held})
                sign = {"lower": -1, "upper": 1}.get(key, 0)
                if limit is not None and not np.ndim(limit) and sign * (value - limit) > 0:
                    raise InputError(
                        f"{part} cannot be {value:g}: it is declared as "
                        f"`{headline(declared[part.name])}`"
                    )


def require_within(
    parts: list[hypotheses.Part], program: Program, values: Mapping[str, Any]
) -> None:
    for part in parts:
        shape = shape_of(program, program.declared("parameters")[part.name], values)
        for (first, last), size in zip(part.axes, shape or (), strict=False):
            if (last or first) > size and not part.is_whole:
                raise InputError(f"There is no {part}: with these data, its shape is {shape}.")


def written(
    base: "StanModel", tempered: Tempered, texts: tuple[str, ...]
) -> tuple[Hypothesis, list[Token], dict[str, Any]]:
    """Also the new program's tokens, and the settings that change."""
    settings, program = base.settings(), tempered.original
    read = hypotheses.read(texts, program)
    texts = tuple(" ".join(text.split()) for text in texts)
    made = conditioning.conditioned(program, read, settings["observed"], choice.complaint)
    source, tokens = reading.canonical(made.program, settings["name"])
    # With its variate held, a prior no longer looks like one.
    kept = {s.origin for s in tempered.prior} - {s.origin for s in tempered.likelihood}
    roles = {origin.canonical_line: PRIOR for origin in kept if origin}
    roles |= {int(line): role for line, role in settings["roles"].items()}
    moved = {
        number: roles[origin.canonical_line]
        for number, (_, origin) in enumerate(lines(made.program), 1)
        if origin and origin.canonical_line in roles
    }
    name = f"{settings['name']} given {' and '.join(texts)}"
    changes = {"name": name, "source": source, "roles": moved}
    return Hypothesis(base, program, texts, read, made), tokens, changes


def named_parts(
    model: "StanModel", data: Dataset, given: Any, label: str
) -> dict[Hashable, list[hypotheses.Part]]:
    """From a list or a mapping whose entries are parts of parameters, or lists of them."""
    program = model._hypothesis.program if model._hypothesis else model._tempered.original
    found = {
        name: [hypotheses.part(text, program) for text in texts]
        for name, texts in hypotheses.named(given, label).items()
    }
    parts = [part for own in found.values() for part in own]
    require_within(parts, program, model.read_data(data))
    for one, other in itertools.combinations(parts, 2):
        if one.overlaps(other):
            raise InputError(f"{label} has both {one} and {other}. Name each element once.")
    return found


def own_variables(model: "StanModel") -> set[str]:
    """Those of the user's program, as a fit names them."""
    program = model._hypothesis.program if model._hypothesis else model._tempered.original
    blocks = "parameters", "transformed parameters", "generated quantities"
    return set(map(stored_name, program.declared(*blocks)))


def coordinates(
    model: "StanModel", example: Mapping[str, Array]
) -> tuple[list[tuple[str, int]], Array]:
    """What each unconstrained coordinate is, in the user's names, and whether it is idle."""
    made, keys, is_idle = model._hypothesis, list[tuple[str, int]](), list[bool]()
    originals = {copy: name for name, copy in made.conditioned.copies.items()} if made else {}
    declared = model._tempered.original.declared("parameters")
    for name, values in example.items():
        # A model with no parameters has a placeholder, which is idle too.
        spec = (declared[name].type if name in declared else None) or TypeSpec("real")
        idle = np.full(values.shape[1:], name not in declared)
        for part in made.read.parts if made and name in originals else ():
            if part.name == originals[name]:
                idle[part.slices] = True
        size = spec.dimension(idle.shape)
        keys += [(originals.get(name, name), k) for k in range(size)]
        is_idle += (idle.mT if spec.plain_base == "matrix" else idle).ravel()[:size].tolist()
    return keys, np.array(is_idle)
