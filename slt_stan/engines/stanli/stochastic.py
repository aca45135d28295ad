"""Stochastic matrices, which the interpreter lacks, as the arrays of simplexes that they are.

This serves for declarations alone, which is what CmdStan borrows to place its draws.
"""

import dataclasses
import functools
from dataclasses import dataclass

import numpy as np

from slt_stan.core import Array
from slt_stan.engines.protocol import Bound, Density, Points
from slt_stan.engines.source import Source
from slt_stan.language.syntax import Stmt, TypeSpec

BY_COLUMN, BY_ROW = "column_stochastic_matrix", "row_stochastic_matrix"


def find_matrices(source: Source) -> dict[str, str]:
    """Return the type of each parameter that is a stochastic matrix, by its name."""
    declared = source.parse().find_declarations("parameters").items()
    return {k: s.type.base for k, s in declared if s.type and s.type.base in (BY_COLUMN, BY_ROW)}


def with_simplexes(source: Source) -> Source:
    """Return the program with each stochastic matrix declared as an array of simplexes."""

    def redeclare(stmt: Stmt) -> Stmt:
        """Return the declaration as one of simplexes, if it is of a stochastic matrix."""
        spec = stmt.type
        if not spec or spec.base not in (BY_COLUMN, BY_ROW):
            return stmt
        count, length = spec.sizes if spec.base == BY_ROW else spec.sizes[::-1]
        simplexes = TypeSpec("simplex", (*spec.array_sizes, count), (length,))
        return dataclasses.replace(stmt, type=simplexes)

    program = source.parse()
    parameters = tuple(map(redeclare, program.block("parameters")))
    return source.rewritten(program.with_blocks({"parameters": parameters}))


@dataclass(frozen=True)
class AsMatrices(Bound):
    """A program of simplexes, which takes and gives the matrices that they stand for."""

    simplexes: Bound
    kinds: dict[str, str]

    def dimension(self) -> int:
        return self.simplexes.dimension()

    def density(self, positions: Array) -> Density:
        value, gradient = self.simplexes.density(positions[:, self._order])
        return Density(value, gradient[:, self._order.argsort()])

    def density_of_points(self, points: Points) -> Density:
        return self.density(self.unconstrain(points))

    def constrain(self, positions: Array) -> dict[str, Array]:
        return self._transpose(self.simplexes.constrain(positions[:, self._order]))

    def unconstrain(self, points: Points) -> Array:
        return self.simplexes.unconstrain(self._transpose(points))[:, self._order.argsort()]

    def outputs(self, positions: Array) -> dict[str, Array]:
        return self.constrain(positions)

    def generate(self, points: Points) -> dict[str, Array]:
        return {}

    def _transpose(self, points: Points) -> dict[str, Array]:
        """Return the points with each column-stochastic matrix transposed."""
        return {k: v.mT if self.kinds.get(k) == BY_COLUMN else v for k, v in points.items()}

    @functools.cached_property
    def _order(self) -> Array:
        """The permutation that turns a position of the matrices into one of the simplexes.

        Stan lays a matrix's coordinates out by columns, and an array's by rows.
        """
        size = self.dimension()
        order = np.arange(size)
        nudged = self.simplexes.constrain(np.vstack([np.zeros(size), np.eye(size)]))
        for name, kind in self.kinds.items():
            if kind != BY_ROW or name not in nudged:
                continue
            # A matrix's coordinates are those that move it from where it is at the origin.
            has_moved = nudged[name][1:] != nudged[name][0]
            coordinates = np.flatnonzero(has_moved.reshape(size, -1).any(axis=1))
            rows, columns = nudged[name].shape[-2:]
            if len(coordinates):
                order[coordinates] = coordinates.reshape(-1, columns - 1, rows).mT.ravel()
        return order
