"""Time and peak memory, each case in a process of its own."""

import subprocess
import sys

from benchmarks.common import header, is_wanted, row
from slt_stan.engines.cmdstan import compiler
from slt_stan.engines.source import load_packaged

SCRIPT = """
import time
import slt_stan as slt
from benchmarks.common import program
from tests.oracles import conjugate

def regression(n, inputs=6, outputs=6):
    return slt.truths.ReducedRankTruth.random(inputs, outputs, 3, seed=1).simulate(n, 2).data

def factors(n, variables=6):
    return slt.truths.FactorModelTruth([[1 + k % 3] for k in range(variables)]).simulate(n, 1).data

def mixture(n, dimensions=1):
    means = [[-2] * dimensions, [2] * dimensions]
    return slt.truths.NormalMixtureTruth([0.5, 0.5], means).simulate(n, 1).data

def table(data, **options):
    models = {{h: slt.ReducedRank(h) for h in range(1, 7)}}
    return slt.select(models, data, criterion="wbic", seed=1, **options)

def fit(model, data, **options):
    return slt.sample(model, data, seed=1, **{{"inv_temp": "wbic", **options}})

fit(slt.NormalMixture(1), mixture(20), iter_sampling=10)  # imports
own, data = program("regression"), {data}
start = time.perf_counter()
{call}
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(time.perf_counter() - start, int(peak.split()[1]) // 1000)
"""

CASES = {
    "six ranks, 6 × 6, n = 500": ("regression(500)", "table(data)"),
    "… n = 5,000": ("regression(5000)", "table(data)"),
    "… n = 1,000,000": ("regression(10**6)", "table(data)"),
    "… n = 1,000,000, keeping the fits": ("regression(10**6)", "table(data, return_fits=True)"),
    "… ten times the draws": ("regression(500)", "table(data, iter_sampling=40_000)"),
    "… 100 inputs, 20 outputs, n = 5,000": ("regression(5000, 100, 20)", "table(data)"),
    "one fit of rank 3, 100 inputs, 20 outputs": (
        "regression(5000, 100, 20)",
        "fit(slt.ReducedRank(3), data)",
    ),
    "fit and WAIC, rank 3, n = 10,000": (
        "regression(10**4)",
        "slt.waic(fit(slt.ReducedRank(3), data, inv_temp=1))",
    ),
    "… n = 100,000": ("regression(10**5)", "slt.waic(fit(slt.ReducedRank(3), data, inv_temp=1))"),
    "network, n = 100": (
        "slt.truths.ExpNetworkTruth().simulate(100, 1).data",
        "fit(slt.ExpNetwork(), data)",
    ),
    "… n = 1,000 ": (
        "slt.truths.ExpNetworkTruth().simulate(1000, 1).data",
        "fit(slt.ExpNetwork(), data)",
    ),
    "two components, n = 100": ("mixture(100)", "fit(slt.NormalMixture(2), data)"),
    "… n = 1,000": ("mixture(1000)", "fit(slt.NormalMixture(2), data)"),
    "… n = 100, 10 dimensions, full covariances": (
        "mixture(100, 10)",
        "fit(slt.NormalMixture(2), data)",
    ),
    "one factor, 6 variables, n = 200": ("factors(200)", "fit(slt.FactorModel(1), data)"),
    "… n = 200,000": ("factors(200_000)", "fit(slt.FactorModel(1), data)"),
    "user's regression, n = 1,000": ("conjugate.simulate(1000, 1)[0]", "fit(own, data)"),
    "… n = 10,000": ("conjugate.simulate(10**4, 1)[0]", "fit(own, data)"),
    "… and WAIC at n = 100,000, 400 draws": (
        "conjugate.simulate(10**5, 1)[0]",
        "slt.waic(fit(own, data, inv_temp=1, chains=2, iter_warmup=150, iter_sampling=200))",
    ),
}


def measure(data, call):
    code = SCRIPT.format(data=data, call=call)
    seconds, megabytes = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    return float(seconds), megabytes


def sizes():
    # Compiled first, so that no case's time includes it.
    compiler.executables(
        map(load_packaged, ["reduced_rank_gibbs.stan", "exp_network_metropolis.stan"])
    )
    header("case", "time (s)", "Python's peak memory (MB)")
    for label, case in CASES.items():
        if is_wanted(label):
            row(label.strip(), *measure(*case))


PARTS = (sizes,)
