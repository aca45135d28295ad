"""Singular models in plain Stan: sweeps over normal blocks, beside NUTS and the built-in family."""

import itertools
import signal

import numpy as np
from scipy import stats

import slt_stan as slt
from benchmarks.common import costed, header, is_wanted, row
from tests.helpers import CLASSIC, ROOT, classic_data

PATIENCE = 150  # seconds by the clock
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


def _sample(model, data, **options):
    if options:  # one short run, since its cost for each effective draw is all that counts
        options |= {"iter_warmup": 300, "iter_sampling": 300}
    fit = slt.sample(model, data, seed=1, parallel_chains=1, pointwise=False, **options)
    total = fit["sample_stats"]["total_log_lik"].values
    return slt.Estimate(total.mean(), slt.core.mcse.standard_error(total))


def _free_energy(model, data, **options):
    return slt.free_energy(model, data, precision=0.3, seed=1, parallel_chains=1, **options)


def _llc(model, data, sampler=None):
    options = {"max_treedepth": 10} if sampler else {}  # any option of NUTS chooses it
    if "P" in data:  # with free noise levels, a factor model's likelihood has no maximum
        left, sizes, right = np.linalg.svd(data["Y"])
        at = {"Z": 10 * left[:, :3], "L": right[:3].T * sizes[:3] / 10, "s": [0.3] * 8}
        options |= {"at": at, "only": ["Z", "L"]}
    return slt.llc(model, data, gamma=1, seed=1, parallel_chains=1, **{"at": "maximum"} | options)


def _give_up(*_):
    raise TimeoutError


def beside_nuts():
    """The default beside NUTS. The gain supposes that squared errors fall in step with the time."""
    header("model", "call", "default", "seconds", "NUTS", "seconds", "gain")
    signal.signal(signal.SIGALRM, _give_up)
    for (name, text, data), call in itertools.product(_problems(), (_sample, _free_energy, _llc)):
        label = call.__name__.lstrip("_")
        if not is_wanted(f"{name} {label}"):
            continue
        cells, costs = [], []
        for options in ({}, {"sampler": "nuts"}):
            signal.alarm(PATIENCE)
            try:
                found, seconds = costed(call, slt.StanModel(text, observed="Y"), data, **options)
            except TimeoutError:
                cells += ["unfinished", f"over {PATIENCE}"]
            else:
                warned = ", warned" if found.warnings else ""
                cells += [f"{found.value:.2f} ± {found.mcse:.2f}{warned}", seconds]
                costs.append(seconds * found.mcse**2)
            signal.alarm(0)
        row(name, label, *cells, costs[1] / costs[0] if len(costs) == 2 else "")


PARTS = (classic_ranks, beside_nuts)
