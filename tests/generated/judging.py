"""What a generated program must give, short of sampling."""

import numpy as np
from scipy import stats

import slt_stan as slt
from slt_stan.dataset import Dataset
from slt_stan.fitting import prior_constant


def opened(case, folder):
    path = folder / f"generated_{case.seed}.stan"
    path.write_text(case.text, encoding="utf-8")
    return slt.StanModel(path, observed="y")


def log_prior(case, draws):
    """Normalised, in the variables that the program declares as parameters."""
    total = 0
    for parameter in case.model.parameters:
        name, (family, args) = parameter.name, (parameter.prior.family, parameter.prior.args)
        if f"{name}_raw" in draws:
            each = stats.norm.logpdf(draws[f"{name}_raw"])
        elif family == "beta":
            each = stats.beta.logpdf(draws[name], *args)
        elif parameter.bounds:
            each = parameter.prior.frozen().logpdf(draws[name])
        else:
            width = draws["tau"][:, None] if args[1] == "tau" else args[1]
            each = stats.norm.logpdf(draws[name], args[0], width)
        total = total + each.reshape(len(each), -1).sum(axis=1)
    return total


def require_exact_densities(case, model):
    """n, each term, the tempered density and the normalised prior, at random parameters."""
    problem = model.bind(Dataset(case.data))
    program, close = problem.program, {"rtol": 1e-8, "atol": 1e-7}
    assert problem.n == case.model.n
    assert not [text for text in problem.warnings if "latent" not in text]

    def bound(source, inv_temp):
        return program.choose("stanli").engine.bind(source, program.data_at(inv_temp), 0, 1)

    cold, warm = bound(program.source, 1.0), bound(program.source, 0.3)
    prior = bound(program.prior, 0.0)
    positions = np.random.default_rng(case.seed).uniform(-1, 1, (5, cold.dimension()))
    draws = cold.outputs(positions)
    exact = case.model.terms(draws)
    np.testing.assert_allclose(np.hstack(list(problem.log_lik(draws, 0, None))), exact, **close)
    total, alone = exact.sum(axis=1), prior.density(positions).value
    np.testing.assert_allclose(draws[program.total_name], total, **close)
    np.testing.assert_allclose(warm.density(positions).value - alone, 0.3 * total, **close)
    assert np.ptp(cold.density(positions).value - alone - total) < 1e-7 + 1e-9 * np.abs(total).max()
    log_jacobian = bound(program.source.up_to("parameters"), 0.0).density(positions).value
    constant = prior_constant.read(program, prior.density)
    assert constant is not None
    np.testing.assert_allclose(alone - log_jacobian - constant, log_prior(case, draws), **close)
