"""Inclusion Bayes factors and curves against a prior's width: their error bars and their cost."""

import itertools
import os

import numpy as np
from scipy import special, stats

import slt_stan as slt
from benchmarks.common import header, in_parallel, processor_seconds, row
from tests.helpers import ROOT

SEEDS = range(int(os.environ.get("SEEDS", "50")))
GROUPS = """data { int N; matrix[N, 2] X; array[N] int g; vector[N] y; }
parameters { vector[2] b; real<lower=0> sigma; real<lower=0> tau; vector[8] z; }
model { b ~ normal(0, 1); sigma ~ lognormal(0, 1); tau ~ normal(0, 1); z ~ std_normal();
y ~ normal(X * b + tau * z[g], sigma); }"""
TERMS = ["b[1]", "b[2]", "tau"]


def _misses(seed):
    """On a fresh data set, each term's miss and MCSE."""
    rng, g = np.random.default_rng(seed), np.arange(48) % 8
    x = rng.normal(size=(48, 2)) + rng.normal(size=(48, 1))
    y = x @ [0.6, 0] + rng.normal(0, 0.3, 8)[g] + rng.normal(size=48)
    data = {"N": 48, "X": x, "g": g + 1, "y": y}
    model = slt.StanModel(GROUPS, observed="y")
    found = slt.inclusion(model, data, TERMS, seed=seed, workers=1).terms
    logs, taus = np.linspace(-1.5, 1.5, 301), np.arange(0.005, 5, 0.01)

    def log_evidence(own):
        heights = []
        for tau in taus if own[2] else [0.0]:
            values, axes = np.linalg.eigh((x * own[:2]) @ x.T + tau**2 * (g[:, None] == g))
            widths = np.sqrt(values.clip(0) + np.exp(2 * logs)[:, None])
            each = stats.norm.logpdf(axes.T @ y, 0, widths).sum(axis=1) + stats.norm.logpdf(logs)
            heights.append(
                special.logsumexp(each) + own[2] * np.log(0.01 * stats.halfnorm.pdf(tau))
            )
        return special.logsumexp(heights)

    subsets = np.array(list(itertools.product([False, True], repeat=3)))
    exact = np.array(list(map(log_evidence, subsets)))
    odds = [special.logsumexp(exact[own]) - special.logsumexp(exact[~own]) for own in subsets.T]
    return found["log_bayes_factor"].to_numpy() - odds, found["log_bayes_factor_mcse"].to_numpy()


def calibration():
    misses, errors = np.array(in_parallel(_misses, SEEDS)).swapaxes(0, 1)
    header("term", "data sets", "within 2 MCSE", "median MCSE", "mean miss", "largest miss")
    for term, miss, error in zip(TERMS, misses.T, errors.T, strict=True):
        held = int((np.abs(miss) <= 2 * error).sum())
        row(term, len(miss), held, np.median(error), miss.mean(), np.abs(miss).max())


def cost():
    """On the crossed model of the notebook."""
    rng = np.random.default_rng(3)
    subject, item = np.divmod(np.arange(600), 20)
    primed, frequent = (subject + item) % 2 - 0.5, item // 10 - 0.5
    x = np.column_stack([primed, frequent, primed * frequent])
    y = 6.2 + x @ [-0.06, -0.09, 0] + rng.normal(0, 0.15, 30)[subject]
    y += rng.normal(0, 0.06, 20)[item] + rng.normal(0, 0.2, 600)
    data = {"N": 600, "K": 3, "subjects": 30, "items": 20, "X": x, "y": y}
    data |= {"subject": subject + 1, "item": item + 1}
    model = slt.StanModel(ROOT / "notebooks" / "crossed.stan", observed="y")

    def timed(label, function, *given, **options):
        start = processor_seconds()
        result = function(*given, **options)
        row(label, processor_seconds() - start)
        return result

    header("call", "processor seconds")
    timed("one free energy", slt.free_energy, model, data, seed=1)
    timed(
        "inclusion, 4 terms",
        slt.inclusion,
        model,
        data,
        ["b[1]", "b[2]", "b[3]", "sd_slope"],
        seed=1,
    )
    pair, chosen = (
        {"with": model, "without": model.given("b[1] == 0")},
        {"criterion": "free_energy"},
    )
    _, both = timed("two models", slt.select, pair, data, seed=1, return_fits=True, **chosen)
    scales = np.geomspace(1 / 8, 8, 10)
    timed("their curve, 10 widths", slt.prior_sensitivity, both, priors="b[1]", scales=scales)
    timed("their sensitivity to every prior", slt.prior_sensitivity, both)


PARTS = (calibration, cost)
