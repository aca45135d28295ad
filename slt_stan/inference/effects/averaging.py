"""A group's likelihood, averaged over the prior of its own effects.

p(y | rest) = ∫ p(y | u) p(u | rest) du / ∫ p(u | rest) du. Each integral is known as a ratio to its
integrand at one point, so the whole is a correction to the log likelihood at the effects' mode.
"""

import numpy as np

from slt_stan.core import Array
from slt_stan.inference.effects import integrals, laplace
from slt_stan.inference.effects.laplace import Laplace
from slt_stan.inference.effects.layout import Layout
from slt_stan.inference.effects.marginal import settled_rule
from slt_stan.inference.target import LogDensity, Target, thinned

_TOLERANCE = 0.01  # nats, over all groups
_PILOT, _REPEATS = 12, 8
_PATH_NODES = 12


class Averager:
    def __init__(self, target: Target, layout: Layout, x: Array, rng: np.random.Generator) -> None:
        """`layout` has independent blocks and no dense coordinates. `x` is typical draws."""
        self.layout, self._rng = layout, rng
        y = layout.arranged(thinned(x, _PILOT))
        self._joint, self._prior = (
            _Integral(f, layout, y, rng) for f in (target.joint, target.prior)
        )

    def corrections(self, positions: Array) -> tuple[Array, Array]:
        """The positions with the effects at their mode, and (position, block) to add there.

        Both are NaN for a position at which an integral fails.
        """
        modes, corrections = [], []
        for rows in self.layout.batches(len(positions), self._joint.rule.order * self.layout.width):
            mode, volumes = self._joint.at(self.layout.arranged(positions[rows]), self._rng)
            centre, wholes = self._prior.at(mode, self._rng)
            steps = self.layout.by_block(centre - mode)
            rises = integrals.rises(
                self._prior.density,
                self.layout,
                mode,
                steps,
                max(_PATH_NODES, self._prior.rule.order),
            )
            modes.append(self.layout.restored(mode))
            corrections.append(volumes - wholes - rises)
        return np.vstack(modes), np.vstack(corrections)

    @property
    def noise(self) -> Array:
        """The variance that the random frames add to each block's correction."""
        return np.asarray(self._joint.noise + self._prior.noise)


class _Integral:
    def __init__(
        self, density: LogDensity, layout: Layout, y: Array, rng: np.random.Generator
    ) -> None:
        self.density, self._layout = layout.density(density), layout
        found = laplace.fitted(self.density, layout, Laplace.guess(layout, y))
        found = found.take(np.isfinite(found.mode).all(axis=1))
        self.rule = settled_rule(
            self.density, layout, found.mode, found.block_root, _TOLERANCE, rng
        )
        repeats = [
            self._log_volumes(found, rng) for _ in range(_REPEATS if layout.width > 1 else 2)
        ]
        self.noise = np.nan_to_num(np.nanmean(np.var(repeats, axis=0, ddof=1), axis=0))

    def at(self, y: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        found = laplace.fitted(self.density, self._layout, Laplace.guess(self._layout, y))
        return found.mode, self._log_volumes(found, rng)

    def _log_volumes(self, found: Laplace, rng: np.random.Generator) -> Array:
        root = found.block_root
        frames = integrals.random_frames(root, rng)
        exact = integrals.integrate(self.density, self._layout, found.mode, root, self.rule, frames)
        return np.asarray(exact.log_volumes + 0 * exact.height[:, None])
