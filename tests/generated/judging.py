"""What a generated program must give, short of sampling."""

import numpy as np
from scipy import stats

import slt_stan as slt
from slt_stan.dataset import Dataset
from slt_stan.engines.protocol import Refused
from slt_stan.engines.source import Source
from slt_stan.posterior import prior_constant
from slt_stan.program import audit
from tests.generated import procedures
from tests.helpers import NeedsCompile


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
    posterior = model.bind(Dataset(case.data))
    program, close = posterior.program, {"rtol": 1e-8, "atol": 1e-7}
    assert posterior.observations.n == case.model.n
    assert not [text for text in posterior.doubts if "latent" not in text]

    def bound(source, inv_temp):
        return program.choose("stanli").engine.bind(source, program.data_at(inv_temp), 0, 1)

    cold, warm = bound(program.source, 1.0), bound(program.source, 0.3)
    prior = bound(program.prior, 0.0)
    positions = np.random.default_rng(case.seed).uniform(-1, 1, (5, cold.dimension()))
    draws = cold.outputs(positions)
    exact = case.model.terms(draws)
    np.testing.assert_allclose(
        np.hstack(list(posterior.compute_terms(draws, 0, None))), exact, **close
    )
    total, alone = exact.sum(axis=1), prior.density(positions).value
    np.testing.assert_allclose(draws[program.total_name], total, **close)
    np.testing.assert_allclose(warm.density(positions).value - alone, 0.3 * total, **close)
    assert np.ptp(cold.density(positions).value - alone - total) < 1e-7 + 1e-9 * np.abs(total).max()
    log_jacobian = bound(program.source.up_to("parameters"), 0.0).density(positions).value
    constant = prior_constant.read(program, prior.density)
    assert constant is not None
    np.testing.assert_allclose(alone - log_jacobian - constant, log_prior(case, draws), **close)


def judge_procedure(procedure):
    """Sample briefly, and require Python's values at every draw.

    Returns "right", or the reason why there is no fit.
    """
    inv_temp = (1.0, 0.5)[procedure.seed % 2]
    brief = {"chains": 1, "iter_warmup": 10, "iter_sampling": 30, "max_treedepth": 3}
    model = slt.StanModel(procedure.stan, observed="y")
    try:
        fit = slt.sample(model, procedures.DATA, inv_temp=inv_temp, seed=1, **brief)
    except NeedsCompile:
        return "left to CmdStan"
    except slt.StanError as error:
        points = np.random.default_rng(0).uniform(-2, 2, (200, procedures.SIZE))
        if "no starting point" in str(error) and np.mean([*map(procedure.rejects, points)]) > 0.9:
            return "rejects nearly everywhere"
        raise
    draws, recorded = fit["posterior"].isel(chain=0), fit["sample_stats"].isel(chain=0)
    log_prior, log_lik, score = np.array([procedure.evaluate(p) for p in draws["p"].values]).T
    close = {"rtol": 1e-8, "atol": 1e-7}
    assert fit.attrs["n"] == procedures.SIZE
    np.testing.assert_allclose(recorded["total_log_lik"], log_lik, **close)
    np.testing.assert_allclose(recorded["lp"], log_prior + inv_temp * log_lik, **close)
    np.testing.assert_allclose(draws["score"], score, **close)
    if inv_temp == 1:
        np.testing.assert_allclose(fit["log_likelihood"]["y"][0].sum(axis=1), log_lik, **close)
    # Chains never go where the density is wrongly zero, and seldom take a rare branch.
    points = np.random.default_rng(procedure.seed).uniform(-2, 2, (64, procedures.SIZE))
    program = model.bind(Dataset(procedures.DATA)).program
    bound = program.choose("auto").engine.bind(program.source, program.data_at(1.0), 0, 1)
    require_density_of(procedure, points, *bound.density(points))
    return "right"


def judge_reference(procedure):
    """Require Python's density and its finite differences of the reference, where there is one."""
    points = np.random.default_rng(procedure.seed).uniform(-1.5, 1.5, (16, procedures.SIZE))
    source, data = Source("procedure", procedure.stan), procedures.DATA
    try:
        density = audit.interpret_reference(source, data, audit.Probes(points))
    except audit.Misread:
        return "found wrong"
    except Refused:
        return "refused"
    require_density_of(procedure, points, *density)
    return "right"


def require_density_of(procedure, points, values, gradients):
    """Python's values at every point, and its central differences at two."""

    def exact(points):
        return np.array([procedure.log_density(point) for point in points])

    np.testing.assert_allclose(values, exact(points), rtol=1e-9, atol=1e-8)
    steps = 1e-7 * np.eye(procedures.SIZE)
    for k in np.flatnonzero(np.isfinite(values))[:2]:
        slopes = (exact(points[k] + steps) - exact(points[k] - steps)) / 2e-7
        rounding = 1e-8 * abs(values[k])
        np.testing.assert_allclose(gradients[k], slopes, rtol=1e-4, atol=1e-4 + rounding)
