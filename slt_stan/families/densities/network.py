"""A layer of tanh units, on whitened inputs and standardised outputs."""

import copy
import math
from collections.abc import Iterator

import numpy as np

from slt_stan.core import BLOCK_VALUES, Array
from slt_stan.families.densities import priors, sketch, unit_moves
from slt_stan.families.densities.base import NumpyDensity, blocks
from slt_stan.families.densities.layout import Field, Layout, Raw

_SKETCHES = (128, 256, 512, 1024, 2048)  # rows
_LEAST_SAVING = 4  # the factor by which a sketch must have fewer rows than the data
_SKETCH_ERROR, _ROUNDING_ERROR = 0.2, 0.002  # nats, at a typical draw
_RANDOM_UNITS = 200  # towards which a sketch has nearly the gradient of all the rows
_MOST_VALUES = 20_000_000  # of those units over all the rows, so that memory stays bounded
_OFFERS = 4  # of new slopes, to each unit in a refresh
_CHUNK = 1024  # rows whose squares are added in single precision
_COLLAPSED_SD = 1e-7  # of the noise; an output with less counts as fitted exactly


def propagate(a: Array, b: Array, intercept: Array, x: Array) -> tuple[Array, Array]:
    """Return the hidden units as (point, unit, row), and the outputs as (point, output, row).

    This is the network's one statement in NumPy. `a` is (point, unit, output), `b` is (point, unit,
    input), `intercept` is (point, output) or empty, and `x` is (input, row).
    """
    hidden = (b.reshape(-1, len(x)) @ x).reshape(*b.shape[:2], x.shape[1])
    np.tanh(hidden, out=hidden)
    mean = a.mT @ hidden
    if intercept.size:
        mean += intercept[..., None]
    return hidden, mean


class Network(NumpyDensity):
    """The density of tanh_network.stan, whose data are its settings.

    Samplers need only the total and its gradient, so for speed it adds up the squared residuals of
    `propagate`, and forms no term for each row.
    """

    is_mirrored = True  # tanh is odd

    def __init__(
        self,
        units: int,
        x: Array,
        y: Array,
        priors_by_name: dict[str, tuple[Array | float, Array | float]],
        known_sd: Array,
        log_jacobian: float,
    ) -> None:
        """Lay out the parameters that have a prior, which is a normal one's mean and sd."""
        outputs = y.shape[1]
        self._priors = priors_by_name
        self.layout = Layout(
            [
                Field("a", (units, outputs), "real", 1),
                Field("b", (units, x.shape[1]), "real", 1),
                Field("intercept", (outputs * ("intercept" in priors_by_name),)),
                Field("noise_sd", (outputs * ("noise_sd" in priors_by_name),), "positive"),
            ]
        )
        self._x = np.ascontiguousarray(x.T)
        self._y = y.T.copy()
        self._n = len(y)
        self._known_sd = known_sd
        self._log_jacobian = log_jacobian
        self.shareable_values = units * len(y)
        # A sketch's rows have weights, and leave out some of the squares.
        self._weights = np.empty(0)
        self._other_squares = np.zeros(outputs)

    def starts(self, count: int, rng: np.random.Generator) -> Array:
        """Return positions with random units, and the output weights that suit them."""
        raw = self._draw(count, rng)
        for a, b, sd in zip(raw["a"], raw["b"], raw["noise_sd"], strict=True):
            hidden = np.tanh(b @ self._x)
            a[:] = np.linalg.solve(hidden @ hidden.T + np.eye(len(b)), hidden @ self._y.T)
            sd[:] = np.log((self._y - a.T @ hidden).std(axis=1) + 1e-3)[: len(sd)]
        return self.layout.join(raw | {"intercept": 0 * raw["intercept"]})

    def refresh(self, positions: Array, inv_temp: float, rng: np.random.Generator) -> Array:
        """Return the positions after a move of the units, with their weights integrated out."""
        raw = self.layout.split(positions.copy())
        count, units, outputs = raw["a"].shape
        if not units:
            return positions
        names = ["a"] * units + ["intercept"] * ("intercept" in self._priors)
        sd = np.array([self._priors[name][1] for name in names])
        precision = np.broadcast_to(inv_temp * np.exp(-2 * self._log_sd(raw)), (count, outputs))
        for some in blocks(count, len(sd) * max(self._n, len(sd) * outputs), BLOCK_VALUES):
            offers = rng.normal(*self._priors["b"], (_OFFERS, *raw["b"][some].shape))
            raw["b"][some], weights = unit_moves.redrawn(
                raw["b"][some], offers, self._x, self._y, precision[some], sd, rng
            )
            raw["a"][some] = weights[:, :units]
            raw["intercept"][some] = weights[:, units:].reshape(len(weights), -1)
        return self.layout.join(raw)

    def replace_unit(self, position: Array, count: int, rng: np.random.Generator) -> Array:
        """Return copies of a position, in each of which one unit has slopes from the prior."""
        raw = self.layout.split(np.tile(position, (count, 1)))
        units = raw["b"].shape[1]
        if not units:
            return position[None]
        slopes = self._draw(count, rng)["b"][:, 0]
        raw["b"][np.arange(count), rng.integers(units, size=count)] = slopes
        return self._refit_outputs(raw)

    def has_collapsed(self, position: Array) -> bool:
        """Tell whether an output is fitted exactly, so that the likelihood has no bound."""
        log_sd = self.layout.split(position[None])["noise_sd"]
        return bool((log_sd < math.log(_COLLAPSED_SD)).any())

    def is_spurious(self, position: Array) -> bool:
        """Tell whether a unit has become a step that gains no more than chance allows.

        A step through d of the n rows can lie in n^d places, the best of which gains about
        d log n from noise alone. Two more log n cover the spread of that.
        """
        raw = self.layout.split(position[None])
        width, outputs = len(self._x), len(self._y)
        rows_on_slope = (1 - np.tanh(raw["b"][0] @ self._x) ** 2).sum(axis=1)
        by_chance = (width + 2) * math.log(self._n) + outputs / 2
        for unit in np.flatnonzero(rows_on_slope < width + 1):
            without = self.layout.split(position[None].copy())
            without["b"][0, unit] = 0
            log_liks = self.likelihood(np.vstack([position, self._refit_outputs(without)]))[0]
            if log_liks[0] - log_liks[1] < by_chance:
                return True
        return False

    def _refit_outputs(self, raw: Raw) -> Array:
        """Return positions with these slopes, and the rest by least squares."""
        ones = np.ones((int("intercept" in self._priors), self._n))
        for a, b, intercept, log_sd in zip(
            raw["a"], raw["b"], raw["intercept"], raw["noise_sd"], strict=True
        ):
            hidden = np.vstack([np.tanh(b @ self._x), ones])
            weights = np.linalg.lstsq(hidden @ hidden.T, hidden @ self._y.T)[0]
            a[:], intercept[:] = weights[: len(a)], weights[len(a) :].ravel()
            squares = ((self._y - weights.T @ hidden) ** 2).mean(axis=1)
            log_sd[:] = np.log(squares[: len(log_sd)]) / 2
        return self.layout.join(raw)

    def near(self, mode: Array, around: Array, rng: np.random.Generator) -> NumpyDensity:
        """Return the same density, guided by the smallest sketch that is close `around` a mode.

        With many inputs none may be, and then the guide is all the rows in single precision.
        """
        sizes = [size for size in _SKETCHES if _LEAST_SAVING * size <= self._n]
        if not (sizes and self.shareable_values):
            return self
        exact = self.likelihood(np.vstack([mode, around]))[0]
        # An error grows with the fall from the mode, which is about half the dimension at a draw.
        fall = np.maximum(2 * (exact[0] - exact[1:]) / len(mode), 1)

        def error(other: NumpyDensity) -> float:
            errors = np.abs(other.likelihood(around)[0] - exact[1:]) / fall
            return float(np.quantile(errors, 0.9))

        for guide in self._make_sketches(mode, sizes, rng):
            if error(guide) < _SKETCH_ERROR:
                single = _Guided(self, guide, np.float32)
                if error(single) < _ROUNDING_ERROR:
                    return single
                return _Guided(self, guide, np.float64)
        guided, guide = copy.copy(self), copy.copy(self)
        guide._x, guide._y = self._x.astype(np.float32), self._y.astype(np.float32)
        guided.guide = guide if error(guide) < _SKETCH_ERROR else None
        return guided

    def _make_sketches(
        self, mode: Array, sizes: list[int], rng: np.random.Generator
    ) -> Iterator["Network"]:
        """Yield a sketch of each size.

        Each is exact at `mode`, and has nearly the gradient of all the rows: along the mode's
        weights, and towards any new unit.
        """
        raw, x = self.layout.split(mode[None]), self._x
        (hidden,), (fitted,) = propagate(raw["a"], raw["b"], raw["intercept"], x)
        count = min(_RANDOM_UNITS, _MOST_VALUES // self._n)
        others = rng.normal(*self._priors["b"], (count, len(x))) * rng.uniform(size=(count, 1))
        slopes = ((1 - hidden**2)[:, None] * x).reshape(-1, self._n)
        functions = np.vstack([np.ones(self._n), hidden, slopes, np.tanh(others @ x)])
        for size in sizes:
            groups, guide = sketch.cells(x.T, size), copy.copy(self)
            chosen = np.array([rng.choice(rows) for rows in groups])
            residuals = sketch.residuals(groups, chosen, self._y - fitted, functions)
            guide._x, guide._y = x.take(chosen, axis=1), fitted.take(chosen, axis=1) + residuals
            guide._weights = np.array([len(rows) for rows in groups], float)
            all_squares = ((self._y - fitted) ** 2).sum(axis=1)
            guide._other_squares = all_squares - residuals**2 @ guide._weights
            guide.shareable_values = len(hidden) * len(groups)
            yield guide

    def _prior(self, raw: Raw) -> tuple[Array, Raw]:
        terms = {name: priors.normal(raw[name], *prior) for name, prior in self._priors.items()}
        value = np.sum([value for value, _ in terms.values()], axis=0)
        return value, {name: gradient for name, (_, gradient) in terms.items()}

    def _draw(self, count: int, rng: np.random.Generator) -> Raw:
        return {
            field.name: rng.normal(*self._priors.get(field.name, (0, 1)), (count, *field.shape))
            for field in self.layout.fields
        }

    def _likelihood(self, raw: Raw) -> tuple[Array, Raw]:
        count, units, outputs = raw["a"].shape
        n = self._y.shape[1]
        precision = np.broadcast_to(np.exp(-2 * self._log_sd(raw)), (count, outputs))
        by_a, by_b = np.empty_like(raw["a"]), np.empty_like(raw["b"])
        squares, by_intercept = np.empty((2, count, outputs))
        a, b, intercept = _cast_weights(raw, self._x.dtype)
        for some in blocks(count, (units + outputs) * n):
            hidden, mean = propagate(a[some], b[some], intercept[some], self._x)
            residual = np.subtract(self._y, mean, out=mean)
            weighted = residual * self._weights if self._weights.size else residual
            squares[some] = np.vecdot(weighted, residual)
            by_intercept[some] = weighted.sum(axis=2)
            by_a[some] = hidden @ weighted.mT
            # The derivative of tanh is 1 − tanh², and takes the place of `hidden`.
            hidden *= hidden
            np.subtract(1, hidden, out=hidden)
            if outputs == 1:  # the factor that all rows share is applied once, below
                hidden *= weighted
            else:
                hidden *= (a[some] * precision[some, None]).astype(a.dtype) @ weighted
            by_b[some] = (hidden.reshape(-1, n) @ self._x.T).reshape(b[some].shape)
        squares += self._other_squares
        return self._log_lik_of_squares(raw, squares), {
            "a": by_a * precision[:, None],
            "b": by_b * raw["a"] * precision[:, None] if outputs == 1 else by_b,
            "intercept": by_intercept * precision,
            "noise_sd": squares * precision - self._n,
        }

    def _log_sd(self, raw: Raw) -> Array:
        """Return the log sd of the noise, as (point, output), or as (output,) if it is known."""
        return raw["noise_sd"] if "noise_sd" in self._priors else np.log(self._known_sd)

    def _log_lik_of_squares(self, raw: Raw, squares: Array) -> Array:
        """Return the log likelihood, given the sums of squared residuals as (point, output)."""
        log_sd = self._log_sd(raw)
        misfit = 0.5 * squares * np.exp(-2 * log_sd)
        normaliser = self._n * (log_sd + 0.5 * math.log(2 * math.pi))
        return self._log_jacobian - priors.sum_by_point(misfit + normaliser)


class _Guided(Network):
    """The likelihood of all the rows, with the gradient of a sketch of them."""

    guide: Network

    def __init__(self, whole: Network, guide: Network, precision: type[np.floating]) -> None:
        vars(self).update(vars(whole), guide=guide)
        self._chunks = [
            tuple(np.ascontiguousarray(v[:, rows], precision) for v in (whole._x, whole._y))
            for rows in blocks(self._n, 1, _CHUNK)
        ]

    def _likelihood(self, raw: Raw) -> tuple[Array, Raw]:
        count, units, outputs = raw["a"].shape
        a, b, intercept = _cast_weights(raw, self._chunks[0][0].dtype)
        a = a.mT.copy().mT  # so that its transpose is contiguous
        squares = np.zeros((count, outputs))
        for some in blocks(count, (units + outputs) * _CHUNK // 2):
            weights = a[some], b[some], intercept[some]
            for x, y in self._chunks:
                residual = propagate(*weights, x)[1]
                residual -= y
                squares[some] += np.vecdot(residual, residual)
        return self._log_lik_of_squares(raw, squares), self.guide._likelihood(raw)[1]


def _cast_weights(raw: Raw, dtype: np.dtype[np.floating]) -> list[Array]:
    """Return `a`, `b` and `intercept` in the precision of the rows."""
    return [raw[name].astype(dtype) for name in ("a", "b", "intercept")]
