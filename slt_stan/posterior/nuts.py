"""NUTS as an `inference` sampler: chains that go on from call to call, and are tuned between."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from slt_stan.core import Array
from slt_stan.engines.options import Options
from slt_stan.engines.protocol import ChainOutput
from slt_stan.inference import verdict
from slt_stan.inference.metric import Metric

# Under 20 iterations of warm-up, Stan adapts the step size and leaves the metric as it is given.
_STEP_WARMUP, _TRIAL_DRAWS = 19, 40
_MOST_FOR_DENSE = 150  # dimensions
_MOST_HALVINGS = 3


class Start(NamedTuple):
    position: Array | None = None  # None for the user's inits, or else random ones
    step_size: float | None = None
    inv_metric: Array | None = None


class Nuts:
    def __init__(
        self,
        run: Callable[[Options, Sequence[Start]], list[ChainOutput]],
        options: Options,
        starts: Sequence[Start],
    ) -> None:
        self._run, self._options, self._starts = run, options, starts
        self._outputs, self._halvings = list[ChainOutput](), 0
        self._may_be_dense = options.metric is None and options.inv_metric is None

    @property
    def stats(self) -> dict[str, Array]:
        return {
            "diverging": self._column("divergent__").astype(bool),
            "reached_max_treedepth": self._column("treedepth__") >= self._options.max_treedepth,
        }

    def draw(self, count: int) -> Array:
        options = dataclasses.replace(self._options, iter_sampling=count * self._options.thin)
        self._outputs = self._run(options, self._starts)
        self._options = dataclasses.replace(options, iter_warmup=0)
        positions = np.stack([np.asarray(output.position) for output in self._outputs])
        self._starts = [
            Start(chain[-1], output.step_size, output.inv_metric)
            for chain, output in zip(positions, self._outputs, strict=True)
        ]
        return positions

    def tune(self, has_walls: bool) -> bool:
        """Neither change needs a new warm-up."""
        if self._may_be_dense and self._options.adapt_engaged:
            self._try_dense()
        if has_walls or self._halvings == _MOST_HALVINGS or not self._options.adapt_engaged:
            return False
        if not verdict.needs_smaller_steps(self.stats["diverging"], self._halvings):
            return False
        self._halvings += 1
        self._starts = [s._replace(step_size=(s.step_size or 1) / 2) for s in self._starts]
        return True

    def _try_dense(self) -> None:
        """Where the parameters are correlated, it takes far fewer steps."""
        x = np.vstack([np.asarray(output.position) for output in self._outputs])
        score = np.vstack([np.asarray(output.score) for output in self._outputs])
        steps, self._may_be_dense = self._column("n_leapfrog__").mean(), False
        if steps < 15 or x.shape[1] > min(_MOST_FOR_DENSE, len(x) / 5) or not x.std(axis=0).all():
            return
        root = Metric.fit(x, score).root
        if np.linalg.cond(root / np.linalg.norm(root, axis=1, keepdims=True)) < 5:
            return
        options = dataclasses.replace(self._options, iter_warmup=_STEP_WARMUP, max_treedepth=7)
        trial = Nuts(
            self._run, options, [Start(s.position, 0.5, root @ root.T) for s in self._starts]
        )
        trial.draw(_TRIAL_DRAWS)
        is_smooth = trial.stats["diverging"].mean() <= self.stats["diverging"].mean()
        if is_smooth and trial._column("n_leapfrog__").mean() < min(steps / 2, 80):
            step = float(np.median([start.step_size or 1 for start in trial._starts]))
            self._starts = [start._replace(step_size=step) for start in trial._starts]

    def _column(self, name: str) -> Array:
        return np.stack([output.variables[name] for output in self._outputs])


class Stored:
    """Draws that were made before, as a sampler."""

    def __init__(self, positions: Array, stats: dict[str, Array]) -> None:
        self._positions, self._all_stats, self._taken = positions, stats, 0
        self.stats: dict[str, Array] = {}

    def draw(self, count: int) -> Array:
        rows, self._taken = slice(self._taken, self._taken + count), self._taken + count
        self.stats = {name: values[:, rows] for name, values in self._all_stats.items()}
        return self._positions[:, rows]

    def tune(self, has_walls: bool) -> bool:
        return False
