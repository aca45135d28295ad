"""Which parameters of a user's model have an improper prior, and which prior that is."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from slt_stan.dataset import Dataset
from slt_stan.language.evaluate import evaluate
from slt_stan.language.printer import headline
from slt_stan.program.data import shape_of
from slt_stan.program.runner import Runner
from slt_stan.split.hypotheses import Part

if TYPE_CHECKING:
    from slt_stan.program.stan_model import StanModel


class ImproperPrior(NamedTuple):
    declared: str  # its bounds and its shape
    power: float | str  # of the parameter, which is 0 if it is flat; or else its statements
    lower: float | None


def of(model: "StanModel", data: Dataset) -> dict[Part, ImproperPrior]:
    made = model._hypothesis
    base, held = (made.base, list(made.read.held)) if made else (model, [])
    # One that a hypothesis bounds on both sides is proper.
    sides = [{pair[k] for pair in made.read.ordered} for k in (0, 1)] if made else [set(), set()]
    tempered, values, found = base._tempered, base.read_data(data), {}
    declared = tempered.original.declared("parameters")
    for each in (*tempered.cautions.improper, *tempered.cautions.unreached):
        spec = declared[each.name].type
        assert spec is not None
        bounds = {key: evaluate(bound, values) for key, bound in spec.constraints}
        shape = shape_of(tempered.original, declared[each.name], values)
        parts = [Part(each.name, ((1, None),) * len(spec.shape))]
        if shape and len(shape) == 1 and (each.element or any(p.name == each.name for p in held)):
            runner = Runner(repr(base), tempered, values, base.settings()["source"])
            parts, shape = (
                [Part(each.name, ((k, k),)) for k in _flat_elements(runner, each.name)],
                (),
            )
        own = [s for s in tempered.prior if s.kind == "target" and s.reads() == {each.name}]
        terms = [s for s in own if not any(s.densities())]
        ends = [evaluate(s.exprs[0], {each.name: x}) for s in terms for x in (np.e, 1.0)]
        power = (
            " ".join(map(headline, terms))
            if None in ends
            else round(float(sum(ends[::2]) - sum(ends[1::2])), 9)
        )
        for part in parts:
            if not any(map(part.overlaps, held)) and part not in sides[0] & sides[1]:
                found[part] = ImproperPrior(f"{bounds} {shape}", power, bounds.get("lower"))
    return found


def _flat_elements(runner: Runner, name: str) -> list[int]:
    """Counting from 1: those along which the prior, short of its Jacobian, has no slope."""
    assert runner.prior_source is not None
    bound = runner.interpreter.bind(runner.prior_source, runner.data(0.0), 0, 1)
    points = bound.constrain(np.random.default_rng(0).uniform(-1, 1, (1, bound.dimension())))
    free = runner.interpreter.bind(
        runner.prior_source.with_free_parameters(), runner.data(0.0), 0, 1
    )
    slopes = free.constrain(free.density_of_points(points).gradient)[name][0]
    return [int(k) + 1 for k in np.flatnonzero(slopes == 0)]
