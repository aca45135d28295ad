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
_TINY = 1e-300


class Field(NamedTuple):
    """A declaration in the parameters block."""

    name: str
    shape: tuple[int, ...]
    kind: Literal["real", "positive", "share", "simplex", "centred"] = "real"
    labelled_axes: int = 0  # how many of the first axes count components

    @property
    def free_shape(self) -> tuple[int, ...]:
        if self.kind == "centred":
            return (self.shape[0] - 1, *self.shape[1:])
        return (*self.shape[:-1], self.shape[-1] - (self.kind == "simplex"))


class Layout:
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
        raw = {}
        for field, span in zip(self.fields, self._spans, strict=True):
            free = positions[:, span].reshape(len(positions), *field.free_shape)
            free = _basis(field.shape[0]).T @ free if field.kind == "centred" else free
            raw[field.name] = free @ _basis(field.shape[-1]) if field.kind == "simplex" else free
        return raw

    def join(self, raw: Mapping[str, Array]) -> Array:
        """The basis is orthonormal, so this serves gradients too. What is left out is zero."""
        count = len(next(iter(raw.values())))
        positions = np.zeros((count, self.dimension))
        for field, span in zip(self.fields, self._spans, strict=True):
            if field.name in raw and span.stop > span.start:
                values = raw[field.name]
                free = values @ _basis(field.shape[-1]).T if field.kind == "simplex" else values
                free = _basis(field.shape[0]) @ free if field.kind == "centred" else free
                positions[:, span] = free.reshape(count, span.stop - span.start)
        return positions

    def constrained(self, positions: Array) -> dict[str, Array]:
        """The parameters as Stan reports them."""
        forms = {"positive": np.exp, "share": expit, "simplex": lambda z: softmax(z, axis=-1)}
        forms["centred"] = lambda values: _basis(values.shape[1]) @ values
        raw = self.split(positions)
        return {f.name: forms.get(f.kind, np.asarray)(raw[f.name]) for f in self.fields}

    def unconstrained(self, values: Mapping[str, Array]) -> Array:
        def raw(field: Field) -> Array:
            value = values[field.name]
            if field.kind == "centred":
                return np.asarray(_basis(field.shape[0]).T @ value)
            if field.kind == "share":
                return np.asarray(logit(np.clip(value, 1e-15, 1 - 1e-15)))
            return value if field.kind == "real" else np.log(np.maximum(value, _TINY))

        return self.join({f.name: raw(f) for f in self.fields if f.name in values})

    def parts(self, positions: Array) -> Array:
        """(point, component, value): what each component has to itself."""
        raw, own = self.split(positions), []
        for field in self.fields:
            values = raw[field.name]
            if field.labelled_axes == 2:
                values = np.diagonal(values, axis1=1, axis2=2)
            if field.labelled_axes:
                own.append(values.reshape(*values.shape[:2], math.prod(values.shape[2:])))
        return np.concatenate(own, axis=2) if own else np.empty((len(positions), 0, 0))

    def relabelled(self, positions: Array, order: Array, signs: Array | None = None) -> Array:
        """Component k of each point becomes what its component `order[:, k]` was."""
        raw, rows = self.split(positions), np.arange(len(positions))[:, None]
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
