"""The constant that normalises a program's prior: read from its text, and then confirmed.

Each element's density is integrated by quadrature, given typical values of those that it depends
on. The same tables give draws, which find any part of the prior that the program rejects.
"""

import contextlib
import functools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from scipy import special

from slt_stan.core import Array, LogDensity, quadrature
from slt_stan.engines import choice
from slt_stan.engines.protocol import Bound
from slt_stan.engines.source import Source
from slt_stan.language.printer import text_of
from slt_stan.posterior.coordinates import locate
from slt_stan.posterior.tempered import TemperedProgram
from slt_stan.results import RunError
from slt_stan.split import normalised
from slt_stan.split.normalised import Normalised

_QUADRATURE_TOLERANCE = 0.003  # in nats, for one element
# The prior and its normalised form must differ by a constant, to within these tolerances.
_CONSTANT_ATOL, _CONSTANT_RTOL = 1e-5, 1e-13
_LARGEST_DENSITY = 1e9  # beyond it, rounding exceeds the absolute tolerance
_MIN_PROBES = 8  # fewer could agree by chance
_MAX_LOG_END_SHARE = -8  # more mass at the end of the range means that a term is improper
_TYPICAL_POINTS, _DRAWS = 64, 512
_BOUNDARY_DRAWS, _BOUNDARY_BATCHES = 2048, 16
_MIN_BATCHES = 4  # from which their spread gives an error
# In nats: the error to stop at, and the largest that may go unreported.
_BOUNDARY_PRECISION, _BOUNDARY_ERROR = 0.001, 0.005
_MOST_STRETCH = 30  # of an element that depends on others, since those were held fixed
# The periods that are tried for a series. Each is one more than the lag that it allows.
_PERIODS = (2, 4, 13, 53, 211)
_SLOPE_RTOL = 1e-8
_MOST_VALUES = 500_000  # in one batch of draws
# Half the range of an unconstrained coordinate, by its number of bounds, within floating point.
_REACH = (1e12, 200.0, 30.0)
_EXTREME_VALUE = re.compile(r"is (-?inf|-?0(?:\.0*)?|1(?:\.0*)?),(.*)")
_NUMBER = re.compile(r"-?\d[\d.]*(?:e[-+]?\d+)?")


class _Unconfirmed(Exception):
    """The constant that was read from the text could not be confirmed."""


def read(program: TemperedProgram, prior: LogDensity) -> float | None:
    """Return the log integral of exp(`prior`), or None unless it can be read and confirmed."""
    if not program.prior:
        return None
    normalised_prior = _normalise(program.prior)
    if not normalised_prior:
        return None
    with contextlib.suppress(_Unconfirmed, RunError), np.errstate(all="ignore"):
        return _Prior(program.prior, normalised_prior, program.data_at(0.0)).log_constant(prior)
    return None


@functools.lru_cache(maxsize=64)
def _normalise(prior: Source) -> Normalised | None:
    return normalised.write_normalised(prior.parse(), choice.complaint)


def is_overflow(message: str) -> bool:
    """Return whether Stan rejects a value for having been rounded to infinity, or onto its limit.

    A value of 0 that must be at least 0.3 has met a true bound.
    """
    match = _EXTREME_VALUE.search(message)
    if not match:
        return False
    requirement = match[2].partition(" (in ")[0]
    limits = [float(number.rstrip(".")) for number in _NUMBER.findall(requirement)]
    return not limits or float(match[1]) in limits


def _measure_offset(values: Array, normalised_values: Array) -> float:
    """Return the constant by which the two log densities differ, or raise if it is not one."""
    is_usable = np.isfinite(values) & (np.abs(values) < _LARGEST_DENSITY)
    offsets = (values - normalised_values)[is_usable]
    sizes = np.abs(values[is_usable])
    if len(offsets) < _MIN_PROBES:
        raise _Unconfirmed
    if not np.ptp(offsets) <= _CONSTANT_ATOL + _CONSTANT_RTOL * sizes.max():
        raise _Unconfirmed  # the prior has a term that is no distribution of a parameter
    return float(offsets[sizes.argmin()])  # where rounding is least


class _Prior:
    """A prior beside its normalised form, in which each element's density has a weight.

    The gradient in a weight is then that element's log density. A generation is the parameters
    that depend only on those of earlier generations.
    """

    def __init__(
        self, source: Source, normalised_prior: Normalised, data: Mapping[str, Any]
    ) -> None:
        self._source, self._normalised, self._data = source, normalised_prior, data
        self._weighted = source.with_text(text_of(normalised_prior.program))
        self._rng = np.random.default_rng(0)
        self._declarations = self._bind(source.up_to("parameters"), data)
        self._size = self._declarations.dimension()
        self._blocks = {each.name: each for each in locate(source, self._declarations)}
        if sum(len(block.coordinates) for block in self._blocks.values()) != self._size:
            raise _Unconfirmed
        # Each parameter's places among the weights, which come after all of the coordinates.
        counts = [math.prod(block.shape) for block in self._blocks.values()]
        places = np.split(self._size + np.arange(sum(counts)), np.cumsum(counts)[:-1])
        self._places = dict(zip(self._blocks, places, strict=True))
        self._weights = np.repeat([k not in normalised_prior.joint for k in self._blocks], counts)
        self._by_hand: dict[int, float] = {}  # the log integrals that no formula gives
        self._tables: list[tuple[Array, quadrature.Tabulated, bool]] = []

    def log_constant(self, prior: LogDensity) -> float:
        """Return the log integral of exp(`prior`), or raise `_Unconfirmed`."""
        typical = self._rng.uniform(-0.5, 0.5, (_TYPICAL_POINTS, self._size))
        for depth, generation in enumerate(self._normalised.generations):
            names = [name for name in generation if len(self._places[name])]
            self._confirm(names, typical, is_first=not depth)
        draws = self._draw(_DRAWS)
        probes = np.vstack([typical, draws])
        normalised_values = self._evaluate(list(self._blocks), probes)[0]
        values = prior(probes)[0]
        offset = _measure_offset(values, normalised_values)
        constant = float(offset + sum(self._by_hand.values()))
        has_boundary = self._is_rejected(draws, values[len(typical) :]).any()
        return constant + (self._estimate_log_share_accepted(prior) if has_boundary else 0.0)

    def _confirm(self, names: Sequence[str], typical: Array, is_first: bool) -> None:
        """Raise unless each parameter of this generation has one proper distribution.

        It also moves their coordinates in `typical` to near their modes.
        """
        joint = [name for name in names if name in self._normalised.joint]
        series = [name for name in names if name in self._normalised.series]
        single = [name for name in names if name not in joint + series]
        if joint:
            value, factors = self._evaluate(joint, typical)
            weights = np.concatenate([self._places[name] for name in joint])
            if not np.isfinite(value).any() or (factors[value.argmax(), weights] != 1).any():
                raise _Unconfirmed  # an element has no distribution, or two
        for name in series:
            period = self._find_period(name, typical)
            for first in range(min(period, len(self._places[name]))):
                table = self._integrate([name], typical, slice(first, None, period))
                self._keep(*table, typical, is_exact=False)
        if not single:
            return
        try:
            tables = [self._integrate(single, typical)]
        except _Unconfirmed:
            # Where one is outside its distribution's range, Stan gives none of their densities.
            if len(single) == 1:
                raise
            tables = [self._integrate([name], typical) for name in single]
        for table in tables:
            self._keep(*table, typical, is_exact=is_first)

    def _keep(
        self, coordinates: Array, table: quadrature.Tabulated, typical: Array, *, is_exact: bool
    ) -> None:
        """Keep a table to draw from, and move its coordinates in `typical` to near their modes."""
        self._tables.append((coordinates, table, is_exact))
        low, high = table.peaks()
        typical[:, coordinates] = self._rng.uniform(low, high, (len(typical), len(low)))

    def _find_period(self, name: str, typical: Array) -> int:
        """Return a step beyond the longest lag of a series. Raise if any element looks ahead.

        Weights on every so-manyth element give all the slopes of the elements' densities, if those
        form a band below the diagonal. Random weights then show whether they do.
        """
        block = self._blocks[name]
        places = np.arange(len(block.coordinates))
        point = typical[self._evaluate([name], typical)[0].argmax()]

        def measure_slopes(rows: Array) -> Array:
            weights = np.tile(self._weights, (1 + len(rows), 1)).astype(float)
            weights[:, self._places[name] - self._size] = np.vstack([0 * places, rows])
            gradient = self._evaluate([name], np.tile(point, (len(weights), 1)), weights)[1]
            return np.asarray((gradient[1:] - gradient[0])[:, block.coordinates])

        random = self._rng.uniform(1, 2, len(places))
        (found,) = measure_slopes(random[None])
        for period in _PERIODS:
            firsts = np.arange(period)[:, None]
            dependants = places + (firsts - places) % period
            slopes = measure_slopes(places % period == firsts)
            terms = np.pad(random, (0, period))[dependants] * slopes
            if (np.abs(terms.sum(axis=0) - found) <= _SLOPE_RTOL * np.abs(terms).sum(axis=0)).all():
                return period
        raise _Unconfirmed

    def _integrate(
        self, names: Sequence[str], typical: Array, part: slice = slice(None)
    ) -> tuple[Array, quadrature.Tabulated]:
        """Return this part of the parameters' coordinates, with each one's confirmed density."""
        blocks = [self._blocks[name] for name in names]

        def join(parts: Iterable[Array]) -> Array:
            return np.hstack(list(parts))[..., part]

        coordinates = join(block.coordinates for block in blocks)
        weights = join(self._places[name] for name in names)
        bounds = join(np.full(len(block.coordinates), block.bounds) for block in blocks)
        # Values of the earlier generations at which these have a distribution at all.
        base = typical[self._evaluate(names, typical)[0].argmax()]

        def place(nodes: Array) -> Array:
            positions = np.tile(base, (len(nodes), 1))
            positions[:, coordinates] = nodes
            return positions

        # Each transform's scale is read from its values at the coordinates 0 and 1.
        ends = self._declarations.constrain(place(np.array([[0.0], [1.0]])))
        by_position = [
            (ends[name].mT if block.spec.plain_base == "matrix" else ends[name]).reshape(2, -1)
            for name, block in zip(names, blocks, strict=True)
        ]
        unit = np.take([1, math.e - 1, special.expit(1) - 0.5], bounds)
        log_scale = np.log(np.abs(np.diff(join(by_position), axis=0)) / unit)

        def log_density(nodes: Array) -> Array:
            value, factors = self._evaluate(names, place(nodes))
            logistic = special.log_expit(nodes) + special.log_expit(-nodes)
            log_jacobian = log_scale + np.choose(bounds, [0 * nodes, nodes, logistic])
            return np.where(
                np.isfinite(value)[:, None], factors[:, weights] + log_jacobian, -np.inf
            )

        table = quadrature.tabulate(log_density, np.take(_REACH, bounds))
        by_hand = self._normalised.by_hand
        is_by_hand = join(np.full(len(self._blocks[k].coordinates), k in by_hand) for k in names)
        self._check_integrals(coordinates, table, is_by_hand)
        return coordinates, table

    def _check_integrals(
        self, coordinates: Array, table: quadrature.Tabulated, is_by_hand: Array
    ) -> None:
        """Raise unless each integral is 1. That of a term written by hand is recorded instead."""
        integrals = table.log_integrals()[table.kinds]
        log_end_masses = table.log_densities[[0, -1]] + np.log(np.abs(table.nodes[[0, -1]]))
        is_improper = (log_end_masses - table.log_integrals()).max(axis=0) > _MAX_LOG_END_SHARE
        is_right = np.where(
            is_by_hand,
            np.isfinite(integrals) & ~is_improper[table.kinds],
            np.abs(integrals) < _QUADRATURE_TOLERANCE,
        )
        if not is_right.all():
            raise _Unconfirmed
        self._by_hand |= dict(
            zip(coordinates[is_by_hand].tolist(), integrals[is_by_hand], strict=True)
        )

    def _draw(self, count: int, held: Array | None = None) -> Array:
        """Return draws that are exact for the first generation, and wider for the rest.

        The first generation is copied from `held`, if that is given.
        """
        count = min(count, max(64, _MOST_VALUES // self._size))
        draws = self._rng.normal(size=(count, self._size))
        stretch = _MOST_STRETCH ** self._rng.random((count, 1))
        for name in self._normalised.joint:
            if self._blocks[name].spec.base in ("vector", "row_vector", "matrix"):
                draws[:, self._blocks[name].coordinates] *= stretch**2
        for coordinates, table, is_exact in self._tables:
            strata = self._rng.permuted(np.tile(np.arange(count), (len(coordinates), 1)), axis=1).T
            values = table.quantiles((strata + self._rng.random(strata.shape)) / count)
            if not is_exact:
                middle = np.median(values, axis=0)
                reach = table.nodes[-1, table.kinds]
                values = np.clip(middle + stretch * (values - middle), -reach, reach)
            elif held is not None:
                values = held[:, coordinates]
            draws[:, coordinates] = values
        return draws

    def _is_rejected(self, draws: Array, log_densities: Array) -> Array:
        """Return whether each draw lies beyond a boundary of the prior.

        Overflow is no part of the prior as it was meant, and so does not count.
        """
        is_rejected = ~np.isfinite(log_densities)
        if is_rejected.any():
            messages = choice.rejections(self._source, self._data, draws[is_rejected])
            is_rejected[is_rejected] = [bool(text) and not is_overflow(text) for text in messages]
        return is_rejected

    def _estimate_log_share_accepted(self, prior: LogDensity) -> float:
        """Return the log share of the prior's mass that the program does not reject.

        It can be had only if the boundaries lie among the parameters that were drawn exactly.
        """
        shares, error = [], np.inf
        for batch in range(_BOUNDARY_BATCHES):
            draws = self._draw(_BOUNDARY_DRAWS)
            is_rejected = self._is_rejected(draws, prior(draws)[0])
            if not batch:
                others = self._draw(len(draws), held=draws)
                if (self._is_rejected(others, prior(others)[0]) != is_rejected).any():
                    raise _Unconfirmed
            shares.append(1 - is_rejected.mean())
            if len(shares) < _MIN_BATCHES:
                continue
            error = np.std(shares) / np.sqrt(batch) / np.mean(shares)
            if error < _BOUNDARY_PRECISION:
                break
        if not error < _BOUNDARY_ERROR:
            raise _Unconfirmed
        return math.log(np.mean(shares))

    def _evaluate(
        self, names: Sequence[str], positions: Array, weights: Array | None = None
    ) -> tuple[Array, Array]:
        """Return these parameters' normalised log density, and a gradient that holds its terms."""
        declared = self._normalised.program.find_declarations("data")
        data = {name: value for name, value in self._data.items() if name in declared}
        data[self._normalised.switches] = [int(name in names) for name in self._blocks]
        if weights is None:
            weights = np.tile(self._weights, (len(positions), 1))
        return self._bind(self._weighted, data).density(np.hstack([positions, weights]))

    @staticmethod
    def _bind(source: Source, data: Mapping[str, Any]) -> Bound:
        return choice.frugal_interpreter().bind(source, data, 0, 1)
