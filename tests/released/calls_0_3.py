"""The calls that stored the files in `0.3/`, on version 0.3.0.

`python -m tests.released.calls_0_3 FOLDER` stores them afresh; run it only on that release.
"""

import json
import sys
from pathlib import Path

import numpy as np
import xarray as xr

import slt_stan as slt
from tests.helpers import ROOT
from tests.oracles import conjugate

BRIEF = {"seed": 1, "chains": 2, "iter_sampling": 40}
truths = slt.truths
FAMILIES = {
    "ReducedRank": (slt.ReducedRank(1), truths.ReducedRankTruth([[0.3, 0.1], [0.6, 0.2]])),
    "ExpNetwork": (slt.ExpNetwork(), truths.ExpNetworkTruth()),
    "TanhNetwork": (slt.TanhNetwork(1), truths.TanhNetworkTruth([1.5], [1.0])),
    "FactorModel": (slt.FactorModel(1), truths.FactorModelTruth([[1.0], [0.8], [1.2]])),
    "NormalMixture": (slt.NormalMixture(2), truths.NormalMixtureTruth([0.5, 0.5], [0, 4])),
    "PoissonMixture": (slt.PoissonMixture(2), truths.PoissonMixtureTruth([0.5, 0.5], [1, 9])),
    "LatentClass": (
        slt.LatentClass(2),
        truths.LatentClassTruth([0.5, 0.5], [[0.9, 0.8, 0.9], [0.1, 0.2, 0.2]]),
    ),
    "HiddenMarkov": (
        slt.HiddenMarkov(2),
        truths.HiddenMarkovTruth([[0.8, 0.2], [0.2, 0.8]], [0, 4], sequences=5),
    ),
}


def varying_intercept():
    rng, group = np.random.default_rng(1), np.repeat(np.arange(12), 3)
    y = rng.normal(0, 1.5, 12)[group] + rng.normal(size=36)
    model = slt.StanModel(ROOT / "notebooks" / "varying_intercept.stan", observed="y")
    return model, {"N": 36, "J": 12, "group": group + 1, "y": y}


def values_and_errors(*estimates):
    return [number for estimate in estimates for number in (estimate.value, estimate.mcse)]


def numbers_of_family(name, fit):
    """These fits store no pointwise terms, so each number comes from the rebuilt model."""
    new_data, true_log_lik = FAMILIES[name][1].simulate(20, seed=2)
    errors = slt.generalization_errors(fit, new_data, true_log_lik)
    return values_and_errors(slt.waic(fit), errors.bayes, errors.gibbs)


def numbers_of_effects(result):
    return values_and_errors(result, slt.waic(result.fit))


def numbers_of_groups(fit):
    return [*values_and_errors(slt.wbic(fit), slt.waic(fit)), int(fit.attrs["n"])]


def numbers_of_hypothesis(fit):
    return [*values_and_errors(slt.waic(fit)), float(fit["posterior"]["beta"].min())]


def store(folder):
    numbers = {}

    def store_fit(name, fit, numbers_of):
        fit.to_netcdf(folder / f"{name}.nc")
        with xr.open_datatree(folder / f"{name}.nc") as stored:
            numbers[name] = numbers_of(stored)

    for name, (model, truth) in FAMILIES.items():
        fit = slt.sample(model, truth.simulate(30, seed=1).data, pointwise=False, **BRIEF)
        store_fit(name, fit, lambda stored, name=name: numbers_of_family(name, stored))

    mixed, data = varying_intercept()
    fit = slt.sample(mixed, data, groups="group", inv_temp="wbic", **BRIEF)
    store_fit("groups", fit, numbers_of_groups)
    result = slt.free_energy(mixed, data, method="effects", **BRIEF)
    result.ladder.save(folder / "effects.nc")
    numbers["effects"] = numbers_of_effects(slt.open_ladder(folder / "effects.nc").free_energy())

    line = slt.StanModel(ROOT / "tests" / "programs" / "regression.stan", observed="y")
    held = line.given("alpha == 0", "beta > 0")
    fit = slt.sample(held, conjugate.simulate(12, seed=1)[0], pointwise=False, **BRIEF)
    store_fit("hypothesis", fit, numbers_of_hypothesis)
    (folder / "numbers.json").write_text(json.dumps(numbers) + "\n")


if __name__ == "__main__":
    store(Path(sys.argv[1]))
