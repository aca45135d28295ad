"""The free energy of regular models, beside MorphZ with the sampling that it needs, and nautilus.

Each model has slopes b under normal(0, 3). The last coordinate of a linear one is its log noise.
"""

import contextlib
import io
import os
import re
from typing import NamedTuple

import numpy as np
from scipy import optimize, special, stats

import slt_stan as slt
from benchmarks.common import costed, header, is_wanted, row
from slt_stan.engines import choice
from slt_stan.engines.options import Options
from slt_stan.engines.protocol import Chain
from slt_stan.engines.source import Source

PEER_SEEDS = int(os.environ.get("PEER_SEEDS", 3))
ERROR = 0.05
LINEAR = """data { int N, K; matrix[N, K] X; vector[N] y; } parameters { vector[K] b; real log_s; }
model { b ~ normal(0, 3); log_s ~ normal(0, 3); y ~ normal(X * b, exp(log_s)); }"""
LOGISTIC = """data { int N, K; matrix[N, K] X; array[N] int y; } parameters { vector[K] b; }
model { b ~ normal(0, 3); y ~ bernoulli_logit(X * b); }"""


class Regression(NamedTuple):
    text: str
    x: np.ndarray
    y: np.ndarray

    @property
    def data(self):
        return {"N": len(self.x), "K": self.x.shape[1], "X": self.x, "y": self.y}

    @property
    def dimension(self):
        return self.x.shape[1] + (self.text == LINEAR)

    def log_lik(self, w):
        if self.text == LOGISTIC:
            return special.log_expit((2 * self.y - 1) * (w @ self.x.T)).sum(axis=-1)
        squares = ((self.y - w[..., :-1] @ self.x.T) ** 2).sum(axis=-1)
        log_s = w[..., -1]
        return -len(self.y) * (log_s + np.log(2 * np.pi) / 2) - squares * np.exp(-2 * log_s) / 2

    def log_joint(self, w):
        return self.log_lik(w) - (w**2 / 18 + np.log(18 * np.pi) / 2).sum(axis=-1)


def _make(text, rows, slopes, shared):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(rows, slopes)) + shared * rng.normal(size=(rows, 1))
    mean = x @ rng.normal(0, 0.5, slopes)
    y = rng.normal(mean) if text == LINEAR else rng.binomial(1, special.expit(mean))
    return Regression(text, x, y)


def _reference(problem):
    """By importance sampling in NumPy, with an error of about 0.002."""
    mode = optimize.minimize(lambda w: -problem.log_joint(w), np.zeros(problem.dimension)).x
    steps = 1e-3 * np.eye(len(mode))
    corners = [(a * b, a * steps[:, None] + b * steps) for a in (1, -1) for b in (1, -1)]
    hessian = sum(sign * problem.log_joint(mode + offset) for sign, offset in corners) / 4e-6
    proposal = stats.multivariate_t(mode, np.linalg.inv(-hessian), df=30, seed=1)
    batches = proposal.rvs((40, 2500))
    log_ratios = [problem.log_joint(w) - proposal.logpdf(w) for w in batches]
    return -special.logsumexp(log_ratios, b=1e-5)


def ours(problem, seed):
    # A new name makes the program new, so that its checks are paid for in every run.
    model = slt.StanModel(re.sub(r"\bb\b", f"b{seed}", problem.text), observed="y")
    return slt.free_energy(model, problem.data, seed=seed, parallel_chains=1).value


def morphz(problem, seed):
    """From 4 × (1,000 + 1,000) iterations of the untouched program, at its README's settings."""
    import morphZ

    chains = [Chain(problem.data, seed, k, Options(parallel_chains=1)) for k in range(1, 5)]

    def read(_, output):
        return np.column_stack([v for k, v in output.variables.items() if k in ("b", "log_s")])

    engine = choice.choose("stanli", Source("plain", problem.text), problem.data).engine
    draws = np.vstack(engine.run_chains(Source("plain", problem.text), chains, read))
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        found = morphZ.evidence(draws, problem.log_joint, n_resamples=5000, show_progress=False)
    return -found[0][0]


def nautilus(problem, seed):
    """With the exploration discarded, as its manual advises for the evidence."""
    from nautilus import Sampler

    sampler = Sampler(
        lambda u: 3 * special.ndtri(u),
        problem.log_lik,
        problem.dimension,
        vectorized=True,
        seed=seed,
    )
    sampler.run(discard_exploration=True)
    return -sampler.log_z


def beside_peers():
    """A run that errs by more than `ERROR` is charged the time that would bring it there."""
    problems = {
        "logistic, 5 slopes": _make(LOGISTIC, 2000, 5, 0),
        "linear, 12 correlated slopes": _make(LINEAR, 2000, 12, 3),
    }
    header("problem", "method", "seeds", "time (s)", "RMSE", f"time to {ERROR} (s)")
    for name, problem in problems.items():
        exact = _reference(problem)
        for method, seeds in ((ours, 8), (morphz, PEER_SEEDS), (nautilus, PEER_SEEDS)):
            if is_wanted(f"{name} {method.__name__}"):
                values, seconds = np.array([costed(method, problem, k) for k in range(seeds)]).T
                rmse = np.sqrt(np.mean((values - exact) ** 2))
                needed = seconds.mean() * max(rmse / ERROR, 1) ** 2
                row(name, method.__name__, seeds, seconds.mean(), rmse, needed)


PARTS = (beside_peers,)
