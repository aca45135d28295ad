"""Stan's unconstrained coordinates, taken apart into a program's parameters and put together."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
from scipy.linalg import helmert
from scipy.special import expit, logit, softmax

from slt_stan.core import Array

# By name, each with the points as first axis. A positive parameter is held as its log, a share as
# its logit, and a simplex as logits that add up to zero. So all are linear in the position. A
# centred one adds up to zero over the components, and Stan's parameter is its contrasts.
Raw = dict[str, Array]

_basis = functools.cache(helmert)  # Stan's, for a simplex
_TINY = 1e-300  # the least value whose log is taken
_SHARE_MARGIN = 1e-15  # keeps a share off 0 and 1, where its logit is infinite


class Field(NamedTuple):
    """A declaration in the parameters block."""

    name: str
    shape: tuple[int, ...]
    kind: Literal["real", "positive", "share", "simplex", "centred"] = "real"
    labelled_axes: int = 0  # how many of the first axes count components

    @property
    def free_shape(self) -> tuple[int, ...]:
        """The shape of its unconstrained coordinates."""
        if self.kind == "centred":
            return (self.shape[0] - 1, *self.shape[1:])
        if self.kind == "simplex":
            return (*self.shape[:-1], self.shape[-1] - 1)
        return self.shape


class Layout:
    """The order of a program's parameters in a position. Positions are (point, coordinate)."""

    def __init__(self, fields: Sequence[Field]) -> None:
        self.fields = tuple(fields)
        edges = np.cumsum([0, *(math.prod(field.free_shape) for field in fields)]).tolist()
        self._spans = [slice(*edges[k : k + 2]) for k in range(len(fields))]
        self.dimension: int = edges[-1]

    @property
    def axes(self) -> dict[str, Array]:
        """The place of each parameter's coordinates in a position."""
        pairs = zip(self.fields, self._spans, strict=True)
        return {f.name: np.arange(s.start, s.stop).reshape(f.free_shape) for f, s in pairs}

    def split(self, positions: Array) -> Raw:
        """Return the parameters by name, each as (point, *shape). Some are views of `positions`."""
        raw = {}
        for field, span in zip(self.fields, self._spans, strict=True):
            values = positions[:, span].reshape(len(positions), *field.free_shape)
            if field.kind == "centred":
                values = _basis(field.shape[0]).T @ values
            elif field.kind == "simplex":
                values = values @ _basis(field.shape[-1])
            raw[field.name] = values
        return raw

    def join(self, raw: Mapping[str, Array]) -> Array:
        """Return the positions of these parameters, with zeros for any that are left out.

        The basis is orthonormal, so this serves gradients too.
        """
        count = len(next(iter(raw.values())))
        positions = np.zeros((count, self.dimension))
        for field, span in zip(self.fields, self._spans, strict=True):
            if field.name in raw and span.stop > span.start:
                values = raw[field.name]
                if field.kind == "simplex":
                    values = values @ _basis(field.shape[-1]).T
                elif field.kind == "centred":
                    values = _basis(field.shape[0]) @ values
                positions[:, span] = values.reshape(count, span.stop - span.start)
        return positions

    def constrain(self, positions: Array) -> dict[str, Array]:
        """Return the parameters as Stan reports them, with the points as first axis."""
        transforms = {"positive": np.exp, "share": expit, "simplex": lambda z: softmax(z, axis=-1)}
        transforms["centred"] = lambda values: _basis(values.shape[1]) @ values
        raw = self.split(positions)
        return {f.name: transforms.get(f.kind, np.asarray)(raw[f.name]) for f in self.fields}

    def unconstrain(self, values: Mapping[str, Array]) -> Array:
        """Return the positions of parameters that are given as Stan reports them."""

        def to_raw(field: Field) -> Array:
            value = values[field.name]
            if field.kind == "centred":
                return np.asarray(_basis(field.shape[0]).T @ value)
            if field.kind == "share":
                return np.asarray(logit(np.clip(value, _SHARE_MARGIN, 1 - _SHARE_MARGIN)))
            return value if field.kind == "real" else np.log(np.maximum(value, _TINY))

        return self.join({f.name: to_raw(f) for f in self.fields if f.name in values})

    def parts(self, positions: Array) -> Array:
        """Return what each component has to itself, as (point, component, value)."""
        raw = self.split(positions)
        parts = []
        for field in self.fields:
            values = raw[field.name]
            if field.labelled_axes == 2:
                values = np.diagonal(values, axis1=1, axis2=2)
            if field.labelled_axes:
                parts.append(values.reshape(*values.shape[:2], math.prod(values.shape[2:])))
        return np.concatenate(parts, axis=2) if parts else np.empty((len(positions), 0, 0))

    def relabel(self, positions: Array, order: Array, signs: Array | None = None) -> Array:
        """Return the positions with each point's component `order[:, k]` as its component k.

        `order` is (point, component), as are the `signs` by which the results are multiplied.
        """
        raw = self.split(positions)
        rows = np.arange(len(positions))[:, None]
        for field in self.fields:
            values = raw[field.name]
            if field.labelled_axes:
                values = values[rows, order]
                if signs is not None:
                    values = (values.T * signs.T).T
            if field.labelled_axes == 2:
                values = np.take_along_axis(values, order[:, None], axis=2)
            raw[field.name] = values
        return self.join(raw)
