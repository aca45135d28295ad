"""Seeded results of varied calls, to show that a change of the code has changed no number.

The first run writes them to the file that BASELINE names, and later runs are compared with it.
Rounding differs between machines, so the file is of use only where it was written.
"""

import json
import os
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import slt_stan as slt
from benchmarks.common import costed, header, is_wanted, program, row
from tests.cases import CASES
from tests.helpers import CLASSIC, PROGRAMS, classic_data
from tests.oracles import conflict, conjugate, mixed, modes, own_effects, piled
from tests.released.calls_0_3 import FAMILIES, varying_intercept

SEEDED = {"seed": 1, "parallel_chains": 1}
LINE = conjugate.simulate(30, seed=1)[0]
FLAT = """data { int N; vector[N] y; } parameters { real m; real<lower=0> s; }
model { target += -log(s); m ~ normal(0, 2); y ~ normal(m, s); }"""
DIRECTION = """data { int N; vector[N] y; } parameters { unit_vector[2] u; }
model { y ~ normal(u[1], 1); }"""
LEVELS = {"N": 12, "y": np.linspace(-1, 2, 12)}


def _estimate(estimate):
    return [estimate.value, estimate.mcse, *estimate.warnings]


def _fit(fit):
    total = fit["sample_stats"]["total_log_lik"]
    return [fit.attrs["sampler"], *total.shape, float(total.mean()), fit.attrs["warnings"]]


def _table(table):
    return [*map(str, table.index), *table.to_numpy().ravel().tolist(), repr(table)]


def _free_energy(model, data, with_fit=True, **options):
    result = slt.free_energy(model, data, **SEEDED | options)
    return [result.method, *_estimate(result), *(_fit(result.fit) if with_fit else [])]


def _sample(model, data, **options):
    fit = slt.sample(model, data, **SEEDED | options)
    return [*_fit(fit), *_estimate(slt.rlct(fit))]


def _ladder(model, data, **options):
    with tempfile.TemporaryDirectory() as folder:
        slt.free_energy(model, data, **SEEDED | options).save(Path(folder, "saved.nc"))
        ladder = slt.open_ladder(Path(folder, "saved.nc"))
    return [*_estimate(ladder.free_energy()), *_estimate(ladder.wbic()), *_estimate(ladder.rlct())]


def _own(case):
    return program(case.program), case.data


def _text(case):
    return slt.StanModel(case.program, observed="y"), case.data


def _listed(name):
    keywords, data = CASES[name]
    return slt.StanModel(PROGRAMS / f"{name}.stan", **keywords), data


def _family(name, n=60):
    model, truth = FAMILIES[name]
    return model, truth.simulate(n, seed=1).data


def _many_items():
    loadings = np.random.default_rng(1).normal(size=(12, 2))
    return slt.FactorModel(2), slt.truths.FactorModelTruth(loadings).simulate(200, seed=1).data


def _with_covariates():
    model, data = _family("LatentClass", 150)
    return model, data | {"covariates": pd.DataFrame({"age": np.linspace(20, 60, 150)})}


def _imported():
    model = program("regression")
    fit = slt.sample(model, LINE, iter_sampling=500, **SEEDED)
    draws = {name: values.values for name, values in fit["posterior"].data_vars.items()}
    return [*_free_energy(model, LINE, fit=draws), *_fit(slt.from_draws(model, LINE, fit))]


def _by_group(model, data, groups):
    fit = slt.sample(model, data, iter_sampling=500, **SEEDED)
    estimates = slt.loo(fit, groups=groups), slt.waic(fit, groups=groups), slt.waic(fit)
    return [entry for estimate in estimates for entry in _estimate(estimate)]


def _select(models, data, **options):
    return _table(slt.select(models, data, **SEEDED | options))


def _sizes(name, **options):
    model, data = _family(name)
    return _select({size: model.resized(size) for size in (1, 2)}, data, **options)


def _pair(text):
    model = slt.StanModel(text, observed="y")
    return {"free": model, "null": model.given("m == 0")}


def _choose_size(name):
    model, data = _family(name, 100)
    return [repr(slt.choose_size(type(model), data, sizes=[1, 2, 3], **SEEDED))]


def _study():
    model, truth = FAMILIES["PoissonMixture"]
    options = {"sizes": 30, "replicates": 2, "workers": 1, "iter_sampling": 400}
    return _table(slt.study(model, truth, quantities=["wbic", "free_energy"], **SEEDED | options))


def _llc():
    options = {"at": "maximum", "gamma": [0.1, 1], "iter_sampling": 500}
    return _table(slt.llc(program("regression"), LINE, **SEEDED | options))


def cases():
    line = program("regression"), LINE
    counts = mixed.one_factor("count", 8, (2, 5), 1.0, centred=1)
    classic = slt.ReducedRank(3, **CLASSIC), classic_data().data
    unanimous = piled.beta(piled.unanimous(6, 4))
    skewed = own_effects.CASES[next(iter(own_effects.CASES))]
    calls = {
        "regression": lambda: _free_energy(*line),
        "regression, fraction": lambda: _free_energy(*line, fraction=0.3),
        "regression, hypothesis": lambda: _free_energy(line[0].given("beta > 0"), LINE),
        "regression, imported draws": _imported,
        "regression, saved": lambda: _ladder(*line),
        "regression, saved ladder": lambda: _ladder(*line, method="ladder", precision=0.2),
        "regression, own log_lik": lambda: _free_energy(*_listed("joint")),
        "regression, small budget": lambda: _free_energy(*line, max_draws=500, precision=0.001),
        "sine": lambda: _free_energy(*_own(modes.sine())),
        "two modes": lambda: _free_energy(*_own(modes.two_modes(10))),
        "two modes, bridge": lambda: _free_energy(*_own(modes.two_modes(2)), method="bridge"),
        "coins": lambda: _free_energy(*_own(modes.coins())),
        "plateaus": lambda: _free_energy(*_own(modes.plateaus())),
        "mostly zero": lambda: _free_energy(*_own(modes.mostly_zero())),
        "conflict": lambda: _free_energy(*_own(conflict.regression())),
        "conflict, ladder": lambda: _free_energy(
            *_own(conflict.regression()), with_fit=False, method="ladder", precision=0.3
        ),
        "truncated": lambda: _free_energy(*_listed("truncated")),
        "unit vector": lambda: _free_energy(slt.StanModel(DIRECTION, observed="y"), LEVELS),
        "effects": lambda: _free_energy(program("one_factor"), counts.data),
        "effects, bridge": lambda: _free_energy(
            program("one_factor"), counts.data, method="bridge"
        ),
        "beta hierarchy": lambda: _free_energy(*_text(unanimous)),
        "classic rank": lambda: _free_energy(*classic, precision=0.5),
        "many items": lambda: _free_energy(*_many_items()),
        "covariates": lambda: _free_energy(*_with_covariates()),
        "mixture, saved": lambda: _ladder(*_family("PoissonMixture")),
        "mixture, bridge": lambda: _free_energy(*_family("PoissonMixture"), method="bridge"),
        "sample, regression": lambda: _sample(*line, inv_temp="wbic"),
        "sample, conflict": lambda: _sample(*_own(conflict.regression()), iter_sampling=500),
        "sample, population": lambda: _sample(*_own(modes.sine()), sampler="population"),
        "sample, beta hierarchy": lambda: _sample(*_text(unanimous), iter_sampling=500),
        "sample, by group": lambda: _sample(*varying_intercept(), groups="group", inv_temp="wbic"),
        "sample, many items": lambda: _sample(*_many_items()),
        "sample, tempered classes": lambda: _sample(*_family("LatentClass"), inv_temp="wbic"),
        "leaving out groups": lambda: _by_group(*varying_intercept(), "group"),
        "leaving out groups, by grid": lambda: _by_group(*_text(skewed), "g"),
        "select, WBIC": lambda: _select({"a": line[0], "b": line[0].given("beta == 0")}, LINE),
        "select, improper": lambda: _select(_pair(FLAT), LEVELS, criterion="free_energy"),
        "select, sizes": lambda: _sizes("NormalMixture", criterion=["loo", "sbic"]),
        "select, WsBIC": lambda: _sizes("PoissonMixture", criterion="wsbic"),
        "choose_size, classes": lambda: _choose_size("LatentClass"),
        "choose_size, normals": lambda: _choose_size("NormalMixture"),
        "study": _study,
        "llc": _llc,
    }
    for method in ("bridge", "population", "ladder"):
        calls[f"regression, {method}"] = lambda method=method: _free_energy(*line, method=method)
    for name in FAMILIES:
        calls[name] = lambda name=name: _free_energy(*_family(name), precision=0.2)
        calls[f"sample, {name}"] = lambda name=name: _sample(*_family(name), iter_sampling=500)
    return calls


def compared():
    path = Path(os.environ.get("BASELINE", "baseline.json"))
    recorded = json.loads(path.read_text()) if path.exists() else {}
    header("case", "how", "processor (s)", "before (s)", "results")
    for name, call in cases().items():
        if not is_wanted(name):
            continue
        results, seconds = costed(call)
        results = list(map(str, results))
        before = recorded.setdefault(name, {"results": results, "seconds": seconds})
        changes = [
            pair for pair in zip(before["results"], results, strict=False) if len(set(pair)) > 1
        ]
        outcome = "same" if results == before["results"] else f"CHANGED {changes[:2]}"
        row(name, results[0].splitlines()[0][:12], seconds, before["seconds"], outcome)
        path.write_text(json.dumps(recorded, indent=1))


PARTS = (compared,)
