"""`choose_size` where the plain form misfits, on real data, and on ordinal items.

SEEDS is a range such as 1000-1049. The real data come from R, with mclust and palmerpenguins:
RSCRIPT names its Rscript. Times are processor seconds.
"""

import functools
import io
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import load_wine
from sklearn.metrics import adjusted_rand_score

import slt_stan as slt
from benchmarks.common import costed, header, in_parallel, is_wanted, public_data, row
from tests import misfits
from tests.oracles import ordinal

ONE = {"seed": 1, "parallel_chains": 1}
# Each R expression gives the measurements, and then the known groups.
REAL = {
    "iris": "iris",
    "wine": None,
    "Old Faithful": "data.frame(faithful, long = faithful$eruptions > 3)",
    "penguins": "na.omit(palmerpenguins::penguins)[, c(3:6, 1)]",
    "banknotes": "mclust::banknote[, c(2:7, 1)]",
    "thyroid": "mclust::thyroid[, c(2:6, 1)]",
    "diabetes": "mclust::diabetes[, c(2:4, 1)]",
    "crabs": "with(MASS::crabs, data.frame(FL, RW, CL, CW, BD, group = paste(sp, sex)))",
}
_MCLUST = """
suppressMessages(library(mclust)); set.seed(1); y <- read.csv(commandArgs(TRUE))
t <- system.time(m <- Mclust(y, verbose = FALSE))
cat(m$G, t[1] + t[2], m$classification)"""
# From mixture_reference.c, which shares no code with the package. Their errors are at most 0.03.
REFERENCES = {
    "iris": {3: 290.671, 4: 291.970, 5: 294.081},
    "Old Faithful": {3: 1162.754, 4: 1163.112, 5: 1164.391},
    "banknotes": {3: 811.76, 4: 812.40, 5: 814.03},
}


def _run_r(code, *arguments):
    command = [os.environ.get("RSCRIPT", "Rscript"), "-e", code, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@functools.cache
def _load(name):
    if REAL[name] is None:
        return load_wine(as_frame=True, return_X_y=True)
    frame = pd.read_csv(io.StringIO(_run_r(f"write.csv({REAL[name]}, row.names = FALSE)")))
    return frame.iloc[:, :-1], frame.iloc[:, -1]


def _seeds(usual):
    first, last = map(int, os.environ.get("SEEDS", usual).split("-"))
    return range(first, last + 1)


def _choose_under_misfit(case):
    name, seed = case
    family, make, size, _ = misfits.MISFITS[name]
    data = {"y": make(np.random.default_rng(seed))}
    choice = slt.choose_size(family, data, seed=seed, parallel_chains=1)
    return np.sign(choice.size - size), bool(choice.warnings)


def misfit():
    header("data", "too small / right / too large", "warned")
    for name in filter(is_wanted, misfits.MISFITS):
        found = in_parallel(_choose_under_misfit, [(name, seed) for seed in _seeds("1000-1049")])
        signs, warned = np.array(found).T
        row(name, " / ".join(str((signs == sign).sum()) for sign in (-1, 0, 1)), warned.sum())


def real():
    slt.free_energy(slt.LatentClass(1), {"y": [0, 1, 1]}, **ONE)  # to import
    header("data", "groups", "size", "ARI", "time", "mclust: size", "ARI", "time", "our form")
    for name in filter(is_wanted, REAL):
        y, groups = _load(name)
        choice, seconds = costed(slt.choose_size, slt.NormalMixture, {"y": y}, **ONE)
        with tempfile.TemporaryDirectory() as folder:
            y.to_csv(table := Path(folder, "y.csv"), index=False)
            size, their_seconds, *labels = _run_r(_MCLUST, table).split()
        ours, theirs = (
            adjusted_rand_score(groups, each) for each in (choice.clusters.labels, labels)
        )
        chosen = f"{choice.size}" + ", warned" * bool(choice.warnings)
        figures = f"{ours:.2f}", seconds, size, f"{theirs:.2f}", float(their_seconds)
        row(name, groups.nunique(), chosen, *figures, choice.form)


def _estimate_sizes(case):
    y, seed = case
    plain = {"covariance": "full", "variance": "separate", "transform": None}
    choice = slt.choose_size(
        slt.NormalMixture, {"y": y}, [3, 4, 5], seed=seed, parallel_chains=1, **plain
    )
    alone = slt.free_energy(slt.NormalMixture(4), {"y": y}, seed=seed, parallel_chains=1)
    return [
        (each.value, each.mcse, bool(each.warnings)) for each in (*choice.results.values(), alone)
    ]


def calibration():
    """Full, separate covariances, against the references."""
    header("data", "size", "reference", "mean miss", "sd", "mean MCSE", "within 2 MCSE", "warned")
    for name in filter(is_wanted, REFERENCES):
        cases = [(_load(name)[0], seed) for seed in _seeds("1000-1019")]
        found = np.array(in_parallel(_estimate_sizes, cases)).transpose(1, 2, 0)
        labels = {"3": 3, "4": 4, "5": 5, "4, by `free_energy`": 4}
        for (label, size), (value, mcse, warned) in zip(labels.items(), found, strict=True):
            miss = value - REFERENCES[name][size]
            within = f"{(abs(miss) < 2 * mcse).sum()} of {len(miss)}"
            figures = (f"{each:.2f}" for each in (miss.mean(), miss.std(ddof=1), mcse.mean()))
            row(name, label, f"{REFERENCES[name][size]:.2f}", *figures, within, int(warned.sum()))


def _compare_ordinal(case):
    y, factors = case
    found = slt.free_energy(slt.FactorModel(factors, ordinal=True), {"y": y}, **ONE)
    exact, error = ordinal.free_energy(y, factors)
    return f"{found.value - exact:+.2f} ± {np.hypot(error, found.mcse):.2f}"


def ordinal_error():
    """The approximate free energy less the exact one."""
    rng = np.random.default_rng(1)
    one, two = [[0.8]] * 6, [[0.8, 0], [0.2, 0.7]] * 3
    five = misfits.skewed_items(rng, 200, one)
    cases = {
        "one factor, five points, n = 200": five,
        "… with a tenth missing": five.mask(rng.uniform(size=five.shape) < 0.1),
        "one weak factor, n = 100": misfits.skewed_items(rng, 100, [[0.5]] * 6),
        "one factor, yes or no, n = 300": 1 * misfits.skewed_items(rng, 300, one).gt([4, 1] * 3),
        "two factors, five points, n = 300": misfits.skewed_items(rng, 300, two),
    }
    header("six skewed items", "0 factors", "1", "2")
    for name in filter(is_wanted, cases):
        row(name, *in_parallel(_compare_ordinal, [(cases[name], k) for k in range(3)]))


def surveys():
    """At the defaults."""
    slt.free_energy(slt.LatentClass(1), {"y": [0, 1, 1]}, **ONE)  # to import
    rng = np.random.default_rng(1)
    tables = [rng.dirichlet(np.ones(k), 4) for k in np.repeat([2, 3, 4, 5], [4, 3, 3, 4])]
    truth = slt.truths.LatentClassTruth([0.4, 0.3, 0.2, 0.1], tables, missing=0.03)
    cases = {"simulated": (slt.LatentClass, truth.simulate(2000, 1).data["y"])}
    if (frame := public_data("election")) is not None:
        cases["election"] = slt.LatentClass, frame.iloc[:, :12].dropna(how="all")
    if (frame := public_data("bfi")) is not None:
        cases["bfi"] = slt.FactorModel, frame.filter(regex="^[ACENO][1-5]$")
    for name in filter(is_wanted, cases):
        family, y = cases[name]
        choice, seconds = costed(slt.choose_size, family, {"y": y}, **ONE)
        print(f"{name}: {seconds:.0f} s\n{choice.table}\n")


PARTS = (misfit, real, calibration, ordinal_error, surveys)
