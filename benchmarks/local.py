"""The local learning coefficient: its error bar, its limit, and its cost beside SGLD."""

import functools
import os

import numpy as np

import slt_stan as slt
from benchmarks import sgld
from benchmarks.common import header, in_parallel, row, timed
from tests.helpers import PROGRAMS
from tests.oracles import local as oracle

SEEDS = int(os.environ.get("SEEDS", 100))
# The exponents, the point, γ, and the exponents of what vanishes there.
POINTS = {
    "a regular point": ([1], [1.0], 1, [1]),
    "a singular line": ([1, 1], [0, 2.0], 10, [1]),
    "a crossing": ([1, 1], [0, 0.0], 1, [1, 1]),
    "a crossing, w₁w₂²": ([1, 2], [0, 0.0], 1, [1, 2]),
}
WIDTHS, RANK, NETWORK_GAMMA = [6, 7, 7, 6], 3, 3
SGLD_CHAINS, SGLD_STEPS = 4, 20_000


@functools.cache
def _model(name):
    return slt.StanModel(PROGRAMS / f"{name}.stan", observed="y", n="n")


def _one(data, at, gamma, seed):
    found = slt.llc(
        _model("monomial"), data, at={"w": at}, gamma=gamma, seed=seed, parallel_chains=1
    )
    return found.value, found.mcse, found.slope.value, found.slope.mcse, bool(found.warnings)


def coverage():
    header("point", "n", "within 2 MCSE", "slope form", "warned", "RMSE", "mean MCSE")
    cases = [(label, 10_000) for label in POINTS] + [("a crossing", 10**6)]
    for label, n in cases:
        exponents, at, gamma, _ = POINTS[label]
        data = oracle.monomial_data(exponents, n, at, 0.3)
        exact = oracle.monomial(data, at, gamma)
        runs = np.array(in_parallel(functools.partial(_one, data, at, gamma), range(SEEDS))).T
        misses = runs[0] - exact.value, runs[2] - exact.slope
        inside = [
            int((np.abs(m) <= 2 * e).sum()) for m, e in zip(misses, runs[[1, 3]], strict=True)
        ]
        rmse = float(np.sqrt(np.mean(misses[0] ** 2)))
        row(label, n, *inside, int(runs[4].sum()), rmse, float(runs[1].mean()))


def limit():
    sizes = 10**2, 10**4, 10**6
    header("point", "theory", *(f"n = {n:,}" for n in sizes))
    for label, (exponents, at, gamma, vanishing) in POINTS.items():
        cells = []
        for n in sizes:
            data = oracle.monomial_data(exponents, n, at)
            value, error, *_ = _one(data, at, gamma, 1)
            cells.append(
                f"{value:.3f} ± {error:.3f} ({oracle.monomial(data, at, gamma).value:.3f})"
            )
        row(label, repr(slt.theory.monomial(vanishing)).partition(" (")[0], *cells)


def _network(n, rank=RANK):
    weights = oracle.layers(WIDTHS, [rank] * 3, rank, np.random.default_rng(0))
    return oracle.deep_linear_data(WIDTHS, weights, n), dict(
        zip(("W1", "W2", "W3"), weights, strict=True)
    )


def network():
    header("rank", "theory", "n", "estimate", "time (s)", "warnings")
    for rank in (1, RANK, 6):
        theory = repr(slt.theory.deep_linear(WIDTHS, rank)).partition(" (")[0]
        for n in (10**4, 10**6):
            data, at = _network(n, rank)
            found, seconds = timed(
                slt.llc, _model("deep_linear"), data, at=at, gamma=NETWORK_GAMMA, seed=1
            )
            shown = f"{found.value:.2f} ± {found.mcse:.2f}"
            row(rank, theory, n, shown, seconds, len(found.warnings))


def beside_sgld():
    """SGLD's step is the best of a grid, judged by the exact answer, and that search is free.

    It runs on one core and is counted at half its time, as if it used two perfectly.
    """
    header("problem", "method", "time (s)", "RMSE", "cost / ours")
    for label in list(POINTS)[:3]:
        exponents, at, gamma, _ = POINTS[label]
        data = oracle.monomial_data(exponents, 10_000, at, 0.3)
        exact = oracle.monomial(data, at, gamma).value
        _race(label, "monomial", data, {"w": at}, gamma, exact, sgld.monomial_loss(data), 20)
    data, at = _network(10_000)
    settings = {"at": at, "gamma": NETWORK_GAMMA, "seed": 99, "iter_sampling": 20_000}
    reference = slt.llc(_model("deep_linear"), data, **settings).value
    loss = sgld.deep_linear_loss(data)
    _race("the network", "deep_linear", data, at, NETWORK_GAMMA, reference, loss, 8)


def _race(label, name, data, at, gamma, exact, loss, seeds):
    slt.llc(_model(name), data, at=at, gamma=gamma, iter_sampling=20)  # starts the workers
    runs = [timed(slt.llc, _model(name), data, at=at, gamma=gamma, seed=k) for k in range(seeds)]
    ours = np.mean([s for _, s in runs]), np.mean([(f.value - exact) ** 2 for f, _ in runs])
    flat, beta = np.concatenate([np.ravel(v) for v in at.values()]), 1 / np.log(data["n"])
    langevin = functools.partial(sgld.run, loss, flat, gamma, beta)
    errors = {}
    for step in 3.0 ** -np.arange(5) / (beta * data["n"]):
        means = langevin(step, SGLD_STEPS, SGLD_CHAINS * seeds, 1).reshape(seeds, -1).mean(axis=1)
        errors[step] = np.nan_to_num(np.mean((means - exact) ** 2), nan=np.inf)
    best = min(errors, key=errors.get)
    theirs = timed(langevin, best, SGLD_STEPS, SGLD_CHAINS, 2)[1] / 2, errors[best]
    for method, (seconds, squared) in {"slt_stan": ours, f"SGLD, step {best:.1g}": theirs}.items():
        ratio = seconds * squared / np.prod(ours)
        row(label, method, float(seconds), float(squared**0.5), f"{ratio:,.1f}")


PARTS = (coverage, limit, network, beside_sgld)
