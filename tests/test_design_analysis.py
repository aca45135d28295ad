"""Design analyses, and studies whose truth is the user's own model."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import slt_stan as slt
from slt_stan import cli
from slt_stan.doubts import Code, Doubt
from slt_stan.posterior.base import bind
from slt_stan.program import faithful
from slt_stan.selection import common_measure
from slt_stan.studies import calibration
from slt_stan.studies.design import Design, make_data_stream
from slt_stan.studies.design_result import DesignAnalysis
from slt_stan.studies.model_truths import PriorTruth, as_template
from tests.oracles import design as oracle

pytestmark = pytest.mark.usefixtures("interpreted")

DATA = oracle.make_data(20)


@pytest.fixture(scope="module")
def models():
    line = slt.StanModel(oracle.PROGRAM, observed="y")
    return {"null": line.given("b == 0"), "slope": line}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("design")


@pytest.fixture(scope="module")
def analysis(models, folder):
    return slt.design_analysis(models, DATA, replicates=4, seed=1, folder=folder, workers=1)


def compute_z(y):
    return y @ DATA["x"] / np.linalg.norm(DATA["x"])


def test_each_bayes_factor_is_the_exact_one_of_its_data_set(models, analysis):
    rows = analysis.replicates.query("truth == 'null'")
    assert list(analysis.replicates["model"]) == ["null", "slope"] * 8
    truth = PriorTruth(models["null"], as_template(DATA))
    for replicate, pair in rows.groupby("replicate"):
        y = truth.simulate(20, make_data_stream(analysis.seed, 20, replicate))["y"]
        exact = oracle.compute_log_bayes_factor(DATA, compute_z(y))
        error = np.hypot(*pair["free_energy_mcse"])
        assert special.logit(pair["probability"].iloc[1]) == pytest.approx(exact, abs=4.5 * error)
    assert analysis.is_calibrated and not analysis.warnings


def test_it_resumes_and_checks_each_program_only_once(models, analysis, folder, monkeypatch):
    jobs, checks, perform, route = [], [], Design.perform, faithful.route
    monkeypatch.setattr(Design, "perform", lambda *given: jobs.append(1) or perform(*given))
    monkeypatch.setattr(faithful, "route", lambda *given: checks.append(1) or route(*given))
    longer = slt.design_analysis(models, DATA, replicates=6, folder=folder, workers=1)
    assert len(jobs) == 8 and len(checks) <= 4
    assert (
        longer.replicates.query("replicate < 4").reset_index(drop=True).equals(analysis.replicates)
    )


def with_exact_bayes_factors(models, replicates, bias=0.0):
    """An analysis of our own simulated data sets, with no fits."""
    rows = []
    for truth, model in models.items():
        tree = slt.prior_predictive(model, DATA, draws=replicates, seed=len(truth))
        logs = oracle.compute_log_bayes_factor(
            DATA, compute_z(tree["prior_predictive"]["y"].values[0])
        )
        for replicate, log in enumerate(logs - bias):
            rows.append((truth, 20, replicate, "null", 0, special.expit(-log)))
            rows.append((truth, 20, replicate, "slope", -log, special.expit(log)))
    columns = ["truth", "n", "replicate", "model", "free_energy", "probability"]
    return DesignAnalysis(pd.DataFrame(rows, columns=columns).assign(warnings="", error=""), 0)


def test_the_power_is_the_closed_form(models):
    found = with_exact_bayes_factors(models, 2000)
    for (truth, _), shares in found.table.iterrows():
        for k in (3, 10):
            exact = (
                oracle.compute_power(DATA, truth, k),
                1 - oracle.compute_power(DATA, truth, 1 / k),
            )
            for share, wanted in zip(
                shares[[f"bf_over_{k}", f"misleading_over_{k}"]], exact, strict=True
            ):
                assert share == pytest.approx(wanted, abs=4 * np.sqrt(wanted * (1 - wanted) / 2000))
    near = found.calibration.loc["the truth is the favourite, at 0.7 to 0.9"]
    assert found.is_calibrated and abs(near["z"]) < 4 and near["se"] < 0.02
    axes = slt.plots.design(found)
    factors, shares = axes[1].lines[0].get_data()
    assert np.interp(3, factors, shares) == pytest.approx(
        found.table["bf_over_3"].iloc[1], abs=0.01
    )


def test_a_planted_bias_is_found(models):
    found = with_exact_bayes_factors(models, 200, bias=0.5)
    assert found.is_calibrated is False and "do not come true" in found.warnings[0]


@pytest.mark.parametrize("spread", [1.01, 2, 1000])
def test_right_probabilities_seldom_fail_whatever_the_evidence(spread):
    rng, truths, alarms = np.random.default_rng(1), np.repeat([0, 1, 2], 30), 0
    spreads = np.array([1, spread, spread**2])
    for _ in range(100):
        logs = stats.norm.logpdf(rng.normal(0, spreads[truths])[:, None], 0, spreads)
        probabilities = special.softmax(logs, axis=1)
        probabilities[logs[:, 0] > -0.92] = np.nan  # fits may fail, by the data
        table = calibration.check(calibration.Outcomes(probabilities, truths, 0 * truths), [*"abc"])
        alarms += table["z"].abs().max() > calibration.find_limit(table)
    assert alarms <= 4


def test_sizes_and_a_missing_jacobian():
    text = """data {{ int N; vector<lower=0>[N] y; }} parameters {{ real m; }}
        model {{ m ~ normal(0, 1); {}(m, 1); }}"""
    forms = {"plain": "y ~ lognormal", "logs": "log(y) ~ normal"}
    same = {name: slt.StanModel(text.format(form), observed="y") for name, form in forms.items()}
    found = slt.design_analysis(same, lambda n, rng: {"N": n}, sizes=[3, 9], replicates=1, seed=1)
    assert list(found.table.index) == [("plain", 3), ("plain", 9), ("logs", 3), ("logs", 9)]
    assert found.bayes_factors["log_bayes_factor"].abs().max() < 0.2


def test_families_are_weighed_and_a_prior_from_the_data_is_not_tested():
    y = np.random.default_rng(1).poisson(4, 30)
    sizes = {k: slt.PoissonMixture(k) for k in (1, 2)}
    found = slt.design_analysis(sizes, {"y": y}, replicates=1, seed=1)
    assert found.replicates["probability"].sum() == pytest.approx(2)
    assert found.is_calibrated is None and "built from the observed values" in repr(found)


def test_bad_requests_are_refused_before_any_fit(models, no_compile):
    flat = slt.StanModel(oracle.PROGRAM.replace("a ~ normal(0, 1);", ""), observed="y")
    for given, options, message in [
        ({"one": models["null"]}, {}, "at least two models"),
        (models, {"sizes": [10]}, "function for data"),
        (models | {"flat": flat}, {}, "prior of a is improper"),
    ]:
        with pytest.raises(slt.InputError, match=message):
            slt.design_analysis(given, DATA, **options)


def test_the_command(tmp_path, capsys):
    (tmp_path / "line.stan").write_text(oracle.PROGRAM)
    (tmp_path / "data.json").write_text(json.dumps({"N": 20, "x": DATA["x"].tolist()}))
    files = [str(tmp_path / name) for name in ("line.stan", "data.json", "plot.jpg")]
    flags = ["--data", files[1], "--observed", "y", "--given", "b == 0", "--plot", files[2]]
    assert cli.main(["design", files[0], *flags, "--replicates", "1", "--seed", "1", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert [row["truth"] for row in printed["table"]] == ["line", "b == 0"]
    assert len(printed["replicates"]) == 4 and (tmp_path / "plot.jpg").stat().st_size


@pytest.mark.full
def test_dask_gives_the_same_rows(models, analysis):
    from dask.distributed import Client

    with Client(n_workers=2, threads_per_worker=1, dashboard_address=None) as client:
        found = slt.design_analysis(models, DATA, replicates=4, seed=1, client=client)
    assert found.replicates.equals(analysis.replicates)


POLYNOMIAL = """
data { int N; int H; vector[N] x; vector[N] y; }
parameters { vector[H] b; }
model {
  vector[N] mean = rep_vector(0, N);
  for (h in 1:H) mean += b[h] * x ^ h;
  b ~ normal(0, 10); y ~ normal(mean, 1);
}
"""


def make_inputs(n, rng):
    return {"N": n, "H": 1, "x": rng.normal(size=n)}


def test_a_truth_from_a_model_has_its_log_density():
    truth = slt.truths.from_model(slt.StanModel(POLYNOMIAL, observed="y"), make_inputs, {"b": [2]})
    data, log_lik = truth.simulate(500, 1)
    assert log_lik == pytest.approx(stats.norm.logpdf(data["y"], 2 * data["x"]))
    assert stats.kstest(data["y"] - 2 * data["x"], "norm").pvalue > 1e-4


def test_a_study_of_ones_own_models_gives_the_exact_errors():
    model = slt.StanModel(POLYNOMIAL, observed="y")
    truth = slt.truths.from_model(model, make_inputs, {"b": [2]})

    def exact(fit, simulation):
        data, size = simulation.data, fit["posterior"]["b"].shape[-1]
        x = data["x"][:, None] ** np.arange(1, size + 1)
        covariance = np.linalg.inv(x.T @ x + np.eye(size) / 100)
        mean, variance = x @ covariance @ x.T @ data["y"], np.vecdot(x @ covariance, x)
        return np.mean(simulation.true_log_lik - stats.norm.logpdf(data["y"], mean) + variance / 2)

    rows = slt.study(
        {h: model.with_data(H=h) for h in (1, 3)},
        truth,
        sizes=40,
        replicates=1,
        quantities=["training_errors", "generalization_errors", exact],
        test_size=50,
        seed=1,
    ).set_index(["quantity", "model"])
    assert (rows["error"] == "").all()
    gibbs, wanted = rows.loc["gibbs_training"], rows.loc["exact", "value"]
    assert ((gibbs["value"] - wanted).abs() < 4.5 * gibbs["mcse"]).all() and wanted[1] != wanted[3]


def test_a_models_own_data_hold_under_hypotheses_and_in_its_fits():
    model = slt.StanModel(POLYNOMIAL, observed="y")
    data = {"N": 3, "H": 1, "x": [1, 2, 3], "y": [1, 4, 9]}
    assert (
        bind(model.given("b[1] == 0").with_data(H=3).given("b[2] == 0"), data).program.data["H"]
        == 3
    )
    fit = slt.sample(model.with_data(H=2), data, seed=1, iter_sampling=200)
    assert slt.posterior_predictive(fit, data, seed=1)["posterior"]["b"].shape[-1] == 2
    with pytest.raises(slt.InputError, match="can set N, H, x, but not 'y'"):
        model.with_data(y=[1])


@pytest.mark.parametrize(
    ("parameters", "n", "message"),
    [
        ({"a": 0, "b": 0}, 20, "no 's'"),
        ({"a": [0, 1], "b": 0, "s": 1}, 20, r"a has the shape \(2,\)"),
        ({"a": 0, "b": 0, "s": 1, "N": 5}, 20, "'N' is no parameter"),
        ({"a": 0, "b": 0, "s": -1}, 20, "break a constraint"),
        ({"a": 0, "b": 0, "s": 1}, 30, "have 20 observations, and 30"),
    ],
)
def test_an_unfit_truth_is_refused(parameters, n, message):
    model = slt.StanModel(oracle.WITH_UNKNOWN_NOISE, observed="y")
    with pytest.raises(slt.InputError, match=message):
        slt.truths.from_model(model, DATA, parameters).simulate(n, 1)


def test_a_truth_may_not_contradict_its_hypothesis(models):
    assert slt.truths.from_model(models["null"], DATA, {"a": 1, "b": 0}).simulate(20, 1)
    with pytest.raises(slt.InputError, match="holds b at 0, and no other"):
        slt.truths.from_model(models["null"], DATA, {"a": 1, "b": 2}).simulate(20, 1)


MIXED = {"weight": [0.5, 0.5], "mean": [[0], [9]]}


@pytest.mark.parametrize(
    ("model", "parameters", "message"),
    [
        (slt.FactorModel(0), {"mean": [0], "noise": [1]}, "no 'noise'"),
        (slt.FactorModel(0), {"noise_sd": [1]}, "needs 'mean'"),
        (slt.NormalMixture(2), MIXED, "needs 'noise_sd'"),
        (slt.NormalMixture(2), MIXED | {"variance_scale": [9]}, "'variance_scale' would have no"),
        (slt.NormalMixture(2, noise_sd=1), MIXED | {"noise_sd": [[5], [5]]}, "no 'noise_sd'"),
        (slt.NormalMixture(2, noise_sd=1), MIXED | {"weight": [0.8, 0.8]}, "add up to 1"),
        (slt.NormalMixture(1, noise_sd=1), {"weight": [2], "mean": [[0]]}, "fixes weight"),
        (slt.FactorModel(0), {"mean": pd.Series({"a": 0}), "noise_sd": [1]}, "labels of mean"),
    ],
)
def test_no_parameter_of_a_familys_truth_is_dropped_or_made_up(model, parameters, message):
    data = {"y": np.random.default_rng(0).normal(size=(30, 1))}
    with pytest.raises(slt.InputError, match=message):
        slt.truths.from_model(model, data, parameters).simulate(30, 1)


@pytest.mark.parametrize("hypothesis", ["b[2] == 0", "b[1] > b[2]", "b[2] > -5"])
def test_a_point_under_a_hypothesis_takes_the_programs_own_names(hypothesis):
    model = slt.StanModel(
        "data { int N; vector[N] y; } parameters { vector[2] b; } "
        "transformed parameters { real total = sum(b); } "
        "model { b ~ normal(0, 1); y ~ normal(total, 1); }",
        observed="y",
    ).given(hypothesis)
    data, true_log_lik = slt.truths.from_model(model, {"N": 40}, {"b": [3, 0]}).simulate(40, 1)
    assert true_log_lik == pytest.approx(stats.norm.logpdf(data["y"], 3))
    with pytest.raises(slt.InputError, match="total follows from the parameters"):
        slt.truths.from_model(model, {"N": 40}, {"b": [3, 0], "total": 1}).simulate(40, 1)
    found = slt.llc(model, data, at={"b": [np.mean(data["y"]), 0]}, gamma=0.3, seed=1)
    assert found.value == pytest.approx(0.5, abs=0.05)


def test_llc_may_not_contradict_a_hypothesis(models):
    with pytest.raises(slt.InputError, match="holds b at 0"):
        slt.llc(models["null"], {**DATA, "y": np.zeros(20)}, at={"a": 0, "b": 50}, gamma=1)


def test_temperatures_that_no_quantity_would_use_are_refused(models):
    with pytest.raises(slt.InputError, match="Leave out inv_temps"):
        slt.study(
            models,
            lambda n, rng: DATA,
            sizes=20,
            replicates=1,
            quantities="free_energy",
            inv_temps=0.5,
        )


def test_likelihoods_that_cannot_be_measured_are_doubted_as_in_a_ranking(models, monkeypatch):
    doubt = Doubt(Code.UNLIKE_OBSERVATIONS, "The ranking holds only if it is normalised.")
    find = common_measure.find_footing
    monkeypatch.setattr(
        common_measure,
        "find_footing",
        lambda *given: find(*given)._replace(doubts={"null": [doubt]}),
    )
    analysis = slt.design_analysis(models, DATA, replicates=1, seed=1, workers=1)
    assert any("holds only if" in text for text in analysis.warnings)


def test_a_quiet_study_says_nothing(models, capsys, monkeypatch):
    monkeypatch.delenv("SLT_STAN_QUIET", raising=False)
    truth = slt.truths.from_model(models["slope"], DATA, {"a": 1, "b": 2})
    options = {"sizes": 20, "replicates": 1, "workers": 1, "seed": 1, "show_progress": False}
    slt.study(models["slope"], truth, quantities=["wbic", "waic"], **options)
    assert capsys.readouterr() == ("", "")


def test_each_items_probabilities_must_add_up():
    data = {"y": np.random.default_rng(0).integers(2, size=(30, 2))}
    parameters = {"weight": [1], "probability": [[0.7, 0.7, 0.3, 0.3]]}
    with pytest.raises(slt.InputError, match="must add up to 1"):
        slt.truths.from_model(slt.LatentClass(1), data, parameters).simulate(30, 1)
