"""The cost of a free energy, as wall time × mean squared error, beside other routes to it."""

import functools
import logging
import os

import numpy as np

import slt_stan as slt
from benchmarks import evidence_peers as peers
from benchmarks.common import header, in_parallel, is_wanted, program, public_data, row, timed
from benchmarks.speed import importance_sampled, pima_data
from slt_stan.engines.cmdstan import compiler, toolchain
from slt_stan.engines.source import Source
from tests.oracles import modes

PEER_SEEDS = int(os.environ.get("PEER_SEEDS", 2))
COLUMNS = ("problem", "method", "seeds", "time (s)", "RMSE", "its own error", "cost / ours")


@functools.cache
def _galaxies():
    model = slt.NormalMixture(3, **modes.GALAXY_PRIORS)
    data = modes.corrected_galaxies(public_data("galaxies"))
    # The published value is good only to 0.01, so a far longer run of ours stands for it.
    reference = slt.free_energy(model, data, seed=999, precision=0.003, max_draws=10**7).value
    assert abs(reference - modes.GALAXIES[3, "separate"]) < 0.02
    return model, data, reference


def _ours(model, data, seeds, **options):
    slt.sample(model, data, iter_warmup=10, iter_sampling=10)  # starts the workers
    runs = [timed(slt.free_energy, model, data, seed=seed, **options) for seed in range(seeds)]
    return [(found.value, found.mcse, seconds) for found, seconds in runs]


def _peer(runner, build, data, seed):
    """On one core, and counted at half its time, as if it used two perfectly."""
    logging.disable(logging.WARNING)
    if runner is peers.smc:
        runner(build(data), 99)  # compiles
    (value, error), seconds = timed(runner, build(data), seed)
    return value, error, seconds / 2


def _tabulate(problem, exact, entrants):
    ours = None
    for method, runs in entrants:
        values, errors, seconds = np.array(runs).T
        measured, claimed = np.mean((values - exact) ** 2), np.mean(errors**2)
        # Two seeds can be lucky, so with few the two errors are pooled.
        cost = seconds.mean() * (measured if len(runs) >= 10 else (measured + claimed) / 2)
        ours = ours or cost
        row(
            problem,
            method,
            len(runs),
            float(seconds.mean()),
            float(measured**0.5),
            float(claimed**0.5),
            f"{cost / ours:,.1f}",
        )


def beside_peers():
    if (women := public_data("pima")) is None or public_data("galaxies") is None:
        return
    cases = {
        "the sine": (modes.sine(), peers.sine),
        "two modes, 10 dimensions": (modes.two_modes(10), peers.two_modes),
        "Swiss francs": (modes.swiss_francs(), peers.swiss_francs),
    }
    problems = {
        name: (program(c.program), c.data, c.free_energy, build)
        for name, (c, build) in cases.items()
    }
    problems["galaxies"] = *_galaxies(), peers.galaxies
    problems["Pima"] = (
        program("logistic"),
        pima_data(women),
        importance_sampled(pima_data(women)),
        peers.pima,
    )
    header(*COLUMNS)
    for name, (model, data, exact, build) in problems.items():
        if not is_wanted(name):
            continue
        entrants = [("slt_stan", _ours(model, data, 10))]
        for runner in (peers.dynesty, peers.nautilus, peers.smc):
            runs = in_parallel(functools.partial(_peer, runner, build, data), range(PEER_SEEDS))
            entrants.append((runner.__name__, runs))
        _tabulate(name, exact, entrants)


def beside_the_ladder():
    case = modes.groups(80)
    problems = {"80 groups": (program("groups"), case.data, case.free_energy)}
    if public_data("galaxies") is not None:
        problems["galaxies"] = _galaxies()
    header(*COLUMNS)
    for name, (model, data, exact) in problems.items():
        entrants = [
            ("auto", _ours(model, data, 10)),
            ("ladder", _ours(model, data, 1, method="ladder")),
        ]
        _tabulate(name, exact, entrants)


def from_existing_draws():
    """Draws by cmdstanpy and by nutpie, of the 80 groups."""
    import cmdstanpy
    import nutpie
    import pymc

    case, model = modes.groups(80), program("groups")
    data = case.data
    cmdstanpy.set_cmdstan_path(str(toolchain.require().path))
    cmdstanpy.disable_logging()
    compiled = cmdstanpy.CmdStanModel(
        exe_file=compiler.executable(Source("groups", model.settings()["source"]))
    )
    with pymc.Model() as twin:
        alpha, beta = pymc.Normal("alpha", 0, 5), pymc.Normal("beta", 0, 5)
        tau, sigma = pymc.HalfNormal("tau", 2), pymc.HalfNormal("sigma", 2)
        z = pymc.Normal("z", shape=data["J"])
        pymc.Normal(
            "y", alpha + beta * data["x"] + tau * z[data["group"] - 1], sigma, observed=data["y"]
        )
    jitted = nutpie.compile_pymc_model(twin)
    samplers = {
        "cmdstanpy": lambda: compiled.sample(data, seed=1, show_progress=False),
        "nutpie": lambda: nutpie.sample(jitted, chains=4, seed=1, progress_bar=False),
    }
    _ours(model, data, 1)
    header("draws by", "sampling (s)", "free energy (s)", "miss", "MCSE", "warnings")
    for name, sample in samplers.items():
        draws, sampling = timed(sample)
        found, seconds = timed(slt.free_energy, program("groups"), data, fit=draws, seed=1)
        row(
            name, sampling, seconds, found.value - case.free_energy, found.mcse, len(found.warnings)
        )


PARTS = (beside_peers, beside_the_ladder, from_existing_draws)
