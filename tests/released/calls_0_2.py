"""The calls that stored the files in `0.2/`, on version 0.2.0.

`python -m tests.released.calls_0_2 FOLDER` stores them afresh; run it only on that release.
"""

import json
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import xarray as xr

import slt_stan as slt
from tests.oracles import conjugate
from tests.released import calls

COUNTS = slt.truths.PoissonMixtureTruth([0.5, 0.5], [1.0, 9.0])


def counts_study(folder, replicates):
    models = {k: slt.PoissonMixture(k) for k in (1, 2)}
    options = {"quantities": "free_energy", "folder": folder, "precision": 0.3, "seed": 1}
    return slt.study(models, COUNTS, sizes=20, replicates=replicates, **options)


def numbers_of_free_energy(result):
    estimates = result, slt.waic(result.fit)
    slope = float(result.fit["posterior"]["beta"].mean())
    return [number for e in estimates for number in (e.value, e.mcse)] + [slope]


def numbers_of_localised(fit):
    return [float(fit["sample_stats"]["total_log_lik"].mean()), float(fit.attrs["inv_temp"])]


def store(folder):
    data, _ = conjugate.simulate(8, seed=1)
    numbers = {}
    for method in ("population", "bridge"):
        brief = {"precision": 0.5, "chains": 2, "iter_sampling": 64, "seed": 1}
        result = slt.free_energy(calls.regression(), data, method=method, **brief)
        with mock.patch("slt_stan.evidence.by_population._POSTERIOR_DRAWS", 20):  # a small file
            result.ladder.save(folder / f"{method}.nc")
        stored = slt.open_ladder(folder / f"{method}.nc").free_energy()
        numbers[method] = numbers_of_free_energy(stored)
    local = slt.llc(calls.regression(), data, at="maximum", gamma=1.0, **calls.SHORT)
    local.fit.to_netcdf(folder / "localised.nc")
    with xr.open_datatree(folder / "localised.nc") as fit:
        numbers["localised"] = numbers_of_localised(fit)
    counts_study(folder / "counts_study", 1)
    numbers["counts_study"] = np.asarray(counts_study(None, 2)[["value", "mcse"]]).tolist()
    (folder / "numbers.json").write_text(json.dumps(numbers) + "\n")


if __name__ == "__main__":
    store(Path(sys.argv[1]))
