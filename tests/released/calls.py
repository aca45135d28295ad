"""The calls that stored this folder's files.

`python -m tests.released.calls FOLDER` stores them afresh; run it only at a release.
"""

import json
import sys
from pathlib import Path

import numpy as np

import slt_stan as slt
from tests.helpers import PROGRAMS
from tests.oracles import conjugate

SHORT = {"seed": 1, "chains": 2, "iter_warmup": 200, "iter_sampling": 60}
TRUTH = slt.truths.ReducedRankTruth.random(2, 2, 1, seed=1)


def regression():
    return slt.StanModel(PROGRAMS / "regression.stan", observed="y")


def slope(fit, simulation):
    return float(fit["posterior"]["beta"].mean())


def built_in_study(folder, replicates, model=slt.ReducedRank):
    models = {rank: model(rank, noise_sd=0.1) for rank in (1, 2)}
    return slt.study(
        models, TRUTH, sizes=20, replicates=replicates, quantities="wbic", folder=folder, **SHORT
    )


def own_study(folder, replicates):
    quantities = {
        "wbic": "wbic",
        "free_energy": "free_energy",
        "slope": slope,
        "n_plus_one": lambda fit, simulation: fit.attrs["n"] + 1,
    }
    options = {"quantities": quantities, "folder": folder, "precision": 0.5, **SHORT}
    return slt.study(regression(), conjugate.simulate, sizes=10, replicates=replicates, **options)


def numbers_of_fit(fit):
    estimates = slt.wbic(fit), slt.wbic(fit, corrected=True), slt.rlct(fit), slt.waic(fit)
    return [number for e in estimates for number in (e.value, e.mcse)]


def numbers_of_ladder(ladder):
    estimates = ladder.free_energy(), ladder.wbic(), ladder.rlct(), ladder.optimal_inv_temp()
    curve = np.ravel(ladder.curve()[["inv_temp", "expected_loss", "draws"]]).tolist()
    return [number for e in estimates for number in (e.value, e.mcse)] + curve


def store(folder):
    data, _ = conjugate.simulate(12, seed=1)
    fits = {
        "built_in_fit": slt.sample(
            slt.ReducedRank(1), TRUTH.simulate(12, 1).data, inv_temp="wbic", **SHORT
        ),
        "own_fit": slt.sample(regression(), data, inv_temp="wbic", **SHORT),
    }
    for name, fit in fits.items():
        fit.to_netcdf(folder / f"{name}.nc")
    ladder = slt.free_energy(regression(), data, precision=0.5, **SHORT).ladder
    ladder.save(folder / "ladder.nc")
    numbers = {name: numbers_of_fit(fit) for name, fit in fits.items()}
    numbers["ladder"] = numbers_of_ladder(ladder)
    for study in (built_in_study, own_study):
        study(folder / study.__name__, 1)
        numbers[study.__name__] = study(None, 2)[["value", "mcse"]].fillna(0).to_numpy().tolist()
    (folder / "numbers.json").write_text(json.dumps(numbers) + "\n")


if __name__ == "__main__":
    store(Path(sys.argv[1]))
