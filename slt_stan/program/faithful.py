"""Check that the programs which run have the user's density, and find a route on which they do.

The reference is the reprint that `reading` has shown to mean the same to Stan as the user's file.
"""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from slt_stan.core import Array
from slt_stan.engines import audit, choice
from slt_stan.engines.audit import Comparison, Places
from slt_stan.engines.optimiser import LEVELS, Optimiser
from slt_stan.engines.protocol import Density, Engine, Refused
from slt_stan.engines.source import Source
from slt_stan.language.syntax import SOLVERS
from slt_stan.posterior.observations import Arrays
from slt_stan.program.checks import ADVICE
from slt_stan.program.reference import Misread, find_compiled, find_density, try_density
from slt_stan.program.runner import Runner
from slt_stan.results import InputError, StanError
from slt_stan.split.rewrite import Tempered

_WARM = 0.25  # an inverse temperature
PROBES, _SPARE_PROBES = 4, 32
# A fault may lie in a branch that few points take, so a program that branches on its parameters
# is probed at many: as many as a walk of this many bytes of unrolled program allows.
_MOST_PROBES, _PROBED_BYTES = 128, 2e7
# With fewer data, merging repeated observations saves nothing.
_LEAST_FOR_FAST_MATH = 200
_DROPS_CONSTANTS = re.compile(r"~|_lup[dm]f")


class Route(NamedTuple):
    runner: Runner
    points: Arrays | None = None  # random parameters that have a density, if some were found


def route(runner: Runner, cautious: Callable[[], Tempered]) -> Route:
    """The quickest way to interpret the program that agrees with the user's at random points.

    What cannot be tried here, or is the user's own error, is left to the check at posterior draws.
    """
    if not (runner.can_evaluate and choice.is_interpreted(runner.source, runner.data())):
        return Route(runner)
    engine, differences = runner.interpreter, []
    try:
        if not (probed := _probed(runner, engine)):
            return Route(runner)
        for candidate in _candidates(runner, cautious):
            differences.append(_tried(candidate, engine, *probed))
            if not differences[-1]:
                places, reference = probed
                few = np.flatnonzero(np.isfinite(reference.value))[:PROBES]
                return Route(candidate, {k: v[few] for k, v in (places.points or {}).items()})
    except Misread as fault:
        differences = [str(fault)]
    except (StanError, InputError):
        return Route(runner)
    return Route(
        dataclasses.replace(runner, optimiser=Optimiser("compiled", audit.blame(differences[0])))
    )


def count_probes(runner: Runner) -> int:
    """Return the number of points at which to compare the densities."""
    if not runner.tempered.cautions.may_jump:
        return PROBES
    size = choice.interpreted_size(runner.source, runner.data())
    return int(np.clip(_PROBED_BYTES / size, PROBES, _MOST_PROBES))


def require(runner: Runner, places: Places, total: Array, seed: int) -> None:
    """At posterior draws, with the totals that the run recorded for them."""

    def tried_on(engine: Engine) -> StanError | None:
        reference = try_density(runner.original, runner.data(), places)
        if reference is None or (
            (difference := _difference(runner, engine, places, reference, total, seed))
            and choice.is_compiled(engine)
        ):
            # The interpreter cannot judge, or is itself in doubt.
            reference = find_compiled(runner.original, runner.data(), places)
            difference = _difference(runner, engine, places, reference, total, seed)
        return audit.fail(engine, runner.source, difference) if difference else None

    if error := runner.on_engine(runner.source, runner.data(), tried_on):
        raise error


def _probed(runner: Runner, engine: Engine) -> tuple[Places, Density] | None:
    """Random places, of which at least one has a density, and the user's density there."""
    bound, rng = engine.bind(runner.source, runner.data(), 0, 1), np.random.default_rng(0)
    size = engine.bind(runner.source.up_to("parameters"), runner.data(), 0, 1).dimension()
    wanted = count_probes(runner)
    for count, radius in ((wanted, 1), (_SPARE_PROBES, 2)):
        positions = rng.uniform(-radius, radius, (count, size))
        positions[PROBES:] *= 2 / radius  # the further ones reach as far as Stan's own starts
        reference = find_density(runner.original, runner.data(), Places(positions))
        if np.isfinite(reference.value).any():
            kept = np.argsort(np.isinf(reference.value), kind="stable")[:wanted]
            return Places(positions[kept], bound.constrain(positions[kept])), audit.picked(
                reference, kept
            )
    return None


def _candidates(runner: Runner, cautious: Callable[[], Tempered]) -> Iterator[Runner]:
    levels = LEVELS[1:-1]
    is_large = any(np.size(v) >= _LEAST_FOR_FAST_MATH for v in runner.values.values())
    for level in (*["fast"] * is_large, *levels):
        yield dataclasses.replace(runner, optimiser=Optimiser(level))
    other = cautious()
    for level in levels:
        yield dataclasses.replace(runner, tempered=other, optimiser=Optimiser(level))


def _tried(runner: Runner, engine: Engine, places: Places, reference: Density) -> str:
    try:
        return _difference(runner, engine, places, reference, None, 0)
    except Refused:
        raise
    except StanError as error:  # the user's own text ran on these data
        return f"our form of it fails ({str(error).splitlines()[-1].strip()})"


def _difference(
    runner: Runner,
    engine: Engine,
    places: Places,
    reference: Density,
    recorded: Array | None,
    seed: int,
) -> str:
    """Empty if there is none."""
    tempered, names = runner.tempered, runner.tempered.names
    cold, warm, zero = (
        places.density(engine.bind(runner.source, runner.data(beta), seed, 1))
        for beta in (1.0, _WARM, 0.0)
    )
    compare = Comparison.of(runner.source, reference, zero)
    if not compare.same(cold, reference):
        return "at inverse temperature 1, our form of it has another density"
    terms, total = None, recorded
    if places.points is not None:
        # The terms are a loop, which may be too long for the interpreter though the model is not.
        with_terms = choice.is_compiled(engine) or runner.has_light_terms
        data = runner.data(log_lik=with_terms)
        output = engine.bind(runner.source, data, seed, 1).generate(places.points)
        terms, total = output.get(names.log_lik), output[names.total]
    assert total is not None
    has_density = np.isfinite(reference.value)
    if not tempered.has_own_log_lik and np.isfinite(warm.value[~has_density]).any():
        return "our tempered form of it allows parameters that it rejects"
    # `~` overlooks data that are impossible whatever the parameters. The fit will report those.
    # A solver takes other steps with no gradients, and may then fail where it did not with them.
    is_due = np.isfinite(warm.value) & (not SOLVERS.search(runner.original.text))
    kept = has_density & (np.isfinite(total) | is_due)
    compare, total = compare.at(kept), total[kept]
    if recorded is not None and not compare.equal(recorded[kept], total):
        return "the log likelihood that was recorded is not the one that we compute again"
    walked = _walked_total(runner, places) if not choice.is_compiled(engine) else None
    if walked is not None and not compare.equal(walked[kept], total):
        return "its log likelihood changes with the way in which it is interpreted"
    if terms is not None and terms.size and not compare.equal(terms[kept].sum(axis=1), total):
        return "the pointwise terms do not add up to its log likelihood"
    picked = (audit.picked(density, kept) for density in (cold, warm, zero))
    if not _is_linear(runner, compare, total, *picked):
        if tempered.has_own_log_lik:
            _require_own_tempering(runner, engine, places, compare, total, kept)
        return "its log likelihood is not what the inverse temperature multiplies"
    if runner.prior_source and not tempered.has_own_log_lik:
        source = runner.prior_source
        if runner.optimiser.level == "looped":  # so is the reference, so the prior must do without
            source = dataclasses.replace(source, optimiser=Optimiser("minimal"))
        prior = _interpreted(engine, source, runner.data(0.0), places)
        if prior and not Comparison.of(runner.source, zero).at(has_density).same(
            audit.picked(prior, has_density), audit.picked(zero, has_density)
        ):
            return "our program of its prior has another density"
    return ""


def _walked_total(runner: Runner, places: Places) -> Array | None:
    """By the part of the interpreter that runs transformed data, which builds no graph at all."""
    source = dataclasses.replace(runner.source, optimiser=Optimiser("looped"))
    with contextlib.suppress(Refused):
        if places.points is not None:
            output = runner.interpreter.bind(source, runner.data(), 0, 1).generate(places.points)
            return output[runner.tempered.names.total]
    return None


def _is_linear(
    runner: Runner, compare: Comparison, total: Array, cold: Density, warm: Density, zero: Density
) -> bool:
    """At inverse temperature 1 the user's statements run as written, and may drop constants."""
    drops = not runner.tempered.has_own_log_lik and _DROPS_CONSTANTS.search(runner.original.text)
    with np.errstate(invalid="ignore"):
        between = zero.gradient + _WARM * (cold.gradient - zero.gradient)
        return (
            compare.equal(cold.value - zero.value, total, up_to_constant=bool(drops))
            and compare.equal(warm.value - zero.value, _WARM * total)
            and compare.same(warm, Density(warm.value, between))
        )


def _require_own_tempering(
    runner: Runner, engine: Engine, places: Places, compare: Comparison, total: Array, kept: Array
) -> None:
    """The fault is the user's if it remains with no optimiser."""
    densities = [
        audit.picked(
            try_density(runner.source, runner.data(beta), places)
            or places.density(engine.bind(runner.source, runner.data(beta), 0, 1)),
            kept,
        )
        for beta in (1.0, _WARM, 0.0)
    ]
    if not _is_linear(runner, compare, total, *densities):
        change = densities[0].value[0] - densities[2].value[0]
        raise InputError(
            f"In {runner.name}, the inverse temperature does not multiply the recorded log "
            f"likelihood: the density changes by {change:.6g} from 0 to 1, and the log likelihood "
            f"is {total[0]:.6g}. It must be untempered, whole and with all constants. {ADVICE}"
        )


def _interpreted(
    engine: Engine, source: Source, data: Mapping[str, Any], places: Places
) -> Density | None:
    """The prior is not worth a compile."""
    if not choice.is_compiled(engine):
        return places.density(engine.bind(source, data, 0, 1))
    return try_density(source, data, places)
