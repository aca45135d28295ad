"""Singular models in plain Stan: sweeps over normal blocks, beside NUTS and the built-in family."""

import numpy as np
from scipy import stats

import slt_stan as slt
from benchmarks.common import costed, header, is_wanted, row
from tests.helpers import CLASSIC, ROOT, classic_data

PLAIN = (ROOT / "notebooks" / "reduced_rank.stan").read_text()
DEEP = """data { int n, H; matrix[n, H] X, Y; } parameters { array[3] matrix[H, H] W; }
model { for (k in 1:3) to_vector(W[k]) ~ normal(0, 1);
to_vector(Y) ~ normal(to_vector(X * (W[3] * W[2] * W[1])'), 0.1); }"""
FACTORS = """data { int n, P, K; matrix[n, P] Y; }
parameters { matrix[n, K] Z; matrix[P, K] L; vector<lower=0>[P] s; }
model { to_vector(Z) ~ std_normal(); to_vector(L) ~ normal(0, 2); s ~ lognormal(-1, 1);
for (j in 1:P) Y[:, j] ~ normal(Z * L[j]', s[j]); }"""
NMF = """data { int R, C, K; array[R * C] int Y; }
parameters { matrix<lower=0>[R, K] U; matrix<lower=0>[K, C] V; }
model { to_vector(U) ~ gamma(2, 0.5); to_vector(V) ~ gamma(2, 0.5);
Y ~ poisson(to_vector(U * V)); }"""


def classic_ranks():
    """WBIC of the plain program over 30 seeds, beside a long run of the built-in family."""
    data, _ = classic_data()
    header("rank", "family", "mean miss", "sd", "mean MCSE", "within 2 MCSE", "warned", "seconds")
    for rank in filter(lambda rank: is_wanted(f"rank {rank}"), range(1, 7)):
        family = slt.ReducedRank(rank, **CLASSIC)
        exact = slt.wbic(slt.sample(family, data, inv_temp="wbic", seed=0, iter_sampling=100_000))
        given = {"n": 500, "M": 6, "N": 6, "H": rank, "X": data["x"], "Y": data["y"]}
        model, runs = slt.StanModel(PLAIN, observed="Y", n=500), []
        for seed in range(100, 130):
            options = {"inv_temp": "wbic", "seed": seed, "parallel_chains": 1}
            fit, seconds = costed(slt.sample, model, given, **options)
            found = slt.wbic(fit)
            runs.append((found.value - exact.value, found.mcse, bool(found.warnings), seconds))
        misses, errors, warned, seconds = np.array(runs).T
        row(
            rank,
            f"{exact.value:.2f} ± {exact.mcse:.2f}",
            f"{misses.mean():+.2f} ± {np.hypot(stats.sem(misses), exact.mcse):.2f}",
            misses.std(ddof=1),
            errors.mean(),
            int((np.abs(misses) < 2 * errors).sum()),
            int(warned.sum()),
            np.median(seconds),
        )


def _problems():
    rng = np.random.default_rng(1)
    x = rng.normal(size=(200, 4))
    y = rng.normal(x @ rng.normal(size=(4, 2)) @ rng.normal(size=(2, 4)), 0.1)
    yield "a deep linear network", DEEP, {"n": 200, "H": 4, "X": x, "Y": y}
    y = rng.normal(rng.normal(size=(100, 2)) @ rng.normal(size=(2, 8)), 0.3)
    yield "a factor model", FACTORS, {"n": 100, "P": 8, "K": 3, "Y": y}
    y = rng.poisson(rng.gamma(2, 2, (12, 2)) @ rng.gamma(2, 2, (2, 10)))
    yield "a Poisson NMF", NMF, {"R": 12, "C": 10, "K": 3, "Y": y.ravel("F")}


def beside_nuts():
    """The processor seconds to an MCSE of 0.2 in the mean log likelihood of the posterior."""
    header("model", "sampler", "mean log likelihood", "seconds", "to an MCSE of 0.2")
    for name, text, data in _problems():
        for options in ({}, {"sampler": "nuts", "iter_warmup": 300, "iter_sampling": 300}):
            if not is_wanted(name):
                continue
            model = slt.StanModel(text, observed="Y")
            fit, seconds = costed(
                slt.sample, model, data, seed=1, parallel_chains=1, pointwise=False, **options
            )
            total = fit["sample_stats"]["total_log_lik"].values
            error = slt.core.mcse.standard_error(total)
            found = f"{total.mean():.2f} ± {error:.2f}"
            row(name, fit.attrs["sampler"], found, seconds, seconds * (error / 0.2) ** 2)


PARTS = (classic_ranks, beside_nuts)
