"""Factor analysis: its own chains, gaps and weights, and rotated loadings."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib import pyplot
from scipy import optimize, stats

import slt_stan as slt
from slt_stan.cli import main
from slt_stan.dataset import Dataset
from slt_stan.factors import rotations
from slt_stan.families.densities import factor
from slt_stan.inference import hamiltonian
from tests.helpers import assert_agrees
from tests.oracles import factor as oracle

CLEAR = [[1.0], [0.8], [-0.6]]


@pytest.fixture
def with_chains(monkeypatch):
    """Only small models have exact answers, and those would take populations."""
    monkeypatch.setattr(factor, "CHEAP_DIMENSION", 0)


def assert_exact(found, y, factors, **options):
    assert_agrees(found, *oracle.free_energy(y, factors, **options), mcse_below=0.05)
    assert found.warnings == ()


@pytest.mark.full
@pytest.mark.parametrize(
    ("loadings", "n", "factors", "options"),
    [
        ([[0]] * 3, 200, 1, {"loading_scale": 0.3}),
        (CLEAR, 30, 2, {"blocks": 6}),
    ],
)
def test_chains_give_the_exact_free_energy_of_spare_factors(
    with_chains, loadings, n, factors, options
):
    y = oracle.simulated(loadings, n, seed=1)
    found = slt.free_energy(slt.FactorModel(factors, **oracle.PRIORS), {"y": y}, seed=1)
    assert found.fit.attrs["sampler"] == "hmc"
    assert_exact(found, y, factors, **options)


@pytest.mark.parametrize("seed", range(4))
def test_every_order_of_the_variables_has_the_same_posterior(seed):
    rng = np.random.default_rng(seed)
    y = oracle.simulated(rng.normal(size=(5, 2)), 30, seed)
    model = slt.FactorModel(seed, mean=seed != 2, sd_prior=([1, 2, 3, 4, 5], 0.5))
    numpy_density = model.bind(Dataset({"y": y})).density
    x = numpy_density.starts(1, rng)
    expected, steps = (
        numpy_density.prior(x)[0] + 0.7 * numpy_density.likelihood(x)[0],
        1e-6 * np.eye(x.size),
    )
    differences = []
    for density, forward, back in numpy_density.coordinates(0.7):
        height, score = density(z := forward(x))
        assert back(z) == pytest.approx(x)
        slopes = (density(z + steps)[0] - density(z - steps)[0]) / 2e-6
        assert score[0] == pytest.approx(slopes, rel=1e-4, abs=1e-4)
        volume = np.linalg.slogdet((back(z + steps) - back(z - steps)) / 2e-6)[1]
        differences.append(height - volume - expected)
    # The compression's constant slope is left out of the density.
    below = x.size - 5 * (1 + model.mean) - seed
    assert np.array(differences) == pytest.approx(-below * np.log(0.3), abs=1e-4)


@pytest.mark.full
def test_a_large_model_takes_chains_and_agrees_with_nuts():
    loadings = np.kron(np.eye(2), np.ones((6, 1))) + 0.2
    model, data = slt.FactorModel(2), {"y": oracle.simulated(loadings, 300, seed=1)}
    found = slt.free_energy(model, data, seed=1)
    other = slt.free_energy(model, data, seed=1, method="bridge")
    assert (found.fit.attrs["sampler"], other.fit.attrs["sampler"]) == ("hmc", "nuts")
    assert_agrees(found, other.value, other.mcse, mcse_below=0.05)
    fits = [
        slt.sample(model, data, inv_temp="wbic", seed=1, iter_sampling=500, sampler=sampler)
        for sampler in ("auto", "nuts")
    ]
    assert fits[0].attrs["sampler"] == "hmc"
    assert fits[0]["posterior"]["loadings"].shape == (4, 500, 12, 2)
    ours, theirs = map(slt.wbic, fits)
    assert_agrees(ours, theirs.value, theirs.mcse, mcse_below=2)
    assert ours.warnings == found.warnings == ()


def with_weights(seed, n=12, width=3):
    """A table of rows with gaps and counts, one of them 0; and the same people, a row each."""
    rng = np.random.default_rng(seed)
    y = oracle.simulated(np.resize(CLEAR, (width, 1)), n, seed, gaps=0.25)
    weights = np.r_[0, rng.integers(1, 4, n - 1)]
    return {"y": y, "weights": weights}, y.repeat(weights, axis=0)


def test_gaps_and_weights_give_the_exact_free_energy():
    data, people = with_weights(1, n=20)
    assert_exact(slt.free_energy(slt.FactorModel(1, **oracle.PRIORS), data, seed=1), people, 1)


@pytest.mark.full
@pytest.mark.parametrize("allowed", [9, 0])
def test_chains_give_it_with_or_without_a_guide(with_chains, monkeypatch, allowed):
    """The guide is poor here, so that a fault in its correction would show."""
    monkeypatch.setattr(hamiltonian, "_GUIDE_ERROR", allowed)
    y = oracle.simulated(CLEAR, 60, seed=2, gaps=0.25)
    assert_exact(slt.free_energy(slt.FactorModel(1, **oracle.PRIORS), {"y": y}, seed=1), y, 1)


@pytest.mark.parametrize("seed", range(4))
def test_stan_numpy_and_each_persons_term_agree_with_scipy(seed):
    (data, people), rng = with_weights(seed, width=4), np.random.default_rng(seed)
    posterior = slt.FactorModel(seed, mean=seed != 1).bind(Dataset(data))
    program, numpy_density = posterior.program, posterior.density
    stan = program.choose("stanli").engine.bind(program.source, program.data_at(0.4), 1, 1)
    x = rng.normal(0, 0.7, (3, numpy_density.layout.dimension))
    (total, slope), outputs = numpy_density.likelihood(x), stan.outputs(x)
    assert stan.density(x)[1] == pytest.approx(numpy_density.prior(x)[1] + 0.4 * slope, abs=1e-8)
    assert outputs["total_log_lik"] + program.log_jacobian == pytest.approx(total)
    fitted = posterior.to_variables({name: values[None] for name, values in outputs.items()})
    fitted = {name: variable.values[0] for name, variable in fitted.items()}
    common = fitted.get("loadings", np.zeros((3, 4, 0)))
    covariance = common @ common.mT + np.eye(4) * fitted["noise_sd"][:, None] ** 2
    mean = fitted.get("mean", np.zeros((3, 4)))
    terms = np.column_stack([oracle.log_lik(row[None], mean, covariance) for row in people])
    assert (posterior.observations.n, terms.sum(axis=1)) == (len(people), pytest.approx(total))
    for new_data in (None, Dataset(data), Dataset({"y": people})):
        assert np.hstack(list(posterior.compute_terms(fitted, 0, new_data))) == pytest.approx(terms)


def test_the_maximum_with_gaps_is_that_of_a_general_optimiser():
    data, people = with_weights(3, n=40, width=4)

    def loss(x):
        covariance = np.outer(x[4:8], x[4:8]) + np.diag(x[8:] ** 2)
        return -oracle.log_lik(people, x[None, :4], covariance[None])[0]

    best = optimize.minimize(loss, np.r_[np.zeros(4), 1, 1, -1, 1, np.ones(4)])
    model, rng = slt.FactorModel(1), np.random.default_rng(1)
    assert model.maximum_log_lik(Dataset(data), 1) == pytest.approx(-best.fun, abs=1e-3)
    assert (np.isnan(model.replica(Dataset(data), 1, rng)["y"]) == np.isnan(people)).all()
    apart = np.nansum(stats.norm.logpdf(people, np.nanmean(people, 0), np.nanstd(people, 0)))
    assert slt.FactorModel(0).maximum_log_lik(Dataset(data), 1) == pytest.approx(apart)


@pytest.mark.full
def test_a_saved_fit_keeps_its_gaps_and_weights(tmp_path):
    data, people = with_weights(1, n=20)
    options = {"seed": 1, "iter_sampling": 500, "pointwise": False}
    slt.sample(slt.FactorModel(1), data, **options).to_netcdf(tmp_path / "fit.nc")
    ours = slt.waic(xr.open_datatree(tmp_path / "fit.nc").load())
    theirs = slt.waic(slt.sample(slt.FactorModel(1), {"y": people}, **options))
    assert len(ours.terms) == len(people)
    assert_agrees(ours, theirs.value, theirs.mcse, mcse_below=0.5)


@pytest.mark.parametrize(
    ("rows", "columns", "weights", "message"),
    [
        (3, slice(None), 1, "row 3 .* no value at all"),
        (slice(None), 1, 1, "column 1 has no value at all"),
        (slice(1, None), 2, 1, "column 2 is constant"),
        (0, 0, 1.5, "Sampling weights cannot"),
    ],
)
def test_data_that_say_nothing_are_refused(rows, columns, weights, message):
    y = oracle.simulated(CLEAR, 30, seed=1)
    y[rows, columns] = np.nan
    with pytest.raises(slt.InputError, match=message):
        slt.free_energy(slt.FactorModel(1), {"y": y, "weights": np.full(30, weights)})


TRUE = (
    np.array(
        [[8, 7, 6, 5, 2, 0, 3, 1, 3], [1, 3, -1, 4, 7, 6, -6, 2, 0], [2, 0, 3, 1, 1, 3, 0, 7, 5]]
    ).T
    / 10
)
# From R 4.5.3, in thousandths: factanal on TRUE's correlations, then varimax and promax. The
# second factor's sign is changed, so that its loadings add up to more than 0.
IN_R = {
    "varimax": [
        [779, 747, 530, 566, 344, 108, 154, 76, 244],
        [-59, 138, -200, 289, 646, 611, -648, 239, -18],
        [282, 58, 373, 127, 71, 254, 77, 691, 529],
    ],
    "promax": [
        [803, 814, 507, 574, 303, -15, 216, -147, 117],
        [-93, 124, -239, 272, 638, 592, -660, 182, -65],
        [62, -173, 241, -32, -10, 271, 16, 762, 517],
    ],
}
CORRELATIONS_IN_R = [0.118, 0.523, 0.101]
UNIQUENESS = 1 - (TRUE**2).sum(axis=1)


@pytest.fixture(scope="module")
def precise_fit():
    """Of a million people, in unlike units, whose correlations are exactly those of TRUE."""
    white = np.linalg.qr(np.c_[np.ones(50), np.random.default_rng(1).normal(size=(50, 9))]).Q[:, 1:]
    y = white @ np.linalg.cholesky(TRUE @ TRUE.T + np.diag(UNIQUENESS)).T * np.arange(1, 10) + 5
    data = {"y": pd.DataFrame(y, columns=[*"abcdefghi"]), "weights": np.full(50, 20_000)}
    return slt.sample(slt.FactorModel(3), data, seed=1, iter_sampling=200)


@pytest.mark.parametrize("rotation", IN_R)
def test_loadings_are_those_of_factanal(precise_fit, rotation):
    found = slt.loadings(precise_fit, rotation)
    assert found.matrix.to_numpy() == pytest.approx(np.transpose(IN_R[rotation]) / 1000, abs=0.002)
    assert [*found.matrix.index] == [*"abcdefghi"]
    assert found.uniqueness["mean"].to_numpy() == pytest.approx(UNIQUENESS, abs=0.002)
    assert found.explained["mean"].sum() == pytest.approx(1 - found.uniqueness["mean"].mean())
    expected = CORRELATIONS_IN_R * (rotation == "promax")
    assert found.correlation["mean"].to_numpy() == pytest.approx(expected, abs=0.002)
    assert (found.summary["95%"] - found.summary["5%"]).between(0.001, 0.01).all()
    assert f"rotated by {rotation}" in repr(found) and "<table" in found._repr_html_()
    widths = [bar.get_width() for bar in slt.plots.loadings(found).containers[0]]
    assert sorted(widths) == pytest.approx(sorted(found.matrix[1]))
    pyplot.close("all")


@pytest.mark.parametrize("factors", [1, 2, 3, 5])
def test_varimax_forgets_the_rotation_that_it_is_given(factors):
    rng = np.random.default_rng(factors)
    simple = np.kron(np.eye(factors), np.ones((3, 1))) + rng.normal(0, 0.2, (3 * factors, factors))
    turned = simple @ np.linalg.qr(rng.normal(size=(6, factors, factors))).Q
    aim = rotations.best_varimax(simple)
    found = rotations.labelled_like(rotations.varimax(turned), aim)
    assert found == pytest.approx(np.broadcast_to(aim, found.shape), abs=1e-4)
    assert aim @ aim.T == pytest.approx(simple @ simple.T)


def test_loadings_refuses_what_has_none(precise_fit):
    y, short = {"y": oracle.simulated(CLEAR, 30, seed=1)}, {"seed": 1, "iter_sampling": 20}
    for fit, rotation, message in [
        (precise_fit, "oblimin", "rotation"),
        (slt.sample(slt.FactorModel(0), y, **short), "varimax", "no factors"),
        (slt.sample(slt.FactorModel(1), y, inv_temp=0.5, **short), "varimax", "blurred"),
        (
            slt.from_log_lik(np.random.default_rng(1).normal(size=(2, 50, 3)), inv_temp=1),
            "varimax",
            "of FactorModel",
        ),
    ]:
        with pytest.raises(slt.InputError, match=message):
            slt.loadings(fit, rotation)


@pytest.mark.full
@pytest.mark.parametrize("command", ["choose-size", "select"])
def test_the_command_takes_gaps_and_weights_and_writes_loadings(command, tmp_path, capsys):
    data, people = with_weights(1, n=60)
    table = pd.DataFrame(data["y"], columns=["=a", "b", "c"]).assign(count=data["weights"])
    table.to_csv(tmp_path / "in.csv", index=False)
    flags = "--y =a b c --weights count --sizes 1 --seed 1 --rotation promax --loadings"
    files = [str(tmp_path / "out.csv"), "--plot", str(tmp_path / "out.png")]
    assert main([command, "factor", str(tmp_path / "in.csv"), *flags.split(), *files]) == 0
    printed = capsys.readouterr().out
    assert f"{len(people)} observations" in printed and "standardised loadings" in printed
    written = pd.read_csv(tmp_path / "out.csv", index_col="variable")
    assert [*written.index] == ["'=a", "b", "c"]
    covariance = slt.FactorModel(1)._maximise(Dataset({"y": people}), 1).covariance
    correlation = covariance[0, 1] / np.sqrt(covariance[0, 0] * covariance[1, 1])
    assert written["mean"][:2].prod() == pytest.approx(correlation, abs=0.05)
    assert (tmp_path / "out.png").stat().st_size


@pytest.mark.full
def test_the_compiled_program_has_the_interpreters_density():
    y = oracle.simulated([[1.0], [0.8], [-0.6]], 40, 5, gaps=0.2)
    program = slt.FactorModel(2).bind(Dataset({"y": y})).program
    ours, theirs = (
        program.choose(name).engine.bind(program.source, program.data_at(0.4), 1, 1)
        for name in ("stanli", "cmdstan")
    )
    x = np.random.default_rng(1).normal(0, 0.5, (5, ours.dimension()))
    assert theirs.density(x).gradient == pytest.approx(ours.density(x).gradient, abs=1e-7)
