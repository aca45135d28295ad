"""Cost = wall time × mean squared error, end to end from Python, after compiling."""

import numpy as np
from scipy import stats

import slt_stan as slt
from benchmarks import peers
from benchmarks.common import header, in_parallel, program, public_data, row, timed
from tests.helpers import CLASSIC, classic_data
from tests.oracles import conjugate, exp_network

RANKS = range(1, 7)
COLUMNS = ("method", "seeds", "set-up (s)", "time a run (s)", "RMSE", "cost", "cost / ours")


def race(reference, entrants):
    """An entrant is (label, seeds, a factory that compiles and gives run(seed)). Ours is first."""
    header(*COLUMNS)
    costs = []
    for label, seeds, factory in entrants:
        run, setup = timed(factory)
        results, times = zip(*(timed(run, seed) for seed in range(1, seeds + 1)), strict=True)
        mse = float(np.mean((np.array(results) - reference) ** 2))
        costs.append(float(np.mean(times)) * mse)
        row(
            label,
            seeds,
            setup,
            float(np.mean(times)),
            mse**0.5,
            costs[-1],
            f"{costs[-1] / costs[0]:,.1f}",
        )


def warmed(run):
    """The first call imports and compiles."""
    run(0)
    return run


def rank_selection():
    data, models = classic_data().data, {h: slt.ReducedRank(h, **CLASSIC) for h in RANKS}

    def table(seed, **options):
        return slt.select(models, data, seed=seed, **options)["wbic"].sort_index().to_numpy()

    def plain():
        table(0, sampler="nuts", iter_warmup=0, iter_sampling=4)
        return lambda seed: table(seed, sampler="nuts")

    race(
        table(12345, iter_sampling=400_000),  # 100 times the draws
        [
            ("slt_stan", 40, lambda: warmed(table)),
            (
                "slt_stan, keeping the fits",
                20,
                lambda: (
                    lambda seed: slt.select(models, data, seed=seed, return_fits=True)[0][
                        "wbic"
                    ].sort_index()
                ),
            ),
            ("NumPyro NUTS", 5, lambda: peers.numpyro_wbic(data, RANKS)),
            ("nutpie", 5, lambda: peers.nutpie_wbic(data, RANKS)),
            ("plain Stan program", 5, plain),
            ("random-walk Metropolis, NumPy", 20, lambda: peers.metropolis_wbic(data, RANKS)),
        ],
    )


def _quadrature(simulation):
    return np.array(exp_network.with_error(*simulation.data.values(), simulation.true_log_lik))[
        :, :2
    ]


def training_errors():
    """The 110 data sets, each fitted with a seed of its own. The first is the hard one."""
    truth = slt.truths.ExpNetworkTruth()
    sets = [truth.simulate(10 + k % 11, seed=k) for k in range(110)]
    sets[0] = sets[0]._replace(
        data=exp_network.HARD, true_log_lik=stats.norm.logpdf(exp_network.HARD["y"])
    )
    larger = [truth.simulate(n, seed=k) for n in (100, 1000) for k in range(3)]
    reference, uncertainty = np.array(in_parallel(_quadrature, sets + larger)).transpose(1, 0, 2)

    def fit_all(simulations, sampler):
        errors = (
            slt.training_errors(slt.sample(slt.ExpNetwork(), data, seed=k, sampler=sampler), q)
            for k, (data, q) in enumerate(simulations)
        )
        return np.array(
            [
                [(e.value, e.mcse, bool(e.warnings)) for e in (both.bayes, both.gibbs)]
                for both in errors
            ]
        )

    found = {}

    def entrant(sampler):
        fit_all(sets[:1], sampler)
        return lambda seed: found.setdefault(sampler, fit_all(sets, sampler))[..., 0]

    race(
        reference[:110],
        [
            ("slt_stan", 1, lambda: entrant("auto")),
            ("plain Stan program", 1, lambda: entrant("nuts")),
        ],
    )
    values, errors, warned = np.concatenate([found["auto"], fit_all(larger, "auto")]).transpose(
        2, 0, 1
    )
    distance = np.abs(values - reference) / np.hypot(errors, uncertainty)
    print()
    header(
        "data sets",
        "largest miss, in combined errors",
        "largest MCSE",
        "RMS error of the reference",
        "warned",
    )
    for label, part in (
        ("110 at n = 10 to 20", slice(110)),
        ("6 at n = 100 and 1,000", slice(110, None)),
    ):
        row(
            label,
            distance[part].max(),
            errors[part].max(),
            np.sqrt(np.mean(uncertainty[part] ** 2)),
            int(warned[part, 0].sum()),
        )


def pima_data(table):
    x = table[["NP", "PGC", "BMI", "DP"]]
    return {"N": 532, "K": 4, "x": x, "y": table["diabetes"], "prior_sd": 10}


def free_energy():
    pines, pima = public_data("radiata_pine"), public_data("pima")
    if pines is None or pima is None:
        return
    women = pima_data(pima)
    for name, model, data, exact in (
        ("radiata pine", program("regression"), conjugate.radiata(pines, "x"), 310.12829),
        ("Pima", program("logistic"), women, importance_sampled(women)),
    ):
        print(f"\n{name}: F = {exact:.4f}\n")
        race(
            exact,
            [
                (
                    "slt_stan",
                    20,
                    lambda m=model, d=data: warmed(
                        lambda seed: slt.free_energy(m, d, seed=seed).value
                    ),
                ),
                ("PyMC SMC", 20, lambda n=name, d=data: warmed(peers.smc_free_energy(n, d))),
            ],
        )


def importance_sampled(data):
    """Logistic regression's free energy from 400,000 draws of a t distribution at the mode."""
    x, y = np.column_stack([np.ones(data["N"]), data["x"]]), data["y"].to_numpy()
    mode = np.zeros(x.shape[1])
    for _ in range(20):
        p = 1 / (1 + np.exp(-x @ mode))
        curvature = x.T @ (x * (p * (1 - p))[:, None]) + np.eye(len(mode)) / data["prior_sd"] ** 2
        mode += np.linalg.solve(curvature, x.T @ (y - p) - mode / data["prior_sd"] ** 2)
    proposal, weights = stats.multivariate_t(mode, np.linalg.inv(curvature), df=20, seed=0), []
    for _ in range(40):
        w = proposal.rvs(10_000)
        total = -np.logaddexp(0, (1 - 2 * y) * (w @ x.T)).sum(axis=1)
        weights.append(
            total + stats.norm.logpdf(w, 0, data["prior_sd"]).sum(axis=1) - proposal.logpdf(w)
        )
    return np.log(400_000) - np.logaddexp.reduce(np.ravel(weights))


PARTS = (rank_selection, training_errors, free_energy)
