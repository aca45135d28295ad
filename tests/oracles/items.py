"""Small cases with weights, gaps, mixed items and covariates: sums over every allocation."""

import numpy as np
import pandas as pd
from scipy import special, stats

import slt_stan as slt
from tests.oracles.families import Case, _allocations, _dirichlet, _log_mixture, _subsets
from tests.oracles.grid import midpoints

GAP = np.nan
PEOPLE = pd.DataFrame(
    {
        "age": [-1.5, -1, GAP, 1.5, 2.5, 2, -0.5],
        "smokes": ["no", "no", "yes", None, "yes", "yes", "no"],
        "visits": [0, GAP, 5, 4, 9, GAP, 1],
    }
)
KINDS = {"age": "normal", "visits": "poisson"}
NORMAL_PRIORS = {"mean_prior": (0, 2), "noise_prior": (2, 1.5)}
PRIORS = {**NORMAL_PRIORS, "rate_prior": (np.e, 1.5)}
UNIFORM = {"concentration": 1, "answer_concentration": 1}


def _of_answers(answers):
    return _dirichlet(_subsets(len(answers)) @ pd.get_dummies(answers).to_numpy())


def _of_counts(y, exposure=1.0):
    log_rate, y = midpoints(-8, 10, 1000), np.asarray(y)[:, None]
    each = stats.poisson.logpmf(y, np.reshape(exposure, (-1, 1)) * np.exp(log_rate))
    each = _subsets(len(y)) @ np.where(np.isnan(y), 0, each)
    return special.logsumexp(each + stats.norm.logpdf(log_rate, 1, 1.5), axis=1, b=0.018)


def _of_measurements(y):
    """Given its mean, a component's inverse-gamma variance integrates out."""
    mean, y, member = midpoints(-12, 12, 1200), np.asarray(y)[:, None], _subsets(len(y))
    half, squares = member @ np.isfinite(y) / 2, member @ np.nan_to_num((y - mean) ** 2)
    each = 2 * np.log(1.5) + special.gammaln(2 + half) - (2 + half) * np.log(1.5 + squares / 2)
    each += stats.norm.logpdf(mean, 0, 2) - half * np.log(2 * np.pi)
    return special.logsumexp(each, axis=1, b=0.02)


def _of_people(y):
    return _of_measurements(y["age"]) + _of_answers(y["smokes"]) + _of_counts(y["visits"])


def mixed():
    """Three kinds of item, with gaps, as a frequency table."""
    weights = np.array([2, 1, 1, 0, 2, 1, 1])
    exact = -_log_mixture(_of_people(PEOPLE.loc[PEOPLE.index.repeat(weights)]), 3, 8)
    model = slt.LatentClass(3, kinds=KINDS, **UNIFORM, **PRIORS)
    return Case(model, {"y": PEOPLE, "weights": weights}, exact)


def counts_with_gaps():
    y = np.array([[0, 1], [GAP, 2], [1, GAP], [9, 6], [12, GAP], [GAP, 20], [2, 0]])
    exposure = np.array([1, 2, 0.5, 1, 1.5, 3, 1])
    exact = -_log_mixture(sum(_of_counts(column, exposure) for column in y.T), 2, 7)
    model = slt.PoissonMixture(2, rate_prior=PRIORS["rate_prior"])
    return Case(model, {"y": y, "exposure": exposure}, exact)


def measurements_with_gaps():
    y = np.c_[PEOPLE["age"], [GAP, -2, 1, 0.5, GAP, 1.5, -1]]
    exact = -_log_mixture(sum(map(_of_measurements, y.T)), 2, 7)
    return Case(slt.NormalMixture(2, covariance="diagonal", **NORMAL_PRIORS), {"y": y}, exact)


def tilted_with_gaps():
    """The second column has the gaps. The inverse Wishart prior makes the first one's variance
    independent of the regression of the second on it, and each integrates out, given the means."""
    y = np.array([[-2, -1.5], [-1, GAP], [-1.5, -0.5], [1, 2], [2, GAP], [1.5, 1.5]])
    u, v = (axis.ravel() for axis in np.meshgrid(*[midpoints(-7, 7, 100)] * 2))
    first, second, member = y[:, :1] - u, np.nan_to_num(y[:, 1:] - v), _subsets(6)
    whole = member * np.isfinite(y[:, 1])
    n, m = member.sum(axis=1, keepdims=True), whole.sum(axis=1, keepdims=True)

    def scaled(freedom, scale, count, total):
        """Of `count` normal values, under a scaled inverse chi-squared prior on their variance."""
        gammas = special.gammaln((freedom + count) / 2) - special.gammaln(freedom / 2)
        logs = freedom * np.log(scale) - (freedom + count) * np.log(total) - count * np.log(np.pi)
        return gammas + logs / 2

    uu, uv, vv = 0.6 + whole @ first**2, whole @ (first * second), 1.4 + whole @ second**2
    each = scaled(2, 0.6, n, 0.6 + member @ first**2) + stats.norm.logpdf([u, v], 0, 1.5).sum(0)
    each += scaled(3, 1.4, m, vv - uv**2 / uu) + np.log(0.6 / uu) / 2
    model = slt.NormalMixture(
        2, covariance="full", mean_prior=(0, 1.5), noise_prior=(1, [0.3, 0.7])
    )
    return Case(model, {"y": y}, -_log_mixture(special.logsumexp(each, axis=1, b=0.14**2), 2, 6))


def mixed_states():
    """Two people share the second sequence, and the first has a step with no value."""
    y = PEOPLE.copy()
    y.loc[1] = None
    rows, steps = [0, 1, 2, 3, 4, 5, 6, 5, 6], np.array([0, 1, 2, 3, 5, 7])
    labels, members = _allocations(2, 9)
    is_in = np.eye(2)[labels]
    moves = is_in[:, steps].mT @ is_in[:, steps + 1]
    prior = _dirichlet(is_in[:, [0, 5, 7]].sum(axis=1)) + _dirichlet(moves).sum(axis=1)
    exact = -special.logsumexp(_of_people(y.loc[rows])[members].sum(axis=1) + prior)
    model = slt.HiddenMarkov(2, kinds={"smokes": "categorical", "visits": "poisson"}, **PRIORS)
    data = {"y": y, "sequence": list("aaaaabb"), "weights": [1, 1, 1, 1, 1, 2, 2]}
    return Case(model, data, exact)


def predicted(columns=("dose", "sex")):
    """Two classes, whose log odds are linear in a number and in a word."""
    y = pd.DataFrame({k: list(v) for k, v in enumerate(["nnnnyyyyy", "nnnynyyyy", "nnnnyynyy"])})
    given = pd.DataFrame({"dose": [1, 2, 1, 3, 5, 4, 6, 6, 8], "sex": list("fmffmfmfm")})
    x = stats.zscore(np.c_[given["dose"], given["sex"] == "m"]) * given.columns.isin(columns)
    nodes, weights = np.polynomial.hermite_e.hermegauss(24)
    level = midpoints(-12, 12, 48)
    a, b, c = (axis.ravel() for axis in np.meshgrid(level, 1.5 * nodes, 1.5 * nodes, indexing="ij"))
    mass = np.einsum("i,j,k->ijk", stats.logistic.pdf(level) / 2, *[weights / weights.sum()] * 2)
    odds, member = a + x @ [b, c], _subsets(9)
    prior = np.log(np.exp(member @ odds - np.logaddexp(0, odds).sum(axis=0)) @ mass.ravel())
    of_subset = sum(_of_answers(item) for _, item in y.items())
    data = {"y": y} | ({"covariates": given[list(columns)]} if columns else {})
    model = slt.LatentClass(2, **UNIFORM)
    return Case(model, data, -special.logsumexp(prior + of_subset + of_subset[::-1]))


CASES = {
    "3 classes of mixed items, with gaps and weights": mixed,
    "2 Poisson components, with gaps": counts_with_gaps,
    "2 normal components, with gaps": measurements_with_gaps,
    "2 full covariances, with gaps": tilted_with_gaps,
    "2 hidden states of mixed items, with gaps and weights": mixed_states,
    "2 classes, with 2 covariates": predicted,
}
