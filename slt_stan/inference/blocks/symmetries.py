"""Linear maps that leave a likelihood as it is, such as (A, B) → (GA, BG⁻¹), and moves along them.

A matrix X generates one if ∇L(w)ᵀXw = 0 for every w. So each gradient at a random point is one
linear equation for X, and the generators are their null space.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np
from scipy import linalg

from slt_stan.core import Array, LogDensity
from slt_stan.inference import leapfrog
from slt_stan.inference.target import Target

_LONGEST_SIDE, _MOST_UNKNOWNS = 20, 2500  # these bound the cost of the search
_SPARE_EQUATIONS = 20
_NULL = 1e-9  # of the largest singular value
_LEAPFROGS, _BALANCING_STEPS = 3, 50
_STEP_RANGE = (-1.8, 0.4)  # of its logarithm, since an orbit's curvature varies from place to place


class Symmetries(NamedTuple):
    """Generators, each of which multiplies several matrices of coordinates from the left.

    A multiplication from the right is one of the transpose.
    """

    sides: list[Array]  # the coordinates of each matrix that is multiplied
    generators: list[Array]  # for each of those, as (generator, row, row)

    def move(
        self, prior: LogDensity, start: leapfrog.State, step: float, rng: np.random.Generator
    ) -> tuple[Array, float]:
        """Return the positions after a Hamiltonian path along their orbits, and the acceptance.

        Only the prior and the change of volume have a say in it.
        """
        x, log_prior, score = start
        steps = step * np.exp(rng.uniform(*_STEP_RANGE, (len(x), 1)))
        traces = sum(
            side.shape[1] * np.trace(generators, axis1=1, axis2=2)
            for side, generators in zip(*self, strict=True)
        )
        momentum = rng.standard_normal((len(x), len(self.generators[0])))
        end, errors = x, log_prior - np.vecdot(momentum, momentum) / 2
        for _ in range(_LEAPFROGS):
            momentum = momentum + steps / 2 * (self._project(end, score) + traces)
            # A step that has run away is rejected anyway, and must not overflow.
            amounts = np.clip(steps * momentum, -1, 1)
            end = self._apply(end, amounts)
            errors = errors - amounts @ traces
            log_prior, score = prior(end)
            momentum = momentum + steps / 2 * (self._project(end, score) + traces)
        errors = errors - log_prior + np.vecdot(momentum, momentum) / 2
        errors = np.nan_to_num(errors, nan=np.inf)
        is_taken = leapfrog.accept(-errors, rng)
        return np.where(is_taken[:, None], end, x), leapfrog.expect_acceptance(errors)

    def balance(self, position: Array) -> Array:
        """Return the point of this position's orbit that is nearest to the origin."""
        for _ in range(_BALANCING_STEPS):
            tangents = np.zeros((len(self.generators[0]), len(position)))
            for side, generators in zip(*self, strict=True):
                tangents[:, side] += generators @ position[side]
            # The orbit bends, which doubles the curvature of the squared distance along it.
            amounts = np.linalg.lstsq(tangents.T, -position / 2)[0]
            position = self._apply(position[None], amounts[None] / max(1, np.abs(amounts).max()))[0]
        return position

    def _apply(self, x: Array, amounts: Array) -> Array:
        """Return each position moved by the exponential of its own sum of generators."""
        x = x.copy()
        for side, generators in zip(*self, strict=True):
            x[:, side] = linalg.expm(np.tensordot(amounts, generators, 1)) @ x[:, side]
        return x

    def _project(self, x: Array, score: Array) -> Array:
        """Return the slope along each generator, as (position, generator)."""
        return np.asarray(
            sum(
                np.tensordot(score[:, side] @ x[:, side].mT, generators, ((1, 2), (1, 2)))
                for side, generators in zip(*self, strict=True)
            )
        )


def find(
    target: Target, point: Array, matrices: list[Array], rng: np.random.Generator
) -> Symmetries | None:
    """Return the symmetries of the likelihood that act on these matrices, if there are any."""
    sides = [side for matrix in matrices for side in (matrix, matrix.T)]
    # The inner side of a product has its length in common with another factor.
    owners = Counter(length for matrix in matrices for length in set(matrix.shape))
    sides = [side for side in sides if owners[len(side)] > 1 and len(side) <= _LONGEST_SIDE]
    sizes = [len(side) ** 2 for side in sides]
    if not 0 < sum(sizes) <= _MOST_UNKNOWNS:
        return None
    x = point + rng.uniform(-1, 1, (sum(sizes) + _SPARE_EQUATIONS, len(point)))
    of_likelihood = _write_equations(sides, x, target.points(x).total_score)
    if not np.isfinite(of_likelihood).all():
        return None
    # To scale the left of a matrix up and its right down is no move at all.
    idle = linalg.null_space(_write_equations(sides, x, rng.standard_normal(x.shape)), _NULL)
    basis = linalg.null_space(np.vstack([of_likelihood, idle.T]), _NULL).T
    if not len(basis):
        return None
    parts = np.split(basis, np.cumsum(sizes)[:-1], axis=1)
    moved = [
        (side, part.reshape(-1, len(side), len(side)))
        for side, part in zip(sides, parts, strict=True)
        if np.abs(part).max() > _NULL**0.5
    ]
    return Symmetries(*map(list, zip(*moved, strict=True)))


def _write_equations(sides: list[Array], x: Array, scores: Array) -> Array:
    """Return a row of unit length for each position: the slope along each entry of each side."""
    rows = np.hstack([(scores[:, side] @ x[:, side].mT).reshape(len(x), -1) for side in sides])
    return np.asarray(rows / np.linalg.norm(rows, axis=1, keepdims=True))
