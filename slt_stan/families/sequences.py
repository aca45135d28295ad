"""The membership of a hidden Markov model: rows in order of time, in one or more sequences."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from slt_stan.core import Array
from slt_stan.dataset import Dataset, require_same_rows
from slt_stan.families import zero_weights
from slt_stan.families.densities.latent import Latent
from slt_stan.families.densities.markov import Markov
from slt_stan.families.items.kind import Kind
from slt_stan.families.memberships import Joined, Membership
from slt_stan.posterior.observations import OBSERVATION, Arrays, Variable
from slt_stan.results import InputError

MAX_STEPS = 100_000


@dataclass(frozen=True)
class MarkovChain(Membership):
    """Each row's class depends on that of the row before it in its sequence."""

    codes: Array  # each row's sequence
    order: Array  # the rows, one sequence after another, each as often as its weight says
    firsts: Array  # the places in that order at which sequences begin

    @classmethod
    def of(cls, model: Any, data: Dataset, weights: Array, is_new: bool = False) -> "MarkovChain":
        """Return the checked sequences. Only new data may have a single row in every one."""
        if weights.sum() > MAX_STEPS:
            raise InputError(
                f"y has {weights.sum():.0f} steps, and HiddenMarkov takes at most {MAX_STEPS}."
            )
        codes = _read_codes(data, len(weights))
        if codes.max() + 1 == len(codes) and not is_new:
            raise InputError(
                "Every row is a sequence of its own, so there is no transition to learn from. "
                "sequence must say which series a row is in, not when it was seen."
            )
        order = np.argsort(codes, kind="stable")
        by_sequence = np.split(order, np.flatnonzero(np.diff(codes[order])) + 1)
        _require_order_of_time(data, by_sequence)
        if any(np.ptp(weights[rows]) for rows in by_sequence):
            raise InputError(
                "A weight counts the people who share a whole sequence, so it must be the same in "
                "all of that sequence's rows."
            )
        by_person = [rows for rows in by_sequence for _ in range(int(weights[rows[0]]))]
        firsts = np.cumsum([0, *map(len, by_person)])[:-1]
        return cls(model, weights, codes, np.concatenate(by_person), firsts)

    def count(self, observed: Array, data: Dataset) -> int:
        """Return the number of steps with a value. One without still takes the chain on."""
        return int(self.weights @ ~np.isnan(observed).all(axis=1))

    def join(
        self, items: Sequence[Kind], values: Sequence[Array], new_data: Dataset | None
    ) -> Joined:
        chain = self
        if new_data is not None:
            weights = new_data.weights(len(values[0]))
            chain = MarkovChain.of(self.model, new_data, weights, is_new=True)
        encoded = [item.encode(v[chain.order]) for item, v in zip(items, values, strict=True)]
        places = np.unique(chain.order, return_index=True)[1]
        joint, rows, stan_data, jacobian = self._assemble(
            encoded, np.ones(len(chain.order)), places, chain.weights
        )
        density = Markov(self.model.size, joint, rows, self.model.concentration, chain.firsts)
        is_first = np.isin(np.arange(len(chain.order)), chain.firsts).astype(int)
        return Joined(density, stan_data | {"is_chain": 1, "is_first": is_first}, jacobian)

    def to_variables(self, density: Latent, output: Arrays) -> dict[str, Variable]:
        return {
            "initial": Variable(("component",), output["initial"]),
            "transition": Variable(("component", "next_component"), output["transition"]),
        }

    def to_parameters(self, fitted: Arrays) -> dict[str, Array]:
        return {name: fitted[name] for name in ("initial", "transition")}

    def store(self) -> tuple[dict[str, Variable], dict[str, Any]]:
        return {"sequence": Variable((OBSERVATION,), self.codes)} if self.codes.any() else {}, {}

    def store_dropped(self, data: Dataset) -> dict[str, Array]:
        if "sequence" not in data:
            return {}
        labels = zero_weights.cells(data, "sequence").iloc[:, 0]
        return {"sequence": self.codes.max() + 1 + labels.factorize(use_na_sentinel=False)[0]}

    def of_dropped(self, data: Dataset) -> "MarkovChain":
        ones = np.ones(zero_weights.find(data).sum())
        dropped = Dataset({"y": ones, **self.store_dropped(data)})
        return MarkovChain.of(self.model, dropped, ones, is_new=True)

    @property
    def sequence_count(self) -> int:
        return len(self.firsts)

    def draw(self, fitted: Arrays, rng: np.random.Generator) -> tuple[Array, Array, dict[str, Any]]:
        n = len(self.order)
        sequence = np.searchsorted(self.firsts, np.arange(n), "right") - 1
        states = draw_path(fitted["initial"], fitted["transition"], n, self.firsts, rng)
        return self.order, states, {"sequence": sequence}


def require_joined(data: Dataset) -> None:
    """Raise if y looks like a list of sequences, and not like a list of rows."""
    given = data.get("y")
    if not (isinstance(given, list | tuple) and len(given) and np.ndim(given[0])):
        return
    is_ragged = len({len(part) for part in given}) > 1
    if is_ragged or np.ndim(given[0]) > 1 or len(given[0]) > len(given):
        raise InputError(
            "y seems to be a list of sequences. Join them end to end, and say which one each row "
            'belongs to: {"y": numpy.concatenate(parts), "sequence": labels}.'
        )


def _require_order_of_time(data: Dataset, sequences: list[Array]) -> None:
    """Raise if y has an index of times that goes back within a sequence."""
    times = getattr(data["y"], "index", None)
    if isinstance(times, pd.DatetimeIndex | pd.PeriodIndex | pd.TimedeltaIndex):
        for rows in sequences:
            if not times[rows].dropna().is_monotonic_increasing:
                raise InputError(
                    "The rows of y must be in order of time, and its index shows that they are "
                    "not. Sort them with sort_index() or, if they are several series, give "
                    "'sequence', a label for each row."
                )


def _read_codes(data: Dataset, n: int) -> Array:
    """Return each row's sequence, numbered in order of appearance."""
    labels = np.asarray(data.get("sequence", np.zeros(n)))
    if labels.shape not in ((n,), (n, 1)):
        raise InputError(f"sequence must hold a label for each of the {n} rows of y.")
    require_same_rows("y", data["y"], "sequence", data.get("sequence"))
    codes: Array = pd.factorize(labels.ravel())[0]
    if codes.min() < 0:
        raise InputError(f"sequence is missing in row {codes.argmin()} (counting from 0).")
    return codes


def draw_path(
    initial: Array, transition: Array, n: int, firsts: Array, rng: np.random.Generator
) -> Array:
    """Return the states of n steps, of which those at `firsts` begin a sequence."""
    edges = np.vstack([transition, initial]).cumsum(axis=1)[:, :-1]
    following = (rng.uniform(size=(n, 1, 1)) > edges).sum(axis=2)  # from each state, and from none
    following[firsts] = following[firsts, -1:]
    states = [-1]
    for row in following.tolist():
        states.append(row[states[-1]])
    return np.array(states[1:])
