"""The free energy from posterior draws, the prior's constant, and fractions."""

import json
import pickle

import numpy as np
import pytest
import xarray as xr
from scipy import special, stats

import slt_stan as slt
from slt_stan.cli import main
from slt_stan.core.bridge import bridge
from slt_stan.dataset import Dataset
from slt_stan.engines.cmdstan import compiler, toolchain
from slt_stan.engines.options import Options
from slt_stan.engines.source import Source
from slt_stan.inference.bridge import estimate_roughly
from tests.cases import X, Y
from tests.helpers import PROGRAMS, assert_agrees
from tests.oracles import conjugate, modes

DATA, _ = conjugate.simulate(30, seed=1)
EXACT = conjugate.Regression(DATA)


def bare(fit):
    """As another sampler would give it, with no log density."""
    return xr.DataTree.from_dict({"posterior": fit["posterior"].to_dataset()})


@pytest.fixture(scope="module")
def fit(regression):
    return slt.sample(regression, DATA, seed=1, iter_sampling=1000)


def test_from_our_own_fit_and_from_bare_draws(regression, fit, tmp_path):
    for draws in (fit, bare(fit)):
        found = slt.free_energy(regression, DATA, fit=draws, seed=1)
        assert (found.method, found.warnings) == ("bridge", ())
        assert_agrees(found, EXACT.free_energy(), mcse_below=0.02)
    imported = slt.from_draws(regression, DATA, bare(fit))
    assert slt.waic(imported).value == pytest.approx(slt.waic(fit).value)
    found.save(tmp_path / "result.nc")
    opened = slt.open_ladder(tmp_path / "result.nc")
    assert (opened.free_energy(), opened.has_rungs) == (found, False)
    assert_agrees(opened.wbic(), EXACT.wbic(), mcse_below=0.3)


@pytest.mark.full
def test_from_cmdstanpy_its_files_and_the_command(regression, tmp_path, capsys):
    import cmdstanpy

    cmdstanpy.set_cmdstan_path(str(toolchain.require().path))
    original = compiler.executable(Source("regression", regression.settings()["source"]))
    run = cmdstanpy.CmdStanModel(exe_file=original).sample(
        DATA, seed=1, output_dir=tmp_path / "out", save_warmup=True, sig_figs=6, show_progress=False
    )
    files = sorted(map(str, (tmp_path / "out").glob("*.csv")))
    forms = (run, files, tmp_path / "out")
    found = [slt.free_energy(regression, DATA, fit=draws, seed=1) for draws in forms]
    assert [each.value for each in found] == pytest.approx([found[0].value] * 3, abs=1e-6)
    assert_agrees(found[0], EXACT.free_energy(), mcse_below=0.02)
    with pytest.raises(slt.InputError, match="another program, prior or data"):
        slt.from_draws(regression, DATA | {"rate": 1.5}, run)
    (tmp_path / "d.json").write_text(json.dumps(DATA, default=list))
    words = ["fit", PROGRAMS / "regression.stan", "--data", tmp_path / "d.json", "--observed", "y"]
    capsys.readouterr()
    assert main([*map(str, words), "--seed=1", "--json", "--draws", *files]) == 0
    assert json.loads(capsys.readouterr().out)["free_energy"] == pytest.approx(found[0].value)


def test_draws_that_are_not_this_posteriors_are_refused(regression, fit):
    hot = slt.sample(regression, DATA, inv_temp=0.5, seed=1, iter_sampling=1000)
    with_lp = bare(hot)
    with_lp["sample_stats"] = hot["sample_stats"].to_dataset()[["lp"]]
    shifted = DATA | {"y": DATA["y"] + 0.1}
    for draws, data, complaint in [
        (hot, DATA, "inverse temperature 0.5"),
        (with_lp, DATA, "inverse temperature 0.5"),
        (bare(hot), DATA, "too wide or too narrow"),
        (fit, shifted, "other observed values"),
        (bare(fit), shifted, "off centre"),
        (fit, DATA | {"x": DATA["x"] * 1.01}, "another program, prior or data"),
        (fit, DATA | {"shape": 3.1}, "another program, prior or data|another shape"),
        (fit.isel(draw=slice(30), missing_dims="ignore"), DATA, "too few"),
        (fit["posterior"].to_dataset().drop_vars("tau"), DATA, "no parameter tau"),
        (np.zeros((4, 100)), DATA, "draws must be"),
    ]:
        with pytest.raises(slt.InputError, match=complaint):
            slt.free_energy(regression, data, fit=draws)


def test_draws_of_one_mode_carry_a_warning():
    case = modes.two_modes(3, ratio=1)
    model = slt.StanModel(PROGRAMS / "two_modes.stan", observed="y")
    inits = {"theta": case.data["y"]}
    fit = slt.sample(model, case.data, seed=1, sampler="nuts", iter_sampling=500, inits=inits)
    assert "never visit" in slt.free_energy(model, case.data, fit=fit, seed=1).warnings[0]


@pytest.mark.parametrize(
    ("model", "truth"),
    [
        (slt.NormalMixture(2), slt.truths.NormalMixtureTruth([0.4, 0.6], [-3, 3])),
        (slt.FactorModel(1), slt.truths.FactorModelTruth([[1.5], [1.0], [-1.2]])),
        (slt.ReducedRank(1), slt.truths.ReducedRankTruth.random(2, 2, 1, seed=1)),
        (slt.ExpNetwork(), slt.truths.ExpNetworkTruth()),
    ],
    ids=lambda thing: type(thing).__name__,
)
def test_a_familys_fit_is_read_back(model, truth):
    data, _ = truth.simulate(40, seed=1)
    fit = slt.sample(model, data, seed=1, iter_sampling=500)
    again = slt.from_draws(model, data, fit, engine="stanli")
    assert slt.waic(again).value == pytest.approx(slt.waic(fit).value)
    if isinstance(model, slt.NormalMixture):  # whichever labellings its chains took
        other = slt.free_energy(model, data, seed=1)
        assert_agrees(
            slt.free_energy(model, data, fit=fit, seed=1), other.value, other.mcse, mcse_below=0.05
        )


@pytest.mark.parametrize("centred", [pytest.param(0, marks=pytest.mark.full), 1])
def test_a_large_model_is_bridged(centred):
    case = modes.groups(80, centred)
    found = slt.free_energy(
        slt.StanModel(PROGRAMS / "groups.stan", observed="y"), case.data, method="bridge", seed=1
    )
    assert (found.method, found.warnings) == ("bridge", ())
    assert_agrees(found, case.free_energy, mcse_below=0.05)
    assert found.fit["posterior"]["z"].shape[2] == 80


@pytest.mark.parametrize(
    ("parameters", "model", "is_known"),
    [
        ("real<lower=0> a; vector[3] b;", "a ~ normal(1, 2); b ~ student_t(4, 0, 1 + a);", True),
        ("real<lower=1, upper=3> a; real<lower=0, upper=4> b;", "a ~ gamma(2, 1);", True),
        (
            "real<lower=0> a;",
            "target += student_t_lpdf(a | 3, 0, 2) - student_t_lccdf(0 | 3, 0, 2);",
            True,
        ),
        ("simplex[4] a; array[2] simplex[3] b;", "a ~ dirichlet([2, 1, 3, 1]');", True),
        ("ordered[3] a; positive_ordered[2] b;", "a ~ normal(0, 2); b ~ normal(1, 1);", True),
        ("cholesky_factor_corr[3] a;", "a ~ lkj_corr_cholesky(2);", True),
        ("cholesky_factor_corr[4] a;", "a ~ lkj_corr_cholesky(1);", True),
        ("corr_matrix[3] a;", "a ~ lkj_corr(3);", True),
        ("cov_matrix[2] a;", "a ~ inv_wishart(6, identity_matrix(2));", True),
        ("cov_matrix[2] a;", "a ~ wishart(6, identity_matrix(2));", True),
        ("real<lower=1> a; real<lower=2> b;", "a ~ pareto(1, 1.5); b ~ pareto(1, 3);", True),
        ("matrix<upper=1>[2, 3] a;", "for (i in 1:2) a[i] ~ normal(i, 1);", True),
        (
            "real<offset=2, multiplier=3> a; vector[2] b;",
            "a ~ logistic(0, 1); b ~ multi_normal([a, 0]', identity_matrix(2));",
            True,
        ),
        ("real a;", "a ~ normal(0, 1); a ~ normal(1, 1);", False),
        ("real a;", "a ~ normal([0, 1], 1);", False),
        ("real a; real<lower=0> b;", "a ~ normal(0, 1); b ~ normal(a, 1);", False),
        ("real a; real b;", "a ~ normal(b / 2, 1); b ~ normal(a / 3, 1);", False),
        ("ordered[2] a;", "a ~ normal([0, 1], 1);", False),
    ],
)
def test_the_priors_constant_is_read_only_where_it_is_right(program, parameters, model, is_known):
    text = f"data {{ real y; }} parameters {{ {parameters} }} model {{ {model} y ~ normal(0, 1); }}"
    posterior = program(text).bind(Dataset({"y": 1}))
    target = posterior.make_stan_target(posterior.program.choose("stanli").engine, Options(), 1)
    exact = target.log_prior_constant()
    assert (exact is not None) == is_known
    if is_known:
        rng = np.random.default_rng(1)
        found = estimate_roughly(target.prior, target.prior_draws(4, 1000, rng), rng)
        assert_agrees(slt.Estimate(found.log_constant, found.mcse), exact, mcse_below=0.03)


def test_many_skewed_parameters_are_bridged(program):
    model = program(
        """data { int N; array[N] int y; } parameters { vector<lower=0>[N] rate; }
        model { rate ~ gamma(0.5, 1); y ~ poisson(rate); }"""
    )
    y = np.random.default_rng(1).poisson(0.5, 150)
    found = slt.free_energy(model, {"N": 150, "y": y}, seed=1)
    assert found.warnings == ()
    assert_agrees(found, -stats.nbinom.logpmf(y, 0.5, 0.5).sum(), mcse_below=0.03)


FLAT = """data { int N; vector[N] y; } parameters { real mu; real<lower=0> sigma; }
    model { y ~ normal(mu, sigma); }"""


@pytest.mark.parametrize("method", ["auto", "ladder"])
def test_a_fraction_allows_flat_priors(program, method):
    def log_z(b):
        shape = (20 * b - 2) / 2
        return (
            -10 * b * np.log(2 * np.pi)
            - 0.5 * np.log(b)
            + special.gammaln(shape)
            - shape * np.log(10 * b * Y.var())
        )

    model, data = program(FLAT), {"N": 20, "y": Y}
    with pytest.raises(slt.InputError, match="fraction="):
        slt.free_energy(model, data)
    found = slt.free_energy(model, data, fraction=0.4, method=method, seed=1)
    assert_agrees(found, log_z(0.4) - log_z(1), mcse_below=0.05)
    assert "fractional free energy (b = 0.4)" in repr(found)
    other = slt.free_energy(model, data, fraction=0.5, seed=1)
    with pytest.raises(slt.InputError, match="same fraction"):
        slt.compare({1: found, 2: other})
    assert "Fractional Bayes factor" in repr(slt.compare({1: found, 2: found}))


def test_too_small_a_fraction_is_refused(program):
    with pytest.raises(slt.InputError, match="Raise fraction"):
        slt.free_energy(program(FLAT), {"N": 20, "y": Y}, fraction=0.02, seed=1, iter_sampling=100)


@pytest.mark.parametrize(("fraction", "is_proper"), [(3 / 20, False), (0.1, False), (0.3, True)])
def test_a_fraction_must_outweigh_every_flat_prior(program, fraction, is_proper):
    model = program(
        """data { int N; vector[N] x; vector[N] y; } parameters { vector[2] b; real<lower=0> s; }
        model { y ~ normal(b[1] + b[2] * x, s); }"""
    )
    data, design = {"N": 20, "x": X, "y": Y}, np.column_stack([np.ones(20), X])

    def log_z(b):
        shape, squares = (20 * b - 3) / 2, np.linalg.lstsq(design, Y)[1][0]
        return (
            special.gammaln(shape)
            - shape * np.log(b * squares / 2)
            - np.log(b * (2 * np.pi) ** (10 * b))
        )

    if is_proper:
        found = slt.free_energy(model, data, fraction=fraction, seed=1)
        return assert_agrees(found, log_z(fraction) - log_z(1), mcse_below=0.05)
    for method in ("auto", "ladder"):
        with pytest.raises(slt.InputError, match=r"more than 0\.15\. Raise fraction"):
            slt.free_energy(model, data, fraction=fraction, method=method, seed=1)


@pytest.mark.parametrize("method", ["auto", "population", "bridge", "ladder"])
def test_a_first_run_that_would_not_fit_in_memory_is_refused(regression, method, no_compile):
    with pytest.raises(slt.InputError, match="Lower iter_sampling"):
        slt.free_energy(regression, DATA, method=method, iter_sampling=10**8)


def test_the_error_of_four_chains_is_their_scatter():
    rng = np.random.default_rng(1)
    runs = [bridge(rng.normal(0.5, 1, (4, 100)), rng.normal(-0.5, 1, 4000)) for _ in range(150)]
    spread = np.std([run.log_constant for run in runs])
    assert np.mean([run.mcse for run in runs]) == pytest.approx(spread, rel=0.15)


MEAN = """data { int N; vector[N] y; real s; } parameters { real mu; }
    model { mu ~ normal(0, s); y ~ normal(mu, 1); }"""


def mean_evidence(y, s):
    return -stats.multivariate_normal.logpdf(y, cov=np.eye(len(y)) + s**2)


def test_prior_sensitivity_against_closed_forms(program):
    data = {"N": 20, "y": Y, "s": 2}
    results = {
        "mean": slt.free_energy(program(MEAN), data, seed=1),
        "null": slt.free_energy(
            program("data { int N; vector[N] y; } model { y ~ normal(1.5, 1); }"), data, seed=1
        ),
    }
    table = slt.prior_sensitivity(results, scales=[0.5, 4], data={"s": [0.05, 10]})
    rows = table[table["model"] == "mean"]
    for row, s in zip(rows.itertuples(), [1, 8, 0.05, 10], strict=True):
        assert_agrees(
            slt.Estimate(row.free_energy, row.free_energy_mcse),
            mean_evidence(Y, s),
            mcse_below=0.05,
        )
        factor = -stats.norm.logpdf(Y, 1.5).sum() - mean_evidence(Y, s)
        assert_agrees(slt.Estimate(row.log_bayes_factor, row.log_bayes_factor_mcse), factor)
    assert not rows["refitted"].any()
    assert "`s` matters most" in repr(table)
    scaled, _ = slt.plots.sensitivity(table)
    assert list(scaled.lines[0].get_xdata()) == [0.5, 1, 4]
    with pytest.raises(slt.InputError, match="'sd' is not in the data"):
        slt.prior_sensitivity(results, data={"sd": [1]})
    slight = slt.prior_sensitivity(results, scales=np.linspace(0.9, 1.1, 20))
    assert "stays the best under every change" in slight.conclusion()
    assert not slight[slight["model"] == slight.attrs["best"]]["log_bayes_factor"].any()


def test_scaling_a_prior_that_others_depend_on(regression, fit):
    result = slt.free_energy(regression, DATA, fit=fit, seed=1)
    (row,) = slt.prior_sensitivity(result, priors="tau", scales=[2]).itertuples()
    exact = conjugate.Regression(DATA | {"shape": 3 / 4, "rate": 1 / 4}).free_energy()
    assert_agrees(slt.Estimate(row.free_energy, row.free_energy_mcse), exact, mcse_below=0.03)


def test_free_energies_are_ranked_as_such_and_wbic_warns_of_its_bias(program):
    y = np.random.default_rng(0).normal(size=50)
    y += 0.45 - y.mean()
    models = dict.fromkeys(["narrow", "wide_1"], program(MEAN))
    data = {name: {"N": 50, "y": y, "s": s} for name, s in zip(models, (0.1, 1000), strict=True)}
    results = {name: slt.free_energy(models[name], data[name], seed=1) for name in models}
    assert slt.compare(results, criterion="wbic").index[-1] == "narrow"
    table = slt.compare(results)
    gap = mean_evidence(y, 1000) - mean_evidence(y, 0.1)
    assert table.index[0] == table["wbic"].idxmax() == "narrow"
    assert {"wbic_mcse", "rlct", "rlct_mcse", "delta", "too_close"} <= set(table)
    assert_agrees(slt.Estimate(*table.loc["wide_1", ["delta", "delta_mcse"]]), gap, mcse_below=0.02)
    assert f"Bayes factor of narrow over wide_1: {np.exp(table['delta'].iloc[1]):.3g} " in repr(
        table
    )
    assert r"| wide\_1 | " in table.to_markdown()
    assert r"wide\_1 & " in table.to_latex()
    by_wbic = slt.select(models, data, criterion="wbic", seed=1)
    assert 'criterion="free_energy"' in by_wbic["warnings"].iloc[0]
    data["wide_1"]["s"] = 0.4
    assert "bias" not in repr(slt.select(models, data, criterion="wbic", seed=1))


@pytest.mark.parametrize("depth", [1e3, 1e30, 1e200])
def test_chains_that_are_stuck_far_below_the_rest_leave_the_proposal_to_decide(depth):
    rng = np.random.default_rng(1)
    own = rng.normal(size=(4, 200)) - depth * (np.arange(4) > 0)[:, None]
    found = bridge(own, rng.normal(size=2000) - depth * rng.integers(2, size=2000))
    assert abs(found.log_constant - (0.5 - np.log(2))) < 4 * found.mcse < 0.4


def test_a_short_run_still_gives_a_whole_posterior(regression):
    """This proposal fits so closely that the estimate needs a quarter of the draws."""
    found = slt.free_energy(regression, DATA, seed=1)
    copy = pickle.loads(pickle.dumps(found))
    assert found.fit["posterior"].sizes["draw"] == found.fit["sample_stats"].sizes["draw"] == 1000
    assert copy.fit["posterior"].equals(found.fit["posterior"])
    assert_agrees(slt.waic(found.fit), EXACT.waic(), mcse_below=0.1)
