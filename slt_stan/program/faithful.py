"""What the tempered program must satisfy, and the quickest route on which it does.

The reference is the reprint that `reading` has shown to mean the same to Stan as the user's file.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from slt_stan.core import Array
from slt_stan.engines import choice
from slt_stan.engines.comparison import Comparison
from slt_stan.engines.optimiser import LEVELS, Optimiser
from slt_stan.engines.protocol import Density, Engine, Refused
from slt_stan.language.syntax import SOLVERS
from slt_stan.posterior.observations import Arrays
from slt_stan.program import audit
from slt_stan.program.audit import Probes
from slt_stan.program.checks import ADVICE
from slt_stan.program.runner import Runner
from slt_stan.results import InputError, RunError, StanError
from slt_stan.split.rewrite import Tempered

_WARM = 0.25
_INV_TEMPS = (1.0, _WARM, 0.0)  # of the densities that are called cold, warm and zero
PROBES, _SPARE_PROBES = 4, 32
# A fault may lie in a branch that few points take, so a program that branches on its parameters
# is probed at many: as many as a walk of this many bytes of unrolled program allows.
_MOST_PROBES, _PROBED_BYTES = 128, 2e7
# With fewer data, merging repeated observations saves nothing.
_LEAST_FOR_FAST_MATH = 200


class Route(NamedTuple):
    """A rewrite with its level of optimisation, and what was learnt in choosing them."""

    runner: Runner
    points: Arrays | None = None  # random parameters that have a density, if some were found


def route(runner: Runner, temper_cautiously: Callable[[], Tempered]) -> Route:
    """Return the quickest way to interpret the program that agrees with the user's at random.

    What cannot be tried here, or is the user's own error, is left to the check at posterior draws.
    """
    if not (runner.can_evaluate and choice.is_interpreted(runner.source, runner.data())):
        return Route(runner)
    faults = []
    try:
        probed = _draw_probes(runner)
        if not probed:
            return Route(runner)
        probes, reference = probed
        for candidate in _list_candidates(runner, temper_cautiously):
            faults.append(_try_candidate(candidate, probes, reference))
            if not faults[-1]:
                few = np.flatnonzero(np.isfinite(reference.value))[:PROBES]
                return Route(candidate, {k: v[few] for k, v in (probes.points or {}).items()})
    except audit.Misread as misread:
        faults = [str(misread)]
    except (StanError, InputError):  # the run itself will say what is wrong
        return Route(runner)
    optimiser = Optimiser("compiled", audit.blame_interpreter(faults[0]))
    return Route(dataclasses.replace(runner, optimiser=optimiser))


def count_probes(runner: Runner) -> int:
    """Return the number of points at which to compare the densities."""
    if not runner.tempered.cautions.may_jump:
        return PROBES
    size = choice.interpreted_size(runner.source, runner.data())
    return int(np.clip(_PROBED_BYTES / size, PROBES, _MOST_PROBES))


def require(runner: Runner, probes: Probes, recorded: Array, seed: int) -> None:
    """Raise unless the tempering is right at these draws, whose totals the run `recorded`."""

    def find_error(engine: Engine) -> RunError | None:
        trial = _Trial(runner, engine, probes, recorded, seed)
        reference = audit.try_reference(runner.original, runner.data(), probes)
        fault = reference and trial.find_fault(reference)
        if reference is None or (fault and choice.is_compiled(engine)):
            # The interpreter cannot judge, or is itself in doubt. CmdStan needs no second opinion.
            reference = probes.evaluate(audit.bind("cmdstan", runner.original, runner.data()))
            fault = trial.find_fault(reference)
        return audit.retreat(engine, runner.source, fault) if fault else None

    error = runner.on_engine(runner.source, runner.data(), find_error)
    if error:
        raise error


def _draw_probes(runner: Runner) -> tuple[Probes, Density] | None:
    """Return random probes and the reference there, or None if none has a density."""
    data, count = runner.data(), count_probes(runner)
    bound = runner.interpreter.bind(runner.source, data, 0, 1)
    dimension = runner.interpreter.bind(runner.source.up_to("parameters"), data, 0, 1).dimension()
    drawn = audit.draw_positions(count + _SPARE_PROBES, dimension)
    drawn[PROBES:] *= 2  # the further ones reach as far as Stan's own starts
    for positions in (drawn[:count], drawn[count:]):
        value, gradient = audit.interpret_reference(runner.original, data, Probes(positions))
        if np.isfinite(value).any():
            kept = np.argsort(np.isinf(value), kind="stable")[:count]
            probes = Probes(positions[kept], bound.constrain(positions[kept]))
            return probes, Density(value[kept], gradient[kept])
    return None


def _list_candidates(runner: Runner, temper_cautiously: Callable[[], Tempered]) -> Iterator[Runner]:
    """Yield the ways to interpret the program, from the quickest to the safest."""
    levels = LEVELS[1:-1]
    if any(np.size(values) >= _LEAST_FOR_FAST_MATH for values in runner.values.values()):
        yield dataclasses.replace(runner, optimiser=Optimiser("fast"))
    for level in levels:
        yield dataclasses.replace(runner, optimiser=Optimiser(level))
    cautious = temper_cautiously()
    for level in levels:
        yield dataclasses.replace(runner, tempered=cautious, optimiser=Optimiser(level))


def _try_candidate(runner: Runner, probes: Probes, reference: Density) -> str:
    """Return what is wrong with this way to interpret the program, or ""."""
    try:
        return _Trial(runner, runner.interpreter, probes).find_fault(reference)
    except Refused:
        raise
    except RunError as error:  # the user's own text ran on these data
        return f"our form of it fails ({str(error).splitlines()[-1].strip()})"


class _Trial(NamedTuple):
    """The tempered program on one engine, at some probes."""

    runner: Runner
    engine: Engine
    probes: Probes
    recorded: Array | None = None  # the totals that a run gave, if the probes are its draws
    seed: int = 0

    @np.errstate(invalid="ignore")  # a rejected probe has −inf on both sides of a subtraction
    def find_fault(self, reference: Density) -> str:
        """Return the first claim about the tempered program that fails, in words, or ""."""
        runner, engine, probes, recorded, seed = self
        cold, warm, zero = densities = [
            probes.evaluate(engine.bind(runner.source, runner.data(inv_temp), seed, 1))
            for inv_temp in _INV_TEMPS
        ]
        comparison = Comparison.of(reference, zero, source=runner.source)
        if comparison.differ(cold, reference, up_to_constant=True):
            return "at inverse temperature 1, our form of it has another density"

        total, terms = self._compute_log_lik()
        has_density = np.isfinite(reference.value)
        if not runner.tempered.has_own_log_lik and np.isfinite(warm.value[~has_density]).any():
            return "our tempered form of it allows parameters that it rejects"

        # `~` overlooks data that are impossible whatever the parameters; the fit will report those.
        # With no gradients a solver takes other steps, and may fail where it did not with them.
        is_total_due = np.isfinite(warm.value) & (not SOLVERS.search(runner.original.text))
        comparison = comparison.only(has_density & (np.isfinite(total) | is_total_due))
        if recorded is not None and comparison.differ(recorded, total):
            return "the log likelihood that was recorded is not the one that we compute again"
        walked = self._walk_total()
        if walked is not None and comparison.differ(walked, total):
            return "its log likelihood changes with the way in which it is interpreted"
        if terms is not None and terms.size and comparison.differ(terms.sum(axis=1), total):
            return "the pointwise terms do not add up to its log likelihood"
        solver_error = audit.measure_solver_error(runner.original, runner.data(), probes.positions)
        comparison = comparison.allow(solver_error)
        if self._is_nonlinear(comparison, densities, total):
            if runner.tempered.has_own_log_lik:
                self._require_users_tempering(comparison, total)
            return "its log likelihood is not what the inverse temperature multiplies"

        prior = self._evaluate_prior()
        comparison = Comparison.of(zero, source=runner.source).only(has_density)
        if prior and comparison.differ(prior, zero, up_to_constant=True):
            return "our program of its prior has another density"
        return ""

    def _compute_log_lik(self) -> tuple[Array, Array | None]:
        """Return the totals and any terms, (probe, term). Without points, the record must do."""
        runner, names = self.runner, self.runner.tempered.names
        if self.probes.points is None:
            assert self.recorded is not None
            return self.recorded, None
        # The terms are a loop, which may be too long for the interpreter though the model is not.
        data = runner.data(log_lik=choice.is_compiled(self.engine) or runner.has_light_terms)
        output = self.engine.bind(runner.source, data, self.seed, 1).generate(self.probes.points)
        return output[names.total], output.get(names.log_lik)

    def _walk_total(self) -> Array | None:
        """Return the totals from the part of the interpreter that builds no graph, if it runs."""
        runner, points = self.runner, self.probes.points
        source = dataclasses.replace(runner.source, optimiser=Optimiser("looped"))
        if points is not None and not choice.is_compiled(self.engine):
            with contextlib.suppress(Refused):
                output = runner.interpreter.bind(source, runner.data(), 0, 1).generate(points)
                return output[runner.tempered.names.total]
        return None

    def _is_nonlinear(
        self, comparison: Comparison, densities: Sequence[Density], total: Array
    ) -> bool:
        """Return whether the log density fails to be linear in β, with `total` as its slope."""
        (cold, warm, zero), text = densities, self.runner.original.text
        # At inverse temperature 1 the user's statements run as written, and may drop constants.
        drops = not self.runner.tempered.has_own_log_lik and audit.DROPS_CONSTANTS.search(text)
        between = zero.gradient + _WARM * (cold.gradient - zero.gradient)
        return bool(
            comparison.differ(cold.value - zero.value, total, up_to_constant=bool(drops))
            or comparison.differ(warm.value - zero.value, _WARM * total)
            or comparison.differ(warm, Density(warm.value, between))
        )

    def _require_users_tempering(self, comparison: Comparison, total: Array) -> None:
        """Raise if it is nonlinear with no optimiser too, since the fault is then the user's."""
        densities = [
            audit.find_reference(self.runner.source, data, self.probes, fallback=self.engine.name)
            for data in map(self.runner.data, _INV_TEMPS)
        ]
        if self._is_nonlinear(comparison, densities, total):
            first = np.argmax(comparison.is_compared)
            change = densities[0].value[first] - densities[-1].value[first]
            raise InputError(
                f"In {self.runner.name}, the inverse temperature does not multiply the recorded "
                f"log likelihood: the density changes by {change:.6g} from 0 to 1, and the log "
                f"likelihood is {total[first]:.6g}. It must be untempered, whole and with all "
                f"constants. {ADVICE}"
            )

    def _evaluate_prior(self) -> Density | None:
        """Return the density of our program of the prior, or None if there is none to check."""
        source, data = self.runner.prior_source, self.runner.data(0.0)
        if not source or self.runner.tempered.has_own_log_lik:
            return None
        if source.optimiser.level == "looped":  # so is the reference, so the prior must do without
            source = dataclasses.replace(source, optimiser=Optimiser("minimal"))
        if choice.is_compiled(self.engine):  # the prior is not worth a compile
            return audit.try_reference(source, data, self.probes)
        return self.probes.evaluate(self.engine.bind(source, data, 0, 1))
