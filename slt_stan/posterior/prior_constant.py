"""The constant that normalises a program's prior: read from its text, and then confirmed.

Each element's density is integrated by quadrature, given typical values of those that it depends
on. The same tables give draws, which find any part of the prior that the program rejects.
"""

import contextlib
import functools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from slt_stan.core import Array, LogDensity, quadrature
from slt_stan.engines import choice
from slt_stan.engines.protocol import Bound
from slt_stan.engines.source import Source
from slt_stan.language.printer import text_of
from slt_stan.language.syntax import TypeSpec
from slt_stan.posterior.tempered import TemperedProgram
from slt_stan.results import StanError
from slt_stan.split import normalised
from slt_stan.split.normalised import Normalised

_QUADRATURE_ROOM = 0.003  # in nats, for one element
_CONSTANT_ROOM, _LARGEST_DENSITY = 1e-5, 1e9  # beyond the latter, rounding exceeds the former
_DRAWS, _WALL_DRAWS, _WALL_BATCHES = 512, 2048, 16
# In nats: the error to stop at, and the largest that may go unreported.
_WALL_PRECISION, _WALL_ERROR = 0.001, 0.005
_MOST_STRETCH = 30  # of an element that depends on others, since those were held fixed
_MOST_VALUES = 500_000  # in one batch of draws
# Half the range of an unconstrained coordinate, by its number of bounds, within floating point.
_REACH = (1e12, 200.0, 30.0)
_EXTREME_VALUE = re.compile(r"is (-?inf|-?0(?:\.0*)?|1(?:\.0*)?),(.*)")
_NUMBER = re.compile(r"-?\d[\d.]*(?:e[-+]?\d+)?")


class _Unconfirmed(Exception):
    pass


def read(program: TemperedProgram, prior: LogDensity) -> float | None:
    """The log of the integral of exp(`prior`), or None unless it can be read and confirmed."""
    if not program.prior or not (found := _normalised(program.prior)):
        return None
    with contextlib.suppress(_Unconfirmed, StanError), np.errstate(all="ignore"):
        return _Prior(program.prior, found, program.data_at(0.0)).log_constant(prior)
    return None


@functools.lru_cache(maxsize=64)
def _normalised(prior: Source) -> Normalised | None:
    return normalised.written(prior.parsed(), choice.complaint)


def _is_overflow(message: str) -> bool:
    """Whether Stan rejects a value for having been rounded to infinity, or onto its own limit.

    A value of 0 that must be at least 0.3 has met a true bound.
    """
    if not (match := _EXTREME_VALUE.search(message)):
        return False
    requirement = match[2].partition(" (in ")[0]
    limits = [float(number.rstrip(".")) for number in _NUMBER.findall(requirement)]
    return not limits or float(match[1]) in limits


class _Block(NamedTuple):
    """One parameter's places among the coordinates, and among the weights."""

    spec: TypeSpec
    coordinates: Array
    weights: Array

    @property
    def bounds(self) -> int:
        return sum(key in ("lower", "upper") for key, _ in self.spec.constraints)


class _Prior:
    def __init__(self, source: Source, found: Normalised, data: Mapping[str, Any]) -> None:
        self._source, self._found, self._data = source, found, data
        self._weighted = source.with_text(text_of(found.program))
        self._rng = np.random.default_rng(0)
        self._declarations = self._bind(source.up_to("parameters"), data)
        self._size = self._declarations.dimension()
        values = self._declarations.constrain(np.full((1, self._size), 0.1))
        self._blocks: dict[str, _Block] = {}
        first, weight = 0, self._size
        for name, stmt in source.parsed().declared("parameters").items():
            assert stmt.type is not None
            shape = values[name].shape[1:] if name in values else (0,)
            size, count = stmt.type.dimension(shape), math.prod(shape)
            self._blocks[name] = _Block(
                stmt.type, first + np.arange(size), weight + np.arange(count)
            )
            first, weight = first + size, weight + count
        if first != self._size:
            raise _Unconfirmed
        self._weights = np.concatenate(
            [np.full(len(b.weights), k not in found.joint) for k, b in self._blocks.items()]
        )
        self._by_hand: dict[int, float] = {}  # the log integrals that no formula gives
        self._tables: list[tuple[Array, quadrature.Tabulated, bool]] = []

    def log_constant(self, prior: LogDensity) -> float:
        typical = self._rng.uniform(-0.5, 0.5, (64, self._size))
        for depth, generation in enumerate(self._found.generations):
            names = [name for name in generation if len(self._blocks[name].weights)]
            self._confirm(names, typical, is_top=not depth)
        draws = self._draws(_DRAWS)
        probes = np.vstack([typical, draws])
        ours, theirs = self._density(list(self._blocks), probes)[0], prior(probes)[0]
        usable = np.isfinite(theirs) & (np.abs(theirs) < _LARGEST_DENSITY)
        gaps = (theirs - ours)[usable]
        if (
            len(gaps) < 8
            or not np.ptp(gaps) <= _CONSTANT_ROOM + 1e-13 * np.abs(theirs[usable]).max()
        ):
            raise _Unconfirmed  # the prior has a term that is no distribution of a parameter
        gap = float(gaps[np.abs(theirs[usable]).argmin()] + sum(self._by_hand.values()))
        is_walled = self._is_rejected(draws, theirs[len(typical) :]).any()
        return gap + (self._log_share_within_walls(prior) if is_walled else 0.0)

    def _confirm(self, names: Sequence[str], typical: Array, is_top: bool) -> None:
        """Also moves these parameters' coordinates in `typical` to near their peaks."""
        joint = [name for name in names if name in self._found.joint]
        single = [name for name in names if name not in joint]
        if joint:
            value, factors = self._density(joint, typical)
            weights = np.concatenate([self._blocks[name].weights for name in joint])
            if not np.isfinite(value).any() or (factors[value.argmax(), weights] != 1).any():
                raise _Unconfirmed  # an element has no distribution, or two
        if not single:
            return
        try:
            tables = [self._integrated(single, typical)]
        except _Unconfirmed:
            # Where one is outside its distribution's range, Stan gives none of their densities.
            if len(single) == 1:
                raise
            tables = [self._integrated([name], typical) for name in single]
        for coordinates, table in tables:
            self._tables.append((coordinates, table, is_top))
            low, high = table.peaks()
            typical[:, coordinates] = self._rng.uniform(low, high, (len(typical), len(low)))

    def _integrated(
        self, names: Sequence[str], typical: Array
    ) -> tuple[Array, quadrature.Tabulated]:
        blocks = [self._blocks[name] for name in names]
        coordinates = np.concatenate([block.coordinates for block in blocks])
        weights = np.concatenate([block.weights for block in blocks])
        bounds = np.concatenate([np.full(len(b.coordinates), b.bounds) for b in blocks])
        # Values of the earlier generations at which these have a distribution at all.
        base = typical[self._density(names, typical)[0].argmax()]

        def at(nodes: Array) -> Array:
            positions = np.tile(base, (len(nodes), 1))
            positions[:, coordinates] = nodes
            return positions

        ends = self._declarations.constrain(at(np.array([[0.0], [1.0]])))
        by_position = [
            (ends[name].mT if block.spec.plain_base == "matrix" else ends[name]).reshape(2, -1)
            for name, block in zip(names, blocks, strict=True)
        ]
        unit = np.take([1, math.e - 1, special.expit(1) - 0.5], bounds)
        log_scale = np.log(np.abs(np.diff(np.hstack(by_position), axis=0)) / unit)

        def log_density(nodes: Array) -> Array:
            value, factors = self._density(names, at(nodes))
            logistic = special.log_expit(nodes) + special.log_expit(-nodes)
            log_jacobian = log_scale + np.choose(bounds, [0 * nodes, nodes, logistic])
            return np.where(
                np.isfinite(value)[:, None], factors[:, weights] + log_jacobian, -np.inf
            )

        table = quadrature.tabulate(log_density, np.take(_REACH, bounds))
        integrals = table.log_integrals()[table.kinds]
        is_by_hand = np.concatenate(
            [np.full(len(self._blocks[k].coordinates), k in self._found.by_hand) for k in names]
        )
        # Mass at the end of the range means that a term written by hand is improper.
        is_open = (
            table.heights[[0, -1]] + np.log(np.abs(table.nodes[[0, -1]])) - table.log_integrals()
        ).max(axis=0) > -8
        is_right = np.where(
            is_by_hand,
            np.isfinite(integrals) & ~is_open[table.kinds],
            np.abs(integrals) < _QUADRATURE_ROOM,
        )
        if not is_right.all():
            raise _Unconfirmed
        self._by_hand |= dict(
            zip(coordinates[is_by_hand].tolist(), integrals[is_by_hand], strict=True)
        )
        return coordinates, table

    def _draws(self, count: int, top: Array | None = None) -> Array:
        """Exact for the first generation, unless that is kept from `top`. The rest go wider."""
        count = min(count, max(64, _MOST_VALUES // self._size))
        draws = self._rng.normal(size=(count, self._size))
        stretch = _MOST_STRETCH ** self._rng.random((count, 1))
        for name in self._found.joint:
            if self._blocks[name].spec.base in ("vector", "row_vector", "matrix"):
                draws[:, self._blocks[name].coordinates] *= stretch**2
        for coordinates, table, is_top in self._tables:
            strata = self._rng.permuted(np.tile(np.arange(count), (len(coordinates), 1)), axis=1).T
            own = table.quantiles((strata + self._rng.random(strata.shape)) / count)
            if not is_top:
                middle = np.median(own, axis=0)
                reach = table.nodes[-1, table.kinds]
                own = np.clip(middle + stretch * (own - middle), -reach, reach)
            draws[:, coordinates] = top[:, coordinates] if is_top and top is not None else own
        return draws

    def _is_rejected(self, draws: Array, heights: Array) -> Array:
        """Overflow is no part of the prior as it was meant, and so is no wall."""
        is_rejected = ~np.isfinite(heights)
        if is_rejected.any():
            said = choice.rejections(self._source, self._data, draws[is_rejected])
            is_rejected[is_rejected] = [bool(text) and not _is_overflow(text) for text in said]
        return is_rejected

    def _log_share_within_walls(self, prior: LogDensity) -> float:
        """It can be had only if the walls lie among the parameters that were drawn exactly."""
        shares = []
        for batch in range(_WALL_BATCHES):
            draws = self._draws(_WALL_DRAWS)
            is_rejected = self._is_rejected(draws, prior(draws)[0])
            if not batch:
                others = self._draws(len(draws), top=draws)
                if (self._is_rejected(others, prior(others)[0]) != is_rejected).any():
                    raise _Unconfirmed
            shares.append(1 - is_rejected.mean())
            error = np.std(shares) / np.sqrt(batch) / np.mean(shares) if batch > 2 else np.inf
            if error < _WALL_PRECISION:
                break
        if not error < _WALL_ERROR:
            raise _Unconfirmed
        return math.log(np.mean(shares))

    def _density(self, names: Sequence[str], positions: Array) -> tuple[Array, Array]:
        """Of these parameters alone. The gradient holds each element's part of it."""
        declared = self._found.program.declared("data")
        data = {name: value for name, value in self._data.items() if name in declared}
        data[self._found.switches] = [int(name in names) for name in self._blocks]
        weights = np.tile(self._weights, (len(positions), 1))
        return self._bind(self._weighted, data).density(np.hstack([positions, weights]))

    @staticmethod
    def _bind(source: Source, data: Mapping[str, Any]) -> Bound:
        return choice.frugal_interpreter().bind(source, data, 0, 1)
