"""Where a program's declared parameters lie among its unconstrained coordinates."""

from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from slt_stan.core import Array
from slt_stan.engines.protocol import Bound
from slt_stan.engines.source import Source
from slt_stan.inference.target import CONSTRAINED, FREE, POSITIVE
from slt_stan.language.syntax import TypeSpec

_MOST_MATRICES = 32  # in one array, beyond which they are no layers of a product


class Located(NamedTuple):
    """One declared parameter."""

    name: str
    spec: TypeSpec
    shape: tuple[int, ...]
    coordinates: Array

    @property
    def bounds(self) -> int:
        """The number of its declared bounds: 0, 1 or 2."""
        return sum(key in ("lower", "upper") for key, _ in self.spec.constraints)

    @property
    def kind(self) -> int:
        """FREE, POSITIVE or CONSTRAINED."""
        is_plain = self.spec.base == self.spec.plain_base
        return (FREE, POSITIVE, CONSTRAINED)[self.bounds] if is_plain else CONSTRAINED


def locate(source: Source, bound: Bound) -> Iterator[Located]:
    """Yield the parameters of the program, which is `bound` to its data, in their order."""
    values = bound.constrain(np.full((1, bound.dimension()), 0.1))
    first = 0
    for name, stmt in source.parse().find_declarations("parameters").items():
        assert stmt.type is not None
        shape = values[name].shape[1:] if name in values else (0,)
        size = stmt.type.dimension(shape)
        yield Located(name, stmt.type, shape, first + np.arange(size))
        first += size


def list_kinds(parameters: Iterable[Located]) -> Array:
    """Return the kind of each coordinate."""
    return np.array([each.kind for each in parameters for _ in each.coordinates], int)


def list_matrices(parameters: Iterable[Located], kinds: Collection[int]) -> list[Array]:
    """Return the coordinates of each parameter of these kinds, by its last two indices."""
    matrices: list[Array] = []
    for each in parameters:
        if each.kind not in kinds or not 0 < len(each.coordinates) == np.prod(each.shape):
            continue
        rows, columns = (1, 1, *each.shape)[-2:]
        if each.spec.base == "matrix":  # Stan stores one by its columns
            stack = each.coordinates.reshape(-1, columns, rows).mT
        else:
            stack = each.coordinates.reshape(-1, rows, columns)
        matrices += list(stack) if len(stack) <= _MOST_MATRICES else []
    return matrices
