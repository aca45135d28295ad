"""Are the error bars honest? Rerun problems whose answers are known, with many seeds."""

import functools

import numpy as np
from scipy import optimize, stats

import slt_stan as slt
from benchmarks.common import header, in_parallel, is_wanted, program, row
from tests.oracles import conjugate, exp_network, reduced_rank
from tests.oracles.grid import Grid, midpoints

# Shorter than the defaults, which makes an honest MCSE harder, not easier.
SHORT = {"iter_sampling": 1000, "parallel_chains": 1}
ROUGH = {"precision": 0.1, "parallel_chains": 1}


def of_totals(fit):
    return {
        "WBIC": slt.wbic(fit),
        "λ, reweighted": slt.rlct(fit),
        "λ, variance": slt.rlct(fit, "variance"),
    }


def exact_totals(loss, n):
    beta = 1 / np.log(n)

    def slope(ratio):
        return (loss(beta) - loss(ratio * beta)) / (1 / beta - 1 / (ratio * beta))

    return {"WBIC": loss(beta), "λ, reweighted": slope(1.5), "λ, variance": slope(1.0001)}


def on_a_grid(model, data, grid):
    def run(seed):
        fit = slt.sample(model, data, inv_temp="wbic", seed=seed, **SHORT)
        return of_totals(fit) | {"free energy": slt.free_energy(model, data, seed=seed, **ROUGH)}

    return run, exact_totals(grid.loss, len(data["y"])) | {"free energy": grid.free_energy()}


def own_program():
    model, (data, true_log_lik) = program("regression"), conjugate.simulate(20, seed=1)
    exact, beta = conjugate.Regression(data), 1 / np.log(20)
    population, population_truth = conjugate.simulate(4_000_000, seed=0)

    def run(seed):
        hot = slt.sample(model, data, inv_temp="wbic", seed=seed, **SHORT)
        fit = slt.sample(model, data, seed=seed, **SHORT)
        training = slt.training_errors(fit, true_log_lik)
        new = slt.generalization_errors(
            fit.isel(draw=slice(150), missing_dims="ignore"), *conjugate.simulate(500, 1000 + seed)
        )
        evidence = slt.free_energy(model, data, seed=seed, parallel_chains=1)
        ladder = evidence.ladder
        # The slope depends on where the rungs fell, so its answer does too.
        betas = ladder.curve()["inv_temp"].loc[lambda b: b >= ladder.line().lowest_inv_temp]
        slope, exact_slope = ladder.rlct(), np.polyfit(1 / betas, betas.map(exact.loss), 1)[0]
        return of_totals(hot) | {
            "corrected WBIC": slt.wbic(hot, corrected=True),
            "WAIC": slt.waic(fit),
            "ν and V": slt.singular_fluctuation(fit),
            "Bt": training.bayes,
            "Gt": training.gibbs,
            "Bg": new.bayes,
            "Gg": new.gibbs,
            "free energy": evidence,
            "optimal β": ladder.optimal_inv_temp(),
            "λ, ladder slope": slt.Estimate(slope.value - exact_slope, slope.mcse, slope.warnings),
        }

    errors = [*exact.errors(1, true_log_lik), *exact.errors(1, population_truth, population)]
    return run, exact_totals(exact.loss, 20) | dict(
        zip(["Bt", "Gt", "Bg", "Gg"], errors, strict=True)
    ) | {
        "corrected WBIC": exact.wbic() + exact.fluctuation(beta),
        "WAIC": exact.waic(),
        "ν and V": exact.fluctuation(1),
        "free energy": exact.free_energy(),
        "optimal β": optimize.brentq(lambda b: exact.loss(b) - exact.free_energy(), 1e-3, 1),
        "λ, ladder slope": 0.0,
    }


def gibbs():
    x, y = np.random.default_rng(3).normal(size=(2, 50))
    model = slt.ReducedRank(1, noise_sd=1, prior_sd=2, intercept=False)
    return on_a_grid(model, {"x": x, "y": y}, reduced_rank.rank_one_grid(x, y, 1, 2))


def network():
    data, truth = exp_network.HARD, stats.norm.logpdf(exp_network.HARD["y"])

    def run(seed):
        errors = slt.training_errors(
            slt.sample(slt.ExpNetwork(), data, seed=seed, **SHORT | {"iter_sampling": 2000}), truth
        )
        evidence = slt.free_energy(slt.ExpNetwork(), data, seed=seed, **ROUGH)
        return {"Bt": errors.bayes, "Gt": errors.gibbs, "free energy": evidence}

    exact = exp_network.solve(data["x"], data["y"], truth, 110)
    return run, {"Bt": exact.bayes, "Gt": exact.gibbs, "free energy": exact.free_energy}


def two_means(y, prior_sd, reach, count):
    w, first, second = np.ix_(midpoints(0, 1, 50), *[midpoints(-reach, reach, count)] * 2)
    total = sum(
        np.logaddexp(
            np.log(w) + stats.norm.logpdf(v, first), np.log1p(-w) + stats.norm.logpdf(v, second)
        )
        for v in y
    )
    prior = 0 * w + stats.norm.logpdf(first, 0, prior_sd) + stats.norm.logpdf(second, 0, prior_sd)
    return slt.NormalMixture(2, noise_sd=1, mean_prior=(0, prior_sd)), {"y": y}, Grid(prior, total)


def mixture(case=on_a_grid):
    y = slt.truths.NormalMixtureTruth([0.4, 0.6], [-1, 1.5]).simulate(15, seed=1).data["y"][:, 0]
    return case(*two_means(y, 2, 10, 120))


def factor(case=on_a_grid):
    y = slt.truths.FactorModelTruth([[1.0], [0.8]]).simulate(20, seed=1).data["y"]
    s = y.T @ y / 20
    u, v, a, b = np.ix_(*[midpoints(-2, 2.5, 45)] * 2, *[midpoints(-5, 5, 50)] * 2)
    r = a * b / np.sqrt((1 + a**2) * (1 + b**2))
    squares = (
        s[0, 0] * np.exp(-2 * u) + s[1, 1] * np.exp(-2 * v) - 2 * r * s[0, 1] * np.exp(-u - v)
    ) / (1 - r**2)
    total = -20 * (np.log(2 * np.pi) + u + v + np.log1p(-(r**2)) / 2 + squares / 2)
    grid = Grid(-(u**2 + v**2) / (2 * 0.4**2) - (a**2 + b**2) / 2, total)
    return case(slt.FactorModel(1, mean=False, sd_prior=(1, 0.4), loading_sd=1), {"y": y}, grid)


def plain(run, seed):
    return {name: (e.value, e.mcse, bool(e.warnings)) for name, e in run(seed).items()}


def coverage():
    cases = {
        "NUTS, user's program": own_program,
        "Gibbs, reduced rank": gibbs,
        "Metropolis, network": network,
        "NUTS, mixture": mixture,
        "NUTS, factor": factor,
    }
    _tabulate(cases)


def _tabulate(cases):
    header(
        "sampler",
        "estimator",
        "seeds",
        "within 2 MCSE",
        "mean MCSE / spread",
        "mean miss",
        "warned",
    )
    for label, case in cases.items():
        if not is_wanted(label):
            continue
        run, answers = case()
        for seeds in (range(100), range(100, 200)):  # a miss is tried again on fresh seeds
            results, missed = in_parallel(functools.partial(plain, run), seeds), {}
            for name, answer in answers.items():
                values, errors, warned = np.array([result[name] for result in results]).T
                covered, ratio = (
                    np.mean(np.abs(values - answer) <= 2 * errors),
                    errors.mean() / values.std(ddof=1),
                )
                bias, its_error = values.mean() - answer, stats.sem(values)
                row(
                    label,
                    name,
                    len(seeds),
                    f"{covered:.0%}",
                    f"{ratio:.2f}",
                    f"{bias:+.4f} ± {its_error:.4f}",
                    f"{warned.mean():.0%}",
                )
                if covered < 0.9 or abs(ratio - 1) > 0.25 or abs(bias) > max(3 * its_error, 0.01):
                    missed[name] = answer
            if not (answers := missed):
                break


def _free_energy(model, data, exact, **options):
    def run(seed):
        return {"free energy": slt.free_energy(model, data, seed=seed, **options)}

    return run, {"free energy": exact}


def free_energies():
    """The free energies of `coverage` alone."""
    data, _ = conjugate.simulate(20, seed=1)
    own = program("regression"), data, conjugate.Regression(data).free_energy()
    cases = {"NUTS, user's program": lambda: _free_energy(*own, parallel_chains=1)}
    for label, case in {"NUTS, mixture": mixture, "NUTS, factor": factor}.items():
        cases[label] = functools.partial(
            case, lambda m, d, grid: _free_energy(m, d, grid.free_energy(), **ROUGH)
        )
    _tabulate(cases)


def hard_cases():
    model, (data, _) = (
        program("regression"),
        conjugate.simulate(200, seed=1, prior_precision=[1e-3, 1e-3]),
    )
    exact, one = conjugate.Regression(data), {"parallel_chains": 1}
    y = np.repeat([-7.0, 0, 8], 20) + np.random.default_rng(1).normal(0, 0.3, 60)
    modes, modes_data, grid = two_means(y, 10, 14, 160)
    truth = stats.norm.logpdf(exp_network.HARD["y"])

    def wbic(model, data, seed, **options):
        return slt.wbic(slt.sample(model, data, inv_temp="wbic", seed=seed, **one, **options))

    def needle(seed):
        fit = slt.sample(
            slt.ExpNetwork(),
            exp_network.HARD,
            sampler="nuts",
            seed=seed,
            iter_warmup=150,
            iter_sampling=150,
            **one,
        )
        return slt.training_errors(fit, truth).gibbs

    cases = {
        "too few draws": (
            lambda s: wbic(model, data, s, iter_warmup=10, iter_sampling=10, chains=2),
            exact.wbic(),
        ),
        "a mode that only some chains find": (
            lambda s: wbic(modes, modes_data, s, iter_warmup=150, iter_sampling=200, chains=8),
            grid.wbic(60),
        ),
        "NUTS on the needle-thin mode": (
            needle,
            exp_network.solve(**exp_network.HARD, true_log_lik=truth).gibbs,
        ),
        "poor overlap": (
            lambda s: slt.free_energy(
                model, data, seed=s, max_rungs=2, max_draws=4000, method="ladder", **one
            ),
            exact.free_energy(),
        ),
    }
    header("case", "runs", "off by over 5 MCSE", "of those, with no warning", "warned in all")
    for label, (run, answer) in cases.items():
        results = in_parallel(
            functools.partial(plain, lambda seed, run=run: {"": run(seed)}), range(50)
        )
        values, errors, warned = np.array([result[""] for result in results]).T
        off = np.abs(values - answer) > 5 * errors
        row(label, len(results), off.sum(), (off & (warned == 0)).sum(), int(warned.sum()))


PARTS = (coverage, hard_cases)
