"""Factor models and tanh networks at the size of a survey, and at ten times that."""

import os

import numpy as np

import slt_stan as slt
from benchmarks.common import costed, header, is_wanted, public_data, row
from slt_stan.dataset import Dataset
from slt_stan.families.densities import factor
from tests.oracles import factor as oracle

ONE = {"parallel_chains": 1}


def survey():
    """The larger table is drawn from the fit of 8 factors, with the survey's own gaps."""
    if (table := public_data("bfi")) is None:
        return
    y, rng = table.iloc[:, :25], np.random.default_rng(1)
    tenfold = Dataset({"y": y, "weights": np.full(len(y), 10)})
    cases = {
        "bfi, 2,800 people with their gaps": {"y": y},
        "its 2,436 whole rows": {"y": y.dropna()},
        "simulated, 28,000": slt.FactorModel(8).replica(tenfold, 1, rng),
    }
    header("data", "processor seconds", "largest MCSE", "size", "sizes that warned")
    for label in filter(is_wanted, cases):
        choice, seconds = costed(
            slt.choose_size, slt.FactorModel, cases[label], range(1, 9), seed=1, **ONE
        )
        warned = sum(bool(found.warnings) for found in choice.results.values())
        row(label, seconds, choice.table["free_energy_mcse"].max(), choice.size, warned)


def spare():
    """With no exact answer, seeds must agree with each other."""
    rng, seeds = np.random.default_rng(7), range(int(os.environ.get("SEEDS", 5)))
    header("case", "parameters", "spread", "mean MCSE", "warned", "processor seconds")
    for width, true, size, n in [(12, 2, 3, 500), (25, 5, 6, 2800), (25, 5, 7, 2800)]:
        loadings = np.eye(true)[np.arange(width) % true] + rng.normal(0, 0.2, (width, true))
        model, data = slt.FactorModel(size), {"y": oracle.simulated(loadings, n, seed=7)}
        if is_wanted(label := f"{size} factors for {true}, {width} variables, n = {n:,}"):
            runs = [costed(slt.free_energy, model, data, seed=seed, **ONE) for seed in seeds]
            values, errors, warned, seconds = np.transpose(
                [(found.value, found.mcse, bool(found.warnings), cost) for found, cost in runs]
            )
            dimension = model.bind(Dataset(data)).density.layout.dimension
            row(
                label,
                dimension,
                values.std(ddof=1),
                errors.mean(),
                int(warned.sum()),
                seconds.mean(),
            )


def exact():
    """Only small models have exact answers, so these are made to take the large ones' chains."""
    clear, seeds = [[1.0], [0.8], [-0.6]], range(int(os.environ.get("SEEDS", 10)))
    cases = {
        "1 factor for 0, 3 variables, n = 200": (oracle.simulated([[0]] * 3, 200, 5), 1, 0.3),
        "2 for 1, n = 30": (oracle.simulated(clear, 30, 5), 2, 0.8),
        "1 for 1, n = 60, with gaps": (oracle.simulated(clear, 60, 5, gaps=0.25), 1, 0.6),
    }
    usual, factor.CHEAP_DIMENSION = factor.CHEAP_DIMENSION, 0
    header("case", "within 2 errors", "RMSE", "mean MCSE", "the oracle's error", "warned")
    for label in filter(is_wanted, cases):
        y, size, scale = cases[label]
        value, error = oracle.free_energy(y, size, 32, scale)
        model = slt.FactorModel(size, **oracle.PRIORS)
        runs = [slt.free_energy(model, {"y": y}, seed=seed, **ONE) for seed in seeds]
        misses, errors = np.transpose([(found.value - value, found.mcse) for found in runs])
        within = f"{(np.abs(misses) < 2 * np.hypot(errors, error)).sum()} of {len(runs)}"
        warned = sum(bool(found.warnings) for found in runs)
        row(label, within, np.sqrt(np.mean(misses**2)), errors.mean(), error, warned)
    factor.CHEAP_DIMENSION = usual


def networks():
    truth = slt.truths.TanhNetworkTruth([2, -1], [[1, 0], [1, 2]], noise_sd=0.3)
    header("case", "processor seconds", "free energy", "MCSE", "warned")
    for n in (3000, 30_000):
        for units in (1, 2, 3):
            if is_wanted(label := f"n = {n:,}, size {units}"):
                model, data = slt.TanhNetwork(units, bias=True), truth.simulate(n, 1).data
                found, seconds = costed(slt.free_energy, model, data, seed=1, **ONE)
                row(label, seconds, f"{found.value:.2f}", found.mcse, len(found.warnings))


PARTS = (survey, spare, exact, networks)
