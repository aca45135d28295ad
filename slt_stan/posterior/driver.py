"""The one driver of Stan's chains: from a tempered program to arrays of draws, on any engine."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from slt_stan.core import Array
from slt_stan.engines.options import Options
from slt_stan.engines.protocol import Chain, ChainOutput, Engine
from slt_stan.engines.schemes import Restart
from slt_stan.engines.source import Source
from slt_stan.posterior.tempered import TemperedProgram
from slt_stan.results import RunError

_MOST_RESCUES = 8  # of chains that rounding noise has trapped


@dataclass
class Streams:
    """Numbers the random streams under one seed, so that no two chains share one."""

    last: int = 0

    def take(self) -> int:
        """Return the number of a stream that is yet unused."""
        self.last += 1
        return self.last


@dataclass(frozen=True)
class Request:
    """One run of some chains at one inverse temperature."""

    inv_temp: float
    options: Options
    streams: Streams = field(default_factory=Streams)
    restarts: Sequence[Restart] = ()  # one for each chain, or none for `options.chains` new ones
    keep_variables: bool = False
    keep_gradients: bool = False  # as the stats "position" and "score"
    data: Mapping[str, Any] = field(default_factory=dict)  # in place of the program's

    @property
    def starts(self) -> Sequence[Restart]:
        """Where each chain starts."""
        return self.restarts or [Restart()] * self.options.chains

    def go_on_from(self, ends: Sequence[Restart]) -> "Request":
        """Return the run that continues from these ends of chains."""
        # Chains that cannot hand on their state, or their tuning, have to warm up again.
        is_warm = all(end.state and end.step_size for end in ends)
        options = dataclasses.replace(self.options, iter_warmup=0) if is_warm else self.options
        return dataclasses.replace(self, options=options, restarts=ends)


@dataclass(frozen=True)
class Draws:
    """What a request gives. Every array starts with (chain, draw)."""

    total: Array
    variables: dict[str, Array]
    stats: dict[str, Array]  # under ArviZ's names
    restarts: list[Restart]  # where the chains ended


@dataclass(frozen=True)
class Driver:
    """A program with the engine and the seed that are to run it."""

    engine: Engine
    program: TemperedProgram
    seed: int

    def run(self, requests: Sequence[Request]) -> list[Draws]:
        """Return the draws of each request. All their chains share one pool of workers."""
        needs_prior = {self.program.is_cut_at_zero and not each.inv_temp for each in requests}
        if len(needs_prior) > 1:  # a pool runs only one program
            return [self.run([request])[0] for request in requests]
        results = self._run_chains(requests)
        return [_stack(self._rescue(request, results.pop(0))) for request in requests]

    def _rescue(self, request: Request, chains: list[Draws]) -> list[Draws]:
        """Return the chains, with a new one in the place of each that rounding noise has trapped.

        Only the trial leaps of a warm-up reach as far as that noise, so the new chains go on
        from the end of a free one, if there is one.
        """
        for _ in range(_MOST_RESCUES):
            ends = [chain.restarts[0] for chain in chains]
            trapped = [place for place, end in enumerate(ends) if end.is_trapped]
            if not trapped:
                break
            free = next((end for end in ends if not end.is_trapped), None)
            again = request.go_on_from([free] * len(trapped)) if free else request
            for place, chain in zip(trapped, self._run_chains([again])[0], strict=True):
                chains[place] = chain
        return chains

    def _run_chains(self, requests: Sequence[Request]) -> list[list[Draws]]:
        """Return the chains of each request. They must all need the same program."""
        needs_prior = self.program.is_cut_at_zero and not requests[0].inv_temp
        prior = self.program.prior if needs_prior else None
        owners = [request for request in requests for _ in request.starts]
        chains = [
            self._plan_chain(request, place, start)
            for request in requests
            for place, start in enumerate(request.starts)
        ]

        def read(number: int, output: ChainOutput) -> Draws:
            return self._read(chains[number], output, owners[number].keep_variables, prior)

        with explained(self.program.explain_prior if prior else self.program.explain):
            results = self.engine.run_chains(prior or self.program.source, chains, read)
        return [[results.pop(0) for _ in request.starts] for request in requests]

    def _plan_chain(self, request: Request, place: int, start: Restart) -> Chain:
        """Return one chain of the request. What its start leaves open comes from the options."""
        options, stream = request.options, request.streams.take()
        number = place % options.chains
        inits = start.state or options.inits_of(number)
        if inits is None and self.program.inits:
            inits = self.program.inits(np.random.default_rng([self.seed, stream]))
        metric = options.inv_metric_of(number) if start.inv_metric is None else start.inv_metric
        plain = Chain(
            self.program.data_at(request.inv_temp) | dict(request.data),
            self.seed,
            stream,
            options,
            inits=inits,
            step_size=start.step_size or options.step_size_of(number),
            inv_metric=metric,
            keep_gradients=request.keep_gradients,
        )
        return self.program.scheme.chain(plain, start, request.keep_variables)

    def _read(self, chain: Chain, output: ChainOutput, keep: bool, prior: Source | None) -> Draws:
        """Return one chain's draws. `prior` is what ran, if that was the prior alone."""
        program, name = self.program, self.program.total_name
        if not name:
            output.variables[name] = np.zeros(chain.options.draws)
        elif prior:
            declared = prior.parse().find_declarations("parameters")
            points = {k: v for k, v in output.variables.items() if k in declared}
            bound = self.engine.bind(program.source, chain.data, self.seed, 1)
            output.variables[name] = bound.generate(points)[name]
        variables, stats, restart = program.scheme.read(chain, output, name, keep)
        total = variables[name] + program.log_jacobian
        return Draws(total, variables if keep else {}, stats, [restart])


@contextlib.contextmanager
def explained(explain: Callable[[RunError], str]) -> Iterator[None]:
    """Reword any of Stan's errors within for the user."""
    try:
        yield
    except RunError as error:
        raise type(error)(explain(error)) from None


def _stack(chains: list[Draws]) -> Draws:
    """Return these chains' draws as one, emptying them on the way to hold only one copy."""

    def stack(parts: list[dict[str, Array]]) -> dict[str, Array]:
        return {name: np.stack([part.pop(name) for part in parts]) for name in list(parts[0])}

    return Draws(
        np.stack([chain.total for chain in chains]),
        stack([chain.variables for chain in chains]),
        stack([chain.stats for chain in chains]),
        [chain.restarts[0] for chain in chains],
    )
