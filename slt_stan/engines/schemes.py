"""How a program makes a chain: by NUTS, or by its own sampler in generated quantities."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from slt_stan.core import Array
from slt_stan.engines.options import NUTS_ONLY
from slt_stan.engines.protocol import Chain, ChainOutput
from slt_stan.results import InputError, StanError

# CmdStan's names, and ArviZ's.
STATS = {
    "lp__": ("lp", float),
    "accept_stat__": ("acceptance_rate", float),
    "stepsize__": ("step_size", float),
    "treedepth__": ("tree_depth", int),
    "n_leapfrog__": ("n_steps", int),
    "divergent__": ("diverging", bool),
    "energy__": ("energy", float),
}

Named = dict[str, Array]


@dataclass(frozen=True)
class Restart:
    """Where a chain ended, so that another run can go on from there."""

    state: Mapping[str, Array]
    step_size: float | None
    inv_metric: Array | None


class Scheme(Protocol):
    """A way to set up a program's chain, and to read its draws."""

    @property
    def has_density(self) -> bool:
        """Whether the program's target is the tempered posterior."""

    @property
    def ladder_budget(self) -> int:
        """The draws that a ladder may take, unless the user says otherwise."""

    def refuse_foreign(self, given: Mapping[str, Any]) -> None:
        """Raise if an option was given that this scheme has no use for."""

    def peak_values(self, variables: int, keep: bool) -> int:
        """Return the doubles held for each draw, on the way from Stan's memory to a fit."""

    def chain(self, plain: Chain, restart: Restart | None, keep: bool) -> Chain:
        """Return the chain to run in place of `plain`, going on from `restart` if there is one."""

    def read(
        self, chain: Chain, output: ChainOutput, total: str, keep: bool
    ) -> tuple[Named, Named, Restart]:
        """Return the variables, the sampler's statistics, and where the chain ended.

        The draws are the first axis of each array. `total` names the total log likelihood.
        """

    def warmup(self, *, same_temperature: bool) -> dict[str, Any]:
        """Return the options that change for a chain that goes on from another."""


@dataclass(frozen=True)
class Nuts:
    """Stan's own sampler, run on the program's target."""

    has_density: bool = True
    ladder_budget: int = 1_000_000

    def refuse_foreign(self, given: Mapping[str, Any]) -> None:
        """Refuse nothing, since every option is one of NUTS."""

    def peak_values(self, variables: int, keep: bool) -> int:
        return 3 * (variables + 8)

    def chain(self, plain: Chain, restart: Restart | None, keep: bool) -> Chain:
        if restart is None:
            return plain
        return dataclasses.replace(
            plain,
            inits=restart.state,
            step_size=restart.step_size or plain.step_size,
            inv_metric=restart.inv_metric,
        )

    def read(
        self, chain: Chain, output: ChainOutput, total: str, keep: bool
    ) -> tuple[Named, Named, Restart]:
        variables = {name: v for name, v in output.variables.items() if name not in STATS}
        stats: Named = {
            name: output.variables[column].astype(kind)
            for column, (name, kind) in STATS.items()
            if column in output.variables and (keep or kind is not float)
        }
        if "tree_depth" in stats:
            stats["reached_max_treedepth"] = stats["tree_depth"] >= chain.options.max_treedepth
        if output.position is not None and output.score is not None:
            stats |= {"position": output.position, "score": output.score}
        # The last draw with a likelihood above zero: a colder run could not start elsewhere.
        last = -1 - int(np.isfinite(variables[total])[::-1].argmax())
        state = {name: np.array(values[last]) for name, values in variables.items()}
        if any(":" in name or "." in name for name in state):  # tuples and complex numbers
            state = {}
        return variables, stats, Restart(state, output.step_size, output.inv_metric)

    def warmup(self, *, same_temperature: bool) -> dict[str, Any]:
        # A neighbour's state, step size and metric are nearly right, so a short warm-up will do.
        short = {"iter_warmup": 250, "adapt_init_phase": 25, "adapt_metric_window": 175}
        return {"iter_warmup": 0} if same_temperature else short


@dataclass(frozen=True)
class InProgram:
    """The program runs a whole chain by itself, in one pass through its generated quantities."""

    has_density: bool = False
    ladder_budget: int = 10_000_000

    def refuse_foreign(self, given: Mapping[str, Any]) -> None:
        unused = [name for name in NUTS_ONLY if name in given]
        if unused:
            raise InputError(
                f"{unused[0]} is an option of NUTS, which this model does not use by default. "
                'Leave it out, or pass sampler="nuts".'
            )

    def peak_values(self, variables: int, keep: bool) -> int:
        kept = variables if keep else 0
        return 8 * (kept + 8)  # each value has a column name of its own

    def chain(self, plain: Chain, restart: Restart | None, keep: bool) -> Chain:
        start = restart.state["last_state"] if restart else np.empty(0)
        settings = {
            "n_warmup": plain.options.iter_warmup,
            "n_draws": plain.options.draws,
            "thin": plain.options.thin,
            "keep_parameters": int(keep),
            "start_size": len(start),
            "start": start,
        }
        data = {**plain.data, **settings}
        return Chain(data, plain.seed, plain.stream, plain.options, moves=False)

    def read(
        self, chain: Chain, output: ChainOutput, total: str, keep: bool
    ) -> tuple[Named, Named, Restart]:
        variables = {name: v[0] for name, v in output.variables.items() if name not in STATS}
        last = variables.pop("last_state").copy()
        if np.isnan(last).any():
            raise StanError(f"The sampler failed:\n{output.complaints}")
        return variables, {}, Restart({"last_state": last}, None, None)

    def warmup(self, *, same_temperature: bool) -> dict[str, Any]:
        return {}  # it learns its proposals afresh
