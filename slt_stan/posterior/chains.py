"""From a tempered program to arrays of draws, whichever scheme and engine make them."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from slt_stan.core import Array
from slt_stan.engines.options import Options
from slt_stan.engines.protocol import Chain, ChainOutput, Engine
from slt_stan.engines.schemes import Restart
from slt_stan.posterior.tempered import TemperedProgram
from slt_stan.results import StanError


@dataclass(frozen=True)
class Request:
    inv_temp: float
    options: Options
    first_stream: int = 1
    restarts: Sequence[Restart] | None = None
    keep_gradients: bool = False  # as the stats "position" and "score"
    data: Mapping[str, Any] = field(default_factory=dict)  # in place of the program's


@dataclass(frozen=True)
class Draws:
    """Every array starts with (chain, draw)."""

    total: Array
    variables: dict[str, Array]
    stats: dict[str, Array]
    restarts: list[Restart]


def draw(
    engine: Engine,
    program: TemperedProgram,
    requests: Sequence[Request],
    seed: int,
    *,
    keep_variables: bool,
) -> list[Draws]:
    """Run all the requests' chains in one pool."""
    if program.is_cut_at_zero and len({request.inv_temp == 0 for request in requests}) > 1:
        alone = (draw(engine, program, [r], seed, keep_variables=keep_variables) for r in requests)
        return [draws for (draws,) in alone]
    prior = program.prior if program.is_cut_at_zero and requests[0].inv_temp == 0 else None
    chains = [
        _chain(program, request, number, seed, keep_variables)
        for request in requests
        for number in range(request.options.chains)
    ]

    def reduce(number: int, output: ChainOutput) -> Draws:
        if prior:
            declared = prior.parsed().declared("parameters")
            points = {k: v for k, v in output.variables.items() if k in declared}
            scored = engine.bind(program.source, chains[number].data, seed, 1).generate(points)
            output.variables[program.total_name] = scored[program.total_name]
        variables, stats, restart = program.scheme.read(
            chains[number], output, program.total_name, keep_variables
        )
        total = variables[program.total_name] + program.log_jacobian
        return Draws(total, variables if keep_variables else {}, stats, [restart])

    with explained(program.explain_prior if prior else program.explain):
        results = engine.run_chains(prior or program.source, chains, reduce)
    return [
        _stacked([results.pop(0) for _ in range(request.options.chains)]) for request in requests
    ]


@contextlib.contextmanager
def explained(explain: Callable[[StanError], str]) -> Iterator[None]:
    try:
        yield
    except StanError as error:
        raise type(error)(explain(error)) from None


def _chain(program: TemperedProgram, request: Request, number: int, seed: int, keep: bool) -> Chain:
    options, stream = request.options, request.first_stream + number
    inits = options.inits_of(number)
    if inits is None and program.inits and not request.restarts:
        inits = program.inits(np.random.default_rng([seed, stream]))
    plain = Chain(
        program.data_at(request.inv_temp) | dict(request.data),
        seed,
        stream,
        options,
        inits=inits,
        step_size=options.step_size_of(number),
        inv_metric=options.inv_metric_of(number),
        keep_gradients=request.keep_gradients,
    )
    return program.scheme.chain(plain, request.restarts[number] if request.restarts else None, keep)


def _stacked(chains: list[Draws]) -> Draws:
    def stack(parts: list[dict[str, Array]]) -> dict[str, Array]:
        return {name: np.stack([part.pop(name) for part in parts]) for name in list(parts[0])}

    return Draws(
        np.stack([chain.total for chain in chains]),
        stack([chain.variables for chain in chains]),
        stack([chain.stats for chain in chains]),
        [chain.restarts[0] for chain in chains],
    )
