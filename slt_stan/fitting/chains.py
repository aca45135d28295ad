"""From a tempered program to arrays of draws, whichever sampler the program uses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from slt_stan.core import Array
from slt_stan.engines.cmdstan import compiler
from slt_stan.engines.cmdstan.runs import Chain, ChainOutput, run_chains
from slt_stan.engines.options import NUTS_ONLY, Options
from slt_stan.models.protocol import Program
from slt_stan.results import InputError, StanError

# CmdStan's names, and ArviZ's.
_STATS = {
    "lp__": ("lp", float),
    "accept_stat__": ("acceptance_rate", float),
    "stepsize__": ("step_size", float),
    "treedepth__": ("tree_depth", int),
    "n_leapfrog__": ("n_steps", int),
    "divergent__": ("diverging", bool),
    "energy__": ("energy", float),
}


@dataclass(frozen=True)
class Restart:
    """Where a chain ended, so that another run can go on from there."""

    state: Mapping[str, Array]
    step_size: float | None
    inv_metric: Array | None


@dataclass(frozen=True)
class Request:
    inv_temp: float
    options: Options
    first_stream: int = 1
    restarts: Sequence[Restart] | None = None
    keep_gradients: bool = False  # as the stats "position" and "score"


@dataclass(frozen=True)
class Draws:
    """Every array starts with (chain, draw)."""

    total: Array
    variables: dict[str, Array]
    stats: dict[str, Array]
    restarts: list[Restart]


def options_for(program: Program, given: Mapping[str, Any]) -> Options:
    given = {name: value for name, value in given.items() if value is not None}
    options = Options.checked({**program.defaults, **given})
    if program.whole_chain and (unused := [name for name in NUTS_ONLY if name in given]):
        raise InputError(
            f"{unused[0]} is an option of NUTS, which this model does not use by default. Leave "
            'it out, or pass sampler="nuts".'
        )
    return options


def draw(
    program: Program, requests: Sequence[Request], seed: int, *, keep_variables: bool
) -> list[Draws]:
    """Run all the requests' chains in one pool."""
    executable = compiler.executable(program.source)
    chains = [
        _chain(program, executable, request, number, seed, keep_variables)
        for request in requests
        for number in range(request.options.chains)
    ]

    def reduce(number: int, output: ChainOutput) -> Draws:
        return _one_chain(program, output, keep_variables, requests[0].options.max_treedepth)

    try:
        results = run_chains(chains, requests[0].options.parallel, reduce)
    except StanError as error:
        raise type(error)(program.explain(str(error))) from None
    return [
        _stacked([results.pop(0) for _ in range(request.options.chains)]) for request in requests
    ]


def _chain(
    program: Program, executable: Path, request: Request, number: int, seed: int, keep: bool
) -> Chain:
    options, stream = request.options, request.first_stream + number
    restart = request.restarts[number] if request.restarts else None
    data = {**program.data, program.inv_temp_name: request.inv_temp}
    inits = inv_metric = None
    if program.whole_chain:
        start = restart.state["last_state"] if restart else np.empty(0)
        data |= {
            "n_warmup": options.iter_warmup,
            "n_draws": options.draws,
            "thin": options.thin,
            "keep_parameters": int(keep),
            "start_size": len(start),
            "start": start,
        }
        arguments = ["num_samples=1", "num_warmup=0", "adapt", "engaged=0", "algorithm=fixed_param"]
    else:
        inits, inv_metric = options.inits_of(number), options.inv_metric_of(number)
        arguments = options.nuts_arguments(number, restart.step_size if restart else None)
        if restart:
            inits, inv_metric = restart.state, restart.inv_metric
        elif inits is None and program.inits:
            inits = program.inits(np.random.default_rng([seed, stream]))
    return Chain(
        executable,
        data,
        seed,
        stream,
        arguments,
        refresh=options.refresh,
        inits=inits,
        inv_metric=inv_metric,
        digits=options.sig_figs,
        timeout=options.timeout,
        show_console=options.show_console,
        keep_gradients=request.keep_gradients,
    )


def _one_chain(program: Program, output: ChainOutput, keep: bool, max_depth: int) -> Draws:
    variables = {name: values for name, values in output.variables.items() if name not in _STATS}
    stats: dict[str, Array] = {}
    if program.whole_chain:
        variables = {name: values[0] for name, values in variables.items()}
        state = {"last_state": variables.pop("last_state").copy()}
        if np.isnan(state["last_state"]).any():
            raise StanError(f"The sampler failed:\n{output.complaints}")
    else:
        for column, (name, kind) in _STATS.items():
            if column in output.variables and (keep or kind is not float):
                stats[name] = output.variables[column].astype(kind)
        if "tree_depth" in stats:
            stats["reached_max_treedepth"] = stats["tree_depth"] >= max_depth
        if output.position is not None and output.score is not None:
            stats |= {"position": output.position, "score": output.score}
        # The last draw with a likelihood above zero: a colder run could not start elsewhere.
        last = -1 - int(np.isfinite(variables[program.total_name])[::-1].argmax())
        state = {name: np.array(values[last]) for name, values in variables.items()}
        if any(":" in name or "." in name for name in state):  # tuples and complex numbers
            state = {}
    total = variables[program.total_name] + program.log_jacobian
    restart = Restart(state, output.step_size, output.inv_metric)
    return Draws(total, variables if keep else {}, stats, [restart])


def _stacked(chains: list[Draws]) -> Draws:
    def stack(parts: list[dict[str, Array]]) -> dict[str, Array]:
        return {name: np.stack([part.pop(name) for part in parts]) for name in list(parts[0])}

    return Draws(
        np.stack([chain.total for chain in chains]),
        stack([chain.variables for chain in chains]),
        stack([chain.stats for chain in chains]),
        [chain.restarts[0] for chain in chains],
    )
