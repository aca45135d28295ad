"""How a program makes a chain: by NUTS, or by its own sampler in generated quantities."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from slt_stan.core import Array
from slt_stan.engines.options import NUTS_ONLY
from slt_stan.engines.protocol import Chain, ChainOutput
from slt_stan.results import InputError, RunError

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


_FURTHEST = 1e100  # beyond which a position stands for a value on its bound
_LEAST_MOVE = 1e-12  # of a step, on the unconstrained scale; rounding spoils any that is shorter


def has_position(positions: Array) -> Array:
    """Return which draws have usable coordinates, which lie along the last axis."""
    return np.asarray((np.abs(positions) < _FURTHEST).all(axis=-1))


class Restart(NamedTuple):
    """Where a chain ended, or is to start. What is left out comes from its options."""

    state: Mapping[str, Array] | None = None  # the variables, as they are declared
    step_size: float | None = None
    inv_metric: Array | None = None

    @property
    def is_trapped(self) -> bool:
        """Whether its warm-up found no step that moves it, as on a spike of rounding noise."""
        if self.step_size is None or self.inv_metric is None or not self.inv_metric.size:
            return False
        variances = np.diag(self.inv_metric) if self.inv_metric.ndim == 2 else self.inv_metric
        return not self.step_size * np.sqrt(variances.max()) > _LEAST_MOVE  # NaN counts too


class Scheme(Protocol):
    """A way to set up a program's chain, and to read its draws."""

    @property
    def has_density(self) -> bool:
        """Whether the program's target is the tempered posterior."""

    @property
    def ladder_budget(self) -> int:
        """The draws that a ladder may take, unless the user says otherwise."""

    @property
    def cheap_leapfrogs(self) -> int:
        """So many steps take under a minute on a small model."""

    def refuse_foreign(self, given: Mapping[str, Any]) -> None:
        """Raise if an option was given that this scheme has no use for."""

    def peak_values(self, variables: int, keep: bool) -> int:
        """Return the doubles held for each draw, on the way from Stan's memory to a fit."""

    def chain(self, plain: Chain, start: Restart, keep: bool) -> Chain:
        """Return the chain to run in place of `plain`, which is NUTS's from `start`."""

    def read(
        self, chain: Chain, output: ChainOutput, total: str, keep: bool
    ) -> tuple[Named, Named, Restart]:
        """Return the variables, the sampler's statistics, and where the chain ended.

        The draws are the first axis of each array. `total` names the total log likelihood.
        """

    @property
    def onward_warmup(self) -> dict[str, Any]:
        """The options that change for a chain that goes on from one at another temperature."""


@dataclass(frozen=True)
class Nuts:
    """Stan's own sampler, run on the program's target."""

    has_density: bool = True
    ladder_budget: int = 1_000_000
    cheap_leapfrogs: int = 3_000_000

    def refuse_foreign(self, given: Mapping[str, Any]) -> None:
        """Refuse nothing, since every option is one of NUTS."""

    def peak_values(self, variables: int, keep: bool) -> int:
        return 3 * (variables + 8)

    def chain(self, plain: Chain, start: Restart, keep: bool) -> Chain:
        return plain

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
        # No run can start where the likelihood is zero, or from a draw rounded onto a bound.
        is_start = np.isfinite(variables[total])
        if output.position is not None and output.score is not None:
            stats |= {"position": output.position, "score": output.score}
            is_start &= has_position(output.position)
        last = -1 - int(is_start[::-1].argmax())
        state = {name: np.array(values[last]) for name, values in variables.items() if name}
        if any(map(self.is_part, state)):
            state = {}
        return variables, stats, Restart(state, output.step_size, output.inv_metric)

    def is_part(self, name: str) -> bool:
        """Tell whether this names a part of a tuple or a complex number, and so is no init."""
        return ":" in name or "." in name

    @property
    def onward_warmup(self) -> dict[str, Any]:
        # A neighbour's state, step size and metric are nearly right, so a short warm-up will do.
        return {"iter_warmup": 250, "adapt_init_phase": 25, "adapt_metric_window": 175}


@dataclass(frozen=True)
class BatchedNuts(Nuts):
    """The same sampler, run in this process on Python functions."""

    cheap_leapfrogs: int = 300_000

    def refuse_foreign(self, given: Mapping[str, Any]) -> None:
        for name in ("adapt_init_phase", "adapt_metric_window", "adapt_step_size", "timeout"):
            if name in given:
                raise InputError(f"{name} is an option of Stan's own sampler. Leave it out.")

    def is_part(self, name: str) -> bool:
        return False

    @property
    def onward_warmup(self) -> dict[str, Any]:
        return {"iter_warmup": 100}


@dataclass(frozen=True)
class InProgram:
    """The program runs a whole chain by itself, in one pass through its generated quantities."""

    has_density: bool = False
    ladder_budget: int = 10_000_000
    cheap_leapfrogs: int = 0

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

    def chain(self, plain: Chain, start: Restart, keep: bool) -> Chain:
        state = start.state["last_state"] if start.state else np.empty(0)
        settings = {
            "n_warmup": plain.options.iter_warmup,
            "n_draws": plain.options.draws,
            "thin": plain.options.thin,
            "keep_parameters": int(keep),
            "start_size": len(state),
            "start": state,
        }
        data = {**plain.data, **settings}
        return Chain(data, plain.seed, plain.stream, plain.options, moves=False)

    def read(
        self, chain: Chain, output: ChainOutput, total: str, keep: bool
    ) -> tuple[Named, Named, Restart]:
        variables = {name: v[0] for name, v in output.variables.items() if name not in STATS}
        last = variables.pop("last_state").copy()
        if np.isnan(last).any():
            raise RunError(f"The sampler failed:\n{output.complaints}")
        return variables, {}, Restart({"last_state": last})

    @property
    def onward_warmup(self) -> dict[str, Any]:
        return {}  # it learns its proposals afresh
