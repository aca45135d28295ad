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


def matrices(source: Source) -> dict[str, str]:
    """The type of each parameter that is one."""
    declared = source.parsed().declared("parameters").items()
    return {k: s.type.base for k, s in declared if s.type and s.type.base in (BY_COLUMN, BY_ROW)}


def with_simplexes(source: Source) -> Source:
    def changed(stmt: Stmt) -> Stmt:
        if not (spec := stmt.type) or spec.base not in (BY_COLUMN, BY_ROW):
            return stmt
        count, length = spec.sizes if spec.base == BY_ROW else spec.sizes[::-1]
        simplexes = TypeSpec("simplex", (*spec.array_sizes, count), (length,))
        return dataclasses.replace(stmt, type=simplexes)

    program = source.parsed()
    parameters = tuple(map(changed, program.block("parameters")))
    return source.rewritten(program.with_blocks({"parameters": parameters}))


@dataclass(frozen=True)
class AsMatrices(Bound):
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
        return self._transposed(self.simplexes.constrain(positions[:, self._order]))

    def unconstrain(self, points: Points) -> Array:
        return self.simplexes.unconstrain(self._transposed(points))[:, self._order.argsort()]

    def outputs(self, positions: Array) -> dict[str, Array]:
        return self.constrain(positions)

    def generate(self, points: Points) -> dict[str, Array]:
        return {}

    def _transposed(self, points: Points) -> dict[str, Array]:
        return {k: v.mT if self.kinds.get(k) == BY_COLUMN else v for k, v in points.items()}

    @functools.cached_property
    def _order(self) -> Array:
        """Stan lays a matrix's coordinates out by columns, and an array's by rows."""
        order = np.arange(size := self.dimension())
        nudged = self.simplexes.constrain(np.vstack([np.zeros(size), np.eye(size)]))
        for name in (k for k, kind in self.kinds.items() if kind == BY_ROW and k in nudged):
            own = np.flatnonzero(
                (nudged[name][1:] != nudged[name][0]).reshape(size, -1).any(axis=1)
            )
            rows, columns = nudged[name].shape[-2:]
            if len(own):
                order[own] = own.reshape(-1, columns - 1, rows).mT.ravel()
        return order
