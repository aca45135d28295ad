"""Power transforms, under which a skewed measurement is normal within each component."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from slt_stan import arguments
from slt_stan.core import Array
from slt_stan.dataset import Table
from slt_stan.families.items.columns import Name, checked_name, find_place
from slt_stan.families.items.kind import moments
from slt_stan.results import InputError

# A column's power, or its power and its origin; or those as (column, power, origin).
Setting = Mapping[Name, float | tuple[float, float]] | Sequence[Sequence[Any]] | None
Checked = tuple[tuple[Name, float, float], ...]

MAX_POWER = 3
# Those that are tried, with the origin 0. Each has its name.
_POWERS = {1 / 4: "fourth root", 1 / 3: "cube root", 1 / 2: "square root", 2: "square", 3: "cube"}
_DISTANCES = 2 ** np.arange(-10, 3.1, 0.5)  # in sds, from the data to the origins that are tried
_RARE = 0.05  # the prior share of all those powers together, and that of all those origins
_EXTREME = 1e30  # an sd beyond which the square of a power may overflow
_NODES = 32  # of Gauss and Hermite's rule, for a component's moments in the data's units


class Power(NamedTuple):
    """The distance from `origin` to this power, or its log for the power 0.

    The data lie on one `side` of the origin. That sign keeps the transform increasing.
    """

    power: float
    origin: float
    side: float

    def forward(self, y: Array) -> tuple[Array, Array]:
        """Return the transformed values, and the log of the slope at each."""
        log_distance = np.log(self.side * (y - self.origin))
        z = np.exp(self.power * log_distance) if self.power else log_distance
        return self.side * z, (self.power - 1) * log_distance + math.log(self.power or 1)

    def backward(self, z: Array) -> Array:
        """Return the values in the data's units. A power folds back any that pass its origin."""
        distance = np.abs(z) ** (1 / self.power) if self.power else np.exp(self.side * z)
        return np.asarray(self.origin + self.side * distance)

    def describe(self, name: str) -> str:
        """Return the transform of a column in words, such as "the log of ('age' − 17.5)"."""
        words = {0: "log", **_POWERS}.get(self.power, f"power {self.power:g}")
        if self.side < 0:
            return f"the {words} of ({self.origin:g} − {name})"
        if self.origin:
            return f"the {words} of ({name} {'−' if self.origin > 0 else '+'} {abs(self.origin):g})"
        return f"the {words} of {name}"


def check(setting: Any) -> Checked | None:
    """Return the setting as sorted triples, which can be hashed and written as JSON, or None."""
    if setting is None:
        return None
    try:
        entries = setting
        if isinstance(setting, Mapping):
            pairs = (given if np.ndim(given) else (given, 0) for given in setting.values())
            entries = [(name, *pair) for name, pair in zip(setting, pairs, strict=True)]
        triples = [(checked_name(name), float(p), float(origin)) for name, p, origin in entries]
    except (TypeError, ValueError):
        raise InputError(
            'transform must map columns to powers, as in {"income": 0, "area": 0.5}, where 0 is '
            f"the log; or to pairs (power, origin). Got {arguments.brief(setting)}."
        ) from None
    for name, power, origin in triples:
        if not (0 <= power <= MAX_POWER and math.isfinite(origin)):
            raise InputError(
                f"The transform of {name!r} needs a power from 0 to {MAX_POWER} and a finite "
                f"origin; got {power:g} and {origin:g}."
            )
    return tuple(sorted(triples, key=str)) or None


@dataclass(frozen=True)
class Transforms:
    """The transforms of some columns of a table, by their places. Arrays end with the column."""

    y: Table
    powers: dict[int, Power]

    @classmethod
    def of(cls, setting: Checked | None, y: Table) -> "Transforms":
        """Return the setting's transforms, once each origin is known to lie beside its column."""
        powers = {}
        for name, power, origin in setting or ():
            place = find_place("transform", name, y.columns, "normal")
            low, high = np.nanmin(y.values[:, place]), np.nanmax(y.values[:, place])
            if low <= origin <= high:
                raise InputError(
                    f"{y.describe(place)} runs from {low:g} to {high:g}, and the origin of its "
                    f"transform must lie outside that. Give one, as in ({power:g}, {low - 1:g})."
                )
            powers[place] = Power(power, origin, 1.0 if origin < low else -1.0)
        return cls(y, powers)

    def forward(self, values: Array) -> tuple[Array, Array]:
        """Return the transformed values, and the log slopes, which are 0 for missing values.

        A new value beyond an origin has no density, and is classified as the nearest fitted one.
        """
        z, log_slopes = values.copy(), np.zeros_like(values)
        for place, power in self.powers.items():
            column, fitted = values[:, place], self.y.values[:, place]
            is_beyond = power.side * (column - power.origin) <= 0
            nearest = power.side * np.nanmin(power.side * fitted)
            z[:, place], log_slope = power.forward(np.where(is_beyond, nearest, column))
            log_slopes[:, place] = np.where(is_beyond, -np.inf, np.nan_to_num(log_slope))
        return z, log_slopes

    def backward(self, z: Array) -> Array:
        """Return the values in the data's units."""
        values = z.copy()
        for place, power in self.powers.items():
            values[..., place] = power.backward(z[..., place])
        return values

    def compute_moments(self, mean: Array, sd: Array) -> tuple[Array, Array]:
        """Return the mean and sd in the data's units, of normal densities on the transformed scale.

        An empty component can be so wide that they would overflow. So the tails are cut where they
        lie as far beyond the data as the data range.
        """
        z = self.forward(self.y.values)[0]
        low, high = np.nanmin(z, axis=0), np.nanmax(z, axis=0)
        mean, sd = (np.array(each) for each in np.broadcast_arrays(mean, sd))
        nodes, weights = np.polynomial.hermite_e.hermegauss(_NODES)
        weights /= weights.sum()
        for place, power in self.powers.items():
            at_nodes = mean[..., place, None] + sd[..., place, None] * nodes
            bounds = 2 * low[place] - high[place], 2 * high[place] - low[place]
            values = power.backward(at_nodes.clip(*bounds))
            mean[..., place] = values @ weights
            sd[..., place] = np.sqrt((values - mean[..., place, None]) ** 2 @ weights)
        return mean, sd


def find_step(column: Array) -> float:
    """Return the smallest difference between a column's values, to which they may be rounded."""
    return float(np.nanmin(np.diff(np.unique(column))))


def is_positive(column: Array) -> bool:
    """Tell whether a column's values are all above zero, by more than their rounding."""
    return bool(np.nanmin(column) > find_step(column) / 2)


def compute_log_share(power: Power) -> float:
    """Return the log prior probability of a transform, among those that are tried.

    Most goes to the plain log, since a rarer transform should not win on a slight lead.
    """
    if power.origin:
        return math.log(_RARE / (2 * len(_DISTANCES)))
    return math.log(_RARE / len(_POWERS) if power.power else 1 - 2 * _RARE)


def suggest(column: Array, people: Array, is_shared: bool) -> tuple[Power | None, float]:
    """Return the transform that makes a column most nearly normal within these components.

    `people` is (component, row). The gain is in nats over no transform, after its log share.
    """
    is_seen = ~np.isnan(column)
    y, people = column[is_seen], people[:, is_seen]
    counts, weights = people.sum(axis=1), people.sum(axis=0)
    step = find_step(y)

    def fit(power: Power | None) -> float:
        z, log_slopes = power.forward(y) if power else (y, 0 * y)
        means = people @ z / (counts + 1e-9)
        squares = np.vecdot(people, (z - means[:, None]) ** 2)
        pooled = squares.sum() / counts.sum()
        variances = pooled if is_shared else (squares + pooled) / (counts + 1)
        floor = (step * np.exp(log_slopes.max())) ** 2 / (2 * math.pi)
        return float(
            weights @ log_slopes - (counts * np.log(np.maximum(variances, floor))).sum() / 2
        )

    plain = fit(None)
    sd = moments(y[:, None], weights)[1][0]
    gains = {each: fit(each) - plain + compute_log_share(each) for each in _list(y, sd, step)}
    best = max(gains, key=gains.__getitem__, default=None)
    return best, gains[best] if best else 0.0


def _list(y: Array, sd: float, step: float) -> list[Power]:
    """Return the transforms to try.

    An origin keeps a step away from the data, or a slope would overrate the values rounded to it.
    """
    is_moderate = 1 / _EXTREME < sd < _EXTREME
    tried = (0, *_POWERS) if is_moderate else (0,)
    powers = [Power(power, 0.0, 1.0) for power in tried if is_positive(y)]
    for distance in sd * _DISTANCES[sd * _DISTANCES >= step]:
        powers += [Power(0, y.min() - distance, 1.0), Power(0, y.max() + distance, -1.0)]
    return powers
